"""Base class of the single-operation widgets, synchronised with the layers and the recipe."""

from collections.abc import Callable
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Shapes
from qtpy.QtWidgets import QHBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.datasets.crops import CropDataset
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import Stack
from napari_cellclass.layers.binding import REFERENCE_ROLE, get_role
from napari_cellclass.layers.conversion import (
    as_layers,
    build_stack,
    find_channel_groups,
    get_crop_dataset,
    get_full_resolution,
    has_mask_name,
    is_overlaid,
    propose_layer_recipe,
)
from napari_cellclass.layers.views import View
from napari_cellclass.pipeline.recipe_proposal import is_single_cell
from napari_cellclass.recipes import RECIPES, Recipe
from napari_cellclass.study.status_text import describe_overrides
from napari_cellclass.widgets import components
from napari_cellclass.widgets.controls import AUTOMATIC, create_combo_box, set_values_silently
from napari_cellclass.widgets.status import StatusBar

_MIN_WIDTH = 310  # of a form, in screen pixels
_CHANGED_STYLE = "color: #e69f00; font-weight: bold;"
Choices = list[tuple[str, Any]]


class Form(widgets.Container[Any]):
    """Container of controls that track the viewer's layers, in any order of opening."""

    def __init__(self, viewer: ViewerModel, status: StatusBar | None = None) -> None:
        super().__init__()
        self._is_standalone = status is None
        self.status = status or StatusBar(viewer)
        self.viewer = self.status.viewer
        self.workspace = self.status.workspace
        self._displayed_image: Any = None
        self._displayed_settings: Recipe | None = None
        self._setting_controls: list[Any] = []
        self._result_key: object = None  # from `get_result_key`, for the results on display
        self._has_pending_settings = False  # settings were edited before an image was selected
        self.image = create_combo_box(
            self._list_images, name="image", tooltip="The image layer to analyse."
        )
        if self.image.choices:
            self.image.value = self._choose_default_image(list(self.image.choices))
        self.append(self.image)

    def finish_layout(self, *extra_widgets: QWidget) -> None:
        """Append the Qt widgets `extra_widgets` below the controls and connect to the viewer."""
        for widget in extra_widgets:
            self.native.layout().addWidget(widget)
        if self._is_standalone:
            self.native.layout().addWidget(self.status)
        self.native.layout().addStretch()
        self.native.setMinimumWidth(_MIN_WIDTH)
        if self._is_standalone:
            _make_scrollable(self.native)
        self.image.changed.connect(self._sync_with_viewer)
        self.status.changed.connect(self._sync_with_viewer)
        self._sync_with_viewer()

    def get_crop_dataset(self) -> CropDataset | None:
        return get_crop_dataset(self.image.value[0]) if self.image.value else None

    def follow_displayed_crop(self) -> None:
        """Call `update_preview` whenever the sliders show another crop of a data set."""
        self.status.plane_changed.connect(self.request_preview)

    def request_preview(self) -> None:
        if self.get_crop_dataset() is not None and self.native.isVisible():
            self.update_preview()

    def update_preview(self) -> None:
        """Show this step's result for the current settings."""

    def start_preview(self, step: Any, on_result: Callable[[Any], object] | None = None) -> None:
        image = self.image.value
        self.status.run_in_background(
            f"Preview {id(self)}",
            lambda: layers.preview_step.work(self.viewer, image, step),
            on_result,
        )

    def get_result_key(self) -> object:
        """Return the inputs that this widget's results depend on."""
        return self.image.value, self.get_edited_recipe()

    def mark_results_current(self) -> None:
        """Keep the results on display until `get_result_key` changes."""
        self._result_key = self.get_result_key()

    def clear_results(self) -> None:
        """Hide the results, which no longer follow from the image and the settings."""

    def mark_changed_settings(self, reference: Recipe) -> None:
        """Highlight the controls whose settings differ from those of `reference`."""
        recipe = self.get_edited_recipe()
        for control in self._setting_controls:
            if control.name in Recipe.model_fields:
                is_changed = getattr(recipe, control.name) != getattr(reference, control.name)
            else:  # the checkbox of a feature family
                is_changed = (control.name in recipe.features) != (
                    control.name in reference.features
                )
            style = _CHANGED_STYLE if is_changed else ""
            if control.native.styleSheet() != style:
                control.native.setStyleSheet(style)

    def reset_choices(self, *_: Any) -> None:
        """Do nothing: napari calls this in mid-change, and `_sync_with_viewer` runs later."""

    def on_image_changed(self) -> None:
        """Set the default control values for a newly selected image."""

    def on_workspace_changed(self) -> None:
        """Update the controls after an operation, from any widget, changes the workspace."""

    def bind_settings(self, *controls: Any) -> None:
        """Bind `controls` to the recipe: they display its settings and write changes at once."""
        self._setting_controls += controls
        for control in controls:
            control.changed.connect(self._apply_settings)

    def get_edited_settings(self) -> dict[str, Any]:
        return self.read_settings(*self._setting_controls)

    def show_settings(self, recipe: Recipe) -> None:
        values = [
            (control, getattr(recipe, control.name, None)) for control in self._setting_controls
        ]
        set_values_silently(
            *((control, "" if value is None else value) for control, value in values)
        )

    def get_edited_recipe(self) -> Recipe:
        view = self.get_binding()
        return view.study.state.pending_recipe if view else self.get_recipe()

    def is_single_cell_crop(self) -> bool:
        if self.get_crop_dataset() is not None:
            return True
        stack = self.get_stack()
        if (
            stack is None
            or stack.z_step
            or stack.get_frame_index(0) is not None
            or stack.explicit_kind
        ):
            return False
        return is_single_cell(stack.planes[0])

    def get_stack(self) -> Stack | None:
        if (view := self.get_binding()) is not None and not view.is_image_data_replaced:
            return view.image.stack
        try:
            return build_stack(as_layers(self.image.value))
        except CellClassError:
            return None

    def get_recipe(self) -> Recipe:
        """Return the selected image's recipe, or the recipe proposed for it."""
        if (view := self.get_binding()) is not None:
            return view.study.recipe
        proposal = self.propose_recipe_name()
        study = self.workspace.studies.find_compatible_study(proposal)
        return (
            study.recipe
            if study and self.image.value not in self.workspace.standalone_images
            else RECIPES[proposal]
        )

    def propose_recipe_name(self) -> str:
        stack = self.get_stack()
        return propose_layer_recipe(self.image.value[0], stack) if stack else "cells"

    def get_binding(self) -> View | None:
        return next(
            (view for view in self.workspace.views if view.image_layers == self.image.value), None
        )

    def create_channel_combo_box(self, name: str, label: str) -> widgets.ComboBox:
        def list_channels(_: object) -> Choices:
            names = stack.planes[0].channels if (stack := self.get_stack()) else ()
            return [(AUTOMATIC, ""), *((channel, channel) for channel in names if len(names) > 1)]

        return create_combo_box(
            list_channels, name=name, label=label, tooltip=Recipe.model_fields[name].description
        )

    def create_labels_combo_box(
        self, name: str, tooltip: str, *, placeholder: str = "", **options: Any
    ) -> widgets.ComboBox:
        """Create a combo box of Labels layers and integer images of the image's shape.

        Integer images are listed because masks often open as Image layers.
        """

        def list_label_layers(_: object) -> Choices:
            stack = self.get_stack()
            entries: Choices = [(placeholder, "")] if placeholder else []
            for layer in reversed(self.viewer.layers if stack else []):
                if _can_be_labels(layer) and layer not in self.image.value and stack:
                    has_same_shape = get_full_resolution(layer).shape[-2:] == stack.label_shape[-2:]
                    if has_same_shape:
                        entries.append((layer.name, layer))
            return entries

        return create_combo_box(list_label_layers, name=name, tooltip=tooltip, **options)

    def create_shapes_combo_box(
        self, name: str, tooltip: str, placeholder: str
    ) -> widgets.ComboBox:
        def list_shapes_layers(_: object) -> Choices:
            shapes = [layer for layer in self.viewer.layers if isinstance(layer, Shapes)]
            return [(placeholder, ""), *((layer.name, layer) for layer in shapes)]

        return create_combo_box(list_shapes_layers, name=name, tooltip=tooltip)

    def create_button(self, caption: str, callback: Callable[[], object]) -> widgets.PushButton:
        push_button = widgets.PushButton(text=caption)
        push_button.clicked.connect(lambda: callback())
        return push_button

    def read_settings(self, *controls: Any) -> dict[str, Any]:
        """Return the values of `controls` as recipe settings; 'automatic' maps to None."""
        optional_names = {
            name for name, field in Recipe.model_fields.items() if field.default is None
        }
        return {
            control.name: (control.value or None)
            if control.name in optional_names
            else control.value
            for control in controls
        }

    def _list_images(self, _: object) -> Choices:
        images = [
            layer
            for layer in self.viewer.layers
            if isinstance(layer, Image) and not get_role(layer)
        ]
        entries = {(layer,): layer.name for layer in images}
        groups = [
            *(view.image_layers for view in self.workspace.views),
            *find_channel_groups(images),
        ]
        entries |= {
            group: " + ".join(layer.name for layer in group) for group in groups if len(group) > 1
        }
        return [(title, group) for group, title in entries.items()]

    def _sync_with_viewer(self) -> None:
        with self.image.changed.blocked():
            previous_entries = self.image.choices
            self.image.reset_choices()
            if new_entries := [
                entry for entry in self.image.choices if entry not in previous_entries
            ]:
                self.image.value = self._choose_default_image(new_entries)
        for control in self:
            if control is not self.image and isinstance(control, widgets.ComboBox):
                with control.changed.blocked():
                    control.reset_choices()
        if self.image.value != self._displayed_image:
            self._displayed_image = self.image.value
            self.on_image_changed()
        if self._has_pending_settings:
            self._apply_settings()
        elif (
            self._setting_controls
            and (recipe := self.get_edited_recipe()) != self._displayed_settings
        ):
            self._displayed_settings = recipe
            self.show_settings(recipe)
        if self._result_key is not None and self._result_key != self.get_result_key():
            self._result_key = None
            self.clear_results()
        self.on_workspace_changed()

    def _apply_settings(self) -> None:
        self._has_pending_settings = not self.image.value
        if self.image.value:
            self.status.call_operation(layers.tune, self.image.value, **self.get_edited_settings())

    def _choose_default_image(self, new_entries: list[Any]) -> Any:
        """Return the entry to select from `new_entries`: the newest that is not named as a mask."""
        view = self.workspace.view
        if (
            view is not None
            and view.image_layers in new_entries
            and not self.workspace.find_occluding_layers(view)
        ):
            return view.image_layers
        newest_layers = [
            entry[0] for entry in new_entries if len(entry) == 1 and not has_mask_name(entry[0])
        ][-1:]
        containing_entries = [
            entry for entry in new_entries if newest_layers and newest_layers[0] in entry
        ]
        return next(
            filter(is_overlaid, containing_entries),
            tuple(newest_layers) or self.image.value or new_entries[-1],
        )


class OverridesSummary(QWidget):
    """Summary of a recipe's setting overrides, with a button that resets them."""

    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form = form
        self.text = components.create_label()
        self.reset = components.create_button(
            "Reset", self._reset_settings, "Restore the recipe's default settings."
        )
        components.set_layout(self, self.text, self.reset, layout_type=QHBoxLayout).setStretch(0, 1)

    def show_recipe(self, recipe: Recipe) -> None:
        self.text.setText(describe_overrides(recipe))
        self.setVisible(bool(recipe.overrides))

    def _reset_settings(self) -> None:
        self._form.status.call_operation(layers.pick_image, self._form.image.value)
        self._form.status.call_operation(layers.set_recipe, self._form.get_recipe().name)


def _make_scrollable(native: QWidget) -> None:
    """Move the content of `native` into a scroll area, so stacked docks fit a small screen."""
    content = QWidget()
    content.setLayout(native.layout())
    components.set_layout(native, components.create_scroll_area(content))


def _can_be_labels(layer: Layer) -> bool:
    if isinstance(layer, Labels):
        return get_role(layer) in (None, "cells", REFERENCE_ROLE)
    return (
        isinstance(layer, Image)
        and not layer.rgb
        and not get_role(layer)
        and layer.dtype.kind in "bui"
    )

"""The Find cells widget, which the panel also embeds in its first tab."""

from typing import Any

from magicgui import widgets
from napari.components import ViewerModel

from napari_cellclass import layers
from napari_cellclass.datasets.crop_detection import MAX_CROP_SIZE
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import Stack
from napari_cellclass.layers.precompile import precompile_recipe
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.views import View
from napari_cellclass.recipes import RECIPES
from napari_cellclass.study.status_text import STACK_KIND_HINT, describe_image
from napari_cellclass.widgets.components import create_label, set_label_text
from napari_cellclass.widgets.controls import (
    AUTOMATIC,
    create_combo_box,
    create_crops_checkbox,
    create_optional_spin_box,
    create_recipe_combo_box,
    create_setting_control,
    set_values_silently,
)
from napari_cellclass.widgets.form import Form, OverridesSummary
from napari_cellclass.widgets.runner import start_precompilation
from napari_cellclass.widgets.status import StatusBar

_precompiled_recipes: set[str] = set()
_CROPS = "crops"
_STACK_KINDS = [
    ("(select)", ""),
    ("z-stack (3-D cells)", "z"),
    ("time series", "time"),
    ("single-cell crops", _CROPS),
    ("separate images", "planes"),
]


class FindCellsWidget(Form):
    """Widget that segments the cells of an image; every setting is optional."""

    SEGMENTS_VISIBLE_REGION = False  # whether a slide is segmented only in the visible region

    def __init__(self, napari_viewer: ViewerModel, status: StatusBar | None = None) -> None:
        super().__init__(napari_viewer, status)
        self.recipe = create_recipe_combo_box()
        self.advanced = widgets.CheckBox(name="more", text="more settings")
        self.channel = self.create_channel_combo_box("channel", "measure channel")
        self.segment_channel = self.create_channel_combo_box("segment_channel", "detect channel")
        self.cell_size = create_setting_control("cell_size", "cell size (px)", step=1)
        self.sensitivity = create_setting_control("sensitivity", "sensitivity", step=0.25)
        self.pixel_size = create_optional_spin_box(
            name="pixel_size",
            label="pixel size (µm)",
            step=0.001,
            tooltip="Applies to all images with this one's size. If unset, the metadata is used.",
        )
        self.crops = create_crops_checkbox()
        self.membranes = widgets.CheckBox(name="membranes", text="membrane stain")
        self.planes = create_combo_box(_STACK_KINDS, name="planes", label="stack type")
        self.planes.tooltip = "What the planes along this stack's slider represent."
        self.z_step = create_optional_spin_box(name="z_step", label="z step (µm)", step=0.001)
        self.whole_cells = self.create_labels_combo_box(
            "whole_cells",
            "A Labels layer of whole cells, which bounds the cytoplasm.",
            placeholder="ring around each nucleus",
            label="cytoplasm",
        )
        self.find = self.create_button("Find cells", self._start_segmentation)
        self.extend([self.planes, self.z_step, self.recipe, self.pixel_size, self.advanced])
        self.extend([self.channel, self.segment_channel, self.cell_size, self.sensitivity])
        self.extend([self.whole_cells, self.membranes, self.crops])
        self._is_pixel_size_missing = False
        self.append(self.find)
        self.input_description = create_label()
        self._displayed_recipe: Any = None
        self._displayed_stack_key: Any = None
        self.advanced.changed.connect(self._update_visibility)
        self.recipe.changed.connect(self._update_visibility)
        self.pixel_size.native.setKeyboardTracking(False)
        self.pixel_size.changed.connect(self._set_pixel_size)
        self.planes.changed.connect(self._set_stack_kind)
        self.z_step.native.setKeyboardTracking(False)
        self.z_step.changed.connect(self._set_stack_kind)
        for control in (self.cell_size, self.sensitivity):
            control.native.setKeyboardTracking(False)
            control.changed.connect(self.update_preview)
        self.whole_cells.changed.connect(self._set_cell_labels)
        self._update_visibility()
        self.overrides_summary = OverridesSummary(self)
        self.finish_layout(self.input_description, self.overrides_summary)

    def on_image_changed(self) -> None:
        view = self.get_binding()
        set_values_silently(
            (self.crops, view.image.record.options.crops if view else self.is_single_cell_crop()),
            (self.pixel_size, (view and view.image.record.options.pixel_size) or 0),
        )
        set_values_silently((self.whole_cells, ""))
        self._displayed_recipe = self._displayed_stack_key = None
        stack = self.get_stack()
        self._is_pixel_size_missing = stack is not None and not stack.planes[0].spacing

    def on_workspace_changed(self) -> None:
        recipe = self.get_recipe()
        stack = self.get_stack()
        view = self.get_binding()
        if recipe != self._displayed_recipe:
            self._displayed_recipe = recipe
            set_values_silently(
                (self.recipe, recipe.name),
                (self.channel, recipe.channel or ""),
                (self.segment_channel, recipe.segment_channel or ""),
                (self.cell_size, recipe.cell_size or 0),
                (self.sensitivity, recipe.sensitivity),
                (self.membranes, recipe.segmenter == "membranes"),
            )
        if stack is not None and recipe.name in RECIPES and recipe.name not in _precompiled_recipes:
            _precompiled_recipes.add(recipe.name)
            start_precompilation(lambda: precompile_recipe(RECIPES[recipe.name]))
        self._update_visibility()
        description = describe_image(view.study.state, view.image) if view else ""
        set_label_text(self.input_description, description)
        self.overrides_summary.show_recipe(recipe)

    def get_selected_recipe(self) -> Any:
        """Return the current recipe with its overrides, or the name of another selected recipe."""
        current = self.get_recipe()
        return current if current.name == self.recipe.value else self.recipe.value

    def require_stack_kind(self) -> None:
        """Raise `CellClassError` if the image is a stack and no stack type is selected."""
        if (stack := self.get_stack()) and len(stack.planes) > 1 and not self.planes.value:
            raise CellClassError(STACK_KIND_HINT)

    def _update_stack_controls(self, stack: Stack | None, view: View | None) -> None:
        is_stack = stack is not None and len(stack.planes) > 1
        self.planes.visible = is_stack
        crops = bool(view and view.image.record.options.crops)
        if (
            stack
            and is_stack
            and (stack_key := (stack.leading_axes, stack.explicit_kind, crops))
            != self._displayed_stack_key
        ):
            self._displayed_stack_key = stack_key
            inferred_kind = ""
            if stack.has_z_axis:
                # Fiji names the axis of every stack z, including a stack of crops.
                inferred_kind = "" if self.is_single_cell_crop() else "z"
            elif stack.has_z_or_time_axis:
                inferred_kind = "time"
            set_values_silently(
                (self.planes, _CROPS if crops else stack.explicit_kind or inferred_kind),
                (self.z_step, (view and view.image.record.options.z_step) or 0),
                (self.crops, crops),
            )
        needs_z_step = stack is not None and (
            not stack.z_step or self.z_step.value or self.advanced.value
        )
        self.z_step.visible = bool(is_stack and self.planes.value == "z" and needs_z_step)

    def _set_stack_kind(self) -> None:
        image = self.image.value
        stack_kind = self.planes.value
        z_step = self.z_step.value or None
        set_values_silently((self.crops, stack_kind == _CROPS))
        if stack_kind != _CROPS:
            self.status.run_step(
                "Reading the stack", layers.set_stack, image, stack_kind or None, z_step, live=True
            )

    def _set_cell_labels(self) -> None:
        self.status.call_operation(layers.pick_image, self.image.value)
        self.status.call_operation(layers.use_whole_cells, self.whole_cells.value or None)

    def _read_segmentation_settings(self) -> dict[str, Any]:
        settings = self.read_settings(
            self.channel, self.segment_channel, self.cell_size, self.sensitivity
        )
        if self.membranes.value or self.get_recipe().segmenter == "membranes":
            default_segmenter = RECIPES[self.recipe.value].segmenter
            settings["segmenter"] = "membranes" if self.membranes.value else default_segmenter
        return settings

    def update_preview(self) -> None:
        if not self.image.value or self.crops.value:
            return
        image, recipe = self.image.value, self.get_selected_recipe()
        settings = self._read_segmentation_settings()

        def report_preview(layer: Any) -> None:
            if layer is not None:
                self.status.report_result("Blue outlines are a preview. Find cells applies it.")

        self.status.run_step(
            "Previewing",
            layers.preview_segmentation,
            image,
            recipe,
            on_result=report_preview,
            live=True,
            **settings,
        )

    def _start_segmentation(self) -> None:
        settings = self._read_segmentation_settings()
        image = self.image.value
        recipe = self.get_selected_recipe()
        crops = self.crops.value

        def create_coroutine() -> StepCoroutine[Any]:
            if (
                self.SEGMENTS_VISIBLE_REGION
                and (stack := self.get_stack())
                and stack.planes[0].is_large
            ):
                return layers.visible_region.work(self.viewer, image, recipe, **settings)
            if not crops:
                self.require_stack_kind()
            return layers.segment.work(self.viewer, image, recipe, crops=crops, **settings)

        self.status.run_operation("Finding cells", create_coroutine, self.on_segmented)

    def on_segmented(self, labels_layer: Any) -> None:
        """Handle the new `labels_layer` after segmentation. Subclasses override this hook."""

    def _set_pixel_size(self) -> None:
        self.status.call_operation(layers.pick_image, self.image.value)
        self.status.call_operation(layers.set_pixel_size, self.pixel_size.value or None)

    def _update_visibility(self) -> None:
        """Show only the controls that apply to the selected image and recipe."""
        stack = self.get_stack()
        show_advanced = self.advanced.value
        recipe = RECIPES.get(self.recipe.value)
        plane = stack and stack.planes[0]
        has_channels = bool(
            plane and len(plane.channels) > 1 and recipe and recipe.channels != "rgb"
        )
        is_generic = recipe is RECIPES["cells"]
        needs_pixel_size = (
            self._is_pixel_size_missing and recipe is not None and recipe.answer != "ana"
        )
        self.pixel_size.native.setSpecialValueText(
            "unknown" if self._is_pixel_size_missing else AUTOMATIC
        )
        self.pixel_size.visible = show_advanced or needs_pixel_size
        self.channel.visible = self.segment_channel.visible = show_advanced and has_channels
        self.cell_size.visible = self.sensitivity.visible = show_advanced
        self.membranes.visible = show_advanced and is_generic
        self.whole_cells.visible = (
            show_advanced and is_generic and len(self.whole_cells.choices) > 1
        )
        self.crops.visible = self.crops.value or (
            show_advanced and bool(plane and max(plane.shape) <= MAX_CROP_SIZE)
        )
        self._update_stack_controls(stack, self.get_binding())

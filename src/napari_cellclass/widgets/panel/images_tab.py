"""The Cells tab: opening images or directories, and segmenting them."""

from typing import Any

from magicgui import widgets
from qtpy.QtWidgets import QComboBox, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.datasets.filename_patterns import NO_CHANNEL_GROUPING
from napari_cellclass.datasets.layouts import NO_LAYOUT
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.image_reader import IMAGE_SUFFIXES
from napari_cellclass.layers.binding import get_role
from napari_cellclass.layers.conversion import get_source_path
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.study import thumbnails
from napari_cellclass.study.annotations import get_image_class
from napari_cellclass.study.load import is_study, list_moved_images
from napari_cellclass.study.studies import matches_study
from napari_cellclass.study.study import Study
from napari_cellclass.widgets import components
from napari_cellclass.widgets.controls import set_values_silently
from napari_cellclass.widgets.find_cells import FindCellsWidget
from napari_cellclass.widgets.panel.adaptation_pane import AdaptationPane
from napari_cellclass.widgets.panel.dab_pane import DabPane
from napari_cellclass.widgets.panel.marker_pane import MarkerPane
from napari_cellclass.widgets.panel.regions_pane import RegionsPane
from napari_cellclass.widgets.panel.specimen_rules import SPECIMEN_RULES
from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView
from napari_cellclass.widgets.status import StatusBar

_IMAGE_RULE, _WELL_RULE = "One specimen per image", "One specimen per well"
_SPECIMEN_RULES = {**SPECIMEN_RULES, _IMAGE_RULE: None, "Regular expression…": ""}
_PATTERN_ENTRY = "Files: combine by pattern…"
_FILE_OPTIONS: dict[str, dict[str, Any]] = {
    "Files: combine automatically": {},
    "Files: do not combine": {"channels_from": NO_CHANNEL_GROUPING},
    _PATTERN_ENTRY: {},
    "Files: combine channels only": {"layout": NO_LAYOUT},
    "Files: combine as z-stacks": {"stack": "z"},
    "Files: combine as time series": {"stack": "time"},
    "Files: maximum projection": {"stack": "max"},
}
_MAX_PREVIEW_SPECIMENS = 3  # specimens named in the grouping preview
_IMAGE_FILE_FILTER = f"Images (*{' *'.join(IMAGE_SUFFIXES)} zarr.json .zattrs);;All files (*)"


class CellsForm(FindCellsWidget):
    """The Find cells form, bound to the study's current image, with a choice of existing labels."""

    SEGMENTS_VISIBLE_REGION = True

    def __init__(self, status: StatusBar) -> None:
        self._synced_binding: object = None
        self.join_study = widgets.CheckBox(name="together", text="add to the current study")
        self.join_study.tooltip = "Share the classes and the model of the study's other images."
        self.existing_labels: Any = None
        super().__init__(status.viewer, status)
        self.insert(1, self.join_study)
        self.join_study.changed.connect(self._choose_study)
        self.existing_labels = self.create_labels_combo_box(
            "other_cells",
            "Use a Labels layer from another tool instead of Find cells.",
            placeholder="(select a layer)",
            label="existing labels",
        )
        self.append(self.existing_labels)
        self.existing_labels.changed.connect(self._use_labels)
        self.image.changed.connect(self._select_image)
        self.selected_recipe: str | None = None  # set by the user; also applies to an opened folder
        self.recipe.changed.connect(self._select_recipe)
        self.on_workspace_changed()

    def on_workspace_changed(self) -> None:
        view = self.workspace.view
        if view is not self._synced_binding:  # the console or a button changed the current image
            self._synced_binding = view
            if view is not None and view.image_layers in self.image.choices:
                set_values_silently((self.image, view.image_layers))
                self._sync_with_viewer()
        super().on_workspace_changed()
        self.join_study.visible = self._find_joinable_study() is not None
        if self.existing_labels is not None:
            # The result of Find cells is in use already, so it alone offers no choice.
            found_layer = view.source_layer if view and get_role(view.source_layer) else None
            self.existing_labels.visible = any(
                layer and layer is not found_layer for layer in self.existing_labels.choices
            )

    def on_image_changed(self) -> None:
        super().on_image_changed()
        if (study := self._find_joinable_study()) is not None and (
            stack := self.get_stack()
        ) is not None:
            set_values_silently(
                (self.join_study, matches_study(study, get_source_path(self.image.value[0]), stack))
            )
            self._choose_study()
        if self.image.value and self.get_binding() is None and not self._can_be_mask():
            self.workspace.hide_other_views(keep=self.image.value, remove_managed=False)
            if not any(layer.visible for layer in self.image.value):  # another scene of a file
                for layer in self.image.value:
                    layer.visible = True

    def _can_be_mask(self) -> bool:
        """Return whether the selected image could be a label mask for the current image."""
        view = self.workspace.view
        stack = self.get_stack()
        is_single_channel = stack is not None and len(stack.planes[0].channels) == 1
        return bool(
            view
            and stack
            and is_single_channel
            and view.labels_layer is None
            and stack.label_shape == view.image.stack.label_shape
        )

    def _find_joinable_study(self) -> Study | None:
        if not self.image.value or self.get_binding() is not None:
            return None
        study = self.workspace.studies.find_compatible_study(self.propose_recipe_name())
        return study if study and study.images else None

    def _choose_study(self) -> None:
        if self.join_study.value:
            self.workspace.standalone_images.discard(self.image.value)
        else:
            self.workspace.standalone_images.add(self.image.value)
        self.workspace.changed.emit()

    def on_segmented(self, labels_layer: Any) -> None:
        set_values_silently((self.existing_labels, ""))

    def _select_image(self) -> None:
        if self.get_binding() is not None:
            self.status.call_operation(layers.pick_image, self.image.value)

    def _select_recipe(self, name: str) -> None:
        self.selected_recipe = name

    def _use_labels(self) -> None:
        if labels_layer := self.existing_labels.value:
            self.status.run_operation(
                "Reading labels", lambda: self._create_labels_coroutine(labels_layer)
            )

    def _create_labels_coroutine(self, labels_layer: Any) -> StepCoroutine[Any]:
        try:
            self.require_stack_kind()
        except CellClassError:
            set_values_silently((self.existing_labels, ""))  # allow selecting the same layer again
            raise
        if self.planes.value == "crops":
            self.workspace.bind_image(self.image.value, crops=True)
        settings = self.read_settings(self.channel, self.segment_channel)
        return layers.use_cells.work(
            self.viewer, self.image.value, labels_layer, self.get_selected_recipe(), **settings
        )


class ImagesTab(QWidget):
    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self.form = CellsForm(status)
        self.form.margins = 0, 0, 0, 0
        self.dab = DabPane(self.form)
        self.markers = MarkerPane(self.form)
        self.adaptation = AdaptationPane(self.form)
        self.regions = RegionsPane(self.form)
        self.open_button = components.create_menu_button("Open")
        menu = self.open_button.menu()
        self.open_image = menu.addAction("Image or slide…", self._open_image)
        self.open_folder = menu.addAction("Folder of images…", lambda: self._open_directory())
        self.open_labelled = menu.addAction("Folder with labels…", self._open_labelled_directory)
        self.open_study = menu.addAction("Study, results or class folders…", self._browse_study)
        self.open_table = menu.addAction("Table of images (CSV or Excel)…", self._open_table)
        self.pairing = components.limit_width(QComboBox())
        self.channel_pattern = components.LineEdit()
        self.pairing.addItems(list(_FILE_OPTIONS))
        self.pairing.setToolTip("How the files of channels and planes are combined.")
        self.channel_pattern.setPlaceholderText(r"e.g. _(nuc|cyto)$ or _(?P<z>\d+)$")
        self.channel_pattern.hide()
        self._directory = ""  # the most recently opened directory
        self._mask_suffix: str | None = None  # of its label files
        self.rule = components.limit_width(QComboBox())
        self.pattern = components.LineEdit()
        self.preview = components.create_label()
        self.rule.addItems(list(_SPECIMEN_RULES))
        self.pattern.setPlaceholderText(r"e.g. well\d+")
        self.pattern.hide()
        self.group = components.create_button(
            "Group",
            self._group_specimens,
            "Images of one specimen share one call and one validation fold.",
        )
        self.group.setFixedWidth(self.group.sizeHint().width() + 20)
        self.images = ThumbnailView()
        self.remove = components.create_button("Remove image from study", self._remove_image)
        grouping = components.create_row(self.rule, self.group)
        self._multi_image_controls = components.create_column(
            grouping, self.pattern, self.preview, self.images, self.remove
        )
        self._file_controls = components.create_column(self.pairing, self.channel_pattern)
        self._cache_key: object = None
        self._study_id = ""
        layout = QVBoxLayout(self)
        panes = self.dab, self.markers, self.adaptation, self.regions
        for widget in (self.form.native, *panes, self.open_button, self._file_controls):
            layout.addWidget(widget)
        layout.addWidget(self._multi_image_controls, 100)
        layout.addStretch(1)
        self.rule.currentIndexChanged.connect(self._show_preview)
        self.pattern.textChanged.connect(self._show_preview)
        self.pairing.currentIndexChanged.connect(self._on_channel_rule_changed)
        self.channel_pattern.returnPressed.connect(self._on_channel_rule_changed)
        self.images.clicked.connect(self._show_image)
        status.changed.connect(self._refresh_images)
        self._refresh_images()

    def _refresh_images(self) -> None:
        state = self._workspace.state
        images = list(state.images)
        colours = dict(state.classes)
        self._multi_image_controls.setVisible(len(images) > 1)
        # Combining the files differently reopens the directory, which would discard edits.
        self._file_controls.setVisible(
            bool(self._directory) and not any(image.has_edits for image in images)
        )
        if state.id != self._study_id and images:
            self._study_id = state.id
            self.rule.setCurrentText(_WELL_RULE if images[0].record.position else _IMAGE_RULE)
        reader = state.reader if state.blind else None
        classes = [get_image_class(image, reader) for image in images]
        if (cache_key := ([image.key for image in images], classes, colours)) != self._cache_key:
            self._cache_key = cache_key
            scroll_position = self.images.verticalScrollBar().value()
            self.images.thumbnail_model.set_items(
                ThumbnailSource(
                    len(images),
                    key=lambda row: images[row].key,
                    render=lambda row, _: thumbnails.render_image(images[row]),
                    caption=lambda row: images[row].name,
                    colour=lambda row: colours.get(
                        classes[row] or "", "black" if classes[row] else None
                    ),
                )
            )
            self.images.doItemsLayout()
            self.images.verticalScrollBar().setValue(scroll_position)
            self._show_preview()
        if state.current_image in images:
            self.images.setCurrentIndex(
                self.images.thumbnail_model.index(images.index(state.current_image))
            )

    def _get_specimen_rule(self) -> str | None:
        rule = _SPECIMEN_RULES[self.rule.currentText()]
        return self.pattern.text() if rule == "" else rule

    def _show_preview(self) -> None:
        self.pattern.setVisible(_SPECIMEN_RULES[self.rule.currentText()] == "")
        specimen_count = len({image.record.specimen for image in self._workspace.state.images})
        try:
            groups = layers.preview_specimens(self._status.viewer, self._get_specimen_rule())
        except CellClassError as error:
            self.preview.setText(str(error))
            return
        examples = ", ".join(
            f"{name} ({len(groups[name])})" for name in list(groups)[:_MAX_PREVIEW_SPECIMENS]
        )
        ellipsis = ", …" if len(groups) > _MAX_PREVIEW_SPECIMENS else ""
        self.preview.setText(
            f"Specimens: {specimen_count} now, {len(groups)} after grouping: {examples}{ellipsis}"
        )

    def _group_specimens(self) -> None:
        self._status.call_operation(layers.group_specimens, self._get_specimen_rule())
        self._show_preview()

    def _remove_image(self) -> None:
        image = self._workspace.state.current_image
        if image and (
            not image.has_edits
            or components.request_confirmation(
                self, f"Discard your annotations and edits on {image.name}?"
            )
        ):
            self._status.run_step("Removing", layers.remove_image)

    def _show_image(self, index: Any) -> None:
        image_index = index.row()
        self._status.run_step("Opening", layers.show_image, image_index, live=True)

    def _open_image(self) -> None:
        if path := components.select_file(self, "Open image", _IMAGE_FILE_FILTER):
            self._status.run_step("Opening", layers.open_image, path)

    def _open_labelled_directory(self) -> None:
        prompt = "Suffix of each image's label file, such as _cp_masks for Cellpose:"
        if suffix := components.request_text(self, prompt, "_cp_masks"):
            self._open_directory(suffix)

    def _open_directory(self, mask_suffix: str | None = None) -> None:
        if directory := components.select_directory(self, "Open a folder of images"):
            if is_study(directory):
                self._open_study(directory)
            else:
                self._directory, self._mask_suffix = directory, mask_suffix
                self._read_directory()

    def _on_channel_rule_changed(self) -> None:
        by_pattern = self.pairing.currentText() == _PATTERN_ENTRY
        self.channel_pattern.setVisible(by_pattern)
        if self.channel_pattern.text() or not by_pattern:
            self._read_directory()

    def _read_directory(self) -> None:
        options = _FILE_OPTIONS[self.pairing.currentText()]
        if self.pairing.currentText() == _PATTERN_ENTRY and (text := self.channel_pattern.text()):
            options = {"layout" if "(?P<" in text else "channels_from": text}
        options = options | {"masks": self._mask_suffix}
        self._open_path(layers.open_folder, self._directory, self.form.selected_recipe, **options)

    def _browse_study(self) -> None:
        self._open_study(
            components.select_directory(self, "Open a study, results or class folders")
        )

    def _open_study(self, path: str) -> None:
        image_directory = None
        if path and (moved_images := list_moved_images(path)):
            title = f"Select the folder that now contains {format_truncated_list(moved_images, 1)}"
            image_directory = components.select_directory(self, title) or None
        self._open_path(layers.open_study, path, image_directory=image_directory)

    def _open_table(self) -> None:
        self._open_path(
            layers.open_study,
            components.select_file(self, "Open a data set table", components.TABLE_FILE_FILTER),
        )

    def _open_path(
        self, operation: Any, path: str, recipe: str | None = None, **options: Any
    ) -> None:
        if path:
            self._directory = path if operation is layers.open_folder else ""
            self._file_controls.setVisible(bool(self._directory))
            self._status.run_step("Opening", operation, path, recipe, **options)

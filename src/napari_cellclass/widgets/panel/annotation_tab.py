"""The Annotate tab: the class list and the annotation controls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from qtpy.QtWidgets import (
    QAbstractItemView,
    QVBoxLayout,
    QWidget,
)

from napari_cellclass import layers
from napari_cellclass.assays.class_names import CLASS_PRESETS, NEGATIVE
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.models.built_in import has_thresholds
from napari_cellclass.study import status_text
from napari_cellclass.study.annotations import get_image_class
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.regions_pane import DrawButton
from napari_cellclass.widgets.status import StatusBar

_ANNOTATION_HELP = (
    "Click a cell to annotate it; right-click to clear it. Keys 1-9 select the class. Hold H to "
    "hide the overlays. White outlines are annotated cells; dashed ones are uncertain."
)
_LABEL_EDITING_HELP = (
    "Click a missed nucleus to add it. With Shift: drag across a cell to split it, drag from one "
    "cell into another to merge them, or right-click to delete a cell."
)


class AnnotationTab(QWidget):
    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self.previous = components.create_button(
            "◀", partial(self._switch_image, -1), "Previous image"
        )
        self.next = components.create_button("▶", partial(self._switch_image, 1), "Next image")
        self.position_label = components.create_label()
        self._navigation_row = components.create_row(self.previous, self.position_label, self.next)
        self._navigation_row.layout().setStretch(1, 1)
        self.classes = components.Table(max_visible_rows=9)
        self.classes.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.new_class = components.LineEdit(placeholderText="New class, then Enter")
        self.class_presets = components.create_menu_button("Class presets")
        for name in CLASS_PRESETS:
            self.class_presets.menu().addAction(
                name, partial(self._add_classes, CLASS_PRESETS[name])
            )
        self.edit_class = components.create_menu_button("Edit class")
        self.rename = self.edit_class.menu().addAction("Rename or merge…", self._rename_class)
        self.delete = self.edit_class.menu().addAction(
            "Delete with its annotations", self._delete_class
        )
        self.undo = components.create_button(
            "Undo", partial(status.call_operation, layers.undo), "Ctrl+Z"
        )
        self.redo = components.create_button(
            "Redo", partial(status.call_operation, layers.redo), "Ctrl+Shift+Z"
        )
        self.apply_to_all = components.create_button(
            "Apply class to all cells",
            self._annotate_image,
            "Annotate all cells of this image with the selected class.",
        )
        self.area = DrawButton(
            status,
            "Annotate area",
            operation=self._begin_area,
            tooltip="Draw around cells to give them all the selected class.",
        )
        self.negative = components.create_button(
            "Negative well",
            partial(status.call_operation, layers.teach_image, NEGATIVE),
            "Mark this well as a negative control, which sets the cut-off.",
        )
        self.clear = components.create_button(
            "Clear",
            partial(status.call_operation, layers.teach_image, None),
            "Remove the class that was applied to all cells.",
        )
        self.unload_model = components.create_button(
            "Train a new model",
            partial(status.call_operation, layers.use_model, None),
            "Unload the model. While it is loaded, clicks only correct its predictions.",
        )
        self.accuracy = components.create_label()
        self._annotation_help = components.create_label(_ANNOTATION_HELP)
        self._label_editing_help = components.create_label(_LABEL_EDITING_HELP)
        self._cache_key: object = None
        layout = QVBoxLayout(self)
        for widget in (
            self._navigation_row,
            self.classes,
            components.create_row(self.new_class, self.class_presets),
            components.create_row(self.edit_class, self.undo, self.redo),
            components.create_row(self.apply_to_all, self.area, self.negative, self.clear),
            self._annotation_help,
            self._label_editing_help,
            self.accuracy,
            self.unload_model,
        ):
            layout.addWidget(widget)
        layout.addStretch()
        self.classes.cellClicked.connect(self._select_class)
        self.new_class.returnPressed.connect(self._add_class)
        status.changed.connect(self._refresh_controls)
        self._refresh_controls()

    def _refresh_controls(self) -> None:
        state = self._workspace.state
        image = self._workspace.state.current_image
        counts = {} if state.blind else self._workspace.annotation_counts
        if (cache_key := (list(state.classes.items()), counts)) != self._cache_key:
            self._cache_key = cache_key
            rows = [
                [
                    f"{shortcut}  {name}" if shortcut <= 9 else name,
                    *status_text.format_annotation_counts(counts.get(name)),
                ]
                for shortcut, name in enumerate(state.classes, 1)
            ]
            self.classes.set_rows(["Class", "Annotated", "Specimens"], rows)
            self.classes.set_row_colours(state.classes.values())
            for row, name in enumerate(state.classes):
                if name in counts and counts[name][1] == 1:
                    self.classes.item(row, 2).setToolTip(status_text.SINGLE_SPECIMEN_TOOLTIP)
        if state.selected_class is not None:
            self.classes.selectRow(list(state.classes).index(state.selected_class))
        image_class = image and get_image_class(image, state.reader if state.blind else None)
        self._navigation_row.setVisible(len(state.images) > 1 or bool(image_class))
        if image is not None:
            position_text = f"{state.images.index(image) + 1} of {len(state.images)}: {image.name}"
            self.position_label.setText(
                f"{position_text} (all cells: {image_class})" if image_class else position_text
            )
        has_classes = state.selected_class is not None
        has_cells = bool(image and (image.label_index or (image.is_large and image.shows_cells)))
        self._annotation_help.setVisible(has_classes)
        self._label_editing_help.setVisible(
            has_classes and has_cells and not (image and image.record.options.crops)
        )
        # Classes that thresholds assign are edited through the thresholds.
        is_annotating = has_classes and not (
            has_thresholds(state.recipe)
            and state.classes.keys() <= state.imported_classes
            and not (state.annotated_images or state.loaded_model)
        )
        self.edit_class.setVisible(is_annotating)
        self.apply_to_all.setVisible(is_annotating and has_cells)
        self.area.setVisible(
            is_annotating
            and image is not None
            and not image.record.options.crops
            and not state.assay.control
        )
        self.negative.setVisible(state.assay.control is not None)
        self.clear.setVisible(bool(image_class))
        self.unload_model.setVisible(state.loaded_model is not None)
        components.set_label_text(
            self.accuracy, status_text.describe_accuracy(state, self._workspace.validation_result)
        )

    def _switch_image(self, offset: int) -> None:
        self._status.run_step("Opening", layers.step_image, offset)

    def _select_class(self, row: int, _: int) -> None:
        self._status.call_operation(layers.pick_class, list(self._workspace.state.classes)[row])
        self._status.focus_canvas()  # so that the number keys also select classes

    def _add_classes(self, names: Sequence[str]) -> None:
        self._status.call_operation(layers.add_classes, names)
        if not self._status.runners.main.error:
            self._status.call_operation(layers.pick_class, names[0])

    def _add_class(self) -> None:
        if name := self.new_class.text().strip():
            self._add_classes([name])
            self.new_class.clear()
        else:
            self._status.focus_canvas()

    def _rename_class(self) -> None:
        old_name = self._workspace.state.selected_class or ""
        if new_name := components.request_text(self, "New or existing class name:", old_name):
            self._status.call_operation(layers.rename_class, old_name, new_name)

    def _delete_class(self) -> None:
        self._status.call_operation(layers.rename_class, self._workspace.state.selected_class, None)

    def _begin_area(self, viewer: Any) -> None:
        layers.draw_area(viewer).events.data.connect(self._on_area_drawn)

    def _on_area_drawn(self, event: Any) -> None:
        if event.action != "added":
            return
        shapes, name = event.source, self._workspace.state.selected_class

        def annotate_shapes() -> StepCoroutine[int]:
            try:
                return (yield from layers.annotate_area.work(self._status.viewer, shapes, name))
            finally:
                shapes.data = []

        self._status.run_operation(
            "Annotating",
            annotate_shapes,
            lambda count: self._status.report_result(f"Annotated {count:,} cells as {name}."),
        )

    def _annotate_image(self) -> None:
        self._status.call_operation(layers.teach_image, self._workspace.state.selected_class)

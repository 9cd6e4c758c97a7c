"""The Review tab: cell galleries, the confusion matrix, feature plots and reader agreement."""

from functools import partial
from typing import Any

from qtpy.QtWidgets import QCheckBox, QComboBox, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.assays.centroblasts import CentroblastAssay
from napari_cellclass.study import status_text
from napari_cellclass.study.review import MODEL_READER, CellList, Comparison
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.centroblast_pane import CentroblastPane
from napari_cellclass.widgets.panel.feature_pane import FeaturePane
from napari_cellclass.widgets.panel.gallery import ACCEPT, CLEAR, UNDO, Gallery
from napari_cellclass.widgets.status import StatusBar

QUEUE_MODE = "Suggested cells to annotate"
BY_CLASS_MODE = "By class"
CONFUSION_MODE = "Confusion matrix"
COUNT_MODE = "Centroblast count"
READERS_MODE = "Readers and blind reading"
FEATURES_MODE = "Features and plot"
_MODES = (QUEUE_MODE, BY_CLASS_MODE, CONFUSION_MODE, FEATURES_MODE, COUNT_MODE, READERS_MODE)
_UNNAMED = "(unnamed)"
_PAGE_SIZE = 12  # annotations after which the queue is ranked again
_GALLERY_HELP = "Enter accepts, 1-9 set the class, Delete clears."
_PLOT_HELP = "Click a point to see its cell, or lasso points to annotate them."


class ReviewTab(QWidget):
    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self._viewer = status.viewer
        self._comparison: Comparison | None = None
        self._cache_key: tuple[Any, ...] | None = None
        self._is_reviewing = False
        self._remaining_in_page = _PAGE_SIZE
        self.mode = components.limit_width(QComboBox())
        self.class_filter = components.limit_width(QComboBox())
        self.mode.addItems(_MODES)
        self.reader = components.LineEdit(placeholderText="Reader's name")
        self.blind = QCheckBox("blind")
        self.blind.setToolTip("Hide the predictions and the other readers' annotations.")
        self.first_reader = components.limit_width(QComboBox())
        self.second_reader = components.limit_width(QComboBox())
        self.compare = components.create_button("Compare", self._compare_readers)
        self.count = CentroblastPane(status)
        self.summary = components.create_label()
        self.key_help = components.create_label()
        self.matrix = components.ConfusionMatrixTable()
        self.gallery = Gallery(status)
        self._comparison_row = components.create_row(
            self.first_reader, self.second_reader, self.compare
        )
        self.feature_pane = FeaturePane(status)
        self._widget_by_mode = {
            FEATURES_MODE: self.feature_pane,
            BY_CLASS_MODE: self.class_filter,
            COUNT_MODE: self.count,
            READERS_MODE: components.create_column(
                components.create_row(self.reader, self.blind), self._comparison_row
            ),
        }
        layout = QVBoxLayout(self)
        for widget in (self.mode, *self._widget_by_mode.values(), self.summary, self.matrix):
            layout.addWidget(widget, 1 if widget is self.count else 0)
        layout.addWidget(self.gallery, 1)
        layout.addWidget(self.key_help)
        self.mode.currentIndexChanged.connect(self._switch_mode)
        self.class_filter.currentIndexChanged.connect(self._switch_mode)
        self.reader.editingFinished.connect(self._set_reader)
        self.blind.clicked.connect(self._set_reader)
        self.feature_pane.cells_selected.connect(self._show_selection)
        self.matrix.entry_selected.connect(self._show_matrix_entry)
        self.gallery.command_entered.connect(self._on_command)
        self.gallery.thumbnail_model.modelReset.connect(self._update_key_help)
        self.gallery.selectionModel().selectionChanged.connect(self._update_key_help)
        status.changed.connect(self._refresh_controls)
        self._switch_mode()

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._refresh_controls()

    def _switch_mode(self) -> None:
        mode = self.mode.currentText()
        for name, widget in self._widget_by_mode.items():
            widget.setVisible(name == mode)
        self._comparison = self._cache_key = None
        self._is_reviewing = False
        for widget in (self.summary, self.matrix):
            widget.hide()
        for widget in (self.gallery, self.key_help):
            widget.setVisible(mode != COUNT_MODE)
        self.gallery.show_cells(None)
        self._refresh_controls()

    def _refresh_controls(self) -> None:
        state = self._workspace.state
        mode = self.mode.currentText()
        is_centroblast_assay = isinstance(state.assay, CentroblastAssay)
        components.set_entries(
            self.mode, [name for name in _MODES if is_centroblast_assay or name != COUNT_MODE]
        )
        if mode != self.mode.currentText():
            self._switch_mode()
            return
        components.set_entries(self.class_filter, list(state.classes))
        readers = [reader or _UNNAMED for reader in state.readers]
        components.set_entries(self.first_reader, readers)
        components.set_entries(self.second_reader, [MODEL_READER, *readers])
        self.blind.setChecked(state.blind)
        self._comparison_row.setVisible(not state.blind)
        if not self.reader.hasFocus():
            self.reader.setText(state.reader)
        reading = state.id, state.blind, state.reader
        if self._cache_key is not None and self._cache_key[0] != reading:
            self._switch_mode()
            return
        validation = self._workspace.validation_result if mode == CONFUSION_MODE else None
        cache_key = reading, self._workspace.revision, state.model, validation
        if self.isVisible() and cache_key != self._cache_key:
            self._cache_key = cache_key
            self._load_mode(mode)

    def _load_mode(self, mode: str) -> None:
        state = self._workspace.state
        # Do not reorder a list that the reader has partly reviewed.
        is_partly_reviewed = (
            self._is_reviewing and self.gallery.cells is not None and len(self.gallery.cells) > 0
        )
        if mode == QUEUE_MODE or (mode == READERS_MODE and state.blind):
            if not is_partly_reviewed:
                self._fetch_cells(partial(layers.review_queue.work, self._viewer), self._show_page)
        elif mode == BY_CLASS_MODE and not is_partly_reviewed:
            self._fetch_cells(
                partial(layers.cells_of_class.work, self._viewer, self.class_filter.currentText()),
                self.gallery.show_cells,
            )
        elif mode == FEATURES_MODE:
            self.feature_pane.load_features()
        elif mode == CONFUSION_MODE:
            components.set_label_text(
                self.summary,
                status_text.describe_accuracy(state, self._workspace.validation_result)
                or "Annotate cells of two classes first.",
            )
            if self._workspace.validation_result is not None and not state.blind:
                self._show_matrix(
                    self._workspace.validation_result,
                    "annotated ↓ predicted →",
                    keep_cells=is_partly_reviewed,
                )

    def _update_key_help(self, *_: object) -> None:
        cells = self.gallery.cells
        selection_text = (
            f"{len(self.gallery.get_selected_rows()):,} of {len(cells):,} selected. "
            if cells
            else ""
        )
        mode = self.mode.currentText()
        key_help = _PLOT_HELP if mode == FEATURES_MODE and not cells else _GALLERY_HELP
        self.key_help.setText(selection_text + key_help)

    def _fetch_cells(self, create_coroutine: Any, on_result: Any) -> None:
        mode = self.mode.currentText()

        def handle_result(cells: Any) -> None:
            if mode == self.mode.currentText():
                on_result(cells)

        self._status.run_in_background(f"Gallery {id(self)}", create_coroutine, handle_result)

    def _show_page(self, cells: Any) -> None:
        self._is_reviewing = False
        self._remaining_in_page = _PAGE_SIZE
        self.gallery.show_cells(cells)

    def _show_matrix(
        self, comparison: Comparison, corner_label: str, *, keep_cells: bool = False
    ) -> None:
        self._comparison = comparison
        agreement = comparison.agreement
        self.matrix.show_counts(
            agreement.classes, agreement.matrix, self._workspace.state.classes, corner_label
        )
        if not keep_cells:
            self.gallery.show_cells(comparison.disputed)

    def _show_selection(self, cells: CellList) -> None:
        self.gallery.show_cells(cells)
        self.gallery.setFocus()
        self.gallery.select_all_rows()

    def _show_matrix_entry(self, row_class: str, column_class: str) -> None:
        if self._comparison is not None:
            self.gallery.show_cells(self._comparison.square(row_class, column_class))

    def _on_command(self, command: str | int) -> None:
        if command == UNDO:
            self._is_reviewing = False  # reload the list, to restore the undone cells
            self._status.call_operation(layers.undo)
            return
        names = list(self._workspace.state.classes)
        valid_commands = (ACCEPT, CLEAR, *range(len(names)))
        if command not in valid_commands or (cells := self.gallery.pop_selection()) is None:
            return
        self._remaining_in_page -= len(cells)
        self._is_reviewing = self._remaining_in_page > 0 or self.mode.currentText() != QUEUE_MODE
        name = names[command] if isinstance(command, int) else None
        self._status.call_operation(
            layers.teach_cells, cells, cells.classes if command == ACCEPT else name
        )

    def _set_reader(self) -> None:
        state = self._workspace.state
        if (self.reader.text(), self.blind.isChecked()) != (state.reader, state.blind):
            self._status.call_operation(
                layers.begin_reading, self.reader.text(), blind=self.blind.isChecked()
            )

    def _compare_readers(self) -> None:
        first_reader, second_reader = (
            box.currentText().replace(_UNNAMED, "")
            for box in (self.first_reader, self.second_reader)
        )

        def show_comparison(comparison: Comparison) -> None:
            components.set_label_text(self.summary, comparison.agreement.format_summary())
            self._show_matrix(comparison, "first ↓ second →")

        self._status.run_step(
            "Comparing",
            layers.compare_readings,
            first_reader,
            second_reader,
            on_result=show_comparison,
        )

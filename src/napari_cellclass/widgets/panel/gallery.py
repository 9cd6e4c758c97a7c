"""Gallery of cell thumbnails, annotated with the keyboard."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from qtpy.QtCore import QItemSelection, QItemSelectionModel, Qt, Signal
from qtpy.QtGui import QKeySequence
from qtpy.QtWidgets import QAbstractItemView

from napari_cellclass import layers
from napari_cellclass._utils.arrays import Array
from napari_cellclass.layers.display_settings import get_display_settings
from napari_cellclass.results.rendering import DETAIL_SIZE, THUMBNAIL_SIZE, DisplaySettings
from napari_cellclass.study import thumbnails
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.review import CellList
from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView
from napari_cellclass.widgets.status import StatusBar

ACCEPT, REJECT, CLEAR, UNDO = "accept", "reject", "clear", "undo"
_MIN_VISIBLE_FRACTION = 0.7  # fraction of a thumbnail's height that must be in the viewport
_KEY_COMMANDS = {
    Qt.Key.Key_Return: ACCEPT,
    Qt.Key.Key_Enter: ACCEPT,
    Qt.Key.Key_Y: ACCEPT,
    Qt.Key.Key_N: REJECT,
    Qt.Key.Key_Delete: CLEAR,
    Qt.Key.Key_Backspace: CLEAR,
}


def _render_thumbnail(cells: CellList, is_detailed: bool, row: int, key: Any) -> Array:
    render = thumbnails.render_cell_detail if is_detailed else thumbnails.render_cell
    return render(*cells.get_cell(row), display=key[-1])


class Gallery(ThumbnailView):
    # Carries ACCEPT, REJECT, CLEAR, UNDO, or a zero-based class index.
    command_entered = Signal(object)

    def __init__(self, status: StatusBar, *, is_detailed: bool = False) -> None:
        super().__init__(tile_size=DETAIL_SIZE if is_detailed else THUMBNAIL_SIZE)
        self._is_detailed = is_detailed
        self._status = status
        self.cells: CellList | None = None
        self.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.clicked.connect(self._show_cell)
        self._displays: dict[int, DisplaySettings | None] = {}  # keyed by `StudyImage.key`
        self._seen_rows: set[int] = set()  # rows that have been visible in the viewport
        status.changed.connect(self._invalidate_displays)

    def show_cells(self, cells: CellList | None, *, keep_position: bool = False) -> None:
        row = max(self.currentIndex().row(), 0)
        scroll_position = self.verticalScrollBar().value()
        self.cells = cells
        colours = dict(self._status.workspace.state.classes)
        self._seen_rows = set()
        if cells is None:
            self.thumbnail_model.set_items(None)
            return
        self.thumbnail_model.set_items(
            ThumbnailSource(
                len(cells),
                key=lambda row: (
                    (image := cells.get_cell(row)[0]).cells,
                    cells.rows[row],
                    self._get_display(image),
                ),
                render=partial(_render_thumbnail, cells, self._is_detailed),
                caption=lambda row: cells.captions[row] or "",
                colour=lambda row: colours.get(cells.classes[row]) if cells.captions[row] else None,
            )
        )
        if keep_position:
            self.doItemsLayout()
            self.verticalScrollBar().setValue(scroll_position)
        if self.hasFocus() and len(cells):
            target_row = min(row if keep_position else 0, self.thumbnail_model.rowCount() - 1)
            self.setCurrentIndex(self.thumbnail_model.index(target_row))

    def select_all_rows(self) -> None:
        """Fetch and select all rows, for cells that were selected elsewhere, such as on a plot."""
        while self.thumbnail_model.canFetchMore(self.rootIndex()):
            self.thumbnail_model.fetchMore(self.rootIndex())
        self._select_rows(range(self.thumbnail_model.rowCount()))

    def selectAll(self) -> None:
        """Select only the visible rows, because the next key press annotates the selection."""
        self._select_rows(self._get_visible_rows())

    def mousePressEvent(self, event: Any) -> None:
        anchor = self.currentIndex().row()
        row = self.indexAt(event.pos()).row()
        if not event.modifiers() & Qt.KeyboardModifier.ShiftModifier or min(anchor, row) < 0:
            super().mousePressEvent(event)
            return
        self.setFocus()
        self._record_visible_rows()
        # Select in row-major order; Qt would select the rectangle between `anchor` and `row`.
        self._select_rows(self._seen_rows & {*range(min(anchor, row), max(anchor, row) + 1)})

    def _select_rows(self, rows: Iterable[int]) -> None:
        selection = QItemSelection()
        for _, run in groupby(enumerate(sorted(rows)), lambda pair: pair[1] - pair[0]):
            indices = [self.thumbnail_model.index(row) for _, row in run]
            selection.select(indices[0], indices[-1])
        self.selectionModel().select(selection, QItemSelectionModel.SelectionFlag.ClearAndSelect)

    def _get_visible_rows(self) -> list[int]:
        """Return the rows with at least `_MIN_VISIBLE_FRACTION` of their height in the viewport."""
        viewport_rect = self.viewport().rect()
        rows = range(self.thumbnail_model.rowCount())
        tiles = (self.visualRect(self.thumbnail_model.index(row)) for row in rows)
        return [
            row
            for row, tile in zip(rows, tiles, strict=True)
            if (tile & viewport_rect).height() >= _MIN_VISIBLE_FRACTION * tile.height() > 0
        ]

    def _record_visible_rows(self) -> None:
        self._seen_rows.update(self._get_visible_rows())

    def _get_display(self, image: StudyImage) -> DisplaySettings | None:
        if image.key not in self._displays:
            self._displays[image.key] = get_display_settings(self._status.workspace, image)
        return self._displays[image.key]

    def _invalidate_displays(self) -> None:
        self._displays = {}
        self.viewport().update()

    def paintEvent(self, event: Any) -> None:
        self._record_visible_rows()
        super().paintEvent(event)

    def pop_selection(self) -> CellList | None:
        """Remove the selected cells from the gallery and return them."""
        cells = self.cells
        rows = self.get_selected_rows()
        if cells is None or not rows:
            return None
        self.setCurrentIndex(self.thumbnail_model.index(rows[0]))
        self.show_cells(cells[np.delete(np.arange(len(cells)), rows)], keep_position=True)
        return cells[rows]

    def accepts_key(self, event: Any) -> bool:
        return self._get_command(event) is not None

    def keyPressEvent(self, event: Any) -> None:
        if event.matches(QKeySequence.StandardKey.Undo):
            self.command_entered.emit(UNDO)
        elif (command := self._get_command(event)) is not None:
            self.command_entered.emit(command)
        else:
            previous_index = self.currentIndex()
            super().keyPressEvent(event)
            if self.currentIndex() != previous_index:
                self._record_visible_rows()
                self._select_rows(
                    self._seen_rows & {*self.get_selected_rows()} | {self.currentIndex().row()}
                )
                self._show_cell(self.currentIndex())

    def _get_command(self, event: Any) -> str | int | None:
        if event.text() and event.text() in "123456789":
            return int(event.text()) - 1
        return _KEY_COMMANDS.get(event.key())

    def _show_cell(self, index: Any) -> None:
        cells = self.cells
        row = index.row()
        if cells is not None and row >= 0:
            self._status.run_step("Going to the cell", layers.go_to_cell, cells, row, live=True)

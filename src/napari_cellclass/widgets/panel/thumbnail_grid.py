"""List view whose thumbnails are rendered lazily, in the background, as they become visible."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractListModel, QEvent, QModelIndex, QRect, QSize, Qt, QTimer
from qtpy.QtGui import QColor, QImage, QPainter, QPen, QPixmap
from qtpy.QtWidgets import QAbstractItemView, QListView, QStyle, QStyledItemDelegate

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.widgets.components import format_tooltip
from napari_cellclass.widgets.runner import render_in_background

_PAGE_SIZE = 120  # rows per `fetchMore` call
_POLL_INTERVAL_MS = 25
_MAX_CACHE_SIZE = 2000  # pixmaps in the cache
# Sizes in screen pixels. Four tiles fit across a narrow dock.
_TILE_SIZE = 72
_BORDER_WIDTH = 3
_CAPTION_HEIGHT = 15
_ROW_HEIGHT = 56
_NO_PARENT = QModelIndex()


@dataclass(frozen=True)
class ThumbnailSource:
    count: int
    key: Callable[[int], object]  # cache key of a row; equal keys share one thumbnail
    render: Callable[[int, Any], Array]  # takes (row, key); runs on a worker thread
    caption: Callable[[int], str]
    colour: Callable[[int], str | None]


def _render_thumbnail(items: ThumbnailSource, row: int, key: object) -> Array:
    """Return the thumbnail of `row`; on failure, log the error and return a cross."""
    logger = logging.getLogger("napari_cellclass")
    try:
        return items.render(row, key)
    except CellClassError as error:
        logger.warning("%s", error)
    except Exception:
        logger.exception("Failed to render the thumbnail of row %d.", row)
    y, x = np.abs(np.mgrid[:_TILE_SIZE, :_TILE_SIZE] - _TILE_SIZE // 2)
    return np.where((np.abs(y - x) < 2)[..., None], [213, 94, 0], 40).astype(np.uint8)


class _ThumbnailModel(QAbstractListModel):
    def __init__(self, parent: QListView) -> None:
        super().__init__(parent)
        self.items: ThumbnailSource | None = None
        self._view = parent
        self._row_count = 0
        self._pixmap_cache: dict[object, QPixmap] = {}
        self._pending_renders: dict[object, Future[Array]] = {}
        # Poll the futures: a signal from the worker thread could crash during model deletion.
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._collect_renders)

    def set_items(self, items: ThumbnailSource | None) -> None:
        self.beginResetModel()
        self.items = items
        self._row_count = min(items.count, _PAGE_SIZE) if items else 0
        self._pending_renders = {
            key: future for key, future in self._pending_renders.items() if not future.cancel()
        }
        self.endResetModel()

    def rowCount(self, parent: QModelIndex = _NO_PARENT) -> int:
        return self._row_count

    def canFetchMore(self, parent: QModelIndex) -> bool:
        return self.items is not None and self._row_count < self.items.count

    def fetchMore(self, parent: QModelIndex) -> None:
        assert self.items is not None
        rows = min(self.items.count, self._row_count + _PAGE_SIZE)
        self.beginInsertRows(_NO_PARENT, self._row_count, rows - 1)
        self._row_count = rows
        self.endInsertRows()

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if self.items is None or role not in (
            Qt.ItemDataRole.DisplayRole,
            Qt.ItemDataRole.ToolTipRole,
        ):
            return None
        caption = self.items.caption(index.row())
        return caption if role == Qt.ItemDataRole.DisplayRole else format_tooltip(caption)

    def get_pixmap(self, row: int) -> QPixmap | None:
        items = self.items
        assert items is not None
        key = items.key(row)
        if key not in self._pixmap_cache and key not in self._pending_renders:
            self._pending_renders[key] = render_in_background(
                lambda: _render_thumbnail(items, row, key)
            )
            self._timer.start()
        return self._pixmap_cache.get(key)

    def _collect_renders(self) -> None:
        for key in [key for key, future in self._pending_renders.items() if future.done()]:
            self._cache_pixmap(key, self._pending_renders.pop(key).result())
        if not self._pending_renders:
            self._timer.stop()

    def _cache_pixmap(self, key: object, pixels: Array) -> None:
        height, width, _ = pixels.shape
        data = pixels.tobytes()
        image = QImage(data, width, height, 3 * width, QImage.Format.Format_RGB888)
        if len(self._pixmap_cache) >= _MAX_CACHE_SIZE:
            del self._pixmap_cache[next(iter(self._pixmap_cache))]
        self._pixmap_cache[key] = QPixmap.fromImage(image)
        self._view.viewport().update()


class _TileDelegate(QStyledItemDelegate):
    def __init__(self, parent: QListView, tile_size: int) -> None:
        super().__init__(parent)
        self._tile_size = tile_size

    def sizeHint(self, option: Any, index: QModelIndex) -> QSize:
        return QSize(self._tile_size, self._tile_size + _CAPTION_HEIGHT)

    def paint(self, painter: QPainter, option: Any, index: QModelIndex) -> None:
        tile = option.rect
        frame = QRect(tile.left(), tile.top(), tile.width(), tile.width())
        is_selected = bool(option.state & QStyle.StateFlag.State_Selected)
        painter.save()
        _paint_thumbnail(painter, frame, index)
        caption = QRect(tile.left(), frame.bottom() + 1, tile.width(), _CAPTION_HEIGHT)
        painter.setPen(QColor("white") if is_selected else option.palette.text().color())
        if is_selected:
            painter.fillRect(caption, QColor("#0072b2"))
        font = painter.font()
        font.setPixelSize(10)
        painter.setFont(font)
        elided_text = painter.fontMetrics().elidedText(
            index.data(), Qt.TextElideMode.ElideRight, tile.width()
        )
        painter.drawText(caption, Qt.AlignmentFlag.AlignCenter, elided_text)
        if is_selected:
            painter.setPen(QPen(QColor("white"), 2))
            painter.drawRect(
                frame.adjusted(_BORDER_WIDTH, _BORDER_WIDTH, -_BORDER_WIDTH, -_BORDER_WIDTH)
            )
        painter.restore()


class _RowDelegate(QStyledItemDelegate):
    """Delegate that paints a small thumbnail beside a caption, with its first line in bold."""

    def sizeHint(self, option: Any, index: QModelIndex) -> QSize:
        return QSize(_TILE_SIZE, _ROW_HEIGHT)

    def paint(self, painter: QPainter, option: Any, index: QModelIndex) -> None:
        tile = option.rect
        (heading, _, details) = index.data().partition("\n")
        is_selected = bool(option.state & QStyle.StateFlag.State_Selected)
        painter.save()
        if is_selected:
            painter.fillRect(tile, QColor("#0072b2"))
        _paint_thumbnail(painter, QRect(tile.left(), tile.top(), _ROW_HEIGHT, _ROW_HEIGHT), index)
        painter.setPen(QColor("white") if is_selected else option.palette.text().color())
        text_rect = tile.adjusted(_ROW_HEIGHT + 2 * _BORDER_WIDTH, 1, 0, 0)
        font = painter.font()
        font.setPixelSize(11)
        painter.setFont(font)
        painter.drawText(
            text_rect.adjusted(0, _CAPTION_HEIGHT, 0, 0), Qt.TextFlag.TextWordWrap, details
        )
        font.setBold(True)
        painter.setFont(font)
        painter.drawText(
            text_rect,
            0,
            painter.fontMetrics().elidedText(heading, option.textElideMode, text_rect.width()),
        )
        painter.restore()


def _paint_thumbnail(painter: QPainter, frame: QRect, index: QModelIndex) -> None:
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    painter.fillRect(frame, QColor(index.model().items.colour(index.row()) or "#777777"))
    if (pixmap := index.model().get_pixmap(index.row())) is not None:
        painter.drawPixmap(
            frame.adjusted(_BORDER_WIDTH, _BORDER_WIDTH, -_BORDER_WIDTH, -_BORDER_WIDTH), pixmap
        )


class ThumbnailView(QListView):
    def __init__(self, *, as_rows: bool = False, tile_size: int = _TILE_SIZE) -> None:
        super().__init__()
        self.thumbnail_model = _ThumbnailModel(self)
        self.setModel(self.thumbnail_model)
        self.setItemDelegate(_RowDelegate(self) if as_rows else _TileDelegate(self, tile_size))
        self.setFlow(QListView.Flow.TopToBottom if as_rows else QListView.Flow.LeftToRight)
        self.setWrapping(not as_rows)
        self.setTextElideMode(Qt.TextElideMode.ElideLeft)  # of a row's heading, such as a path
        self.setResizeMode(QListView.ResizeMode.Adjust)
        self.setUniformItemSizes(True)
        self.setSpacing(1)
        self.setMinimumHeight(
            4 * _ROW_HEIGHT + _CAPTION_HEIGHT if as_rows else tile_size + 2 * _CAPTION_HEIGHT
        )
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)

    def accepts_key(self, event: Any) -> bool:
        """Return whether this view handles the key `event` as a command."""
        return False

    def event(self, event: Any) -> bool:
        if event.type() == QEvent.Type.ShortcutOverride and self.accepts_key(event):
            event.accept()  # napari would otherwise delete the selected layer on Delete
            return True
        return bool(super().event(event))

    def select_row(self, row: int) -> None:
        """Select `row`, or the last row if `row` is out of range."""
        while row >= self.thumbnail_model.rowCount() and self.thumbnail_model.canFetchMore(
            _NO_PARENT
        ):
            self.thumbnail_model.fetchMore(_NO_PARENT)
        self.setCurrentIndex(
            self.thumbnail_model.index(min(row, self.thumbnail_model.rowCount() - 1))
        )

    def get_selected_rows(self) -> list[int]:
        return sorted(index.row() for index in self.selectedIndexes())

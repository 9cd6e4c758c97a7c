"""Transient drawings over the canvas: a label-editing stroke, or a ring around a cell."""

from collections.abc import Sequence
from typing import Any

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF
from qtpy.QtWidgets import QWidget


class CanvasOverlay(QWidget):
    """Transparent widget over the canvas.

    A napari layer would add an entry to the layer list and deselect the Labels layer.
    """

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.clear_path()

    def draw_stroke(self, pixels: Sequence[Any]) -> None:
        """Draw a polyline through `pixels`, a sequence of (x, y) canvas coordinates."""
        path = QPainterPath()
        path.addPolygon(QPolygonF([QPointF(x, y) for x, y in pixels]))
        self._show_path(path)

    def draw_ring(self, radius: float) -> None:
        """Draw a circle of `radius` at the canvas centre, to identify a cell in a dense field."""
        path = QPainterPath()
        path.addEllipse(QRectF(self.parent().rect()).center(), radius, radius)
        self._show_path(path)

    def clear_path(self) -> None:
        self._show_path(QPainterPath())

    def _show_path(self, path: QPainterPath) -> None:
        self._path = path
        self.resize(self.parent().size())
        self.setVisible(not path.isEmpty())
        self.update()

    def paintEvent(self, _: object) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for colour, width in (("black", 4), ("white", 2)):  # visible on any background
                painter.setPen(QPen(QColor(colour), width))
                painter.drawPath(self._path)

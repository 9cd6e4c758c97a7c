"""Scatter plot of cells coloured by class, with click and lasso selection."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_cellclass._utils.arrays import Int64
from napari_cellclass.classification.training_set import subsample_evenly
from napari_cellclass.layers.shapes import MARKER_COLOUR
from napari_cellclass.study.feature_inspection import CellPlot
from napari_cellclass.widgets.figures import DARK_BACKGROUND, DARK_FOREGROUND

_HEIGHT = 200  # screen pixels
_MAX_POINTS = 20_000  # unannotated cells are subsampled to this count
# Maximum movement during a click, and its distance from a point, in screen pixels.
_CLICK_TOLERANCE = 6


class CellPlotView(QWidget):
    # Both signals carry indices into `plot.cells`.
    clicked = Signal(int)
    lassoed = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.plot: CellPlot | None = None
        self.canvas: Any = None
        self._plotted_indices: Int64 = np.zeros(0, np.int64)
        self._points = np.zeros((0, 2))
        self._lasso: Any = None
        self._highlights: Any = None
        QVBoxLayout(self).setContentsMargins(0, 0, 0, 0)
        self.setFixedHeight(_HEIGHT)

    def draw_plot(self, plot: CellPlot, colours: Mapping[str, str]) -> None:
        axes = self._reset_axes()
        self.plot = plot
        is_finite = np.isfinite(plot.values).all(axis=1)
        unannotated_indices = subsample_evenly(
            np.flatnonzero(is_finite & ~plot.is_annotated), _MAX_POINTS
        )
        self._plotted_indices = np.r_[
            unannotated_indices, np.flatnonzero(is_finite & plot.is_annotated)
        ]
        self._points = plot.values[self._plotted_indices]
        class_names = plot.cells.classes[self._plotted_indices]
        if len(plot.titles) == 1:  # strip plot, one strip per class
            strips = {name: index for index, name in enumerate(colours)}
            jitter = np.random.default_rng(0).uniform(-0.35, 0.35, len(plot.cells))[
                self._plotted_indices
            ]
            self._points = np.c_[
                self._points, [-strips.get(n, len(strips)) for n in class_names] + jitter
            ]
            axes.set_yticks(-np.arange(len(strips)), [n[:10] for n in strips], parse_math=False)
        point_colours = np.array([colours.get(name, "#8a93a0") for name in class_names], object)
        is_annotated = plot.is_annotated[self._plotted_indices]
        marker_size = np.clip(4000 / max(len(class_names), 1), 3, 16)
        for colour in dict.fromkeys(point_colours):
            has_colour = point_colours == colour
            axes.scatter(
                *self._points[has_colour & ~is_annotated].T,
                marker_size,
                colour,
                alpha=0.7,
                linewidths=0,
            )
            axes.scatter(
                *self._points[has_colour & is_annotated].T, 24, colour, edgecolors="white", zorder=2
            )
        self._highlights = axes.scatter([], [], 70, "none", edgecolors=MARKER_COLOUR, zorder=3)
        for set_axis_label, title in zip(
            (axes.set_xlabel, axes.set_ylabel), plot.titles, strict=False
        ):
            set_axis_label(title, color=DARK_FOREGROUND, fontsize=7, parse_math=False)
        self.canvas.draw_idle()

    def highlight_points(self, indices: Int64) -> None:
        if self._highlights is not None:
            self._highlights.set_offsets(self._points[np.isin(self._plotted_indices, indices)])
            self.canvas.draw_idle()

    def _reset_axes(self) -> Any:
        # Import matplotlib lazily, because it would slow down opening the panel.
        from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
        from matplotlib.figure import Figure
        from matplotlib.widgets import LassoSelector

        if self.canvas is None:
            figure = Figure((2, 2), facecolor=DARK_BACKGROUND, layout="constrained")
            self.canvas = FigureCanvasQTAgg(figure)  # type: ignore[no-untyped-call]
            self.layout().addWidget(self.canvas)
        else:
            self._lasso.disconnect_events()
        self.canvas.figure.clear()
        axes = self.canvas.figure.add_subplot(facecolor=DARK_BACKGROUND)
        axes.tick_params(colors=DARK_FOREGROUND, labelsize=7)
        axes.spines[:].set_color("#5a6069")
        self._lasso = LassoSelector(
            axes, self._on_lasso_finished, props={"color": "white", "linewidth": 1}
        )
        return axes

    def _on_lasso_finished(self, vertices: Any) -> None:
        from matplotlib.path import Path

        if not len(self._points):
            return
        to_screen = self.canvas.figure.axes[0].transData.transform
        path = to_screen(vertices)
        points = to_screen(self._points)
        tolerance = _CLICK_TOLERANCE * self.canvas.device_pixel_ratio
        if np.ptp(path, axis=0).max() > tolerance:
            self.lassoed.emit(self._plotted_indices[Path(path).contains_points(points)])
        elif (distances := np.hypot(*(points - path[0]).T)).min() <= tolerance:
            self.clicked.emit(int(self._plotted_indices[distances.argmin()]))

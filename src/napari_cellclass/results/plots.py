"""Plots that draw on the caller's `axes`, shared by output files and widgets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from napari_cellclass._utils.arrays import Array
from napari_cellclass.classification.cross_validation import Validation
from napari_cellclass.io.filesystem import PathLike, write_atomically
from napari_cellclass.io.image_reader import PLOT_SOFTWARE

_MAX_LABELLED_BARS = 12
_BLUE = "#0072b2"
_ORANGE = "#e69f00"


def save_plot(path: PathLike, plot: Callable[..., None], *data: Any) -> None:
    figure = Figure((6.4, 5), dpi=130, layout="constrained")
    plot(figure.subplots(), *data)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, metadata={"Software": PLOT_SOFTWARE})


def plot_confusion_matrix(axes: Axes, validation: Validation) -> None:
    """Plot the confusion matrix of `validation`, in percent of each true class."""
    counts = np.array(validation.confusion_matrix)
    percentages = 100 * validation.confusion_fractions
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    for (row, column), percentage in np.ndenumerate(percentages):
        text = f"{percentage:.1f}" if counts[row].any() else "–"
        colour = "white" if percentage > 55 else "black"
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            color=colour,
            size=min(10, 80 / len(counts)),
        )
    ticks = range(len(counts))
    names = validation.classes
    # Class names are text, even with dollar signs in them.
    axes.set_xticks(ticks, names, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(ticks, names, parse_math=False)
    title = f"Accuracy {validation.accuracy:.1%}, {validation.folds} {validation.split_name}"
    axes.set(xlabel="Predicted class (% of the true class)", ylabel="True class", title=title)


def plot_reliability(axes: Axes, validation: Validation) -> None:
    """Plot accuracy against confidence, with marker area proportional to the cell count."""
    bins = pd.DataFrame([dict(row) for row in validation.reliability])
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":", label="perfectly calibrated")
    axes.plot(bins["confidence"], bins["accuracy"], color=_BLUE, label="held-out cells")
    sizes = 10 + 400 * bins["cells"] / validation.cells
    axes.scatter(bins["confidence"], bins["accuracy"], sizes, color=_BLUE, clip_on=False)
    title = f"Mean confidence {validation.mean_confidence:.1%}, accuracy {validation.accuracy:.1%}"
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", ylabel="Accuracy", title=title)
    axes.legend(loc="upper left")


def plot_histogram(
    axes: Axes, counts: Array, edges: Array, levels: Sequence[float], selected_level: int
) -> None:
    """Plot a histogram with the Otsu thresholds `levels`. `selected_level` is 1-based."""
    axes.stairs(counts, edges, fill=True, color="#8a93a0")
    for index, level in enumerate(levels, 1):
        colour = _ORANGE if index == selected_level else "#56b4e9"
        axes.axvline(level, color=colour, linewidth=2 if index == selected_level else 1)
        transform = axes.get_xaxis_transform()
        axes.text(level, 1.02, f"T{index}", color=colour, ha="center", transform=transform)
    axes.set(yscale="log", yticks=[], xlim=(edges[0], edges[-1]))
    axes.minorticks_off()


def plot_tlbc_histogram(axes: Axes, fractions: Array) -> None:
    """Plot the nine TLBC bins, in the colours of the TLBC map."""
    counts = np.arange(len(fractions))
    axes.bar(counts, fractions, color=colormaps["viridis"](counts / counts[-1]))
    axes.set(xticks=counts, yticks=[], title="Share of pixels by count of brighter neighbours")


def plot_bars(axes: Axes, table: pd.DataFrame, title: str) -> None:
    """Plot one bar group per row of `table`: a name column, followed by fractions."""
    names = table.iloc[:, 0].astype(str)
    values = table.iloc[:, 1:]
    width = 0.8 / values.shape[1]
    for index, column in enumerate(values):
        positions = np.arange(len(table)) + width * (index + 0.5) - 0.4
        container = axes.bar(positions, values[column], width, label=column.replace("_", " "))
        if values.size <= _MAX_LABELLED_BARS:
            axes.bar_label(container, fmt="%.2f", fontsize=8 if values.shape[1] == 1 else 6)
    axes.set_xticks(range(len(table)), names)
    axes.set(ylim=(0, 1.3), yticks=np.linspace(0, 1, 6), xlabel=table.columns[0], title=title)
    if values.shape[1] == 1:
        axes.set_ylabel(values.columns[0])
    else:
        axes.legend(loc="upper center", ncols=3, frameon=False, fontsize=8)


def plot_curve(axes: Axes, table: pd.DataFrame, title: str) -> None:
    """Plot the second column of `table` against the first, with intervals and published values."""
    x, y = table.iloc[:, 0], table.iloc[:, 1]
    errors = np.abs([y - table["low"], table["high"] - y]) if "low" in table else None
    axes.errorbar(x, y, errors, marker="o", color=_BLUE, capsize=3, label="these data")
    if "published" in table:
        axes.plot(x, table["published"], "s", color=_ORANGE, label="published")
        axes.legend(frameon=False, fontsize=8, ncols=2, loc="lower right")
        axes.margins(y=0.45)  # leaves room for the legend
    axes.set(xlabel=table.columns[0], ylabel=table.columns[1], title=title)

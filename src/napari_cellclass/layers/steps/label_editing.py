"""Label editing. Each edit is one undo entry of the study; `refresh` then retrains."""

from collections.abc import Sequence

import numpy as np
from napari.layers import Layer

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import unwrap_proxy
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import find_view
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.study.label_editor import LabelEditor


def add_cell(
    cells: Layer, point: Sequence[float], name: str | None = None, *, plane: int | None = None
) -> int:
    """Segment a missed nucleus at `point`. Other cells keep their pixels.

    Parameters
    ----------
    cells : Labels layer
        From `segment` or `use_cells`.
    point : (y, x)
        In the layer's pixels, best near the middle of the nucleus.
    name : str, optional
        The class to annotate it with.
    plane : int, optional
        Zero-based plane index, in a stack.

    Returns
    -------
    int
        The new cell's label.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> cells = layers.use_cells(viewer, image, truth)
    >>> y, x = np.argwhere(cells.data == 60).mean(axis=0).astype(int)
    >>> layers.remove_cell(cells, 60)
    >>> layers.add_cell(cells, (y, x)) == int(cells.data[y, x]) > 0
    True
    """
    view = _require_view(cells)
    points = _parse_points([point])
    y, x = np.round(points[0]).astype(int).tolist()
    return add_cell_at(view, (_resolve_plane(view, plane), y, x), name)


def split_cell(cells: Layer, stroke: Sequence[Sequence[float]], *, plane: int | None = None) -> int:
    """Split the cell that `stroke` crosses. The larger part keeps its label.

    Parameters
    ----------
    cells : Labels layer
        From `segment` or `use_cells`.
    stroke : list of (y, x)
        Two or more points, in the layer's pixels.
    plane : int, optional
        Zero-based plane index, in a stack.

    Returns
    -------
    int
        The smaller part's label. An annotation stays with the part that contains its point.
    """
    view = _require_view(cells)
    points = _parse_points(stroke)
    editor = _create_editor(view, points)
    view.study.apply(editor.split_cell(_resolve_plane(view, plane), points), undoable=True)
    return editor.new_label


def join_cells(cells: Layer, cell: int, other: int, *, plane: int | None = None) -> None:
    """Merge the adjacent cells `cell` and `other`.

    Parameters
    ----------
    cells : Labels layer
        From `segment` or `use_cells`.
    cell : int
        The label that is kept, with its annotation if it has one.
    other : int
        The label that is merged into `cell`.
    plane : int, optional
        Zero-based plane index, for labels that repeat across planes.
    """
    view = _require_view(cells)
    editor, rows = _locate_cells(view, cells, [cell, other], plane)
    view.study.apply(editor.join_cells(*rows), undoable=True)


def remove_cell(cells: Layer, cell: int, *, plane: int | None = None) -> None:
    """Remove a falsely detected cell and its annotation.

    Parameters
    ----------
    cells : Labels layer
        From `segment` or `use_cells`.
    cell : int
        The cell's label.
    plane : int, optional
        Zero-based plane index, for labels that repeat across planes.
    """
    view = _require_view(cells)
    editor, (row,) = _locate_cells(view, cells, [cell], plane)
    view.study.apply(editor.remove_cell(row), undoable=True)


def add_cell_at(view: View, point: Point, name: str | None) -> int:
    editor = _create_editor(view, np.array([point[1:]]))
    view.study.apply(editor.add_cell(point, name), undoable=True)
    return editor.new_label


def remove_cell_at(view: View, point: Point) -> None:
    editor = _create_editor(view, np.array([point[1:]]))
    view.study.apply(editor.remove_cell(editor.get_row_at(point)), undoable=True)


def apply_stroke(view: View, plane: int, stroke: Array) -> None:
    view.study.apply(_create_editor(view, stroke).apply_stroke(plane, stroke), undoable=True)


def _require_view(cells: Layer) -> View:
    if (match := find_view(unwrap_proxy(cells))) is None:
        raise CellClassError(
            "The layer is not linked to an image. Use Find cells, or `use_cells`, first."
        )
    return match[1]


def _create_editor(view: View, points: Array) -> LabelEditor:
    _prepare_editing(view)
    return LabelEditor(view.study.state, view.image, points)


def _prepare_editing(view: View) -> None:
    if match := find_view(view.labels_layer):
        view.prepare_editing(match[0].viewer)


def _locate_cells(
    view: View, layer: Layer, labels: list[int], plane: int | None
) -> tuple[LabelEditor, list[int]]:
    """Return an editor around the cells that have `labels` on `layer`, and their rows in it."""
    _prepare_editing(view)
    points = view.locate_labels(unwrap_proxy(layer), labels, plane)
    editor = LabelEditor(view.study.state, view.image, np.array(points)[:, 1:])
    return editor, list(map(editor.get_row_at, points))


def _resolve_plane(view: View, plane: int | None) -> int:
    plane_count = len(view.image.stack.planes)
    if (plane is None and plane_count > 1) or not 0 <= (plane or 0) < plane_count:
        raise CellClassError(
            f"`plane` is {plane}. Specify which plane to edit, from 0 to {plane_count - 1}."
        )
    return plane or 0


def _parse_points(points: Sequence[Sequence[float]]) -> Array:
    array = np.array(points, float)
    if array.ndim != 2 or array.shape[1] != 2 or not np.isfinite(array).all():
        raise CellClassError("Each point must be a finite (y, x). Pass a stack's plane as `plane`.")
    return array

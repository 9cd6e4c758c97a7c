"""A reader's changes to an image's labels, in a form that can be replayed on any segmentation.

An edit erases the cells at some points and paints others. It refers to no existing label, so it
also applies to a tile, to a new segmentation, and to labels that already include it.
"""

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image.box import Box
from napari_cellclass.image.stack import to_numpy
from napari_cellclass.pipeline.label_index import LabelIndex

_MARGIN = 128  # pixels beyond an edit's box to which a cell of another segmentation is erased
_MAX_COVERED_FRACTION = 0.5  # a painted cell replaces any cell of which it covers more

type Point = tuple[int, int, int]  # plane, y, x


class PaintedCell(NamedTuple):
    label: int
    runs: tuple[tuple[int, int, int, int], ...]  # plane, y, x, length
    box: Box


class LabelEdit(NamedTuple):
    box: Box  # contains the erased and the painted cells
    erased: tuple[Point, ...]  # one point inside each erased cell
    painted: tuple[PaintedCell, ...]
    highest_label: int  # before or after the edit, so that no later cell reuses a label


def compute_label_edit(
    before: LabelIndex, after: LabelIndex, origin: tuple[int, int] = (0, 0)
) -> LabelEdit | None:
    """Return the edit that turns `before` into `after`, or None if they are equal.

    `origin` is the (y, x) of their first pixel in the image.
    """
    changed = np.nonzero(before.labels != after.labels)
    if not len(changed[0]):
        return None
    planes = np.tile(changed[0], 2)
    labels = np.concatenate(
        [label_index.labels[changed].astype(np.int64) for label_index in (before, after)]
    )
    old_rows, new_rows = (
        np.setdiff1d(label_index.find_rows(planes, labels), -1) for label_index in (before, after)
    )
    old_sections = before.sections[np.isin(before.sections[:, 0], old_rows)]
    new_sections = after.sections[np.isin(after.sections[:, 0], new_rows)]
    boxes = np.vstack([old_sections, new_sections])[:, 2:] + origin * 2
    points = (before.find_interior_point(row) for row in old_rows.tolist())
    return LabelEdit(
        Box(*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist()),
        tuple((plane, y + origin[0], x + origin[1]) for plane, y, x in points),
        tuple(_encode_cell(after, row, origin) for row in new_rows.tolist()),
        int(max(before.ids.max(initial=0), after.ids.max(initial=0))),
    )


def apply_label_edits(
    labels: Array,
    planes: Sequence[int],
    edits: Sequence[LabelEdit],
    origin: tuple[int, int] = (0, 0),
) -> Array:
    """Return the (z, y, x) `labels` of one plane or volume with `edits` applied in order.

    `planes` has the index of each z in the image, and `origin` the (y, x) of the first pixel.
    A painted cell whose label another cell has gets a new one. `labels` is not modified.
    """
    shape = labels.shape[1], labels.shape[2]
    extent = Box(*origin, origin[0] + shape[0], origin[1] + shape[1])
    edits = [edit for edit in edits if edit.box.intersects_box(extent)]
    if not edits:
        return labels
    highest_label = max(int(labels.max()), *(edit.highest_label for edit in edits))
    labels = labels.astype(np.int32 if highest_label < 2**30 else np.int64)
    used_labels = set(pd.unique(labels.ravel()).tolist())
    depth_by_plane = {plane: depth for depth, plane in enumerate(planes)}
    for edit in edits:
        window = labels[:, *edit.box.to_relative(extent).with_margin(_MARGIN, shape).slices]
        points = [(plane, y, x, 1) for plane, y, x in edit.erased]
        erased = set(labels[_decode_runs(points, depth_by_plane, extent)].tolist())
        painted = [
            (cell.label, _decode_runs(cell.runs, depth_by_plane, extent)) for cell in edit.painted
        ]
        for _, pixels in painted:
            covered, areas = np.unique(labels[pixels], return_counts=True)
            for label, area in zip(covered.tolist(), areas, strict=True):
                if label not in erased and area > _MAX_COVERED_FRACTION * (window == label).sum():
                    erased.add(label)
        window[np.isin(window, list(erased))] = 0
        used_labels -= erased
        for label, pixels in painted:
            if label in used_labels:
                label = highest_label = highest_label + 1
            if len(pixels[0]):
                labels[pixels] = label
                used_labels.add(label)
    return labels


def edit_lazy_labels(labels: Any, edits: Sequence[LabelEdit]) -> Any:
    """Return a dask array of the (y, x) dask array `labels` with `edits` applied."""

    def edit_block(block: Array, block_info: Any) -> Array:
        (top, bottom), (left, right) = block_info[None]["array-location"]
        box = Box(top, left, bottom, right)
        if not any(edit.box.intersects_box(box) for edit in edits):
            return block
        # The margin covers cells that are erased at a point outside the block.
        context = box.with_margin(_MARGIN, labels.shape)
        edited = apply_label_edits(to_numpy(labels[context.slices])[None], [0], edits, context[:2])
        return edited[0, *box.to_relative(context).slices].astype(block.dtype)

    if not edits:
        return labels
    return labels.map_blocks(
        edit_block, name=f"edited-{uuid.uuid4().hex}", meta=np.empty((0, 0), labels.dtype)
    )


def _encode_cell(index: LabelIndex, row: int, origin: tuple[int, int]) -> PaintedCell:
    label, runs = int(index.ids[row]), []
    for _, plane, top, left, bottom, right in index.sections[index.sections[:, 0] == row].tolist():
        mask = index.labels[plane, top:bottom, left:right] == label
        ys, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
        for y, start, stop in np.column_stack([ys[::2], edges[::2], edges[1::2]]).tolist():
            runs.append((plane, y + top + origin[0], start + left + origin[1], stop - start))
    box = Box.from_boxes([Box(y, x, y + 1, x + length) for _, y, x, length in runs])
    return PaintedCell(label, tuple(runs), box)


def _decode_runs(
    runs: Sequence[tuple[int, int, int, int]], depth_by_plane: dict[int, int], extent: Box
) -> tuple[Array, Array, Array]:
    """Return the (z, y, x) indices of the pixels of `runs` that lie within `extent`."""
    rows = [(depth_by_plane[plane], *run) for plane, *run in runs if plane in depth_by_plane]
    depths, ys, xs, lengths = np.array(rows, np.int64).reshape(-1, 4).T
    offsets = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    depths, ys, xs = (np.repeat(values, lengths) for values in (depths, ys, xs))
    xs += offsets
    is_inside = extent.contains_points(ys, xs)
    return depths[is_inside], ys[is_inside] - extent.top, xs[is_inside] - extent.left

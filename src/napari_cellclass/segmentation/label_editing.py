"""Edits to the labels of one plane: add, split, join and remove a cell. Each returns a `Patch`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy import ndimage

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box

_MIN_SPLIT_FRACTION = 0.08  # the minimum fraction of a cell's area that a split must separate
_MIN_AREA = 5  # the minimum area of a new cell, in pixels


class Patch(NamedTuple):
    """The pixels that an edit changes, with their new labels."""

    indices: tuple[Array, ...]  # one index array per axis of the labels
    values: Array

    @classmethod
    def from_mask(cls, mask: Mask, box: Box, label: int) -> Self:
        ys, xs = np.nonzero(mask)
        indices = ys + box.top, xs + box.left
        return cls(indices, np.full(len(ys), label))

    @classmethod
    def from_patches(cls, patches: Sequence[Self]) -> Self:
        indices, values = zip(*patches, strict=True)
        return cls(tuple(np.hstack(indices)), np.concatenate(values))

    def with_plane_index(self, plane_index: int) -> Self:
        return type(self)((np.full(len(self.values), plane_index), *self.indices), self.values)

    def apply_to_copy(self, labels: Array) -> Array:
        """Return a patched copy of `labels`, with a wider dtype if a new label requires one."""
        overflows = self.values.max() > np.iinfo(labels.dtype).max
        patched = labels.astype(
            np.promote_types(labels.dtype, np.int32) if overflows else labels.dtype
        )
        patched[self.indices] = self.values
        return patched


def add_cell(
    labels: Array, mask: Mask, box: Box, point: tuple[int, int], new_label: int
) -> Patch | None:
    """Label the unlabelled connected component of `mask` in `box` that contains `point`."""
    components = ndimage.label(mask & (labels[box.slices] == 0))[0]
    selected = components == components[point[0] - box.top, point[1] - box.left]
    return Patch.from_mask(selected, box, new_label) if selected.sum() >= _MIN_AREA else None


def relabel_cell(labels: Array, cell: int, label: int) -> Patch:
    return Patch.from_mask(*_crop_cell_mask(labels, cell), label)


def join_cells(labels: Array, cell: int, other_cell: int) -> Patch:
    """Relabel `other_cell` as `cell`. If they do not touch, also fill their convex hull."""
    union, box = _crop_cell_mask(labels, cell, other_cell)
    cell_mask = labels[box.slices] == cell
    gap = ndimage.distance_transform_edt(~cell_mask)[union & ~cell_mask].min()
    if gap > 2 * np.sqrt(union.sum() / 2 / np.pi):
        raise CellClassError(
            "These two cells are too far apart to join. Select two adjacent cells."
        )
    if gap > 1:
        hull = np.zeros(union.shape, np.uint8)
        cv2.fillConvexPoly(hull, cv2.convexHull(np.argwhere(union)[:, ::-1].astype(np.int32)), 1)
        union |= (hull > 0) & (labels[box.slices] == 0)
    return Patch.from_mask(union & ~cell_mask, box, cell)


def split_cell(labels: Array, cell: int, stroke: Array, new_label: int) -> Patch | None:
    """Assign `new_label` to the smaller component that the (y, x) `stroke` cuts from `cell`.

    A stroke that ends inside the cell is extrapolated linearly to its boundary. Return None if the
    component is too small.
    """
    mask, box = _crop_cell_mask(labels, cell)
    direction = stroke[-1] - stroke[0]
    length = np.hypot(*direction)
    if not length:
        return None
    is_end_inside = sample_labels(labels, stroke[[0, -1]]) == cell
    extensions = direction / length * np.hypot(*mask.shape) * is_end_inside[:, None]
    path = np.vstack([stroke[0] - extensions[0], stroke, stroke[-1] + extensions[1]]) - box[:2]
    cut = np.zeros(mask.shape, np.uint8)
    cv2.polylines(cut, [path[:, ::-1].round().astype(np.int32)], False, 1)
    components = ndimage.label(mask & (cut == 0))[0]
    areas = np.bincount(components.ravel(), minlength=3)[1:]
    larger, smaller = np.argsort(-areas, kind="stable")[:2] + 1
    if areas[smaller - 1] < max(_MIN_SPLIT_FRACTION * mask.sum(), _MIN_AREA):
        return None
    # Pixels on the cut and in any further component are assigned to the nearer of the two.
    distances = [
        ndimage.distance_transform_edt(components != component) for component in (smaller, larger)
    ]
    return Patch.from_mask(mask & (distances[0] < distances[1]), box, new_label)


def sample_labels(labels: Array, points: Array) -> Array:
    """Return the label at each (y, x) of `points`, or 0 outside the plane."""
    pixels = points.round().astype(int)
    inside = Box(0, 0, *labels.shape).contains_points(*pixels.T)
    return np.asarray(labels[*np.clip(pixels, 0, np.subtract(labels.shape, 1)).T] * inside)


def find_crossed_cells(labels: Array, stroke: Array) -> list[int]:
    """Return the labels that `stroke` crosses, by descending length of intersection."""
    arc_lengths = np.r_[0, np.hypot(*np.diff(stroke, axis=0).T).cumsum()]
    sample_positions = np.linspace(0, arc_lengths[-1], min(round(arc_lengths[-1]), labels.size) + 1)
    points = np.column_stack([np.interp(sample_positions, arc_lengths, axis) for axis in stroke.T])
    ids, lengths = np.unique(sample_labels(labels, points), return_counts=True)
    return [int(cell) for cell in ids[np.argsort(-lengths, kind="stable")] if cell]


def _crop_cell_mask(labels: Array, *cells: int) -> tuple[Mask, Box]:
    mask = np.logical_or.reduce([labels == cell for cell in cells])
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    box = Box(top, left, top + height, left + width)
    return mask[box.slices], box

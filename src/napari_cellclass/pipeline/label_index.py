"""An image's labels, indexed by position and by id."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64, Int32, Int64, Mask
from napari_cellclass.features.cells import TOP, Cells
from napari_cellclass.features.volumes import Volumes
from napari_cellclass.image.box import make_tile_grid
from napari_cellclass.image.masks import load_integer_labels

_SCAN_TILE_SIZE = 2048  # pixels


@dataclass(frozen=True, eq=False)
class LabelIndex:
    """An immutable index with one row per cell, sorted by plane or volume and then by id.

    The row order equals that of a measurement. A 3-D cell's plane, centroid and box are those of
    its largest section.
    """

    labels: Array  # (planes, y, x)
    ids: Int64
    planes: Int64
    centroids: Float64
    boxes: Int64
    volumes: Int64  # plane indices per volume; for 2-D cells, one plane per volume
    sections: Int64  # (n, 6): every section's row, plane and box

    @classmethod
    def from_labels(cls, labels: Array, volumes: Int64 | None = None) -> Self:
        volumes = np.arange(len(labels))[:, None] if volumes is None else volumes
        volume_columns = []
        cell_count = 0
        for plane_indices in volumes:
            cells = Cells.from_labels(labels if len(volumes) == 1 else labels[plane_indices])
            planes = plane_indices[cells.planes]
            boxes = cells.cell_layout[:, TOP:]
            largest = rows = np.arange(len(cells))
            if len(plane_indices) > 1:
                objects_3d = Volumes.from_sections(cells)
                largest = objects_3d.largest_sections
                rows = objects_3d.cell_indices
            cell_columns = (
                column[largest] for column in (cells.ids, planes, cells.centroids, boxes)
            )
            volume_columns.append(
                (*cell_columns, np.column_stack([rows + cell_count, planes, boxes]))
            )
            cell_count += len(largest)
        ids, planes, centroids, boxes, sections = map(
            np.concatenate, zip(*volume_columns, strict=True)
        )
        return cls(labels, ids, planes, centroids, boxes, volumes, sections)

    @classmethod
    def from_copy(cls, labels: Any) -> Self:
        """Index a copy of a layer's or a file's labels, of any number of axes."""
        ids = load_integer_labels(labels)
        return cls.from_labels(ids.reshape(-1, *ids.shape[-2:]).copy())

    def __len__(self) -> int:
        return len(self.ids)

    def find_rows(self, planes: Array, ids: Array) -> Int64:
        """Return the row of each cell in `planes` and `ids`, or -1 if it does not exist."""
        if not len(self):
            return np.full(len(ids), -1)
        rank = np.searchsorted(self._distinct_ids, ids).clip(max=len(self._distinct_ids) - 1)
        planes = self.volume_by_plane[np.clip(planes, 0, len(self.labels) - 1)]
        keys = planes * len(self._distinct_ids) + rank
        rows = np.searchsorted(self._keys, keys).clip(max=len(self) - 1)
        return np.where((self.ids[rows] == ids) & (self._volume_by_row[rows] == planes), rows, -1)

    def find_rows_at_points(self, points: Sequence[tuple[int, int, int]]) -> Int64:
        """Return the row of the cell at each (plane, y, x) in `points`, or -1."""
        coordinates = np.array(points, np.int64).reshape(-1, 3)
        is_inside = ((coordinates >= 0) & (coordinates < self.labels.shape)).all(axis=1)
        ids = np.zeros(len(coordinates), np.int64)
        ids[is_inside] = self.labels[tuple(coordinates[is_inside].T)]
        return self.find_rows(coordinates[:, 0], ids)

    def find_interior_point(
        self, row: int, near: Sequence[float] | None = None
    ) -> tuple[int, int, int]:
        """Return an interior (plane, y, x) of the cell at `row`, robust to resegmentation.

        The point is biased towards `near`, which matters if a merged cell is split later.
        """
        plane = int(self.planes[row])
        centre = self.centroids[row]
        target = centre if near is None else (centre + near) / 2
        y, x = round(target[0]), round(target[1])
        if self.labels[plane, y, x] != self.ids[row]:
            top, left, bottom, right = self.boxes[row]
            cell_pixels = np.argwhere(self.labels[plane, top:bottom, left:right] == self.ids[row])
            cell_pixels += top, left
            y, x = cell_pixels[np.square(cell_pixels - target).sum(axis=1).argmin()].tolist()
        return plane, y, x

    def get_volume_planes(self, plane: int) -> list[int]:
        """Return the plane indices of the volume that contains `plane`."""
        return list(self.volumes[self.volume_by_plane[plane]].tolist())

    def relabel_sequential(self) -> Int32:
        """Return the labels with each cell's id replaced by its row + 1."""
        relabelled = np.zeros(self.labels.shape, np.int32)
        for plane, labels in enumerate(self.labels):
            start, stop = np.searchsorted(
                self._volume_by_row, self.volume_by_plane[plane] + np.arange(2)
            )
            is_foreground = labels > 0
            relabelled[plane][is_foreground] = (
                np.searchsorted(self.ids[start:stop], labels[is_foreground]) + start + 1
            )
        return relabelled

    @cached_property
    def box_sizes(self) -> Int64:
        """The longer edge length of each cell's bounding box."""
        return np.asarray((self.boxes[:, 2:] - self.boxes[:, :2]).max(axis=1))

    @property
    def is_3d(self) -> bool:
        return len(self.volumes) < len(self.labels)

    @cached_property
    def volume_by_plane(self) -> Int64:
        """For each plane, its row in `volumes`."""
        return np.asarray(self.volumes.argsort(axis=None) // self.volumes.shape[1])

    @cached_property
    def on_border(self) -> Mask:
        rows, planes, boxes = self.sections[:, 0], self.sections[:, 1], self.sections[:, 2:]
        is_truncated = (boxes == [0, 0, *self.labels.shape[1:]]).any(axis=1)
        is_truncated |= self.is_3d & np.isin(planes, self.volumes[:, [0, -1]])
        return np.bincount(rows, is_truncated, len(self)) > 0

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.labels).data).hexdigest()

    @cached_property
    def _volume_by_row(self) -> Int64:
        return np.asarray(self.volume_by_plane[self.planes])

    @cached_property
    def _distinct_ids(self) -> Int64:
        return np.unique(self.ids)

    @cached_property
    def _keys(self) -> Int64:
        ranks = np.searchsorted(self._distinct_ids, self.ids)
        return np.asarray(self._volume_by_row * len(self._distinct_ids) + ranks)


def find_label_points(labels: Any, requested: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return a (y, x) inside each `requested` cell that a lazy plane of `labels` has."""
    points: dict[int, tuple[int, int]] = {}
    for box in make_tile_grid(labels.shape[-2:], _SCAN_TILE_SIZE):
        tile = load_integer_labels(labels[..., *box.slices]).reshape(
            -1, box.bottom - box.top, box.right - box.left
        )[:1]
        index = LabelIndex.from_labels(tile * np.isin(tile, requested))
        for row, label in enumerate(index.ids.tolist()):
            _, y, x = index.find_interior_point(row)
            points[label] = y + box.top, x + box.left
        if len(points) == len(set(requested)):
            break
    return points

"""The hot spot: the square of at least `MIN_CELL_COUNT` scored cells with the highest index."""

import numpy as np
from pydantic import BaseModel

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image.box import Box

MIN_CELL_COUNT = 500
_CELLS_PER_BIN = 10  # in occupied bins, so a hot spot is about seven bins across
_MAX_BIN_COUNT = 2048  # per axis
# Of a square's edge to that of the most compact one, which excludes sparse areas.
_MAX_SIZE_RATIO = 3


class HotSpot(BaseModel):
    box: Box
    cell_count: int
    positive_count: int
    image: str = ""

    @property
    def index(self) -> float:
        return 100 * self.positive_count / self.cell_count


def find_hot_spot(points: Array, is_positive: Array) -> HotSpot | None:
    """Return the hot spot of the cells at (y, x) `points`, or None if there are too few.

    A square of grid bins grows around each occupied bin until it holds enough cells.
    """
    if len(points) < MIN_CELL_COUNT:
        return None
    ys, xs = np.ascontiguousarray(points.T).astype(np.int64)
    top, left = int(ys.min()), int(xs.min())
    ys, xs = ys - top, xs - left
    extent = int(ys.max()) + 1, int(xs.max()) + 1
    bin_size = _choose_bin_size(ys, xs, extent)
    shape = tuple(-(-length // bin_size) for length in extent)
    bins = ys // bin_size * shape[1] + xs // bin_size
    counts, positives = (
        np.bincount(selected, minlength=shape[0] * shape[1]).reshape(shape)
        for selected in (bins, bins[is_positive])
    )
    count_integral, positive_integral = (
        np.pad(grid.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0))) for grid in (counts, positives)
    )
    centres = np.argwhere(counts)
    candidates: list[HotSpot] = []
    size, max_size = 0, max(shape)
    while size < max_size and len(centres):
        size += 1 + size // 16
        starts = np.maximum(np.minimum(centres - size // 2, np.subtract(shape, size)), 0)
        boxes = np.hstack([starts, np.minimum(starts + size, shape)])
        cell_counts = _sum_boxes(count_integral, boxes)
        is_full = cell_counts >= MIN_CELL_COUNT
        if is_full.any():
            max_size = min(max_size, _MAX_SIZE_RATIO * size)
            boxes, cell_counts = boxes[is_full], cell_counts[is_full]
            positive_counts = _sum_boxes(positive_integral, boxes)
            best = int(np.argmax(positive_counts / cell_counts))
            edges = np.minimum(boxes[best] * bin_size, extent * 2) + [top, left] * 2
            candidates.append(
                HotSpot(
                    box=Box(*edges.tolist()),
                    cell_count=cell_counts[best],
                    positive_count=positive_counts[best],
                )
            )
            centres = centres[~is_full]
    return max(candidates, key=lambda candidate: candidate.index)


def _choose_bin_size(ys: Array, xs: Array, extent: tuple[int, int]) -> int:
    min_size = max(extent) // _MAX_BIN_COUNT + 1
    size = max(int(np.sqrt(_CELLS_PER_BIN * extent[0] * extent[1] / len(ys))), min_size)
    for _ in range(2):  # tissue fills only part of the extent
        occupied_count = np.count_nonzero(
            np.bincount(ys // size * (extent[1] // size + 1) + xs // size)
        )
        size = max(int(size * np.sqrt(_CELLS_PER_BIN * occupied_count / len(ys))), min_size)
    return size


def _sum_boxes(integral: Array, boxes: Array) -> Array:
    top, left, bottom, right = boxes.T
    return np.asarray(
        integral[bottom, right]
        - integral[top, right]
        - integral[bottom, left]
        + integral[top, left]
    )

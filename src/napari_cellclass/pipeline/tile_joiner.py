"""The labels of a tiled plane: run-length encoded, with global ids, rasterized on demand."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Int32, Int64
from napari_cellclass._utils.jit import kernel
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box

_PYRAMID_FACTOR = 4  # downsampling factor between pyramid levels
_MAX_COARSEST_LEVEL_SIZE = 2048  # pixels
LABEL_CHUNK_SIZE = 1024  # pixels


class TileCells(NamedTuple):
    box: Box  # contains the cells
    ids: Array  # tile-local, in ascending order
    load_runs: Callable[[], Int32]  # from `encode_runs`; may read from disk


class TiledLabels:
    """Assigns global ids to the cells of a plane's tiles. Indexable like a 2-D array."""

    def __init__(
        self, shape: tuple[int, int], tiles: Sequence[TileCells], preserves_ids: bool
    ) -> None:
        self.shape = shape
        self._tiles = tiles
        self._boxes = np.reshape([tile.box for tile in tiles], (-1, 4))
        self.ids = [tile.ids.astype(np.int64) for tile in tiles]  # for each tile
        all_ids = np.concatenate([np.empty(0, np.int64), *self.ids])
        if not preserves_ids:
            all_ids = np.arange(1, len(all_ids) + 1)
            self.ids = np.split(all_ids, np.cumsum([len(ids) for ids in self.ids])[:-1])
        elif (is_duplicate := pd.Index(all_ids).duplicated()).any():
            raise CellClassError(
                f"The mask has the label {all_ids[is_duplicate][0]} at distant positions. "
                "Use a unique label for each cell, or a binary mask."
            )
        self.max_id = int(all_ids.max(initial=0))
        self.dtype = np.int32 if self.max_id < 2**31 else np.int64

    @property
    def strides(self) -> list[int]:
        """The downsampling stride of each pyramid level."""
        strides = [1]
        while max(self.shape) > _MAX_COARSEST_LEVEL_SIZE * strides[-1]:
            strides.append(strides[-1] * _PYRAMID_FACTOR)
        return strides

    def get_level_shape(self, stride: int) -> tuple[int, ...]:
        return tuple(-(-length // stride) for length in self.shape)

    def rasterize_box(self, box: Box, stride: int = 1) -> Array:
        """Return the labels in `box` of the level that is downsampled by `stride`."""
        labels = np.zeros((box.bottom - box.top, box.right - box.left), self.dtype)
        top, left, bottom, right = (edge * stride for edge in box)
        overlaps = (self._boxes[:, :2] < [bottom, right]) & (self._boxes[:, 2:] > [top, left])
        for tile_index in np.flatnonzero(overlaps.all(axis=1)).tolist():
            if len(self.ids[tile_index]):
                _rasterize_runs(
                    labels,
                    self._tiles[tile_index].load_runs(),
                    self.ids[tile_index],
                    top,
                    left,
                    stride,
                )
        return labels

    def build_pyramid(self) -> list[Any]:
        """Return each pyramid level as a dask array, finest first."""
        import dask.array as da

        def rasterize_chunk(stride: int, block_info: Any) -> Array:
            (top, bottom), (left, right) = block_info[None]["array-location"]
            return self.rasterize_box(Box(top, left, bottom, right), stride)

        return [
            da.map_blocks(
                partial(rasterize_chunk, stride),
                name=f"labels-{uuid.uuid4().hex}",
                chunks=da.core.normalize_chunks(LABEL_CHUNK_SIZE, self.get_level_shape(stride)),
                meta=np.empty((0, 0), self.dtype),
            )
            for stride in self.strides
        ]

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        """Return the label at a (y, x) point, or the labels of a pair of slices."""
        y, x = index
        if isinstance(y, slice):
            return self.rasterize_box(Box(y.start, x.start, y.stop, x.stop))
        return int(self.rasterize_box(Box.from_pixel(y, x)).item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.rasterize_box(Box(0, 0, *self.shape))


@dataclass(frozen=True)
class TiledLabelsView:
    """A (1, y, x) view of a `TiledLabels`, indexable by points or by slices."""

    tiled_labels: TiledLabels

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, *self.tiled_labels.shape

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        _, ys, xs = index
        if isinstance(ys, slice):
            return self.tiled_labels[ys, xs]
        ids = [self.tiled_labels[point] for point in zip(np.ravel(ys), np.ravel(xs), strict=True)]
        return np.reshape(ids, np.shape(ys))


def encode_runs(labels: Array, ids: Array, box: Box) -> Int32:
    """Run-length encode the cells in the sorted `ids` as rows of (y, x, length, id index)."""
    is_run_start = np.ones(labels.shape, bool)
    np.not_equal(labels[:, 1:], labels[:, :-1], out=is_run_start[:, 1:])
    offsets = np.flatnonzero(is_run_start)
    values = labels.ravel()[offsets].astype(np.int64)
    lengths = np.diff(offsets, append=labels.size)
    is_selected = np.isin(values, ids)
    ys, xs = np.divmod(offsets[is_selected], labels.shape[1])
    runs = [
        ys + box.top,
        xs + box.left,
        lengths[is_selected],
        np.searchsorted(ids, values[is_selected]),
    ]
    return np.stack(runs, axis=1).astype(np.int32)


@kernel
def _rasterize_runs(tile: Array, runs: Int32, ids: Int64, top: int, left: int, stride: int) -> None:
    height, width = tile.shape
    rows = runs[:, 0]  # in ascending order
    for run in range(np.searchsorted(rows, top), np.searchsorted(rows, top + height * stride)):
        y, x = runs[run, 0] - top, runs[run, 1] - left
        if y % stride == 0:
            first, last = -(-x // stride), (x + runs[run, 2] - 1) // stride
            for column in range(max(first, 0), min(last + 1, width)):
                tile[y // stride, column] = ids[runs[run, 3]]

"""Picklable, thread-safe dask arrays over the resolution levels of an image file."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.io.read_errors import wrap_read_errors

if TYPE_CHECKING:
    from napari_cellclass.io.image_file import TiledImageFile

CHUNK_SIZE = 1024
_CACHED_SCENE_COUNT = 16  # the channels of one image may be in as many files

type Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Level:
    """One resolution of a scene.

    `read_region` takes a slice with a start and a stop for each axis. It is thread-safe, works
    after the file is closed, and leaves no handle open, so that Windows can replace the file.
    """

    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    tile_shape: tuple[int, int]
    read_region: Callable[[Slices], Array]
    is_tiled: bool = True  # False if reading any region decodes the full plane


def create_lazy_array(file: TiledImageFile, scene: int, level_index: int, level: Level) -> Any:
    """Return a dask array of `level`, which is `file.open_levels(scene)[level_index]`."""
    import dask.array

    source = _LevelSource(
        type(file), file.path.absolute(), scene, level_index, level.shape, level.dtype, uuid.uuid4()
    )
    height, width = (size * max(1, CHUNK_SIZE // size) for size in level.tile_shape)
    chunks = tuple({"Y": height, "X": width, "S": -1}.get(axis, 1) for axis in level.axes)
    meta = np.empty((0,) * source.ndim, level.dtype)
    return dask.array.from_array(source, chunks, name=False, meta=meta, fancy=False)


@dataclass(frozen=True)
class _LevelSource:
    """The array-like that dask pickles: a reference to a level, which each process opens once."""

    file_type: type[TiledImageFile]
    path: Path
    scene: int
    level_index: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    token: uuid.UUID  # a rewritten directory may have the modification time of the previous one

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: tuple[int | slice, ...]) -> Array:
        # dask merges later indexing into `index`, so it may contain integers and strides.
        region, selection = [], list[int | slice]()
        for item, size in zip(index, self.shape, strict=True):
            indices = range(size)[item]
            if isinstance(indices, int):
                region.append(slice(indices, indices + 1))
                selection.append(0)
            else:
                region.append(slice(min(indices, default=0), max(indices, default=-1) + 1))
                selection.append(slice(None, None, indices.step))
        with wrap_read_errors(self.path):
            status = self.path.stat()
            version = self.token, status.st_size, status.st_mtime_ns
            levels = _open_cached_levels(self.file_type, self.path, self.scene, version)
            return levels[self.level_index].read_region(tuple(region))[tuple(selection)]


@lru_cache(_CACHED_SCENE_COUNT)
def _open_cached_levels(
    file_type: type[TiledImageFile], path: Path, scene: int, version: object
) -> list[Level]:
    with ExitStack() as exit_stack:
        return file_type(path, exit_stack).open_levels(scene)

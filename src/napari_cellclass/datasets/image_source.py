"""Where an image's pixels are: in files, or in a layer's array."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from os.path import normpath
from pathlib import Path
from typing import NamedTuple

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import Axis, Stack
from napari_cellclass.io.channel_joiner import join_channels
from napari_cellclass.io.filesystem import compute_file_digest
from napari_cellclass.io.image_reader import read_image, read_metadata, read_pyramid
from napari_cellclass.io.plane_joiner import join_planes


class ChannelFile(NamedTuple):
    name: str
    file: Path | None = None  # relative to the image's directory; None if it is missing


class PlaneSeries(NamedTuple):
    """The files of an image whose z planes or time points each have their own."""

    frame_count: int
    z_count: int
    files: tuple[tuple[str, ...], ...]  # by plane and channel; relative to the first's directory


@dataclass(frozen=True)
class ImageSource:
    path: Path
    scene: str | None = None  # in a file that holds several images
    channel_files: tuple[ChannelFile, ...] = ()  # if each channel has a file; `path` is one
    channels_from: str | None = None  # the user's channel pattern, also applied to new images
    series: PlaneSeries | None = None  # `path` and `channel_files` are its first plane
    layout: str | None = None  # the user's pattern for file names, also applied to new images
    companions: str = ""  # digest of other files that may hold planes
    pixel_digest: str = ""  # of the pixels that a saved study refers to, while they are missing
    pixels: Stack | None = None  # a layer's, in place of a file

    @property
    def channel_paths(self) -> dict[str, Path | None]:
        directory = self.path.resolve().parent if self.channel_files else Path()
        return {name: file and (directory / file).resolve() for name, file in self.channel_files}

    @property
    def files(self) -> list[Path]:
        """Every file that holds some of its pixels."""
        if self.series:
            return [path for paths in self._list_plane_paths() for path in paths]
        return [path for path in self.channel_paths.values() if path] or [self.path]

    def _list_plane_paths(self) -> list[tuple[Path, ...]]:
        directory = self.path.resolve().parent
        planes = self.series.files if self.series else ()
        return [tuple(Path(normpath(directory / file)) for file in files) for files in planes]

    def read_files(self, labels_shape: tuple[int, ...] | None = None) -> Stack:
        """Read the files, even if there are `pixels`. `labels_shape` resolves ambiguous axes."""
        if self.series:
            names = tuple(name for name, _ in self.channel_files)
            version = self.get_modification_times()
            readers = [
                partial(_read_plane_files, paths, names, hash(version))
                for paths in self._list_plane_paths()
            ]
            axes = Axis("T", self.series.frame_count), Axis("Z", self.series.z_count)
            return join_planes(readers, axes)
        if not self.channel_files:
            return read_image(self.path, labels_shape, scene=self.scene)
        stacks = {}
        for name, path in self.channel_paths.items():
            if path is None:
                raise CellClassError(
                    f"the file of channel {name}, which the other images have, is missing. "
                    "Restore it, or remove this image's other files."
                )
            stacks[name] = read_image(path, labels_shape, scene=self.scene)
        return join_channels(stacks)

    def read_pixel_size(self) -> float | None:
        """Return the pixel size in µm that the layer or the file states, without reading pixels."""
        if self.pixels is not None:
            return self.pixels.pixel_size
        with suppress(CellClassError):  # reported when the pixels are read
            if spacing := read_metadata(self.path, scene=self.scene).spacing:
                return math.sqrt(spacing["Y"] * spacing["X"])
        return None

    def has_pixel_size(self, microns: float | None) -> bool:
        """Return whether the stated pixel size is `microns`, apart from rounding."""
        return math.isclose(self.read_pixel_size() or 0, microns or 0, rel_tol=1e-3)

    def read_levels(self, stack: Stack) -> list[Stack]:
        """Return the coarser resolution levels that the file of `stack` holds, finest first."""
        if self.pixels is not None or self.channel_files or self.series:
            return []
        metadata = read_metadata(self.path, scene=self.scene)
        levels = [
            metadata.build_stack(level) for level in read_pyramid(self.path, scene=self.scene)
        ]
        return levels[1:] if levels[0].shape == stack.shape else []

    def compute_file_digest(self) -> str:
        """Return a hash that changes whenever one of the files does."""
        components = (
            self.scene,
            self.companions,
            [*self.channel_paths],
            [*map(compute_file_digest, self.files)],
        )
        return hashlib.sha256(repr(components).encode()).hexdigest()

    def get_modification_times(self) -> tuple[int, ...]:
        return tuple(path.stat().st_mtime_ns for path in self.files if path.exists())


@lru_cache(2)  # a time point's file may hold many z planes, which are requested one by one
def _read_plane_files(paths: tuple[Path, ...], names: tuple[str, ...], version: int) -> Stack:
    stacks = list(map(read_image, paths))
    return join_channels(dict(zip(names, stacks, strict=True))) if names else stacks[0]

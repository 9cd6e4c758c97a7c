"""The interface that the reader of every image format implements."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from napari_cellclass.errors import CellClassError
from napari_cellclass.image import stack as stacks
from napari_cellclass.image.channel_names import clean_channel_names, deduplicate_channel_names
from napari_cellclass.io.lazy_array import Level, create_lazy_array
from napari_cellclass.io.metadata import Metadata
from napari_cellclass.io.mosaic import StageBox

# The titles that tifffile and Bio-Formats give to the associated images of a slide.
ASSOCIATED_TITLE = re.compile(
    r"(.* - )?(slide ?)?(label|macro|thumbnail|overview|preview|map)( mask)?( image)?", re.I
)


class ImageFile(ABC):
    """An open image file. A `scene` is an index into `_get_titles()`.

    Scene names are stored in saved work and results, so a name must always refer to the same
    pixels. To stop analysing a scene, return it from `_find_unlisted_scenes`.
    """

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        self.path, self._exit_stack = path, exit_stack

    def list_scenes(self) -> dict[str, int]:
        """Return the scenes to analyse, by name."""
        unlisted = self._find_unlisted_scenes()
        return {name: scene for name, scene in self._name_scenes().items() if scene not in unlisted}

    def list_default_scenes(self) -> list[int]:
        """Return the scenes that are read if no name is given."""
        scenes = list(self.list_scenes().values())
        return [scene for scene in scenes if not self._is_secondary(scene)] or scenes

    def find_scene(self, name: str | None) -> int:
        """Return the scene called `name`, listed or not. None selects the only default scene."""
        if name is None:
            if len(defaults := self.list_default_scenes()) == 1:
                return defaults[0]
        elif (scene := self._name_scenes().get(name)) is not None:
            return scene
        if not (names := self.list_scenes()):
            raise CellClassError("it holds only a slide's label or overview. Use the slide itself.")
        cause = "it holds several images" if name is None else f"it has no scene '{name}'"
        raise CellClassError(f"{cause}. Choose one as the scene: {', '.join(names)}.")

    def is_primary_file(self, scene: int) -> bool:
        """Return whether this file represents `scene`, which may be stored in several files."""
        return True

    def read_stage_box(self, scene: int) -> StageBox | None:
        """Return the area of a stage position that is never stitched, if it is recorded."""
        return None

    @abstractmethod
    def read_metadata(self, scene: int) -> Metadata:
        """Return the metadata of `read_pixels(scene)` without decoding pixels."""

    @abstractmethod
    def read_pixels(self, scene: int) -> Any:
        """Return grey or RGB values: a dask array if planes are large and the format has tiles."""

    def read_ids(self, scene: int) -> tuple[Any, bool]:
        """Return the stored values of a mask, and whether their last axis is colour."""
        return self.read_pixels(scene), self.read_metadata(scene).axes.endswith("S")

    def read_pyramid(self, scene: int, *, as_ids: bool) -> list[Any]:
        """Return the pixels, or with `as_ids` the ids, at each resolution, the finest first."""
        return [self.read_ids(scene)[0] if as_ids else self.read_pixels(scene)]

    @abstractmethod
    def _get_titles(self) -> Sequence[str]:
        """Return the title of each scene, or "" if it has none."""

    def _find_unlisted_scenes(self) -> Collection[int]:
        """Return the scenes that are no specimens, or whose cells belong to another scene."""
        return ()

    def _is_secondary(self, scene: int) -> bool:
        """Return whether `scene` has the size of a thumbnail or pyramid level of another scene."""
        return False

    def _name_scenes(self) -> dict[str, int]:
        titles = self._get_titles()
        if len(titles) == 1:  # a mask may have the title "label"
            return {titles[0] or "1": 0}
        scenes = [i for i, title in enumerate(titles) if not ASSOCIATED_TITLE.fullmatch(title)]
        scenes.sort(key=self._is_secondary)
        names = deduplicate_channel_names(
            [titles[scene] or str(i) for i, scene in enumerate(scenes, 1)]
        )
        return dict(zip(names, scenes, strict=True))

    def _normalize_channel_names(self, names: Sequence[str]) -> tuple[str, ...]:
        return clean_channel_names(names, self.path.name.partition(".")[0])


class TiledImageFile(ImageFile):
    """An image file from which a region of each resolution level can be read."""

    @abstractmethod
    def open_levels(self, scene: int) -> list[Level]:
        """Return the levels of `scene`, the finest first. All have the axes of its metadata."""

    def read_pixels(self, scene: int) -> Any:
        metadata, level = self.read_metadata(scene), self.open_levels(scene)[0]
        lazy = level.is_tiled and math.prod(metadata.plane_shape) > stacks.MAX_IN_MEMORY_PIXELS
        metadata.validate_size(level.dtype.itemsize, tiled=level.is_tiled, lazy=lazy)
        if lazy:
            return create_lazy_array(self, scene, 0, level)
        return level.read_region(tuple(slice(0, size) for size in level.shape))

    def read_pyramid(self, scene: int, *, as_ids: bool) -> list[Any]:
        levels = self.open_levels(scene)
        itemsize, tiled = levels[0].dtype.itemsize, levels[0].is_tiled
        self.read_metadata(scene).validate_size(itemsize, tiled=tiled, lazy=True)
        return [create_lazy_array(self, scene, index, level) for index, level in enumerate(levels)]

"""Options that control how the files of a data set are paired and read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from napari_cellclass.datasets.layouts import compile_layout
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import StackKind, validate_stack_options
from napari_cellclass.io.filesystem import PathLike


@dataclass(frozen=True)
class DatasetOptions:
    masks: PathLike | None = None  # a directory or a suffix
    cell_masks: PathLike | None = None
    regions: PathLike | None = None  # a directory, a suffix or one GeoJSON file
    specimen_from: str | None = None
    channels_from: str | None = None
    layout: str | None = None
    channel_names: str | Sequence[str] | None = None  # a string is split at its commas
    plate_table: PathLike | None = None
    frame_interval: float | None = None  # seconds
    pixel_size: float | None = None  # µm, overrides the file metadata
    default_pixel_size: float | None = None  # µm, for files without a pixel size
    pixel_size_correction: tuple[float, float] | None = None  # µm: a file's, and its replacement
    stack: StackKind | None = None
    z_step: float | None = None  # µm

    def __post_init__(self) -> None:
        for size in (self.pixel_size, self.default_pixel_size):
            if size is not None and not 0 < size < math.inf:
                raise CellClassError(f"The pixel size must be above 0 µm, not {size}.")
        if self.frame_interval is not None and not 0 < self.frame_interval < math.inf:
            raise CellClassError(f"frame_interval must be above 0 s, not {self.frame_interval}.")
        validate_stack_options(self.stack, self.z_step)
        compile_layout(self.layout)

    @classmethod
    def split_keywords(cls, keywords: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Return the options among a public function's `keywords`, and the other keywords."""
        names = {field.name for field in fields(cls)}
        options = cls(**{name: value for name, value in keywords.items() if name in names})
        return options, {name: value for name, value in keywords.items() if name not in names}

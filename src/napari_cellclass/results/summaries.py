"""Per-image summaries, with the data that the specimen's call and the report need."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from napari_cellclass.assays.audit import AuditSummary
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import format_truncated_list
from napari_cellclass.image.stack import Plane, Stack
from napari_cellclass.pipeline.measurement import format_user_table
from napari_cellclass.pipeline.preprocessing import Preprocessing
from napari_cellclass.results.overview import SvgOverlay

EXAMPLES_PER_CLASS = 4
MAX_MITOSES = 12
_MAX_LISTED_CHANNELS = 8
_PROBABILITY_DECIMALS = 6
_DECIMALS = {"z": 3, "y": 3, "x": 3, "novelty": 3, "confidence": _PROBABILITY_DECIMALS}


class ImageSummary(BaseModel):
    name: str
    stem: str
    specimen: str
    place: dict[str, object] = {}  # its well and site
    dilution: int | None = None
    error: str | None = None
    key: str = (
        ""  # identifies all that it was computed from, apart from its specimen and plate table
    )
    has_store: bool = False
    pixels: str = ""  # their digest, or that of a file that failed
    cells: int = 0
    notes: tuple[str, ...] = ()
    reading: str = ""  # the channels and the pixel size that were used
    tally: CellCounts = CellCounts()
    audit: AuditSummary | None = None
    region_classes: dict[str, str] = {}  # by name
    overlay: str | None = None
    frame: SvgOverlay | None = None  # drawn over `overlay`
    picture: str | None = None  # an ANA field without contours, shown if it is negative
    examples: dict[str, list[str]] = {}
    mitoses: list[str] = []
    findings: list[str] = []  # pictures of the confirmed centroblasts, or of the hot spot

    @classmethod
    def from_record(cls, record: ImageRecord, **fields: Any) -> Self:
        fields |= {"place": record.plate_position, "dilution": record.options.dilution}
        fields["region_classes"] = {region.name: region.classification for region in record.regions}
        return cls(name=record.name, stem=record.stem, specimen=record.specimen, **fields)

    @property
    def columns(self) -> dict[str, object]:
        """The image-level columns of cells.csv."""
        dilution = {"dilution": self.dilution} if self.dilution else {}
        return {"image": self.name, "specimen": self.specimen, **self.place, **dilution}

    @classmethod
    def from_error(cls, record: ImageRecord, error: str) -> Self:
        return cls.from_record(record, error=error, pixels=record.source.compute_file_digest())

    def strip_images(self) -> Self:
        """Return a copy without the embedded images, which stay on disk until they are shown."""
        return self.model_copy(
            update={
                "overlay": None,
                "frame": None,
                "picture": None,
                "examples": {},
                "mitoses": [],
                "findings": [],
            }
        )


def compute_pixel_digest(stack: Stack) -> str:
    """Hash all planes of `stack`, independently of the file, layer or copy that holds them."""
    digest = hashlib.sha256()
    for plane in stack.planes:
        is_lazy = hasattr(plane.pixels, "dask") and not plane.is_large
        pixels = (replace(plane) if is_lazy else plane).overview  # a copy frees its cached pixels
        dtype = (
            pixels.dtype.name if pixels.dtype.kind == "u" and pixels.itemsize <= 2 else "float32"
        )
        digest.update(np.ascontiguousarray(pixels, dtype).data)
    return digest.hexdigest()[:24]


def collect_pixel_digests(summaries: Iterable[ImageSummary]) -> tuple[str, ...]:
    """Return the sorted pixel digests of `summaries`, as `CallOverride` stores them."""
    return tuple(sorted(summary.pixels for summary in summaries if summary.pixels))


def describe_pixel_size(plane: Plane) -> str:
    if plane.spacing is None:
        return "pixel size unknown"
    spacing_text = " × ".join(dict.fromkeys(f"{spacing:.3g}" for spacing in plane.spacing))
    return f"{spacing_text} µm per pixel ({plane.spacing_source})"


def describe_input(plane: Plane, preprocessing: Preprocessing) -> str:
    channels = preprocessing.measured_channels
    noun = "channels" if len(channels) > 1 else "channel"
    clauses = [f"{noun} {format_truncated_list(channels, _MAX_LISTED_CHANNELS)}"]
    is_implied = len(channels) == 1 and preprocessing.segmented_channels == channels
    if preprocessing.segmented_channels and not is_implied:
        clauses.append(f"cells found in {' and '.join(preprocessing.segmented_channels)}")
    return "; ".join([*clauses, describe_pixel_size(plane)])


def build_result_rows(
    cells: pd.DataFrame, image: Mapping[str, object], assay: Assay | None
) -> pd.DataFrame:
    """Return the rows of cells.csv. `source` is last, so that it can be appended to any row."""
    names = cells.columns.tolist()
    decimals = {name: _PROBABILITY_DECIMALS for name in names if name.startswith("p_")} | _DECIMALS
    table = cells.copy(deep=False)
    for name in decimals.keys() & names:  # `DataFrame.round` would rebuild every column
        table[name] = table[name].round(decimals[name])
    table = assay.add_row_columns(table) if assay else table
    table = format_user_table(pd.concat([pd.DataFrame(image, table.index), table], axis=1))
    if assay and "source" in cells:
        table["source"] = table.pop("source")
    return table


def add_export_columns(
    table: pd.DataFrame, stems: Iterable[str], stack: Stack | None
) -> pd.DataFrame:
    """Return `table` with `cell_id` and, where `stack` is calibrated, µm and seconds.

    `stems` has each cell's image stem. `stack` is None for crops.
    """
    table = table.copy()  # which consolidates the blocks, as `insert` requires
    keys = zip(stems, table["plane"].tolist(), table["label"].tolist(), strict=False)
    ids = np.array([f"{stem}_p{plane}_c{label}" for stem, plane, label in keys], object)
    table.insert(0, "cell_id", ids)
    if stack is None:
        return table
    height, width = stack.planes[0].spacing or (None, None)
    steps = {"x": width, "y": height, "z": stack.z_step, "frame": stack.frame_interval}
    index = table.columns.get_loc("x") + 1
    for name, step in steps.items():
        if step and name in table:
            title = "time_s" if name == "frame" else f"{name}_um"
            table.insert(index, title, (table[name] * step).round(_DECIMALS["x"]))
    return table

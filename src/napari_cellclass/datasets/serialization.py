"""An image's entry in a saved study and in results, and the files that belong to that entry."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from napari_cellclass._utils.records import Record
from napari_cellclass.assays.annotations import ReviewedCell
from napari_cellclass.datasets.image_record import (
    ImageOptions,
    ImageRecord,
    LabelSource,
    PlatePosition,
)
from napari_cellclass.datasets.image_source import ChannelFile, ImageSource, PlaneSeries
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import StackKind
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS, read_archive, write_archive
from napari_cellclass.io.filesystem import sanitize_surrogates
from napari_cellclass.io.label_writer import write_labels
from napari_cellclass.pipeline.label_edits import LabelEdit
from napari_cellclass.pipeline.user_columns import UserColumns

_PATH_KEYS = ("path", "mask", "store", "cell_mask")


class StoredImage(Record):
    """The field names are stored keys. Paths are relative to the directory that holds them."""

    path: str
    scene: str | None = None
    channel_files: tuple[tuple[str, str | None], ...] = ()
    series: PlaneSeries | None = None
    layout: str | None = None
    pixel_digest: str = ""  # of the pixels that were annotated, unless they were copied
    file_digest: str = ""  # while this is unchanged, the pixels need not be read
    name: str = ""
    stem: str = ""
    specimen: str = ""
    region: Box | None = None
    position: PlatePosition | None = None
    well_columns: tuple[tuple[str, str | int | float | None], ...] = ()
    pixel_size: float | None = None
    default_pixel_size: float | None = None
    positive: bool | None = None
    dilution: int | None = None
    crops: bool = False
    stack: StackKind | None = None
    z_step: float | None = None
    frame_interval: float | None = None
    channel_names: tuple[str, ...] = ()
    channels_from: str | None = None
    mask: str | None = None
    masked_within: tuple[Region, ...] = ()
    labels_key: str = ""
    store: str | None = None
    found_by: str = ""
    edited: bool = False
    cell_mask: str | None = None
    own_file: str | None = None
    regions: tuple[Region, ...] = ()
    regions_fault: str = ""
    checks: tuple[ReviewedCell, ...] = ()
    squares: tuple[Box, ...] = ()
    label_edits: tuple[LabelEdit, ...] = ()
    applied_edit_count: int = 0

    @classmethod
    def from_record(
        cls, record: ImageRecord, make_relative: Callable[[Path], Path], subdirectory: str
    ) -> StoredImage:
        """Describe `record`. Its in-memory data is named by content, under `subdirectory`."""
        fields = vars(record) | vars(record.source) | vars(record.options) | vars(record.labels)
        values = {key: fields[key] for key in cls.model_fields.keys() & fields.keys()}
        for key in _PATH_KEYS:
            values[key] = values[key] and sanitize_surrogates(make_relative(values[key]).as_posix())
        values["channel_files"] = tuple(
            (name, file and sanitize_surrogates(file.as_posix()))
            for name, file in record.source.channel_files
        )
        if record.labels.whole_cells is not None:
            values["cell_mask"] = (
                f"{subdirectory}/{record.labels.whole_cells.digest[:24]}.cells.tif"
            )
        if record.labels.user_columns is not None:
            values["own_file"] = f"{subdirectory}/{record.labels.user_columns.digest[:24]}.columns"
        return cls.model_construct(**values)

    def write_attachments(self, record: ImageRecord, directory: Path) -> None:
        """Write the files that `from_record` named, unless they exist."""
        labels = record.labels.whole_cells
        if labels is not None and self.cell_mask and not (directory / self.cell_mask).exists():
            write_labels(directory / self.cell_mask, labels.labels)
        if (
            record.labels.user_columns is not None
            and self.own_file
            and not (directory / self.own_file).exists()
        ):
            _write_columns(directory / self.own_file, record.labels.user_columns.table)

    def to_record(self, directory: Path, warnings: list[str]) -> ImageRecord:
        values = {key: value for key, value in self if key not in ("own_file", "file_digest")}
        for key in _PATH_KEYS:
            values[key] = values[key] and directory / values[key]
        values["channel_files"] = tuple(
            ChannelFile(name, Path(file) if file else None) for name, file in self.channel_files
        )
        if self.own_file is not None:
            try:
                values["user_columns"] = UserColumns.from_table(
                    _read_columns(directory / self.own_file)
                )
            except (*CORRUPT_ZIP_ERRORS, CellClassError):
                warnings.append(f"Your own columns of {self.name} are missing or damaged.")
        for key, field_type in (
            ("source", ImageSource),
            ("options", ImageOptions),
            ("labels", LabelSource),
        ):
            names = values.keys() & field_type.__dataclass_fields__.keys()
            values[key] = field_type(**{name: values.pop(name) for name in names})
        return ImageRecord(**values)


def _write_columns(path: Path, table: pd.DataFrame) -> None:
    arrays = {}
    texts: dict[str, list[object]] = {}
    for index, (name, column) in enumerate(table.items()):
        is_numeric = column.dtype.kind in "fb"
        texts[name] = [] if is_numeric else column.tolist()
        if is_numeric:
            arrays[str(index)] = column.to_numpy()
    write_archive(path, json.dumps(texts), arrays)


def _read_columns(path: Path) -> pd.DataFrame:
    header, arrays = read_archive(path)
    columns = {
        name: arrays.get(str(index), np.array(texts, object))
        for index, (name, texts) in enumerate(json.loads(header).items())
    }
    return pd.DataFrame(columns)

"""The header of a saved study: the state that its annotation table cannot hold."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from napari_cellclass._utils.progress import log_warnings
from napari_cellclass._utils.records import Record
from napari_cellclass.assays.base import CallOverride, CaseDetails
from napari_cellclass.assays.staining import CutOff
from napari_cellclass.datasets.dataset import SAVED_TABLE
from napari_cellclass.datasets.serialization import StoredImage
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.table_reader import read_rows
from napari_cellclass.migrations import migrate_saved_header
from napari_cellclass.recipes import Recipe, format_validation_error

SAVED_HEADER = "cellclass.json"


class SavedHeader(Record):
    format: Literal[3] = 3
    recipe: Recipe
    classes: dict[str, Annotated[str, Field(pattern="^#[0-9a-f]{6}$")]]  # colours, in key order
    reader: str = ""
    blind: bool = False
    specimen_rule: str | None = None
    shown: int = 0  # index of the current image
    images: list[StoredImage]
    overrules: dict[str, CallOverride] = Field(default_factory=dict)
    cases: dict[str, CaseDetails] = Field(default_factory=dict)
    control: CutOff | None = None
    positive_control: str = ""
    baselines: dict[str, Any] = Field(default_factory=dict)  # by results directory
    rows: int = 0  # row count of the table, to detect truncation
    sizes: dict[str, int] = Field(default_factory=dict)  # in bytes, of the copies and models
    stamps: tuple[str, ...] = ()  # revision hashes of this state's ancestors


def find_study_directory(source: object) -> Path | None:
    """Return the study directory if `source` is that directory, its table or its header."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    directory = path.parent if path.name in (SAVED_TABLE, SAVED_HEADER) else path
    return directory if (directory / SAVED_HEADER).is_file() else None


def drop_truncated_row(table: bytes) -> bytes:
    """Return `table` without a truncated last row, which may hold a partial class name."""
    line_end = b"\n" if b"\n" in table else b"\r"  # as in Excel's "Macintosh" CSV
    complete_rows, newline, last_row = table.rstrip(b"\0").rpartition(line_end)
    lines = complete_rows.splitlines()
    delimiter = max(b",", b";", b"\t", key=complete_rows.partition(line_end)[0].count)
    # An editor may omit the final newline; such a row ends with a value that another row ends with.
    last_values = {b"", *(line.rpartition(delimiter)[2] for line in lines)}
    is_short = bool(lines) and last_row.count(delimiter) < lines[0].count(delimiter)
    is_truncated = last_row and (is_short or last_row.rpartition(delimiter)[2] not in last_values)
    return complete_rows + newline if is_truncated else table


def describe_missing_rows(header: SavedHeader, row_count: int) -> list[str]:
    if row_count >= header.rows:
        return []
    return [f"{SAVED_TABLE} has {row_count} of the {header.rows} annotations that were saved."]


def validate_saved_table(source: object, header: SavedHeader) -> None:
    """Raise if the saved table ends within a row, and warn if rows are missing."""
    if (directory := find_study_directory(source)) and (path := directory / SAVED_TABLE).is_file():
        if drop_truncated_row(table := path.read_bytes()) != table:
            raise CellClassError(
                f"{SAVED_TABLE} is truncated in its last row. Restore it, or open the study in the "
                "panel and save the remaining annotations."
            )
        log_warnings(describe_missing_rows(header, len(read_rows(path))))


def read_saved_header(source: object) -> SavedHeader | None:
    if (directory := find_study_directory(source)) is None:
        return None
    try:
        header = migrate_saved_header(json.loads((directory / SAVED_HEADER).read_bytes()))
        return SavedHeader.model_validate(header)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = (
            format_validation_error(error) if isinstance(error, ValidationError) else f"{error}."
        )
        raise CellClassError(
            f"{SAVED_HEADER} in {directory.name} is damaged, or is from a newer napari-cellclass: "
            f"{cause}"
        ) from error

"""Conversion of table rows to image records."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import cast

import pandas as pd

from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.datasets.dilutions import parse_image_dilution
from napari_cellclass.datasets.discovery import CELLPOSE_PICKLE_MESSAGE
from napari_cellclass.datasets.image_record import ImageOptions, ImageRecord, LabelSource
from napari_cellclass.datasets.image_source import ImageSource
from napari_cellclass.datasets.spellings import normalize_spelling
from napari_cellclass.errors import CellClassError, MissingClassesError, prefix_errors
from napari_cellclass.image.stack import StackKind, validate_stack_options
from napari_cellclass.io.table_reader import Row, parse_column
from napari_cellclass.pipeline.user_columns import KEY_COLUMNS, UserColumns

_INTENSITIES = {"positive": True, "intermediate": False}
_RESERVED_COLUMNS = {*KEY_COLUMNS, "image", "mask", "cell_mask", "class", "reader", "y", "x"}
_RESERVED_COLUMNS |= {"pixel_size", "z_step", "stack", "intensity", "well", "site", "dilution"}
_RESERVED_COLUMNS |= {"specimen", "scene", "plate", "cell_id", "z_um", "y_um", "x_um", "time_s"}


def parse_records(rows: list[Row], directory: Path, classes: bool) -> list[ImageRecord]:
    """Return a record for each file in `rows`. Paths are relative to `directory`."""
    if classes and not any(row.get_text("class") for row in rows):
        raise MissingClassesError(
            "The table needs a column 'class', with a class on at least one row."
        )
    # A row without a specimen would be separated from the other rows of its image or slide.
    required_columns = (
        ("image", "specimen") if any(row.get_text("specimen") for row in rows) else ("image",)
    )
    grouped: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in rows:
        for column in required_columns:
            if row.get_text(column) is None:
                raise row.create_error(f"the {column} is missing. Fill it in on every row")
        image, mask, specimen = (row.get_text(name) or "" for name in ("image", "mask", "specimen"))
        key = (
            _normalize_separators(image),
            _normalize_separators(mask),
            normalize_spelling(specimen),
            row.get_text("scene"),
        )
        grouped[key].append(row)
    return [_parse_record(image_rows, directory, classes) for image_rows in grouped.values()]


def _normalize_separators(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _resolve_path(directory: Path, text: str | None) -> Path | None:
    return None if text is None else to_absolute_path(directory / _normalize_separators(text))


def _parse_record(rows: list[Row], directory: Path, classes: bool) -> ImageRecord:
    first_row = rows[0]
    mask = first_row.get_text("mask")
    name = _normalize_separators(first_row.get_text("image") or "")
    if mask is not None and mask.lower().endswith(".npy"):
        raise first_row.create_error(CELLPOSE_PICKLE_MESSAGE)
    sizes = {size for row in rows if (size := row.parse_number("pixel_size")) is not None}
    intensities = {normalize_spelling(text) for row in rows if (text := row.get_text("intensity"))}
    if len(sizes) > 1 or len(intensities) > 1:
        raise first_row.create_error(f"the rows of {name} differ in pixel_size or intensity")
    if min(sizes, default=1) <= 0:
        raise first_row.create_error("pixel_size must be above 0")
    # A negative well has no intensity category, but users enter one.
    if unknown := intensities - {*_INTENSITIES, "negative"}:
        raise first_row.create_error(
            f"intensity '{unknown.pop()}' is neither positive nor intermediate"
        )
    stack = (first_row.get_text("stack") or "").casefold() or None
    with prefix_errors(f"{first_row.source}, row {first_row.line}"):
        z_step = first_row.parse_number("z_step")
        validate_stack_options(stack, z_step)
    points, points_error = ((), "") if classes else _parse_points(rows)
    dilution, dilution_error = parse_image_dilution(rows)
    return ImageRecord(
        ImageSource(to_absolute_path(directory / name), first_row.get_text("scene")),
        name=name,
        specimen=first_row.get_text("specimen") or "",
        options=ImageOptions(
            pixel_size=min(sizes, default=None),
            positive=_INTENSITIES.get(min(intensities, default="")),
            dilution=dilution,
            dilution_error=dilution_error,
            stack=cast(StackKind | None, stack),
            z_step=z_step,
        ),
        labels=LabelSource(
            mask=_resolve_path(directory, mask),
            cell_mask=_resolve_path(directory, first_row.get_text("cell_mask")),
            user_columns=_parse_user_columns(rows),
        ),
        annotations=tuple(filter(None, map(_parse_annotation, rows))) if classes else (),
        points=points,
        points_error=points_error,
    )


def _parse_user_columns(rows: list[Row]) -> UserColumns | None:
    """Collect the user columns of the `rows` that have a label."""
    rows = [row for row in rows if row.get_text("label")]
    user_column_names = (
        [name for name in rows[0].titles if name and name not in _RESERVED_COLUMNS] if rows else []
    )
    if not user_column_names:
        return None
    keys = {name: [row.parse_integer(name) for row in rows] for name in KEY_COLUMNS}
    columns = {rows[0].titles[name]: parse_column(rows, name) for name in user_column_names}
    return UserColumns.from_table(pd.DataFrame(keys | columns))


def _parse_point(row: Row) -> tuple[int, int] | None:
    y, x = row.parse_number("y"), row.parse_number("x")
    if (y is None) != (x is None):
        raise row.create_error("a point needs both y and x")
    return None if y is None or x is None else (round(y), round(x))


def _parse_points(rows: list[Row]) -> tuple[tuple[tuple[int, int], ...], str]:
    """Return the points of `rows`, or the error of the first invalid one."""
    try:
        return tuple(filter(None, map(_parse_point, rows))), ""
    except CellClassError as error:
        return (), str(error)


def _parse_annotation(row: Row) -> Annotation | None:
    point = _parse_point(row)
    label = row.parse_integer("label")
    if label is not None and label <= 0:
        raise row.create_error(f"label {label} is no cell; ids start at 1")
    if row.get_text("mask") is None and point is not None:
        label = None  # an id is undefined without its mask; the point identifies the same cell
    plane = row.parse_integer("plane")
    source_row = f"{row.source}, row {row.line}"
    if (name := row.get_text("class")) is None:
        return None
    return Annotation(name, row.get_text("reader") or "", plane, point, label, source_row)


def to_absolute_path(path: Path) -> Path:
    # Not resolved: the user refers to a symlink's name and directory, not its target's.
    return _match_unicode_form(Path(os.path.normpath(path.expanduser().absolute())))


def _match_unicode_form(path: Path) -> Path:
    """Return `path` in the Unicode form that it has on disk. macOS writes names in NFD."""
    if str(path).isascii() or path.exists() or path == path.parent:
        return path
    directory = _match_unicode_form(path.parent)
    candidates = (directory / unicodedata.normalize(form, path.name) for form in ("NFC", "NFD"))
    return next(filter(Path.exists, candidates), directory / path.name)

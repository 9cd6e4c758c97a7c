"""A user's table of wells: their samples, dilutions and treatments."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from napari_cellclass.datasets.dilutions import parse_image_dilution
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.layouts import normalize_well
from napari_cellclass.datasets.spellings import normalize_spelling
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.table_reader import Row, parse_column, read_rows

_SPECIMEN_COLUMNS = ("specimen", "sample", "sample_id")
_RESERVED_COLUMNS = ("well", "plate", "dilution", *_SPECIMEN_COLUMNS)
_MAX_LISTED_WELLS = 5


def apply_plate_table(
    records: Sequence[ImageRecord], path: PathLike
) -> tuple[list[ImageRecord], list[str]]:
    """Join the table at `path` to `records` by well. Also return any warnings."""
    path = Path(path)
    if not path.is_file():
        raise CellClassError(f"There is no plate table {path}.")
    rows = read_rows(path, key_column="well")
    positions = [record.position for record in records if record.position]
    if not rows or not positions:
        cause = "no image's name has a well, such as B03" if rows else "it has no rows"
        raise CellClassError(f"{path.name} cannot be joined: {cause}.")
    plates = {position.plate for position in positions}
    row_indices = _index_rows(rows, plates)
    columns = {
        title: parse_column(rows, name)
        for name, title in rows[0].titles.items()
        if name and name not in _RESERVED_COLUMNS
    }
    joined = []
    missing_wells = []
    for record in records:
        position = record.position
        index = position and row_indices.get((position.plate, position.well))
        values = tuple(
            (title, None if index is None else column[index]) for title, column in columns.items()
        )
        record = replace(record, well_columns=values)
        if index is None:
            missing_wells.append(position.well_name if position else record.name)
        else:
            specimens = filter(None, map(rows[index].get_text, _SPECIMEN_COLUMNS))
            dilution, error = parse_image_dilution([rows[index]])
            record = replace(record, specimen=next(specimens, record.specimen)).with_options(
                dilution=dilution or record.options.dilution, dilution_error=error
            )
        joined.append(record)
    names = format_truncated_list(list(dict.fromkeys(missing_wells)), _MAX_LISTED_WELLS)
    if len(missing_wells) == len(records):
        raise CellClassError(f"{path.name} has a row for none of the wells: {names}.")
    warnings = [f"{path.name} has no row for {names}."] if missing_wells else []
    for title, column in columns.items():
        spellings: dict[str, str] = {}
        for text in dict.fromkeys(value for value in column if isinstance(value, str)):
            # They are not merged, since letter case distinguishes genotypes and units.
            if (first := spellings.setdefault(normalize_spelling(text), text)) != text:
                warnings.append(
                    f"{path.name} has both '{first}' and '{text}' as {title}. If they are one "
                    "group, spell them alike."
                )
    return joined, warnings


def _index_rows(rows: Sequence[Row], plates: set[str]) -> dict[tuple[str, str], int]:
    """Return the row index by plate and well. A row without a plate applies to all `plates`."""
    table_plates = {normalize_spelling(row.get_text("plate") or "") for row in rows}
    if plates == {""} and len(table_plates) > 1:
        raise rows[0].create_error(
            "the table has several plates, but the images' names show one. Keep the rows of this "
            "plate, or name it with the group (?P<plate>...) of --layout"
        )
    indices: dict[tuple[str, str], int] = {}
    for index, row in enumerate(rows):
        text = row.get_text("well") or ""
        if not (well := normalize_well(text)):
            raise row.create_error(f"'{text}' is not a well. Write it as B3 or B03")
        name = normalize_spelling(row.get_text("plate") or "")
        for plate in plates:
            if plate and name and name not in map(normalize_spelling, [plate, *plate.split("/")]):
                continue
            other = rows[indices.setdefault((plate, well), index)]
            if other.cells | {"well": well} != row.cells | {"well": well}:
                raise row.create_error(f"the well {well} has other values in row {other.line}")
    return indices

"""Reading of CSV, TSV and XLSX tables in the dialects that spreadsheets export."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from napari_cellclass.errors import CellClassError
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS
from napari_cellclass.io.table_writer import unescape_formula

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
KEY_COLUMN = "image"
_ENCODINGS = ["utf-8", "windows-1252"]  # tried in order, unless there is a byte order mark
_INTEGER_COLUMNS = ("label", "plane")
_SPACING_COLUMNS = ("pixel_size", "z_step")  # far below 1,000
_NUMBER_COLUMNS = ("y", "x", *_SPACING_COLUMNS)
# Missing-value markers of R, pandas, Excel and manual entry. They are valid as names.
_MISSING_MARKERS = ("na", "n/a", "#n/a", "<na>", "n.a.", "nan", "null", "none", "-", "–", "—")
_ASCII_TRANSLATION = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {ord("−"): ord("-")}
_ONE_LINE_COLUMNS = (KEY_COLUMN, "well", "mask", "class", "specimen", "reader")
_EMBEDDED_ROW = re.compile(r"\n.*[,;\t]")  # in a cell whose quote was not closed
_UNIT = re.compile(r"[(\[](μm|um|px|pixels?)(/px|/pixel)?[)\]]")  # as casefold spells µm
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED_NUMBER = re.compile(r"([+-]?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
_NUMERIC_IDENTIFIER = re.compile(r"0\d+|\d{16,}")  # digits that numeric conversion would lose

Grid = list[list[str]]


@dataclass(frozen=True)
class Row:
    """One row's non-empty cells, as trimmed text under lower-case column names."""

    source: str
    line: int
    cells: dict[str, str]
    decimal_mark: str = "."
    thousands_mark: str = ""  # if the table's other numbers and its delimiter agree on it
    titles: Mapping[str, str] = field(default_factory=dict)  # the original header text, by column

    def get_text(self, column: str) -> str | None:
        return self.cells.get(column)

    def parse_number(self, column: str, *, is_integer: bool = False) -> float | None:
        if (text := self.cells.get(column)) is None:
            return None
        ambiguous = _AMBIGUOUS_NUMBER.fullmatch(text)
        if ambiguous and ambiguous[1] == self.decimal_mark and not is_integer:
            normalised = text.replace(",", ".")
        elif ambiguous and (ambiguous[1] != self.thousands_mark or column in _SPACING_COLUMNS):
            raise self.create_error(
                f"{column} '{text}' could have a thousands or a decimal mark. "
                f"Write it without a thousands mark, and any decimals after '{self.decimal_mark}'"
            )
        else:
            normalised = _remove_thousands_marks(text).replace(",", ".")
        if not _NUMBER.fullmatch(normalised) or abs(float(normalised)) > 2**63:
            raise self.create_error(
                f"{column} '{text}' is not a number. Write digits with at most a decimal mark, "
                "or leave the cell empty"
            )
        if is_integer and not float(normalised).is_integer():
            raise self.create_error(f"{column} '{text}' is not a whole number")
        return int(normalised) if normalised.isdecimal() else float(normalised)

    def parse_integer(self, column: str) -> int | None:
        value = self.parse_number(column, is_integer=True)
        return None if value is None else int(value)

    def create_error(self, cause: str) -> CellClassError:
        return CellClassError(f"{self.source}, row {self.line}: {cause}.")


def read_rows(path: Path, key_column: str = KEY_COLUMN) -> list[Row]:
    """Read the rows under a table's header, the first row that has a cell `key_column`."""
    try:
        for grid, delimiter in _iter_candidate_grids(path):
            for line, cells in enumerate(grid):
                if key_column in map(_normalise_column_name, cells):
                    return _parse_rows(path.name, grid, line, "," if delimiter == ";" else ".")
    except CellClassError:
        raise
    except (
        *CORRUPT_ZIP_ERRORS,
        csv.Error,
        TypeError,
    ) as error:  # openpyxl: TypeError for an unknown style
        raise CellClassError(f"{path} cannot be read as a table: {error}") from error
    raise CellClassError(
        f"{path} has no column '{key_column}', which must name each row's {key_column}."
    )


def convert_frame_to_rows(frame: pd.DataFrame) -> list[Row]:
    """Convert `frame` to rows, with the same parsing as for a file."""
    grid = [
        [_format_cell(value) for value in row]
        for row in [frame.columns, *frame.itertuples(index=False)]
    ]
    if KEY_COLUMN not in map(_normalise_column_name, grid[0]):
        raise CellClassError(f"The table has no column '{KEY_COLUMN}'.")
    return _parse_rows("The table", grid, 0, ".")


def parse_column(rows: Sequence[Row], column: str) -> list[float | None] | list[str | None]:
    """Return `column` as numbers if every value converts losslessly, and otherwise as text."""
    texts = [row.get_text(column) for row in rows]
    numbers = [_normalise_value("y", text or "") for text in texts]
    if not all(map(_is_number, filter(None, numbers))):
        return [text and unicodedata.normalize("NFC", text) for text in texts]
    mark = _detect_decimal_mark(numbers) or rows[0].decimal_mark
    return [
        replace(row, cells={column: text}, decimal_mark=mark).parse_number(column) if text else None
        for row, text in zip(rows, numbers, strict=True)
    ]


def _is_number(text: str) -> bool:
    normalised = _remove_thousands_marks(text).replace(",", ".")
    if _NUMERIC_IDENTIFIER.fullmatch(text) or not _NUMBER.fullmatch(normalised):
        return False
    return abs(float(normalised)) <= 2**63


def _remove_thousands_marks(text: str) -> str:
    match = _GROUPED_NUMBER.fullmatch(text)
    return match[1].replace(match[2], "") + (match[3] or "") if match else text


def _iter_candidate_grids(path: Path) -> Iterator[tuple[Grid, str]]:
    """Yield (grid, delimiter) for each sheet of a workbook or each delimiter of a text file."""
    if path.suffix.lower() == ".xlsx":
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
        for sheet in sheets.values():
            yield [[_format_cell(value) for value in row] for row in sheet.to_numpy()], ""
        return
    from bs4.dammit import UnicodeDammit  # slow to import

    if not (content := path.read_bytes()):
        raise CellClassError(f"{path} is empty. Export the table again.")
    text = UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or ""
    for delimiter in ",;\t|":
        lines = io.StringIO(text, newline=None)
        yield list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)), delimiter


def _parse_rows(source: str, grid: Grid, header_line: int, default_mark: str) -> list[Row]:
    names = [_normalise_column_name(cell) for cell in grid[header_line]]
    if duplicates := [name for name in names if name and names.count(name) > 1]:
        raise CellClassError(f"{source} has the column '{duplicates[0]}' twice. Remove one.")
    rows = []
    for line, cells in enumerate(grid[header_line + 1 :], header_line + 2):
        texts = [unescape_formula(cell.replace("\0", "").strip()) for cell in cells]
        values = zip(names, map(_normalise_value, names, texts, strict=False), strict=False)
        non_empty_cells = {name: text for name, text in values if name and text}
        row = Row(source, line, non_empty_cells)
        if any(texts[len(names) :]):
            raise row.create_error(
                "it has more cells than the header. Put quotes around text or numbers with commas"
            )
        if any(_EMBEDDED_ROW.search(non_empty_cells.get(name, "")) for name in _ONE_LINE_COLUMNS):
            raise row.create_error(
                "a cell runs over several lines. Close its quote, or remove the line break"
            )
        if non_empty_cells and any(
            _normalise_column_name(text) != name for name, text in non_empty_cells.items()
        ):
            rows.append(row)  # neither empty nor a repeated header
    numbers = (row.cells.get(name, "") for row in rows for name in _NUMBER_COLUMNS)
    mark = _detect_decimal_mark(numbers) or default_mark
    table_mark = _detect_decimal_mark(text for row in rows for text in row.cells.values())
    thousands_mark = ".,".replace(mark, "") if table_mark == default_mark else ""
    titles = dict(
        zip(names, (unescape_formula(cell.strip()) for cell in grid[header_line]), strict=True)
    )
    return [
        replace(row, decimal_mark=mark, thousands_mark=thousands_mark, titles=titles)
        for row in rows
    ]


def _normalise_value(column: str, text: str) -> str:
    if column in (*_NUMBER_COLUMNS, *_INTEGER_COLUMNS):
        text = text.translate(_ASCII_TRANSLATION)  # full-width digits and marks
    elif column not in ("mask", "cell_mask", "intensity", "scene", "stack", "dilution"):
        return text
    return "" if text.casefold() in _MISSING_MARKERS else text


def _detect_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the decimal mark of the unambiguous numbers in `texts`, or None unless unique."""
    marked = {text for text in texts if "." in text or "," in text}
    numbers = map(_remove_thousands_marks, filter(_is_number, marked))
    marks = {".", ","}.intersection("".join(numbers))
    return marks.pop() if len(marks) == 1 else None


def _normalise_column_name(cell: str) -> str:
    return "_".join(_UNIT.sub("", cell.casefold()).replace("-", " ").split())


def _format_cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if pd.isna(value) else str(value)

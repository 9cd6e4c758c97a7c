"""Parsing of serum dilutions from tables and file names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.wells import parse_record_name
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.table_reader import Row

# The standard twofold series, and the √10-fold series.
_STANDARD_DILUTIONS = {start << step for start in (10, 25) for step in range(12)}
_STANDARD_DILUTIONS |= {32, 1000, 3200, 10_000, 32_000}
# Lowest dilution accepted in a series of fewer than `_MIN_SERIES_LENGTH` wells.
_MIN_SHORT_SERIES_DILUTION = 40
_MIN_SERIES_LENGTH = 3
_MINUTES_PER_DAY = 1440
_RATIO = re.compile(
    r"(?:1 ?(?::|/|-|_|in|to) ?)?([1-9]\d{0,2}(?:[ ,.']\d{3})|[1-9]\d{0,5})(?:\.0)?"
)
_TIME = re.compile(r"(\d+):(\d\d)(?::00)?(?: ?am)?")
_WORD_END = r"(?![^\W_])"
_DILUTION_PREFIX = r"1(?:[-_:\uff1a]|to|in| in )|dil(?:ution)?[-_ ]?(?:1[-_:])?"
_PREFIXED_DILUTION = re.compile(
    rf".*(?P<all>(?<![^\W_])(?:{_DILUTION_PREFIX})(?P<value>[1-9]\d+)){_WORD_END}", re.I
)
_UNPREFIXED_DILUTION = re.compile(rf".*(?P<all>(?<![^\W_])d?(?P<value>\d{{2,}})){_WORD_END}", re.I)
_WELL = re.compile(rf"(?<![^\W_])(?P<all>(?:[wW]ell[-_ ]?)?(?P<row>[A-P])\d\d?){_WORD_END}")
_COMMON_ROWS = "ABCDEFGH"  # later letters more often begin a patient's number


def parse_dilution(row: Row) -> int | None:
    """Parse 1:160, 1/160, 160, or the time of day to which a spreadsheet converts 1:160."""
    if (raw_text := row.get_text("dilution")) is None:
        return None
    text = " ".join(unicodedata.normalize("NFKC", raw_text).casefold().split())
    if ratio := _RATIO.fullmatch(text):
        return int(re.sub(r"\D", "", ratio[1]))
    candidates = []
    if time := _TIME.fullmatch(text):
        candidates = [60.0 * (int(time[1]) - 1) + int(time[2])]
    elif re.fullmatch(r"\d+[.,]\d+", text) and (fraction := float(text.replace(",", "."))):
        candidates = [1 / fraction, fraction * _MINUTES_PER_DAY - 60]
    standard_values = {
        round(value) for value in candidates if abs(value - round(value)) < 0.01
    } & _STANDARD_DILUTIONS
    if len(standard_values) != 1:
        raise row.create_error(
            f"dilution '{raw_text}' is ambiguous. Write 160 for 1:160, since spreadsheets turn "
            "other forms into times and dates"
        )
    return standard_values.pop()


def parse_image_dilution(rows: Sequence[Row]) -> tuple[int | None, str]:
    """Return the dilution in `rows` and an error message, which is raised only for titres."""
    try:
        dilutions = set(filter(None, map(parse_dilution, rows)))
    except CellClassError as error:
        return None, str(error)
    if len(dilutions) > 1:
        return None, str(rows[0].create_error("the rows of this image differ in dilution"))
    return min(dilutions, default=None), ""


def infer_dilutions_from_names(
    records: Sequence[ImageRecord], *, regroup: bool = True
) -> list[ImageRecord]:
    """Parse dilutions from file names unless a table has any, and group each series as a specimen.

    A number without a prefix could be a patient id, so it is accepted only in an ascending series
    of standard dilutions. If `regroup` is False, the table's specimens are preserved.
    """
    updated = list(records)
    for record in records:
        if record.options.dilution_error and not record.annotations:
            raise CellClassError(record.options.dilution_error)
    if any(record.options.dilution or record.options.crops for record in records):
        return updated
    for pattern in (_PREFIXED_DILUTION, _UNPREFIXED_DILUTION):
        if regroup:
            _join_series_across_wells(updated, pattern)
        series: dict[str, dict[int, int]] = defaultdict(dict)
        is_unambiguous = pattern is _PREFIXED_DILUTION
        for index, record in enumerate(updated):
            if not record.options.dilution and (match := pattern.match(record.stem)):
                diluted_record = record.with_options(dilution=int(match["value"]))
                specimen = (
                    strip_dilution(diluted_record, record.specimen) if regroup else record.specimen
                )
                series[specimen][index] = int(match["value"])
                is_unambiguous &= not match["all"].startswith("1_")
        for specimen, wells in series.items():
            if _is_dilution_series(
                sorted({*wells.values()}),
                has_prefix=pattern is _PREFIXED_DILUTION,
                is_unambiguous=is_unambiguous,
            ):
                for index, dilution in wells.items():
                    updated[index] = replace(updated[index], specimen=specimen).with_options(
                        dilution=dilution
                    )
    return updated


def strip_dilution(record: ImageRecord, specimen: str) -> str:
    """Return `specimen` without the dilution of `record`."""
    for match in filter(
        None, (pattern.match(specimen) for pattern in (_PREFIXED_DILUTION, _UNPREFIXED_DILUTION))
    ):
        if int(match["value"]) == record.options.dilution:
            directory_names = (name for name in record.path.parent.parts[::-1] if name != specimen)
            return _remove_match(match) or next(directory_names, specimen)
    return specimen


def describe_dilution_series(records: Sequence[ImageRecord]) -> list[str]:
    """Return a summary of the dilution series, since inconsistent names split a series."""
    series = defaultdict(set)
    for record in records:
        if record.options.dilution:
            series[record.specimen].add(record.options.dilution)
    if not series:
        return []
    series_count = sum(len(dilutions) > 1 for dilutions in series.values())
    message = f"Specimens with a dilution series: {series_count}."
    if singletons := [name for name, dilutions in series.items() if len(dilutions) == 1]:
        message += (
            f" With one dilution only: {len(singletons)}, such as {singletons[0]}. "
            "If some are one serum, group them with --specimen-from or a table."
        )
    return [message]


def _join_series_across_wells(records: list[ImageRecord], pattern: re.Pattern[str]) -> None:
    """Make one specimen, in place, of names that differ only in their dilution and its well."""
    candidates = defaultdict(list)
    for index, record in enumerate(records):
        name, position = record.stem, record.position
        # A larger site is a dilution after a patient's number, as in P07_80.
        if position is not None and (position.site or 0) < _MIN_SHORT_SERIES_DILUTION:
            name = parse_record_name(record).remove_groups(["site"])
        default_specimens = (record.stem, name, position and position.well_name)
        if record.options.dilution or record.specimen not in default_specimens:
            continue
        for well in _WELL.finditer(name):
            if (match := pattern.match(_remove_match(well))) and (specimen := _remove_match(match)):
                candidates[specimen].append((index, well, int(match["value"])))
    for specimen, members in candidates.items():
        wells = {well["all"] for _, well, _ in members}
        dilutions = sorted({dilution for *_, dilution in members})
        pairs = {(well["all"], dilution) for _, well, dilution in members}
        has_common_rows = all(well["row"] in _COMMON_ROWS for _, well, _ in members)
        min_length = 2 if has_common_rows else _MIN_SERIES_LENGTH
        if len(pairs) == len(wells) == len(dilutions) >= min_length and _is_dilution_series(
            dilutions, has_prefix=pattern is _PREFIXED_DILUTION, is_unambiguous=False
        ):
            for index, _, dilution in members:
                record = replace(records[index], specimen=specimen)
                records[index] = record.with_options(dilution=dilution)


def _remove_match(match: re.Match[str]) -> str:
    before, after = match.string[: match.start("all")], match.string[match.end("all") :]
    if before.endswith("(") and after.startswith(")"):
        before, after = before[:-1], after[1:]
    return (before + after[1:]).strip("-_. /")


def _is_dilution_series(values: Sequence[int], *, has_prefix: bool, is_unambiguous: bool) -> bool:
    standard_values = _STANDARD_DILUTIONS.intersection(values)
    is_long = len(values) >= _MIN_SERIES_LENGTH
    if not has_prefix:
        return (
            is_long
            and len(standard_values) == len(values)
            and all(2 <= current / previous <= 4 for previous, current in pairwise(values))
        )
    if is_long:
        return 2 * len(standard_values) > len(values)
    return (
        len(standard_values) == len(values)
        and values[0] >= _MIN_SHORT_SERIES_DILUTION
        and (is_unambiguous or len(values) > 1)
    )

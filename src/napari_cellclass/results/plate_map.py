"""The values of a run by well, as heat maps for the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from napari_cellclass._utils.palette import assign_colours
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.class_names import NEGATIVE, REVIEW
from napari_cellclass.assays.icap import split_patterns
from napari_cellclass.datasets.layouts import ROW_NAMES, locate_well
from napari_cellclass.features.families import USER_COLUMN_PREFIX
from napari_cellclass.results.specimens import Specimen

_PLATE_FORMATS = ((2, 3), (3, 4), (4, 6), (8, 12), (16, 24), (32, 48))  # rows and columns
_MAX_CLASS_MAPS = 8  # of the most frequent classes
_COUNT_COLOUR = "#0072b2"
_CALL_COLOURS = {NEGATIVE: "#f1f2f4", REVIEW: "#ffe3a3"}
_MAX_OPACITY = 0.75  # so that the text stays legible


class MapCell(NamedTuple):
    text: str
    colour: str  # with its opacity
    tooltip: str


class PlateMap(NamedTuple):
    title: str
    row_names: Sequence[str]
    column_count: int
    cells: Mapping[str, MapCell]  # by well


class _Well(NamedTuple):
    counts: Counter[str]
    calls: list[str]
    tooltip: str


def find_plate_format(wells: Sequence[str]) -> tuple[int, int]:
    """Return the rows and columns of the smallest standard plate that has `wells`."""
    last_row, last_column = map(max, zip(*map(locate_well, wells), strict=True))
    return next(size for size in _PLATE_FORMATS if last_row < size[0] and last_column < size[1])


def iter_plate_maps(
    specimens: Sequence[Specimen], assay: Assay, colours: Mapping[str, str]
) -> Iterator[PlateMap]:
    """Yield each plate's maps: its calls, or else its cell counts and each class's share."""
    for plate, wells in _group_by_well(specimens).items():
        if len(wells) < 2:
            continue
        row_count, column_count = find_plate_format(list(wells))
        maps = _map_calls(wells, colours) if assay.control else _map_counts(wells, assay, colours)
        for title, cells in maps.items():
            title = f"{plate}: {title}" if plate else title
            yield PlateMap(title, ROW_NAMES[:row_count], column_count, cells)


def _group_by_well(specimens: Sequence[Specimen]) -> dict[str, dict[str, _Well]]:
    plates: dict[str, dict[str, _Well]] = defaultdict(dict)
    for specimen in specimens:
        dilution_calls = {dilution: well.call.call for dilution, well in specimen.wells}
        for summary in (item for item in specimen.summaries if item.place.get("well")):
            name = str(summary.place["well"])
            treatments = (
                f"{column.removeprefix(USER_COLUMN_PREFIX)}: {value}"
                for column, value in summary.place.items()
                if column.startswith(USER_COLUMN_PREFIX) and value is not None
            )
            tooltip = "; ".join([*dict.fromkeys([name, specimen.name]), *treatments])
            wells = plates[str(summary.place.get("plate", ""))]
            well = wells.setdefault(name, _Well(Counter(), [], tooltip))
            well.counts.update(summary.tally.counts)
            is_negative = dilution_calls.get(summary.dilution or 0) == NEGATIVE
            well.calls.append(NEGATIVE if is_negative else specimen.call.call)
    return plates


def _map_calls(
    wells: Mapping[str, _Well], colours: Mapping[str, str]
) -> dict[str, dict[str, MapCell]]:
    calls = {
        name: well.calls[0] if len(set(well.calls)) == 1 else REVIEW for name, well in wells.items()
    }
    colours = assign_colours(sorted(set(calls.values()) - _CALL_COLOURS.keys()), colours)
    cells = {}
    for name, call in calls.items():
        colour = _CALL_COLOURS.get(call) or _add_opacity(colours[call], 1)
        text = "+".join(map(_abbreviate_pattern, split_patterns(call)))
        cells[name] = MapCell(text, colour, f"{wells[name].tooltip}; {call}")
    return {"Calls": cells}


def _abbreviate_pattern(pattern: str) -> str:
    """Return initials if there are several words, since many patterns share their first one."""
    words = pattern.split()
    return "".join(word[0] for word in words).upper() if len(words) > 1 else pattern[:3]


def _map_counts(
    wells: Mapping[str, _Well], assay: Assay, colours: Mapping[str, str]
) -> dict[str, dict[str, MapCell]]:
    totals = {name: well.counts.total() for name, well in wells.items()}
    maps = {"Cells": _map_values(wells, totals, _COUNT_COLOUR)}
    class_counts = sum((well.counts for well in wells.values()), Counter[str]())
    for class_name, _ in class_counts.most_common(_MAX_CLASS_MAPS):
        shares = {
            name: 100 * well.counts[class_name] / totals[name]
            for name, well in wells.items()
            if totals[name]
        }
        title = f"{assay.get_caption(class_name)}, % of the cells"
        maps[title] = _map_values(wells, shares, colours.get(class_name, _COUNT_COLOUR))
    return maps


def _map_values(
    wells: Mapping[str, _Well], values: Mapping[str, float], colour: str
) -> dict[str, MapCell]:
    maximum = max(values.values(), default=0) or 1
    return {
        name: MapCell(
            f"{value:.0f}",
            _add_opacity(colour, value / maximum),
            f"{wells[name].tooltip}; {round(value, 1)}",
        )
        for name, value in values.items()
    }


def _add_opacity(colour: str, fraction: float) -> str:
    return f"{colour}{round(255 * _MAX_OPACITY * fraction):02x}"

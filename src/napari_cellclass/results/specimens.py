"""Each specimen's result and its rows in the output tables."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

from napari_cellclass.assays.audit import CentroblastCount, count_centroblasts
from napari_cellclass.assays.base import Answer, Assay, Call, CallOverride, CaseDetails
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.class_names import REVIEW
from napari_cellclass.pipeline.user_columns import to_display_names
from napari_cellclass.results.summaries import ImageSummary

_INTEGER_ROUNDING_THRESHOLD = 1000  # larger magnitudes are rounded to integers
_PATTERN_COLUMNS = ("code", "leading", "vote", "runner_up", "runner_up_vote", "intensity")
_WELL_COLUMNS = ("suggestion", "nuclear", "cytoplasmic", "times_control", "grade", "titre")


@dataclass
class Specimen:
    name: str
    call: Call
    code: str
    cell_counts: CellCounts
    summaries: list[ImageSummary]  # without embedded images
    count: CentroblastCount | None = None
    frames: Sequence[tuple[str, int, Specimen]] = ()  # of time-lapses: image, frame index, result
    wells: Sequence[tuple[int, Specimen]] = ()  # of a series: dilution and result
    call_override: CallOverride | None = None
    answers: Sequence[Answer] = ()  # from the run's record, the oldest first
    case: CaseDetails = field(default_factory=CaseDetails)

    @property
    def needs_review(self) -> bool:
        return REVIEW in (self.call.call, self.call.titre)

    @property
    def has_changed_answer(self) -> bool:
        answers = {(answer.call, answer.titre) for answer in self.answers}
        return len(answers) > 1 or any(answer.is_amendment for answer in self.answers)

    def to_row(self, classes: Sequence[str], assay: Assay) -> dict[str, object]:
        cell_counts = self.cell_counts
        call = asdict(self.call)
        well_columns = {name: call.pop(name) for name in _WELL_COLUMNS}
        well_columns["mitotic"] = cell_counts.mitotic
        row = {"specimen": self.name, "call": call.pop("call"), "code": self.code, **call}
        if not assay.control:
            row = {name: value for name, value in row.items() if name not in _PATTERN_COLUMNS}
        if assay.has_case_report and any((self.case.number, self.case.block, self.case.stain)):
            row |= {"case": self.case.number, "block": self.case.block, "stain": self.case.stain}
        row |= {"confirmed": self.call.is_confirmed} | (well_columns if assay.control else {})
        row |= self.plate_columns
        row |= {
            "images": len(self.summaries),
            "cells": cell_counts.cells,
            "uncertain": cell_counts.uncertain,
        }
        row["area_mm2"] = cell_counts.area_mm2 or None
        row |= assay.get_score_columns(cell_counts, is_region=False)
        row |= _build_count_columns(cell_counts, classes, assay)
        if self.count is not None:
            row |= assay.get_count_columns(self.count)
        values = (
            value if name in self.plate_columns else _round_value(value)
            for name, value in row.items()
        )
        return dict(zip(to_display_names(list(row)), values, strict=True))

    @cached_property
    def plate_columns(self) -> dict[str, object]:
        """The position and the plate table's columns, where all of its images agree."""
        positions = [summary.place for summary in self.summaries]
        return {
            name: value
            for name, value in (positions[0] if positions else {}).items()
            if all(position.get(name) == value for position in positions)
        }

    @property
    def regions(self) -> list[tuple[ImageSummary, str, CellCounts]]:
        """Each region's image summary, name and cell counts."""
        return [
            (image, name, image.tally.regions.get(name, CellCounts()))
            for image in self.summaries
            for name in image.region_classes
            if image.error is None
        ]

    def iter_region_rows(self, classes: Sequence[str], assay: Assay) -> Iterator[dict[str, object]]:
        for image, name, cell_counts in self.regions:
            row = {"specimen": self.name, "region": name, "cells": cell_counts.cells}
            row |= {
                "area_mm2": cell_counts.area_mm2 or None,
                **assay.get_score_columns(cell_counts, is_region=True),
                **_build_count_columns(cell_counts, classes, assay),
            }
            row |= {"tissue_mm2": cell_counts.tissue_mm2, "uncertain": cell_counts.uncertain}
            row |= {"image": image.name, "region_class": image.region_classes[name]}
            yield {column: _round_value(value) for column, value in row.items()}


def _build_count_columns(
    cell_counts: CellCounts, classes: Sequence[str], assay: Assay
) -> dict[str, object]:
    row: dict[str, object] = {}
    for caption, _, count in assay.list_reported_counts(cell_counts, classes):
        name = assay.get_column_suffix(caption)
        row[f"count_{name}"] = count
        row[f"share_{name}"] = count / cell_counts.cells if cell_counts.cells else None
        row[f"per_mm2_{name}"] = count / cell_counts.area_mm2 if cell_counts.area_mm2 else None
    return row


def _include_unlabelled_centroblasts(summary: ImageSummary) -> ImageSummary:
    """Copy the audit's marks without a label to the counts, so that tables agree with the grade."""
    audit, counts = summary.audit, summary.tally
    if audit is None or not audit.unlabelled:
        return summary
    regions = counts.regions | {
        name: counts.regions.get(name, CellCounts()).model_copy(update={"unlabelled": count})
        for name, count in audit.unlabelled_by_region.items()
    }
    counts = counts.model_copy(update={"unlabelled": audit.unlabelled, "regions": regions})
    return summary.model_copy(update={"tally": counts})


def call_specimen(
    name: str,
    summaries: list[ImageSummary],
    assay: Assay,
    override: CallOverride | None = None,
    stored_count: CentroblastCount | None = None,
) -> Specimen:
    """Return a specimen's result from its images' `summaries`. All callers use this function."""
    summaries = list(map(_include_unlabelled_centroblasts, summaries))
    audits = {summary.name: summary.audit for summary in summaries if summary.audit}
    is_counted = any(audit.is_started for audit in audits.values())
    count = count_centroblasts(audits) if is_counted else stored_count
    cell_counts = CellCounts.from_sum(
        summary.tally for summary in summaries if summary.error is None
    )
    errors = [summary.error for summary in summaries if summary.error]
    call = assay.call_specimen(cell_counts, errors, count)
    wells = []
    for dilution in sorted(
        {image.dilution for image in summaries if image.dilution and assay.control}
    ):
        well_summaries = [
            image.model_copy(update={"dilution": None})
            for image in summaries
            if image.dilution == dilution
        ]
        wells.append((dilution, call_specimen(name, well_summaries, assay)))
    if wells and not all(image.dilution for image in summaries):
        call = Call(REVIEW, "only some of its images have a dilution", titre=REVIEW)
    elif wells and not errors:
        call = assay.call_series({dilution: well.cell_counts for dilution, well in wells})
    if override and not override.call:
        override = None
    if override:
        call = assay.apply_override(call, override)
    frames = [
        (image.name, index, call_specimen(name, [image.model_copy(update={"tally": frame})], assay))
        for image in summaries
        for index, frame in enumerate(image.tally.frames)
    ]
    code = assay.get_code(call.call)
    return Specimen(name, call, code, cell_counts, summaries, count, frames, wells, override)


def _round_value(value: object) -> object:
    """Round a float to four significant digits, or to an integer if it has more."""
    if not isinstance(value, float):
        return value
    return (
        float(f"{value:.4g}") if abs(value) < _INTEGER_ROUNDING_THRESHOLD else float(round(value))
    )

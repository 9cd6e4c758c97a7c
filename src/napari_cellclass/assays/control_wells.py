"""Validation of control wells, which runs first: a failed control makes every well negative."""

from collections.abc import Sequence

import numpy as np

from napari_cellclass.assays.ana import find_off_channel_reason
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.staining import (
    MIN_STAINED_RATIO,
    CutOff,
    Staining,
    classify_staining,
    compute_control_ratio,
    is_stained_control,
)
from napari_cellclass.errors import CellClassError


def compute_run_cut_off(control: CellCounts, source: str, assay: Assay) -> CutOff:
    """Return the cut-off from the negative `control`, which replaces `assay.cut_off`."""
    if reason := find_off_channel_reason(
        control.strays, "negative", is_channel_explicit=assay.recipe.channel is not None
    ):
        raise CellClassError(f"In {source}, {reason}.")
    if any(is_stained_control(field, assay.cut_off) for field in control.stainings):
        raise CellClassError(
            f"The cells of {source} are stained, and would make stained wells negative. Use "
            "another control. If it is truly negative, train the model with it as a negative well."
        )
    return CutOff.from_negatives(control.stainings, source)


def validate_positive_control(control: CellCounts, source: str, assay: Assay) -> str:
    """Raise unless the positive `control` is clearly stained. Return its text for the report."""
    staining_level = classify_staining(control.stainings, assay.cut_off)
    is_explicit = assay.recipe.channel is not None
    control_ratio = compute_control_ratio(control.stainings, assay.cut_off)
    ratio_text = ""
    if control_ratio is not None:
        ratio_text = f" ({control_ratio:.1f} times as bright as the negative control)"
    error = find_off_channel_reason(control.strays, staining_level, is_channel_explicit=is_explicit)
    if not any(field.shows_cells for field in control.stainings):
        error = error or "no cells can be seen"
    if staining_level == "bright background":
        error = error or "its background is too bright for its staining"
    if error or staining_level != "stained":
        raise CellClassError(
            f"No well is called, since {source} has failed: "
            f"{error or f'it is not clearly stained{ratio_text}'}. Check the conjugate, the lamp "
            "and the exposure, and that the controls are not swapped."
        )
    return f"{source[0].upper()}{source[1:]} is stained{ratio_text}."


def compute_training_cut_off(
    negatives: Sequence[tuple[str, Staining]], peaks: Sequence[float]
) -> CutOff | None:
    """Return the cut-off from the (specimen, staining) pairs `negatives`, or None if empty.

    `peaks` has the typical cell's peak intensity in each training well.
    """
    if not negatives:
        return None
    for specimen, field in negatives:
        signal = field.peak - field.background
        if field.shows_cells and np.median(peaks) - field.background < MIN_STAINED_RATIO * signal:
            raise CellClassError(
                f"{specimen} is annotated as negative, but is nearly as bright as the stained "
                "wells. Assign its pattern or exclude it, and annotate a truly negative well."
            )
    fields = [field for _, field in negatives]
    field_count = sum(field.shows_cells for field in fields) or len(fields)
    noun = "fields" if field_count > 1 else "field"
    return CutOff.from_negatives(fields, f"{field_count} negative training {noun}")

"""Counts and densities per class. There is no vote, as the majority class is no diagnosis."""

from dataclasses import replace

from napari_cellclass.assays.base import Assay, Call
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.class_names import COUNTED

_MAX_UNCERTAIN_FRACTION = 0.5  # a specimen with a larger fraction of uncertain cells needs review
_MIN_NUCLEAR_FRACTION = 0.025  # of the stained tissue's area
_MIN_TISSUE_AREA = 200**2  # pixels; a smaller area may lack nuclei by chance


class CountAssay(Assay):
    def _decide_call(self, cell_counts: CellCounts, vote_result: Call) -> Call:
        if reason := describe_missed_nuclei(cell_counts):
            return replace(vote_result, reason=reason)
        if not cell_counts.cells:
            return replace(vote_result, reason="no cells were found")
        if cell_counts.uncertain > _MAX_UNCERTAIN_FRACTION * cell_counts.cells:
            uncertain_fraction = cell_counts.uncertain / cell_counts.cells
            return replace(
                vote_result, reason=f"{uncertain_fraction:.0%} of its cells are uncertain"
            )
        return Call(COUNTED)


def describe_missed_nuclei(cell_counts: CellCounts) -> str:
    """Return a reason for review if the tissue has implausibly few nuclei, and otherwise ""."""
    area = cell_counts.tissue_area
    if area < _MIN_TISSUE_AREA or cell_counts.nuclear_area >= _MIN_NUCLEAR_FRACTION * area:
        return ""
    return (
        f"the nuclei found cover only {cell_counts.nuclear_area / area:.1%} of the stained tissue, "
        "so many may be missed. If so, correct the outlines in a few boxes, and press Learn from "
        "corrections"
    )

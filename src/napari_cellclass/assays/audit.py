"""Centroblasts per high-power field, estimated from reader annotations, never raw predictions.

The reader confirms the model's top candidates, then searches random squares of the follicles. That
sample estimates the centroblasts in the unsearched area, including unsegmented ones.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from napari_cellclass._utils.arrays import Array, Mask

HIGH_POWER_FIELD_MM2 = 0.159
MIN_GRADING_FIELDS = MIN_GRADING_FOLLICLES = 10
GRADE_1_MAX_DENSITY = 5
GRADE_2_MAX_DENSITY = 15
GRADING_EDITION = "WHO 4th edition"
PAGE_SIZE = 16  # candidates per page
MIN_SQUARES = 12  # searched squares needed for an estimate
MAX_PAGES = 8  # pages of candidates before the square search starts
_MIN_PAGE_YIELD = 2  # a page with fewer confirmed centroblasts ends the candidate review
_MIN_FOLLICLE_AREA = 0.25  # high-power fields; smaller follicles do not count towards a grade
# Lower bound on the variance-to-mean ratio, which a few squares cannot estimate.
_MIN_DISPERSION = 2.5
_UNDECIDED_REASON = (
    f"the count could be above or below {GRADE_2_MAX_DENSITY} centroblasts per high-power field, "
    "the limit for grade 3; search more squares"
)
_TAIL_PROBABILITY = 0.025  # on each side of the 95% interval


class Estimate(BaseModel):
    """A count with its 95% interval, convertible to a density if the area `fields` is known."""

    confirmed: int
    count: float
    low: float
    high: float
    fields: float | None  # the area of tissue, in high-power fields

    def compute_density(self) -> tuple[float, float, float] | None:
        if not self.fields:
            return None
        return self.count / self.fields, self.low / self.fields, self.high / self.fields

    @property
    def flagged(self) -> bool:
        return bool(self.fields) and self.low > GRADE_2_MAX_DENSITY * (self.fields or 0)

    @property
    def is_informative(self) -> bool:
        """Whether the interval is narrower than the range of grades 1 and 2, or lies above it."""
        width = self.high - self.low
        return self.flagged or not self.fields or width <= GRADE_2_MAX_DENSITY * self.fields

    def format_count(self, *, short: bool = False) -> str:
        if (density := self.compute_density()) is None:
            return f"{self.count:.0f} ({self.low:.0f}–{self.high:.0f}) in all"
        text = "{:.1f} ({:.1f}–{:.1f})".format(*density)
        return text if short else f"{text} per high-power field"


class CentroblastCount(BaseModel):
    cells: int
    candidates: int
    seen: int
    squares: int = 0  # number of searched squares
    overall: Estimate | None  # None until enough squares are searched
    follicles: dict[str, Estimate]
    grade: str | None
    reason: str  # why there is no grade

    def estimate_remaining_squares(self) -> int:
        """Return about how many more squares decide between grades 2 and 3, or 0 if none can."""
        if self.overall is None:
            return MIN_SQUARES - self.squares
        density, low, high = self.overall.compute_density() or (0, 0, 0)
        if self.grade or not low <= GRADE_2_MAX_DENSITY < high or self.reason != _UNDECIDED_REASON:
            return 0
        # An interval narrows with the square root of the searched area.
        reach = high - density if density <= GRADE_2_MAX_DENSITY else density - low
        ratio = reach / max(abs(density - GRADE_2_MAX_DENSITY), 1e-3)
        return max(math.ceil(self.squares * (ratio**2 - 1)), 1)


class FollicleDetections(NamedTuple):
    """A reader's detections and the searched area in one follicle."""

    area_mm2: float | None
    confirmed: int  # number of confirmed centroblasts
    # Per searched square: its area, in any consistent unit, and the centroblasts first found in it.
    searched: Sequence[tuple[float, int]]
    unsearched: float  # total area of the remaining squares


class AuditSummary(BaseModel):
    """One image's contribution to a specimen's centroblast count."""

    finds: dict[str, FollicleDetections]  # by follicle
    cells: int
    candidates: int
    seen: int
    is_started: bool  # whether a reader has completed any page or square
    # Confirmed centroblasts that have no label, in all regions and by region.
    unlabelled: int = 0
    unlabelled_by_region: dict[str, int] = {}


def count_centroblasts(summaries: Mapping[str, AuditSummary]) -> CentroblastCount:
    """Return a specimen's count from `summaries`, which are keyed by image name."""
    detections = {
        f"{image}, {follicle}" if len(summaries) > 1 else follicle: follicle_detections
        for image, summary in summaries.items()
        for follicle, follicle_detections in summary.finds.items()
    }
    totals = {
        name: sum(getattr(summary, name) for summary in summaries.values())
        for name in ("cells", "candidates", "seen")
    }
    return compute_centroblast_count(detections, **totals)


def is_candidate_review_complete(is_reviewed: Mask, is_confirmed: Mask) -> bool:
    """Return whether to switch from candidates to squares. Masks are in descending score order."""
    outcomes = is_confirmed[: np.argmin(np.r_[is_reviewed, False])]
    has_low_yield = len(outcomes) >= PAGE_SIZE and outcomes[-PAGE_SIZE:].sum() < _MIN_PAGE_YIELD
    return bool(is_reviewed.all() or has_low_yield or len(outcomes) >= MAX_PAGES * PAGE_SIZE)


def compute_centroblast_count(
    follicles: Mapping[str, FollicleDetections], **totals: int
) -> CentroblastCount:
    """Return the count and grade so far. `totals` are `cells`, `candidates` and `seen`."""
    sample = np.reshape(
        [square for follicle in follicles.values() for square in follicle.searched], (-1, 2)
    )
    overall = None
    estimates = {}
    grade = None
    if len(sample) < MIN_SQUARES and any(follicle.unsearched for follicle in follicles.values()):
        missing_count = MIN_SQUARES - len(sample)
        noun = "squares" if missing_count > 1 else "square"
        reason = f"search {missing_count} more {noun} for centroblasts that were missed"
    else:
        overall = _estimate_count(list(follicles.values()), sample)
        estimates = {
            name: _estimate_count([follicle], sample) for name, follicle in follicles.items()
        }
        grade, reason = _determine_grade(overall, list(estimates.values()))
    return CentroblastCount(
        **totals,
        squares=len(sample),
        overall=overall,
        follicles=estimates,
        grade=grade,
        reason=reason,
    )


def _estimate_count(follicles: Sequence[FollicleDetections], sample: Array) -> Estimate:
    """Extrapolate the detections in the searched area of `follicles` to the unsearched area.

    Given their sum, the searched area's share of Poisson detections is binomial, so the interval is
    negative binomial. Overdispersion, estimated from the (area, count) rows of `sample`, scales the
    counts down to fewer, larger clusters.
    """
    confirmed_count = sum(follicle.confirmed for follicle in follicles)
    unsearched_area = sum(follicle.unsearched for follicle in follicles)
    squares = [square for follicle in follicles for square in follicle.searched]
    searched_area, detection_count = np.reshape(squares, (-1, 2)).sum(axis=0)
    extrapolated = low = high = 0.0
    if unsearched_area:
        areas, detections = sample.T
        rate = detections.sum() / areas.sum()
        expected = areas * rate
        pearson = np.square(detections - expected).sum() / expected.sum() if rate else 0.0
        dispersion = max(_MIN_DISPERSION, pearson * len(sample) / (len(sample) - 1))
        if searched_area:
            share = searched_area / (searched_area + unsearched_area)
            extrapolated = detection_count * unsearched_area / searched_area
            low = (
                dispersion
                * _compute_negative_binomial_quantile(
                    _TAIL_PROBABILITY, detection_count / dispersion, share
                )
                if detection_count
                else 0
            )
            high = dispersion * _compute_negative_binomial_quantile(
                1 - _TAIL_PROBABILITY, detection_count / dispersion + 1, share
            )
        else:  # a follicle without a searched square gets the pooled rate
            extrapolated = rate * unsearched_area
            pooled = (rate * unsearched_area) / dispersion + 1
            high = dispersion * _compute_negative_binomial_quantile(
                1 - _TAIL_PROBABILITY, pooled, 0.5
            )
    areas_mm2 = [follicle.area_mm2 for follicle in follicles]
    area = None if None in areas_mm2 else sum(area_mm2 or 0 for area_mm2 in areas_mm2)
    return Estimate(
        confirmed=confirmed_count,
        count=confirmed_count + extrapolated,
        low=confirmed_count + np.floor(min(low, extrapolated)),
        high=confirmed_count + np.ceil(max(high, extrapolated)),
        fields=None if area is None else area / HIGH_POWER_FIELD_MM2,
    )


def _compute_negative_binomial_quantile(
    quantile: float, successes: float, success_probability: float
) -> float:
    """Return the `quantile` of the failure count in a negative binomial distribution."""
    from scipy.special import nbdtrik

    return float(np.ceil(nbdtrik(quantile, successes, success_probability)))


def _determine_grade(overall: Estimate, follicles: Sequence[Estimate]) -> tuple[str | None, str]:
    """Return (grade, "") if the whole interval of `overall` supports one, else (None, reason)."""
    if overall.fields is None:
        return None, "the pixel size is unknown"
    if round(overall.fields, 1) < MIN_GRADING_FIELDS:
        return None, (
            f"the follicles cover {overall.fields:.1f} high-power fields, "
            f"and a grade needs {MIN_GRADING_FIELDS}"
        )
    follicle_count = sum((follicle.fields or 0) >= _MIN_FOLLICLE_AREA for follicle in follicles)
    if follicle_count < MIN_GRADING_FOLLICLES:
        return None, (
            f"a grade needs {MIN_GRADING_FOLLICLES} follicles of a quarter of a field or more, "
            f"and there {'is' if follicle_count == 1 else 'are'} {follicle_count}"
        )
    low, high = overall.low / overall.fields, overall.high / overall.fields
    if low > GRADE_2_MAX_DENSITY:
        return "3", ""
    if high > GRADE_2_MAX_DENSITY:
        return None, _UNDECIDED_REASON
    if high <= GRADE_1_MAX_DENSITY:
        return "1", ""
    return "2" if low > GRADE_1_MAX_DENSITY else "1–2", ""

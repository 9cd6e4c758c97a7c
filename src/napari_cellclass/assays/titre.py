"""Pattern and endpoint titre of a dilution series."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from napari_cellclass.assays.base import Call
from napari_cellclass.assays.class_names import NEGATIVE, REVIEW
from napari_cellclass.assays.icap import split_patterns
from napari_cellclass.errors import CellClassError

_MAX_INTENSITY_RISE = 1.25  # between consecutive dilutions; fields of a well vary this much
_MAX_SCREENING_DILUTION = 200  # a negative series must start at or below this dilution
_MAX_DILUTION_FACTOR = 4  # a larger factor between consecutive dilutions is reported as a gap
_MAX_EXTRAPOLATED_RATIO = 12  # a well extrapolated above this control ratio cannot be negative
_MAX_LAST_TO_FIRST_RATIO = 0.85  # a larger last-to-first intensity ratio means a flat series


class Well(NamedTuple):
    dilution: int
    call: Call
    is_stained: bool
    is_weak: bool  # neither clearly stained nor negative
    is_saturated: bool


def call_series(wells: Sequence[Well]) -> Call:
    """Return a specimen's call from `wells`, which are sorted by ascending dilution."""
    first_call = wells[0].call
    for well in wells:
        if not (well.is_stained or well.is_weak or well.call.call == NEGATIVE):
            return _flag_for_review(first_call, f"at 1:{well.dilution}, {well.call.reason}")
    if any(well.call.times_control is None for well in wells):
        reason = "no titre without a negative control of this bit depth"
        return replace(first_call, reason=join_reasons(first_call.reason, reason))
    is_positive = [
        well.is_stained
        or (well.is_weak and wells[0].is_stained and well.call.leading == first_call.leading)
        for well in wells
    ]
    for previous, current in pairwise(wells):
        intensity_ratio = _get_control_ratio(current) / max(_get_control_ratio(previous), 1)
        if current.call.call != NEGATIVE and (
            intensity_ratio > _MAX_INTENSITY_RISE
            or (current.is_stained and not previous.is_stained)
        ):
            reason = f"1:{current.dilution} is brighter than 1:{previous.dilution}"
            return _flag_for_review(first_call, f"staining does not fall with dilution: {reason}")
    if not is_positive[0]:
        weak_call = next((well.call for well in wells if well.is_weak), None)
        if weak_call is not None:
            return _flag_for_review(first_call, weak_call.reason)
        if wells[0].dilution > _MAX_SCREENING_DILUTION:
            return _flag_for_review(
                first_call, f"negative, but not tested below 1:{wells[0].dilution}"
            )
        return replace(first_call, titre=f"<1:{wells[0].dilution}")
    endpoint = wells[[*is_positive, False].index(False) - 1]
    is_flat = (
        _get_control_ratio(wells[-1]) > _MAX_LAST_TO_FIRST_RATIO * _get_control_ratio(wells[0])
        and not wells[-1].is_saturated
    )
    if endpoint is wells[-1] and len(wells) > 1 and is_flat:
        return _flag_for_review(
            first_call,
            "staining does not fall with dilution: "
            f"1:{endpoint.dilution} is as bright as 1:{wells[0].dilution}",
        )
    next_well = next((well for well in wells if well.dilution > endpoint.dilution), endpoint)
    factor, gap_reason = next_well.dilution / endpoint.dilution, ""
    if factor > 1 and _get_control_ratio(endpoint) / factor > _MAX_EXTRAPOLATED_RATIO:
        reason = f"1:{next_well.dilution} is far too dim for the series; check that serum was added"
        return _flag_for_review(first_call, reason)
    if factor > _MAX_DILUTION_FACTOR:
        gap_reason = f"nothing between 1:{endpoint.dilution} and 1:{next_well.dilution} was tested"
    titre = f"≥1:{endpoint.dilution}" if endpoint is wells[-1] else f"1:{endpoint.dilution}"
    pattern_wells = [well for well in wells if well.call.call not in (NEGATIVE, REVIEW)]
    for well in pattern_wells:
        if _has_other_pattern(well.call, first_call):
            reason = f"the pattern changes to {well.call.call} at 1:{well.dilution}"
            return replace(_flag_for_review(first_call, reason), titre=titre)
    call = pattern_wells[0].call if pattern_wells else first_call
    return replace(
        call,
        reason=join_reasons(call.reason, gap_reason),
        titre=titre,
        grade=first_call.grade,
        times_control=first_call.times_control,
    )


def join_reasons(*reasons: str) -> str:
    return "; ".join(filter(None, reasons))


def parse_titre(text: str) -> str:
    """Return the titre `text` in canonical form, or raise if it is invalid.

    Examples
    --------
    >>> parse_titre(">= 1/640")
    '≥1:640'
    """
    if not (normalized := "".join(text.split()).replace(">=", "≥")):
        return ""
    if (match := re.fullmatch(r"([≥><]?)(?:1[:/])?([1-9]\d*)", normalized)) is None:
        raise CellClassError(f"'{text}' is not a valid titre. Write it as 1:320, or >=1:1280.")
    return f"{match[1]}1:{match[2]}"


def _has_other_pattern(call: Call, first_call: Call) -> bool:
    """Return whether the first well lacks the main pattern of `call`. A mixture may dilute out."""
    return call.leading not in (first_call.leading, *split_patterns(first_call.call))


def _get_control_ratio(well: Well) -> float:
    return well.call.times_control or 0


def _flag_for_review(call: Call, reason: str) -> Call:
    return replace(call, call=REVIEW, reason=reason, titre=REVIEW, suggestion="")

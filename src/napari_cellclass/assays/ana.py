"""The ANA assay: calls a well `negative`, `positive`, by its patterns, or `review`."""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.assays.audit import CentroblastCount
from napari_cellclass.assays.base import Assay, Call, CallOverride
from napari_cellclass.assays.cell_counts import CellCounts, encode_profiles
from napari_cellclass.assays.class_names import (
    NEGATIVE,
    POSITIVE,
    REVIEW,
    is_voting_class,
)
from napari_cellclass.assays.field_staining import measure_field_staining
from napari_cellclass.assays.icap import find_pattern, join_patterns, split_patterns
from napari_cellclass.assays.mitoses import propose_mitoses
from napari_cellclass.assays.off_channel_signal import OffChannelSignal
from napari_cellclass.assays.pattern_decision import PatternDecision, get_rule_features
from napari_cellclass.assays.pattern_rules import (
    RULE_FEATURES,
    detect_dim_pattern,
    has_compartments,
    is_cytoplasm_stained,
    is_nucleus_stained,
)
from napari_cellclass.assays.staining import (
    MIN_VISIBLE_CELLS,
    Staining,
    StainingLevel,
    classify_staining,
    compute_control_ratio,
    compute_grade,
    is_well_defocused,
)
from napari_cellclass.assays.titre import Well, call_series, join_reasons
from napari_cellclass.assays.training_wells import CallLimits
from napari_cellclass.classification.classifier import CalibratedClassifier
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane
from napari_cellclass.pipeline.measurement import POSITIVE_BRIGHTNESS, Measurement
from napari_cellclass.pipeline.preprocessing import Preprocessing

_MIN_TRAINING_WELLS = 3  # recommended training wells per pattern
_MIN_DIM_PATTERN_CELLS = 5  # voting cells needed to detect a pattern in a dim well
_SATURATION_THRESHOLD = 0.97  # peak intensity, as a fraction of full scale
_, _UNCLEAR, _STAINED = _COMPARTMENT_FINDINGS = ("not seen", "unclear", "stained")
# A compartment's share of the cell's signal. Between these, it may be light from the other one.
_COMPARTMENT_SHARES = (0.35, 0.7)
_VOTING_WEAK_LEVELS = ("sparse", "borderline", "bright background")
_WEAK_LEVELS = ("negative", "faint", *_VOTING_WEAK_LEVELS)  # readable, but not clearly stained
_WEAK_STAINING_REASONS = {
    "empty": "no cells can be seen; check the lamp, the focus and the well",
    "specks": "the bright objects are far smaller than the control's nuclei; "
    "check for precipitate, and check the magnification",
    "obscured": "too many cells are obscured to call the well negative; image another field",
    "dark": "much darker than the negative control; check the control, the lamp and the exposure",
    "defocused": "out of focus, which can hide weak staining; focus and image the well again",
    "sparse": "most cells are as dim as the negative control, but a few are much brighter",
    "borderline": "brighter than the negative cut-off, but not clearly stained",
    "bright background": "brighter than the negative control, but so is its background; "
    "check the exposure and the washing",
    "faint": "weak staining, and no negative control of the same bit depth to compare it with",
}


@dataclass(frozen=True)
class AnaAssay(Assay):
    has_classifier: bool = True  # without one, a stained well is `positive` and has no pattern
    limits: CallLimits = field(default_factory=CallLimits)
    control = NEGATIVE
    calls = (NEGATIVE, POSITIVE, REVIEW)

    def get_code(self, name: str) -> str:
        patterns = list(map(find_pattern, split_patterns(name)))
        codes = [pattern.code if pattern else "" for pattern in patterns]
        return join_patterns(codes) if all(codes) else ""  # one code would hide the other pattern

    def normalize_class_name(self, name: str) -> str:
        return join_patterns(
            pattern.name if (pattern := find_pattern(part)) else part.casefold()
            for part in split_patterns(name)
        )

    def find_call(self, text: str, classes: Iterable[str]) -> str | None:
        """Return the call for `text`: one or several of `classes` and of the ICAP patterns."""
        classes = list(classes)
        if call := super().find_call(text, classes):
            return call
        names = []
        for part in split_patterns(text):
            pattern = find_pattern(part)
            if not (name := super().find_call(part, classes) or (pattern and pattern.name)):
                return None
            names.append(name)
        return None if set(names) & set(self.calls) else join_patterns(names) or None

    def compute_cell_columns(
        self,
        measurement: Measurement,
        classes: Array,
        classifier: CalibratedClassifier | None,
        full_scale: float,
    ) -> dict[str, Array]:
        cells = measurement.columns
        reported_features = measurement.get_reported_features(RULE_FEATURES.__contains__)
        values = dict(zip(reported_features.names, reported_features.values.T, strict=True))
        mitotic = np.zeros(len(measurement), bool)
        missing_values = np.full(len(measurement), np.nan)
        for plane, statistics in measurement.acquisition_statistics.items():
            is_on_plane = cells["plane"] == plane
            background = statistics.background[0] / full_scale
            signal = cells["brightness"][is_on_plane] - background
            mitotic[is_on_plane] = propose_mitoses(
                measurement.features.select_rows(is_on_plane),
                signal,
                ~cells["on_border"][is_on_plane],
                classes[is_on_plane],
            )
        profiles = np.column_stack([values.get(name, missing_values) for name in RULE_FEATURES])
        if classifier is not None and self.training_wells.spread is not None:
            profiles = np.hstack([profiles, classifier.standardise_features(measurement.features)])
        return {"mitotic": mitotic, "profile": np.array(encode_profiles(profiles), object)}

    def call_specimen(
        self,
        cell_counts: CellCounts,
        errors: Sequence[str] = (),
        count: CentroblastCount | None = None,
    ) -> Call:
        call = super().call_specimen(cell_counts, errors)
        stainings = cell_counts.stainings
        if kinds := dict.fromkeys(kind for field in stainings for kind in field.artefacts):
            call = replace(call, reason=join_reasons(call.reason, f"left out: {', '.join(kinds)}"))
        if self._classify_staining(cell_counts) == "stained" and cell_counts.voter_count:
            nuclear, cytoplasmic = _describe_compartments(cell_counts, call.leading)
            call = replace(call, nuclear=nuclear, cytoplasmic=cytoplasmic)
        suggestion = call.suggestion
        if call.call != REVIEW:
            suggestion = call.call
        elif not (
            suggestion
            or errors
            or self._decision.describe_contradiction(call.leading, cell_counts.profile)
        ):
            suggestion = call.leading
        control_ratio = compute_control_ratio(stainings, self.cut_off)
        return _assign_compartment(
            replace(call, suggestion=suggestion, times_control=control_ratio)
        )

    def call_series(self, wells: Mapping[int, CellCounts]) -> Call:
        series = [self._build_well(*item) for item in sorted(wells.items())]
        return _assign_compartment(call_series(series))

    def _build_well(self, dilution: int, cell_counts: CellCounts) -> Well:
        call = self.call_specimen(cell_counts)
        is_readable = not self._find_off_channel_reason(cell_counts)
        level = self._classify_staining(cell_counts) if is_readable else None
        is_weak = level in _WEAK_LEVELS and call.call != NEGATIVE
        is_saturated = any(field.peak >= _SATURATION_THRESHOLD for field in cell_counts.stainings)
        return Well(dilution, call, level == "stained", is_weak, is_saturated)

    def apply_override(self, call: Call, override: CallOverride) -> Call:
        if self._get_pattern_names(override.call) == self._get_pattern_names(call.call):
            override = override.model_copy(update={"call": call.call})
        result = call.with_override(override)
        if override.call != call.call:
            result = replace(result, nuclear="", cytoplasmic="")
        if override.titre:
            result = replace(result, titre=override.titre)
        elif self.is_control(result.call) and not result.is_confirmed:
            result = replace(result, titre="", intensity="", grade="")
        elif call.titre and (
            REVIEW in (result.call, call.titre)
            or (self.is_control(call.call) and not result.is_confirmed)
        ):
            titre_reason = f"; no titre ({call.reason})" if call.titre == REVIEW else ""
            result = replace(result, titre=REVIEW, reason=result.reason + titre_reason)
        return _assign_compartment(result)

    def measure_stainings(
        self,
        plane: Plane,
        preprocessing: Preprocessing,
        cells: Mapping[str, Array],
        regions: Sequence[Region],
    ) -> tuple[list[Staining], Mask]:
        staining, is_obscured = measure_field_staining(plane, preprocessing, cells, regions)
        return [staining], is_obscured

    def find_off_channel_signals(
        self, plane: Plane, preprocessing: Preprocessing
    ) -> list[OffChannelSignal]:
        signal = OffChannelSignal.from_plane(
            plane, preprocessing, self.recipe.default_stain_channel
        )
        return [signal] if signal else []

    def describe_cut_off(self) -> str:
        if self.cut_off is None:
            return "There is no negative cut-off, so no well is called negative."
        return f"The negative cut-off comes from {self.cut_off.source}."

    def describe_evidence(self, call: Call, cell_counts: CellCounts) -> str:
        sentences = []
        if call.leading and not self.is_control(call.call):
            vote = f"{call.leading} {call.vote:.0%}"
            if call.runner_up:
                vote += f", then {call.runner_up} {call.runner_up_vote:.0%}"
            sentences.append(
                f"Pattern in {cell_counts.voter_count} complete interphase cells: {vote}."
            )
            if other_count := cell_counts.cells - cell_counts.voter_count:
                sentences.append(f"The counts include {other_count} more, which do not vote.")
            findings = {
                "Nuclei": call.nuclear,
                "Cytoplasm": call.cytoplasmic,
                "Intensity": call.intensity,
            }
            sentences += [f"{name}: {value}." for name, value in findings.items() if value]
        if call.grade:
            sentences.append(f"Grade: {call.grade}.")
        if call.times_control is not None:
            sentences.append(f"{call.times_control:.1f} times as bright as the negative control.")
        return " ".join(sentences)

    def get_annotation_hint(self, well_counts: Mapping[str, int], *, has_control: bool) -> str:
        patterns = {name: count for name, count in well_counts.items() if is_voting_class(name)}
        if len(patterns) < 2:
            return (
                "For a few wells of each pattern: show the image, select the class, "
                "press Apply class to all cells."
            )
        if not has_control:
            return "Show a negative control and press Negative well: it sets the cut-off."
        if undersampled := [
            name for name, count in patterns.items() if count < _MIN_TRAINING_WELLS
        ]:
            names = ", ".join(undersampled)
            return f"Annotate more wells of {names}: at least {_MIN_TRAINING_WELLS} of each."
        return ""

    def _get_pattern_names(self, call: str) -> set[str]:
        return set(map(self.normalize_class_name, split_patterns(call)))

    def _get_votes(self, cell_counts: CellCounts) -> dict[str, int]:
        return cell_counts.votes if self.has_classifier else {}

    @property
    def _decision(self) -> PatternDecision:
        return PatternDecision(self.training_wells, self.recipe.min_vote, self.limits)

    def _classify_staining(self, cell_counts: CellCounts) -> StainingLevel:
        # Crops show no background, so they are assumed to be stained.
        stainings = cell_counts.stainings
        return classify_staining(stainings, self.cut_off) if stainings else "stained"

    def _find_off_channel_reason(self, cell_counts: CellCounts) -> str:
        return find_off_channel_reason(
            cell_counts.strays,
            self._classify_staining(cell_counts),
            is_channel_explicit=self.recipe.channel is not None,
        )

    def _decide_call(self, cell_counts: CellCounts, vote_result: Call) -> Call:
        staining_level = self._classify_staining(cell_counts)
        stainings, voter_count = cell_counts.stainings, cell_counts.voter_count
        if reason := self._find_off_channel_reason(cell_counts):
            return Call(REVIEW, reason)
        if staining_level == "negative":
            structure = detect_dim_pattern(get_rule_features(cell_counts.profile))
            if structure and voter_count >= _MIN_DIM_PATTERN_CELLS:
                reason = f"as dim as a negative well, but the nuclei show {structure}"
                return replace(vote_result, reason=reason)
            return Call(NEGATIVE, "no brighter than the negative cut-off")
        if staining_level != "stained":
            call = vote_result if staining_level in _VOTING_WEAK_LEVELS else Call(REVIEW)
            return replace(call, reason=_WEAK_STAINING_REASONS[staining_level])
        vote_result = replace(
            vote_result,
            intensity=_classify_intensity(cell_counts),
            grade=compute_grade(stainings, self.cut_off),
        )
        is_defocused = is_well_defocused(stainings, self.cut_off)
        min_cells = self.recipe.min_cells
        if not self.has_classifier:  # brightness needs fewer cells than a vote
            min_cells = min(min_cells, MIN_VISIBLE_CELLS)
        if voter_count < min_cells:
            return replace(
                vote_result, reason=f"too few cells ({voter_count} of {min_cells} needed)"
            )
        if not self.has_classifier:
            reason = "out of focus, so the grade may be too low" if is_defocused else ""
            return replace(vote_result, call=POSITIVE, reason=reason)
        return self._decision.call_well(cell_counts, vote_result, is_defocused=is_defocused)


def _describe_compartments(cell_counts: CellCounts, leading: str) -> tuple[str, str]:
    """Return whether the nuclei and the cytoplasm of a stained well are stained."""
    rule_features = get_rule_features(cell_counts.profile)
    if not has_compartments(rule_features):
        return "", ""
    # Crops have no levels, and nor have results that were stored without them.
    fields = [field for field in cell_counts.stainings if field.nuclear and field.shows_cells]
    shares = [0.0, 0.0]
    if fields:
        levels = np.array([(field.nuclear, field.cytoplasmic, field.level) for field in fields])
        signals = levels.sum(axis=0) - sum(field.background for field in fields)
        shares = (signals[:2] / (signals[2] or 1)).tolist()
    nuclear, cytoplasmic = (
        _COMPARTMENT_FINDINGS[bisect(_COMPARTMENT_SHARES, share)] for share in shares
    )
    if is_nucleus_stained(rule_features):
        nuclear = _STAINED
    elif not fields:
        nuclear = _UNCLEAR
    return nuclear, _STAINED if is_cytoplasm_stained(rule_features, leading) else cytoplasmic


def _assign_compartment(call: Call) -> Call:
    """Copy the patterns of `call.call` into `nuclear` and `cytoplasmic`, by their compartments."""
    patterns = {
        name: pattern for name in split_patterns(call.call) if (pattern := find_pattern(name))
    }
    if [pattern.name for pattern in patterns.values()] == [NEGATIVE]:
        return replace(call, nuclear=NEGATIVE, cytoplasmic=NEGATIVE)
    if call.call == REVIEW:  # a series can need review although its first well has a call
        nuclear, cytoplasmic = map(_remove_pattern_name, (call.nuclear, call.cytoplasmic))
        return replace(call, nuclear=nuclear, cytoplasmic=cytoplasmic)
    nuclear, cytoplasmic = (
        join_patterns(name for name in patterns if patterns[name].compartment == compartment)
        for compartment in ("nuclear", "cytoplasmic")
    )
    return replace(
        call, nuclear=nuclear or call.nuclear, cytoplasmic=cytoplasmic or call.cytoplasmic
    )


def _remove_pattern_name(finding: str) -> str:
    """Reduce a compartment's `finding` to whether it is stained, for a call that needs review."""
    if finding in ("", *_COMPARTMENT_FINDINGS):
        return finding
    return "" if finding == NEGATIVE else _STAINED


def find_off_channel_reason(
    off_channel_signals: Iterable[OffChannelSignal],
    staining_level: StainingLevel,
    *,
    is_channel_explicit: bool,
) -> str:
    """Return why off-channel signal prevents a call, or "".

    `is_channel_explicit` is True if the user selected the measured channel explicitly.
    """
    for signal in off_channel_signals:
        is_ignorable = is_channel_explicit or signal.kind == "counterstain"
        is_ignorable |= signal.kind == "blue" and staining_level == "negative"
        if not is_ignorable or staining_level in ("empty", "dark"):
            return signal.reason
    return ""


def _classify_intensity(cell_counts: CellCounts) -> str:
    if not cell_counts.cells:
        return ""
    is_positive = cell_counts.stated_positive
    if is_positive is None:
        is_positive = cell_counts.brightness / cell_counts.cells > POSITIVE_BRIGHTNESS
    return "positive" if is_positive else "intermediate"

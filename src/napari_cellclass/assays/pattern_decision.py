"""The decision whether a stained ANA well gets its leading pattern, two patterns, or `review`."""

from dataclasses import dataclass, field, replace
from math import nan

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass.assays.base import Call
from napari_cellclass.assays.cell_counts import CellCounts, decode_profiles
from napari_cellclass.assays.icap import join_patterns, split_patterns
from napari_cellclass.assays.pattern_rules import (
    RULE_FEATURES,
    RuleFeatures,
    describe_compartment_mismatch,
    describe_rule_violation,
    is_distinct_pattern,
)
from napari_cellclass.assays.training_wells import CallLimits, TrainingWells

_MAX_NOVEL_FRACTION = 0.5  # of the voting cells, for a model without a specimen distribution
_HINT_EVIDENCE = 0.5  # fraction of `CallLimits.second` from which the reason names a second pattern
_ONE_SPECIMEN_REASON = "the model was trained on only one specimen of it"


@dataclass(frozen=True)
class PatternDecision:
    training_wells: TrainingWells
    min_vote: float
    limits: CallLimits = field(default_factory=CallLimits)

    def call_well(self, cell_counts: CellCounts, vote_result: Call, *, is_defocused: bool) -> Call:
        """Return `vote_result` with its call or its reason, and with a suggestion."""
        leading, votes, total = vote_result.leading, cell_counts.votes, cell_counts.voter_count
        means = {name: _get_mean(profile) for name, profile in cell_counts.profiles.items()}
        second, evidence = self.training_wells.find_second_pattern(leading, votes, means)
        is_mixed = evidence >= self.limits.second
        profile = cell_counts.profiles[leading] if is_mixed else cell_counts.profile
        rule_features = get_rule_features(profile)
        spread = self.training_wells.spread
        distances = spread.compute_distances(_get_mean(profile)) if spread and profile else None
        main_vote = vote_result
        if is_mixed:
            vote = votes[leading] / (total - votes[second])
            main_vote = replace(vote_result, vote=vote, runner_up_vote=None)
        reason = self.find_rejection_reason(
            main_vote, rule_features, distances, is_defocused=is_defocused
        )
        if distances is None and cell_counts.unfamiliar > _MAX_NOVEL_FRACTION * total:
            novel_fraction = cell_counts.unfamiliar / total
            reason = f"{novel_fraction:.0%} of the voting cells are unlike the training cells"
        note = ""
        if evidence >= _HINT_EVIDENCE * self.limits.second:
            note = f"{votes[second] / total:.0%} of the voting cells may be {second}"
        if is_mixed and not reason:
            uncertainty = self._describe_uncertainty(second, cell_counts.profiles[second])
            reason = uncertainty and f"{note}, but {uncertainty}"
        call = leading
        if is_mixed:
            call = join_patterns([*split_patterns(leading), *split_patterns(second)])
        if reason:
            suggestion = "" if self.describe_contradiction(leading, profile) else call
            return replace(vote_result, reason=reason, suggestion=suggestion)
        return replace(vote_result, call=call, reason="" if is_mixed else note)

    def find_rejection_reason(
        self,
        vote_result: Call,
        rule_features: RuleFeatures,
        distances: Float64 | None,
        *,
        is_defocused: bool = False,
    ) -> str:
        """Return why a well with `distances` to the classes is denied its leading one, or ""."""
        wells = self.training_wells
        name, vote = vote_result.leading, vote_result.vote or 0
        if reason := describe_compartment_mismatch(name, rule_features):
            return reason
        if vote < self.min_vote or vote == vote_result.runner_up_vote:
            return f"a split vote between {name} and {vote_result.runner_up}"
        if wells.is_undersampled(name):
            return f"probably {name}, but {_ONE_SPECIMEN_REASON}"
        prefix = f"{name} leads the vote, but "
        if is_defocused:
            return f"{prefix}the well is out of focus"
        if violation := self._describe_violation(name, rule_features):
            return prefix + violation
        if distances is None or name not in wells.specimens:
            return ""
        is_distinct = is_distinct_pattern(name, rule_features)
        limit = self.limits.distinct if is_distinct else self.limits.ordinary
        if wells.compute_outlier_score(name, vote, distances) <= limit:
            return ""
        if (nearest := wells.find_nearest_class(distances)) != name:
            return f"{prefix}the well as a whole is more like {nearest}"
        return f"{prefix}the well is unlike its training wells"

    def describe_contradiction(self, name: str, profile: str) -> str:
        """Return a rule that excludes the pattern `name` for cells with `profile`, or ""."""
        rule_features = get_rule_features(profile)
        mismatch = describe_compartment_mismatch(name, rule_features)
        return mismatch or self._describe_violation(name, rule_features)

    def _describe_uncertainty(self, second: str, profile: str) -> str:
        wells = self.training_wells
        assert wells.spread is not None
        if wells.is_undersampled(second):
            return _ONE_SPECIMEN_REASON
        distances = wells.spread.compute_distances(_get_mean(profile))
        if wells.compute_outlier_score(second, 1, distances) > self.limits.distinct:
            return "they are unlike its training wells"
        return self.describe_contradiction(second, profile)

    def _describe_violation(self, name: str, rule_features: RuleFeatures) -> str:
        disabled_rules = self.training_wells.disabled_rules.get(name, ())
        return describe_rule_violation(name, rule_features, disabled_rules)


def get_rule_features(profile: str) -> RuleFeatures:
    """Return the rule features of an encoded `profile`, which are NaN if it is empty."""
    if not profile:
        return dict.fromkeys(RULE_FEATURES, nan)
    return dict(zip(RULE_FEATURES, decode_profiles(profile)[0].tolist(), strict=False))


def _get_mean(profile: str) -> Array:
    return decode_profiles(profile)[0, len(RULE_FEATURES) :]

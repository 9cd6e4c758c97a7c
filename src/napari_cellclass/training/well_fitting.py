"""Well-level fitting for an ANA model, and validation of its calls on held-out wells."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from napari_cellclass.assays.base import Call
from napari_cellclass.assays.class_names import is_voting_class
from napari_cellclass.assays.pattern_decision import PatternDecision
from napari_cellclass.assays.pattern_rules import RULE_FEATURES, get_pattern_rules
from napari_cellclass.assays.training_wells import CallValidation, TrainingWells
from napari_cellclass.classification.classifier import CalibratedClassifier, HeldOutScores
from napari_cellclass.classification.specimen_spread import SpecimenDistribution
from napari_cellclass.classification.training_set import TrainingSet, sum_by_group
from napari_cellclass.features.families import Columns
from napari_cellclass.recipes import Recipe

_RULE_MARGIN = 0.03  # a training well within this fraction of a rule's limit counts as violating it


class WellFit(NamedTuple):
    distribution: SpecimenDistribution | None = None
    disabled_rules: Mapping[str, tuple[str, ...]] = {}
    calls: CallValidation | None = None


def fit_wells(
    examples: TrainingSet,
    features: Sequence[Columns],
    classifier: CalibratedClassifier,
    held_out: HeldOutScores | None,
    recipe: Recipe,
) -> WellFit:
    """Fit the specimen distribution, disable violated pattern rules, and call held-out wells.

    `features` holds all measured features, in the input order of `examples`.
    """
    is_voting = np.array([is_voting_class(name) for name in examples.classes])
    rows = np.flatnonzero(is_voting[examples.targets])
    if recipe.answer != "ana" or not len(rows):
        return WellFit()
    voting_cells = examples.select_rows(rows)
    distribution, distances = SpecimenDistribution.fit(
        voting_cells, classifier.scorer.standardise_values(voting_cells.values)
    )
    measured = Columns.concatenate_rows(
        [chunk.filter_columns(RULE_FEATURES.__contains__) for chunk in features]
    )
    stratum_ids = voting_cells.stratum_ids
    voting_features = measured.select_rows(voting_cells.source_rows)
    sizes = np.bincount(stratum_ids)
    means = (sum_by_group(stratum_ids, voting_features.values) / sizes[:, None]).tolist()
    rule_features = [
        dict.fromkeys(RULE_FEATURES, np.nan) | dict(zip(voting_features.names, row, strict=True))
        for row in means
    ]
    true_classes = np.array(examples.classes)[
        voting_cells.targets[np.unique(stratum_ids, return_index=True)[1]]
    ]
    disabled_rules = {}
    for name in examples.classes:
        class_wells = [rule_features[stratum] for stratum in np.flatnonzero(true_classes == name)]
        violation_counts = {
            limit.feature: sum(limit.is_violated_by(well, _RULE_MARGIN) for well in class_wells)
            for limit in get_pattern_rules(name)
        }
        disabled_rules[name] = tuple(
            feature for feature, count in violation_counts.items() if 2 * count >= len(class_wells)
        )
    if held_out is None or held_out.folds.split != "specimen":
        return WellFit(distribution, disabled_rules)
    specimens = dict(zip(examples.classes, examples.group_counts.tolist(), strict=True))
    decision = PatternDecision(
        TrainingWells(specimens, disabled_rules, distribution), recipe.min_vote
    )
    predicted = held_out.scores[rows].argmax(axis=1)
    scored = held_out.folds.scored[rows]
    outcomes: Counter[str] = Counter()
    for stratum in np.flatnonzero(sizes >= recipe.min_cells):
        is_member = stratum_ids == stratum
        if scored[is_member].all():
            counts = np.bincount(predicted[is_member], minlength=len(is_voting)) * is_voting
            call = Call.from_votes(dict(zip(examples.classes, counts.tolist(), strict=True)))
            rejection_reason = decision.find_rejection_reason(
                call, rule_features[stratum], distances[stratum]
            )
            if rejection_reason:
                outcomes["review"] += 1
            elif call.leading == true_classes[stratum]:
                outcomes["correct"] += 1
            else:
                outcomes["wrong"] += 1
    called_count = outcomes["correct"] + outcomes["wrong"]
    total = outcomes.total()
    return WellFit(
        distribution,
        disabled_rules,
        CallValidation(specimens=total, called=called_count, wrong=outcomes["wrong"])
        if total
        else None,
    )

"""Statistics of a model's training wells, and outlier detection for new wells."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from pydantic import Field

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass._utils.records import Record
from napari_cellclass.assays.class_names import is_voting_class
from napari_cellclass.classification.specimen_spread import SpecimenDistribution

_MIN_DISTANCE_RATIO = 0.7  # otherwise a well would be accepted because other classes are distant
_MIN_SECOND_SHARE = 0.1  # of the votes
_MIN_SECOND_VOTES = 4
_MIN_POOLED_SPECIMENS = 15  # from which other classes show how much a pattern's wells vary


@dataclass(frozen=True)
class CallLimits:
    """Bounds on the outlier score of a called well, and on the evidence for a second pattern."""

    ordinary: float = 1.55
    distinct: float = 2.5  # for a pattern that its rules confirm, and for a second pattern
    second: float = 0.45


class CallValidation(Record):
    """Cross-validated call counts of the training specimens."""

    specimens: int = Field(ge=1)
    called: int = Field(ge=0)
    wrong: int = Field(ge=0)

    def format_summary(self) -> str:
        from scipy.special import betaincinv

        text = f"In a test on {self.specimens} held-out specimens, {self.called} got a pattern"
        if self.called <= self.wrong:
            return f"{text} and none was right. Annotate more wells before you rely on a call."
        error_rate = (self.wrong + 0.5) / (self.called + 1)  # Jeffreys estimate, which is never 0
        upper_bound = betaincinv(self.wrong + 1, self.called - self.wrong, 0.95)  # Clopper-Pearson
        return (
            f"For the trained patterns, expect about {error_rate:.0%} of calls to be wrong "
            f"(at most {upper_bound:.0%}, with 95% confidence). "
            f"{text}, {self.wrong} of them a wrong one."
        )


@dataclass(frozen=True, eq=False)
class TrainingWells:
    specimens: Mapping[str, int] = field(default_factory=dict)  # by class, in the model's order
    # Per class: the features whose rules are disabled, since most of its wells violate them.
    disabled_rules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    spread: SpecimenDistribution | None = None

    def is_undersampled(self, name: str) -> bool:
        """Return whether the training wells cannot show how much the class `name` varies."""
        return (
            self.specimens.get(name) == 1 and sum(self.specimens.values()) < _MIN_POOLED_SPECIMENS
        )

    def compute_outlier_score(self, name: str, vote: float, distances: Float64) -> float:
        """Return how unlike the class `name` a well is, or infinity if another class is nearer.

        `distances` are the well's to each class, and `vote` is its share of votes for `name`.
        """
        relative_distance, ratio = self._compare_distances(name, distances)
        if ratio > 1:
            return np.inf
        return relative_distance * max(ratio, _MIN_DISTANCE_RATIO) ** 2 / vote

    def find_nearest_class(self, distances: Float64, excluded: str = "") -> str:
        """Return the voting class with the smallest of `distances`, other than `excluded`."""
        by_name = {
            name: distance
            for name, distance in zip(self.specimens, distances, strict=True)
            if name != excluded and is_voting_class(name)
        }
        return min(by_name, key=by_name.__getitem__, default=excluded)

    def find_second_pattern(
        self, leading: str, votes: Mapping[str, int], means: Mapping[str, Array]
    ) -> tuple[str, float]:
        """Return the class that most probably is a second population of cells, and the evidence.

        `means` has the mean standardised features of each class's voters. Misclassified cells lie
        close to the `leading` ones, and far from the class that they were given.
        """
        names = list(self.specimens)
        if (spread := self.spread) is None or leading not in means.keys() & names:
            return "", 0.0
        total = sum(votes.values())
        evidence = {"": 0.0}
        for name in sorted((means.keys() & names) - {leading}):
            if votes[name] < max(_MIN_SECOND_VOTES, _MIN_SECOND_SHARE * total):
                continue
            centres = spread.class_means[[names.index(leading), names.index(name)]]
            expected = (centres[1] - centres[0]) @ spread.whitening
            actual = (means[name] - means[leading]) @ spread.whitening
            separation = actual @ expected / (expected @ expected or 1)
            squared_gap = (actual**2).mean() / spread.usual_distances.mean() ** 2
            distance, ratio = self._compare_distances(name, spread.compute_distances(means[name]))
            evidence[name] = float(
                separation
                * squared_gap
                * votes[name]
                / total
                / (max(distance, 1) * max(ratio, _MIN_DISTANCE_RATIO) ** 2)
            )
        return max(evidence.items(), key=lambda item: item[1])

    def _compare_distances(self, name: str, distances: Float64) -> tuple[float, float]:
        """Return the distance to `name` over its usual one, and over that to the nearest other."""
        assert self.spread is not None
        names = list(self.specimens)
        index = names.index(name)
        other_distance = distances[names.index(self.find_nearest_class(distances, name))]
        return (
            float(distances[index] / self.spread.usual_distances[index]),
            float(distances[index] / max(other_distance, np.finfo(np.float32).tiny)),
        )

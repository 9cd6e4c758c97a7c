"""Novelty detection, by a cell's distance and angle to the nearest class mean.

A single cell must deviate far from the training cells to be detected; a whole specimen needs a
smaller deviation. Both use one score: a cell is novel above 1, and a specimen if most of its cells
score above `SPECIMEN_NOVELTY_THRESHOLD`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int64
from napari_cellclass.classification.distances import compute_squared_norms
from napari_cellclass.classification.scorer import Scorer
from napari_cellclass.classification.training_set import (
    TrainingSet,
    compute_group_medians,
    sum_by_group,
)

SPECIMEN_NOVELTY_THRESHOLD = 0.75
# In standard deviations: wide enough that one feature of ten can make a cell novel.
NOVELTY_CLIP = 20.0
_MAX_CELLS_PER_CLASS = 2000
_CELL_QUANTILE = 0.99
_MAX_SPECIMEN_WEIGHT = 20  # cells; more do not increase a specimen's weight
_SPECIMEN_QUANTILE = 0.9
_DISTANCE_MARGIN = 1.05  # plus 1 / specimens, since few specimens underestimate the range
_MIN_MARGIN_DIVISOR = 6  # lower bound on that divisor
_ANGLE_MARGIN = 1.04
_MIN_CELL_MARGIN = 1.1  # minimum ratio of the cell threshold to the specimen threshold
# Cells of one specimen are correlated, so their distances underestimate a new specimen's.
_SAME_SPECIMEN_CORRECTION = 1.35
# Few cells underestimate each feature's variance, and so the distances of new cells.
_SMALL_SAMPLE_CORRECTION = 3.0
_MIN_VARIANCE = 0.15
_MIN_DISTANCE = 0.7
_MIN_ANGLE = np.radians(50)


@dataclass(frozen=True)
class NoveltyDetector:
    """Distances are root mean squares over the features; angles are in radians."""

    spreads: Float32  # (d,): within-class standard deviation of each standardised feature
    prototypes: Float32  # (p, d): class means, divided by `spreads`
    reach: Float64  # (): distance threshold that nearly all in-distribution cells are below
    specimen_reach: Float64  # (): the corresponding threshold for a specimen's median distance
    specimen_angle: Float64  # (): the threshold for a specimen's median angle

    @classmethod
    def fit(cls, examples: TrainingSet, scorer: Scorer) -> Self:
        """Fit the thresholds to each specimen's distances from leave-one-specimen-out means."""
        examples = examples.subsample_classes(_MAX_CELLS_PER_CLASS)
        z = scorer.standardise_values(examples.values, NOVELTY_CLIP)
        stratum_ids = examples.stratum_ids
        targets = np.unique(examples.targets, return_inverse=True)[1]
        class_sizes = np.bincount(targets)
        residuals = z - (sum_by_group(targets, z) / class_sizes[:, None])[targets]
        variances = np.average(residuals**2, axis=0, weights=examples.balancing_weights)
        spreads = np.sqrt(variances + _MIN_VARIANCE).astype(np.float32)
        z /= spreads
        sums = sum_by_group(targets, z)
        prototypes = (sums / class_sizes[:, None]).astype(np.float32)
        stratum_sizes = np.bincount(stratum_ids)[stratum_ids]
        has_other_specimens = stratum_sizes < class_sizes[targets]
        remaining_counts = class_sizes[targets] - np.where(has_other_specimens, stratum_sizes, 1)
        excluded_sums = np.where(
            has_other_specimens[:, None], sum_by_group(stratum_ids, z)[stratum_ids], z
        )
        held_out_means = (sums[targets] - excluded_sums) / np.maximum(remaining_counts, 1)[:, None]

        products = z @ prototypes.T
        prototype_norms = np.tile(compute_squared_norms(prototypes), (len(z), 1))
        products[np.arange(len(z)), targets] = np.einsum("ij,ij->i", z, held_out_means)
        prototype_norms[np.arange(len(z)), targets] = compute_squared_norms(held_out_means)
        correction = np.where(has_other_specimens, 1, _SAME_SPECIMEN_CORRECTION)
        distances, angles = correction * _compute_min_distances_and_angles(
            z, products, prototype_norms
        )
        distances *= 1 + _SMALL_SAMPLE_CORRECTION / len(z)
        margin = _DISTANCE_MARGIN + 1 / max(int(stratum_ids.max()) + 1, _MIN_MARGIN_DIVISOR)
        specimen_threshold = max(
            margin * _compute_specimen_threshold(distances, stratum_ids), _MIN_DISTANCE
        )
        specimen_angle = max(
            _ANGLE_MARGIN * _compute_specimen_threshold(angles, stratum_ids), _MIN_ANGLE
        )
        cell_threshold = max(
            np.quantile(distances, _CELL_QUANTILE), _MIN_CELL_MARGIN * specimen_threshold
        )
        return cls(
            spreads,
            prototypes,
            *map(np.array, (cell_threshold, specimen_threshold, specimen_angle)),
        )

    def compute_scores(self, z: Float32) -> Float64:
        """Return novelty scores, of `z` clipped at `NOVELTY_CLIP`. Above 1 is an outlier."""
        z = z / self.spreads
        distances, angles = _compute_min_distances_and_angles(
            z, z @ self.prototypes.T, compute_squared_norms(self.prototypes)
        )
        distance_scores = np.where(
            distances > self.reach,
            distances / self.reach,
            np.interp(
                distances,
                np.r_[0, self.specimen_reach, self.reach],
                [0, SPECIMEN_NOVELTY_THRESHOLD, 1],
            ),
        )
        # A cell between the class means can have any angle, so the angle score is capped at 1.
        angle_scores = np.minimum(SPECIMEN_NOVELTY_THRESHOLD * angles / self.specimen_angle, 1)
        return np.asarray(np.maximum(distance_scores, angle_scores))


def _compute_specimen_threshold(values: Float64, stratum_ids: Int64) -> float:
    """Return the `_SPECIMEN_QUANTILE` of the per-stratum medians of `values`.

    Strata are weighted by size, so that a few outlying cells do not determine the threshold.
    """
    weights = np.minimum(np.bincount(stratum_ids), _MAX_SPECIMEN_WEIGHT)
    return float(
        np.quantile(
            np.repeat(compute_group_medians(stratum_ids, values), weights), _SPECIMEN_QUANTILE
        )
    )


def _compute_min_distances_and_angles(
    z: Float32, products: Array, prototype_norms: Array
) -> Float64:
    """Return each row's minimum distance and angle, from dot products and squared norms."""
    row_norms = compute_squared_norms(z)[:, None]
    min_squares = (row_norms + prototype_norms - 2 * products).min(axis=1)
    cosines = (products / np.sqrt(row_norms * prototype_norms + 1e-12)).max(axis=1)
    distances = np.sqrt(np.maximum(min_squares, 0) / z.shape[1])
    return np.array([distances, np.arccos(np.clip(cosines, -1, 1))], np.float64)

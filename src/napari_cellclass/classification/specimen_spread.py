"""The distance of a specimen to each class, relative to the between-specimen covariance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int64
from napari_cellclass._utils.blas import limit_blas_threads
from napari_cellclass.classification.training_set import TrainingSet, subsample_evenly, sum_by_group

# The covariance of few specimens has low rank, so it is regularised with these multiples of the
# within-specimen covariance and of the identity.
_WITHIN_SPECIMEN_WEIGHT = 0.3
_IDENTITY_WEIGHT = 0.1
_PRIOR_SPECIMENS = 3  # weight of the overall median in each class's typical distance
_MAX_FOLDS = 40
_MAX_ROWS = 4000  # cells sampled for the within-specimen covariance
_MIN_DISTANCE = 1e-3


@dataclass(frozen=True)
class SpecimenDistribution:
    """Mahalanobis distances of a specimen's mean standardised features."""

    whitening: Float32  # (d, d)
    class_means: Float32  # (k, d): specimens have equal weight
    usual_distances: Float64  # (k,): typical distance of a held-out specimen to its class

    @classmethod
    @limit_blas_threads()
    def fit(cls, examples: TrainingSet, z: Float32) -> tuple[Self, Float64]:
        """Return the fit, and each stratum's distances from a fit that excluded its specimen."""
        stratum_ids = examples.stratum_ids
        class_count = len(examples.classes)
        means = sum_by_group(stratum_ids, z) / np.bincount(stratum_ids)[:, None]
        first_rows = np.unique(stratum_ids, return_index=True)[1]
        targets, groups = examples.targets[first_rows], examples.groups[first_rows]
        sample = subsample_evenly(np.arange(len(z)), _MAX_ROWS)
        residuals = z[sample] - means[stratum_ids[sample]]
        regulariser = _WITHIN_SPECIMEN_WEIGHT * residuals.T @ residuals / len(
            sample
        ) + _IDENTITY_WEIGHT * np.eye(z.shape[1])
        folds = np.unique(groups, return_inverse=True)[1] % _MAX_FOLDS
        held_out = np.full((len(means), class_count), np.inf)
        for fold in range(folds.max() + 1 if folds.any() else 0):
            is_test = folds == fold
            centres, cholesky_factor = _compute_moments(
                means[~is_test], targets[~is_test], class_count, regulariser
            )
            whitened = np.linalg.solve(cholesky_factor, np.vstack([means[is_test], centres]).T).T
            training_classes = np.unique(targets[~is_test])
            held_out[np.ix_(is_test, training_classes)] = _compute_rms_distances(
                whitened[:-class_count], whitened[-class_count:][training_classes]
            )
        true_class_distances = held_out[np.arange(len(means)), targets]
        is_finite = np.isfinite(true_class_distances)
        prior = _PRIOR_SPECIMENS * (
            np.median(true_class_distances[is_finite]) if is_finite.any() else 1.0
        )
        counts = np.bincount(targets[is_finite], minlength=class_count) + _PRIOR_SPECIMENS
        typical_distances = (
            np.bincount(targets[is_finite], true_class_distances[is_finite], class_count) + prior
        ) / counts
        centres, cholesky_factor = _compute_moments(means, targets, class_count, regulariser)
        whitening = np.linalg.inv(cholesky_factor).T.astype(np.float32, order="C")
        return cls(
            whitening, centres.astype(np.float32), typical_distances.clip(_MIN_DISTANCE)
        ), held_out

    def compute_distances(self, z: Array) -> Float64:
        """Return the distance to each class of `z`, one specimen's mean features."""
        whitened = (z - self.class_means) @ self.whitening
        return np.asarray(np.sqrt((whitened**2).mean(axis=1)), float)


def _compute_moments(
    means: Float64, targets: Int64, class_count: int, regulariser: Array
) -> tuple[Float64, Float64]:
    """Return the class means, and the Cholesky factor of the pooled within-class covariance."""
    class_masks = targets == np.arange(class_count)[:, None]
    centres = class_masks @ means / np.maximum(class_masks.sum(axis=1, keepdims=True), 1)
    residuals = means - centres[targets]
    sample = subsample_evenly(residuals, _MAX_ROWS // 4)
    degrees_of_freedom = max(len(means) - len(np.unique(targets)), 1) * len(sample) / len(means)
    return centres, np.linalg.cholesky(sample.T @ sample / degrees_of_freedom + regulariser)


def _compute_rms_distances(points: Array, centres: Array) -> Float64:
    return np.stack([np.sqrt(((points - centre) ** 2).mean(axis=1)) for centre in centres], axis=1)

"""Permutation feature importance, and a 2-D projection of cells by their class scores."""

import numpy as np

from napari_cellclass._utils.arrays import Float32, Float64
from napari_cellclass._utils.blas import limit_blas_threads
from napari_cellclass.classification.classifier import CalibratedClassifier
from napari_cellclass.classification.training_set import SEED, subsample_evenly
from napari_cellclass.features.families import Columns

_MAX_LANDMARKS = 64
_MAX_PERMUTED_PAIRS = 256


@limit_blas_threads()
def compute_importances(classifier: CalibratedClassifier) -> Float64:
    """Return each column's permutation importance, as a fraction of the total margin loss.

    The permuted points are those that every model stores: the class means and the landmarks.
    """
    scorer = classifier.scorer
    rng = np.random.default_rng(SEED)
    points = np.vstack(
        [compute_class_means(classifier), subsample_evenly(scorer.landmarks, _MAX_LANDMARKS)]
    )
    pairs = np.argwhere(~np.eye(len(points), dtype=bool))
    originals, replacements = points[rng.permutation(pairs)[:_MAX_PERMUTED_PAIRS].T]
    baseline_scores = scorer.compute_scores(originals)
    rows = np.arange(len(originals))
    predicted = baseline_scores.argmax(axis=1)

    def compute_mean_margin(scores: Float64) -> float:
        other_scores = scores.copy()
        other_scores[rows, predicted] = -np.inf
        return float(np.mean(scores[rows, predicted] - other_scores.max(axis=1)))

    margin_loss = np.zeros(points.shape[1])
    swapped = originals.copy()
    for column in np.flatnonzero(scorer.inverse_scale):
        swapped[:, column] = replacements[:, column]
        margin_loss[column] = max(
            compute_mean_margin(baseline_scores)
            - compute_mean_margin(scorer.compute_scores(swapped)),
            0,
        )
        swapped[:, column] = originals[:, column]
    return margin_loss / (margin_loss.sum() or 1)


def compute_class_means(classifier: CalibratedClassifier) -> Float32:
    """Return each class's mean of the standardised features."""
    clip = float(classifier.scorer.clip)
    novelty = classifier.novelty
    return np.asarray((novelty.prototypes * novelty.spreads).clip(-clip, clip), np.float32)


@limit_blas_threads()
def project_cells(classifier: CalibratedClassifier, features: Columns) -> Float64:
    """Project the class scores of `features` onto the class means' first two principal axes.

    Two classes span only one axis, so the second axis is then novelty.
    """
    scores, mean_scores = (
        classifier.scorer.compute_scores(z) / classifier.temperature
        for z in (classifier.standardise_features(features), compute_class_means(classifier))
    )
    if len(classifier.classes) == 2:
        return np.column_stack([scores[:, 1] - scores[:, 0], classifier.predict(features).novelty])
    mean_scores -= mean_scores.mean(axis=1, keepdims=True)
    centre = mean_scores.mean(axis=0)
    return np.asarray((scores - centre) @ np.linalg.svd(mean_scores - centre)[2][:2].T)

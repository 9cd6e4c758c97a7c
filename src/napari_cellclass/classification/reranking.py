"""Adjusting a fixed model's ranking of one class to a reader's answers."""

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64, Mask
from napari_cellclass._utils.blas import limit_blas_threads

_PENALTY = 15.0  # on the squared weights of standardised features
_NEWTON_STEP_COUNT = 6
_MAX_Z = 4.0
_MIN_PROBABILITY = 1e-6


@limit_blas_threads()
def rerank_cells(
    probabilities: Array, features: Array, is_answered: Mask, is_confirmed: Mask
) -> Float64:
    """Return the log-odds of `probabilities`, plus a ridge-logistic correction from the answers."""
    probabilities = np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    offsets = np.log(probabilities / (1 - probabilities))
    if not is_answered.any():
        return np.asarray(offsets)
    features = np.nan_to_num(features)
    z = ((features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)).clip(-_MAX_Z, _MAX_Z)
    z = np.column_stack([z, np.full(len(z), _MAX_Z)])  # a lightly penalised intercept
    inputs, weights = z[is_answered], np.zeros(z.shape[1])
    for _ in range(_NEWTON_STEP_COUNT):
        fitted = 1 / (1 + np.exp(-(offsets[is_answered] + inputs @ weights)))
        gradient = inputs.T @ (fitted - is_confirmed[is_answered]) + _PENALTY * weights
        # A floor on the curvature keeps the steps stable where the model is confidently wrong.
        curvature = np.maximum(fitted * (1 - fitted), 0.1)
        weights -= np.linalg.solve(
            (inputs.T * curvature) @ inputs + _PENALTY * np.eye(len(weights)), gradient
        )
    return np.asarray(offsets + z @ weights)

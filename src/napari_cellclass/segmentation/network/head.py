"""A small head that corrects a frozen network's outputs, and its fitting with numpy alone."""

import base64
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass._utils.blas import limit_blas_threads
from napari_cellclass.errors import CellClassError
from napari_cellclass.segmentation.network.models import (
    RAY_COUNT,
    SUBPIXEL_FACTOR,
    Activations,
    compute_sigmoid,
)

_FEATURE_COUNT = 64  # channels of `Activations.features`
_INPUT_COUNT = 128  # with those of `Activations.context`
_HIDDEN_COUNT = 32
_LOGIT_COUNT = SUBPIXEL_FACTOR**2
_STEP_COUNT = 800
_BATCH_SIZE = 1024
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.3
_RAY_RIDGE = 0.03  # per sample, on standardised features
_STATISTICS_ROW_COUNT = 20_000
_MIN_STD_FRACTION = 0.2  # of the mean std; limits the gain of a channel that is rarely active


class Head(NamedTuple):
    """Residual weights, each of (inputs + 1, outputs) with the bias last."""

    input_weights: Float32  # from features and context, to the hidden units and the logits
    hidden_weights: Float32  # from the hidden units to the logits
    ray_weights: Float32  # from features to the logarithms of the rays

    def correct_logits(self, activations: Activations) -> Float32:
        """Return the depth logits of `activations` with the head's residual added."""
        logits, features, context = activations
        _, height, width = features.shape
        weights = self.input_weights
        with limit_blas_threads():
            outputs = np.tensordot(weights[:_FEATURE_COUNT].T, features, 1)
            coarse = np.tensordot(weights[_FEATURE_COUNT:-1].T, context, 1)
            coarse += weights[-1, :, None, None]
            blocks = outputs.reshape(-1, height // 2, 2, width)
            blocks += coarse.repeat(2, axis=2)[:, :, None]
            hidden = np.maximum(outputs[:_HIDDEN_COUNT], 0)
            residual = np.tensordot(self.hidden_weights[:-1].T, hidden, 1)
        residual += self.hidden_weights[-1, :, None, None]
        return np.asarray(logits + outputs[_HIDDEN_COUNT:] + residual)

    def encode_weights(self) -> str:
        return base64.b64encode(b"".join(array.astype("<f4").tobytes() for array in self)).decode()


_SHAPES = (
    (_INPUT_COUNT + 1, _HIDDEN_COUNT + _LOGIT_COUNT),
    (_HIDDEN_COUNT + 1, _LOGIT_COUNT),
    (_FEATURE_COUNT + 1, RAY_COUNT),
)


class Samples(NamedTuple):
    """Training rows for a head. Those of the rays are independent of the others."""

    inputs: Array  # (n, features and context), in float16 to save memory
    logits: Float32  # (n, subpixels), of the frozen network
    depth: Float32  # (n, subpixels), the target
    ray_features: Float32
    ray_errors: Float32  # the logarithm of each true ray over the predicted one


@lru_cache(8)
def decode_head(weights: str) -> Head:
    """Return the head that `Head.encode_weights` encoded as `weights`."""
    sizes = [math.prod(shape) for shape in _SHAPES]
    try:
        values = np.frombuffer(base64.b64decode(weights), "<f4")
        if len(values) != sum(sizes) or not np.isfinite(values).all():
            raise ValueError(f"expected {sum(sizes)} finite numbers")
    except ValueError as error:
        raise CellClassError(
            f"The weights in the recipe's adaptation are damaged ({error}). Remove `adaptation` "
            "from the recipe, and learn from the corrections again."
        ) from error
    return Head(*map(np.reshape, np.split(values, np.cumsum(sizes)[:-1]), _SHAPES, strict=True))


def stack_inputs(activations: Activations) -> Float32:
    """Return the head's input at each point of the feature map, as (y, x, channels)."""
    context = activations.context.repeat(2, axis=1).repeat(2, axis=2)
    return np.concatenate([activations.features, context]).transpose(1, 2, 0)


def fit_head(samples: Samples, rng: Generator) -> Head:
    """Fit the depth by cross-entropy with AdamW, and the rays by ridge regression."""
    with limit_blas_threads():
        return Head(*_fit_depth(samples, rng), _fit_rays(samples))


def _fit_depth(samples: Samples, rng: Generator) -> tuple[Float32, Float32]:
    mean, scale = _compute_standardisation(samples.inputs)
    # The residual starts at zero, so that training starts from the frozen network's output.
    input_weights: Array = np.zeros(_SHAPES[0], np.float32)
    hidden_weights: Array = np.zeros(_SHAPES[1], np.float32)
    parameters = input_weights, hidden_weights
    input_weights[:-1, :_HIDDEN_COUNT] = rng.normal(
        0, _INPUT_COUNT**-0.5, (_INPUT_COUNT, _HIDDEN_COUNT)
    )
    means = [np.zeros_like(weights) for weights in parameters]
    variances = [np.zeros_like(weights) for weights in parameters]
    for step in range(1, _STEP_COUNT + 1):
        rows = rng.integers(len(samples.inputs), size=_BATCH_SIZE)
        inputs = _append_ones((samples.inputs[rows] - mean) * scale)
        outputs = inputs @ input_weights
        hidden = _append_ones(np.maximum(outputs[:, :_HIDDEN_COUNT], 0))
        logits = samples.logits[rows] + outputs[:, _HIDDEN_COUNT:] + hidden @ hidden_weights
        errors = compute_sigmoid(logits) - samples.depth[rows]
        hidden_errors = errors @ hidden_weights[:-1].T * (hidden[:, :-1] > 0)
        gradients = inputs.T @ np.hstack([hidden_errors, errors]), hidden.T @ errors
        rate = _LEARNING_RATE * min(step / 20, 1 - step / _STEP_COUNT)
        for weights, gradient, first, second in zip(
            parameters, gradients, means, variances, strict=True
        ):
            first += 0.1 * (gradient - first)
            second += max(0.01, 1 / step) * (np.square(gradient) - second)
            weights -= rate * (first / (np.sqrt(second) + 1e-6) + _WEIGHT_DECAY * weights)
    return _fold_standardisation(input_weights, mean, scale), hidden_weights


def _fit_rays(samples: Samples) -> Float32:
    if not len(samples.ray_features):
        return np.zeros(_SHAPES[2], np.float32)
    mean, scale = _compute_standardisation(samples.ray_features)
    inputs = _append_ones((samples.ray_features - mean) * scale)
    ridge = np.diag([_RAY_RIDGE * len(inputs)] * _FEATURE_COUNT + [0])
    weights = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ samples.ray_errors)
    return _fold_standardisation(weights.astype(np.float32), mean, scale)


def _compute_standardisation(inputs: Float32) -> tuple[Float32, Float32]:
    """Return the mean and the reciprocal of the standard deviation of each column."""
    sample = inputs[:: len(inputs) // _STATISTICS_ROW_COUNT + 1].astype(np.float32)
    std = sample.std(axis=0)
    scale = 1 / np.maximum(std, _MIN_STD_FRACTION * std.mean() + 1e-6)
    return sample.mean(axis=0), scale.astype(np.float32)


def _fold_standardisation(weights: Float32, mean: Float32, scale: Float32) -> Float32:
    """Convert `weights` of standardised inputs to weights of the raw inputs."""
    scaled = weights[:-1] * scale[:, None]
    return np.vstack([scaled, weights[-1] - mean @ scaled], dtype=np.float32)


def _append_ones(inputs: Float32) -> Float32:
    return np.column_stack([inputs, np.ones(len(inputs), np.float32)])

"""The `auto` classifier: linear discriminant analysis plus logistic regression, scores added.

The discriminant generalises from few cells and to new slides; the regression refines the decision
boundaries. docs/learning.md gives the rationale for each component.
"""

from typing import NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int64
from napari_cellclass.classification.distances import (
    compute_damping_factors,
    compute_rbf_kernel,
    compute_squared_norms,
)
from napari_cellclass.classification.training_set import (
    TrainingSet,
    compute_group_medians,
    subsample_evenly,
    sum_by_group,
)
from napari_cellclass.features.families import USER_COLUMN_PREFIX

DAMPING = 0.5
# Prefixes of size, shape and intensity features, one or two of which often define a class.
_KEY_FEATURE_PREFIXES = (
    *(
        "volume",
        "area",
        "perimeter",
        "eccentricity",
        "axis_",
        "solidity",
        "intensity_",
        USER_COLUMN_PREFIX,
    ),
    *(f"cytoplasm_{name}" for name in ("mean", "inner", "outer", "log_")),
)
_MAX_UNFILTERED_COLUMNS = 30  # with at most this many columns, all are screened as key features
_MAX_SCREENED_CELLS = 4000  # for a class, and for all other classes together
_MIN_RESIDUAL_VARIANCE = 0.02  # a fraction of the variance; keeps the relevance odds finite
_RANK_NOISE = 0.5  # a variance: a few ranks often form a perfect band by chance
_KEY_FEATURE_SCALE = 4.0
_KEY_GAMMA = 0.7
_KERNEL_WEIGHT = 30.0
_LANDMARK_COUNT = 64
# Added to the within-class variances, which are at most 1.
_SHRINKAGE = 0.1
_SHRINKAGE_FOR_ONE_SPECIMEN = 1.0
_SHRINKAGE_PER_COLUMN_AND_CELL = 0.5
_OUTLIER_EXPONENT = 2.0
_MAX_FULLY_TRIMMED_SPECIMENS = 2  # per class; with more, outliers are down-weighted less
_MIN_CELLS_TO_TRIM = 8
_MAX_COST = 0.03  # upper bound on C, the regression's inverse regularisation strength
_COST_TIMES_CELLS = 40.0
_REGRESSION_WEIGHT = 1.5
_SOLVER_OPTIONS = {"gtol": 1e-3, "ftol": 64 * np.finfo(float).eps, "maxls": 50, "maxiter": 10_000}


class ScorerTerms(NamedTuple):
    """The fitted parameters of a `Scorer`, for the classes that have cells."""

    bias: Float64
    linear: Float64
    gamma: Float64
    landmarks: Float32
    radial: Float64


def fit_auto(z: Float32, examples: TrainingSet) -> ScorerTerms:
    targets = np.unique(examples.targets, return_inverse=True)[1]
    relevance = _compute_relevance(z, targets, examples.columns)
    column_scale = (1 + _KEY_FEATURE_SCALE * relevance).astype(np.float32)
    gamma, landmarks, basis = _fit_key_kernel(z, targets, relevance)
    damped = z * compute_damping_factors(z, DAMPING)
    expanded = np.hstack([damped * column_scale, compute_rbf_kernel(z, landmarks, gamma) @ basis])

    shrinkage = _SHRINKAGE + _SHRINKAGE_PER_COLUMN_AND_CELL * z.shape[1] / len(z)
    specimens_per_class = examples.group_counts[examples.counts > 0].mean()
    shrinkage += _SHRINKAGE_FOR_ONE_SPECIMEN / specimens_per_class**2
    # With many specimens, outliers occur in every class, so the fit learns to ignore them.
    outlier_exponent = (
        _OUTLIER_EXPONENT * min(_MAX_FULLY_TRIMMED_SPECIMENS / specimens_per_class, 1) ** 2
    )
    weights = _compute_inlier_weights(damped, examples.stratum_ids) ** outlier_exponent
    coefficients, bias = _fit_discriminant(expanded, targets, weights, shrinkage)
    regression_coefficients, regression_bias = _fit_logistic_regression(expanded, targets, weights)
    coefficients += _REGRESSION_WEIGHT * regression_coefficients
    bias += _REGRESSION_WEIGHT * regression_bias
    linear, radial = np.split(coefficients, [z.shape[1]])
    return ScorerTerms(bias, linear * column_scale[:, None], gamma, landmarks, basis @ radial)


def _compute_relevance(z: Float32, targets: Int64, columns: tuple[str, ...]) -> Float64:
    """Return how well each key feature separates some class from the others, from 0 to 1.

    Without this weighting, hundreds of texture features outweigh one discriminative feature.
    """
    relevance = np.zeros(len(columns))
    is_narrow = len(columns) <= _MAX_UNFILTERED_COLUMNS
    key_indices = [
        index
        for index, name in enumerate(columns)
        if is_narrow or name.startswith(_KEY_FEATURE_PREFIXES)
    ]
    if not key_indices or len(z) < 3:
        return relevance
    for target in range(targets.max() + 1):
        class_features, other_features = (
            z[subsample_evenly(np.flatnonzero(mask), _MAX_SCREENED_CELLS)][:, key_indices].astype(
                np.float64
            )
            for mask in (targets == target, targets != target)
        )
        residual_variance = _compute_residual_variance(class_features, other_features)
        odds = (1 - residual_variance) / (residual_variance + _MIN_RESIDUAL_VARIANCE)
        if (max_odds := odds.max()) > 0:
            relevance[key_indices] = np.maximum(
                relevance[key_indices], (odds / max_odds) ** 2 * max_odds / (1 + max_odds)
            )
    return relevance


def _compute_residual_variance(class_features: Float64, other_features: Float64) -> Float64:
    """Return each column's minimum 1 - r² with the class, over three kinds of term.

    The terms are the value, its rank distance from the class median, and its product with a column.
    """
    effective_count = 4 / (1 / len(class_features) + 1 / len(other_features))

    def compute_residual_fraction(
        moments: list[tuple[Float64, Float64]], noise: float = 1e-9
    ) -> Float64:
        """Return 1 - r² per term, from its mean and mean square in each of the two subsets."""
        (class_mean, class_square), (other_mean, other_square) = moments
        within_variance = (class_square - class_mean**2 + other_square - other_mean**2) / 2 + noise
        fraction = within_variance / (within_variance + (class_mean - other_mean) ** 2 / 4)
        # Correct for multiple comparisons: the best term explains some variance by chance.
        return np.asarray(
            np.minimum(fraction * fraction.size ** (2 / max(effective_count - 1, 1)), 1)
        )

    combined = np.r_[class_features, other_features]
    ranks = np.transpose([np.searchsorted(np.sort(column), column) for column in combined.T])
    rank_deviations = np.split(
        np.abs(ranks - np.median(ranks[: len(class_features)], axis=0)), [len(class_features)]
    )
    linear = compute_residual_fraction(
        [
            (subset.mean(axis=0), (subset**2).mean(axis=0))
            for subset in (class_features, other_features)
        ]
    )
    band = compute_residual_fraction(
        [(subset.mean(axis=0), (subset**2).mean(axis=0)) for subset in rank_deviations], _RANK_NOISE
    )
    paired = compute_residual_fraction(
        [
            (subset.T @ subset / len(subset), (subset**2).T @ subset**2 / len(subset))
            for subset in (class_features, other_features)
        ]
    )
    return np.asarray(np.min([linear, band, paired.min(axis=1)], axis=0))


def _fit_key_kernel(
    z: Float32, targets: Int64, relevance: Float64
) -> tuple[Float64, Float32, Float32]:
    """Return gamma, the landmarks and the Nyström basis of an RBF kernel on relevant columns."""
    if not relevance.any():
        return relevance, z[:0], np.zeros((0, 0), np.float32)
    gamma = _KEY_GAMMA * relevance / np.sqrt(relevance.sum() * relevance.max())
    class_count = targets.max() + 1
    landmarks_per_class = max(_LANDMARK_COUNT // int(class_count), 4)
    landmarks = z[
        np.concatenate(
            [
                subsample_evenly(np.flatnonzero(targets == k), landmarks_per_class)
                for k in range(class_count)
            ]
        )
    ]
    eigenvalues, eigenvectors = np.linalg.eigh(compute_rbf_kernel(landmarks, landmarks, gamma))
    retained = eigenvalues > 1e-3
    basis = (
        _KERNEL_WEIGHT
        * relevance.max()
        * eigenvectors[:, retained]
        / np.sqrt(eigenvalues[retained])
    )
    return gamma, landmarks, basis.astype(np.float32)


def _compute_inlier_weights(z: Float32, stratum_ids: Int64) -> Float64:
    """Return weights that are lower for outliers among the cells of one specimen and class.

    An image-level class also applies to the image's mitotic cells and debris.
    """
    sizes = np.bincount(stratum_ids)
    deviations = (
        compute_squared_norms(z - (sum_by_group(stratum_ids, z) / sizes[:, None])[stratum_ids])
        + 1e-6
    )
    medians = compute_group_medians(stratum_ids, deviations)[stratum_ids]
    return np.where(sizes[stratum_ids] < _MIN_CELLS_TO_TRIM, 1, np.minimum(medians / deviations, 1))


def _fit_discriminant(
    features: Float32, targets: Int64, weights: Array, shrinkage: float
) -> tuple[Float64, Float64]:
    """Return the coefficients and bias of shrinkage LDA with equal class weights."""
    class_weights = (weights / np.bincount(targets, weights)[targets]).astype(np.float32)[:, None]
    means = sum_by_group(targets, features * class_weights)
    residuals = (features - means.astype(np.float32)[targets]) * np.sqrt(class_weights / len(means))
    covariance = residuals.T @ residuals + shrinkage * np.eye(features.shape[1])
    coefficients = np.asarray(np.linalg.solve(covariance, means.T), np.float64)
    return coefficients, -np.einsum("kj,jk->k", means, coefficients) / 2


def _fit_logistic_regression(
    features: Float32, targets: Int64, weights: Array
) -> tuple[Float64, Float64]:
    """Return the coefficients and bias of L2-regularised logistic regression.

    It matches scikit-learn's fit, whose input validation would dominate interactive training time.
    """
    from scipy.optimize import minimize

    weights = weights / np.bincount(targets, weights)[targets]
    weights = (weights / weights.sum()).astype(np.float32)
    penalty = 1 / (min(_MAX_COST, _COST_TIMES_CELLS / len(features)) * len(features))
    class_count = targets.max() + 1
    design_matrix = np.c_[features, np.ones(len(features), np.float32)]
    fixed_count = int(class_count == 2)  # with two classes, the first has a fixed score of 0
    one_hot = np.eye(class_count, dtype=np.float32)[:, targets]

    def compute_loss(parameters: Float64) -> tuple[float, Float64]:
        terms = parameters.reshape(class_count - fixed_count, -1)
        scores = np.zeros_like(one_hot)
        np.matmul(terms.astype(np.float32), design_matrix.T, out=scores[fixed_count:])
        scores -= scores.max(axis=0)
        odds = np.exp(scores)
        total = odds.sum(axis=0)
        cross_entropy = weights @ (np.log(total) - (one_hot * scores).sum(axis=0)).astype(float)
        gradient = (((odds / total - one_hot) * weights)[fixed_count:] @ design_matrix).astype(
            float
        )
        gradient[:, :-1] += penalty * terms[:, :-1]
        return cross_entropy + penalty / 2 * np.square(terms[:, :-1]).sum(), gradient.ravel()

    initial = np.zeros((class_count - fixed_count) * design_matrix.shape[1])
    optimum = minimize(
        compute_loss, initial, method="L-BFGS-B", jac=True, options=_SOLVER_OPTIONS
    ).x
    terms = np.pad(optimum.reshape(class_count - fixed_count, -1), ((fixed_count, 0), (0, 0)))
    return terms[:, :-1].T, terms[:, -1]

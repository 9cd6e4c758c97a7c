"""Class scores computed from NumPy arrays. No scikit-learn object is retained after fitting."""

from dataclasses import dataclass, replace

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64
from napari_cellclass.classification import auto
from napari_cellclass.classification.distances import compute_damping_factors, compute_rbf_kernel
from napari_cellclass.classification.training_set import TrainingSet
from napari_cellclass.errors import CellClassError
from napari_cellclass.recipes import Recipe

# Bound on a standardised feature, in standard deviations, which limits the effect of outliers.
_CLIP = 5.0
_UNCLIPPED = 1e6
_MISSING_CLASS_SCORE = -1e4  # the score of a class without training cells in a fold
_MAX_CELLS_PER_CLASS = {"auto": 10_000, "svm": 4_000, "qda": 100_000}
_SVM_COST = 10.0


@dataclass(frozen=True)
class Scorer:
    """For standardised features z, the score of class k is

    ``bias[k] + damped(z) @ linear[:, k] + exp(-Σ gamma (z - landmarks)²) @ radial[:, k]
    - |z @ quadratic[k]|² / 2``. Each classifier leaves its unused terms empty.
    """

    centre: Float64  # (d,)
    inverse_scale: Float64  # (d,); 0 for a constant feature
    clip: Float64  # ()
    damping: Float64  # (); from 0 to below 1
    bias: Float64  # (k,)
    linear: Float64  # (d, k)
    gamma: Float64  # (d,)
    landmarks: Float32  # (m, d)
    radial: Float64  # (m, k)
    quadratic: Float64  # (k, d, d), or (k, d, 0)

    def standardise_values(self, values: Array, clip: float | None = None) -> Float32:
        limit = clip or self.clip
        z = values - self.centre
        z *= self.inverse_scale
        np.copyto(z, 0, where=np.isnan(z))  # impute missing user values with the mean
        return np.asarray(np.clip(z, -limit, limit, out=z), np.float32)

    def compute_scores(self, z: Array) -> Float64:
        scores = self.bias + z @ self.linear.astype(z.dtype) * compute_damping_factors(
            z, float(self.damping)
        )
        if len(self.landmarks):
            scores += compute_rbf_kernel(z, self.landmarks, self.gamma) @ self.radial.astype(
                z.dtype
            )
        if self.quadratic.size:
            scores -= np.square(z @ self.quadratic).sum(axis=2).T / 2
        return np.asarray(scores)


def fit_scorer(examples: TrainingSet, recipe: Recipe) -> Scorer:
    """Fit the recipe's classifier. Classes without cells are never predicted."""
    examples = examples.subsample_classes(_MAX_CELLS_PER_CLASS[recipe.classifier])
    present_classes = np.flatnonzero(examples.counts)
    feature_count, class_count = len(examples.columns), len(examples.classes)
    is_auto = recipe.classifier == "auto"
    weights = examples.balancing_weights.astype(float) if is_auto else np.ones(len(examples))
    is_known = ~np.isnan(examples.values)
    totals = np.maximum(weights @ is_known, 1e-30) if not is_known.all() else weights.sum()
    centre = weights @ np.where(is_known, examples.values, 0) / totals
    deviation = np.sqrt(
        weights @ np.where(is_known, np.square(examples.values - centre), 0) / totals
    )
    varies = deviation > 1e-7 * np.abs(centre) + 1e-12
    base_scorer = Scorer(
        centre=centre,
        inverse_scale=np.where(varies, 1 / np.where(varies, deviation, 1), 0),
        clip=np.array(_CLIP if is_auto else _UNCLIPPED),
        damping=np.array(auto.DAMPING if is_auto else 0.0),
        bias=np.where(examples.counts > 0, 0.0, _MISSING_CLASS_SCORE),
        linear=np.zeros((feature_count, class_count)),
        gamma=np.full(feature_count, 1 / max(int(varies.sum()), 1)),
        landmarks=np.zeros((0, feature_count), np.float32),
        radial=np.zeros((0, class_count)),
        quadratic=np.zeros((class_count, feature_count, 0)),
    )
    if len(present_classes) < 2:
        return base_scorer
    z = base_scorer.standardise_values(examples.values)
    if recipe.classifier == "qda":
        return _fit_qda(base_scorer, z, examples, recipe.shrinkage)
    if is_auto:
        return _fit_auto(base_scorer, z, examples)
    return _fit_svm(base_scorer, z, examples)


def _fit_auto(base_scorer: Scorer, z: Float32, examples: TrainingSet) -> Scorer:
    terms = auto.fit_auto(z, examples)
    to_classes = np.eye(len(base_scorer.bias))[examples.counts > 0]
    return replace(
        base_scorer,
        bias=base_scorer.bias + terms.bias @ to_classes,
        linear=terms.linear @ to_classes,
        gamma=terms.gamma,
        landmarks=terms.landmarks,
        radial=terms.radial @ to_classes,
    )


def _fit_svm(base_scorer: Scorer, z: Float32, examples: TrainingSet) -> Scorer:
    """Fit one-vs-rest support vector machines with an RBF kernel."""
    from sklearn.svm import SVC

    radial = np.zeros((len(z), len(base_scorer.bias)))
    bias = base_scorer.bias.copy()
    for target in np.flatnonzero(examples.counts):
        svm = SVC(C=_SVM_COST, gamma=base_scorer.gamma[0]).fit(z, examples.targets == target)
        radial[svm.support_, target] = svm.dual_coef_[0]
        bias[target] = svm.intercept_[0]
    support = radial.any(axis=1)
    return replace(base_scorer, bias=bias, landmarks=z[support], radial=radial[support])


def _fit_qda(base_scorer: Scorer, z: Float32, examples: TrainingSet, shrinkage: float) -> Scorer:
    from sklearn.covariance import shrunk_covariance

    feature_count = z.shape[1]
    bias, linear = base_scorer.bias.copy(), base_scorer.linear.copy()
    quadratic = np.zeros((len(bias), feature_count, feature_count))
    if not base_scorer.inverse_scale.any():
        raise CellClassError(
            "All training cells have the same feature values, so QDA cannot be fitted. "
            "Annotate other cells, or measure other features."
        )
    for target in np.flatnonzero(examples.counts):
        class_features = z[examples.targets == target].astype(np.float64)
        mean = class_features.mean(axis=0)
        covariance = shrunk_covariance(
            (class_features - mean).T @ (class_features - mean) / len(class_features), shrinkage
        )
        variances, eigenvectors = np.linalg.eigh(covariance)
        if variances.max() < 1e-12:
            variances[:] = shrinkage  # identical cells: use a small isotropic covariance
        quadratic[target] = eigenvectors / np.sqrt(variances)
        whitened = mean @ quadratic[target]
        linear[:, target] = quadratic[target] @ whitened
        prior = np.log(len(class_features) / len(z))
        bias[target] = prior - (whitened @ whitened + np.log(variances).sum()) / 2
    return replace(base_scorer, bias=bias, linear=linear, quadratic=quadratic)

"""The `auto` classifier as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass.classification.classifier import compute_softmax, fit_classifier
from napari_cellclass.classification.importance import compute_importances
from napari_cellclass.classification.training_set import TrainingSet
from napari_cellclass.features.families import Columns
from napari_cellclass.recipes import Recipe

_VALIDATION_OPTIONS = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class CellClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The `auto` classifier, for scikit-learn pipelines. It has no hyperparameters.

    Features are standardised internally, classes have equal weight, and NaN is imputed with the
    column mean. Pass a DataFrame from `measure` to reproduce `train`: the column names distinguish
    size and intensity from texture, and the centroid is ignored.

    Attributes
    ----------
    classes_ : array
        The classes, in the order of `predict_proba`'s columns.
    feature_importances_ : array
        Each column's relative importance, as in `Model.importance`.

    Examples
    --------
    >>> CellClassifier().fit([[1], [2], [8], [9]], ["a", "a", "b", "b"]).predict([[7]]).tolist()
    ['b']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit to features `X` and classes `y`. With `groups` (the specimens), also calibrate."""
        values, targets = validate_data(self, X, y, **_VALIDATION_OPTIONS)
        check_classification_targets(targets)
        check_consistent_length(values, groups)
        self.classes_, class_indices = np.unique(targets, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("Training needs at least two classes, but y has only one class.")
        names = np.char.zfill(class_indices.astype(str), 6)  # zero-padded, to sort in numeric order
        specimens = None if groups is None else np.asarray(groups)
        self.classifier_, _ = fit_classifier(
            TrainingSet.from_features(self._to_columns(values), names, specimens), Recipe()
        )
        return self

    def predict_proba(self, X: ArrayLike) -> Float64:
        """Return each row's probabilities, in the order of `classes_`."""
        check_is_fitted(self)
        values = validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        classifier = self.classifier_
        # In float32, a row's rounding errors would depend on the other rows in the batch.
        z = classifier.standardise_features(self._to_columns(values)).astype(np.float64)
        return compute_softmax(classifier.scorer.compute_scores(z) / classifier.temperature)

    def predict(self, X: ArrayLike) -> Array:
        """Return each row's most probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    @property
    def feature_importances_(self) -> Float64:
        check_is_fitted(self)
        importance_by_name = dict(
            zip(self.classifier_.columns, compute_importances(self.classifier_), strict=True)
        )
        return np.array(
            [importance_by_name.get(name, 0.0) for name in self._to_columns(np.empty(0)).names]
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _to_columns(self, values: Array) -> Columns:
        names = getattr(self, "feature_names_in_", map(str, range(self.n_features_in_)))
        return Columns(tuple(names), values)

"""Cross-validation grouped by specimen, with a warning if that grouping is impossible."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64, Int64
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass._utils.records import Record
from napari_cellclass.classification.classifier import fit_classifier
from napari_cellclass.classification.training_set import (
    SEED,
    Folds,
    Split,
    TrainingSet,
    create_group_folds,
    create_random_folds,
    get_training_mask,
)
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import Columns
from napari_cellclass.recipes import Recipe

DEFAULT_FOLDS = 5
_BOOTSTRAP_SAMPLES = 1000
_MAX_RESAMPLED_GROUPS = 500
_CONFIDENCE_BINS = 10
_LEAKAGE_WARNING = "These results overstate the accuracy on new specimens: "
_LEAKAGE_REASONS = {
    "requested": "random folds use cells of one specimen for both training and testing.",
    "few_specimens": "too few specimens share a class, so cells were split at random.",
    "image": "specimens are unknown, so folds are by image. Name the specimens to fix this.",
}


class ClassMetrics(Record):
    cells: int
    specimens: int
    recall: float | None  # None for a class that could not be scored
    precision: float | None


class ConfidenceBin(Record):
    cells: int
    confidence: float
    accuracy: float


class Validation(Record):
    """Metrics on held-out cells, with 95% intervals from a bootstrap over groups."""

    split: Split
    folds: int
    cells: int
    specimens: int
    accuracy: float
    balanced_accuracy: float
    accuracy_interval: tuple[float, float] | None
    balanced_accuracy_interval: tuple[float, float] | None
    classes: tuple[str, ...]
    per_class: dict[str, ClassMetrics]
    confusion_matrix: tuple[tuple[int, ...], ...]  # rows are true classes
    mean_confidence: float | None = None
    reliability: tuple[ConfidenceBin, ...] = ()
    overstates: bool
    notes: tuple[str, ...]

    @property
    def split_name(self) -> str:
        return "random folds" if self.split == "random" else f"folds by {self.split}"

    @property
    def confusion_fractions(self) -> Float64:
        """The confusion matrix, with each row as fractions of its true class."""
        counts = np.array(self.confusion_matrix)
        return np.asarray(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))

    def format_summary(self) -> str:
        """Return the accuracy and balanced accuracy as one sentence."""

        def format_metric(value: float, interval: tuple[float, float] | None) -> str:
            return f"{value:.1%}" + (f" ({interval[0]:.0%}–{interval[1]:.0%})" if interval else "")

        return (
            f"Accuracy {format_metric(self.accuracy, self.accuracy_interval)}, balanced "
            f"{format_metric(self.balanced_accuracy, self.balanced_accuracy_interval)}, "
            f"on {self.cells:,} cells in {self.folds} {self.split_name}."
        )


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The metrics, and each input row's held-out probabilities (NaN if it was not scored)."""

    validation: Validation
    probabilities: Float64

    def __repr__(self) -> str:
        return f"<Evaluation: {self.validation.format_summary()}>"

    @property
    def accuracy(self) -> float:
        return self.validation.accuracy

    @property
    def balanced_accuracy(self) -> float:
        return self.validation.balanced_accuracy


def cross_validate(
    examples: TrainingSet,
    recipe: Recipe,
    *,
    split: Literal["specimen", "random"] = "specimen",
    folds: int = DEFAULT_FOLDS,
    calibrate: bool = True,
    estimator: Any = None,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Score every cell with a classifier that was fitted and calibrated without its fold.

    A scikit-learn `estimator` replaces the classifier of `recipe`.
    """
    if split not in ("specimen", "random") or folds < 2:
        raise CellClassError(
            "split must be 'specimen' or 'random' and folds at least 2, "
            f"but split is {split!r} and folds is {folds}."
        )
    group_folds = create_group_folds(examples, folds) if split == "specimen" else None
    assignment = group_folds or create_random_folds(examples, folds)
    if len(np.unique(examples.targets[assignment.scored])) < 2:
        raise CellClassError("Evaluation needs at least two classes with two cells each.")
    probabilities = np.full((len(examples), len(examples.classes)), np.nan)
    for fold_index in iter_with_progress(assignment.indices, progress):
        training = examples.select_rows(get_training_mask(examples, assignment, fold_index))
        is_test = assignment.fold_by_cell == fold_index
        held_out = Columns(examples.columns, examples.values[is_test])
        if estimator is None:
            classifier, _ = fit_classifier(training, recipe, calibrate=calibrate)
            probabilities[is_test] = classifier.predict(held_out).probabilities
        else:
            probabilities[is_test] = _predict_with_estimator(estimator, training, held_out)
    validation = compute_validation(
        examples, assignment, probabilities, is_random_requested=split == "random"
    )
    scored = probabilities[assignment.scored]
    is_correct = scored.argmax(axis=1) == examples.targets[assignment.scored]
    calibration: dict[str, object] = {
        "mean_confidence": float(scored.max(axis=1).mean()),
        "reliability": _compute_reliability_bins(scored.max(axis=1), is_correct),
    }
    if estimator is not None and not hasattr(estimator, "predict_proba"):
        calibration = {}
    in_input_order = probabilities[np.argsort(examples.source_rows)]
    return Evaluation(validation.model_copy(update=calibration), in_input_order)


def compute_validation(
    examples: TrainingSet, folds: Folds, scores: Float64, *, is_random_requested: bool = False
) -> Validation:
    """Compute validation metrics from `scores`, which are held-out scores or probabilities."""
    class_count = len(examples.classes)
    targets, groups = examples.targets[folds.scored], examples.groups[folds.scored]
    predicted = scores[folds.scored].argmax(axis=1)
    confusion = np.bincount(
        targets * class_count + predicted, minlength=class_count * class_count
    ).reshape(class_count, class_count)
    correct_counts = np.diag(confusion)
    true_counts, predicted_counts = confusion.sum(axis=1), confusion.sum(axis=0)
    intervals = _compute_bootstrap_intervals(targets, predicted == targets, groups, class_count)
    warnings = []
    if folds.split != "specimen":
        if folds.split == "image":
            reason = "image"
        else:
            reason = "requested" if is_random_requested else "few_specimens"
        warnings.append(_LEAKAGE_WARNING + _LEAKAGE_REASONS[reason])
    if unscored := [
        name for name, count in zip(examples.classes, true_counts, strict=True) if not count
    ]:
        unit = "cell" if folds.split == "random" else folds.split
        warnings.append(
            f"Not validated, because trained on only one {unit}: {', '.join(unscored)}."
        )
    per_class = {
        name: ClassMetrics(
            cells=int(cell_count),
            specimens=int(specimen_count),
            recall=correct_counts[k] / true_counts[k] if true_counts[k] else None,
            precision=correct_counts[k] / predicted_counts[k]
            if true_counts[k] and predicted_counts[k]
            else None,
        )
        for k, (name, cell_count, specimen_count) in enumerate(
            zip(examples.classes, examples.counts, examples.group_counts, strict=True)
        )
    }
    return Validation(
        split=folds.split,
        folds=len(folds.indices),
        cells=len(targets),
        specimens=len(np.unique(groups)),
        accuracy=correct_counts.sum() / len(targets),
        balanced_accuracy=np.mean(correct_counts[true_counts > 0] / true_counts[true_counts > 0]),
        accuracy_interval=intervals[0],
        balanced_accuracy_interval=intervals[1],
        classes=examples.classes,
        per_class=per_class,
        confusion_matrix=confusion.tolist(),
        overstates=folds.split != "specimen",
        notes=tuple(warnings),
    )


def _predict_with_estimator(estimator: Any, training: TrainingSet, held_out: Columns) -> Float64:
    """Fit `estimator`; return its probabilities or, if it has none, one-hot predictions."""
    import pandas as pd
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    training_table, test_table = (
        pd.DataFrame(values, columns=held_out.names)
        for values in (training.values, held_out.values)
    )
    fit_options = {"groups": training.groups} if has_fit_parameter(estimator, "groups") else {}
    fitted = clone(estimator).fit(
        training_table, np.array(training.classes)[training.targets], **fit_options
    )
    if hasattr(fitted, "predict_proba"):
        table = pd.DataFrame(fitted.predict_proba(test_table), columns=fitted.classes_)
    else:
        table = pd.get_dummies(fitted.predict(test_table), dtype=float)
    return np.asarray(table.reindex(columns=training.classes, fill_value=0.0))


def _compute_bootstrap_intervals(
    targets: Int64, is_correct: Array, groups: Int64, class_count: int
) -> list[tuple[float, float] | None]:
    """Bootstrap accuracy and balanced accuracy over `groups`, whose errors are correlated."""
    # Pooling groups at random keeps them independent and bounds the resampling time.
    rng = np.random.default_rng(SEED)
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    pool_count = min(len(unique_groups), _MAX_RESAMPLED_GROUPS)
    if pool_count < 2:
        return [None, None]
    bin_indices = (
        rng.permutation(len(unique_groups))[group_indices] % pool_count * class_count + targets
    )
    draws = rng.multinomial(
        pool_count, np.full(pool_count, 1 / pool_count), _BOOTSTRAP_SAMPLES
    ).astype(float)
    correct_counts = draws @ np.bincount(bin_indices, is_correct, pool_count * class_count).reshape(
        pool_count, class_count
    )
    totals = draws @ np.bincount(bin_indices, minlength=pool_count * class_count).reshape(
        pool_count, class_count
    )
    accuracy = correct_counts.sum(axis=1) / totals.sum(axis=1)
    balanced = (correct_counts / np.maximum(totals, 1)).sum(axis=1) / (totals > 0).sum(axis=1)
    return [tuple(np.quantile(metric, [0.025, 0.975]).tolist()) for metric in (accuracy, balanced)]


def _compute_reliability_bins(confidence: Float64, is_correct: Array) -> tuple[ConfidenceBin, ...]:
    bins = np.minimum((confidence * _CONFIDENCE_BINS).astype(int), _CONFIDENCE_BINS - 1)
    bin_masks = (bins == bin_index for bin_index in np.unique(bins))
    return tuple(
        ConfidenceBin(
            cells=int(mask.sum()),
            confidence=confidence[mask].mean(),
            accuracy=is_correct[mask].mean(),
        )
        for mask in bin_masks
    )

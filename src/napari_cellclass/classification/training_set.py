"""The training set, and its cross-validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int64, Mask
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import Columns

MAX_CLASSES = 200
SEED = 0
# Prefixes of features that are measured but never used for training: positions, and the
# alternative interpretation of the centroblast paper's equation 6.
_EXCLUDED_PREFIXES = ("centroid", "eigenvalue_")

Split = Literal["specimen", "image", "random"]


@dataclass(frozen=True)
class TrainingSet:
    """Feature rows with their class and group, sorted so that input order has no effect."""

    columns: tuple[str, ...]
    values: Float64
    classes: tuple[str, ...]  # sorted
    targets: Int64  # indices into `classes`
    groups: Int64  # specimens, or images where those are unknown
    grouping: Literal["specimen", "image"]
    source_rows: Int64  # each row's index in the input

    @classmethod
    def from_features(
        cls,
        features: Columns,
        classes: Sequence[str] | Array,
        groups: Sequence[str] | Array | None = None,
        grouping: Literal["specimen", "image"] = "specimen",
    ) -> Self:
        class_names, targets = np.unique(np.asarray(classes, dtype=str), return_inverse=True)
        _validate_class_count(class_names.tolist())
        column_indices = [i for i, name in enumerate(features.names) if is_learnable(name)]
        if not column_indices:
            raise CellClassError(
                "No feature is left to train on. Remove at least one from leave_out."
            )
        values = features.values[:, column_indices].astype(np.float64)
        group_ids = np.zeros(len(targets), np.int64)
        if groups is not None:
            group_ids = np.unique(np.asarray(groups, dtype=str), return_inverse=True)[1]
        fingerprint = np.nansum(values * np.sqrt(np.arange(2, len(column_indices) + 2)), axis=1)
        order = np.lexsort((fingerprint, targets, group_ids))
        return cls(
            columns=tuple(features.names[i] for i in column_indices),
            values=values[order],
            classes=tuple(class_names.tolist()),
            targets=targets[order],
            groups=group_ids[order],
            grouping=grouping,
            source_rows=order,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def select_rows(self, rows: Array) -> Self:
        return replace(
            self,
            values=self.values[rows],
            targets=self.targets[rows],
            groups=self.groups[rows],
            source_rows=self.source_rows[rows],
        )

    def select_columns(self, prefixes: tuple[str, ...]) -> Self:
        """Return a copy with only the columns whose names start with one of `prefixes`."""
        column_indices = [i for i, name in enumerate(self.columns) if name.startswith(prefixes)]
        columns = tuple(self.columns[i] for i in column_indices)
        return replace(self, columns=columns, values=self.values[:, column_indices])

    def subsample_classes(self, max_per_class: int) -> Self:
        """Subsample each class evenly to `max_per_class` rows, preserving its group proportions."""
        if self.counts.max() <= max_per_class:
            return self
        class_rows = (np.flatnonzero(self.targets == target) for target in range(len(self.classes)))
        return self.select_rows(
            np.sort(np.concatenate([subsample_evenly(rows, max_per_class) for rows in class_rows]))
        )

    @property
    def counts(self) -> Int64:
        return np.bincount(self.targets, minlength=len(self.classes))

    @property
    def group_counts(self) -> Int64:
        """The number of groups in which each class occurs."""
        pairs = np.unique(self.groups * len(self.classes) + self.targets)
        return np.bincount(pairs % len(self.classes), minlength=len(self.classes))

    @property
    def stratum_ids(self) -> Int64:
        """Each row's stratum index. A stratum is the cells with the same group and class."""
        keys = self.groups * len(self.classes) + self.targets
        return np.asarray(np.unique(keys, return_inverse=True)[1])

    @property
    def balancing_weights(self) -> Float32:
        """Sample weights with mean 1 that sum to the same total for every class."""
        weights = 1 / self.counts[self.targets]
        return np.asarray(weights / weights.mean(), np.float32)


@dataclass(frozen=True)
class Folds:
    """The test fold of each cell; -1 for cells that are used only for training."""

    split: Split
    fold_by_cell: Int64

    @property
    def scored(self) -> Mask:
        return self.fold_by_cell >= 0

    @property
    def indices(self) -> list[int]:
        return [int(fold_index) for fold_index in np.unique(self.fold_by_cell[self.scored])]


def is_learnable(name: str) -> bool:
    return not name.startswith(_EXCLUDED_PREFIXES)


def create_group_folds(examples: TrainingSet, fold_count: int) -> Folds | None:
    """Return at most `fold_count` stratified group folds, or None if too few groups share classes.

    A class that occurs in one group cannot be scored on a held-out group. Its cells are used for
    training whenever their group is, and are not scored.
    """
    from sklearn.model_selection import StratifiedGroupKFold

    scorable = examples.group_counts >= 2
    if scorable.sum() < 2:
        return None
    scored = np.flatnonzero(scorable[examples.targets])
    targets, groups = examples.targets[scored], examples.groups[scored]
    group_count = len(np.unique(groups))
    fold_count = min(fold_count, group_count, int(np.bincount(targets).max()))
    fold_by_cell = np.full(len(examples), -1)
    # scikit-learn warns of a class with fewer cells than folds. Duplicating the rows
    # avoids the warning and yields the same folds.
    copy_count = (
        1 if examples.counts[scorable].min() >= fold_count else 1 << fold_count.bit_length()
    )
    scored, targets, groups = (np.tile(array, copy_count) for array in (scored, targets, groups))
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=SEED)
    for fold_index, (_, test) in enumerate(splitter.split(scored, targets, groups)):
        fold_by_cell[scored[test]] = fold_index
    return Folds(examples.grouping, fold_by_cell)


def create_random_folds(examples: TrainingSet, fold_count: int) -> Folds:
    """Return `fold_count` stratified random folds. A class with one cell is not scored."""
    shuffled = np.random.default_rng(SEED).permutation(len(examples))
    by_class = shuffled[np.argsort(examples.targets[shuffled], kind="stable")]
    fold_by_cell = np.empty(len(examples), np.int64)
    fold_by_cell[by_class] = np.arange(len(examples)) % fold_count
    fold_by_cell[examples.counts[examples.targets] < 2] = -1
    return Folds("random", fold_by_cell)


def get_training_mask(examples: TrainingSet, folds: Folds, fold_index: int) -> Mask:
    """Return the mask of the training rows for fold `fold_index`."""
    held_out: Mask = folds.fold_by_cell == fold_index
    if folds.split == "random":
        return ~held_out
    return ~np.isin(examples.groups, examples.groups[held_out])


def subsample_evenly(rows: Array, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced elements of `rows`."""
    return (
        rows
        if len(rows) <= max_count
        else rows[np.linspace(0, len(rows) - 1, max_count).astype(int)]
    )


def sum_by_group(group_ids: Int64, values: Array) -> Float64:
    """Sum the rows of `values` per group. `group_ids` must be consecutive from 0."""
    order = np.argsort(group_ids, kind="stable")
    starts = np.flatnonzero(np.diff(group_ids[order], prepend=-1))
    return np.add.reduceat(values[order], starts, dtype=np.float64)


def compute_group_medians(group_ids: Int64, values: Array) -> Float64:
    """Return the median of `values` per group. `group_ids` must be consecutive from 0."""
    sorted_values = values[np.lexsort((values, group_ids))]
    sizes = np.bincount(group_ids)
    starts = np.cumsum(sizes) - sizes
    return np.asarray(
        (sorted_values[starts + (sizes - 1) // 2] + sorted_values[starts + sizes // 2]) / 2
    )


def _validate_class_count(names: list[str]) -> None:
    if len(names) < 2:
        subject = f"only '{names[0]}' has" if names else "no class has"
        raise CellClassError(f"Training needs cells of at least two classes, but {subject} any.")
    if len(names) > MAX_CLASSES:
        raise CellClassError(
            f"There are {len(names)} classes, and the limit is {MAX_CLASSES}. "
            "Check that the class column holds class names, not cell ids."
        )

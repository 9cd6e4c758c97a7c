"""The two papers' experiments. Each returns a table, and writes it and a plot to `output`.

The TLBC paper's averaged confusion matrix is `evaluate` with ``split="random", folds=10``.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass.classification.cross_validation import Evaluation, cross_validate
from napari_cellclass.classification.scorer import Scorer, fit_scorer
from napari_cellclass.classification.training_set import SEED, TrainingSet
from napari_cellclass.datasets.dataset import DataSource
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.table_writer import write_csv
from napari_cellclass.pipeline.level_scores import average_level_scores, score_otsu_levels
from napari_cellclass.recipes import Recipe, RecipeLike
from napari_cellclass.results import plots
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.training.from_dataset import collect_training_data

PAPER_FOLDS = 10
MIN_HOLDOUT_CELLS = 13  # per class: 80% of them must fill ten splits
_FEATURE_SETS = {
    "geometry": ("area", "perimeter"),
    "colour texture": ("spectral_",),
    "both": ("area", "perimeter", "spectral_"),
}
_Split = Literal["specimen", "random"]


def compare_levels(
    dataset: DataSource,
    recipe: RecipeLike = "tlbc",
    *,
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> pd.DataFrame:
    """Score each Otsu level against the data set's masks.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe
        Overrides the paper's recipe.
    output : path, optional
        The directory for the table and its plot.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks` (a directory or suffix), `specimen_from` ("folder" or a regular expression),
        `pixel_size` (µm), and any recipe setting, such as `channel`.

    Returns
    -------
    DataFrame
        Each level's mean Dice, Jaccard and pixel accuracy.
    """
    register_outputs(output, "levels")
    request = DatasetRequest.from_sources(dataset, recipe, classes=False, **options)

    scores = []
    for record in iter_with_progress(request.dataset.records, progress):
        with prefix_errors(record.name):
            image = record.read_input()
            if image.mask is None:
                raise CellClassError("it has no reference mask. Add a mask column, or use --masks.")
            scores += score_otsu_levels(image, request.recipe)
    table = average_level_scores(scores).reset_index(names="level")
    title = f"Otsu levels against {len(scores):,} reference masks"
    return _write_result(table, output, "levels", plots.plot_bars, title)


def sweep_tau(
    dataset: DataSource,
    recipe: RecipeLike = "tlbc",
    *,
    taus: Sequence[float] = tuple(range(11)),
    crops: bool = False,
    split: _Split = "random",
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate at each τ, in ten folds.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe
        Overrides the paper's recipe.
    taus : list of float
        In normalised grey levels.
    crops : bool
        Each image shows one cell.
    split : {"specimen", "random"}
        Group folds by specimen, or assign cells at random, which overestimates accuracy.
    output : path, optional
        The directory for the table and its plot.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks` (a directory or suffix), `specimen_from` ("folder" or a regular expression),
        `pixel_size` (µm), and any recipe setting, such as `channel`.

    Returns
    -------
    DataFrame
        Each τ's accuracy, and `low` and `high` of its 95% interval.
    """
    register_outputs(output, "tau")
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops, **options)
    rows = []
    for index, tau in enumerate(iter_with_progress(taus, progress)):
        tau_request = replace(request, recipe=request.recipe.with_settings(tau=tau))
        # Reporting within a step lets a cancellation take effect there.
        report = partial(_report_step, progress, index, len(taus))
        examples = collect_training_data(tau_request, report).to_training_set(tau_request.recipe)
        validation = evaluate_paper_folds(examples, tau_request.recipe, split, report).validation
        low, high = validation.accuracy_interval or (np.nan, np.nan)
        rows.append({"tau": tau, "accuracy": validation.accuracy, "low": low, "high": high})
    return _write_result(
        pd.DataFrame(rows),
        output,
        "tau",
        plots.plot_curve,
        f"Accuracy against τ, {validation.folds} {validation.split_name}",
    )


def holdout_protocol(
    dataset: DataSource,
    recipe: RecipeLike = "centroblast",
    *,
    crops: bool = False,
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> pd.DataFrame:
    """Hold out 20% of each class, make ten 90/10 splits of the rest, and keep the best model.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe
        Overrides the paper's recipe.
    crops : bool
        Each image shows one cell.
    output : path, optional
        The directory for the table and its plot.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks` (a directory or suffix), `specimen_from` ("folder" or a regular expression),
        `pixel_size` (µm), and any recipe setting, such as `channel`.

    Returns
    -------
    DataFrame
        Each split's accuracy, then that model's on the 20%, in the row `test`.
    """
    from sklearn.model_selection import StratifiedKFold, train_test_split

    register_outputs(output, "holdout")
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops, **options)
    examples = collect_training_data(request, progress).to_training_set(request.recipe)

    if examples.counts.min() < MIN_HOLDOUT_CELLS:
        raise CellClassError(
            f"The 80/20 protocol needs at least {MIN_HOLDOUT_CELLS} cells of each class, "
            f"but '{examples.classes[examples.counts.argmin()]}' has {examples.counts.min()}."
        )
    development_rows, test_rows = train_test_split(
        np.arange(len(examples)), test_size=0.2, stratify=examples.targets, random_state=SEED
    )
    development, test = examples.select_rows(development_rows), examples.select_rows(test_rows)
    splitter = StratifiedKFold(PAPER_FOLDS, shuffle=True, random_state=SEED)
    splits = list(splitter.split(development.values, development.targets))
    scorers = [
        fit_scorer(development.select_rows(training), request.recipe) for training, _ in splits
    ]
    scores = [
        _compute_accuracy(scorer, development.select_rows(held_out))
        for scorer, (_, held_out) in zip(scorers, splits, strict=True)
    ]
    best_index = int(np.argmax(scores))
    table = pd.DataFrame(
        {
            "split": [*map(str, range(1, PAPER_FOLDS + 1)), "test"],
            "accuracy": [*scores, _compute_accuracy(scorers[best_index], test)],
        }
    )
    title = f"Ten 90/10 splits, and split {best_index + 1}'s model on the held-out 20%"
    return _write_result(table, output, "holdout", plots.plot_bars, title)


def compare_features(
    dataset: DataSource,
    recipe: RecipeLike = "centroblast",
    *,
    crops: bool = False,
    split: _Split = "random",
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate geometry, colour texture and both, in ten folds.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe
        Overrides the paper's recipe.
    crops : bool
        Each image shows one cell.
    split : {"specimen", "random"}
        Group folds by specimen, or assign cells at random, which overestimates accuracy.
    output : path, optional
        The directory for the table and its plot.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks` (a directory or suffix), `specimen_from` ("folder" or a regular expression),
        `pixel_size` (µm), and any recipe setting, such as `channel`.

    Returns
    -------
    DataFrame
        Each feature set's accuracy.
    """
    register_outputs(output, "features")
    options["features"] = ("geometry", "spectral")
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops, **options)
    examples = collect_training_data(request, progress).to_training_set(request.recipe)
    rows = []
    for name, prefixes in _FEATURE_SETS.items():
        subset = examples.select_columns(prefixes)
        validation = evaluate_paper_folds(subset, request.recipe, split).validation
        rows.append({"features": name, "accuracy": validation.accuracy})
    title = f"Feature sets, {validation.folds} {validation.split_name}"
    return _write_result(pd.DataFrame(rows), output, "features", plots.plot_bars, title)


def evaluate_paper_folds(
    examples: TrainingSet, recipe: Recipe, split: _Split, progress: Progress = ignore_progress
) -> Evaluation:
    """Cross-validate as the papers do: in ten folds, without calibration."""
    return cross_validate(
        examples, recipe, split=split, folds=PAPER_FOLDS, calibrate=False, progress=progress
    )


def _report_step(progress: Progress, step_index: int, step_count: int, *_: int) -> None:
    progress(step_index, step_count)


def _compute_accuracy(scorer: Scorer, examples: TrainingSet) -> float:
    predicted = scorer.compute_scores(scorer.standardise_values(examples.values)).argmax(axis=1)
    return float(np.mean(predicted == examples.targets))


def register_outputs(output: PathLike | None, *names: str) -> None:
    """Register the experiments' files, so that a conflict raises before an experiment runs."""
    if output is not None:
        files = [f"{name}.{suffix}" for name in names for suffix in ("csv", "png")]
        ResultDirectory(output).register_outputs(files)


def write_outputs(
    output: PathLike, name: str, table: pd.DataFrame, plot: Callable[..., None], *data: Any
) -> None:
    """Write `table` as CSV, and the result of ``plot(axes, *data)`` as PNG."""
    write_csv(Path(output) / f"{name}.csv", table)
    plots.save_plot(Path(output) / f"{name}.png", plot, *data)


def _write_result(
    table: pd.DataFrame, output: PathLike | None, name: str, plot: Callable[..., None], title: str
) -> pd.DataFrame:
    if output is not None:
        write_outputs(output, name, table, plot, table, title)
    table.attrs["title"] = title
    return table

"""Simulated readers, who answer from the true classes: the review queue and the count."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from timing import print_table

import napari_cellclass as cc
from napari_cellclass._utils.arrays import Array
from napari_cellclass.classification.active_learning import rank_by_informativeness
from napari_cellclass.classification.classifier import fit_classifier
from napari_cellclass.classification.training_set import TrainingSet, create_group_folds
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.features.families import Columns
from napari_cellclass.training.from_dataset import collect_training_data

PAGE_SIZE = 12
INITIAL_CLICK_COUNT = 2  # per class
CLICKS = (25, 50, 100, 200)
MAX_POOL_SIZE = 4000
READER_COUNT = 40
RATES = (0.001, 0.004, 0.015)
RUN_COUNT = 400


def report_active_learning(data_directory: Path) -> None:
    rows = []
    for name, recipe, crops, folds in (("snphep2", "hep2", True, 8), ("consep", "he", False, 5)):
        examples = _load_training_set(data_directory / name, recipe, crops=crops)
        fold = create_group_folds(examples, folds).fold_by_cell
        for order in ("queue", "random"):
            curves = [
                _compute_learning_curve(
                    examples, fold == seed % folds, recipe, seed, by_queue=order == "queue"
                )
                for seed in range(READER_COUNT)
            ]
            figures = np.mean(curves, axis=0).T
            rows.append([name, order, *("{:.1%} / {:.1%}".format(*pair) for pair in figures)])
    print_table(["Data", "Order", *(f"{clicks} clicks" for clicks in CLICKS)], rows)


def _load_training_set(directory: Path, recipe: str, *, crops: bool) -> TrainingSet:
    request = DatasetRequest.from_sources(
        directory / "cells.csv", recipe, classes=True, crops=crops
    )
    return collect_training_data(request).to_training_set(request.recipe)


def _compute_learning_curve(
    examples: TrainingSet, held_out: Array, recipe: str, seed: int, *, by_queue: bool
) -> Array:
    """Return the accuracy and the balanced accuracy after each count in `CLICKS`."""
    pool = np.random.default_rng(seed).permutation(np.flatnonzero(~held_out))[:MAX_POOL_SIZE]
    classes = range(len(examples.classes))
    annotated = np.concatenate(
        [pool[examples.targets[pool] == k][:INITIAL_CLICK_COUNT] for k in classes]
    )
    test, figures = examples.select_rows(held_out), []
    while len(figures) < len(CLICKS):
        training_set = examples.select_rows(np.sort(annotated))
        classifier, _ = fit_classifier(training_set, cc.get_recipe(recipe), calibrate=False)
        if len(annotated) in CLICKS:
            probabilities = classifier.predict(Columns(test.columns, test.values)).probabilities
            is_correct = probabilities.argmax(axis=1) == test.targets
            figures.append(
                [is_correct.mean(), np.average(is_correct, weights=test.balancing_weights)]
            )
        remaining = pool[~np.isin(pool, annotated)]
        if by_queue:
            cells = Columns(examples.columns, examples.values[remaining])
            remaining = remaining[
                rank_by_informativeness(
                    *classifier.predict(cells), classifier.standardise_features(cells)
                )
            ]
        to_next_score = min((n - len(annotated) for n in CLICKS if n > len(annotated)), default=0)
        annotated = np.r_[annotated, remaining[: min(PAGE_SIZE, to_next_score)]]
    return np.transpose(figures)


def report_centroblast_audit(data_directory: Path) -> None:
    """Simulate the audit, with one subsampled class of consep in place of centroblasts."""
    table = data_directory / "consep" / "cells.csv"
    examples = _load_training_set(table.parent, "he", crops=False)
    target = examples.classes.index("inflammatory")
    scores = cc.evaluate(table, "he").probabilities[examples.source_rows, target]
    positive_scores, negative_scores = (
        scores[(examples.targets == target) == is_one] for is_one in (1, 0)
    )

    def sample_scores(
        rng: np.random.Generator, positive_count: int, negative_count: int
    ) -> tuple[Array, Array]:
        # With a little noise, or ties would go to the centroblasts.
        drawn = (
            rng.choice(positive_scores, positive_count),
            rng.choice(negative_scores, negative_count),
        )
        return tuple(sample + 1e-9 * rng.random(len(sample)) for sample in drawn)

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from follicles import CELL_COUNT, make_score_sampler, simulate_reader

    def iter_rows() -> Iterator[list[str]]:
        for name, (ranking, options) in {
            "Held-out `he`": (sample_scores, {}),
            "Blind ranking": (make_score_sampler(0), {}),
            "Clusters of 5": (sample_scores, {"cluster_size": 5}),
            "A fifth not outlined": (sample_scores, {"segmented_fraction": 0.8}),
            "All three": (make_score_sampler(0), {"cluster_size": 5, "segmented_fraction": 0.8}),
        }.items():
            for rate in RATES:
                true = round(rate * CELL_COUNT)
                runs = [
                    list(simulate_reader(seed, true, ranking, **options))
                    for seed in range(RUN_COUNT)
                ]
                first, last = ([run[index][1] for run in runs] for index in (0, -1))
                covered = (
                    np.mean([c.overall.low <= true <= c.overall.high for c in counts])
                    for counts in (first, last)
                )
                true_grade = str(1 + np.searchsorted([50, 150], true))
                is_wrong = [c.grade is not None and true_grade not in c.grade for c in last]
                yield [
                    name,
                    f"{true} ({rate:.1%})",
                    *(f"{rate:.1%}" for rate in covered),
                    f"{np.median([run[-1][0] for run in runs]):.0f}",
                    f"{np.mean([c.grade is not None for c in last]):.0%}",
                    f"{np.mean(is_wrong):.1%}",
                ]

    header = ["Setting", "True count", "Covered at first", "At the grade", "Pages and squares"]
    print_table([*header, "Graded", "Wrong grade"], iter_rows())

"""Cell-level accuracy and calibration, and invariance to intensity and geometry."""

from collections.abc import Callable, Iterator
from itertools import permutations
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
from accuracy_tables import predict_table, read_table
from skimage.transform import rescale
from timing import print_table

import napari_cellclass as cc
from napari_cellclass import experiments
from napari_cellclass._utils.arrays import Array

# Data set, fold count, built-in recipe, published recipe, and whether its images are crops.
DATASETS = (
    ("snphep2", 8, "hep2", "tlbc", True),
    ("i3a", 4, "hep2", "tlbc", True),
    ("consep", 5, "he", None, False),
    ("consep-crops", 5, "he", "centroblast", True),
)
RANDOM_FOLDS = 10
FIELD_FOLDS = 5
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "16 bits": lambda crop: crop.astype(np.uint16) * 257,
    "gain 0.37, as floats": lambda crop: crop * np.float32(0.37),
    "offset 500, in 16 bits": lambda crop: crop.astype(np.uint16) + 500,
    "green RGB": lambda crop: np.dstack([0 * crop, crop, 0 * crop]),
    "turned by 90°": np.rot90,
    "flipped": np.fliplr,
    "twice the magnification": lambda crop: rescale(crop, 2, order=3, preserve_range=True),
}


def report_classification(data_directory: Path) -> None:
    header = ["Data", "Recipe", "Split", "Accuracy", "Balanced accuracy", "Mean confidence"]
    print_table(header, _iter_class_rows(data_directory))


def _iter_class_rows(data_directory: Path) -> Iterator[list[str]]:
    for name, folds, built_in, published, crops in DATASETS:
        for recipe in filter(None, (built_in, published)):
            splits = {"specimen": folds}
            if published:
                splits["random"] = RANDOM_FOLDS
            for split, fold_count in splits.items():
                table = data_directory / name / "cells.csv"
                validation = cc.evaluate(
                    table, recipe, crops=crops, split=split, folds=fold_count
                ).validation
                yield [
                    name,
                    f"`{recipe}`",
                    f"{validation.folds} {validation.split_name}",
                    _format_with_interval(validation.accuracy, validation.accuracy_interval),
                    _format_with_interval(
                        validation.balanced_accuracy, validation.balanced_accuracy_interval
                    ),
                    f"{validation.mean_confidence:.1%}",
                ]
            if name == "snphep2":
                for first, second in permutations(("train.csv", "test.csv")):
                    figures = _evaluate_split(
                        data_directory / name / first, data_directory / name / second, recipe
                    )
                    yield [name, f"`{recipe}`", f"{first} → {second}", *figures]


def _evaluate_split(training: Path, test: Path, recipe: str) -> list[str]:
    cells, _ = predict_table(cc.train(training, recipe, crops=True), read_table(test), crops=True)
    is_correct = cells["class"] == cells["truth"]
    figures = (
        is_correct.mean(),
        is_correct.groupby(cells["truth"]).mean().mean(),
        cells["confidence"].mean(),
    )
    return [f"{figure:.1%}" for figure in figures]


def _format_with_interval(value: float, interval: tuple[float, float]) -> str:
    return f"{value:.1%} ({100 * interval[0]:.0f}–{100 * interval[1]:.0f})"


def report_invariance(data_directory: Path) -> None:
    """Segment and classify every third test crop under each of `TRANSFORMS`."""
    model = cc.train(data_directory / "snphep2" / "train.csv", "hep2", crops=True)
    crops = [
        iio.imread(path)
        for path in read_table(data_directory / "snphep2" / "test.csv")["image"][::3]
    ]

    def classify(change: Callable[[Array], Array]) -> Array:
        return np.array([model.predict(change(crop), crops=True)["class"][0] for crop in crops])

    unchanged = classify(np.asarray)
    rows = (
        [name, f"{np.mean(classify(transform) == unchanged):.1%}"]
        for name, transform in TRANSFORMS.items()
    )
    print_table(["Change", f"Share of {len(crops)} cells that keep their class"], rows)


def report_papers(data_directory: Path) -> None:
    """Print the experiments in which our results differ from the papers'."""
    tau = experiments.sweep_tau(data_directory / "snphep2" / "cells.csv", crops=True)
    levels = experiments.compare_levels(data_directory / "i3a" / "cells.csv")
    centroblast = cc.reproduce(data_directory / "consep-crops" / "cells.csv", "centroblast").tables
    for title, table in (
        ("snphep2: accuracy at τ", tau),
        ("i3a: Dice of level", levels),
        ("consep-crops: accuracy of", centroblast["features"]),
        ("consep-crops: accuracy on", centroblast["holdout"][-1:]),
    ):
        figures = [f"{value:.3f}" for value in table.iloc[:, 1]]
        print_table([title, *map(str, table.iloc[:, 0])], [["", *figures]])


def report_neighbourhood(data_directory: Path) -> None:
    """Print the balanced accuracy on other fields, without and with the family."""
    rows = []
    for name in ("consep", "puma"):
        cells = _measure_annotated_cells(data_directory / name)
        features = cells.loc[:, "area":].drop(columns=["centroid-0", "centroid-1", "class", "fold"])
        for annotation_count, repeat_count in ((10, 10), (400, 2)):
            scores = [
                np.mean(
                    [
                        _score_folds(cells, columns, annotation_count, seed)
                        for seed in range(repeat_count)
                    ]
                )
                for columns in (features.filter(regex="^(?!neighbourhood)"), features)
            ]
            rows.append([name, annotation_count, *(f"{score:.1%}" for score in scores)])
    print_table(["Data", "Annotations per class", "Without", "With"], rows)


def _measure_annotated_cells(directory: Path) -> pd.DataFrame:
    tables = []
    for index, (name, rows) in enumerate(pd.read_csv(directory / "cells.csv").groupby("image")):
        image = iio.imread(directory / name)
        if "mask" in rows:
            labels = iio.imread(directory / rows["mask"].iloc[0])
        else:
            labels = cc.segment(image, "he")
            points = np.minimum(rows[["y", "x"]].to_numpy(), np.subtract(labels.shape, 1))
            rows = rows.assign(label=labels[*points.T]).drop_duplicates("label")
        table = cc.measure(image, labels, "he").merge(rows[["label", "class"]])
        tables.append(table.assign(fold=index % FIELD_FOLDS))
    return pd.concat(tables, ignore_index=True)


def _score_folds(
    cells: pd.DataFrame, features: pd.DataFrame, annotation_count: int, seed: int
) -> float:
    predicted = pd.Series("", cells.index)
    for fold, test in cells.groupby("fold"):
        candidates = cells[cells["fold"] != fold].sample(frac=1, random_state=seed)
        training = candidates.groupby("class").head(annotation_count)
        classifier = cc.CellClassifier().fit(features.loc[training.index], training["class"])
        predicted[test.index] = classifier.predict(features.loc[test.index])
    return (predicted == cells["class"]).groupby(cells["class"]).mean().mean()

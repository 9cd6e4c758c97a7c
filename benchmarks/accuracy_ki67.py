"""The Ki-67 index of each field, against that of its marked tumour nuclei."""

from pathlib import Path

import numpy as np
import pandas as pd
from accuracy_adaptation import MATCH_DISTANCE, read_points
from scipy.spatial import KDTree
from timing import print_table

import napari_cellclass as cc
from napari_cellclass.assays.ihc import Scores

ANNOTATION_COUNT = 30  # per class
FOLD_COUNT = 5


def report_index(data_directory: Path) -> None:
    points = read_points(data_directory / "bcdata")
    expected = 100 * (points["class"] == "positive").groupby(points["image"]).mean()
    images = {path: cc.read_image(path) for path in expected.index}
    labels = {path: cc.segment(image, "ihc") for path, image in images.items()}
    threshold_model = cc.load("ihc")
    cells = {path: threshold_model.predict(images[path], labels[path]) for path in images}
    errors = {"None": [_compute_index(cells[path]) - expected[path] for path in images]}
    trained_errors = errors[f"{ANNOTATION_COUNT} each of tumour and other cells"] = []
    for fold in range(FOLD_COUNT):
        test_paths = expected.index[fold::FOLD_COUNT]
        candidates = pd.concat(
            _label_tumour(cells[path], points[points["image"] == path]).assign(image=path)
            for path in expected.index.drop(test_paths)[:: FOLD_COUNT - 1]
        )
        annotations = candidates.groupby("class").sample(ANNOTATION_COUNT, random_state=fold)
        model = cc.train(annotations[["image", "y", "x", "class"]], "ihc")
        trained_errors += [
            _compute_index(model.predict(images[path], labels[path])) - expected[path]
            for path in test_paths
        ]
    rows = [
        [
            name,
            f"{np.mean(np.abs(values)):.1f}",
            f"{np.mean(values):+.1f}",
            f"{np.mean(np.abs(values) <= 10):.0%}",
        ]
        for name, values in errors.items()
    ]
    print_table(["Annotations", "Mean error", "Bias", "Fields within 10 points"], rows)


def _compute_index(cells: pd.DataFrame) -> float:
    scores = Scores.from_counts(cells["class"].value_counts().to_dict())
    return scores.positive_index.value if scores else 0.0


def _label_tumour(cells: pd.DataFrame, points: pd.DataFrame) -> pd.DataFrame:
    """Only tumour nuclei are marked, so an interior cell without a mark is taken for another."""
    distances, _ = KDTree(points[["y", "x"]]).query(cells[["y", "x"]])
    cells = cells.assign(**{"class": np.where(distances <= MATCH_DISTANCE, "tumour", "other")})
    return cells[~cells["on_border"]]

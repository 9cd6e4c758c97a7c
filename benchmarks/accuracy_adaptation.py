"""Detection against point labels, and the gain from adapting the segmenter."""

import time
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
from accuracy_outlines import RECIPES_BY_DATASET
from match_scores import compute_match_scores
from scipy.spatial import KDTree
from timing import format_duration, print_table

import napari_cellclass as cc
from napari_cellclass._utils.arrays import Mask
from napari_cellclass.features.cells import Cells

MATCH_DISTANCE = 12  # pixels from a point to a centroid


def report_points(data_directory: Path) -> None:
    rows = []
    for name in ("bcdata", "puma"):
        table = read_points(data_directory / name)
        f1, is_found = _score_points(table, "he")
        groups = table["class"] if name == "bcdata" else np.full(len(table), "all")
        recalls = pd.Series(is_found).groupby(groups).agg(["mean", "size"])
        summary = ", ".join(
            f"{group} {mean:.1%} of {size:,}" for group, mean, size in recalls.itertuples()
        )
        rows.append([name, f"{f1:.3f}", summary])
    print_table(["Data", "F1", "Nuclei found"], rows)


def report_adaptation(data_directory: Path) -> None:
    table = read_points(data_directory / "bcdata")
    is_training = table["image"].isin(sorted(set(table["image"]))[::5][:10])
    splits = [("bcdata", "he", table[is_training], table[~is_training])]
    for name, recipe in RECIPES_BY_DATASET.items():
        paths = sorted((data_directory / name / "images").iterdir())
        masks = [path.parents[1] / "masks" / path.name for path in paths]
        table = pd.DataFrame({"image": paths, "mask": masks})
        splits.append((name, recipe, table[::2], table[1::2]))
    rows = []
    for name, recipe, training, test in splits:
        start_time = time.perf_counter()
        adapted = cc.adapt_segmenter(training, recipe)
        duration = format_duration(time.perf_counter() - start_time)
        before, after = (f"{_score_table(test, candidate):.3f}" for candidate in (recipe, adapted))
        outcome = (
            f"{adapted.adaptation.nucleus_count:,} nuclei" if adapted.adaptation else "not applied"
        )
        rows.append([name, "PQ" if "mask" in test else "F1", before, after, outcome, duration])
    print_table(["Data", "Score", "Before", "After", "Learned from", "Time"], rows)


def read_points(directory: Path) -> pd.DataFrame:
    table = pd.read_csv(directory / "cells.csv")
    return table.assign(image=[directory / name for name in table["image"]])


def _score_table(table: pd.DataFrame, recipe: str | cc.Recipe) -> float:
    if "mask" not in table:
        return _score_points(table.reset_index(), recipe)[0]
    scores = [
        compute_match_scores(cc.segment(cc.read_image(image), recipe), iio.imread(mask)).pq
        for image, mask in table[["image", "mask"]].to_numpy()
    ]
    return float(np.mean(scores))


def _score_points(table: pd.DataFrame, recipe: str | cc.Recipe) -> tuple[float, Mask]:
    """Return the mean F1 over fields, and whether each point is the nearest to a centroid."""
    is_found, scores = np.zeros(len(table), bool), []
    for path, points in table.groupby("image"):
        centroids = Cells.from_labels(cc.segment(cc.read_image(path), recipe)).positions
        distances, nearest = KDTree(centroids).query(points[["y", "x"]])
        matches = pd.Series(nearest, points.index).iloc[distances.argsort()]
        matches = matches[np.sort(distances) <= MATCH_DISTANCE].drop_duplicates()
        is_found[matches.index] = True
        scores.append(2 * len(matches) / (len(points) + len(centroids)))
    return float(np.mean(scores)), is_found

"""Segmentation against ground truth: with default settings, and from a click."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
from match_scores import compute_match_scores
from napari.components import ViewerModel
from scipy import ndimage
from timing import print_table

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.segmentation.metrics import MATCH_IOU_THRESHOLD, compute_mask_scores

RECIPES_BY_DATASET = {
    "consep": "he",
    "monuseg": "he",
    "ihc": "he",
    "intestine": "cells",
    "dsb2018": "cells",
}
MARGIN = 24  # pixels ignored along the border of a crop, which truncates nuclei
CLICKS_PER_SET = 400
CLICK_OFFSET_STD = 0.25  # the standard deviation of a click around the centroid, in radii


def report_segmentation(data_directory: Path) -> None:
    rows, by_class = [], defaultdict(list)
    table = pd.read_csv(data_directory / "consep" / "cells.csv")
    classes = {(Path(i).name, n): c for i, n, c in table[["image", "label", "class"]].to_numpy()}
    for name, recipe in RECIPES_BY_DATASET.items():
        scores, pale = [], []
        for path, image, truth in _iter_fields(data_directory / name):
            predicted = cc.segment(cc.read_image(path), recipe)
            scores.append(compute_match_scores(predicted, truth))
            is_matched = _match_labels(predicted, truth)
            if recipe == "he":
                pale.extend(is_matched[_find_large_pale_labels(image, truth)])
            if name == "consep":
                for label in np.unique(truth)[1:]:
                    by_class[classes.get((path.name, label))].append(is_matched[label])
        figures = [f"{figure:.3f}" for figure in np.mean(scores, 0)]
        rows.append([name, f"`{recipe}`", len(scores), *figures, _format_rate(pale)])
    print_table(["Data", "Recipe", "Fields", "F1", "PQ", "Large pale nuclei found"], rows)
    by_class.pop(None, None)
    print_table(
        ["Class in consep", "Found"], [[c, _format_rate(by_class[c])] for c in sorted(by_class)]
    )


def report_volumes(data_directory: Path) -> None:
    scores, depth_ratios = [], []
    for path, _, truth in _iter_fields(data_directory / "bbbc050"):
        predicted = cc.segment(cc.read_image(path), "cells")
        scores.append(compute_match_scores(predicted, truth))
        predicted_depth, true_depth = (
            np.median([box[0].stop - box[0].start for box in ndimage.find_objects(labels) if box])
            for labels in (predicted, truth)
        )
        depth_ratios.append(predicted_depth / true_depth)
    figures = [f"{figure:.2f}" for figure in (*np.mean(scores, 0), np.median(depth_ratios))]
    print_table(
        ["Data", "Stacks", "F1", "PQ", "Depth over the labels' depth"],
        [["bbbc050", len(scores), *figures]],
    )


def report_crop_consistency(data_directory: Path) -> None:
    """Compare the segmentation of a crop with that of the full field."""
    rows, rng = [], np.random.default_rng(0)
    for name in ("consep", "monuseg", "intestine"):
        scores = []
        for _, image, _ in _iter_fields(data_directory / name):
            full_labels, crop_size = (
                cc.segment(image, RECIPES_BY_DATASET[name]),
                3 * min(image.shape[:2]) // 4,
            )
            crop_slices = [
                np.s_[y : y + crop_size, x : x + crop_size]
                for y, x in ((64, 64), rng.integers(64, size=2))
            ]
            inner = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
            crop_labels = (
                cc.segment(image[part], RECIPES_BY_DATASET[name])[inner] for part in crop_slices
            )
            scores.append(
                [
                    compute_match_scores(a, full_labels[p][inner]).f1
                    for a, p in zip(crop_labels, crop_slices, strict=True)
                ]
            )
        rows.append([name, *(f"{figure:.3f}" for figure in np.mean(scores, 0))])
    print_table(["Data", "F1, cut at a multiple of 64 pixels", "F1, cut anywhere"], rows)


def report_click_editing(data_directory: Path) -> None:
    """Remove a nucleus from the true labels, click it, and score the restored label."""
    rows, rng = [], np.random.default_rng(0)
    for name, recipe in RECIPES_BY_DATASET.items():
        fields, hits = list(_iter_fields(data_directory / name)), []
        sampling_rate = CLICKS_PER_SET / sum(len(np.unique(truth)) - 1 for *_, truth in fields)
        for _, image, truth in fields:
            viewer, labels = ViewerModel(), np.unique(truth)[1:]
            labels_layer = viewer.add_labels(truth.copy())
            cells = layers.use_cells(viewer, viewer.add_image(image), labels_layer, recipe)
            for label in labels[rng.random(len(labels)) < sampling_rate]:
                offsets = np.zeros(2), rng.normal(0, CLICK_OFFSET_STD, 2)
                layers.remove_cell(cells, label)
                hits.append(
                    [
                        _is_restored_by_click(viewer, cells, truth == label, offset)
                        for offset in offsets
                    ]
                )
                layers.undo(viewer)
        rows.append([name, *map(_format_rate, np.transpose(hits).tolist())])
    print_table(["Data", "Clicked in the middle", "Clicked near it"], rows)


def _is_restored_by_click(viewer: ViewerModel, cells: object, nucleus: Mask, offset: Array) -> bool:
    pixels = np.argwhere(nucleus)
    target = pixels.mean(0) + offset * np.sqrt(len(pixels) / np.pi)
    try:
        new = layers.add_cell(cells, pixels[np.square(pixels - target).sum(1).argmin()])
    except cc.CellClassError:
        return False
    overlap = compute_mask_scores(cells.data == new, nucleus).jaccard
    layers.undo(viewer)
    return overlap > MATCH_IOU_THRESHOLD


def _iter_fields(directory: Path) -> Iterator[tuple[Path, Array, Array]]:
    for path in sorted((directory / "images").iterdir()):
        yield path, iio.imread(path), iio.imread(directory / "masks" / path.name).astype(np.int32)


def _match_labels(predicted: Array, truth: Array) -> Mask:
    """Return for each true label whether a label of `predicted` matches it."""
    shared, base = (predicted > 0) & (truth > 0), int(predicted.max()) + 1
    pairs, intersection = np.unique(
        truth[shared].astype(int) * base + predicted[shared], return_counts=True
    )
    true, other = np.divmod(pairs, base)
    union = np.bincount(truth.ravel())[true] + np.bincount(predicted.ravel())[other] - intersection
    return np.isin(np.arange(truth.max() + 1), true[intersection / union > MATCH_IOU_THRESHOLD])


def _find_large_pale_labels(image: Array, truth: Array) -> Array:
    """Return the labels of at least 1.5 times the median area and the median brightness."""
    labels, areas = np.unique(truth[truth > 0], return_counts=True)
    brightness = ndimage.mean(image[..., :3].mean(-1), truth, labels)
    return labels[(areas >= 1.5 * np.median(areas)) & (brightness >= np.median(brightness))]


def _format_rate(hits: list[bool]) -> str:
    return f"{np.mean(hits):.1%} of {len(hits):,}" if hits else ""

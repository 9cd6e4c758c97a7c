"""The contract of the `Segmenter` protocol."""

import pickle
from typing import get_args

import numpy as np
import pytest
from builders import draw_field, make_mixed_grid
from match_scores import compute_match_scores

import napari_cellclass as cc
from napari_cellclass.recipes import SegmenterName
from napari_cellclass.segmentation.base import SEGMENTERS
from napari_cellclass.segmentation.metrics import compute_mask_scores

parametrize_segmenters = pytest.mark.parametrize("name", get_args(SegmenterName))


def draw_segmenter_input(segmenter, kinds):
    """Return synthetic nuclei in the input format of `segmenter`, and their labels."""
    grey, labels = draw_field(kinds)
    if segmenter is SEGMENTERS["membranes"]:
        grey = 255 - grey
    if segmenter.INPUT == "channel":
        return grey[None].astype(np.float32), labels
    stain = np.float32([0.9, 1.1, 0.5])[:, None, None] * grey
    return np.float32([240, 215, 235])[:, None, None] - stain, labels


@parametrize_segmenters
def test_tile_with_margin_matches_full_image(name):
    segmenter, recipe = SEGMENTERS[name], cc.Recipe(segmenter=name, otsu_levels=1)
    pixels, truth = draw_segmenter_input(segmenter, make_mixed_grid(0, (4, 20)))
    parameters = pickle.loads(pickle.dumps(segmenter.estimate_parameters(pixels, recipe, None)))
    full_labels = segmenter.segment_field(pixels, parameters, recipe)
    assert full_labels.dtype == np.int32 and np.unique(full_labels).tolist() == list(
        range(full_labels.max() + 1)
    )
    assert compute_match_scores(full_labels, truth).f1 == 1
    start = 192 // parameters.alignment * parameters.alignment
    tile_labels = segmenter.segment_field(
        np.ascontiguousarray(pixels[..., start:]), parameters, recipe
    )
    assert (
        compute_match_scores(
            tile_labels[:, parameters.margin :], full_labels[:, start + parameters.margin :]
        ).pq
        > 0.99
    )


@parametrize_segmenters
def test_segment_crop_returns_cell_mask(name):
    segmenter, recipe = SEGMENTERS[name], cc.Recipe(segmenter=name, otsu_levels=1)
    pixels, truth = draw_segmenter_input(segmenter, [["large"]])
    assert compute_mask_scores(segmenter.segment_crop(pixels, recipe), truth).dice > 0.8


@parametrize_segmenters
def test_segment_crop_returns_empty_mask_for_constant_crop(name):
    segmenter, recipe = SEGMENTERS[name], cc.Recipe(segmenter=name, otsu_levels=1)
    pixels, _ = draw_segmenter_input(segmenter, [["large"]])
    assert not segmenter.segment_crop(np.full_like(pixels, 200), recipe).any()

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from match_scores import compute_match_scores

from napari_cellclass.errors import CellClassError
from napari_cellclass.segmentation.metrics import compute_mask_scores

label_images = arrays(np.int64, (3, 4), elements=st.sampled_from([0, 3, 70_000, 2**62]))


def test_mask_scores_match_manual_calculation():
    predicted, truth = [[255, 255, 255, 0, 0]], [[0, 1, 7, 1, np.nan]]
    assert compute_mask_scores(predicted, truth) == pytest.approx((2 / 3, 2 / 4, 3 / 5))


def test_scores_are_one_only_if_both_images_are_empty():
    empty, full = np.zeros((2, 2), int), np.ones((2, 2), int)
    assert compute_mask_scores(empty, empty) == (1, 1, 1)
    assert compute_match_scores(empty, empty) == (1, 1)
    assert compute_mask_scores(empty, full) == (0, 0, 0)
    assert compute_match_scores(empty, full) == compute_match_scores(full, empty) == (0, 0)


def test_match_scores_require_iou_above_one_half():
    assert compute_match_scores([[1, 1, 0, 0]], [[1, 1, 1, 1]]) == (0, 0)
    assert compute_match_scores([[1, 1, 1, 0]], [[1, 1, 1, 1]]) == (1, 0.75)


@given(label_images, label_images, arrays(bool, (3, 4)))
def test_match_scores_equal_brute_force_comparison(truth, replacement, is_changed):
    predicted = np.where(is_changed, replacement, truth)
    predicted_masks, true_masks = (
        [image == i for i in np.unique(image) if i] for image in (predicted, truth)
    )
    ious = [
        (predicted_mask & true_mask).sum() / (predicted_mask | true_mask).sum()
        for predicted_mask in predicted_masks
        for true_mask in true_masks
    ]
    matched = [iou for iou in ious if iou > 0.5]
    mean_count = (len(predicted_masks) + len(true_masks)) / 2
    expected = (len(matched) / mean_count, sum(matched) / mean_count) if mean_count else (1, 1)
    assert compute_match_scores(predicted, truth) == pytest.approx(expected)


@pytest.mark.parametrize("compute_scores", [compute_mask_scores, compute_match_scores])
def test_scores_reject_different_shapes(compute_scores):
    with pytest.raises(CellClassError, match="same image"):
        compute_scores(np.ones((1, 4)), np.ones((4, 4)))

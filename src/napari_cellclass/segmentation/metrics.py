"""Metrics of the agreement between a segmentation and a reference."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError

# Above an IoU of 0.5, a cell matches at most one other, so there is no assignment problem.
MATCH_IOU_THRESHOLD = 0.5


class MaskScores(NamedTuple):
    """Agreement of two masks, pixel by pixel; each score is 0-1."""

    dice: float
    jaccard: float
    accuracy: float


def compute_mask_scores(predicted: ArrayLike, truth: ArrayLike) -> MaskScores:
    """Compare two masks by Dice's coefficient, the Jaccard index and pixel accuracy.

    Parameters
    ----------
    predicted, truth : arrays of one shape
        Masks or label images. Values above 0 are foreground; NaN is not.

    Returns
    -------
    MaskScores
        Two empty masks agree fully.

    Examples
    --------
    >>> compute_mask_scores([[1, 1, 1, 0]], [[1, 0, 0, 0]])
    MaskScores(dice=0.5, jaccard=0.3333333333333333, accuracy=0.5)
    """
    predicted, truth = validate_shapes(predicted, truth)
    predicted_mask, true_mask = predicted > 0, truth > 0
    intersection = int(np.count_nonzero(predicted_mask & true_mask))
    union = int(np.count_nonzero(predicted_mask | true_mask))
    if union == 0:
        return MaskScores(1.0, 1.0, 1.0)
    return MaskScores(
        2 * intersection / (intersection + union),
        intersection / union,
        1 - (union - intersection) / predicted.size,
    )


def match_labels(predicted: Array, truth: Array) -> tuple[Array, Array, Array]:
    """Return the predicted id, the true id and the intersection over union of each match."""
    overlap_mask = (predicted > 0) & (truth > 0)
    predicted_ids, predicted_areas = np.unique(predicted[predicted > 0], return_counts=True)
    true_ids, true_areas = np.unique(truth[truth > 0], return_counts=True)
    pairs, intersection = np.unique(
        np.searchsorted(predicted_ids, predicted[overlap_mask]) * len(true_ids)
        + np.searchsorted(true_ids, truth[overlap_mask]),
        return_counts=True,
    )
    predicted_rows, true_rows = np.divmod(pairs, max(len(true_ids), 1))
    ious = intersection / (predicted_areas[predicted_rows] + true_areas[true_rows] - intersection)
    is_match = ious > MATCH_IOU_THRESHOLD
    return predicted_ids[predicted_rows[is_match]], true_ids[true_rows[is_match]], ious[is_match]


def validate_shapes(predicted: ArrayLike, truth: ArrayLike) -> tuple[Array, Array]:
    predicted, truth = np.asarray(predicted), np.asarray(truth)
    if predicted.shape != truth.shape:
        raise CellClassError(
            f"The segmentation has shape {predicted.shape} and the reference {truth.shape}. "
            "Choose a reference that was drawn on the same image."
        )
    return predicted, truth

"""Cell-by-cell agreement of two label images, for the benchmarks, the tests and the training."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass.segmentation.metrics import match_labels, validate_shapes


class MatchScores(NamedTuple):
    """Agreement of two label images, cell by cell: F1 and panoptic quality, each 0-1."""

    f1: float
    pq: float


def compute_match_scores(predicted: ArrayLike, truth: ArrayLike) -> MatchScores:
    """Compare two label images; cells match at an intersection over union above 0.5.

    Parameters
    ----------
    predicted, truth : arrays of one shape
        Label images with any ids above 0. The ids of the two need not correspond.

    Returns
    -------
    MatchScores
        F1 is the match count divided by the mean cell count; panoptic quality [1]_ is F1 times
        the mean intersection over union of the matches. Two empty images agree fully.

    References
    ----------
    .. [1] Kirillov et al., "Panoptic segmentation", CVPR 2019.

    Examples
    --------
    >>> compute_match_scores([[7, 7, 7, 0, 0, 9]], [[1, 1, 1, 1, 2, 0]])
    MatchScores(f1=0.5, pq=0.375)
    """
    predicted, truth = validate_shapes(predicted, truth)
    mean_count = sum(len(np.unique(labels[labels > 0])) for labels in (predicted, truth)) / 2
    if mean_count == 0:
        return MatchScores(1.0, 1.0)
    *_, ious = match_labels(predicted, truth)
    return MatchScores(len(ious) / mean_count, float(ious.sum()) / mean_count)

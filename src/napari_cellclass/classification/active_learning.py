"""Active learning: the order in which a reader should annotate cells."""

import numpy as np

from napari_cellclass._utils.arrays import Float32, Float64, Int64
from napari_cellclass.classification.distances import compute_squared_distances

# Limits, in cells: two on the candidates, and one on those that are selected for diversity.
_MAX_UNCERTAIN_CANDIDATES = 200
_MAX_NOVEL_CANDIDATES = 20
_MAX_DIVERSE_CELLS = 48


def rank_by_informativeness(probabilities: Float64, novelty: Float64, z: Float32) -> Int64:
    """Return cell indices ordered by margin sampling, with the first selected for diversity.

    The cell with the smallest margin is always first. `z` holds the standardised features.
    """
    if not len(probabilities):
        return np.zeros(0, np.int64)
    second_highest, highest = np.partition(probabilities, -2, axis=1)[:, -2:].T
    uncertainty = 1 - (highest - second_highest)
    order = np.argsort(-uncertainty, kind="stable")
    uncertain, remaining = np.split(order, [_MAX_UNCERTAIN_CANDIDATES])
    candidates = np.r_[
        uncertain, remaining[np.argsort(-novelty[remaining], kind="stable")[:_MAX_NOVEL_CANDIDATES]]
    ]
    distances = compute_squared_distances(z[candidates], z[candidates])
    selected = [0]
    nearest_distances = distances[0]
    for _ in range(min(_MAX_DIVERSE_CELLS, len(candidates)) - 1):
        gains = np.maximum(nearest_distances - distances, 0) @ uncertainty[candidates]
        gains[selected] = -1
        selected.append(int(gains.argmax()))
        nearest_distances = np.minimum(nearest_distances, distances[selected[-1]])
    return np.concatenate([candidates[selected], order[~np.isin(order, candidates[selected])]])

"""The targets that the network and its adapted head are trained on, computed from labels."""

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32, Int64
from napari_cellclass._utils.jit import fast_kernel
from napari_cellclass.segmentation.network.models import DIRECTIONS, OUTPUT_STRIDE

# Neighbouring pixels have nearly the same rays, so this many samples per patch train the network
# as well as all pixels, at a lower cost.
RAY_ORIGIN_COUNT = 160


def compute_edge_distance(labels: Array) -> Float32:
    """Return each pixel's distance to the edge of its nucleus in `labels`; 0 in the background."""
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    labels = labels.astype(np.uint16, copy=False)
    interior = (cv2.dilate(labels, kernel) == cv2.erode(labels, kernel)) & (labels > 0)
    distance = cv2.distanceTransform(interior.view(np.uint8), cv2.DIST_L2, 5)
    return np.asarray((distance + np.float32(0.5)) * (labels > 0), np.float32)


def compute_relative_depth(labels: Array) -> Float32:
    """Return the edge distance on the network's grid, normalised to 1 in each nucleus."""
    distance = cv2.resize(
        compute_edge_distance(labels), None, fx=1 / OUTPUT_STRIDE, fy=1 / OUTPUT_STRIDE
    )
    grid_labels = labels[::OUTPUT_STRIDE, ::OUTPUT_STRIDE].ravel()
    max_distance = np.full(int(grid_labels.max()) + 1, 1.5, np.float32)
    np.maximum.at(max_distance, grid_labels, distance.ravel())
    max_distance[0] = np.inf
    return distance / max_distance[grid_labels].reshape(distance.shape)


def sample_rays(rng: Generator, labels: Array, depth: Float32) -> tuple[Int64, Float32]:
    """Sample grid points weighted by squared `depth`; return them and their rays (0 if unknown)."""
    cumulative_weights = np.cumsum(np.square(depth))
    if cumulative_weights[-1] == 0:
        return np.zeros(RAY_ORIGIN_COUNT, np.int64), np.zeros(
            (RAY_ORIGIN_COUNT, len(DIRECTIONS)), np.float32
        )
    quantiles = (np.arange(RAY_ORIGIN_COUNT) + rng.uniform(0.01, 0.99)) / RAY_ORIGIN_COUNT
    origins = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    rows, columns = np.divmod(origins, depth.shape[1])
    return origins, _cast_rays(labels, rows, columns, DIRECTIONS)


@fast_kernel
def _cast_rays(labels: Array, rows: Int64, columns: Int64, directions: Float32) -> Float32:
    height, width = labels.shape
    rays = np.zeros((len(rows), len(directions)), np.float32)
    for origin in range(len(rows)):
        top, left = OUTPUT_STRIDE * rows[origin], OUTPUT_STRIDE * columns[origin]
        for ray, (row_step, column_step) in enumerate(directions):
            length = 1.0
            while True:
                y, x = (
                    top + OUTPUT_STRIDE / 2 + length * row_step,
                    left + OUTPUT_STRIDE / 2 + length * column_step,
                )
                if not (0 <= y < height and 0 <= x < width):
                    break
                if labels[int(y), int(x)] != labels[top, left]:
                    rays[origin, ray] = max(length - 0.5, 1)
                    break
                length += 1
    return rays

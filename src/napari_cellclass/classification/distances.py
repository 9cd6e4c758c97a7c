"""Distances and similarities between rows of standardised features."""

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64


def compute_squared_distances(points: Float32, others: Float32) -> Float32:
    distances = points @ (-2 * others.T)
    distances += compute_squared_norms(points)[:, None]
    distances += compute_squared_norms(others)
    return np.asarray(np.maximum(distances, 0, out=distances))


def compute_squared_norms(points: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", points, points))


def compute_rbf_kernel(z: Float32, landmarks: Float32, gamma: Float64) -> Float32:
    """Return the RBF kernel exp(-Σ gamma (z - landmark)²), with one `gamma` per column."""
    column_indices = np.flatnonzero(gamma)
    scale = np.sqrt(gamma[column_indices]).astype(np.float32)
    distances = compute_squared_distances(
        z[:, column_indices] * scale, landmarks[:, column_indices] * scale
    )
    return np.asarray(np.exp(np.negative(distances, out=distances), out=distances))


def compute_damping_factors(z: Float32, strength: float) -> Float32:
    """Return a column of factors that scale each row of `z` towards a mean square of 1.

    A sharper or blurrier slide scales many features together, so the direction of a feature vector
    is more informative than its norm.
    """
    mean_square = compute_squared_norms(z)[:, None] / z.shape[1]
    return np.asarray((1 + strength * (mean_square - 1)) ** -0.5, np.float32)

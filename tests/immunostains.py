"""Synthetic haematoxylin and DAB fields, rendered by the Beer-Lambert law."""

import numpy as np

PITCH = 32
HAEMATOXYLIN, DAB = (0.65, 0.70, 0.29), (0.27, 0.57, 0.78)


def draw_dab_field(
    densities, *, compartment="nucleus", white=(250, 250, 250), vectors=(HAEMATOXYLIN, DAB), radii=8
):
    """Return the image and the labels of a grid of nuclei with these DAB optical `densities`."""
    densities = np.asarray(densities, float)
    ys, xs = np.indices(np.multiply(densities.shape, PITCH))
    rows, columns = ys // PITCH, xs // PITCH
    distances = np.hypot(ys % PITCH - PITCH / 2, xs % PITCH - PITCH / 2)
    is_nucleus = distances < np.broadcast_to(radii, densities.shape)[rows, columns]
    is_stained = {
        "nucleus": is_nucleus,
        "cytoplasm": ~is_nucleus,
        "membrane": (distances > 12) & (distances < 15),
    }[compartment]
    dab = densities[rows, columns] * is_stained
    haematoxylin = is_nucleus * np.where(dab > 0.15, 0.05, 0.5)
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    pixels = white * 10 ** -(np.dstack([haematoxylin, dab]) @ vectors)
    pixels = np.random.default_rng(0).normal(pixels, 1).clip(0, 255).round().astype(np.uint8)
    return pixels, (is_nucleus * (rows * densities.shape[1] + columns + 1)).astype(np.int32)

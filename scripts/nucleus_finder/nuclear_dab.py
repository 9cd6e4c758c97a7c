"""Nuclear immunostains such as Ki-67: DAB from faint to black, beside a pale counterstain."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.segmentation.network.targets import compute_edge_distance
from nucleus_finder.fields import Field, crop_random_window
from nucleus_finder.shapes import (
    COLUMNS,
    ROWS,
    blur_image,
    draw_spots,
    generate_noise,
    sample_log_uniform,
)
from nucleus_finder.tissue import sample_stain_vector

# Optical densities in red, green and blue; see `tissue.HAEMATOXYLIN`.
_COUNTERSTAIN = np.array([[0.85, 0.68, 0.35], [1.0, 0.55, 0.0]])
_DAB = np.array([[0.2, 0.5, 1.0], [0.45, 0.65, 0.78]])


def apply_nuclear_dab(rng: Generator, field: Field) -> Field:
    """Return a brightfield or fluorescence `field` restained with nuclear DAB and haematoxylin."""
    field = crop_random_window(rng, field)
    labels, scale = field.labels, field.diameter / 24
    if labels.all() or not labels.any():
        return replace(field, image=np.full((*labels.shape, 3), 245, np.uint8), labels=0 * labels)
    density = _compute_relative_density(field)
    nuclear_mask = blur_image(labels > 0, 0.7 * scale)
    # A counterstain shows little but the nuclei.
    density *= nuclear_mask + (1 - nuclear_mask) * sample_log_uniform(rng, 0.15, 0.9)
    nucleus_gains = np.r_[1, rng.lognormal(0, 0.25, labels.max())].astype(np.float32)
    haematoxylin = sample_log_uniform(rng, 0.12, 0.9) * density * nucleus_gains[labels]
    dab = _draw_nuclear_dab(rng, labels, density, scale)
    haematoxylin *= 1 - rng.uniform(0, 0.8) * np.minimum(dab, 1)
    # Non-specific staining: a wash over the cytoplasm, and granules that are not nuclei.
    dab += (
        rng.exponential(0.06)
        * np.maximum(1 + 0.6 * generate_noise(rng, 40 * scale), 0)
        * (0.5 + density * (1 - nuclear_mask))
    )
    dab += sample_log_uniform(rng, 0.2, 3) * draw_spots(
        rng, 1 - nuclear_mask, rng.uniform(20, 150) * scale, rng.uniform(0.7, 2.2) * scale
    )
    optical_density = haematoxylin[..., None] * sample_stain_vector(rng, _COUNTERSTAIN)
    optical_density += dab[..., None] * sample_stain_vector(rng, _DAB)
    transmittance = np.exp(-np.maximum(optical_density, 0) - rng.uniform(0.01, 0.1))
    transmittance = blur_image(transmittance, sample_log_uniform(rng, 0.4, 1.3) * scale)
    # Cameras subtract a black level, which clips strong DAB to a uniform black.
    black_level = max(rng.uniform(-0.08, 0.15), 0)
    transmittance = np.maximum(transmittance - black_level, 0) / (1 - black_level)
    return replace(field, image=cv2.convertScaleAbs(transmittance, alpha=255))


def _compute_relative_density(field: Field) -> Float32:
    """Return the stain density of `field`: 0 in the palest tissue, and 1 in the mean nucleus."""
    density = field.image.astype(np.float32)
    if density.ndim == 3:
        density = -np.log((density[..., 0] + density[..., 1] + 2) / 512)
    density -= np.percentile(density[::4, ::4], 3)
    return np.clip(density / max(float(density[field.labels > 0].mean()), 0.05), 0, 3)


def _draw_nuclear_dab(rng: Generator, labels: Array, density: Float32, scale: float) -> Float32:
    """Return the DAB density of a random subset of nuclei, each diffuse, granular or rimmed."""
    nucleus_count = int(labels.max())

    def map_label_values(values: Array) -> Float32:
        return np.r_[0, values].astype(np.float32)[labels]

    areas = np.bincount(labels.ravel())[1:]
    # Proliferating nuclei are the larger ones.
    positive_odds = sample_log_uniform(rng, 0.1, 3) * areas / np.median(areas[areas > 0])
    is_positive = rng.random(nucleus_count) < positive_odds / (1 + positive_odds)
    strengths = is_positive * sample_log_uniform(rng, 1, 5) * rng.lognormal(0, 0.9, nucleus_count)
    granularity = map_label_values(np.clip(rng.normal(0.35, 0.45, nucleus_count), 0, 0.92))
    distance = compute_edge_distance(labels)
    granules = np.maximum(generate_noise(rng, rng.uniform(1.8, 4.5) * scale) - 0.3, 0) * 1.6
    granules += 2 * draw_spots(
        rng, distance > 2, rng.uniform(8, 16) * scale, rng.uniform(1.3, 3) * scale
    )
    rim = np.exp(-np.square(distance / (rng.uniform(1.2, 3.5) * scale)))
    granules += map_label_values(np.maximum(rng.uniform(-1, 1.5, nucleus_count), 0)) * rim
    diffuse = (0.4 + 0.6 * density) * np.exp(0.3 * generate_noise(rng, rng.uniform(5, 16) * scale))
    dab = map_label_values(np.minimum(strengths, 9)) * (
        (1 - granularity) * diffuse + granularity * granules
    )
    # The precipitate has a ragged edge, and diffuses a little beyond the nucleus.
    warp_maps = [
        axis + rng.uniform(0.2, 1) * scale * generate_noise(rng, 6 * scale)
        for axis in (COLUMNS, ROWS)
    ]
    dab = cv2.remap(dab, *warp_maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    halo = blur_image(np.minimum(dab, 4), rng.uniform(1.2, 3.5) * scale)
    return dab + rng.uniform(0, 0.4) * halo * np.exp(0.6 * generate_noise(rng, 9 * scale))

"""White cells with lobed nuclei, in a blood film or in tissue. All lobes share one label."""

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array
from nucleus_finder.fields import Field
from nucleus_finder.shapes import (
    SHAPE,
    blur_image,
    generate_layout,
    generate_noise,
    sample_log_uniform,
)
from nucleus_finder.tissue import BLOOD, EOSIN, HAEMATOXYLIN, draw_section, sample_stain_vector

# The optical densities of red cells in a Romanowsky stain, from salmon to grey-violet.
_FILM_RED_CELLS = np.array([[0.3, 0.9, 0.8], [0.65, 0.9, 0.6]])


def draw_white_cells(rng: Generator, diameter: float) -> Field:
    """Draw white cells among red cells on glass, or between the nuclei of a section."""
    scale = diameter / 24
    if rng.random() < 0.5:
        optical_density = _draw_red_cells(rng, diameter)
        labels = np.zeros(SHAPE, np.uint16)
        density = np.full(SHAPE, sample_log_uniform(rng, 0.08, 0.5))
    else:
        section = draw_section(rng, diameter)
        optical_density = -np.log((section.image + np.float32(1)) / 256)
        labels = section.labels
        density = sample_log_uniform(rng, 0.5, 4) * (blur_image(labels > 0, diameter / 3) < 0.03)
    cells = generate_layout(
        rng, 1.1 * diameter, density + 1e-3, elongation=1.15, overlap=0, size_sigma=0.1, gap=0.35
    )
    lobes = np.zeros(SHAPE, np.uint8)
    for cell_label in range(1, cells.nucleus_count + 1):
        pixels = np.argwhere(cells.labels == cell_label)
        if len(pixels) > 20:
            radius = np.sqrt(len(pixels) / np.pi)
            _draw_lobes(rng, lobes, labels, pixels.mean(0)[::-1], radius)
    lobe_mask = blur_image(lobes, 0.7 * scale)
    cell_mask = np.clip(8 * blur_image(cells.mask, 2.5 * scale) - 0.8, 0, 1)
    cell_mask *= (labels == 0) | (cells.labels > 0)
    granules = np.exp(rng.uniform(0.05, 0.35) * generate_noise(rng, 2 * scale))
    cytoplasm = rng.uniform(0.15, 0.8) * sample_stain_vector(rng, EOSIN)
    cytoplasm += rng.uniform(0, 0.25) * sample_stain_vector(rng, HAEMATOXYLIN)
    optical_density += cell_mask[..., None] * (granules[..., None] * cytoplasm - optical_density)
    chromatin = lobe_mask * np.exp(rng.uniform(0.05, 0.25) * generate_noise(rng, 3.5 * scale))
    optical_density += (
        rng.uniform(0.8, 2) * chromatin[..., None] * sample_stain_vector(rng, HAEMATOXYLIN)
    )
    transmittance = blur_image(np.exp(-optical_density), rng.uniform(0.4, 0.8) * scale)
    return Field(cv2.convertScaleAbs(transmittance, alpha=250), labels, diameter)


def _draw_red_cells(rng: Generator, diameter: float) -> Array:
    """Return the optical density of a film of red cells with central pallor."""
    red_cells = generate_layout(
        rng,
        diameter * rng.uniform(0.65, 1),
        np.full(SHAPE, sample_log_uniform(rng, 0.7, 8)),
        elongation=1.15,
        overlap=rng.uniform(0, 0.25),
        size_sigma=0.07,
        contour_noise=0.02,
    )
    thickness = red_cells.mask * (1 - rng.uniform(0, 0.8) * np.square(red_cells.depth))
    thickness *= 1 + 0.5 * (red_cells.occluded_labels > 0)
    colour = sample_stain_vector(rng, _FILM_RED_CELLS if rng.random() < 0.7 else BLOOD)
    return rng.uniform(0.25, 0.8) * blur_image(thickness, 0.8)[..., None] * colour


def _draw_lobes(rng: Generator, lobes: Array, labels: Array, centre: Array, radius: float) -> None:
    """Draw connected lobes on an arc around (x, y) `centre`, and label their convex hull."""
    lobe_count = int(rng.integers(1, 6))
    lobe_radius = radius * (0.85 if lobe_count == 1 else rng.uniform(0.6, 0.78) / lobe_count**0.4)
    arc_step = rng.uniform(3, 4.8) / max(lobe_count - 1, 2)
    angles = rng.uniform(0, 2 * np.pi) + arc_step * np.arange(lobe_count)
    centres = centre + (radius - lobe_radius) * np.c_[np.cos(angles), np.sin(angles)]
    outlines = [
        cv2.ellipse2Poly(
            lobe_centre.round().astype(int).tolist(),
            (lobe_radius * rng.uniform(0.8, 1.25, 2)).round().astype(int).tolist(),
            int(rng.integers(180)),
            0,
            360,
            20,
        )
        for lobe_centre in centres
    ]
    for outline in outlines:
        cv2.fillConvexPoly(lobes, outline, 1)
    strand_width = int(rng.uniform(1, 1 + 1.5 * lobe_radius))
    cv2.polylines(lobes, [centres.round().astype(np.int32)], False, 1, strand_width)
    cv2.fillConvexPoly(labels, cv2.convexHull(np.concatenate(outlines)), int(labels.max()) + 1)

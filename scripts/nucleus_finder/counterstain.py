"""Synthetic fields with a nuclear counterstain, from sparse cultures to packed epithelium."""

import numpy as np
from numpy.random import Generator

from nucleus_finder.fields import Field
from nucleus_finder.microscope import simulate_acquisition
from nucleus_finder.shapes import (
    SHAPE,
    blur_image,
    draw_spots,
    generate_layout,
    generate_noise,
    generate_soft_mask,
    sample_log_uniform,
)


def draw_counterstain(rng: Generator, diameter: float) -> Field:
    """Draw nuclei that touch and overlap, over others that are out of focus."""
    scale = diameter / 24
    cellular_mask = generate_soft_mask(rng, 5 * diameter, rng.uniform(-1.8, 0.5))
    density = sample_log_uniform(rng, 0.7, 30) * cellular_mask + rng.uniform(0.01, 0.4)
    elongation = sample_log_uniform(rng, 1.1, 3.3)
    nuclei = generate_layout(
        rng,
        diameter,
        density,
        elongation=elongation,
        overlap=rng.uniform(0.03, 0.4),
        size_sigma=rng.uniform(0.08, 0.28),
        contour_noise=rng.uniform(0.015, 0.07),
    )
    nucleus_count = nuclei.nucleus_count
    texture = rng.uniform(0, 0.25) * generate_noise(rng, rng.uniform(1.3, 3) * scale)
    texture += rng.uniform(0, 0.22) * generate_noise(rng, rng.uniform(3.5, 8) * scale)
    stain = np.exp(texture + rng.uniform(0, 0.2) * generate_noise(rng, diameter))
    edge_profile = np.exp(-np.square(nuclei.distance / (scale * rng.uniform(1, 2.5))))
    stain *= 1 + rng.uniform(-0.55, 0.6) * edge_profile * np.clip(
        1 + 0.5 * generate_noise(rng, 9 * scale), 0, 1.6
    )
    stain *= 1 - rng.uniform(0, 0.5) * (1 - nuclei.depth) ** 2
    if rng.random() < 0.6:  # chromocentres
        chromocentres = draw_spots(
            rng, nuclei.mask, rng.uniform(5, 13) * scale, rng.uniform(1, 2.2) * scale
        )
        stain += sample_log_uniform(rng, 0.3, 2.2) * chromocentres
    if rng.random() < 0.4:  # nucleoli
        nucleoli = draw_spots(rng, nuclei.depth > 0.4, 12 * scale, rng.uniform(1.5, 3) * scale)
        stain *= 1 - rng.uniform(0.2, 0.7) * np.minimum(nucleoli, 1)
    intensity = stain * nuclei.map_label_values(
        rng.lognormal(0, rng.uniform(0.08, 0.42), nucleus_count)
    )
    intensity += rng.uniform(0, 0.5) * (nuclei.occluded_labels > 0) * stain
    intensity += (blur_image(intensity, 1.6 * scale) - intensity) * generate_soft_mask(
        rng, 35 * scale, rng.uniform(0, 2), 2
    )
    if rng.random() < 0.55:
        defocused_nuclei = generate_layout(
            rng, diameter, density / 3, elongation=elongation, overlap=0.2
        )
        defocused_signal = blur_image(
            defocused_nuclei.map_label_values(rng.uniform(0.3, 1, defocused_nuclei.nucleus_count)),
            rng.uniform(3, 7) * scale,
        )
        intensity += rng.uniform(0.1, 0.55) * defocused_signal * (1 - 0.5 * nuclei.mask)
    if rng.random() < 0.4:  # cytoplasm
        cytoplasm = np.exp(-nuclei.find_nearest_nuclei()[1] / (scale * rng.uniform(2, 10)))
        intensity += (
            sample_log_uniform(rng, 0.04, 0.3)
            * cytoplasm
            * np.exp(0.3 * generate_noise(rng, 4 * scale))
        )
    return simulate_acquisition(rng, intensity, nuclei.labels, diameter)


def draw_uniform_nuclei(rng: Generator, diameter: float) -> Field:
    """Draw uniform shapes, with or without noise: beads, saturated nuclei or a stained envelope."""
    nuclei = generate_layout(
        rng,
        diameter,
        np.full(SHAPE, sample_log_uniform(rng, 0.1, 3), np.float32),
        elongation=sample_log_uniform(rng, 1.01, 2),
        overlap=rng.uniform(0, 0.1),
        size_sigma=rng.uniform(0, 0.25),
        contour_noise=rng.uniform(0, 0.06),
    )
    intensity = nuclei.map_label_values(rng.lognormal(0, rng.uniform(0, 0.4), nuclei.nucleus_count))
    if rng.random() < 0.5:
        intensity *= np.where(
            nuclei.distance > diameter * rng.uniform(0.06, 0.14), rng.uniform(0.1, 0.7), 1
        )
    if rng.random() < 0.5:
        return simulate_acquisition(rng, intensity, nuclei.labels, diameter)
    return Field(intensity.astype(np.float32), nuclei.labels, diameter)


def draw_rectangles(rng: Generator, diameter: float) -> Field:
    """Draw uniform squares and short rectangles, as in users' synthetic test images."""
    pitch = round(diameter * rng.uniform(1.5, 3.5))
    labels = np.zeros(SHAPE, np.uint16)
    corners = np.ndindex(tuple(length // pitch for length in SHAPE))
    for label, corner in enumerate(corners, 1):
        size = (diameter * rng.uniform(0.7, 1.1, 2)).astype(int)
        top, left = np.multiply(corner, pitch) + rng.integers(2, pitch - size)
        labels[top : top + size[0], left : left + size[1]] = label
    intensity = rng.lognormal(0, rng.uniform(0, 0.3), label + 1).astype(np.float32)[labels] * (
        labels > 0
    )
    if rng.random() < 0.3:
        return simulate_acquisition(rng, intensity, labels, diameter)
    return Field(intensity, labels, diameter)

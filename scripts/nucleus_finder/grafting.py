"""Augmentation that inserts difficult synthetic nuclei, with exact labels, into real tissue."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from nucleus_finder.fields import Field, crop_random_window
from nucleus_finder.shapes import (
    blur_image,
    generate_layout,
    generate_soft_mask,
    sample_log_uniform,
)
from nucleus_finder.tissue import HAEMATOXYLIN, draw_chromatin, sample_stain_vector


def insert_synthetic_nuclei(rng: Generator, field: Field) -> Field:
    """Return `field` with synthetic nuclei drawn in the tissue between its real nuclei."""
    field = crop_random_window(rng, field)
    optical_density = -np.log((field.image + np.float32(1)) / 256)
    labels = field.labels
    mean_density = optical_density.mean(2)
    occupied_mask = blur_image(labels > 0, field.diameter / 4) > 0.08
    free_mask = ~occupied_mask & (blur_image(mean_density, 3) > 0.12)
    density = (
        sample_log_uniform(rng, 0.5, 10)
        * generate_soft_mask(rng, 100, rng.uniform(-1, 0.5))
        * free_mask
        + 1e-3
    )
    nuclei = generate_layout(
        rng,
        field.diameter,
        density,
        elongation=sample_log_uniform(rng, 1.2, 3.2),
        overlap=rng.uniform(0, 0.3),
        size_sigma=rng.uniform(0.15, 0.4),
        contour_noise=rng.uniform(0.03, 0.1),
    )
    if not nuclei.nucleus_count or not labels.any():
        return field
    nuclear_density = optical_density[labels > 0].mean(0)
    colour = (
        0.7 * nuclear_density
        + 0.3 * nuclear_density.mean() / 0.6 * sample_stain_vector(rng, HAEMATOXYLIN)
    ) * rng.uniform(0.7, 1.2)
    chromatin = draw_chromatin(rng, nuclei, field.diameter / 24)
    opacity = nuclei.mask * (labels == 0)
    chromatin *= opacity / max(chromatin[nuclei.labels > 0].mean(), 0.1)
    # Some cytoplasm lies above and below a nucleus, and shows through.
    cytoplasm_fraction = rng.uniform(0.1, 0.6)
    blur_sigma = rng.uniform(0.5, 1.1)
    optical_density *= 1 - (1 - cytoplasm_fraction) * blur_image(opacity, blur_sigma)[..., None]
    optical_density += (
        blur_image(chromatin, blur_sigma)[..., None] * (1 - 0.4 * cytoplasm_fraction) * colour
    )
    labels = np.where(opacity > 0, nuclei.labels + labels.max(), labels)
    return replace(
        field, image=cv2.convertScaleAbs(np.exp(-optical_density), alpha=255), labels=labels
    )

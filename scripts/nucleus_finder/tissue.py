"""Synthetic sections with crowded, overlapping and vesicular nuclei, in H&E or with DAB."""

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Float32
from napari_cellclass.segmentation.network.targets import compute_edge_distance
from nucleus_finder.fields import Field
from nucleus_finder.marks import OVERLAY_COLOURS, draw_ink_specks, draw_ink_stroke, draw_overlay
from nucleus_finder.shapes import (
    COLUMNS,
    ROWS,
    SHAPE,
    Layout,
    blur_image,
    draw_fibres,
    draw_spots,
    generate_layout,
    generate_noise,
    generate_soft_mask,
    sample_log_uniform,
)

# Optical densities in red, green and blue. A stain vector is interpolated between the two rows.
HAEMATOXYLIN = np.array([[0.80, 0.65, 0.30], [0.58, 0.88, 0.36]])
EOSIN = np.array([[0.05, 0.95, 0.25], [0.28, 0.88, 0.45]])
DAB = np.array([[0.27, 0.57, 0.85], [0.48, 0.62, 0.72]])
BLOOD = np.array([[0.05, 1.0, 0.75], [0.25, 1.0, 0.55]])


def sample_stain_vector(rng: Generator, stain_range: np.ndarray) -> Float32:
    return (stain_range[0] + rng.uniform(-0.1, 1.1) * (stain_range[1] - stain_range[0])).astype(
        np.float32
    )


def stain_uniformly(rng: Generator, labels: np.ndarray, diameter: float) -> Field:
    """Fill each nucleus of `labels` with uniform haematoxylin or DAB, on glass or eosin."""
    count = labels.max() + 1
    is_positive = rng.random((count, 1)) < rng.uniform(-0.3, 1)
    counterstain = rng.uniform(0.5, 2.6) * rng.lognormal(0, 0.15, (count, 1))
    counterstain *= np.where(is_positive, rng.random(), 1)
    dab = is_positive * np.exp(rng.uniform(np.log(0.4), np.log(3.5), (count, 1)))
    densities = counterstain * sample_stain_vector(rng, HAEMATOXYLIN)
    densities += dab * sample_stain_vector(rng, DAB)
    densities += rng.uniform(-0.1, 0.15, 3)
    densities[0] = rng.uniform(0, 0.15) + max(rng.uniform(-0.4, 0.4), 0) * sample_stain_vector(
        rng, EOSIN
    )
    return Field((255 * np.exp(-densities.clip(0))).astype(np.uint8)[labels], labels, diameter)


def draw_section(rng: Generator, diameter: float) -> Field:
    """Draw epithelium or lymphoid tissue among stroma, with vacuoles and blood."""
    scale = diameter / 24
    cellular_mask = generate_soft_mask(rng, 5 * diameter, rng.uniform(-1.5, 0.6))
    background_mask = generate_soft_mask(
        rng, rng.uniform(1.5, 6) * diameter, rng.uniform(0.7, 2.5), 10
    )
    density = (sample_log_uniform(rng, 0.4, 12) * cellular_mask + rng.uniform(0, 0.3)) * (
        1 - background_mask
    )
    nuclei = generate_layout(
        rng,
        diameter,
        density,
        elongation=sample_log_uniform(rng, 1.15, 3.2),
        overlap=rng.uniform(0, 0.3),
        size_sigma=rng.uniform(0.12, 0.4),
        contour_noise=rng.uniform(0.03, 0.1),
        spindle_mask=cellular_mask < 0.5,
    )
    nearest_label, nucleus_distance = nuclei.find_nearest_nuclei()
    nuclear_mask = nuclei.mask
    warp_maps = [
        axis + rng.uniform(0.5, 2.5) * scale * generate_noise(rng, 10 * scale)
        for axis in (COLUMNS, ROWS)
    ]
    nearest_label = cv2.remap(
        nearest_label, *warp_maps, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT
    )
    borders = np.exp(
        -np.square(compute_edge_distance(nearest_label) / (scale * rng.uniform(0.8, 2.5)))
    )
    borders *= (
        cellular_mask
        * np.clip(0.7 + 0.4 * generate_noise(rng, 12 * scale), 0, 2)
        * (1 - nuclear_mask)
    )

    cytoplasm = np.exp(
        rng.uniform(0.05, 0.3) * generate_noise(rng, rng.uniform(1.5, 4) * scale)
        + rng.uniform(0.05, 0.3) * generate_noise(rng, rng.uniform(5, 14) * scale)
        + rng.uniform(0, 0.3)
        * rng.standard_normal(nuclei.nucleus_count + 1, np.float32)[nearest_label]
        + rng.uniform(0, 0.25) * draw_fibres(rng, 3 * scale)
    )
    cytoplasm *= 1 + rng.uniform(-0.8, 0.8) * borders
    vacuoles = generate_soft_mask(
        rng, rng.uniform(5, 18) * scale, rng.uniform(0.5, 2.5), rng.uniform(1, 5)
    )
    halo = np.exp(-nucleus_distance / (scale * rng.uniform(1, 5))) * generate_soft_mask(
        rng, diameter, rng.uniform(0, 3)
    )
    stroma = np.clip(
        0.8 + rng.uniform(0.2, 0.6) * draw_fibres(rng, rng.uniform(2, 7) * scale), 0, 3
    )
    stroma *= 1 + 0.15 * generate_noise(rng, 2.5 * scale)
    tissue_mask = (
        (1 - background_mask) * (1 - 0.9 * vacuoles) * (1 - 0.8 * halo) * (1 - nuclear_mask)
    )
    cytoplasm = cytoplasm * cellular_mask * tissue_mask
    stroma = stroma * (1 - cellular_mask) * tissue_mask

    strength = sample_log_uniform(rng, 0.45, 1.7)
    chromatin = strength * draw_chromatin(rng, nuclei, scale)
    basophilia = strength * rng.uniform(0.05, 0.55)
    haematoxylin = chromatin + basophilia * (cytoplasm + rng.uniform(0, 0.6) * stroma)
    haematoxylin += strength * draw_spots(
        rng, tissue_mask, rng.uniform(15, 150) * scale, scale * rng.uniform(0.8, 2)
    )
    if rng.random() < 0.35:
        positive = nuclei.map_label_values(
            (rng.random(nuclei.nucleus_count) < rng.uniform(-0.6, 1))
            * rng.uniform(0.3, 1, nuclei.nucleus_count)
        )
        level = sample_log_uniform(rng, 0.1, 1.1)
        dab = level * rng.uniform(0, 3) * borders * (1 - background_mask)
        dab += level * (cytoplasm + rng.uniform(0, 0.6) * nuclear_mask * cellular_mask)
        dab *= np.exp(rng.uniform(0.1, 0.35) * generate_noise(rng, 2 * scale))
        dab += positive * (chromatin / strength + 0.3) * rng.uniform(0.6, 2)
        haematoxylin *= (1 - 0.7 * positive) * rng.uniform(0.5, 1) * (0.5 + 0.5 * nuclear_mask)
        optical_density = haematoxylin[..., None] * sample_stain_vector(
            rng, np.array([[0.85, 0.65, 0.3], [0.75, 0.7, 0.42]])
        )
        optical_density += dab[..., None] * sample_stain_vector(rng, DAB)
    else:
        eosin = rng.uniform(0.2, 1) * cytoplasm + rng.uniform(0.6, 1.3) * stroma
        if rng.random() < 0.25:  # weak haematoxylin under heavy eosin
            haematoxylin *= rng.uniform(0.35, 0.7)
            eosin = rng.uniform(0.7, 1.6) * (eosin + rng.uniform(0.4, 0.9) * nuclear_mask)
        else:
            eosin = sample_log_uniform(rng, 0.15, 1) * (
                eosin + rng.uniform(0.1, 0.7) * nuclear_mask
            )
        optical_density = haematoxylin[..., None] * sample_stain_vector(rng, HAEMATOXYLIN) + eosin[
            ..., None
        ] * sample_stain_vector(rng, EOSIN)
        if rng.random() < 0.5:
            optical_density += _draw_debris(rng, diameter, nucleus_distance)[
                ..., None
            ] * sample_stain_vector(rng, EOSIN)
        if rng.random() < 0.15:  # melanin and other pigment, which is not nuclear DAB
            pigment_mask = generate_soft_mask(rng, rng.uniform(0.6, 2) * diameter, 0.7, 2)
            pigment = draw_spots(
                rng, pigment_mask * (1 - nuclear_mask), rng.uniform(2, 6) * scale, 1.2 * scale
            )
            optical_density += (
                rng.uniform(0.4, 1.5) * pigment[..., None] * sample_stain_vector(rng, DAB)
            )
        if rng.random() < 0.35:
            vessels = (
                4 * generate_soft_mask(rng, 2 * diameter, 1.1) * (nucleus_distance > 5 * scale)
            )
            erythrocytes = generate_layout(
                rng, 0.7 * diameter, vessels + 1e-3, elongation=1.5, overlap=0.15
            )
            blood = (np.minimum(erythrocytes.distance / (2 * scale), 1) * (1 - nuclear_mask))[
                ..., None
            ]
            optical_density += blood * (
                rng.uniform(0.7, 1.8) * sample_stain_vector(rng, BLOOD) - 0.8 * optical_density
            )
    # Fat and vessels are holes with a thin wall, which must not be detected as vesicular nuclei.
    walls = 4 * vacuoles * (1 - vacuoles) * (1 - nuclear_mask) * max(rng.uniform(-1, 1.5), 0)
    optical_density *= (1 + walls)[..., None]
    transmittance = blur_image(
        np.exp(-np.maximum(optical_density, 0) - 0.04), rng.uniform(0.4, 1.0) * max(scale, 0.7)
    )
    return Field((255 * transmittance).astype(np.uint8), nuclei.labels, diameter)


def _draw_debris(rng: Generator, diameter: float, nucleus_distance: Float32) -> Float32:
    """Return the eosin density of nucleus-sized debris: dead cells and cross-sections of fibres."""
    density = (
        3 * generate_soft_mask(rng, 3 * diameter, 0.5) * (nucleus_distance > diameter / 4) + 1e-3
    )
    size = diameter * rng.uniform(0.4, 1.1)
    bodies = generate_layout(
        rng, size, density, elongation=2, overlap=0.1, size_sigma=0.35, contour_noise=0.1
    )
    return bodies.map_label_values(rng.uniform(0.2, 0.9, bodies.nucleus_count)) * (
        1 + 0.15 * generate_noise(rng, diameter / 7)
    )


def draw_chromatin(rng: Generator, nuclei: Layout, scale: float) -> Float32:
    """Return the stain density of `nuclei`, near 1 in dense nuclei.

    Vesicular nuclei have little stain outside the membrane, clumps and nucleoli.
    """
    nucleus_count = nuclei.nucleus_count
    areas = np.bincount(nuclei.labels.ravel())[1:] / (450 * scale**2)
    openness = (
        rng.uniform(-0.1, 0.9) + 0.3 * np.log(areas + 0.05) + rng.normal(0, 0.2, nucleus_count)
    )
    openness = nuclei.map_label_values(np.clip(openness, 0, 0.9))
    clumps = rng.uniform(0.1, 0.45) * generate_noise(rng, rng.uniform(1.5, 3) * scale)
    clumps += rng.uniform(0.05, 0.35) * generate_noise(rng, rng.uniform(3.5, 7) * scale)
    width = scale * rng.uniform(1, 2.4)
    rim = np.exp(-np.square(nuclei.distance / width))
    rim *= np.clip(1 + rng.uniform(0.2, 0.6) * generate_noise(rng, 7 * scale), 0, 2)
    nucleoli = draw_spots(
        rng, nuclei.depth > 0.35, rng.uniform(8, 22) * scale, rng.uniform(1.1, 2.8) * scale
    )
    stain_density = (1.15 - openness) * np.exp(clumps * (0.4 + openness))
    stain_density += (0.15 + openness) * (rng.uniform(0.2, 1.1) * rim + np.minimum(nucleoli, 1.1))
    stain_density *= nuclei.map_label_values(
        rng.lognormal(0, rng.uniform(0.05, 0.25), nucleus_count)
    )
    if nuclei.occluded_labels.any():
        stain_density += rng.uniform(0, 0.5) * (nuclei.occluded_labels > 0) * (1.15 - openness)
    # A nucleus that leaves the plane of the section fades out on one side.
    fading = blur_image(stain_density, 1.6 * scale) - stain_density
    return stain_density + fading * generate_soft_mask(rng, 30 * scale, rng.uniform(0.3, 2), 2)


def draw_slide_background(rng: Generator, diameter: float) -> Field:
    """Draw a field without nuclei: slide background with ink, text or noise of any scale."""
    noise_size = sample_log_uniform(rng, 1, 4)
    noise_amplitude = 80 ** (rng.random() ** 2)
    noise = np.dstack([generate_noise(rng, noise_size) for _ in range(3)])
    if rng.random() < 0.4:
        noise[:] = noise[..., :1]
    level = rng.uniform(255 - 30 - 1.5 * noise_amplitude, 255 - noise_amplitude) + rng.normal(
        0, 6, 3
    )
    if rng.random() < 0.25:  # plain eosin
        level *= np.array([0.95, 0.66, 0.83]) ** rng.uniform(0.4, 1.4)
    image = ((level + noise_amplitude * noise) / 255).astype(np.float32)
    labels = np.zeros(SHAPE, np.uint16)
    random_value = rng.random()
    if random_value < 0.3:
        draw_ink_stroke(rng, image, labels)
    elif random_value < 0.55:
        draw_ink_specks(rng, image, labels, diameter)
    elif random_value < 0.8:
        for _ in range(8):
            draw_overlay(rng, image, labels, OVERLAY_COLOURS)
    return Field(np.clip(255 * image, 0, 255).astype(np.uint8), labels, diameter)

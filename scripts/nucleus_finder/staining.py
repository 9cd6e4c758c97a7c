"""Brightfield augmentation that simulates other staining protocols and scanners."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.segmentation.network.targets import compute_edge_distance
from nucleus_finder.fields import Field
from nucleus_finder.marks import OVERLAY_COLOURS, draw_ink_specks, draw_ink_stroke, draw_overlay
from nucleus_finder.shapes import blur_image, generate_noise, sample_log_uniform
from nucleus_finder.tissue import DAB, EOSIN, HAEMATOXYLIN, sample_stain_vector

_OPTICAL_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)


def augment_stain(rng: Generator, field: Field) -> Field:
    """Return `field` with random stain colours, and sometimes lower nuclear contrast or DAB."""
    optical_density = cv2.LUT(field.image, _OPTICAL_DENSITY)
    sample = optical_density[::4, ::4].reshape(-1, 3)
    is_nuclear = field.labels[::4, ::4].ravel() > 0
    if is_nuclear.all() or not is_nuclear.any():
        return field
    # Many fields are dark and tinted, with no background: the palest tissue is the white point.
    white_point = np.percentile(sample, 0.5, axis=0) * rng.uniform(0.7, 1)
    sample = sample - white_point
    mean_density = np.maximum((sample[is_nuclear].mean(0) + sample[~is_nuclear].mean(0)) / 2, 0.03)
    haematoxylin_fraction = rng.uniform(0.45, 0.9)
    colour = haematoxylin_fraction * sample_stain_vector(rng, HAEMATOXYLIN) + (
        1 - haematoxylin_fraction
    ) * sample_stain_vector(rng, EOSIN)
    gain = (colour / colour.mean() * mean_density.mean() / mean_density) ** rng.uniform(0.7, 1)
    gain *= min(sample_log_uniform(rng, 0.45, 1.15) / max(sample[is_nuclear].mean(), 0.05), 3)
    optical_density = cv2.transform(optical_density, np.c_[np.diag(gain), -gain * white_point])
    size = field.labels.shape[::-1]
    nuclear_mask = blur_image(field.labels > 0, 0.8)
    grey_density = cv2.transform(optical_density, np.full((1, 3), 1 / 3))
    nuclear_density = (sample[is_nuclear].mean(0) * gain).astype(np.float32)

    def map_label_values(values: Array) -> Float32:
        return np.r_[0, values].astype(np.float32)[field.labels]

    def blend_colour(opacity: Array, colour: Array) -> None:
        optical_density[:] += opacity[..., None] * (
            grey_density[..., None] * (colour / colour.mean()) - optical_density
        )

    nucleus_count = int(field.labels.max())
    if rng.random() < 0.4:  # open chromatin: fade the interior, but not the membrane and clumps
        interior = np.clip((compute_edge_distance(field.labels) - 1.5) / 2.5, 0, 1)
        attenuation = map_label_values(rng.uniform(0, 0.65, nucleus_count)) * interior
        clumps = (
            (grey_density - blur_image(grey_density, 3))
            * rng.uniform(0.5, 2.5)
            / max(nuclear_density.mean(), 0.05)
        )
        optical_density *= (1 - attenuation * np.clip(1 - 2 * clumps, 0, 1.3))[..., None]
    random_value = rng.random()
    regions = np.clip(0.7 + 0.5 * cv2.resize(generate_noise(rng, 12, 64), size), 0, 1) * (
        1 - nuclear_mask
    )
    if random_value < 0.4:  # basophilic cytoplasm
        blend_colour(regions * rng.uniform(0.4, 1), nuclear_density)
        density_deficit = np.clip(
            nuclear_density.mean() / max((sample[~is_nuclear] * gain).mean(), 0.05) - 1, 0, 1.5
        )
        optical_density *= (1 + regions * float(density_deficit) * rng.uniform(0, 0.45))[..., None]
    elif random_value < 0.58:  # DAB, on a haematoxylin counterstain
        blend_colour(
            np.ones_like(nuclear_mask),
            sample_stain_vector(rng, np.array([[0.85, 0.65, 0.3], [0.75, 0.7, 0.45]])),
        )
        positive = blur_image(
            map_label_values(rng.random(nucleus_count) < rng.uniform(-0.5, 1)), 0.8
        )
        blend_colour(
            np.minimum(positive + regions * rng.uniform(0, 1.3), 1), sample_stain_vector(rng, DAB)
        )
        optical_density *= (rng.uniform(0.4, 0.9) + positive * rng.uniform(0, 0.8))[..., None]
        optical_density *= (1 + np.square(regions) * max(rng.uniform(-1, 2), 0))[..., None]
    elif random_value < 0.72:  # weak haematoxylin under heavy eosin
        optical_density *= rng.uniform(0.4, 0.8)
        tissue_mask = np.clip(blur_image(grey_density, 1.5) / rng.uniform(0.1, 0.3), 0, 1)
        optical_density += (
            rng.uniform(0.3, 1.1) * tissue_mask[..., None] * sample_stain_vector(rng, EOSIN)
        )
    if field.background_weight < 1:  # these datasets are also blurred
        optical_density += rng.uniform(0, 1.5) * (
            optical_density - blur_image(optical_density, rng.uniform(1, 2))
        )
    return replace(
        field, image=cv2.convertScaleAbs(cv2.exp(-np.maximum(optical_density, 0)), alpha=250)
    )


def simulate_scanner(rng: Generator, patch: Array, labels: Array) -> Float32:
    """Convert a uint8 `patch` to RGB in 0-1, with random colour, focus, noise and artefacts."""
    if rng.random() < 0.15:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))]
        patch = cv2.imdecode(cv2.imencode(".jpg", patch, quality)[1], cv2.IMREAD_COLOR)
    if rng.random() < 0.08:  # soft focus
        patch = cv2.GaussianBlur(patch, (0, 0), rng.uniform(1, 2.4))
    elif rng.random() < 0.24:  # scanned at a magnification as low as 10×, then enlarged
        reduced_size = int(len(patch) * rng.uniform(0.25, 0.75))
        downsampled = cv2.resize(patch, (reduced_size, reduced_size), interpolation=cv2.INTER_AREA)
        patch = cv2.resize(downsampled, patch.shape[:2], interpolation=cv2.INTER_CUBIC)
    saturation = sample_log_uniform(rng, 0.8, 1.4) if rng.random() < 0.99 else 0
    mixing_matrix = saturation * (np.eye(3) + rng.normal(0, 0.03, (3, 3))) + (1 - saturation) / 3
    log_white_point = rng.normal(0, 0.015, 3) - rng.exponential(0.03)
    optical_density = cv2.LUT(patch, _OPTICAL_DENSITY)
    image = cv2.exp(
        cv2.transform(
            optical_density,
            np.c_[-sample_log_uniform(rng, 0.7, 1.4) * mixing_matrix, log_white_point],
        )
    )
    if rng.random() < 0.6:
        sharpening = rng.uniform(-0.7, 1.6)
        blurred = blur_image(image, rng.uniform(0.7, 1.4))
        image = cv2.addWeighted(image, 1 + sharpening, blurred, -sharpening, 0)
    if rng.random() < 0.15:
        image += (
            sample_log_uniform(rng, 0.005, 0.04)
            * generate_noise(rng, rng.uniform(1, 2.5), len(image))
        )[..., None]
    random_value = rng.random()
    if random_value < 0.025:
        draw_overlay(rng, image, labels, OVERLAY_COLOURS)
    elif random_value < 0.045:
        draw_ink_stroke(rng, image, labels)
    elif random_value < 0.07:
        draw_ink_specks(rng, image, labels, 18)
    return np.clip(image, 0, 1, out=image)

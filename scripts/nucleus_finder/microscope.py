"""Simulation of a fluorescence microscope and its camera."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.segmentation.network.preprocessing import (
    compress_intensity,
    estimate_fluorescence_levels,
)
from nucleus_finder.fields import Field
from nucleus_finder.marks import draw_overlay
from nucleus_finder.shapes import FIELD_SIZE, SHAPE, blur_image, generate_noise, sample_log_uniform


def normalize_field(field: Field) -> Field:
    """Return `field` normalised to the intensity range that inference would estimate."""
    image = field.image.astype(np.float32)
    low, high = estimate_fluorescence_levels(image)
    return replace(field, image=(image - low) / np.float32(high - low))


def simulate_acquisition(rng: Generator, intensity: Array, labels: Array, diameter: float) -> Field:
    """Return a normalised field of `intensity` with blur, haze, uneven illumination and noise."""
    scale = diameter / 24
    intensity = blur_image(intensity, max(0.45, scale * sample_log_uniform(rng, 0.25, 1.3)))
    intensity += sample_log_uniform(rng, 0.02, 0.8) * blur_image(
        intensity, scale * sample_log_uniform(rng, 2.5, 14)
    )
    intensity /= max(float(np.percentile(intensity[::4, ::4], 99)), 0.05)
    intensity += sample_log_uniform(rng, 0.01, 0.5)
    intensity *= np.exp(rng.uniform(0, 0.2) * generate_noise(rng, 9 * diameter))
    noise = generate_noise(rng, rng.choice([1, 1, 1.5, 2])) * np.sqrt(
        np.maximum(intensity, 0) + 0.1
    )
    intensity += sample_log_uniform(rng, 0.004, 0.13) * noise
    if rng.random() < 0.2:
        intensity = np.minimum(intensity, np.percentile(intensity[::4, ::4], rng.uniform(88, 100)))
    return normalize_field(Field(intensity, labels, diameter))


def draw_dark_background(rng: Generator, diameter: float) -> Field:
    """Draw a field without cells: noise, uneven illumination, JPEG blocks and hot pixels."""
    image = generate_noise(rng, 1)
    if rng.random() < 0.5:
        image = blur_image(image, sample_log_uniform(rng, 0.5, 4))
        image = image / image.std() + sample_log_uniform(rng, 0.02, 2) * generate_noise(rng, 1)
    if rng.random() < 0.5:
        image += sample_log_uniform(rng, 0.3, 30) * generate_noise(rng, rng.uniform(100, 400))
    if rng.random() < 0.25:
        image = np.maximum(np.round(image * rng.uniform(0.3, 1.5)), rng.integers(-2, 1))
    elif rng.random() < 0.6:  # low-quality JPEG turns noise into blocking and ringing
        grey = np.clip(60 + sample_log_uniform(rng, 2, 10) * generate_noise(rng, 1), 0, 255).astype(
            np.uint8
        )
        encoded = cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(10, 45))])
        image = cv2.imdecode(encoded[1], cv2.IMREAD_GRAYSCALE).astype(np.float32)
        diameter = sample_log_uniform(rng, 7, 40)  # scale estimation evaluates them at every zoom
    if rng.random() < 0.3:
        image[tuple(rng.integers(FIELD_SIZE, size=(2, 20)))] += rng.uniform(5, 60, 20)
    return normalize_field(Field(image, np.zeros(SHAPE, np.uint16), diameter))


def augment_fluorescence(rng: Generator, patch: Float32, labels: Array) -> Float32:
    """Return network input for a normalised `patch`, with random gain, focus, noise and text."""
    patch_size = len(patch)
    if rng.random() < 0.1:
        patch = _add_bright_outliers(rng, patch, labels)
    if rng.random() < 0.3:
        patch = np.sign(patch) * np.abs(patch) ** sample_log_uniform(rng, 0.7, 1.5)
    if rng.random() < 0.15:  # acquired at a lower magnification, then enlarged
        downsampled = cv2.resize(patch, (int(patch_size * rng.uniform(0.45, 0.75)),) * 2)
        patch = cv2.resize(downsampled, (patch_size, patch_size), interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.3:
        sharpening = rng.uniform(-1, 1)
        patch = cv2.addWeighted(patch, 1 + sharpening, blur_image(patch, 1.2), -sharpening, 0)
    if rng.random() < 0.3:
        patch = patch + sample_log_uniform(rng, 0.005, 0.07) * generate_noise(
            rng, rng.uniform(1, 2), patch_size
        )
    if rng.random() < 0.25:
        patch = patch + sample_log_uniform(rng, 0.02, 0.25) * (
            1 + 0.4 * generate_noise(rng, 90, patch_size)
        )
    patch = patch * float(rng.lognormal(0, 0.4)) + rng.normal(0, 0.015)
    # Text causes false positives mostly in patches without cells.
    if rng.random() < (0.04 if labels.any() else 0.2):
        draw_overlay(
            rng, patch, labels, np.array([-rng.uniform(0, 0.3), sample_log_uniform(rng, 0.5, 10)])
        )
    return compress_intensity(patch)[..., None]


def _add_bright_outliers(rng: Generator, patch: Float32, labels: Array) -> Float32:
    """Return `patch` with a few far brighter nuclei, or with an unlabelled, saturated fibre."""
    if labels.any() and rng.random() < 0.6:
        mask = np.isin(labels, rng.choice(labels[labels > 0], rng.integers(1, 4)))
        signal = sample_log_uniform(rng, 2, 30) * np.maximum(patch, 0.2) * blur_image(mask, 0.5)
    else:
        # A quadratic curve through three random points.
        control_points = rng.uniform(-40, len(patch) + 40, (3, 2))
        curve = np.vander(np.linspace(0, 2, 30), 3) @ np.polyfit([0, 1, 2], control_points, 2)
        mask = np.zeros(labels.shape, np.uint8)
        cv2.polylines(mask, [curve.astype(np.int32)], False, 1, int(rng.integers(2, 13)))
        is_covered = np.bincount(labels.ravel(), mask.ravel()) > 0.5 * np.bincount(labels.ravel())
        labels[is_covered[labels]] = 0
        signal = sample_log_uniform(rng, 3, 100) * blur_image(mask, rng.uniform(0.4, 1.5))
    halo = sample_log_uniform(rng, 0.003, 0.08) * blur_image(signal, rng.uniform(1.5, 5))
    return patch + signal + halo

"""Image artefacts that are not part of the specimen: ink, scale bars, text and blank areas."""

import string

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from nucleus_finder.shapes import blur_image, generate_noise, sample_log_uniform

OVERLAY_COLOURS = np.array([[0] * 3, [1] * 3, [0.02] * 3, [0.95] * 3], np.float32)
# RGB transmittance of black, green, blue and red pen ink.
_INK_COLOURS = np.array([[0.1, 0.1, 0.12], [0.1, 0.5, 0.35], [0.1, 0.3, 0.75], [0.8, 0.12, 0.15]])


def draw_overlay(rng: Generator, image: Float32, labels: Array, colours: Array) -> None:
    """Draw a blank area, or a scale bar with text, on `image`; clear the covered `labels`."""
    patch_size = len(labels)
    box_colour, text_colour = rng.permutation(colours)[:2]
    x, y = (int(value) for value in rng.integers(-10, patch_size - 20, 2))
    box_mask, text_mask = np.zeros((2, patch_size, patch_size), np.uint8)
    if rng.random() < 0.3:
        box_mask[max(y, 0) :, : rng.integers(20, 2 * patch_size)] = 255
        box_mask = np.rot90(box_mask, rng.integers(4))
    else:
        height = sample_log_uniform(rng, 3, 45)
        is_boxed = rng.random() < 0.4
        bottom = y + int(height * (1.4 if is_boxed else rng.uniform(0.1, 0.7)))
        cv2.rectangle(box_mask, (x, y), (x + int(height * rng.uniform(3, 10)), bottom), 255, -1)
        caption = f"{rng.choice([5, 10, 20, 50, 100, 200, 500])} um"
        if rng.random() < 0.4:
            caption = "".join(rng.choice(list(string.ascii_letters + string.digits), 7))
        corner = (x + int(height / 2), y + int(height * (1.1 if is_boxed else -0.3)))
        thickness = int(rng.integers(1, 2 + height // 9))
        cv2.putText(
            text_mask,
            caption,
            corner,
            int(rng.integers(4)),
            height / 24,
            255,
            thickness,
            cv2.LINE_AA,
        )
        if not is_boxed:
            text_colour = box_colour
        if rng.random() < 0.5:  # some programs do not anti-alias text
            text_mask[:] = 255 * (text_mask > 127)
    for mask, colour in ((box_mask, box_colour), (text_mask, text_colour)):
        opacity = mask.astype(np.float32) / 255
        image += (opacity[..., None] if image.ndim == 3 else opacity) * (colour - image)
    labels[box_mask > 0] = 0


def draw_ink_stroke(rng: Generator, image: Float32, labels: Array) -> None:
    """Draw an irregular pen stroke on a brightfield `image`; clear the occluded `labels`."""
    patch_size = len(labels)
    edge = generate_noise(rng, sample_log_uniform(rng, 30, 150), patch_size) + rng.uniform(
        -0.7, 0.7
    )
    if rng.random() < 0.4:  # at low magnification, both edges of the stroke are visible
        edge = sample_log_uniform(rng, 0.04, 0.6) - np.abs(
            generate_noise(rng, patch_size, patch_size)
        )
        edge *= 3
    edge += rng.uniform(0, 0.3) * generate_noise(rng, sample_log_uniform(rng, 3, 14), patch_size)
    opacity = blur_image(edge > 0, rng.uniform(0.6, 3.5))
    ink_texture = np.exp(
        rng.uniform(0, 0.4) * generate_noise(rng, sample_log_uniform(rng, 2, 20), patch_size)
    )
    ink = np.clip(rng.choice(_INK_COLOURS) + rng.normal(0, 0.06, 3), 0.02, 0.95).astype(np.float32)
    image += opacity[..., None] * (ink ** ink_texture[..., None] - image)
    is_occluded = np.bincount(labels.ravel(), opacity.ravel()) > 0.6 * np.bincount(labels.ravel())
    labels[is_occluded[labels]] = 0


def draw_ink_specks(rng: Generator, image: Float32, labels: Array, diameter: float) -> None:
    """Draw ink specks of about `diameter` on `image`, where `labels` is background."""
    for _ in range(int(rng.uniform(1, 4) * (len(labels) / (6 * diameter)) ** 2) + 1):
        speck_mask = np.zeros(labels.shape, np.uint8)
        size = diameter * sample_log_uniform(rng, 0.5, 1.6)
        axes = size, size * rng.choice([1, rng.uniform(0.6, 1)])
        cv2.ellipse(speck_mask, (rng.uniform(0, len(labels), 2), axes, rng.uniform(0, 180)), 1, -1)
        if not labels[speck_mask > 0].any():
            ink = np.clip(rng.choice(_INK_COLOURS) + rng.normal(0, 0.05, 3), 0, 0.95)
            ink = ink if rng.random() < 0.7 else np.full(3, rng.uniform(0, 0.2))
            image += blur_image(speck_mask, rng.uniform(0.2, 1.5))[..., None] * (
                ink.astype(np.float32) - image
            )

"""Batches of augmented patches, cropped from pools of fields that are refreshed during training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32, Int64
from napari_cellclass.segmentation.network.targets import compute_relative_depth, sample_rays
from nucleus_finder.fields import Field
from nucleus_finder.shapes import sample_log_uniform

PATCH_SIZE = 128  # pixels
BATCH_SIZE = 12
# Generating a field costs as much as training on several patches, so it is reused for about
# this many patches.
_PATCHES_PER_FIELD = 30
_POOL_SIZE = 700  # fields that a worker caches over all sources


@dataclass(frozen=True)
class Source:
    """A field generator, its sampling weight, and the range of nucleus diameters in its patches.

    With `as_background`, nuclei are scaled far too large or small and are labelled as background.
    The network then detects no cells in chromatin, glands and colonies, so scale estimation can
    identify the correct zoom.
    """

    sampling_weight: float
    generate_field: Callable[[Generator], Field]
    diameter_range: tuple[float, float]
    as_background: bool = False


class Batch(NamedTuple):
    images: Float32
    depth: Float32
    loss_weight: Float32
    origins: Int64
    rays: Float32


Augmentation = Callable[[Generator, Array, Array], Float32]


def generate_batches(
    rng: Generator, sources: list[Source], augment_patch: Augmentation
) -> Iterator[Batch]:
    """Yield batches indefinitely. `augment_patch` converts a patch to (H, W, C) network input."""
    probabilities = np.array([source.sampling_weight for source in sources])
    probabilities /= probabilities.sum()
    pools: list[list[Field]] = [[] for _ in sources]
    while True:
        samples = []
        for index in rng.choice(len(sources), BATCH_SIZE, p=probabilities):
            source, pool = sources[index], pools[index]
            if len(pool) < _POOL_SIZE * probabilities[index]:
                pool.append(source.generate_field(rng))
            elif rng.random() < 1 / _PATCHES_PER_FIELD:
                pool[rng.integers(len(pool))] = source.generate_field(rng)
            field = pool[rng.integers(len(pool))]
            patch, labels = _crop_random_patch(
                rng, field, sample_log_uniform(rng, *source.diameter_range)
            )
            if source.as_background:
                labels[:] = 0
            image = augment_patch(rng, patch, labels)
            depth = compute_relative_depth(labels)
            # Background adjacent to a label is certain, even if other nuclei are unlabelled.
            near_label = cv2.dilate(depth, np.ones((3, 3), np.uint8)) > 0
            loss_weight = np.where(near_label, np.float32(1), np.float32(field.background_weight))
            samples.append((image, depth, loss_weight, *sample_rays(rng, labels, depth)))
        yield Batch(*map(np.stack, zip(*samples, strict=True)))


def _crop_random_patch(rng: Generator, field: Field, diameter: float) -> tuple[Array, Array]:
    """Crop a random patch, rotated, mirrored, stretched and scaled to nuclei of `diameter`."""
    scale = field.diameter / diameter
    if scale > 2.2:
        field = field.downsample_to_diameter(1.5 * diameter)
        scale = 1.5
    stretch = np.exp(rng.normal(0, 0.13))
    rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)[:, :2]
    shear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
    matrix = rotation @ np.diag([stretch, rng.choice([-1, 1]) / stretch]) @ shear
    size = np.array(field.labels.shape[::-1])
    margin = np.minimum(0.55 * PATCH_SIZE * scale, size / 2)
    # Use whichever of two positions has more foreground, since many fields are mostly empty.
    centres = rng.uniform(margin, size - margin + 1e-6, (2, 2))
    half_size = int(PATCH_SIZE * scale / 2)
    foreground_counts = [
        np.count_nonzero(
            field.labels[
                max(y - half_size, 0) : y + half_size : 4, max(x - half_size, 0) : x + half_size : 4
            ]
        )
        for x, y in centres.astype(int)
    ]
    affine = np.c_[
        matrix, centres[np.argmax(foreground_counts)] - matrix @ [PATCH_SIZE / 2, PATCH_SIZE / 2]
    ]

    def warp_image(image: Array, interpolation: int) -> Array:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            image, affine, (PATCH_SIZE, PATCH_SIZE), None, flags, cv2.BORDER_REFLECT
        )

    return warp_image(field.image, cv2.INTER_LINEAR), warp_image(field.labels, cv2.INTER_NEAREST)

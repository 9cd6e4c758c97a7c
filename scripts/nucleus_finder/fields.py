"""Labelled fields of view, and the reader for the public datasets."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array
from nucleus_finder.shapes import FIELD_SIZE

# In these datasets many indistinct nuclei are unlabelled, so background has a lower loss weight.
BACKGROUND_WEIGHTS = {"nuinsseg": 0.4, "kromp": 0.6}
_HELD_OUT_MODULUS = 12  # about one image in this many is held out


@dataclass(frozen=True)
class Field:
    """An image, (H, W, 3) or (H, W), with its nucleus labels and their median diameter."""

    image: Array
    labels: Array
    diameter: float
    background_weight: float = 1.0

    def downsample_to_diameter(self, diameter: float) -> Field:
        """Return the field, downsampled if its median nucleus diameter exceeds `diameter`."""
        if self.diameter <= diameter:
            return self
        size = [
            max(1, round(length * diameter / self.diameter)) for length in self.labels.shape[::-1]
        ]
        return replace(
            self,
            image=cv2.resize(self.image, size, interpolation=cv2.INTER_AREA),
            labels=cv2.resize(self.labels, size, interpolation=cv2.INTER_NEAREST_EXACT),
            diameter=diameter,
        )


def read_dataset(
    data_directory: Path, dataset_name: str, *, colour: bool, held_out: bool = False
) -> list[Field]:
    """Read the training split of `dataset_name`, or with `held_out` its validation split."""
    fields = []
    for path in sorted((data_directory / "training" / dataset_name / "images").iterdir()):
        if (zlib.crc32(path.stem.encode()) % _HELD_OUT_MODULUS == 0) != held_out:
            continue
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB if colour else cv2.IMREAD_ANYDEPTH)
        mask_path = path.parents[1] / "masks" / f"{path.stem}.png"
        labels = cv2.imread(str(mask_path), cv2.IMREAD_UNCHANGED).astype(np.uint16)
        areas = np.unique(labels[labels > 0], return_counts=True)[1]
        if len(areas):
            diameter = 2 * np.sqrt(np.median(areas) / np.pi)
            fields.append(
                Field(image, labels, float(diameter), BACKGROUND_WEIGHTS.get(dataset_name, 1.0))
            )
    return fields


def crop_random_window(rng: Generator, field: Field) -> Field:
    """Return a random window of `field` of the synthetic fields' size, padded by reflection."""
    top, left = (rng.integers(max(length - FIELD_SIZE, 0) + 1) for length in field.labels.shape)

    def crop_and_pad(image: Array) -> Array:
        image = image[top : top + FIELD_SIZE, left : left + FIELD_SIZE]
        bottom_padding = FIELD_SIZE - image.shape[0]
        right_padding = FIELD_SIZE - image.shape[1]
        return cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_REFLECT)

    return replace(field, image=crop_and_pad(field.image), labels=crop_and_pad(field.labels))

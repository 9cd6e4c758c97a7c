"""Synthetic volumes of nuclei, and synthetic fields with a perinuclear marker."""

import numpy as np
import tifffile
from scipy import ndimage

SPACING = {"PhysicalSizeZ": 1.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}


def make_nuclei_volume(seed=0, shape=(2, 4, 4), pitch=(16, 36, 36)):
    """Return 16-bit voxels, labels, and the class of each label, for ellipsoids on a grid.

    The classes "tall" and "flat" have equal width. Voxels are 1 × 0.5 × 0.5 µm.
    """
    rng = np.random.default_rng(seed)
    labels = np.zeros(np.multiply(shape, pitch), np.int32)
    classes = {}
    grid = np.indices(pitch) - (np.array(pitch)[:, None, None, None] - 1) / 2
    for label, grid_index in enumerate(np.ndindex(shape), 1):
        kind = classes[label] = "tall" if (label + grid_index[1]) % 2 else "flat"
        radii = np.array([6 if kind == "tall" else 3.5, 10, 10]) * rng.uniform(0.92, 1.08, 3)
        offsets = grid - rng.uniform(-1, 1, (3, 1, 1, 1)) * np.reshape([0.5, 4, 4], (3, 1, 1, 1))
        inside = np.square(offsets / radii[:, None, None, None]).sum(axis=0) < 1
        block = (
            slice(index * size, (index + 1) * size)
            for index, size in zip(grid_index, pitch, strict=True)
        )
        labels[*block] = label * inside
    levels = np.r_[0, rng.uniform(800, 1100, len(classes))]
    signal = ndimage.gaussian_filter(levels[labels], (0.5, 0.8, 0.8))
    return rng.poisson(signal + 100).astype(np.uint16), labels, classes


def save_stack(path, voxels, axes="ZYX", **spacing):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": axes, **(spacing or SPACING)}
    tifffile.imwrite(path, voxels, ome=True, photometric="minisblack", metadata=metadata)
    return path


def make_marker_field(kind, seed=0, grid_size=14, pitch=42):
    """Return two channels, labels and classes for varied nuclei, half of which have a marker.

    A "ring" marker is 3 to 6 pixels outside the nucleus. A "moving" marker is in the nucleus or
    around it, at a level that varies fourfold between cells.
    """
    rng = np.random.default_rng(seed)
    labels = np.zeros((grid_size * pitch,) * 2, np.int32)
    ys, xs = np.indices(labels.shape)
    for label, grid_index in enumerate(np.ndindex(grid_size, grid_size), 1):
        y, x = (np.array(grid_index) + 0.5) * pitch + rng.uniform(-4, 4, 2)
        labels[np.hypot((ys - y) / rng.uniform(7, 12), (xs - x) / rng.uniform(7, 12)) < 1] = label
    distance, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
    nearest_label = labels[*nearest]
    label_count = grid_size * grid_size + 1
    is_on = rng.random(label_count) < 0.5
    level = 60 * 4 ** rng.random(label_count)
    if kind == "ring":
        marker = (is_on * level)[nearest_label] * (distance >= 3) * (distance <= 6)
        marker += rng.uniform(0, 120, label_count)[labels] * (labels > 0)
    else:
        nuclear_gain = np.where(is_on, 1.0, 0.4) * rng.uniform(0.85, 1.15, label_count)
        cytoplasmic_gain = np.where(is_on, 0.4, 1.0) * rng.uniform(0.85, 1.15, label_count)
        marker = level[nearest_label] * np.where(
            labels > 0,
            nuclear_gain[nearest_label],
            cytoplasmic_gain[nearest_label] * (distance < 9),
        )
    stain = rng.uniform(200, 500, label_count)[labels] * (labels > 0)
    signal = ndimage.gaussian_filter(np.array([stain, marker]), (0, 1, 1))
    classes = {cell: "on" if is_on[cell] else "off" for cell in range(1, label_count)}
    return rng.poisson(signal + 30).astype(np.uint16), labels, classes

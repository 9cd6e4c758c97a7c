"""Masks from other tools whose background is not 0, or whose values are not one per cell."""

from typing import Any

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.features.cells import TOP, Cells
from napari_cellclass.image.box import Box
from napari_cellclass.image.components import label_components
from napari_cellclass.image.masks import get_binary_foreground, load_integer_labels
from napari_cellclass.image.stack import MAX_IN_MEMORY_PIXELS
from napari_cellclass.pipeline.recipe_proposal import is_crop_shape

_MAX_BOX_RATIO = 4.0  # of a label's squared extent to its area, up to which it is one object
_MIN_PART_FRACTION = 0.2  # of the median object's area; a smaller part is a speck
_MAX_PART_DISTANCE = 2.5  # in diameters, between the parts of one cell
_MAX_CLASS_COUNT = 32  # a mask with more values has overflowed ids
_MAX_NECK_RATIO = 0.85  # of the width between two touching cells to that of the narrower one
_MIN_CONVEX_SOLIDITY = 0.95
_DISTANCE_OFFSET = 3  # pixels, so that the roughness of a thin outline is no neck


def normalize_mask(mask: Any, *, crop: bool, is_final: bool = False) -> Any:
    """Return the 2-D `mask` with a background of 0 and, unless `is_final`, one label per object."""
    if mask.size > MAX_IN_MEMORY_PIXELS:  # tiled analysis rejects an object of that size
        return mask
    labels = set_background_to_zero(load_integer_labels(mask), crop=crop)
    return labels if crop or is_final else split_repeated_labels(labels)


def set_background_to_zero(labels: Array, *, crop: bool = False) -> Array:
    border = _get_border_pixels(labels)
    values, counts = np.unique(border, return_counts=True)
    background = values[counts.argmax()]
    if background == 0 or 2 * counts.max() <= len(border):
        return labels
    if crop and labels[len(labels) // 2, labels.shape[1] // 2] == background:
        return labels  # a cell that fills its crop
    is_background = labels == background
    if is_background.all():
        return labels if is_crop_shape(labels.shape) else np.zeros_like(labels)
    if not _is_enclosing_background(is_background):
        return labels
    foreground_values = labels[~is_background]
    if foreground_values.min() == foreground_values.max():
        return np.asarray(~is_background, np.uint8)
    # If the background is the maximum value, 0 is a cell; otherwise 0 marks watershed lines.
    return np.where(
        is_background,
        0,
        np.where((labels == 0) & (background > foreground_values.max()), background, labels),
    )


def _is_enclosing_background(is_background: Array) -> bool:
    """Return whether a background component touches all four edges and encloses an object."""
    background_components, foreground_components = (
        label_components(is_background),
        label_components(~is_background),
    )
    edge_components = (
        set(edge.tolist())
        for edge in (
            background_components[0],
            background_components[-1],
            background_components[:, 0],
            background_components[:, -1],
        )
    )
    touches_all_edges = bool(set.intersection(*edge_components) - {0})
    return touches_all_edges and bool(
        foreground_components.max()
        > np.count_nonzero(np.unique(_get_border_pixels(foreground_components)))
    )


def _get_border_pixels(labels: Array) -> Array:
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def split_repeated_labels(labels: Array) -> Array:
    """Give separate objects that share a label their own, as in a class map or overflowed ids.

    The largest object keeps its label. `labels` is a plane or a volume.
    """
    if labels.size > MAX_IN_MEMORY_PIXELS * (labels.ndim - 1) or not _has_scattered_label(labels):
        return labels
    from skimage.measure import label, regionprops_table  # slow to import

    components = label(labels)
    parts = regionprops_table(components, properties=["num_pixels", "centroid"])
    sizes = parts["num_pixels"]
    centroids = np.column_stack([parts[f"centroid-{axis}"] for axis in range(labels.ndim)])[:, -2:]
    values = np.zeros(len(sizes) + 1, np.int64)
    values[components] = labels
    order = np.lexsort((-sizes, values[1:]))
    _, starts, groups = np.unique(values[1:][order], return_index=True, return_inverse=True)
    largest = np.empty(len(sizes), np.int64)
    largest[order] = order[starts][groups]
    typical_size = np.quantile(sizes, 0.5, weights=sizes, method="inverted_cdf")
    is_object = sizes >= _MIN_PART_FRACTION * np.minimum(typical_size, sizes[largest])
    is_repeated = is_object & (largest != np.arange(len(sizes)))
    diameters = 1.2 * sizes[largest] ** (1 / labels.ndim)
    is_distant = np.hypot(*(centroids - centroids[largest]).T) > _MAX_PART_DISTANCE * diameters
    if not (is_repeated & is_distant).any():
        return labels
    has_many_repeats = is_object.sum() >= 2 * len(starts)
    # With few repeats, adjacent parts of a label are one cell.
    is_repeated = largest != np.arange(len(sizes)) if has_many_repeats else is_repeated & is_distant
    values[1:][is_repeated] = values.max() + 1 + np.arange(is_repeated.sum())
    if has_many_repeats and len(starts) <= _MAX_CLASS_COUNT and labels.ndim == 2:
        components = _split_touching_cells(components)
        values = np.append(values, values.max() + 1 + np.arange(components.max() - len(sizes)))
    return np.asarray(values[components])


def _split_touching_cells(labels: Array) -> Array:
    """Split the sequential `labels` at their necks. The largest part of each keeps its label."""
    from scipy.ndimage import distance_transform_edt, find_objects
    from skimage.segmentation import watershed

    last_label = int(labels.max())
    for label, slices in enumerate(find_objects(labels), 1):
        if _is_convex(is_inside := labels[slices] == label):
            continue
        distance = distance_transform_edt(np.pad(is_inside, 1))[1:-1, 1:-1] + _DISTANCE_OFFSET
        seeds = _find_seeds(distance)
        if (part_count := int(seeds.max())) > 1:
            parts = watershed(-distance, seeds, connectivity=2, mask=is_inside)[is_inside] - 1
            ranks = np.argsort(np.argsort(-np.bincount(parts)))[parts]
            labels[slices][is_inside] = np.where(ranks, last_label + ranks, label)
            last_label += part_count - 1
    return labels


def _find_seeds(distance: Array) -> Array:
    """Label the peaks of `distance` that a neck separates from every higher peak."""
    is_peak = (distance == cv2.dilate(distance, np.ones((3, 3)))) & (distance > _DISTANCE_OFFSET)
    peaks = np.argwhere(is_peak)[np.argsort(-distance[is_peak], kind="stable")]
    seeds = np.zeros(distance.shape, np.int32)
    for y, x in peaks:
        if not seeds[y, x]:
            components = label_components(distance > _MAX_NECK_RATIO * distance[y, x])
            if not seeds[is_connected := components == components[y, x]].any():
                seeds[is_connected] = seeds.max() + 1
    return seeds


def _is_convex(mask: Array) -> bool:
    (contour, *_), _ = cv2.findContours(
        mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )
    return cv2.contourArea(contour) >= _MIN_CONVEX_SOLIDITY * cv2.contourArea(
        cv2.convexHull(contour)
    )


def _has_scattered_label(labels: Array) -> bool:
    """Return whether a label has several parts, which may be separate objects, in some plane."""
    if get_binary_foreground(labels):
        return False
    sections = Cells.from_labels(labels)
    boxes = sections.cell_layout[:, TOP:]
    extents = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, initial=0)
    planes = labels.reshape(-1, *labels.shape[-2:])
    may_be_classes = labels.ndim == 2 and len(extents) <= _MAX_CLASS_COUNT  # which can be dense
    for row in np.flatnonzero((extents**2 > _MAX_BOX_RATIO * sections.area) | may_be_classes):
        window = planes[sections.planes[row], *Box(*boxes[row]).slices]
        if label_components(window == sections.ids[row]).max() > 1:
            return True
    return False

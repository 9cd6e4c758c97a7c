"""Validation and conversion of label images and binary masks from other tools."""

from typing import Any

import numpy as np

from napari_cellclass._utils.arrays import Array, Int32, Mask
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.components import label_components
from napari_cellclass.image.stack import Stack, to_numpy

_BINARY_VALUES = (1, 255, 65535)
_DISC_RADIUS_FRACTION = 0.35  # as a fraction of the crop's shorter edge


def split_label_planes(labels: Any, stack: Stack) -> list[Any]:
    """Split `labels` into one (y, x) array per plane of `stack`."""
    labels = labels if hasattr(labels, "dask") else np.asarray(labels)
    plane_shape = stack.plane_shape
    if labels.shape[-2:] != plane_shape or labels.size != np.prod(stack.label_shape):
        raise CellClassError(
            f"The labels have shape {labels.shape}, but the image needs {stack.label_shape}. "
            "Select the labels that were made from this image."
        )
    return [labels[index] for index in np.ndindex(labels.shape[:-2])]


def load_integer_labels(labels: Any) -> Array:
    """Load `labels` as an integer array. Raise if a value is negative or not an integer."""
    plane = to_numpy(labels)
    if plane.dtype.kind not in "buif" or (
        plane.dtype.kind == "f" and not _is_integer_valued(plane)
    ):
        raise CellClassError(
            f"Labels must be whole numbers, but the mask has other values of type {plane.dtype}. "
            "Check that it is a label image, not an intensity image."
        )
    if plane.dtype.kind in "if" and plane.min() < 0:
        raise CellClassError(
            f"Labels must not be negative, but the mask has {plane.min()}. "
            "Use 0 for background and positive ids for cells."
        )
    dtype = {"b": np.uint8, "f": np.int64}.get(plane.dtype.kind, plane.dtype)
    return plane.astype(dtype, copy=False)


def as_labels(labels: Any) -> Array:
    """Return one plane as a label image. A binary mask is labelled by connected components."""
    plane = load_integer_labels(labels)
    if get_binary_foreground(plane):
        components = label_foreground(plane)
        if components.max() > 1:
            return components
    return plane


def label_foreground(mask: Array) -> Int32:
    return label_components(mask > 0)


def get_binary_foreground(labels: Array) -> int | None:
    """Return the foreground value if `labels` is a binary mask, and otherwise None."""
    max_label = int(labels.max())
    is_binary = (
        max_label in _BINARY_VALUES and np.count_nonzero(labels) == (labels == max_label).sum()
    )
    return max_label if is_binary else None


def find_central_label(labels: Array) -> int:
    """Return the label at or nearest to the centre of `labels`, or 0 if there is none."""
    height, width = labels.shape
    if centre_label := labels[height // 2, width // 2]:
        return int(centre_label)
    ys, xs = np.nonzero(labels)
    if not len(ys):
        return 0
    nearest = np.argmin(np.hypot(ys - (height - 1) / 2, xs - (width - 1) / 2))
    return int(labels[ys[nearest], xs[nearest]])


def make_central_disc(height: int, width: int) -> Mask:
    """Return a centred disc: the fallback mask for a crop in which no cell is detected."""
    ys, xs = np.ogrid[:height, :width]
    distance = np.hypot(ys - (height - 1) / 2, xs - (width - 1) / 2)
    return np.asarray(distance <= max(_DISC_RADIUS_FRACTION * min(height, width), 1))


def _is_integer_valued(plane: Array) -> bool:
    return bool(np.isfinite(plane).all() and (plane == np.round(plane)).all())


def find_boundaries(labels: Array, width: int) -> Mask:
    """Return a mask of the pixels within `width` of another label, along the last two axes."""
    is_boundary = np.zeros(labels.shape, bool)
    for shifted, unshifted in (
        (np.s_[..., width:, :], np.s_[..., :-width, :]),
        (np.s_[..., width:], np.s_[..., :-width]),
    ):
        differs = labels[shifted] != labels[unshifted]
        is_boundary[shifted] |= differs
        is_boundary[unshifted] |= differs
    return is_boundary

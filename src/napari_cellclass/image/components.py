"""Connected-component labelling and relabelling."""

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array, Int32, Mask
from napari_cellclass._utils.jit import kernel


def label_components(mask: Mask) -> Int32:
    """Label the 8-connected components of `mask` from 1, in row-major order."""
    pixels = np.ascontiguousarray(mask, np.bool_).view(np.uint8)
    # Of OpenCV's algorithms, only SAUF assigns labels in row-major order.
    return np.asarray(cv2.connectedComponentsWithAlgorithm(pixels, 8, cv2.CV_32S, cv2.CCL_SAUF)[1])


def filter_labels(labels: Int32, is_retained: Mask) -> Int32:
    """Remove each label for which ``is_retained[label]`` is False, and relabel the rest from 1."""
    new_labels = np.zeros(len(is_retained), np.int32)
    new_labels[1:] = np.cumsum(is_retained[1:]) * is_retained[1:]
    return apply_lut(new_labels, labels)


@kernel
def apply_lut(lut: Array, labels: Int32) -> Array:
    """Return ``lut[labels]``, without numpy's conversion of `labels` to int64."""
    flat = labels.ravel()
    out = np.empty(len(flat), lut.dtype)
    for pixel in range(len(flat)):
        out[pixel] = lut[np.uint32(flat[pixel])]
    return out.reshape(labels.shape)

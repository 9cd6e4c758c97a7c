"""Linear filters on one channel."""

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array


def filter_band(image: Array, fine_sigma: float, coarse_sigma: float) -> Array:
    """Return the difference of two Gaussian blurs of `image`, whose sigmas are in pixels."""
    fine, coarse = (cv2.GaussianBlur(image, (0, 0), sigma) for sigma in (fine_sigma, coarse_sigma))
    return np.asarray(fine - coarse)

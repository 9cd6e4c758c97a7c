"""Shortcuts for the tests of the readers."""

import numpy as np

from napari_cellclass import read_image


def load_pixels(path, scene=None):
    """Return the pixels of an image as (planes, channels, y, x)."""
    return np.array([plane.loaded for plane in read_image(path, scene=scene).planes])

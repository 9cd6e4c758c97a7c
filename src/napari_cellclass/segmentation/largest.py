"""The centroblast paper's segmenter: dark objects in stained tissue, and the largest of them."""

from typing import Final, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass._utils.arrays import Array, Float32, Int32, Mask
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.image.colour import compute_lightness, to_rgb_pixels
from napari_cellclass.image.components import label_components
from napari_cellclass.image.otsu import otsu_levels
from napari_cellclass.recipes import Recipe

CLEANING_RADIUS = 1
SMOOTHING_RADIUS = 3
INPUT: Final = "rgb"


class LightnessParameters(NamedTuple):
    threshold: float  # the maximum lightness of a foreground pixel
    margin: int = 256  # in pixels; a global threshold merges adjacent cells into clusters
    alignment: int = 1


def largest_cell(rgb: ArrayLike) -> Mask:
    """Segment the largest dark object in a crop of stained tissue [1]_.

    Parameters
    ----------
    rgb : (y, x, 3) array
        Integers of 8, 12 or 16 bits, or floats on 0-1 or 0-255. NaN is background.

    Returns
    -------
    (y, x) bool array
        Empty if the crop is constant, or the object is too thin to hold a disc of radius 3.

    References
    ----------
    .. [1] K. Belkacem-Boussaid, O. Sertel, G. Lozanski, A. Shana'aah and M. Gurcan, "Extraction of
           color features in the spectral domain to recognize centroblasts in histopathology",
           Conf Proc IEEE Eng Med Biol Soc 2009:3685-3688, section III A.
           :DOI:`10.1109/IEMBS.2009.5334727`

    Examples
    --------
    >>> rgb = np.full((32, 32, 3), 230, np.uint8)
    >>> rgb[2:10, 2:10] = rgb[14:28, 14:28] = 80, 40, 120
    >>> mask = largest_cell(rgb)
    >>> bool(mask[6, 6]), bool(mask[20, 20])
    (False, True)
    """
    return largest_cell_steps(rgb)["cell"]


def largest_cell_steps(rgb: ArrayLike) -> dict[str, Array]:
    """Return the intermediate (y, x) images of `largest_cell`, by name and in order.

    `lightness` is float32, `objects` is a label image, and the others are masks.

    Examples
    --------
    >>> list(largest_cell_steps(np.zeros((8, 8, 3))))
    ['lightness', 'dark', 'opened', 'closed', 'objects', 'largest', 'eroded', 'cell']
    """
    return _compute_crop_steps(to_rgb_pixels(rgb))


def segment_crop(pixels: Float32, recipe: Recipe) -> Mask:
    """Return `largest_cell` of (3, y, x) `pixels` in 0-255. The mask may be empty."""
    return _compute_crop_steps(pixels)["cell"]


def estimate_parameters(
    pixels: Float32, recipe: Recipe, pixel_size: float | None
) -> LightnessParameters:
    """Compute Otsu's threshold on the lightness of (3, y, x) `pixels`."""
    return LightnessParameters(_compute_threshold(compute_lightness(pixels)))


def segment_field(
    pixels: Float32,
    parameters: LightnessParameters,
    recipe: Recipe,
    progress: Progress = ignore_progress,
) -> Int32:
    """Label every object in (3, y, x) `pixels`, with the morphology of `largest_cell`."""
    cleaned = _compute_cleaning_steps(pixels, parameters.threshold)["closed"]
    return label_components(_dilate_mask(_erode_mask(cleaned, SMOOTHING_RADIUS), SMOOTHING_RADIUS))


def _compute_threshold(lightness_image: Array) -> float:
    threshold = float(otsu_levels(lightness_image, 1)[0])
    return (
        threshold if lightness_image.max() > threshold else -np.inf
    )  # a constant image has no foreground


def _compute_cleaning_steps(pixels: Float32, threshold: float | None = None) -> dict[str, Array]:
    lightness_image = compute_lightness(pixels)
    dark = lightness_image <= (
        _compute_threshold(lightness_image) if threshold is None else threshold
    )
    opened = _dilate_mask(_erode_mask(dark, CLEANING_RADIUS), CLEANING_RADIUS)
    closed = _erode_mask(_dilate_mask(opened, CLEANING_RADIUS), CLEANING_RADIUS)
    return {"lightness": lightness_image, "dark": dark, "opened": opened, "closed": closed}


def _compute_crop_steps(pixels: Float32) -> dict[str, Array]:
    intermediates = _compute_cleaning_steps(pixels)
    objects = label_components(intermediates["closed"])
    largest = objects == 1 + np.bincount(objects.ravel(), minlength=2)[1:].argmax()
    eroded = _erode_mask(largest, SMOOTHING_RADIUS)
    cell = _dilate_mask(eroded, SMOOTHING_RADIUS)
    return {**intermediates, "objects": objects, "largest": largest, "eroded": eroded, "cell": cell}


def _dilate_mask(mask: Mask, radius: int) -> Mask:
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    return cv2.dilate(mask.view(np.uint8), (y**2 + x**2 <= radius**2).view(np.uint8)) > 0


def _erode_mask(mask: Mask, radius: int) -> Mask:
    """Erode `mask` by a disc of `radius`, treating pixels outside the image as foreground."""
    return ~_dilate_mask(~mask, radius)

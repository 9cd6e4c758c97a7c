"""The TLBC paper's segmenter, on a crop and on a field of finite float32 (1, y, x) pixels."""

from typing import Final, NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Float32, Int32, Mask
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.image.components import filter_labels, label_components
from napari_cellclass.image.normalise import normalise_with_recipe
from napari_cellclass.image.otsu import otsu_levels
from napari_cellclass.recipes import Recipe

# The minimum area of an object: in pixels, and as a fraction of the median area.
MIN_OBJECT_AREA = 20
MIN_AREA_FRACTION = 0.1
INPUT: Final = "channel"


class OtsuParameters(NamedTuple):
    threshold: float  # in the channel's native units
    min_area: float
    margin: int = 256  # in pixels; a global threshold merges adjacent cells into clusters
    alignment: int = 1


def segment_crop(pixels: Float32, recipe: Recipe) -> Mask:
    """Threshold the first channel at `recipe.otsu_level`. The mask may be empty."""
    image = normalise_with_recipe(pixels[0], recipe)
    foreground: Mask = image > otsu_levels(image, recipe.otsu_levels)[recipe.otsu_level - 1]
    return foreground


def estimate_parameters(
    pixels: Float32, recipe: Recipe, pixel_size: float | None
) -> OtsuParameters:
    """Estimate the threshold and the minimum area of an object."""
    foreground = segment_crop(pixels, recipe)
    threshold = float(pixels[0].min(where=foreground, initial=np.inf))
    if recipe.cell_size is not None:
        return OtsuParameters(threshold, MIN_AREA_FRACTION * np.pi * (recipe.cell_size / 2) ** 2)
    areas = np.bincount(label_components(foreground).ravel())[1:]
    areas = areas[areas >= MIN_OBJECT_AREA]
    if not len(areas):
        return OtsuParameters(threshold, MIN_OBJECT_AREA)
    # Weighted by diameter: noise would dominate by count, and a cluster by area.
    median_area = np.quantile(areas, 0.5, method="inverted_cdf", weights=np.sqrt(areas))
    return OtsuParameters(threshold, max(MIN_AREA_FRACTION * float(median_area), MIN_OBJECT_AREA))


def segment_field(
    pixels: Float32,
    parameters: OtsuParameters,
    recipe: Recipe,
    progress: Progress = ignore_progress,
) -> Int32:
    """Label the connected components at or above the threshold, in a field or a tile."""
    objects = label_components(pixels[0] >= parameters.threshold)
    areas = np.bincount(objects.ravel())
    areas[0] = 0
    return filter_labels(objects, areas >= parameters.min_area)

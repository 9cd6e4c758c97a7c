"""White point estimation and tissue detection in brightfield images. Pixels are (3, ...) RGB."""

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Mask
from napari_cellclass._utils.quantiles import compute_quantile

# Intensities are on 0-255.
# Mean of red and blue, minus green: stains absorb green most, and glass does not.
_MIN_STAIN_TINT = 10
_MAX_TISSUE_GREEN = 232  # tinted pixels with at least this green value are background
_MIN_BACKGROUND_GREEN = 130  # background has at least this green value, even under dim illumination
_MAX_PADDING_INTENSITY = 16  # the maximum intensity of black scanner padding
# Green and blue ink exceed this ratio of red to green optical density; haematoxylin does not.
_MIN_INK_DENSITY_RATIO = 1.35
_MAX_BLACK_INK_SATURATION = 0.2  # the range of the channels, divided by their maximum

_WHITE_POINT_FRACTION = 0.005
_MAX_CAPTION_FRACTION = 0.25  # of the pixels; a larger uniform white area is saturated glass
_SAMPLES_PER_AXIS = 400


def sample_colours(pixels: Array, samples_per_axis: int) -> Float32:
    """Return a grid of `pixels` as (3, n) finite values."""
    stride = max(1, round(np.sqrt(pixels[0].size) / samples_per_axis))
    sample = pixels[:, ::stride, ::stride].astype(np.float32, order="C").reshape(3, -1)
    return np.nan_to_num(sample, posinf=0) if pixels.dtype.kind == "f" else sample


def estimate_white_point(pixels: Array) -> Float64:
    """Estimate the background colour from the brightest of `pixels`, in their units."""
    sample = sample_colours(pixels, _SAMPLES_PER_AXIS)
    brightness = sample.sum(axis=0)
    # Exclude a white scale bar or text: it is uniform, and much brighter than a dim background.
    is_maximum = brightness == brightness.max()
    is_small = is_maximum.mean() < _MAX_CAPTION_FRACTION
    if is_small and (1.1 * brightness[~is_maximum] >= brightness.max()).mean() < 0.01:
        brightness[is_maximum] = 0
    is_brightest = brightness >= compute_quantile(brightness, 1 - _WHITE_POINT_FRACTION)
    red, green, blue = sample.compress(is_brightest, 1).mean(axis=1, dtype=np.float64).clip(0)
    # Without background, the brightest pixels are stained and low in green. Illumination is not.
    return np.array([red, max(green, np.sqrt(red * blue)), blue])


def compute_tissue_mask(pixels: Float32) -> Mask:
    """Return a mask of the `pixels` (0-255) that are not background, black padding or pen ink."""
    red, green, blue = pixels
    is_tinted = ((red + blue) / 2 - green > _MIN_STAIN_TINT) & (green < _MAX_TISSUE_GREEN)
    max_intensity = pixels.max(axis=0)
    red_density, green_density = np.log(256 / (pixels[:2].clip(0) + 1))
    is_ink = red_density > _MIN_INK_DENSITY_RATIO * green_density
    is_ink |= (max_intensity < _MIN_BACKGROUND_GREEN) & (
        np.ptp(pixels, axis=0) < _MAX_BLACK_INK_SATURATION * max_intensity + _MIN_STAIN_TINT / 2
    )
    return np.asarray(
        (is_tinted | (green < _MIN_BACKGROUND_GREEN))
        & (max_intensity > _MAX_PADDING_INTENSITY)
        & ~is_ink
    )

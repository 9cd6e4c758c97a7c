"""Colour spaces. Pixels are float32 (3, ...) sRGB on 0-255, with the channel first."""

import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.intensity_scale import infer_full_scale
from napari_cellclass.image.normalise import MAX_INTENSITY, as_numeric_array

# Linear sRGB to CIE XYZ, each row relative to the D65 white.
_TO_XYZ = (
    np.array(
        [
            [0.412453, 0.357580, 0.180423],
            [0.212671, 0.715160, 0.072169],
            [0.019334, 0.119193, 0.950227],
        ]
    )
    / [[0.95047], [1.0], [1.08883]]
).astype(np.float32)


def to_rgb_pixels(rgb: ArrayLike) -> Float32:
    """Convert a (y, x, 3) image to (3, y, x) on 0-255. Alpha is dropped; NaN becomes white."""
    rgb = as_numeric_array(rgb)
    if rgb.ndim != 3 or rgb.shape[2] not in (3, 4) or rgb.size == 0:
        raise CellClassError(
            f"The image has shape {rgb.shape}. Pass a colour image of shape (y, x, 3)."
        )
    channels_first = np.moveaxis(rgb[..., :3], 2, 0)
    pixels = np.array(channels_first, np.float32, order="C")
    pixels *= MAX_INTENSITY / infer_full_scale(channels_first)
    pixels[~np.isfinite(pixels)] = MAX_INTENSITY
    return np.clip(pixels, 0, MAX_INTENSITY, out=pixels)


def compute_lightness(pixels: Float32) -> Float32:
    """Return L of CIE Lab, 0-100."""
    return 116 * _compute_lab_component(_to_linear_rgb(pixels), _TO_XYZ[1]) - 16


def convert_to_lab(pixels: Float32) -> tuple[Float32, Float32, Float32]:
    """Return L, a and b of CIE Lab (D65, 2° observer), matching scikit-image."""
    linear = _to_linear_rgb(pixels)
    x, y, z = (_compute_lab_component(linear, weights) for weights in _TO_XYZ)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def compute_hue_and_intensity(pixels: Float32) -> tuple[Float32, Float32]:
    """Return H (degrees from red, 0 for grey) and I (the mean of R, G and B) of HSI."""
    red, green, blue = pixels
    # The usual arccos formula gives the same angle, but loses precision near red and cyan.
    hue = np.arctan2(3**0.5 * (green - blue), (red - green) + (red - blue))
    hue *= 180 / np.pi
    hue += (hue < 0) * np.float32(360)  # branch-free wrap to 0-360
    return hue, (red + green + blue) / 3


def _to_linear_rgb(pixels: Float32) -> Float32:
    """Invert the sRGB gamma curve, and return linear RGB on 0-1."""
    linear: Float32 = np.maximum(pixels, 0)
    linear += 0.055 * MAX_INTENSITY
    linear *= 1 / (1.055 * MAX_INTENSITY)
    # np.exp and np.log are vectorised on more processors than np.power.
    np.log(linear, out=linear)
    linear *= 2.4
    np.exp(linear, out=linear)
    np.multiply(
        pixels, 1 / (12.92 * MAX_INTENSITY), out=linear, where=pixels <= 0.04045 * MAX_INTENSITY
    )
    return linear


def _compute_lab_component(linear: Float32, weights: Array) -> Float32:
    """Return f(X), f(Y) or f(Z) of CIE Lab: a cube root, with a linear segment near black."""
    value = weights[0] * linear[0] + weights[1] * linear[1] + weights[2] * linear[2]
    root: Float32 = np.cbrt(value)
    is_near_black = value <= 0.008856
    root[is_near_black] = 7.787 * value[is_near_black] + 16 / 116
    return root

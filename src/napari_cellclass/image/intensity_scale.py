"""Inference of an image's full-scale intensity from its dtype and values."""

import numpy as np

from napari_cellclass._utils.arrays import Array

_FULL_SCALES = (255.0, 4095.0, 16383.0, 65535.0)
# The factor by which floats may exceed their nominal full scale after resampling or filtering.
_FLOAT_OVERSHOOT = 1.5


def infer_full_scale(pixels: Array) -> float:
    """Return the full scale of (channels, y, x) `pixels`: of 8, 12, 14 or 16 bits, or 1.0."""
    dtype = pixels.dtype
    if dtype.itemsize == 1:
        return 1.0 if dtype.kind == "b" else _FULL_SCALES[0]
    max_value = float(pixels.max())
    if not np.isfinite(max_value):
        max_value = float(pixels[np.isfinite(pixels)].max(initial=0))
    if dtype.kind == "f" and max_value <= _FLOAT_OVERSHOOT * _FULL_SCALES[0]:
        return 1.0 if max_value <= _FLOAT_OVERSHOOT else _FULL_SCALES[0]
    if dtype.kind == "u" and max_value > 0 and not (pixels[:, ::8, ::8] % 257).any():
        return _FULL_SCALES[-1]  # 8-bit values scaled to 16 bits, at any brightness
    return next((scale for scale in _FULL_SCALES if max_value <= scale), max_value)

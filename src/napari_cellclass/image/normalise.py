"""Linear intensity normalisation to 0-255."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.errors import CellClassError
from napari_cellclass.recipes import Recipe

MAX_INTENSITY = 255.0


def normalise(
    image: ArrayLike,
    method: Literal["minmax", "percentile"] = "minmax",
    low: float = 1.0,
    high: float = 99.8,
) -> Float32:
    """Rescale the intensities of `image` linearly to 0-255.

    Parameters
    ----------
    image : array of any shape
        Rescaled with one range for all axes. Only finite pixels set the range.
    method : {"minmax", "percentile"}
        Rescale the full range, or the range between two percentiles with clipping.
    low, high : float
        The percentiles that become 0 and 255.

    Returns
    -------
    float32 array of the image's shape
        Not rounded. NaN gives 0, and so does every pixel where the range is a single value.

    Examples
    --------
    >>> normalise([[10, 20, 60]])
    array([[  0.,  51., 255.]], dtype=float32)
    """
    if method not in ("minmax", "percentile"):
        raise CellClassError(f"Unknown normalisation method '{method}'. Use minmax or percentile.")
    if not 0 <= low < high <= 100:
        raise CellClassError(
            f"The percentiles must satisfy 0 <= low < high <= 100, but low={low} and high={high}."
        )
    image = as_numeric_array(image)
    values = image.astype(np.result_type(image, np.float32))
    is_finite = np.isfinite(values)
    finite_values = values if is_finite.all() else values[is_finite]
    if finite_values.size == 0:
        return np.zeros(image.shape, np.float32)
    bounds = (
        (finite_values.min(), finite_values.max())
        if method == "minmax"
        else np.percentile(finite_values, [low, high])
    )
    lower_bound, upper_bound = map(float, bounds)
    if lower_bound == upper_bound:
        return np.zeros(image.shape, np.float32)
    np.fmin(np.fmax(values, lower_bound, out=values), upper_bound, out=values)  # fmax replaces NaN
    rescaled = np.subtract(values, lower_bound, dtype=np.float64)
    rescaled *= MAX_INTENSITY / (upper_bound - lower_bound)
    return np.clip(rescaled, 0, MAX_INTENSITY, out=np.empty(image.shape, np.float32))


def normalise_with_recipe(image: ArrayLike, recipe: Recipe) -> Float32:
    """Rescale `image` to 0-255 with the normalisation settings of `recipe`."""
    return normalise(image, recipe.normalisation, recipe.low_percentile, recipe.high_percentile)


def as_numeric_array(image: ArrayLike) -> Array:
    """Return `image` as an array. Raise if it is a scalar, or its dtype is not real-valued."""
    image = np.asarray(image)
    if image.dtype.kind not in "buif" or image.ndim == 0:
        raise CellClassError(
            f"The image has type {image.dtype} and shape {image.shape}. "
            "Pass an array of integers or floats."
        )
    return image

"""Ellipse fit to the nucleus at the centre of a HEp-2 crop that has no mask.

No threshold segments a nucleus in which only dots are stained. Each candidate ellipse is therefore
scored by the intensity drop across its contour, and the result is the mean of the candidates,
weighted by that score and by a prior on crop geometry. Without a distinct edge, the prior
dominates. Coordinates range from -1 to 1 along both axes of the crop.
"""

from functools import cache, lru_cache
from itertools import product

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Mask
from napari_cellclass._utils.jit import kernel

_GRID_SIZE = 32  # the edge length of the resampled crop, in pixels
_BLUR_SIGMA = 0.8  # the Gaussian sigma, in resampled pixels
_ANGLES = (np.arange(32) + 0.5) * np.pi / 16
_RADII = np.arange(0.25, 1.4, 0.04)
_RAY_Y, _RAY_X = np.outer(np.sin(_ANGLES), _RADII), np.outer(np.cos(_ANGLES), _RADII)
_RANKS = np.linspace(0, 1, 17)
_RANK_POSITIONS = (_RANKS * (_GRID_SIZE**2 - 1)).astype(np.intp)
_NUCLEUS_QUANTILE_INDEX = (
    13  # the index of the quantile that estimates the nuclear intensity, excluding dots
)
_MAX_CONTRAST_GAIN = 2  # the maximum contrast gain, relative to a linear map up to that intensity
# The intensity drop between adjacent radii at which the edge score starts to saturate.
_SATURATION_DROP = 0.15
# The log odds of a saturated edge on every ray, relative to no edge.
_EDGE_WEIGHT = 25
# The Gaussian prior: the mean half extent, and the standard deviation of each ellipse parameter.
_MEAN_EXTENT, _EXTENT_SIGMA = 0.8, 0.15
_ASPECT_SIGMA, _SHIFT_SIGMA, _SLANT_SIGMA = 0.08, 0.05, 0.25


def fit_central_nucleus(pixels: Float32) -> Mask:
    """Return the mask of the nucleus in (1, y, x) `pixels`; it is empty for a constant crop."""
    height, width = pixels.shape[1:]
    shifted = pixels[0].astype(np.float64) - pixels.min()
    if not shifted.any():
        return np.zeros((height, width), bool)
    resampled = (
        _build_resampling_matrix(height)
        @ (shifted / shifted.max())
        @ _build_resampling_matrix(width).T
    )
    ellipses, log_prior, crossings = _build_candidate_ellipses()
    edge_scores = _compute_edge_scores(_equalise_histogram(resampled), _RAY_Y, _RAY_X, crossings)
    weights = np.exp(log_prior + _EDGE_WEIGHT * edge_scores)
    return _is_inside_ellipse(
        weights @ ellipses / weights.sum(),
        _compute_pixel_centres(height)[:, None],
        _compute_pixel_centres(width),
    )


def _equalise_histogram(stain: Float64) -> Float64:
    """Equalise the histogram to 0-1, so that bright dots do not dominate a faint edge."""
    quantiles = np.sort(stain, axis=None)[_RANK_POSITIONS] + 1e-3 * _RANKS  # the ramp breaks ties
    # Unlimited equalisation would shift the edge into the halo, where background ranks are dense.
    increments = (
        _MAX_CONTRAST_GAIN
        * np.diff(quantiles)
        / (quantiles[_NUCLEUS_QUANTILE_INDEX] - quantiles[0])
    )
    ranks = np.cumsum(np.r_[0, np.minimum(increments, np.diff(_RANKS))])
    return np.asarray(np.interp(stain, quantiles, ranks / ranks[-1]))


def _compute_pixel_centres(size: int) -> Float64:
    return (2 * np.arange(size) + 1) / size - 1


def _is_inside_ellipse(ellipse: Float64, y: Float64, x: Float64) -> Mask:
    centre_y, centre_x, half_height, half_width, slant = ellipse
    offset_y, offset_x = (y - centre_y) / half_height, (x - centre_x) / half_width
    inside: Mask = offset_y**2 + offset_x**2 - 2 * slant * offset_y * offset_x < 1 - slant**2
    return inside


@lru_cache(256)
def _build_resampling_matrix(size: int) -> Float64:
    sigma = max(2 * _BLUR_SIGMA / _GRID_SIZE, 1 / size)
    weights = np.exp(
        -0.5
        * ((_compute_pixel_centres(_GRID_SIZE)[:, None] - _compute_pixel_centres(size)) / sigma)
        ** 2
    )
    weights[weights < 1e-12] = 0  # denormal numbers are slow
    matrix: Float64 = weights / weights.sum(axis=1, keepdims=True)
    return matrix


@cache
def _build_candidate_ellipses() -> tuple[Float64, Float64, Array]:
    """Return the ellipses, their log priors, and the index of the last radius inside per ray."""
    shifts, extents = (-0.07, 0, 0.07), np.linspace(0.4, 1, 11)
    ellipses = np.array(list(product(shifts, shifts, extents, extents, np.linspace(-0.4, 0.4, 5))))
    ellipses = ellipses[np.abs(ellipses[:, 2] - ellipses[:, 3]) < 2 * _ASPECT_SIGMA]
    centre_y, centre_x, half_height, half_width, slant = ellipses.T
    z_scores = [
        ((half_height + half_width) / 2 - _MEAN_EXTENT) / _EXTENT_SIGMA,
        (half_height - half_width) / _ASPECT_SIGMA,
        np.hypot(centre_y, centre_x) / _SHIFT_SIGMA,
        slant / _SLANT_SIGMA,
    ]
    inside = _is_inside_ellipse(ellipses.T[..., None, None], _RAY_Y, _RAY_X).sum(axis=2)
    crossings = np.clip(inside - 1, 0, len(_RADII) - 2).astype(np.uint8)
    return ellipses, -0.5 * np.square(z_scores).sum(axis=0), crossings


@kernel
def _compute_edge_scores(
    stain: Float64, ray_y: Float64, ray_x: Float64, crossings: Array
) -> Float64:
    """Return the mean intensity drop across the contour of each ellipse, from -1 to 1."""
    ray_count, radius_count = ray_y.shape
    drops = np.empty((ray_count, radius_count - 1))
    for ray in range(ray_count):
        inner = _interpolate_bilinear(stain, ray_y[ray, 0], ray_x[ray, 0])
        for radius in range(1, radius_count):
            outer = _interpolate_bilinear(stain, ray_y[ray, radius], ray_x[ray, radius])
            drop = inner - outer
            drops[ray, radius - 1] = drop / np.sqrt(drop**2 + _SATURATION_DROP**2)
            inner = outer
    scores = np.empty(len(crossings))
    for ellipse in range(len(crossings)):
        total = 0.0
        for ray in range(ray_count):
            total += drops[ray, crossings[ellipse, ray]]
        scores[ellipse] = total / ray_count
    return scores


@kernel
def _interpolate_bilinear(grid: Float64, y: float, x: float) -> float:
    """Interpolate `grid` bilinearly at (`y`, `x`), replicating its border."""
    row = min(max((y + 1) * _GRID_SIZE / 2 - 0.5, 0), _GRID_SIZE - 1)
    column = min(max((x + 1) * _GRID_SIZE / 2 - 0.5, 0), _GRID_SIZE - 1)
    top, left = min(int(row), _GRID_SIZE - 2), min(int(column), _GRID_SIZE - 2)
    offset_y, offset_x = row - top, column - left
    upper = (1 - offset_x) * grid[top, left] + offset_x * grid[top, left + 1]
    lower = (1 - offset_x) * grid[top + 1, left] + offset_x * grid[top + 1, left + 1]
    return float((1 - offset_y) * upper + offset_y * lower)

"""Colour and texture of stained tissue, averaged over soft, overlapping regions of patches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from napari_cellclass._utils.arrays import Float32
from napari_cellclass._utils.jit import fast_kernel
from napari_cellclass.features.patches import Patches
from napari_cellclass.features.texture import smooth_patches

COLOUR_NAMES = ("density", "density_spread", "pink", "pink_spread", "blue", "blue_spread")
TEXTURE_NAMES = ("slope", "edginess", "fineness", "sparseness", "blobs", "holes", "ridges")

# Added to 0-255 values before the logarithm, so that noise in the darkest pixels stays small.
_INTENSITY_OFFSET = 8
# Added to optical densities, so that the hue and the log density of background are not noise.
_DENSITY_OFFSET = 0.15
# Standard deviations and derivatives well below these floors are treated as camera noise.
_MIN_STD = 0.01
_MIN_DERIVATIVE = 1e-3


class StainMaps(NamedTuple):
    """The optical density of each (cell, y, x) pixel, and its density-normalised hue."""

    density: Float32
    log_density: Float32
    pink: Float32  # rises with eosin
    blue: Float32  # rises with haematoxylin

    @classmethod
    def from_patches(cls, patches: Patches) -> Self:
        """Convert RGB `patches` on 0-255. Their pixels are overwritten."""
        # In place where possible: these passes take a fifth of the family's run time.
        intensity = np.clip(patches.pixels, 0, 255, out=patches.pixels)
        intensity += np.float32(_INTENSITY_OFFSET)
        red, green, blue = np.log(intensity, out=intensity)
        density = red + green
        density += blue
        density *= np.float32(-1 / 3)
        density += np.float32(np.log(255 + _INTENSITY_OFFSET))
        offset_density = density + np.float32(_DENSITY_OFFSET)
        pink_hue = np.subtract(red, green, out=green)
        blue_hue = np.subtract(blue, red, out=blue)
        pink_hue /= offset_density
        blue_hue /= offset_density
        return cls(density, np.log(offset_density, out=offset_density), pink_hue, blue_hue)


class PatchWeights(NamedTuple):
    """Per-region weights on the pixels of a patch. Each region's weights sum to 1."""

    weights: Float32  # (region, cell, y, x)

    @classmethod
    def from_maps(cls, maps: Sequence[Float32]) -> Self:
        """Normalise each (cell, y, x) weight map in `maps`, after zeroing its border pixels."""
        weights = np.stack(maps)
        weights[..., [0, -1], :] = weights[..., [0, -1]] = 0
        weights /= weights.sum(axis=(2, 3), keepdims=True) + np.finfo(np.float32).tiny
        return cls(weights)

    def measure_colour(self, stain: StainMaps) -> Float32:
        """Return the `COLOUR_NAMES` features as (cell, region, feature)."""
        means = np.stack(
            [self._compute_means(plane) for plane in (stain.density, stain.pink, stain.blue)]
        )
        means, squares = means[..., 0], means[..., 1]
        log_std = np.log(np.maximum(squares - means**2, 0) + _MIN_STD**2) / 2
        density = np.log(means[0] + _DENSITY_OFFSET)
        return np.stack([density, log_std[0], means[1], log_std[1], means[2], log_std[2]], axis=-1)

    def measure_texture(self, plane: Float32, sigma: float) -> Float32:
        """Return the `TEXTURE_NAMES` of `plane` at scale `sigma`, as (cell, region, feature)."""
        means = self._compute_means(
            smooth_patches(plane, sigma) if sigma else plane, use_derivatives=True
        )
        # A blur weakens derivatives, and their noise with them.
        noise_floor = _MIN_DERIVATIVE / max(sigma, 1) ** 2
        slope, curvature = means[..., 0] + noise_floor, means[..., 2] + noise_floor
        ratios = [
            slope,
            (np.sqrt(means[..., 1]) + noise_floor) / slope,
            curvature / slope,
            (np.sqrt(means[..., 3]) + noise_floor) / curvature,
        ]
        fractions = np.sqrt((means[..., 4:] + noise_floor / 4) / curvature[..., None])
        return np.concatenate([np.log(np.stack(ratios, axis=-1)), fractions], axis=-1)

    def _compute_means(self, plane: Float32, *, use_derivatives: bool = False) -> Float32:
        region_count, cell_count, patch_size, _ = self.weights.shape
        means = np.empty((cell_count, region_count, len(TEXTURE_NAMES)), np.float32)
        flat = np.ascontiguousarray(plane).reshape(cell_count, patch_size * patch_size)
        _compute_weighted_means(
            flat,
            self.weights.reshape(region_count, *flat.shape),
            patch_size,
            use_derivatives,
            means,
        )
        return means


@fast_kernel
def _compute_weighted_means(
    planes: Float32, weights: Float32, patch_size: int, use_derivatives: bool, out: Float32
) -> None:
    """Write the weighted means of the values and of their squares to `out`.

    With `use_derivatives`, write those of the slope and its square, the absolute peak (the negative
    Laplacian) and its square, and the blob, hole and ridge components of the peak.
    """
    zero, half, four = np.float32(0), np.float32(0.5), np.float32(4)
    for cell in range(len(planes)):
        for region in range(len(weights)):
            weight = weights[region, cell]
            first, last = patch_size + 1, patch_size * patch_size - patch_size - 1
            while first < last and weight[first] == 0:
                first += 1
            while first < last and weight[last - 1] == 0:
                last -= 1
            # Views offset to each neighbour row, so that one flat loop covers all pixels.
            weight = weight[first:last]
            above = planes[cell, first - patch_size - 1 :]
            middle, below = above[patch_size:], above[2 * patch_size :]
            mean = mean_square = mean_abs_peak = peak_power = blobs = holes = ridges = zero
            if not use_derivatives:
                for x in range(len(weight)):
                    mean += weight[x] * middle[x + 1]
                    mean_square += weight[x] * middle[x + 1] * middle[x + 1]
            for x in range(len(weight) if use_derivatives else 0):
                gradient_y = half * (below[x + 1] - above[x + 1])
                gradient_x = half * (middle[x + 2] - middle[x])
                vertical_sum = above[x + 1] + below[x + 1]
                horizontal_sum = middle[x] + middle[x + 2]
                cross_term = half * (above[x] + below[x + 2] - above[x + 2] - below[x])
                peak = four * middle[x + 1] - vertical_sum - horizontal_sum
                squared_slope = gradient_y * gradient_y + gradient_x * gradient_x
                # The difference of the Hessian's eigenvalues.
                anisotropy = np.sqrt(
                    (vertical_sum - horizontal_sum) * (vertical_sum - horizontal_sum)
                    + cross_term * cross_term
                )
                positive_peak = peak if peak > zero else zero
                mean += weight[x] * np.sqrt(squared_slope)
                mean_square += weight[x] * squared_slope
                mean_abs_peak += weight[x] * abs(peak)
                peak_power += weight[x] * peak * peak
                blobs += weight[x] * (peak - anisotropy if peak > anisotropy else zero)
                holes += weight[x] * (-peak - anisotropy if -peak > anisotropy else zero)
                ridges += weight[x] * (positive_peak if positive_peak < anisotropy else anisotropy)
            means = out[cell, region]
            means[0], means[1] = mean, mean_square
            means[2], means[3] = mean_abs_peak, peak_power
            means[4], means[5], means[6] = blobs, holes, ridges

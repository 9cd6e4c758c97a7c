"""The white point and the stain vectors of a brightfield image, for colour deconvolution.

The standard vectors are those of Ruifrok and Johnston (2001), Analytical and Quantitative Cytology
and Histology 23:291.
"""

from typing import NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass._utils.quantiles import compute_quantile
from napari_cellclass.image.background import sample_colours

_VECTORS = np.array([[0.65, 0.70, 0.29], [0.27, 0.57, 0.78], [0.07, 0.99, 0.11]])
# Rows of haematoxylin, DAB and eosin; columns of red, green and blue.
STANDARD_VECTORS = _VECTORS / np.linalg.norm(_VECTORS, axis=1, keepdims=True)
_SAMPLES_PER_AXIS = 200
_WHITE_QUANTILE = 0.95
_MAX_WHITE_DENSITY = 0.06  # below the brightest pixels; tissue without glass is not taken for white
# In optical density. Paler pixels are mostly noise, and darker ones are clipped.
_DENSITY_RANGE = (0.1, 1.2)
_MIN_STAIN_FRACTION = 0.003  # of the pixels; with fewer, a stain keeps its standard vector
_MIN_EOSIN_FRACTION = 0.2  # of the stained pixels
_MIN_HUE_CONTRAST = 0.15  # between two components of a unit vector
_MIN_PLANE_DISTANCE = 0.2  # of the DAB vector from the plane of the other two
_MAX_HAEMATOXYLIN_IN_DAB = 0.25  # of a unit vector; with more, the estimate is a mixture
_PURE_FRACTION = 0.3  # of a stain's pixels, those least mixed with the others


class Stains(NamedTuple):
    white: Float64  # in the image's units
    vectors: Float64  # as `STANDARD_VECTORS`; without eosin, the last is the residual
    has_dab: bool
    has_eosin: bool

    def compute_unmixing(self, gains: Array) -> Float64:
        """Return the affine (4, 2) map to haematoxylin and DAB densities.

        Its input is the optical density, against 255, of pixels that are multiplied by `gains`.
        """
        unmixing = np.linalg.pinv(self.vectors)[:, :2]
        return np.vstack([unmixing, np.log10(self.white * gains / 255) @ unmixing])


STANDARD_STAINS = Stains(np.full(3, 255.0), STANDARD_VECTORS, has_dab=True, has_eosin=True)


def estimate_stains(pixels: Array, brightest: Float64) -> Stains:
    """Estimate the stains of (3, y, x) RGB `pixels`, whose brightest colour is `brightest`."""
    sample = sample_colours(pixels, _SAMPLES_PER_AXIS)
    brightest = np.maximum(brightest, 1e-6)
    white = np.array([compute_quantile(channel, _WHITE_QUANTILE) for channel in sample]).clip(
        brightest / 10**_MAX_WHITE_DENSITY, brightest
    )
    densities = np.log10(white[:, None] / np.maximum(sample, white[:, None] / 255))
    magnitudes = np.linalg.norm(densities, axis=0)
    is_stained = (magnitudes > _DENSITY_RANGE[0]) & (magnitudes < _DENSITY_RANGE[1])
    is_stained &= densities.sum(axis=0) > 0  # a caption may be brighter than `white`
    densities = densities.compress(is_stained, 1)  # much faster than a boolean index
    directions = densities / magnitudes[is_stained]
    red, green, blue = directions
    # How far each pixel's hue lies towards haematoxylin, DAB and eosin.
    purities = (
        red - blue,
        blue - np.maximum(red, green - _MIN_HUE_CONTRAST),
        green - np.maximum(red, blue),
    )
    vectors, fractions = STANDARD_VECTORS.copy(), np.zeros(3)
    for index, purity in enumerate(purities):
        candidates = np.flatnonzero(purity > _MIN_HUE_CONTRAST)
        fractions[index] = len(candidates) / sample.shape[1]
        if fractions[index] >= _MIN_STAIN_FRACTION:
            is_pure = purity[candidates] >= compute_quantile(purity[candidates], 1 - _PURE_FRACTION)
            vector = np.array(
                [compute_quantile(row[candidates[is_pure]], 0.5) for row in directions]
            )
            vectors[index] = vector / np.linalg.norm(vector)
    if np.linalg.solve(STANDARD_VECTORS.T, vectors[1])[0] > _MAX_HAEMATOXYLIN_IN_DAB:
        vectors[1] = STANDARD_VECTORS[1]  # no pixel has pure DAB
    has_eosin = bool(fractions[2] > _MIN_EOSIN_FRACTION * is_stained.mean())
    if has_eosin:
        # Pure pixels of either stain are rare in H&E, so both vectors are moved into the plane of
        # the pixels that are not brown. Otherwise dark nuclei would read as DAB.
        others = densities.compress(purities[1] <= _MIN_HUE_CONTRAST, 1)
        normal = np.linalg.eigh(others @ others.T)[1][:, 0]
        if abs(normal @ vectors[1]) > _MIN_PLANE_DISTANCE:
            projected = vectors[::2] - np.outer(vectors[::2] @ normal, normal)
            vectors[::2] = projected / np.linalg.norm(projected, axis=1, keepdims=True)
    else:
        vectors[2] = np.cross(vectors[0], vectors[1])
    return Stains(white, vectors, bool(fractions[1] >= _MIN_STAIN_FRACTION), has_eosin)

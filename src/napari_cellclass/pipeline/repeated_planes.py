"""Detection of a stack whose planes show the same cells, which a count would hold repeatedly."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from napari_cellclass._utils.arrays import Float64
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.filters import filter_band
from napari_cellclass.image.stack import Plane, subsample_pixels, to_numpy
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.recipe_proposal import is_crop_shape
from napari_cellclass.pipeline.volume_labels import resolve_volumes

_PAIR_COUNT = 6
_PREVIEW_SIZE = 256  # pixels
_FINE_SIGMA, _COARSE_SIGMA = 1.0, 16.0  # the band of cells, without noise and shading
_MIN_CORRELATION = 0.5


def validate_separate_planes(image: ImageInput) -> ImageInput:
    """Return `image` with its volumes. Raise if planes of unstated kind show the same cells."""
    image = resolve_volumes(image)
    stack = image.stack
    is_planar = image.volumes is not None and image.volumes.shape[1] == 1
    if image.crops or stack.explicit_kind == "planes" or not is_planar:
        return image
    planes = [plane for index, plane in enumerate(stack.planes) if not stack.get_frame_index(index)]
    if len(planes) > 1 and _has_repeated_cells(planes):
        raise CellClassError(
            "The stack's planes show the same cells, which would be counted in each. Pass --stack "
            "z for 3-D cells, --stack max to project them, --stack time, or --stack planes to "
            "count each plane. In Python, pass stack=; in the panel, select the stack type."
        )
    return image


def _has_repeated_cells(planes: Sequence[Plane]) -> bool:
    pairs = list(pairwise(planes))
    bands = (map(_extract_detail, pair) for pair in pairs[:: len(pairs) // _PAIR_COUNT + 1])
    return any(first @ second > _MIN_CORRELATION for first, second in bands)


def _extract_detail(plane: Plane) -> Float64:
    """Return the cell-sized detail of `plane`, scaled so that dot products are correlations."""
    pixels = plane.overview if plane.is_large else to_numpy(plane.pixels)
    grey = subsample_pixels(pixels, max(1, min(pixels.shape[1:]) // _PREVIEW_SIZE)).sum(axis=0)
    band = filter_band(grey, _FINE_SIGMA, _COARSE_SIGMA).ravel()
    band /= np.linalg.norm(band) or 1
    # Crops of different cells share a centred shape, which cancels with its 180° rotation.
    return (band - band[::-1]) / np.sqrt(2) if is_crop_shape(plane.shape) else band

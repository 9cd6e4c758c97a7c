"""Rejection of scale bars and their captions, whose round letters resemble nuclei."""

import numpy as np

from napari_cellclass._utils.arrays import Float32
from napari_cellclass.segmentation.network.polygons import Polygons
from napari_cellclass.segmentation.network.preprocessing import find_scale_bars
from napari_cellclass.segmentation.network.scale_estimation import NetworkParameters

_BLACK_LEVEL = 0.03  # the maximum intensity of black, as a fraction of the range
_STROKE_FRACTION_RANGE = (
    0.08,
    0.6,
)  # the fraction of a letter's bounding square that has the bar's value


def remove_scale_bar_polygons(
    polygons: Polygons,
    image: Float32,
    parameters: NetworkParameters,
    origin: tuple[int, int],
    size: int,
) -> Polygons:
    """Remove the polygons on a scale bar or its caption, in the square of `size` at `origin`.

    A caption is recognised by having the colour of the adjacent bar.
    """
    window = image[..., origin[0] :, origin[1] :][..., :size, :size]
    low, high = parameters.levels or (0.0, 1.0)
    threshold = low + (high - low) / 10
    if parameters.levels is None:
        if window[:, ::2, ::16].max(axis=0).min() > _BLACK_LEVEL:
            return polygons
        window = 1 - window.max(axis=0)
        threshold = 1 - _BLACK_LEVEL
    window = np.ascontiguousarray(window, np.float32)
    is_retained = np.ones(len(polygons.scores), bool)
    for left, top, width, height in find_scale_bars(window, threshold, 2 * parameters.diameter):
        centres = polygons.centres - origin
        bar_value = window[top + height // 2, left + width // 2]
        distances = (
            np.abs(centres - (top + height / 2, left + width / 2)) - (height / 2, width / 2)
        ).max(1)
        is_retained &= distances > 0
        tolerance = max(
            _BLACK_LEVEL * (bar_value - low), (bar_value - high) / 2
        )  # thin strokes are smoothed
        for index in np.flatnonzero(is_retained & (distances < width / 2)):
            radius = np.sqrt(polygons.areas[index] / np.pi)
            (y0, x0), (y1, x1) = (centres[index] + [[-radius], [radius + 1]]).clip(0).astype(int)
            strokes = np.abs(window[y0:y1, x0:x1] - bar_value) <= tolerance
            is_retained[index] = (
                not _STROKE_FRACTION_RANGE[0] * strokes.size
                < strokes.sum()
                < _STROKE_FRACTION_RANGE[1] * strokes.size
            )
    return polygons.select_rows(is_retained)

"""Detection of the series of a converted file that are no specimens.

Converters write a slide's label, macro, masks and pyramid levels as series named `Series 2`.
"""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.image import stack as stacks
from napari_cellclass.image.filters import filter_band
from napari_cellclass.io.image_file import ASSOCIATED_TITLE, TiledImageFile
from napari_cellclass.io.lazy_array import create_lazy_array

_MASK_TITLE = re.compile(r"(.* - )?((tissue )?masks?|labels|probability)([ _]image)?", re.I)
_ASSOCIATED_DESCRIPTION = re.compile(
    r"^(label|macro|thumbnail|overview|mask)([ _]image| \d+x\d+.*)?\s*$", re.I | re.M
)
_GENERATED_TITLE = re.compile(r"(series|image)?[\s_:#]*\d*|.*#\d+|.*\.[a-z]{3,6}\b.*", re.I)
_MAX_PHOTO_PIXELS = 4096 * 4096
_MIN_LEVEL_FACTOR, _MIN_THUMBNAIL_FACTOR, _MIN_SLIDE_THUMBNAIL_FACTOR = 1.4, 4, 1.9
_MAX_LEVEL_DISTANCE = 4  # in series, between a level and a finer one
_WINDOW_SIZE = 4096
_MIN_CORRELATION = 0.5
_MAX_COMPARED_CHANNELS = 4
_NOISE_SIGMA, _BACKGROUND_SIGMA = 1, 8  # pixels


class Series(NamedTuple):
    title: str
    description: str
    plane_shape: tuple[int, int]
    pixel_size: float | None  # µm, if it is plausible
    is_8_bit: bool
    channel_count: int
    plane_count: int

    @property
    def is_large(self) -> bool:
        return math.prod(self.plane_shape) > stacks.MAX_IN_MEMORY_PIXELS


def find_non_specimens(file: TiledImageFile, series: Mapping[int, Series]) -> set[int]:
    """Return the scenes among the keys of `series` that are photos, masks or pyramid levels."""
    slides = [candidate for candidate in series.values() if candidate.pixel_size]
    return {
        scene
        for scene, candidate in series.items()
        if _is_marked(candidate) or _is_photo(candidate, slides) or _is_level(file, series, scene)
    }


def is_thumbnail_size(shape: tuple[int, int], full_shape: tuple[int, int]) -> bool:
    """Return whether `shape` fits a thumbnail of a field, or any level of a slide."""
    is_slide = math.prod(full_shape) > stacks.MAX_IN_MEMORY_PIXELS
    min_factor = _MIN_SLIDE_THUMBNAIL_FACTOR if is_slide else _MIN_THUMBNAIL_FACTOR
    return _is_downsampled_shape(shape, full_shape, min_factor)


def _is_downsampled_shape(
    shape: tuple[int, int], full_shape: tuple[int, int], min_factor: float
) -> bool:
    factor = full_shape[1] / shape[1]
    return factor >= min_factor and abs(full_shape[0] / factor - shape[0]) <= 2


def _is_marked(series: Series) -> bool:
    return bool(
        ASSOCIATED_TITLE.fullmatch(series.title)
        or _MASK_TITLE.fullmatch(series.title)
        or _ASSOCIATED_DESCRIPTION.search(series.description)
    )


def _is_photo(series: Series, slides: list[Series]) -> bool:
    """Return whether `series` is an unnamed, uncalibrated 8-bit plane beside calibrated ones."""
    if series.pixel_size or not series.is_8_bit or series.plane_count > 1:
        return False
    if not _GENERATED_TITLE.fullmatch(series.title):
        return False
    if math.prod(series.plane_shape) > _MAX_PHOTO_PIXELS or series.channel_count not in (1, 3):
        return False
    if any(slide.plane_shape == series.plane_shape for slide in slides):
        return False
    return any(
        slide.is_large or series.channel_count == 3 or (slide.is_8_bit and slide.channel_count == 3)
        for slide in slides
    )


def _is_level(file: TiledImageFile, series: Mapping[int, Series], scene: int) -> bool:
    """Return whether `scene` is a downsampled copy of a nearby scene."""
    level = series[scene]
    nearby = range(scene - _MAX_LEVEL_DISTANCE, scene + _MAX_LEVEL_DISTANCE + 1)
    for source_scene in sorted(series.keys() & nearby, key=lambda index: abs(index - scene)):
        source = series[source_scene]
        if not _is_downsampled_shape(level.plane_shape, source.plane_shape, _MIN_LEVEL_FACTOR):
            continue
        if (level.is_8_bit, level.channel_count) != (source.is_8_bit, source.channel_count):
            is_thumbnail = level.is_8_bit and not level.pixel_size
            if is_thumbnail and is_thumbnail_size(level.plane_shape, source.plane_shape):
                return True
            continue
        factor = source.plane_shape[1] / level.plane_shape[1]
        is_same_extent = not level.pixel_size or math.isclose(
            level.pixel_size, factor * (source.pixel_size or 0), rel_tol=0.05
        )
        if is_same_extent and source.is_large and source.pixel_size:
            return True
        # Two fields may have the same extent at different resolutions, so compare their pixels.
        with suppress(CellClassError, OSError):  # reading the scene reports the error
            fraction = min(1, _WINDOW_SIZE / max(source.plane_shape))
            windows = (_read_centre(file, index, fraction) for index in (source_scene, scene))
            correlation = _correlate_detail(*windows)
            if correlation > _MIN_CORRELATION or (math.isnan(correlation) and is_same_extent):
                return True
    return False


def _read_centre(file: TiledImageFile, scene: int, fraction: float) -> Array:
    """Return the central `fraction` of the height and width of one plane, summed over channels."""
    level = file.open_levels(scene)[0]
    region = []
    for axis, size in zip(level.axes, level.shape, strict=True):
        if axis in "YX":
            region.append(slice(round(size * (1 - fraction) / 2), round(size * (1 + fraction) / 2)))
        elif axis in "CS":
            region.append(slice(_MAX_COMPARED_CHANNELS))
        else:
            region.append(slice(size // 2, size // 2 + 1))
    window = stacks.to_numpy(create_lazy_array(file, scene, 0, level)[*region])
    other_axes = tuple(index for index, axis in enumerate(level.axes) if axis not in "YX")
    return np.asarray(np.nan_to_num(window.sum(other_axes, np.float32)))


def _correlate_detail(source: Array, level: Array) -> float:
    """Return the correlation of `level` with downsampled `source`; NaN if it is constant."""

    if np.ptp(level) == 0 or np.ptp(source) == 0:
        return math.nan if np.ptp(level) == 0 else 0.0
    methods = cv2.INTER_AREA, cv2.INTER_NEAREST
    images = [level, *(cv2.resize(source, level.shape[::-1], interpolation=i) for i in methods)]
    # Levels have their own compression noise, and different fields have the same illumination.
    details = [filter_band(image, _NOISE_SIGMA, _BACKGROUND_SIGMA) for image in images]
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.corrcoef([detail.ravel() for detail in details])[0, 1:]
    return float(np.nan_to_num(correlations).max())

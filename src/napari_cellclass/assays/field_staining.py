"""Measurement of a field's staining in and around its cells, without its artefacts."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass._utils.quantiles import compute_quantile
from napari_cellclass.assays.artefacts import (
    estimate_floor,
    find_bubbles,
    find_glare,
    find_precipitate,
    measure_sharpness,
    rasterize_boxes,
)
from napari_cellclass.assays.class_names import ARTEFACT_CLASSES, normalize_name
from napari_cellclass.assays.staining import MIN_VISIBLE_CELLS, Staining
from napari_cellclass.image.box import Box
from napari_cellclass.image.filters import filter_band
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane
from napari_cellclass.pipeline.measurement import BOX_COLUMNS
from napari_cellclass.pipeline.preprocessing import Preprocessing

_BIN_SIZE = 4  # pixels per bin edge
_MAX_WINDOW_SIZE = 6144  # pixels; of a larger plane, only the part around its median cell is read
_TYPICAL_QUANTILE = 0.75  # over cells; some patterns stain less than half of them
_MIN_TOP_CELLS, _MIN_TOP_FRACTION = 3, 0.05
_MIN_SIZED_CELLS = 3  # to estimate the cells' size and contrast
_DIAMETERS_PER_FIELD = 12  # assumed in a field with fewer
_MIN_STRUCTURE_TO_NOISE = 2.0  # times the noise: noise alone gives 0.5, real negative wells over 4
_MAX_BANDING = 0.7  # grey levels; quantization or JPEG artefacts in an empty field's shading
_GREY_LEVEL = 1 / 255
# With this few distinct pixel differences, the smallest is not the quantization step.
_MAX_SYNTHETIC_DIFFERENCES = 3


def measure_field_staining(
    plane: Plane,
    preprocessing: Preprocessing,
    cells: Mapping[str, Array],
    regions: Sequence[Region] = (),
) -> tuple[Staining, Mask]:
    """Return the staining of `plane` within `regions`, and a mask of the obscured `cells`.

    `cells` has the columns of a `Measurement`, for the cells that lie in `regions`.
    """
    window = _select_window(plane, cells)
    pixels = plane.read_box(*window) if plane.is_large else plane.loaded
    channel = preprocessing.extract_measured_channels(pixels)[0]
    channel /= np.float32(preprocessing.spec.white)
    image = _bin_pixels(channel)
    is_valid = _rasterize_analysed_area(plane, window, image.shape, regions)
    rows = np.flatnonzero(window.contains_points(cells["y"], cells["x"]))
    if "class" in cells:
        rows = rows[[normalize_name(name) not in ARTEFACT_CLASSES for name in cells["class"][rows]]]
    corners = np.column_stack([cells[name][rows] for name in BOX_COLUMNS]) - window[:2] * 2
    corners = ((corners + np.repeat([0, _BIN_SIZE - 1], 2)) // _BIN_SIZE).clip(0)
    boxes = [Box(*corner) for corner in corners.astype(int).tolist()]
    diameter = min(image.shape) / _DIAMETERS_PER_FIELD
    if len(boxes) >= _MIN_SIZED_CELLS:
        diameter = float(np.sqrt(np.median([box.area for box in boxes])))
    noise, grey_level = _estimate_noise(channel, np.quantile(image[is_valid], 0.3))

    floor = estimate_floor(image, diameter)
    artefacts = _find_artefacts(image, floor, boxes, is_valid, diameter, noise)
    is_artefact = np.any([np.zeros_like(is_valid), *artefacts.values()], axis=0)
    is_obscured = np.zeros(len(cells["y"]), bool)
    is_obscured[rows] = [is_artefact[box.slices].any() for box in boxes]
    boxes = [box for box, row in zip(boxes, rows, strict=True) if not is_obscured[row]]
    rows = rows[~is_obscured[rows]]
    if (is_valid & ~is_artefact).any():
        is_valid &= ~is_artefact
    background = float(np.quantile(image[is_valid], 0.05))
    peaks = cells["peak"][rows]
    if "glare" in artefacts:  # it also extends beyond its mask
        stray_light = (floor - background).clip(0)
        image = image - stray_light
        peaks = peaks - [stray_light[box.slices].mean() for box in boxes]

    if preprocessing.segmentation_indices == preprocessing.measured_indices:
        has_structure = _has_structure(image, is_valid, _MAX_BANDING * grey_level)
    else:  # cells are visible in the counterstain, but a constant channel has failed
        counterstain = _bin_pixels(preprocessing.extract_segmentation_input(pixels).mean(axis=0))
        has_structure = np.quantile(image[is_valid], 0.99) > background and _has_structure(
            counterstain, is_valid, 0
        )
    level, top, nuclear, cytoplasmic = _measure_levels(image, boxes, is_valid, diameter, background)
    fine_boxes = [Box(*(2 * edge for edge in box)) for box in boxes]
    staining = Staining(
        background=background,
        level=level,
        peak=max(level, np.quantile(peaks, _TYPICAL_QUANTILE)) if boxes else level,
        cells=len(boxes),
        noise=noise,
        units=preprocessing.units,
        shows_cells=len(boxes) >= MIN_VISIBLE_CELLS and has_structure,
        top=top,
        nuclear=nuclear,
        cytoplasmic=cytoplasmic,
        sharpness=measure_sharpness(_bin_pixels(channel, _BIN_SIZE // 2), fine_boxes)
        if boxes
        else None,
        diameter=diameter * _BIN_SIZE if len(boxes) >= _MIN_SIZED_CELLS else None,
        artefacts=tuple(artefacts),
        obscured=is_obscured.sum(),
    )
    return staining, is_obscured


def _select_window(plane: Plane, cells: Mapping[str, Array]) -> Box:
    sizes = np.minimum(plane.shape, _MAX_WINDOW_SIZE if plane.is_large else plane.shape)
    centre = [np.median(cells[axis]) for axis in "yx"] if len(cells["y"]) else (0, 0)
    start = (centre - sizes / 2).clip(0, plane.shape - sizes).astype(int)
    return Box(*start.tolist(), *(start + sizes).tolist())


def _rasterize_analysed_area(
    plane: Plane, window: Box, shape: tuple[int, int], regions: Sequence[Region]
) -> Mask:
    """Return a mask of the bins of `window` that lie in `regions` and are not padding."""
    y, x = np.indices(shape).reshape(2, -1) * _BIN_SIZE + np.array(window[:2])[:, None]
    is_valid = np.full(len(y), not regions)
    for region in regions:
        is_valid |= region.contains_points(y + _BIN_SIZE / 2, x + _BIN_SIZE / 2)
    is_valid = is_valid.reshape(shape)
    if not plane.is_large and plane.padding is not None:
        is_valid &= _bin_pixels(plane.padding.astype(np.float32)) == 0
    return is_valid if is_valid.any() else ~is_valid


def _find_artefacts(
    image: Array, floor: Array, boxes: Sequence[Box], is_valid: Mask, diameter: float, noise: float
) -> dict[str, Mask]:
    """Return the mask of each kind of artefact that occurs where `is_valid`."""
    detail = image - floor
    has_cells = len(boxes) >= _MIN_SIZED_CELLS
    contrasts = (
        [detail[box.slices].max() for box in boxes]
        if has_cells
        else [np.quantile(detail[is_valid], 0.9)]
    )
    contrast = max(float(np.median(contrasts)), 2 * noise)
    masks = {"a bubble": find_bubbles(image, boxes, diameter, contrast) & is_valid}
    is_valid = is_valid & ~masks["a bubble"]
    if is_valid.any():
        background = float(np.quantile(image[is_valid], 0.05))
        masks["glare"] = find_glare(floor, background, contrast, noise) & is_valid
    if has_cells and is_valid.any():
        masks["precipitate"] = find_precipitate(image, floor, boxes, is_valid, diameter)
    return {kind: mask for kind, mask in masks.items() if mask.any()}


def _measure_levels(
    image: Array, boxes: Sequence[Box], is_valid: Mask, diameter: float, background: float
) -> list[float]:
    """Return the `level`, `top`, `nuclear` and `cytoplasmic` of a `Staining`."""
    if not boxes:
        return [float(np.quantile(image[is_valid], 0.95)), 0, 0, 0]
    is_cytoplasm = is_valid & ~rasterize_boxes(boxes, image.shape)
    levels = []
    for box in boxes:
        surroundings = box.with_margin(round(diameter / 2), image.shape).slices
        nucleus = image[box.slices]
        inset_y, inset_x = np.array(nucleus.shape) // 4
        samples = (
            image[surroundings][is_valid[surroundings]],
            nucleus[inset_y : -inset_y or None, inset_x : -inset_x or None],
            image[surroundings][is_cytoplasm[surroundings]],
        )
        levels.append(
            [
                compute_quantile(sample.ravel(), 0.95) if sample.size else background
                for sample in samples
            ]
        )
    whole, nuclear, cytoplasmic = np.transpose(levels)
    top_count = max(_MIN_TOP_CELLS, round(_MIN_TOP_FRACTION * len(boxes)))
    top = np.sort(nuclear)[-top_count:][0]
    return [np.quantile(whole, _TYPICAL_QUANTILE), top, np.median(nuclear), np.median(cytoplasmic)]


def _estimate_noise(channel: Array, dim_level: float) -> tuple[float, float]:
    """Return the noise of the pixels below `dim_level`, and the quantization step."""
    rows = channel[::_BIN_SIZE]
    differences = np.abs(np.diff(rows, axis=1))
    dim_differences = differences[rows[:, 1:] + rows[:, :-1] <= 2 * dim_level]
    is_synthetic = len(np.unique(differences[::_BIN_SIZE])) <= _MAX_SYNTHETIC_DIFFERENCES
    grey_level = _GREY_LEVEL if is_synthetic else float(differences[differences > 0].min())
    # A dim field's noise can be below one grey level, which is the lower bound.
    return max(float(dim_differences.mean()) if dim_differences.size else 0, grey_level), grey_level


def _bin_pixels(channel: Array, bin_size: int = _BIN_SIZE) -> Array:
    size = [-(-length // bin_size) for length in channel.shape[::-1]]
    return cv2.resize(channel, size, interpolation=cv2.INTER_AREA)


def _has_structure(image: Array, is_valid: Mask, min_contrast: float) -> bool:
    """Return whether cell-scale contrast in `image` exceeds the noise and `min_contrast`."""
    differences = np.abs(image - np.roll(image, (1, 1), (0, 1)))[is_valid]
    noise = max(np.median(differences), differences.mean() / 2)  # the median of a dark frame is 0
    contrast = np.ptp(np.quantile(filter_band(image, 2, 6)[is_valid], [0.05, 0.95]))
    return bool(contrast > max(_MIN_STRUCTURE_TO_NOISE * noise, min_contrast))

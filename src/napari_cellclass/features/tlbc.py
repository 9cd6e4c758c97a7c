"""The thresholded local binary count, with the HEp-2 paper's area, mean and entropy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int32, Int64
from napari_cellclass._utils.jit import kernel
from napari_cellclass._utils.parallel import run_in_chunks
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.cells import (
    BOTTOM,
    KEY,
    LEFT,
    RIGHT,
    TOP,
    Cells,
    compute_frame_radius,
    get_plane_view,
)
from napari_cellclass.features.families import Family
from napari_cellclass.image.normalise import MAX_INTENSITY, as_numeric_array
from napari_cellclass.recipes import Recipe

BIN_COUNT = 9
NAMES = (*(f"tlbc_{count}" for count in range(BIN_COUNT)), "tlbc_area", "tlbc_mean", "tlbc_entropy")
_AREA, _MEAN, _ENTROPY = range(BIN_COUNT, len(NAMES))
_GREY_LEVELS = 256
# In normalised grey levels: more than float32's rounding, less than a step of a 16-bit image.
# Without it, a difference of exactly τ would count or not according to the image's type.
_ROUNDING_TOLERANCE = 1e-3


def tlbc(image: ArrayLike, mask: ArrayLike | None = None, tau: float = 2) -> Float64:
    """Return the distribution of the thresholded local binary count [1]_.

    Parameters
    ----------
    image : (y, x) array
        Used as given; the paper normalises it to 0-255 first.
    mask : (y, x) array, optional
        Only windows centred where this is above 0 count. Their neighbours may lie outside it.
    tau : float
        A neighbour counts if it exceeds the centre by more than this, in the image's units.

    Returns
    -------
    (9,) float64 array
        The fraction of 3 × 3 windows in which 0, 1, ... 8 neighbours count. Windows that leave the
        image or contain a non-finite pixel are excluded; if none remains, all nine are 0.

    References
    ----------
    .. [1] A. P. S. Susaiyah, S. P. Pathan and R. Swaminathan, "Classification of indirect
           immunofluorescence images using thresholded local binary count features", Current
           Directions in Biomedical Engineering, 2016. :DOI:`10.1515/cdbme-2016-0106`

    Examples
    --------
    >>> tlbc([[9, 8, 7], [6, 5, 4], [3, 2, 1]], tau=2)
    array([0., 0., 1., 0., 0., 0., 0., 0., 0.])
    """
    image = as_numeric_array(image)
    counts = compute_tlbc_map(image, tau)[1:-1, 1:-1]
    is_finite = np.isfinite(image)
    is_finite = is_finite[:-2] & is_finite[1:-1] & is_finite[2:]
    is_counted = is_finite[:, :-2] & is_finite[:, 1:-1] & is_finite[:, 2:]
    if mask is not None:
        mask = np.asarray(mask)
        if mask.shape != image.shape:
            raise CellClassError(
                f"The mask has shape {mask.shape} and the image {image.shape}. "
                "Pass a mask of the image's shape."
            )
        is_counted &= mask[1:-1, 1:-1] > 0
    histogram = np.bincount(counts[is_counted], minlength=BIN_COUNT)
    return histogram / max(int(histogram.sum()), 1)


def compute_tlbc_map(image: ArrayLike, tau: float = 2) -> NDArray[np.uint8]:
    """Count, for each pixel, the neighbours that exceed it by more than `tau`.

    Parameters
    ----------
    image : (y, x) array
        Used as given. NaN exceeds nothing, and nothing exceeds it.
    tau : float
        In the image's units.

    Returns
    -------
    (y, x) uint8 array
        0-8. Border pixels have no complete window, and are 0.

    Examples
    --------
    >>> tlbc_map([[9, 8, 7], [6, 5, 4], [3, 2, 1]], tau=0)[1]
    array([0, 4, 0], dtype=uint8)
    """
    image = as_numeric_array(image)
    if image.ndim != 2:
        raise CellClassError(
            f"The image has shape {image.shape}. Pass one grey plane of shape (y, x)."
        )
    if not tau >= 0:
        raise CellClassError(f"tau must be 0 or more grey levels, not {tau}.")
    counts = np.zeros(image.shape, np.uint8)
    _count_brighter(np.require(image, np.float64, ["C", "W", "A"]), float(tau), counts)
    return counts


def measure_tlbc(cells: Cells, recipe: Recipe) -> Array:
    """Measure TLBC, area, mean and entropy over each cell's normalised frame; add the category."""
    values = np.zeros((len(cells.channels), len(cells), len(NAMES)))
    bounds = np.empty((len(cells), 2))
    percentiles = recipe.low_percentile, recipe.high_percentile
    for pixels, out in zip(cells.pixels, values, strict=True):
        frame_arguments = pixels, cells.cell_layout, cells.frames, bounds
        if recipe.normalisation == "minmax":
            run_in_chunks(_compute_frame_extrema, len(cells), *frame_arguments, min_chunk_size=256)
        else:
            run_in_chunks(_compute_frame_percentiles, len(cells), *frame_arguments, *percentiles)
        kernel_arguments = pixels, cells.cell_layout, bounds, cells.labels, recipe.tau, out
        run_in_chunks(_measure_chunk, len(cells), *kernel_arguments, min_chunk_size=64)
    values[:, :, _AREA] = cells.area * cells.zoom**2
    return np.hstack([*values, cells.positive[:, None]])


@kernel
def _count_brighter(image: Float64, tau: float, counts: Array) -> None:
    """Fill `counts` for all pixels except the border."""
    height, width = image.shape
    for y in range(height - 2):
        for x in range(width - 2):
            centre = image[y + 1, x + 1]
            count = 0
            for offset_y in range(3):
                for offset_x in range(3):
                    count += image[y + offset_y, x + offset_x] - centre > tau
            counts[y + 1, x + 1] = count


@kernel
def _compute_frame_extrema(
    start: int, stop: int, pixels: Float32, cell_layout: Int64, frames: Int64, bounds: Float64
) -> None:
    for cell in range(start, stop):
        plane = get_plane_view(pixels, cell_layout[cell])
        top, left, bottom, right = frames[cell]
        minimum = maximum = plane[top, left]
        for y in range(top, bottom):
            row = plane[y, left:right]
            for x in range(len(row)):
                minimum, maximum = min(minimum, row[x]), max(maximum, row[x])
        bounds[cell, 0], bounds[cell, 1] = minimum, maximum


@kernel
def _compute_frame_percentiles(
    start: int,
    stop: int,
    pixels: Float32,
    cell_layout: Int64,
    frames: Int64,
    bounds: Float64,
    low: float,
    high: float,
) -> None:
    for cell in range(start, stop):
        top, left, bottom, right = frames[cell]
        frame = get_plane_view(pixels, cell_layout[cell])[top:bottom, left:right]
        bounds[cell, 0], bounds[cell, 1] = np.percentile(frame, (low, high))


@kernel
def _measure_chunk(
    start: int,
    stop: int,
    pixels: Float32,
    cell_layout: Int64,
    bounds: Float64,
    labels: Int32,
    tau: float,
    out: Float64,
) -> None:
    for cell in range(start, stop):
        layout = cell_layout[cell]
        plane, keys = get_plane_view(pixels, layout), get_plane_view(labels, layout)
        top, left = max(layout[TOP] - 1, 0), max(layout[LEFT] - 1, 0)
        height = min(layout[BOTTOM] + 1, plane.shape[0]) - top
        width = min(layout[RIGHT] + 1, plane.shape[1]) - left
        minimum = bounds[cell, 0]
        span = bounds[cell, 1] - bounds[cell, 0]
        gain = MAX_INTENSITY / span if span > 0 else 0.0
        patch = np.empty((height, width))
        for y in range(height):
            row = plane[top + y, left : left + width]
            for x in range(width):
                patch[y, x] = min(max((row[x] - minimum) * gain, 0.0), MAX_INTENSITY)
        counts = np.zeros((height, width), np.uint8)
        _count_brighter(patch, tau + _ROUNDING_TOLERANCE, counts)

        histogram = np.zeros(_GREY_LEVELS, np.int64)
        area = window_count = 0
        total = 0.0
        for y in range(height):
            row_keys = keys[top + y, left : left + width]
            for x in range(width):
                if row_keys[x] != layout[KEY]:
                    continue
                area += 1
                total += patch[y, x]
                histogram[int(patch[y, x] + (0.5 + _ROUNDING_TOLERANCE))] += 1
                if 0 < y < height - 1 and 0 < x < width - 1:
                    window_count += 1
                    out[cell, counts[y, x]] += 1
        for count in range(BIN_COUNT):
            out[cell, count] /= max(window_count, 1)
        out[cell, _MEAN] = total / area
        for frequency in histogram:
            if frequency > 0:
                out[cell, _ENTROPY] += frequency / area * np.log2(area / frequency)


FAMILY = Family(
    measure_tlbc, "channel", NAMES, lambda radius, *_: compute_frame_radius(radius), ("positive",)
)

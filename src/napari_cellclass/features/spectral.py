"""The centroblast paper's colour texture: the first principal axis of each channel's spectrum."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int64
from napari_cellclass._utils.jit import fast_kernel, kernel
from napari_cellclass._utils.parallel import map_threads
from napari_cellclass.features.cells import Cells, compute_frame_radius, get_plane_view
from napari_cellclass.features.families import Family
from napari_cellclass.image.colour import compute_hue_and_intensity, convert_to_lab, to_rgb_pixels
from napari_cellclass.recipes import Recipe

CHANNELS = ("red", "green", "blue", "hue", "intensity", "lightness", "lab_a", "lab_b")
NAMES = tuple(f"{kind}_{channel}" for kind in ("spectral", "eigenvalue") for channel in CHANNELS)
# Small enough for a batch to fit in the CPU cache.
_BATCH_PIXELS = 1 << 15
_CONVERGENCE_TOLERANCE = 1e-7  # the norm of the eigenvector's change in one power iteration
_MAX_ITERATIONS = 5000


def spectral(rgb: ArrayLike) -> dict[str, float]:
    """Measure a crop's colour texture in the Fourier domain [1]_.

    For each of R, G, B, H and I of HSI, and L, a and b, let S be the magnitude of the Fourier
    transform, μ its mean, and C = (S − μ)(S − μ)ᵀ.

    Parameters
    ----------
    rgb : (y, x, 3) array
        Integers of 8, 12 or 16 bits, or floats on 0-1 or 0-255. NaN is taken as white. The
        values depend on the crop's size, so compare only crops of one size.

    Returns
    -------
    dict of 16 floats
        ``spectral_<channel>``, the variance of C's first eigenvector (equation 6), for the eight
        channels; then ``eigenvalue_<channel>``, C's first eigenvalue.

    References
    ----------
    .. [1] K. Belkacem-Boussaid, O. Sertel, G. Lozanski, A. Shana'aah and M. Gurcan, "Extraction of
           color features in the spectral domain to recognize centroblasts in histopathology",
           Conf Proc IEEE Eng Med Biol Soc 2009:3685-3688, section III B.
           :DOI:`10.1109/IEMBS.2009.5334727`

    Examples
    --------
    >>> features = spectral(np.full((2, 2, 3), 10, np.uint8))
    >>> round(features["spectral_red"], 4), round(features["eigenvalue_red"])
    (0.3618, 1047)
    """
    return dict(zip(NAMES, _compute_features(to_rgb_pixels(rgb)[:, None])[0].tolist(), strict=True))


def compute_power_spectra(rgb: Float32) -> dict[str, Array]:
    """Return the centred log power spectrum of each of `CHANNELS`, for (3, y, x) `rgb`."""
    return {
        name: np.log1p(np.abs(fft.fftshift(fft.fft2(channel))) ** 2)
        for name, channel in zip(CHANNELS, _convert_to_channels(rgb), strict=True)
    }


def _convert_to_channels(rgb: Float32) -> tuple[Array, ...]:
    return *rgb, *compute_hue_and_intensity(rgb), *convert_to_lab(rgb)


def measure_spectral(cells: Cells, recipe: Recipe) -> Array:
    """Measure a square of `recipe.window` model pixels, centred on each cell's frame."""
    values = np.empty((len(cells), len(NAMES)))
    batch_size = max(1, _BATCH_PIXELS // recipe.window**2)

    def measure_batch(start: int) -> None:
        rows = slice(start, start + batch_size)
        cell_layout, frames, zoom = cells.cell_layout[rows], cells.frames[rows], cells.zoom[rows]
        values[rows] = _compute_features(
            _sample_windows(cells.pixels, cell_layout, frames, zoom, recipe.window)
        )

    map_threads(measure_batch, range(0, len(cells), batch_size))
    return values


def _compute_features(windows: Float32) -> Float64:
    """Compute (cells, 16) features from (3, cells, y, x) RGB `windows`."""
    out = np.empty((2, len(CHANNELS), windows.shape[1]))
    for index, channel in enumerate(_convert_to_channels(windows)):
        half_spectra = np.ascontiguousarray(np.abs(fft.rfft2(channel)))
        _compute_first_eigenpairs(half_spectra, windows.shape[3], out[0, index], out[1, index])
    return out.reshape(len(NAMES), -1).T


@kernel
def _compute_taps(
    first: int, stop: int, size: int, zoom: float, window_size: int
) -> tuple[Int64, Float32]:
    """Return each sample's two source indices along one axis, and the weight of the second."""
    pairs, weights = np.empty((window_size, 2), np.int64), np.empty(window_size, np.float32)
    # Starting on a pixel leaves an unzoomed window uninterpolated, and so its spectrum unblurred.
    origin = np.floor((first + stop - 1 - (window_size - 1) / zoom) / 2)
    for sample in range(window_size):
        position = origin + sample / zoom
        lower_index = np.floor(position)
        weights[sample] = position - lower_index
        for tap in range(2):
            wrapped_index = (int(lower_index) + tap) % (2 * size)
            pairs[sample, tap] = min(wrapped_index, 2 * size - 1 - wrapped_index)
    return pairs, weights


@kernel
def _sample_windows(
    pixels: Float32, cell_layout: Int64, frames: Int64, zoom: Float64, window_size: int
) -> Float32:
    """Sample (3, cells, side, side) windows bilinearly, mirrored where they leave the plane."""
    windows = np.empty((3, len(cell_layout), window_size, window_size), np.float32)
    for cell in range(len(cell_layout)):
        top, left, bottom, right = frames[cell]
        height, width = get_plane_view(pixels[0], cell_layout[cell]).shape
        rows, y_weights = _compute_taps(top, bottom, height, zoom[cell], window_size)
        columns, x_weights = _compute_taps(left, right, width, zoom[cell], window_size)
        for channel in range(3):
            plane = get_plane_view(pixels[channel], cell_layout[cell])
            for y in range(window_size):
                upper, lower = plane[rows[y, 0]], plane[rows[y, 1]]
                for x in range(window_size):
                    left_x, right_x = columns[x, 0], columns[x, 1]
                    above = upper[left_x] + x_weights[x] * (upper[right_x] - upper[left_x])
                    below = lower[left_x] + x_weights[x] * (lower[right_x] - lower[left_x])
                    windows[channel, cell, y, x] = above + y_weights[y] * (below - above)
    return windows


@fast_kernel
def _compute_first_eigenpairs(
    half_spectra: Float32, width: int, variances: Float64, eigenvalues: Float64
) -> None:
    """Compute the first eigenpair of each C from the `half_spectra` of a real FFT."""
    cell_count, height, half_width = half_spectra.shape
    centred, eigenvector = np.empty((height, width)), np.empty(height)
    for cell in range(cell_count):
        total = 0.0
        for y in range(height):
            row, opposite = half_spectra[cell, y], half_spectra[cell, (height - y) % height]
            for x in range(half_width):
                centred[y, x] = row[x]
            for x in range(half_width, width):
                centred[y, x] = opposite[width - x]
            for x in range(width):
                total += centred[y, x]
        mean = total / (height * width)
        for y in range(height):
            for x in range(width):
                centred[y, x] -= mean
        eigenvalues[cell] = _run_power_iteration(centred, eigenvector)
        component_sum = 0.0
        for y in range(height):
            component_sum += eigenvector[y]
        variances[cell] = max(1 / height - (component_sum / height) ** 2, 0.0)  # of a unit vector


@fast_kernel
def _run_power_iteration(matrix: Float64, eigenvector: Float64) -> float:
    """Return the first eigenvalue of matrix @ matrix.T, and write its unit `eigenvector`."""
    height, width = matrix.shape
    projection, product = np.empty(width), np.empty(height)
    for y in range(height):
        eigenvector[y] = 1 / (1 + y) ** 2  # an asymmetric initial guess, near a typical solution
    norm = 0.0
    for _ in range(_MAX_ITERATIONS):
        for x in range(width):
            projection[x] = 0.0
        for y in range(height):
            weight = eigenvector[y]
            for x in range(width):
                projection[x] += weight * matrix[y, x]
        sum_squares = 0.0
        for y in range(height):
            entry = 0.0
            for x in range(width):
                entry += matrix[y, x] * projection[x]
            product[y] = entry
            sum_squares += entry * entry
        norm = sum_squares**0.5
        squared_change = 0.0
        for y in range(height):
            # Every vector is an eigenvector of a zero matrix, so use the first basis vector.
            entry = product[y] / norm if norm > 0 else 1.0 * (y == 0)
            squared_change += (entry - eigenvector[y]) ** 2
            eigenvector[y] = entry
        if squared_change < _CONVERGENCE_TOLERANCE**2:
            break
    return norm


def _compute_read_radius(radius: Float64, zoom: float, recipe: Recipe) -> Float64:
    """Return the read radius. The window is centred on the frame, not on the centroid."""
    return np.maximum(compute_frame_radius(radius), radius + recipe.window / 2 / zoom + 2)


FAMILY = Family(measure_spectral, "rgb", NAMES, _compute_read_radius)

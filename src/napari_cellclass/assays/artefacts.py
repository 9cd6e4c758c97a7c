"""Detection of air bubbles, glare, precipitate and defocus in a HEp-2 field."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy import ndimage

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.image.box import Box
from napari_cellclass.image.filters import filter_band

# Lengths are in nuclear diameters.
_MIN_BUBBLE_RADIUS = 1.1  # above that of a whole cell
_RIM_HALF_WIDTH = 0.35
_MIN_RIM_COVERAGE = 0.85  # of the part of a circle that is in the image and clear of nuclei
_MIN_VISIBLE_ARC = 0.2
_MIN_RIM_LENGTH = 14  # in half-widths; a shorter arc may be a cell's outline
_MIN_RIM_CONTRAST = 0.1  # relative to the cells' contrast
_RIM_SAMPLE_COUNT = 120
_MAX_BUBBLE_CANDIDATES = 5
_LINE_FRACTION = 0.06  # of the pixels, which are candidates for a rim
_MAX_LINE_POINTS, _MIN_CIRCLE_POINTS = 1200, 20
_TRIAL_COUNT = 3000
_MAX_RADIAL_ERROR = 2.5  # in pixels
_MAX_NORMAL_ERROR = 0.15  # in radians
_FLOOR_WIDTH = 3.0  # structures narrower than this are not glare
_MIN_GLARE_CONTRAST = 1.2  # relative to the cells' contrast
_MIN_GLARE_TO_NOISE = 6.0
_DOT_WIDTH, _SPECK_WIDTH = 0.3, 0.6
_CLEAN_CELL_QUANTILE = 0.3  # over cells, since most of them may touch a speck
# Relative to the cells' contrast. The higher one is for specks that outshine the cells' own grain.
_SPECK_CONTRASTS = (4.0, 9.0)
_MIN_SPECKS = 5  # on the cells, and between them
_MAX_SPECK_COVERAGE = 0.14  # of the area on the cells; denser specks are granular staining
_MIN_DISTANT_DENSITY = 0.5  # relative to the density of specks on the cells
_FINE_SIGMAS, _COARSE_SIGMAS = (0.8, 1.6), (2.0, 4.0)  # in pixels


def estimate_floor(image: Array, diameter: float) -> Array:
    """Return `image` without the structures of a cell's size or less."""
    smoothed = cv2.GaussianBlur(image, (0, 0), 1)
    return _open_image(smoothed, _FLOOR_WIDTH * diameter)


def find_glare(floor: Array, background: float, contrast: float, noise: float) -> Mask:
    """Return where `floor` exceeds `background` by more than the cells' `contrast` explains."""
    return np.asarray(
        floor - background > max(_MIN_GLARE_CONTRAST * contrast, _MIN_GLARE_TO_NOISE * noise)
    )


def find_bubbles(image: Array, boxes: Sequence[Box], diameter: float, contrast: float) -> Mask:
    """Return a mask of the discs that are larger than a cell and have a bright or a dark rim."""
    mask = np.zeros(image.shape, np.uint8)
    width = max(_RIM_HALF_WIDTH * diameter, 3)
    is_nucleus = rasterize_boxes(boxes, image.shape, 1)
    for y, x, radius in _propose_circles(image, is_nucleus, diameter):
        if _has_rim(image, is_nucleus, (y, x), radius, width, _MIN_RIM_CONTRAST * contrast):
            cv2.circle(mask, (round(x), round(y)), round(radius + width), [1], cv2.FILLED)
    return mask > 0


def find_precipitate(
    image: Array, floor: Array, boxes: Sequence[Box], is_valid: Mask, diameter: float
) -> Mask:
    """Return a mask of the bright specks, if they are as dense between the cells as on them.

    A pattern's dots are confined to the cells, whose nuclei have the bounding `boxes`.
    """
    is_on_cell = rasterize_boxes(boxes, image.shape, round(diameter / 4))
    near_area, distant_area = (is_on_cell & is_valid).sum(), (~is_on_cell & is_valid).sum()
    detail = _open_image(image, _DOT_WIDTH * diameter) - floor
    contrast = np.quantile([detail[box.slices].max() for box in boxes], _CLEAN_CELL_QUANTILE)
    excess = image - _open_image(image, _SPECK_WIDTH * diameter)
    # Unlike specks, stained cytoplasm covers enough of a field to raise this quantile.
    contrast = max(contrast, 2 * np.quantile(excess[is_valid], 0.8))
    for factor in _SPECK_CONTRASTS:
        is_speck = (excess > factor * contrast) & is_valid
        _, _, statistics, centroids = cv2.connectedComponentsWithStats(is_speck.astype(np.uint8))
        x, y = centroids[1:][statistics[1:, 2:4].max(axis=1) <= diameter].round().astype(int).T
        near_count = is_on_cell[y, x].sum()
        distant_count = len(y) - near_count
        if (
            min(near_count, distant_count) >= _MIN_SPECKS
            and distant_count * near_area >= _MIN_DISTANT_DENSITY * near_count * distant_area
            and (is_speck & is_on_cell).sum() <= _MAX_SPECK_COVERAGE * near_area
        ):
            return np.asarray(ndimage.binary_dilation(is_speck, iterations=2))
    return np.zeros_like(is_valid)


def measure_sharpness(image: Array, boxes: Sequence[Box]) -> float:
    """Return the median ratio of fine to coarse contrast in `boxes`, corrected for noise."""
    kernel = np.outer([1, -2, 1], [1, -2, 1]) / 6  # removes structure and has unit noise gain
    residuals = np.abs(cv2.filter2D(image, -1, kernel))
    noise = 1.48 * np.median([np.median(residuals[box.slices]) for box in boxes])
    impulse = np.pad(np.full((1, 1), noise, np.float32), 30)
    energies = []
    for sigmas in (_FINE_SIGMAS, _COARSE_SIGMAS):
        squares = filter_band(image, *sigmas) ** 2
        noise_energy = (filter_band(impulse, *sigmas) ** 2).sum()
        energies.append([max(squares[box.slices].mean() - noise_energy, 1e-12) for box in boxes])
    return float(np.sqrt(np.median(np.divide(energies[0], energies[1]))))


def rasterize_boxes(boxes: Sequence[Box], shape: tuple[int, int], margin: int = 0) -> Mask:
    mask = np.zeros(shape, bool)
    for box in boxes:
        mask[box.with_margin(margin, shape).slices] = True
    return mask


def _open_image(image: Array, width: float) -> Array:
    kernel = np.ones((2 * max(round(width / 2), 1) + 1,) * 2, np.uint8)
    return cv2.morphologyEx(image, cv2.MORPH_OPEN, kernel)


def _propose_circles(image: Array, is_nucleus: Mask, diameter: float) -> Iterator[Array]:
    """Yield the y, x and radius of circles along thin lines between the nuclei, by RANSAC."""
    points, normals = _find_line_points(image, is_nucleus, max(diameter / 10, 1.5))
    generator = np.random.default_rng(0)
    for _ in range(_MAX_BUBBLE_CANDIDATES):
        if len(points) < _MIN_CIRCLE_POINTS:
            return
        # Each circle passes through two points, and has its centre on the first one's normal.
        first, second = generator.integers(len(points), size=(2, _TRIAL_COUNT))
        chords = points[second] - points[first]
        signed_radii = np.abs(chords) ** 2 / (2 * (chords * normals[first].conj()).real + 1e-6)
        centres, radii = points[first] + signed_radii * normals[first], np.abs(signed_radii)
        is_plausible = _is_on_circle(points[second], normals[second], centres, radii)
        is_plausible &= (radii > _MIN_BUBBLE_RADIUS * diameter) & (radii < max(image.shape))
        if not is_plausible.any():
            return
        inliers = _is_on_circle(
            points, normals, centres[is_plausible, None], radii[is_plausible, None]
        )
        is_inlier = inliers[inliers.sum(axis=1).argmax()]
        for _ in range(2):
            centre, radius = _fit_circle(points[is_inlier])
            is_inlier = is_inlier | _is_on_circle(points, normals, centre, radius)
        yield np.array([centre.imag, centre.real, radius])
        points, normals = points[~is_inlier], normals[~is_inlier]


def _find_line_points(image: Array, is_excluded: Mask, sigma: float) -> tuple[Array, Array]:
    """Return points on the strongest ridges and valleys, and their normals, as x + iy."""
    smoothed = cv2.GaussianBlur(image, (0, 0), sigma)
    xx, yy, xy = (cv2.Sobel(smoothed, -1, *orders) for orders in ((2, 0), (0, 2), (1, 1)))
    anisotropy = np.sign(xx + yy) * (xx - yy + 2j * xy)  # its angle is twice that of the normal
    strength = np.minimum(np.abs(anisotropy), np.abs(xx + yy)) * ~is_excluded
    y, x = np.nonzero(strength > np.quantile(strength, 1 - _LINE_FRACTION))
    sample = np.random.default_rng(0).permutation(len(y))[:_MAX_LINE_POINTS]
    y, x = y[sample], x[sample]
    return x + 1j * y, np.exp(0.5j * np.angle(anisotropy[y, x]))


def _is_on_circle(
    points: Array, normals: Array, centre: Array | complex, radius: Array | float
) -> Mask:
    offsets = (points - centre) * normals.conj()  # real if the normal points to the centre
    is_near = np.abs(np.abs(offsets) - radius) < _MAX_RADIAL_ERROR
    return np.asarray(is_near & (np.abs(offsets.imag) < _MAX_NORMAL_ERROR * radius))


def _fit_circle(points: Array) -> tuple[complex, float]:
    design = np.column_stack([2 * points.real, 2 * points.imag, np.ones(len(points))])
    x, y, _ = np.linalg.lstsq(design, np.abs(points) ** 2)[0]
    return complex(x, y), float(np.abs(points - complex(x, y)).mean())


def _has_rim(
    image: Array,
    is_nucleus: Mask,
    centre: tuple[float, float],
    radius: float,
    width: float,
    min_contrast: float,
) -> bool:
    """Return whether a ridge or a valley follows the circle, to within `width` pixels."""
    angles = np.linspace(0, 2 * np.pi, _RIM_SAMPLE_COUNT, endpoint=False)[:, None]
    radii = radius + width * np.linspace(-1.6, 1.6, 17)
    coordinates = [centre[0] + radii * np.sin(angles), centre[1] + radii * np.cos(angles)]
    profiles = ndimage.map_coordinates(image, coordinates, order=1, cval=np.nan)
    is_visible = ~np.isnan(profiles).any(axis=1)
    is_visible &= ~ndimage.map_coordinates(is_nucleus, coordinates, order=0)[:, [0, -1]].any(axis=1)
    profiles = profiles[is_visible]
    if is_visible.mean() < _MIN_VISIBLE_ARC or (
        2 * np.pi * radius * is_visible.mean() < _MIN_RIM_LENGTH * width
    ):
        return False
    for signed in (profiles, -profiles):
        heights = signed[:, 4:-4].max(axis=1) - np.maximum(signed[:, 0], signed[:, -1])
        if (heights > max(min_contrast, np.median(heights) / 4)).mean() >= _MIN_RIM_COVERAGE:
            return True
    return False

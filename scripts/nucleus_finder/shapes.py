"""Nucleus layouts and textures shared by all synthetic fields."""

from dataclasses import dataclass

import cv2
import numba
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.segmentation.network.targets import compute_edge_distance

FIELD_SIZE = 320  # pixels
SHAPE = (FIELD_SIZE, FIELD_SIZE)
ROWS, COLUMNS = np.indices(SHAPE, np.float32)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def blur_image(image: Array, sigma: float) -> Float32:
    image = image.astype(np.float32, copy=False)
    if sigma < 4:
        return cv2.GaussianBlur(image, (0, 0), sigma)
    downsampled = cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(downsampled, (0, 0), sigma / 4), image.shape[1::-1])


def generate_noise(rng: Generator, feature_size: float, image_size: int = FIELD_SIZE) -> Float32:
    """Return smooth noise with features `feature_size` pixels wide.

    Its standard deviation is near 1.
    """
    grid_size = int(image_size / max(feature_size, 1)) + 2
    noise = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(noise, (image_size, image_size), interpolation=cv2.INTER_CUBIC)


def generate_soft_mask(
    rng: Generator, feature_size: float, threshold: float, steepness: float = 4
) -> Float32:
    """Return a soft mask that is 1 where noise of `feature_size` exceeds `threshold`."""
    return np.clip((generate_noise(rng, feature_size) - threshold) * steepness + 0.5, 0, 1)


def draw_fibres(rng: Generator, width: float) -> Float32:
    """Return wavy horizontal streaks, `width` pixels wide."""
    row_count = int(FIELD_SIZE / max(width, 1)) + 2
    column_count = int(FIELD_SIZE / width / rng.uniform(5, 20)) + 2
    noise = rng.standard_normal((row_count, column_count), np.float32)
    streaks = cv2.resize(noise, SHAPE, interpolation=cv2.INTER_CUBIC)
    rows = (
        ROWS
        + rng.uniform(4, 25) * generate_noise(rng, 90)
        + rng.uniform(0, 2) * generate_noise(rng, 15)
    )
    return cv2.remap(streaks, COLUMNS, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def draw_spots(rng: Generator, mask: Array, spacing: float, radius: float) -> Float32:
    """Draw Gaussian spots with peaks near 1, about `spacing` pixels apart where `mask` is 1."""
    y, x = rng.integers(
        FIELD_SIZE, size=(2, min(int((FIELD_SIZE / spacing) ** 2) + 1, FIELD_SIZE**2))
    )
    impulses = np.zeros(SHAPE, np.float32)
    impulses[y, x] = (rng.random(len(y)) < mask[y, x]) * rng.lognormal(0, 0.3, len(y))
    sigma = max(radius / 1.2, 0.5)
    return blur_image(impulses, sigma) * (2 * np.pi * sigma**2)


@dataclass(frozen=True)
class Layout:
    """The nuclei of a field. `occluded_labels` labels the parts that lie under another nucleus."""

    labels: Array
    occluded_labels: Array
    distance: Float32
    depth: Float32

    @property
    def mask(self) -> Float32:
        return (self.labels > 0).astype(np.float32)

    def map_label_values(self, values: Array) -> Float32:
        """Fill nucleus i with ``values[i]``, and the background with 0."""
        return np.r_[0, values].astype(np.float32)[self.labels]

    @property
    def nucleus_count(self) -> int:
        return int(self.labels.max())

    def find_nearest_nuclei(self) -> tuple[Array, Float32]:
        """Return each pixel's nearest nucleus label, and the distance to that nucleus."""
        if not self.nucleus_count:
            return self.labels, np.full(SHAPE, FIELD_SIZE, np.float32)
        distance, nearest = cv2.distanceTransformWithLabels(
            (self.labels == 0).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        return self.labels[self.labels > 0][nearest - 1], distance


def generate_layout(
    rng: Generator,
    diameter: float,
    density: Array,
    *,
    elongation: float,
    overlap: float,
    size_sigma: float = 0.2,
    gap: float = 0.0,
    contour_noise: float = 0.05,
    spindle_mask: Array | None = None,
) -> Layout:
    """Generate a layout of nuclei by sequential rejection sampling.

    `density` is the number of candidates per squared `diameter`, at each pixel. A nucleus, enlarged
    by the fraction `gap`, may have the fraction `overlap` of its area on other nuclei. Where
    `spindle_mask` is set, half the nuclei are thin, like those of fibroblasts.
    """
    candidate_count = int(density.max() * (FIELD_SIZE / diameter) ** 2) + 1
    y, x = rng.integers(FIELD_SIZE, size=(2, candidate_count))
    accepted = rng.random(candidate_count) * density.max() < density[y, x]
    y, x = y[accepted], x[accepted]
    candidate_count = int(accepted.sum())
    # Small nuclei are accepted more often, so candidates are larger than the target diameter.
    radius = diameter / 2 * rng.lognormal(size_sigma / 2, size_sigma, candidate_count)
    if rng.random() < 2 * size_sigma:
        radius[: int(rng.uniform(1, 25) * (20 / diameter) ** 2)] *= rng.uniform(1.4, 2)
    stretch = np.sqrt(1 + (elongation - 1) * rng.gamma(4, 0.25, candidate_count))
    if spindle_mask is not None:
        is_spindle = spindle_mask[y, x] & (rng.random(candidate_count) < 0.5)
        stretch[is_spindle] = rng.uniform(1.5, 2.4, is_spindle.sum())
        radius[is_spindle] *= 0.7
    angle = 0.7 * generate_noise(rng, 6 * diameter)[y, x] + rng.normal(
        0, sample_log_uniform(rng, 0.1, 2), candidate_count
    )
    nuclei = np.c_[y, x, radius * stretch, radius / stretch, angle]
    harmonics = rng.normal(0, contour_noise, (candidate_count, 4, 2)) * 2 / np.arange(2, 6)[:, None]
    labels, occluded_labels = _rasterize_nuclei(nuclei, harmonics, overlap, gap, rng.random() < 0.5)
    distance = compute_edge_distance(labels)
    max_distance = np.ones(int(labels.max()) + 1, np.float32)
    np.maximum.at(max_distance, labels.ravel(), distance.ravel())
    return Layout(labels, occluded_labels, distance, distance / max_distance[labels])


@numba.njit(fastmath=True, cache=True)
def _rasterize_nuclei(
    nuclei: Array, harmonics: Array, overlap: float, gap: float, flatten: bool
) -> tuple[Array, Array]:
    """Rasterize the `nuclei` that pass the overlap test; return labels and occluded labels.

    With `flatten`, a shared pixel goes to the nearest nucleus; otherwise to the first.
    """
    labels = np.zeros(SHAPE, np.uint16)
    occluded_labels = np.zeros(SHAPE, np.uint16)
    min_distance = np.ones(SHAPE)
    probes = np.sqrt((np.arange(40) + 1) / 40) * np.exp(2.4j * np.arange(40)) * (1 + gap)
    label = 0
    for index, (row, column, semi_major, semi_minor, angle) in enumerate(nuclei):
        rotation = np.exp(1j * angle)
        overlap_count = 0
        for probe in probes:
            point = (probe.real * semi_major + 1j * probe.imag * semi_minor) * rotation
            y, x = int(row + point.imag), int(column + point.real)
            if 0 <= y < FIELD_SIZE and 0 <= x < FIELD_SIZE and labels[y, x] > 0:
                overlap_count += 1
        if overlap_count > overlap * len(probes) or labels[int(row), int(column)]:
            continue
        label += 1
        half_size = 1.3 * semi_major
        for y in range(max(0, int(row - half_size)), min(FIELD_SIZE, int(row + half_size) + 1)):
            for x in range(
                max(0, int(column - half_size)), min(FIELD_SIZE, int(column + half_size) + 1)
            ):
                point = (x - column + 1j * (y - row)) * rotation.conjugate()
                point = point.real / semi_major + 1j * point.imag / semi_minor
                radial_distance = np.sqrt(point.real**2 + point.imag**2) + 1e-9
                if radial_distance > 1.3:
                    continue
                harmonic = direction = point * (1 / radial_distance)
                contour_radius = 1.0
                for cosine, sine in harmonics[index]:
                    harmonic *= direction
                    contour_radius += cosine * harmonic.real + sine * harmonic.imag
                radial_distance /= max(contour_radius, 0.3)
                if radial_distance >= 1:
                    continue
                if labels[y, x] == 0 or (flatten and radial_distance < min_distance[y, x]):
                    labels[y, x] = label
                    min_distance[y, x] = radial_distance
                elif not flatten:
                    occluded_labels[y, x] = label
    return labels, occluded_labels

"""Contours, layout and textures of synthetic nuclei."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial import KDTree

from napari_cellclass._utils.arrays import Array, Float64, Int32, Mask

Shape = tuple[int, ...]

_CONTOUR_HARMONICS = np.arange(2, 6)
_CLEFT_WIDTH = 0.4  # radians
_RELAXATION_ITERATIONS = 150
_MIN_AREA = 40  # pixels; smaller fragments get no label


@dataclass(frozen=True)
class Nucleus:
    """An ellipse with a perturbed contour.

    `contour_noise` and `cleft_depth` are fractions of `radius`.
    """

    centre: Float64
    radius: float
    elongation: float
    angle: float
    contour_noise: float
    cleft_depth: float = 0.0

    def compute_radial_distance(
        self, rng: Generator, shape: Shape
    ) -> tuple[tuple[slice, ...], Float64]:
        """Return a bounding box and its radial distances: 0 at the centre, 1 on the contour."""
        half_size = 2 * self.radius * self.elongation**0.5
        box = tuple(
            slice(*np.clip([int(coordinate - half_size), int(coordinate + half_size)], 0, size))
            for coordinate, size in zip(self.centre, shape, strict=True)
        )
        y, x = np.mgrid[box] - self.centre[:, None, None]
        rotated = (x + 1j * y) * np.exp(-1j * self.angle)
        circular = rotated.real / self.elongation**0.5 + 1j * rotated.imag * self.elongation**0.5
        polar_angle = np.angle(circular)
        contour_radius = 1 - self.cleft_depth * np.exp(
            -(((polar_angle - np.pi / 2) / _CLEFT_WIDTH) ** 2)
        )
        for harmonic in _CONTOUR_HARMONICS:
            phase = rng.uniform(0, 2 * np.pi)
            contour_radius += (
                self.contour_noise * 2 / harmonic * np.cos(harmonic * polar_angle + phase)
            )
        return box, np.abs(circular) / (self.radius * contour_radius)


def resolve_overlaps(centres: Float64, radii: Float64) -> Float64:
    """Return `centres` displaced until the discs barely overlap; smaller `radii` move further."""
    centres = centres.copy()
    for _ in range(_RELAXATION_ITERATIONS):
        first, second = KDTree(centres).query_pairs(2 * radii.max(), output_type="ndarray").T
        offset = centres[first] - centres[second]
        distance = np.hypot(*offset.T)
        required_distance = radii[first] + radii[second]
        displacement = (
            offset
            * (np.maximum(required_distance - distance, 0) / distance / required_distance / 2)[
                :, None
            ]
        )
        np.add.at(centres, first, displacement * radii[second, None])
        np.add.at(centres, second, -displacement * radii[first, None])
    return centres


def rasterize_nuclei(rng: Generator, nuclei: list[Nucleus], shape: Shape) -> tuple[Int32, Float64]:
    """Return labels (nucleus i is i + 1) and each pixel's radial distance to the nearest nucleus.

    A pixel in overlapping `nuclei` goes to the nearest. Fragments at the image border that are
    smaller than `_MIN_AREA` get no label.
    """
    labels = np.zeros(shape, np.int32)
    min_distance = np.full(shape, 2.0)
    for label, nucleus in enumerate(nuclei, 1):
        box, radial_distance = nucleus.compute_radial_distance(rng, shape)
        labels[box][(radial_distance < min_distance[box]) & (radial_distance <= 1)] = label
        min_distance[box] = np.minimum(min_distance[box], radial_distance)
    labels[np.bincount(labels.ravel())[labels] < _MIN_AREA] = 0
    return labels, min_distance


def blur_image(image: Array, sigma: float) -> Float64:
    return np.asarray(ndimage.gaussian_filter(image.astype(float), sigma))


def generate_noise(rng: Generator, shape: Shape, sigma: float) -> Float64:
    """Return Gaussian-filtered noise with a standard deviation of 1."""
    noise = ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return np.asarray(noise / noise.std())


def sample_points(rng: Generator, mask: Mask, max_count: int, min_distance: float) -> Array:
    """Sample up to `max_count` (y, x) pixels of `mask`, at least `min_distance` apart."""
    points = np.empty((0, 2), int)
    for point in rng.permutation(np.argwhere(mask))[: 10 * max_count]:
        if len(points) < max_count and (np.hypot(*(points - point).T) >= min_distance).all():
            points = np.vstack([points, point])
    return points


def draw_blobs(rng: Generator, shape: Shape, points: Array, radii: Float64) -> Float64:
    """Draw irregular ellipses, such as nucleoli, at `points`: 1 inside and 0 outside."""
    ellipses = [
        Nucleus(point.astype(float), radius, rng.uniform(1, 1.6), rng.uniform(0, np.pi), 0.09)
        for point, radius in zip(points, radii, strict=True)
    ]
    return blur_image(rasterize_nuclei(rng, ellipses, shape)[1] <= 1, 0.8)


def map_label_values(labels: Int32, values: Array) -> Float64:
    """Fill nucleus i with ``values[i]``, and the background with 0."""
    return np.asarray(np.r_[0.0, values][labels])

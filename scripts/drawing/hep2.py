"""Fields of HEp-2 cells under indirect immunofluorescence."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from drawing.nuclei import (
    Nucleus,
    blur_image,
    draw_blobs,
    generate_noise,
    map_label_values,
    rasterize_nuclei,
    resolve_overlaps,
    sample_points,
)
from napari_cellclass._utils.arrays import Array, Float64, Int32

SHAPE = (512, 640)
CELL_COUNT = 31
TOUCHING_PAIR_COUNT = 3
PATTERNS = ("homogeneous", "centromere", "nucleolar", "fine speckled", "coarse speckled")
# In grey levels. All wells share one camera setting, so only the antibody's signal differs.
SIGNAL = {"positive": 150.0, "intermediate": 48.0}
BACKGROUND = 8.0
AUTOFLUORESCENCE = 4.0


@dataclass(frozen=True)
class Monolayer:
    """Geometry of the cells before staining."""

    labels: Int32
    radial_distance: Float64
    nucleoli: Float64
    cytoplasm: Float64


def draw_well(rng: Generator, pattern: str, intensity: str) -> tuple[Array, Int32]:
    """Return an 8-bit image of `pattern` at `intensity`, and its nucleus labels."""
    monolayer = _generate_monolayer(rng)
    uptake = map_label_values(monolayer.labels, rng.lognormal(0, 0.13, CELL_COUNT))
    # A flattened nucleus thins towards its edge.
    thickness = 0.72 + 0.28 * np.sqrt(np.clip(1 - monolayer.radial_distance**4, 0, 1))
    stain = _draw_nuclear_stain(rng, monolayer, pattern) * uptake * thickness
    return _simulate_acquisition(
        rng, monolayer, SIGNAL[intensity] * (stain + 0.06 * monolayer.cytoplasm)
    )


def draw_negative(rng: Generator) -> tuple[Array, Int32]:
    """Return an image with autofluorescence only, and its nucleus labels."""
    return _simulate_acquisition(rng, _generate_monolayer(rng), np.zeros(SHAPE))


def _generate_monolayer(rng: Generator) -> Monolayer:
    radii = rng.normal(27.5, 2.2, CELL_COUNT)
    exclusion_radii = radii * rng.uniform(1.3, 1.7, CELL_COUNT)
    centres = rng.uniform(20, np.subtract(SHAPE, 20), (CELL_COUNT, 2))
    # Sister cells start adjacent and have a small exclusion radius, so they touch.
    exclusion_radii[: 2 * TOUCHING_PAIR_COUNT] = 0.9 * radii[: 2 * TOUCHING_PAIR_COUNT]
    centres[:TOUCHING_PAIR_COUNT] = centres[TOUCHING_PAIR_COUNT : 2 * TOUCHING_PAIR_COUNT] + 1
    for _ in range(3):
        centres = resolve_overlaps(np.clip(centres, 15, np.subtract(SHAPE, 15)), exclusion_radii)
    nuclei = [
        Nucleus(centre, radius, rng.uniform(1.08, 1.5), rng.uniform(0, np.pi), 0.032)
        for centre, radius in zip(centres, radii, strict=True)
    ]
    labels, radial_distance = rasterize_nuclei(rng, nuclei, SHAPE)
    cell_bodies = [
        replace(
            nucleus,
            radius=1.9 * nucleus.radius,
            elongation=1.3 * nucleus.elongation,
            contour_noise=0.09,
        )
        for nucleus in nuclei
    ]
    cytoplasm = blur_image(
        np.clip(2.5 * (1 - rasterize_nuclei(rng, cell_bodies, SHAPE)[1]), 0, 1), 2
    )
    cytoplasm *= 1 + 0.2 * generate_noise(rng, SHAPE, 1.2) + 0.15 * generate_noise(rng, SHAPE, 7)
    points = _sample_points_per_label(
        rng, labels * (radial_distance < 0.62), (2, 5), min_distance=14
    )
    nucleoli = draw_blobs(rng, SHAPE, points, rng.uniform(3, 6.5, len(points)))
    return Monolayer(labels, radial_distance, nucleoli, cytoplasm)


def _draw_nuclear_stain(rng: Generator, monolayer: Monolayer, pattern: str) -> Float64:
    fine_noise = generate_noise(rng, SHAPE, 0.9)
    coarse_noise = generate_noise(rng, SHAPE, 4)
    nucleoplasm = monolayer.labels * (
        (monolayer.radial_distance < 0.9) & (monolayer.nucleoli < 0.1)
    )
    match pattern:
        case "homogeneous":
            return (0.9 + 0.05 * fine_noise + 0.035 * coarse_noise) * (
                1 - 0.14 * monolayer.nucleoli
            )
        case "fine speckled":
            return (
                0.72
                * np.exp(0.21 * fine_noise + 0.05 * coarse_noise)
                * (1 - 0.55 * monolayer.nucleoli)
            )
        case "coarse speckled":
            speckles = _draw_spots(
                rng, _sample_points_per_label(rng, nucleoplasm, (28, 42), min_distance=6), sigma=1.9
            )
            diffuse_stain = 0.4 + 0.07 * fine_noise + 0.06 * coarse_noise
            return (diffuse_stain + 0.7 * speckles) * (1 - 0.6 * monolayer.nucleoli)
        case "centromere":
            dots = _draw_spots(
                rng, _sample_points_per_label(rng, nucleoplasm, (36, 52), min_distance=4), sigma=1.0
            )
            return 0.14 + 0.015 * fine_noise + 1.5 * dots
        case "nucleolar":
            return (
                0.24
                + 0.03 * fine_noise
                + 0.015 * coarse_noise
                + monolayer.nucleoli * (0.85 + 0.13 * fine_noise)
            )
    raise ValueError(f"unknown pattern {pattern!r}; expected one of {PATTERNS}")


def _sample_points_per_label(
    rng: Generator, labels: Int32, count_range: tuple[int, int], min_distance: float
) -> Array:
    """Sample points in every label, with a count per label drawn from `count_range`."""
    present_labels = np.unique(labels[labels > 0])
    return np.vstack(
        [
            sample_points(rng, labels == label, int(rng.integers(*count_range)), min_distance)
            for label in present_labels
        ]
    )


def _draw_spots(rng: Generator, points: Array, sigma: float) -> Float64:
    """Draw Gaussian spots with peaks near 1 at `points`; defocused ones are wider and fainter."""
    image = np.zeros(SHAPE)
    in_focus = rng.random(len(points)) < 0.7
    for selected_points, width in ((points[in_focus], sigma), (points[~in_focus], 1.5 * sigma)):
        impulses = np.zeros(SHAPE)
        impulses[tuple(selected_points.T)] = rng.lognormal(0, 0.28, len(selected_points))
        image += blur_image(impulses, width) * 2 * np.pi * sigma**2
    return image


def _simulate_acquisition(
    rng: Generator, monolayer: Monolayer, signal: Float64
) -> tuple[Array, Int32]:
    intensity = signal + AUTOFLUORESCENCE * monolayer.cytoplasm
    intensity = BACKGROUND + 0.82 * blur_image(intensity, 0.9) + 0.18 * blur_image(intensity, 6)
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in SHAPE), indexing="ij")
    intensity *= 1 - 0.11 * (y**2 + x**2)
    intensity += rng.normal(size=SHAPE) * np.sqrt(0.2 + 0.05 * intensity)
    return np.clip(intensity.round(), 0, 255).astype(np.uint8), monolayer.labels

"""A lymphoid follicle in H&E: a germinal centre, its mantle, and stroma in the corners."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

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

SHAPE = (900, 900)
PIXEL_SIZE = 0.25  # µm
FOLLICLE_CENTRE = np.array([440.0, 430.0])
# Outer radius of each zone, in pixels from the follicle's centre.
CENTRE_RADIUS = 365
MANTLE_RADIUS = 500
STROMA_RADIUS = 680
# Optical density of a unit of each stain in red, green and blue.
HAEMATOXYLIN = np.array([0.62, 0.96, 0.37])
EOSIN = np.array([0.04, 0.54, 0.2])
WHITE_POINT = np.array([251, 248, 252])


class CellType(NamedTuple):
    """Parameters of a cell type.

    Lengths are in pixels; `chromatin`, `clumping` and `membrane` set the haematoxylin density.
    """

    class_name: str
    cell_count: int
    radial_range: tuple[float, float]
    radius: float
    elongation: tuple[float, float]
    contour_noise: float
    cleft_depth: float
    chromatin: float
    clumping: float
    membrane: float


CENTROBLAST = CellType(
    "centroblast", 34, (0, CENTRE_RADIUS - 40), 22, (1, 1.3), 0.035, 0, 0.46, 0.42, 0.5
)
CENTROCYTE = CellType(
    "centrocyte", 370, (0, CENTRE_RADIUS), 13, (1.1, 1.8), 0.055, 0.4, 0.78, 0.37, 0.28
)
LYMPHOCYTE = CellType(
    "other", 580, (CENTRE_RADIUS, MANTLE_RADIUS), 10.3, (1, 1.2), 0.04, 0, 1.15, 0.3, 0.1
)
FIBROBLAST = CellType(
    "other", 120, (MANTLE_RADIUS + 25, STROMA_RADIUS), 10, (2.6, 4), 0.03, 0, 0.8, 0.2, 0.3
)
CELL_TYPES = (
    CENTROBLAST,
    CENTROCYTE,
    LYMPHOCYTE,
    LYMPHOCYTE._replace(cell_count=30, radial_range=(0, CENTRE_RADIUS)),
    LYMPHOCYTE._replace(cell_count=110, radial_range=(MANTLE_RADIUS, STROMA_RADIUS)),
    FIBROBLAST,
)


def draw_follicle(rng: Generator) -> tuple[Array, Int32, list[str]]:
    """Return the 8-bit RGB image, sequential nucleus labels from 1, and each label's class."""
    cell_types = [cell_type for cell_type in CELL_TYPES for _ in range(cell_type.cell_count)]
    labels, radial_distance = rasterize_nuclei(rng, _generate_nuclei(rng, cell_types), SHAPE)
    present_labels, sequential_labels = np.unique(labels, return_inverse=True)
    labels = sequential_labels.astype(np.int32)
    cell_types = [cell_types[label - 1] for label in present_labels[1:]]

    tissue = _draw_tissue(rng, radial_distance)
    centroblast_mask = map_label_values(
        labels, np.array([cell_type is CENTROBLAST for cell_type in cell_types])
    )
    # Centroblasts have a narrow rim of basophilic cytoplasm.
    cytoplasm_rim = np.clip(3 * blur_image(centroblast_mask, 3), 0, 1) * (labels == 0)
    haematoxylin = _draw_chromatin(rng, labels, radial_distance, cell_types) + (
        0.12 * tissue + 0.1 * cytoplasm_rim
    ) * (labels == 0)
    eosin = np.where(labels > 0, 0.16, tissue)
    density = (
        blur_image(haematoxylin, 1)[..., None] * HAEMATOXYLIN
        + blur_image(eosin, 1)[..., None] * EOSIN
    )
    # The section is not flat, so some patches lie a little out of focus.
    defocus = np.clip(0.35 + 0.4 * generate_noise(rng, SHAPE, 14), 0, 1)[..., None]
    density += defocus * (ndimage.gaussian_filter(density, (1.6, 1.6, 0)) - density)
    density *= (
        1 + 0.04 * generate_noise(rng, SHAPE, 70)[..., None]
    )  # the section's thickness varies
    rgb = WHITE_POINT * np.exp(-density) + rng.normal(0, 1.5, (*SHAPE, 1))
    return (
        np.clip(rgb.round(), 0, 255).astype(np.uint8),
        labels,
        [cell_type.class_name for cell_type in cell_types],
    )


def _generate_nuclei(rng: Generator, cell_types: list[CellType]) -> list[Nucleus]:
    inner_radius, outer_radius = np.array([cell_type.radial_range for cell_type in cell_types]).T
    distance = np.sqrt(rng.uniform(inner_radius**2, outer_radius**2))
    polar_angle = rng.uniform(0, 2 * np.pi, len(cell_types))
    centres = FOLLICLE_CENTRE + distance[:, None] * np.c_[np.sin(polar_angle), np.cos(polar_angle)]
    radii = np.array([cell_type.radius for cell_type in cell_types]) * rng.lognormal(
        0, 0.09, len(cell_types)
    )
    elongations = np.array([rng.uniform(*cell_type.elongation) for cell_type in cell_types])
    centres = resolve_overlaps(
        centres, radii * elongations**0.35 + rng.uniform(-0.8, 3.8, len(cell_types))
    )
    angles = np.where(
        [cell_type is FIBROBLAST for cell_type in cell_types],
        polar_angle + np.pi / 2 + rng.normal(0, 0.2, len(cell_types)),  # along the fibres
        rng.uniform(0, 2 * np.pi, len(cell_types)),
    )
    return [
        Nucleus(
            centre,
            radius,
            elongation,
            angle,
            cell_type.contour_noise,
            cell_type.cleft_depth * rng.random(),
        )
        for cell_type, centre, radius, elongation, angle in zip(
            cell_types, centres, radii, elongations, angles, strict=True
        )
    ]


def _draw_chromatin(
    rng: Generator, labels: Int32, radial_distance: Float64, cell_types: list[CellType]
) -> Float64:
    stains = np.array(
        [(cell_type.chromatin, cell_type.clumping, cell_type.membrane) for cell_type in cell_types]
    )
    chromatin, clumping, membrane = (map_label_values(labels, column) for column in stains.T)
    clumps = 0.75 * generate_noise(rng, SHAPE, 1.1) + 0.65 * generate_noise(rng, SHAPE, 2.2)
    membrane_mask = ndimage.minimum_filter(labels, 5) != ndimage.maximum_filter(labels, 5)
    stain = chromatin * np.exp(clumping * clumps) + membrane * membrane_mask * (1 + 0.3 * clumps)

    near_membrane = labels * ((radial_distance > 0.55) & (radial_distance < 0.78))
    points = np.vstack(
        [
            sample_points(rng, near_membrane == label, int(rng.integers(2, 4)), min_distance=15)
            for label, cell_type in enumerate(cell_types, 1)
            if cell_type is CENTROBLAST
        ]
    )
    stain += 0.95 * draw_blobs(rng, SHAPE, points, rng.uniform(2.8, 4.4, len(points)))
    return np.asarray(stain * map_label_values(labels, rng.lognormal(0, 0.15, len(cell_types))))


def _draw_tissue(rng: Generator, radial_distance: Float64) -> Float64:
    """Return the eosin density between nuclei: cytoplasm, fixation clefts and collagen."""
    y, x = np.indices(SHAPE) - FOLLICLE_CENTRE[:, None, None]
    distance = np.hypot(y, x) + 5 * generate_noise(rng, SHAPE, 22)
    cytoplasm = 0.58 * np.exp(
        0.3 * generate_noise(rng, SHAPE, 1.3) + 0.22 * generate_noise(rng, SHAPE, 5)
    )
    # Cells shrink away from their neighbours, so clefts favour a ring around each nucleus.
    clefts = generate_noise(rng, SHAPE, 3.2) + 0.9 * np.exp(
        -(((radial_distance - 1.25) / 0.2) ** 2)
    )
    cytoplasm *= 1 - 0.9 * np.clip(1.2 * (clefts - 0.55), 0, 1)
    # Noise that is stretched along the follicle's contour resembles fibres.
    arc_position = 45 * np.abs(np.arctan2(y, x))
    fibres = ndimage.map_coordinates(
        generate_noise(rng, SHAPE, 1.6), [distance, arc_position], order=1
    )
    collagen = np.clip(0.72 + 0.26 * fibres + 0.16 * generate_noise(rng, SHAPE, 2), 0.03, None)
    stroma_fraction = np.clip((distance - MANTLE_RADIUS) / 35, 0, 1)
    return np.asarray(cytoplasm + stroma_fraction * (collagen - cytoplasm))

"""Haematoxylin and DAB in each nucleus, as optical densities, by colour deconvolution."""

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int32, Int64
from napari_cellclass._utils.jit import inner_kernel, kernel
from napari_cellclass._utils.parallel import run_in_chunks
from napari_cellclass.features.cells import BOTTOM, KEY, LEFT, RIGHT, START, TOP, WIDTH, Cells
from napari_cellclass.features.families import Family
from napari_cellclass.image.stain_vectors import STANDARD_STAINS
from napari_cellclass.recipes import Recipe

NAMES = ("haematoxylin_density", "dab_density")
_LUT_RESOLUTION = 8  # entries of the density lookup table per grey level
DENSITY_LUT = np.log10(255 / (np.arange(255 * _LUT_RESOLUTION + 1) / _LUT_RESOLUTION).clip(1))


def measure_stains(cells: Cells, recipe: Recipe) -> Array:
    """Return each nucleus's mean optical density per stain, from RGB pixels on 0-255."""
    sums = np.zeros((len(cells), 3))
    run_in_chunks(
        _sum_densities, len(cells), cells.pixels, cells.labels, cells.cell_layout,
        DENSITY_LUT, sums,
        min_chunk_size=256,
    )  # fmt: skip
    unmixing = get_unmixing(cells)
    return np.asarray(sums / cells.area[:, None] @ unmixing[:3] + unmixing[3])


def get_unmixing(cells: Cells) -> Float64:
    return (
        STANDARD_STAINS.compute_unmixing(np.ones(3)) if cells.unmixing is None else cells.unmixing
    )


@kernel
def _sum_densities(
    start: int,
    stop: int,
    pixels: Float32,
    labels: Int32,
    cell_layout: Int64,
    densities: Float64,
    sums: Float64,
) -> None:
    for cell in range(start, stop):
        layout = cell_layout[cell]
        red = green = blue = 0.0
        for y in range(layout[TOP], layout[BOTTOM]):
            row_offset = layout[START] + y * layout[WIDTH]
            for index in range(
                np.uint64(row_offset + layout[LEFT]), np.uint64(row_offset + layout[RIGHT])
            ):
                if labels[index] == layout[KEY]:
                    red += densities[to_lut_index(pixels[0, index])]
                    green += densities[to_lut_index(pixels[1, index])]
                    blue += densities[to_lut_index(pixels[2, index])]
        sums[cell, 0], sums[cell, 1], sums[cell, 2] = red, green, blue


@inner_kernel
def to_lut_index(level: float) -> np.uint32:
    return np.uint32((level if level < 255 else 255) * _LUT_RESOLUTION + 0.5 if level > 0 else 0)


FAMILY = Family(measure_stains, "rgb", NAMES)

"""The DAB density outside each nucleus: in its cytoplasm, and on its cell membrane."""

import math

import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int32, Int64
from napari_cellclass._utils.jit import kernel
from napari_cellclass._utils.parallel import run_in_chunks
from napari_cellclass.features.cells import HEIGHT, KEY, START, WIDTH, Cells
from napari_cellclass.features.families import Family
from napari_cellclass.features.stains import DENSITY_LUT, get_unmixing, to_lut_index
from napari_cellclass.recipes import Recipe

NAMES = ("dab_cytoplasm", "dab_membrane")
_RAY_COUNT = 16
# Distances from the edge of the nucleus, in nuclear radii. The gap excludes a nuclear stain's halo.
_GAP, _REACH = 0.25, 1.5


def measure_extranuclear(cells: Cells, recipe: Recipe) -> Array:
    """Return the medians, over rays from the nucleus, of each ray's mean and highest density.

    A ray ends one gap before another nucleus, so a stained neighbour does not count.
    """
    rays = np.full((len(cells), len(NAMES), _RAY_COUNT), np.nan)
    run_in_chunks(
        _cast_rays, len(cells), cells.pixels, cells.labels, cells.cell_layout, cells.centroids,
        np.sqrt(cells.area / np.pi), DENSITY_LUT, get_unmixing(cells)[:, 1].copy(), rays,
        min_chunk_size=256,
    )  # fmt: skip
    ray_counts = np.isfinite(rays).sum(axis=2, keepdims=True)
    medians = np.take_along_axis(np.sort(rays), ray_counts // 2, axis=2)[..., 0]
    return np.asarray(np.nan_to_num(medians))  # 0 for a nucleus that others enclose


@kernel
def _cast_rays(
    start: int,
    stop: int,
    pixels: Float32,
    labels: Int32,
    cell_layout: Int64,
    centroids: Float64,
    radii: Float64,
    densities: Float64,
    weights: Float64,
    rays: Float64,
) -> None:
    for cell in range(start, stop):
        layout = cell_layout[cell]
        gap = math.ceil(_GAP * radii[cell])
        profile = np.empty(math.ceil(_REACH * radii[cell]) + gap)
        for ray in range(_RAY_COUNT):
            step_y = math.sin(2 * math.pi * ray / _RAY_COUNT)
            step_x = math.cos(2 * math.pi * ray / _RAY_COUNT)
            length = distance = 0
            while length < len(profile):
                y = math.floor(centroids[cell, 0] + 0.5 + distance * step_y)
                x = math.floor(centroids[cell, 1] + 0.5 + distance * step_x)
                distance += 1
                if not (0 <= y < layout[HEIGHT] and 0 <= x < layout[WIDTH]):
                    break
                index = layout[START] + y * layout[WIDTH] + x
                if labels[index] == layout[KEY]:
                    length = 0
                    continue
                if labels[index]:
                    break
                profile[length] = weights[3]
                for channel in range(3):
                    profile[length] += (
                        weights[channel] * densities[to_lut_index(pixels[channel, index])]
                    )
                length += 1
            if length > 2 * gap:
                total, highest = 0.0, profile[gap]
                for sample in range(gap, length - gap):
                    total += profile[sample]
                    highest = max(highest, profile[sample])
                rays[cell, 0, ray], rays[cell, 1, ray] = total / (length - 2 * gap), highest


FAMILY = Family(
    measure_extranuclear, "rgb", NAMES, lambda radius, *_: (2 + _GAP + _REACH) * radius + 2
)

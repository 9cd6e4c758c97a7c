"""The centroblast paper's two geometric features."""

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.families import Family
from napari_cellclass.features.shape import compute_shape_columns
from napari_cellclass.recipes import Recipe

NAMES = ("area", "perimeter")


def measure_geometry(cells: Cells, recipe: Recipe) -> Array:
    """Measure area and perimeter, as the `shape` family defines them."""
    shape = compute_shape_columns(cells)
    return np.column_stack([shape[name] for name in NAMES])


FAMILY = Family(measure_geometry, "mask", NAMES)

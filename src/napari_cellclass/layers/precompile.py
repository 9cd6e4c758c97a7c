"""Precompilation of kernels and import of libraries before their first use."""

from contextlib import suppress
from dataclasses import replace
from importlib import import_module

from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import Stack
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.preprocessing import compute_preprocessing
from napari_cellclass.recipes import Recipe
from napari_cellclass.samples import sample_table

_CROP_SIZE = 256  # edge length of the sample crop, in pixels


def precompile_recipe(recipe: Recipe) -> None:
    """Run `recipe` on a crop of a sample image, to compile the kernels that are not cached."""
    record = read_dataset(sample_table("he" if recipe.channels == "rgb" else "hep2")).records[0]
    plane = record.read_input().stack.planes[0]
    with suppress(CellClassError):
        crop_input = ImageInput(
            Stack((replace(plane, pixels=plane.read_box(0, 0, _CROP_SIZE, _CROP_SIZE)),))
        )
        Pipeline(recipe, compute_preprocessing(plane, recipe).spec).analyse_images(crop_input)
    import_module("scipy.optimize")

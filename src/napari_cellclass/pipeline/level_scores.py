"""Scores of each Otsu level against reference masks, as in the HEp-2 paper."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Float32
from napari_cellclass.image.masks import load_integer_labels
from napari_cellclass.image.normalise import normalise_with_recipe
from napari_cellclass.image.otsu import otsu_levels
from napari_cellclass.pipeline.inputs import ImageInput, PreparedPlane
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.metrics import MaskScores, compute_mask_scores


def read_otsu_input(source: PreparedPlane, recipe: Recipe) -> Float32:
    """Return the segmented channel of `source`, normalised to 0-255."""
    pixels = source.preprocessing.extract_segmentation_input(source.plane.loaded)
    return normalise_with_recipe(pixels[0], recipe)


def score_otsu_levels(image: ImageInput, recipe: Recipe) -> list[list[MaskScores]]:
    """Score the foreground at each Otsu level against the mask of `image`, per plane."""
    scores = []
    image = image._replace(stack=image.stack.with_stack_kind("planes"))
    for source in Pipeline(recipe.segmentation_only).prepare_planes(image):
        grey = read_otsu_input(source, recipe)
        reference = load_integer_labels(source.mask)
        levels = otsu_levels(grey, recipe.otsu_levels)
        scores.append([compute_mask_scores(grey > level, reference) for level in levels])
    return scores


def average_level_scores(scores: Sequence[Sequence[MaskScores]]) -> pd.DataFrame:
    """Return the mean of `scores` with one row per level, starting at T1."""
    means = np.mean(scores, axis=0)
    return pd.DataFrame(
        means, [f"T{level}" for level in range(1, len(means) + 1)], MaskScores._fields
    )

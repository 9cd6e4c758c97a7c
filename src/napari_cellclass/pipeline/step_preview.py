"""The intermediate results of a published method on one crop, for display."""

from dataclasses import dataclass, field

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.features.spectral import compute_power_spectra
from napari_cellclass.features.tlbc import compute_tlbc_map, tlbc
from napari_cellclass.image.normalise import normalise_with_recipe
from napari_cellclass.image.otsu import otsu_levels
from napari_cellclass.image.stack import Plane
from napari_cellclass.pipeline.preprocessing import compute_preprocessing
from napari_cellclass.recipes import RECIPES, Recipe
from napari_cellclass.segmentation.largest import largest_cell_steps


@dataclass(frozen=True, repr=False)
class StepPreview:
    """The HEp-2 method fills the fields up to `tlbc_histogram`, and the H&E method the last two."""

    mask: Array
    normalised: Array | None = None
    thresholds: Array = field(default_factory=lambda: np.empty(0))
    histogram: Array = field(default_factory=lambda: np.empty(0))
    tlbc_map: Array | None = None  # NaN outside the mask
    tlbc_histogram: Array = field(default_factory=lambda: np.empty(0))
    stages: dict[str, Array] = field(default_factory=dict)  # of `largest_cell`
    spectra: dict[str, Array] = field(default_factory=dict)  # by colour channel

    def __repr__(self) -> str:
        return f"<StepPreview: a cell of {self.mask.sum():,} pixels>"


def compute_step_preview(plane: Plane, recipe: Recipe) -> StepPreview:
    """Run the H&E method if `recipe` uses its segmenter, and else the HEp-2 method."""
    if recipe.segmenter == "largest":
        preprocessing = compute_preprocessing(plane, RECIPES["centroblast"], crop=True)
        rgb = preprocessing.extract_measured_channels(plane.loaded)
        stages = largest_cell_steps(rgb.transpose(1, 2, 0))
        return StepPreview(stages["cell"], stages=stages, spectra=compute_power_spectra(rgb))
    channels = {"channel": recipe.channel, "segment_channel": recipe.segment_channel}
    preprocessing = compute_preprocessing(
        plane, RECIPES["tlbc"].with_settings(**channels), crop=True
    )
    measured, segmented = (
        normalise_with_recipe(extract(plane.loaded)[0], recipe)
        for extract in (
            preprocessing.extract_measured_channels,
            preprocessing.extract_segmentation_input,
        )
    )
    thresholds = otsu_levels(segmented, recipe.otsu_levels)
    mask = segmented > thresholds[recipe.otsu_level - 1]
    return StepPreview(
        mask,
        measured,
        thresholds,
        np.bincount(segmented.astype(np.uint8).ravel(), minlength=256),
        np.where(mask, compute_tlbc_map(measured, recipe.tau), np.nan),
        tlbc(measured, mask, recipe.tau),
    )

"""The segmenter protocol and registry. Pixels are float32 (channels, y, x)."""

from typing import Any, Literal, Protocol

from napari_cellclass._utils.arrays import Float32, Int32, Mask
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation import largest, otsu_cells
from napari_cellclass.segmentation.network.models import get_network_name
from napari_cellclass.segmentation.nuclei import NUCLEUS_SEGMENTERS


class SegmentationParameters(Protocol):
    """Parameters that are estimated once per image and shared by its tiles."""

    @property
    def margin(self) -> int:
        """The context that a tile requires on each side, in pixels."""

    @property
    def alignment(self) -> int:
        """The grid, in pixels, on which tiles must start to reproduce the full image's labels."""


class Segmenter(Protocol):
    """A module or an object that segments cells. It loads its resources lazily, once."""

    @property
    def INPUT(self) -> Literal["channel", "rgb"]:
        """The input format: one channel in any units, or RGB in 0-255."""

    def estimate_parameters(
        self, pixels: Float32, recipe: Recipe, pixel_size: float | None
    ) -> SegmentationParameters:
        """Estimate the parameters from a field, or from a mosaic of a slide's patches."""

    def segment_field(
        self, pixels: Float32, parameters: Any, recipe: Recipe, progress: Progress = ignore_progress
    ) -> Int32:
        """Label the cells of a field or tile consecutively from 1."""

    def segment_crop(self, pixels: Float32, recipe: Recipe) -> Mask:
        """Return the mask of a crop's main cell; it is empty if there is no cell."""


SEGMENTERS: dict[str, Segmenter] = {**NUCLEUS_SEGMENTERS, "otsu": otsu_cells, "largest": largest}


def get_recipe_network_name(recipe: Recipe, *, crops: bool = False) -> str:
    """Return the name of the network weights that `recipe` uses, or "" if it uses none."""
    uses_network = recipe.segmenter in NUCLEUS_SEGMENTERS
    return get_network_name() if uses_network and not (crops and recipe.segmenter == "hep2") else ""

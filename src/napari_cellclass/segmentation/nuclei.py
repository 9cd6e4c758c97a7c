"""One segmenter for each nucleus segmentation network."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from napari_cellclass._utils.arrays import Float32, Int32, Mask
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation import network
from napari_cellclass.segmentation.ellipse_fit import fit_central_nucleus
from napari_cellclass.segmentation.network.scale_estimation import SCALES

_MAX_CENTRE_DISTANCE = 1 / 6  # as a fraction of the crop's shorter edge


@dataclass(frozen=True)
class NucleusSegmenter:
    kind: network.Kind
    INPUT: Literal["channel", "rgb"]
    is_inverted: bool = False  # whether cells are the dark regions between stained membranes

    def estimate_parameters(
        self, pixels: Float32, recipe: Recipe, pixel_size: float | None
    ) -> network.NetworkParameters:
        image = self.convert_pixels(pixels)
        parameters = network.estimate_parameters(
            image, self.kind, pixel_size=pixel_size, cell_size=recipe.cell_size
        )
        adaptation = recipe.adaptation
        if adaptation is None or adaptation.segmenter != recipe.segmenter:
            return parameters
        if adaptation.network != network.get_network_name() or adaptation.scale not in SCALES:
            raise CellClassError(
                f"The recipe's adaptation, for {adaptation.network} at scale {adaptation.scale:g}, "
                f"does not fit {network.get_network_name()}. Learn from the corrections again."
            )
        return parameters.with_head(adaptation.scale, adaptation.weights)

    def segment_field(
        self,
        pixels: Float32,
        parameters: network.NetworkParameters,
        recipe: Recipe,
        progress: Progress = ignore_progress,
    ) -> Int32:
        return network.segment_nuclei(
            self.convert_pixels(pixels), parameters, recipe.sensitivity, progress
        )

    def segment_crop(self, pixels: Float32, recipe: Recipe) -> Mask:
        if self.kind == "hep2":
            return fit_central_nucleus(pixels)
        parameters = self.estimate_parameters(pixels, recipe, None)
        shape = pixels.shape[1:]
        labels = self.segment_field(pixels, parameters, recipe)
        centre = (shape[0] // 2, shape[1] // 2)
        foreground = np.argwhere(labels)
        distances = np.hypot(*(foreground - centre).T)
        if len(foreground) and distances.min() <= _MAX_CENTRE_DISTANCE * min(shape):
            return np.asarray(labels == labels[*foreground[distances.argmin()]])
        mask = self.segment_at_point(pixels, parameters, centre)
        return np.zeros(shape, bool) if mask is None else mask

    def segment_at_point(
        self, pixels: Float32, parameters: network.NetworkParameters, point: tuple[int, int]
    ) -> Mask | None:
        """Return the mask of the nucleus at (y, x) `point`, at any score; None on background."""
        return network.segment_at_point(self.convert_pixels(pixels), parameters, point)

    def convert_pixels(self, pixels: Float32) -> Float32:
        """Convert (channels, y, x) `pixels` to the format of the `network` package."""
        if self.INPUT == "rgb":
            return pixels / np.float32(255)
        return np.asarray(-pixels[0] if self.is_inverted else pixels[0])


NUCLEUS_SEGMENTERS = {
    "tissue": NucleusSegmenter("brightfield", "rgb"),
    "fluorescence": NucleusSegmenter("fluorescence", "channel"),
    "membranes": NucleusSegmenter("fluorescence", "channel", is_inverted=True),
    "hep2": NucleusSegmenter("hep2", "channel"),
}


def get_point_segmenter(recipe: Recipe) -> NucleusSegmenter:
    """Return the segmenter for a clicked point. Threshold segmenters fall back to a network."""
    name = {"otsu": "hep2", "largest": "tissue"}.get(recipe.segmenter, recipe.segmenter)
    return NUCLEUS_SEGMENTERS[name]

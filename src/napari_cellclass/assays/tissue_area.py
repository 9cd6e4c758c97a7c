"""The area in which cells are counted, and the cell counts over it and its regions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.assays.cell_counts import COUNTED_COLUMNS, CellCounts
from napari_cellclass.image.background import compute_tissue_mask
from napari_cellclass.image.box import Box
from napari_cellclass.image.padding import find_outer_box, find_padding
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane
from napari_cellclass.pipeline.preprocessing import Preprocessing

AREA_STRIDE = 4  # pixels between samples of the area mask
_NEIGHBOURHOOD_UM = 30.0  # edge length of the majority filter
_DEFAULT_PIXEL_SIZE_UM = 0.5
_MIN_NUCLEUS_CONTRAST = 25  # red levels below the surroundings
_BOX_FILL_FRACTION = 0.7  # of its bounding box that a nucleus covers


class CountedArea(NamedTuple):
    """The analysed area of a field or tile: stained tissue, otherwise all but the padding."""

    box: Box
    mask: Mask  # downsampled by `AREA_STRIDE`
    pixel_size: float | None

    @classmethod
    def from_pixels(
        cls,
        pixels: Array,
        preprocessing: Preprocessing,
        padding: Mask | None = None,
        corner: Sequence[int] = (0, 0),
    ) -> Self:
        box = Box(0, 0, *pixels.shape[1:]) if padding is None else find_outer_box(padding)
        mask = _compute_coverage_mask(
            pixels[:, *box.slices][:, ::AREA_STRIDE, ::AREA_STRIDE], preprocessing
        )
        if padding is not None:
            mask &= ~padding[box.slices][::AREA_STRIDE, ::AREA_STRIDE]
        return cls(Box(*np.add(box, [*corner[:2]] * 2).tolist()), mask, preprocessing.pixel_size)

    @classmethod
    def from_tile(
        cls, pixels: Array, tile_box: Box, plane: Plane, preprocessing: Preprocessing
    ) -> Self:
        """Measure `tile_box`. A uniform area is padding unless it is the background of `plane`."""
        if len(
            preprocessing.extract_segmentation_input(pixels[:, :1, :1])
        ) == 1 and plane.has_background_at_corners(pixels):
            mask = np.ones(pixels[0, ::AREA_STRIDE, ::AREA_STRIDE].shape, bool)
            return cls(tile_box, mask, preprocessing.pixel_size)
        return cls.from_pixels(pixels, preprocessing, find_padding(pixels), tile_box)

    def count_cells(
        self, cells: Mapping[str, Array], regions: Sequence[Region], planes: Sequence[int]
    ) -> CellCounts:
        """Count the `cells` of `planes` within `regions`. A cell in two regions counts in both."""
        box_areas = (cells["bottom"] - cells["top"]) * (cells["right"] - cells["left"])
        cells = {name: cells[name] for name in COUNTED_COLUMNS if name in cells}
        # One pixel larger, since a centroid may lie just short of the next tile.
        padded_box = Box(*np.add(self.box, [0, 0, 1, 1]))
        by_region = {}
        analysed = np.full(self.mask.shape, not regions)
        for region in regions:
            if not (region.box.intersects_box(padded_box) and region.is_on_planes(planes).any()):
                continue
            is_in_region = region.contains_on_planes(cells["y"], cells["x"], cells["plane"])
            region_mask = self._rasterize_region(region)
            analysed |= region_mask
            by_region[region.name] = CellCounts.from_cells(
                {name: column[is_in_region] for name, column in cells.items()},
                area_mm2=self._to_mm2(region.compute_area_in(self.box)),
                tissue_mm2=self.measure_tissue_mm2(region, region_mask),
            )
        area = float((self.mask & analysed).mean()) * self.box.area
        return CellCounts.from_cells(
            cells,
            area_mm2=self._to_mm2(area),
            tissue_area=area,
            nuclear_area=_BOX_FILL_FRACTION * box_areas.sum(),
            regions=by_region,
        )

    def measure_tissue_mm2(self, region: Region, raster: Mask | None = None) -> float | None:
        region_mask = self._rasterize_region(region) if raster is None else raster
        tissue_fraction = float(self.mask[region_mask].mean()) if region_mask.any() else 1.0
        return self._to_mm2(tissue_fraction * region.compute_area_in(self.box))

    def _rasterize_region(self, region: Region) -> Mask:
        region_mask = np.zeros(self.mask.shape, bool)
        shape = self.mask.shape
        bbox = Box(*(edge // AREA_STRIDE for edge in region.box.to_relative(self.box))).with_margin(
            1, shape
        )
        if bbox.area:
            ys, xs = np.mgrid[bbox.slices] * AREA_STRIDE + (AREA_STRIDE - 1) / 2
            region_mask[bbox.slices] = region.contains_points(ys + self.box.top, xs + self.box.left)
        return region_mask

    def _to_mm2(self, pixel_count: float) -> float | None:
        return self.pixel_size and pixel_count * (self.pixel_size / 1000) ** 2


def _compute_coverage_mask(pixels: Array, preprocessing: Preprocessing) -> Array:
    """Return the majority-filtered tissue mask, which includes gaps between cells but no dust."""
    channels = preprocessing.extract_segmentation_input(pixels)
    if len(channels) == 1:
        return np.full(channels.shape[1:], np.ptp(channels) > 0)  # a blank tile was never scanned
    kernel_size = (
        round(
            _NEIGHBOURHOOD_UM / AREA_STRIDE / (preprocessing.pixel_size or _DEFAULT_PIXEL_SIZE_UM)
        )
        | 1
    )
    tissue = compute_tissue_mask(channels)
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    if preprocessing.stains and not preprocessing.stains.has_eosin:
        # Without eosin, tissue is as pale as glass, and only its nuclei outline it.
        contrast = cv2.morphologyEx(channels[0], cv2.MORPH_BLACKHAT, kernel)
        tissue |= cv2.morphologyEx(contrast, cv2.MORPH_CLOSE, kernel) > _MIN_NUCLEUS_CONTRAST
    return cv2.blur(tissue.astype(np.float32), kernel.shape, borderType=cv2.BORDER_REFLECT) > 0.5

"""Overview of a whole image: class densities, regions and a scale bar."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.palette import parse_hex_colour
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane

_MIN_BIN_SIZE = 64  # bin edge length, in pixels
_MAX_BINS = 768  # per axis
_SATURATION_QUANTILE = 0.95  # the density quantile at which the opacity saturates
_MAX_OPACITY = 0.75
_VIEW_WIDTH = 1000  # width of the SVG viewBox


class Densities(NamedTuple):
    """Cell counts per class, in square bins over a slide."""

    bin_size: int
    counts: Array  # rows of y bin, x bin, class index and cell count

    @classmethod
    def from_tables(
        cls, tables: Iterable[pd.DataFrame], classes: Sequence[str], shape: tuple[int, ...]
    ) -> Self:
        bin_size = max(_MIN_BIN_SIZE, -(-max(shape) // _MAX_BINS))
        chunks = [np.empty((0, 4), np.int32)]
        sizes = (_MAX_BINS, _MAX_BINS, len(classes))
        for cells in tables:
            class_indices = pd.Index(classes).get_indexer(cells["class"])
            ys, xs = (cells[["y", "x"]].to_numpy()[class_indices >= 0] // bin_size).astype(int).T
            keys = np.ravel_multi_index((ys, xs, class_indices[class_indices >= 0]), sizes)
            keys, counts = np.unique(keys, return_counts=True)
            chunks.append(
                np.column_stack([*np.unravel_index(keys, sizes), counts]).astype(np.int32)
            )
        return cls(bin_size, np.vstack(chunks))

    def to_rgba(self, colours: Iterable[str], shape: tuple[int, ...]) -> Array:
        """Return one RGBA pixel per bin: the mean class colour, with opacity by cell count."""
        height, width = (-(-length // self.bin_size) for length in shape)
        ys, xs, class_indices, counts = self.counts.T
        palette = np.array([(*parse_hex_colour(colour), 1) for colour in colours])
        weighted = (counts * channel[class_indices] for channel in palette.T)
        *sums, cell_counts = (
            np.bincount(ys * width + xs, weights, height * width) for weights in weighted
        )
        saturation_count = (
            np.quantile(cell_counts[cell_counts > 0], _SATURATION_QUANTILE)
            if cell_counts.any()
            else 1
        )
        opacity = 255 * _MAX_OPACITY * (cell_counts / saturation_count).clip(max=1)
        channels = [*(sums / np.maximum(cell_counts, 1)), opacity]
        return np.stack(channels, axis=-1).round().astype(np.uint8).reshape(height, width, 4)

    def draw_overlay(
        self, image: Array, stride: int, colours: Iterable[str], shape: tuple[int, ...]
    ) -> Array:
        """Alpha-blend the densities over `image`, an RGB slide image downsampled by `stride`."""
        ys, xs = (np.arange(size) * stride // self.bin_size for size in image.shape[:2])
        overlay = self.to_rgba(colours, shape)[ys][:, xs]
        opacity = overlay[..., 3:] / 255
        return np.asarray(image * (1 - opacity) + overlay[..., :3] * opacity, np.uint8)


class SvgOverlay(BaseModel):
    """The SVG overlay of an image in the report, in thousandths of the image width."""

    height: float
    regions: list[tuple[str, str, float, float]]  # name, SVG path, and the x and y of the name
    bar: float
    bar_text: str
    shows_densities: bool = False

    @classmethod
    def from_plane(
        cls, plane: Plane, regions: Sequence[Region], *, shows_densities: bool = False
    ) -> Self:
        height, width = plane.shape
        scale = _VIEW_WIDTH / width
        region_paths = []
        for region in regions:
            simplified = Region.from_geometry(region.name, region.geometry.simplify(0.5 / scale))
            rings = (np.array(ring) * scale for polygon in simplified.parts for ring in polygon)
            path = "".join(
                "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in ring) + "Z" for ring in rings
            )
            anchor = region.geometry.representative_point()
            region_paths.append((region.name, path, anchor.x * scale, anchor.y * scale))
        pixel_size = plane.spacing[1] if plane.spacing else 1.0
        max_length = width * pixel_size / 4
        power = 10 ** np.floor(np.log10(max_length))
        length = power * max(mantissa for mantissa in (1, 2, 5) if mantissa * power <= max_length)
        text = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
        return cls(
            height=height * scale,
            regions=region_paths,
            bar=length / pixel_size * scale,
            bar_text=text if plane.spacing else f"{length:g} px",
            shows_densities=shows_densities,
        )

"""Renders fields and cell thumbnails for the report and the gallery."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple, Self

import cv2
import imagecodecs
import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageColor

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.palette import UNLISTED_CLASS_COLOUR, parse_hex_colour
from napari_cellclass.image.box import Box
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.masks import find_boundaries
from napari_cellclass.image.stack import RGB, Plane, subsample_pixels

OVERLAY_SIZE = 700  # pixels
THUMBNAIL_SIZE = 72  # pixels
DETAIL_SIZE = 148  # pixels; two fit across a dock
_DETAIL_DIAMETERS = 3.6  # edge length of a detail, in typical nuclei
_POINTER_LENGTH = 9  # pixels
_THUMBNAIL_MARGIN = 1.5  # crop size relative to the cell's bounding box
_MIN_CROP_SIZE = 24  # pixels; limits the magnification of small cells
# A stronger contrast stretch would make a negative well look stained.
_MAX_GAIN = 4
_CHANNEL_COLOURS = ("green", "magenta", "cyan", "yellow", "red")
_COLOUR_PATTERNS = {
    "blue": r"\bblue\b",
    "green": r"\bgreen\b|fitc|gfp|488",
    "red": r"\bred\b|tritc|rfp|cherry|cy3\b|5(55|68|94)",
}
_CSS_COLOUR_NAMES = {"green": "lime"}  # the web's green is only half as bright as napari's
_WIDE_CONTOUR_MIN_AREA = 300  # mean cell area in rendered pixels, above which contours are wider


class ChannelColormap(NamedTuple):
    """Contrast limits and colour lookup table of one channel."""

    low: float
    high: float
    colours: bytes  # 256 rows of red, green and blue

    @classmethod
    def from_colour(cls, low: float, high: float, colour: str, gamma: float = 1.0) -> Self:
        ramp = np.linspace(0, 1, 256)[:, None] ** gamma * PIL.ImageColor.getrgb(colour)
        return cls(low, high, ramp.round().astype(np.uint8).tobytes())


@dataclass(frozen=True)
class DisplaySettings:
    """Maps an image to 8-bit RGB: by contrast limits if grey or RGB, otherwise by `colormaps`."""

    low: float = 0.0
    high: float = 1.0
    colormaps: tuple[ChannelColormap, ...] = ()

    @classmethod
    def from_plane(cls, plane: Plane) -> Self:
        stride = max(1, min(plane.overview.shape[1:]) // 100)
        sample = subsample_pixels(plane.overview, stride)
        full_scale = plane.full_scale

        def compute_limits(values: Array) -> tuple[float, float]:
            low, high = np.quantile(values, [0.001, 0.999]).tolist()
            return low, max(high, low + full_scale / _MAX_GAIN)

        if plane.channels == RGB and np.median(sample) > 0.3 * full_scale:
            return cls(0.0, full_scale)  # stained tissue keeps its colours
        if plane.channels == RGB or len(sample) == 1:
            return cls(*compute_limits(sample))
        pairs = zip(sample, assign_channel_colours(plane), strict=True)
        return cls(
            colormaps=tuple(
                ChannelColormap.from_colour(
                    *compute_limits(channel), _CSS_COLOUR_NAMES.get(name, name)
                )
                for channel, name in pairs
            )
        )

    def to_rgb(self, pixels: Array) -> Array:
        if not self.colormaps:
            levels = _rescale_to_uint8(pixels, self.low, self.high)
            return np.stack([*levels] * (3 // len(levels)), axis=-1)  # repeats a grey channel
        summed = np.zeros((*pixels.shape[1:], 3), np.uint16)
        for channel, (low, high, colours) in zip(pixels, self.colormaps, strict=True):
            summed += np.frombuffer(colours, np.uint8).reshape(-1, 3)[
                _rescale_to_uint8(channel, low, high)
            ]
        return summed.clip(max=255).astype(np.uint8)

    def render_thumbnail(
        self, plane: Plane, box: Sequence[int], cell: tuple[Box, Array] | None = None
    ) -> Array:
        """Return a square RGB crop of `plane` around the (top, left, bottom, right) `box`.

        If `cell` has the cell's bounding box and its mask within that box, draw its contour.
        """
        top, left, bottom, right = map(int, box)
        crop_size = max(round(_THUMBNAIL_MARGIN * max(bottom - top, right - left)), _MIN_CROP_SIZE)
        y, x = (top + bottom - crop_size) // 2, (left + right - crop_size) // 2
        square = self._read_square(plane, y, x, crop_size)
        thumbnail = np.array(square.resize((THUMBNAIL_SIZE,) * 2, PIL.Image.Resampling.BILINEAR))
        if cell is not None:
            cell_mask = PIL.Image.new("L", (crop_size, crop_size))
            cell_mask.paste(
                PIL.Image.fromarray(cell[1] * np.uint8(255)), (cell[0].left - x, cell[0].top - y)
            )
            is_outside = (
                np.array(cell_mask.resize(thumbnail.shape[:2], PIL.Image.Resampling.BILINEAR)) < 128
            )
            distances = cv2.distanceTransform(is_outside.view(np.uint8), cv2.DIST_L2, 3)
            # Just outside the nucleus, so that its membrane shows; in two tones, for any stain.
            thumbnail[(distances > 2.5) & (distances <= 4)] = 255
            thumbnail[(distances > 4) & (distances <= 5)] = 0
        return thumbnail

    def render_detail(self, plane: Plane, box: Sequence[int], typical_size: float) -> Array:
        """Return the cell in `box` among its neighbours, with pointers on the edges."""
        top, left, bottom, right = map(int, box)
        size = round(max(_DETAIL_DIAMETERS * typical_size, 1.3 * max(bottom - top, right - left)))
        square = self._read_square(
            plane, (top + bottom - size) // 2, (left + right - size) // 2, size
        )
        detail = np.array(square.resize((DETAIL_SIZE,) * 2, PIL.Image.Resampling.BICUBIC))
        middle = DETAIL_SIZE // 2
        for side in (detail, detail[::-1], detail.swapaxes(0, 1), detail.swapaxes(0, 1)[::-1]):
            side[: _POINTER_LENGTH + 1, middle - 2 : middle + 2] = 0
            side[:_POINTER_LENGTH, middle - 1 : middle + 1] = 255
        return detail

    def _read_square(self, plane: Plane, y: int, x: int, size: int) -> PIL.Image.Image:
        """Return the square at (`y`, `x`), filled with its median colour beyond the plane."""
        crop = self.to_rgb(plane.read_box(max(y, 0), max(x, 0), y + size, x + size))
        fill_colour = np.median(crop[::4, ::4], axis=(0, 1)).astype(int).tolist()
        square = PIL.Image.new("RGB", (size, size), tuple(fill_colour))
        square.paste(PIL.Image.fromarray(crop), (max(-x, 0), max(-y, 0)))
        return square


def assign_channel_colours(plane: Plane) -> list[str]:
    """Return a colour name per channel, from its name or dye. The counterstain is blue."""
    colours: dict[int | None, str] = {}
    for colour, pattern in _COLOUR_PATTERNS.items():
        matches = [
            index for index, name in enumerate(plane.channels) if re.search(pattern, name, re.I)
        ]
        if matches:
            colours.setdefault(matches[0], colour)
    if "blue" not in colours.values():
        colours.setdefault(ChannelSelector(plane).find_counterstain_index(), "blue")
    unused = cycle([colour for colour in _CHANNEL_COLOURS if colour not in colours.values()])
    return [colours.get(index) or next(unused) for index in range(len(plane.channels))]


def _rescale_to_uint8(pixels: Array, low: float, high: float) -> Array:
    scaled = (pixels.astype(np.float32, order="C") - low) * (255 / (high - low))
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)  # unlike `clip`, sets NaN to 0
    return np.asarray(scaled, np.uint8)


def compute_overlay_stride(shape: tuple[int, int], max_size: int = OVERLAY_SIZE) -> int:
    """Return the power-of-two stride that fits `shape` within `max_size`."""
    return int(2 ** max(0, np.ceil(np.log2(max(shape) / max_size))))


def draw_contours(
    image: Array, labels: Array, cells: pd.DataFrame, colours: Mapping[str, str]
) -> Array:
    """Draw the contour of each of `cells` on `image`, in place, in its class colour."""
    if not len(cells):
        return image
    width = 2 if np.count_nonzero(labels) > _WIDE_CONTOUR_MIN_AREA * len(cells) else 1
    ys, xs = np.nonzero(find_boundaries(labels, width) & (labels > 0))
    rows = pd.Index(cells["label"]).get_indexer(labels[ys, xs])
    hex_colours = [*colours.values(), UNLISTED_CLASS_COLOUR]  # an unlisted class has the index -1
    palette = np.array([parse_hex_colour(colour) for colour in hex_colours], np.uint8)
    class_indices = pd.Index(list(colours)).get_indexer(cells["class"])
    is_listed = rows >= 0
    image[ys[is_listed], xs[is_listed]] = palette[class_indices[rows[is_listed]]]
    return image


def to_data_uri(image: Array) -> str:
    # Unlike Pillow's encoder, this one releases the GIL.
    content = imagecodecs.jpeg8_encode(image, level=80, subsampling="444")
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()

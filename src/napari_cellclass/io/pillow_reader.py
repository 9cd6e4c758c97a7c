"""PNG, JPEG and BMP files."""

from contextlib import ExitStack
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.image_file import ImageFile
from napari_cellclass.io.metadata import (
    MAX_UNTILED_PIXELS,
    UNTILED_LIMIT_MESSAGE,
    Metadata,
    convert_to_microns,
    filter_plausible_spacing,
)

_COLOUR_MODES = ("RGB", "RGBA", "CMYK", "YCbCr", "P")
_MIN_JPEG_WHITE = 200
_PNG_BIT_DEPTH_OFFSET = 24


class PillowReader(ImageFile):
    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        super().__init__(path, exit_stack)
        self._image = exit_stack.enter_context(PIL.Image.open(path, formats=("PNG", "JPEG", "BMP")))
        if self._image.height * self._image.width > MAX_UNTILED_PIXELS:
            raise CellClassError(UNTILED_LIMIT_MESSAGE)

    def _get_titles(self) -> list[str]:
        return [""]

    def read_metadata(self, scene: int) -> Metadata:
        image = self._image
        dots_per_inch = zip("XY", image.info.get("dpi", ()), strict=False)
        steps = {
            axis: convert_to_microns(1 / float(dots), "inch")
            for axis, dots in dots_per_inch
            if dots
        }
        shape: tuple[int, ...] = (image.height, image.width)
        if image.mode == "RGBA" and self._is_16_bit_png():
            shape += (4,)
        elif image.mode in _COLOUR_MODES:
            shape += (3,)
        return Metadata(
            "YXS"[: len(shape)], shape, (), filter_plausible_spacing(steps), "resolution tag"
        )

    def _is_16_bit_png(self) -> bool:
        with self.path.open("rb") as file:
            return self._image.format == "PNG" and file.read(_PNG_BIT_DEPTH_OFFSET + 1)[-1] == 16

    def read_pixels(self, scene: int) -> Array:
        image = self._image
        if image.format == "PNG" and image.mode in ("RGB", "RGBA"):
            # Pillow would reduce 16 bits to 8.
            pixels = np.asarray(imagecodecs.png_decode(self.path.read_bytes()))
            return pixels[..., :3] if pixels.dtype == np.uint8 else pixels
        if image.mode in _COLOUR_MODES and image.mode != "RGB":
            return np.array(image.convert("RGBA"))[..., :3]
        return np.array(image.convert("L") if image.mode in ("1", "LA") else image)

    def read_ids(self, scene: int) -> tuple[Array, bool]:
        if self._image.format == "JPEG":  # compression noise would become hundreds of ids
            return _binarize(np.array(self._image.convert("L"))), False
        array = np.array(self._image) if self._image.mode == "P" else self.read_pixels(scene)
        return array, array.ndim == 3


def _binarize(grey: Array) -> Array:
    foreground: Array = grey > grey.max() // 2
    intermediate_count = np.count_nonzero((grey > grey.max() // 4) & (grey < 0.75 * grey.max()))
    is_binary = grey.max() >= _MIN_JPEG_WHITE and intermediate_count <= foreground.sum() / 2
    if grey.any() and not is_binary:
        raise CellClassError("JPEG does not keep the ids of a label image. Save it as PNG or TIFF.")
    return foreground

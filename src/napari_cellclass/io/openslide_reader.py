"""Brightfield slides in the formats MRXS, DICOM, SCN and BIF, through OpenSlide."""

import mmap
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.image_file import TiledImageFile
from napari_cellclass.io.lazy_array import CHUNK_SIZE, Level, Slices
from napari_cellclass.io.metadata import Metadata, convert_to_microns, filter_plausible_spacing
from napari_cellclass.io.read_errors import CorruptFileError
from napari_cellclass.io.tiff_validation import validate_directories, validate_segments

VENDORS_BY_SUFFIX = {".mrxs": "mirax", ".dcm": "dicom", ".scn": "leica", ".bif": "ventana"}
_TILE_CACHE_BYTES = 64 << 20
_DICOM_ENCODING_KEYS = "dicom.PhotometricInterpretation", "dicom.TransferSyntaxUID"
_BASELINE_JPEG = "1.2.840.10008.1.2.4.50"
_FLUORESCENCE_MESSAGE = (
    "it is a fluorescence slide, whose channels OpenSlide cannot read. Export it as OME-TIFF."
)


class OpenSlideReader(TiledImageFile):
    """A slide, cropped to its scanned region as in QuPath. Its photos are never read."""

    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        import openslide

        super().__init__(path, exit_stack)
        path.stat()  # raises if it is missing
        self._vendor = VENDORS_BY_SUFFIX[path.suffix.lower()]
        if self._vendor == "mirax":
            _validate_mrxs(path)
        elif self._vendor != "dicom":
            _validate_tiff(path)
        if openslide.OpenSlide.detect_format(path) != self._vendor:
            if self._vendor == "dicom" and _read_instance_uid(path):
                raise CellClassError(
                    "it is a DICOM file, but is damaged or is no whole-slide image. Export other "
                    "DICOM images as TIFF."
                )
            raise ValueError(f"the vendor is not {self._vendor}")
        with _convert_errors(path):
            # It holds no file handle between reads, and is freed with the last level that uses it.
            self._slide = openslide.OpenSlide(path)
        self._slide.set_cache(_get_tile_cache())
        self._properties = properties = self._slide.properties
        if properties.get("dicom.ImageType[3]") == "RESAMPLED":
            raise CorruptFileError("the .dcm file of its full resolution is missing or damaged")
        defaults = zip(("x", "y", "width", "height"), (0, 0, *self._slide.dimensions), strict=True)
        self._left, self._top, self._width, self._height = (
            int(properties.get(f"openslide.bounds-{key}", default)) for key, default in defaults
        )

    def _get_titles(self) -> list[str]:
        return [""]

    def is_primary_file(self, scene: int) -> bool:
        return self._vendor != "dicom" or self._dicom_base_path.name == self.path.name

    @cached_property
    def _dicom_base_path(self) -> Path:
        """The file of the full resolution, or the first of its copies."""
        uid = self._properties["dicom.SOPInstanceUID"]
        paths = sorted(self.path.parent.iterdir(), key=lambda p: (p.suffix.lower() != ".dcm", p))
        matches = (path for path in paths if path.is_file() and _read_instance_uid(path) == uid)
        return next(matches, self.path)

    @cached_property
    def _is_ycbcr(self) -> bool:
        """Whether OpenSlide returns YCbCr, because Bio-Formats declared such JPEG frames as RGB."""
        declared = map(self._properties.get, _DICOM_ENCODING_KEYS)
        return tuple(declared) == ("RGB", _BASELINE_JPEG) and _is_subsampled(self._dicom_base_path)

    def read_metadata(self, scene: int) -> Metadata:
        y, x = (convert_to_microns(self._properties.get(f"openslide.mpp-{a}"), "µm") for a in "yx")
        source = f"{self.path.suffix[1:].upper().replace('DCM', 'DICOM')} metadata"
        shape = self._height, self._width, 3
        return Metadata("YXS", shape, (), filter_plausible_spacing({"Y": y, "X": x}), source)

    def open_levels(self, scene: int) -> list[Level]:
        # The last tile is stored last, so this detects truncation before hours of processing.
        last_pixel = slice(self._height - 1, self._height), slice(self._width - 1, self._width)
        self._read_region(0, (*last_pixel, slice(0, 3)))
        return [
            Level(
                "YXS",
                (max(1, int(self._height / factor)), max(1, int(self._width / factor)), 3),
                np.dtype(np.uint8),
                (CHUNK_SIZE, CHUNK_SIZE),
                partial(self._read_region, index),
            )
            for index, factor in enumerate(self._slide.level_downsamples)
        ]

    def _read_region(self, level_index: int, region: Slices) -> Array:
        rows, columns, samples = region
        with _convert_errors(self.path):
            factor = self._slide.level_downsamples[level_index]
            x, y = (
                self._left + round(columns.start * factor),
                self._top + round(rows.start * factor),
            )
            size = columns.stop - columns.start, rows.stop - rows.start
            rgba = self._slide.read_region((x, y), level_index, size)
            background = self._properties.get("openslide.background-color", "FFFFFF")
        rgb = PIL.Image.new("RGB", size, f"#{background}")
        colours = PIL.Image.merge("YCbCr", rgba.split()[:3]) if self._is_ycbcr else rgba
        rgb.paste(colours, mask=rgba)
        return np.array(rgb)[..., samples]


@cache
def _get_tile_cache() -> Any:
    """Return one cache for all slides. By default each has its own."""
    import openslide

    return openslide.OpenSlideCache(_TILE_CACHE_BYTES)


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    """Report OpenSlide's message, without the directory of `path`."""
    import openslide

    try:
        yield
    except openslide.OpenSlideError as error:
        directory = re.escape(str(path.parent))
        message = re.sub(rf"(?<![^\s'\"]){directory}[/\\]", "", str(error))
        raise CorruptFileError(f"it is damaged or unsupported (OpenSlide: {message})") from error


def _validate_mrxs(path: Path) -> None:
    directory = path.with_suffix("")
    if not (directory / "Slidedat.ini").is_file():
        raise CorruptFileError(f"its data directory, with {path.stem}/Slidedat.ini, is missing")
    settings = (directory / "Slidedat.ini").read_text("utf-8", "replace")
    if "SLIDE_TYPE_FLUORESCENCE" in settings:
        raise CellClassError(_FLUORESCENCE_MESSAGE)
    for name in re.findall(r"^(?:FILE_\d+|INDEXFILE)\s*=\s*(.*\S)", settings, re.M):
        if not (directory / name).is_file():
            raise CorruptFileError(f"its data file {path.stem}/{name} is missing")
    if path.suffix != ".mrxs":
        raise CellClassError("OpenSlide requires the suffix .mrxs in lower case. Rename the file.")


def _validate_tiff(path: Path) -> None:
    with tifffile.TiffFile(path) as tiff:
        validate_directories(tiff)
        for page in tiff.pages:
            validate_segments(page)
        # OpenSlide would silently omit the fluorescence images of a mixed slide.
        if re.search(r"<illuminationSource>\s*fluorescence", tiff.pages.first.description):
            raise CellClassError(_FLUORESCENCE_MESSAGE)


def _read_instance_uid(path: Path) -> str | None:
    """Return the element (0002,0003) of a DICOM header, which is always explicit little endian."""
    with path.open("rb") as file:
        header = file.read(1024)[128:]
    match = re.match(rb"DICM.*?\x02\0\x03\0UI..([\d.]+)", header, re.S)
    return match[1].decode() if match else None


def _is_subsampled(path: Path) -> bool:
    """Return whether the first JPEG frame of a DICOM file is subsampled, which RGB never is."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        pixel_data = data.find(b"\xe0\x7f\x10\x00O")
        frame_header = data.find(b"\xff\xc0\x00\x11\x08", pixel_data)
        return frame_header > 0 and data[frame_header + 11] != 0x11  # the first sampling factors

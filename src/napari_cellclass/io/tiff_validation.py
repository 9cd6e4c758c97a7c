"""Detection of truncated TIFF files, whose missing data tifffile would replace with zeros."""

import math
import struct
from typing import Any

import numpy as np
import tifffile

from napari_cellclass.errors import CellClassError
from napari_cellclass.io.metadata import MAX_UNTILED_PIXELS, Metadata
from napari_cellclass.io.read_errors import CorruptFileError

# ImageDescription, XResolution, YResolution, ColorMap, JPEGTables, XMP and IJMetadata.
_ESSENTIAL_TAGS = {270, 282, 283, 320, 347, 700, 50839}
# Not even a blank slide compresses this well, so such a header is wrong.
_MAX_PIXELS_PER_BYTE, _GIGAPIXEL = 20_000, 10**9
_INDEX_MAP_SIGNATURE, _INDEX_MAP_ENTRY_SIZE = 54773648, 20


def validate_directories(tiff: tifffile.TiffFile) -> None:
    """Raise if a directory or essential metadata lies beyond the end of the file."""
    file, layout = tiff.filehandle, tiff.tiff
    if not tiff.pages:
        raise CorruptFileError
    file.seek(tiff.pages.next_page_offset or 0)
    if file.read(layout.offsetsize) != bytes(layout.offsetsize):
        raise CorruptFileError
    first_page = tiff.pages.first
    file.seek(first_page.offset)
    (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
    entries = struct.iter_unpack(layout.tagheaderformat, file.read(tag_count * layout.tagsize))
    if any(code in _ESSENTIAL_TAGS and code not in first_page.tags for code, *_ in entries):
        raise CorruptFileError
    # Without its index map, tifffile reads Micro-Manager's positions and channels as one stack.
    file.seek(8)
    signature, offset = struct.unpack("<II", file.read(8))
    if signature == _INDEX_MAP_SIGNATURE and offset:
        file.seek(offset)
        _, entry_count = struct.unpack("<II", file.read(8))
        if file.tell() + entry_count * _INDEX_MAP_ENTRY_SIZE > file.size:
            raise CorruptFileError


def validate_series(series: Any, *, lazy: bool) -> None:
    """Raise if `series` exceeds a size limit, or if any of its pixels are not in the file."""
    page = series.keyframe
    tiled = page.is_tiled and page.tilewidth * page.tilelength <= MAX_UNTILED_PIXELS
    Metadata(series.axes, series.shape).validate_size(series.dtype.itemsize, tiled=tiled, lazy=lazy)
    if len(page.dataoffsets) == 0 or _has_missing_planes(series):
        raise CorruptFileError
    file_size = page.parent.filehandle.size
    if series.dataoffset is None or series.is_multifile:
        for series_page in series.pages:
            validate_segments(series_page)
    elif series.dataoffset + series.nbytes > file_size:  # uncompressed and contiguous
        raise CorruptFileError
    pixel_count = page.imagelength * page.imagewidth
    byte_count = min(file_size, sum(page.databytecounts))
    if pixel_count > max(_GIGAPIXEL, _MAX_PIXELS_PER_BYTE * byte_count):
        raise CellClassError(
            f"it declares {pixel_count / _GIGAPIXEL:.0f} gigapixels, but has only {byte_count:,} "
            "bytes of pixel data. Copy or save it again."
        )


def validate_segments(page: Any) -> None:
    """Raise if a tile or strip of `page` is not listed, or lies beyond the end of the file."""
    offsets, byte_counts = page.dataoffsets, page.databytecounts
    if not math.prod(page.keyframe.chunked) <= len(offsets) == len(byte_counts):
        raise CorruptFileError
    if np.add(offsets, byte_counts).max() > page.parent.filehandle.size:
        raise CorruptFileError


def _has_missing_planes(series: Any) -> bool:
    page, tiff = series.keyframe, series.keyframe.parent
    if series.kind in ("ome", "mmstack"):
        return any(series_page is None or not series_page.offset for series_page in series.pages)
    # A long stack has one directory. If ImageJ's is truncated, tifffile returns its first plane.
    surplus_bytes = tiff.filehandle.size - page.dataoffsets[0] - series.nbytes
    if series.kind == "generic" and tiff.is_imagej and len(tiff.pages) == 1:
        return bool(page.offset < page.dataoffsets[0] and surplus_bytes > 1)
    return bool(series.is_truncated and surplus_bytes < 0)

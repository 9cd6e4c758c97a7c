"""Conversion of the samples of a TIFF file to grey or RGB values."""

from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC

from napari_cellclass._utils.arrays import Array

_JPEG = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_JPEG_2000 = (33003, 33004, 33005, 34712)
_PHOTOMETRIC_TAG, _INK_SET_TAG, _LUMA_TAG, _LEVELS_TAG = 262, 332, 529, 532
_SUBSAMPLING_TAG = 530


def _get_colour_model(page: Any) -> PHOTOMETRIC | None:
    """Return the colour model of tifffile's decoded samples, or None if it is grey or RGB."""
    model, is_colour = PHOTOMETRIC(page.photometric), page.samplesperpixel >= 3
    if model == PHOTOMETRIC.PALETTE and is_from_bioformats(page.parent):
        # It writes a channel's display table, a ramp, as a palette.
        is_ramp = page.colormap is None or (np.diff(page.colormap.astype(int)) >= 0).all()
        if is_ramp or page.bitspersample > 8:
            return None
    if model in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE):
        # ImageJ's are display tables over intensities. Without the tag, tifffile says MINISWHITE.
        return model if _PHOTOMETRIC_TAG in page.tags and not page.parent.is_imagej else None
    if model == PHOTOMETRIC.SEPARATED:
        return model if page.samplesperpixel >= 4 and page.tags.valueof(_INK_SET_TAG) != 2 else None
    # Aperio's tag says RGB whatever the tiles hold.
    if model == PHOTOMETRIC.YCBCR or page.compression == COMPRESSION.APERIO_JP2000_YCBC:
        return PHOTOMETRIC.YCBCR if is_colour and not _is_decoded_to_rgb(page) else None
    return model if model == PHOTOMETRIC.CIELAB and is_colour else None


def is_from_bioformats(tiff: Any) -> bool:
    return "Bio-Formats" in tiff.pages.first.software


def needs_libtiff(page: Any) -> bool:
    """Return whether `page` has Lab, or subsampled colour that tifffile refuses."""
    is_subsampled = page.photometric == PHOTOMETRIC.YCBCR and page.is_subsampled
    return bool(page.photometric == PHOTOMETRIC.CIELAB) or (
        is_subsampled and page.compression not in _JPEG + _JPEG_2000
    )


def get_converted_axes(page: Any, axes: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the axes and shape of an array after `convert_colours`."""
    if _get_colour_model(page) in (None, PHOTOMETRIC.MINISWHITE):
        return axes, shape
    sizes = (size for axis, size in zip(axes, shape, strict=True) if axis != _get_sample_axis(axes))
    return axes.replace(_get_sample_axis(axes), "") + "S", (*sizes, 3)


def convert_colours(series: Any, array: Any) -> Any:
    """Convert the samples of `series`, a numpy or dask array, by the formulas of TIFF 6.0."""
    page, axes = series.keyframe, series.axes
    if (model := _get_colour_model(page)) is None:
        return array
    white = 2**page.bitspersample - 1 if array.dtype.kind == "u" else 1
    if model == PHOTOMETRIC.MINISWHITE:
        return ~array if array.dtype.kind in "bi" else white - array
    if model == PHOTOMETRIC.PALETTE:
        tables = (page.colormap >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        return np.stack([_apply_lut(array, table) for table in tables], axis=-1)
    samples = np.moveaxis(array, axes.index(_get_sample_axis(axes)), 0).astype(np.float32)
    if model == PHOTOMETRIC.SEPARATED:
        colours = [(white - ink) * (1 - samples[3] / white) for ink in samples[:3]]
    else:
        colours = _convert_ycbcr(page, samples, white)
    rgb = np.stack(colours, axis=-1).clip(0, white)
    return (rgb if array.dtype.kind == "f" else rgb.round()).astype(array.dtype)


def _get_sample_axis(axes: str) -> str:
    return "C" if "C" in axes and "S" not in axes and axes.endswith("C") else "S"


def _apply_lut(indices: Any, table: Array) -> Any:
    if hasattr(indices, "dask"):
        return indices.map_blocks(table.take, dtype=table.dtype)
    return table.take(indices)


def _convert_ycbcr(page: Any, samples: Any, white: int) -> list[Any]:
    red_weight, green_weight, blue_weight = _read_fractions(page, _LUMA_TAG) or (
        0.299,
        0.587,
        0.114,
    )
    middle = (white + 1) / 2
    levels = _read_fractions(page, _LEVELS_TAG) or (0, white, middle, white, middle, white)
    spans = white, white - middle, white - middle
    luma, cb, cr = (
        (samples[n] - levels[2 * n]) * (span / (levels[2 * n + 1] - levels[2 * n]))
        for n, span in enumerate(spans)
    )
    red, blue = luma + cr * (2 - 2 * red_weight), luma + cb * (2 - 2 * blue_weight)
    return [red, (luma - red_weight * red - blue_weight * blue) / green_weight, blue]


def _read_fractions(page: Any, tag: int) -> tuple[float, ...]:
    values = page.tags.valueof(tag, ())
    return tuple(
        numerator / denominator
        for numerator, denominator in zip(values[::2], values[1::2], strict=True)
    )


def _is_decoded_to_rgb(page: Any) -> bool:
    """Return whether tifffile returns RGB for a page whose tags declare YCbCr."""
    if page.compression not in _JPEG + _JPEG_2000:
        return False
    # Bio-Formats passes RGB to the codec, and writes these tags even for separate planes.
    if is_from_bioformats(page.parent):
        return True
    if page.planarconfig != 1:
        return _SUBSAMPLING_TAG not in page.tags and _LEVELS_TAG not in page.tags
    if page.compression in _JPEG:
        return True
    # OpenJPEG converts a tile only if it is subsampled, or if a JP2 box declares YCbCr.
    file = page.parent.filehandle
    file.seek(max(page.dataoffsets))
    boxes, _, header = file.read(256).partition(b"\xff\x4f\xff\x51")
    second_components_step = header[42:43]
    return second_components_step > b"\x01" or b"colr\x01\0\0\0\0\0\x12" in boxes

"""TIFF files: plain, ImageJ, OME, Micro-Manager, SVS, NDPI, QPTIFF, Philips and Ventana."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image import stack as stacks
from napari_cellclass.image.channel_names import derive_channel_names
from napari_cellclass.io import tiff_colours
from napari_cellclass.io.image_file import TiledImageFile
from napari_cellclass.io.lazy_array import CHUNK_SIZE, Level, Slices, create_lazy_array
from napari_cellclass.io.metadata import Metadata, convert_to_seconds, filter_plausible_spacing
from napari_cellclass.io.mosaic import StageBox, compute_stage_box
from napari_cellclass.io.ome_xml import list_ome_images
from napari_cellclass.io.read_errors import CorruptFileError
from napari_cellclass.io.series import Series, find_non_specimens, is_thumbnail_size
from napari_cellclass.io.tiff_spacing import iter_spacings
from napari_cellclass.io.tiff_validation import validate_directories, validate_series

_UNNAMED_KINDS = ("generic", "uniform", "shaped")  # tifffile's series without vendor metadata
_REDUCED_OR_MASK = 0b101  # in NewSubfileType


class TiffReader(TiledImageFile):
    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        super().__init__(path, exit_stack)
        self._tiff = exit_stack.enter_context(tifffile.TiffFile(path))
        validate_directories(self._tiff)
        self._ome_images = list_ome_images(path, xml) if (xml := self._tiff.ome_metadata) else []
        self._series: dict[int, Any] = {}
        self._plain_series: list[Any] = []
        self._presumed_levels: list[Any] = []
        if not self._ome_images:
            self._load_plain_series()

    def _load_plain_series(self) -> None:
        tiff: Any = self._tiff
        tiff.is_ome = False
        # Bio-Formats describes each series as an ImageJ stack, which tifffile takes for one stack.
        if tiff_colours.is_from_bioformats(tiff) and tiff.pages[-1].shape != tiff.pages[0].shape:
            tiff.is_imagej = False
        if tiff.series[0].kind == "mmstack":
            self._plain_series = list(_split_positions(tiff))
            return
        # tifffile takes any page of half the size for a level, although it may be another image.
        for series in tiff.series:
            self._plain_series.append(series)
            if series.kind == "generic" and not series.keyframe.is_tiled:
                self._plain_series += series.levels[1:]
            elif series.kind == "generic" and not _is_large(series.keyframe):
                self._presumed_levels += series.levels[1:]
        self._plain_series += self._presumed_levels

    def _get_series(self, scene: int) -> Any:
        if scene not in self._series:
            self._series[scene] = _repair_planar_levels(self._open_series(scene))
        return self._series[scene]

    def _open_series(self, scene: int) -> Any:
        if not self._ome_images:
            return self._plain_series[scene]
        if self._ome_images[scene].is_self_contained:
            return self._tiff.series[0]
        xml = self._ome_images[scene].extract_xml()
        tiff = tifffile.TiffFile(self.path, omexml=xml, is_shaped=False, is_mmstack=False)
        series = self._exit_stack.enter_context(tiff).series[0]
        if len(self._ome_images) > 1 and series.kind != "ome":
            raise CorruptFileError  # tifffile found none of its planes, and used the first page
        return series

    def _get_titles(self) -> list[str]:
        if self._ome_images:
            return [image.title for image in self._ome_images]
        titles = [_get_title(series) for series in self._plain_series]
        if (
            len(titles) - len(self._presumed_levels) == 1
            and self._plain_series[0].kind != "mmstack"
        ):
            titles[0] = ""
        return titles

    def _is_secondary(self, scene: int) -> bool:
        if self._ome_images:
            may_be_thumbnail = not self._ome_images[scene].steps["X"]
        elif scene >= len(self._plain_series) - len(self._presumed_levels):
            return True
        else:
            may_be_thumbnail = self._plain_series[scene].kind in _UNNAMED_KINDS
        plane_shapes, largest_shape = self._plane_shapes
        return may_be_thumbnail and is_thumbnail_size(plane_shapes[scene], largest_shape)

    @cached_property
    def _plane_shapes(self) -> tuple[list[tuple[int, int]], tuple[int, int]]:
        """The plane shape of each scene, and the largest one."""
        shapes = [image.plane_shape for image in self._ome_images]
        shapes += [_get_plane_shape(series.keyframe) for series in self._plain_series]
        return shapes, max(shapes, key=math.prod)

    def _find_unlisted_scenes(self) -> set[int]:
        scenes = range(len(self._ome_images or self._plain_series))
        if len(scenes) == 1:
            return set()
        return find_non_specimens(self, {scene: self._describe_series(scene) for scene in scenes})

    def _describe_series(self, scene: int) -> Series:
        if self._ome_images:
            return self._ome_images[scene].describe_series()
        series, metadata = self._plain_series[scene], self.read_metadata(scene)
        pixel_count = metadata.plane_count * math.prod(metadata.plane_shape)
        return Series(
            _get_title(series),
            series.keyframe.description,
            metadata.plane_shape,
            metadata.spacing["X"] if metadata.spacing else None,
            series.dtype == np.uint8,
            math.prod(metadata.shape) // pixel_count,
            metadata.plane_count,
        )

    @property
    def lacks_first_image(self) -> bool:
        """Whether the first image that the OME-XML lists has no plane in this file."""
        return any(
            image.element is not image.root.find("{*}Image") for image in self._ome_images[:1]
        )

    def is_primary_file(self, scene: int) -> bool:
        if self._ome_images:
            return self._ome_images[scene].begins_here
        return next(page for page in self._plain_series[scene].pages if page).parent is self._tiff

    def read_metadata(self, scene: int) -> Metadata:
        series = self._get_series(scene)
        if series.size == 0:
            raise CorruptFileError
        # In OME-XML an axis of unknown kind is still known not to be the channels.
        axes = series.axes.replace("Q", "U") if series.kind == "ome" else series.axes
        axes, shape = tiff_colours.get_converted_axes(series.keyframe, axes, series.shape)
        candidates = list(iter_spacings(self._tiff, series, is_first=scene == 0))
        if self._ome_images:
            candidates.insert(0, (self._ome_images[scene].steps, "OME metadata"))
        channels = self._read_channel_names(scene)
        interval = self._read_frame_interval(scene) if "T" in axes else None
        for steps, source in candidates:
            if spacing := filter_plausible_spacing(steps):
                return Metadata(axes, shape, channels, spacing, source, interval)
        return Metadata(axes, shape, channels, frame_interval=interval)

    def read_stage_box(self, scene: int) -> StageBox | None:
        page = next(page for page in self._get_series(scene).pages if page).aspage()
        tags = page.tags.valueof("MicroManagerMetadata") or {}
        spacing = self.read_metadata(scene).spacing
        with suppress(KeyError, TypeError, ValueError):  # the microscope has no stage
            pixel_size = spacing["X"] if spacing else float(tags["PixelSizeUm"])
            centre = float(tags["YPositionUm"]), float(tags["XPositionUm"])
            size = page.imagelength * pixel_size, page.imagewidth * pixel_size
            matrix = re.findall(r"-?[\d.]+(?:E-?\d+)?", str(tags.get("PixelSizeAffine")))
            return compute_stage_box(centre, size, [*map(float, matrix)] or [1, 0])
        return None

    def _read_frame_interval(self, scene: int) -> float | None:
        if self._ome_images:
            return self._ome_images[scene].frame_interval
        imagej = self._tiff.imagej_metadata or {}
        return convert_to_seconds(imagej.get("finterval"), imagej.get("tunit", "sec"))

    def _read_channel_names(self, scene: int) -> tuple[str, ...]:
        series = self._get_series(scene)
        if self._ome_images:
            return self._normalize_channel_names(self._ome_images[scene].channels)
        if series.kind == "qpi":
            names = [_parse_qptiff_channel(page.description) for page in series.pages]
            return self._normalize_channel_names(names)
        if series.kind == "mmstack":
            summary = (self._tiff.micromanager_metadata or {})["Summary"]
            return self._normalize_channel_names(summary.get("ChNames", ()))
        labels = (self._tiff.imagej_metadata or {}).get("Labels") if "C" in series.axes else None
        if not isinstance(labels, list):
            return ()
        # There is a label for each plane, and the channel index changes fastest.
        return derive_channel_names(labels[: series.shape[series.axes.index("C")]])

    def read_pixels(self, scene: int) -> Any:
        series = self._get_series(scene)
        if not tiff_colours.needs_libtiff(series.keyframe):
            return tiff_colours.convert_colours(series, self.read_ids(scene)[0])
        validate_series(series, lazy=False)
        metadata, data = self.read_metadata(scene), self.path.read_bytes()
        metadata.validate_size(1, tiled=False, lazy=False)
        pages = [imagecodecs.tiff_decode(data, page.index, asrgb=True) for page in series.pages]
        return np.stack(pages)[..., :3].reshape(metadata.shape)

    def read_ids(self, scene: int) -> tuple[Any, bool]:
        series = self._get_series(scene)
        page = series.keyframe
        lazy = _is_large(page) and (page.is_tiled or page.rowsperstrip <= CHUNK_SIZE)
        validate_series(series, lazy=lazy)
        if lazy:
            return create_lazy_array(self, scene, 0, _open_level(series)), series.axes.endswith("S")
        return series.asarray(maxworkers=1), series.axes.endswith("S")

    def open_levels(self, scene: int) -> list[Level]:
        """Return the levels of the stored samples, each with its stored axes."""
        return [_open_level(level) for level in self._get_series(scene).levels]

    def read_pyramid(self, scene: int, *, as_ids: bool) -> list[Any]:
        levels = self._get_levels(scene)
        if tiff_colours.needs_libtiff(levels[0].keyframe):
            return [self.read_pixels(scene)]
        full_axes = levels[0].axes if as_ids else self.read_metadata(scene).axes.replace("U", "Q")
        arrays = []
        for index, level in levels.items():
            validate_series(level, lazy=True)
            array, axes = create_lazy_array(self, scene, index, _open_level(level)), level.axes
            if not as_ids:
                array = tiff_colours.convert_colours(level, array)
                axes, _ = tiff_colours.get_converted_axes(level.keyframe, axes, level.shape)
            if index == 0 or axes == full_axes:
                arrays.append(array)
            elif sorted(axes) == sorted(full_axes):  # Bio-Formats mixes planar and interleaved
                arrays.append(array.transpose([axes.index(axis) for axis in full_axes]))
        return arrays

    def _get_levels(self, scene: int) -> dict[int, Any]:
        """Return tifffile's levels of `scene` by index, without those that are other images."""
        levels = dict(enumerate(self._get_series(scene).levels))
        if len(levels) == 1 or self._ome_images or levels[0].kind != "generic":
            return levels
        images = {id(self._plain_series[index]) for index in self.list_scenes().values()}
        return {i: level for i, level in levels.items() if i == 0 or id(level) not in images}

    def convert_colours(self, array: Any) -> Any:
        """Return the colours of `array`, if it is the first series as tifffile reads it."""
        series = self._get_series(0)
        is_as_stored = (array.shape, array.dtype) == (series.shape, series.dtype)
        if not is_as_stored or tiff_colours.needs_libtiff(series.keyframe):
            return array
        return tiff_colours.convert_colours(series, array)


def _repair_planar_levels(series: Any) -> Any:
    """Make the RGB planes that Bio-Formats writes readable by tifffile. Return `series`."""
    for index, level in enumerate(series.levels):
        page = level.keyframe
        if page.planarconfig == tifffile.PLANARCONFIG.SEPARATE and page.subsampling is None:
            page.subsampling = (1, 1)  # tifffile presumes subsampling for the tag YCbCr
        # tifffile gives each level the axes of the first, which may be interleaved.
        if index > 0 and {level.axes[-3:], page.axes} == {"YXS", "SYX"}:
            shape, axes = level.shape[:-3] + page.shape, level.axes[:-3] + page.axes
            series.levels[index] = tifffile.TiffPageSeries(list(level), shape, level.dtype, axes)
    return series


def _open_level(series: Any) -> Level:
    import zarr

    page, store = series.keyframe, series.aszarr(level=0)
    array = zarr.open_array(store, mode="r")

    def read_region(region: Slices) -> Array:
        try:
            return np.asarray(array[region])
        finally:
            store.close()  # the store reopens the file, under its lock, for the next read

    tile_shape = (page.tilelength, page.tilewidth) if page.is_tiled else (1, page.imagewidth)
    return Level(series.axes, series.shape, series.dtype, tile_shape, read_region)


def _split_positions(tiff: tifffile.TiffFile) -> Iterator[Any]:
    """Split Micro-Manager's one series into the stage positions that have planes in this file."""
    series = tiff.series(squeeze=False)[0]
    page_ndim = series.keyframe.ndim
    page_indices = np.arange(len(series)).reshape(series.shape[:-page_ndim])
    sizes = {axis: size for axis, size in series.sizes.items() if size > 1 or axis in "YX"}
    sizes.pop("R", None)
    for position, indices in enumerate(np.moveaxis(page_indices, series.axes.index("R"), 0)):
        pages = [series[index] for index in indices.ravel().tolist()]
        if any(page and page.parent is tiff for page in pages):
            yield tifffile.TiffPageSeries(
                pages,
                tuple(sizes.values()),
                series.dtype,
                "".join(sizes),
                parent=tiff,
                name=f"Pos{position}",
                kind=series.kind,
                multifile=series.is_multifile,
            )


def _get_title(series: Any) -> str:
    page = series.keyframe
    if series.kind in _UNNAMED_KINDS:
        if page.subfiletype & _REDUCED_OR_MASK:
            return "thumbnail"
        if match := re.search(r"^(label|macro|thumbnail)\b", page.description, re.I | re.M):
            return match[1]
    if series.kind == "qpi" and (match := re.search("<ImageType>(.*?)<", page.description)):
        return match[1]
    return str(series.name or page.tags.valueof("PageName", ""))


def _get_plane_shape(page: Any) -> tuple[int, int]:
    return page.imagelength, page.imagewidth


def _is_large(page: Any) -> bool:
    return math.prod(_get_plane_shape(page)) > stacks.MAX_IN_MEMORY_PIXELS


def _parse_qptiff_channel(description: str) -> str:
    """Return the marker or else the filter, which each cycle of a panel reuses."""
    outside_profile = re.sub(r"<(ScanProfile|Responsivity)\b.*?</\1>", "", description, flags=re.S)
    matches = (re.search(f"<{tag}>([^<]+)<", outside_profile) for tag in ("Biomarker", "Name"))
    return next((match[1] for match in matches if match), "")

"""OME-Zarr 0.1 to 0.6: an image, a plate, or the series that bioformats2raw writes."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.image_file import TiledImageFile
from napari_cellclass.io.lazy_array import Level, Slices
from napari_cellclass.io.metadata import Metadata, filter_plausible_spacing
from napari_cellclass.io.ngff import parse_multiscale
from napari_cellclass.io.ome_xml import OmeImage
from napari_cellclass.io.read_errors import CorruptFileError
from napari_cellclass.io.series import Series, find_non_specimens

METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup")
_FILTER_RADIUS = 8  # pixels that downsampling or lossy compression may spread a value over
_MAX_CHECKED_EDGES = 256


class ZarrReader(TiledImageFile):
    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        super().__init__(path, exit_stack)
        path.stat()  # raises if it is missing
        self._groups = [group.as_posix() for group in _iter_image_groups(path, PurePosixPath())]
        if not self._groups:
            raise CellClassError(
                "it holds no OME-Zarr image: it is damaged, or is a plain Zarr. Open a plain Zarr "
                "as a layer."
            )

    def _get_titles(self) -> list[str]:
        return [group.removeprefix(".") for group in self._groups]

    def _find_unlisted_scenes(self) -> set[int]:
        if len(self._groups) == 1 or "plate" in _read_attributes(self.path):
            return set()
        series, masks = {}, set()
        for scene, group in enumerate(self._groups):
            with suppress(OSError, ValueError):  # reading the scene reports the error
                series[scene] = self._describe_series(scene)
                if "image-label" in _read_attributes(self.path / group):
                    masks.add(scene)
        return masks | find_non_specimens(self, series)

    def _describe_series(self, scene: int) -> Series:
        metadata = self.read_metadata(scene)
        sizes = dict(zip(metadata.axes, metadata.shape, strict=True))
        pixel_size = metadata.spacing["X"] if metadata.spacing else None
        ome = self._ome_images.get(self._groups[scene])
        if ome and pixel_size == 1 and not ome.steps["X"]:
            pixel_size = None
        return Series(
            (ome and ome.title) or self._read_multiscale(scene).get("name") or "",
            ome.description if ome else "",
            metadata.plane_shape,
            pixel_size,
            self._open_arrays(scene)[0].dtype == np.uint8,
            sizes.get("C", 1),
            metadata.plane_count,
        )

    @cached_property
    def _ome_images(self) -> dict[str, OmeImage]:
        """The images in the OME-XML of bioformats2raw, by group."""
        path = self.path / "OME" / "METADATA.ome.xml"
        if not path.is_file():
            return {}
        root = ElementTree.parse(path).getroot()
        images = [OmeImage(root, element, path, "") for element in root.iterfind("{*}Image")]
        groups = _read_attributes(path.parent).get("series") or map(str, range(len(images)))
        return dict(zip(groups, images, strict=False))

    def _read_multiscale(self, scene: int) -> dict[str, Any]:
        attributes = _read_attributes(self.path / self._groups[scene])
        if not attributes.get("multiscales"):
            raise CorruptFileError(f"its image {self._groups[scene]} is missing")
        return dict(attributes["multiscales"][0])

    def _open_arrays(self, scene: int) -> list[Any]:
        import zarr

        arrays = []
        for dataset in self._read_multiscale(scene)["datasets"]:
            array_path = PurePosixPath(self._groups[scene], dataset["path"])
            try:
                arrays.append(zarr.open_array(self.path / array_path, mode="r"))
            except FileNotFoundError, zarr.errors.NodeNotFoundError:
                raise CorruptFileError(f"its array {array_path} is missing") from None
        return arrays

    def read_metadata(self, scene: int) -> Metadata:
        shape = self._open_arrays(scene)[0].shape
        axes, steps = parse_multiscale(self._read_multiscale(scene), len(shape))
        frame_interval = steps.pop("T", None)
        omero = _read_attributes(self.path / self._groups[scene]).get("omero") or {}
        names = [channel.get("label") or "" for channel in omero.get("channels") or ()]
        if ome := self._ome_images.get(self._groups[scene]):  # before 0.4 only it has the spacing
            steps, names = steps or ome.steps, names or ome.channels
        order = _get_axis_order(axes, shape)
        return Metadata(
            "".join(axes[index] for index in order),
            tuple(shape[index] for index in order),
            self._normalize_channel_names(names),
            filter_plausible_spacing(steps),
            "OME-Zarr metadata",
            frame_interval,
        )

    def open_levels(self, scene: int) -> list[Level]:
        arrays = self._open_arrays(scene)
        axes, _ = parse_multiscale(self._read_multiscale(scene), arrays[0].ndim)
        order = _get_axis_order(axes, arrays[0].shape)
        # Label images are often edited at full resolution only.
        is_mask = "image-label" in _read_attributes(self.path / self._groups[scene])
        return [
            Level(
                "".join(axes[index] for index in order),
                tuple(array.shape[index] for index in order),
                array.dtype,
                (array.chunks[axes.index("Y")], array.chunks[axes.index("X")]),
                partial(_read_region, array, None if is_mask else coarser_array, order),
            )
            for array, coarser_array in zip(arrays, [*arrays[1:], None], strict=True)
        ]

    def read_pixels(self, scene: int) -> Any:
        pixels = super().read_pixels(scene)
        self._validate_has_chunks(scene)
        return pixels

    def read_ids(self, scene: int) -> tuple[Any, bool]:
        return super().read_pixels(scene), False  # a mask without cells has no chunks

    def read_pyramid(self, scene: int, *, as_ids: bool) -> list[Any]:
        if not as_ids:
            self._validate_has_chunks(scene)
        return super().read_pyramid(scene, as_ids=as_ids)

    def _validate_has_chunks(self, scene: int) -> None:
        dataset, *coarser_datasets = self._read_multiscale(scene)["datasets"]
        array_path = PurePosixPath(self._groups[scene], dataset["path"])
        names = (name for _, _, names in (self.path / array_path).walk() for name in names)
        if all(name.startswith(".") or name in METADATA_FILES for name in names):
            raise CorruptFileError(f"the chunks of its array {array_path} are missing")
        if not coarser_datasets:
            (array,) = self._open_arrays(scene)
            axes, _ = parse_multiscale(self._read_multiscale(scene), array.ndim)
            _validate_missing_chunks(array, self.path / array_path, [*map(axes.index, "YX")])


def _read_attributes(directory: Path) -> dict[str, Any]:
    """Return the OME attributes of a group. On a plate, zarr is many times slower at this."""
    attributes = {}
    if (path := directory / "zarr.json").is_file():
        attributes = json.loads(path.read_bytes()).get("attributes", {})
    elif (path := directory / ".zattrs").is_file():
        attributes = json.loads(path.read_bytes())
    return dict(attributes.get("ome") or attributes)


def _iter_image_groups(root: Path, group: PurePosixPath) -> Iterator[PurePosixPath]:
    """Yield the image groups under `root / group`, and the declared groups that are missing."""
    attributes = _read_attributes(root / group)
    if "multiscales" in attributes:
        yield group
        return
    children = [
        child.name
        for child in (root / group).iterdir()
        if child.name != "labels" and any((child / name).is_file() for name in METADATA_FILES)
    ]
    for name in sorted(children, key=lambda name: (len(name), name)):
        if not _is_array(root / group / name):
            yield from _iter_image_groups(root, group / name)
    members = [
        *attributes.get("plate", {}).get("wells", ()),
        *attributes.get("well", {}).get("images", ()),
    ]
    paths = [member["path"] for member in members]
    if "bioformats2raw.layout" in attributes and "plate" not in attributes:
        paths = _read_attributes(root / group / "OME").get("series", ())
    yield from (group / path for path in paths if not _read_attributes(root / group / path))


def _is_array(directory: Path) -> bool:
    if (path := directory / "zarr.json").is_file():
        return bool(json.loads(path.read_bytes()).get("node_type") == "array")
    return (directory / ".zarray").is_file()


def _get_axis_order(axes: str, shape: Sequence[int]) -> list[int]:
    """Return the indices of the axes to read: y and x last, unless the channels follow them."""
    order = [index for index, axis in enumerate(axes) if shape[index] > 1 or axis in "YX"]
    trailing_axes = "YXC" if axes.endswith("C") else "YX"
    return sorted(order, key=lambda index: trailing_axes.find(axes[index]))


def _read_region(array: Any, coarser_array: Any, order: Sequence[int], region: Slices) -> Array:
    """Read `region`, whose axes are the axes `order` of `array`."""
    slices = dict(zip(order, region, strict=True))
    stored_region = tuple(slices.get(index, slice(0, 1)) for index in range(array.ndim))
    pixels = np.asarray(array[stored_region])
    if coarser_array is not None:
        _validate_blank_chunks(array, coarser_array, stored_region, pixels)
    singleton_axes = [index for index in range(array.ndim) if index not in slices]
    shape = [pixels.shape[index] for index in order]
    return pixels.transpose(*singleton_axes, *order).reshape(shape)


def _validate_blank_chunks(array: Any, coarser_array: Any, region: Slices, pixels: Array) -> None:
    """Raise if a chunk in `region` is blank, but the next level has content at its position.

    Writers omit blank chunks, so only the pyramid distinguishes those from lost ones.
    """
    fill_value = array.fill_value or 0
    chunk_ranges = (
        range(item.start - item.start % size, item.stop, size)
        for item, size in zip(region, array.chunks, strict=True)
    )
    origin, end = np.array([(item.start, item.stop) for item in region]).T
    factors = np.divide(array.shape, coarser_array.shape)
    margins = np.where(factors > 1, _FILTER_RADIUS, 0)
    for corner in product(*chunk_ranges):
        start, stop = np.maximum(corner, origin), np.minimum(np.add(corner, array.chunks), end)
        if (pixels[*map(slice, start - origin, stop - origin, strict=True)] != fill_value).any():
            continue
        low, high = start / factors + margins, stop / factors - margins
        interior = [slice(math.ceil(a), math.floor(b)) for a, b in zip(low, high, strict=True)]
        if (high > low).all() and (coarser_array[*interior] != fill_value).any():
            raise CorruptFileError("some of its chunks are missing")


def _validate_missing_chunks(array: Any, directory: Path, plane_axes: Sequence[int]) -> None:
    """Raise if content runs up to a whole edge of a chunk that has no file.

    Without a pyramid, only such an edge distinguishes a lost chunk from an omitted blank one.
    """
    chunk_shape = array.shards or array.chunks
    is_stored = np.zeros(-(-np.array(array.shape) // chunk_shape), bool)
    for index in np.ndindex(is_stored.shape):
        is_stored[index] = (directory / array.metadata.encode_chunk_key(index)).is_file()
    for axis in plane_axes:
        # Each index is that of the first of two adjacent chunks, of which one is stored.
        for index in np.argwhere(np.diff(is_stored, axis=axis))[:_MAX_CHECKED_EDGES]:
            edge = [*map(slice, index * chunk_shape, (index + 1) * chunk_shape, strict=True)]
            offset = edge[axis].stop - is_stored[*index]
            edge[axis] = slice(offset, offset + 1)
            if (array[*edge] != (array.fill_value or 0)).all():
                raise CellClassError(
                    "some of its chunks are missing. Copy it again or, if that area was never "
                    "imaged, write it with a pyramid or with its empty chunks."
                )

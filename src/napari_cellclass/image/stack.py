"""The image model: planes of named channels, along named axes with a spacing."""

import hashlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from itertools import product
from typing import Any, Literal, NamedTuple, Self, cast, get_args

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64, Int64, Mask
from napari_cellclass._utils.parallel import iter_threaded
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.image.background import estimate_white_point
from napari_cellclass.image.intensity_scale import infer_full_scale
from napari_cellclass.image.padding import find_inner_box, find_padding
from napari_cellclass.image.stain_vectors import Stains, estimate_stains

RGB = ("red", "green", "blue")
GREY = ("grey",)
# A plane with more pixels is processed in tiles, and is never fully loaded into memory.
MAX_IN_MEMORY_PIXELS = 4096 * 4096
# Without metadata, a leading axis that is longer than this is a stack, not channels.
_MAX_LEADING_CHANNELS = 4
_MAX_TRAILING_CHANNELS = 8
_PATCH_SIZE = 512  # the edge length of a mosaic patch, in pixels
_MOSAIC_SIZE = 4  # in patches
# Sampling stops at this many non-blank patches or,
# after `_PATCH_READ_BUDGET` reads, at a full mosaic.
_TARGET_PATCH_COUNT = 48
_PATCH_READ_BUDGET = 144
_MIN_PATCH_STD_FRACTION = 0.4  # of the 90th percentile of the patches' standard deviations
_MIN_STD_TO_NOISE = 1.1  # a patch with a lower ratio of standard deviation to noise is blank
_JPEG_NOISE_STD = 2  # the standard deviation of compression artefacts, in grey levels
_PREVIEW_SIZE = 64  # planes are downsampled to about this many pixels per axis to compare contrast
_MIN_BACKGROUND_FRACTION = 0.1
_MAX_CHANNELS_IN_REPR = 4

UNKNOWN_AXIS = "Q"

Spacing = tuple[float, float]  # a pixel's height and width
StackKind = Literal["z", "time", "planes", "max"]


class Axis(NamedTuple):
    name: str  # T, Z, Y or X; UNKNOWN_AXIS if the metadata does not identify it
    size: int
    spacing: float | None = None  # µm


@dataclass(frozen=True)
class Plane:
    """One plane. `pixels` is (channels, y, x) as stored: a numpy array, or a lazy dask one."""

    pixels: Any
    channels: tuple[str, ...]
    spacing: Spacing | None = None  # µm
    spacing_source: str = ""

    @property
    def pixel_size(self) -> float | None:
        """The geometric mean of the pixel height and width in µm, or None if it is unknown."""
        if self.spacing is None:
            return None
        height, width = self.spacing
        return height if height == width else math.sqrt(height * width)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def is_large(self) -> bool:
        return self.shape[0] * self.shape[1] > MAX_IN_MEMORY_PIXELS

    def read_box(self, top: int, left: int, bottom: int, right: int) -> Array:
        """Load the (channels, y, x) pixels of a box."""
        return to_numpy(self.pixels[:, top:bottom, left:right])

    @cached_property
    def loaded(self) -> Array:
        return to_numpy(self.pixels)

    @cached_property
    def padding(self) -> Mask | None:
        return None if self.is_large else find_padding(self.loaded)

    @cached_property
    def overview(self) -> Array:
        """The pixels for statistics: the unpadded area, or a mosaic of patches of a large plane."""
        if self.is_large:
            return self._build_mosaic()
        if self.padding is None:
            return self.loaded
        return self.loaded[:, *find_inner_box(self.padding).slices]

    def has_background_at_corners(self, pixels: Array) -> bool:
        """Return whether a corner of `pixels` has a value that is common between the cells.

        A uniform area of that value is then empty specimen, and not padding.
        """
        sample = self.overview[:, ::8, ::8]
        corners = pixels[:, [0, 0, -1, -1], [0, -1, 0, -1]].T
        fractions = ((sample == value[:, None, None]).all(axis=0).mean() for value in corners)
        return any(_MIN_BACKGROUND_FRACTION < fraction < 1 for fraction in fractions)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the pixels, which identifies an image independently of its file."""
        return hashlib.sha256(
            np.ascontiguousarray(self.overview if self.is_large else self.loaded).data
        ).hexdigest()

    @cached_property
    def full_scale(self) -> float:
        # The overview of a large plane is slow to read, and is not needed for 8-bit pixels.
        return infer_full_scale(self.pixels if self.pixels.dtype.itemsize == 1 else self.overview)

    @cached_property
    def white_point(self) -> Float64:
        """The RGB white point of a brightfield plane."""
        return estimate_white_point(self.overview)

    @cached_property
    def stains(self) -> Stains:
        """The estimated stains of a brightfield plane."""
        return estimate_stains(self.overview, self.white_point)

    def __getstate__(self) -> dict[str, Any]:
        """Exclude cached properties when a lazy plane is pickled for a worker process."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _build_mosaic(self) -> Array:
        """Build a mosaic from non-blank patches, read in a seeded random order."""
        height, width = (min(_PATCH_SIZE, size) for size in self.shape)
        tops = np.minimum(np.arange(0, self.shape[0], height), self.shape[0] - height).tolist()
        lefts = np.minimum(np.arange(0, self.shape[1], width), self.shape[1] - width).tolist()
        corners = list(product(tops, lefts))
        patches, stds = [], []

        def read_patch(index: int) -> tuple[Array, float]:
            y, x = corners[index]
            patch = self.read_box(y, x, y + height, x + width)
            return patch, _compute_content_std(patch) if find_padding(patch) is None else 0

        order = np.random.default_rng(0).permutation(len(corners)).tolist()
        for read_count, (patch, std) in enumerate(iter_threaded(read_patch, order)):
            if std or not read_count:
                patches.append(patch)
                stds.append(std)
            if len(patches) >= (
                _TARGET_PATCH_COUNT if read_count < _PATCH_READ_BUDGET else _MOSAIC_SIZE**2
            ):
                break
        content_indices = np.flatnonzero(stds >= _MIN_PATCH_STD_FRACTION * np.quantile(stds, 0.9))
        selected_indices = np.resize(content_indices, (_MOSAIC_SIZE, _MOSAIC_SIZE))
        return np.block([[patches[patch_index] for patch_index in row] for row in selected_indices])


class Crop(NamedTuple):
    """One cell's image in a data set, with the columns of its row."""

    plane: Plane
    name: str
    class_name: str | None
    specimen: str
    positive: bool | None  # the intensity category


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """An image: its planes in C order, and the axes that lie before their y and x.

    As an array it is (..., y, x) for one channel, (..., y, x, 3) for RGB, and else
    (..., channel, y, x).
    """

    planes: tuple[Plane, ...]
    leading_axes: tuple[Axis, ...] = ()
    explicit_kind: StackKind | None = None  # the user's override of the stack kind
    # Reads the file as a mask, where its label ids differ from the colours that it displays.
    read_labels: Callable[[], Any] | None = None
    crops: tuple[Crop, ...] = ()  # if the planes are crops of unequal sizes, padded for display
    frame_interval: float | None = None  # seconds between time points

    @property
    def unpadded_planes(self) -> tuple[Plane, ...]:
        return tuple(crop.plane for crop in self.crops) or self.planes

    @property
    def channel_names(self) -> tuple[str, ...]:
        return self.planes[0].channels

    @property
    def plane_shape(self) -> tuple[int, int]:
        return self.planes[0].shape

    @property
    def pixel_size(self) -> float | None:
        """The geometric mean of the pixel height and width in µm, or None if it is unknown."""
        return self.planes[0].pixel_size

    @cached_property
    def array(self) -> Any:
        """All pixels, as a numpy array or, if the planes are lazy, a dask array."""
        planes = [plane.pixels for plane in self.planes]
        pixels = planes[0] if len(planes) == 1 else np.stack(planes)
        pixels = pixels.reshape(*self.label_shape[:-2], *planes[0].shape)
        if self.channel_names == RGB:
            return np.moveaxis(pixels, -3, -1)
        return pixels[..., 0, :, :] if len(self.channel_names) == 1 else pixels

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.label_shape
        channel_count = len(self.channel_names)
        if self.channel_names == RGB:
            return *shape, channel_count
        return shape if channel_count == 1 else (*shape[:-2], channel_count, *shape[-2:])

    @property
    def dtype(self) -> np.dtype[Any]:
        return cast(np.dtype[Any], self.planes[0].pixels.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(to_numpy(self.array), dtype, copy=copy)

    def __repr__(self) -> str:
        scale = f", {self.pixel_size:.4g} µm/pixel" if self.pixel_size else ""
        channels = format_truncated_list(self.channel_names, _MAX_CHANNELS_IN_REPR)
        return f"<Image {self.shape} {self.dtype}, channels {channels}{scale}>"

    @property
    def axes(self) -> tuple[Axis, ...]:
        """All axes except the channel axis."""
        first = self.planes[0]
        return (
            *self.leading_axes,
            *map(Axis, "YX", first.shape, first.spacing or (None, None), strict=True),
        )

    @property
    def label_shape(self) -> tuple[int, ...]:
        """The shape of a label image for this stack."""
        return tuple(axis.size for axis in self.axes)

    def with_pixel_size(
        self, microns: float | Mapping[str, float] | None, source: str = "as given"
    ) -> Self:
        """Return a copy with `microns` as pixel size or spacing by axis name; self for None."""
        if microns is None:
            return self
        spacings = microns if isinstance(microns, Mapping) else dict.fromkeys("YX", microns)
        if not all(0 < length < math.inf for length in spacings.values()):
            raise CellClassError(f"The pixel size must be above 0 µm, not {microns}.")
        spacing = float(spacings["Y"]), float(spacings["X"])
        return replace(
            self,
            planes=tuple(
                replace(plane, spacing=spacing, spacing_source=source) for plane in self.planes
            ),
            leading_axes=tuple(
                axis._replace(spacing=spacings.get(axis.name, axis.spacing))
                for axis in self.leading_axes
            ),
        )

    def with_stack_kind(self, kind: StackKind | None, z_step: float | None = None) -> Self:
        """Return a copy with the stack `kind` and `z_step` overridden; self if both are None."""
        validate_stack_options(kind, z_step)
        if kind is None and z_step is None:
            return self
        if kind == "max":
            return self._project_maximum()
        kind = kind or ("z" if self.is_kind_unknown else self.explicit_kind)
        axes = list(self.leading_axes)
        name = {"z": "Z", "time": "T"}.get(kind or "")
        indices = [index for index, axis in enumerate(axes) if axis.size > 1]
        if name and indices and self._find_axis(name) is None:
            unknown = [index for index in indices if axes[index].name == UNKNOWN_AXIS] or indices
            index = unknown[-1 if name == "Z" else 0]
            axes = [
                axis._replace(name=UNKNOWN_AXIS) if axis.name == name else axis for axis in axes
            ]
            axes[index] = Axis(name, axes[index].size, axes[index].spacing if name == "Z" else None)
        axes = [
            axis._replace(spacing=z_step or axis.spacing) if axis.name == "Z" else axis
            for axis in axes
        ]
        return replace(self, leading_axes=tuple(axes), explicit_kind=kind)

    def with_channel_names(self, names: Sequence[str]) -> Self:
        """Return a copy whose channels have `names`; self if there are none."""
        if not names or tuple(names) == self.channel_names:
            return self
        if len({name.casefold() for name in names if name}) != len(names) or len(names) != len(
            self.channel_names
        ):
            raise CellClassError(
                f"The channels {', '.join(self.channel_names)} need as many different names, in "
                f"this order, not {', '.join(names)}."
            )
        current_names = [name.casefold() for name in self.channel_names]
        for index, name in enumerate(names):
            if name.casefold() in current_names and name.casefold() != current_names[index]:
                raise CellClassError(
                    f"The channels are {', '.join(self.channel_names)}, in this order, so "
                    f"{', '.join(names)} would give the name {name} to another one."
                )
        planes = tuple(replace(plane, channels=tuple(names)) for plane in self.planes)
        return replace(self, planes=planes)

    def _project_maximum(self) -> Self:
        """Return the maximum along z, or along an axis of unknown kind; self without either."""
        stack = self.with_stack_kind("z") if self._find_axis(UNKNOWN_AXIS) is not None else self
        if not stack.has_z_axis:
            return self
        planes = []
        for indices in stack.volumes.tolist():
            first = stack.planes[indices[0]]
            pixels = reduce(np.maximum, (stack.planes[index].pixels for index in indices))
            planes.append(replace(first, pixels=pixels))
        axes = tuple(axis for axis in stack.leading_axes if axis.name != "Z")
        return replace(
            self, planes=tuple(planes), leading_axes=axes, explicit_kind=None, read_labels=None
        )

    @property
    def is_kind_unknown(self) -> bool:
        """Whether there are several planes, with no z or time axis and no explicit kind."""
        return len(self.planes) > 1 and not self.explicit_kind and not self.has_z_or_time_axis

    @property
    def has_z_or_time_axis(self) -> bool:
        return self.has_z_axis or self._find_axis("T") is not None

    @property
    def has_z_axis(self) -> bool:
        return self._find_axis("Z") is not None

    @property
    def z_step(self) -> float | None:
        axis_index = self._find_axis("Z")
        return None if axis_index is None else self.leading_axes[axis_index].spacing

    @property
    def volumes(self) -> Int64:
        """The plane indices, with one row per volume; without a z axis, one row per plane."""
        plane_indices = np.arange(len(self.planes))
        axis_index = self._find_axis("Z")
        if axis_index is None or self.explicit_kind == "planes":
            return plane_indices[:, None]
        along_z = np.moveaxis(plane_indices.reshape(self.label_shape[:-2]), axis_index, -1)
        return along_z.reshape(-1, self.leading_axes[axis_index].size)

    def get_frame_index(self, plane_index: int) -> int | None:
        has_time = self._find_axis("T") is not None
        return get_z_and_time(self.leading_axes, plane_index)[1] if has_time else None

    def find_highest_contrast_plane(self, plane_indices: Sequence[int] | Int64) -> int:
        """Return the one of `plane_indices` with the highest contrast.

        The first plane of a volume is often empty.
        """
        if len(plane_indices) == 1:
            return int(plane_indices[0])
        stride = max(1, min(self.planes[0].shape) // _PREVIEW_SIZE)
        previews = (
            to_numpy(self.planes[index].pixels[:, ::stride, ::stride]) for index in plane_indices
        )
        contrasts = [subsample_pixels(preview, 1).std((1, 2)).sum() for preview in previews]
        return int(plane_indices[int(np.argmax(contrasts))])

    @cached_property
    def representative_plane(self) -> Plane:
        """The highest-contrast plane of the first volume, or the first plane if it is large."""
        first = self.planes[0]
        if first.is_large:
            return first
        return self.planes[self.find_highest_contrast_plane(self.volumes[0])]

    def _find_axis(self, name: str) -> int | None:
        axes = enumerate(self.leading_axes)
        return next((index for index, axis in axes if axis.name == name and axis.size > 1), None)


def validate_stack_options(kind: object, z_step: float | None) -> None:
    if kind not in (None, *get_args(StackKind)):
        raise CellClassError(f"The stack option must be z, time, planes or max, not '{kind}'.")
    if z_step is not None and not 0 < z_step < math.inf:
        raise CellClassError(f"The z step must be above 0 µm, not {z_step}.")


def get_z_and_time(leading_axes: Sequence[Axis], plane_index: int) -> tuple[int, int]:
    """Return the (z, time) position of `plane_index`. Unknown axes count as z, as in Fiji."""
    time_axis = next((index for index, axis in enumerate(leading_axes) if axis.name == "T"), None)
    if time_axis is None:
        return plane_index, 0
    inner = math.prod(axis.size for axis in leading_axes[time_axis + 1 :])
    outer, time = divmod(plane_index // inner, leading_axes[time_axis].size)
    return outer * inner + plane_index % inner, time


def to_numpy(array: Any) -> Array:
    """Convert `array` to numpy on the calling thread, since the caller may be a dask task."""
    if not hasattr(array, "dask"):
        return np.asarray(array)
    computed = np.asarray(array.compute(scheduler="synchronous"))
    if computed.shape != array.shape:  # napari assumes that all files of a stack have one size
        raise CellClassError(
            f"The stack's images differ in size: {computed.shape} is not {array.shape}. Open crops "
            "of unequal sizes in a published method's widget, or with layers.open_crops."
        )
    return computed


def pad_to_shape(array: Array, shape: Sequence[int]) -> Array:
    """Extend the leading axes of `array` to `shape` with zeros after its last row and column."""
    if array.shape[: len(shape)] == tuple(shape):
        return array
    padded = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    padded[*map(slice, array.shape)] = array
    return padded


def subsample_pixels(pixels: Array, stride: int) -> Float64:
    """Subsample (channels, y, x) `pixels` by `stride`, replacing non-finite values with 0."""
    sample = pixels[:, ::stride, ::stride].astype(np.float64, order="C")
    return np.nan_to_num(sample, posinf=0, neginf=0) if pixels.dtype.kind == "f" else sample


def as_stack(
    array: Any,
    *,
    channel_axis: int | None = None,
    channels: Sequence[str] = (),
    labels_shape: tuple[int, ...] | None = None,
    axes: str = "",
) -> Stack:
    """Split `array` into planes, inferring the channel axis if `channel_axis` is None.

    A short last axis is the channel axis. Otherwise the axis before y and x is, if it is short or
    if `labels_shape` lacks it. `labels_shape` equal to the array's shape means no channels. `axes`
    has one letter per array axis, if they are known.
    """
    if isinstance(array, Plane):
        return Stack((array,))
    if isinstance(array, Stack):
        return array.with_channel_names(channels)
    if isinstance(array, str | os.PathLike):
        raise CellClassError(f"'{array}' is a path, not an image. Read it first, with read_image.")
    array = array if hasattr(array, "dask") else np.asarray(array)
    if array.ndim < 2 or array.size == 0 or array.dtype.kind not in "buif":
        raise CellClassError(
            "An image needs rows and columns of numbers, "
            f"but the array has shape {array.shape} and type {array.dtype}."
        )
    if channel_axis is None:
        channel_axis = _infer_channel_axis(array.shape, labels_shape)
    elif array.ndim < 3 or not -array.ndim <= channel_axis < array.ndim:
        raise CellClassError(f"An image of shape {array.shape} has no channel axis {channel_axis}.")
    letters = [letter if letter in "TZ" else UNKNOWN_AXIS for letter in axes or "?" * array.ndim]
    if channel_axis is None:
        array = array[..., None, :, :]
        interleaved = False
    else:
        del letters[channel_axis]
        interleaved = channel_axis % array.ndim == array.ndim - 1
        order = list(range(array.ndim))
        order.insert(array.ndim - 3, order.pop(channel_axis))
        array = array.transpose(order)  # np.moveaxis would add 10% to the read time of a crop
    if interleaved and not channels and array.shape[-3] in (2, 4) and _has_alpha_channel(array):
        array = array[..., :-1, :, :]
    names = tuple(channels) or _make_default_names(array.shape[-3], interleaved)
    if len(set(names)) != len(names) or len(names) != array.shape[-3]:
        raise CellClassError(
            f"{array.shape[-3]} channels need as many different names, not {names}."
        )
    planes = tuple(Plane(array[index], names) for index in product(*map(range, array.shape[:-3])))
    return Stack(planes, tuple(map(Axis, letters, array.shape[:-3], strict=False)))


def _compute_content_std(patch: Array) -> float:
    """Return the standard deviation of `patch`, or 0 if it is only uncorrelated noise."""
    pixels, neighbours = subsample_pixels(patch, 4), subsample_pixels(np.roll(patch, -1, axis=2), 4)
    std = pixels.std((1, 2))
    noise = (pixels - neighbours).std((1, 2)) / np.sqrt(2)
    min_std = np.maximum(_MIN_STD_TO_NOISE * noise, _JPEG_NOISE_STD if patch.itemsize == 1 else 0)
    return float(std.max(where=std > min_std, initial=0))


def _infer_channel_axis(shape: tuple[int, ...], labels_shape: tuple[int, ...] | None) -> int | None:
    if len(shape) == 2 or shape == labels_shape:
        return None
    if labels_shape is not None and shape[:-1] == labels_shape:
        return -1
    if labels_shape is not None and shape[:-3] + shape[-2:] == labels_shape:
        return -3 if shape[-3] > 1 else None
    if shape[1:] == labels_shape:
        return 0
    if shape[-1] in (3, 4) or shape[-1] <= min(_MAX_TRAILING_CHANNELS, shape[-3] - 1):
        return -1
    return -3 if 1 < shape[-3] <= _MAX_LEADING_CHANNELS else None


def _has_alpha_channel(array: Any) -> bool:
    """Return whether the last channel is mostly opaque, or binary.

    Metadata is unreliable here: files declare any fourth channel as alpha.
    """
    last_channel = to_numpy(array[..., -1, :_PATCH_SIZE, :_PATCH_SIZE])
    is_opaque = last_channel == (
        np.iinfo(last_channel.dtype).max if last_channel.dtype.kind in "ui" else 1
    )
    return bool(
        is_opaque.mean() > 0.5
        or (last_channel.dtype == np.uint8 and (is_opaque | (last_channel == 0)).all())
    )


def _make_default_names(channel_count: int, interleaved: bool) -> tuple[str, ...]:
    if channel_count == 1:
        return GREY
    if channel_count == len(RGB) and interleaved:
        return RGB
    return tuple(f"channel{number}" for number in range(1, channel_count + 1))

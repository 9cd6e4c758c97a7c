"""Conversion of image layers to stacks: planes, channels, pixel size and transform."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from napari.layers import Image as ImageLayer
from napari.layers import Layer
from napari.utils.transforms.transform_utils import expand_upper_triangular

from napari_cellclass.datasets.crops import CropDataset
from napari_cellclass.datasets.file_records import find_file_channel
from napari_cellclass.datasets.filename_patterns import parse_channel_names
from napari_cellclass.datasets.layouts import parse_name
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.channel_names import deduplicate_channel_names, derive_channel_names
from napari_cellclass.image.stack import GREY, UNKNOWN_AXIS, Plane, Stack, as_stack
from napari_cellclass.io.channel_joiner import join_channels
from napari_cellclass.io.image_reader import (
    convert_layer_colours,
    is_image,
    is_later_image_of_set,
    is_tiff,
    list_scene_names,
    read_metadata,
)
from napari_cellclass.io.metadata import Metadata, filter_plausible_spacing
from napari_cellclass.layers.binding import get_binding
from napari_cellclass.layers.step import unwrap_proxy
from napari_cellclass.pipeline.pipeline import LengthUnits
from napari_cellclass.pipeline.recipe_proposal import propose_viewer_recipe
from napari_cellclass.recipes import RECIPES
from napari_cellclass.study.image import StudyImage

# One layer, or several that are the channels of one image.
type Images = ImageLayer | Sequence[ImageLayer]
PIXEL_SIZE_KEY = "pixel_size"  # in a layer's metadata, in µm
RECIPE_KEY = "recipe"  # in a layer's metadata: the built-in recipe to propose
SOURCE_KEY = "cellclass_source"  # in a layer's metadata: the `ImageRecord` that it was read from
# The patches per side of a slide that are sampled for a recipe, and their edge length in pixels.
_SAMPLE_GRID, _SAMPLE_SIZE = 4, 128
_AXIS_LETTERS = dict.fromkeys(["c", "ch", "channel", "channels"], "C")
_AXIS_LETTERS |= dict.fromkeys(["t", "time", "frame"], "T") | {"z": "Z"}


def as_layers(images: Images) -> tuple[ImageLayer, ...]:
    layers = tuple(map(unwrap_proxy, images if isinstance(images, list | tuple) else [images]))
    if not layers or not all(isinstance(layer, ImageLayer) for layer in layers):
        raise CellClassError("Pick an image layer first. File > Open Sample has some to try.")
    return layers


def get_full_resolution(layer: Layer) -> Any:
    """Return the highest-resolution array of `layer`; lazy data is returned as a dask array."""
    data = layer.data[0] if layer.multiscale else layer.data
    if isinstance(data, np.ndarray) or hasattr(data, "dask"):
        return data
    import dask.array

    return dask.array.from_array(data, name=False)


def to_plane_index(position: Any, leading_shape: Sequence[int]) -> int:
    """Return the index of the plane nearest to `position` along the axes of `leading_shape`."""
    if not leading_shape:
        return 0
    return int(np.ravel_multi_index(np.round(position).astype(int), leading_shape, mode="clip"))


def get_crop_dataset(layer: Layer) -> CropDataset | None:
    """Return the data set that `open_crops` put on `layer`, unless its data has been replaced."""
    binding = get_binding(layer)
    return binding.crop_dataset if binding.data is layer.data else None


def has_mask_name(layer: Layer) -> bool:
    path = get_source_path(layer)
    is_in_mask_directory = path is not None and path.parent.name.lower() in ("masks", "labels")
    return is_in_mask_directory or "mask" in layer.name.lower()


def get_source_path(layer: Layer) -> Path | None:
    if source := layer.metadata.get(SOURCE_KEY):
        return Path(source.path)
    path = layer.source.path
    return Path(path) if path and Path(path).is_file() else None


def build_stack(layers: Sequence[ImageLayer], labels_shape: tuple[int, ...] | None = None) -> Stack:
    first_layer = layers[0]
    data = _read_pixels(layers[0])
    if (crop_dataset := get_crop_dataset(first_layer)) is not None:
        channel_axis = -1 if first_layer.rgb else None
        stack = as_stack(data, channel_axis=channel_axis, labels_shape=data.shape[:3])
        return replace(stack, crops=crop_dataset.crops)
    metadata = _read_file_metadata(first_layer)
    axes = "".join(
        _AXIS_LETTERS.get(label.casefold(), UNKNOWN_AXIS) for label in first_layer.axis_labels
    )
    if len(layers) > 1:
        if data.shape != get_full_resolution(first_layer).shape or any(
            layer.rgb or get_full_resolution(layer).shape != data.shape for layer in layers
        ):
            layer_names = ", ".join(f"'{layer.name}'" for layer in layers)
            raise CellClassError(
                f"The layers {layer_names} cannot be joined as channels. "
                "Select greyscale layers of the same size."
            )
        joined = np.stack([data, *map(_read_pixels, layers[1:])])
        names = _infer_file_channels(layers) or get_channel_names(layers)
        stack = as_stack(joined, channel_axis=0, channels=names, axes=f"C{axes}")
    elif isinstance(first_layer.data, Stack):  # from `read_image`
        stack = first_layer.data
    elif metadata.shape == data.shape:
        stack = metadata.build_stack(data, labels_shape)
    else:
        if first_layer.rgb:
            axes += "C"
        channel_axis = axes.rindex("C") if "C" in axes else None
        if axes[-3:-2] in ("T", "Z"):
            labels_shape = data.shape
        stack = as_stack(data, channel_axis=channel_axis, labels_shape=labels_shape, axes=axes)
    source_path = get_source_path(first_layer) if stack.planes[0].channels == GREY else None
    if source_path and (channel := find_file_channel(source_path)):
        stack = join_channels({channel: stack})  # so that a model can match it by name
    # A layer may hold a coarser level than its file's first, or a resized copy.
    if metadata.axes and metadata.plane_shape == stack.plane_shape:
        stack = stack.with_pixel_size(metadata.spacing, metadata.spacing_source)
    stack = stack.with_pixel_size(first_layer.metadata.get(PIXEL_SIZE_KEY), "the layer's metadata")
    spacing = _get_transform_spacing(first_layer, stack)
    stack = stack.with_pixel_size(spacing, "the layer's scale")
    if spacing and spacing.get(UNKNOWN_AXIS, 1) != 1 and stack.is_kind_unknown:
        # Only z has a spacing in length units.
        return replace(stack.with_stack_kind("z"), explicit_kind=None)
    return stack


def _compute_pixel_extents(layer: Layer, stack: Stack) -> dict[str, tuple[float, Any]]:
    """Return the world length and unit of one pixel of `layer`, by axis name."""
    matrix = layer.affine.linear_matrix @ layer.rotate @ _get_shear_matrix(layer) * layer.scale
    names = [_AXIS_LETTERS.get(label.casefold(), "") for label in layer.axis_labels]
    shape = get_full_resolution(layer).shape[: layer.ndim]
    is_channel_last = layer.ndim > 2 and shape[-2:] != stack.label_shape[-2:]
    x_axis = layer.ndim - 2 if is_channel_last else layer.ndim - 1
    names[x_axis - 1 : x_axis + 1] = "YX"
    unnamed_axes = [axis for axis in range(x_axis - 1) if not names[axis] and stack.leading_axes]
    if depth_axes := [axis for axis in unnamed_axes if shape[axis] == stack.leading_axes[-1].size][
        -1:
    ]:
        is_z = stack.leading_axes[-1].name == "Z" and "Z" not in names
        names[depth_axes[0]] = "Z" if is_z else UNKNOWN_AXIS
    lengths = (float(f"{length:.15g}") for length in np.linalg.norm(matrix, axis=0))
    return dict(zip(names, zip(lengths, layer.units, strict=True), strict=True))


def _get_transform_spacing(layer: Layer, stack: Stack) -> dict[str, float] | None:
    """Return the spacing in µm from the transform of `layer`. The default, 1, overrides nothing."""
    pixel_extents = _compute_pixel_extents(layer, stack)
    known_spacing = {axis.name: axis.spacing for axis in stack.axes}
    if pixel_extents["Y"][0] == pixel_extents["X"][0] == 1 and known_spacing["X"]:
        return None
    microns = {
        name: (length * unit).m_as("um")
        for name, (length, unit) in pixel_extents.items()
        if name in ("Z", UNKNOWN_AXIS, "Y", "X") and unit.is_compatible_with("um")
        if not (name == "Z" and length == 1 and known_spacing.get("Z"))
    }
    return filter_plausible_spacing(microns)


def _get_shear_matrix(layer: Layer) -> Any:
    return expand_upper_triangular(layer.shear) if np.ndim(layer.shear) == 1 else layer.shear


def get_channel_name(layer: Layer) -> str:
    """Return the name of `layer` without napari's "[1]" suffix or a reader's "file :: " prefix."""
    return re.sub(r" \[\d+\]$", "", layer.name).rpartition("::")[2].strip()


def get_channel_names(layers: Sequence[Layer]) -> tuple[str, ...]:
    """Return the channel names of `layers`, or none if the layer names identify only the image."""
    names = [get_channel_name(layer) for layer in layers]
    source, *others = {layer.metadata.get(SOURCE_KEY) for layer in layers}
    if source and not others:  # one file's channel names, as a batch run reads them
        return deduplicate_channel_names(names)
    return derive_channel_names(names)


def _has_unique_names(layers: Sequence[Layer]) -> bool:
    return len({get_channel_name(layer) for layer in layers}) == len(layers)


def find_channel_groups(images: Sequence[Layer]) -> list[tuple[Layer, ...]]:
    """Find runs of same-size greyscale layers, each of which may be the channels of one image."""
    runs: list[list[Layer]] = []
    for layer in [layer for layer in images if not layer.rgb]:
        run = runs[-1] if runs else []
        is_same_size = (
            bool(run) and get_full_resolution(run[0]).shape == get_full_resolution(layer).shape
        )
        # napari blends all but the first of the channels that it splits, and may repeat a name.
        if is_overlaid(run):
            extends_run = layer.blending == "additive"
            extends_run &= not _has_unique_names(run) or _has_unique_names([*run, layer])
        else:
            extends_run = layer.blending == "additive" or _has_unique_names([*run, layer])
        if is_same_size and extends_run:
            run.append(layer)
        else:
            runs.append([layer])
    return [tuple(run) for run in runs if len(run) > 1]


def is_overlaid(layers: Sequence[Layer]) -> bool:
    return len(layers) > 1 and all(layer.blending == "additive" for layer in layers[1:])


def _infer_file_channels(layers: Sequence[Layer]) -> list[str]:
    """Return the channel names that a batch run derives from the file names of `layers`."""
    names = [get_channel_name(layer) for layer in layers]
    source_paths = {get_source_path(layer) for layer in layers}
    are_wells = (
        all(parse_name(name).well for name in names) and SOURCE_KEY not in layers[0].metadata
    )
    are_files = len(source_paths) > 1 or are_wells
    return parse_channel_names(names) if are_files else []


def propose_layer_recipe(layer: Layer, stack: Stack) -> str:
    """Return the recipe name for `stack`. Only a sample of a slide is read, to limit latency."""
    if layer.metadata.get(RECIPE_KEY) in tuple(RECIPES):
        return str(layer.metadata[RECIPE_KEY])
    plane = stack.planes[len(stack.planes) // 2 if stack.has_z_axis else 0]
    if plane.is_large:
        # The patch with the most contrast, since much of a slide is background.
        tops, lefts = (
            np.linspace(0, size - _SAMPLE_SIZE, _SAMPLE_GRID + 2, dtype=int)[1:-1]
            for size in plane.shape
        )
        patches = [
            plane.read_box(top, left, top + _SAMPLE_SIZE, left + _SAMPLE_SIZE)
            for top in tops.clip(0)
            for left in lefts.clip(0)
        ]
        plane = Plane(max(patches, key=np.std), plane.channels)
    return propose_viewer_recipe(plane)


def get_layer_units(layers: Sequence[Layer], image: StudyImage) -> LengthUnits | None:
    """Return the pixel height, width and unit of the first of `layers` that has a scale.

    None selects the native units of `image`: no layer has a scale, or the user set a pixel size.
    """
    size = image.stack.planes[0].pixel_size
    if image.record.options.pixel_size is not None:
        return None
    for layer in layers:
        pixel_extents = _compute_pixel_extents(layer, image.stack)
        height, height_unit = pixel_extents["Y"]
        width, unit = pixel_extents["X"]
        if not unit.is_compatible_with("um") or not height_unit.is_compatible_with("um"):
            if (height, width) != (1, 1) and size is None:
                depth, _ = (
                    pixel_extents.get("Z") or pixel_extents.get(UNKNOWN_AXIS) or (width, None)
                )
                return LengthUnits((height, width), "scaled px", depth / width)
        elif _get_transform_spacing(layer, image.stack):
            name = f"{unit:~}".replace("µ", "u").replace("\u03bc", "u")
            return LengthUnits(((height * height_unit).m_as(unit), width), name)
    return None


def validate_alignment(image_layer: Layer, labels_layer: Layer) -> None:
    """Raise if the transforms of the image and labels layers differ by over half a pixel."""
    height, width = get_full_resolution(labels_layer).shape[-2:]
    corners = np.array([(0, 0), (height, 0), (0, width)])
    image_corners, label_corners = (
        np.array(
            [layer.data_to_world((*[0] * (layer.ndim - 2), *corner))[-2:] for corner in corners]
        )
        for layer in (image_layer, labels_layer)
    )
    scale = np.array(image_layer.scale[-2:])
    # Labels with an identity transform lack only the image's scale, and count as aligned.
    is_untransformed = np.allclose(label_corners, corners) and np.allclose(
        image_corners, corners * scale
    )
    unit_factors = [
        image_unit.m_from(1 * label_unit) if image_unit.is_compatible_with(label_unit) else 1
        for image_unit, label_unit in zip(
            image_layer.units[-2:], labels_layer.units[-2:], strict=True
        )
    ]
    if (
        not is_untransformed
        and (abs(label_corners * unit_factors - image_corners) > abs(scale) / 2).any()
    ):
        raise CellClassError(
            f"'{labels_layer.name}' is shifted, scaled or turned against '{image_layer.name}'. "
            "Give both layers the same scale and translation, or select the labels that were "
            "made from this image."
        )


@dataclass(frozen=True)
class LayerTransform:
    """The shape and transform that align a derived layer with its image layer."""

    shape: tuple[int, ...]
    transform: dict[str, Any]

    @classmethod
    def from_layer(cls, layer: Layer, stack: Stack) -> Self:
        shape = list(stack.label_shape)
        retained_axes = list(range(layer.ndim))
        scale = np.array(layer.scale)
        translate = np.array(layer.translate)
        if layer.ndim > len(shape):
            layer_shape = list(get_full_resolution(layer).shape)
            candidate_axes = [layer.ndim - 3, layer.ndim - 1, *retained_axes]
            channel_axis = next(
                axis
                for axis in candidate_axes
                if layer_shape[:axis] + layer_shape[axis + 1 :] == shape
            )
            if 0 < channel_axis < layer.ndim - 1:
                # napari aligns trailing axes, so keep this one, as one slice across all channels.
                shape.insert(channel_axis, 1)
                translate[channel_axis] += scale[channel_axis] * (layer_shape[channel_axis] - 1) / 2
                scale[channel_axis] *= layer_shape[channel_axis]
            else:
                retained_axes.remove(channel_axis)
        linear_index = np.ix_(retained_axes, retained_axes)
        affine_index = np.ix_(*[[*retained_axes, layer.ndim]] * 2)
        transform = {
            "scale": scale[retained_axes],
            "translate": translate[retained_axes],
            "rotate": layer.rotate[linear_index],
            "shear": _get_shear_matrix(layer)[linear_index],
            "affine": layer.affine.affine_matrix[affine_index],
            "units": tuple(layer.units[axis] for axis in retained_axes),
            "axis_labels": tuple(layer.axis_labels[axis] for axis in retained_axes),
        }
        return cls(tuple(shape), transform)

    def compute_bin_transform(self, bin_size: int) -> dict[str, Any]:
        """Return the 2-D transform of a map with one pixel per square of `bin_size` pixels."""
        return self.compute_crop_transform((bin_size - 1) / 2, (bin_size - 1) / 2, bin_size)

    def compute_crop_transform(self, top: float, left: float, stride: float = 1) -> dict[str, Any]:
        """Return the 2-D transform of a crop whose first pixel is centred on (`top`, `left`)."""
        transform_2d = {
            name: np.asarray(self.transform[name])[-2:] for name in ("scale", "translate")
        }
        rotate, shear = (self.transform[name][-2:, -2:] for name in ("rotate", "shear"))
        return {
            "scale": transform_2d["scale"] * stride,
            "translate": transform_2d["translate"]
            + rotate @ shear @ (transform_2d["scale"] * [top, left]),
            "rotate": rotate,
            "shear": shear,
            "affine": self.transform["affine"][-3:, -3:],
            "units": self.transform["units"][-2:],
        }


def _read_pixels(layer: Layer) -> Any:
    """Return the pixels of `layer`, correcting the raw TIFF samples that napari's reader gives."""
    data = get_full_resolution(layer)
    if (
        layer.source.reader_plugin == "napari"
        and (source_path := get_source_path(layer))
        and is_tiff(source_path)
    ):
        is_other_image = False
        with suppress(CellClassError):  # the file may have changed since it was opened
            is_other_image = is_later_image_of_set(source_path)
            data = convert_layer_colours(source_path, data)
        if is_other_image:
            raise CellClassError(
                f"{source_path.name} belongs to a set of files, and napari shows the set's first "
                "image in its place. Remove the layer, and use Open > Image or slide."
            )
    return data


def _read_file_metadata(layer: Layer) -> Metadata:
    """Read the axes and pixel size of the file of `layer`, which napari's reader drops."""
    if (source_path := get_source_path(layer)) and is_image(source_path):
        with suppress(CellClassError):  # another plugin may have read an unsupported file
            # napari shows a TIFF's first scene. For other formats, the scene is unknown.
            first_scene = (
                next(iter(list_scene_names(source_path)), None) if is_tiff(source_path) else None
            )
            record = layer.metadata.get(SOURCE_KEY)
            return read_metadata(source_path, scene=record.source.scene if record else first_scene)
    return Metadata()

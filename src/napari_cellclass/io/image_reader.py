"""Functions that read an image file of any supported format."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image.stack import RGB, Stack
from napari_cellclass.io.czi_reader import CziReader
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.image_file import ImageFile
from napari_cellclass.io.lif_reader import LifReader
from napari_cellclass.io.metadata import Metadata
from napari_cellclass.io.mosaic import StageBox
from napari_cellclass.io.nd2_reader import Nd2Reader
from napari_cellclass.io.openslide_reader import VENDORS_BY_SUFFIX, OpenSlideReader
from napari_cellclass.io.pillow_reader import PillowReader
from napari_cellclass.io.read_errors import wrap_read_errors
from napari_cellclass.io.tiff_reader import TiffReader
from napari_cellclass.io.zarr_reader import METADATA_FILES, ZarrReader

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs", ".ndpi", ".qptiff")
_READERS: dict[str, type[ImageFile]] = {
    **dict.fromkeys(TIFF_SUFFIXES, TiffReader),
    **dict.fromkeys(VENDORS_BY_SUFFIX, OpenSlideReader),
    ".nd2": Nd2Reader,
    ".czi": CziReader,
    ".lif": LifReader,
    ".zarr": ZarrReader,
}
IMAGE_SUFFIXES = (*_READERS, ".png", ".jpg", ".jpeg", ".bmp")
# The software tags of output files, which are excluded from the input images.
LABELS_SOFTWARE, PLOT_SOFTWARE = "napari-cellclass labels", "napari-cellclass plot"


def is_image(path: Path) -> bool:
    """Return whether `path` has an image suffix. Only an OME-Zarr is a directory."""
    suffix = path.suffix.lower()
    return suffix in IMAGE_SUFFIXES and path.is_dir() == (suffix == ".zarr")


def list_scene_names(path: PathLike) -> list[str]:
    """Return the names of the images to analyse in the file at `path`.

    Labels, macros, masks and pyramid levels are omitted, and overlapping tiles are one image. The
    list is empty for a file that is part of another file's image.
    """
    with _open_image_file(path) as file:
        return [name for name, scene in file.list_scenes().items() if file.is_primary_file(scene)]


def read_image(
    path: PathLike, labels_shape: tuple[int, ...] | None = None, *, scene: str | None = None
) -> Stack:
    """Read an image file, with the channels, axes and spacing that it declares.

    Parameters
    ----------
    path : path
        A PNG, JPEG, BMP, TIFF, SVS, NDPI, QPTIFF, MRXS, DICOM, SCN, BIF, ND2, CZI or LIF file, or
        an OME-Zarr directory. Any file of an OME-TIFF set or a DICOM slide gives the full image.
    labels_shape : tuple of int, optional
        The shape of its mask, which distinguishes planes from channels if the file does not.
    scene : str, optional
        The name of the image to read. By default, images with equal metadata are stacked along a
        first axis; otherwise the error lists their names.

    Returns
    -------
    Stack
        An array of (..., y, x), of (..., y, x, 3) for RGB, or of (..., channel, y, x). It has
        `channel_names`, a `pixel_size` in µm, `planes`, and `axes` with their spacing. Large
        planes are lazy, except in PNG, JPEG, BMP and ND2.

    Examples
    --------
    >>> import napari_cellclass as cc
    >>> read_image(cc.sample_table("he").parent / "he" / "follicle.tif").channel_names
    ('red', 'green', 'blue')
    """
    with _open_image_file(path) as file:
        indices = file.list_default_scenes() if scene is None else []
        if len(indices) > 1:
            first, *others = map(file.read_metadata, indices)
            if all(other == first for other in others):
                stacked = replace(first, axes=f"R{first.axes}", shape=(len(indices), *first.shape))
                return stacked.build_stack(
                    np.stack(list(map(file.read_pixels, indices))), labels_shape
                )
        index = indices[0] if len(indices) == 1 else file.find_scene(scene)
        stack = file.read_metadata(index).build_stack(file.read_pixels(index), labels_shape)
    if stack.channel_names == RGB or file.path.suffix.lower() in (".jpg", ".jpeg"):
        return replace(stack, read_labels=partial(read_labels, file.path.absolute(), scene=scene))
    return stack


def read_labels(path: PathLike, *, scene: str | None = None) -> Any:
    """Read a label image or binary mask. In a colour mask, each colour but black is a cell."""
    with _open_image_file(path, "The mask ") as file:
        array, is_colour = file.read_ids(file.find_scene(scene))
        return _convert_colours_to_ids(np.asarray(array)) if is_colour else array


def _convert_colours_to_ids(array: Array) -> Array:
    colours = array[..., : 3 if array.shape[-1] >= 3 else 1]  # without alpha
    if (colours == colours[..., :1]).all():
        return colours[..., 0]
    ids: Array = colours @ (256**array.itemsize) ** np.arange(3)
    return ids > 0 if np.count_nonzero(ids) == (ids == ids.max()).sum() else ids


def read_metadata(path: PathLike, *, scene: str | None = None) -> Metadata:
    """Read the metadata of an image without decoding its pixels."""
    with _open_image_file(path) as file:
        return file.read_metadata(file.find_scene(scene))


def read_stage_boxes(path: Path, scenes: Sequence[str | None]) -> list[StageBox | None]:
    """Read the stage area of each of `scenes`, where the file records it."""
    with _open_image_file(path) as file:
        indices = file.list_scenes()
        return [
            file.read_stage_box(indices[name] if name in indices else file.find_scene(name))
            for name in scenes
        ]


def read_plane_shape(path: Path, *, scene: str | None = None) -> tuple[int, int]:
    """Read the height and width of `scene`, by default of the first one."""
    with _open_image_file(path) as file:
        name = scene or next(iter(file.list_scenes()), None)
        return file.read_metadata(file.find_scene(name)).plane_shape


def read_pyramid(path: PathLike, *, scene: str | None = None, as_ids: bool = False) -> list[Any]:
    """Return each resolution level of an image, or with `as_ids` of a mask, the finest first."""
    with _open_image_file(path) as file:
        return file.read_pyramid(file.find_scene(scene), as_ids=as_ids)


def convert_layer_colours(path: Path, array: Any) -> Any:
    """Convert `array`, which napari's built-in reader loaded from `path`, to grey or RGB."""
    with _open_image_file(path) as file:
        return file.convert_colours(array) if isinstance(file, TiffReader) else array


def is_later_image_of_set(path: Path) -> bool:
    """Return whether the TIFF at `path` has an image of a multi-file set, but not its first."""
    with _open_image_file(path) as file:
        return isinstance(file, TiffReader) and file.lacks_first_image


def is_tiff(path: Path) -> bool:
    return path.suffix.lower() in TIFF_SUFFIXES


def is_plugin_label_file(path: Path) -> bool:
    return path.suffix == ".tif" and _has_software_tag(path, LABELS_SOFTWARE)


def is_our_output(path: Path) -> bool:
    return is_plugin_label_file(path) or (
        path.suffix == ".png" and _has_software_tag(path, PLOT_SOFTWARE)
    )


def _has_software_tag(path: Path, software: str) -> bool:
    try:
        with path.open("rb") as file:
            return software.encode() in file.read(1024)
    except OSError:
        return False  # reading it as an image reports the cause


@contextmanager
def _open_image_file(path: PathLike, error_prefix: str = "") -> Iterator[ImageFile]:
    path = path if isinstance(path, Path) else Path(path)
    if path.name in METADATA_FILES:  # a file dialog cannot select a Zarr's directory
        path = path.parent
    with wrap_read_errors(path, error_prefix), ExitStack() as exit_stack:
        yield _READERS.get(path.suffix.lower(), PillowReader)(path, exit_stack)

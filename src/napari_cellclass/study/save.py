"""Saving a study as a self-contained data set that `cellclass train` can read."""

import hashlib
import os
import re
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import platformdirs
import tifffile

from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass.datasets.dataset import SAVED_TABLE
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.saved_header import SAVED_HEADER, SavedHeader
from napari_cellclass.datasets.serialization import StoredImage
from napari_cellclass.errors import CellClassError
from napari_cellclass.image import stack as stacks
from napari_cellclass.image.box import make_tile_grid
from napari_cellclass.image.stack import RGB, UNKNOWN_AXIS, Stack, to_numpy
from napari_cellclass.io.filesystem import (
    PathLike,
    acquire_lock,
    compute_relative_path,
    write_atomically,
    write_text,
)
from napari_cellclass.io.image_reader import read_labels
from napari_cellclass.io.label_writer import write_labels
from napari_cellclass.io.table_writer import format_csv, open_csv
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState

LOADED_MODEL_FILE = "loaded.cellclass"
COUNTING_MODEL_FILE = "counting.cellclass"
RECIPE_FILE = "recipe.json"
# Overrides the state directory, for tests and for labs whose images must stay on one drive.
STATE_DIRECTORY_VARIABLE = "CELLCLASS_STATE_FOLDER"
_RESERVED_NAMES = (
    SAVED_TABLE,
    SAVED_HEADER,
    "images",
    "masks",
    RECIPE_FILE,
    LOADED_MODEL_FILE,
    COUNTING_MODEL_FILE,
)
_OME_TYPES = {"bool": "uint8", "int64": "float64", "uint64": "float64", "float16": "float32"}
_COMPRESSION: dict[str, Any] = {"compression": "zlib", "compressionargs": {"level": 1}}
_TILE_SIZE = 1024  # edge length in pixels of the TIFF tiles of a large image
_OPTIONAL_COLUMNS = ["scene", "cell_mask", "stack", "z_step"]
_COLUMNS = [
    "image",
    "mask",
    "specimen",
    "pixel_size",
    *_OPTIONAL_COLUMNS,
    "plane",
    "y",
    "x",
    "class",
]
_COLUMNS += ["reader", "intensity"]
_INTENSITIES = {True: "positive", False: "intermediate", None: None}


class SaveConflictError(CellClassError):
    """Saving would overwrite data that is not an ancestor of the study's state."""


def get_state_directory() -> Path:
    """Return the directory of recovery copies."""
    return Path(
        os.environ.get(STATE_DIRECTORY_VARIABLE) or platformdirs.user_state_dir("napari-cellclass")
    )


def compute_revision_hash(directory: Path) -> str | None:
    """Return a path-independent hash of the study in `directory`, or None if there is none."""
    files = [path for path in (directory / SAVED_HEADER, directory / SAVED_TABLE) if path.is_file()]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:24] if files else None


def validate_save_directory(state: StudyState, directory: Path) -> None:
    """Raise `SaveConflictError` unless `directory` is unused or holds an ancestor of `state`."""
    revision_hash = compute_revision_hash(directory)
    is_save_directory = (
        state.save_directory and state.save_directory.resolve() == directory.resolve()
    )
    if revision_hash in state.revision_hashes or (is_save_directory and revision_hash is None):
        return
    if is_save_directory:
        raise SaveConflictError(
            f"{directory.name} has been changed since you opened or saved it, perhaps by another "
            "reader. Nothing was written or lost: save to a new folder."
        )
    if collisions := [name for name in _RESERVED_NAMES if (directory / name).exists()]:
        raise SaveConflictError(
            f"{directory.name} already contains '{collisions[0]}', which is not from this study. "
            "Save to a new folder."
        )


def save_state(
    state: StudyState, directory: Path, progress: Progress = ignore_progress
) -> tuple[str, ...]:
    """Write `state` to `directory` under an exclusive lock, and return its new revision hashes."""
    locked_message = (
        f"Another window is saving to {directory.name}. Nothing was lost: save to a new folder."
    )
    with acquire_lock(directory / ".lock", locked_message):
        validate_save_directory(state, directory)
        other_hashes = tuple(
            revision_hash
            for revision_hash in state.revision_hashes
            if revision_hash != compute_revision_hash(directory)
        )
        write_study(state.update(revision_hashes=other_hashes), directory, progress)
        return *other_hashes, compute_revision_hash(directory) or ""


def write_study(
    state: StudyState,
    path: PathLike,
    progress: Progress = ignore_progress,
    *,
    copies_files: bool = True,
) -> None:
    """Write the annotations, and the labels of each edited image, to the directory `path`.

    Images without a file are always copied; other images, except slides, only if `copies_files`.
    Unchanged files are not rewritten. Predictions are never written.
    """
    directory = Path(path).absolute()
    # Skip in-memory layers without edits or labels, such as a slide that was only viewed.
    images = [
        image
        for image in state.images
        if image.record.source.pixels is None or image.has_edits or image.label_index
    ]
    records = [
        _write_files(state, image, directory, copies_files=copies_files)
        for image in iter_with_progress(images, progress)
    ]
    records += state.missing_images
    stored = [
        StoredImage.from_record(
            record, lambda path: compute_relative_path(path, directory) or path, "masks"
        )
        for record in records
    ]
    for index, (entry, record) in enumerate(zip(stored, records, strict=True)):
        entry.write_attachments(record, directory)
        if record.source.pixel_digest and index < len(images):
            stored[index] = entry.model_copy(
                update={"file_digest": record.source.compute_file_digest()}
            )
    models = {LOADED_MODEL_FILE: state.loaded_model, COUNTING_MODEL_FILE: state.counting_model}
    for name, model in models.items():
        if model is not None:
            model.save(directory / name)
    table = _build_table(state, stored, records)
    write_text(directory / RECIPE_FILE, state.recipe.model_dump_json(indent=1))
    copied_paths = [
        name
        for entry in stored
        for name in (entry.path, entry.mask)
        if name and name.startswith(("images/", "masks/"))
    ]
    copied_paths += [name for name, model in models.items() if model]
    header = SavedHeader(
        recipe=state.recipe,
        classes=dict(state.classes),
        reader=state.reader,
        blind=state.blind,
        specimen_rule=state.specimen_rule,
        shown=images.index(state.current_image) if state.current_image in images else 0,
        images=stored,
        overrules=dict(state.call_overrides),
        cases=dict(state.cases),
        control=state.control,
        positive_control=state.positive_control,
        baselines={
            (compute_relative_path(path, directory) or path).as_posix(): baseline
            for path, baseline in state.baselines.items()
        },
        rows=len(table),
        sizes={
            name: (directory / name).stat().st_size
            for name in copied_paths
            if (directory / name).is_file()
        },
        stamps=state.revision_hashes,
    )
    # Write both files before replacing either, so that a full disk leaves a consistent pair.
    with (
        write_atomically(directory / SAVED_HEADER) as header_path,
        open_csv(directory / SAVED_TABLE) as table_file,
    ):
        header_path.write_text(header.model_dump_json(indent=1), "utf-8")
        table_file.write(format_csv(table, header=True))
    unused_paths = {*directory.glob("masks/*.columns")} - {
        directory / entry.own_file for entry in stored if entry.own_file
    }
    unused_paths |= {directory / name for name in models.keys() - header.sizes.keys()}
    for unused_path in unused_paths:
        unused_path.unlink(missing_ok=True)


def _build_table(
    state: StudyState, stored: list[StoredImage], records: list[ImageRecord]
) -> pd.DataFrame:
    rows = [
        {
            **{name: getattr(entry, name) for name in ("mask", "pixel_size", *_OPTIONAL_COLUMNS)},
            "image": entry.path,
            "specimen": " ".join(entry.specimen.splitlines()) if state.has_specimens else None,
            "plane": annotation.plane,
            **dict(zip("yx", annotation.point or (None, None), strict=True)),
            "class": annotation.name,
            "reader": annotation.reader,
            "intensity": _INTENSITIES[entry.positive],
        }
        for entry, record in zip(stored, records, strict=True)
        for annotation in record.annotations
    ]
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(["plane", "y", "x"], "Int64"))
    return table.drop(columns=[name for name in _OPTIONAL_COLUMNS if table[name].isna().all()])


def _write_files(
    state: StudyState, image: StudyImage, directory: Path, *, copies_files: bool
) -> ImageRecord:
    """Write an image's labels, and its pixels if they are copied. Return its saved record."""
    record = image.record
    if record.source.pixels is None and record.labels.array is None and not image.has_edits:
        return record
    if (path := record.labels.cell_mask) is not None and record.labels.whole_cells is None:
        cell_labels = image.cache.get_or_compute(
            "whole cells", (path,), lambda: LabelIndex.from_copy(read_labels(path))
        )
        image = image.with_labels(whole_cells=cell_labels)
    label_index = (
        image.ensure_labels(state.recipe).label_index if record.labels.mask else image.label_index
    )
    is_copy = record.source.pixels is None and record.path.is_relative_to(directory / "images")
    name = record.path.name if is_copy else _build_copy_name(image)
    # A slide is too large to copy, unless its file is a recovery copy.
    is_linked = not copies_files or (
        image.is_large and not record.path.is_relative_to(get_state_directory())
    )
    if is_linked and not is_copy and (file_record := image.find_file_record()) is not None:
        record = file_record.with_source(pixel_digest=image.pixel_digest)
    else:
        if not (directory / "images" / name).exists():
            # The copy keeps the stated size, which identifies other files with the same error.
            header_size = record.source.read_pixel_size() if record.options.pixel_size else None
            _write_image(directory / "images" / name, image.stack.with_pixel_size(header_size))
        record = image.record.with_source(
            path=directory / "images" / name, scene=None, channel_files=(), series=None
        )
    mask = directory / "masks" / name
    if label_index is not None:
        write_mask = partial(
            write_labels,
            mask,
            label_index.labels.reshape(image.stack.label_shape),
            image.stack.axes,
        )
        image.cache.get_or_compute(f"written to {mask}", (image.label_index,), write_mask)
        if not mask.exists():
            write_mask()
        labels_key = image.get_labels_key()
        return record.with_labels(
            mask=mask, labels_key=labels_key, applied_edit_count=len(record.label_edits)
        )
    if record.labels.array is None and not (
        record.labels.mask and record.labels.mask.is_relative_to(get_state_directory())
    ):
        return record
    mask = mask.with_name(f"{record.labels.labels_key[:12]}.ome.tif")
    if not mask.exists():
        labels = record.labels.read_mask().reshape(image.stack.plane_shape)
        _write_pixels(mask, labels.astype(np.uint32), {"axes": "YX"})
    return record.with_labels(mask=mask)


def _build_copy_name(image: StudyImage) -> str:
    """Return a content-addressed file name, so that an existing copy is never stale."""
    content = image.name, image.pixel_digest, image.stack.channel_names, image.stack.axes
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:8]
    return re.sub(r"[^\w -]+", "_", image.name)[-80:] + f"-{digest}.ome.tif"


def _write_image(path: Path, stack: Stack) -> None:
    """Write `stack` without the source file's other metadata, which may identify a patient."""
    first_plane = stack.planes[0]
    pixels = np.stack(
        [plane.pixels if first_plane.is_large else plane.loaded for plane in stack.planes]
    )
    pixels = pixels.astype(_OME_TYPES.get(pixels.dtype.name, pixels.dtype))
    axes = "".join(axis.name for axis in stack.leading_axes)
    if len(set(axes)) == len(axes):
        pixels = pixels.reshape(*stack.label_shape[:-2], *pixels.shape[1:])
    else:
        axes = UNKNOWN_AXIS  # OME allows only one unknown axis
    metadata: dict[str, object] = {
        "axes": f"{axes}CYX",
        "Channel": {"Name": list(first_plane.channels)},
    }
    if first_plane.channels == RGB:
        pixels = np.moveaxis(pixels, -3, -1)
        metadata = {"axes": f"{axes}YXS"}
    metadata |= {f"PhysicalSize{axis.name}": axis.spacing for axis in stack.axes if axis.spacing}
    if stack.frame_interval:
        metadata["TimeIncrement"] = stack.frame_interval
    _write_pixels(path, pixels, metadata)


def _write_pixels(path: Path, pixels: Any, metadata: dict[str, object]) -> None:
    """Write `pixels` as an OME-TIFF, tile by tile if the array is large."""
    metadata["UUID"] = uuid.uuid4().urn  # the default UUID contains the MAC address
    is_rgb = str(metadata["axes"]).endswith("S")
    options = {"photometric": "rgb" if is_rgb else "minisblack", **_COMPRESSION}
    *leading_shape, height, width = pixels.shape[:-1] if is_rgb else pixels.shape
    if height * width > stacks.MAX_IN_MEMORY_PIXELS:
        options |= {"shape": pixels.shape, "dtype": pixels.dtype, "tile": (_TILE_SIZE, _TILE_SIZE)}
        full_array = pixels
        boxes = make_tile_grid((height, width), _TILE_SIZE)
        pixels = (
            to_numpy(full_array[*index, *box.slices])
            for index in np.ndindex(*leading_shape)
            for box in boxes
        )
        options["bigtiff"] = True
    with write_atomically(path) as temporary_path:
        tifffile.imwrite(temporary_path, pixels, ome=True, metadata=metadata, **options)

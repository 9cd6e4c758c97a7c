"""Matching of QuPath annotation files to images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from napari_cellclass.datasets.discovery import get_image_stem
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.spellings import normalize_file_name
from napari_cellclass.datasets.table_rows import to_absolute_path
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.region_reader import REGION_SUFFIXES, read_regions

_DEFAULT_REGION_SUFFIXES = ("", "_regions", "_annotations", "-regions", "-annotations")


def assign_regions(records: Sequence[ImageRecord], regions: PathLike) -> list[ImageRecord]:
    """Assign `regions` to `records`: from one file, or from a file named after each image.

    A missing or corrupt file fails only its image, and is reported when that image is read.
    """
    regions_path = Path(regions)
    text = os.fspath(regions)
    if regions_path.is_file():
        if len(records) > 1:
            raise CellClassError(
                f"{regions_path.name} holds one image's regions, but there are {len(records)} "
                "images. Pass a folder of files that are named like the images, or their suffix."
            )
        return [replace(records[0], regions=read_regions(regions_path))]
    if not regions_path.is_dir() and ("/" in text or "\\" in text):
        raise CellClassError(f"There is no file or folder of regions {text}.")
    suffix = next(
        (text[: -len(ending)] for ending in REGION_SUFFIXES if text.endswith(ending)), text
    )
    get_files_by_stem = cache(_group_files_by_stem)
    paired = []
    owners: dict[Path, ImageRecord] = {}
    for record in records:
        directories = [record.path.parent]
        suffixes = [suffix]
        if regions_path.is_dir():
            directories = [to_absolute_path(regions_path / Path(record.stem).parent), regions_path]
            suffixes = [*_DEFAULT_REGION_SUFFIXES]
        stems = [Path(record.stem).name]
        if record.source.scene is None:  # the file name would match every scene
            stems += [record.path.name, record.path.stem, get_image_stem(record.path)]
        names = [normalize_file_name(stem + ending) for stem in stems for ending in suffixes]
        files = (
            file
            for directory in directories
            for name in names
            for file in get_files_by_stem(directory).get(name, ())
        )
        if (file := next(files, None)) is None:
            error_message = f"it has no regions: {stems[0]}{suffixes[0]}.geojson is missing."
            paired.append(replace(record, regions_fault=error_message))
            continue
        if (owner := owners.setdefault(file, record)).path.parent != record.path.parent:
            raise CellClassError(
                f"{file.name} matches both {owner.stem} and {record.stem}. "
                "Put the regions in subfolders named like the images'."
            )
        try:
            paired.append(replace(record, regions=read_regions(file)))
        except CellClassError as error:
            paired.append(replace(record, regions_fault=str(error)))
    if not owners:
        raise CellClassError(
            f"'{text}' matches no region files. Pass a GeoJSON file, a folder of files that are "
            "named like the images, or the suffix of their names, such as _regions."
        )
    return paired


def _group_files_by_stem(directory: Path) -> dict[str, list[Path]]:
    by_stem = defaultdict(list)
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if path.suffix.lower() in REGION_SUFFIXES:
            by_stem[normalize_file_name(path.stem)].append(path)
    return dict(by_stem)

"""Reading of files, directories and tables into a data set of image records."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.datasets.channel_grouping import get_image_path
from napari_cellclass.datasets.dilutions import describe_dilution_series
from napari_cellclass.datasets.discovery import MaskFinder, find_files
from napari_cellclass.datasets.file_records import (
    SkipReasons,
    append_scene_name,
    find_file_channel,
    resolve_images,
    resolve_table_records,
)
from napari_cellclass.datasets.file_report import FileReportEntry, describe_files
from napari_cellclass.datasets.filename_patterns import get_channel_patterns
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.image_source import ChannelFile, ImageSource
from napari_cellclass.datasets.layouts import NO_LAYOUT, compile_layout
from napari_cellclass.datasets.mask_files import assign_masks
from napari_cellclass.datasets.options import DatasetOptions
from napari_cellclass.datasets.plate_table import apply_plate_table
from napari_cellclass.datasets.region_files import assign_regions
from napari_cellclass.datasets.specimen_rules import apply_specimen_rule
from napari_cellclass.datasets.spellings import map_canonical_spellings
from napari_cellclass.datasets.table_rows import parse_records, to_absolute_path
from napari_cellclass.datasets.wells import assign_wells, group_sites
from napari_cellclass.errors import CellClassError, MissingClassesError
from napari_cellclass.image.channel_names import parse_name_list
from napari_cellclass.image.stack import Plane
from napari_cellclass.io import zarr_reader
from napari_cellclass.io.filesystem import PathLike, map_to_common_root, sanitize_surrogates
from napari_cellclass.io.image_reader import is_image, list_scene_names
from napari_cellclass.io.table_reader import TABLE_SUFFIXES, Row, convert_frame_to_rows, read_rows
from napari_cellclass.pipeline.recipe_proposal import propose_recipe

# The annotation table of a saved study.
SAVED_TABLE = "annotations.csv"
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")

type DataSource = PathLike | pd.DataFrame | Dataset


@dataclass(frozen=True)
class Dataset:
    records: tuple[ImageRecord, ...]
    specimens_known: bool
    tables: tuple[Path, ...] = ()  # input files, which no output may overwrite
    specimen_rule: str | None = None
    files: tuple[FileReportEntry, ...] = ()
    can_regroup: bool = True  # whether specimens are derived from file names, not from a table
    warnings: tuple[str, ...] = ()

    @property
    def messages(self) -> list[str]:
        dilution_messages = describe_dilution_series(self.records)
        return [*describe_files(self.files), *dilution_messages, *self.warnings]


def read_dataset(
    sources: DataSource | Sequence[DataSource],
    options: DatasetOptions = DatasetOptions(),  # noqa: B008 (frozen)
    *,
    classes: bool = False,
) -> Dataset:
    """List the images in `sources`: files, directories and tables.

    With `classes`, a directory needs a subdirectory per class, and a table a class column.
    """
    if isinstance(sources, Dataset):
        return sources
    source_list = [sources] if isinstance(sources, str | os.PathLike | pd.DataFrame) else sources
    finder = MaskFinder(options.masks, options.cell_masks)
    files: dict[ImageRecord, None] = {}
    skipped: SkipReasons = {}
    roots: list[Path] = []
    for source in source_list:
        source_roots, source_records, source_skips = _read_source(source, classes, finder, options)
        files |= dict.fromkeys(source_records)
        skipped |= source_skips
        roots += source_roots if source_records else ()
    records, unused_files = resolve_images(list(files), options)
    skipped |= unused_files
    if not records:
        reasons = describe_files(
            [FileReportEntry(path.name, skipped=reason) for path, reason in skipped.items()]
        )
        raise CellClassError(" ".join(["No images were found.", *reasons]))
    input_files = tuple(
        Path(source)
        for source in (*source_list, options.plate_table)
        if isinstance(source, str | os.PathLike) and Path(source).is_file()
    )
    records = _assign_channel_names(records, input_files, options.channels_from)
    image_paths = list(map(get_image_path, records))
    relative_paths = map_to_common_root(
        [*(record.path for record in records), *image_paths, *skipped], roots
    )
    records = _assign_stems(records, [relative_paths[path] for path in image_paths])
    records = [_apply_options(record, options) for record in records]
    records = assign_masks(records, image_paths, finder, options)
    if options.regions is not None:
        records = assign_regions(records, options.regions)
    is_plate = options.specimen_from == "well" or options.plate_table is not None
    records = assign_wells(records, is_plate=is_plate)
    warnings: list[str] = []
    if options.plate_table is not None:
        records, warnings = apply_plate_table(records, options.plate_table)
    has_table_specimens = any(record.specimen for record in records)
    records = _assign_specimens(records, options.specimen_from)
    return Dataset(
        tuple(_normalize_names(records)),
        any(record.specimen for record in records),
        input_files,
        options.specimen_from,
        tuple(
            FileReportEntry(*map(sanitize_surrogates, entry))
            for entry in _iter_file_entries(records, skipped, relative_paths)
        ),
        bool(options.specimen_from) or not has_table_specimens,
        tuple(warnings),
    )


def _apply_options(record: ImageRecord, options: DatasetOptions) -> ImageRecord:
    layout = options.layout if compile_layout(options.layout) else options.layout and NO_LAYOUT
    pixel_size = options.pixel_size or record.options.pixel_size
    if not pixel_size and (correction := options.pixel_size_correction):
        pixel_size = correction[1] if record.source.has_pixel_size(correction[0]) else None
    return record.with_source(channels_from=options.channels_from, layout=layout).with_options(
        pixel_size=pixel_size,
        default_pixel_size=options.default_pixel_size,
        stack=options.stack or record.options.stack,
        z_step=options.z_step or record.options.z_step,
        frame_interval=options.frame_interval,
        channel_names=parse_name_list(options.channel_names),
    )


def _assign_specimens(records: list[ImageRecord], rule: str | None) -> list[ImageRecord]:
    """Name the specimens that no table names: by `rule`, or else by the wells of several sites."""
    unassigned = [record for record in records if not record.specimen]
    specimens = group_sites(unassigned) if rule is None else apply_specimen_rule(unassigned, rule)
    names = iter(specimens or ())
    return [replace(record, specimen=record.specimen or next(names, "")) for record in records]


def _normalize_names(records: Sequence[ImageRecord]) -> Iterator[ImageRecord]:
    """Yield `records` with one spelling for each specimen, class and reader."""
    specimens = map_canonical_spellings(record.specimen for record in records)
    annotations = [annotation for record in records for annotation in record.annotations]
    class_names = map_canonical_spellings(annotation.name for annotation in annotations)
    readers = map_canonical_spellings(annotation.reader for annotation in annotations)
    for record in records:
        specimen = sanitize_surrogates(specimens[record.specimen] or record.stem)
        yield replace(
            record,
            name=sanitize_surrogates(record.name),
            stem=sanitize_surrogates(record.stem),
            specimen=unicodedata.normalize("NFC", specimen),
            annotations=tuple(
                item._replace(name=class_names[item.name], reader=readers[item.reader])
                for item in record.annotations
            ),
        )


def list_scenes(path: PathLike) -> list[ImageRecord]:
    """Return a record for each image in one file, named as a batch run names it."""
    path = to_absolute_path(Path(path))
    if path.name in zarr_reader.METADATA_FILES:  # a file dialog cannot select the directory itself
        path = path.parent
    scenes = list_scene_names(path)
    records = [
        ImageRecord(ImageSource(path, scene)) for scene in (scenes if len(scenes) > 1 else [None])
    ]
    stems = [sanitize_surrogates(append_scene_name(record).stem or path.stem) for record in records]
    return [
        replace(record, name=stem + path.suffix, stem=stem, specimen=stem)
        for record, stem in zip(records, stems, strict=True)
    ]


def _assign_channel_names(
    records: Sequence[ImageRecord], input_files: Sequence[Path], rule: str | None
) -> list[ImageRecord]:
    """Name the channel of each channel file that is listed alone; a model then requires it."""
    explicit_paths = set(map(to_absolute_path, input_files))
    named = []
    for record in records:
        is_explicit = (record.name or record.path in explicit_paths) and not record.stem
        if is_explicit and (name := find_file_channel(record.path, rule)):
            file = ChannelFile(name, Path(record.path.resolve().name))
            record = record.with_source(channel_files=(file,))
        named.append(record)
    if rule and get_channel_patterns(rule) and not any(item.source.channel_files for item in named):
        raise CellClassError(
            f"The channel pattern '{rule}' pairs no files. It must match the one part in "
            "which the names of an image's files differ."
        )
    return named


def _iter_file_entries(
    records: Sequence[ImageRecord], skipped: SkipReasons, relative_paths: dict[Path, Path]
) -> Iterator[FileReportEntry]:
    for record in records:
        source = record.source
        channel_files = source.channel_files or [ChannelFile("", Path(record.path.name))]
        first_plane = [file.as_posix() if file else None for _, file in channel_files]
        directory = relative_paths[record.path].parent
        planes: Sequence[Sequence[str | None]] = (
            source.series.files if source.series else [first_plane]
        )
        for index, files in enumerate(planes):
            for (channel, _), file in zip(channel_files, files, strict=True):
                name = posixpath.normpath((directory / file).as_posix()) if file else ""
                plane = str(index) if source.series else ""
                yield FileReportEntry(name, record.name, channel, source.scene or "", plane=plane)
    used_paths = {
        path
        for record in records
        for path in (record.path, record.labels.mask, record.labels.cell_mask)
    }
    for path in sorted(skipped.keys() - used_paths):
        yield FileReportEntry(relative_paths[path].as_posix(), skipped=skipped[path])


def propose_dataset_recipe(
    records: Sequence[ImageRecord], propose: Callable[[Plane], str] = propose_recipe
) -> str:
    """Return the recipe name that suits the first readable image in `records`."""
    for record in records:
        with suppress(CellClassError):
            return propose(record.read_input().stack.representative_plane)
    return "cells"


def _read_source(
    source: DataSource, classes: bool, finder: MaskFinder, options: DatasetOptions
) -> tuple[set[Path], list[ImageRecord], SkipReasons]:
    """Return the root directories that outputs mirror, the records and the skipped files."""
    if isinstance(source, pd.DataFrame):
        return _read_table(convert_frame_to_rows(source), Path.cwd(), classes, options)
    assert not isinstance(source, Dataset)  # `read_dataset` returns one as it is
    path = to_absolute_path(Path(source))
    if (path / SAVED_TABLE).is_file() and classes:
        path /= SAVED_TABLE
    if not path.exists():
        raise CellClassError(f"There is no file or folder {source}.")
    if path.is_dir() and not is_image(path):
        files = dict(sorted(find_files(path, finder)))
        records = [
            ImageRecord(
                ImageSource(file),
                annotations=_get_directory_annotation(file, path) if classes else (),
            )
            for file, reason in files.items()
            if reason is None
        ]
        return {path}, records, {file: reason for file, reason in files.items() if reason}
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _read_table(read_rows(path), path.parent, classes, options)
    if classes:
        raise MissingClassesError(
            f"{source} is not a data set. Pass a table, or a folder with a subfolder per class."
        )
    if path.name.startswith("._") or path.name.casefold() in _SYSTEM_FILES:
        return set(), [], {}
    reason = finder.get_skip_reason(path)
    if reason:
        return {path.parent}, [], {path: reason}
    return {path.parent}, [ImageRecord(ImageSource(path))], {}


def _read_table(
    rows: list[Row], directory: Path, classes: bool, options: DatasetOptions
) -> tuple[set[Path], list[ImageRecord], SkipReasons]:
    records = list(resolve_table_records(parse_records(rows, directory, classes), options))
    return {get_image_path(record).parent for record in records}, records, {}


def _get_directory_annotation(image: Path, root: Path) -> tuple[Annotation, ...]:
    directories = image.relative_to(root).parts[:-1]
    if not directories:
        raise MissingClassesError(
            f"{image.name} lies directly in the data set's folder, so it has no class. "
            "Put each image in a subfolder named after its class, or pass a table."
        )
    return (
        Annotation(
            unicodedata.normalize("NFC", sanitize_surrogates(directories[0].strip())),
            origin=image.name,
        ),
    )


def _assign_stems(records: list[ImageRecord], paths: list[Path]) -> list[ImageRecord]:
    """Derive output stems from `paths`, with the extension only where stems would collide."""
    stems = [path.with_suffix("").as_posix() for path in paths]
    stem_counts = Counter(stem.casefold() for stem, _ in set(zip(stems, paths, strict=True)))
    occurrences: Counter[str] = Counter()
    named_records = []
    for record, path, stem in zip(records, paths, stems, strict=True):
        stem = path.as_posix() if stem_counts[stem.casefold()] > 1 else stem
        occurrences[stem.casefold()] += 1
        occurrence = occurrences[stem.casefold()]
        suffix = f" ({occurrence})" if occurrence > 1 else ""
        name_suffix = suffix if record.stem else ""
        name = record.name or path.with_stem(path.stem + name_suffix).as_posix()
        named_records.append(replace(record, name=name, stem=stem + suffix))
    return named_records

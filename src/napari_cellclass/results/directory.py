"""A results directory: its published run, its reader input, and the staging of the next run."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path

from napari_cellclass._utils.progress import log_warnings
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.serialization import StoredImage
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.filesystem import (
    PathLike,
    acquire_lock,
    compute_file_digest,
    compute_relative_path,
    copy_file,
    remove_temporary_files,
    sanitize_surrogates,
    write_text,
)
from napari_cellclass.io.image_reader import is_plugin_label_file
from napari_cellclass.migrations import collect_reader_input, migrate_manifest
from napari_cellclass.results import publication
from napari_cellclass.results.cell_store import CellStore
from napari_cellclass.results.manifest import Manifest
from napari_cellclass.results.output_tree import STATE_DIRECTORY, OutputTree
from napari_cellclass.results.reader_input import ImageEntry, ReaderInput
from napari_cellclass.results.summaries import ImageSummary

# In the order of their digests in written.txt.
TABLES = (
    "cells.csv",
    "specimens.csv",
    "specimens.xlsx",
    "report.html",
    "frames.csv",
    "dilutions.csv",
    "regions.csv",
    "cells.parquet",
    "cells.h5ad",
    "answers.csv",
)
_ATTACHMENTS = f"{STATE_DIRECTORY}/given"
_STAGED_TABLES = "tables"


class ResultDirectory(OutputTree):
    def __init__(self, path: PathLike) -> None:
        super().__init__(Path(path).absolute())
        self._staging = self.state_directory / "staging"
        self._reader_input_path = self.state_directory / "reader_input.json"
        self._owned_files_path = self.state_directory / "claimed.txt"
        self._relative_directories: dict[Path, Path | None] = {}

    # Reading

    @property
    def has_results(self) -> bool:
        return self.manifest_path.is_file() or publication.is_publishing(self)

    def find_manifest(self) -> Manifest | None:
        if publication.is_publishing(self):
            with self.lock():  # which completes an interrupted publication
                pass
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            manifest = json.loads(self.manifest_path.read_bytes())
            return Manifest.model_validate(migrate_manifest(manifest, self.state_directory))
        return None

    def read_manifest(self) -> Manifest:
        if (manifest := self.find_manifest()) is not None:
            return manifest
        if self._staging.is_dir():
            raise CellClassError(
                f"The run in {self.path.name} is unfinished. Wait for it, or run it again."
            )
        raise CellClassError(f"{self.path.name} holds no cellclass results.")

    def read_reader_input(self) -> ReaderInput:
        try:
            if self._reader_input_path.is_file():
                return ReaderInput.model_validate_json(self._reader_input_path.read_bytes())
            if (manifest := self.find_manifest()) is None:
                return ReaderInput()
            stores = {image.stem: self.get_store_path(image.stem) for image in manifest.images}
            return ReaderInput.model_validate(collect_reader_input(self.state_directory, stores))
        except (ValueError, AttributeError) as error:
            raise CellClassError(
                f"The corrections and overruled calls in {self.state_directory} are damaged. "
                "Restore that directory from a backup, or choose another output directory."
            ) from error

    def match_entries(
        self, reader_input: ReaderInput, records: Sequence[ImageRecord]
    ) -> tuple[dict[str, ImageEntry], list[str]]:
        return reader_input.match_entries(records, self.path, self.format_path)

    def read_records(self, manifest: Manifest, warnings: list[str]) -> list[ImageRecord]:
        """Return the published images, each with its labels and cell store if it has them."""
        records = []
        for image in manifest.images:
            record = image.to_record(self.path, warnings)
            mask = self.get_labels_path(image.stem)
            record = record.drop_labels().with_source(path=record.path.resolve())
            if mask.is_file() and mask.stat().st_size:
                store = CellStore.open(self.get_store_path(image.stem))
                record = record.with_labels(
                    mask=mask,
                    masked_within=image.regions,
                    applied_edit_count=image.applied_edit_count,
                    store=store.directory if store else None,
                    labels_key=image.labels_key if is_plugin_label_file(mask) else "",
                )
            records.append(record)
        return records

    def locate_task(self, task: str) -> OutputTree:
        """Return the tree that has a task's rows and summaries."""
        staged = self.get_staged_tree(task)
        return staged if staged.get_summaries_path(task).is_file() else self

    def has_outputs(self, summary: ImageSummary, tree: OutputTree, *, with_geojson: bool) -> bool:
        """Return whether an image's files are in `tree`, or else published."""
        trees = (tree, self)
        labels = (candidate.get_labels_path(summary.stem) for candidate in trees)
        return (
            summary.error is None
            # A crop's labels are not synced, and a power cut may empty them.
            and any(path.is_file() and path.stat().st_size for path in labels)
            and (
                not with_geojson
                or any(candidate.get_geojson_path(summary.stem).is_file() for candidate in trees)
            )
        )

    # Paths

    def format_path(self, path: Path) -> str:
        return sanitize_surrogates(self._make_relative(path).as_posix())

    def _make_relative(self, path: Path) -> Path:
        """Return `path` relative to the results, caching the result per parent directory.

        No absolute path is stored. The cache matters for directories with thousands of crops.
        """
        if path.is_symlink():
            return compute_relative_path(path, self.path) or Path(path.name)
        if path.parent not in self._relative_directories:
            self._relative_directories[path.parent] = compute_relative_path(path.parent, self.path)
        return (self._relative_directories[path.parent] or Path()) / path.name

    def describe_record(self, record: ImageRecord) -> StoredImage:
        """Return an image's entry in the manifest, without its reader input or its outputs."""
        manifest_record = replace(
            record, region=None, checks=(), squares=(), label_edits=()
        ).with_labels(
            labels_key=record.labels.get_key(),
            mask=None,
            masked_within=(),
            store=None,
            applied_edit_count=len(record.label_edits),
        )
        return StoredImage.from_record(manifest_record, self._make_relative, _ATTACHMENTS)

    def get_staged_tree(self, task: str) -> OutputTree:
        return OutputTree(self._staging / task)

    # Writing

    @contextmanager
    def lock(self) -> Iterator[None]:
        error_message = (
            f"Another run is writing to {self.path.name}. Wait for it, or choose another folder."
        )
        with acquire_lock(self.state_directory / "lock", error_message):
            publication.finish_publishing(self)
            yield

    def register_outputs(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
        """Record `names` as owned. Raise if one would overwrite `inputs` or a foreign file."""
        write_text(self._owned_files_path, "\n".join(sorted(self.validate_outputs(names, inputs))))

    def validate_outputs(self, names: Iterable[str], inputs: Iterable[Path] = ()) -> set[str]:
        """Validate `names` as `register_outputs` does, and return the lines it would record."""
        if self.path.is_file():
            raise CellClassError(f"{self.path.name} is a file. Choose a folder for the results.")
        owned = self._read_owned_files()
        lines = set()
        resolve_inputs = cache(lambda: {path.resolve() for path in inputs})  # slow, seldom needed
        for name in sorted(names):
            path = self.path / name
            line = _escape_name(name)
            if path.exists() and (line not in owned or path.resolve() in resolve_inputs()):
                cause = "is an input" if line in owned else "was not written by cellclass"
                raise CellClassError(
                    f"{name} in the output folder {cause}, and would be overwritten. "
                    "Choose another output folder."
                )
            lines.add(line)
        return owned | lines

    def validate_labels_ownership(self, stem: str) -> None:
        path = self.get_labels_path(stem)
        if path.exists() and path.stat().st_size and not is_plugin_label_file(path):
            raise CellClassError(
                f"labels/{stem}.tif was edited or written by another program, and is kept. "
                "Move it, or choose another output folder."
            )

    def write_reader_input(self, reader_input: ReaderInput) -> None:
        if reader_input != ReaderInput() or self._reader_input_path.exists():
            write_text(self._reader_input_path, reader_input.model_dump_json())

    def stage_tables(self) -> OutputTree:
        """Return an empty tree for the files that span all tasks."""
        shutil.rmtree(self._staging / _STAGED_TABLES, ignore_errors=True)
        return self.get_staged_tree(_STAGED_TABLES)

    def publish_tables(self, tables: OutputTree) -> None:
        """Publish new tables of the published run."""
        self._prepare_tables(tables)
        publication.publish_files(self, [tables], [], archives_replaced=False)
        shutil.rmtree(tables.path, ignore_errors=True)

    def publish_run(
        self,
        tables: OutputTree,
        manifest: Manifest,
        summaries: Sequence[ImageSummary],
        inputs: Iterable[Path],
    ) -> None:
        """Publish the staged tasks and `tables`, and archive the files that become obsolete."""
        previous = self.find_manifest()
        write_text(tables.manifest_path, manifest.model_dump_json())
        self._prepare_tables(tables)
        remove_temporary_files(self._staging, recursive=True)
        staged = [tree for task in manifest.tasks if (tree := self.locate_task(task)) is not self]
        obsolete = self._list_obsolete(previous, manifest, tables, summaries) if previous else []
        protected = {path.resolve() for path in inputs} if obsolete else set()
        publication.publish_files(
            self,
            [*staged, tables],
            [path for path in obsolete if path.resolve() not in protected],
            archives_replaced=previous is not None and previous.tasks != manifest.tasks,
        )
        self._remove_unused(manifest, summaries)

    def _prepare_tables(self, tables: OutputTree) -> None:
        """Register the staged tables, keep a copy of each edited one, and stage their digests."""
        names = [path.name for path in tables.path.iterdir() if path.is_file()]
        self.register_outputs(names)
        digests_path = self.state_directory / "written.txt"
        previous_digests = (
            digests_path.read_text("utf-8").split("\n") if digests_path.is_file() else []
        )
        owned = self._read_owned_files()
        for name, digest in zip(TABLES, previous_digests, strict=False):
            path = self.path / name
            if name in owned and path.is_file() and compute_file_digest(path) != digest:
                _save_edited_copy(path)
        digests = (
            compute_file_digest((tables if name in names else self).path / name) for name in TABLES
        )
        write_text(tables.state_directory / digests_path.name, "\n".join(digests))

    def _list_obsolete(
        self,
        previous: Manifest,
        manifest: Manifest,
        tables: OutputTree,
        summaries: Sequence[ImageSummary],
    ) -> list[Path]:
        finished = {summary.stem for summary in summaries if summary.error is None}
        stems = [image.stem for image in previous.images]
        labels = (self.get_labels_path(stem) for stem in stems if stem not in finished)
        with_geojson = finished if manifest.step == "predict" and not manifest.crops else set()
        paths = [self.get_geojson_path(stem) for stem in stems if stem not in with_geojson]
        paths += [self.path / name for name in TABLES if not (tables.path / name).exists()]
        owned = self._read_owned_files()
        return [
            *filter(is_plugin_label_file, labels),
            *(
                path
                for path in paths
                if _escape_name(path.relative_to(self.path).as_posix()) in owned and path.exists()
            ),
        ]

    def _remove_unused(self, manifest: Manifest, summaries: Sequence[ImageSummary]) -> None:
        """Delete the working files that the published run does not need."""
        shutil.rmtree(self._staging, ignore_errors=True)
        tasks = set(manifest.tasks)
        used: set[Path] = {
            self.get_store_path(summary.stem) for summary in summaries if summary.has_store
        }
        used |= {
            self.path / name
            for image in manifest.images
            for name in (image.own_file, image.cell_mask)
            if name
        }
        used |= {path for path in self.state_directory.glob("parts/*") if path.stem in tasks}
        for path in (
            *self.state_directory.glob("parts/*"),
            *self.state_directory.glob("cells/*"),
            *self.state_directory.glob("given/*"),
        ):
            if path in used:
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        remove_temporary_files(self.path, recursive=False)
        remove_temporary_files(self.state_directory, recursive=False)

    def _read_owned_files(self) -> set[str]:
        path = self._owned_files_path
        return set(path.read_text("utf-8").split("\n")) if path.is_file() else set()


def list_outputs(mode: str, stems: Collection[str]) -> list[str]:
    """Return the tables that a run always writes, and the GeoJSON file of each of `stems`."""
    if mode != "predict":
        return list(TABLES[:1])
    return [*TABLES[:4], *(f"geojson/{stem}.geojson" for stem in stems)]


def _escape_name(name: str) -> str:
    return name.replace("\n", "\\n").replace("\r", "\\r")


def _save_edited_copy(path: Path) -> None:
    candidates = (path.with_stem(f"{path.stem} (edited {index})") for index in count(1))
    copy = next(candidate for candidate in candidates if not candidate.exists())
    copy_file(path, copy)
    log_warnings([f"{path.name} was edited, and is kept as {copy.name}."])

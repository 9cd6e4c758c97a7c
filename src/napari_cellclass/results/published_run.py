"""Copies finished images from a published run into the tasks of a new one."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.io.filesystem import copy_file
from napari_cellclass.io.table_writer import unescape_formula, write_csv
from napari_cellclass.models.loading import load
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.user_columns import COLLISION_SUFFIX, KEY_COLUMNS, to_display_names
from napari_cellclass.results.cell_store import CellStore
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.manifest import Manifest
from napari_cellclass.results.output_tree import OutputTree
from napari_cellclass.results.summaries import ImageSummary

_TEXT_COLUMNS = ("image", "specimen", "cell_id", "class", "source", "region")
_ROWS_PER_CHUNK = 100_000


class PublishedRun:
    def __init__(self, directory: ResultDirectory, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest

    @classmethod
    def from_directory(cls, path: Path | None, model: Model) -> Self | None:
        """Return the run in a directory, if its results are those of `model`."""
        directory = None if path is None else ResultDirectory(path)
        if directory is None or (manifest := directory.find_manifest()) is None:
            return None
        is_same_model = (
            manifest.step == "predict" and load(directory.model_path).digest == model.digest
        )
        return cls(directory, manifest) if is_same_model else None

    @cached_property
    def images(self) -> dict[str, tuple[str, ImageSummary]]:
        """Each image's task and summary, by stem."""
        return {
            summary.stem: (task, summary)
            for task in self.manifest.tasks
            for summary in self.directory.iter_summaries([task])
        }

    def find_task(self, record: ImageRecord, key: str | None) -> str | None:
        """Return the task that has `record`'s results for `key`, or with None for any inputs."""
        task, summary = self.images.get(record.stem, (None, None))
        if task is None or summary is None or key not in (None, summary.key):
            return None
        with_geojson = self.manifest.step == "predict" and not record.options.crops
        has_outputs = self.directory.has_outputs(summary, self.directory, with_geojson=with_geojson)
        return task if has_outputs and self.directory.get_rows_path(task).is_file() else None

    def read_positions(self, record: ImageRecord) -> list[pd.DataFrame]:
        """Return the y, x and class of a slide's cells, if the run has them."""
        if (task := self.find_task(record, None)) is None:
            return []
        path = self.directory.get_rows_path(task)
        columns = ["y", "x", "class"]
        return [pd.read_csv(path, usecols=columns, converters={"class": unescape_formula})]

    def copy_images(
        self, records: Sequence[ImageRecord], target: ResultDirectory, name: str
    ) -> None:
        """Stage images of one task as the task `name`, with their current specimens and wells."""
        task = self.images[records[0].stem][0]
        tree = target.get_staged_tree(name)
        current = {record.stem: ImageSummary.from_record(record) for record in records}
        summaries = []
        for summary in self.directory.read_summaries(task) or ():
            if summary.stem in current:
                store = CellStore.open(self.directory.get_store_path(summary.stem))
                changes = current[summary.stem].model_dump(
                    include={"specimen", "place", "dilution"}
                )
                changes["has_store"] = store is not None
                summaries.append(summary.model_copy(update=changes))
                if not self.directory.path.samefile(target.path):
                    target.validate_labels_ownership(summary.stem)
                    for get_path in (OutputTree.get_labels_path, OutputTree.get_geojson_path):
                        if (path := get_path(self.directory, summary.stem)).is_file():
                            copy_file(path, get_path(tree, summary.stem))
                    if store is not None:
                        store.copy_to(tree.get_store_path(summary.stem))
        columns = {summary.name: summary.columns for summary in summaries if summary.cells}
        _copy_rows(self.directory.get_rows_path(task), tree.get_rows_path(name), columns, records)
        tree.write_summaries(name, summaries)


def _copy_rows(
    source: Path,
    target: Path,
    image_columns: dict[str, dict[str, object]],
    records: Sequence[ImageRecord],
) -> None:
    """Copy the rows of the images in `image_columns`, and replace those columns."""
    if not image_columns:
        write_csv(target, [])
        return
    # Read the user's text columns as strings, so that "007" does not become 7.
    tables = (record.labels.user_columns for record in records if record.labels.user_columns)
    text_columns = {
        name
        for user_table in tables
        for name in user_table.table
        if name not in (*KEY_COLUMNS, *user_table.numeric_names)
    }
    user_columns = (
        name
        for name in pd.read_csv(source, nrows=0)
        if name.removesuffix(COLLISION_SUFFIX) in text_columns
    )
    converters = dict.fromkeys([*_TEXT_COLUMNS, *user_columns], unescape_formula)
    images = pd.DataFrame(image_columns.values(), list(image_columns), dtype=object)
    images = images.convert_dtypes()

    def replace_columns(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows["image"].isin(image_columns)]
        # The image's columns precede `cell_id`, which 0.2.0 did not write.
        cells = rows.loc[:, "cell_id" if "cell_id" in rows else None :]
        cells = cells.drop(columns=images.columns, errors="ignore")
        table = pd.concat([images.loc[rows["image"]].set_axis(rows.index), cells], axis=1)
        return table.set_axis(to_display_names(list(map(unescape_formula, table))), axis=1)

    with pd.read_csv(source, converters=converters, chunksize=_ROWS_PER_CHUNK) as chunks:
        write_csv(target, map(replace_columns, chunks))

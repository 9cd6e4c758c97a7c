"""The layout of a run's files: in a results directory, or staged for one."""

import csv
import hashlib
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from napari_cellclass.assays.cell_classes import PREDICTED
from napari_cellclass.io.filesystem import write_text
from napari_cellclass.io.table_writer import format_csv, open_csv
from napari_cellclass.results.summaries import ImageSummary

STATE_DIRECTORY = ".cellclass"
_SUMMARIES = TypeAdapter(list[ImageSummary])
_EMPTY_TABLE_COLUMNS = ["image", "specimen", "label", "plane", "y", "x"]


class OutputTree:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_directory = path / STATE_DIRECTORY
        self.model_path = self.state_directory / "model.cellclass"
        self.manifest_path = self.state_directory / "run.json"

    def get_labels_path(self, stem: str) -> Path:
        return self.path / "labels" / f"{stem}.tif"

    def get_geojson_path(self, stem: str) -> Path:
        return self.path / "geojson" / f"{stem}.geojson"

    def get_store_path(self, stem: str) -> Path:
        return self.state_directory / "cells" / hashlib.sha256(stem.encode()).hexdigest()[:24]

    def get_rows_path(self, task: str) -> Path:
        return self.state_directory / "parts" / f"{task}.csv"

    def get_summaries_path(self, task: str) -> Path:
        return self.state_directory / "parts" / f"{task}.json"

    def write_summaries(self, task: str, summaries: list[ImageSummary]) -> None:
        """Mark a task as finished. Call this once its other files are written."""
        write_text(self.get_summaries_path(task), _SUMMARIES.dump_json(summaries).decode())

    def read_summaries(self, task: str) -> list[ImageSummary] | None:
        with suppress(OSError, ValidationError):
            return _SUMMARIES.validate_json(self.get_summaries_path(task).read_bytes())
        return None

    def iter_summaries(self, tasks: Iterable[str]) -> Iterator[ImageSummary]:
        """Yield the summaries of the finished `tasks`, without their embedded images."""
        for task in tasks:
            yield from (summary.strip_images() for summary in self.read_summaries(task) or ())


def join_rows(path: Path, part_paths: Sequence[Path], *, with_source: bool) -> None:
    """Join the tasks' tables without holding them in memory.

    Only the table of a corrected image has the column `source`. If any has it, or `with_source`,
    the others get it too.
    """
    headers = {
        part_path: _read_header(part_path)
        for part_path in part_paths
        if part_path.is_file() and part_path.stat().st_size
    }
    spellings: dict[str, str] = {}
    for header in headers.values():  # one image's channel Ki67 is another's KI67
        counts = Counter(map(str.casefold, header))
        header[:] = (
            spellings.setdefault(name.casefold(), name) if counts[name.casefold()] == 1 else name
            for name in header
        )
    columns = list(dict.fromkeys(name for header in headers.values() for name in header))
    if "class" in columns and (with_source or "source" in columns):
        columns = [*(name for name in columns if name != "source"), "source"]
    with open_csv(path) as output:
        output.write(format_csv(pd.DataFrame(columns=columns or _EMPTY_TABLE_COLUMNS), header=True))
        for part_path, header in headers.items():
            with part_path.open(encoding="utf-8-sig", newline="") as file:
                next(csv.reader(file))
                if header == columns:
                    shutil.copyfileobj(file, output)
                elif [*header, "source"] == columns:
                    _append_source(file, output)
                else:  # images with other channels have other columns
                    defaults = {"source": PREDICTED} if {"class", "source"} <= set(columns) else {}
                    rows = (defaults | row for row in csv.DictReader(file, header))
                    csv.DictWriter(output, columns, lineterminator="\n").writerows(rows)


def _append_source(rows: TextIO, output: TextIO) -> None:
    quote_count = 0
    for line in rows:
        quote_count += line.count('"')
        is_inside_field = quote_count % 2
        output.write(line if is_inside_field else f"{line[:-1]},{PREDICTED}\n")


def _read_header(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file))

"""On-disk store of a slide's classified cells, with one file per tile for access by area."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from napari_cellclass._utils.arrays import Array, Int32
from napari_cellclass.assays.tissue_area import CountedArea
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box, make_tile_grid
from napari_cellclass.image.regions import Region, contains_regions
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS, read_archive, write_archive
from napari_cellclass.io.filesystem import copy_file
from napari_cellclass.migrations import migrate_store_index
from napari_cellclass.pipeline.inputs import PreparedPlane
from napari_cellclass.pipeline.label_edits import LabelEdit
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.tile_joiner import TileCells, TiledLabels
from napari_cellclass.pipeline.tiles import Tile
from napari_cellclass.recipes import Recipe
from napari_cellclass.results.overview import Densities

INDEX_FILE = "index.zip"
_OVERVIEW_FILE = "overview.zip"


class SlideTile(NamedTuple):
    """The cells whose centroid lies in one tile box, without the image pixels."""

    box: Box  # bounds the cells completely
    measurement: Measurement
    runs: Int32  # from `encode_runs`
    area: CountedArea

    @classmethod
    def from_tile(cls, tile: Tile, tile_box: Box, source: PreparedPlane) -> Self:
        pixels = tile.pixels[:, *tile_box.to_relative(tile.box).slices]
        area = CountedArea.from_tile(pixels, tile_box, source.plane, source.preprocessing)
        return cls(tile.box, tile.measurement, tile.to_runs(), area)

    @property
    def labels(self) -> TileCells:
        return TileCells(self.box, self.measurement.columns["label"], lambda: self.runs)

    def select_cells(self, is_selected: Array) -> Self:
        """Return the tile with only the cells that the boolean mask `is_selected` selects."""
        if is_selected.all():
            return self
        runs = self.runs[is_selected[self.runs[:, 3]]]
        runs[:, 3] = (np.cumsum(is_selected) - 1)[runs[:, 3]]
        return self._replace(measurement=self.measurement.select_rows(is_selected), runs=runs)

    def save(self, path: Path) -> None:
        cells = self.measurement.to_table()
        area = self.area
        text_columns = {
            name: cells[name].tolist() for name in cells.select_dtypes(exclude=["number", "bool"])
        }
        arrays = {
            f"{index}": cells[name].to_numpy()
            for index, name in enumerate(cells)
            if name not in text_columns
        }
        runs = self.runs - np.array([*self.box[:2], 0, 0], np.int32)
        arrays["runs"] = runs.astype(np.min_scalar_type(runs.max(initial=0)))
        arrays["area"] = np.packbits(area.mask, axis=1)
        header = {"box": self.box, "columns": list(cells), "texts": text_columns}
        header["area"] = area.box, area.mask.shape[1], area.pixel_size
        write_archive(path, json.dumps(header), arrays)

    @classmethod
    def load(cls, path: Path, first_label: int | None = None) -> Self:
        """Read a tile. Unless `first_label` is None, relabel its cells sequentially from it."""
        try:
            text, arrays = read_archive(path)
        except CORRUPT_ZIP_ERRORS as error:
            raise CellClassError(
                f"A slide's results are damaged (tile {path.name}). Run it again."
            ) from error
        header = json.loads(text)
        columns = {
            name: arrays[f"{index}"]
            if f"{index}" in arrays
            else np.array(header["texts"][name], object)
            for index, name in enumerate(header["columns"])
        }
        if first_label is not None:
            columns["label"] = first_label + np.arange(len(columns["label"]))
        box = Box(*header["box"])
        area_box, width, pixel_size = header["area"]
        mask = np.unpackbits(arrays["area"], axis=1, count=width).astype(bool)
        return cls(
            box,
            Measurement.from_table(pd.DataFrame(columns)),
            _translate_runs(arrays["runs"], box),
            CountedArea(Box(*area_box), mask, pixel_size),
        )


class StoreIndex(BaseModel):
    shape: tuple[int, int]
    side: int  # tile edge length, in pixels
    first_ids: dict[str, int | None]  # by tile file name; None if a mask's labels are kept
    regions: tuple[Region, ...]  # the analysed regions; empty for the whole slide
    model: str = ""  # its digest
    recipe: Recipe
    pixel_size: float | None = None  # the user's override
    default_pixel_size: float | None = None
    labels_key: str
    label_edits: tuple[LabelEdit, ...] = ()  # already applied to the stored cells
    all_features: bool = False
    input_key: str = ""  # identifies the files and options of the run that wrote it
    bin_side: int = 1  # edge length of a density bin, in pixels

    def is_valid_for(self, record: ImageRecord, model_digest: str, recipe: Recipe) -> bool:
        """Return whether the store has the cells of `record`, apart from later label edits."""
        return (
            (self.model, self.recipe) == (model_digest, recipe)
            and self.pixel_size == record.options.pixel_size
            and self.default_pixel_size == record.options.default_pixel_size
            and self.labels_key == record.labels.get_key()
            and self.label_edits == record.label_edits[: len(self.label_edits)]
            and contains_regions(self.regions, record.regions)
        )

    @property
    def keeps_labels(self) -> bool:
        return None in self.first_ids.values()


@dataclass(frozen=True, eq=False)
class CellStore:
    directory: Path
    index: StoreIndex

    @classmethod
    def open(cls, directory: Path | None) -> CellStore | None:
        """Return the store in `directory`, or None if incomplete. Cached until it is rewritten."""
        try:
            return (
                None
                if directory is None
                else _open_cached(directory, (directory / INDEX_FILE).stat().st_mtime_ns)
            )
        except CORRUPT_ZIP_ERRORS:
            return None

    @staticmethod
    def get_tile_name(plane: int, tile_box: Box) -> str:
        return f"{plane}-{tile_box.top}-{tile_box.left}.zip"

    def list_tile_boxes(self, plane: int = 0, box: Box | None = None) -> list[Box]:
        tile_boxes = make_tile_grid(self.index.shape, self.index.side, box)
        return [
            tile_box
            for tile_box in tile_boxes
            if self.get_tile_name(plane, tile_box) in self.index.first_ids
        ]

    def read_tile(self, plane: int, tile_box: Box) -> SlideTile:
        name = self.get_tile_name(plane, tile_box)
        return SlideTile.load(self.directory / name, self.index.first_ids[name])

    def create_joiner(self, plane: int, *, keeps_ids: bool) -> TiledLabels:
        """Return the labels of `plane`, whose run-length data is read lazily."""
        paths = (
            self.directory / self.get_tile_name(plane, tile_box)
            for tile_box in self.list_tile_boxes(plane)
        )
        return TiledLabels(self.index.shape, list(map(_read_tile_labels, paths)), keeps_ids)

    @cached_property
    def densities(self) -> Densities:
        return Densities(
            self.index.bin_side, read_archive(self.directory / INDEX_FILE)[1]["densities"]
        )

    def read_overview(self) -> tuple[int, Array]:
        """Return a stride and the (channels, y, x) pixels downsampled by it."""
        stride, arrays = read_archive(self.directory / _OVERVIEW_FILE)
        return int(stride), arrays["pixels"]

    def save_overview(self, stride: int, pixels: Array) -> None:
        write_archive(self.directory / _OVERVIEW_FILE, str(stride), {"pixels": pixels})

    def copy_to(self, directory: Path) -> CellStore:
        for name in (*self.index.first_ids, _OVERVIEW_FILE):
            copy_file(self.directory / name, directory / name, durable=False)
        copy = CellStore(directory, self.index)
        copy.save_index(self.densities)
        return copy

    def save_index(self, densities: Densities) -> None:
        """Write the index with `densities`, which marks the store as complete."""
        index = self.index.model_copy(update={"bin_side": densities.bin_size})
        write_archive(
            self.directory / INDEX_FILE, index.model_dump_json(), {"densities": densities.counts}
        )


@lru_cache(8)
def _open_cached(directory: Path, mtime_ns: int) -> CellStore | None:
    header = json.loads(read_archive(directory / INDEX_FILE)[0])
    index = StoreIndex.model_validate(migrate_store_index(header, directory.parents[1]))
    is_complete = {*index.first_ids, _OVERVIEW_FILE} <= {path.name for path in directory.iterdir()}
    return CellStore(directory, index) if is_complete else None


def _read_tile_labels(path: Path) -> TileCells:
    header, arrays = read_archive(path, array_names=("0",))  # the first column is the label
    box = Box(*json.loads(header)["box"])
    return TileCells(
        box,
        arrays["0"],
        lambda: _translate_runs(read_archive(path, array_names=("runs",))[1]["runs"], box),
    )


def _translate_runs(runs: Array, box: Box) -> Int32:
    return np.asarray(runs.astype(np.int32) + np.array([*box[:2], 0, 0], np.int32))

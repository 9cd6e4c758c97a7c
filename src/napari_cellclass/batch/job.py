"""Configuration of a run, and the cache keys that identify finished tasks."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from napari_cellclass import __version__
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.io.filesystem import compute_file_digest
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.recipes import Recipe
from napari_cellclass.results.cell_source import CellSource
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.image_writer import ImageWriter
from napari_cellclass.results.manifest import BatchMode
from napari_cellclass.results.summaries import compute_pixel_digest


class BatchTask(NamedTuple):
    """One field or slide, or a group of crops."""

    records: Sequence[ImageRecord]
    keys: Mapping[str, str]  # by stem
    get_source: Callable[[], CellSource] | None = None  # a study's cells, which skips the analysis

    @property
    def name(self) -> str:
        """Hash the keys, and the columns that can be replaced without a new analysis."""
        return _compute_hash(
            [
                (
                    self.keys[record.stem],
                    record.specimen,
                    record.well_columns,
                    record.options.dilution,
                )
                for record in self.records
            ]
        )


@dataclass(frozen=True)
class BatchConfig:
    mode: BatchMode
    recipe: Recipe
    directory: ResultDirectory
    model: Model | None = None
    crops: bool = False
    tile: int | None = None
    all_features: bool = False
    table_format: str = "csv"
    readers: tuple[str, ...] = ()
    colours: Mapping[str, str] = field(default_factory=dict)  # of model and reader classes

    @cached_property
    def pipeline(self) -> Pipeline:
        if self.model is not None:
            return self.model.create_pipeline(
                self.recipe, tile=self.tile, all_features=self.all_features
            )
        recipe = self.recipe.segmentation_only if self.mode == "segment" else self.recipe
        return Pipeline(recipe, tile=self.tile)

    @property
    def writes_geojson(self) -> bool:
        return self.model is not None and not self.crops

    def create_writer(self, task: str) -> ImageWriter:
        return ImageWriter(self.directory, task, self.model, self.colours, self.readers)

    def compute_input_key(self, record: ImageRecord) -> str:
        """Hash what an image's predicted cells depend on, apart from regions and label edits."""
        stack = record.source.pixels
        labels = record.labels
        pixels: object = (
            (compute_pixel_digest(stack), stack.axes, stack.channel_names)
            if stack
            else record.source.compute_file_digest()
        )
        options = replace(record.options, crops=self.crops, dilution=None, dilution_error="")
        cell_labels_digest = compute_file_digest(labels.cell_mask) if labels.cell_mask else None
        if labels.whole_cells is not None:
            cell_labels_digest = labels.whole_cells.digest
        return _compute_hash(
            self._digest,
            pixels,
            options,
            labels.get_key(),
            cell_labels_digest,
            labels.user_columns and labels.user_columns.digest,
        )

    def compute_key(self, record: ImageRecord) -> str:
        """Hash all that an image's results depend on, so that nothing stale is ever reused."""
        names = record.name, record.stem, record.region, record.position
        regions = [
            (region.name, region.classification, region.colour, region.position, region.parts)
            for region in record.regions
        ]
        reader_input = record.annotations, record.checks, record.squares, record.label_edits
        display = (self.readers, dict(self.colours)) if record.annotations else None
        input_key = self.compute_input_key(record)
        return _compute_hash(input_key, names, regions, record.regions_fault, reader_input, display)

    @cached_property
    def _digest(self) -> str:
        options = self.crops, self.tile, self.all_features
        model = self.model and self.model.digest
        return _compute_hash(__version__, self.mode, self.recipe.model_dump_json(), model, options)


def _compute_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]

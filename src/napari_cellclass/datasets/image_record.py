"""An image of a data set or a study: its source, options, labels and reader input."""

import glob
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from napari_cellclass.assays.annotations import Annotation, ImageAnnotations, ReviewedCell
from napari_cellclass.datasets.image_source import ImageSource
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import USER_COLUMN_PREFIX
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region, contains_regions, locate_regions
from napari_cellclass.image.stack import Stack, StackKind
from napari_cellclass.io.filesystem import compute_file_digest
from napari_cellclass.io.image_reader import read_labels
from napari_cellclass.migrations import SEGMENTED
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.label_edits import LabelEdit
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.user_columns import UserColumns


class PlatePosition(NamedTuple):
    plate: str  # "" if the data set has one plate
    well: str  # such as B03
    site: int | None

    @property
    def well_name(self) -> str:
        return f"{self.plate}/{self.well}" if self.plate else self.well


@dataclass(frozen=True)
class ImageOptions:
    """Per-image settings from the user or from the file name."""

    pixel_size: float | None = None  # µm, overrides the file metadata
    default_pixel_size: float | None = None  # µm, if the file has no pixel size
    stack: StackKind | None = None
    z_step: float | None = None  # µm
    frame_interval: float | None = None  # seconds, overrides the file metadata
    channel_names: tuple[str, ...] = ()  # replace those of the file
    crops: bool = False
    positive: bool | None = None  # the intensity category
    dilution: int | None = None  # 160 for 1:160
    dilution_error: str = ""  # error message, raised only if titres are computed

    def apply_to(self, stack: Stack) -> Stack:
        default = self.default_pixel_size if stack.pixel_size is None else None
        if self.frame_interval:
            stack = replace(stack, frame_interval=self.frame_interval)
        stack = stack.with_channel_names(self.channel_names)
        stack = stack.with_pixel_size(self.pixel_size or default)
        return stack.with_stack_kind(self.stack, self.z_step)


@dataclass(frozen=True)
class LabelSource:
    """Where an image's labels come from. Without `mask` or `array`, it is segmented."""

    mask: Path | None = None
    array: Any = field(default=None, compare=False)  # a slide's lazy labels, in place of `mask`
    labels_key: str = ""  # identifies `array`, or the labels from which a run wrote `mask`
    masked_within: tuple[Region, ...] = ()  # if the labels cover only these
    applied_edit_count: int = 0  # of the record's `label_edits`, which the labels include
    edited: bool = False  # whether `mask` has edits that `label_edits` lacks
    found_by: str = ""  # the segmenter that created the labels, if any
    store: Path | None = None  # the cell store that a run wrote for a slide
    cell_mask: Path | None = None  # labels of whole cells
    whole_cells: LabelIndex | None = None  # in place of `cell_mask`
    user_columns: UserColumns | None = None

    def read_mask(self) -> Any:
        return self.array if self.array is not None else self.mask and read_labels(self.mask)

    def read_cell_mask(self) -> Any:
        if self.whole_cells is not None:
            return self.whole_cells.labels
        return self.cell_mask and read_labels(self.cell_mask)

    def get_key(self) -> str:
        """Return what identifies the labels before any edits."""
        return self.labels_key or (compute_file_digest(self.mask) if self.mask else SEGMENTED)


@dataclass(frozen=True)
class ImageRecord:
    source: ImageSource
    name: str = ""  # as tables show it; never an absolute path that the user did not write
    stem: str = ""  # of its output files; unique within the data set
    specimen: str = ""
    region: Box | None = None  # of a copy: where it lies on its specimen's slide
    position: PlatePosition | None = None
    well_columns: tuple[tuple[str, str | int | float | None], ...] = ()  # from the plate table
    options: ImageOptions = ImageOptions()
    labels: LabelSource = LabelSource()
    annotations: tuple[Annotation, ...] = ()
    points: tuple[tuple[int, int], ...] = ()  # (y, x) of each table row, if classes are not read
    points_error: str = ""  # error message, raised only if `points` are used
    regions: tuple[Region, ...] = ()  # if not empty, only these are analysed
    regions_fault: str = ""  # why its region file cannot be used
    checks: tuple[ReviewedCell, ...] = ()
    squares: tuple[Box, ...] = ()  # that were searched in a centroblast count
    label_edits: tuple[LabelEdit, ...] = ()

    @property
    def path(self) -> Path:
        return self.source.path

    @property
    def plate_position(self) -> dict[str, object]:
        """The columns `plate`, `well` and `site` where they are known, then the plate table's."""
        position = self.position._asdict() if self.position else {}
        columns = {name: value for name, value in position.items() if value not in ("", None)}
        return columns | {USER_COLUMN_PREFIX + name: value for name, value in self.well_columns}

    @property
    def pending_edits(self) -> tuple[LabelEdit, ...]:
        return self.label_edits[self.labels.applied_edit_count :]

    def with_source(self, **fields: Any) -> Self:
        return replace(self, source=replace(self.source, **fields))

    def with_options(self, **fields: Any) -> Self:
        return replace(self, options=replace(self.options, **fields))

    def with_labels(self, **fields: Any) -> Self:
        return replace(self, labels=replace(self.labels, **fields))

    def drop_labels(self) -> Self:
        """Drop the input labels, so that the image is segmented and its edits are reapplied."""
        return self.with_labels(
            mask=None,
            array=None,
            masked_within=(),
            labels_key="",
            applied_edit_count=0,
            edited=False,
        )

    def with_regions(self, regions: tuple[Region, ...]) -> Self:
        """Set the regions, and drop a mask that covers only part of them."""
        record = replace(self, regions=regions, regions_fault="")
        if contains_regions(self.labels.masked_within, regions):
            return record
        if self.labels.edited:
            raise CellClassError(
                f"The edited labels of {self.name} cover only its previous regions. Press Find "
                "cells, and then set the regions."
            )
        return record.drop_labels()

    def relink_file(self, search_root: Path | None) -> Self:
        """If the file is missing, refer to the unique file of its name under `search_root`."""
        if search_root is None or self.path.exists():
            return self
        matches = list(search_root.rglob(glob.escape(self.path.name)))
        if len(matches) > 1:
            matches = [path for path in matches if path.parent.name == self.path.parent.name]
        return self.with_source(path=matches[0]) if len(matches) == 1 else self

    def locate_annotations(self, stack: Stack) -> ImageAnnotations:
        """Return its annotations, with each region located on the planes of `stack`."""
        regions = locate_regions(self.regions, stack)
        return ImageAnnotations(
            self.annotations, regions, self.checks, self.squares, self.label_edits
        )

    def read_input(self) -> ImageInput:
        if self.regions_fault:
            raise CellClassError(self.regions_fault)
        mask = self.labels.read_mask()
        stack = self.source.pixels or self.source.read_files(None if mask is None else mask.shape)
        image_input = self.build_input(self.options.apply_to(stack), mask)
        return image_input._replace(
            has_final_labels=self.labels.array is not None and self.options.crops
        )

    def build_input(self, stack: Stack, mask: Any) -> ImageInput:
        """Return the pipeline input for `stack` and `mask`."""
        return ImageInput(
            stack,
            mask,
            self.options.crops,
            self.options.positive,
            cell_mask=self.labels.read_cell_mask(),
            user_columns=self.labels.user_columns,
            regions=locate_regions(self.regions, stack),
            label_edits=self.pending_edits,
        )

"""An immutable image of a study: its record, its labels and its cached measurements."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.cache import ResultCache
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.assays.annotations import ImageAnnotations
from napari_cellclass.datasets.image_record import ImageOptions, ImageRecord
from napari_cellclass.datasets.image_source import ImageSource
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.features import cytoplasm
from napari_cellclass.image.masks import as_labels, split_label_planes
from napari_cellclass.image.regions import Region, get_region_names, locate_regions
from napari_cellclass.image.stack import Spacing, Stack
from napari_cellclass.io.image_reader import is_plugin_label_file, read_labels
from napari_cellclass.pipeline.inputs import CellSelection, ImageInput
from napari_cellclass.pipeline.label_edits import LabelEdit, apply_label_edits
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.mask_normalization import normalize_mask
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.pipeline import Analysis, Pipeline
from napari_cellclass.pipeline.preprocessing import InputSpec, compute_neighbour_radius
from napari_cellclass.pipeline.volume_labels import join_volumes, resolve_volumes
from napari_cellclass.recipes import Recipe
from napari_cellclass.results.cell_source import CellChunk
from napari_cellclass.results.summaries import compute_pixel_digest
from napari_cellclass.samples import compute_sample_digests
from napari_cellclass.segmentation.base import get_recipe_network_name

_IMAGE_CACHE_SIZE = 12  # capacity of the LRU cache of image files
_MAX_INCREMENTAL_CELL_COUNT = 200  # above this many changed cells, all are measured again


class SlideCellSubset(NamedTuple):
    chunk: CellChunk
    slide_cache: ResultCache


@dataclass(frozen=True, eq=False)
class StudyImage:
    """An immutable image. A modified copy shares its `key` and `cache`.

    A slide in a study never has `label_index`. A copy with a `cell_subset` holds a subset of its
    cells, in slide coordinates, and is accepted wherever an in-memory image is.
    """

    record: ImageRecord
    label_index: LabelIndex | None = None  # `base` with the record's pending edits
    base_labels: LabelIndex | None = None  # unedited labels; None until loaded or segmented
    is_auto_segmented: bool = False  # labels come from the segmenter, not from the user
    # The segmentation settings, if the image may be segmented again automatically.
    segmentation_settings: tuple[object, ...] | None = None
    labels_version: int = 0  # incremented when the user replaces the labels
    highest_label: int = 0  # used by any edit, including undone edits
    key: int = field(default_factory=count().__next__)
    cache: ResultCache = field(default_factory=ResultCache)
    segments_viewport: bool = False  # slides only: segment the viewport on demand
    cell_subset: SlideCellSubset | None = None

    @cached_property
    def user_input(self) -> tuple[object, ...]:
        """The user's input, excluding loaded or computed data. For equality comparison only."""
        return (
            self.key,
            self.labels_version,
            self.record.drop_labels().with_labels(store=None, found_by=""),
        )

    @property
    def shared_cache(self) -> ResultCache:
        """The cache for values that do not depend on the loaded subset of a slide's cells."""
        return self.cell_subset.slide_cache if self.cell_subset else self.cache

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def stack(self) -> Stack:
        cache = self.shared_cache
        source = self.record.source
        options = self.record.options
        mask = self.record.labels.mask
        if (pixels := source.pixels) is not None:
            return cache.get_or_compute(
                "stack", (pixels, options), lambda: options.apply_to(pixels)
            )
        # Read the shape once, because an export overwrites the masks of opened results.
        shape = cache.get_or_compute("shape", (), lambda: mask and read_labels(mask).shape)
        return _read_stack(source, options, shape, source.get_modification_times())

    @property
    def is_large(self) -> bool:
        return self.stack.planes[0].is_large

    @property
    def digest(self) -> str:
        return self.cache.get_or_compute(
            "digest", (self.record.source.pixels,), lambda: self.stack.planes[0].digest
        )

    @property
    def is_sample(self) -> bool:
        return not self.is_large and self.digest in compute_sample_digests()

    @property
    def has_edits(self) -> bool:
        record = self.record
        count_input = record.checks or record.squares
        return bool(record.annotations or count_input or self.has_label_edits or record.regions)

    @property
    def has_label_edits(self) -> bool:
        return self.record.labels.edited or bool(self.record.label_edits)

    @property
    def pixel_digest(self) -> str:
        """A digest of all pixels or, if they cannot be read, of the file."""
        record = self.record
        try:
            inputs = record.source.pixels, record.source.get_modification_times()
            return self.shared_cache.get_or_compute(
                "pixel digest", inputs, lambda: compute_pixel_digest(self.stack)
            )
        except CellClassError:
            return record.source.compute_file_digest()

    @property
    def annotations(self) -> ImageAnnotations:
        return self.record.locate_annotations(self.stack)

    @property
    def shows_cells(self) -> bool:
        """Whether the viewport of this slide is segmented and its cells are displayed."""
        record = self.record
        has_labels = record.labels.mask or record.labels.store or record.labels.array is not None
        return bool(
            self.segments_viewport or record.annotations or record.label_edits or has_labels
        )

    @property
    def cells(self) -> LabelIndex:
        if self.label_index is None:
            raise CellClassError(
                f"{self.name} has no cells yet. Press Find cells, or select a Labels layer."
            )
        return self.label_index

    @property
    def regions(self) -> tuple[Region, ...]:
        """The record's regions, each with the planes that it applies to."""
        return locate_regions(self.record.regions, self.stack)

    def get_region_names(self) -> Array:
        """Return the region name of each cell, or "" for a cell outside all regions."""
        cells = self.cells
        y, x = cells.centroids.T
        inputs = self.record.regions, self.record.options.stack, cells
        return self.cache.get_or_compute(
            "regions", inputs, lambda: get_region_names(self.regions, y, x, cells.planes)
        )

    def with_record_fields(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced in its record."""
        return replace(self, record=replace(self.record, **fields))

    def with_source(self, **fields: Any) -> Self:
        return replace(self, record=self.record.with_source(**fields))

    def with_options(self, **fields: Any) -> Self:
        return replace(self, record=self.record.with_options(**fields))

    def with_labels(self, **fields: Any) -> Self:
        return replace(self, record=self.record.with_labels(**fields))

    def with_record(self, record: ImageRecord) -> Self:
        """Return a copy with `record`, whose mask and edits determine `label_index`."""
        previous_record = self.record
        if len(record.label_edits) < record.labels.applied_edit_count:
            # The mask file contains an edit that has been undone.
            record = record.drop_labels()
        image = replace(self, record=record)
        if previous_record.labels.mask is not None and record.labels.mask is None:
            return replace(image, base_labels=None, label_index=None)
        if self.base_labels is not None and record.pending_edits != previous_record.pending_edits:
            return image.with_base_labels(self.base_labels)
        return image

    def with_base_labels(self, base_labels: LabelIndex | None) -> Self:
        """Return a copy with `base_labels`, and the record's pending edits applied to them."""
        if base_labels is None or not (edits := self.record.pending_edits):
            return replace(self, base_labels=base_labels, label_index=base_labels)
        volumes = [
            apply_label_edits(base_labels.labels[planes], planes.tolist(), edits)
            for planes in base_labels.volumes
        ]
        labels = join_volumes(volumes, base_labels.volumes)
        return replace(
            self,
            base_labels=base_labels,
            label_index=LabelIndex.from_labels(labels, base_labels.volumes),
        )

    def with_new_labels(
        self, base: LabelIndex | None, label_edits: tuple[LabelEdit, ...] = (), **fields: Any
    ) -> Self:
        """Return a copy with other labels and edits. `fields` are set on its `LabelSource`."""
        record = replace(self.record.drop_labels(), label_edits=label_edits)
        record = record.with_labels(**{"store": None} | fields)
        image = replace(self, record=record, is_auto_segmented=False, segmentation_settings=None)
        return replace(image.with_base_labels(base), labels_version=self.labels_version + 1)

    def with_edit(self, edit: LabelEdit, edited: LabelIndex) -> Self:
        """Return a copy with `edit` appended. Its result `edited` is stored unless it is tiled."""
        label_index = None if self.label_index is None else edited
        image = self.with_record_fields(label_edits=(*self.record.label_edits, edit))
        highest_label = max(self.highest_label, edit.highest_label)
        return replace(
            image, label_index=label_index, highest_label=highest_label, is_auto_segmented=False
        )

    def build_input(self, mask: Any = None) -> ImageInput:
        """Return the pipeline input, without regions or label edits.

        A study retains the cells outside regions, because the regions may change.
        """
        return self.record.build_input(self.stack, mask)._replace(regions=(), label_edits=())

    def build_labelled_input(self) -> ImageInput:
        image_input = self.build_input(self.cells.labels)
        return image_input._replace(volumes=self.cells.volumes, has_final_labels=True)

    def get_labels_key(self) -> str:
        """Return the key that identifies the unedited labels."""
        return (
            self.base_labels.digest
            if self.base_labels is not None and self.record.labels.mask is None
            else self.record.labels.get_key()
        )

    def find_file_record(self) -> ImageRecord | None:
        """Return a file-backed record of this image, or None if its layer differs from the file."""
        record = self.record
        source = record.source
        if (pixels := source.pixels) is None:
            return record

        def read_file() -> tuple[bool, Spacing | None]:
            with suppress(CellClassError):
                stack = source.read_files(pixels.label_shape)
                is_same = (stack.shape, stack.channel_names) == (pixels.shape, pixels.channel_names)
                is_same = is_same and compute_pixel_digest(stack) == self.pixel_digest
                return is_same, stack.planes[0].spacing
            return False, None

        inputs = pixels, source.get_modification_times()
        is_same, spacing = self.shared_cache.get_or_compute("file", inputs, read_file)
        if not is_same:
            return None
        if pixels.planes[0].spacing != spacing and record.options.pixel_size is None:
            record = record.with_options(pixel_size=pixels.pixel_size)
        return record.with_source(pixels=None)

    def find_duplicate(self, candidates: Iterable[Self]) -> Self | None:
        """Return the image in `candidates` that this one duplicates, to reuse its edits."""
        for candidate in candidates:
            if candidate.record.source.pixels is None:
                channels = set(
                    candidate.record.source.channel_paths or self.stack.planes[0].channels
                )
                has_same_channels = not candidate.record.source.scene and channels == {
                    *self.stack.planes[0].channels
                }
                if has_same_channels and self.record.path.resolve() in map(
                    Path.resolve, candidate.record.source.files
                ):
                    return candidate
            elif (
                candidate.stack.label_shape == self.stack.label_shape
                and candidate.digest == self.digest
            ):
                return candidate
        return None

    def build_label_index(self, mask: Any, recipe: Recipe, *, is_final: bool = False) -> LabelIndex:
        """Convert `mask`, a label image or a binary mask, to a `LabelIndex` for this image.

        If `is_final`, `mask` is our own output: its labels are cells, and a crop's is not inverted.
        """
        if self.record.options.crops:
            image_input = self.build_input(mask)._replace(has_final_labels=is_final)
            analysis = Pipeline(recipe.segmentation_only).analyse_images(image_input)
            return LabelIndex.from_labels(analysis.load_labels())
        image_input = resolve_volumes(self.build_input(mask))
        if image_input.is_3d:
            return LabelIndex.from_labels(image_input.mask, image_input.volumes)
        planes = (
            normalize_mask(plane, crop=False, is_final=is_final)
            for plane in split_label_planes(mask, self.stack)
        )
        return LabelIndex.from_labels(np.stack([as_labels(plane) for plane in planes]))

    def find_cells(self, recipe: Recipe, spec: InputSpec | None, progress: Progress) -> LabelIndex:
        return (
            Pipeline(recipe.segmentation_only, spec)
            .analyse_images(self.build_input(), progress=progress)
            .build_label_index()
        )

    def ensure_labels(self, recipe: Recipe, spec: InputSpec | None = None) -> Self:
        """Return the image with labels: existing, else read from its mask, else segmented."""
        if self.label_index is not None or self.is_large:
            return self
        with prefix_errors(self.name):
            if (mask := self.record.labels.mask) is not None:
                is_final = is_plugin_label_file(mask) and not self.record.options.crops
                label_index = self.build_label_index(read_labels(mask), recipe, is_final=is_final)
                return self.with_base_labels(label_index)
            segmented = self.find_cells(recipe, spec, ignore_progress)
        image = self.with_labels(
            found_by=get_recipe_network_name(recipe, crops=self.record.options.crops)
        )
        return replace(
            image.with_base_labels(segmented),
            is_auto_segmented=not image.has_label_edits,
            segmentation_settings=recipe.segmentation_key,
        )

    def get_analysis(
        self, recipe: Recipe, spec: InputSpec, progress: Progress = ignore_progress
    ) -> Analysis:
        """Return the cached measurements for `spec`, updated incrementally after a label edit."""
        if self.cell_subset is not None:
            return self.cell_subset.chunk.analysis
        record = self.record
        cache_key = ("analysis", spec)
        pipeline = Pipeline(recipe, spec)
        image_settings = (
            self.stack.pixel_size,
            record.options.z_step,
            record.options.crops,
            record.options.positive,
            record.labels.user_columns,
            record.labels.whole_cells,
        )
        settings = recipe.measurement_key, record.source.pixels, image_settings
        previous_inputs, previous = self.cache.get_latest(cache_key)

        def compute_analysis() -> Analysis:
            with prefix_errors(self.name):
                updated = previous_inputs[:1] == (settings,) and self._update_analysis(
                    previous, pipeline
                )
                return updated or pipeline.analyse_images(
                    self.build_labelled_input(), progress=progress
                )

        return self.cache.get_or_compute(cache_key, (settings, self.cells), compute_analysis)

    def _update_analysis(self, previous: Analysis, pipeline: Pipeline) -> Analysis | None:
        previous_labels = previous.planes[0].labels
        labels = self.cells.labels
        previous_measurement = previous.measurement
        # TLBC's intensity category depends on all cells of a plane.
        if len(labels) > 1 or self.record.options.crops or "tlbc" in pipeline.recipe.features:
            return None
        changed_mask = previous_labels != labels[0]
        changed_labels = np.union1d(previous_labels[changed_mask], labels[0][changed_mask])
        preprocessing = previous.planes[0].preprocessing
        radius = np.full(len(self.cells), compute_neighbour_radius(preprocessing, pipeline.recipe))
        if radius.any():  # a changed cell's centroid may lie a box size from the changed pixels
            radius += self.cells.box_sizes.max()
        if "cytoplasm" in pipeline.recipe.features:
            radius += cytoplasm.compute_read_radius(
                self.cells.box_sizes.astype(float), preprocessing.zoom, pipeline.recipe
            )
        if radius.any() and changed_mask.any():
            distances = KDTree(np.argwhere(changed_mask)).query(self.cells.centroids, p=np.inf)[0]
            # The cytoplasm bands and the neighbourhoods of nearby cells change too.
            changed_labels = np.union1d(changed_labels, self.cells.ids[distances <= radius])
        if len(changed_labels) > _MAX_INCREMENTAL_CELL_COUNT:
            return None
        remeasured = pipeline.analyse_images(
            self.build_input(labels)._replace(
                selections={0: CellSelection(changed_labels.tolist())}
            )
        )
        unchanged = previous_measurement.select_rows(
            ~np.isin(previous_measurement.columns["label"], changed_labels)
        )
        joined = Measurement.from_measurements([unchanged, remeasured.measurement]).sort_by_label()
        return Analysis(joined, [remeasured.planes[0]._replace(rows=slice(0, len(joined)))])


@lru_cache(_IMAGE_CACHE_SIZE)
def _read_stack(
    source: ImageSource, options: ImageOptions, labels_shape: Any, modification_times: object
) -> Stack:
    return options.apply_to(source.read_files(labels_shape))

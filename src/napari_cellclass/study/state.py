"""The immutable state of a study, which worker threads can read without a copy."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from napari_cellclass._utils.cache import ResultCache
from napari_cellclass._utils.progress import (
    Progress,
    ignore_progress,
    iter_with_progress,
)
from napari_cellclass.assays.base import Assay, CallOverride, CaseDetails
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.assays.staining import CutOff
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.image.box import Box
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.pipeline import Analysis
from napari_cellclass.pipeline.preprocessing import InputSpec
from napari_cellclass.recipes import Recipe
from napari_cellclass.results.reader_input import Baseline, StoredCount
from napari_cellclass.results.record import RunRecord
from napari_cellclass.results.summaries import ImageSummary
from napari_cellclass.study.image import StudyImage
from napari_cellclass.training.input_spec import infer_input_spec, select_stained_records


class TrainedModel(NamedTuple):
    """A model that was trained on the study's annotations."""

    model: Model
    cache_key: tuple[object, ...]  # equal keys train the same model
    is_validated: bool


class OpenedRun(NamedTuple):
    """The results that a study was opened from, valid for each image until it changes."""

    directory: Path
    model: Model | None
    recipe: Recipe
    user_inputs: Mapping[int, object]  # each image's `user_input`, by key
    summaries: Mapping[str, ImageSummary]  # by stem
    counts: Mapping[str, StoredCount]  # by specimen
    control_specimens: Mapping[str, str]  # "negative" or "positive"
    record: RunRecord  # as last read, for its signatures


@dataclass(frozen=True, eq=False)
class StudyState:
    recipe: Recipe
    images: tuple[StudyImage, ...] = ()
    missing_images: tuple[ImageRecord, ...] = ()  # unreadable, but still saved and listed
    specimen_rule: str | None = None
    specimens_known: bool | None = None  # as a data set or the user has stated it
    pending_settings: Mapping[str, Any] = field(default_factory=dict)  # for the next model

    classes: Mapping[str, str] = field(default_factory=dict)  # name to colour, in class order
    imported_classes: frozenset[str] = frozenset()  # imported from a model or a table column
    call_overrides: Mapping[str, CallOverride] = field(default_factory=dict)
    cases: Mapping[str, CaseDetails] = field(default_factory=dict)  # by specimen
    reader: str = ""
    blind: bool = False

    loaded_model: Model | None = None  # annotations override its output, but never retrain it
    trained_model: TrainedModel | None = None
    counting_model: Model | None = None  # fixes the ranking of centroblast candidates
    control: CutOff | None = None
    positive_control: str = ""

    current_image_key: int = -1
    selected_class: str | None = None  # the class that a click assigns
    viewport_box: Box | None = None  # set if the current image is a slide

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    save_directory: Path | None = None  # where it was last saved
    revision_hashes: tuple[str, ...] = ()  # of this state's saved ancestors
    saved_user_input: object = None
    opened_run: OpenedRun | None = None
    baselines: Mapping[Path, Baseline] = field(default_factory=dict)  # by resolved directory
    cache: ResultCache = field(default_factory=ResultCache)

    def update(self, **fields: Any) -> Self:
        return replace(self, **fields)

    def with_images(self, *images: StudyImage) -> Self:
        """Replace images by key with `images`, ignoring those that have been removed."""
        changed = {image.key: image for image in images}
        return self.update(images=tuple(changed.get(image.key, image) for image in self.images))

    def mark_saved(self) -> Self:
        return self.update(saved_user_input=self.user_input)

    def get_latest_image(self, image: StudyImage) -> StudyImage:
        """Return this state's version of `image`, or `image` if the state does not contain it."""
        return self._images_by_key.get(image.key, image)

    @cached_property
    def _images_by_key(self) -> dict[int, StudyImage]:
        return {image.key: image for image in self.images}

    @cached_property
    def user_input(self) -> tuple[object, ...]:
        """The user's input that a save persists. For equality comparison only."""
        settings = self.recipe, self.loaded_model, self.reader, self.blind, self.specimen_rule
        return (
            settings,
            list(self.classes.items()),
            self.call_overrides,
            self.cases,
            [image.user_input for image in self.images],
        )

    @property
    def has_specimens(self) -> bool:
        """Whether the specimens are known. Ungrouped images may be fields of one slide."""
        if self.specimens_known is not None:
            return self.specimens_known
        is_grouped = len({image.record.specimen for image in self.images}) < len(self.images)
        return is_grouped or bool(self.specimen_rule) or self.recipe.answer == "ana"

    @property
    def current_image(self) -> StudyImage | None:
        return self._images_by_key.get(self.current_image_key)

    @property
    def model(self) -> Model | None:
        return self.loaded_model or (self.trained_model.model if self.trained_model else None)

    @cached_property
    def assay(self) -> Assay:
        return create_assay(self.recipe, self.classes)

    @property
    def results_directory(self) -> Path | None:
        return self.opened_run.directory if self.opened_run else None

    @property
    def annotated_images(self) -> list[StudyImage]:
        return [image for image in self.images if image.record.annotations]

    @property
    def segmented_images(self) -> list[StudyImage]:
        return [image for image in self.images if image.label_index is not None]

    @property
    def annotated_classes(self) -> set[str]:
        return {annotation.name for image in self.images for annotation in image.record.annotations}

    @property
    def has_unsaved_changes(self) -> bool:
        has_edits = bool(self.call_overrides or self.cases) or any(
            image.has_edits for image in self.images
        )
        return has_edits and self.user_input != self.saved_user_input

    @property
    def readers(self) -> list[str]:
        return sorted(
            {annotation.reader for image in self.images for annotation in image.record.annotations}
        )

    @property
    def reader_order(self) -> tuple[str, ...]:
        """Reader names by annotation priority: the current reader, then the latest exporters."""
        exporters = (
            name
            for baseline in reversed(list(self.baselines.values()))
            for name in baseline.readers
        )
        return tuple(dict.fromkeys([self.reader, *exporters]))

    @property
    def loaded_spec(self) -> InputSpec | None:
        return self.loaded_model.input_spec if self.loaded_model else None

    @property
    def pending_recipe(self) -> Recipe:
        """The recipe with `pending_settings` applied, used to train the next model."""
        return (
            self.recipe.with_settings(**self.pending_settings)
            if self.pending_settings
            else self.recipe
        )

    def get_pixel_digests(self, specimen: str) -> tuple[str, ...]:
        images = (image for image in self.images if image.record.specimen == specimen)
        digests = [image.pixel_digest for image in images]
        summaries = self.opened_run.summaries if self.opened_run else {}
        for record in self.missing_images:
            if record.specimen == specimen and record.stem in summaries:
                digests.append(summaries[record.stem].pixels)
        return tuple(sorted(filter(None, digests)))

    def get_active_override(self, specimen: str) -> CallOverride | None:
        """Return the call override of `specimen` if its pixel digests are unchanged."""
        override = self.call_overrides.get(specimen)
        return (
            override if override and override.pixels == self.get_pixel_digests(specimen) else None
        )

    def get_training_spec(self, images: Sequence[StudyImage]) -> InputSpec:
        """Return the loaded model's input spec, or else derive one from `images`."""
        if self.loaded_spec is not None:
            return self.loaded_spec
        records = [image.record for image in images]
        stained = select_stained_records(records, self.recipe)
        inputs = (
            self.recipe,
            [
                (record.options, record.labels.cell_mask, record.labels.whole_cells)
                for record in records
            ],
            [image.label_index is not None and image.label_index.is_3d for image in images],
            [(record.source, record.specimen) for record in stained],
        )
        cache = images[0].shared_cache if len(images) == 1 else self.cache
        return cache.get_or_compute("spec", inputs, lambda: self._compute_spec(images))

    def _compute_spec(self, images: Sequence[StudyImage]) -> InputSpec:
        spec = infer_input_spec([image.record for image in images], self.recipe)
        if any(image.label_index is not None and not image.label_index.is_3d for image in images):
            return spec.model_copy(update={"volumes": False, "z_aspect": None})
        return spec

    def get_analysis(
        self, image: StudyImage, model: Model | None = None, progress: Progress = ignore_progress
    ) -> Analysis:
        """Measure `image` for `model`, or for the next trained model if `model` is None."""
        if image.cell_subset is not None:
            return image.cell_subset.chunk.analysis
        return image.get_analysis(self.recipe, self.get_input_spec(image, model), progress)

    def get_input_spec(self, image: StudyImage, model: Model | None = None) -> InputSpec:
        return (
            model.input_spec if model else self.get_training_spec(self.annotated_images or [image])
        )

    def ensure_labels(
        self, images: Sequence[StudyImage], progress: Progress = ignore_progress
    ) -> list[StudyImage]:
        """Return `images` with labels. If any is annotated, segment with the training spec."""
        is_annotated = any(image.record.annotations for image in images)
        spec = self.get_training_spec(self.annotated_images) if is_annotated else self.loaded_spec
        return [
            image.ensure_labels(self.recipe, spec) for image in iter_with_progress(images, progress)
        ]

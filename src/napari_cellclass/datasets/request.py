"""A data set and its recipe, from the options that the public functions share."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from napari_cellclass._utils.progress import log_warnings
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.datasets.dataset import Dataset, propose_dataset_recipe, read_dataset
from napari_cellclass.datasets.dilutions import infer_dilutions_from_names
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.options import DatasetOptions
from napari_cellclass.datasets.saved_header import (
    find_study_directory,
    read_saved_header,
    validate_saved_table,
)
from napari_cellclass.datasets.table_rows import to_absolute_path
from napari_cellclass.image.stack import StackKind
from napari_cellclass.recipes import Recipe, RecipeLike, get_recipe
from napari_cellclass.segmentation.base import get_recipe_network_name


@dataclass(frozen=True)
class DatasetRequest:
    dataset: Dataset
    recipe: Recipe
    colours: dict[str, str]  # of a saved study's classes

    @classmethod
    def from_sources(
        cls,
        sources: Any,
        recipe: RecipeLike | None,
        *,
        classes: bool,
        crops: bool = False,
        default_stack: StackKind | None = None,
        **options: Any,
    ) -> Self:
        """Read `sources`. Each of `options` is a data set option or a recipe setting."""
        dataset_options, settings = DatasetOptions.split_keywords(options)
        if header := read_saved_header(sources) if classes else None:
            validate_saved_table(sources, header)
        dataset = read_dataset(sources, dataset_options, classes=classes)
        # A batch run returns them with its result.
        log_warnings(dataset.messages if classes else ())
        if not (recipe := recipe or (header.recipe if header else None)):
            recipe = propose_dataset_recipe(dataset.records)
            log_warnings(
                [f"No recipe was given; the first image suggests '{recipe}', which is used."]
            )
        if crops or (header and all(image.crops for image in header.images)):
            records = tuple(record.with_options(crops=True) for record in dataset.records)
            dataset = replace(dataset, records=records)
        resolved_recipe = get_recipe(recipe, **settings)
        warnings: list[str] = []
        directory = find_study_directory(sources) or Path()
        stored = [image.to_record(directory, warnings) for image in header.images] if header else []
        stored_by_path = {to_absolute_path(record.path): record for record in stored}

        def apply_defaults(record: ImageRecord) -> ImageRecord:
            """Add the fields from the saved header, and the defaults that a model implies."""
            if stored_record := stored_by_path.get(record.path):
                record = _add_stored_fields(record, stored_record)
            if default_stack and not (record.options.stack or record.options.z_step):
                record = record.with_options(stack=default_stack)
            if record.labels.mask is None:
                return record.with_labels(
                    found_by=get_recipe_network_name(resolved_recipe, crops=record.options.crops)
                )
            return record

        records = tuple(map(apply_defaults, dataset.records))
        if resolved_recipe.answer == "ana":
            diluted = infer_dilutions_from_names(records, regroup=dataset.can_regroup)
            records = _merge_pattern_synonyms(diluted, create_assay(resolved_recipe))
        dataset = replace(dataset, records=records)
        log_warnings(warnings)
        return cls(dataset, resolved_recipe, header.classes if header else {})


def _add_stored_fields(record: ImageRecord, stored: ImageRecord) -> ImageRecord:
    return (
        replace(record, regions=record.regions or stored.regions, label_edits=stored.label_edits)
        .with_options(
            stack=record.options.stack or (None if record.options.z_step else stored.options.stack),
            default_pixel_size=record.options.default_pixel_size
            or stored.options.default_pixel_size,
            channel_names=record.options.channel_names or stored.options.channel_names,
        )
        .with_labels(
            applied_edit_count=stored.labels.applied_edit_count,
            found_by=stored.labels.found_by,
            user_columns=stored.labels.user_columns,
        )
    )


def _merge_pattern_synonyms(records: list[ImageRecord], assay: Assay) -> tuple[ImageRecord, ...]:
    name_counts = Counter(
        annotation.name for record in records for annotation in record.annotations
    )
    canonical_names = {
        assay.normalize_class_name(name): name
        for name in sorted(name_counts, key=lambda name: (name_counts[name], name))
    }
    if len(canonical_names) == len(name_counts):
        return tuple(records)
    return tuple(
        replace(
            record,
            annotations=tuple(
                annotation._replace(
                    name=canonical_names[assay.normalize_class_name(annotation.name)]
                )
                for annotation in record.annotations
            ),
        )
        for record in records
    )

"""Export: a batch run on the cells of a study, once its reader input is merged."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.batch.executor import TaskExecutor
from napari_cellclass.batch.job import BatchConfig
from napari_cellclass.batch.run import Run, RunInput, lock_directory, produce_results
from napari_cellclass.datasets.dataset import Dataset
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.image_reader import IMAGE_SUFFIXES
from napari_cellclass.models.model import Model
from napari_cellclass.results.cell_source import CellSource, MemorySource
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.published_run import PublishedRun
from napari_cellclass.results.reader_input import Baseline
from napari_cellclass.results.table_formats import validate_table_format
from napari_cellclass.study.classes import add_classes
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.input_merge import InputMerger, apply_published_calls, merge_records
from napari_cellclass.study.prediction import get_predictions
from napari_cellclass.study.state import StudyState


class ExportResult(NamedTuple):
    run: Run
    state: StudyState  # the exported state, merged with other readers' input
    published: dict[int, ImageRecord]  # by image key
    baseline: Baseline


def export_results(
    state: StudyState,
    model: Model,
    path: PathLike,
    progress: Progress = ignore_progress,
    *,
    all_features: bool = False,
    table_format: str | None = None,
) -> ExportResult:
    """Write results for all segmented images to `path`, retaining images added by other runs."""
    directory = ResultDirectory(path)
    images = [image for image in state.images if _has_cells(state, image)]
    if not images and not state.missing_images:
        raise CellClassError("No image has cells to export. Press Find cells first.")
    records = _assign_output_names([*map(_build_export_record, images), *state.missing_images])
    if table_format is None:
        manifest = directory.find_manifest()
        table_format = manifest.table_format if manifest else "csv"
    validate_table_format(table_format)
    job = BatchConfig(
        "predict",
        state.recipe,
        directory,
        model,
        all(record.options.crops for record in records),
        None,
        all_features,
        table_format,
    )
    with lock_directory(job, RunInput(Dataset(tuple(records), state.has_specimens))):
        # An emptied directory has no baseline: its missing input must not merge as deletions.
        base = state.baselines.get(directory.path.resolve()) if directory.has_results else None
        added_records = _list_added_images(directory, base, records)
        manifest = directory.find_manifest()
        if (
            base
            and manifest
            and manifest.control
            and PublishedRun.from_directory(directory.path, model)
        ):
            # A later run of this model may have been given other control wells.
            state = state.update(
                control=manifest.control, positive_control=manifest.positive_control
            )
        merge = InputMerger(state, model, directory, base or Baseline())
        records, reader_input = merge.merge_images(records, images)
        state = merge.state
        images = [state.get_latest_image(image) for image in images]
        run_input = RunInput(
            Dataset(
                (*records, *added_records), state.has_specimens, specimen_rule=state.specimen_rule
            ),
            state.control,
            state.positive_control,
            state.opened_run.control_specimens if state.opened_run else {},
            sources={
                record.stem: partial(_get_classified_source, state, image, model, all_features)
                for image, record in zip(images, records, strict=False)
                if image.label_index is not None
            },
            previous_runs=[
                previous
                for path in {directory.path, state.results_directory}
                if (previous := PublishedRun.from_directory(path, model))
            ],
            set_calls=merge.merge_calls,
        )
        run = produce_results(job, run_input, reader_input, TaskExecutor(), progress)
        published = {
            record.stem: record for record in directory.read_records(directory.read_manifest(), [])
        }
    baseline = Baseline(
        regions={record.stem: record.regions for record in records},
        entries=merge.entries,
        calls=merge.calls,
        cases=dict(state.cases),
        readers=reader_input.readers,
    )
    published_by_key = {
        image.key: published[record.stem] for image, record in zip(images, records, strict=False)
    }
    return ExportResult(
        replace(run, notes=tuple(dict.fromkeys([*run.notes, *merge.warnings]))),
        state,
        published_by_key,
        baseline,
    )


def apply_export(current: StudyState, exported: StudyState, result: ExportResult) -> StudyState:
    """Apply the merged input and cell stores of `result`, an export of `exported`, to `current`."""
    images = []
    for merged in (image for image in result.state.images if image.key in result.published):
        image = current.get_latest_image(merged)
        published = result.published[merged.key]
        record = merge_records(
            exported.get_latest_image(merged).record, image.record, merged.record
        )
        record = record.with_labels(store=published.labels.store)
        if record.labels.mask == published.labels.mask and image.base_labels is None:
            # The export has overwritten the mask file.
            record = record.with_labels(
                applied_edit_count=published.labels.applied_edit_count,
                masked_within=published.labels.masked_within,
            )
        images.append(image if record == image.record else image.with_record(record))
    current = current.update(
        control=result.state.control, positive_control=result.state.positive_control
    )
    current = add_classes(
        current.with_images(*images), result.state.classes.keys() - exported.classes.keys()
    )
    return apply_published_calls(current, exported, result.run.folder, result.baseline)


def _has_cells(state: StudyState, image: StudyImage) -> bool:
    is_published = state.opened_run is not None and image.key in state.opened_run.user_inputs
    return image.label_index is not None or image.shows_cells or image.has_edits or is_published


def _build_export_record(image: StudyImage) -> ImageRecord:
    """Return a record from which a batch run reproduces the cells of `image`."""
    record = image.record
    if (
        record.labels.mask is not None
        and image.base_labels is None
        and not record.labels.mask.exists()
    ):
        record = record.drop_labels()
    if image.base_labels is not None and record.labels.mask is None:
        record = record.with_labels(labels_key=image.get_labels_key())
    if record.options.crops and image.label_index is not None:
        # Crops are measured together, from their label array.
        labels = image.label_index.labels
        record = record.with_labels(
            array=labels.reshape(image.stack.label_shape),
            applied_edit_count=len(record.label_edits),
        )
    if record.source.pixels is not None and (file_record := image.find_file_record()) is not None:
        # The results need this pixel size to be reopened from the file.
        record = record.with_options(pixel_size=file_record.options.pixel_size)
    return record


def _get_classified_source(
    state: StudyState, image: StudyImage, model: Model, all_features: bool
) -> CellSource:
    analysis = state.get_analysis(image, model)
    measurement = analysis.measurement.with_classes(
        get_predictions(state, image, model), all_features=all_features
    )
    return MemorySource(image.stack, replace(analysis, measurement=measurement))


def _list_added_images(
    directory: ResultDirectory, baseline: Baseline | None, records: list[ImageRecord]
) -> list[ImageRecord]:
    """Return the images that were published to `directory` after `baseline` was taken."""
    if baseline is None or (manifest := directory.find_manifest()) is None:
        return []
    known = {*baseline.regions, *(record.stem for record in records)}
    return [record for record in directory.read_records(manifest, []) if record.stem not in known]


def _assign_output_names(records: list[ImageRecord]) -> list[ImageRecord]:
    """Assign unique file stems. A crop copied from a listed slide becomes a separate specimen."""
    slide_specimens = {record.specimen for record in records if record.region is None}
    stems = [record.stem or _make_stem(record.name) for record in records]
    stem_counts = Counter(stem.casefold() for stem in stems)
    named_records = []
    for record, stem in zip(records, stems, strict=True):
        if stem_counts[stem.casefold()] > 1:
            stem = _make_stem(record.name, keeps_suffix=True)
        specimen = (
            record.name if record.region and record.specimen in slide_specimens else record.specimen
        )
        named_records.append(replace(record, stem=stem, specimen=specimen))
    return named_records


def _make_stem(name: str, *, keeps_suffix: bool = False) -> str:
    """Sanitize the image `name`, which may be any layer name, into a file stem."""
    components = (
        re.sub(r'[<>:"\\|?*\x00-\x1f]', "_", component).strip(". ") for component in name.split("/")
    )
    name = "/".join(component for component in components if component) or "image"
    has_suffix = name.lower().endswith(IMAGE_SUFFIXES)
    return name.rpartition(".")[0] if has_suffix and not keeps_suffix else name

"""A run over many images. It resumes, skips bad files, and publishes its results when complete.

The results are a function of the images, the model and the directory's reader input.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import batched
from pathlib import Path

import pandas as pd

from napari_cellclass._utils.palette import assign_colours
from napari_cellclass._utils.parallel import limit_threads, map_threads
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.assays.class_names import NEGATIVE, POSITIVE
from napari_cellclass.assays.staining import CutOff
from napari_cellclass.batch.controls import measure_controls
from napari_cellclass.batch.executor import TaskExecutor
from napari_cellclass.batch.job import BatchConfig, BatchTask
from napari_cellclass.batch.run_settings import resolve_settings
from napari_cellclass.batch.tasks import run_task
from napari_cellclass.batch.tiled_task import run_tiled_task
from napari_cellclass.datasets.crop_detection import validate_crop_option
from napari_cellclass.datasets.dataset import Dataset
from napari_cellclass.datasets.file_report import FILES_TABLE, describe_files
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.stage_positions import validate_stage_positions
from napari_cellclass.datasets.wells import assign_wells
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.io.table_writer import write_csv
from napari_cellclass.pipeline.user_columns import COLLISION_SUFFIX, KEY_COLUMNS
from napari_cellclass.results.call_overrides import describe_stale_call
from napari_cellclass.results.cell_source import CellSource
from napari_cellclass.results.directory import list_outputs
from napari_cellclass.results.manifest import Manifest
from napari_cellclass.results.output_tree import join_rows
from napari_cellclass.results.published_run import PublishedRun
from napari_cellclass.results.reader_input import ReaderInput
from napari_cellclass.results.summaries import ImageSummary
from napari_cellclass.results.table_formats import convert_cell_table
from napari_cellclass.results.tables import SpecimenTables

_CROPS_PER_TASK = 128
_MIN_CROPS_FOR_PROCESSES, _MIN_FIELDS_FOR_PROCESSES = 1200, 32  # a process takes seconds to start


@dataclass(frozen=True)
class Run:
    """Summary of a finished run. `specimens` is specimens.csv, if cells were classified."""

    folder: Path
    images: int
    reused: int
    cells: int
    errors: tuple[str, ...]
    notes: tuple[str, ...]
    readings: tuple[str, ...]
    specimens: pd.DataFrame | None


@dataclass(frozen=True)
class RunInput:
    """The images of a run, with what the command or a study already knows of them."""

    dataset: Dataset
    control: CutOff | None = None
    positive_control: str = ""
    control_specimens: Mapping[str, str] = field(default_factory=dict)  # the kind, by specimen
    sources: Mapping[str, Callable[[], CellSource]] = field(default_factory=dict)  # by stem
    previous_runs: Sequence[PublishedRun] = ()  # from which unchanged or missing images are copied
    # Set by an export, in which case cells.csv gets the column `source`.
    set_calls: Callable[[SpecimenTables], None] | None = None

    @property
    def input_paths(self) -> list[Path]:
        """The files that no output may replace."""
        masks = (
            record.labels.mask
            for record in self.dataset.records
            if record.labels.mask and not record.labels.labels_key
        )
        return [*self.dataset.tables, *masks]


def run_dataset(
    config: BatchConfig,
    dataset: Dataset,
    executor: TaskExecutor,
    controls: tuple[str | None, str | None],
    progress: Progress = ignore_progress,
) -> Run:
    """Run a job on files. `controls` names the negative and the positive control."""
    validate_crop_option(dataset.records, config.recipe.cell_size)
    validate_stage_positions(dataset.records)
    min_count = _MIN_CROPS_FOR_PROCESSES if config.crops else _MIN_FIELDS_FOR_PROCESSES
    has_many_images = len(dataset.records) >= min_count
    context = (
        executor.start_processes(run_task.__module__) if has_many_images else nullcontext(executor)
    )
    with limit_threads(executor.worker_count), context as executor:
        config, messages = resolve_settings(config, dataset.records)
        run_input = RunInput(
            dataset,
            *measure_controls(config, dataset.records, *controls),
            _find_control_specimens(dataset.records, controls),
        )
        if config.directory.has_results:
            _require_usable_image(config, dataset.records)
        with lock_directory(config, run_input):
            if (manifest := config.directory.find_manifest()) is not None:
                run_input = replace(
                    run_input,
                    dataset=_protect_edited_labels(dataset, manifest),
                    previous_runs=[PublishedRun(config.directory, manifest)],
                )
            run = produce_results(
                config, run_input, config.directory.read_reader_input(), executor, progress
            )
    return replace(run, notes=(*dataset.messages, *messages, *run.notes))


def _protect_edited_labels(dataset: Dataset, manifest: Manifest) -> Dataset:
    """Mark the images whose edits are only in label files. Raise if one would be segmented."""
    edited_stems = {image.stem for image in manifest.images if image.edited}
    records = []
    for record in dataset.records:
        if record.stem in edited_stems and record.labels.mask is None:
            raise CellClassError(
                f"labels/{record.stem}.tif has edited outlines, which a new segmentation would "
                "replace. Give --masks with that directory, or choose another output folder."
            )
        records.append(record.with_labels(edited=True) if record.stem in edited_stems else record)
    return replace(dataset, records=tuple(records))


def _find_control_specimens(
    records: Sequence[ImageRecord], controls: tuple[str | None, str | None]
) -> dict[str, str]:
    """Return the kind of control by specimen, for the controls that are among `records`."""
    return {
        record.specimen: kind
        for kind, control in zip((NEGATIVE, POSITIVE), controls, strict=True)
        for record in records
        if control
        and (
            control in (record.specimen, record.stem)
            or record.path.is_relative_to(Path(control).absolute())
        )
    }


@contextmanager
def lock_directory(config: BatchConfig, run_input: RunInput) -> Iterator[None]:
    """Validate the outputs, then lock the directory. A rejected run leaves no lock file."""
    config.directory.validate_outputs(_list_outputs(config, run_input), run_input.input_paths)
    with config.directory.lock():
        config.directory.read_reader_input().record.reject_if_signed()
        yield


def produce_results(
    config: BatchConfig,
    run_input: RunInput,
    reader_input: ReaderInput,
    executor: TaskExecutor,
    progress: Progress,
) -> Run:
    """Stage the tasks that the directory lacks, and publish the run. The caller holds the lock."""
    directory = config.directory
    dataset = run_input.dataset
    directory.register_outputs(_list_outputs(config, run_input), run_input.input_paths)
    if not any(record.position for record in dataset.records):  # layers, or an earlier release
        dataset = replace(dataset, records=tuple(assign_wells(dataset.records)))
    entries, warnings = directory.match_entries(reader_input, dataset.records)
    records = [
        entries[record.stem].apply_to(record) if record.stem in entries else record
        for record in dataset.records
    ]
    config = replace(
        config, readers=reader_input.readers, colours=_assign_colours(config, records, reader_input)
    )
    tasks, computed_count = _run_tasks(config, records, run_input, executor, progress)
    manifest = Manifest(
        step=config.mode,
        recipe=config.recipe,
        crops=config.crops,
        tasks=[task.name for task in tasks],
        images=[directory.describe_record(record) for record in records],
        day=date.today(),
        reader=next(filter(None, reader_input.readers), ""),
        control=run_input.control,
        positive_control=run_input.positive_control,
        specimen_rule=dataset.specimen_rule,
        control_specimens=dict(run_input.control_specimens),
        table_format=config.table_format,
    )
    trees = {task: directory.locate_task(task) for task in manifest.tasks}
    staged = directory.stage_tables()
    summaries = [summary for task, tree in trees.items() for summary in tree.iter_summaries([task])]
    part_paths = [tree.get_rows_path(task) for task, tree in trees.items()]
    join_rows(staged.path / "cells.csv", part_paths, with_source=run_input.set_calls is not None)
    convert_cell_table(
        staged.path / "cells.csv", config.table_format, *_list_user_columns(records, config)
    )
    if dataset.files and (
        any(describe_files(dataset.files)) or (directory.path / FILES_TABLE).exists()
    ):
        directory.validate_outputs([FILES_TABLE], dataset.tables)
        write_csv(staged.path / FILES_TABLE, pd.DataFrame(dataset.files))
    for image, record in zip(manifest.images, records, strict=True):
        image.write_attachments(record, staged.path)
    specimens = None
    if config.model is not None:
        config.model.save(staged.model_path)
        tables = SpecimenTables(directory, manifest, config.model, reader_input, trees)
        if run_input.set_calls is not None:
            run_input.set_calls(tables)
        specimens = tables.write_tables(staged)
        reader_input = tables.get_reader_input()
        warnings += map(describe_stale_call, tables.overrides.stale)
    directory.write_reader_input(reader_input)
    directory.publish_run(staged, manifest, summaries, run_input.input_paths)
    return _summarize_run(config, summaries, len(records) - computed_count, warnings, specimens)


def _list_outputs(config: BatchConfig, run_input: RunInput) -> list[str]:
    stems = [] if config.crops else [record.stem for record in run_input.dataset.records]
    return [*list_outputs(config.mode, stems), f"cells.{config.table_format}"]


def _list_user_columns(
    records: Sequence[ImageRecord], config: BatchConfig
) -> tuple[set[str], set[str]]:
    """Return the user's columns that hold text, and those that are not features of the recipe."""
    text_names, names = set(), set()
    for record in records:
        text_names |= {name for name, value in record.well_columns if isinstance(value, str)}
        if (columns := record.labels.user_columns) is not None:
            names |= {*columns.table} - {*config.recipe.columns, *KEY_COLUMNS}
            text_names |= {*columns.table} - {*columns.numeric_names, *KEY_COLUMNS}
    return text_names, names | {name + COLLISION_SUFFIX for name in names}


def _assign_colours(
    config: BatchConfig, records: Sequence[ImageRecord], reader_input: ReaderInput
) -> dict[str, str]:
    model_colours = config.model.colours if config.model else {}
    annotated = sorted({annotation.name for record in records for annotation in record.annotations})
    return assign_colours(
        dict.fromkeys([*model_colours, *annotated]), reader_input.colours | model_colours
    )


def _run_tasks(
    config: BatchConfig,
    records: Sequence[ImageRecord],
    run_input: RunInput,
    executor: TaskExecutor,
    progress: Progress,
) -> tuple[list[BatchTask], int]:
    """Bring each task up to date. Return the tasks, and the number of images that were analysed."""
    keys = dict(map_threads(lambda record: (record.stem, config.compute_key(record)), records))
    tasks = []
    pending = []
    for group in batched(records, _CROPS_PER_TASK if config.crops else 1, strict=False):
        task = BatchTask(group, {record.stem: keys[record.stem] for record in group})
        if _is_finished(config, task):
            tasks.append(task)
            continue
        for source_task, members in _group_by_source_task(task, run_input).items():
            subtask = BatchTask(members, task.keys, run_input.sources.get(members[0].stem))
            tasks.append(subtask)
            if source_task is None:
                pending.append(subtask)
            else:
                source_task[0].copy_images(members, config.directory, subtask.name)
    for task, is_finished in zip(
        pending, executor.map(partial(run_task, config), pending, progress), strict=True
    ):
        if not is_finished:
            run_tiled_task(config, task, executor, progress)
    return tasks, sum(len(task.records) for task in pending)


def _is_finished(config: BatchConfig, task: BatchTask) -> bool:
    tree = config.directory.locate_task(task.name)
    summaries = tree.read_summaries(task.name) if tree.get_rows_path(task.name).is_file() else None
    return summaries is not None and all(
        summary.key == task.keys[summary.stem]
        and config.directory.has_outputs(summary, tree, with_geojson=config.writes_geojson)
        for summary in summaries
    )


def _group_by_source_task(
    task: BatchTask, run_input: RunInput
) -> dict[tuple[PublishedRun, str] | None, list[ImageRecord]]:
    """Group a task's images by the published run and task that has their results, if any does."""
    groups = defaultdict(list)
    for record in task.records:
        is_export = run_input.set_calls is not None  # which keeps the rows of a missing image
        is_missing = is_export and record.source.pixels is None and not record.path.exists()
        key = None if is_missing else task.keys[record.stem]
        source_tasks = (
            (run, name) for run in run_input.previous_runs if (name := run.find_task(record, key))
        )
        groups[next(source_tasks, None)].append(record)
    return groups


def _summarize_run(
    config: BatchConfig,
    summaries: Sequence[ImageSummary],
    reused_count: int,
    warnings: list[str],
    specimens: pd.DataFrame | None,
) -> Run:
    errors = tuple(summary.error for summary in summaries if summary.error)
    image_count = len(summaries) - len(errors)
    cell_count = sum(summary.cells for summary in summaries)
    warnings = [*(warning for summary in summaries for warning in summary.notes), *warnings]
    if image_count and not cell_count:
        warnings.append(
            f"No cells were found. Does the recipe {config.recipe.name} suit the images?"
        )
        if config.recipe.segmenter == "fluorescence":
            warnings[-1] += " If the stain marks membranes, use --segmenter membranes."
    input_descriptions = tuple(
        dict.fromkeys(summary.reading for summary in summaries if summary.reading)
    )
    unique_warnings = tuple(dict.fromkeys(warnings))
    return Run(
        config.directory.path,
        image_count,
        reused_count,
        cell_count,
        errors,
        unique_warnings,
        input_descriptions,
        specimens,
    )


def _require_usable_image(config: BatchConfig, records: Sequence[ImageRecord]) -> None:
    """Raise if all `records` fail, so that a mistyped option cannot replace existing results."""
    errors = []
    for record in records:
        try:
            with prefix_errors(record.name):
                next(config.pipeline.prepare_planes(record.read_input()))
            return
        except CellClassError as error:
            errors.append(error)
    raise CellClassError(f"No image can be analysed, so nothing was changed. {errors[0]}")

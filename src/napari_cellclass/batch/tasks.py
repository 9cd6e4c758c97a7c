"""One task of a run, from its images' files to its staged results."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pandas as pd

from napari_cellclass.assays.cell_classes import PREDICTED
from napari_cellclass.batch.job import BatchConfig, BatchTask
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.io.filesystem import WriteError, sanitize_surrogates
from napari_cellclass.io.table_writer import write_csv
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.repeated_planes import validate_separate_planes
from napari_cellclass.results.cell_source import MemorySource
from napari_cellclass.results.summaries import ImageSummary

_LOG = logging.getLogger("napari_cellclass")


@contextmanager
def record_failure(record: ImageRecord, summaries: list[ImageSummary]) -> Iterator[None]:
    """Append any failure of `record` to `summaries`, so that the other images still finish."""
    try:
        with prefix_errors(record.name):
            yield
    except WriteError:
        raise
    except CellClassError as error:
        summaries.append(ImageSummary.from_error(record, sanitize_surrogates(str(error))))
    except MemoryError:
        summaries.append(ImageSummary.from_error(record, f"{record.name} does not fit in memory."))
    except Exception as error:
        # The exception message may contain paths, so it goes only to the log.
        _LOG.exception("%s could not be analysed.", record.name)
        cause = f"an unexpected {type(error).__name__}. Please report it"
        summaries.append(
            ImageSummary.from_error(record, f"{record.name} could not be analysed: {cause}.")
        )


def run_task(config: BatchConfig, task: BatchTask) -> bool:
    """Run a task and stage its results. Return False, having done nothing, if it needs tiles."""
    if config.crops:
        finish_task(config, task, _run_crops(config, task))
        return True
    (record,) = task.records
    summaries = list[ImageSummary]()
    with record_failure(record, summaries):
        if task.get_source is not None and not record.regions_fault:
            source = task.get_source()
            if source.stack.is_kind_unknown:
                validate_separate_planes(ImageInput(source.stack))
        else:
            image = validate_separate_planes(record.read_input())
            if config.pipeline.get_tile_size(image):
                return False
            source = MemorySource(image.stack, config.pipeline.analyse_images(image))
        summaries.append(config.create_writer(task.name).write_image(record, source))
    finish_task(config, task, summaries)
    return True


def finish_task(config: BatchConfig, task: BatchTask, summaries: list[ImageSummary]) -> None:
    """Stage the summaries, which mark the task as finished."""
    tree = config.directory.get_staged_tree(task.name)
    if all(summary.error for summary in summaries):
        shutil.rmtree(tree.path, ignore_errors=True)  # whatever was written before the failure
        write_csv(tree.get_rows_path(task.name), [])
    for summary in summaries:
        summary.key = task.keys[summary.stem]
    tree.write_summaries(task.name, summaries)


def _run_crops(config: BatchConfig, task: BatchTask) -> list[ImageSummary]:
    writer = config.create_writer(task.name)
    summaries = list[ImageSummary]()
    images = []
    tables = []
    for record in task.records:
        with record_failure(record, summaries):
            images.append((record, record.read_input()))

    def write_batch(group: Sequence[tuple[ImageRecord, ImageInput]]) -> None:
        analysis = config.pipeline.analyse_images(*(image for _, image in group))
        written, table = writer.write_crops(
            [(record, image.stack) for record, image in group], analysis
        )
        summaries.extend(written)
        tables.append(table)

    if len(images) > 1:
        try:
            write_batch(images)
        except CellClassError, MemoryError:
            pass  # it is raised again below, where only the failing image is skipped
        except Exception:
            _LOG.exception("A batch of crops failed, and is retried one crop at a time.")
    if not tables:
        for record, image in images:
            with record_failure(record, summaries):
                write_batch([(record, image)])
    if tables:
        rows = pd.concat(tables)
        write_csv(writer.tree.get_rows_path(task.name), rows.fillna({"source": PREDICTED}))
    return summaries

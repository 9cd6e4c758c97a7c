"""The task of an image that is analysed in tiles, which together are its cell store."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.batch.executor import TaskExecutor
from napari_cellclass.batch.job import BatchConfig, BatchTask
from napari_cellclass.batch.tasks import finish_task, record_failure
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.tiles import Tiler
from napari_cellclass.results.cell_source import StoredSource
from napari_cellclass.results.cell_store import CellStore, SlideTile, StoreIndex
from napari_cellclass.results.overview import Densities
from napari_cellclass.results.report_images import read_overview
from napari_cellclass.results.summaries import ImageSummary


class _TileTask(NamedTuple):
    plane: int
    core: Box
    path: Path


def run_tiled_task(
    config: BatchConfig, task: BatchTask, executor: TaskExecutor, progress: Progress
) -> None:
    """Run a task and stage its results. The tiles of an interrupted attempt are kept."""
    (record,) = task.records
    summaries = list[ImageSummary]()
    directory = config.directory.get_staged_tree(task.name).get_store_path(record.stem)
    tilers: list[Tiler] = []
    with record_failure(record, summaries):
        image = record.read_input()
        store = _find_store(config, record)
        if store is None:
            tile_size = config.pipeline.get_tile_size(image) or 0
            tilers = [
                Tiler.from_plane(prepared_plane, config.pipeline.recipe, tile_size)
                for prepared_plane in config.pipeline.prepare_planes(image)
            ]
    tiles = [
        _TileTask(plane, tile_box, directory / CellStore.get_tile_name(plane, tile_box))
        for plane, tiler in enumerate(tilers)
        for tile_box in tiler.list_tile_boxes()
    ]
    # Outside `record_failure`: a cancelled run or a lost cluster is not an error of this image.
    pending = [tile for tile in tiles if not tile.path.exists()]
    executor = replace(executor, delegates=None)  # a process would prepare the plane for each tile
    for failures in executor.map(partial(_run_tile, config, record, tilers), pending, progress):
        summaries = summaries or failures
    if not summaries:
        with record_failure(record, summaries):
            if store is None:
                store = _create_store(config, record, image, tilers, tiles)
            else:
                store = _update_store(config, record, image, store, directory)
            summary = config.create_writer(task.name).write_image(
                record, StoredSource(image, config.pipeline, store)
            )
            summaries.append(summary.model_copy(update={"has_store": config.model is not None}))
    if config.model is None:
        shutil.rmtree(directory, ignore_errors=True)
    finish_task(config, task, summaries)


def _find_store(config: BatchConfig, record: ImageRecord) -> CellStore | None:
    """Return a valid store for `record`: its attached one, or one published for its inputs."""
    store = CellStore.open(record.labels.store or config.directory.get_store_path(record.stem))
    if store is None or config.model is None or store.index.all_features != config.all_features:
        return None
    if record.labels.store is None and store.index.input_key != config.compute_input_key(record):
        return None
    return store if store.index.is_valid_for(record, config.model.digest, config.recipe) else None


def _run_tile(
    config: BatchConfig, record: ImageRecord, tilers: Sequence[Tiler], task: _TileTask
) -> list[ImageSummary]:
    failures: list[ImageSummary] = []
    with record_failure(record, failures):
        tiler = tilers[task.plane]
        tile = config.pipeline.analyse_tile(tiler, task.core)
        SlideTile.from_tile(tile, task.core, tiler.source).save(task.path)
    return failures


def _create_store(
    config: BatchConfig,
    record: ImageRecord,
    image: ImageInput,
    tilers: Sequence[Tiler],
    tiles: Sequence[_TileTask],
) -> CellStore:
    index = StoreIndex(
        shape=image.stack.plane_shape,
        side=tilers[0].tile_size,
        first_ids=dict.fromkeys(tile.path.name for tile in tiles),
        regions=record.regions or record.labels.masked_within,
        model=config.model.digest if config.model else "",
        recipe=config.recipe,
        pixel_size=record.options.pixel_size,
        default_pixel_size=record.options.default_pixel_size,
        labels_key=record.labels.get_key(),
        label_edits=record.label_edits,
        all_features=config.all_features,
        input_key=config.compute_input_key(record),
    )
    store = CellStore(tiles[0].path.parent, index)
    if not any(tiler.preserves_ids for tiler in tilers):
        _assign_first_labels(store, len(tilers))
    if config.model is None:
        return store
    store.save_overview(*read_overview(record, image.stack))
    return _save_index(store, config.model.classes)


def _update_store(
    config: BatchConfig, record: ImageRecord, image: ImageInput, store: CellStore, directory: Path
) -> CellStore:
    """Return `store` if it is published and up to date, or else an edited copy in `directory`."""
    edits = record.label_edits[len(store.index.label_edits) :]
    published = config.directory.get_store_path(record.stem)
    if not edits and published.exists() and published.samefile(store.directory):
        return store
    source = StoredSource(image, config.pipeline, store).with_edits(record.label_edits)
    copy = store.copy_to(directory)
    if not edits or config.model is None:
        return copy
    tile_boxes = [
        tile_box for tile_box in source.list_tile_boxes() if source.is_edited(tile_box, edits)
    ]
    plane_count = len(image.stack.planes)
    for plane in range(plane_count):
        for tile_box, tile in zip(
            tile_boxes, source.read_tiles(plane, tile_boxes, ignore_progress), strict=True
        ):
            tile.save(directory / CellStore.get_tile_name(plane, tile_box))
    changes = {"label_edits": record.label_edits, "first_ids": dict(store.index.first_ids)}
    copy = replace(copy, index=store.index.model_copy(update=changes))
    if not store.index.keeps_labels:
        _assign_first_labels(copy, plane_count)
    return _save_index(copy, config.model.classes)


def _assign_first_labels(store: CellStore, plane_count: int) -> None:
    """Set the first label of each tile, so that labels are sequential across a plane."""
    for plane in range(plane_count):
        tile_labels = store.create_joiner(plane, keeps_ids=False).ids
        for tile_box, labels in zip(store.list_tile_boxes(plane), tile_labels, strict=True):
            first_label = int(labels[0]) if len(labels) else 1
            store.index.first_ids[store.get_tile_name(plane, tile_box)] = first_label


def _save_index(store: CellStore, classes: Sequence[str]) -> CellStore:
    tables = (
        store.read_tile(0, tile_box).measurement.cells for tile_box in store.list_tile_boxes(0)
    )
    densities = Densities.from_tables(tables, classes, store.index.shape)
    store.save_index(densities)
    return replace(store, index=store.index.model_copy(update={"bin_side": densities.bin_size}))

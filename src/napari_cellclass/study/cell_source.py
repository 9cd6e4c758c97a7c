"""Selection of an image's `CellSource`, and loading of the required cells of a slide."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.results.cell_source import (
    MAX_LIVE_TILES,
    CellSource,
    MemorySource,
    OnDemandSource,
    StoredSource,
    sort_by_distance,
)
from napari_cellclass.results.cell_store import CellStore
from napari_cellclass.study.image import SlideCellSubset, StudyImage
from napari_cellclass.study.state import StudyState

_MAX_REVIEW_TILES = 9  # limits the tiles in view that are loaded for review


def get_cell_source(
    state: StudyState, image: StudyImage, model: Model | None, progress: Progress = ignore_progress
) -> CellSource:
    """Return the fastest source of `model`'s classes, or of training features if it is None."""
    if not image.is_large:
        analysis = state.get_analysis(image, model, progress)
        return image.cache.get_or_compute(
            "source", (analysis,), lambda: MemorySource(image.stack, analysis)
        )
    if len(image.stack.planes) > 1:
        raise CellClassError(
            f"{image.name} is a stack of large images. Save it as a TIFF, and use Run on folder."
        )
    cache = image.shared_cache
    if model is not None and (store := find_store(state, image, model)) is not None:
        create_source = partial(
            StoredSource, image.build_input(), model.create_pipeline(state.recipe), store
        )
        stored_source = cache.get_or_compute("stored source", (store, model), create_source)
        edits = image.record.label_edits
        return cache.get_or_compute(
            "edited stored source", (stored_source, edits), lambda: stored_source.with_edits(edits)
        )
    return _get_on_demand_source(state, image, model)


def find_store(state: StudyState, image: StudyImage, model: Model | None) -> CellStore | None:
    """Return a slide's cell store if it is valid for `model`, the recipe and the image record."""
    if model is None or (store := CellStore.open(image.record.labels.store)) is None:
        return None

    def is_valid() -> bool:
        record = image.find_file_record() or image.record  # as an export describes a layer
        return store.index.is_valid_for(record, model.digest, state.recipe)

    inputs = store, image.record, model, state.recipe
    return store if image.shared_cache.get_or_compute("store is valid", inputs, is_valid) else None


def _get_on_demand_source(
    state: StudyState, image: StudyImage, model: Model | None
) -> OnDemandSource:
    record = image.record
    recipe = state.recipe
    spec = state.get_input_spec(image, model)
    label_inputs = (
        record.labels.mask,
        id(record.labels.array),
        record.labels.applied_edit_count,
        record.labels.user_columns,
    )
    inputs = (
        recipe.segmentation_key,
        recipe.measurement_key,
        record.source.pixels,
        image.stack.pixel_size,
        label_inputs,
    )
    cache_key = ("on-demand source", spec)
    cache = image.shared_cache
    previous_inputs, previous_source = cache.get_latest(cache_key)

    def create_source() -> OnDemandSource:
        source: OnDemandSource = previous_source
        if previous_inputs[:1] != (inputs,):
            with prefix_errors(image.name):
                source = OnDemandSource(
                    image.build_input(record.labels.read_mask()), Pipeline(recipe, spec)
                )
        return source.with_edits(record.pending_edits)

    return cache.get_or_compute(cache_key, (inputs, record.pending_edits), create_source)


def select_cells(
    image: StudyImage,
    source: CellSource,
    tile_boxes: Sequence[Box],
    cache_key: str,
    boxes: Sequence[Box] = (),
    progress: Progress = ignore_progress,
) -> StudyImage:
    """Return `image` with at least the cells of `tile_boxes` that intersect `boxes`.

    An empty `boxes` selects all cells of those tiles. The selection is cached under `cache_key`.
    """
    if isinstance(source, MemorySource):
        return image
    cache = image.shared_cache
    chunk = cache.get_or_compute(
        cache_key,
        (source, tile_boxes, boxes),
        partial(source.join_chunks, tile_boxes, boxes, progress),
    )
    return replace(
        image, label_index=chunk.index, cell_subset=SlideCellSubset(chunk, cache), cache=chunk.cache
    )


def list_region_tile_boxes(source: CellSource, regions: Sequence[Region]) -> list[Box]:
    """Return the tile boxes of `regions`, or all if it is empty.

    Raise `CellClassError` if over `MAX_LIVE_TILES` tiles would be analysed on demand.
    """
    tile_boxes = source.list_tile_boxes(None, regions)
    if isinstance(source, OnDemandSource) and len(tile_boxes) > MAX_LIVE_TILES:
        raise CellClassError(
            f"This area is too large to analyse interactively ({len(tile_boxes)} tiles; the limit "
            f"is {MAX_LIVE_TILES}). Press Export results, which analyses it once, or draw smaller "
            "regions."
        )
    return tile_boxes


def load_required_cells(
    state: StudyState, progress: Progress = ignore_progress, *, in_view: bool = False
) -> StudyState:
    """Load each slide's cells in annotated tiles and, optionally, in the viewport."""
    selections = []
    for image in state.images:
        viewport_box = state.viewport_box if in_view and image is state.current_image else None
        if (
            image.label_index is None
            and (viewport_box or image.record.annotations)
            and image.is_large
        ):
            source = get_cell_source(state, image, None)
            tile_boxes = _list_annotated_tile_boxes(image, source, progress)
            if viewport_box:
                nearest = sort_by_distance(
                    source.list_tile_boxes(viewport_box, image.record.regions), viewport_box
                )
                tile_boxes = sorted({*tile_boxes, *nearest[:_MAX_REVIEW_TILES]})
            if tile_boxes:
                cache_key = "review cells" if viewport_box else "annotated cells"
                selections.append(
                    select_cells(image, source, tile_boxes, cache_key, progress=progress)
                )
    return state.with_images(*selections) if selections else state


def _list_annotated_tile_boxes(
    image: StudyImage, source: CellSource, progress: Progress
) -> list[Box]:
    """Return the boxes of the tiles that own the annotated cells.

    A cell on a tile boundary may belong to the adjacent tile. An image-level annotation covers all
    tiles, which are subsampled to `MAX_LIVE_TILES`.
    """
    annotations = image.record.annotations
    points = {annotation.point for annotation in annotations if annotation.point}
    tile_boxes_by_point = image.shared_cache.get_or_compute(
        "tile boxes by point", (source,), dict[tuple[int, int], Box]
    )
    new_points = {
        point: source.list_tile_boxes(Box.from_pixel(*point))[0]
        for point in points - tile_boxes_by_point.keys()
    }
    source.prefetch_chunks(sorted(set(new_points.values())), progress)
    for point, tile_box in new_points.items():
        cell = source.get_cell_at((0, *point))
        tile_boxes_by_point[point] = cell[0] if cell else tile_box
    tile_boxes = {tile_boxes_by_point[point] for point in points}
    if any(annotation.point is None for annotation in annotations):
        all_tile_boxes = source.list_tile_boxes(None, image.record.regions)
        stride = math.ceil(len(all_tile_boxes) / MAX_LIVE_TILES)
        tile_boxes.update(all_tile_boxes[::stride])
    return sorted(tile_boxes)

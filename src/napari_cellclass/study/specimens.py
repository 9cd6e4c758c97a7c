"""Specimen calls for a study, computed by the same functions as in a batch run."""

from dataclasses import replace
from functools import partial

from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.class_names import NEGATIVE
from napari_cellclass.assays.training_wells import TrainingWells
from napari_cellclass.image.box import Box, make_tile_grid
from napari_cellclass.image.regions import select_follicles
from napari_cellclass.models.model import Model
from napari_cellclass.results.cell_source import (
    CELL_RADIUS,
    LIVE_TILE_SIZE,
    MAX_LIVE_TILES,
    CellSource,
    MemorySource,
)
from napari_cellclass.results.counting import PlaneCount, count_chunk, count_crops, sum_counts
from napari_cellclass.results.image_writer import correct_chunk, get_chunk_annotations
from napari_cellclass.results.specimens import Specimen, call_specimen
from napari_cellclass.results.summaries import ImageSummary
from napari_cellclass.study.annotations import get_image_class
from napari_cellclass.study.cell_source import find_store, get_cell_source, list_region_tile_boxes
from napari_cellclass.study.centroblast_audit import audit_image, is_count_started
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.prediction import get_classified_cells, get_predictions, predict_cells
from napari_cellclass.study.state import StudyState


def get_published_summary(
    state: StudyState, image: StudyImage, model: Model
) -> ImageSummary | None:
    """Return an image's summary in the opened results, unless its inputs have changed."""
    run = state.opened_run
    if run is None or run.model is not model or run.recipe != state.recipe:
        return None
    is_unchanged = run.user_inputs.get(image.key) == image.user_input
    return run.summaries.get(image.record.stem) if is_unchanged else None


def call_current_specimen(
    state: StudyState, analyses_slides: bool, progress: Progress = ignore_progress
) -> Specimen | None:
    """Call the current specimen from its segmented images; None if the current image is not."""
    if (model := state.model) is None or (current_image := state.current_image) is None:
        return None

    def has_cells(image: StudyImage) -> bool:
        if image.label_index is not None or get_published_summary(state, image, model):
            return True
        is_requested = analyses_slides and image is current_image
        if not image.is_large or not (is_requested or image.shows_cells or image.record.regions):
            return False
        if image.record.regions or find_store(state, image, model):
            return True
        tile_count = len(make_tile_grid(image.stack.plane_shape, LIVE_TILE_SIZE))
        return bool(analyses_slides or state.assay.control) and tile_count <= MAX_LIVE_TILES

    name = current_image.record.specimen
    images = [image for image in state.images if image.record.specimen == name and has_cells(image)]
    if current_image not in images:
        return None
    return call_study_specimen(state, model, name, images, progress)


def call_study_specimen(
    state: StudyState,
    model: Model,
    specimen: str,
    images: list[StudyImage],
    progress: Progress = ignore_progress,
) -> Specimen:
    """Call `specimen` over `images`, which have cells or a published summary."""
    has_count = any(is_count_started(state, image.record) for image in images)
    summaries = []
    is_unchanged = True
    for image in images:
        summary = get_published_summary(state, image, model)
        if summary is None or (has_count and summary.audit is None):
            audit = (
                audit_image(state, image, model, progress)
                if has_count and select_follicles(image.record.regions)
                else None
            )
            cell_counts = count_image_cells(state, image, model, progress)
            is_unchanged = False
            summary = ImageSummary.from_record(
                image.record, tally=cell_counts, audit=audit[1].build_summary() if audit else None
            )
        summaries.append(summary)
    stored_count = None
    if (run := state.opened_run) is not None:
        missing_stems = (
            record.stem for record in state.missing_images if record.specimen == specimen
        )
        summaries += [run.summaries[stem] for stem in missing_stems if stem in run.summaries]
        if is_unchanged and specimen in run.counts:
            stored_count = run.counts[specimen].count
    assay = model.create_assay(state.control, state.recipe)
    return call_specimen(
        specimen, summaries, assay, state.get_active_override(specimen), stored_count
    )


def count_image_cells(
    state: StudyState, image: StudyImage, model: Model, progress: Progress = ignore_progress
) -> CellCounts:
    """Count the cells of `image` by displayed class. Counts are cached per tile."""
    source = get_cell_source(state, image, model, progress)
    assay = model.create_assay()
    if image.record.options.crops:
        cells = {
            name: column.to_numpy()
            for name, column in get_classified_cells(state, image, model).items()
        }
        return count_crops(
            image.record, image.stack, state.get_analysis(image, model).planes, cells, assay
        )
    annotations = image.annotations
    shape = image.stack.plane_shape
    tile_boxes = list_region_tile_boxes(source, annotations.regions)
    source.prefetch_chunks(tile_boxes, progress)

    def count_tile(tile_box: Box) -> list[PlaneCount]:
        (chunk,) = source.read_chunks([tile_box])
        measurement = chunk.analysis.measurement
        cells = (
            get_predictions(state, image, model)
            if isinstance(source, MemorySource)
            else predict_cells(measurement, model)
        )
        predicted = replace(chunk.analysis, measurement=measurement.with_cells(cells))
        cell_annotations = get_chunk_annotations(chunk, annotations, assay, state.reader_order)
        return count_chunk(
            chunk,
            correct_chunk(predicted, cell_annotations, annotations),
            annotations.regions,
            assay,
        )

    counts = []
    for tile_box in iter_with_progress(tile_boxes, progress):
        inputs = (
            source,
            model,
            annotations.clip_to_box(tile_box.with_margin(CELL_RADIUS, shape)),
            state.reader_order,
        )
        counts += image.cache.get_or_compute(
            ("counts", tile_box), inputs, partial(count_tile, tile_box)
        )
    return sum_counts(counts, image.record, source, assay)


def is_negative_well(state: StudyState, image: StudyImage, model: Model) -> bool:
    """Return whether `image` is a negative well, by annotation, override or staining."""
    assay = model.create_assay(state.control, state.recipe)
    record = image.record
    image = state.get_latest_image(image)
    if assay.control is None or record.options.crops or state.blind:
        return False
    if image_class := get_image_class(image):
        return assay.is_control(image_class)
    override = state.get_active_override(record.specimen)
    call = override.call if override else ""
    if call and (assay.is_control(call) or not record.options.dilution):
        return assay.is_control(call)
    if assay.cut_off is None or (
        image.label_index is None and find_store(state, image, model) is None
    ):
        return False
    # Staining does not depend on the classes, so an annotation does not invalidate this entry.
    source: CellSource = get_cell_source(state, image, model)
    cell_counts = image.shared_cache.get_or_compute(
        "staining", (source,), partial(count_image_cells, state, image, model)
    )
    staining_assay = replace(assay, training_wells=TrainingWells(), synthetic=False)
    return staining_assay.call_specimen(cell_counts).call == NEGATIVE

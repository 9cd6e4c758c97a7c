"""Training data from a data set's files. Only the annotated cells are measured."""

from collections import defaultdict

from napari_cellclass._utils.parallel import THREAD_COUNT, map_threads
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_batches
from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.datasets.crop_detection import validate_crop_option
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.inputs import CellSelection, ImageInput
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.preprocessing import InputSpec
from napari_cellclass.pipeline.volume_labels import resolve_volumes
from napari_cellclass.training.input_spec import infer_input_spec
from napari_cellclass.training.training_data import TrainingData

_CROPS_PER_TASK = 128


def collect_training_data(
    request: DatasetRequest, progress: Progress = ignore_progress, spec: InputSpec | None = None
) -> TrainingData:
    """Measure the annotated cells, for a model with `spec` or, by default, for a new model."""
    dataset, recipe = request.dataset, request.recipe
    records = sorted(dataset.records, key=lambda record: (record.stem, record.specimen))
    records = [record for record in records if record.annotations]
    validate_crop_option(records, recipe.cell_size)
    spec = spec or infer_input_spec(records, recipe)
    pipeline = Pipeline(recipe, spec)
    chunk_size = _CROPS_PER_TASK if records[0].options.crops else 1

    def collect_chunk(start: int) -> TrainingData:
        chunk_records = records[start : start + chunk_size]
        chunk_data = TrainingData(spec)
        images = [read_annotated_input(record) for record in chunk_records]
        try:
            analysis = pipeline.analyse_images(*images)
        except CellClassError:
            # Identify the failing image.
            for record, image in zip(chunk_records, images, strict=True):
                with prefix_errors(record.name):
                    pipeline.analyse_images(image)
            raise
        stacks = [
            (record, image.stack) for record, image in zip(chunk_records, images, strict=True)
        ]
        chunk_data.add_annotated_cells(stacks, analysis, create_assay(recipe))
        return chunk_data

    data = TrainingData(spec, "specimen" if dataset.specimens_known else "image")
    for batch in iter_batches(len(records), chunk_size * THREAD_COUNT * 2, progress):
        for chunk_data in map_threads(collect_chunk, range(batch.start, batch.stop, chunk_size)):
            data.extend_with(chunk_data)
    return data


def read_annotated_input(record: ImageRecord) -> ImageInput:
    """Read the image of `record`, validate its annotations, and select the annotated cells."""
    with prefix_errors(record.name):
        image = resolve_volumes(record.read_input())
    assert image.volumes is not None
    plane_count = len(image.stack.planes)
    annotations_by_plane = defaultdict(list)
    for annotation in record.annotations:
        if error_message := _describe_position_error(
            annotation, plane_count, len(image.volumes), image.stack.plane_shape
        ):
            raise CellClassError(f"{record.name}: {annotation.origin}: {error_message}")
        for plane in range(plane_count) if annotation.plane is None else [annotation.plane]:
            annotations_by_plane[plane].append(annotation)
    selections: dict[int, CellSelection | None] = {}
    for plane, annotations in annotations_by_plane.items():
        labels = list(
            dict.fromkeys(annotation.label for annotation in annotations if annotation.label)
        )
        if record.options.crops and len(labels) > 1:
            raise CellClassError(
                f"{record.name}: a crop is one cell, but its rows name {len(labels)} labels. "
                "Keep one label, or turn off crops."
            )
        points = [
            annotation.point
            for annotation in annotations
            if annotation.point and not annotation.label
        ]
        is_subset = record.options.crops or all(
            annotation.targets_cell for annotation in annotations
        )
        selections[plane] = CellSelection(labels, points) if is_subset else None
    if any(annotation.targets_cell for annotation in record.annotations):
        image = image._replace(regions=())  # annotated cells are used even outside the regions
    return image._replace(selections=selections)


def _describe_position_error(
    annotation: Annotation, plane_count: int, volume_count: int, shape: tuple[int, int]
) -> str:
    # A 3-D cell has one label in all planes.
    candidate_count = volume_count if annotation.label else plane_count
    if annotation.plane is None and annotation.targets_cell and candidate_count > 1:
        return f"the image has {plane_count} planes, so name the plane."
    if not 0 <= (annotation.plane or 0) < plane_count:
        return f"there is no plane {annotation.plane}; the range is 0 to {plane_count - 1}."
    if (
        annotation.point
        and not annotation.label
        and not Box(0, 0, *shape).contains_points(*annotation.point)
    ):
        return (
            f"the point lies outside the image: (y, x) is {annotation.point}, and the image's "
            f"shape is {shape}. Check that y is the row and x the column."
        )
    return ""

"""Annotation queries and edits. A cell annotation is keyed by a point, not by a label."""

from collections.abc import Mapping

import numpy as np

from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.assays.cell_classes import find_majority_class
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.results.call_overrides import create_override, validate_control_call
from napari_cellclass.study.classes import resolve_class
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState


def get_reader_annotations(record: ImageRecord, reader: str | None) -> list[Annotation]:
    """Return the annotations of `reader`, or all annotations if `reader` is None."""
    return [annotation for annotation in record.annotations if reader in (None, annotation.reader)]


def get_image_class(image: StudyImage, reader: str | None = None) -> str | None:
    """Return the image-level class from `reader`, or the majority class if `reader` is None."""
    annotations = get_reader_annotations(image.record, reader)
    return find_majority_class(
        annotation.name
        for annotation in annotations
        if annotation.point is None and annotation.plane is None
    )


def annotate_cells(
    state: StudyState, image: StudyImage, classes: Mapping[Point, str | None]
) -> StudyState:
    """Replace the current reader's annotations at the points in `classes`; None clears one.

    `image` must contain the cells at those points, even if its version in `state` does not.
    """
    added = []
    for point, name in classes.items():
        if name:
            state, name = resolve_class(state, name)
            added.append(Annotation(name, state.reader, point[0], point[1:]))
    latest = state.get_latest_image(image)
    previous = latest.record.annotations
    label_index = image.label_index if latest.label_index is None else latest.label_index
    if label_index is None:
        return state.with_images(latest.with_record_fields(annotations=(*previous, *added)))
    previous_points = [
        (annotation.plane or 0, *annotation.point) if annotation.point else (-1, -1, -1)
        for annotation in previous
    ]
    previous_rows, changed_rows = (
        np.array([point[0] for point in points])
        if image.record.options.crops
        else label_index.find_rows_at_points(points)
        for points in (previous_points, list(classes))
    )
    is_changed = np.isin(previous_rows, changed_rows[changed_rows >= 0])
    retained = (
        annotation
        for annotation, is_cell_changed in zip(previous, is_changed, strict=True)
        if not is_cell_changed or annotation.reader != state.reader
    )
    return state.with_images(latest.with_record_fields(annotations=(*retained, *added)))


def annotate_image(
    state: StudyState, image: StudyImage, name: str | None, reader: str
) -> StudyState:
    """Replace the image-level annotation of `reader`. A `name` of None clears it."""
    image = state.get_latest_image(image)
    annotations = [
        annotation
        for annotation in image.record.annotations
        if annotation.point or annotation.reader != reader
    ]
    if name:
        state, name = resolve_class(state, name, is_image_level=True)
        annotations.append(Annotation(name, reader))
    return state.with_images(image.with_record_fields(annotations=tuple(annotations)))


def override_call(
    state: StudyState, specimen: str, call: str, *, note: str = "", titre: str = ""
) -> StudyState:
    """Record the reader's `call` with the specimen's pixel digests. An empty `call` clears it."""
    if (run := state.opened_run) is not None:
        validate_control_call(state.assay, run.control_specimens, specimen, call.strip())
        run.record.validate_amendment(state.reader, note)
    call = state.assay.find_call(call.strip(), state.classes) or call.strip()
    previous = state.get_active_override(specimen)
    override = create_override(state.assay, previous, call, state.reader, note, titre)
    replaced = (*previous.replaced, previous.to_answer()) if previous else ()
    override = override.model_copy(
        update={"pixels": state.get_pixel_digests(specimen), "replaced": replaced}
    )
    return state.update(call_overrides={**state.call_overrides, specimen: override})

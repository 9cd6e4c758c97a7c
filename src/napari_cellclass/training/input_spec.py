"""The channels, pixel size and full scale that a model will expect, from its training images."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from napari_cellclass._utils.parallel import map_threads
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.datasets.image_record import ImageRecord, LabelSource
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.image.stack import Stack
from napari_cellclass.pipeline.pipeline import compute_z_aspect
from napari_cellclass.pipeline.preprocessing import InputSpec, compute_preprocessing
from napari_cellclass.pipeline.volume_labels import resolve_volumes
from napari_cellclass.recipes import Recipe


def infer_input_spec(records: Sequence[ImageRecord], recipe: Recipe) -> InputSpec:
    """Infer the input spec from the stained images among `records`.

    A negative well reveals neither the stained channel nor the bit depth.
    """
    if not records:
        raise CellClassError("No cell has a class yet. Annotate cells of at least two classes.")
    stained = select_stained_records(records, recipe)
    reference_record = min(
        stained,
        key=lambda record: (
            not record.options.pixel_size,
            record.stem or record.name,
            record.specimen,
        ),
    )
    with prefix_errors(reference_record.name):
        image = resolve_volumes(reference_record.read_input())
        spec = compute_preprocessing(
            image.stack.representative_plane, recipe, crop=reference_record.options.crops
        ).spec
    has_cell_labels = all(
        record.labels.cell_mask or record.labels.whole_cells is not None for record in records
    )
    overrides: dict[str, object] = {
        "whole_cells": has_cell_labels and "cytoplasm" in recipe.features
    }
    if image.is_3d and all(map_threads(_has_volumes, stained)):
        overrides |= {"volumes": True, "z_aspect": compute_z_aspect(image.stack)}
    if np.dtype(spec.dtype).itemsize > 1:
        full_scales = [
            full_scale
            for dtype, full_scale in map_threads(_get_record_depth, stained)
            if dtype == spec.dtype
        ]
        # A dim image underestimates the full scale.
        overrides["white"] = max([spec.white, *full_scales])
    return spec.model_copy(update=overrides)


def select_stained_records(records: Sequence[ImageRecord], recipe: Recipe) -> Sequence[ImageRecord]:
    """Return `records` without the negative controls, or unchanged if all are controls."""
    is_control = create_assay(recipe).is_control
    return [
        record
        for record in records
        if not all(is_control(annotation.name) for annotation in record.annotations)
    ] or records


def _has_volumes(record: ImageRecord) -> bool:
    with prefix_errors(record.name):
        return resolve_volumes(record.read_input()).is_3d


def _get_record_depth(record: ImageRecord) -> tuple[str, float]:
    if record.source.pixels is not None:
        return _get_stack_depth(record.source.pixels)
    with prefix_errors(record.name):
        minimal_record = ImageRecord(record.source, labels=LabelSource(record.labels.mask))
        return _read_file_depth(minimal_record, record.source.get_modification_times())


@lru_cache(100_000)  # a study repeats the call whenever another image is annotated
def _read_file_depth(record: ImageRecord, modification_times: object) -> tuple[str, float]:
    return _get_stack_depth(record.read_input().stack)


def _get_stack_depth(stack: Stack) -> tuple[str, float]:
    return stack.representative_plane.pixels.dtype.name, stack.representative_plane.full_scale

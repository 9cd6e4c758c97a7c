"""Adapting the segmenter to a data set of completely labelled images."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.progress import (
    Progress,
    ignore_progress,
    iter_with_progress,
    log_warnings,
)
from napari_cellclass.datasets.dataset import DataSource
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError, prefix_errors
from napari_cellclass.image.box import Box
from napari_cellclass.image.masks import as_labels
from napari_cellclass.pipeline.corrections import MAX_EXAMPLE_COUNT, cut_examples
from napari_cellclass.pipeline.inputs import PreparedPlane
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.recipes import Recipe, RecipeLike
from napari_cellclass.segmentation.adaptation import (
    AdaptationResult,
    fit_adaptation,
    validate_segmenter,
)
from napari_cellclass.segmentation.network.examples import Example


def adapt_segmenter(
    dataset: DataSource,
    recipe: RecipeLike | None = None,
    *,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Recipe:
    """Fit the segmenter to images in which every nucleus is labelled.

    A small head on the frozen network, and the network's input scale, are fitted and
    cross-validated. The scores before and after are logged.

    Parameters
    ----------
    dataset : path or DataFrame
        A table of `image` and `mask`, or of `image`, `y` and `x` with a row per nucleus.
    recipe : name, path or Recipe, optional
        By default, it is proposed from the first image.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks`, `pixel_size` and any recipe setting, as for `train`.

    Returns
    -------
    Recipe
        With the fitted `adaptation`, or unchanged if that is no better on held-out images.
    """
    result = adapt_to_dataset(dataset, recipe, progress, **options)
    log_warnings([result.format_summary()])
    return result.recipe


def adapt_to_dataset(
    dataset: DataSource, recipe: RecipeLike | None, progress: Progress, **options: Any
) -> AdaptationResult:
    request = DatasetRequest.from_sources(dataset, recipe, classes=False, **options)
    validate_segmenter(request.recipe)
    records = sorted(request.dataset.records, key=lambda record: record.stem)
    for record in records:
        if record.labels.mask is None and record.points_error:
            raise CellClassError(record.points_error)
        if record.labels.mask is None and not record.points:
            raise CellClassError(
                f"{record.name} has neither a mask nor points. Pass a table with the columns image "
                "and mask, or image, y and x."
            )
    records = records[:: -(-len(records) // MAX_EXAMPLE_COUNT)]
    examples = []
    for index, record in enumerate(iter_with_progress(records, progress)):
        with prefix_errors(record.name):
            examples += _read_examples(record, request.recipe, index, len(records))
    has_masks = all(record.labels.mask for record in records)
    return fit_adaptation(examples, request.recipe, scores_outlines=has_masks, progress=progress)


def _read_examples(
    record: ImageRecord, recipe: Recipe, image_index: int, image_count: int
) -> list[Example]:
    image = record.read_input()
    if image.mask is None and len(image.stack.planes) > 1:
        raise CellClassError("it is a stack, which needs a mask. Points label only 2-D images.")
    sources = list(Pipeline(recipe.segmentation_only).prepare_planes(image))
    source = sources[len(sources) // 2]  # the planes of one stack are nearly duplicates
    extent = Box(0, 0, *source.plane.shape)
    truth: Callable[[Box], Array] | Array = partial(_read_labels, source)
    if source.mask is None:
        truth = np.unique(record.points, axis=0)
        if len(outside := truth[~extent.contains_points(*truth.T)]):
            raise CellClassError(
                f"the point (y, x) = {tuple(outside[0].tolist())} lies outside the image, whose "
                f"shape is {source.plane.shape}. Check that y is the row and x the column."
            )
    return cut_examples(source, recipe, [extent], truth, image_index, image_count)


def _read_labels(source: PreparedPlane, box: Box) -> Array:
    mask = source.mask
    if len(source.plane_indices) > 1:
        mask = mask[source.plane_indices.index(source.plane_index)]
    return as_labels(mask[box.slices])

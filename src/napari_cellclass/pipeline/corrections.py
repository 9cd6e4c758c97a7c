"""Cutting the corrected areas of a field or a slide into examples for adapting the segmenter."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.inputs import PreparedPlane
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.network.examples import Example
from napari_cellclass.segmentation.nuclei import NUCLEUS_SEGMENTERS

MAX_EXAMPLE_COUNT = 96  # bounds the time and memory of adaptation
# In pixels of the network's input.
_MAX_WINDOW_SIZE = 256
_WINDOW_MARGIN = 24


def cut_examples(
    source: PreparedPlane,
    recipe: Recipe,
    boxes: Sequence[Box],
    truth: Callable[[Box], Array] | Array,
    image_index: int,
    image_count: int,
) -> list[Example]:
    """Cut `boxes` into windows, and return this image's share of `MAX_EXAMPLE_COUNT` of them.

    `truth` reads the labels in a box, or is an array with a (y, x) point on each nucleus.
    """
    plane, extract_input = source.plane, source.preprocessing.extract_segmentation_input
    segmenter = NUCLEUS_SEGMENTERS[recipe.segmenter]
    parameters = segmenter.estimate_parameters(
        extract_input(plane.overview), recipe.with_settings(adaptation=None), plane.pixel_size
    )
    # Cross-validation needs several windows, even of one small box.
    min_division_count = 2 if image_count * len(boxes) < 4 else 1
    windows = [
        window
        for box in boxes
        for window in _divide_box(box, _MAX_WINDOW_SIZE / parameters.zoom, min_division_count)
    ]
    order = np.random.default_rng(image_index).permutation(len(windows))
    examples = []
    for index in sorted(order[: max(MAX_EXAMPLE_COUNT // image_count, 1)]):
        box = windows[index].with_margin(round(_WINDOW_MARGIN / parameters.zoom), plane.shape)
        image = segmenter.convert_pixels(extract_input(plane.read_box(*box)))
        labels, points = None, np.empty((0, 2), int)
        if callable(truth):
            labels = _relabel_sequential(truth(box))
        else:
            points = truth[box.contains_points(*truth.T)] - box[:2]
        inner_box = windows[index].to_relative(box)
        examples.append(Example(image, parameters, inner_box, labels, points, image_index))
    return examples


def _divide_box(box: Box, max_size: float, min_count: int) -> list[Box]:
    """Divide each axis of `box` into at least `min_count` equal parts of up to `max_size`."""
    rows, columns = (
        np.unique(
            np.linspace(
                start, stop, max(int(np.ceil((stop - start) / max_size)), min_count) + 1, dtype=int
            )
        ).tolist()
        for start, stop in ((box.top, box.bottom), (box.left, box.right))
    )
    return [
        Box(top, left, bottom, right)
        for (top, bottom), (left, right) in product(pairwise(rows), pairwise(columns))
    ]


def _relabel_sequential(labels: Array) -> Array:
    return np.searchsorted(np.union1d(labels, [0]), labels).astype(np.int32)

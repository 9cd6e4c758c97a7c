"""Adapting a study's segmenter to the areas in which the reader has corrected the labels."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.progress import Progress, iter_with_progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.corrections import cut_examples
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.recipes import Adaptation
from napari_cellclass.segmentation.adaptation import AdaptationResult, fit_adaptation
from napari_cellclass.segmentation.base import get_recipe_network_name
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.label_editor import LabelEditor
from napari_cellclass.study.segmentation import get_network_parameters
from napari_cellclass.study.settings import set_adaptation
from napari_cellclass.study.state import StudyState

_LINK_DIAMETERS = 8  # edits within this many nuclear diameters belong to one corrected area
_MIN_AREA_EDIT_COUNT = 3  # fewer edits are a passing fix, not a corrected area
_MAX_BOX_AREA = 4096**2  # pixels

type BoxesByImage = Mapping[int, Sequence[Box]]  # by the image's key


def find_corrected_boxes(state: StudyState, drawn_boxes: BoxesByImage) -> BoxesByImage:
    """Return the areas whose labels are complete, for each 2-D image that has any.

    They are an image's `drawn_boxes`, else all of a field with imported labels, else the
    surroundings of its label edits.
    """
    boxes_by_image = {}
    for image in filter(_is_field_or_slide, state.images):
        boxes = drawn_boxes.get(image.key, [])
        if not boxes and image.label_index is not None and not image.record.labels.found_by:
            boxes = [Box(0, 0, *image.stack.plane_shape)]
        if boxes := _merge_boxes(boxes or _cluster_edits(state, image)):
            boxes_by_image[image.key] = boxes
        if any(box.area > _MAX_BOX_AREA for box in boxes):
            raise CellClassError(
                f"A corrected box on {image.name} is larger than 4096 × 4096 pixels. Draw small "
                "boxes around the areas in which you have corrected every outline."
            )
    if not boxes_by_image:
        raise CellClassError(
            "There are no corrections to learn from. On a 2-D field or a slide, draw a few boxes, "
            "and add, delete, split or merge cells until every outline in them is right."
        )
    return boxes_by_image


def fit_to_corrections(
    state: StudyState, boxes: BoxesByImage, progress: Progress
) -> AdaptationResult:
    images = [image for image in state.images if image.key in boxes]
    pipeline = Pipeline(state.recipe.segmentation_only, state.loaded_spec)
    examples = []
    for index, image in enumerate(iter_with_progress(images, progress)):
        (source,) = pipeline.prepare_planes(image.build_input())
        read_labels = partial(_read_labels, state, image)
        examples += cut_examples(
            source, state.recipe, boxes[image.key], read_labels, index, len(images)
        )
    are_imported = not any(map(_is_segmented, images))
    return fit_adaptation(examples, state.recipe, scores_outlines=are_imported, progress=progress)


def segment_with_adaptation(
    state: StudyState, adaptation: Adaptation | None, boxes: BoxesByImage, progress: Progress
) -> list[StudyImage]:
    """Segment the current and the corrected images again. `boxes` keep their corrected cells."""
    adapted = set_adaptation(state, adaptation)
    images = [
        image
        for image in state.images
        if (image.key in boxes or image is state.current_image)
        and _is_segmented(image)
        and image.record.labels.user_columns is None  # user columns refer to the present labels
    ]
    for image in images:
        base = (
            None
            if image.is_large
            else image.find_cells(adapted.recipe, state.loaded_spec, progress)
        )
        found_by = get_recipe_network_name(adapted.recipe)
        adapted = adapted.with_images(
            image.with_new_labels(base, image.record.label_edits, found_by=found_by)
        )
        for box in boxes.get(image.key, ()):
            editor = _create_editor(adapted, adapted.get_latest_image(image), box)
            adapted = editor.restore_cells(box, _create_editor(state, image, box))
    return list(map(adapted.get_latest_image, images))


def _is_field_or_slide(image: StudyImage) -> bool:
    has_labels = image.label_index is not None or (image.shows_cells and image.is_large)
    return has_labels and not image.record.options.crops and len(image.stack.planes) == 1


def _is_segmented(image: StudyImage) -> bool:
    """Return whether our segmenter found the cells of a field, or finds a slide's on demand."""
    labels = image.record.labels
    if not _is_field_or_slide(image):
        return False
    if image.is_large:
        return labels.array is None and (labels.mask is None or bool(labels.found_by))
    return bool(labels.found_by)


def _create_editor(state: StudyState, image: StudyImage, box: Box) -> LabelEditor:
    return LabelEditor(state, image, np.reshape(box, (2, 2)))


def _read_labels(state: StudyState, image: StudyImage, box: Box) -> Array:
    return _create_editor(state, image, box).read_labels(box)


def _cluster_edits(state: StudyState, image: StudyImage) -> list[Box]:
    """Return the bounding box of each group of nearby edited cells."""
    edits = image.record.label_edits
    points = np.array(
        [point[1:] for edit in edits for point in edit.erased]
        + [np.reshape(cell.box, (2, 2)).sum(axis=0) // 2 for edit in edits for cell in edit.painted]
    )
    if not len(points):
        return []
    diameter = get_network_parameters(state, image, state.recipe, [0])[1].diameter
    tree = KDTree(points)
    adjacency = tree.sparse_distance_matrix(
        tree, _LINK_DIAMETERS * diameter, output_type="coo_array"
    )
    cluster_count, clusters = csgraph.connected_components(adjacency, directed=False)
    groups = (points[clusters == cluster] for cluster in range(cluster_count))
    shape = image.stack.plane_shape
    return [
        Box(*group.min(axis=0).tolist(), *group.max(axis=0).tolist()).with_margin(
            round(diameter), shape
        )
        for group in groups
        if len(group) >= _MIN_AREA_EDIT_COUNT
    ]


def _merge_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Join overlapping boxes, so that no nucleus is both trained on and held out."""
    merged: list[Box] = []
    for box in boxes:
        while overlapping := [other for other in merged if other.intersects_box(box)]:
            merged = [other for other in merged if other not in overlapping]
            box = Box.from_boxes([box, *overlapping])
        merged.append(box)
    return merged

"""Improving the segmentation: previews of its settings, and learning from corrected labels."""

from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Shapes
from napari.utils.colormaps import DirectLabelColormap

from napari_cellclass.image.box import Box
from napari_cellclass.layers.binding import (
    BOXES_ROLE,
    PREVIEW_SUFFIX,
    add_or_update_layer,
    allow_overwrite,
    hide_previews,
    list_derived_layers,
    preserve_active_layer,
    set_visibility,
)
from napari_cellclass.layers.conversion import Images
from napari_cellclass.layers.shapes import (
    MARKER_COLOUR,
    begin_drawing,
    compute_screen_pixel_size,
    extract_polygons,
)
from napari_cellclass.layers.slide_overlay import Viewport
from napari_cellclass.layers.step import Step, StepCoroutine, ensure_labels, unwrap_proxy
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.recipes import Recipe, RecipeLike
from napari_cellclass.segmentation.adaptation import validate_segmenter
from napari_cellclass.segmentation.nuclei import NUCLEUS_SEGMENTERS
from napari_cellclass.study import adaptation
from napari_cellclass.study.segmentation import segment_window
from napari_cellclass.study.settings import resolve_recipe, set_adaptation

_MAX_PREVIEW_SIZE = 1280  # edge length in image pixels, around the centre of the view


@Step
def preview_segmentation(
    viewer: ViewerModel, image_layer: Images, recipe: RecipeLike | None = None, **settings: Any
) -> StepCoroutine[Labels | None]:
    """Show the nuclei that `settings` would give in the view. No labels or settings change.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    recipe : name, path or Recipe, optional
        Defaults to the study's recipe.
    **settings
        Recipe settings to try, such as ``sensitivity=0.5``.

    Returns
    -------
    Labels layer or None
        None in 3-D, for a threshold segmenter, or if a slide is zoomed out too far.
    """
    session = workspace(viewer)
    view = session.bind_image(image_layer, recipe)
    state = view.study.state
    trial_recipe = resolve_recipe(state, recipe, **settings)
    viewport = Viewport.from_camera(session.viewer, view)
    if viewport is None or trial_recipe.segmenter not in NUCLEUS_SEGMENTERS:
        return None
    corners = np.reshape(viewport.box, (2, 2))
    excess = np.maximum(corners[1] - corners[0] - _MAX_PREVIEW_SIZE, 0) // 2
    box = Box(*(corners + np.outer([1, -1], excess)).ravel().tolist())
    image, plane_index = view.image, view.get_displayed_plane(session.viewer)
    labels = yield lambda _: segment_window(state, image, trial_recipe, plane_index, box)
    if view not in session.views:
        return None
    with preserve_active_layer(session.viewer):
        layer = add_or_update_layer(
            session.viewer,
            view.image_layers[0],
            "cells" + PREVIEW_SUFFIX,
            Labels,
            labels,
            view.geometry.compute_crop_transform(*box[:2]),
            colormap=DirectLabelColormap(color_dict={0: "transparent", None: MARKER_COLOUR}),
        )
        layer.contour = max(round(2 * compute_screen_pixel_size(session.viewer, view)), 1)
        set_visibility(layer, True)
    return layer


def draw_boxes(viewer: ViewerModel) -> Shapes:
    """Begin to draw the boxes in which you will correct every outline, for `adapt_segmenter`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current image is used.

    Returns
    -------
    Shapes layer
        In the mode that adds rectangles.
    """
    session = workspace(viewer)
    return begin_drawing(session.viewer, session.require_view(), BOXES_ROLE, "add_rectangle")


@Step
def adapt_segmenter(viewer: ViewerModel, boxes: Shapes | None = None) -> StepCoroutine[Recipe]:
    """Learn from the corrected labels of the study's images. `undo` takes it back.

    If that improves the score on held-out corrections, the current and the corrected images are
    segmented again, and the corrected areas keep their cells.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    boxes : Shapes layer, optional
        The areas of the current image in which every outline is right. By default, an image's
        areas are those of `draw_boxes`, else all of a field whose labels were imported, else the
        surroundings of its edits.

    Returns
    -------
    Recipe
        The study's recipe, which has an `adaptation` if one was applied.
    """
    session = workspace(viewer)
    session.stop_drawing()
    view = session.require_view()
    study = view.study
    validate_segmenter(study.recipe)
    drawn_boxes = _read_drawn_boxes(session, view, unwrap_proxy(boxes))
    yield from view.sync_from_layer(session.viewer)
    state = yield from ensure_labels(study, lambda image: image.has_label_edits)
    corrected_boxes = yield lambda _: adaptation.find_corrected_boxes(state, drawn_boxes)
    result = yield partial(adaptation.fit_to_corrections, state, corrected_boxes)
    if result.is_applied:
        yield from view.sync_from_layer(session.viewer)
        state, fitted = study.state, result.recipe.adaptation
        images = yield partial(adaptation.segment_with_adaptation, state, fitted, corrected_boxes)
        # An image that was edited meanwhile keeps its labels.
        images = [
            image
            for image in images
            if study.state.get_latest_image(image).user_input
            == state.get_latest_image(image).user_input
        ]
        for image_view in filter(None, map(session.get_view, images)):
            allow_overwrite(image_view.source_layer)  # its edits are in the new labels too
            hide_previews(session.viewer, image_view.image_layers[0])
        study.apply(set_adaptation(study.state, fitted).with_images(*images), undoable=True)
    session.add_messages([result.format_summary()])
    return study.recipe


def _read_drawn_boxes(
    session: Workspace, current: View, boxes: Shapes | None
) -> dict[int, list[Box]]:
    boxes_by_image = {}
    for view in session.views:
        layers = list_derived_layers(session.viewer, view.image_layers[0], BOXES_ROLE)
        if view is current and boxes is not None:
            layers = [boxes]
        shape = view.image.stack.plane_shape
        polygons = (points for layer in layers for _, points in extract_polygons(view, layer))
        bounds = (
            np.ceil([points.min(axis=0), points.max(axis=0)]).astype(int) for points in polygons
        )
        clipped_boxes = (Box(*corners.ravel().tolist()).with_margin(0, shape) for corners in bounds)
        boxes_by_image[view.image.key] = [box for box in clipped_boxes if box.area]
    return boxes_by_image

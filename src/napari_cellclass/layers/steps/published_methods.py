"""The published methods' individual steps on layers. Their settings update the panel's recipe."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer, Shapes

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.progress import Progress, iter_with_progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.tlbc import compute_tlbc_map
from napari_cellclass.image.box import Box
from napari_cellclass.image.normalise import normalise_with_recipe
from napari_cellclass.image.otsu import otsu_levels
from napari_cellclass.image.stack import pad_to_shape
from napari_cellclass.layers.binding import (
    REFERENCE_ROLE,
    add_or_update_layer,
    hide_previews,
    list_derived_layers,
    preserve_active_layer,
)
from napari_cellclass.layers.conversion import Images, get_full_resolution
from napari_cellclass.layers.shapes import extract_polygons
from napari_cellclass.layers.step import Step, StepCoroutine, unwrap_proxy
from napari_cellclass.layers.steps.segmentation import segment_view
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.level_scores import (
    average_level_scores,
    read_otsu_input,
    score_otsu_levels,
)
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.preprocessing import compute_preprocessing
from napari_cellclass.recipes import RECIPES
from napari_cellclass.segmentation.largest import largest_cell_steps
from napari_cellclass.study.settings import override_settings, set_recipe


class OtsuResult(NamedTuple):
    """The thresholds and the histogram are those of the first plane, normalised to 0-255."""

    cells: Labels
    thresholds: Array
    histogram: Array
    scores: pd.DataFrame | None  # a row per level: dice, jaccard, accuracy, best

    def __repr__(self) -> str:
        thresholds = ", ".join(f"{threshold:.1f}" for threshold in self.thresholds)
        text = f"<OtsuResult: layer '{self.cells.name}', thresholds {thresholds}>"
        return text if self.scores is None else f"{text}\n{self.scores.round(3)}"


@Step
def normalise(
    viewer: ViewerModel, image_layer: Images, **settings: Any
) -> StepCoroutine[ImageLayer]:
    """Stretch each plane's stained channel to 0-255.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    **settings
        `normalisation` ("minmax" or "percentile"), `low_percentile`, `high_percentile` and
        `channel`. They are stored in the recipe.

    Returns
    -------
    Image layer
        The stretched channel.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "homogeneous-positive")
    >>> float(layers.normalise(viewer, image).data.max())
    255.0
    """
    return (yield from _map_planes(viewer, image_layer, settings, "normalised"))


@Step
def tlbc_map(
    viewer: ViewerModel, image_layer: Images, **settings: Any
) -> StepCoroutine[ImageLayer]:
    """Show the thresholded local binary count of each normalised pixel.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    **settings
        `tau`, and those of `normalise`. They are stored in the recipe.

    Returns
    -------
    Image layer
        How many of each pixel's 8 neighbours are brighter by more than `tau`.
    """
    return (yield from _map_planes(viewer, image_layer, settings, "TLBC"))


@Step
def otsu(
    viewer: ViewerModel,
    image_layer: Images,
    level: int = 1,
    *,
    reference: Layer | None = None,
    crops: bool | None = None,
    **settings: Any,
) -> StepCoroutine[OtsuResult]:
    """Segment the pixels above the multi-level Otsu threshold `level` as cells.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    level : int
        Which threshold; 1 is the lowest.
    reference : Labels or Image layer, optional
        Ground-truth masks, against which each level is scored.
    crops : bool, optional
        Whether each plane shows one cell. By default, the current value is kept.
    **settings
        `otsu_levels`, `segment_channel`, and those of `normalise`. They are stored in the recipe.

    Returns
    -------
    OtsuResult
        The `cells` layer, the `thresholds`, the `histogram` and, with a reference, the `scores`.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "homogeneous-positive")
    >>> layers.otsu(viewer, image, 2, reference=truth).scores.index.tolist()
    ['T1', 'T2', 'T3', 'T4']
    """
    session = workspace(viewer)
    view = _bind_field(session, image_layer, crops)
    _adopt_published_recipe(view, "tlbc")
    settings |= {"segmenter": "otsu", "otsu_level": level}
    recipe = view.study.state.pending_recipe.with_settings(**settings)
    image_input = view.image.build_input(
        None if reference is None else get_full_resolution(unwrap_proxy(reference))
    )

    def compute_statistics(_: object) -> tuple[Array, Array, pd.DataFrame | None]:
        first_plane = next(Pipeline(recipe.segmentation_only).prepare_planes(image_input))
        grey = read_otsu_input(first_plane, recipe)
        thresholds = otsu_levels(grey, recipe.otsu_levels)
        histogram = np.bincount(grey.astype(np.uint8).ravel(), minlength=256)
        if image_input.mask is None:
            return thresholds, histogram, None
        table = average_level_scores(score_otsu_levels(image_input, recipe))
        return thresholds, histogram, table.assign(best=table.index == table["dice"].idxmax())

    statistics = yield compute_statistics
    labels_layer, messages = yield from segment_view(session, view, recipe)
    view.study.apply(override_settings(view.study.state, **settings))
    session.add_messages(messages)
    return OtsuResult(labels_layer, *statistics)


@Step
def largest_cell(
    viewer: ViewerModel, image_layer: Images, boxes: Shapes | None = None, *, steps: bool = False
) -> StepCoroutine[Labels]:
    """Segment the largest dark cell of a colour crop, of each crop in a stack, or of each box.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    boxes : Shapes layer, optional
        On a field, a box around each cell.
    steps : bool
        Also add the intermediate images as layers.

    Returns
    -------
    Labels layer
        The cells.
    """
    session = workspace(viewer)
    view = _bind_field(session, image_layer, boxes is None)
    _adopt_published_recipe(view, "centroblast")
    planes = view.image.stack.unpadded_planes
    padded_shape = view.image.stack.plane_shape
    source, transform = view.image_layers[0], view.geometry.transform
    plane_boxes = [
        (plane_index, Box(0, 0, *plane.shape)) for plane_index, plane in enumerate(planes)
    ]
    if boxes is not None:
        plane_boxes = _extract_boxes(view, unwrap_proxy(boxes))

    def segment_boxes(progress: Progress) -> dict[str, Array]:
        images: dict[str, Array] = {}
        for label, (plane_index, box) in enumerate(iter_with_progress(plane_boxes, progress), 1):
            rgb = compute_preprocessing(
                planes[plane_index], RECIPES["centroblast"]
            ).extract_measured_channels(planes[plane_index].read_box(*box))
            for name, image in largest_cell_steps(rgb.transpose(1, 2, 0)).items():
                if steps or name == "cell":
                    dtype = np.float32 if image.dtype.kind == "f" else np.int32
                    if name not in images:
                        images[name] = np.zeros((len(planes), *padded_shape), dtype)
                    values = image * label if image.dtype == bool else image
                    np.copyto(images[name][plane_index, *box.slices], values, where=image != 0)
        return images

    images = yield segment_boxes
    label_index = LabelIndex.from_labels(images.pop("cell"))
    for name, image in images.items():
        layer_type = ImageLayer if image.dtype.kind == "f" else Labels
        data = image.reshape(view.geometry.shape)
        add_or_update_layer(
            session.viewer, source, name, layer_type, data, transform, visible=False
        )
    are_crops = view.image.record.options.crops and len(label_index) == len(planes)
    view.store_image(view.image.with_options(crops=are_crops))
    view.study.apply(override_settings(view.study.state, segmenter="largest"))
    layer, messages = view.replace_labels(session.viewer, label_index)
    if missing_count := len(plane_boxes) - len(label_index):
        messages.append(
            f"{missing_count} of {len(plane_boxes)} crops or boxes contain no dark cell."
        )
    session.add_messages(messages)
    return layer


def _bind_field(session: Workspace, image_layer: Images, crops: bool | None = None) -> View:
    view = session.bind_image(image_layer, crops=crops)
    view.reject_slide()
    hide_previews(session.viewer, view.image_layers[0])
    return view


def _adopt_published_recipe(view: View, name: str) -> None:
    """Default the later steps on crops to the method `name`, unless the user chose otherwise."""
    state = view.study.state
    overrides = state.pending_recipe.overrides
    is_in_use = state.model or state.annotated_images or "features" in overrides
    if view.image.record.options.crops and state.recipe.name != name and not is_in_use:
        recipe = RECIPES[name].with_settings(**overrides)
        view.study.apply(set_recipe(state, recipe).update(pending_settings={}))


def _map_planes(
    viewer: ViewerModel,
    image_layer: Images,
    settings: dict[str, Any],
    role: Literal["normalised", "TLBC"],
) -> StepCoroutine[ImageLayer]:
    session = workspace(viewer)
    view = _bind_field(session, image_layer)
    recipe = view.study.state.pending_recipe.with_settings(**settings)
    planes = view.image.stack.unpadded_planes
    shape = view.image.stack.plane_shape
    stain_recipe = RECIPES["tlbc"].with_settings(channel=recipe.channel)

    def compute_planes(_: object) -> tuple[Array, Sequence[str]]:
        preprocessing = compute_preprocessing(planes[0], stain_recipe)
        grey_planes: Iterable[Array] = (
            normalise_with_recipe(preprocessing.extract_measured_channels(plane.loaded)[0], recipe)
            for plane in planes
        )
        if role == "TLBC":
            grey_planes = (compute_tlbc_map(grey, recipe.tau) for grey in grey_planes)
        data = np.stack([pad_to_shape(plane, shape) for plane in grey_planes])
        return data, preprocessing.measured_channels

    data, channel_names = yield compute_planes
    geometry = view.geometry
    data = data.reshape(geometry.shape)
    style = {"contrast_limits": (0, 8 if role == "TLBC" else 255), "rgb": False}
    layer = add_or_update_layer(
        session.viewer, view.image_layers[0], role, ImageLayer, data, geometry.transform, **style
    )
    viewer_layers = session.viewer.layers
    with preserve_active_layer(session.viewer):  # the new image would cover these outlines
        for masks in list_derived_layers(session.viewer, view.image_layers[0], REFERENCE_ROLE):
            viewer_layers.move(viewer_layers.index(masks), len(viewer_layers))
    layer.metadata["channel"] = channel_names[0]
    view.study.apply(override_settings(view.study.state, **settings))
    return layer


def _extract_boxes(view: View, shapes: Shapes) -> list[tuple[int, Box]]:
    height, width = view.image.stack.plane_shape
    plane_boxes = []
    for plane, vertices in extract_polygons(view, shapes):
        limits = np.r_[np.floor(vertices.min(axis=0) + 0.5), np.ceil(vertices.max(axis=0) + 0.5)]
        box = Box(*limits.clip(0, [height, width] * 2).astype(int).tolist())
        if box.area:
            plane_boxes.append((plane, box))
    if not plane_boxes:
        raise CellClassError(f"Draw a box around each cell, on the layer '{shapes.name}'.")
    return plane_boxes

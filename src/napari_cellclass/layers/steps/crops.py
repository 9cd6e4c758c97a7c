"""A data set of crops as one layer: opening, previewing, training and reproducing a paper."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels
from napari.utils.colormaps import DirectLabelColormap

import napari_cellclass as cc
from napari_cellclass._utils.progress import Progress
from napari_cellclass.datasets.crop_detection import is_crop_dataset
from napari_cellclass.datasets.crops import CropDataset
from napari_cellclass.datasets.dataset import DataSource, read_dataset
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import pad_to_shape
from napari_cellclass.layers.binding import (
    PREVIEW_SUFFIX,
    REFERENCE_ROLE,
    add_or_update_layer,
    get_binding,
    hide_previews,
    preserve_active_layer,
    set_visibility,
    update_layer_data,
)
from napari_cellclass.layers.conversion import Images, as_layers, get_crop_dataset
from napari_cellclass.layers.shapes import MARKER_COLOUR
from napari_cellclass.layers.step import Step, StepCoroutine
from napari_cellclass.layers.steps.classification import use_model
from napari_cellclass.layers.steps.segmentation import segment_view
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.step_preview import StepPreview, compute_step_preview
from napari_cellclass.recipes import PUBLISHED_RECIPES, RecipeLike
from napari_cellclass.reproduction import Reproduction, reproduce_on_crops, validate_class_sizes
from napari_cellclass.study.settings import override_settings, set_recipe

PreviewStep = Literal["normalised", "mask", "TLBC"]


@Step
def open_crops(
    viewer: ViewerModel,
    dataset: DataSource | Sequence[DataSource],
    recipe: RecipeLike = "tlbc",
    *,
    close_others: bool = False,
    **options: Any,
) -> StepCoroutine[ImageLayer]:
    """Open single-cell crops of any sizes as one layer, to which every step then applies.

    The crops are padded for display only. Reference masks become a Labels layer.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer that gets the layer, in a study of its own.
    dataset : path, DataFrame or list of paths
        A table, a directory with one subdirectory per class, or image files.
    recipe : name, path or Recipe
        Usually "tlbc" or "centroblast".
    close_others : bool
        Remove the layers of other data sets, unless their labels were edited.
    **options
        `masks`, `specimen_from` and any recipe setting, as for `train`.

    Returns
    -------
    Image layer
        One crop per plane.
    """
    session = workspace(viewer)

    def load_crops(progress: Progress) -> tuple[CropDataset, Any]:
        crops = CropDataset.from_sources(dataset, recipe, progress, **options)
        return crops, crops.stack_pixels()

    crops, pixels = yield load_crops
    if close_others:
        _close_datasets(session)
    layer = ImageLayer(pixels, name="crops", rgb=pixels.ndim == 4, axis_labels=("crop", "y", "x"))
    get_binding(layer).crop_dataset, get_binding(layer).data = crops, layer.data
    session.viewer.add_layer(layer)
    session.standalone_images.add((layer,))
    view = session.bind_image(layer, crops.recipe)
    view.study.apply(set_recipe(view.study.state, crops.recipe))
    if crops.has_masks:
        masks, transform = crops.stack_masks(), view.geometry.transform
        add_or_update_layer(
            session.viewer, layer, REFERENCE_ROLE, Labels, masks, transform
        ).contour = 1
    session.focus_view(view)
    session.viewer.dims.set_current_step(session.viewer.dims.ndim - 3, 0)
    session.fit_display_to_crop()
    session.add_messages(crops.warnings)
    return layer


@Step
def preview_step(
    viewer: ViewerModel, image_layer: Images, step: PreviewStep | None = None, **settings: Any
) -> StepCoroutine[StepPreview]:
    """Run the published method on the plane in view, without changing the other planes' results.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    step : {"normalised", "mask", "TLBC"}, optional
        The result to show on the canvas, until a step is applied to all planes or another
        plane is shown. None hides the previous one.
    **settings
        Recipe settings for this preview only.

    Returns
    -------
    StepPreview
        The mask with the Otsu thresholds and the TLBC map, or with the stages and the spectra.
    """
    session = workspace(viewer)
    layers = as_layers(image_layer)
    if layers[0] not in session.viewer.layers:  # a queued preview may outlive its layer
        raise CellClassError(f"The layer '{layers[0].name}' is not in the viewer.")
    view = next((view for view in session.views if view.image_layers == layers), None)
    view = view or session.bind_image(layers)
    view.reject_slide()
    recipe = view.study.state.pending_recipe.with_settings(**settings)
    plane = view.image.stack.unpadded_planes[view.get_displayed_plane(session.viewer)]
    preview: StepPreview = yield lambda _: compute_step_preview(plane, recipe)
    if step is None:
        hide_previews(session.viewer, view.image_layers[0])
    elif view in session.views:
        _show_preview(session.viewer, view, step, preview)
    return preview


@Step
def segment_crops(viewer: ViewerModel, image_layer: Images) -> StepCoroutine[Labels]:
    """Return the crops' labels. They are segmented if there are none, or if settings changed.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer
        From `open_crops`.

    Returns
    -------
    Labels layer
        One cell per plane. Labels that were edited are kept.
    """
    session = workspace(viewer)
    view = session.bind_image(image_layer, crops=True)
    recipe = view.study.state.pending_recipe
    if view.source_layer in session.viewer.layers:
        yield from view.sync_from_layer(session.viewer)
        if view.image.has_label_edits or view.segmentation_key in (None, recipe.segmentation_key):
            return view.labels_layer
    labels_layer, messages = yield from segment_view(session, view, recipe)
    session.add_messages(messages)
    return labels_layer


@Step
def train_and_compare(
    viewer: ViewerModel,
    dataset: ImageLayer | DataSource,
    recipe: RecipeLike | None = None,
    *,
    test: DataSource | None = None,
    **settings: Any,
) -> StepCoroutine[tuple[Model, pd.DataFrame]]:
    """Train a model and use it. Score it under the paper's protocol, by specimen and on `test`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study gets the model.
    dataset : Image layer, path or DataFrame
        A layer from `open_crops`, with its labels as displayed, or any data set.
    recipe : name, path or Recipe, optional
        By default, the study's.
    test : path or DataFrame, optional
        A separate data set with classes.
    **settings
        Recipe settings.

    Returns
    -------
    model : Model
        The model in use.
    accuracies : DataFrame
        A row per `protocol`, with its `accuracy`.
    """
    session = workspace(viewer)
    if isinstance(dataset, ImageLayer):
        crops = _require_crop_dataset(dataset)
        validate_class_sizes(crops)
        yield from segment_crops.work(viewer, dataset)
        dataset = crops.with_labels(session.require_view().image.cells.labels)
    selected_recipe = cc.get_recipe(recipe or session.state.pending_recipe, **settings)

    def train_model(progress: Progress) -> tuple[Model, pd.DataFrame]:
        are_crops = is_crop_dataset(read_dataset(dataset, classes=True).records)
        are_crops |= any(record.options.crops for record in getattr(dataset, "records", ()))
        model = cc.train(dataset, selected_recipe, crops=are_crops, progress=progress)
        return model, cc.compare_protocols(dataset, model, test, crops=are_crops, progress=progress)

    result: tuple[Model, pd.DataFrame] = yield train_model
    use_model(viewer, result[0])
    return result


@Step
def reproduce_paper(
    viewer: ViewerModel, image_layer: ImageLayer, **settings: Any
) -> StepCoroutine[Reproduction]:
    """Run all experiments of the published method that the crops were opened for.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer
        From `open_crops`.
    **settings
        Recipe settings. They are stored in the recipe.

    Returns
    -------
    Reproduction
        As from `napari_cellclass.reproduce`.
    """
    crops = _require_crop_dataset(image_layer)
    study = workspace(viewer).bind_image(image_layer).study
    study.apply(override_settings(study.state, **settings))
    recipe = study.state.pending_recipe
    if recipe.name not in PUBLISHED_RECIPES:
        raise CellClassError(f"The recipe {recipe.name} is not that of a published method.")
    result: Reproduction = yield partial(reproduce_on_crops, crops, recipe)
    return result


def _close_datasets(session: Workspace) -> None:
    viewer = session.viewer
    with viewer.layers.batched_update():
        for view in list(session.views):
            if get_crop_dataset(view.image_layers[0]) is not None and not view.image.has_edits:
                for layer in filter(view.can_remove, reversed(view.list_layers(viewer))):
                    viewer.layers.remove(layer)


def _require_crop_dataset(image_layer: Images) -> CropDataset:
    layer = as_layers(image_layer)[0]
    if (crops := get_crop_dataset(layer)) is None:
        raise CellClassError(f"'{layer.name}' is not a data set of crops. Open a table or folder.")
    return crops


def _show_preview(viewer: ViewerModel, view: View, step: PreviewStep, preview: StepPreview) -> None:
    """Show one 2-D result over all planes. Updating a layer in place is the quickest way."""
    results = {"normalised": preview.normalised, "mask": preview.mask, "TLBC": preview.tlbc_map}
    if (result := results[step]) is None:
        raise CellClassError(f"The H&E method has no step '{step}'.")
    source, role = view.image_layers[0], step + PREVIEW_SUFFIX
    shape = view.image.stack.plane_shape
    style: dict[str, Any]
    if step == "mask":
        data = pad_to_shape(result.astype(np.uint8), shape)
        colours = DirectLabelColormap(color_dict={1: MARKER_COLOUR, None: "transparent"})
        layer_type, style = Labels, {"colormap": colours, "opacity": 0.35}
    else:
        data = np.full(shape, np.nan, np.float32)  # which napari draws transparent
        data[*map(slice, result.shape)] = result
        limits, colormap = ((0, 8), "viridis") if step == "TLBC" else ((0, 255), "gray")
        layer_type = ImageLayer
        style = {"contrast_limits": limits, "colormap": colormap, "rgb": False}
    with preserve_active_layer(viewer):
        layer = update_layer_data(viewer, source, role, data)
        if layer is None:
            transform = view.geometry.compute_crop_transform(0, 0)
            layer = add_or_update_layer(viewer, source, role, layer_type, data, transform, **style)
        hide_previews(viewer, source, keep=layer)
        if not layer.visible:
            set_visibility(layer, True)
        if layer is not viewer.layers[-1]:
            viewer.layers.move(viewer.layers.index(layer), len(viewer.layers))

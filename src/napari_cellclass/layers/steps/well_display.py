"""Showing one well after another on the same layers, which is fast and keeps their settings."""

from functools import partial

from napari.components import ViewerModel
from napari.layers import Labels

from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.binding import (
    CLASS_CONTOURS_ROLE,
    CLASSES_ROLE,
    edit_layer_data,
    get_binding,
    get_role,
    is_renamed,
    list_derived_layers,
    set_visibility,
)
from napari_cellclass.layers.image_layers import LayerData, load_layer_data, show_study_image
from napari_cellclass.layers.step import Step, StepCoroutine
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.study import thumbnails
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.prediction import get_predictions
from napari_cellclass.study.settings import apply_segmentation
from napari_cellclass.study.specimens import is_negative_well
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.worklist import list_well_images

_OUTLINE_ROLES = ("cells", CLASS_CONTOURS_ROLE)


@Step
def show_well(viewer: ViewerModel, specimen: str, field: int = 0) -> StepCoroutine[None]:
    """Show a well of the worklist. The contrast fits each well, until it is set by hand.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    specimen : str
        The name of an item of `worklist`.
    field : int
        The index of its field or dilution, which wraps around.
    """
    session = workspace(viewer)
    study, previous = session.study, session.view
    if not (images := list_well_images(study.state, specimen)):
        raise CellClassError(f"The images of {specimen} are missing or damaged.")
    image = images[field % len(images)]
    if previous is not None and previous.image.key != image.key and not image.is_large:
        yield from previous.sync_from_layer(session.viewer)
        state = study.state
        image, layers = yield lambda _: load_layer_data(state, image)
        if session.view is previous and _can_reuse(session, previous, layers):
            study.apply(apply_segmentation(study.state, image))
            _reuse_layers(session, previous, image, layers)
    if session.get_view(image) is None or session.view is previous:
        yield from show_study_image(session, study, image)
        # A reader adjusts the contrast, and does not paint.
        session.viewer.layers.selection.active = session.require_view().image_layers[0]
    # A series keeps the contrast of its first dilution, or each would look equally bright.
    is_diluted = image.record.options.dilution != images[0].record.options.dilution
    view = session.require_view()
    _fit_contrast(view, images[0] if is_diluted else view.image)


@Step
def prepare_well(viewer: ViewerModel, specimen: str) -> StepCoroutine[None]:
    """Read and classify a well's first field in advance, so that `show_well` need not wait.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    specimen : str
        The name of an item of `worklist`.
    """
    study = workspace(viewer).study
    for image in (
        yield partial(study.state.ensure_labels, list_well_images(study.state, specimen)[:1])
    ):
        if image.label_index is not None:
            study.apply(apply_segmentation(study.state, image))
            yield partial(_classify_cells, study.state, study.state.get_latest_image(image))


def _classify_cells(state: StudyState, image: StudyImage, _: object) -> None:
    thumbnails.get_well_limits(image)
    if state.model is not None:
        get_predictions(state, image, state.model)
        is_negative_well(state, image, state.model)


def show_outlines(viewer: ViewerModel, is_shown: bool = True) -> None:
    """Show or hide the cells' outlines on the current image, and on the wells that follow.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    is_shown : bool
        False hides them.
    """
    session = workspace(viewer)
    if (view := session.view) is not None:
        for layer in list_derived_layers(session.viewer, view.image_layers[0]):
            if get_role(layer) in _OUTLINE_ROLES and layer.visible != is_shown:
                set_visibility(layer, is_shown)


def _can_reuse(session: Workspace, view: View, layers: list[LayerData]) -> bool:
    """Return whether the layers of `view` have the form of `layers`, and hold no edits."""
    derived = list_derived_layers(session.viewer, view.image_layers[0])
    forms = [
        (item.data.shape, item.data.dtype) for item in view.image_layers if not item.multiscale
    ]
    return (
        view.is_managed
        and not view.image.has_label_edits
        and forms == [(data.shape, data.dtype) for data, _, _ in layers]
        and all(get_role(layer) in (*_OUTLINE_ROLES, CLASSES_ROLE) for layer in derived)
        and not any(map(is_renamed, derived))
    )


def _reuse_layers(
    session: Workspace, previous: View, image: StudyImage, layers: list[LayerData]
) -> None:
    viewer, image_layers = session.viewer, previous.image_layers
    session.views.remove(previous)
    for layer, (data, style, _) in zip(image_layers, layers, strict=True):
        layer.data, layer.name = data, style["name"]
    for layer in list_derived_layers(viewer, image_layers[0]):
        binding = get_binding(layer)
        layer.name = f"{image_layers[0].name} {binding.role}"
        binding.name = layer.name
        if isinstance(layer, Labels) and binding.role != "cells" and layer.data.any():
            # The classes are those of the previous well, until the next refresh.
            edit_layer_data(layer, lambda pixels: pixels.fill(0))
        binding.rendered_from = None
    view = session.add_view(View(previous.study, image, image_layers, is_managed=True))
    session.make_current(view.study, image)
    view.show_labels(viewer, view.image.cells)
    session.regions.sync_with_view(viewer, view, force=True)


def _fit_contrast(view: View, reference: StudyImage) -> None:
    layer, *other_channels = view.image_layers
    binding = get_binding(layer)
    if not other_channels and binding.style in (None, tuple(layer.contrast_limits)):
        layer.contrast_limits = thumbnails.get_well_limits(reference)
        binding.style = tuple(layer.contrast_limits)

"""Selecting the current image, and setting its recipe, pixel size, stack kind and cell masks."""

from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.masks import split_label_planes
from napari_cellclass.image.stack import StackKind, validate_stack_options
from napari_cellclass.layers.binding import get_role
from napari_cellclass.layers.camera import fit_view_to_layer
from napari_cellclass.layers.conversion import Images, get_full_resolution, validate_alignment
from napari_cellclass.layers.step import Step, StepCoroutine, unwrap_proxy
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.recipes import Recipe, RecipeLike, get_recipe
from napari_cellclass.study import settings as study_settings


def pick_image(viewer: ViewerModel, image_layer: Images) -> str:
    """Make `image_layer` the current image.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.

    Returns
    -------
    str
        The name of its recipe.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.pick_image(viewer, image)
    'he'
    """
    session = workspace(viewer)
    previous_view = session.view
    session.focus_view(view := session.bind_image(image_layer))
    if previous_view not in (None, view) and view.uses_viewport:
        fit_view_to_layer(session.viewer, view.image_layers[0])
    return session.study.recipe.name


def set_recipe(viewer: ViewerModel, recipe: RecipeLike | None = None, **settings: Any) -> Recipe:
    """Change the recipe, or some of its settings. The annotations are kept.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    recipe : name, path or Recipe, optional
        Defaults to the study's recipe. A name selects the built-in recipe, without overrides.
    **settings
        Recipe settings to override, such as ``cell_size=30``.

    Returns
    -------
    Recipe
        The study's new recipe.
    """
    session = workspace(viewer)
    resolved_recipe = get_recipe(recipe or session.study.recipe).with_settings(**settings)
    session.apply_state(
        study_settings.set_recipe(session.state, resolved_recipe).update(pending_settings={})
    )
    return session.study.recipe


def tune(viewer: ViewerModel, image_layer: Images, **settings: Any) -> Recipe:
    """Override recipe `settings` as the step widgets do, without invalidating the active model.

    A loaded model's measurement settings, and the feature families once a cell is annotated, stay
    pending until Train and predict trains the next model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    **settings
        Recipe settings to override, such as ``cell_size=30``.

    Returns
    -------
    Recipe
        With all overrides applied, including pending ones.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.tune(viewer, image, tau=5).tau
    5.0
    """
    study = workspace(viewer).bind_image(image_layer).study
    study.apply(study_settings.override_settings(study.state, **settings))
    return study.state.pending_recipe


def set_pixel_size(viewer: ViewerModel, microns: float | None) -> None:
    """Set the pixel size of the current image to `microns`.

    It also applies to the study's other images with the same size, or likewise without one.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    microns : float or None
        µm per pixel. None restores the size in each image's metadata.
    """
    session = workspace(viewer)
    session.require_view().image.stack.with_pixel_size(microns)  # raises for an invalid size
    session.apply_state(study_settings.set_pixel_size(session.state, microns))


@Step
def set_stack(
    viewer: ViewerModel, image_layer: Images, kind: StackKind | None, z_step: float | None = None
) -> StepCoroutine[None]:
    """Set the `kind` of plane axis for `image_layer` and the study's other stacks.

    Images that the plugin segmented are segmented again. Annotations are kept.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    kind : {"z", "time", "planes"} or None
        Along z, a cell is one object. None restores the axes of the file or the layer.
    z_step : float, optional
        Plane spacing in µm. It overrides that of the file or the layer.

    Examples
    --------
    >>> import numpy as np
    >>> image = viewer.add_image(np.zeros((6, 32, 32)))
    >>> layers.set_stack(viewer, image, "z", 2.0)
    >>> layers.workspace(viewer).study.shown.stack.axes[0]
    Axis(name='Z', size=6, spacing=2.0)
    """
    validate_stack_options(kind, z_step)
    if kind == "max":
        raise CellClassError("A projection changes the layer: use open_folder(..., stack='max').")
    session = workspace(viewer)
    view = session.bind_image(image_layer, is_stack=kind is not None)
    study = view.study
    previous_state = view.study.state
    views = [
        study_view
        for study_view in session.views
        if study_view.study is study
        and study_view.source_layer is not None
        and not study_view.uses_viewport
    ]
    for study_view in views:
        study_view.invalidate_labels()
    study.apply(study_settings.set_stack(previous_state, view.image, kind, z_step))
    for study_view in views:
        if study_view.image.label_index is None:
            label_index = yield partial(
                study_view.image.find_cells, study.recipe, study.state.loaded_spec
            )
            study_view.replace_labels(session.viewer, label_index, study.recipe)
        elif not get_role(study_view.source_layer):
            yield from study_view.sync_from_layer(session.viewer)
        elif study_view.image is not previous_state.get_latest_image(study_view.image):
            study_view.show_labels(session.viewer, study_view.image.cells)


def use_whole_cells(viewer: ViewerModel, whole_cells: Layer | None) -> None:
    """Bound the current image's cytoplasm by a copy of the labels in `whole_cells`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    whole_cells : Labels or Image layer, or None
        A nucleus belongs to the cell that it overlaps most. None restores the default band.
    """
    session = workspace(viewer)
    cell_labels = None
    view = session.require_view()
    if whole_cells is not None:
        view.reject_slide()
        labels = get_full_resolution(unwrap_proxy(whole_cells))
        split_label_planes(labels, view.image.stack)  # raises if the shapes differ
        validate_alignment(view.image_layers[0], unwrap_proxy(whole_cells))
        cell_labels = LabelIndex.from_copy(labels)
    view.store_image(view.image.with_labels(whole_cells=cell_labels, cell_mask=None))

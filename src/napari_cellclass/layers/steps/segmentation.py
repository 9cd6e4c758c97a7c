"""Segmenting cells, importing labels from another tool's layer, and measuring them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer

from napari_cellclass._utils.progress import Progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.titles import is_main_feature
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.binding import get_role, hide_previews
from napari_cellclass.layers.conversion import Images, get_layer_units, validate_alignment
from napari_cellclass.layers.step import Step, StepCoroutine, unwrap_proxy
from napari_cellclass.layers.steps import slides
from napari_cellclass.layers.steps.annotation import apply_pending_annotations
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.volume_labels import resolve_volumes
from napari_cellclass.recipes import SEGMENTATION_SETTINGS, FamilyName, Recipe, RecipeLike
from napari_cellclass.study.settings import override_settings, resolve_recipe, set_recipe

_MAX_DISPLAYED_FEATURES = 40  # above this many features, the layer gets only the main ones
_MAIN_FAMILIES = ("shape", "intensity")


@Step
def segment(
    viewer: ViewerModel,
    image_layer: Images,
    recipe: RecipeLike | None = None,
    *,
    crops: bool | None = None,
    **settings: Any,
) -> StepCoroutine[Labels]:
    """Segment the cells of `image_layer`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    recipe : name, path or Recipe, optional
        Defaults to the study's recipe, or to one proposed from the image.
    crops : bool, optional
        Whether each plane shows one cell. By default, the current value is kept.
    **settings
        Recipe settings to override, such as ``cell_size=30``.

    Returns
    -------
    Labels layer
        In a stack, labels are sequential across planes. A cell's per-plane label, which exports
        use, is `source_label` in the table once the cell is measured or classified.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.segment(viewer, image, "he").name
    'synthetic follicle cells'
    """
    session = workspace(viewer)
    view = session.bind_image(image_layer, recipe, crops=crops)
    resolved_recipe = resolve_recipe(view.study.state, recipe, **settings)
    layer, messages = yield from segment_view(session, view, resolved_recipe)
    view.study.apply(set_recipe(view.study.state, resolved_recipe))
    session.add_messages(messages)
    return layer


def segment_view(
    session: Workspace, view: View, recipe: Recipe
) -> StepCoroutine[tuple[Labels, list[str]]]:
    """Segment the image of `view` with `recipe`. Return the labels layer and any warnings."""
    spec = view.study.state.loaded_spec
    hide_previews(session.viewer, view.image_layers[0])
    if view.uses_viewport:
        yield from slides.analyse_slide(
            session, view, Pipeline(recipe.segmentation_only, spec), segments=True
        )
        return view.labels_layer, []
    yield from view.sync_from_layer(session.viewer)
    label_index = yield partial(view.image.find_cells, recipe, spec)
    layer, messages = view.replace_labels(session.viewer, label_index, recipe)
    messages += resolve_volumes(view.image.build_input()).warnings
    if not len(label_index):
        messages.append(
            "No cells were found. Try another recipe, channel, cell size or sensitivity."
        )
    return layer, messages


@Step
def use_cells(
    viewer: ViewerModel,
    image_layer: Images,
    cells: Layer,
    recipe: RecipeLike | None = None,
    **settings: Any,
) -> StepCoroutine[Labels]:
    """Use `cells`, another tool's labels or a binary mask, as the labels of `image_layer`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    cells : Labels or Image layer
        Labels from any tool, or a binary mask.
    recipe : name, path or Recipe, optional
        Defaults to the study's recipe, or to one proposed from the image.
    **settings
        Recipe settings to override, such as ``cell_size=30``.

    Returns
    -------
    Labels layer
        The layer for the feature table: `cells` itself or, if its labels are very large or repeat
        across planes, a derived layer with `source_label` and `plane` columns.
    """
    view = yield from bind_labels(viewer, image_layer, cells, recipe)
    view.study.apply(
        set_recipe(view.study.state, resolve_recipe_for_labels(view, recipe, **settings))
    )
    view.show_as_contours()
    return view.labels_layer


@Step
def measure(
    viewer: ViewerModel,
    image_layer: Images,
    cells: Layer,
    recipe: RecipeLike | None = None,
    *,
    features: Sequence[FamilyName] | None = None,
    all_features: bool | None = None,
    **settings: Any,
) -> StepCoroutine[pd.DataFrame]:
    """Write the cells' features as their layer's table, in the layer's units.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image_layer : Image layer, or a list of them
        The image. The layers of a list are its channels.
    cells : Labels or Image layer
        Labels from any tool, or a binary mask.
    recipe : name, path or Recipe, optional
        Defaults to the study's recipe, or to one proposed from the image.
    features : list of str, optional
        Feature families, in place of the recipe's.
    all_features : bool, optional
        Whether the layer gets hundreds of columns, which napari's table is slow to show, or only
        size, shape and stain. Defaults to True if `features` is set.
    **settings
        Recipe settings to override, such as ``cell_size=30``.

    Returns
    -------
    DataFrame
        That table, with every feature.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.measure(viewer, image, truth, features=["shape"])["unit"][1]
    'um'
    """
    view = yield from bind_labels(viewer, image_layer, cells, recipe)
    study = view.study
    if features is not None:
        settings["features"] = features
    pending_settings = (
        {} if recipe else dict(study.state.pending_settings) | {"features": study.recipe.features}
    )
    resolved_recipe = resolve_recipe_for_labels(view, recipe, **pending_settings | settings)
    write_all_features = features is not None if all_features is None else all_features
    table = yield from write_features(view, resolved_recipe, all_features=write_all_features)
    if recipe is None:
        study.apply(override_settings(study.state, **settings))
    elif not study.state.loaded_model:
        study.apply(set_recipe(study.state, resolved_recipe))
    layer_table = view.labels_layer.features
    hidden_columns = [name for name in table if name not in layer_table]
    return (
        pd.concat([layer_table, table[hidden_columns]], axis=1) if hidden_columns else layer_table
    )


def write_features(
    view: View, recipe: Recipe, *, all_features: bool
) -> StepCoroutine[pd.DataFrame]:
    """Write all or only the main features to the layer's table, and return all of them."""
    image = view.image
    is_relabelled = view.is_relabelled
    image_input = (
        slides.get_labelled_input(view) if view.uses_viewport else image.build_labelled_input()
    )
    families = recipe.features or ("shape",)
    builtin_recipe = recipe.with_settings(features=families, columns=())
    pipeline = Pipeline(
        builtin_recipe, units=get_layer_units([view.image_layers[0], view.source_layer], image)
    )

    def measure_features(progress: Progress) -> tuple[pd.DataFrame, list[str]]:
        def run_pipeline(selected_pipeline: Pipeline) -> Measurement:
            builtin_input = image_input._replace(user_columns=None)
            return selected_pipeline.analyse_images(
                builtin_input, keep_labels=False, progress=progress
            ).measurement

        table = (measurement := run_pipeline(pipeline)).to_user_table()
        names = measurement.features.names
        published = _list_published_columns(names, families)
        table = table[[*published, *table.columns.drop(published)]]
        if all_features or len(names) <= _MAX_DISPLAYED_FEATURES:
            return table, []
        if not any(map(is_main_feature, names)):
            main_measurement = run_pipeline(
                replace(pipeline, recipe=builtin_recipe.with_settings(features=_MAIN_FAMILIES))
            )
            table = table.assign(
                **main_measurement.to_user_table()[
                    list(filter(is_main_feature, main_measurement.features.names))
                ]
            )
        return table, [
            name for name in names if not is_main_feature(name) and name not in published
        ]

    table, hidden_columns = yield measure_features
    if view.uses_viewport:
        slides.set_slide_features(view.labels_layer, table.drop(columns=hidden_columns))
        return table.set_axis(table["label"].to_numpy())
    table = table if image.cells.is_3d else table.drop(columns="plane")
    table = feature_table.build_cell_table(table, image.cells, is_relabelled)
    feature_table.merge_features(view.labels_layer, table.drop(columns=hidden_columns), "features")
    view.measurement_inputs = image.cells, recipe, all_features
    return table


def _list_published_columns(names: Sequence[str], families: Sequence[str]) -> list[str]:
    """Return the features among `names` that the published methods train on."""
    published = [name for name in names if name.startswith(("tlbc_", "spectral_"))]
    if "tlbc" in families:
        published.append("positive")
    if "spectral" in families:
        published = [name for name in ("area", "perimeter") if name in names] + published
    return published


def bind_labels(
    viewer: ViewerModel, image_layer: Images, cells: Layer, recipe: RecipeLike | None
) -> StepCoroutine[View]:
    """Make `image_layer` current, read its labels from `cells`, and return its view."""
    session = workspace(viewer)
    cells = unwrap_proxy(cells)
    if not isinstance(cells, Labels | ImageLayer) or getattr(cells, "rgb", False):
        raise CellClassError("Select the cells' Labels layer, or use Find cells first.")
    view = session.bind_image(image_layer, recipe, cells=cells)
    if cells is not view.source_layer and cells is not view.labels_layer:
        validate_alignment(view.image_layers[0], cells)
    if view.uses_viewport:
        view.bind_lazy_labels(cells)
        return view
    yield from view.sync_from_layer(session.viewer, None if cells is view.labels_layer else cells)
    apply_pending_annotations(view, cells)
    view.read_user_columns()
    return view


def resolve_recipe_for_labels(view: View, recipe: RecipeLike | None, **settings: Any) -> Recipe:
    """Resolve `recipe` for existing labels, keeping the settings that segmented them."""
    current_recipe = view.study.recipe
    if recipe is None:
        return current_recipe.with_settings(**settings)
    resolved_recipe = resolve_recipe(view.study.state, recipe)
    retained_settings = {"channel": resolved_recipe.channel or current_recipe.channel}
    if (
        isinstance(recipe, str)
        and view.source_layer is not None
        and get_role(view.source_layer) == "cells"
    ):
        retained_settings |= {name: getattr(current_recipe, name) for name in SEGMENTATION_SETTINGS}
    return resolved_recipe.with_settings(**retained_settings | settings)

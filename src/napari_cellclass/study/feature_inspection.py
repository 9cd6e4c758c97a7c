"""Feature inspection: importance ranking, feature selection and per-cell values for plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Float64, Mask
from napari_cellclass.assays.class_names import ANNOTATED
from napari_cellclass.classification.importance import compute_class_means, project_cells
from napari_cellclass.classification.training_set import is_learnable
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import (
    USER_COLUMN_PREFIX,
    list_column_names,
    match_column_names,
)
from napari_cellclass.features.titles import format_feature_title
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.preprocessing import compute_preprocessing
from napari_cellclass.recipes import RECIPES
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.review import NO_CELLS_MESSAGE, CellList
from napari_cellclass.study.state import StudyState

PROJECTION_AXES = ("classifier axis 1", "classifier axis 2")


@dataclass(frozen=True, eq=False)
class CellPlot:
    """One or two feature values for every cell of a study."""

    cells: CellList
    values: Float64  # (cells, 1 or 2)
    titles: tuple[str, ...]
    is_annotated: Mask


class FeatureGroup(NamedTuple):
    family: str | None  # None for user columns
    title: str
    titles: dict[str, str]  # by feature name
    enabled_features: set[str]


def list_feature_groups(state: StudyState) -> list[FeatureGroup]:
    """List the features available for training.

    No cells are measured, because measurement fails if a user column is missing.
    """
    image = _require_segmented_image(state)
    recipe = state.recipe
    spec = compute_preprocessing(image.stack.representative_plane, recipe, state.loaded_spec).spec
    channels = spec.channels
    user_columns = dict.fromkeys(
        [
            *recipe.columns,
            *(
                image.record.labels.user_columns.numeric_names
                if image.record.labels.user_columns
                else ()
            ),
        ]
    )
    titles = {USER_COLUMN_PREFIX + name: name for name in user_columns}
    used = {USER_COLUMN_PREFIX + name for name in recipe.columns}
    groups = [FeatureGroup(None, "your own columns", titles, used)] if user_columns else []
    families = dict.fromkeys([*recipe.features, *RECIPES.get(recipe.name, recipe).features])
    for name in families:
        columns = ["volume"] if name == "shape" and image.cells.is_3d else []
        columns += filter(
            is_learnable, list_column_names(recipe, name, channels, is_compact=spec.compact)
        )
        used = (
            set(columns) - match_column_names(columns, recipe.leave_out)
            if name in recipe.features
            else set()
        )
        groups.append(
            FeatureGroup(
                name,
                name,
                {column: format_feature_title(column, channels) for column in columns},
                used,
            )
        )
    return groups


def build_feature_settings(
    groups: Sequence[FeatureGroup], selected: set[str]
) -> dict[str, list[str]]:
    """Return the recipe settings that restrict training to the `selected` features."""
    builtin_groups = [group for group in groups if group.family and selected & group.titles.keys()]
    user_columns = (name for group in groups if group.family is None for name in group.titles)
    return {
        "features": [group.title for group in builtin_groups],
        "columns": [
            name.removeprefix(USER_COLUMN_PREFIX) for name in user_columns if name in selected
        ],
        "leave_out": [
            name for group in builtin_groups for name in group.titles if name not in selected
        ],
    }


def rank_features(state: StudyState) -> pd.DataFrame:
    """Return a table of the features that can be plotted, by descending importance."""
    image = _require_segmented_image(state)
    model = _get_visible_model(state)
    analysis = state.get_analysis(image, state.model)
    measurement = analysis.measurement
    channels = analysis.planes[0].preprocessing.spec.channels
    numeric_columns = measurement.cells.select_dtypes(["number", "bool"])
    user_columns = [name for name in numeric_columns if name.startswith(USER_COLUMN_PREFIX)]
    names = dict.fromkeys(
        [*measurement.features.names, *measurement.native_features.names, *user_columns]
    )
    table = pd.DataFrame({"feature": list(filter(is_learnable, names))})
    table["title"] = [format_feature_title(name, channels) for name in table["feature"]]
    table["importance"] = 0.0
    table["highest_in"] = ""
    if model is not None:
        columns = model.description.columns
        highest_class_indices = compute_class_means(model.classifier).argmax(axis=0)
        for name, values in (
            ("importance", model.importances),
            ("highest_in", np.array(model.trained_classes, object)[highest_class_indices]),
        ):
            table[name] = table["feature"].map(pd.Series(values, columns)).fillna(table[name])
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def build_cell_plot(state: StudyState, features: Sequence[str]) -> CellPlot:
    images = state.segmented_images
    cells, table = CellList.from_images(state, images)
    values = [
        np.concatenate([get_feature_values(state, image, name) for image in images])
        for name in features
    ]
    titles = tuple(format_feature_caption(state, name) for name in features)
    return CellPlot(cells, np.transpose(values), titles, (table["source"] == ANNOTATED).to_numpy())


def get_feature_values(state: StudyState, image: StudyImage, feature: str) -> Float64:
    """Return `feature` per cell of `image` in native units, or NaN if only other images have it."""
    measurement = state.get_analysis(image, state.model).measurement
    if feature in PROJECTION_AXES:
        if (model := _get_visible_model(state)) is None:
            raise CellClassError("The classifier axes need a model. Annotate two classes first.")
        coordinates = image.cache.get_or_compute(
            "projection",
            (measurement, model),
            lambda: project_cells(model.classifier, measurement.features),
        )
        return coordinates[:, PROJECTION_AXES.index(feature)]
    for name in (feature, USER_COLUMN_PREFIX + feature):
        if (matches := measurement.get_reported_features(name.__eq__)).names:
            return np.asarray(matches.values[:, 0], float)
        if name.startswith(USER_COLUMN_PREFIX) and name in measurement.cells:
            return np.asarray(pd.to_numeric(measurement.cells[name], errors="coerce"), float)
    if image.key == _require_segmented_image(state).key:
        raise CellClassError(
            f"These cells have no feature '{feature.removeprefix(USER_COLUMN_PREFIX)}'."
        )
    return np.full(len(measurement), np.nan)


def format_feature_caption(state: StudyState, feature: str) -> str:
    if (
        feature in PROJECTION_AXES
        and (model := state.model) is not None
        and len(model.classes) == 2
    ):
        return ("← {}   {} →".format(*model.classes), "novelty")[PROJECTION_AXES.index(feature)]
    preprocessing = (
        state.get_analysis(_require_segmented_image(state), state.model).planes[0].preprocessing
    )
    return format_feature_title(feature, preprocessing.spec.channels, preprocessing.length_unit)


def _get_visible_model(state: StudyState) -> Model | None:
    model = state.model
    return model if model is not None and model.has_classifier and not state.blind else None


def _require_segmented_image(state: StudyState) -> StudyImage:
    if state.current_image is None or state.current_image.label_index is None:
        raise CellClassError(NO_CELLS_MESSAGE)
    return state.current_image

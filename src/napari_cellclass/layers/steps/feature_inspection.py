"""Feature inspection: importance, plots, and feature overlays on the image."""

import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels

from napari_cellclass._utils.arrays import Array
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.cytoplasm import label_cytoplasm
from napari_cellclass.image.components import apply_lut
from napari_cellclass.image.masks import load_integer_labels, split_label_planes
from napari_cellclass.layers.binding import (
    add_or_update_layer,
    list_derived_layers,
    preserve_active_layer,
)
from napari_cellclass.layers.slide_overlay import load_displayed_cells
from napari_cellclass.layers.step import (
    Step,
    StepCoroutine,
    compute_on_cells,
    ensure_labels,
)
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.study import feature_inspection
from napari_cellclass.study.feature_inspection import PROJECTION_AXES, CellPlot

_CLIP_PERCENTILE = 1  # percent clipped at each end, so that outliers do not set the contrast limits


@Step
def separating_features(viewer: ViewerModel) -> StepCoroutine[pd.DataFrame]:
    """List the current cells' features by descending importance to the model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    DataFrame
        Each `feature` with its `title` in plain words, its `importance`, and the class that it is
        `highest_in`.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.teach(truth, {1: "a", 2: "a", 3: "b", 4: "b"})
    >>> model = layers.train(viewer, image, truth)
    >>> layers.separating_features(viewer)["feature"][0] == model.importance["feature"][0]
    True
    """
    return compute_on_cells(workspace(viewer).study, feature_inspection.rank_features)


@Step
def plot_cells(
    viewer: ViewerModel, x: str | None = None, y: str | None = None
) -> StepCoroutine[CellPlot]:
    """Return the features `x` and `y` of every segmented cell of the study, for plotting.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    x : str, optional
        A feature or a user column. Defaults to the classifier's projection.
    y : str, optional
        A second feature or user column.

    Returns
    -------
    CellPlot
        Its `.values` have a row for each of its `.cells`, a list that `teach_cells` takes.
    """
    axis_features = [name for name in (x, y) if name is not None]
    features = PROJECTION_AXES if x is None else axis_features
    return compute_on_cells(workspace(viewer).study, feature_inspection.build_cell_plot, features)


@Step
def colour_by(viewer: ViewerModel, feature: str | None) -> StepCoroutine[ImageLayer | None]:
    """Colour the current image's cells by `feature`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    feature : str or None
        A built-in feature or a user column. None removes the feature layer.

    Returns
    -------
    Image layer or None
        Each cell's value, and NaN between the cells.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> _ = layers.use_cells(viewer, image, truth)
    >>> layers.colour_by(viewer, "area").metadata["feature"]
    'area (µm²)'
    """
    session = workspace(viewer)
    view = session.require_view()
    image_layer = view.image_layers[0]
    if feature is None:
        for layer in filter(
            view.can_remove, list_derived_layers(session.viewer, image_layer, "feature")
        ):
            session.viewer.layers.remove(layer)
        return None
    image, sequential_labels, _, geometry = yield from load_displayed_cells(session.viewer, view)
    state = (yield from ensure_labels(view.study)).with_images(image)

    def render_feature(_: object) -> tuple[Array, Array, str]:
        values = feature_inspection.get_feature_values(state, image, feature)
        feature_image = apply_lut(np.r_[np.nan, values].astype(np.float32), sequential_labels)
        return (
            feature_image,
            values[np.isfinite(values)],
            feature_inspection.format_feature_caption(state, feature),
        )

    feature_image, values, caption = yield render_feature
    style = {"colormap": "viridis", "rgb": False, "contrast_limits": (0, 1)}
    data = feature_image.reshape(geometry.shape)
    with preserve_active_layer(session.viewer):
        layer = add_or_update_layer(
            session.viewer, image_layer, "feature", ImageLayer, data, geometry.transform, **style
        )
        session.viewer.layers.move(session.viewer.layers.index(layer), len(session.viewer.layers))
    low, high = (
        np.percentile(values, [_CLIP_PERCENTILE, 100 - _CLIP_PERCENTILE]) if len(values) else (0, 1)
    )
    layer.contrast_limits_range = layer.contrast_limits = (
        low,
        max(high, low + 1e-6 * (abs(low) + 1)),
    )
    layer.metadata["feature"] = caption
    layer.colorbar.visible = True
    layer.visible = True
    return layer


@Step
def show_cytoplasm(viewer: ViewerModel) -> StepCoroutine[Labels]:
    """Show where the `cytoplasm` family measures, around the current image's nuclei.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    Labels layer
        With the same labels as the cells' layer.
    """
    session = workspace(viewer)
    view = session.require_view()
    image, sequential_labels, labels, geometry = yield from load_displayed_cells(
        session.viewer, view
    )
    state = view.study.state
    ids = np.r_[0, labels]

    def render_cytoplasm(_: object) -> Array:
        preprocessing = state.get_analysis(image, state.model).planes[0].preprocessing
        cells = Cells.from_labels(sequential_labels)
        cell_mask = image.build_input().cell_mask
        if cell_mask is not None and (preprocessing.spec.whole_cells or state.model is None):
            cells = cells.with_cell_labels(
                list(map(load_integer_labels, split_label_planes(cell_mask, image.stack)))
            )
        cells.zoom[:] = preprocessing.zoom
        return np.asarray(
            apply_lut(ids[np.r_[0, cells.ids]].astype(np.int32), label_cytoplasm(cells))
        )

    data = (yield render_cytoplasm).reshape(geometry.shape)
    image_layer = view.image_layers[0]
    with preserve_active_layer(session.viewer):
        layer = add_or_update_layer(
            session.viewer, image_layer, "cytoplasm", Labels, data, geometry.transform, opacity=0.35
        )
    layer.editable = False
    layer.visible = True
    return layer

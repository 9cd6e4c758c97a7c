"""Moving the camera to an image, or to a part of one."""

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cellclass._utils.arrays import Array


def fit_view_to_corners(
    viewer: ViewerModel, corners: Array, canvas_fraction: float = 0.95, min_extent: float = 1e-9
) -> None:
    """Centre the world (y, x) `corners`, and let them fill `canvas_fraction` of the canvas.

    The zoom is at most that of a square with the edge length `min_extent`.
    """
    canvas_size = np.array(viewer.canvas.viewbox_size(viewer.layers))
    viewer.scene.camera.center = tuple(corners.mean(axis=0))
    viewer.scene.camera.zoom = canvas_fraction * min(
        canvas_size / np.ptp(corners, axis=0).clip(min_extent)
    )


def fit_view_to_layer(viewer: ViewerModel, layer: Layer) -> None:
    """Show all of `layer`, with a scale bar if it has a unit, regardless of hidden layers."""
    viewer.reset_view()
    if viewer.dims.ndisplay == 2:
        fit_view_to_corners(viewer, layer.extent.world[:, -2:])
    viewer.canvas.overlays.scale_bar.visible = str(layer.units[-1]) != "pixel"

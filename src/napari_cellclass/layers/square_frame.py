"""The square of a centroblast audit on the canvas, with a ring on each confirmed centroblast."""

import numpy as np
from napari.layers import Labels, Shapes

from napari_cellclass.layers.binding import (
    add_or_update_layer,
    apply_transform,
    find_derived_layer,
    get_binding,
    list_derived_layers,
)
from napari_cellclass.layers.camera import fit_view_to_corners
from napari_cellclass.layers.shapes import MARKER_COLOUR
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace
from napari_cellclass.study.centroblast_audit import SquareSearch

_ROLE = "square"
_CANVAS_FRACTION = 0.8
_RING_RADIUS = 0.07  # as a fraction of the square's edge length
_LINE_WIDTH = 0.008  # as a fraction of the square's edge length


def show_audit_square(session: Workspace, search: SquareSearch | None) -> None:
    viewer = session.viewer
    previous_search = session.audit_square
    session.audit_square = search
    for view in session.views:
        _set_classes_hidden(
            session, view, hide=search is not None and view.image.key == search.image.key
        )
    if search is None or (square_view := session.get_view(search.image)) is None:
        return
    image_layer = square_view.image_layers[0]
    follicle, box, *_ = search.square
    edge_length = np.sqrt(box.area)
    transform = square_view.geometry.compute_crop_transform(0, 0)
    is_nearby = box.with_margin(round(edge_length), search.image.stack.plane_shape).contains_points(
        *search.confirmed_points.T
    )
    angles = np.linspace(0, 2 * np.pi, 24)
    ring = _RING_RADIUS * edge_length * np.column_stack([np.sin(angles), np.cos(angles)])
    edges = [np.vstack([outline, outline[:1]]) for outline in follicle.clip_to_box(box).contours]
    if (layer := find_derived_layer(viewer, image_layer, _ROLE)) is None:
        layer = add_or_update_layer(viewer, image_layer, _ROLE, Shapes, None, transform, ndim=2)
    layer.data = []
    apply_transform(layer, transform)
    rings = [centre + ring for centre in search.confirmed_points[is_nearby]]
    colours = [MARKER_COLOUR] * len(edges) + ["#ffd700"] * len(rings)
    layer.add_paths([*edges, *rings], edge_color=colours, edge_width=_LINE_WIDTH * edge_length)
    layer.editable = False
    layer.visible = True
    layer.opacity = 1
    if previous_search is None or (previous_search.image.key, previous_search.square.box) != (
        search.image.key,
        box,
    ):
        viewer.layers.selection.active = image_layer  # so that a click neither draws nor paints
        corners = square_view.to_world_corners(box)
        extent = edge_length * abs(image_layer.scale[-1])
        fit_view_to_corners(viewer, corners, _CANVAS_FRACTION, min_extent=extent)


def _set_classes_hidden(session: Workspace, view: View, *, hide: bool) -> None:
    """Hide or restore the labels layers: predictions and missing contours would bias the reader."""
    if not hide and not view.hides_classes:
        return
    view.hides_classes = hide
    for layer in view.list_layers(session.viewer):
        binding = get_binding(layer)
        if hide and isinstance(layer, Labels) and layer.visible:
            layer.visible = False
            binding.is_hidden_for_audit = True
        elif not hide and binding.is_hidden_for_audit:
            layer.visible = True
            binding.is_hidden_for_audit = False
    if not hide:
        for layer in list_derived_layers(session.viewer, view.image_layers[0], _ROLE):
            session.viewer.layers.remove(layer)
        session.request_refresh()

"""Conversion between Shapes layers and regions in image pixel coordinates."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Shapes

from napari_cellclass._utils.arrays import Array
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region, deduplicate_region_names
from napari_cellclass.layers.binding import (
    add_or_update_layer,
    apply_transform,
    find_derived_layer,
    preserve_active_layer,
)
from napari_cellclass.layers.conversion import to_plane_index
from napari_cellclass.layers.views import View

MARKER_COLOUR = "#00e5ff"  # of position markers: regions, audit squares and rings
_ELLIPSE_VERTEX_COUNT = 64
_MAX_DISPLAYED_VERTICES = 500  # per outline; napari triangulates in quadratic time
_EDGE_WIDTH = 2.5  # screen pixels
_VERTEX_TOLERANCE = 0.05  # maximum float32 rounding error of a vertex in napari, in pixels


def extract_polygons(view: View, shapes: Shapes) -> list[tuple[int, Array]]:
    """Return the plane index and the (y, x) vertices of each closed shape in `shapes`."""
    return [(plane, vertices) for _, plane, vertices in _list_closed_shapes(view, shapes)]


def extract_regions(
    view: View, shapes: Shapes, others: Sequence[Region] = ()
) -> tuple[Region, ...]:
    """Return `others`, then the shapes as regions. Shapes of one `name` are its parts or holes."""
    names = shapes.features.get("name", pd.Series(index=range(shapes.nshapes))).fillna("").tolist()
    outlines: dict[object, list[Array]] = defaultdict(list)
    for shape_index, _, vertices in _list_closed_shapes(view, shapes):
        outlines[str(names[shape_index]).strip() or shape_index].append(vertices)
    regions_by_name = {region.name: region for region in view.image.record.regions}
    regions = [*others]
    for name, polygons in outlines.items():
        named_region = regions_by_name.get(name) if isinstance(name, str) else None
        originals = named_region.contours if named_region else []
        polygons = [_restore_vertices(outline, originals) for outline in polygons]
        if named_region is None or [*map(id, polygons)] != [*map(id, originals)]:
            region_name = name if isinstance(name, str) else ""
            drawn_region = Region.from_contours(region_name, polygons)
            named_region = (
                replace(named_region, parts=drawn_region.parts) if named_region else drawn_region
            )
        regions.append(named_region)
    return normalise_regions(view, regions)


def normalise_regions(view: View, regions: list[Region]) -> tuple[Region, ...]:
    """Return `regions` with unique names, without those that have no area inside the image."""
    image_box = Box(0, 0, *view.image.stack.plane_shape)
    default_name = view.study.state.assay.region_name
    return deduplicate_region_names(
        [region for region in regions if region.parts and region.compute_area_in(image_box)],
        default_name,
    )


def compute_screen_pixel_size(viewer: ViewerModel, view: View) -> float:
    """Return the image pixels per screen pixel, rounded to a power of two."""
    return float(
        2 ** np.round(-np.log2(viewer.scene.camera.zoom * abs(view.image_layers[0].scale[-1])))
    )


def begin_drawing(viewer: ViewerModel, view: View, role: str, mode: str) -> Shapes:
    """Activate the Shapes layer of `role` for `view` in `mode`, adding it if necessary."""
    shapes = find_derived_layer(viewer, view.image_layers[0], role)
    if shapes is None:
        transform = view.geometry.compute_crop_transform(0, 0)
        style = {"face_color": "transparent", "edge_color": MARKER_COLOUR, "ndim": 2}
        shapes = add_or_update_layer(
            viewer, view.image_layers[0], role, Shapes, [], transform, **style
        )
    shapes.current_edge_width = _EDGE_WIDTH * compute_screen_pixel_size(viewer, view)
    viewer.layers.selection.active = shapes
    shapes.mode = mode
    return shapes


class RegionLayer:
    """The Shapes layer that displays and edits the current image's regions."""

    def __init__(self, on_drawn: Callable[[View, tuple[Region, ...]], None]) -> None:
        self.layer: Shapes = None
        self._view: View | None = None
        self._displayed_regions: tuple[Region, ...] = ()
        self._on_drawn = on_drawn

    def show_regions(self, viewer: ViewerModel, view: View) -> Shapes:
        transform = view.geometry.compute_crop_transform(0, 0)
        regions = _select_displayed(viewer, view)
        if self.layer not in viewer.layers:
            style = {"face_color": "transparent", "edge_color": MARKER_COLOUR, "opacity": 1}
            self.layer = viewer.add_shapes(name="regions", ndim=2, **style, **transform)
            self.layer.events.data.connect(self._on_data_changed)
        self._view = None  # `_on_data_changed` ignores events without a view
        layer = self.layer
        layer.data = []
        apply_transform(layer, transform)
        layer.current_edge_width = _EDGE_WIDTH * compute_screen_pixel_size(viewer, view)
        layer.add_polygons(
            [_simplify_outline(outline) for region in regions for outline in region.contours]
        )
        self._set_shape_names([region.name for region in regions for _ in region.contours])
        layer.visible = True
        self._view = view
        self._displayed_regions = regions
        viewer.layers.move(viewer.layers.index(layer), len(viewer.layers))
        return layer

    def sync_with_view(
        self, viewer: ViewerModel, view: View | None, *, force: bool = False
    ) -> None:
        """Redraw if `view` or its regions have changed, or if `force` is set."""
        regions = _select_displayed(viewer, view) if view else ()
        is_stale = force or view is not self._view or regions != self._displayed_regions
        if view is not None and is_stale and (regions or view is self._view):
            with preserve_active_layer(viewer):
                self.show_regions(viewer, view)
        elif view is not self._view and self.layer is not None:
            self._view = None
            self.layer.data = []
            self.layer.visible = False

    def update_edge_width(self, viewer: ViewerModel) -> None:
        """Keep the edge width constant on screen, so that edges do not cover a slide's cells."""
        if self._view is not None and self.layer in viewer.layers:
            width = _EDGE_WIDTH * compute_screen_pixel_size(viewer, self._view)
            if width != self.layer.current_edge_width:
                self.layer.current_edge_width = self.layer.edge_width = width
                self.layer.refresh()

    def _set_shape_names(self, names: list[str]) -> None:
        self.layer.features = pd.DataFrame({"name": pd.Series(names, dtype=object)})
        self.layer.feature_defaults = {"name": ""}
        self.layer.text = {
            "string": "{name}",
            "color": "#0070f0",  # contrasts with white, tissue and black backgrounds
            "size": 12,
            "anchor": "upper_left",
        }

    def _on_data_changed(self, event: Any) -> None:
        if (view := self._view) is None or event.action not in ("added", "removed", "changed"):
            return
        names = self.layer.features["name"].fillna("").tolist()
        if event.action == "added":  # a new shape starts with the name of the selected one
            previous_shape_count = sum(len(region.contours) for region in self._displayed_regions)
            names[previous_shape_count:] = [""] * len(names[previous_shape_count:])
            self.layer.features["name"] = names
        hidden_regions = [
            region for region in view.image.record.regions if region not in self._displayed_regions
        ]
        regions = extract_regions(view, self.layer, hidden_regions)
        self._displayed_regions = regions[len(hidden_regions) :]
        generated_names = [
            region.name for region in self._displayed_regions if region.name not in names
        ]
        if len(generated_names) == names.count(""):
            self._set_shape_names([name or generated_names.pop(0) for name in names])
        self._on_drawn(view, regions)


def _select_displayed(viewer: ViewerModel, view: View) -> tuple[Region, ...]:
    """Return the regions of the plane that is on the canvas."""
    regions = view.image.record.regions
    if all(region.position is None for region in regions):
        return regions
    plane = view.get_displayed_plane(viewer)
    return tuple(region for region in view.image.regions if region.is_on_planes(plane))


def _list_closed_shapes(view: View, shapes: Shapes) -> list[tuple[int, int, Array]]:
    """Return the index in `shapes`, the plane index and the vertices of each closed shape."""
    image_layer = view.image_layers[0]
    leading_shape = view.image.stack.label_shape[:-2]

    def to_image_coordinates(vertex: Array) -> Array:
        world = (0,) * image_layer.ndim + tuple(shapes.data_to_world(vertex))
        return np.asarray(image_layer.world_to_data(world[-image_layer.ndim :]))

    origin = to_image_coordinates(np.zeros(shapes.ndim))
    axes = np.array([to_image_coordinates(unit) - origin for unit in np.eye(shapes.ndim)])
    outlines = []
    for shape_index, (shape_type, data) in enumerate(
        zip(shapes.shape_type, shapes.data, strict=True)
    ):
        if shape_type != "line" and len(data) >= 3:
            points = origin + (_sample_ellipse(data) if shape_type == "ellipse" else data) @ axes
            plane = to_plane_index(points[0, : len(leading_shape)], leading_shape)
            outlines.append((shape_index, plane, points[:, -2:]))
    return outlines


def _simplify_outline(outline: Array) -> Array:
    """Return `outline` for display, with at most `_MAX_DISPLAYED_VERTICES`."""
    simplified = outline
    tolerance = 0.25  # pixels
    while len(simplified) > _MAX_DISPLAYED_VERTICES:
        simplified = cv2.approxPolyDP(outline.astype(np.float32), tolerance, closed=True)[:, 0]
        tolerance *= 2
    return simplified


def _restore_vertices(displayed: Array, originals: Sequence[Array]) -> Array:
    """Return the outline in `originals` that simplifies to `displayed`, or else `displayed`."""
    for original in originals:
        expected = _simplify_outline(original)
        if expected.shape == displayed.shape and np.allclose(
            expected, displayed, 0, _VERTEX_TOLERANCE
        ):
            return original
    return displayed


def _sample_ellipse(box: Array) -> Array:
    """Return polygon vertices for an ellipse, which napari stores as its bounding `box`."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)[:, None]
    half_axes = (box[1] - box[0]) / 2, (box[3] - box[0]) / 2
    return np.asarray(
        box.mean(axis=0) + np.cos(angles) * half_axes[0] + np.sin(angles) * half_axes[1]
    )

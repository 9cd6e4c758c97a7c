"""Slide overlays: class densities at low zoom, and the cells in the viewport at high zoom."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.parallel import THREAD_COUNT
from napari_cellclass._utils.progress import Progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.layers.binding import (
    CLASSES_ROLE,
    VIEWPORT_ROLE,
    add_or_update_layer,
    get_binding,
    list_derived_layers,
    preserve_active_layer,
    set_visibility,
)
from napari_cellclass.layers.class_overlay import (
    ClassOverlay,
    apply_contour_colours,
    compute_lut_indices,
    set_contour_tooltips,
)
from napari_cellclass.layers.conversion import LayerTransform
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.views import View
from napari_cellclass.models.model import Model
from napari_cellclass.results.cell_source import CELL_RADIUS, sort_by_distance
from napari_cellclass.study.cell_source import get_cell_source, select_cells
from napari_cellclass.study.densities import get_class_densities
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState

DENSITIES_ROLE = "densities"
_MAX_VIEWPORT_AREA = 3200**2  # maximum viewport area at which cells are drawn, in slide pixels
_GRID_SIZE = 128  # viewports snap to this grid, in pixels, so that a small pan reuses one
_CONTOUR_WIDTH = 2.2  # screen pixels


class Viewport(NamedTuple):
    """The bounding box and resolution at which a slide's cells are rendered."""

    box: Box
    stride: int  # downsampling factor
    contour_width: int  # in downsampled pixels

    @classmethod
    def from_camera(cls, viewer: ViewerModel, view: View) -> Self | None:
        """Return the camera's viewport, or None in 3-D or above `_MAX_VIEWPORT_AREA`."""
        camera = viewer.scene.camera
        shape = view.image.stack.plane_shape
        canvas_size = np.array(viewer.canvas.viewbox_size(viewer.layers))
        world_corners = np.tile(viewer.dims.point, (4, 1))
        corners = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
        world_corners[:, viewer.dims.displayed[-2:]] = (
            camera.center[-2:] + canvas_size / camera.zoom / 2 * corners
        )
        points = np.array([view.to_image_point(corner)[1:] for corner in world_corners])
        far_edges = -(-(points.max(axis=0) + 1) // _GRID_SIZE) * _GRID_SIZE
        box = Box(*points.min(axis=0).tolist(), *far_edges.tolist()).with_margin(
            0, shape, _GRID_SIZE
        )
        # Screen pixels per slide pixel.
        zoom = canvas_size[1] / max(np.hypot(*(points[1] - points[0])), 1)
        if not 0 < box.area <= _MAX_VIEWPORT_AREA or viewer.dims.ndisplay == 3:
            return None
        stride = 2 ** int(np.clip(np.log2(1.4 / zoom), 0, np.log2(_GRID_SIZE)))
        return cls(box, stride, max(1, round(_CONTOUR_WIDTH / zoom / stride)))

    @property
    def downsampled_box(self) -> Box:
        return Box(*(-(-edge // self.stride) for edge in self.box))


@dataclass(frozen=True)
class SlideOverlay:
    """The overlay data for a slide, computed without accessing layers."""

    viewport: Viewport | None
    densities: tuple[int, Array] | None = None  # bin size in pixels, and the bins' colours
    cell_subset: StudyImage | None = None
    class_overlay: ClassOverlay | None = None
    is_complete: bool = True  # whether all tiles in view have been analysed

    @classmethod
    def from_state(
        cls,
        state: StudyState,
        image: StudyImage,
        model: Model | None,
        viewport: Viewport | None,
        progress: Progress,
        *,
        incremental: bool,
    ) -> Self:
        """Compute the overlay. For low latency, `incremental` adds only `THREAD_COUNT` tiles."""
        shape = image.stack.plane_shape
        if viewport is None:
            if model is None or state.blind:
                return cls(None)
            if not (densities := get_class_densities(state, image, model)):
                return cls(None)
            render_densities = partial(densities.to_rgba, model.colours.values(), shape)
            return cls(
                None,
                (
                    densities.bin_size,
                    image.cache.get_or_compute(
                        "density picture", (id(densities), model), render_densities
                    ),
                ),
            )
        source = get_cell_source(state, image, model)
        tile_boxes = source.list_tile_boxes(
            viewport.box.with_margin(CELL_RADIUS // 2, shape), image.record.regions
        )
        pending_boxes = sort_by_distance(
            [tile_box for tile_box in tile_boxes if not source.is_ready(tile_box)], viewport.box
        )
        deferred_boxes = pending_boxes[THREAD_COUNT:] if incremental else []
        tile_boxes = [tile_box for tile_box in tile_boxes if tile_box not in deferred_boxes]
        if not tile_boxes:
            return cls(viewport)
        cell_subset = select_cells(image, source, tile_boxes, "in view", [viewport.box], progress)
        rasterize_labels = partial(
            state.get_analysis(cell_subset).planes[0].labels.rasterize_box,
            viewport.downsampled_box,
            viewport.stride,
        )
        lut_indices = cell_subset.cache.get_or_compute(
            "zones",
            (viewport,),
            lambda: compute_lut_indices(rasterize_labels(), viewport.contour_width),
        )
        class_overlay = ClassOverlay.from_state(state, cell_subset, model, lut_indices=lut_indices)
        return cls(viewport, None, cell_subset, class_overlay, not deferred_boxes)

    def show_layers(self, viewer: ViewerModel, view: View) -> Labels | None:
        image_layer = view.image_layers[0]
        geometry = view.geometry
        layer = None
        is_new = not list_derived_layers(viewer, image_layer, VIEWPORT_ROLE)
        view.cell_subset = self.cell_subset
        view.study.apply(view.study.state.update(viewport_box=self.viewport and self.viewport.box))
        if self.viewport is not None and (class_overlay := self.class_overlay) is not None:
            box, stride, _ = self.viewport
            top, left, bottom, right = self.viewport.downsampled_box
            transform = geometry.compute_crop_transform(box.top, box.left, stride)
            shape = bottom - top, right - left
            viewport_key = (
                self.viewport,
                image_layer.affine.affine_matrix.tobytes(),
                transform["translate"].tolist(),
            )
            layer = class_overlay.render_layer(
                viewer,
                image_layer,
                shape,
                transform,
                VIEWPORT_ROLE,
                class_overlay.contour_lut,
                live=viewport_key == view.viewport_key,
            )
            view.viewport_key = viewport_key
            apply_contour_colours(layer, class_overlay.colours)
            set_contour_tooltips(layer, class_overlay.colours, view)
            if is_new:
                for full_layer in (
                    view.labels_layer,
                    *list_derived_layers(viewer, image_layer, CLASSES_ROLE),
                ):
                    if full_layer is not None:
                        full_layer.visible = False  # slow to render, and beneath the viewport layer
                viewer.tooltip.visible = True
        if self.densities is not None:
            bin_size, density_image = self.densities
            if not any(
                role_layer.data is density_image
                for role_layer in list_derived_layers(viewer, image_layer, DENSITIES_ROLE)
            ):
                transform = geometry.compute_bin_transform(bin_size)
                with preserve_active_layer(viewer):
                    add_or_update_layer(
                        viewer,
                        image_layer,
                        DENSITIES_ROLE,
                        ImageLayer,
                        density_image,
                        transform,
                        rgb=True,
                    )
        default_selections = image_layer, view.labels_layer, None
        for role, content in (
            (VIEWPORT_ROLE, self.class_overlay),
            (DENSITIES_ROLE, self.densities),
        ):
            should_show = content is not None and not view.hides_classes
            for role_layer in list_derived_layers(viewer, image_layer, role)[:1]:
                # Otherwise keep the visibility that the user set.
                if get_binding(role_layer).is_visible_when_current != should_show or (
                    is_new and role_layer is layer
                ):
                    set_visibility(role_layer, should_show)
                    if (
                        should_show
                        and role_layer is layer
                        and viewer.layers.selection.active in default_selections
                    ):
                        viewer.layers.selection.active = layer  # tooltips need the active layer
        return layer


class DisplayedCells(NamedTuple):
    image: StudyImage  # holds the displayed cells
    sequential_labels: Array  # (plane, y, x): each cell's row, from 1
    labels: Array  # the displayed label of each row
    geometry: LayerTransform


def load_displayed_cells(viewer: ViewerModel, view: View) -> StepCoroutine[DisplayedCells]:
    """Return all cells of a field, or those of a slide that are in view."""
    if not view.uses_viewport:
        yield from view.sync_from_layer(viewer)
        image = view.image
        return DisplayedCells(
            image, image.cells.relabel_sequential(), view.get_displayed_ids(), view.geometry
        )
    state = view.study.state
    image = view.image
    viewport = Viewport.from_camera(viewer, view)
    if viewport is None:
        raise CellClassError("Zoom in until single cells can be told apart.")
    box = viewport.box

    def select_in_view(progress: Progress) -> tuple[StudyImage, Array]:
        source = get_cell_source(state, image, None)
        tile_boxes = source.list_tile_boxes(
            box.with_margin(CELL_RADIUS // 2, image.stack.plane_shape)
        )
        cell_subset = select_cells(image, source, tile_boxes, "measured in view", [box], progress)
        return cell_subset, state.get_analysis(cell_subset).planes[0].labels.rasterize_box(box)

    cell_subset, sequential_labels = yield select_in_view
    geometry = LayerTransform(
        sequential_labels.shape, view.geometry.compute_crop_transform(box.top, box.left)
    )
    return DisplayedCells(cell_subset, sequential_labels[None], cell_subset.cells.ids, geometry)

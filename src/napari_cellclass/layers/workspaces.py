"""Per-viewer state, shared by the viewer's widgets and its console."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Layer
from psygnal import Signal

from napari_cellclass._utils.cache import ResultCache
from napari_cellclass._utils.progress import log_warnings
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.image_source import ImageSource
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Stack
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.binding import (
    AREA_ROLE,
    BOXES_ROLE,
    VIEWPORT_ROLE,
    get_role,
    hide_previews,
    is_visible_by_default,
    list_derived_layers,
    transform_derived_layers,
)
from napari_cellclass.layers.camera import fit_view_to_corners
from napari_cellclass.layers.class_overlay import sync_display_mode
from napari_cellclass.layers.conversion import (
    SOURCE_KEY,
    Images,
    as_layers,
    build_stack,
    get_crop_dataset,
    get_full_resolution,
    get_source_path,
    propose_layer_recipe,
)
from napari_cellclass.layers.shapes import RegionLayer
from napari_cellclass.layers.step import unwrap_proxy
from napari_cellclass.layers.views import View
from napari_cellclass.recipes import RecipeLike, get_recipe
from napari_cellclass.study.centroblast_audit import AuditState, SquareSearch
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.review import Comparison
from napari_cellclass.study.settings import set_pixels, set_regions
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.studies import StudyRegistry
from napari_cellclass.study.study import Study

# Metadata key of a callback on the last layer of a study's image. A workspace pops and calls it.
OPEN_CALLBACK_KEY = "cellclass_opened"
_DISPLAY_EVENTS = ("contrast_limits", "gamma", "colormap", "visible")
_TRANSFORM_EVENTS = ("scale", "translate", "rotate", "affine", "units")

_CROP_CANVAS_FRACTION = 0.8  # of the canvas that a crop fills


class Workspace:
    # The annotations, labels or recipe changed: the model and the class overlay are stale.
    edited = Signal()
    # Anything that a widget shows has changed.
    changed = Signal()
    # A slide's viewport changed, or some of its tiles are not analysed yet.
    viewport_changed = Signal()
    # The camera centred on a cell. The argument is the highlight's radius in screen pixels.
    cell_focused = Signal(float)

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = ref(viewer)
        self.studies = StudyRegistry()
        self.revision = 0  # incremented whenever the widgets' lists may be stale
        self.views: list[View] = []
        self.regions = RegionLayer(self.set_regions)
        self.audit_state: AuditState | None = None  # the most recent audit state
        self.audit_square: SquareSearch | None = None  # while a square is on screen
        self.standalone_images: set[tuple[Layer, ...]] = set()  # images that each start a new study
        self.has_panel = False  # whether a panel handles edits and camera moves
        self.is_reading_wells = False  # whether the worklist is shown, so clicks annotate nothing
        self.annotation_counts: dict[str, tuple[int, int]] = {}  # cells and specimens, by class
        self.validation_result: Comparison | None = None
        self.message = ""
        self.cache = ResultCache()
        self.study.changed.connect(self._on_study_changed)
        viewer.layers.events.inserted.connect(self._on_layer_inserted)
        viewer.layers.events.removing.connect(self._on_layer_removing)
        viewer.layers.events.removed.connect(self._on_layer_removed)
        viewer.dims.events.ndisplay.connect(self._on_ndisplay_changed)
        viewer.dims.events.point.connect(self._on_plane_changed)
        viewer.scene.camera.events.center.connect(self._on_camera_moved)
        viewer.scene.camera.events.zoom.connect(self._on_camera_moved)
        # napari emits this warning before `_on_ndisplay_changed` hides the contours in 3-D.
        warnings.filterwarnings("ignore", "Contours are not displayed during 3D")

    @property
    def viewer(self) -> ViewerModel:
        return self._viewer()

    @property
    def study(self) -> Study:
        return self.studies.current

    @property
    def state(self) -> StudyState:
        return self.study.state

    def apply_state(self, state: StudyState, *, undoable: bool = False) -> None:
        self.study.apply(state, undoable=undoable)

    @property
    def view(self) -> View | None:
        return self.get_view(self.study.shown)

    def require_view(self) -> View:
        if (view := self.view) is None:
            raise CellClassError("Pick an image first.")
        return view

    def get_view(self, image: StudyImage | None) -> View | None:
        return next((view for view in self.views if image and view.image.key == image.key), None)

    def bind_image(
        self,
        images: Images,
        recipe: RecipeLike | None = None,
        *,
        cells: Layer | None = None,
        crops: bool | None = None,
        is_stack: bool = False,
    ) -> View:
        """Make `images` the current image, adding it to a compatible study if it is new."""
        layers = self._resolve_normalised(as_layers(images))
        if get_crop_dataset(layers[0]) is not None:
            crops = True
        view = next((view for view in self.views if view.image_layers == layers), None)
        if view is not None and view.is_image_data_replaced:
            recipe = recipe or view.study.recipe
            self._remove_view(view)
            view = None
        if view is None or not view.is_managed:
            shape = None if cells is None else get_full_resolution(cells).shape
            if (crops or (is_stack and layers[0].ndim == 3)) and not layers[0].rgb:
                shape = get_full_resolution(layers[0]).shape  # so its first axis is not channels
            elif view is not None and shape is None:
                shape = view.image.stack.label_shape
            stack = build_stack(layers, shape)
            view = view or self._create_view(layers, stack, recipe)
            view.study.apply(set_pixels(view.study.state, view.image, stack))
        if crops not in (None, view.image.record.options.crops):
            view.store_image(view.image.with_options(crops=crops))
        self.make_current(view.study, view.image)
        return view

    def _resolve_normalised(self, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
        """Replace a normalised layer by its source, which the recipe normalises again."""
        for view in self.views:
            if layers[0] in list_derived_layers(self.viewer, view.image_layers[0], "normalised"):
                return view.image_layers
        return layers

    def add_view(self, view: View) -> View:
        self.views.append(view)
        for event_name in _TRANSFORM_EVENTS:
            getattr(view.image_layers[0].events, event_name).connect(self._on_transform_changed)
        for layer, display_event in product(view.image_layers, _DISPLAY_EVENTS):
            getattr(layer.events, display_event).connect(self._on_layer_changed)
        return view

    def make_current(self, study: Study, image: StudyImage | None) -> None:
        is_other_study = study is not self.study
        key = image.key if image else -1
        if is_other_study:
            self.annotation_counts = {}
            self.validation_result = None
            self.message = ""
            self.study.changed.disconnect(self._on_study_changed)
            self.studies.set_current(study)
            study.changed.connect(self._on_study_changed)
        if key != study.state.current_image_key:
            study.apply(study.state.update(current_image_key=key, viewport_box=None))
        elif is_other_study:
            self.request_refresh()
        self.regions.sync_with_view(self.viewer, self.view)

    def focus_view(self, view: View) -> None:
        """Show the layers of `view`, and hide or remove those of other images."""
        viewer = self.viewer
        view_layers = view.list_layers(self.viewer)
        self.hide_other_views(keep=view_layers)
        for layer in self.find_occluding_layers(view):
            layer.visible = False
        for layer in view_layers:
            layer.visible = layer.visible or is_visible_by_default(layer)
        self.regions.sync_with_view(viewer, view)
        viewer.layers.selection.active = (
            view.labels_layer if view.labels_layer in view_layers else view.image_layers[0]
        )
        self.request_refresh()

    def fit_display_to_crop(self) -> None:
        """Fit the camera and the contrast to the crop in view, if the image is a padded stack."""
        viewer, view = self.viewer, self.view
        if view is None or not view.image.stack.crops or not view.image_layers[0].visible:
            return
        plane = view.image.stack.crops[view.get_displayed_plane(viewer)].plane
        pixels = plane.loaded.max(axis=0)
        if not view.image_layers[0].rgb and np.ptp(pixels) > 0:  # dim wells are nearly black
            view.image_layers[0].contrast_limits = float(pixels.min()), float(pixels.max())
        fit_view_to_corners(viewer, np.array([(0, 0), plane.shape]) - 0.5, _CROP_CANVAS_FRACTION)

    def hide_other_views(self, keep: Sequence[Layer], *, remove_managed: bool = True) -> None:
        viewer = self.viewer
        # Outside a batch, napari collects garbage after every single removal.
        with viewer.layers.batched_update():
            for other_view in [
                other_view for other_view in self.views if other_view.image_layers[0] not in keep
            ]:
                for layer in [
                    layer for layer in other_view.list_layers(viewer) if layer not in keep
                ]:
                    if remove_managed and other_view.is_managed and other_view.can_remove(layer):
                        viewer.layers.remove(layer)
                    else:
                        layer.visible = False
        if self.view is not None and self.view.image_layers[0] not in keep:
            self.regions.sync_with_view(viewer, None)

    def find_occluding_layers(self, view: View) -> list[Layer]:
        """List the other opaque image layers above those of `view`."""
        layers = self.viewer.layers
        layers_above = list(layers)[max(map(layers.index, view.image_layers)) + 1 :]
        image_layers = [
            layer for layer in layers_above if isinstance(layer, ImageLayer) and layer.visible
        ]
        opaque_layers = [
            layer for layer in image_layers if layer.blending != "additive" and layer.opacity == 1
        ]
        return [
            layer
            for layer in opaque_layers
            if not get_role(layer) and layer is not view.source_layer
        ]

    @property
    def is_drawing(self) -> bool:
        active = self.viewer.layers.selection.active
        if active is None or (
            active is not self.regions.layer and get_role(active) not in (AREA_ROLE, BOXES_ROLE)
        ):
            return False
        return bool(active.mode != "pan_zoom")

    def stop_drawing(self) -> None:
        """Leave drawing mode, and activate the labels layer so that clicks annotate cells."""
        if self.is_drawing and (view := self.view) is not None:
            self.viewer.layers.selection.active.mode = "pan_zoom"
            candidates = [
                view.labels_layer,
                *list_derived_layers(self.viewer, view.image_layers[0], VIEWPORT_ROLE),
                view.image_layers[0],
            ]
            self.viewer.layers.selection.active = next(
                (layer for layer in candidates if layer is not None and layer.visible), None
            )

    def set_regions(self, view: View, regions: tuple[Region, ...]) -> None:
        view.study.apply(set_regions(view.study.state, view.image, regions), undoable=True)

    def add_messages(self, messages: Iterable[str]) -> None:
        """Log `messages`, and append them to the message that widgets show until the next edit."""
        if new_messages := [
            message for message in dict.fromkeys(messages) if message not in self.message
        ]:
            self.message = " ".join([self.message, *new_messages]).strip()
            log_warnings(new_messages)
            self.changed.emit()

    def flush_table_changes(self) -> None:
        """Redraw napari's table widget, which is too slow to redraw on every click."""
        if (view := self.view) is not None and view.labels_layer is not None:
            feature_table.emit_pending_event(view.labels_layer)

    def request_refresh(self) -> None:
        """Make an open panel retrain and redraw, also after a change outside the study's state."""
        self.revision += 1
        self.edited.emit()
        self.changed.emit()

    def _on_study_changed(self, previous: StudyState) -> None:
        """Synchronise the layers with the state, and notify the widgets."""
        state = self.state
        is_edited = (
            state.user_input != previous.user_input
            or state.current_image_key != previous.current_image_key
        )
        label_states = [
            image and (image.label_index, image.record.labels.store, image.segments_viewport)
            for image in (state.current_image, previous.current_image)
        ]
        if not is_edited and label_states[0] == label_states[1]:
            self.changed.emit()
            return
        if is_edited:
            self.message = ""
        for view in self.views:
            if view.study is self.study:
                view.sync_to_layer(self.viewer)
        self.regions.sync_with_view(self.viewer, self.view)
        self.request_refresh()

    def run_open_callbacks(self) -> None:
        for layer in list(self.viewer.layers):
            if callback := layer.metadata.pop(OPEN_CALLBACK_KEY, None):
                callback(self, layer)

    def _create_view(
        self, layers: tuple[Layer, ...], stack: Stack, recipe: RecipeLike | None
    ) -> View:
        first_layer = layers[0]
        path = get_source_path(first_layer) or Path(first_layer.name)
        record = first_layer.metadata.get(SOURCE_KEY) or ImageRecord(
            ImageSource(path), first_layer.name, specimen=first_layer.name
        )
        image = StudyImage(record.with_source(pixels=stack))
        for study in self.studies.open_studies:
            images_without_view = [other for other in study.images if self.get_view(other) is None]
            if duplicate := image.find_duplicate(images_without_view):
                view = self.add_view(View(study, duplicate, layers))
                if duplicate.label_index is not None:
                    view.show_labels(self.viewer, duplicate.label_index)
                return view
        requested_recipe = None if recipe is None else get_recipe(recipe)
        study = self.studies.add_image(
            image,
            propose_layer_recipe(first_layer, stack),
            requested_recipe,
            isolated=layers in self.standalone_images,
        )
        self.standalone_images.discard(layers)
        return self.add_view(View(study, image, layers))

    def _remove_view(self, view: View) -> None:
        """Remove `view`, and its image from the study if that is user-added and has no edits."""
        self.views.remove(view)
        if not view.is_managed and not view.image.has_edits:
            self.studies.remove_image(view.study, view.image)

    def _on_layer_inserted(self, event: Any) -> None:
        event.value.events.name.connect(self._on_layer_changed)
        self.run_open_callbacks()
        self.changed.emit()

    def _on_ndisplay_changed(self, _: object) -> None:
        for view in self.views:
            sync_display_mode(self.viewer, view.image_layers[0], view.source_layer)

    def _on_plane_changed(self, _: object) -> None:
        view = self.view
        if view is not None and view.image_layers[0] in self.viewer.layers:
            hide_previews(self.viewer, view.image_layers[0])
            self.fit_display_to_crop()
        if view is not None and any(region.position for region in view.image.record.regions):
            self.regions.sync_with_view(self.viewer, view)

    def _on_camera_moved(self, _: object) -> None:
        self.regions.update_edge_width(self.viewer)
        if (view := self.view) is not None and view.uses_viewport and view.image.shows_cells:
            self.viewport_changed.emit()

    def _on_layer_changed(self, _: object) -> None:
        self.changed.emit()

    def _on_layer_removing(self, _: object) -> None:
        # napari 0.10 frees a layer's buffers in whichever OpenGL context is current. If that is
        # the window's and not the canvas's, the next draw crashes the process.
        with suppress(AttributeError):  # a viewer without a window
            self.viewer.window._qt_viewer.canvas.native.makeCurrent()

    def _on_layer_removed(self, event: Any) -> None:
        self.standalone_images = {
            layers for layers in self.standalone_images if event.value not in layers
        }
        for view in [view for view in self.views if event.value in view.image_layers]:
            self._remove_view(view)
        self.changed.emit()

    def _on_transform_changed(self, event: Any) -> None:
        """Propagate an image layer's transform to its derived layers and its pixel size."""
        for view in [view for view in self.views if view.image_layers[0] is event.source]:
            transform_derived_layers(self.viewer, view.image_layers[0], view.geometry.transform)
            if not view.is_managed and not view.is_image_data_replaced:
                stack = build_stack(view.image_layers, view.image.stack.label_shape)
                view.study.apply(set_pixels(view.study.state, view.image, stack))
            self.regions.sync_with_view(self.viewer, self.view, force=True)
            self.request_refresh()


_workspaces: WeakKeyDictionary[ViewerModel, Workspace] = WeakKeyDictionary()


def workspace(viewer: ViewerModel) -> Workspace:
    """Return the workspace of `viewer`, creating it on first use.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        Its widgets and its console share one workspace.

    Returns
    -------
    Workspace
        Its `.study` holds the `images`, `classes`, `recipe` and `model`.

    Examples
    --------
    >>> layers.workspace(viewer).study.recipe.name
    'cells'
    """
    viewer = unwrap_proxy(viewer)
    if viewer not in _workspaces:
        _workspaces[viewer] = Workspace(viewer)
        _workspaces[viewer].run_open_callbacks()
    return _workspaces[viewer]


def find_view(labels_layer: Layer) -> tuple[Workspace, View] | None:
    """Return the workspace and the view that use `labels_layer` as their labels, or None."""
    for session in _workspaces.values():
        for view in session.views:
            if labels_layer is not None and labels_layer in (
                view.labels_layer,
                view.source_layer,
                *list_derived_layers(session.viewer, view.image_layers[0], VIEWPORT_ROLE),
            ):
                return session, view
    return None

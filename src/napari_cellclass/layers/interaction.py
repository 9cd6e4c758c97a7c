"""Mouse and key bindings for annotation, active while a panel is open."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from napari.layers import Labels, Layer, Shapes
from napari.utils.notifications import show_info

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.layers.steps import annotation, centroblasts, label_editing
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace

_LEFT_BUTTON, _RIGHT_BUTTON = 1, 2
_DRAG_THRESHOLD = 4  # maximum cursor movement within a click, in screen pixels
_CLASS_KEYS = "123456789"
_SHAPES_RESERVED_KEYS = (*_CLASS_KEYS, "Enter")  # napari's keys to select a tool, delete and finish


class InputHandler:
    """Click annotates, right click clears, 1-9 select the class, Ctrl+Z undoes, H hides overlays.

    A click on an unlabelled nucleus segments it. With Shift, a drag splits or merges cells, and a
    right click removes one. `on_stroke` receives the drag's canvas positions so far, and an empty
    list on release.
    """

    def __init__(
        self,
        session: Workspace,
        on_repaint: Callable[[], None],
        on_stroke: Callable[[list[Any]], None],
    ) -> None:
        self._session = session
        self._on_repaint = on_repaint
        self._on_stroke = on_stroke
        self._bound_layers: WeakSet[Layer] = WeakSet()
        self._key_bindings: dict[str, Callable[[Layer], object]] = {
            **{
                key: partial(self._select_class, class_index)
                for class_index, key in enumerate(_CLASS_KEYS)
            },
            "Enter": self._finish_square,
            "Control-Z": lambda _: annotation.undo(session.viewer),
            "Control-Shift-Z": lambda _: annotation.redo(session.viewer),
            "H": self._hide_overlays,
        }
        session.viewer.mouse_drag_callbacks.append(self._on_mouse_drag)
        session.changed.connect(self._bind_layers)
        self._bind_layers()

    def close(self) -> None:
        self._session.changed.disconnect(self._bind_layers)
        if (viewer := self._session.viewer) is not None:
            viewer.mouse_drag_callbacks.remove(self._on_mouse_drag)
        for layer in self._bound_layers:
            for key in self._key_bindings:
                layer.bind_key(key, None, overwrite=True)
            if isinstance(layer, Labels):
                layer.events.paint.disconnect(self._on_paint)
                layer.events.set_data.disconnect(self._on_set_data)

    def _bind_layers(self) -> None:
        """Bind the keys on each layer, where they override napari's bindings for 1-7."""
        if (view := self._session.view) is None:
            return
        for layer in [*view.list_layers(self._session.viewer), self._session.regions.layer]:
            if layer is not None and layer not in self._bound_layers:
                self._bound_layers.add(layer)
                for key, action in self._key_bindings.items():
                    if isinstance(layer, Shapes) and key in _SHAPES_RESERVED_KEYS:
                        continue
                    layer.bind_key(key, _as_function(action), overwrite=True)
                if isinstance(layer, Labels):
                    layer.events.paint.connect(self._on_paint)
                    layer.events.set_data.connect(self._on_set_data)

    def _on_mouse_drag(self, viewer: Any, event: Any) -> Iterator[None]:
        active_layer = viewer.layers.selection.active
        view = self._session.view
        button = event.button
        modifiers = [key.name for key in event.modifiers]
        if (
            view is None
            or self._session.is_reading_wells
            or button not in (_LEFT_BUTTON, _RIGHT_BUTTON)
            or modifiers not in ([], ["Shift"])
            or (active_layer is not None and active_layer.mode != "pan_zoom")
            or not any(layer.visible for layer in view.image_layers)
        ):
            return
        direction = getattr(event, "view_direction", None)
        canvas_positions = [np.array(event.pos)]
        positions = [event.position]
        is_drag = False
        yield
        while event.type == "mouse_move":
            canvas_positions.append(np.array(event.pos))
            positions.append(event.position)
            is_drag |= np.abs(canvas_positions[-1] - canvas_positions[0]).max() > _DRAG_THRESHOLD
            if is_drag and not (modifiers and button == _LEFT_BUTTON and viewer.dims.ndisplay == 2):
                return  # napari handles the drag as a pan
            self._on_stroke(canvas_positions)
            yield
        self._on_stroke([])
        if self._session.find_occluding_layers(view):
            show_info("This is another image. Find its cells in the Cell classifier panel first.")
        elif view.clickable_image is not None or self._session.audit_square is not None:
            try:
                if self._session.audit_square is not None:
                    centroblasts.mark_centroblast(
                        viewer, positions[0], clear=button == _RIGHT_BUTTON
                    )
                elif viewer.dims.ndisplay == 3:
                    if not modifiers and view.image.label_index is not None:
                        self._annotate_along_ray(
                            view, positions[0], direction, clear=button == _RIGHT_BUTTON
                        )
                elif not modifiers:
                    self._annotate_position(view, positions[0], clear=button == _RIGHT_BUTTON)
                elif button == _RIGHT_BUTTON:
                    label_editing.remove_cell_at(view, view.to_image_point(positions[0]))
                elif is_drag:
                    points = np.array(
                        [view.to_image_point(position) for position in (*positions, event.position)]
                    )
                    label_editing.apply_stroke(view, points[0, 0], points[:, 1:].astype(float))
            except CellClassError as error:
                self._session.message = str(error)
                self._session.changed.emit()

    def _annotate_position(self, view: View, position: Any, *, clear: bool) -> None:
        selected_class = self._session.state.selected_class
        point = view.to_image_point(position)
        if (image := view.clickable_image) is None:
            return
        if image.cells.find_rows_at_points([point])[0] < 0:
            is_inside = Box(0, 0, *image.stack.plane_shape).contains_points(*point[1:])
            if not clear and is_inside:
                label_editing.add_cell_at(view, point, selected_class)
        elif selected_class is None and not clear:
            show_info("Add a class in the Cell classifier panel, then click its cells.")
        else:
            annotation.teach_at(self._session.viewer, position, None if clear else selected_class)

    def _annotate_along_ray(
        self, view: View, position: Any, direction: Any, *, clear: bool
    ) -> None:
        if direction is not None and (point := view.cast_ray(position, direction)):
            self._annotate_position(view, view.to_world_position(point), clear=clear)

    def _select_class(self, class_index: int, _: Layer) -> None:
        if class_index < len(classes := list(self._session.study.classes)):
            annotation.pick_class(self._session.viewer, classes[class_index])

    def _finish_square(self, _: Layer) -> None:
        if self._session.audit_square is not None:
            centroblasts.finish_square(self._session.viewer)

    def _hide_overlays(self, _: Layer) -> Iterator[None]:
        """Hide all overlay layers while the key is held."""
        viewer = self._session.viewer
        view = self._session.view
        view_layers = [*(view.list_layers(viewer) if view else ()), self._session.regions.layer]
        overlays = [layer for layer in view_layers if layer is not None and layer.visible]
        overlays = [layer for layer in overlays if view and layer not in view.image_layers]
        for layer in overlays:
            layer.visible = False
        yield
        for layer in overlays:
            layer.visible = True

    def _on_paint(self, event: Any) -> None:
        if (view := self._session.view) is not None and event.source is view.source_layer:
            self._on_repaint()

    def _on_set_data(self, event: Any) -> None:
        # Undoing a stroke emits only this event, as does every redraw of a multiscale layer.
        if not event.source.multiscale:
            self._on_paint(event)


def _as_function(action: Callable[[Layer], Any]) -> Callable[[Layer], Any]:
    """Wrap `action` in a plain function, or in a generator function if it is one.

    napari binds handlers as methods, and resumes only a generator function on key release.
    """

    def handle_held_key(layer: Layer) -> Iterator[None]:
        yield from action(layer)

    return handle_held_key if inspect.isgeneratorfunction(action) else lambda layer: action(layer)

"""Refits, recolours, cross-validates and autosaves after each change while a panel is open."""

from weakref import WeakKeyDictionary

from qtpy.compat import isalive
from qtpy.QtCore import QObject, QTimer

from napari_cellclass import layers
from napari_cellclass.layers.interaction import InputHandler
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.workspaces import Workspace
from napari_cellclass.widgets.panel.canvas_overlay import CanvasOverlay
from napari_cellclass.widgets.runner import QueuedOperation, get_runners

_VALIDATION_DELAY_MS = 800  # idle time before cross-validation, so that it never delays a click
_AUTOSAVE_DELAY_MS = 400  # delay between a change and its recovery copy
_PAN_DELAY_MS = 15  # idle time after a camera move before the refresh
_BLOCKING_TIMEOUT_S = 0.05  # maximum time for which a refresh blocks the GUI thread


class PanelController(QObject):
    """Controller shared by all open panels of one viewer."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._runners = get_runners(workspace)
        self._overlay = CanvasOverlay(workspace.viewer.window._qt_viewer.canvas.native)
        self._interaction = InputHandler(
            workspace, self._on_labels_painted, self._overlay.draw_stroke
        )
        self._camera_events = workspace.viewer.scene.camera.events
        self._camera_events.connect(self._clear_ring)
        workspace.cell_focused.connect(self._overlay.draw_ring)
        self._has_label_edits = True
        self._panel_ids: set[int] = set()
        self._validated_inputs: object = None
        self._saved_revisions: object = None
        self._validation_timer = QTimer(self, singleShot=True, interval=_VALIDATION_DELAY_MS)
        self._save_timer = QTimer(self, singleShot=True, interval=_AUTOSAVE_DELAY_MS)
        self._validation_timer.timeout.connect(self._start_validation)
        self._save_timer.timeout.connect(self._save_recovery_copy)
        self._pan_timer = QTimer(self, singleShot=True, interval=_PAN_DELAY_MS)
        self._pan_timer.timeout.connect(self._schedule_refresh)
        workspace.has_panel = True
        workspace.viewport_changed.connect(self._on_camera_moved)
        workspace.edited.connect(self._schedule_refresh)
        workspace.changed.connect(self._schedule_autosave)
        self._schedule_refresh()

    @classmethod
    def register_panel(cls, workspace: Workspace, panel_id: int) -> None:
        if workspace not in _controllers:
            _controllers[workspace] = cls(workspace)
        _controllers[workspace]._panel_ids.add(panel_id)

    @classmethod
    def unregister_panel(cls, workspace: Workspace, panel_id: int, *_: object) -> None:
        if (controller := _controllers.get(workspace)) is not None:
            controller._panel_ids.discard(panel_id)
            if not controller._panel_ids:
                _controllers.pop(workspace)._disconnect_workspace()

    @property
    def is_idle(self) -> bool:
        timers = self._validation_timer, self._save_timer, self._pan_timer
        return self._runners.is_idle and not any(timer.isActive() for timer in timers)

    def _disconnect_workspace(self) -> None:
        self._validation_timer.stop()
        self._save_timer.stop()
        self._pan_timer.stop()
        self._workspace.has_panel = False
        self._workspace.cell_focused.disconnect(self._overlay.draw_ring)
        self._camera_events.disconnect(self._clear_ring)
        self._clear_ring(None)
        self._workspace.viewport_changed.disconnect(self._on_camera_moved)
        self._workspace.edited.disconnect(self._schedule_refresh)
        self._workspace.changed.disconnect(self._schedule_autosave)
        self._interaction.close()
        self._save_recovery_copy()

    def _clear_ring(self, _: object) -> None:
        if isalive(self._overlay) and self._overlay.isVisible():
            self._overlay.clear_path()

    def _on_camera_moved(self) -> None:
        self._pan_timer.start()  # debounce until the camera stops

    def _on_labels_painted(self) -> None:
        self._has_label_edits = True
        self._schedule_refresh()

    def _schedule_refresh(self) -> None:
        self._validation_timer.stop()
        self._runners.main.submit_job(
            QueuedOperation("Updating", self._refresh_layers, blocking_timeout=_BLOCKING_TIMEOUT_S)
        )

    def _refresh_layers(self) -> StepCoroutine[None]:
        repainted, self._has_label_edits = self._has_label_edits, False
        yield from layers.refresh.work(self._workspace.viewer, repainted=repainted)
        self._validation_timer.start()

    def _start_validation(self) -> None:
        self._workspace.flush_table_changes()
        fit = self._workspace.state.trained_model
        if fit is not None and fit.model.has_classifier and fit.cache_key != self._validated_inputs:
            self._validated_inputs = fit.cache_key
            viewer = self._workspace.viewer
            self._runners.background.submit_job(
                QueuedOperation("Validating", lambda: layers.check_model.work(viewer), silent=True)
            )

    def _schedule_autosave(self) -> None:
        if self._get_revisions() != self._saved_revisions and not self._save_timer.isActive():
            self._save_timer.start()

    def _save_recovery_copy(self) -> None:
        if (
            self._get_revisions() != self._saved_revisions
            and (viewer := self._workspace.viewer) is not None
        ):
            self._saved_revisions = self._get_revisions()
            self._runners.autosave.submit_job(
                QueuedOperation(
                    "Saving a recovery copy", lambda: layers.keep_recovery_copy.work(viewer)
                )
            )

    def _get_revisions(self) -> object:
        states = (study.state for study in self._workspace.studies.open_studies)
        return [(state.id, state.user_input, state.saved_user_input) for state in states]


_controllers: WeakKeyDictionary[Workspace, PanelController] = WeakKeyDictionary()

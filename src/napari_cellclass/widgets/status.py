"""The status bar of a widget: it submits jobs and displays progress, messages and errors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from napari.components import ViewerModel
from qtpy.compat import isalive
from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QProgressBar, QWidget

from napari_cellclass import layers
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import StepCoroutine, unwrap_proxy
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.widgets import components
from napari_cellclass.widgets.runner import QueuedOperation, get_runners

_MODELS = "Models (*.cellclass)"
_BAR_DELAY_MS = 300  # a shorter job shows no progress bar, so the layout does not shift


class StatusBar(QWidget):
    # Emitted when the workspace or the viewer's layer list changes.
    changed = Signal()
    plane_changed = Signal()  # the viewer's sliders have moved

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer = unwrap_proxy(viewer)
        self.workspace = workspace(self.viewer)
        self.runners = get_runners(self.workspace)
        self._result_message = ""
        self.message = components.create_label()
        self.progress_bar = QProgressBar()
        self.cancel = components.create_button("Cancel", self.runners.main.cancel)
        self._progress_row = components.create_row(self.progress_bar, self.cancel)
        self._bar_timer = QTimer(self, singleShot=True, interval=_BAR_DELAY_MS)
        components.set_layout(self, self.message, self._progress_row)
        self._bar_timer.timeout.connect(self._progress_row.show)
        self.runners.main.changed.connect(self._show_state)
        self.runners.main.progressed.connect(self._show_progress)
        self.runners.workspace_changed.connect(self._show_message)
        self.runners.workspace_changed.connect(self.changed)
        self.runners.plane_changed.connect(self.plane_changed)
        self._show_state()

    def run_operation(
        self,
        label: str,
        create_coroutine: Callable[[], StepCoroutine[Any]],
        on_result: Callable[[Any], object] | None = None,
        *,
        live: bool = False,
    ) -> None:
        """Queue an operation. A duplicate `label` is ignored unless `live` marks a preview."""
        if live or not self.runners.main.has_job(label):
            self._result_message = ""
            self.runners.main.submit_job(
                QueuedOperation(label, create_coroutine, self._wrap_callback(on_result))
            )

    def run_step(
        self, label: str, step: Any, /, *arguments: Any, on_result: Any = None, **options: Any
    ) -> None:
        """Queue the `layers` function `step` for this viewer; see `run_operation` for `live`."""
        live = options.pop("live", False)
        create_coroutine = partial(step.work, self.viewer, *arguments, **options)
        self.run_operation(label, create_coroutine, on_result, live=live)

    def run_in_background(
        self,
        label: str,
        create_coroutine: Callable[[], StepCoroutine[Any]],
        on_result: Callable[[Any], object] | None = None,
    ) -> None:
        self.runners.background.submit_job(
            QueuedOperation(label, create_coroutine, self._wrap_callback(on_result), silent=True)
        )

    def fetch_result(self, on_result: Any, step: Any, /, *arguments: Any, **options: Any) -> None:
        """Queue `step` in the background, replacing this widget's pending call of it."""
        create_coroutine = partial(step.work, self.viewer, *arguments, **options)
        self.run_in_background(f"{step.__name__} {id(self)}", create_coroutine, on_result)

    def start_save(self, step: Any, path: Path, *arguments: Any) -> None:
        def report_path(_: object) -> None:
            self.report_result(f"Saved {path.name}.")

        self.run_step(f"Saving {path.name}", step, path, *arguments, on_result=report_path)

    def save_model(self, model: Any = None) -> None:
        if path := components.select_file(self, "Save model", _MODELS, save_as="model.cellclass"):
            self.start_save(layers.save_model, Path(path), model)

    def load_model(self) -> None:
        if path := components.select_file(self, "Load model", _MODELS):
            self.call_operation(layers.use_model, path)

    def call_operation(
        self, operation: Callable[..., object], *arguments: Any, **options: Any
    ) -> None:
        """Call the fast `layers` function `operation` and report its `CellClassError`."""
        self._result_message = self.runners.main.error = ""
        try:
            operation(self.viewer, *arguments, **options)
        except CellClassError as error:
            self.runners.main.report_error(str(error))

    def focus_canvas(self) -> None:
        """Move the keyboard focus to the canvas."""
        self.viewer.window._qt_viewer.setFocus()

    def report_result(self, message: str) -> None:
        self._result_message = message
        self._show_message()

    def _wrap_callback(self, on_result: Callable[[Any], object] | None) -> Callable[[Any], None]:
        def call_if_alive(result: Any) -> None:
            if on_result is not None and isalive(self):  # the widget may be deleted during the job
                on_result(result)

        return call_if_alive

    def _show_state(self) -> None:
        if (job := self.runners.main.job) is None:
            self._bar_timer.stop()
            self._progress_row.hide()
        else:
            self.progress_bar.setRange(0, 0)
            self.progress_bar.setFormat(f"{job.label} %p%")
            self._bar_timer.start()
        self._show_message()

    def _show_progress(self, completed_count: int, total_count: int) -> None:
        self.progress_bar.setRange(0, total_count if total_count > 1 else 0)
        self.progress_bar.setValue(completed_count)

    def _show_message(self) -> None:
        error = self.runners.main.error
        components.set_label_text(
            self.message, f"⚠ {error}" if error else self._result_message or self.workspace.message
        )

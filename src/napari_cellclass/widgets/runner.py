"""Background execution for the widgets; no other module moves work off the GUI thread."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from napari.utils.notifications import show_error
from qtpy.QtCore import QCoreApplication, QObject, QTimer, Signal

from napari_cellclass._utils.arrays import Array
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.workspaces import Workspace

# Delay between a workspace change and the widget redraw, so that the canvas is recoloured first.
_REDRAW_DELAY_MS = 60


class Cancelled(BaseException):
    """Raised by a task's progress callback. A `BaseException`, so `except Exception` skips it."""


@dataclass
class QueuedOperation:
    label: str
    create_coroutine: Callable[[], StepCoroutine[Any]]
    on_result: Callable[[Any], None] | None = None
    # A background job: it shows no progress bar, and its `CellClassError` is not reported.
    silent: bool = False
    # Seconds for which the GUI thread blocks on the first task, so one redraw shows its result.
    blocking_timeout: float = 0.0


class Runner(QObject):
    """Serial job queue: tasks run on a worker thread, the rest of a job on the GUI thread."""

    changed = Signal()
    progressed = Signal(int, int)
    _task_done = Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self.job: QueuedOperation | None = None
        self.error = ""
        self._pending_jobs: dict[str, QueuedOperation] = {}
        self._coroutine: StepCoroutine[Any] | None = None
        self._cancelled = threading.Event()
        self._executor = ThreadPoolExecutor(1, "cellclass-widget")
        self._task_done.connect(self._resume_coroutine)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(self.cancel)

    @property
    def is_idle(self) -> bool:
        return self.job is None and not self._pending_jobs

    def has_job(self, label: str) -> bool:
        return label in self._pending_jobs or (self.job is not None and self.job.label == label)

    def submit_job(self, job: QueuedOperation) -> None:
        """Queue `job`, replacing a pending job with the same label so previews do not lag."""
        self._pending_jobs[job.label] = job
        QTimer.singleShot(0, self._start_next)

    def cancel(self) -> None:
        self._pending_jobs.clear()
        self._cancelled.set()

    def _start_next(self) -> None:
        if self.job is None and self._pending_jobs:
            job = self.job = self._pending_jobs.pop(next(iter(self._pending_jobs)))
            self._cancelled.clear()
            if not job.silent:
                self.error = ""
            self.changed.emit()
            self._advance_coroutine(lambda: self._start_coroutine(job), job.blocking_timeout)

    def _start_coroutine(self, job: QueuedOperation) -> Any:
        self._coroutine = job.create_coroutine()
        return next(self._coroutine)

    def _resume_coroutine(self, future: Future[Any]) -> None:
        def send_result() -> Any:
            assert self._coroutine is not None
            value = future.result()
            self._raise_if_cancelled()  # before the coroutine modifies any layer
            return self._coroutine.send(value)

        self._advance_coroutine(send_result)

    def _advance_coroutine(
        self, get_next_task: Callable[[], Any], blocking_timeout: float = 0.0
    ) -> None:
        job = self.job
        assert job is not None
        try:
            try:
                task = get_next_task()
            except StopIteration as stop:
                if job.on_result is not None:
                    job.on_result(stop.value)
            else:
                future = self._executor.submit(task, self._report_progress)
                wait([future], blocking_timeout)
                future.add_done_callback(self._task_done.emit)
                return
        except Cancelled:
            pass
        except CellClassError as error:
            if not job.silent:
                self.report_error(str(error))
        except Exception as error:
            logging.getLogger(__name__).exception("%s failed", job.label)
            self.report_error(f"{job.label} failed: {type(error).__name__}: {error}")
        self.job = self._coroutine = None
        self.changed.emit()
        self._start_next()

    def report_error(self, message: str) -> None:
        self.error = message
        show_error(message.replace("<", "<\u200b"))  # napari would otherwise parse HTML tags
        self.changed.emit()

    def _report_progress(self, completed_count: int, total_count: int) -> None:
        self._raise_if_cancelled()
        self.progressed.emit(completed_count, total_count)

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled


class Runners(QObject):
    """The runners of one viewer, which outlive individual widgets."""

    workspace_changed = Signal()
    plane_changed = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.main = Runner()  # foreground operations
        self.background = Runner()  # validation, calls and galleries, which must not delay a click
        self.autosave = Runner()
        # Coalesces consecutive changes into one redraw. A Qt signal is used because it
        # disconnects deleted widgets automatically.
        self._throttle_timer = QTimer(self, singleShot=True, interval=_REDRAW_DELAY_MS)
        self._throttle_timer.timeout.connect(self.workspace_changed)
        workspace.changed.connect(self._schedule_redraw)
        workspace.viewer.dims.events.current_step.connect(self._on_plane_changed)

    def _on_plane_changed(self, _: object) -> None:
        self.plane_changed.emit()

    @property
    def is_idle(self) -> bool:
        runners = self.main, self.background, self.autosave
        return all(runner.is_idle for runner in runners) and not self._throttle_timer.isActive()

    def _schedule_redraw(self) -> None:
        if not self._throttle_timer.isActive():
            self._throttle_timer.start()


_runners: WeakKeyDictionary[Workspace, Runners] = WeakKeyDictionary()
_thumbnail_executor = ThreadPoolExecutor(1, "cellclass-thumbnails")


def get_runners(workspace: Workspace) -> Runners:
    if workspace not in _runners:
        _runners[workspace] = Runners(workspace)
    return _runners[workspace]


def render_in_background(render: Callable[[], Array]) -> Future[Array]:
    return _thumbnail_executor.submit(render)


def start_precompilation(task: Callable[[], None]) -> None:
    """Run `task`, which loads or compiles kernels, on a daemon thread that never blocks exit."""
    threading.Thread(target=task, name="cellclass-warm-up", daemon=True).start()

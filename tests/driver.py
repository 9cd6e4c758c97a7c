"""GUI test driver that sends mouse, keyboard and menu input to a real viewer."""

import sys
import time
from unittest import mock

import napari
import numpy as np
from napari.utils.notifications import notification_manager
from npe2 import PluginManifest
from qtpy.QtCore import QEvent, QEventLoop, QMimeData, QPoint, QPointF, Qt, QTimer, QUrl
from qtpy.QtGui import QAction, QDragEnterEvent, QDropEvent, QMouseEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication

from napari_cellclass import layers
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel import controller
from napari_cellclass.widgets.runner import get_runners

LEFT, RIGHT = Qt.MouseButton.LeftButton, Qt.MouseButton.RightButton
NO_BUTTON = Qt.MouseButton.NoButton
NO_MODIFIERS, SHIFT = Qt.KeyboardModifier.NoModifier, Qt.KeyboardModifier.ShiftModifier


class Driver:
    def __init__(self):
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1280, 760)
        self.workspace = layers.workspace(self.viewer)
        self.canvas = self.viewer.window._qt_viewer.canvas
        self.errors = []
        self._uncaught_exceptions = []
        notification_manager.notification_ready.connect(self._record_notification)
        self._excepthook_patch = mock.patch.object(
            sys, "excepthook", lambda *e: self._uncaught_exceptions.append(e[1])
        )
        self._excepthook_patch.start()

    def __enter__(self):
        return self

    def __exit__(self, exception_type, *_):
        get_runners(self.workspace).main.cancel()
        try:
            self.wait_until_idle()
        finally:
            notification_manager.notification_ready.disconnect(self._record_notification)
            self.viewer.close()
            QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
            self.wait_until(lambda: get_runners(self.workspace).is_idle)
            self._excepthook_patch.stop()
        assert exception_type or not self.errors, self.errors

    def _record_notification(self, notification):
        if notification.severity == "error":
            self.errors.append(notification.message)

    def open_widget(self, name):
        """Open and return the widget whose menu title contains `name`."""
        entries = PluginManifest.from_distribution("napari-cellclass").contributions.widgets
        (title,) = (entry.display_name for entry in entries if name in entry.display_name)
        _, widget = self.viewer.window.add_plugin_dock_widget("napari-cellclass", title)
        self.wait_until_idle()
        return widget

    def wait_until(self, condition, timeout=180):
        """Run the event loop until `condition` is true. The timeout allows for JIT compilation."""
        deadline = time.monotonic() + timeout
        loop = QEventLoop()
        timer = QTimer()

        def check_condition():
            if self._uncaught_exceptions or condition() or time.monotonic() > deadline:
                loop.quit()

        timer.timeout.connect(check_condition)
        timer.start(5)
        loop.exec()
        timer.stop()
        if self._uncaught_exceptions:
            raise self._uncaught_exceptions.pop()
        assert time.monotonic() <= deadline, f"condition not met within {timeout} s"

    def wait_until_idle(self, *, include_timers=False):
        """Wait for the runners and, with `include_timers`, for validation and autosave."""
        panel_controller = controller._controllers.get(self.workspace) if include_timers else None
        self.wait_until(lambda: (panel_controller or get_runners(self.workspace)).is_idle)

    def pop_error(self):
        self.wait_until_idle()
        (error,) = self.errors
        self.errors.clear()
        return error

    def click_button(self, button, *, dialog_paths=()):
        """Click a button or menu item; its file dialogs return `dialog_paths`, in order."""
        native = getattr(button, "native", button)
        path_iterator = iter(map(str, dialog_paths))
        assert native.isVisible() and native.isEnabled()
        get_next_path = lambda *_, **__: next(path_iterator)  # noqa: E731
        with mock.patch.multiple(
            components,
            select_directory=get_next_path,
            select_file=get_next_path,
            select_files=lambda *_: list(path_iterator),
        ):
            if isinstance(native, QAction):
                native.trigger()
            else:
                QTest.mouseClick(native, LEFT, NO_MODIFIERS, QPoint(8, native.height() // 2))
        self.wait_until_idle()

    def to_screen_position(self, layer, point):
        camera = self.viewer.scene.camera
        native = self.canvas.native
        y, x = (np.array(layer.data_to_world(point))[-2:] - camera.center[-2:]) * camera.zoom
        return QPoint(round(x + native.width() / 2), round(y + native.height() / 2))

    def click_canvas(self, layer, point, button=LEFT, modifiers=NO_MODIFIERS, *, settle=True):
        QTest.mouseClick(
            self.canvas.native, button, modifiers, self.to_screen_position(layer, point)
        )
        if settle:
            self.wait_until_idle()

    def drag_mouse(self, layer, points, modifiers=NO_MODIFIERS):
        native = self.canvas.native
        path = [self.to_screen_position(layer, point) for point in points]
        QTest.mousePress(native, LEFT, modifiers, path[0])
        for position in path[1:]:
            QTest.qWait(20)  # napari throttles mouse move events
            local_position = QPointF(position)
            global_position = QPointF(native.mapToGlobal(position))
            move = QMouseEvent(
                QEvent.Type.MouseMove, local_position, global_position, NO_BUTTON, LEFT, modifiers
            )
            QApplication.sendEvent(native, move)  # QTest.mouseMove drops the modifiers
        QTest.qWait(20)
        QTest.mouseRelease(native, LEFT, modifiers, path[-1])
        self.wait_until_idle()

    def drop_file(self, path):
        mime_data = QMimeData()
        mime_data.setUrls([QUrl.fromLocalFile(str(path))])
        arguments = Qt.DropAction.CopyAction, mime_data, LEFT, NO_MODIFIERS
        for event in (QDragEnterEvent(QPointF(), *arguments), QDropEvent(QPointF(), *arguments)):
            QApplication.sendEvent(self.viewer.window._qt_viewer, event)
        self.wait_until_idle()

    def press_key(self, key, modifiers=NO_MODIFIERS, *, target=None):
        QTest.keyClick(target or self.canvas.native, key, modifiers)
        self.wait_until_idle()

    def type_text(self, line_edit, text):
        line_edit.clear()
        QTest.keyClicks(line_edit, text)
        self.press_key(Qt.Key.Key_Return, target=line_edit)

    def click_item(self, view, row, column=0, modifiers=NO_MODIFIERS):
        item_centre = view.visualRect(view.model().index(row, column)).center()
        QTest.mouseClick(view.viewport(), LEFT, modifiers, item_centre)
        self.wait_until_idle()

    def open_tab(self, panel, page):
        panel.show_tab(page)
        self.wait_until_idle()
        return page

    def take_screenshot(self, path=None):
        QTest.qWait(1000)  # let the thumbnails and the canvas render
        return self.viewer.window.screenshot(path, flash=False)

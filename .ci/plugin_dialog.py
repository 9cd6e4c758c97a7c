"""Installs a wheel through napari's own plugin dialog; after a restart, finds it in the menu."""

import sys
from unittest import mock

import napari
from qtpy.QtCore import QEventLoop


def install(wheel: str) -> None:
    from napari_plugin_manager import base_qt_plugin_dialog, qt_plugin_dialog

    viewer = napari.Viewer(show=False)
    with (
        mock.patch.object(qt_plugin_dialog, "iter_napari_plugin_info", lambda: (yield from ())),
        mock.patch.object(base_qt_plugin_dialog.RestartWarningDialog, "exec_"),
    ):
        dialog = qt_plugin_dialog.QtPluginDialog(viewer.window._qt_window)
        loop = QEventLoop()
        dialog.installer.allFinished.connect(loop.quit)
        dialog.direct_entry_edit.setText(wheel)
        dialog.direct_entry_btn.click()
        loop.exec()
    viewer.close()


def check() -> None:
    viewer = napari.Viewer()
    menu = viewer.window.plugins_menu
    menu.aboutToShow.emit()
    (plugin_action,) = [
        action for action in menu.actions() if "Cell classification" in action.text()
    ]
    first = plugin_action.menu().actions()[0]
    first.trigger()
    assert any("Cell classifier" in name for name in viewer.window.dock_widgets)
    print(f"Plugins > {plugin_action.text()} > {first.text()}")
    viewer.close()


{"install": install, "check": check}[sys.argv[1]](*sys.argv[2:])

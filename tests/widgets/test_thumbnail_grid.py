"""Error handling of thumbnail rendering."""

import time

from qtpy.QtWidgets import QApplication

from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView


def test_failed_thumbnail_shows_cross_and_logs_traceback(gui, caplog):
    view = ThumbnailView()
    deadline = time.monotonic() + 20
    view.thumbnail_model.set_items(
        ThumbnailSource(1, str, lambda row, key: 1 / row, str, lambda row: None)
    )
    while view.thumbnail_model.get_pixmap(0) is None and time.monotonic() < deadline:
        QApplication.processEvents()
    assert not view.thumbnail_model.get_pixmap(0).isNull()
    assert "ZeroDivisionError" in caplog.text and "Traceback" in caplog.text
    caplog.clear()

"""Opens a dropped slide in TIFF format lazily, since napari's reader would load all of it."""

import math
from contextlib import suppress
from pathlib import Path

from qtpy.QtCore import QEvent, QObject

from napari_cellclass import layers
from napari_cellclass.errors import CellClassError
from napari_cellclass.image import stack as stacks
from napari_cellclass.io.image_reader import is_plugin_label_file, is_tiff, read_plane_shape
from napari_cellclass.widgets.status import StatusBar


class DropFilter(QObject):
    """A reader contribution would instead make napari ask for a reader on every TIFF file."""

    def __init__(self, status: StatusBar) -> None:
        super().__init__(status)
        self._status = status
        qt_viewer = status.viewer.window._qt_viewer
        for target in (qt_viewer, qt_viewer._welcome_widget):
            target.installEventFilter(self)

    def eventFilter(self, target: QObject, event: QEvent) -> bool:
        if event.type() != QEvent.Type.Drop or event.modifiers():  # Alt selects a reader
            return False
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls()]
        if not (paths and all(map(_is_tiff_slide, paths))):
            return False
        for path in paths:
            self._status.run_step(f"Opening {path.name}", layers.open_image, path)
        return True


def _is_tiff_slide(path: Path) -> bool:
    with suppress(CellClassError):  # napari reports an unreadable file
        is_image = is_tiff(path) and not is_plugin_label_file(path)
        return is_image and math.prod(read_plane_shape(path)) > stacks.MAX_IN_MEMORY_PIXELS
    return False

"""The worklist's keys: a label that lists them, and emits the command of each."""

from typing import Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QLabel, QSizePolicy, QWidget

from napari_cellclass.assays.class_names import (
    NEGATIVE,
    POSITIVE,
    REVIEW,
    is_voting_class,
)
from napari_cellclass.assays.icap import join_patterns
from napari_cellclass.widgets.panel.key_capture import KeyCapture
from napari_cellclass.widgets.status import StatusBar

_ERASE_KEYS = (Qt.Key.Key_Delete, Qt.Key.Key_Backspace)
_KEY_CALLS = {
    Qt.Key.Key_Return: None,
    Qt.Key.Key_Enter: None,
    Qt.Key.Key_N: NEGATIVE,
    Qt.Key.Key_P: POSITIVE,
    Qt.Key.Key_R: REVIEW,
    **dict.fromkeys(_ERASE_KEYS, ""),
}
_ROW_STEPS = {Qt.Key.Key_Up: -1, Qt.Key.Key_Down: 1}
_FIELD_STEPS = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1}
_OTHER_KEYS = (Qt.Key.Key_H, Qt.Key.Key_Plus, *_ROW_STEPS, *_FIELD_STEPS)
_COMMAND_MODIFIERS = (
    Qt.KeyboardModifier.ControlModifier
    | Qt.KeyboardModifier.AltModifier
    | Qt.KeyboardModifier.MetaModifier
)
_CLASS_KEYS = list("123456789")


class WorklistKeys(QLabel):
    row_stepped = Signal(int)
    field_stepped = Signal(int)
    outlines_toggled = Signal()
    call_entered = Signal(object)  # as for `layers.answer_well`

    def __init__(self, status: StatusBar, well_list: QWidget) -> None:
        super().__init__(wordWrap=True, textFormat=Qt.TextFormat.PlainText)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self._workspace = status.workspace
        self._mixed_patterns: list[str] | None = None  # entered so far, after the key +
        self._erasing_widgets = (well_list, status.viewer.window._qt_viewer.canvas.native)
        key_capture = KeyCapture(self, self._accepts_key, self._handle_key)
        for widget in self._erasing_widgets:
            key_capture.watch_widget(widget)
        status.changed.connect(self._update_text)

    def list_patterns(self) -> list[str]:
        classes = self._workspace.state.classes
        return [name for name in classes if is_voting_class(name)]

    def enter_pattern(self, pattern: str) -> None:
        if self._mixed_patterns == []:
            self._set_mixed_patterns([pattern])
        else:
            self._enter_call(join_patterns([*(self._mixed_patterns or ()), pattern]))

    def cancel_mixed_pattern(self) -> None:
        self._set_mixed_patterns(None)

    def _set_mixed_patterns(self, patterns: list[str] | None) -> None:
        self._mixed_patterns = patterns
        self._update_text()

    def _enter_call(self, call: str | None) -> None:
        self.cancel_mixed_pattern()
        self.call_entered.emit(call)

    def _get_pattern_keys(self) -> dict[str, str]:
        """Return the patterns by key. A class has the same key as in the other tabs."""
        keys = zip(_CLASS_KEYS, self._workspace.state.classes, strict=False)
        return {key: name for key, name in keys if name in self.list_patterns()}

    def _update_text(self) -> None:
        shortcuts = "".join(
            f"{key}\N{NO-BREAK SPACE}{name}, " for key, name in self._get_pattern_keys().items()
        )
        text = (
            f"{shortcuts}N negative, P positive, R review. Enter accepts, + gives two "
            "patterns, H hides outlines, ← → show other fields."
        )
        if self._mixed_patterns is not None:
            text = f"Press the keys of two patterns: {join_patterns([*self._mixed_patterns, '…'])}"
        self.setText(text)

    def _accepts_key(self, event: Any, widget: QWidget) -> bool:
        if event.modifiers() & _COMMAND_MODIFIERS:
            return False
        if event.key() in _ERASE_KEYS:  # which elsewhere delete a layer
            return widget in self._erasing_widgets
        return event.key() in (*_KEY_CALLS, *_OTHER_KEYS) or event.text() in _CLASS_KEYS

    def _handle_key(self, event: Any) -> None:
        key = event.key()
        if key in _ROW_STEPS:
            self.row_stepped.emit(_ROW_STEPS[key])
        elif key in _FIELD_STEPS:
            self.field_stepped.emit(_FIELD_STEPS[key])
        elif event.isAutoRepeat():  # which must not answer a whole plate
            return
        elif key == Qt.Key.Key_H:
            self.outlines_toggled.emit()
        elif key == Qt.Key.Key_Plus:
            self._set_mixed_patterns([] if self._mixed_patterns is None else None)
        elif key in _KEY_CALLS:
            self._enter_call(_KEY_CALLS[key])
        elif pattern := self._get_pattern_keys().get(event.text()):
            self.enter_pattern(pattern)

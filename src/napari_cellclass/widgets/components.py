"""Qt components shared by the single-operation widgets and the panel."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QAbstractItemView,
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QFrame,
    QHBoxLayout,
    QHeaderView,
    QInputDialog,
    QLabel,
    QLineEdit,
    QMenu,
    QMessageBox,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from napari_cellclass._utils.arrays import Array

TABLE_FILE_FILTER = "Tables (*.csv *.tsv *.txt *.xlsx)"
_SWATCH_SIZE = 12  # screen pixels
_ROW_HEIGHT = 22  # screen pixels


def create_label(content: str = "") -> QLabel:
    """Create a word-wrapped label that displays `content` as plain text, never as HTML."""
    label = QLabel(content)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    return label


def set_label_text(label: QLabel, content: str) -> None:
    label.setText(content)
    label.setHidden(not content)


def format_tooltip(content: str) -> str:
    """Return `content` as escaped HTML, because Qt parses any tooltip that resembles HTML."""
    return f"<p>{html.escape(content)}</p>"


def create_button(caption: str, callback: Callable[[], object], tooltip: str = "") -> QPushButton:
    push_button = QPushButton(caption)
    push_button.setToolTip(tooltip and format_tooltip(tooltip))
    push_button.clicked.connect(lambda: callback())
    return push_button


def create_menu_button(caption: str) -> QPushButton:
    push_button = QPushButton(caption)
    push_button.setMenu(QMenu(push_button, toolTipsVisible=True))
    return push_button


def limit_width(combo_box: QComboBox) -> QComboBox:
    """Limit the size hint of `combo_box`, so that a long entry does not widen the dock."""
    combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    combo_box.setMinimumContentsLength(6)
    return combo_box


def set_entries(combo_box: QComboBox, entries: Sequence[str]) -> None:
    """Replace the items of `combo_box` without emitting signals, preserving the selection."""
    if list(entries) != [combo_box.itemText(index) for index in range(combo_box.count())]:
        selected_text = combo_box.currentText()
        combo_box.blockSignals(True)
        combo_box.clear()
        combo_box.addItems(entries)
        combo_box.setCurrentIndex(max(combo_box.findText(selected_text), 0))
        combo_box.blockSignals(False)


def create_row(*widgets: QWidget) -> QWidget:
    row = QWidget()
    set_layout(row, *widgets, layout_type=QHBoxLayout)
    return row


def create_column(*widgets: QWidget) -> QWidget:
    column = QWidget()
    set_layout(column, *widgets)
    return column


def set_layout(container: QWidget, *widgets: QWidget, layout_type: Any = QVBoxLayout) -> Any:
    """Lay out `widgets` in `container` without margins, and return the layout."""
    layout = layout_type(container)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def create_dialog_buttons(dialog: QDialog) -> QDialogButtonBox:
    standard_buttons = QDialogButtonBox.StandardButton
    buttons = QDialogButtonBox(standard_buttons.Ok | standard_buttons.Cancel)
    buttons.accepted.connect(dialog.accept)
    buttons.rejected.connect(dialog.reject)
    return buttons


def create_scroll_area(page: QWidget) -> QScrollArea:
    """Wrap `page` in a scroll area that scrolls only vertically."""
    area = QScrollArea(widgetResizable=True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setWidget(page)
    area.setMinimumWidth(page.minimumSizeHint().width())
    return area


def request_confirmation(parent: QWidget, question: str) -> bool:
    buttons = QMessageBox.StandardButton.Yes | QMessageBox.StandardButton.No
    message_box = QMessageBox(
        QMessageBox.Icon.Question, "Cell classifier", question, buttons, parent
    )
    message_box.setTextFormat(Qt.TextFormat.PlainText)
    return bool(message_box.exec() == QMessageBox.StandardButton.Yes)


def request_text(parent: QWidget, prompt: str, default: str) -> str:
    """Return the text that the user enters, or "" if they cancel."""
    text, is_accepted = QInputDialog.getText(parent, "Cell classifier", prompt, text=default)
    return text if is_accepted else ""


def create_swatch(colour: str) -> QIcon:
    pixmap = QPixmap(_SWATCH_SIZE, _SWATCH_SIZE)
    pixmap.fill(QColor(colour))
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)
    return icon


def select_directory(parent: QWidget, title: str) -> str:
    return str(QFileDialog.getExistingDirectory(parent, title))


def select_file(parent: QWidget, title: str, file_filter: str, *, save_as: str = "") -> str:
    dialog = QFileDialog.getSaveFileName if save_as else QFileDialog.getOpenFileName
    return str(dialog(parent, title, save_as, file_filter)[0])


def select_files(parent: QWidget, title: str, file_filter: str) -> list[str]:
    return list(QFileDialog.getOpenFileNames(parent, title, "", file_filter)[0])


class LineEdit(QLineEdit):
    """Line edit that consumes Enter, which Qt would propagate to napari as a shortcut."""

    def keyPressEvent(self, event: Any) -> None:
        super().keyPressEvent(event)
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            event.accept()


class Table(QTableWidget):
    """Read-only table whose height fits its rows, up to `max_visible_rows`."""

    def __init__(self, max_visible_rows: int = 10) -> None:
        super().__init__()
        self._max_visible_rows = max_visible_rows
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the canvas must receive the number keys
        self.setWordWrap(False)
        self.verticalHeader().hide()
        self.verticalHeader().setMinimumSectionSize(_ROW_HEIGHT)
        self.verticalHeader().setDefaultSectionSize(_ROW_HEIGHT)
        self.horizontalHeader().setMinimumSectionSize(_ROW_HEIGHT)
        self.setStyleSheet("QHeaderView::section { padding: 1px 4px; }")
        self.hide()

    def set_rows(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.setRowCount(len(rows))
        self.setColumnCount(len(header))
        self.setHorizontalHeaderLabels(header)
        for row_index, values in enumerate(rows):
            for column_index, value in enumerate(values):
                item = QTableWidgetItem(str(value))
                item.setToolTip(format_tooltip(str(value)))
                if column_index:
                    item.setTextAlignment(Qt.AlignmentFlag.AlignCenter)
                self.setItem(row_index, column_index, item)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        height = self.horizontalHeader().sizeHint().height() + 2 * self.frameWidth() + 2
        self.setFixedHeight(height + _ROW_HEIGHT * min(len(rows), self._max_visible_rows))
        self.setHidden(not rows)

    def set_row_colours(self, colours: Iterable[str]) -> None:
        for row_index, colour in enumerate(colours):
            self.item(row_index, 0).setIcon(create_swatch(colour))

    def set_header_colours(self, colours: Mapping[str, str]) -> None:
        """Use colour swatches as the headers of the last columns, so that they fit a dock."""
        for column_index, (name, colour) in enumerate(
            colours.items(), self.columnCount() - len(colours)
        ):
            self.horizontalHeaderItem(column_index).setIcon(create_swatch(colour))
            self.horizontalHeaderItem(column_index).setToolTip(format_tooltip(name))


class ConfusionMatrixTable(Table):
    """A confusion matrix."""

    entry_selected = Signal(str, str)

    def __init__(self) -> None:
        super().__init__()
        self._classes: Sequence[str] = ()
        self.cellClicked.connect(self._on_entry_clicked)

    def show_counts(
        self, classes: Sequence[str], counts: Array, colours: Mapping[str, str], corner_label: str
    ) -> None:
        self._classes = classes
        rows = [
            [name, *row_counts] for name, row_counts in zip(classes, counts.tolist(), strict=True)
        ]
        self.set_rows([corner_label, *[""] * len(classes)], rows)
        self.set_row_colours(colours.get(name, "grey") for name in classes)
        self.set_header_colours({name: colours.get(name, "grey") for name in classes})
        for row_index, row_counts in enumerate(counts):
            for column_index, count in enumerate(row_counts):
                background = QColor("#0072b2" if column_index == row_index else "#d55e00")
                background.setAlphaF(0.15 + 0.5 * count / row_counts.sum() if count else 0)
                self.item(row_index, column_index + 1).setBackground(background)
                self.item(row_index, column_index + 1).setToolTip(
                    format_tooltip(f"{count}: {classes[row_index]} → {classes[column_index]}")
                )

    def _on_entry_clicked(self, row_index: int, column_index: int) -> None:
        if column_index:
            self.entry_selected.emit(self._classes[row_index], self._classes[column_index - 1])

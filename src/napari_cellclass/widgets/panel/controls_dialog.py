"""Dialog that selects the grouping, the sample ids and the control wells before an ANA run."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.compat import isalive
from qtpy.QtWidgets import QComboBox, QDialog, QDialogButtonBox, QFormLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.errors import format_truncated_list
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.specimen_rules import SPECIMEN_RULES
from napari_cellclass.widgets.status import StatusBar

_DEFAULT_RULE = "As in the study, or by well"
_NO_CONTROL = "(none)"
_CONTROL_NAME_PATTERNS = {"negative": "neg(?:ative?)?|nc|nk", "positive": "pos(?:itive?)?|pc|pk"}


class ControlsDialog(QDialog):
    """Dialog that calls `on_accepted` with the controls, the grouping and the plate table."""

    def __init__(
        self,
        parent: QWidget,
        status: StatusBar,
        directory: str,
        on_accepted: Callable[..., object],
        plate_table: Path | None = None,
    ) -> None:
        super().__init__(parent, windowTitle="Controls for this run", minimumWidth=380)
        self._status, self._directory = status, directory
        self._plate_table = plate_table
        layout = QFormLayout(self)
        self.boxes = {kind: QComboBox() for kind in _CONTROL_NAME_PATTERNS}
        self.rule = components.limit_width(QComboBox())
        self.rule.addItems([_DEFAULT_RULE, *SPECIMEN_RULES])
        self.rule.activated.connect(lambda _: self._list_specimens())
        self.table = components.create_button(
            "",
            self._browse_table,
            "A table with the columns well and sample, and optionally dilution.",
        )
        self.table.setAutoDefault(False)
        self.summary = components.create_label()
        layout.addRow("Fields", self.rule)
        layout.addRow("Sample ids", self.table)
        layout.addRow(self.summary)
        layout.addRow(
            components.create_label(
                "The negative control sets the cut-off. If a control fails, no well is called."
            )
        )
        for kind, combo_box in self.boxes.items():
            components.limit_width(combo_box)
            browse_button = components.create_button(
                "Image…",
                partial(self._browse_image, combo_box),
                "Select a control image from outside the folder.",
            )
            browse_button.setAutoDefault(False)
            row = components.create_row(combo_box, browse_button)
            row.layout().setStretch(0, 1)
            layout.addRow(f"{kind.capitalize()} control", row)
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Cancel)
        self.run = buttons.addButton("Run", QDialogButtonBox.ButtonRole.AcceptRole)
        layout.addRow(buttons)
        buttons.accepted.connect(self._accept_if_complete)
        buttons.rejected.connect(self.reject)
        self.accepted.connect(
            lambda: on_accepted(**self._get_grouping(), **self._get_selected_controls())
        )
        self._list_specimens()

    def _accept_if_complete(self) -> None:
        model = self._status.workspace.state.model
        if (model is None or model.is_ana_screen) and not self.boxes["negative"].currentIndex():
            self.summary.setText("⚠ Select the negative control: screening needs one.")
        else:
            self.accept()

    def _get_grouping(self) -> dict[str, Any]:
        options: dict[str, Any] = {"plate_table": self._plate_table}
        if self.rule.currentIndex():
            options["specimen_from"] = SPECIMEN_RULES[self.rule.currentText()]
        return options

    def _list_specimens(self) -> None:
        self.run.setEnabled(False)  # until the options prove valid
        self.table.setText(self._plate_table.name if self._plate_table else "Plate table…")
        create_coroutine = partial(
            layers.specimens_in.work, self._status.viewer, self._directory, **self._get_grouping()
        )
        self._status.run_operation(
            "Listing specimens", create_coroutine, self._show_specimens, live=True
        )

    def _show_specimens(self, specimens: Sequence[str]) -> None:
        if not isalive(self):
            return
        self.run.setEnabled(True)
        self.summary.setText(f"{len(specimens)} specimens: {format_truncated_list(specimens, 3)}.")
        for kind, combo_box in self.boxes.items():
            components.set_entries(combo_box, [_NO_CONTROL, *specimens])
            name_pattern = re.compile(
                rf"(?<![a-z])(?:{_CONTROL_NAME_PATTERNS[kind]})(?:ctrl|control)?(?![a-z])", re.I
            )
            matches = list(filter(name_pattern.search, specimens))
            if len(matches := list(filter(name_pattern.fullmatch, matches)) or matches) == 1:
                combo_box.setCurrentText(matches[0])

    def _browse_table(self) -> None:
        path = components.select_file(self, "Select the plate table", components.TABLE_FILE_FILTER)
        self._plate_table = Path(path) if path else None
        self._list_specimens()

    def _browse_image(self, combo_box: QComboBox) -> None:
        if path := components.select_file(self, "Control image", "Images (*)"):
            combo_box.addItem(path)
            combo_box.setCurrentText(path)

    def _get_selected_controls(self) -> dict[str, str]:
        boxes = self.boxes.items()
        return {f"{kind}_control": box.currentText() for kind, box in boxes if box.currentIndex()}

"""The dialog for the details at the head of a specimen's report."""

from qtpy.QtWidgets import QDialog, QFormLayout, QLineEdit, QWidget

from napari_cellclass import layers
from napari_cellclass.assays.base import CaseDetails
from napari_cellclass.widgets.components import create_dialog_buttons
from napari_cellclass.widgets.status import StatusBar

_LABELS = {"number": "Case number", "block": "Block", "stain": "Stain", "comment": "Comment"}


class CaseDialog(QDialog):
    def __init__(self, parent: QWidget, status: StatusBar) -> None:
        super().__init__(parent)
        self._status = status
        state = status.workspace.state
        specimen = status.workspace.require_view().image.record.specimen
        case = state.cases.get(specimen, CaseDetails())
        self.setWindowTitle(f"Case details of {specimen}")
        self.setMinimumWidth(420)
        self.fields = {name: QLineEdit(getattr(case, name)) for name in _LABELS}
        self.reader = QLineEdit(state.reader)
        layout = QFormLayout(self)
        for name, label in _LABELS.items():
            layout.addRow(label, self.fields[name])
        layout.addRow("Reader", self.reader)
        layout.addRow(create_dialog_buttons(self))
        self.accepted.connect(self._store_details)

    def _store_details(self) -> None:
        details = {name: field.text().strip() for name, field in self.fields.items()}
        self._status.call_operation(layers.set_case, **details)
        self._status.call_operation(
            layers.begin_reading, self.reader.text(), blind=self._status.workspace.state.blind
        )

"""Dialog that selects the built-in features and user columns to train on."""

from collections.abc import Sequence
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QTreeWidget, QTreeWidgetItem, QVBoxLayout, QWidget

from napari_cellclass.study.feature_inspection import FeatureGroup, build_feature_settings
from napari_cellclass.widgets import components

_CHECKED = Qt.CheckState.Checked
_UNCHECKED = Qt.CheckState.Unchecked
_HELP_TEXT = (
    "Ticked features are used for training. Numeric columns of the Labels layer are listed too."
)


class FeatureSelectionDialog(QDialog):
    def __init__(self, parent: QWidget, groups: Sequence[FeatureGroup]) -> None:
        super().__init__(parent)
        self.setWindowTitle("Select training features")
        self._groups = groups
        self.tree = QTreeWidget(headerHidden=True)
        self.items: dict[str, QTreeWidgetItem] = {}
        for group in groups:
            group_item = QTreeWidgetItem(self.tree, [group.title])
            group_item.setFlags(group_item.flags() | Qt.ItemFlag.ItemIsAutoTristate)
            for name, title in group.titles.items():
                item = self.items[name] = QTreeWidgetItem(group_item, [title])
                item.setCheckState(0, _CHECKED if name in group.enabled_features else _UNCHECKED)
                item.setToolTip(0, components.format_tooltip(name))
            group_item.setExpanded(group.family is None)
        self.buttons = components.create_dialog_buttons(self)
        layout = QVBoxLayout(self)
        for widget in (components.create_label(_HELP_TEXT), self.tree, self.buttons):
            layout.addWidget(widget)
        self.resize(420, 480)

    def get_settings(self) -> dict[str, Any]:
        selected_names = {
            name for name, item in self.items.items() if item.checkState(0) == _CHECKED
        }
        return build_feature_settings(self._groups, selected_names)

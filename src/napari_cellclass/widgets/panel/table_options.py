"""The menu of options for the tables that an export or a run writes."""

from pathlib import Path
from typing import Any

from qtpy.QtGui import QActionGroup
from qtpy.QtWidgets import QMenu

from napari_cellclass.widgets import components

_FORMATS = {"CSV only": "csv", "Also Parquet": "parquet", "Also AnnData, for scanpy": "h5ad"}
_PLATE_TABLE_CAPTION = "Plate table for Run on folder…"


class TableOptions(QMenu):
    def __init__(self, parent: QMenu) -> None:
        super().__init__("Table options", parent)
        self.plate_table: Path | None = None
        self.all_features = self.addAction("All features in cells.csv")
        self.all_features.setCheckable(True)
        self.addSeparator()
        self.formats = QActionGroup(self)
        for caption in _FORMATS:
            action = self.formats.addAction(self.addAction(caption))
            action.setCheckable(True)
        self.addSeparator()
        self.select_plate_table = self.addAction(_PLATE_TABLE_CAPTION, self._select_plate_table)

    def get_export_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"all_features": self.all_features.isChecked()}
        if action := self.formats.checkedAction():
            options["table_format"] = _FORMATS[action.text()]
        return options

    def pop_plate_table(self) -> Path | None:
        """Return the plate table and forget it, since it would mislabel the next plate."""
        path = self.plate_table
        self._set_plate_table(None)
        return path

    def _select_plate_table(self) -> None:
        path = components.select_file(self, "Select the plate table", components.TABLE_FILE_FILTER)
        self._set_plate_table(Path(path) if path else None)

    def _set_plate_table(self, path: Path | None) -> None:
        self.plate_table = path
        self.select_plate_table.setText(
            f"Plate table: {path.name}" if path else _PLATE_TABLE_CAPTION
        )

"""Feature inspection: the most discriminative features, and a plot linked to the cells."""

import numpy as np
import pandas as pd
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QCheckBox, QComboBox, QWidget

from napari_cellclass import layers
from napari_cellclass._utils.arrays import Int64
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.study.feature_inspection import (
    PROJECTION_AXES,
    CellPlot,
    FeatureGroup,
    list_feature_groups,
)
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.cell_plot import CellPlotView
from napari_cellclass.widgets.panel.feature_picker import FeatureSelectionDialog
from napari_cellclass.widgets.status import StatusBar

_MAX_FEATURE_ROWS = 12  # rows in the feature table
_VISIBLE_FEATURE_ROWS = 4  # rows visible without scrolling
_PROJECTION_ENTRY = "model projection"
_BY_CLASS_ENTRY = "(by class)"


class FeaturePane(QWidget):
    # Carries the `CellList` selected on the plot.
    cells_selected = Signal(object)

    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._feature_names: list[str] = []
        self._has_user_axes = False  # whether the user has selected the plot axes
        self.features = components.Table(_VISIBLE_FEATURE_ROWS)
        self.view = CellPlotView()
        self.x_feature = components.limit_width(QComboBox())
        self.y_feature = components.limit_width(QComboBox())
        self.x_feature.setToolTip("Feature on the x axis.")
        self.y_feature.setToolTip("Feature on the y axis.")
        self.colour = QCheckBox("colour cells")
        self.colour.setToolTip("Colour the cells in the image by the x-axis feature.")
        self.cytoplasm = components.create_button(
            "Cytoplasm", self._show_cytoplasm, "Show the area measured as cytoplasm."
        )
        self.select_features = components.create_button(
            "Features…", self._list_features, "Select the features to train on."
        )
        self.feature_dialog: FeatureSelectionDialog | None = None

        components.set_layout(
            self,
            self.features,
            components.create_row(self.x_feature, self.y_feature),
            self.view,
            components.create_row(self.colour, self.cytoplasm, self.select_features),
        )

        self.features.cellClicked.connect(self._on_feature_clicked)
        for combo_box in (self.x_feature, self.y_feature):
            combo_box.view().setMinimumWidth(320)
            combo_box.activated.connect(self._on_axes_selected)
        self.colour.clicked.connect(self._update_cell_colours)
        self.view.clicked.connect(self._show_cell)
        self.view.lassoed.connect(self._select_cells)

    def load_features(self) -> None:
        self.cytoplasm.setVisible("cytoplasm" in self._status.workspace.state.recipe.features)
        self._status.fetch_result(self._show_features, layers.separating_features)

    def _show_features(self, table: pd.DataFrame) -> None:
        top_features = table[table["importance"] > 0].head(_MAX_FEATURE_ROWS)
        self._feature_names = top_features["feature"].tolist()
        rows = [
            [feature.title, feature.highest_in, f"{feature.importance:.0%}"]
            for feature in top_features.itertuples()
        ]
        self.features.set_rows(["Top features", "Highest in", "Weight"], rows)
        entries = sorted(zip(table["title"], table["feature"], strict=True))
        projection_entries = (
            [(_PROJECTION_ENTRY, PROJECTION_AXES[0])] if self._feature_names else []
        )
        for combo_box, leading_entries in (
            (self.x_feature, projection_entries),
            (self.y_feature, [(_BY_CLASS_ENTRY, "")]),
        ):
            current_names = [combo_box.itemData(index) for index in range(combo_box.count())]
            selected_name = combo_box.currentData()
            if current_names != [name for _, name in (*leading_entries, *entries)]:
                combo_box.clear()
                for title, name in (*leading_entries, *entries):
                    combo_box.addItem(title, name)
                combo_box.setCurrentIndex(
                    max(combo_box.findData(selected_name), 0) if self._has_user_axes else 0
                )
        self._update_plot()

    def _on_feature_clicked(self, row: int, _: int) -> None:
        self.x_feature.setCurrentIndex(self.x_feature.findData(self._feature_names[row]))
        self._on_axes_selected()

    def _on_axes_selected(self) -> None:
        self._has_user_axes = True
        self._update_plot()

    def _update_plot(self) -> None:
        x_feature = self.x_feature.currentData()
        y_feature = self.y_feature.currentData() or None
        self.y_feature.setEnabled(x_feature != PROJECTION_AXES[0])
        names = () if x_feature == PROJECTION_AXES[0] else (x_feature, y_feature)
        self._status.fetch_result(self._draw_plot, layers.plot_cells, *names)
        if self.colour.isChecked():
            self._update_cell_colours()

    def _draw_plot(self, plot: CellPlot) -> None:
        self.view.draw_plot(plot, self._status.workspace.state.classes)

    def _update_cell_colours(self) -> None:
        feature = self.x_feature.currentData() if self.colour.isChecked() else None
        self._status.run_step("Colouring", layers.colour_by, feature, live=True)

    def _show_cell(self, index: int) -> None:
        assert self.view.plot is not None
        self._select_cells(np.array([index]))
        self._status.run_step(
            "Going to the cell", layers.go_to_cell, self.view.plot.cells, index, live=True
        )

    def _select_cells(self, indices: Int64) -> None:
        assert self.view.plot is not None
        self.view.highlight_points(indices)
        self.cells_selected.emit(self.view.plot.cells[indices])

    def _show_cytoplasm(self) -> None:
        self._status.run_step("Showing cytoplasm", layers.show_cytoplasm)

    def _list_features(self) -> None:
        def load_groups() -> StepCoroutine[list[FeatureGroup]]:
            self._status.workspace.require_view().read_user_columns()
            state = self._status.workspace.state
            groups: list[FeatureGroup] = yield lambda _: list_feature_groups(state)
            return groups

        self._status.run_operation("Listing features", load_groups, self._open_feature_dialog)

    def _open_feature_dialog(self, groups: list[FeatureGroup]) -> None:
        dialog = self.feature_dialog = FeatureSelectionDialog(self, groups)
        dialog.accepted.connect(
            lambda: self._status.call_operation(layers.set_recipe, **dialog.get_settings())
        )
        dialog.open()

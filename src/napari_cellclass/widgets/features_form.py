"""The Features widget."""

from typing import Any, get_args

import pandas as pd
from magicgui import widgets
from napari.components import ViewerModel

from napari_cellclass import layers
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.pipeline.step_preview import StepPreview
from napari_cellclass.recipes import FamilyName, Recipe
from napari_cellclass.widgets.controls import create_setting_control, set_values_silently
from napari_cellclass.widgets.figures import DataFrameView, ImageStrip, PlotView
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.status import StatusBar

_PLOT_HEIGHT = 120  # screen pixels
_FAMILY_TITLES = {
    "shape": "shape",
    "intensity": "intensity",
    "pattern": "staining pattern",
    "cytoplasm": "cytoplasm",
    "compartments": "nucleus vs cytoplasm",
    "histology": "H&&E texture and colour",
    "stains": "haematoxylin and DAB",
    "extranuclear": "DAB outside the nucleus",
    "tlbc": "TLBC",
    "geometry": "area and perimeter",
    "spectral": "spectral colour",
    "neighbourhood": "means over neighbours",
}


class FeaturesWidget(Form):
    """Widget that measures the cells of any Labels layer into its features table."""

    def __init__(self, napari_viewer: ViewerModel, status: StatusBar | None = None) -> None:
        super().__init__(napari_viewer, status)
        self.cells = self.create_labels_combo_box(
            "cells", "The Labels layer to measure, from any tool."
        )
        self.channel = self.create_channel_combo_box("channel", "channel")
        self.families = {
            name: widgets.CheckBox(name=name, text=_FAMILY_TITLES[name])
            for name in get_args(FamilyName)
        }
        self.tau = create_setting_control("tau", "τ", step=1)
        self.show_map = self.create_button("Show TLBC map", self._show_map)
        self.all_features = widgets.CheckBox(name="every", text="show all feature columns")
        self.all_features.tooltip = (
            "napari's features table takes seconds to show hundreds of columns."
        )
        self.run = self.create_button("Measure", self._start_measurement)
        self.extend([self.cells, self.channel, *self.families.values(), self.tau, self.show_map])
        self.extend([self.all_features, self.run])
        self.bind_settings(self.channel, self.tau, *self.families.values())
        self.tau.changed.connect(self.request_preview)
        self.tlbc_histogram = PlotView(_PLOT_HEIGHT)
        self.spectra = ImageStrip()
        self.table = DataFrameView()
        self.table.clicked.connect(self._show_crop)
        self.follow_displayed_crop()
        self.finish_layout(self.tlbc_histogram, self.spectra, self.table)

    def on_workspace_changed(self) -> None:
        is_dataset = self.get_crop_dataset() is not None
        self.cells.visible = not is_dataset  # a data set's labels come from the previous step

    def get_result_key(self) -> object:
        recipe = self.get_edited_recipe()
        return self.image.value, recipe.segmentation_key, recipe.measurement_key

    def clear_results(self) -> None:
        self.table.hide()

    def update_preview(self) -> None:
        is_colour = self.get_edited_recipe().segmenter == "largest"
        self.start_preview(None if is_colour else "TLBC", self._show_preview)

    def _show_preview(self, preview: StepPreview) -> None:
        from napari_cellclass.results import plots  # matplotlib is slow to import

        self.spectra.show_images(preview.spectra)
        if preview.tlbc_map is not None:
            self.tlbc_histogram.draw_plot(plots.plot_tlbc_histogram, preview.tlbc_histogram)

    def _show_crop(self, index: Any) -> None:
        if self.get_crop_dataset() is not None:
            self.viewer.dims.set_current_step(self.viewer.dims.ndim - 3, index.row())

    def get_edited_settings(self) -> dict[str, Any]:
        selected_families = tuple(
            name for name, checkbox in self.families.items() if checkbox.value
        )
        settings = self.read_settings(self.tau, self.channel)
        if selected_families and set(selected_families) != set(self.get_edited_recipe().features):
            settings["features"] = selected_families
        return settings

    def show_settings(self, recipe: Recipe) -> None:
        set_values_silently((self.channel, recipe.channel or ""), (self.tau, recipe.tau))
        set_values_silently(
            *((checkbox, name in recipe.features) for name, checkbox in self.families.items())
        )

    def _show_map(self) -> None:
        image = self.image.value
        settings = self.read_settings(self.tau, self.channel)
        self.status.run_step("Computing TLBC map", layers.tlbc_map, image, **settings)

    def _start_measurement(self) -> None:
        image = self.image.value
        labels_layer = self.cells.value
        settings = self.read_settings(self.tau, self.channel)
        features = [name for name, checkbox in self.families.items() if checkbox.value]
        settings["all_features"] = self.all_features.value
        is_dataset = self.get_crop_dataset() is not None

        def measure_cells() -> StepCoroutine[pd.DataFrame]:
            if not features:
                raise CellClassError("No feature family is ticked. Tick at least one.")
            cells = labels_layer
            if is_dataset:
                cells = yield from layers.segment_crops.work(self.viewer, image)
            return (
                yield from layers.measure.work(
                    self.viewer, image, cells, features=features, **settings
                )
            )

        self.status.run_operation("Measuring", measure_cells, self._report_measurement)

    def _report_measurement(self, table: pd.DataFrame) -> None:
        self.mark_results_current()
        units = table["unit"].dropna()
        self.table.show_table(table.loc[units.index].drop(columns="index", errors="ignore"))
        unit_text = f", lengths in {units.iloc[0]}" if len(units) else ""
        view = self.get_binding()
        hidden_column_count = (
            len(table.columns) - len(view.labels_layer.features.columns) if view else 0
        )
        columns_hint = (
            f" Tick 'show all feature columns' for {hidden_column_count} more."
            if hidden_column_count > 0
            else ""
        )
        self.status.report_result(
            f"Cells measured: {len(units):,}{unit_text}. "
            f"See Layers > Visualize > Features table.{columns_hint}"
        )

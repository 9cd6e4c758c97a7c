"""One guided widget per published method, composed of the step widgets."""

from pathlib import Path
from typing import Any, ClassVar

from napari.components import ViewerModel
from qtpy.QtCore import QSize
from qtpy.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.io.image_reader import IMAGE_SUFFIXES
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.recipes import RECIPES
from napari_cellclass.study.status_text import describe_overrides
from napari_cellclass.widgets import components
from napari_cellclass.widgets.classifier_form import TrainPredictWidget
from napari_cellclass.widgets.controls import set_values_silently
from napari_cellclass.widgets.features_form import FeaturesWidget
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.paper_forms import (
    LargestCellWidget,
    NormaliseWidget,
    OtsuLevelsWidget,
)
from napari_cellclass.widgets.reproduction_pane import ReproductionPane
from napari_cellclass.widgets.status import StatusBar

_SIZE = QSize(380, 560)  # screen pixels; fits a 1366 × 768 screen
_IMAGE_FILE_FILTER = f"Images (*{' *'.join(IMAGE_SUFFIXES)})"
_START_HINT = "Open single-cell crops: a table, a folder with one subfolder per class, or files."


class GuidedWidget(QWidget):
    """The steps of the method `RECIPE_NAME` as tabs, on one data set and with its settings."""

    RECIPE_NAME: ClassVar[str]
    SEGMENTATION_STEPS: ClassVar[dict[str, Any]]  # widget classes, by tab title

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.status = status = StatusBar(napari_viewer)
        self.open_table = components.create_button("Table…", self._open_table)
        self.open_directory = components.create_button("Folder…", self._open_directory)
        self.open_files = components.create_button("Files…", self._open_files)
        self.description = components.create_label(_START_HINT)
        self.differences = components.create_label()
        self.differences.setStyleSheet("color: #e69f00;")
        self.reset = components.create_button(
            "Reset", self._reset_settings, "Restore the paper's settings."
        )
        self._differences_row = components.create_row(self.differences, self.reset)
        self._differences_row.layout().setStretch(0, 1)
        self.steps: dict[str, Form] = {
            title: widget_class(status.viewer, status)
            for title, widget_class in self.SEGMENTATION_STEPS.items()
        }
        self.features = self.steps["Features"] = FeaturesWidget(status.viewer, status)
        self.classifier = self.steps["Classify"] = TrainPredictWidget(status.viewer, status)
        self.reproduction = ReproductionPane(self.classifier)
        self._hide_other_methods()
        self.tabs = QTabWidget()
        self.tabs.setStyleSheet("QTabBar::tab { padding: 3px 5px; }")
        for index, (title, form) in enumerate(self.steps.items(), 1):
            self.tabs.addTab(components.create_scroll_area(form.native), f"{index} {title}")
        self.tabs.addTab(components.create_scroll_area(self.reproduction), "Paper")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 4, 4, 4)
        open_buttons = components.create_row(self.open_table, self.open_directory, self.open_files)
        for widget in (open_buttons, self.description, self._differences_row, self.tabs, status):
            layout.addWidget(widget, widget is self.tabs)
        self.tabs.currentChanged.connect(self._preview_current_step)
        status.changed.connect(self._refresh)
        status.plane_changed.connect(self._describe_dataset)
        self._refresh()

    def sizeHint(self) -> QSize:
        return _SIZE

    def _hide_other_methods(self) -> None:
        """The step widgets on their own offer every recipe and feature family."""
        recipe = RECIPES[self.RECIPE_NAME]
        for form in self.steps.values():
            form.image.visible = False
        for name, checkbox in self.features.families.items():
            checkbox.visible = name in recipe.features
        self.features.all_features.visible = self.classifier.recipe.visible = False
        for control in (self.features.tau, self.features.show_map, self.features.channel):
            control.visible = "tlbc" in recipe.features

    def _refresh(self) -> None:
        form = self.classifier
        self.reproduction.clear_stale_result()
        is_open = (
            form.get_crop_dataset() is not None
            and form.get_edited_recipe().name == self.RECIPE_NAME
        )
        self.tabs.setEnabled(is_open)
        recipe = form.get_edited_recipe()
        form.overrides_summary.hide()  # this widget has a summary above all tabs
        self._differences_row.setVisible(is_open and bool(recipe.overrides))
        self.differences.setText(
            describe_overrides(recipe).replace("Changed from defaults", "Differs from the paper")
        )
        for step in self.steps.values():
            step.mark_changed_settings(RECIPES[self.RECIPE_NAME] if is_open else recipe)
        self._describe_dataset()

    def _describe_dataset(self) -> None:
        crop_dataset = self.classifier.get_crop_dataset()
        if crop_dataset is None or not self.tabs.isEnabled():
            self.description.setText(_START_HINT)
            return
        crops, dims = crop_dataset.crops, self.status.viewer.dims
        index = min(dims.current_step[dims.ndim - 3], len(crops) - 1)
        details = ", ".join(filter(None, [crops[index].name, crops[index].class_name]))
        self.description.setText(f"Crop {index + 1:,} of {len(crops):,}: {details}")

    def _preview_current_step(self) -> None:
        for form in self.steps.values():
            form.request_preview()

    def _open_table(self) -> None:
        self._open_dataset(
            components.select_file(self, "Select a table of crops", components.TABLE_FILE_FILTER)
        )

    def _open_directory(self) -> None:
        self._open_dataset(components.select_directory(self, "Select a folder of crops"))

    def _open_files(self) -> None:
        self._open_dataset(components.select_files(self, "Select crops", _IMAGE_FILE_FILTER))

    def _open_dataset(self, selection: str | list[str]) -> None:
        if not selection:
            return
        sources = Path(selection) if isinstance(selection, str) else list(map(Path, selection))
        self.status.run_operation("Opening", lambda: self.load_dataset(sources))

    def load_dataset(self, sources: Path | list[Path]) -> StepCoroutine[None]:
        """Open the crops of `sources`, and select them in every step."""
        layer = yield from layers.open_crops.work(
            self.status.viewer, sources, self.RECIPE_NAME, close_others=True
        )
        for form in self.steps.values():
            form.image.reset_choices()
            set_values_silently((form.image, (layer,)))
        self.status.changed.emit()
        self._preview_current_step()
        self.status.focus_canvas()  # where the arrow keys show another crop

    def _reset_settings(self) -> None:
        self.status.call_operation(layers.pick_image, self.classifier.image.value)
        self.status.call_operation(layers.set_recipe, self.RECIPE_NAME)
        self.status.changed.emit()
        self._preview_current_step()


class TlbcWidget(GuidedWidget):
    RECIPE_NAME = "tlbc"
    SEGMENTATION_STEPS: ClassVar[dict[str, Any]] = {
        "Normalise": NormaliseWidget,
        "Otsu": OtsuLevelsWidget,
    }


class CentroblastWidget(GuidedWidget):
    RECIPE_NAME = "centroblast"
    SEGMENTATION_STEPS: ClassVar[dict[str, Any]] = {"Largest cell": LargestCellWidget}

"""The last tab of a guided widget: the paper's tables and plots beside the published values."""

from typing import TYPE_CHECKING, Any

import numpy as np
from qtpy.QtWidgets import QComboBox, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.palette import assign_colours
from napari_cellclass.image.stack import Crop
from napari_cellclass.results.rendering import DisplaySettings
from napari_cellclass.widgets import components
from napari_cellclass.widgets.figures import PlotView
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView

if TYPE_CHECKING:
    from napari_cellclass.reproduction import Reproduction

_PLOT_HEIGHT = 210  # screen pixels
_TITLES = {
    "levels": "Otsu levels against the masks",
    "tau": "Accuracy against τ",
    "holdout": "The 80/20 protocol",
    "features": "Geometry against colour texture",
    "confusion": "Confusion matrix",
}


class ReproductionPane(QWidget):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form = form
        self.result: Reproduction | None = None
        self._result_key: object = None
        self._crops: tuple[Crop, ...] = ()
        self.selected_indices: list[int] = []  # of the crops in the gallery
        self.run = components.create_button(
            "Reproduce the paper", self._start_reproduction, "Run all of its experiments."
        )
        self.save = components.create_button("Save tables and plots…", self._save_result)
        self.summary = components.create_label()
        self.experiment = components.limit_width(QComboBox())
        self.plot = PlotView(_PLOT_HEIGHT, dark=False)
        self.table = components.Table(max_visible_rows=11)
        self.matrix = components.ConfusionMatrixTable()
        self.gallery = ThumbnailView()
        self.notes = components.create_label()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 4, 4, 4)
        layout.addWidget(components.create_row(self.run, self.save))
        views = (self.matrix, self.gallery, self.plot, self.table)
        self._result_widgets = (self.summary, self.experiment, *views, self.notes)
        for widget in self._result_widgets:
            layout.addWidget(widget)
        layout.addStretch()
        self.experiment.currentIndexChanged.connect(self._show_experiment)
        self.matrix.entry_selected.connect(self._show_crops)
        self.gallery.clicked.connect(self._go_to_crop)
        self._clear_result()

    def clear_stale_result(self) -> None:
        if self.result is not None and self._result_key != self._form.get_result_key():
            self._clear_result()

    def _clear_result(self) -> None:
        self.result = None
        self.save.setEnabled(False)
        for widget in self._result_widgets:
            widget.hide()

    def _start_reproduction(self) -> None:
        form, image = self._form, self._form.image.value
        form.status.run_operation(
            "Reproducing",
            lambda: layers.reproduce_paper.work(form.viewer, image),
            self._show_result,
        )

    def _show_result(self, result: Reproduction) -> None:
        crop_dataset = self._form.get_crop_dataset()
        if crop_dataset is None or len(crop_dataset.crops) != len(result.cells):
            return  # another image was selected meanwhile
        self.result, self._crops = result, crop_dataset.crops
        self._result_key = self._form.image.value, result.recipe
        self.save.setEnabled(True)
        components.set_label_text(self.summary, result.format_summary())
        components.set_label_text(self.notes, " ".join(result.notes))
        components.set_entries(self.experiment, [_TITLES[name] for name in result.tables])
        self.experiment.show()
        self._show_experiment()

    def _show_experiment(self) -> None:
        if (result := self.result) is None or self.experiment.currentIndex() < 0:
            return
        name = list(result.tables)[self.experiment.currentIndex()]
        table = result.tables[name]
        self.gallery.hide()
        self.matrix.hide()
        self.plot.setVisible(name != "confusion")
        if name == "confusion":
            classes = result.validation.classes
            counts = np.array(result.validation.confusion_matrix)
            self.matrix.show_counts(
                classes, counts, assign_colours(classes, {}), "true ↓ predicted →"
            )
            recall = table[["class"]].assign(recall=np.diag(counts) / counts.sum(axis=1).clip(1))
            table = recall.join(table.filter(like="published"))
        else:
            self.plot.draw_plot(result.draw_plot, name)
        rows = [
            [label, *("" if np.isnan(value) else f"{value:.3f}" for value in values)]
            for label, *values in table.itertuples(index=False)
        ]
        self.table.set_rows(list(table.columns), rows)

    def _show_crops(self, true_class: str, predicted_class: str) -> None:
        assert self.result is not None
        cells = self.result.cells
        is_selected = (cells["class"] == true_class) & (cells["predicted"] == predicted_class)
        self.selected_indices = np.flatnonzero(is_selected).tolist()
        crops = [self._crops[index] for index in self.selected_indices]
        self.gallery.thumbnail_model.set_items(
            ThumbnailSource(
                len(crops),
                key=lambda row: id(crops[row]),
                render=lambda row, _: _render_crop(crops[row]),
                caption=lambda row: crops[row].name.rpartition("/")[2],
                colour=lambda _: None,
            )
        )
        self.gallery.setVisible(bool(crops))

    def _go_to_crop(self, index: Any) -> None:
        dims = self._form.viewer.dims
        dims.set_current_step(dims.ndim - 3, self.selected_indices[index.row()])

    def _save_result(self) -> None:
        directory = components.select_directory(self, "Select a folder for the tables and plots")
        if directory and (result := self.result) is not None:

            def save_result() -> Any:
                yield lambda _: result.save(directory)

            status = self._form.status
            status.run_operation("Saving", save_result, lambda _: status.report_result("Saved."))


def _render_crop(crop: Crop) -> Array:
    plane = crop.plane
    return DisplaySettings.from_plane(plane).render_thumbnail(plane, (0, 0, *plane.shape))

"""The DAB scores of the current image, with its compartment and thresholds."""

from functools import partial
from typing import Any, get_args

from qtpy.QtWidgets import QComboBox, QWidget

from napari_cellclass import layers
from napari_cellclass.assays.class_names import SCORE_CLASSES, SCORE_COLOURS
from napari_cellclass.recipes import Recipe
from napari_cellclass.study.dab_scores import DabScores
from napari_cellclass.widgets import components
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.panel.threshold_histogram import DraggableHistogram

_MAX_DENSITY = 1.5  # the histogram's right edge, as an optical density
_SLIDE_HINT = "For the whole slide, export the results; or draw regions."


class DabPane(QWidget):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form, self._status = form, form.status
        self._cache_key: object = None
        self.summary = components.create_label()
        self.compartment = components.limit_width(QComboBox())
        self.compartment.addItems(get_args(Recipe.model_fields["compartment"].annotation))
        self.compartment.setToolTip(Recipe.model_fields["compartment"].description)
        self.hot_spot = components.create_button("Go to hot spot", self._go_to_hot_spot)
        self.histogram = DraggableHistogram(
            _MAX_DENSITY, SCORE_CLASSES, list(SCORE_COLOURS.values())
        )
        self.histogram.setToolTip("The cells' DAB optical density. Drag a threshold.")
        components.set_layout(
            self,
            self.summary,
            self.histogram,
            components.create_row(self.compartment, self.hot_spot),
        )
        set_recipe = partial(self._status.call_operation, layers.set_recipe)
        self.histogram.dragged.connect(lambda thresholds: set_recipe(dab_thresholds=thresholds))
        self.compartment.textActivated.connect(lambda name: set_recipe(compartment=name))
        self._status.changed.connect(self._refresh_scores)
        self._refresh_scores()

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._refresh_scores()

    def _refresh_scores(self) -> None:
        workspace = self._status.workspace
        state, view = workspace.state, self._form.get_binding()
        model = state.model
        has_cells = view is not None and (view.labels_layer is not None or view.image.shows_cells)
        has_scores = has_cells and model is not None and model.gate is not None
        if view is None or view is not workspace.view or not has_scores or state.blind:
            self.hide()
            return
        self.show()
        self.histogram.show_thresholds(state.recipe.dab_thresholds)
        self.compartment.setCurrentText(state.recipe.compartment)
        cache_key = state.id, workspace.revision, model, view.cell_subset
        if self.isVisible() and cache_key != self._cache_key:
            self._cache_key = cache_key
            self._status.fetch_result(self._show_scores, layers.score_dab)

    def _show_scores(self, scores: DabScores) -> None:
        assay = self._status.workspace.state.assay
        self.histogram.show_values(scores.densities)
        if specimen := scores.specimen:
            reason = specimen.call.reason
            warnings = (
                [f"⚠ {reason[0].upper()}{reason[1:]}."] if specimen.needs_review and reason else []
            )
            lines = [*warnings, *assay.describe_scores(specimen.cell_counts)]
        else:
            lines = assay.describe_scores(scores.cell_counts, is_region=True)
            lines = [*(f"In view: {line}" for line in lines), _SLIDE_HINT]
        components.set_label_text(self.summary, "\n".join(lines))
        self.hot_spot.setVisible(bool(specimen and specimen.cell_counts.hot_spot))

    def _go_to_hot_spot(self) -> None:
        self._status.run_step("Going to the hot spot", layers.score_dab, go_to_hot_spot=True)

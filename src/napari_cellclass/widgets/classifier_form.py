"""The Train and predict widget, step 4 of the published methods."""

from pathlib import Path
from typing import Any

import numpy as np
from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Labels
from qtpy.compat import isalive

from napari_cellclass import layers
from napari_cellclass._utils.palette import assign_colours
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.models.model import Model
from napari_cellclass.recipes import PUBLISHED_RECIPES, RECIPES, Recipe
from napari_cellclass.study.status_text import describe_overrides
from napari_cellclass.widgets import components
from napari_cellclass.widgets.controls import (
    AUTOMATIC,
    create_combo_box,
    create_crops_checkbox,
    create_recipe_combo_box,
    create_setting_control,
    set_values_silently,
)
from napari_cellclass.widgets.form import Form, OverridesSummary
from napari_cellclass.widgets.status import StatusBar

_FROM_DATASET, _FROM_COLUMN = "a data set", "a features table column"


class TrainPredictWidget(Form):
    """Widget that trains a model on a data set or a class column, and classifies cells."""

    def __init__(self, napari_viewer: ViewerModel, status: StatusBar | None = None) -> None:
        super().__init__(napari_viewer, status)
        self.cells = self.create_labels_combo_box(
            "cells", "The Labels layer to classify.", placeholder="find automatically"
        )
        self.crops = create_crops_checkbox()
        self.recipe = create_recipe_combo_box()
        self.classifier = create_setting_control("classifier", "classifier")
        self.source = create_combo_box(
            [_FROM_DATASET, _FROM_COLUMN], name="source", label="train from"
        )
        self.dataset = widgets.LineEdit(name="dataset", label="data set")
        self.dataset.tooltip = "A CSV or Excel table, or a folder with one subfolder per class."
        self.column = create_combo_box(self._list_columns, name="column")
        self._browse_buttons = _create_button_row(
            self.create_button("Table…", self._browse_table),
            self.create_button("Folder…", self._browse_directory),
        )
        self.test = widgets.LineEdit(name="test", label="test set")
        self.test.tooltip = "Optional: a separate table or folder on which to score the model."
        self.browse_test = self.create_button("Test table…", self._browse_test)
        self.intensity = create_combo_box(
            [(AUTOMATIC, ""), ("positive", "positive"), ("intermediate", "intermediate")],
            name="intensity",
            tooltip="The HEp-2 paper's intensity category of the image. By default it is the "
            "table's, or else estimated from the brightness.",
        )
        self.train = self.create_button("Train", self._start_training)
        self.save = self.create_button("Save…", lambda: self.status.save_model(self.model))
        self.load = self.create_button("Load…", self.status.load_model)
        self.predict = self.create_button("Predict", self._start_prediction)
        self.extend([self.cells, self.crops, self.recipe, self.classifier])
        self.overrides_summary = OverridesSummary(self)
        self.extend([self.source, self.dataset])
        self.extend(
            [
                self._browse_buttons,
                self.column,
                self.test,
                self.browse_test,
                self.train,
                _create_button_row(self.save, self.load),
                self.intensity,
                self.predict,
            ]
        )
        self.summary = components.create_label()
        self.protocols = components.Table()
        self.explanation = components.create_label()
        self.matrix = components.ConfusionMatrixTable()
        self.legend = components.Table()
        self.model: Model | None = None
        self.source.changed.connect(self._show_source)
        self.cells.changed.connect(self.column.reset_choices)
        self.recipe.changed.connect(
            lambda name: set_values_silently((self.classifier, RECIPES[name].classifier))
        )
        self.recipe.changed.connect(self.on_workspace_changed)
        self.classifier.changed.connect(self._store_classifier)
        self._displayed_labels: Any = None
        self._show_source()
        train_button_index = self.native.layout().indexOf(self.train.native)
        self.native.layout().insertWidget(train_button_index, self.overrides_summary)
        self.finish_layout(self.protocols, self.explanation, self.summary, self.matrix, self.legend)

    def on_image_changed(self) -> None:
        recipe = self.model.recipe if self.model else self.get_recipe()
        if self.get_crop_dataset() is not None:  # it is opened for one method
            self.test.value = ""
            recipe = self.get_edited_recipe()
            if self.model and self.model.recipe.name != recipe.name:
                self.model = None
                for widget in (self.summary, self.matrix):
                    widget.hide()
        set_values_silently(
            (self.crops, self.is_single_cell_crop()),
            (self.recipe, recipe.name),
            (self.classifier, recipe.classifier),
        )

    def on_workspace_changed(self) -> None:
        view = self.get_binding()
        if view is not None and view.source_layer is not self._displayed_labels:
            self._displayed_labels = view.source_layer
            set_values_silently((self.cells, view.source_layer))
        # Retain the previous model when the next image starts a new study, which has none.
        model = self.workspace.state.model or self.model
        if model and model is not self.model:
            self._show_model(model)
        if self.get_crop_dataset() is not None:
            set_values_silently((self.classifier, self.get_edited_recipe().classifier))
        self._show_source()
        self.intensity.visible = (
            "tlbc" in (self.model.recipe if self.model else self._get_selected_recipe()).features
        )
        self.save.enabled = self.predict.enabled = self.model is not None
        self.overrides_summary.show_recipe(self._get_selected_recipe())

    def clear_results(self) -> None:
        for widget in (self.protocols, self.explanation, self.legend):
            widget.hide()

    def _store_classifier(self, name: str) -> None:
        if self.get_crop_dataset() is not None:
            self.status.call_operation(layers.tune, self.image.value, classifier=name)

    def _get_selected_recipe(self) -> Recipe:
        """Return the selected recipe with the setting overrides from the other widgets."""
        edited_recipe = self.get_edited_recipe()
        name = self.recipe.value
        return (
            edited_recipe
            if edited_recipe.name == name
            else RECIPES[name].with_settings(**edited_recipe.overrides)
        )

    def _show_model(self, model: Model) -> None:
        self.model = model
        recipe_summary = f"Model recipe: {model.recipe.name}.", describe_overrides(model.recipe)
        summary = model.format_summary()
        if self.get_crop_dataset() is not None and model.validation:  # crops get no well calls
            summary = model.validation.format_summary()
        components.set_label_text(self.summary, " ".join(filter(None, [*recipe_summary, summary])))
        self.matrix.hide()
        self.legend.hide()
        if model.validation is not None:
            counts = np.array(model.validation.confusion_matrix)
            self.matrix.show_counts(
                model.trained_classes,
                counts,
                assign_colours(model.trained_classes, model.colours),
                "true ↓ predicted →",
            )

    def _list_columns(self, _: object) -> list[str]:
        labels_layer = self.cells.value
        table = labels_layer.features if isinstance(labels_layer, Labels) else None
        names = [] if table is None else [str(n) for n in table if n not in ("label", "index")]
        return sorted(names, key=lambda name: name != "class")

    def _show_source(self) -> None:
        is_open = self.get_crop_dataset() is not None  # then the open data set is trained on
        from_dataset = self.source.value == _FROM_DATASET
        self.source.visible = self.cells.visible = self.crops.visible = not is_open
        self.dataset.visible = self._browse_buttons.visible = from_dataset and not is_open
        self.column.visible = not from_dataset and not is_open
        self.test.visible = self.browse_test.visible = from_dataset or is_open

    def update_preview(self) -> None:
        self.start_preview(None)  # hides the previous step's, which would cover the classes

    def _browse_test(self) -> None:
        path = components.select_file(self.native, "Test set", components.TABLE_FILE_FILTER)
        self.test.value = path or self.test.value

    def _browse_table(self) -> None:
        path = components.select_file(self.native, "Data set", components.TABLE_FILE_FILTER)
        self.dataset.value = path or self.dataset.value

    def _browse_directory(self) -> None:
        path = components.select_directory(self.native, "Data set")
        self.dataset.value = path or self.dataset.value

    def _start_training(self) -> None:
        self.status.run_operation("Training", self._create_training_coroutine, self._show_model)

    def _create_training_coroutine(self) -> StepCoroutine[Model]:
        recipe = self._get_selected_recipe()
        classifier = self.classifier.value
        self.clear_results()
        if self.get_crop_dataset() is not None:
            return self._train_and_compare(self.image.value[0], recipe)
        if self.source.value == _FROM_COLUMN:
            image = self.image.value or ()
            labels_layer = self.cells.value
            column = self.column.value
            return layers.train.work(
                self.viewer, image, labels_layer, recipe, column=column, classifier=classifier
            )
        if not self.dataset.value.strip():
            raise CellClassError(
                "'data set' is empty. Select a table, or a folder with one subfolder per class."
            )
        dataset = Path(self.dataset.value.strip())
        if recipe.name in PUBLISHED_RECIPES or self.test.value.strip():
            return self._train_and_compare(dataset, recipe)
        return layers.train_on_dataset.work(self.viewer, dataset, recipe, classifier=classifier)

    def _train_and_compare(self, dataset: Any, recipe: Recipe) -> StepCoroutine[Model]:
        from napari_cellclass.reproduction import explain_protocols  # slow to import

        test = Path(self.test.value.strip()) if self.test.value.strip() else None
        model, accuracies = yield from layers.train_and_compare.work(
            self.viewer, dataset, recipe, test=test, classifier=self.classifier.value
        )
        if isalive(self.native):
            rows = [[protocol, f"{accuracy:.1%}"] for protocol, accuracy in accuracies.to_numpy()]
            self.protocols.set_rows([f"{len(model.columns)} features", "Accuracy"], rows)
            components.set_label_text(self.explanation, explain_protocols(model))
            if self.get_crop_dataset() is not None:
                self.mark_results_current()
        return model

    def _start_prediction(self) -> None:
        model = self.model
        image = self.image.value
        # A data set is segmented with the model's settings, which may not be the current ones.
        labels_layer = None if self.get_crop_dataset() else self.cells.value or None
        crops = self.crops.value
        intensity = self.intensity.value or None
        assert model is not None
        self.status.run_step(
            "Predicting",
            layers.predict,
            model,
            image,
            labels_layer,
            on_result=self._show_legend,
            crops=crops,
            intensity=intensity,
        )

    def _show_legend(self, class_layer: Labels | None) -> None:
        if class_layer is None:  # the image layer was removed during prediction
            return
        table = class_layer.features.iloc[1:]
        self.legend.set_rows(["Class", "Cells"], table[["class", "cells"]].to_numpy().tolist())
        self.legend.set_row_colours(table["colour"])


def _create_button_row(first: Any, second: Any) -> widgets.Container[Any]:
    container: widgets.Container[Any] = widgets.Container(
        widgets=[first, second], layout="horizontal", labels=False
    )
    container.margins = 0, 0, 0, 0
    return container

"""Training on a study's annotations, and per-cell classes from the model and the annotations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Int64
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass.assays.cell_classes import CellAnnotations
from napari_cellclass.assays.class_names import ANNOTATED
from napari_cellclass.models.built_in import create_untrained_model, has_thresholds
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.pipeline import Analysis
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState
from napari_cellclass.training.fitting import fit_model
from napari_cellclass.training.training_data import TrainingData


@dataclass(frozen=True)
class TrainingInputs:
    """The training data of a set of images, with the row of each annotated cell."""

    data: TrainingData
    rows: list[Int64]  # the annotated cells' rows, per image
    cache_key: tuple[object, ...]  # equal inputs train the same model

    @classmethod
    def from_images(
        cls, state: StudyState, images: Sequence[StudyImage], progress: Progress = ignore_progress
    ) -> Self:
        """Collect the annotated cells of `images`, measuring those that are not cached."""
        spec = state.get_training_spec(images)
        rows = []
        data = TrainingData(spec, "specimen" if state.has_specimens else "image")
        inputs: list[object] = [state.recipe.training_key, data.grouping]

        def collect_image(image: StudyImage, analysis: Analysis) -> tuple[TrainingData, Int64]:
            image_data = TrainingData(spec)
            return image_data, image_data.add_annotated_cells(
                [(image.record, image.stack)], analysis, state.assay
            )

        for image in iter_with_progress(images, progress):
            analysis = image.get_analysis(state.recipe, spec)
            record = image.record
            image_inputs = analysis, record.annotations, record.regions, record.specimen
            inputs.append(image_inputs)
            image_data, annotated_rows = image.cache.get_or_compute(
                "training data", image_inputs, partial(collect_image, image, analysis)
            )
            data.extend_with(image_data)
            rows.append(annotated_rows)
        return cls(data, rows, tuple(inputs))

    def train_model(
        self, state: StudyState, *, validated: bool, progress: Progress = ignore_progress
    ) -> Model:
        return fit_model(
            self.data, state.recipe, colours=state.classes, validated=validated, progress=progress
        )


def get_or_train_model(state: StudyState, training_inputs: TrainingInputs | None) -> Model | None:
    """Return the state's model if it is up to date, else a new fit without validation."""
    if state.loaded_model or (
        state.trained_model
        and training_inputs
        and state.trained_model.cache_key == training_inputs.cache_key
    ):
        return state.model
    if training_inputs and len({*training_inputs.data.list_training_classes(state.recipe)}) > 1:
        return training_inputs.train_model(state, validated=False)
    model = state.model
    if not (has_thresholds(state.recipe) or (model is not None and model.is_ana_screen)):
        return None
    if model is not None and not model.has_classifier and model.recipe == state.recipe:
        return model  # opened results are valid for this object
    return create_untrained_model(state.recipe)


def count_annotations(images: Iterable[StudyImage]) -> dict[str, tuple[int, int]]:
    """Return (annotation count, specimen count) per class, without measuring cells."""
    annotation_keys = {
        (annotation.name, image.record.specimen, image.key, annotation.point)
        for image in images
        for annotation in image.record.annotations
    }
    specimen_counts = Counter(name for name, _ in {key[:2] for key in annotation_keys})
    return {
        name: (count, specimen_counts[name])
        for name, count in Counter(key[0] for key in annotation_keys).items()
    }


def predict_cells(measurement: Measurement, model: Model) -> pd.DataFrame:
    """Return the predictions of `model`. Cells from a cell store already have them."""
    return measurement.cells if "class" in measurement.cells else model.classify_cells(measurement)


def get_predictions(state: StudyState, image: StudyImage, model: Model) -> pd.DataFrame:
    """Return the cached predictions of `model` for `image`, ignoring annotations."""
    measurement = state.get_analysis(image, model).measurement
    cache_key = (
        "ranking" if model is state.counting_model and model is not state.model else "predictions"
    )
    if not model.has_gates or "class" in measurement.cells:
        return image.cache.get_or_compute(
            cache_key, (measurement, model), partial(predict_cells, measurement, model)
        )
    # A change of thresholds reuses the classifier's output.
    inputs = measurement, id(model.scorer), model.recipe.training_key
    _, cells = image.cache.get_or_compute(
        "trained classes", inputs, lambda: (model.scorer, model.apply_classifier(measurement))
    )
    return image.cache.get_or_compute(
        cache_key, (measurement, model), partial(model.apply_gate, cells, measurement)
    )


def get_cell_annotations(
    state: StudyState, image: StudyImage, model: Model | None = None
) -> CellAnnotations:
    """Return the per-cell annotations of `image`, resolved for the current reader."""
    analysis = state.get_analysis(image, model)
    assay = model.create_assay() if model else state.assay
    columns = analysis.measurement.columns
    crops = image.record.options.crops
    return CellAnnotations(
        image.annotations, analysis.planes, columns, assay, state.reader_order, state.blind, crops
    )


def get_classified_cells(state: StudyState, image: StudyImage, model: Model | None) -> pd.DataFrame:
    """Return the cell table as displayed and exported: annotations override predictions."""
    if model is not None and not state.blind:
        return get_cell_annotations(state, image, model).correct_predictions(
            get_predictions(state, image, model)
        )
    class_names = get_cell_annotations(state, image).classes
    cells = state.get_analysis(image).measurement.cells
    cells = cells.drop(
        columns=[name for name in cells if name.startswith("p_") or name == "confidence"]
    )
    return cells.assign(
        **{"class": class_names},
        source=np.where(pd.isna(class_names), "", ANNOTATED),
        uncertain=False,
    )

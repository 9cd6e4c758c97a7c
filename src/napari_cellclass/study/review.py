"""Cell lists for review: the active-learning queue, classes and confusion-matrix entries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.assays.cell_classes import PREDICTED
from napari_cellclass.assays.cell_counts import is_mitotic
from napari_cellclass.assays.centroblasts import CANDIDATE_SUFFIX
from napari_cellclass.assays.class_names import ANNOTATED, MITOTIC, is_centroblast
from napari_cellclass.classification.active_learning import rank_by_informativeness
from napari_cellclass.classification.agreement import Agreement
from napari_cellclass.classification.cross_validation import Validation, cross_validate
from napari_cellclass.errors import CellClassError
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.study.annotations import get_reader_annotations
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.prediction import (
    TrainingInputs,
    get_cell_annotations,
    get_classified_cells,
    get_predictions,
)
from napari_cellclass.study.state import StudyState

NO_CELLS_MESSAGE = "There are no cells yet. Select an image and press Find cells."
MODEL_READER = "the model"  # reader name that selects the model's predictions


@dataclass(frozen=True, eq=False)
class CellList:
    """Cells of a study, in order. Index it with a slice, an index array or a boolean array."""

    images: Sequence[StudyImage]
    image_indices: Int64  # indices into `images`
    rows: Int64
    classes: Array  # each cell's displayed class, or None
    captions: Array

    @classmethod
    def from_images(
        cls, state: StudyState, images: Sequence[StudyImage]
    ) -> tuple[Self, pd.DataFrame]:
        """Return a list of all cells of `images`, and their cell table."""
        tables = [get_classified_cells(state, image, state.model) for image in images]
        if not tables:
            raise CellClassError(NO_CELLS_MESSAGE)
        table = pd.concat(tables, ignore_index=True)
        class_names = table["class"].to_numpy(object, na_value=None)
        cells = cls(
            images,
            np.repeat(np.arange(len(images)), [len(image_table) for image_table in tables]),
            np.concatenate([np.arange(len(image_table)) for image_table in tables]),
            class_names,
            np.where(
                (state.model.create_assay() if state.model else state.assay).find_candidates(table),
                CANDIDATE_SUFFIX.strip(),
                class_names,
            ),
        )
        return cells, table

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | Sequence[int] | Array) -> Self:
        columns = (self.image_indices, self.rows, self.classes, self.captions)
        return type(self)(self.images, *(column[selection] for column in columns))

    def get_cell(self, index: int) -> tuple[StudyImage, int]:
        return self.images[int(self.image_indices[index])], int(self.rows[index])

    def group_by_image[Value](
        self, values: Sequence[Value]
    ) -> dict[StudyImage, dict[Point, Value]]:
        """Group `values`, one per cell, by image and by a point inside the cell."""
        grouped: dict[StudyImage, dict[Point, Value]] = {}
        for index, value in zip(range(len(self)), values, strict=True):
            image, row = self.get_cell(index)
            grouped.setdefault(image, {})[image.cells.find_interior_point(row)] = value
        return grouped

    def table(self) -> pd.DataFrame:
        """Return each cell's image, plane, label and class."""
        cells = (self.get_cell(index) for index in range(len(self)))
        rows = [(image.name, image.cells.planes[row], image.cells.ids[row]) for image, row in cells]
        return pd.DataFrame(rows, columns=["image", "plane", "label"]).assign(
            **{"class": self.classes}
        )


@dataclass(frozen=True, eq=False)
class Comparison:
    """Paired classes per cell: from two readers, or annotated and cross-validated."""

    agreement: Agreement
    cells: CellList
    first_classes: Array
    second_classes: Array
    validation: Validation | None = None

    @classmethod
    def from_classes(
        cls, cells: CellList, first: Array, second: Array, validation: Validation | None = None
    ) -> Self:
        is_paired = ~pd.isna(first) & ~pd.isna(second)
        first, second = first[is_paired], second[is_paired]
        captions = np.where(first == second, first, "→ " + second)
        return cls(
            Agreement.from_ratings(first, second),
            replace(cells[is_paired], classes=first, captions=captions),
            first,
            second,
            validation,
        )

    def square(self, first: str, second: str) -> CellList:
        return self.cells[(self.first_classes == first) & (self.second_classes == second)]

    @property
    def disputed(self) -> CellList:
        return self.cells[self.first_classes != self.second_classes]


def build_review_queue(state: StudyState) -> CellList:
    """List the unannotated cells in active-learning order, the most informative first."""
    images = state.segmented_images
    model = state.model
    cells, table = CellList.from_images(state, images)
    unannotated = np.flatnonzero(table["source"] != ANNOTATED)
    if model is None or state.blind:
        # Cells annotated by other readers come first, shuffled so that the order reveals no class.
        is_annotated = np.concatenate(
            [
                ~pd.isna(get_cell_annotations(state, image).find_classes(None, only_cells=True))
                for image in images
            ]
        )
        shuffled = np.random.default_rng(0).permutation(len(cells))
        shuffled = shuffled[np.isin(shuffled, unannotated)]
        return cells[shuffled[np.argsort(~is_annotated[shuffled], kind="stable")]]
    if not model.has_classifier:  # cells on the first threshold come first
        return cells[unannotated[np.argsort(table["confidence"].to_numpy()[unannotated])]]
    features = [state.get_analysis(image, model).measurement.features for image in images]
    # Cells on the image border go last: truncation makes them uncertain but not informative.
    is_on_border = table["on_border"].to_numpy()[unannotated]
    border_indices = unannotated[is_on_border]
    unannotated = unannotated[~is_on_border]
    z_scores = np.vstack(
        [model.classifier.standardise_features(image_features) for image_features in features]
    )[unannotated]
    probabilities = table[[f"p_{name}" for name in model.trained_classes]].to_numpy()[unannotated]
    order = rank_by_informativeness(
        probabilities, table["novelty"].to_numpy()[unannotated], z_scores
    )
    return cells[np.r_[unannotated[order], border_indices]]


def list_class_cells(state: StudyState, name: str) -> CellList:
    """List the cells of class `name`: annotated first, then by descending confidence."""
    cells, table = CellList.from_images(state, state.segmented_images)
    is_annotated = (table["source"] == ANNOTATED).to_numpy()
    order = np.lexsort((-table.get("confidence", np.zeros(len(table), int)), ~is_annotated))
    predicted_caption = CANDIDATE_SUFFIX.strip() if is_centroblast(name) else PREDICTED
    captioned = replace(cells, captions=np.where(is_annotated, ANNOTATED, predicted_caption))
    return captioned[order[cells.classes[order] == name]]


def list_mitotic_cells(state: StudyState) -> CellList:
    """List the mitotic cells of the current specimen by descending brightness."""
    specimen = state.current_image and state.current_image.record.specimen
    cells, table = CellList.from_images(
        state,
        [image for image in state.segmented_images if image.record.specimen == specimen],
    )
    order = np.argsort(-table["brightness"].to_numpy(), kind="stable")
    names = np.full(len(cells), MITOTIC, object)
    return replace(cells, classes=names, captions=names + "?")[order[is_mitotic(table)[order]]]


def cross_validate_study(state: StudyState, progress: Progress = ignore_progress) -> Comparison:
    """Compare each annotated class with its cross-validated prediction."""
    images = state.annotated_images
    predicted, validation = _predict_held_out(state, images, progress)
    annotated = np.concatenate(
        [get_cell_annotations(state, image).find_classes(None) for image in images]
    )
    training_classes = state.assay.map_training_classes(dict.fromkeys(filter(None, annotated)))
    annotated = np.array([training_classes.get(name) for name in annotated], object)
    return Comparison.from_classes(
        CellList.from_images(state, images)[0], annotated, predicted, validation
    )


def compare_readers(state: StudyState, first_reader: str, second_reader: str) -> Comparison:
    """Compare the classes from `first_reader` and `second_reader`; either may be `MODEL_READER`."""
    images = state.annotated_images

    def get_reader_classes(reader: str) -> Array:
        if any(get_reader_annotations(image.record, reader) for image in images):
            return np.concatenate(
                [get_cell_annotations(state, image).find_classes(reader) for image in images]
            )
        if reader != MODEL_READER:
            raise CellClassError(f"No reader called '{reader}' has annotated any cells.")
        if (model := state.model) is None or not state.loaded_model:
            # A model reproduces its training annotations, so compare held-out predictions.
            return _predict_held_out(state, images, ignore_progress)[0]
        tables = [get_predictions(state, image, model) for image in images]
        return np.concatenate([table["class"].to_numpy(object) for table in tables])

    return Comparison.from_classes(
        CellList.from_images(state, images)[0],
        get_reader_classes(first_reader),
        get_reader_classes(second_reader),
    )


def _predict_held_out(
    state: StudyState, images: list[StudyImage], progress: Progress
) -> tuple[Array, Validation]:
    training_inputs = TrainingInputs.from_images(state, images)
    training_set = training_inputs.data.to_training_set(state.recipe)
    result = cross_validate(training_set, state.recipe, calibrate=False, progress=progress)
    is_scored = ~np.isnan(result.probabilities[:, 0])
    cell_counts = [len(image.cells) for image in images]
    offsets = np.cumsum(cell_counts) - cell_counts
    rows = np.concatenate(
        [
            offset + image_rows
            for offset, image_rows in zip(offsets, training_inputs.rows, strict=True)
        ]
    )
    predicted = np.full(sum(cell_counts), None, object)
    class_indices = result.probabilities[is_scored].argmax(axis=1)
    predicted[rows[is_scored]] = np.array(training_set.classes, object)[class_indices]
    return predicted, result.validation

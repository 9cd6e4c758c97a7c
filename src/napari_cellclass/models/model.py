"""A model: a trained classifier, thresholds, or both."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.progress import log_warnings
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.class_names import SCORE_COLOURS, TUMOUR, is_tumour
from napari_cellclass.assays.dab_scoring import create_dab_gate, score_cells
from napari_cellclass.assays.marker_gating import ANY_CELL, assign_gate_colours, gate_cells
from napari_cellclass.assays.marker_thresholds import resolve_thresholds
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.assays.staining import CutOff
from napari_cellclass.assays.training_wells import TrainingWells
from napari_cellclass.classification.classifier import CalibratedClassifier
from napari_cellclass.classification.cross_validation import Validation
from napari_cellclass.classification.gates import Gate
from napari_cellclass.classification.importance import compute_importances
from napari_cellclass.classification.novelty import NoveltyDetector
from napari_cellclass.classification.scorer import Scorer
from napari_cellclass.classification.specimen_spread import SpecimenDistribution
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import locate_regions
from napari_cellclass.image.stack import StackKind
from napari_cellclass.io.archives import write_archive
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.region_reader import read_regions
from napari_cellclass.migrations import migrate_model_defaults
from napari_cellclass.models.header import ModelHeader, validate_model_path
from napari_cellclass.models.range_check import RangeCheck
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.preprocessing import InputSpec
from napari_cellclass.pipeline.repeated_planes import validate_separate_planes
from napari_cellclass.pipeline.user_columns import to_display_names
from napari_cellclass.recipes import (
    DAB_FAMILIES,
    GATE_SETTINGS,
    MARKER_FAMILIES,
    Recipe,
    get_recipe,
)
from napari_cellclass.segmentation.base import get_recipe_network_name

_UNCLASSIFIED_COLOUR = "#b0b0b0"


@dataclass(frozen=True, eq=False)
class Model:
    """A trained classifier, thresholds on features, or both; as returned by `train` or `load`."""

    description: ModelHeader
    scorer: Scorer | None = None  # None for a threshold model, which has no classifier
    novelty: NoveltyDetector | None = None
    specimen_distribution: SpecimenDistribution | None = None

    @property
    def recipe(self) -> Recipe:
        return self.description.recipe

    @property
    def has_classifier(self) -> bool:
        return self.scorer is not None

    @property
    def is_ana_screen(self) -> bool:
        """Whether the model calls ANA wells from their controls alone, without patterns."""
        return self.recipe.answer == "ana" and not self.has_classifier

    @property
    def trained_classes(self) -> tuple[str, ...]:
        """The classes of the classifier, before thresholds divide one of them."""
        infos = self.description.classes if self.has_classifier else ()
        return tuple(class_info.name for class_info in infos)

    @property
    def gate(self) -> Gate | None:
        """The thresholds that score tumour cells or, without a classifier, all cells."""
        has_scored_cells = not self.has_classifier or any(map(is_tumour, self.trained_classes))
        return (
            create_dab_gate(self.recipe)
            if self.recipe.answer == "ihc" and has_scored_cells
            else None
        )

    @property
    def has_gates(self) -> bool:
        return self.gate is not None or bool(self.recipe.gates)

    @property
    def classes(self) -> tuple[str, ...]:
        return () if self.is_ana_screen else tuple(self.colours)

    @property
    def colours(self) -> dict[str, str]:
        colours = {class_info.name: class_info.colour for class_info in self.description.classes}
        if self.recipe.gates:
            return assign_gate_colours(colours, self.recipe)
        if self.is_ana_screen:
            return {ANY_CELL: _UNCLASSIFIED_COLOUR}
        if self.gate is None:
            return colours
        return SCORE_COLOURS | {name: colours[name] for name in colours if not is_tumour(name)}

    def with_settings(self, **settings: Any) -> Model:
        """Return a copy with other recipe `settings`, which must not affect its features."""
        recipe = self.recipe.with_settings(**settings)
        return replace(self, description=self.description.model_copy(update={"recipe": recipe}))

    def resolve_gates(self, recipe: Recipe, readers: Sequence[Callable[[], ImageInput]]) -> Model:
        """Return the model with the gates of `recipe`; the automatic ones fitted to the images."""
        settings = {name: getattr(recipe, name) for name in GATE_SETTINGS}
        settings["gates"] = resolve_thresholds(recipe, readers)
        is_same = all(getattr(self.recipe, name) == value for name, value in settings.items())
        model = self if is_same else self.with_settings(**settings)
        model.validate_gates()
        return model

    def validate_gates(self) -> None:
        """Raise if the model would have no classes, or if it lacks the class to be gated."""
        recipe = self.recipe
        if not self.classes and recipe.answer == "counts":
            raise CellClassError("This model needs a gate, such as --gate CD3=500 or --gate Ki67.")
        if recipe.gates and recipe.gated_class not in (None, *self.trained_classes):
            raise CellClassError(
                f"gated_class is '{recipe.gated_class}', but the model's trained classes are: "
                f"{', '.join(self.trained_classes) or 'none'}."
            )

    @property
    def validation(self) -> Validation | None:
        return self.description.validation

    @property
    def calibrated(self) -> bool:
        return self.description.calibrated

    @property
    def synthetic(self) -> bool:
        return self.description.synthetic

    @property
    def input_spec(self) -> InputSpec:
        return self.description.input_spec

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the input features. The caller must supply those in `own_columns`."""
        return tuple(to_display_names(self.description.columns))

    @property
    def own_columns(self) -> tuple[str, ...]:
        return self.recipe.columns

    @property
    def importance(self) -> pd.DataFrame:
        """A table of `feature` and `importance`, in descending order. Importances sum to 1."""
        table = pd.DataFrame({"feature": self.columns, "importance": self.importances})
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def importances(self) -> Array:
        if not self.has_classifier:
            feature = self.gate and self.gate.feature
            return np.array([name == feature for name in self.columns], float)
        return compute_importances(self.classifier)

    @property
    def default_stack_kind(self) -> StackKind | None:
        """The stack kind to assume when none is specified."""
        return self._defaults[0]

    @property
    def _defaults(self) -> tuple[StackKind | None, tuple[str, ...]]:
        header = self.description
        return migrate_model_defaults(header.format, header.version, header.finders)

    def create_assay(self, control: CutOff | None = None, recipe: Recipe | None = None) -> Assay:
        """Return the assay that calls specimens. `control` and `recipe` override the model's."""
        cut_off = control or self.description.cut_off
        classes = self.description.classes
        training_wells = TrainingWells(
            {class_info.name: class_info.specimens for class_info in classes},
            {class_info.name: class_info.waived for class_info in classes},
            self.specimen_distribution,
        )
        return create_assay(
            recipe or self.recipe,
            self.classes,
            cut_off,
            self.synthetic,
            training_wells,
            has_classifier=self.has_classifier,
        )

    def create_pipeline(self, recipe: Recipe | None = None, **options: Any) -> Pipeline:
        """Return a pipeline that classifies an image's cells. `recipe` overrides the model's."""
        recipe = recipe or self.recipe
        if not (self.has_classifier or self.is_ana_screen or options.get("all_features")):
            # The other families are for training.
            families = DAB_FAMILIES if self.gate else MARKER_FAMILIES
            recipe = recipe.with_settings(features=families)
        return Pipeline(recipe, self.input_spec, self.classify_cells, **options)

    @cached_property
    def classifier(self) -> CalibratedClassifier:
        header = self.description
        if self.scorer is None or self.novelty is None:
            raise CellClassError(
                "This model classifies by thresholds alone. Annotate tumour and other cells first."
            )
        return CalibratedClassifier(
            self.trained_classes,
            header.columns,
            self.scorer,
            self.novelty,
            header.temperature,
            header.calibrated,
        )

    @cached_property
    def _range_check(self) -> RangeCheck:
        return RangeCheck(self.description, self.classifier)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 hash of the header and the arrays."""
        digest = hashlib.sha256(self.description.model_dump_json(by_alias=True).encode())
        for array in self._get_arrays().values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def predict(
        self,
        image: Any,
        labels: Any = None,
        *,
        crops: bool = False,
        pixel_size: float | None = None,
        channel: str | int | None = None,
        channel_axis: int | None = None,
        channel_names: Sequence[str] = (),
        stack: StackKind | None = None,
        z_step: float | None = None,
        cell_labels: Any = None,
        table: pd.DataFrame | None = None,
        regions: PathLike | None = None,
        all_features: bool = False,
        **settings: Any,
    ) -> pd.DataFrame:
        """Classify the cells of an image.

        Parameters
        ----------
        image : array, or the result of `read_image`
            (y, x), with a channel axis first or last if it has one. Other axes are planes.
        labels : array, optional
            A label image, whose ids are preserved, or a binary mask. By default, `image` is
            segmented.
        crops : bool
            Each plane shows one cell.
        pixel_size : float, optional
            In µm, overriding the file's metadata.
        channel : str or int, optional
            The channel to measure, by name or number from 1, overriding the model's.
        channel_axis : int, optional
            The index of the channel axis, if the shape is ambiguous.
        channel_names : list of str, optional
            Names that replace the image's, such as those that the model was trained on.
        stack : {"z", "time", "planes", "max"}, optional
            The kind of stack, overriding the file's metadata. With "z", cells are 3-D objects.
        z_step : float, optional
            The spacing between planes, in µm.
        cell_labels : array, optional
            Whole-cell labels, which define the outer boundary of the cytoplasm.
        table : DataFrame, optional
            Additional feature columns, with one row per `label`.
        regions : path, optional
            A GeoJSON file of QuPath annotations. Only the cells inside them are returned.
        all_features : bool
            Return every feature, not only size, shape and stain.
        **settings
            Recipe settings, such as ``segment_channel=2`` or ``cell_size=30``.

        Returns
        -------
        DataFrame
            A row per cell: label, plane, y, x, on_border, class (always the most probable),
            confidence, uncertain, novelty, p_<class> and, for ANA, mitotic; then the length unit,
            the measurements, and the columns of `table`.
        """
        image_input = ImageInput.from_arrays(
            image,
            labels,
            crops=crops,
            pixel_size=pixel_size,
            channel_axis=channel_axis,
            channel_names=channel_names,
            stack=stack,
            z_step=z_step,
            cell_labels=cell_labels,
            table=table,
        )
        image_input = image_input._replace(
            stack=image_input.stack.with_stack_kind(
                image_input.stack.explicit_kind or self.default_stack_kind
            )
        )
        image_input = validate_separate_planes(image_input)
        if regions is not None:
            located = locate_regions(read_regions(Path(regions)), image_input.stack)
            image_input = image_input._replace(regions=located)
        recipe = get_recipe(self.recipe, channel=channel, **settings)
        model = self.resolve_gates(recipe, [lambda: image_input])
        pipeline = model.create_pipeline(recipe, all_features=all_features)
        measurement = pipeline.analyse_images(image_input, keep_labels=False).measurement
        log_warnings(measurement.warnings)
        return measurement.to_user_table()

    def classify_cells(self, measurement: Measurement) -> pd.DataFrame:
        """Return the cells of `measurement`, which must match `input_spec`, with predictions."""
        return self.apply_gate(self.apply_classifier(measurement), measurement)

    def apply_gate(self, cells: pd.DataFrame, measurement: Measurement) -> pd.DataFrame:
        """Apply the thresholds to `cells`, the result of `apply_classifier`."""
        if self.recipe.gates:
            return gate_cells(cells, measurement, self.recipe)
        if (gate := self.gate) is None:
            return cells
        if not self.has_classifier:
            cells = cells.assign(confidence=gate.compute_confidence(measurement.features))
        return score_cells(cells, measurement.features, self.recipe)

    def apply_classifier(self, measurement: Measurement) -> pd.DataFrame:
        """Return the cells with their trained classes. Without a classifier, all have one."""
        if not self.has_classifier:
            name = TUMOUR if self.gate else ANY_CELL
            columns = self.create_assay().compute_cell_columns(
                measurement, np.zeros(len(measurement), int), None, self.input_spec.white
            )
            return measurement.cells.assign(
                **{"class": name, **columns},
                confidence=1.0,
                uncertain=False,
                novelty=0.0,
                breach="",
            )
        classes = self.trained_classes
        probabilities, novelty = self.classifier.predict(measurement.features)
        confidence = probabilities.max(axis=1)
        predicted = probabilities.argmax(axis=1)
        range_reasons, is_changed = self._range_check.find_affected_cells(measurement, predicted)
        is_uncertain = (confidence < self.recipe.min_confidence) | (novelty > 1)
        if self.recipe.features:  # a cell of constant intensity has no pattern
            is_uncertain |= measurement.cells["is_flat"].to_numpy()
        if self.own_columns:
            is_uncertain |= np.isnan(measurement.features.values).any(axis=1)
        predictions = {
            "class": np.array(classes, object)[predicted],
            "confidence": confidence,
            "uncertain": is_uncertain | is_changed,
            "novelty": novelty,
            **{f"p_{name}": p for name, p in zip(classes, probabilities.T, strict=True)},
            "breach": range_reasons,
            **self.create_assay().compute_cell_columns(
                measurement, predicted, self.classifier, self.input_spec.white
            ),
        }
        return pd.concat([measurement.cells, pd.DataFrame(predictions)], axis=1)

    def list_warnings(self) -> list[str]:
        """Return warnings about the model's limitations and required inputs."""
        if self.is_ana_screen:
            return ["Wells are called from the controls alone. A reader names the patterns."]
        if not self.has_classifier:
            return ["All cells are scored by fixed thresholds. Check them against a control."]
        if self.synthetic:
            return [
                "Demonstration model, trained on synthetic samples. Its accuracy is unknown, "
                "and it sends every real specimen to review."
            ]
        warnings = list(self.validation.notes) if self.validation else ["Not validated."]
        if not self.calibrated:
            warnings.append(
                "Confidence shows which cells to review first, but is not the chance of being "
                "correct: there are too few named specimens to calibrate it."
            )
        segmenter = get_recipe_network_name(self.recipe)
        _, training_segmenters = self._defaults
        if segmenter and (
            other_segmenters := [name for name in training_segmenters if name != segmenter]
        ):
            warnings.append(
                f"The training cells were segmented with {other_segmenters[0]}, but new images are "
                f"segmented with {segmenter}. Unless you supply labels, check the model on known "
                "specimens or train it again."
            )
        if self.own_columns:
            warnings.append(
                f"The model needs these columns from your table: {', '.join(self.own_columns)}."
            )
        if self.input_spec.whole_cells:
            warnings.append("The model needs whole-cell labels.")
        return warnings

    def format_summary(self) -> str:
        """Return the validation metrics and the warnings as one paragraph."""
        sentences = []
        if self.validation:
            sentences.append(self.validation.format_summary())
        if self.description.calls:
            sentences.append(self.description.calls.format_summary())
        return " ".join([*sentences, *self.list_warnings()])

    def save(self, path: PathLike) -> None:
        """Write the model to `path`. An existing model is overwritten, but no other file.

        Parameters
        ----------
        path : path
            Usually with the suffix .cellclass.
        """
        validate_model_path(path)
        write_archive(
            path, self.description.model_dump_json(indent=1, by_alias=True), self._get_arrays()
        )

    def _get_arrays(self) -> dict[str, Array]:
        components: list[Any] = [
            *filter(None, [self.scorer, self.novelty, self.specimen_distribution])
        ]
        return {
            field.name: getattr(component, field.name)
            for component in components
            for field in fields(component)
        }

    def __repr__(self) -> str:
        return f"<Model {self.recipe.name}: {', '.join(self.classes)}>"

"""All experiments of one published method, beside its published values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from napari_cellclass import experiments
from napari_cellclass._utils.progress import Progress, ignore_progress, log_warnings
from napari_cellclass.assays.class_names import normalize_name
from napari_cellclass.classification.cross_validation import Validation
from napari_cellclass.datasets.crops import CropDataset
from napari_cellclass.datasets.dataset import DataSource
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import Columns
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.models.model import Model
from napari_cellclass.recipes import PUBLISHED_RECIPES, Recipe, RecipeLike, get_recipe
from napari_cellclass.results import plots
from napari_cellclass.training.from_dataset import collect_training_data

# From the papers' text and tables. The HEp-2 paper gives its other values only in plots.
_PUBLISHED_BY_TAU = {0: 0.845, 2: 0.86, 4: 0.847, 5: 0.847, 6: 0.847}
_PUBLISHED_RECALL = {"fine speckled": 0.905, "coarse speckled": 0.87}
_PUBLISHED_SPLITS = (0.7059, 0.6176, 0.8529, 0.7059, 0.7647, 0.8824, 0.6176, 0.7059, 0.7941, 0.8529)
_PUBLISHED_ACCURACY = {"tlbc": 0.86, "centroblast": 0.8256}
_PROGRESS_STEPS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Reproduction:
    """The result of `reproduce`."""

    recipe: Recipe
    accuracy: float  # under the paper's protocol
    published_accuracy: float
    features: tuple[str, ...]
    tables: Mapping[str, pd.DataFrame]  # by experiment, each with its title in `attrs`
    validation: Validation  # of ten random folds
    cells: pd.DataFrame  # a row per crop: image, class and held-out `predicted` class
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        sections = [self.format_summary(), *self.notes]
        for table in self.tables.values():
            text = table.to_string(index=False, float_format="%.3f", na_rep="")
            sections.append(f"\n{table.attrs['title']}\n{text}")
        return "\n".join(sections)

    def format_summary(self) -> str:
        return (
            f"{self.accuracy:.1%} under the paper's protocol, with {len(self.features)} features "
            f"on {len(self.cells):,} crops. Published: {self.published_accuracy:.1%}."
        )

    def draw_plot(self, axes: Any, name: str) -> None:
        """Draw the plot of the experiment `name` on matplotlib `axes`."""
        table = self.tables[name]
        if name == "confusion":
            plots.plot_confusion_matrix(axes, self.validation)
        else:
            plot = plots.plot_curve if name == "tau" else plots.plot_bars
            plot(axes, table, table.attrs["title"])

    def save(self, output: PathLike) -> None:
        """Write each table as CSV and its plot as PNG to the directory `output`."""
        experiments.register_outputs(output, *self.tables)
        for name, table in self.tables.items():
            experiments.write_outputs(output, name, table, self.draw_plot, name)


def reproduce(
    dataset: DataSource,
    recipe: RecipeLike = "tlbc",
    *,
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Reproduction:
    """Run all experiments of a published method on single-cell crops.

    The method segments the crops itself. The data set's masks only score the Otsu levels.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, or a directory with one subdirectory per class.
    recipe : name, path or Recipe
        "tlbc" or "centroblast", or one of them with other settings.
    output : path, optional
        The directory for the tables and their plots.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        `masks`, `specimen_from` and any recipe setting, as for `train`.

    Returns
    -------
    Reproduction
        The `accuracy` under the paper's protocol, and the `tables` with the published values.
    """
    if get_recipe(recipe).name not in PUBLISHED_RECIPES:
        raise CellClassError(
            f"The recipe must be {' or '.join(PUBLISHED_RECIPES)}, not {get_recipe(recipe).name}."
        )
    crops = CropDataset.from_sources(
        dataset, recipe, _scale_progress(progress, 0, 5), requires_classes=True, **options
    )
    log_warnings(crops.warnings)
    result = reproduce_on_crops(crops, crops.recipe, _scale_progress(progress, 5, 100))
    if output is not None:
        result.save(output)
    return result


def reproduce_on_crops(crops: CropDataset, recipe: Recipe, progress: Progress) -> Reproduction:
    validate_class_sizes(crops)
    dataset = crops.with_labels(None)
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=True)
    data = collect_training_data(request, _scale_progress(progress, 0, 10))
    examples = data.to_training_set(recipe)
    evaluation = experiments.evaluate_paper_folds(
        examples, recipe, "random", _scale_progress(progress, 10, 15)
    )
    validation = evaluation.validation
    is_used = np.array([bool(plane.classes) for plane in data.planes])
    predicted = np.full(len(crops.crops), None)
    predicted[is_used] = np.array(validation.classes)[evaluation.probabilities.argmax(axis=1)]
    cells = pd.DataFrame(
        {
            "image": [crop.name for crop in crops.crops],
            "class": [crop.class_name for crop in crops.crops],
            "predicted": predicted,
        }
    )
    tables, notes, accuracy = {}, [*dict.fromkeys(data.warnings)], validation.accuracy
    remaining, published = _scale_progress(progress, 20, 100), _PUBLISHED_ACCURACY[recipe.name]
    if recipe.name == "tlbc":
        if crops.has_masks:
            report = _scale_progress(progress, 15, 20)
            tables["levels"] = experiments.compare_levels(crops.dataset, recipe, progress=report)
            notes.append("The paper found T1 the best Otsu level, but gives no figures for that.")
        else:
            notes.append("The Otsu levels are not scored, as the data set has no reference masks.")
        tables["tau"] = experiments.sweep_tau(dataset, recipe, crops=True, progress=remaining)
        tables["tau"]["published"] = tables["tau"]["tau"].map(_PUBLISHED_BY_TAU)
    else:
        holdout = experiments.holdout_protocol(dataset, recipe, crops=True, progress=remaining)
        holdout["published"] = [*_PUBLISHED_SPLITS, published]
        tables["holdout"], accuracy = holdout, float(holdout["accuracy"].iloc[-1])
        tables["features"] = experiments.compare_features(dataset, recipe, crops=True)
    tables["confusion"] = _build_confusion_table(validation)
    return Reproduction(
        recipe, accuracy, published, examples.columns, tables, validation, cells, tuple(notes)
    )


def compare_protocols(
    dataset: DataSource,
    model: Model,
    test: DataSource | None = None,
    *,
    crops: bool = False,
    progress: Progress = ignore_progress,
) -> pd.DataFrame:
    """Score a model's recipe under its paper's protocol and by specimen, side by side.

    Parameters
    ----------
    dataset : path or DataFrame
        The data set that `model` was trained on.
    model : Model
        Supplies the recipe and the figure by specimen, and is itself scored on `test`.
    test : path or DataFrame, optional
        A separate data set with classes, of images that were not trained on.
    crops : bool
        Each image shows one cell.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.

    Returns
    -------
    DataFrame
        A row per `protocol`, with its `accuracy`.
    """
    recipe = model.recipe
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops)
    data = collect_training_data(request, progress)
    examples = data.to_training_set(recipe)
    if recipe.name == "centroblast" and examples.counts.min() >= experiments.MIN_HOLDOUT_CELLS:
        table = experiments.holdout_protocol(dataset, recipe, crops=crops, progress=progress)
        accuracies = {
            f"Paper's protocol: 20% of {len(examples.groups):,} cells": table["accuracy"].iloc[-1]
        }
    else:
        validation = experiments.evaluate_paper_folds(
            examples, recipe, "random", progress
        ).validation
        accuracies = {f"Paper's protocol: {validation.folds} random folds": validation.accuracy}
    if model.validation is not None and model.validation.split == "specimen":
        accuracies[f"{model.validation.folds} folds by specimen"] = model.validation.accuracy
    if test is not None:
        request = DatasetRequest.from_sources(test, recipe, classes=True, crops=crops)
        test_data = collect_training_data(request, progress, model.input_spec)
        trained = {plane.digest for plane in data.planes}
        if shared := [plane.specimen for plane in test_data.planes if plane.digest in trained]:
            raise CellClassError(
                f"The test set shares {len(shared):,} of its images with the training set, such as "
                f"one of the specimen '{shared[0]}'. Choose a separate test set."
            )
        prediction = model.classifier.predict(Columns.concatenate_rows(test_data.features))
        predicted = np.array(model.trained_classes)[prediction.probabilities.argmax(axis=1)]
        expected = [name for plane in test_data.planes for name in plane.classes]
        accuracies[f"Test set ({len(expected):,} cells)"] = np.mean(predicted == expected)
    return pd.DataFrame(accuracies.items(), columns=["protocol", "accuracy"])


def explain_protocols(model: Model) -> str:
    """Explain the table that `compare_protocols` gives for `model`."""
    explanation = (
        "The paper's protocol tests on cells of the training specimens, so it tends to overstate"
    )
    if model.validation is not None and model.validation.split == "specimen":
        return f"{explanation}; folds by specimen show what to expect on a new specimen."
    return f"{explanation}. For folds by specimen, open a table with a specimen column."


def validate_class_sizes(crops: CropDataset) -> None:
    """Raise unless every crop has a class, and every class at least two crops."""
    if unclassified := [crop.name for crop in crops.crops if crop.class_name is None]:
        raise CellClassError(
            f"{unclassified[0]} has no class. Open a table with a class column, or a folder with "
            "one subfolder per class."
        )
    counts = pd.Series([crop.class_name for crop in crops.crops]).value_counts()
    if counts.min() < 2:
        raise CellClassError(
            f"The class '{counts.idxmin()}' has only one crop, so it cannot be both trained and "
            "tested. Add crops of it, or leave it out."
        )


def _build_confusion_table(validation: Validation) -> pd.DataFrame:
    columns = [f"as {name}" for name in validation.classes]
    table = pd.DataFrame(validation.confusion_fractions, columns=columns)
    table.insert(0, "class", validation.classes)
    names = table["class"].map(normalize_name)
    if names.isin(_PUBLISHED_RECALL).any():
        table["published recall"] = names.map(_PUBLISHED_RECALL)
    table.attrs["title"] = f"Confusion matrix, {validation.folds} {validation.split_name}"
    return table


def _scale_progress(progress: Progress, start: int, stop: int) -> Progress:
    """Return a callback that maps one stage's progress to the percentages `start` to `stop`."""

    def report(completed_count: int, total_count: int) -> None:
        progress(start + (stop - start) * completed_count // max(total_count, 1), _PROGRESS_STEPS)

    return report

"""Synthetic feature tables with known classes, for the classifier tests."""

import numpy as np

from napari_cellclass.classification.classifier import fit_classifier
from napari_cellclass.classification.training_set import TrainingSet
from napari_cellclass.features.families import Columns
from napari_cellclass.recipes import Recipe

AUTO_RECIPE = Recipe()


def make_columns(values, names=()):
    texture_names = (f"texture_{index}" for index in range(len(names), values.shape[1]))
    return Columns((*names, *texture_names), values)


def simulate_specimens(
    seed,
    *,
    classes=3,
    specimens_per_class=4,
    cells_per_specimen=20,
    feature_count=40,
    separation=1.0,
    specimen_spread=0.3,
):
    """Return values, classes and specimens. `seed` varies the specimens, not the class means."""
    rng = np.random.default_rng(seed)
    specimens = np.repeat(np.arange(classes * specimens_per_class), cells_per_specimen)
    targets = specimens // specimens_per_class
    centres = separation * np.random.default_rng(99).normal(size=(classes, feature_count))
    specimen_offsets = specimen_spread * rng.normal(
        size=(classes * specimens_per_class, feature_count)
    )
    values = (
        centres[targets]
        + specimen_offsets[specimens]
        + rng.normal(size=(len(targets), feature_count))
    )
    return values, targets, specimens


def make_training_set(values, targets, specimens=None, names=(), **options):
    return TrainingSet.from_features(make_columns(values, names), targets, specimens, **options)


def train_classifier(*table, recipe=AUTO_RECIPE, calibrate=False, **options):
    return fit_classifier(make_training_set(*table, **options), recipe, calibrate=calibrate)[0]


def predict_values(classifier, values):
    return classifier.predict(Columns(classifier.columns, values))


def compute_accuracy(classifier, values, targets):
    return np.mean(predict_values(classifier, values).probabilities.argmax(axis=1) == targets)

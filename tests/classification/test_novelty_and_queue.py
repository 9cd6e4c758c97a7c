"""Novelty detection, and the order of the review queue."""

import numpy as np
import pytest
from clouds import predict_values, simulate_specimens, train_classifier
from hypothesis import given
from hypothesis import strategies as st

from napari_cellclass.classification.active_learning import rank_by_informativeness
from napari_cellclass.classification.novelty import SPECIMEN_NOVELTY_THRESHOLD


@pytest.mark.parametrize("specimens_per_class", [1, 2, 8])
def test_novelty_flags_unseen_class_but_not_new_specimen(specimens_per_class):
    values, targets, specimens = simulate_specimens(
        0, classes=4, specimens_per_class=specimens_per_class
    )
    classifier = train_classifier(values[targets < 3], targets[targets < 3], specimens[targets < 3])
    values, _, _ = simulate_specimens(1, classes=4, specimens_per_class=10)
    novelty = predict_values(classifier, values).novelty.reshape(4, 10, -1)
    is_novel_specimen = np.median(novelty, axis=2) > SPECIMEN_NOVELTY_THRESHOLD
    assert is_novel_specimen[3].all()
    assert is_novel_specimen[:3].mean() < 0.1
    assert (novelty[:3] > 1).mean() < 0.03


def test_novelty_flags_specimen_between_classes_but_not_its_cells():
    classifier = train_classifier(*simulate_specimens(0, classes=4, separation=0.7))
    centre = simulate_specimens(0, classes=4, separation=0.7)[0].mean(axis=0)
    novelty = predict_values(
        classifier, centre + np.random.default_rng(0).normal(size=(50, 40))
    ).novelty
    assert np.median(novelty) > SPECIMEN_NOVELTY_THRESHOLD
    assert np.mean(novelty > 1) < 0.1


def test_novelty_thresholds_grow_with_between_specimen_variance():
    test_values = simulate_specimens(1, specimen_spread=1.5)[0]
    low_variance, high_variance = (
        predict_values(
            train_classifier(*simulate_specimens(0, specimen_spread=d)), test_values
        ).novelty
        for d in (0, 1.5)
    )
    assert np.median(high_variance) < SPECIMEN_NOVELTY_THRESHOLD < np.median(low_variance)


def test_novelty_flags_cell_with_one_extreme_feature():
    values, targets, _ = simulate_specimens(0, feature_count=10)
    outliers = values[:20] + 30 * np.eye(10)[0]
    assert (predict_values(train_classifier(values, targets), outliers).novelty > 1).all()


@given(st.integers(0, 300), st.integers(2, 4))
def test_queue_is_permutation_with_smallest_margin_first(cell_count, classes):
    rng = np.random.default_rng(cell_count)
    probabilities = rng.dirichlet(np.ones(classes), cell_count)
    z = rng.integers(0, 2, (cell_count, 3)).astype(np.float32)
    order = rank_by_informativeness(probabilities, 3 * rng.random(cell_count), z)
    assert sorted(order) == list(range(cell_count))
    ranked = np.sort(probabilities, axis=1)
    assert order[:1].tolist() == np.argsort(ranked[:, -1] - ranked[:, -2])[:1].tolist()


def test_queue_defers_near_duplicates():
    cluster_ids = np.repeat(np.arange(4), 30)
    z = (10 * np.eye(4)[cluster_ids] + np.random.default_rng(0).normal(0, 0.1, (120, 4))).astype(
        "f4"
    )
    top_probability = np.array([0.51, 0.55, 0.6, 1.0])[cluster_ids]
    order = rank_by_informativeness(np.c_[top_probability, 1 - top_probability], np.zeros(120), z)
    assert cluster_ids[order[:3]].tolist() == [0, 1, 2]
    assert (cluster_ids[order[-30:]] == 3).all()

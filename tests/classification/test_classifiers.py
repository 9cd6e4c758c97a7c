"""The three classifiers, and their probabilities."""

import numpy as np
import pytest
from clouds import (
    AUTO_RECIPE,
    compute_accuracy,
    make_columns,
    make_training_set,
    predict_values,
    simulate_specimens,
    train_classifier,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import napari_cellclass as cc
from napari_cellclass.classification.distances import compute_rbf_kernel
from napari_cellclass.classification.scorer import fit_scorer
from napari_cellclass.classification.training_set import compute_group_medians, sum_by_group

CLASSIFIER_RECIPES = [AUTO_RECIPE.with_settings(classifier=kind) for kind in ("auto", "svm", "qda")]
KEY_FEATURES = ("area", "intensity_mean_a", "intensity_mean_b", "solidity", "eccentricity")


def test_svm_scores_match_sklearn():
    (values, targets, _), (test_values, _, _) = (
        simulate_specimens(seed, feature_count=5) for seed in (0, 1)
    )
    scorer = fit_scorer(make_training_set(values, targets), CLASSIFIER_RECIPES[1])
    scale = StandardScaler().fit(values)
    reference = OneVsRestClassifier(SVC(C=10)).fit(scale.transform(values), targets)
    expected = reference.decision_function(scale.transform(test_values))
    np.testing.assert_allclose(
        scorer.compute_scores(scorer.standardise_values(test_values)), expected, atol=0.02
    )


def test_qda_probabilities_match_sklearn():
    (values, targets, _), (test_values, _, _) = (
        simulate_specimens(seed, feature_count=5) for seed in (0, 1)
    )
    values, targets = values[50:], targets[50:]  # unequal priors
    scale = StandardScaler().fit(values)
    reference = QuadraticDiscriminantAnalysis(
        solver="eigen", covariance_estimator=ShrunkCovariance(shrinkage=AUTO_RECIPE.shrinkage)
    ).fit(scale.transform(values), targets)
    actual = predict_values(
        train_classifier(values, targets, recipe=CLASSIFIER_RECIPES[2]), test_values
    ).probabilities
    np.testing.assert_allclose(
        actual, reference.predict_proba(scale.transform(test_values)), atol=1e-4
    )


def test_rbf_kernel_applies_gamma_per_column():
    z = np.random.default_rng(0).normal(size=(9, 3)).astype("f4")
    gamma = np.array([0.5, 0, 2])
    expected = np.exp(-cdist(z, z[:4], "sqeuclidean", w=gamma))
    np.testing.assert_allclose(compute_rbf_kernel(z, z[:4], gamma), expected, atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), min_size=1))
def test_group_sums_and_medians_match_numpy(pairs):
    names, values = np.transpose(pairs)
    group_ids = np.unique(names, return_inverse=True)[1]
    members = [values[group_ids == group_id] for group_id in range(group_ids.max() + 1)]
    assert sum_by_group(group_ids, values).tolist() == [group.sum() for group in members]
    assert compute_group_medians(group_ids, values).tolist() == [
        np.median(group) for group in members
    ]


def compute_rule_accuracy(rule, per_class):
    """Return the accuracy for `rule` on size and two markers, among 300 noise columns."""
    rng = np.random.default_rng(0)
    size = rng.integers(0, 3, 900)
    first, second = rng.integers(0, 2, (2, 900))
    values = rng.normal(size=(900, 305))
    values[:, :3] += 10 * np.c_[size, first, second]
    targets = rule(size, first, second).astype(int)
    training_rows = np.concatenate([np.flatnonzero(targets == k)[:per_class] for k in (0, 1)])
    classifier = train_classifier(values[training_rows], targets[training_rows], names=KEY_FEATURES)
    return compute_accuracy(classifier, values[400:], targets[400:])


@pytest.mark.parametrize(
    ("rule", "per_class"),
    [
        (lambda size, first, second: first, 3),
        (lambda size, first, second: size == 1, 8),
        (lambda size, first, second: first ^ second, 12),
    ],
    ids=["a marker", "medium size", "either marker but not both"],
)
def test_auto_learns_key_feature_rule_among_noise_columns(rule, per_class):
    assert compute_rule_accuracy(rule, per_class) > 0.95


def test_auto_extrapolates_beyond_training_intensity():
    values = np.random.default_rng(0).normal(size=(12, 100))
    targets = np.arange(12) % 2
    values[:, 1] += 10 * targets
    brighter = np.random.default_rng(1).normal(size=(50, 100))
    brighter[:, 1] = 200
    assert compute_accuracy(train_classifier(values, targets, names=KEY_FEATURES), brighter, 1) == 1


def test_auto_recall_is_independent_of_class_frequency():
    values, targets, _ = simulate_specimens(
        0, classes=2, cells_per_specimen=500, feature_count=5, separation=0.6, specimen_spread=0
    )
    training_rows = np.r_[:1500, 2000:2040]
    classifier = train_classifier(values[training_rows], targets[training_rows])
    common, rare = (
        compute_accuracy(classifier, values[1500:2000], 0),
        compute_accuracy(classifier, values[2040:], 1),
    )
    assert min(common, rare) > 0.7
    assert abs(common - rare) < 0.12


def test_auto_is_robust_to_outliers_in_a_specimen():
    """A quarter of one specimen's cells lie beyond the mean of the other class."""
    values, targets, specimens = simulate_specimens(
        0,
        classes=2,
        specimens_per_class=1,
        cells_per_specimen=100,
        separation=0.6,
        specimen_spread=0.1,
    )
    test_values, test_targets, _ = simulate_specimens(
        1, classes=2, specimens_per_class=10, separation=0.6, specimen_spread=0.1
    )
    values[:25] += 4 * (values[100:].mean(axis=0) - values[:100].mean(axis=0))
    assert (
        compute_accuracy(train_classifier(values, targets, specimens), test_values, test_targets)
        > 0.9
    )


@pytest.mark.parametrize("recipe", CLASSIFIER_RECIPES, ids=lambda recipe: recipe.classifier)
def test_classifier_is_invariant_to_row_order(recipe):
    table = simulate_specimens(0, feature_count=6)
    order = np.random.default_rng(0).permutation(len(table[0]))
    first, second = (
        predict_values(
            train_classifier(*rows, recipe=recipe, calibrate=True),
            simulate_specimens(1, feature_count=6)[0],
        )
        for rows in (table, [array[order] for array in table])
    )
    np.testing.assert_array_equal(first.probabilities, second.probabilities)
    np.testing.assert_array_equal(first.novelty, second.novelty)


@settings(max_examples=40, deadline=None)
@given(
    st.sampled_from(CLASSIFIER_RECIPES[:2]),
    st.lists(st.integers(1, 12), min_size=2, max_size=4),
    st.sampled_from([1, 3, 50]),
    st.sampled_from([0, 1e-6, 1, 1e9]),
    st.integers(1, 9),
)
def test_classifier_returns_valid_probabilities_for_small_tables(
    recipe, counts, feature_count, scale, specimens
):
    rng = np.random.default_rng(0)
    targets = np.repeat(np.arange(len(counts)), counts)
    values = scale * rng.integers(0, 3, (len(targets), feature_count))
    groups = rng.integers(0, specimens, len(targets))
    classifier = train_classifier(values, targets, groups, recipe=recipe, calibrate=True)
    probabilities, novelty = predict_values(
        classifier, np.r_[values, 1e12 * np.ones((1, feature_count))]
    )
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (novelty >= 0).all()


def test_calibrated_confidence_matches_accuracy_on_new_specimens():
    classifier = train_classifier(
        *simulate_specimens(0, specimens_per_class=12, separation=0.25), calibrate=True
    )
    values, targets, _ = simulate_specimens(1, specimens_per_class=40, separation=0.25)
    test_accuracy = compute_accuracy(classifier, values, targets)
    assert classifier.calibrated
    assert 0.6 < test_accuracy < 0.9
    assert (
        abs(predict_values(classifier, values).probabilities.max(axis=1).mean() - test_accuracy)
        < 0.05
    )


def test_classifier_is_uncalibrated_with_few_or_unknown_specimens():
    assert not train_classifier(
        *simulate_specimens(0, classes=2, specimens_per_class=2), calibrate=True
    ).calibrated
    assert not train_classifier(*simulate_specimens(0), grouping="image", calibrate=True).calibrated


def test_classifier_is_confident_on_separable_classes_with_few_annotations():
    values, targets, _ = simulate_specimens(
        0, specimens_per_class=1, cells_per_specimen=100, separation=1.5
    )
    training_rows = np.arange(300) % 100 < 3
    probabilities, novelty = predict_values(
        train_classifier(values[training_rows], targets[training_rows]), values
    )
    assert np.mean((probabilities.max(axis=1) < AUTO_RECIPE.min_confidence) | (novelty > 1)) < 0.05


def test_classifier_matches_columns_by_name_and_ignores_centroid():
    values, targets, _ = simulate_specimens(0, feature_count=4)
    classifier = train_classifier(values, targets, names=("centroid-0", "a", "b", "c"))
    assert classifier.columns == ("a", "b", "c")
    shuffled = classifier.predict(make_columns(values[:, [3, 1, 2]], ("c", "a", "b")))
    np.testing.assert_array_equal(shuffled[0], predict_values(classifier, values[:, 1:])[0])
    with pytest.raises(cc.CellClassError, match="'b'"):
        classifier.predict(make_columns(values, ("a", "c")))


def test_training_set_rejects_single_class():
    with pytest.raises(cc.CellClassError, match="only 'a'"):
        make_training_set(np.eye(2), ["a", "a"])


@pytest.mark.parametrize("classes", [2, 4])
def test_logistic_regression_matches_sklearn(classes):
    from sklearn.linear_model import LogisticRegression

    from napari_cellclass.classification.auto import _fit_logistic_regression

    rng = np.random.default_rng(classes)
    targets = rng.choice(classes, 300, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    features = (rng.normal(size=(300, 12)) + rng.normal(size=(classes, 12))[targets]).astype("f4")
    coefficients, bias = _fit_logistic_regression(features, targets, np.ones(300))
    reference = LogisticRegression(alpha=1 / 0.03, class_weight="balanced", tol=1e-8).fit(
        features, targets
    )
    odds = np.exp(features @ coefficients + bias)
    expected = reference.predict_proba(features)
    np.testing.assert_allclose(odds / odds.sum(axis=1, keepdims=True), expected, atol=0.01)

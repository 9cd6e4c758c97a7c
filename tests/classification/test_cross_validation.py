"""Cross-validation folds and metrics, and inter-rater agreement."""

import numpy as np
import pytest
from clouds import AUTO_RECIPE, make_training_set, simulate_specimens
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import napari_cellclass as cc
from napari_cellclass.classification.agreement import Agreement
from napari_cellclass.classification.cross_validation import cross_validate
from napari_cellclass.classification.training_set import create_group_folds, get_training_mask


def test_random_folds_leak_specimen_identity_and_group_folds_do_not():
    table = make_training_set(
        *simulate_specimens(
            0,
            classes=2,
            specimens_per_class=15,
            cells_per_specimen=10,
            feature_count=100,
            separation=0,
            specimen_spread=2,
        )
    )
    grouped, ungrouped = (
        cross_validate(table, AUTO_RECIPE, split=s) for s in ("specimen", "random")
    )
    assert grouped.accuracy < 0.7
    assert not grouped.validation.overstates
    assert ungrouped.accuracy > 0.95
    assert ungrouped.validation.overstates
    assert "overstate" in ungrouped.validation.notes[0]


def test_held_out_score_is_independent_of_other_cells_in_fold():
    values, targets, specimens = simulate_specimens(0, separation=0.3)
    before = cross_validate(
        make_training_set(values, targets, specimens), AUTO_RECIPE, folds=3
    ).probabilities
    values[1:20] += 50  # the other cells of the first cell's specimen
    after = cross_validate(
        make_training_set(values, targets, specimens), AUTO_RECIPE, folds=3
    ).probabilities
    np.testing.assert_allclose(after[0], before[0], atol=1e-6)
    assert np.abs(after[20:] - before[20:]).max() > 0.05


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), max_size=40), st.integers(2, 8))
def test_group_folds_exclude_test_specimens_from_training(cells, fold_count):
    targets, specimens = np.transpose([(0, 0), (0, 1), (1, 2), (1, 0), *cells])
    table = make_training_set(np.zeros((len(targets), 1)), targets, specimens)
    folds = create_group_folds(table, fold_count)
    np.testing.assert_array_equal(folds.scored, table.group_counts[table.targets] > 1)
    for fold_index in folds.indices:
        training_groups = table.groups[get_training_mask(table, folds, fold_index)]
        assert not set(training_groups) & set(table.groups[folds.fold_by_cell == fold_index])


def test_validation_metrics_match_sklearn():
    order = np.random.default_rng(0).permutation(np.arange(30, 240))
    values, targets, specimens = (array[order] for array in simulate_specimens(0, separation=0.3))
    result = cross_validate(make_training_set(values, targets, specimens), AUTO_RECIPE)
    validation, predicted = result.validation, result.probabilities.argmax(axis=1)
    assert 0.5 < validation.accuracy == pytest.approx(metrics.accuracy_score(targets, predicted))
    assert validation.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(targets, predicted)
    )
    np.testing.assert_array_equal(
        validation.confusion_matrix, metrics.confusion_matrix(targets, predicted)
    )
    assert [entry.precision for entry in validation.per_class.values()] == pytest.approx(
        metrics.precision_score(targets, predicted, average=None)
    )
    assert validation.accuracy_interval[0] < validation.accuracy < validation.accuracy_interval[1]
    assert sum(entry.cells for entry in validation.reliability) == len(targets)


def test_accuracy_interval_is_wide_with_few_specimens():
    """Cells of one specimen are correlated, so adding more barely narrows the interval."""
    table = make_training_set(
        *simulate_specimens(
            0,
            classes=2,
            specimens_per_class=5,
            cells_per_specimen=300,
            feature_count=3,
            separation=0.5,
            specimen_spread=2,
        )
    )
    low, high = cross_validate(table, AUTO_RECIPE).validation.accuracy_interval
    assert high - low > 0.2  # 3,000 independent cells would yield under 0.04


def test_cross_validate_reports_and_skips_single_specimen_class():
    result = cross_validate(
        make_training_set(*(array[:180] for array in simulate_specimens(0))), AUTO_RECIPE
    )
    assert np.isnan(result.probabilities[:, 0]).tolist() == [False] * 160 + [True] * 20
    assert result.validation.per_class["2"].recall is None
    assert result.validation.notes == ("Not validated, because trained on only one specimen: 2.",)


@pytest.mark.parametrize(
    ("specimens_per_class", "grouping", "reason"),
    [(1, "specimen", "too few specimens"), (4, "image", "by image")],
)
def test_cross_validate_warns_when_not_grouped_by_specimen(specimens_per_class, grouping, reason):
    validation = cross_validate(
        make_training_set(
            *simulate_specimens(0, specimens_per_class=specimens_per_class), grouping=grouping
        ),
        AUTO_RECIPE,
    ).validation
    assert validation.overstates
    assert reason in validation.notes[0]


def test_cross_validate_rejects_single_cell_class():
    with pytest.raises(cc.CellClassError, match="two cells each"):
        cross_validate(make_training_set(np.eye(3), ["a", "a", "b"]), AUTO_RECIPE)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd"))))
def test_kappa_matches_sklearn(pairs):
    first, second = np.transpose([("a", "b"), *pairs])
    agreement = Agreement.from_ratings(first, second)
    assert agreement.kappa == pytest.approx(metrics.cohen_kappa_score(first, second))
    assert agreement.disagreement == pytest.approx(np.mean(first != second))


def test_kappa_is_undefined_for_one_class():
    assert Agreement.from_ratings(np.array(["a"]), np.array(["a"])).kappa is None

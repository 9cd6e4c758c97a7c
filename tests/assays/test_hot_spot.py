"""The hot spot, against counts of the points in its box."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_cellclass.assays.hot_spot import find_hot_spot


@settings(max_examples=25)
@given(st.integers(0, 2**16), st.integers(500, 6000), st.integers(1, 40_000), st.integers(1, 900))
def test_hot_spot_counts_equal_the_points_in_its_box(seed, count, height, width):
    rng = np.random.default_rng(seed)
    points = rng.integers((height, width), size=(count, 2)) + rng.integers(1000, size=2)
    is_positive = rng.random(count) < 0.3
    hot_spot = find_hot_spot(points, is_positive)
    is_inside = ((points >= hot_spot.box[:2]) & (points < hot_spot.box[2:])).all(axis=1)
    assert hot_spot.cell_count == is_inside.sum() >= 500
    assert hot_spot.positive_count == is_positive[is_inside].sum()


def test_hot_spot_finds_large_cluster_and_not_small_pure_one():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 4000, (40_000, 2))
    distances = [np.abs(points - centre).max(axis=1) for centre in ((1000, 3000), (3000, 500))]
    probabilities = np.select([distances[0] < 300, distances[1] < 60], [0.6, 1], 0.1)
    hot_spot = find_hot_spot(points, rng.random(len(points)) < probabilities)
    assert np.abs(np.reshape(hot_spot.box, (2, 2)).mean(axis=0) - (1000, 3000)).max() < 100
    assert 55 < hot_spot.index < 68


def test_fewer_than_500_cells_have_no_hot_spot():
    assert find_hot_spot(np.arange(998).reshape(-1, 2), np.ones(499, bool)) is None

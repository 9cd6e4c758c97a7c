"""The centroblast count, from simulated readers."""

import numpy as np
import pytest
import shapely
from follicles import make_score_sampler, simulate_reader
from hypothesis import given
from hypothesis import strategies as st

from napari_cellclass.assays.audit import (
    HIGH_POWER_FIELD_MM2,
    MIN_SQUARES,
    PAGE_SIZE,
    FollicleDetections,
    compute_centroblast_count,
    is_candidate_review_complete,
)
from napari_cellclass.assays.squares import partition_follicle
from napari_cellclass.image.regions import Region


def make_count(confirmed, *, follicles=10, fields=1.0, searched=(), unsearched=0):
    """Return a count with all centroblasts and all searched squares in the first follicle."""
    area = fields and fields * HIGH_POWER_FIELD_MM2
    detections = {
        f"f{index}": FollicleDetections(area, 0, [], unsearched) for index in range(follicles)
    }
    detections["f0"] = FollicleDetections(
        area, confirmed, [(1, detection_count) for detection_count in searched], unsearched
    )
    return compute_centroblast_count(detections, cells=0, candidates=0, seen=0)


@pytest.mark.parametrize("centroblasts", [24, 360])
def test_interval_covers_true_count_despite_random_ranking_clusters_and_missed_nuclei(centroblasts):
    runs = [
        list(
            simulate_reader(
                seed, centroblasts, make_score_sampler(0), cluster_size=5, segmented_fraction=0.8
            )
        )
        for seed in range(40)
    ]
    final_counts = [run[-1][1] for run in runs]
    assert (
        np.mean([count.overall.low <= centroblasts <= count.overall.high for count in final_counts])
        >= 0.9
    )
    assert np.median([run[-1][0] for run in runs]) <= 25
    assert {count.grade for count in final_counts} <= ({"1", "1–2"} if centroblasts < 50 else {"3"})
    initial_estimates = [run[0][1].overall.count for run in runs]
    assert abs(np.mean(initial_estimates) - centroblasts) < 3 * np.std(initial_estimates) / np.sqrt(
        len(initial_estimates)
    )


def test_estimate_extrapolates_detections_and_narrows_with_more_squares():
    small_sample = make_count(30, searched=[1, 0] * 6, unsearched=24).overall
    large_sample = make_count(84, searched=[1, 0] * 60, unsearched=13.2).overall
    assert (small_sample.count, large_sample.count) == (30 + 0.5 * 240, 84 + 0.5 * 132)
    assert (
        small_sample.confirmed
        <= small_sample.low
        < large_sample.low
        < large_sample.count
        < large_sample.high
        < small_sample.high
    )


def test_count_has_no_estimate_with_too_few_squares():
    count = make_count(400, searched=[0] * (MIN_SQUARES - 2), unsearched=24)
    assert (count.overall, count.grade) == (None, None) and "search 2 more" in count.reason


def test_candidate_review_ends_after_low_yield_page_in_rank_order():
    ranks = np.arange(1000)
    assert not is_candidate_review_complete(ranks < PAGE_SIZE - 1, ranks < 0)
    assert not is_candidate_review_complete(ranks < PAGE_SIZE, ranks < 5)
    assert is_candidate_review_complete(ranks < 2 * PAGE_SIZE, ranks < 5)
    assert not is_candidate_review_complete(ranks > 0, ranks < 0)
    assert is_candidate_review_complete(ranks < 200, ranks < 200)


@pytest.mark.parametrize(("centroblasts", "grade"), [(49, "1"), (51, "2"), (149, "2"), (151, "3")])
def test_count_is_exact_when_all_squares_are_searched(centroblasts, grade):
    count = make_count(centroblasts, searched=[1])
    assert count.grade == grade
    assert count.overall.compute_density() == pytest.approx([centroblasts / 10] * 3)
    assert count.follicles["f0"].flagged and count.follicles["f1"].count == 0


def test_grade_is_combined_if_interval_contains_grade_2_limit():
    assert make_count(30, searched=[0] * 40, unsearched=20).grade == "1–2"


def test_grade_is_none_if_interval_contains_grade_3_limit():
    count = make_count(140, searched=[0] * 40, unsearched=20)
    assert count.grade is None and "search more" in count.reason


@pytest.mark.parametrize(
    ("follicles", "fields", "reason"),
    [(10, None, "pixel size"), (10, 0.4, "4.0 high-power"), (9, 5, "are 9"), (60, 0.2, "are 0")],
)
def test_grade_requires_ten_fields_and_ten_follicles(follicles, fields, reason):
    count = make_count(900, follicles=follicles, fields=fields)
    assert (count.grade, count.overall.count) == (None, 900) and reason in count.reason


@given(st.integers(0, 10**6), st.integers(20, 700), st.booleans())
def test_partition_follicle_returns_disjoint_squares_of_similar_area(seed, size, has_hole):
    rng = np.random.default_rng(seed)
    area = shapely.MultiPoint(rng.uniform(0, size, (30, 2))).convex_hull
    area -= shapely.Point(size / 2, size / 2).buffer(size / 8 if has_hole else 0)
    follicle = Region.from_geometry("a", area)
    squares = partition_follicle(follicle, 80)
    ys, xs = rng.uniform(0, size, (2, 500))
    assert (
        sum(square.contains_points(ys, xs).astype(int) for square in squares)
        == follicle.contains_on_planes(ys, xs)
    ).all()
    area_fractions = np.array([square.area_fraction for square in squares])
    assert (
        area_fractions.sum() == pytest.approx(1)
        and area_fractions.max() < 1.6 * area_fractions.min()
    )
    assert np.allclose(np.diff(sorted(square.sort_key for square in squares)), 1 / len(squares))

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.filters import threshold_multiotsu, threshold_otsu

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.otsu import otsu_levels

seeds = st.integers(0, 2**32 - 1)


def assign_classes(image, thresholds):
    return np.searchsorted(thresholds, image.ravel().astype(float))


def compute_between_variance(image, thresholds):
    values = image.ravel().astype(float)
    class_ids = assign_classes(image, thresholds)
    totals = np.bincount(class_ids, values - values.mean())
    return (totals**2 / np.maximum(np.bincount(class_ids), 1)).sum() / values.size


def compute_optimal_variance(image, n):
    """Return the optimum by the quadratic dynamic programme over all distinct values."""
    values, counts = np.unique(image, return_counts=True)
    count = np.r_[0, np.cumsum(counts)]
    total = np.r_[0, np.cumsum(counts * (values - image.mean()))]
    sizes = count[None] - count[:, None]
    gains = np.where(sizes > 0, (total[None] - total[:, None]) ** 2 / np.maximum(sizes, 1), -np.inf)
    scores = gains[0]
    for _ in range(n):
        scores = (scores[:, None] + gains).max(axis=0)
    return scores[-1] / image.size


def sample_gaussian_mixture(seed, size):
    rng = np.random.default_rng(seed)
    mode = rng.choice(4, size, p=rng.dirichlet(np.ones(4)))
    return rng.normal(rng.random(4)[mode], rng.uniform(0.02, 0.2, 4)[mode])


@given(
    st.dictionaries(
        st.integers(0, 255) | st.integers(0, 65535), st.integers(1, 40), min_size=5, max_size=10
    ),
    st.integers(1, 4),
    st.sampled_from(["u2", ">u2", "i4", "u8", "f4", ">f8"]),
)
def test_otsu_levels_matches_exhaustive_search(histogram, n, dtype):
    image = np.repeat(list(histogram), list(histogram.values())).astype(dtype)[::-1]
    expected = max(
        compute_between_variance(image, cuts) for cuts in combinations(sorted(histogram), n)
    )
    assert compute_between_variance(image, otsu_levels(image, n)) == pytest.approx(
        expected, rel=1e-12
    )


@given(seeds, st.integers(1, 4))
def test_otsu_levels_is_never_worse_than_scikit_image(seed, n):
    image = np.random.default_rng(seed).integers(0, 24, (12, 12), np.uint8)
    reference_variance = compute_between_variance(image, threshold_multiotsu(image, n + 1))
    assert compute_between_variance(image, otsu_levels(image, n)) >= reference_variance * (
        1 - 1e-12
    )


@given(seeds)
def test_otsu_levels_is_never_worse_than_scikit_image_on_floats(seed):
    image = sample_gaussian_mixture(seed, 3000).reshape(50, 60)
    for reference_thresholds in ([threshold_otsu(image)], threshold_multiotsu(image, 3)):
        thresholds = otsu_levels(image, len(reference_thresholds))
        assert compute_between_variance(image, thresholds) >= compute_between_variance(
            image, reference_thresholds
        ) * (1 - 1e-12)


@pytest.mark.parametrize(
    ("seed", "size", "n"), [(0, 300, 8), (1, 1500, 4), (2, 1800, 2), (3, 1500, 8)]
)
@pytest.mark.parametrize("hot_pixel", [0, 1000])
def test_otsu_levels_is_optimal_for_many_distinct_values(seed, size, n, hot_pixel):
    image = np.r_[sample_gaussian_mixture(seed, size), hot_pixel]
    actual = compute_between_variance(image, otsu_levels(image, n))
    assert actual == pytest.approx(compute_optimal_variance(image, n), rel=1e-12)


@pytest.mark.parametrize("size", [200, 70_000])
def test_otsu_classes_are_invariant_to_dtype_and_scale(size):
    image = np.clip(sample_gaussian_mixture(5, size) * 200, 0, 255).astype(np.uint8)
    expected = assign_classes(image, otsu_levels(image))
    image_uint16 = image.astype(np.uint16)
    for variant in (
        image_uint16 * 257,
        (image_uint16 * 16).astype(">u2"),
        image_uint16 / np.float32(255),
        image_uint16 + 1e12,
        image_uint16 * 1e-200,
    ):
        np.testing.assert_array_equal(assign_classes(variant, otsu_levels(variant)), expected)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ([[7]], [7, 7, 7, 7]),
        ([True, False], [0, 1, 1, 1]),
        ([-3, 5, 9, np.nan, np.inf, -np.inf], [-3, 5, 9, 9]),
        ([1, 2, 3, 4, 5], [1, 2, 3, 4]),
        ([np.nan], [0, 0, 0, 0]),
        ([], [0, 0, 0, 0]),
    ],
)
def test_otsu_levels_repeats_maximum_for_too_few_values(image, expected):
    np.testing.assert_array_equal(otsu_levels(image), np.array(expected, float), strict=True)


@pytest.mark.parametrize("n", [0, 2.5])
def test_otsu_levels_rejects_invalid_threshold_count(n):
    with pytest.raises(CellClassError, match="n must be an integer"):
        otsu_levels([1, 2, 3], n)

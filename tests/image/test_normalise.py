import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.normalise import normalise, normalise_with_recipe
from napari_cellclass.recipes import Recipe

dtypes = hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes(sizes=(16, 32))


@given(hnp.arrays(dtypes, hnp.array_shapes(max_dims=3)))
def test_normalise_matches_minmax_formula(image):
    image.flags.writeable = False
    result = normalise(image.T).T
    finite = np.isfinite(image)
    values = image[finite].astype(float)
    assert result.dtype == np.float32
    assert not result[np.isnan(image)].any()
    if values.size and np.ptp(values):
        expected = (values - values.min()) / np.ptp(values) * 255
        np.testing.assert_allclose(result[finite], expected, atol=1e-4)
        assert (result.min(), result.max()) == (0, 255)
    else:
        assert not result.any()


def test_normalise_clips_values_beyond_percentiles():
    recipe = Recipe(normalisation="percentile", low_percentile=10, high_percentile=60)
    result = normalise_with_recipe(np.r_[np.arange(100.0), 1e9, np.nan], recipe)
    np.testing.assert_allclose(result[[0, 10, 20, 60, 100, 101]], [0, 0, 51, 255, 255, 0])


def test_normalise_ignores_hot_pixel_beyond_percentiles():
    image = np.full((40, 40), 7)
    image[3, 3] = 4000
    assert not normalise(image, "percentile").any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], "gamma"), "minmax or percentile"),
        (([1], "percentile", 60, 40), "low=60 and high=40"),
        ((["a"],), "integers or floats"),
    ],
)
def test_normalise_rejects_invalid_arguments(arguments, message):
    with pytest.raises(CellClassError, match=message):
        normalise(*arguments)

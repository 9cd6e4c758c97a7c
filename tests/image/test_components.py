import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage as ndi

from napari_cellclass.image import components

masks = st.builds(
    lambda seed, density, *shape: np.random.default_rng(seed).random(shape) < density,
    st.integers(0, 1000),
    st.sampled_from([0.5, 0.3, 0.7, 0.97, 0, 1]),
    st.integers(1, 40),
    st.integers(1, 40),
)


@given(masks)
def test_label_components_matches_scipy(mask):
    expected, _ = ndi.label(mask.T, np.ones((3, 3)))
    np.testing.assert_array_equal(components.label_components(mask.T), expected)


def test_label_components_uses_row_major_order_on_large_plane():
    mask = np.random.default_rng(0).random((1500, 1500)) < 0.35  # OpenCV labels it in strips
    np.testing.assert_array_equal(
        components.label_components(mask), ndi.label(mask, np.ones((3, 3)))[0]
    )


def test_filter_labels_relabels_consecutively():
    labels = np.array([[0, 1, 2, 3]], np.int32)
    assert components.filter_labels(labels, np.array([True, True, False, True])).tolist() == [
        [0, 1, 0, 2]
    ]

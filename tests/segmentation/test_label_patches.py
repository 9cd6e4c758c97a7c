import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_cellclass import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.segmentation import label_editing

Y, X = np.mgrid[:60, :90]


def draw_disc(y, x, radius=12):
    return np.hypot(Y - y, X - x) <= radius


@given(st.floats(0, np.pi), st.floats(-5, 5), st.sampled_from([4, 14, 200]))
def test_split_divides_disc_along_stroke_of_any_length(angle, offset, length):
    labels = 7 * draw_disc(30, 40).astype(np.uint8)
    direction, normal = (
        np.array([np.sin(angle), np.cos(angle)]),
        np.array([np.cos(angle), -np.sin(angle)]),
    )
    stroke = (30, 40) + offset * normal + np.outer([-length, length], direction)
    patch = label_editing.split_cell(labels, 7, stroke, 300)
    split_labels = patch.apply_to_copy(labels)
    np.testing.assert_array_equal(split_labels > 0, labels > 0)
    signed_distance = (Y - 30) * normal[0] + (X - 40) * normal[1] - offset
    ids = [
        np.unique(split_labels[(labels > 0) & (sign * signed_distance > 1.5)]).tolist()
        for sign in (1, -1)
    ]
    assert sorted(ids) == [[7], [300]]
    assert abs(offset) < 1.5 or (split_labels == 7).sum() > (split_labels == 300).sum()


@pytest.mark.parametrize("stroke", [[(19, 0), (19, 89)], [(5, 5), (5, 80)], [(30, 40), (30, 40)]])
def test_split_returns_none_for_tangent_outside_or_zero_length_stroke(stroke):
    assert (
        label_editing.split_cell(draw_disc(30, 40).astype(int), 1, np.array(stroke, float), 2)
        is None
    )


def test_join_of_touching_cells_adds_no_pixels():
    labels = draw_disc(30, 30) * (1 + (X > 30))
    np.testing.assert_array_equal(
        label_editing.join_cells(labels, 2, 1).apply_to_copy(labels), 2 * (labels > 0)
    )


def test_join_fills_gap_without_overwriting_third_cell():
    labels = draw_disc(30, 25) + 2 * draw_disc(30, 53) + 3 * draw_disc(19, 39, 3)
    joined = label_editing.join_cells(labels, 1, 2).apply_to_copy(labels)
    assert ndimage.label(joined == 1)[1] == 1 and 2 not in joined
    np.testing.assert_array_equal(joined == 3, labels == 3)


def test_join_rejects_distant_cells():
    with pytest.raises(CellClassError, match="too far apart"):
        label_editing.join_cells(draw_disc(30, 14) + 2 * draw_disc(30, 75), 1, 2)


def test_add_labels_only_free_pixels_connected_to_point():
    labels = 4 * ((X > 44) & (X < 48))
    added = label_editing.add_cell(
        labels, draw_disc(30, 40), Box(0, 0, 60, 90), (30, 40), 5
    ).apply_to_copy(labels)
    np.testing.assert_array_equal(added, labels + 5 * (draw_disc(30, 40) & (X <= 44)))


def test_crossed_cells_are_sorted_by_intersection_length():
    labels = draw_disc(30, 15, 5) + 2 * draw_disc(30, 45) + 3 * draw_disc(5, 80, 3)
    assert label_editing.find_crossed_cells(labels, np.array([(30.0, -20), (30, 200)])) == [2, 1]

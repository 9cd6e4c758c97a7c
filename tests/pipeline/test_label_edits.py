import dask.array
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_cellclass.pipeline.label_edits import (
    apply_label_edits,
    compute_label_edit,
    edit_lazy_labels,
)
from napari_cellclass.pipeline.label_index import LabelIndex

SIZE = 48
# Squares of 8 pixels on a grid of 12, labelled from 1 to 16.
LABELS = np.kron(np.arange(1, 17).reshape(4, 4), np.pad(np.ones((8, 8), np.int32), 2))[None]
positions, lengths = st.integers(0, SIZE - 1), st.integers(1, 20)
strokes = st.lists(
    st.tuples(positions, positions, lengths, lengths, st.integers(0, 20)), max_size=4
)


def paint_strokes(strokes):
    """Return `LABELS` with rectangles painted on it, and one edit per effective stroke."""
    labels = LABELS
    edits = []
    for y, x, height, width, label in strokes:
        before = labels
        labels = labels.copy()
        labels[0, y : y + height, x : x + width] = label
        if edit := compute_label_edit(
            LabelIndex.from_labels(before), LabelIndex.from_labels(labels)
        ):
            edits.append(edit)
    return labels, edits


def get_partition(labels):
    return {frozenset(np.flatnonzero(labels == label)) for label in np.unique(labels) if label}


@given(strokes)
def test_apply_label_edits_reproduces_painted_labels(strokes):
    expected, edits = paint_strokes(strokes)
    np.testing.assert_array_equal(apply_label_edits(LABELS, [0], edits), expected)


@given(strokes)
def test_apply_label_edits_is_independent_of_label_ids(strokes):
    expected, edits = paint_strokes(strokes)
    renumbered = np.where(LABELS, 17 - LABELS, 0)
    assert get_partition(apply_label_edits(renumbered, [0], edits)) == get_partition(expected)


@given(strokes)
def test_edit_lazy_labels_matches_in_memory_result(strokes):
    expected, edits = paint_strokes(strokes)
    lazy = edit_lazy_labels(dask.array.from_array(LABELS[0], chunks=20), edits)
    np.testing.assert_array_equal(lazy, expected[0])

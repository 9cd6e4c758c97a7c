from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import sliding_window_view
from scipy.stats import entropy

from napari_cellclass.errors import CellClassError
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.families import measure_cells
from napari_cellclass.features.tlbc import compute_tlbc_map, measure_tlbc, tlbc
from napari_cellclass.recipes import RECIPES

TLBC = RECIPES["tlbc"]
WINDOW = np.array([[13, 12, 11], [10, 10, 0], [255, 9, 14]], np.uint8)
shapes = hnp.array_shapes(min_dims=2, max_dims=2, max_side=14)
seeds = st.integers(0, 2**32 - 1)


def compute_reference_tlbc(image, mask, tau):
    if min(image.shape) < 3:
        return np.zeros(9)
    windows = sliding_window_view(image.astype(float), (3, 3))[mask[1:-1, 1:-1]]
    counts = (windows - windows[:, 1:2, 1:2] > tau).sum(axis=(1, 2))
    return np.bincount(counts, minlength=9) / max(len(counts), 1)


@pytest.mark.parametrize(("tau", "count"), [(0, 5), (1, 4), (2, 3), (2.5, 3), (3, 2), (245, 0)])
def test_tlbc_matches_known_counts_for_one_window(tau, count):
    np.testing.assert_array_equal(tlbc(WINDOW, tau=tau), np.eye(9)[count])
    np.testing.assert_array_equal(compute_tlbc_map(WINDOW, tau), np.pad([[count]], 1))


def test_tlbc_does_not_overflow_on_unsigned_values():
    assert tlbc(np.pad([[254]], 1, constant_values=255).astype(np.uint8))[0] == 1
    assert tlbc(np.pad([[2**32 - 4]], 1, constant_values=2**32 - 1).astype(np.uint32))[8] == 1


def test_tlbc_uses_neighbours_outside_mask_and_skips_nan_windows():
    image = np.c_[WINDOW, [0, 0, np.nan]]
    np.testing.assert_array_equal(tlbc(image, np.pad([[255, 255]], 1)), np.eye(9)[3])


@given(
    shapes,
    seeds,
    st.sampled_from(["u1", "i1", ">u2", "i8", "f2", ">f4", "f8", "?"]),
    st.integers(0, 3),
)
def test_tlbc_matches_reference_under_rotations_and_flips(shape, seed, dtype, tau):
    rng = np.random.default_rng(seed)
    image, mask = rng.integers(0, 9, shape).astype(dtype), rng.random(shape) < 0.7
    image.flags.writeable = False
    expected = compute_reference_tlbc(image, mask, tau)
    for rotation_count in range(4):
        rotated, rotated_mask = np.rot90(image, rotation_count), np.rot90(mask, rotation_count)
        np.testing.assert_array_equal(tlbc(rotated, rotated_mask, tau), expected)
        np.testing.assert_array_equal(tlbc(rotated[::-1], rotated_mask[::-1], tau), expected)


@given(shapes, seeds, st.sampled_from(["minmax", "percentile"]))
def test_tlbc_normalises_intensities_per_cell_frame(shape, seed, normalisation):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 40, (2, *shape)).astype(np.float32)
    labels = np.kron(rng.choice([0, 3, 7, 70_000], (3, 3)), np.ones((5, 5), int))
    labels = labels[: shape[0], : shape[1]]
    cells = Cells.from_field(pixels, labels, ["a", "b"])
    recipe = TLBC.with_settings(
        normalisation=normalisation, low_percentile=25, high_percentile=75, tau=20
    )
    names, values = measure_cells(cells, recipe)
    assert (names[0], names[-2], values.shape) == ("tlbc_0_a", "tlbc_entropy_b", (len(cells), 25))
    for row, label, (top, left, bottom, right) in zip(values, cells.ids, cells.frames, strict=True):
        mask = labels[top:bottom, left:right] == label
        for actual, frame in zip(
            row[:-1].reshape(2, 12), pixels[:, top:bottom, left:right].astype(float), strict=True
        ):
            low, high = np.percentile(frame, [0, 100] if normalisation == "minmax" else [25, 75])
            image = np.clip((frame - low) * 255 / ((high - low) or np.inf), 0, 255)
            histogram = np.bincount((image[mask] + 0.5).astype(int))
            fractions = compute_reference_tlbc(image, mask, 20 + 1e-9)
            expected = [*fractions, mask.sum(), image[mask].mean(), entropy(histogram, base=2)]
            np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("gain", [1, 257, 1 / 255])
def test_tlbc_excludes_difference_equal_to_tau_at_any_gain(gain):
    image = np.random.default_rng(0).integers(200, 206, (20, 20))
    image[0, :2] = 0, 255
    mask = np.ones(image.shape, bool)
    cells = Cells.from_crops([(gain * image[None]).astype(np.float32)], [mask], ["grey"])
    np.testing.assert_allclose(
        measure_tlbc(cells, TLBC)[0, :9], compute_reference_tlbc(image, mask, 2)
    )


def test_tlbc_area_is_in_model_pixels():
    cells = Cells.from_crops([np.ones((1, 4, 5), np.float32)], [np.ones((4, 5), bool)], ["grey"])
    names, values = measure_cells(replace(cells, zoom=np.array([0.5])), TLBC)
    assert values[0, names.index("tlbc_area")] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((4, 4, 3)),), "one grey plane"),
        ((WINDOW, np.ones((4, 4))), "image's shape"),
        ((WINDOW, None, -1), "0 or more"),
    ],
)
def test_tlbc_rejects_invalid_arguments(arguments, message):
    with pytest.raises(CellClassError, match=message):
        tlbc(*arguments)

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_cellclass.features import pattern
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.families import measure_cells
from napari_cellclass.recipes import RECIPES
from napari_cellclass.segmentation.ellipse_fit import fit_central_nucleus

PATTERNS = ("homogeneous", "holes", "centromere", "nucleolar", "membrane", "golgi")


def draw_nucleus(kind, seed=0, shape=(70, 78), axes=(22, 27)):
    """Return a noisy nucleus with the pattern `kind` in integer grey levels, and its mask."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape) - (np.array(shape) / 2 + rng.uniform(-1, 1, 2))[:, None, None]
    radius = np.hypot(y / axes[0], x / axes[1])
    mask = radius < 1

    def draw_spots(count, sigma, min_radius, max_radius):
        distance = np.sqrt(rng.uniform(min_radius**2, max_radius**2, count))
        angle = rng.uniform(0, 2 * np.pi, count)
        centres = zip(
            axes[0] * distance * np.sin(angle), axes[1] * distance * np.cos(angle), strict=True
        )
        return np.max(
            [
                np.exp(-((y - centre_y) ** 2 + (x - centre_x) ** 2) / 2 / sigma**2)
                for centre_y, centre_x in centres
            ],
            0,
        )

    stain = {
        "homogeneous": 1.0 * mask,
        "holes": mask - 0.8 * draw_spots(3, 2.5, 0, 0.6),
        "centromere": 0.08 * mask + draw_spots(35, 1, 0, 0.9),
        "nucleolar": 0.08 * mask + draw_spots(3, 3, 0, 0.6),
        "membrane": 0.3 * mask + np.exp(-(((radius - 0.95) / 0.07) ** 2)),
        "golgi": 0.08 * mask + draw_spots(3, 3, 1.05, 1.15),
    }[kind]
    image = 20 + 150 * ndimage.gaussian_filter(stain, 0.8) + rng.normal(0, 2, shape)
    return image.round().astype(np.float32), mask


def measure_field(pixels, labels, channels=("stain",)):
    return measure_cells(
        Cells.from_field(pixels, labels, channels),
        RECIPES["hep2"].with_settings(features="pattern"),
    )


def compute_features(image, mask):
    return measure_field(image[None], mask.astype(int)).values[0]


def compute_feature(name, kind):
    image, mask = draw_nucleus(kind)
    names, values = measure_field(image[None], mask.astype(int))
    return values[0, names.index(name)]


def list_rotations_and_flips(image):
    return [
        np.rot90(variant, rotation_count)
        for variant in (image, image.T)
        for rotation_count in range(4)
    ]


@pytest.mark.parametrize("kind", PATTERNS)
def test_pattern_is_invariant_to_rotation_flip_gain_and_offset(kind):
    image, mask = draw_nucleus(kind)
    expected = compute_features(image, mask)
    for transformed in zip(
        list_rotations_and_flips(image), list_rotations_and_flips(mask), strict=True
    ):
        assert_allclose(compute_features(*transformed), expected, atol=0.01)
    for rescaled in (image * 257, image + 60_000, image * 1e-20, image * 1e30, image / 255 - 3):
        assert_allclose(compute_features(rescaled, mask), expected, atol=0.01)


def test_pattern_classifies_held_out_cells_at_double_magnification():
    training_features = np.array(
        [[compute_features(*draw_nucleus(kind, seed)) for seed in range(4)] for kind in PATTERNS]
    )
    centres, std = training_features.mean(axis=1), training_features.std(axis=(0, 1))
    for index, kind in enumerate(PATTERNS):
        image, mask = draw_nucleus(kind, 9)
        doubled = [ndimage.zoom(image, 2, order=1, mode="nearest", grid_mode=True)]
        for cell in ((image, mask), (*doubled, mask.repeat(2, 0).repeat(2, 1))):
            assert (
                np.linalg.norm((centres - compute_features(*cell)) / std, axis=1).argmin() == index
            )


@pytest.mark.parametrize(
    ("name", "higher", "lower"),
    [
        ("dot_fine_8", "centromere", "nucleolar"),
        ("hole_medium_1", "holes", "centromere"),
        ("pit_share_medium_core", "holes", "nucleolar"),
        ("peak_share_fine_core", "centromere", "holes"),
        ("peak_kurtosis_medium_core", "nucleolar", "centromere"),
        ("patchiness_medium_core", "nucleolar", "centromere"),
        ("evenness_medium_core", "centromere", "nucleolar"),
        ("slope_medium_core", "centromere", "homogeneous"),
        ("smoothness_medium_rim", "homogeneous", "centromere"),
        ("peak_on_mound_fine", "centromere", "holes"),
        ("darker_neighbours_8", "centromere", "holes"),
        ("peak_energy_core", "centromere", "holes"),
        ("pit_energy_core", "holes", "homogeneous"),
        ("bright_texture_core", "nucleolar", "holes"),
        ("ring_bend_4", "membrane", "nucleolar"),
        ("ring_spread_7", "golgi", "nucleolar"),
        ("peaks_in_ring_6", "golgi", "nucleolar"),
    ],
)
def test_pattern_column_is_higher_for_matching_pattern(name, higher, lower):
    assert compute_feature(name, higher) > compute_feature(name, lower) + 0.05


def test_pattern_is_equal_for_crops_and_fields():
    crops = [draw_nucleus(PATTERNS[index % 6], index, (100, 100)) for index in range(30)]
    field = np.hstack([image for image, _ in crops])
    field[0, 0] = 1e6
    labels = np.hstack([mask * (index * 5000 + 3) for index, (_, mask) in enumerate(crops)])
    images = [image[None, 10:-10, 6:-6] for image, _ in crops]
    cells = Cells.from_crops(images, [mask[10:-10, 6:-6] for _, mask in crops], ["stain"])
    crop_values = pattern.measure_pattern(cells, RECIPES["hep2"])
    assert_allclose(measure_field(field[None], labels).values, crop_values, atol=0.01)


def test_pattern_measures_channels_independently_with_name_suffix():
    first, mask = draw_nucleus("holes")
    second, _ = draw_nucleus("centromere")
    names, values = measure_field(np.stack([first, second]), mask.astype(int), ("dapi", "fitc"))
    assert_array_equal(
        values[0], np.r_[compute_features(first, mask), compute_features(second, mask)]
    )
    assert names.index("ring_bend_1_fitc") == names.index("ring_bend_1_dapi") + len(names) // 2


def test_pattern_returns_all_columns_for_empty_labels():
    image, mask = draw_nucleus("holes")
    names, values = measure_field(image[None], np.zeros(mask.shape, int))
    assert names == measure_field(image[None], mask.astype(int)).names
    assert values.shape == (0, len(names))


@given(
    st.integers(0, 1000),
    st.sampled_from([1, 2, 5, 40, 300]),
    st.sampled_from([1, 3, 40]),
    st.sampled_from(["noise", "flat", "mask", "hot"]),
)
def test_pattern_is_finite_for_any_cell(seed, height, width, content):
    rng = np.random.default_rng(seed)
    labels = rng.choice([0, 1, 2], (height, width), p=[0.3, 0.69, 0.01])
    labels[0, 0] = 70_000
    image = {
        "noise": rng.uniform(-3e38, 3e38, labels.shape),
        "flat": np.full(labels.shape, 7),
        "mask": labels == 1,
        "hot": rng.random(labels.shape) + 1e12 * (labels == 2),
    }[content]
    values = measure_field(image[None].astype(np.float32), labels).values
    assert values.dtype == np.float32
    assert len(values) == len(np.unique(labels[labels > 0]))
    assert (np.abs(values) < 100).all()


def test_pattern_columns_are_documented():
    page = (Path(__file__).parents[2] / "docs" / "features-pattern.md").read_text("utf-8")
    rows = [re.sub("<.*?>", "[a-z0-9]+", row) for row in re.findall(r"^\| `(.*?)`", page, re.M)]
    names = measure_field(np.zeros((1, 1, 1), np.float32), np.ones((1, 1), int)).names
    assert [name for name in names if not re.fullmatch("|".join(rows), name)] == []
    assert f"{len(names)} columns" in page


@pytest.mark.parametrize("kind", PATTERNS[:5])
@pytest.mark.parametrize("shape", [(50, 60), (64, 74), (84, 100)])
def test_centre_cell_matches_nucleus_mask(kind, shape):
    image, mask = draw_nucleus(kind, shape=shape)
    detected_mask = fit_central_nucleus(image[None])
    assert (detected_mask & mask).sum() / (detected_mask | mask).sum() > 0.75


def test_centre_cell_excludes_bright_neighbour():
    image, mask = draw_nucleus("homogeneous")
    image[:12, :14] = 255
    detected_mask = fit_central_nucleus(image[None])
    assert not detected_mask[:12, :14].any()
    assert detected_mask[mask].mean() > 0.95


@pytest.mark.parametrize("kind", PATTERNS)
def test_centre_cell_is_consistent_under_rotation_flip_gain_and_magnification(kind):
    image, _ = draw_nucleus(kind)
    detected_mask = fit_central_nucleus(image[None])
    for transformed, expected in zip(
        list_rotations_and_flips(image), list_rotations_and_flips(detected_mask), strict=True
    ):
        assert_array_equal(fit_central_nucleus(transformed[None] * 16 + 1000), expected)
    doubled = fit_central_nucleus(image.repeat(2, 0).repeat(2, 1)[None])
    assert doubled.sum() == pytest.approx(4 * detected_mask.sum(), rel=0.03)


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 40))
def test_centre_cell_accepts_any_crop(seed, height, width):
    pixels = np.random.default_rng(seed).uniform(-3e38, 3e38, (1, height, width))
    detected_mask = fit_central_nucleus(pixels.astype(np.float32))
    assert detected_mask.shape == (height, width)
    assert detected_mask[height // 2, width // 2] or min(height, width) < 5


@given(st.integers(1, 40), st.integers(1, 40))
def test_centre_cell_returns_empty_mask_for_uniform_crop(height, width):
    assert not fit_central_nucleus(np.full((1, height, width), 9, np.float32)).any()

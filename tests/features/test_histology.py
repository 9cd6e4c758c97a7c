from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.draw import disk, ellipse

from napari_cellclass.features import histology
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.stain_regions import (
    COLOUR_NAMES,
    TEXTURE_NAMES,
    PatchWeights,
    StainMaps,
)
from napari_cellclass.recipes import RECIPES

HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])


def render_stains(haematoxylin, eosin):
    density = np.multiply.outer(HAEMATOXYLIN, haematoxylin) + np.multiply.outer(EOSIN, eosin)
    return (263 * np.exp(-density) - 8).astype(np.float32)


def measure_field(pixels, labels, zoom=1.0):
    cells = Cells.from_field(pixels, labels, "RGB")
    return histology.measure_histology(replace(cells, zoom=cells.zoom * zoom), RECIPES["he"])


def measure_first_cell(pixels, labels):
    return dict(zip(histology.NAMES, measure_field(pixels, labels)[0], strict=True))


def make_disc_labels(radius=14, size=160):
    labels = np.zeros((size, size), int)
    labels[disk((size // 2, size // 2), radius)] = 1
    return labels


def make_tissue(magnification=1):
    """Return pixels and labels of varied nuclei on textured stroma, some cut by the border."""
    rng = np.random.default_rng(0)
    labels = np.zeros((200 * magnification, 260 * magnification), int)
    for label, (y, x) in enumerate(np.ndindex(4, 5), 1):
        geometry = np.array([10 + 55 * y, 8 + 57 * x, *rng.uniform(6, 24, 2)]) * magnification
        labels[ellipse(*geometry, labels.shape, rng.uniform(0, 3))] = label
    texture = ndimage.gaussian_filter(rng.normal(size=(2, 200, 260)), (0, 2, 2))
    texture = np.exp(2 * ndimage.zoom(texture, (1, magnification, magnification)))
    return render_stains(
        texture[0] * np.where(labels, 0.5 + labels / 20, 0.1), 0.4 * texture[1]
    ), labels


@pytest.mark.parametrize(
    "transform", [lambda a: np.rot90(a, axes=(-2, -1)), lambda a: a[..., ::-1], lambda a: a.mT]
)
def test_histology_is_invariant_to_rotations_and_flips(transform):
    pixels, labels = make_tissue()
    np.testing.assert_allclose(
        measure_field(transform(pixels), transform(labels)),
        measure_field(pixels, labels),
        atol=2e-3,
    )


def test_histology_depends_only_on_mask_and_nearby_pixels():
    pixels, labels = make_tissue()
    y, x = np.argwhere(labels == 13).mean(axis=0).round().astype(int)
    read_radius = histology.CONTEXT_READ_RADIUS
    tile = np.s_[..., y - read_radius : y + read_radius + 1, x - read_radius : x + read_radius + 1]
    isolated = measure_field(pixels[tile], (labels[tile] == 13).astype(int))
    np.testing.assert_allclose(isolated[0], measure_field(pixels, labels)[12], atol=1e-3)


def test_histology_is_equal_for_crops_and_fields():
    pixels, labels = make_tissue()
    windows = {7: np.s_[..., 33:97, 33:97], 13: np.s_[..., 95:145, 90:160]}
    crops = [pixels[window] for window in windows.values()]
    masks = [labels[window] == label for label, window in windows.items()]
    batch_values = histology.measure_histology(Cells.from_crops(crops, masks, "RGB"), RECIPES["he"])
    for row, crop, mask in zip(batch_values, crops, masks, strict=True):
        np.testing.assert_allclose(row, measure_field(crop, mask.astype(int))[0], atol=1e-3)


def test_histology_zoom_compensates_for_magnification():
    expected = measure_field(*make_tissue())
    magnified = make_tissue(2)

    def compute_error(zoom):
        return np.median(abs(measure_field(*magnified, zoom) - expected) / expected.std(axis=0))

    assert compute_error(0.5) < 0.1
    assert compute_error(1.0) > 0.5


def test_shape_features_match_analytic_ellipse():
    labels = np.zeros((200, 200), int)
    labels[ellipse(100, 100, 60, 20, rotation=0.5)] = 1
    features = measure_first_cell(np.zeros((3, 200, 200), np.float32), labels)
    assert features["log_area"] == pytest.approx(np.log(np.pi * 60 * 20), abs=0.01)
    assert features["log_major_axis"] == pytest.approx(np.log(121), abs=0.01)
    assert features["elongation"] == pytest.approx(np.log(121 / 41), abs=0.01)
    assert features["irregularity"] == pytest.approx(np.log(121 * 41 / (np.pi * 1200)), abs=0.01)


def test_colour_features_match_haematoxylin_vector():
    labels = make_disc_labels()
    features = measure_first_cell(render_stains(labels * 1.0, (1 - labels) * 0.5), labels)
    offset_density = HAEMATOXYLIN.mean() + 0.15
    expected = {
        "density": np.log(offset_density),
        "pink": 0.05 / offset_density,
        "blue": 0.36 / offset_density,
    }
    for name, value in expected.items():
        assert features[f"core_{name}"] + features[f"context_{name}"] == pytest.approx(
            value, abs=0.01
        )
    assert features["core_blue"] > features["rim_blue"] > features["ring_blue"] > 0


def test_texture_features_distinguish_nucleolus_from_vacuole():
    labels, spot = make_disc_labels(), make_disc_labels(radius=3)
    nucleolus, vacuole = (
        measure_first_cell(render_stains(0.8 + sign * 0.6 * spot, 0.0 * spot), labels)
        for sign in (1, -1)
    )
    assert nucleolus["core_medium_blobs"] > 1.5 * nucleolus["core_medium_holes"]
    assert vacuole["core_medium_holes"] > 1.5 * vacuole["core_medium_blobs"]


def test_context_features_exclude_samples_outside_image():
    labels = np.roll(make_disc_labels(radius=4), -74, axis=1)
    eosin = np.full(labels.shape, 0.5)
    uniform = measure_first_cell(render_stains(0 * eosin, eosin), labels)
    eosin[:, 0] = 2
    with_dark_border = measure_first_cell(render_stains(0 * eosin, eosin), labels)
    assert 0 < with_dark_border["context_density"] - uniform["context_density"] < 0.1


@given(
    seed=st.integers(0, 2**32 - 1),
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    filled=st.sampled_from([0, 0.01, 0.5, 1]),
    levels=st.sampled_from([(0, 0), (255, 255), (0, 255), (-1e4, 1e6)]),
    zoom=st.sampled_from([0.02, 0.5, 1, 2, 40]),
)
def test_histology_is_finite_for_any_cell(seed, size, filled, levels, zoom):
    rng = np.random.default_rng(seed)
    labels = rng.choice([2, 70_000], size) * (rng.random(size) < filled)
    labels.flat[0] = 1
    values = measure_field(rng.uniform(*levels, (3, *size)).astype(np.float32), labels, zoom)
    assert values.shape == (np.count_nonzero(np.unique(labels)), len(histology.NAMES))
    assert np.isfinite(values).all()


def test_histology_includes_rim_of_cell_larger_than_largest_patch():
    labels = make_disc_labels(radius=290, size=600)
    edge = labels - make_disc_labels(radius=270, size=600)
    features = measure_first_cell(render_stains(0.3 + edge, 0.0 * edge), labels)
    assert features["rim_density"] > features["core_density"] + 0.3


def test_histology_returns_no_rows_for_empty_labels():
    values = measure_field(np.zeros((3, 4, 4), np.float32), np.zeros((4, 4), int))
    assert values.shape == (0, len(histology.NAMES))


@pytest.fixture
def weighted_planes():
    """Random planes, and the weights of two regions that differ in size from cell to cell."""
    rng = np.random.default_rng(1)
    planes = rng.random((4, 3, 15, 15), np.float32)
    maps = (rng.random((2, 3, 15, 15)) - [[[0.0]], [[0.5]], [[0.9]]]).clip(0).astype(np.float32)
    weights = maps[..., 1:-1, 1:-1] / maps[..., 1:-1, 1:-1].sum(axis=(2, 3), keepdims=True)
    return (
        planes,
        PatchWeights.from_maps(list(maps)),
        lambda values: np.einsum("rcyx,cyx->cr", weights, values[:, 1:-1, 1:-1]),
    )


def test_region_colour_equals_weighted_moments(weighted_planes):
    planes, patch_weights, mean = weighted_planes
    stain = StainMaps(*planes)
    expected = {}
    for name in ("density", "pink", "blue"):
        plane = getattr(stain, name).astype(float)
        expected[name] = mean(plane)
        expected[f"{name}_spread"] = np.log(np.sqrt(mean(plane**2) - mean(plane) ** 2 + 1e-4))
    expected["density"] = np.log(expected["density"] + 0.15)
    np.testing.assert_allclose(
        patch_weights.measure_colour(stain),
        np.stack([expected[name] for name in COLOUR_NAMES], axis=-1),
        atol=1e-4,
    )


@pytest.mark.parametrize("sigma", [0, 1.0])
def test_region_texture_matches_hessian_eigenvalues(weighted_planes, sigma):
    planes, patch_weights, mean = weighted_planes
    plane = ndimage.gaussian_filter(planes[0].astype(float), (0, sigma, sigma), mode="nearest")
    gradient_y, gradient_x = np.gradient(plane, axis=(1, 2))
    yy, xx = (ndimage.correlate1d(plane, [1, -2, 1], axis) for axis in (1, 2))
    xy = np.gradient(gradient_y, axis=2)
    hessian = np.moveaxis([[yy, xy], [xy, xx]], (0, 1), (-2, -1))
    weaker, stronger = np.moveaxis(np.linalg.eigvalsh(-hessian), -1, 0)
    gradient, peak = np.hypot(gradient_y, gradient_x), weaker + stronger
    slope, curvature = mean(gradient) + 1e-3, mean(abs(peak)) + 1e-3
    expected = {
        "slope": np.log(slope),
        "edginess": np.log((np.sqrt(mean(gradient**2)) + 1e-3) / slope),
        "fineness": np.log(curvature / slope),
        "sparseness": np.log((np.sqrt(mean(peak**2)) + 1e-3) / curvature),
    }
    components = {"blobs": 2 * weaker, "holes": -2 * stronger, "ridges": stronger - abs(weaker)}
    for name, component in components.items():
        expected[name] = np.sqrt((mean(component.clip(0)) + 2.5e-4) / curvature)
    np.testing.assert_allclose(
        patch_weights.measure_texture(planes[0], sigma),
        np.stack([expected[name] for name in TEXTURE_NAMES], axis=-1),
        atol=1e-3,
    )

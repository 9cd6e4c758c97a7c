import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from napari_cellclass.features import hessian as shapes
from napari_cellclass.features import patches, texture
from napari_cellclass.features.cells import Cells

SEEDS = st.integers(0, 1000)
NEIGHBOUR_FOOTPRINT = np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)


def make_zoned_patches(seed, size=12):
    """Return random patches, their zones, and the zone masks. The last zone is empty."""
    rng = np.random.default_rng(seed)
    stack = rng.normal(size=(3, size, size)).astype(np.float32)
    zone_ids = rng.choice([0, 1, 7], stack.shape)
    interior = np.pad(np.ones((size - 2, size - 2), bool), 1)
    return (
        stack,
        texture.Zones.from_ids(zone_ids, 3),
        [(zone_ids == z) & interior for z in range(3)],
    )


def get_zone_slice(values, zones, cell, zone):
    return values[..., cell, zones.bounds[cell, zone] : zones.bounds[cell, zone + 1]]


def build_reference_resampling(centre, step, size, extent):
    sigma = max(patches.ANTIALIAS_SIGMA * step, patches.MIN_ANTIALIAS_SIGMA)
    positions = centre + step * (np.arange(size) - (size - 1) / 2)
    pixels = np.arange(-100, extent + 100)
    distances = (pixels - positions[:, None]) / sigma
    weights = np.exp(-0.5 * distances**2) * (np.abs(distances) <= patches.FILTER_RADIUS)
    matrix = weights @ np.eye(extent)[pixels.clip(0, extent - 1)] / weights.sum(axis=1)[:, None]
    return matrix, (positions >= -0.5) & (positions <= extent - 0.5)


@given(SEEDS, st.integers(1, 40), st.integers(1, 40), st.integers(3, 16))
def test_resample_matches_gaussian_sampling(seed, height, width, size):
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(-50, 200, (2, height, width)).astype(np.float32)
    labels = rng.choice([3, 70_000], (height, width))
    cells = Cells.from_field(pixels, labels, "ab")
    steps = rng.uniform(0.05, 5, len(cells))
    resampled = patches.resample_patches(cells, steps, size)
    for cell, (y, x) in enumerate(cells.centroids):
        y_matrix, rows = build_reference_resampling(y, steps[cell], size, height)
        x_matrix, columns = build_reference_resampling(x, steps[cell], size, width)
        low, span = resampled.low[:, cell, None, None], resampled.span[:, cell, None, None]
        assert_allclose(
            low + span * resampled.pixels[:, cell], y_matrix @ pixels @ x_matrix.T, atol=1e-3
        )
        assert_array_equal(resampled.in_image[cell], np.outer(rows, columns))
        coverage = y_matrix @ (labels == cells.ids[cell]) @ x_matrix.T * np.outer(rows, columns)
        assert_allclose(resampled.coverage[cell], coverage, atol=1e-5)


def test_resample_does_not_alias_checkerboard():
    board = (np.indices((1, 90, 90)).sum(axis=0) % 2).astype(np.float32)
    cells = Cells.from_field(board, np.ones((90, 90), int), "a")
    assert_allclose(patches.resample_patches(cells, np.array([3.1]), 16).pixels, 0.5, atol=1e-3)


@pytest.mark.parametrize("sigma", [0.6, 2.3, 5.6])
def test_smooth_matches_scipy_gaussian_filter(sigma):
    stack, _, _ = make_zoned_patches(0, 20)
    expected = ndimage.gaussian_filter(stack, (0, sigma, sigma), mode="nearest")
    assert_allclose(texture.smooth_patches(stack, sigma), expected, atol=1e-5)


@given(SEEDS)
def test_zone_gather_and_scatter_round_trip(seed):
    stack, zones, masks = make_zoned_patches(seed)
    values = texture.gather_zone_values(stack, zones)
    for cell, zone in np.ndindex(3, 3):
        assert_array_equal(
            get_zone_slice(values, zones, cell, zone), stack[cell][masks[zone][cell]]
        )
    assert_array_equal(
        texture.scatter_zone_values(values, *zones, 12), stack * np.any(masks, axis=0)
    )


@given(SEEDS)
def test_zone_moments_and_histograms_match_reference(seed):
    stack, zones, masks = make_zoned_patches(seed)
    values = texture.gather_zone_values(stack, zones)
    moments = texture.compute_zone_moments(values, zones.bounds)
    histograms = texture.compute_zone_histograms(values % 1, values**2, zones.bounds, 4)
    for cell, zone in np.ndindex(3, 2):
        zone_values = stack[cell][masks[zone][cell]].astype(float)
        deviations = zone_values - zone_values.mean()
        expected = [
            zone_values.mean(),
            zone_values.var(),
            np.mean(deviations**4),
            np.abs(deviations).mean(),
        ]
        assert_allclose(moments[:, cell, zone], expected, rtol=1e-4, atol=1e-6)
        bin_weights = [
            np.interp(zone_values % 1, np.linspace(0, 1, 4), basis) for basis in np.eye(4)
        ]
        assert_allclose(
            histograms[cell, zone], np.mean(bin_weights * zone_values**2, axis=1), atol=1e-5
        )
    assert not moments[..., 2].any()
    assert not histograms[:, 2].any()


@given(SEEDS)
def test_shape_maps_match_hessian_eigenvalues(seed):
    stack, zones, masks = make_zoned_patches(seed)
    contrast, sigma = np.array([0.5, 1, 4], np.float32), 1.5
    jet = texture.compute_derivatives(stack, *zones)
    maps = shapes.compute_shape_maps(jet, contrast, sigma)
    assert_array_equal(get_zone_slice(jet[texture.VALUE], zones, 0, 0), stack[0][masks[0][0]])
    for cell, zone in np.ndindex(3, 2):
        patch, mask = stack[cell] / contrast[cell], masks[zone][cell]
        gradient_y, gradient_x = np.gradient(patch)
        yy, xx = (ndimage.correlate1d(patch, [1, -2, 1], axis)[mask] for axis in (0, 1))
        xy = np.gradient(gradient_y, axis=1)[mask]
        low, high = np.linalg.eigvalsh(-(sigma**2) * np.array([[yy, xy], [xy, xx]]).T).T
        expected = {
            shapes.SLOPE: sigma * np.hypot(gradient_y, gradient_x)[mask],
            shapes.LAPLACIAN: low + high,
            shapes.CURVEDNESS: np.sqrt(2 * (low**2 + high**2)),
            shapes.SHAPE: 0.5 + (low + high) / (4 * np.maximum(abs(low), abs(high))),
            shapes.PEAK: 2 * np.maximum(low, 0),
            shapes.PIT: 2 * np.maximum(-high, 0),
        }
        for row, values in expected.items():
            assert_allclose(get_zone_slice(maps[row], zones, cell, zone), values, atol=1e-4)


@given(SEEDS)
def test_neighbour_fractions_and_maxima_match_reference(seed):
    stack, zones, masks = make_zoned_patches(seed, 16)
    margins = np.array([0, 0.5, 1], np.float32)
    counts = shapes.compute_neighbour_fractions(stack, *zones, margins)
    maxima = shapes.find_highest_maxima(stack, *zones, 8)
    for cell, (patch, mask) in enumerate(zip(stack, masks[0], strict=True)):
        neighbours = np.array(
            [np.roll(patch, shift, (0, 1)) for shift in np.argwhere(NEIGHBOUR_FOOTPRINT) - 1]
        )
        for actual, sign in zip(get_zone_slice(counts, zones, cell, 0), (1, -1), strict=True):
            assert_array_equal(
                actual, (sign * (neighbours - patch) > margins[cell]).mean(axis=0)[mask]
            )
        heights = patch[mask & (patch > neighbours.max(axis=0))]
        assert_array_equal(maxima[cell], np.sort(np.r_[heights, np.zeros(8)])[::-1][:8])

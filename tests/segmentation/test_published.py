import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import color, filters, measure, morphology

from napari_cellclass.errors import CellClassError
from napari_cellclass.image import colour
from napari_cellclass.recipes import RECIPES, Recipe
from napari_cellclass.segmentation import largest, otsu_cells
from napari_cellclass.segmentation.largest import largest_cell, largest_cell_steps

TLBC = RECIPES["tlbc"]


def segment_with_otsu(pixels, recipe):
    return otsu_cells.segment_field(
        pixels, otsu_cells.estimate_parameters(pixels, recipe, None), Recipe()
    )


def draw_disc(y, x, radius):
    rows, columns = np.ogrid[:80, :100]
    return np.hypot(rows - y, columns - x) <= radius


def render_stain(dark):
    return np.where(dark[..., None], [90, 50, 140], [235, 200, 220]).astype(np.uint8)


def test_lab_matches_scikit_image():
    rgb = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    rgb[:10] //= 16
    pixels, expected = colour.to_rgb_pixels(rgb), np.moveaxis(color.rgb2lab(rgb), 2, 0)
    np.testing.assert_allclose(colour.convert_to_lab(pixels), expected, atol=1e-3)
    np.testing.assert_allclose(colour.compute_lightness(pixels), expected[0], atol=1e-3)


def test_hue_and_intensity_match_manual_calculation():
    rgb = np.array([[[90, 0, 0], [90, 90, 0], [0, 0, 90], [90, 0, 90], [40, 40, 40]]], np.uint8)
    hue, intensity = colour.compute_hue_and_intensity(colour.to_rgb_pixels(rgb))
    np.testing.assert_allclose(hue[0], [0, 60, 240, 300, 0], atol=1e-4)
    np.testing.assert_allclose(intensity[0], [30, 60, 30, 60, 40])


def test_rgb_pixels_are_equal_for_every_dtype():
    rgb = render_stain(draw_disc(30, 30, 9))
    alpha = np.dstack([rgb, np.full(rgb.shape[:2], 255, np.uint8)])
    rgb_12_bit, rgb_16_bit = (rgb * (4095 / 255)).round().astype("u2"), (rgb * 257.0).astype(">u2")
    for variant in (
        rgb / 255,
        rgb.astype("f4", order="F"),
        rgb.astype(int),
        rgb_12_bit,
        rgb_16_bit,
        alpha,
    ):
        np.testing.assert_allclose(colour.to_rgb_pixels(variant), np.moveaxis(rgb, 2, 0), atol=0.04)


@given(st.integers(0, 2**32 - 1))
def test_largest_cell_steps_match_scikit_image(seed):
    rng = np.random.default_rng(seed)
    blobs = ndimage.gaussian_filter(rng.normal(size=(40, 50)), 3) + rng.normal(0, 0.04, (40, 50))
    rgb = render_stain(blobs > np.median(blobs)) + rng.integers(0, 20, (40, 50, 3), np.uint8)
    lightness = color.rgb2lab(rgb)[..., 0]
    values, counts = np.unique(lightness, return_counts=True)
    dark = lightness <= filters.threshold_otsu(hist=(counts, values))
    opened = morphology.opening(dark, morphology.disk(1), mode="ignore")
    closed = morphology.closing(opened, morphology.disk(1), mode="ignore")
    objects = measure.label(closed, connectivity=2)
    largest = objects == max(measure.regionprops(objects), key=lambda region: region.area).label
    eroded = morphology.erosion(largest, morphology.disk(3), mode="ignore")
    cell = morphology.dilation(eroded, morphology.disk(3), mode="ignore")
    expected = lightness, dark, opened, closed, objects, largest, eroded, cell
    for actual_step, expected_step in zip(largest_cell_steps(rgb).values(), expected, strict=True):
        np.testing.assert_allclose(actual_step, expected_step, atol=1e-3)
    np.testing.assert_array_equal(largest_cell(rgb), cell, strict=True)


def test_largest_cell_treats_nan_as_background():
    rgb = render_stain(draw_disc(30, 30, 12)) / 255
    rgb[:, 60:] = np.nan
    np.testing.assert_array_equal(largest_cell(rgb)[:, 43:], False)
    assert largest_cell(rgb)[draw_disc(30, 30, 11)].all()


@pytest.mark.parametrize("shape", [(1, 1), (30, 30)])
@pytest.mark.parametrize("value", [0, 120])
def test_segmenters_return_no_cells_for_constant_image(shape, value):
    pixels = np.full((3, *shape), value, np.float32)
    assert not largest.segment_crop(pixels, TLBC).any()
    assert not largest.segment_field(
        pixels, largest.estimate_parameters(pixels, TLBC, None), Recipe()
    ).any()
    assert not otsu_cells.segment_crop(pixels[:1], TLBC).any()
    assert not segment_with_otsu(pixels[:1], TLBC).any()


def test_largest_cell_rejects_grey_image():
    with pytest.raises(CellClassError, match="colour image"):
        largest_cell(np.zeros((20, 20)))


def test_segment_field_retains_dark_objects_larger_than_smoothing_disc():
    rgb = render_stain(draw_disc(20, 20, 12) | draw_disc(50, 70, 7) | draw_disc(70, 10, 2))
    pixels = colour.to_rgb_pixels(rgb)
    labels = largest.segment_field(
        pixels, largest.estimate_parameters(pixels, TLBC, None), Recipe()
    )
    assert labels.dtype == np.int32
    assert (labels[20, 20], labels[50, 70], labels[70, 10], labels.max()) == (1, 2, 0, 2)
    np.testing.assert_array_equal(labels == 1, largest_cell(rgb))


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_otsu_level_selects_intensity_threshold(level):
    intensity_levels = sum(draw_disc(40, 50, radius) for radius in (30, 24, 18, 12))
    pixels = (100 + 7 * intensity_levels[None]).astype(np.float32)
    mask = otsu_cells.segment_crop(pixels, TLBC.with_settings(otsu_level=level))
    np.testing.assert_array_equal(mask, intensity_levels >= level)


def test_otsu_min_area_follows_median_area_or_cell_size():
    cells = draw_disc(20, 20, 15) | draw_disc(50, 70, 13)
    pixels = (cells | draw_disc(70, 10, 3) | draw_disc(5, 90, 0))[None].astype(np.float32)
    labels = segment_with_otsu(pixels, TLBC)
    np.testing.assert_array_equal(labels, measure.label(cells))
    assert segment_with_otsu(pixels, TLBC.with_settings(cell_size=8)).max() == 3
    assert not segment_with_otsu(draw_disc(5, 90, 0)[None].astype(np.float32), TLBC).any()

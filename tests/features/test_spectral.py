from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.color import rgb2lab

import napari_cellclass as cc
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.spectral import measure_spectral, spectral
from napari_cellclass.recipes import RECIPES

RECIPE = RECIPES["centroblast"].with_settings(window=16)


def compute_reference_spectral(rgb):
    red, green, blue = np.moveaxis(rgb.astype(float), 2, 0)
    chroma = np.sqrt((red - green) ** 2 + (red - blue) * (green - blue))
    cosine = np.divide(red - (green + blue) / 2, chroma, out=np.ones_like(red), where=chroma > 0)
    angle = np.degrees(np.arccos(np.clip(cosine, -1, 1)))
    hue = np.where(blue <= green, angle, 360 - angle)
    lab = np.moveaxis(rgb2lab(rgb / 255), 2, 0)
    variances, eigenvalues = [], []
    for channel in (red, green, blue, hue, (red + green + blue) / 3, *lab):
        spectrum = np.abs(np.fft.fft2(channel))
        centred = spectrum - spectrum.mean()
        values, vectors = np.linalg.eigh(centred @ centred.T)
        variances.append(vectors[:, -1].var())
        eigenvalues.append(values[-1])
    return np.array(variances + eigenvalues)


def make_noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def make_cells(rgb, labels):
    return Cells.from_field(np.moveaxis(rgb, 2, 0), labels, ["red", "green", "blue"])


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_spectral_matches_reference_for_any_shape(height, width, seed):
    rgb = make_noise((width, height), seed).transpose(1, 0, 2)
    actual = list(spectral(rgb).values())
    expected = compute_reference_spectral(rgb)
    np.testing.assert_allclose(actual[:8], expected[:8], rtol=2e-4, atol=1e-7)
    # An eigenvalue's root is in the channel's units, where float32 leaves Lab off by about 1e-4.
    np.testing.assert_allclose(np.sqrt(actual[8:]), np.sqrt(expected[8:]), rtol=1e-4, atol=5e-4)


def test_spectral_variance_is_accurate_to_eight_decimals():
    rgb = make_noise((64, 64)) // 4 + np.array([130, 70, 170], np.uint8)
    for variant in (rgb, rgb / 255, (rgb * 257.0).astype(">u2")):
        actual = list(spectral(variant).values())
        np.testing.assert_allclose(
            actual[:8], compute_reference_spectral(rgb)[:8], rtol=0, atol=1e-8
        )


def test_spectral_names_are_ordered_and_unique_ignoring_case():
    names = list(spectral(make_noise((4, 4))))
    assert [name.split("_")[0] for name in names] == ["spectral"] * 8 + ["eigenvalue"] * 8
    assert len({name.lower() for name in names}) == 16


@pytest.mark.parametrize("value", [0, 128, np.nan])
def test_spectral_is_finite_for_uniform_and_nan_pixels(value):
    assert np.isfinite(list(spectral(np.full((8, 8, 3), value)).values())).all()


def test_spectral_does_not_resample_crop_of_window_size():
    crops = [make_noise((16, 16), seed) for seed in range(130)]  # more than one batch
    corner = np.pad([[True]], (0, 15))
    cells = Cells.from_crops([np.moveaxis(crop, 2, 0) for crop in crops], [corner] * 130, "rgb")
    expected = [list(spectral(crop).values()) for crop in crops]
    np.testing.assert_allclose(measure_spectral(cells, RECIPE), expected, rtol=1e-4)


@pytest.mark.parametrize(("zoom", "origin"), [(1, (12, 7)), (2, (15, 10)), (0.25, (-11, -16))])
def test_spectral_window_is_centred_zoomed_and_mirrored(zoom, origin):
    rgb = make_noise((24, 20))
    labels = np.zeros((24, 20), int)
    labels[18:22, 13:17] = 70_000
    cells = replace(make_cells(rgb, labels), zoom=np.array([zoom], float))
    coordinates = np.mgrid[:16, :16] / zoom + np.reshape(origin, (2, 1, 1))
    planes = np.moveaxis(rgb, 2, 0).astype(float)
    window = np.dstack(
        [ndimage.map_coordinates(p, coordinates, order=1, mode="reflect") for p in planes]
    )
    np.testing.assert_allclose(
        measure_spectral(cells, RECIPE)[0], compute_reference_spectral(window), rtol=2e-4
    )


def test_spectral_returns_no_rows_for_empty_labels():
    assert measure_spectral(
        make_cells(make_noise((4, 4)), np.zeros((4, 4), int)), RECIPE
    ).shape == (0, 16)


def test_spectral_rejects_single_channel_image():
    with pytest.raises(CellClassError, match="the image has DAPI"):
        cc.measure(
            np.ones((4, 4)), np.ones((4, 4), int), features=["spectral"], channel_names=["DAPI"]
        )

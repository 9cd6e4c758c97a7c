"""The contract that every feature family must satisfy."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_cellclass as cc
from napari_cellclass.features.cells import Cells
from napari_cellclass.features.families import load_families, measure_cells
from napari_cellclass.image.stack import RGB
from napari_cellclass.recipes import FamilyName

FAMILIES = pytest.mark.parametrize("name", get_args(FamilyName))
FIELD_SIZE = 420


def make_field(seed, channel_count=3):
    """Return noise, and labels with one irregular cell of random size near the centre."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((FIELD_SIZE, FIELD_SIZE), int)
    top, left = rng.integers(150, 200, 2)
    height, width = rng.integers(1, 90, 2)
    density = np.linspace(1, rng.uniform(-1, 1), height)[:, None]  # so the centroid is off centre
    labels[top : top + height, left : left + width] = rng.random((height, width)) <= density
    return rng.uniform(0, 255, (channel_count, FIELD_SIZE, FIELD_SIZE)).astype(np.float32), labels


def measure_field(pixels, labels, recipe, zoom=1.0):
    cells = Cells.from_field(pixels, labels, RGB[: len(pixels)])
    return cells, measure_cells(replace(cells, zoom=cells.zoom * zoom), recipe)


@FAMILIES
@pytest.mark.parametrize("empty", [False, True])
def test_family_returns_finite_values_for_declared_columns(name, empty):
    recipe = cc.Recipe(features=[name])
    (family,) = load_families(recipe)
    for channel_count in [3] if family.input == "rgb" else [1, 3]:
        pixels, labels = make_field(0, channel_count)
        if empty:
            labels[:] = 0
        cells = Cells.from_field(pixels, labels, RGB[:channel_count])
        columns = family.get_column_names(cells.channels)
        values = family.measure(cells, recipe)
        assert len(set(columns)) == len(columns)
        assert values.shape == (0 if empty else 1, len(columns))
        assert np.isfinite(values).all()


@FAMILIES
@given(seed=st.integers(0, 10**6), zoom=st.floats(0.6, 3), window=st.integers(8, 120))
def test_family_ignores_pixels_beyond_read_radius(name, seed, zoom, window):
    recipe = cc.Recipe(features=[name], window=window)
    pixels, labels = make_field(seed)
    cells, expected = measure_field(pixels, labels, recipe, zoom)
    read_radius = load_families(recipe)[0].reach(cells.radius, zoom, recipe)[0]
    distance = np.abs(np.indices(labels.shape) - cells.centroids[0][:, None, None]).max(axis=0)
    pixels[:, distance > read_radius] = 1e4
    np.testing.assert_array_equal(
        measure_field(pixels, labels, recipe, zoom)[1].values, expected.values
    )


def test_measure_drops_duplicate_columns():
    pixels, labels = make_field(1)
    table = cc.measure(pixels[0], labels, features=["geometry", "shape"])
    assert table.columns.is_unique
    pd.testing.assert_frame_equal(
        table, cc.measure(pixels[0], labels, features=["shape"]), check_like=True
    )

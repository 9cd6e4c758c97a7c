"""Padding, ink and scale bars do not affect the analysis."""

import cv2
import numpy as np
import pandas as pd
import pytest
from builders import (
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    read_sample_with_labels,
    save_image,
    train_quick_model,
    train_sample_model,
)
from hypothesis import given
from hypothesis import strategies as st

import napari_cellclass as cc
from napari_cellclass.image.background import compute_tissue_mask
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.padding import find_inner_box, find_padding
from napari_cellclass.image.stack import as_stack
from napari_cellclass.pipeline.recipe_proposal import propose_recipe

FIELD = draw_field(make_mixed_grid())[0][10:] * np.uint16(4) + 400
TISSUE = read_sample_with_labels("he/follicle.tif")[0][400:656, 400:656]
margins = st.tuples(*[st.tuples(*[st.sampled_from([0, 3, 21, 150])] * 2)] * 2)


@given(margins, st.sampled_from([0, 65535]))
def test_find_padding_detects_border_of_any_width(widths, value):
    padding = find_padding(np.pad(FIELD, widths, constant_values=value)[None])
    expected = np.pad(np.zeros(FIELD.shape, bool), widths, constant_values=True)
    if expected.any():
        assert (padding == expected).all()
    else:
        assert padding is None


def test_find_padding_detects_rotated_field_and_missing_tile():
    tiled = np.tile(FIELD, (3, 3))
    rotation = cv2.getRotationMatrix2D((240, 225), 20, 1)
    rotated = cv2.warpAffine(tiled, rotation, tiled.shape[::-1], flags=cv2.INTER_NEAREST)
    stitched = tiled.copy()
    stitched[:150, 320:] = 0
    for image in (rotated, stitched):
        padding = find_padding(image[None])
        assert (padding == (image == 0)).mean() > 0.999
        inner = image[find_inner_box(padding).slices]
        assert inner.all() and inner.size > tiled.size / 2


@pytest.mark.parametrize("level", [9, 10, 11, 30])
def test_find_padding_ignores_clipped_background(level):
    pixels = draw_field(make_uniform_grid("large"))[0]
    large = cv2.resize(pixels, None, fx=5, fy=5, interpolation=cv2.INTER_LINEAR)
    assert all(find_padding(image.clip(level)[None]) is None for image in (pixels, large))


@pytest.mark.parametrize(("recipe", "value"), [("cells", 0), ("he", 0), ("he", 255)])
def test_batch_results_are_invariant_to_padding(tmp_path, recipe, value):
    is_tissue = recipe == "he"
    image = (TISSUE * 0.8).astype(np.uint8) if is_tissue else draw_field(make_mixed_grid())[0][12:]
    widths = [(301, 20), (7, 300)]
    if is_tissue:
        widths.append((0, 0))
    padded = np.pad(image, widths, constant_values=value)
    assert propose_recipe(as_stack(padded).planes[0]) == recipe
    save_image(tmp_path / "in/a.png", image)
    save_image(tmp_path / "in/b.png", padded)
    model = train_sample_model("he") if is_tissue else train_quick_model()
    run = cc.run_batch("predict", tmp_path / "in", tmp_path / "out", model=model, pixel_size=0.25)
    (_, unpadded_cells), (_, padded_cells) = pd.read_csv(tmp_path / "out/cells.csv").groupby(
        "image"
    )
    assert len(unpadded_cells) > 10 and unpadded_cells["on_border"].any()
    np.testing.assert_allclose(
        padded_cells[["y", "x"]] - [301, 7], unpadded_cells[["y", "x"]], atol=2e-3
    )
    for column in ("class", "on_border", "confidence"):
        assert padded_cells[column].tolist() == unpadded_cells[column].tolist()
    assert (run.specimens.filter(like="per_mm2").nunique() == 1).all()


@pytest.mark.parametrize("ink", [(30, 32, 36), (20, 120, 80), (25, 70, 190), (90, 90, 95)])
def test_tissue_mask_excludes_ink(ink):
    assert not compute_tissue_mask(np.float32(ink).reshape(3, 1, 1)).item()


@pytest.mark.parametrize("cell_count", [1, 3])
def test_stained_channel_is_detected_in_sparse_field(cell_count):
    image = np.random.default_rng(0).normal(12, 3, (900, 1200, 3)).clip(0).astype(np.uint8)
    for index in range(cell_count):
        cv2.circle(image, (200 + 300 * index, 400), 20, (20, 160, 14), -1)
    image[860:866, 1000:1150] = 255
    plane = as_stack(image).planes[0]
    assert ChannelSelector(plane).select_stained_index() == 1 and propose_recipe(plane) == "hep2"

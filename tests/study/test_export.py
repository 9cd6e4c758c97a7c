"""Exports into a directory that has results already."""

import numpy as np
import pandas as pd
import pytest
from builders import (
    QUICK_ANA_RECIPE,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    save_image,
    train_quick_model,
)
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.study.cell_source import find_store


def test_export_after_save_and_reopen_removes_cleared_annotation(model_viewer, tmp_path):
    image = model_viewer.add_image(draw_field(make_mixed_grid())[0], name="a")
    layers.predict(model_viewer, train_quick_model(), image)
    layers.teach_at(model_viewer, (20, 20), "debris")
    layers.save_study(model_viewer, tmp_path / "study")
    layers.export(model_viewer, tmp_path / "out")
    viewer = ViewerModel()
    layers.open_study(viewer, tmp_path / "study")
    layers.teach_at(viewer, (20, 20), None)
    layers.export(viewer, tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out" / "cells.csv")["class"]) == {"large", "small"}


def test_export_keeps_negative_control_of_later_run(model_viewer, tmp_path):
    for name, brightness in (("well", 150), ("first", 4), ("second", 8)):
        pixels, labels = draw_field(make_uniform_grid("large"), brightness=brightness)
        save_image(tmp_path / "in" / f"{name}.png", pixels)
        save_image(tmp_path / "in" / f"{name}_masks.tif", labels)
    paths = tmp_path / "in", tmp_path / "out"
    options = {"model": train_quick_model(QUICK_ANA_RECIPE), "masks": "_masks"}
    cc.run_batch("predict", *paths, negative_control="first", **options)
    layers.open_study(model_viewer, tmp_path / "out")
    expected = cc.run_batch("predict", *paths, negative_control="second", **options).specimens
    actual = layers.export(model_viewer, tmp_path / "out").specimens
    pd.testing.assert_series_equal(actual["times_control"], expected["times_control"])


@pytest.mark.usefixtures("small_limits")
def test_rescaled_slide_layer_uses_cell_store_of_its_export(model_viewer, tmp_path):
    path = save_image(tmp_path / "a.tif", draw_field(make_mixed_grid(0, (8, 8)))[0], tile=(64, 64))
    (image,) = layers.open_image(model_viewer, path)
    image.units, image.scale = ("um", "um"), (0.5, 0.5)
    layers.use_model(model_viewer, train_quick_model())
    layers.visible_region(model_viewer, image)
    layers.export(model_viewer, tmp_path / "out")
    study = layers.workspace(model_viewer).study
    assert find_store(study.state, study.shown, study.model) is not None


@pytest.mark.usefixtures("small_limits")
def test_slide_with_background_at_its_centre_is_proposed_he(model_viewer):
    pixels = np.full((1200, 1200, 3), 242, np.uint8)
    pixels[:500, :500] = (
        np.random.default_rng(0).normal((190, 120, 180), 20, (500, 500, 3)).clip(0, 255)
    )
    assert layers.pick_image(model_viewer, model_viewer.add_image(pixels)) == "he"

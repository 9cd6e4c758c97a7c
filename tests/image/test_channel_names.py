"""Channel names are stable across images and contain no part of a file name."""

import numpy as np
import pandas as pd
import pytest
from builders import QUICK_RECIPE, draw_field, make_uniform_grid, save_image

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.stack import as_stack
from napari_cellclass.layers.conversion import build_stack

PIXELS, LABELS = draw_field(make_uniform_grid("large"))
DEFAULT_NAMES = ["channel1", "channel2"]


def write_ome_tiff(path, names, planes=None):
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    pixels = np.stack(planes or [PIXELS] * len(names))
    return save_image(path, pixels, photometric="minisblack", metadata=metadata)


@pytest.mark.parametrize(
    ("metadata_names", "expected"),
    [
        (["DAPI"], ["DAPI"]),
        (["Doe"], ["grey"]),
        (["DAPI", "Blank", "blank", "Blank"], ["DAPI", "Blank", "blank_2", "Blank_3"]),
        (["a", "a", "a_2"], ["a", "a_3", "a_2"]),
        (["DAPI", ""], ["DAPI", "channel2"]),
        (["405", "488"], ["405", "488"]),
        (["Cycle 1 CD3", "Cycle 1 CD8"], ["Cycle 1 CD3", "Cycle 1 CD8"]),
        (["Channel:0:0", "Channel:0:1"], DEFAULT_NAMES),
        (["Doe_DAPI", "Doe_GFP"], ["DAPI", "GFP"]),
        (["Roe 7 DAPI.tif", "Roe 7 GFP.tif"], ["DAPI", "GFP"]),
    ],
)
def test_read_image_cleans_channel_names_from_metadata(tmp_path, metadata_names, expected):
    assert (
        list(
            cc.read_image(write_ome_tiff(tmp_path / "Doe.ome.tif", metadata_names))
            .planes[0]
            .channels
        )
        == expected
    )


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        (["c:1/2 z:1/5 - Doe.lif - Series001", "c:2/2 z:1/5 - Doe.lif - Series001"], DEFAULT_NAMES),
        (["C1-Doe.tif", "C2-Doe.tif"], ["C1", "C2"]),
        (["Doe_A01_w1", "Doe_A01_w2"], ["w1", "w2"]),
        (["Doe DAPI\nnotes", "Doe CD3\nmore"], ["DAPI", "CD3"]),
        (["IMG_0041", "IMG_0042"], DEFAULT_NAMES),
        (["Doe.tif", "Doe.tif"], DEFAULT_NAMES),
        (["Alexa 488", "Alexa 594"], ["Alexa 488", "Alexa 594"]),
        (["Hoechst 33342", "Ki-67"], ["Hoechst 33342", "Ki-67"]),
    ],
)
def test_channel_names_are_derived_from_slice_and_layer_titles(
    model_viewer, tmp_path, titles, expected
):
    metadata = {"axes": "ZCYX", "Labels": titles * 2}
    path = save_image(
        tmp_path / "a.tif", np.tile(PIXELS, (2, 2, 1, 1)), imagej=True, metadata=metadata
    )
    joined = build_stack([model_viewer.add_image(PIXELS, name=title) for title in titles])
    assert (
        list(cc.read_image(path).planes[0].channels) == list(joined.planes[0].channels) == expected
    )


def test_predict_matches_reordered_channels_with_duplicate_names(tmp_path):
    planes = {"a": PIXELS * (LABELS % 2 == 1), "b": PIXELS * (LABELS % 2 == 0), "none": PIXELS // 9}
    first, second = (
        write_ome_tiff(tmp_path / f"{order[0]}1.ome.tif", order, [planes[name] for name in order])
        for order in (["a", "b", "none", "none"], ["b", "none", "a", "none"])
    )
    mask = save_image(tmp_path / "mask.tif", LABELS)
    expected_classes = ["odd", "even"] * 8
    rows = {
        "image": str(first),
        "mask": str(mask),
        "label": range(1, 17),
        "class": expected_classes,
    }
    model = cc.train(pd.DataFrame(rows), "cells", features=["intensity"])
    assert model.predict(cc.read_image(second), LABELS)["class"].tolist() == expected_classes


def test_model_trained_on_joined_layers_predicts_another_well(model_viewer):
    def add_well(name):
        planes = {"DAPI": PIXELS, "GFP": PIXELS * (LABELS % 2 == 1)}
        images = [model_viewer.add_image(p, name=f"{name}_{dye}") for dye, p in planes.items()]
        return images, model_viewer.add_labels(LABELS)

    images, cells = add_well("plate7_A01")
    layers.use_cells(
        model_viewer, images, cells, QUICK_RECIPE.with_settings(features=["intensity"])
    )
    layers.teach(cells, {label: "ba"[label % 2] for label in range(1, 9)})
    model = layers.train(model_viewer)
    images, cells = add_well("plate8_B02")
    layers.predict(model_viewer, model, images, cells)
    assert cells.features["class"][1:].tolist() == ["a", "b"] * 8


def test_rgb_channels_are_found_by_name():
    stack = as_stack(np.zeros((3, 9, 9)), channels=["Blue", "Green", "Red"])
    assert ChannelSelector(stack.planes[0]).get_rgb_indices() == (2, 1, 0)


def test_single_named_channel_is_found_as_grey():
    assert ChannelSelector(as_stack(PIXELS, channels=["DAPI"]).planes[0]).get_index("grey") == 0

"""Labels from other tools: any background value is accepted, and misalignment is rejected."""

import numpy as np
import pytest
from builders import QUICK_RECIPE, draw_field, make_mixed_grid

import napari_cellclass as cc
from napari_cellclass import CellClassError, layers

PIXELS, LABELS = draw_field(make_mixed_grid())
AREAS = np.bincount(LABELS.ravel())[1:].tolist()
MASKS = {
    "ilastik": np.where(LABELS, 2, 1),
    "ilastik, cells first": np.where(LABELS, 1, 2),
    "inverted": np.where(LABELS, 0, 255),
    "ids from 2": LABELS + 1,
    "highest value": np.where(LABELS, LABELS, 65535),
    "ids from 0": np.where(LABELS, LABELS - 1, 65535),
}


@pytest.mark.parametrize("name", MASKS)
def test_measure_ignores_nonzero_background(name, model_viewer):
    assert sorted(cc.measure(PIXELS, MASKS[name], QUICK_RECIPE)["area"]) == sorted(AREAS)
    image = model_viewer.add_image(PIXELS)
    labels_layer = model_viewer.add_labels(MASKS[name])
    layers.use_cells(model_viewer, image, labels_layer, QUICK_RECIPE)
    assert len(layers.workspace(model_viewer).view.image.cells) == len(AREAS)


def test_measure_returns_no_cells_for_constant_mask():
    assert cc.measure(PIXELS, np.ones_like(LABELS), QUICK_RECIPE).empty


def test_measure_preserves_confluent_cells():
    confluent = np.full(LABELS.shape, 255)
    confluent[40::40] = confluent[:, 40::40] = 0
    assert len(cc.measure(PIXELS, confluent, QUICK_RECIPE)) == 16


def test_measure_preserves_cell_that_fills_its_crop():
    mask_with_hole = np.ones((40, 40), int)
    mask_with_hole[5, 5] = 0
    assert cc.measure(PIXELS[:40, :40], mask_with_hole, QUICK_RECIPE, crops=True)[
        "area"
    ].tolist() == [1599]


@pytest.mark.parametrize(
    ("image_transform", "labels_transform"),
    [
        ({}, {"translate": (0, 20)}),
        ({"translate": (20, 0)}, {}),
        ({}, {"scale": (2, 2)}),
        ({"scale": (0.5, 0.5)}, {"scale": (0.25, 0.25)}),
        ({}, {"affine": [[0, 1, 0], [1, 0, 0], [0, 0, 1]]}),
    ],
)
def test_measure_rejects_misaligned_labels(model_viewer, image_transform, labels_transform):
    image = model_viewer.add_image(PIXELS, **image_transform)
    with pytest.raises(CellClassError, match="shifted, scaled or turned"):
        layers.measure(
            model_viewer, image, model_viewer.add_labels(LABELS, **labels_transform), QUICK_RECIPE
        )


def test_measure_uses_image_scale_for_unscaled_labels(model_viewer):
    image = model_viewer.add_image(PIXELS, scale=(2, 2))
    labels_layer = model_viewer.add_labels(LABELS)
    layers.measure(model_viewer, image, labels_layer, QUICK_RECIPE)
    assert labels_layer.features["area"][1:].tolist() == [4 * area for area in AREAS]

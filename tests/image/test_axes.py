"""Axis names and spacings are preserved through reading, saving and export."""

import json

import numpy as np
import pytest
import tifffile
from builders import QUICK_RECIPE, draw_field, make_uniform_grid, save_image, train_quick_model
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.image.stack import as_stack
from napari_cellclass.io.image_reader import is_plugin_label_file

PIXELS, LABELS = draw_field(make_uniform_grid("large"))
SERIES = np.broadcast_to(PIXELS, (2, 3, 2, 160, 160))
AXES = (("T", 2, None), ("Z", 3, 2.0), ("Y", 160, 0.5), ("X", 160, 0.25))
WRITE_OPTIONS = {
    "a.ome.tif": {
        "metadata": {
            "axes": "TZCYX",
            "PhysicalSizeZ": 2,
            "PhysicalSizeY": 0.5,
            "PhysicalSizeX": 0.25,
        }
    },
    "a.tif": {
        "imagej": True,
        "resolution": (4, 2),
        "metadata": {"axes": "TZCYX", "spacing": 2, "unit": "um"},
    },
}


@pytest.mark.parametrize("name", WRITE_OPTIONS)
def test_read_image_returns_axes_from_metadata(tmp_path, name):
    tifffile.imwrite(tmp_path / name, SERIES, **WRITE_OPTIONS[name])
    assert cc.read_image(tmp_path / name).axes == AXES


def test_saved_study_preserves_layer_axes(model_viewer, tmp_path):
    layer_options = {
        "scale": (1, 2, 0.5, 0.25),
        "units": ("s", "um", "um", "um"),
        "axis_labels": tuple("tzyx"),
    }
    layers.segment(
        model_viewer, model_viewer.add_image(SERIES[:, :, 0], **layer_options), QUICK_RECIPE
    )
    layers.teach_image(model_viewer, "a")
    layers.save_study(model_viewer, tmp_path / "study")
    for study in (
        layers.workspace(model_viewer).study,
        layers.open_study(ViewerModel(), tmp_path / "study"),
    ):
        assert study.shown.stack.axes == AXES


def test_as_stack_marks_unnamed_axes_as_unknown():
    assert as_stack(np.zeros((5, 20, 30))).axes == (
        ("Q", 5, None),
        ("Y", 20, None),
        ("X", 30, None),
    )


def test_measure_scales_area_by_anisotropic_pixel_size(tmp_path):
    sizes = {"PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata=sizes)
    table = cc.measure(cc.read_image(tmp_path / "a.ome.tif"), LABELS, features=["shape"])
    np.testing.assert_allclose(table["area"], np.bincount(LABELS.ravel())[1:] / 8)


@pytest.mark.parametrize("axes", ["T", "Z", "TZ", "ZT"])
@pytest.mark.parametrize("tiled", [False, True])
def test_exported_labels_and_geojson_distinguish_z_from_time(tmp_path, request, axes, tiled):
    if tiled:
        request.getfixturevalue("small_limits")
    pixels = np.pad(PIXELS, (0, 160 if tiled else 0), mode="reflect")
    shape = (2, 3)[: len(axes)]
    metadata = {"axes": f"{axes}YX", "PhysicalSizeX": 0.5, "PhysicalSizeZ": 2}
    path = save_image(tmp_path / "a.ome.tif", np.tile(pixels, (*shape, 1, 1)), metadata=metadata)
    cc.run_batch("predict", path, tmp_path / "out", model=train_quick_model(), stack="planes")
    labels_path = tmp_path / "out" / "labels" / "a.ome.tif"
    assert cc.read_image(labels_path).axes == cc.read_image(path).axes and is_plugin_label_file(
        labels_path
    )
    features = json.loads((tmp_path / "out/geojson/a.ome.geojson").read_text())["features"]
    positions = [feature["geometry"].get("plane", {"z": 0, "t": 0}) for feature in features]
    actual = {tuple(position[axis] for axis in axes.lower()) for position in positions}
    assert actual == set(np.ndindex(shape))
    assert not any(
        position[axis] for position in positions for axis in set("tz") - set(axes.lower())
    )


@pytest.mark.parametrize(
    ("axis_labels", "expected_axes"), [("a", "Q"), ("az", "QZ"), ("ta", "TQ"), ("ab", "Q")]
)
def test_saved_study_does_not_convert_unknown_axes_to_time(
    model_viewer, tmp_path, axis_labels, expected_axes
):
    pixels = np.tile(PIXELS, (*(2, 5)[-len(axis_labels) :], 1, 1))
    image = model_viewer.add_image(pixels, axis_labels=(*axis_labels, "y", "x"))
    segmented = layers.segment(model_viewer, image, QUICK_RECIPE).data
    layers.teach_image(model_viewer, "a")
    layers.save_study(model_viewer, tmp_path / "study")
    reopened = layers.open_study(ViewerModel(), tmp_path / "study").shown
    assert "".join(axis.name for axis in reopened.stack.leading_axes) == expected_axes
    np.testing.assert_array_equal(reopened.cells.labels.ravel() > 0, segmented.ravel() > 0)

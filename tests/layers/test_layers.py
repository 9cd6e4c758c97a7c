"""The `layers` API on a headless viewer."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tifffile
from scenes import (
    FAST_RECIPE,
    add_discs,
    compute_centroid,
    get_displayed_classes,
    get_first_classes,
    make_discs,
)
from skimage.measure import regionprops_table

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.study.status_text import describe_image


def annotate_and_train(viewer, image, cells, classes):
    layers.teach(cells, get_first_classes(classes))
    return layers.train(viewer, image, cells, recipe=FAST_RECIPE)


def test_segment_measure_train_predict_end_to_end(model_viewer):
    pixels, true_labels, classes = make_discs()
    image = model_viewer.add_image(pixels)
    cells = layers.segment(model_viewer, image, recipe="cells")
    np.testing.assert_array_equal(cells.data, cc.segment(pixels, "cells"))
    expected_classes = {
        cells.data[tuple(compute_centroid(true_labels, cell).astype(int))]: name
        for cell, name in classes.items()
    }
    layers.measure(model_viewer, image, cells, features=["shape", "intensity"])
    expected = regionprops_table(cells.data, pixels, ["area", "intensity_mean"])
    np.testing.assert_allclose(cells.features["intensity_mean"][1:], expected["intensity_mean"])
    class_layer = layers.predict(
        model_viewer, annotate_and_train(model_viewer, image, cells, expected_classes), image, cells
    )
    assert get_displayed_classes(class_layer, true_labels) == classes
    assert cells.features["class"][1:].to_dict() == expected_classes
    np.testing.assert_array_equal(cells.features["area"][1:], expected["area"])
    np.testing.assert_allclose(cells.features[["p_bright", "p_dim"]][1:].sum(axis=1), 1)
    assert cells.features["source"].value_counts().to_dict() == {"predicted": 10, "taught": 6}


def test_segment_flags_cells_on_image_border(model_viewer):
    cells = layers.segment(model_viewer, model_viewer.add_image(make_discs()[0][:, :114]))
    assert set(cells.features.query("on_border")["label"]) == set(cells.data[:, -1]) - {0}
    assert cells.features["on_border"].sum() == 4


def test_layers_api_does_not_import_qt():
    code = """if True:
        import sys
        from napari_cellclass import layers
        [getattr(layers, name) for name in layers.__all__]
        assert not [name for name in sys.modules if name.endswith("QtWidgets")]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_predict_aligns_sparse_labels_with_shuffled_table(model_viewer):
    ids = [3, 7, 70_000, 12, 40, 41, 5, 900]
    image, cells, classes = add_discs(model_viewer, ids)
    before = cells.data.copy()
    cells.features = pd.DataFrame({"label": [7, 0, 70_000, 3], "note": ["b", "none", "c", "a"]})
    class_layer = layers.predict(
        model_viewer, annotate_and_train(model_viewer, image, cells, classes), image, cells
    )
    np.testing.assert_array_equal(cells.data, before)
    assert get_displayed_classes(class_layer, before) == classes
    table = cells.features
    assert table.loc[ids, "class"].tolist() == list(classes.values())
    assert table.loc[[3, 7, 70_000], "note"].tolist() == ["a", "b", "c"]
    assert (table["label"] == table.index).all() and (table["index"] == table.index).all()
    assert (
        "class: dim"
        in cells.get_status(compute_centroid(before, 70_000), world=True)["coordinates"]
    )


def test_64_bit_labels_use_derived_layer_and_persist_in_export(model_viewer, tmp_path):
    ids = [2**33 + 5 * index for index in range(9)]
    image, source, classes = add_discs(model_viewer, ids)
    layers.predict(
        model_viewer, annotate_and_train(model_viewer, image, source, classes), image, source
    )
    derived = layers.use_cells(model_viewer, image, source)
    assert derived is not source and derived.data.max() == 9
    assert dict(derived.features[["source_label", "class"]][1:].to_numpy()) == classes
    layers.export(model_viewer, tmp_path)
    assert dict(pd.read_csv(tmp_path / "cells.csv")[["label", "class"]].to_numpy()) == classes


def test_labels_repeated_across_frames_are_distinct_cells(model_viewer):
    frames = [make_discs(range(1, 5), seed=seed) for seed in range(3)]
    image = model_viewer.add_image(np.stack([frame[0] for frame in frames]))
    source = model_viewer.add_labels(np.stack([frame[1] for frame in frames]))
    table = layers.measure(model_viewer, image, source, features=["intensity"])[1:]
    assert table[["plane", "source_label"]].to_numpy().tolist() == [
        [plane, label] for plane in range(3) for label in range(1, 5)
    ]
    assert table["intensity_mean"].iloc[-1] == pytest.approx(frames[2][0][frames[2][1] == 4].mean())
    with pytest.raises(cc.CellClassError, match="which plane"):
        layers.teach(source, {1: "dim"})
    layers.teach(source, {1: "dim"}, plane=2)
    assert layers.workspace(model_viewer).view.labels_layer.features[
        "class"
    ].dropna().to_dict() == {9: "dim"}


def test_measure_labels_connected_components_of_binary_image_layer(model_viewer):
    pixels, true_labels, _ = make_discs(range(1, 6))
    image = model_viewer.add_image(pixels[None])
    mask = model_viewer.add_image((true_labels > 0).astype(np.uint16) * 255)
    table = layers.measure(model_viewer, image, mask, features=["shape"])
    assert sorted(table["area"][1:]) == sorted(np.bincount(true_labels.ravel())[1:])


@pytest.mark.parametrize(("units", "unit"), [("um", "um"), (None, "scaled px")])
def test_output_layers_inherit_image_transform_and_units(model_viewer, units, unit):
    transform = {"scale": (0.5, 0.5), "translate": (30, -4), "rotate": 20, "units": units}
    image, cells, classes = add_discs(model_viewer, axis_labels=("row", "column"), **transform)
    cells.data[:10, :10] = 99
    table = layers.measure(model_viewer, image, cells, features=["shape"])
    assert (table["area"][99], table["unit"][99]) == (25, unit)
    class_layer = layers.predict(
        model_viewer, annotate_and_train(model_viewer, image, cells, classes), image, cells
    )
    for layer in (
        class_layer,
        layers.segment(model_viewer, image),
        layers.normalise(model_viewer, image),
    ):
        np.testing.assert_allclose(layer.data_to_world((7, 9)), image.data_to_world((7, 9)))
        assert (layer.units, layer.axis_labels) == (image.units, image.axis_labels)


@pytest.mark.parametrize(
    "wrap", [lambda array: da.from_array(array, 50), lambda array: [array, array[::2, ::2]]]
)
def test_lazy_and_multiscale_layers_are_analysed_at_full_resolution(model_viewer, wrap):
    pixels, true_labels, _ = make_discs()
    image = model_viewer.add_image(wrap(pixels))
    cells = model_viewer.add_labels(wrap(true_labels))
    table = layers.measure(model_viewer, image, cells, recipe=FAST_RECIPE)
    np.testing.assert_array_equal(table["area"][1:], np.bincount(true_labels.ravel())[1:])
    np.testing.assert_array_equal(layers.segment(model_viewer, image).data, cc.segment(pixels))


@pytest.mark.parametrize("axis", [0, -1])
def test_four_channel_file_is_measured_as_one_image(model_viewer, tmp_path, axis):
    pixels, _, _ = make_discs()
    channels = np.stack([pixels.astype(np.uint16) * gain for gain in (10, 20, 30, 40)], axis)
    tifffile.imwrite(tmp_path / "four.tif", channels, photometric="rgb" if axis else "minisblack")
    (image,) = model_viewer.open(tmp_path / "four.tif", plugin="napari")
    cells = layers.segment(model_viewer, image, "cells")
    table = layers.measure(model_viewer, image, cells, features=["intensity"])[1:]
    assert cells.data.shape == pixels.shape and len(table) == 16
    np.testing.assert_allclose(
        table["intensity_mean_channel4"], 4 * table["intensity_mean_channel1"]
    )


def test_measure_accepts_one_layer_per_channel(model_viewer):
    pixels, true_labels, _ = make_discs()
    marker = model_viewer.add_image(np.where(true_labels == 2, 200, 0).astype(np.uint8), name="CD3")
    channels = [marker, model_viewer.add_image(pixels, name="DAPI")]
    table = layers.measure(
        model_viewer, channels, layers.segment(model_viewer, channels), features=["intensity"]
    )
    assert len(table) == 17 and (table["intensity_max_CD3"] > 0).sum() == 1


def test_measure_uses_and_reports_pixel_size_from_metadata(model_viewer, tmp_path):
    pixels, true_labels, _ = make_discs()
    tifffile.imwrite(
        tmp_path / "a.ome.tif", pixels, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    )
    (image,) = model_viewer.open(tmp_path / "a.ome.tif", plugin="napari")
    table = layers.measure(
        model_viewer, image, model_viewer.add_labels(true_labels), features=["shape"]
    )
    assert table["area"][1] == (true_labels == 1).sum() / 4
    state = layers.workspace(model_viewer).state
    assert "0.5 µm per pixel (OME metadata)" in describe_image(state, state.current_image)


def test_segment_reuses_layer_unless_renamed_or_edited(model_viewer):
    image = model_viewer.add_image(make_discs()[0], name="a")
    cells = layers.segment(model_viewer, image)
    assert layers.segment(model_viewer, image) is cells
    model_viewer.layers.remove(cells)
    renamed = layers.segment(model_viewer, image)
    renamed.name = "mine"
    painted = layers.segment(model_viewer, image)
    painted.paint((2, 2), 77)
    resegmented = layers.segment(model_viewer, image)
    assert [layer.name for layer in model_viewer.layers] == [
        "a",
        "mine",
        "a mended cells",
        "a cells",
    ]
    assert painted.data[2, 2] == 77 and resegmented.data[2, 2] == 0


def test_predict_error_names_missing_channel(model_viewer):
    pixels, true_labels, classes = make_discs()
    channels = [
        model_viewer.add_image(pixels // 2, name="CD3"),
        model_viewer.add_image(pixels, name="DAPI"),
    ]
    cells = model_viewer.add_labels(true_labels)
    model = annotate_and_train(model_viewer, channels, cells, classes)
    with pytest.raises(cc.CellClassError, match="CD3"):
        layers.predict(model_viewer, model, channels[1], cells)


def test_export_matches_displayed_classes_of_second_image(model_viewer, tmp_path):
    model = annotate_and_train(model_viewer, *add_discs(model_viewer, name="a"))
    image, cells, classes = add_discs(model_viewer, range(20, 29), seed=1, name="b")
    layers.teach(cells, {20: "bright"})  # an annotation overrides the prediction, even if wrong
    class_layer = layers.predict(model_viewer, model, image, cells)
    assert get_displayed_classes(class_layer, cells.data) == classes | {20: "bright"}
    layers.export(model_viewer, tmp_path)
    written = pd.read_csv(tmp_path / "cells.csv").query("image == 'b'").set_index("label")
    assert written["class"].to_dict() == get_displayed_classes(class_layer, cells.data)
    assert written["source"].tolist() == ["taught"] + 8 * ["predicted"]
    np.testing.assert_allclose(written["confidence"], cells.features["confidence"][20:], atol=1e-4)


def test_train_from_column_ignores_predictions(model_viewer):
    image, cells, classes = add_discs(model_viewer)
    cells.features = pd.DataFrame(
        {
            "label": list(get_first_classes(classes)),
            "kind": list(get_first_classes(classes).values()),
        }
    )
    model = layers.train(model_viewer, image, cells, FAST_RECIPE, column="kind", classifier="qda")
    layers.predict(model_viewer, model, image, cells)
    retrained = layers.train(model_viewer, image, cells, column="class")
    assert [class_description.cells for class_description in retrained.description.classes] == [
        3,
        3,
    ]


def test_invalid_input_raises_specific_error_and_preserves_recipe(model_viewer):
    image, cells, _ = add_discs(model_viewer)
    with pytest.raises(cc.CellClassError, match="no cell 99"):
        layers.teach(cells, {99: "dim"})
    with pytest.raises(cc.CellClassError, match=r"\(5, 5\)"):
        layers.measure(model_viewer, image, model_viewer.add_labels(np.ones((5, 5), int)))
    layers.teach(cells, {1: "dim"})
    with pytest.raises(cc.CellClassError, match="two classes"):
        layers.train(model_viewer, image, cells, FAST_RECIPE)
    with pytest.raises(cc.CellClassError, match="colour image"):
        layers.segment(model_viewer, image, "he")
    assert layers.workspace(model_viewer).study.recipe == FAST_RECIPE


def test_predict_returns_lazy_tiled_layer_for_large_image(model_viewer):
    model = annotate_and_train(model_viewer, *add_discs(model_viewer))
    patch, true_labels, classes = make_discs(seed=3)
    pixels = da.from_array(
        np.tile(np.pad(patch, (0, 384), "constant", constant_values=10), (9, 8)), 1024
    )
    image = model_viewer.add_image([pixels, pixels[::8, ::8]], name="slide")
    class_layer = layers.predict(model_viewer, model, image)
    assert isinstance(class_layer.data[0], da.Array) and class_layer.data[0].shape == pixels.shape
    assert (
        class_layer.features.set_index("class")["cells"][["dim", "bright"]].tolist() == [8 * 72] * 2
    )
    class_ids = np.asarray(class_layer.data[0][4096:4224, 2048:2176])
    assert (
        class_layer.features["class"][
            class_ids[tuple(compute_centroid(true_labels, 2).astype(int))]
        ]
        == classes[2]
    )

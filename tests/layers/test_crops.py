"""A data set of crops of unequal sizes, as one layer."""

import inspect

import numpy as np
import pandas as pd
import pytest
from builders import draw_field, save_image
from napari.layers import Labels

import napari_cellclass as cc
from napari_cellclass import layers


@pytest.fixture
def table_path(tmp_path):
    """28 crops of two classes and four specimens, in seven sizes, with masks and intensities."""
    rows = []
    for index in range(28):
        kind = ["large", "small"][index % 2]
        pixels, labels = draw_field([[kind]], index)
        margin = index % 7
        name = f"{index:02}.png"
        save_image(tmp_path / name, pixels[margin:, : 40 - margin // 2])
        save_image(tmp_path / "masks" / name, labels[margin:, : 40 - margin // 2].astype(np.uint8))
        intensity = "intermediate" if index % 3 else "positive"
        rows.append([name, f"masks/{name}", kind, f"s{index % 4}", intensity])
    columns = ["image", "mask", "class", "specimen", "intensity"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "cells.csv", index=False)
    return tmp_path / "cells.csv"


def read_crops(table_path):
    return [np.asarray(cc.read_image(path)) for path in sorted(table_path.parent.glob("*.png"))]


def test_padding_changes_no_feature(model_viewer, table_path):
    crops = layers.open_crops(model_viewer, table_path)
    cells = layers.otsu(model_viewer, crops, 2).cells
    actual = layers.measure(model_viewer, crops, cells)[1:]
    expected = pd.concat(
        cc.measure(crop, None, "tlbc", crops=True, otsu_level=2) for crop in read_crops(table_path)
    )
    columns = list(expected.filter(like="tlbc_"))
    np.testing.assert_allclose(actual[columns], expected[columns])
    assert actual["positive"].tolist() == [index % 3 == 0 for index in range(28)]
    assert actual["true_class"].tolist() == ["large", "small"] * 14
    assert list(actual)[2:15] == [*columns, "positive"]


def test_preview_shows_crop_in_view_until_another_is_shown(model_viewer, table_path):
    crops = layers.open_crops(model_viewer, table_path)
    model_viewer.dims.set_current_step(0, 5)
    preview = layers.preview_step(model_viewer, crops, "mask", otsu_level=3)
    normalised = cc.normalise(read_crops(table_path)[5])
    expected = normalised > cc.otsu_levels(normalised)[2]
    layer = model_viewer.layers["crops mask preview"]
    np.testing.assert_array_equal(layer.data[:35, :38], expected)
    np.testing.assert_allclose(preview.tlbc_histogram, cc.tlbc(normalised, expected))
    model_viewer.dims.set_current_step(0, 6)
    assert not layer.visible


def test_segment_crops_follows_settings_but_keeps_edits(model_viewer, table_path):
    crops = layers.open_crops(model_viewer, table_path)
    area = np.count_nonzero(layers.segment_crops(model_viewer, crops).data)
    layers.tune(model_viewer, crops, otsu_level=3)
    cells = layers.segment_crops(model_viewer, crops)
    assert np.count_nonzero(cells.data) < area
    cells.data[0, 20, :20] = 1
    expected = cells.data.copy()
    layers.tune(model_viewer, crops, otsu_level=1)
    np.testing.assert_array_equal(layers.segment_crops(model_viewer, crops).data, expected)


def test_interfaces_agree_on_reproduction(model_viewer, table_path, cellclass):
    expected = cc.reproduce(table_path)
    crops = layers.open_crops(model_viewer, table_path)
    actual = layers.reproduce_paper(model_viewer, crops)
    assert "Published: 86.0%" in cellclass(f"reproduce tlbc {table_path} -o out")
    assert list(expected.tables) == ["levels", "tau", "confusion"]
    for name, table in expected.tables.items():
        pd.testing.assert_frame_equal(actual.tables[name], table)
        pd.testing.assert_frame_equal(pd.read_csv(f"out/{name}.csv"), table, atol=1e-6)
    assert (expected.cells["predicted"] == expected.cells["class"]).mean() == expected.accuracy
    _, accuracies = layers.train_and_compare(model_viewer, crops)
    assert accuracies["accuracy"][0] == expected.accuracy


def test_compare_protocols_scores_only_a_separate_test_set(table_path):
    table = pd.read_csv(table_path).drop(columns="mask")
    table["image"] = [table_path.parent / name for name in table["image"]]
    training, test = table[:20], table[20:].assign(**{"class": "large"})
    model = cc.train(training, "tlbc", crops=True)
    accuracies = cc.compare_protocols(training, model, test, crops=True).set_index("protocol")
    assert accuracies.loc["Test set (8 cells)", "accuracy"] == 0.5
    with pytest.raises(cc.CellClassError, match="shares 2 of its images"):
        cc.compare_protocols(training, model, table[18:], crops=True)


def test_unreadable_crop_is_named_and_skipped(model_viewer, table_path):
    (table_path.parent / "03.png").write_text("broken")
    assert len(layers.open_crops(model_viewer, table_path).data) == 27
    assert "03.png" in layers.workspace(model_viewer).message


def test_class_with_one_crop_is_named(table_path):
    table = pd.read_csv(table_path)
    table.loc[0, "class"] = "rare"
    table.to_csv(table_path, index=False)
    with pytest.raises(cc.CellClassError, match="'rare' has only one crop"):
        cc.reproduce(table_path)


def test_grey_crop_is_named_for_colour_method(model_viewer, table_path):
    with pytest.raises(cc.CellClassError, match=r"00\.png.*grey"):
        layers.open_crops(model_viewer, table_path, "centroblast")


def test_files_without_classes_open(model_viewer, table_path):
    paths = sorted(table_path.parent.glob("*.png"))[:3]
    crops = layers.open_crops(model_viewer, paths)
    assert layers.segment_crops(model_viewer, crops).features["image"][1:].tolist() == [
        path.name for path in paths
    ]


def test_stack_of_unequal_files_names_the_remedy(model_viewer, table_path):
    paths = [str(table_path.parent / name) for name in ("00.png", "06.png")]
    (stack,) = model_viewer.open(paths, stack=True, plugin="napari")
    with pytest.raises(cc.CellClassError, match="open_crops"):
        layers.otsu(model_viewer, stack, crops=True)


def test_normalised_layer_stands_for_its_source(model_viewer):
    image = model_viewer.add_image(draw_field([["large"]])[0])
    normalised = layers.normalise(model_viewer, image)
    layers.otsu(model_viewer, normalised, crops=True)
    assert [view.image_layers for view in layers.workspace(model_viewer).views] == [(image,)]
    assert layers.workspace(model_viewer).study.recipe == cc.get_recipe("tlbc")


def test_label_in_several_pieces_stays_one_cell(model_viewer):
    pixels = np.zeros((60, 60), np.uint8)
    pixels[10:20, 10:20] = pixels[20:30, 20:30] = 200  # connected at a corner
    image = model_viewer.add_image(pixels)
    cells = layers.otsu(model_viewer, image, otsu_levels=1).cells
    assert layers.measure(model_viewer, image, cells, features=["shape"])["area"][1:].tolist() == [
        200
    ]


def test_step_signature_has_the_result_type():
    assert inspect.signature(layers.segment).return_annotation is Labels
    assert inspect.signature(layers.export).return_annotation == "Run"

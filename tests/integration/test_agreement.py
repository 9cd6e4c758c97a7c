"""Python, the command and `layers` give one result."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import QUICK_ANA_RECIPE, draw_field, make_mixed_grid, make_uniform_grid, save_image
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers

# TLBC brings in the stated intensity and the full scale, and shape the pixel size.
RECIPE = QUICK_ANA_RECIPE.with_settings(features=("shape", "intensity", "tlbc"))
PIXEL_SIZE = 0.5
KEY_COLUMNS = ["plane", "label"]


def draw_16_bit_field(kinds, seed, gain):
    return draw_field(kinds, seed)[0].astype(np.uint16) * gain


def write_rows(path, rows):
    table = pd.DataFrame(rows, columns=["image", "class", "intensity"])
    table.assign(specimen=table["image"], pixel_size=PIXEL_SIZE).to_csv(path, index=False)


@pytest.fixture
def data(tmp_path, cellclass, small_limits):
    """16-bit fields, a stack, crops and a slide. The first of each kind is dim enough for 12 bits,
    and the stated intensities are the opposite of what brightness suggests."""
    (tmp_path / "recipe.json").write_text(RECIPE.model_dump_json())
    rows = {"fields": [], "crops": [], "slide": [["slide.tif", "large", "intermediate"]]}
    for index in range(16):
        kind, gain = ["large", "small"][index % 2], [15, 250][index // 2 % 2]
        category = "positive" if gain == 15 else "intermediate"
        save_image(tmp_path / f"crop{index:02}.tif", draw_16_bit_field([[kind]], index, gain))
        rows["crops"].append([f"crop{index:02}.tif", kind, category])
        if index < 4:
            save_image(
                tmp_path / f"field{index}.tif",
                draw_16_bit_field(make_uniform_grid(kind), index, gain),
            )
            rows["fields"].append([f"field{index}.tif", kind, category])
    frames = np.stack([draw_16_bit_field(make_uniform_grid("small"), seed, 200) for seed in (7, 8)])
    save_image(tmp_path / "stack.tif", frames, imagej=True, metadata={"axes": "TYX"})
    save_image(
        tmp_path / "control.tif",
        draw_field(make_uniform_grid("large"), 9, brightness=6)[0].astype(np.uint16) * 15,
    )
    rows["fields"] += [["stack.tif", "small", "positive"], ["control.tif", "negative", ""]]
    save_image(
        tmp_path / "slide.tif",
        draw_16_bit_field(make_mixed_grid(3, (12, 16)), 3, 250),
        tile=(64, 64),
    )
    for kind, kind_rows in rows.items():
        write_rows(tmp_path / f"{kind}.csv", kind_rows)
    return tmp_path


def iter_images(viewer, table):
    """Show each image of `table` in turn, and yield its name and its layer."""
    layers.open_folder(viewer, table, RECIPE)
    for index, name in enumerate(pd.read_csv(table)["image"]):
        layers.show_image(viewer, index)
        yield name, viewer.layers[name]


def get_cell_table(layer):
    """Return a layer's feature table with the original plane and label of each cell."""
    table = layer.features.dropna(subset=layer.features.columns.intersection(["area", "class"]))
    if "source_label" in table:
        return table.assign(label=table["source_label"])
    return table if "plane" in table else table.assign(plane=0)


def assert_same_cells(first, second, columns):
    first, second = (
        table.sort_values(KEY_COLUMNS)[[*KEY_COLUMNS, *columns]] for table in (first, second)
    )
    assert len(first) > 0
    pd.testing.assert_frame_equal(
        first.reset_index(drop=True), second.reset_index(drop=True), check_dtype=False, atol=1e-3
    )


def format_crops_flag(kind):
    return "--crops" if kind == "crops" else ""


@pytest.mark.parametrize("kind", ["fields", "crops", "slide"])
def test_interfaces_agree_on_labels_and_features(data, cellclass, kind):
    cellclass(f"measure {kind}.csv --recipe recipe.json {format_crops_flag(kind)} -o out")
    written, viewer = pd.read_csv("out/cells.csv"), ViewerModel()
    options = {"crops": kind == "crops", "pixel_size": PIXEL_SIZE}
    for name, image in iter_images(viewer, f"{kind}.csv"):
        command, labels = written[written["image"] == name], tifffile.imread(f"out/labels/{name}")
        python = cc.measure(cc.read_image(name), None, RECIPE, **options)
        np.testing.assert_array_equal(cc.segment(cc.read_image(name), RECIPE, **options), labels)
        cells = layers.segment(viewer, image)
        layers.measure(viewer, image, cells)
        layer_labels = np.asarray(cells.data[0] if cells.multiscale else cells.data)
        table = get_cell_table(cells)
        source_labels = (
            table["label"].reindex(range(layer_labels.max() + 1), fill_value=0).to_numpy()
        )
        np.testing.assert_array_equal(source_labels[layer_labels], labels)

        features = python.columns.drop(KEY_COLUMNS)
        assert_same_cells(table, command, [*features, "unit"])
        assert_same_cells(python, command, features.drop("positive"))  # only a table can state it
        assert {python.attrs["unit"], *command["unit"]} == {"um"}
        area = np.count_nonzero(labels) * PIXEL_SIZE**2
        assert command["area"].sum() == pytest.approx(area)
        np.testing.assert_allclose(command["centroid-0"], command["y"] * PIXEL_SIZE, atol=1e-3)
        category = pd.read_csv(f"{kind}.csv").set_index("image")["intensity"][name]
        assert set(command["positive"]) == {category == "positive"} or pd.isna(category)


@pytest.mark.parametrize("kind", ["fields", "crops"])
def test_interfaces_train_identical_models(data, cellclass, kind):
    python = cc.train(f"{kind}.csv", RECIPE, crops=kind == "crops")
    cellclass(
        f"train {kind}.csv --recipe recipe.json {format_crops_flag(kind)} -o command.cellclass"
    )
    viewer, restarted = ViewerModel(), ViewerModel()
    layers.open_study(viewer, f"{kind}.csv", RECIPE)
    layers.save_model(viewer, "panel.cellclass")
    layers.save_study(viewer, "work")
    layers.open_study(restarted, "work")
    others = [cc.load("command.cellclass"), cc.load("panel.cellclass"), cc.train("work")]
    for other in [*others, layers.final_model(restarted)]:
        assert other.description == python.description
        assert other.digest == python.digest


@pytest.mark.parametrize("kind", ["fields", "crops"])
def test_interfaces_agree_on_classes_and_calls(data, cellclass, kind):
    model = cc.train(f"{kind}.csv", RECIPE, crops=kind == "crops")
    model.save("ana.cellclass")
    cc.run_batch("predict", f"{kind}.csv", "python", model=model, crops=kind == "crops")
    cellclass(f"predict ana.cellclass {kind}.csv {format_crops_flag(kind)} -o command")
    viewer, calls = ViewerModel(), {}
    layers.use_model(viewer, model)
    for name, _ in iter_images(viewer, f"{kind}.csv"):
        calls[name] = layers.specimen_call(viewer).call.call
    layers.export(viewer, "panel")

    expected = pd.read_csv("python/specimens.csv")
    assert calls == dict(expected[["specimen", "call"]].to_numpy())
    assert kind == "crops" or set(calls.values()) == {"large", "small", "negative"}
    for interface in ("command", "panel"):
        pd.testing.assert_frame_equal(pd.read_csv(f"{interface}/specimens.csv"), expected)
        cells = pd.read_csv(f"{interface}/cells.csv").drop(columns="source", errors="ignore")
        pd.testing.assert_frame_equal(cells, pd.read_csv("python/cells.csv"), atol=1e-5)
        for name in calls:
            labels = [
                tifffile.imread(f"{directory}/labels/{name}") for directory in (interface, "python")
            ]
            np.testing.assert_array_equal(*labels)


def test_interfaces_agree_on_slide_classes(data, cellclass):
    model = cc.train("fields.csv", RECIPE.with_settings(features=("shape", "intensity")))
    model.save("ana.cellclass")
    cellclass("predict ana.cellclass slide.csv -o out")
    command, viewer = pd.read_csv("out/cells.csv"), ViewerModel()
    ((_, image),) = iter_images(viewer, "slide.csv")
    layers.predict(viewer, model, image)
    python = model.predict(cc.read_image("slide.tif"), pixel_size=PIXEL_SIZE)
    assert len(command) == 12 * 16
    for table in (python, get_cell_table(viewer.layers["slide.tif cells"])):
        assert_same_cells(table, command, ["y", "x", "class", "confidence", "uncertain"])


@pytest.mark.parametrize("features", [["intensity"], ["intensity", "histology"]])
def test_intensities_of_16_bit_tissue_are_unscaled(tmp_path, features):
    grey, labels = draw_field(make_mixed_grid())
    pixels = 60_000 - grey[..., None].astype(np.uint16) * np.array([150, 200, 90], np.uint16)
    path, viewer = save_image(tmp_path / "a.tif", pixels), ViewerModel()
    save_image(tmp_path / "a_masks.tif", labels)
    cc.run_batch("measure", path, tmp_path / "out", masks="_masks", features=features)
    image, cells = viewer.add_image(pixels), viewer.add_labels(labels)
    tables = [
        cc.measure(pixels, labels, features=features),
        cc.measure(pixels, labels, "he", features=features),
        pd.read_csv(tmp_path / "out" / "cells.csv"),
        layers.measure(viewer, image, cells, features=features)[1:],
    ]
    expected = [pixels[labels == cell, 0].mean() for cell in range(1, 17)]
    for table in tables:
        np.testing.assert_allclose(table["intensity_mean_red"], expected, rtol=1e-6)


def test_tied_readers_exclude_cell_despite_image_class(tmp_path):
    pixels, labels = draw_field(make_mixed_grid())
    save_image(tmp_path / "a.png", pixels)
    save_image(tmp_path / "m.tif", labels)
    rows = [("a", None, ""), ("b", 1, ""), ("b", 2, ""), ("a", 3, "X"), ("b", 3, "Y")]
    table = pd.DataFrame(rows, columns=["class", "label", "reader"]).astype({"label": "Int64"})
    table.assign(image="a.png", mask="m.tif").to_csv(tmp_path / "t.csv")
    layers.open_study(viewer := ViewerModel(), tmp_path / "t.csv", RECIPE)
    for model in (cc.train(tmp_path / "t.csv", RECIPE), layers.final_model(viewer)):
        assert [class_info.cells for class_info in model.description.classes] == [13, 2]

"""Input validation and edge cases that users of similar tools report, without a viewer."""

import html
import json

import dask.array
import numpy as np
import openpyxl
import pandas as pd
import PIL.Image
import PIL.ImageDraw
import pytest
import tifffile
from builders import (
    QUICK_RECIPE,
    compute_match_fraction,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    read_csv,
    read_sample_with_labels,
    save_field,
    save_image,
    train_quick_model,
    train_sample_model,
    write_class_directories,
    write_table,
)

import napari_cellclass as cc
from napari_cellclass import CellClassError
from napari_cellclass.io.table_writer import unescape_formula

KINDS = make_mixed_grid(7)
PIXELS, LABELS = draw_field(KINDS, 7)
CLASSES = KINDS.ravel().tolist()
BASIC_FEATURES = ["shape", "intensity"]
FLUORESCENT = ["hep2", "cells"]


def test_sparse_labels_are_preserved_in_every_output(tmp_path):
    ids = np.zeros(17, np.int32)
    ids[[1, 2, 3]] = 70_000, 3, 7
    save_image(tmp_path / "a.png", PIXELS)
    save_image(tmp_path / "a_masks.tif", ids[LABELS])
    output_directory = tmp_path / "out"
    cc.run_batch(
        "predict", tmp_path / "a.png", output_directory, model=train_quick_model(), masks="_masks"
    )
    expected = [(3, 60, CLASSES[1]), (7, 100, CLASSES[2]), (70_000, 20, CLASSES[0])]
    rows = read_csv(output_directory / "cells.csv")
    assert [(int(row["label"]), float(row["x"]), row["class"]) for row in rows] == expected
    np.testing.assert_array_equal(
        tifffile.imread(output_directory / "labels" / "a.tif"), ids[LABELS]
    )
    features = json.loads((output_directory / "geojson" / "a.geojson").read_text())["features"]
    for feature, (label, x, name) in zip(features, expected, strict=True):
        xs = np.array(feature["geometry"]["coordinates"][0])[:, 0]
        assert (xs.min() + xs.max()) / 2 == x + 0.5
        assert feature["properties"]["measurements"]["label"] == label
        assert feature["properties"]["classification"]["name"] == name


@pytest.mark.parametrize("on", [True, np.uint8(1), np.uint8(255), 1.0])
def test_binary_mask_is_split_into_components(on):
    table = cc.measure(PIXELS, ((LABELS > 0) & (LABELS <= 5)) * on, features=BASIC_FEATURES)
    assert sorted(table["area"]) == sorted(np.bincount(LABELS.ravel())[1:6])


def test_lengths_are_in_microns_with_unit_column(tmp_path):
    labels = np.zeros((128, 128), np.uint8)
    labels[5:15, 5:15] = 4
    save_image(tmp_path / "a.ome.tif", labels, metadata={"PhysicalSizeX": 0.5})
    save_image(tmp_path / "b.png", labels)
    for name in ("a.ome", "b"):
        save_image(tmp_path / f"{name}_masks.png", labels)
    cc.run_batch("measure", tmp_path, tmp_path / "out", recipe=QUICK_RECIPE, masks="_masks")
    rows = read_csv(tmp_path / "out" / "cells.csv")
    assert [(float(row["area"]), row["unit"], row["y"]) for row in rows] == [
        (25, "um", "9.5"),
        (100, "px", "9.5"),
    ]


def test_measure_identifies_cells_by_plane_and_label():
    assert cc.measure(PIXELS[None], LABELS, features=BASIC_FEATURES)["label"].tolist() == list(
        range(1, 17)
    )
    series = cc.measure(
        np.stack([PIXELS, PIXELS // 2, PIXELS]),
        np.stack([LABELS] * 3),
        features=BASIC_FEATURES,
        stack="planes",
    )
    peaks = series.pivot(index="plane", columns="label", values="intensity_max").to_numpy()
    assert peaks.shape == (3, 16)
    np.testing.assert_array_equal(peaks[1], peaks[0] // 2)


def test_dark_frame_does_not_rescale_float_series():
    series = np.stack([PIXELS * 0.0, PIXELS * 1.0])
    table = cc.measure(series, np.stack([LABELS] * 2), features=BASIC_FEATURES)
    assert table["intensity_max"].max() == PIXELS.max()


def test_dask_arrays_equal_numpy_arrays():
    lazy = [dask.array.from_array(array, 50) for array in (PIXELS, LABELS)]
    pd.testing.assert_frame_equal(
        train_quick_model().predict(*lazy), train_quick_model().predict(PIXELS, LABELS)
    )
    np.testing.assert_array_equal(cc.segment(lazy[0], "cells"), cc.segment(PIXELS, "cells"))


DARK = np.zeros_like(PIXELS)


@pytest.mark.parametrize(
    ("pixels", "name"),
    [
        (np.dstack([DARK, PIXELS, DARK]), "green"),
        (np.dstack([PIXELS // 10, PIXELS // 8, PIXELS]), "blue"),
        (np.dstack([PIXELS] * 3), "grey"),
        (np.stack([DARK, PIXELS]), "channel2"),
    ],
)
def test_stained_channel_is_selected_and_reported(tmp_path, pixels, name):
    save_image(tmp_path / "a.tif", pixels)
    save_image(tmp_path / "a_masks.tif", LABELS)
    options = {"recipe": QUICK_RECIPE, "channels": "stained", "masks": "_masks"}
    run = cc.run_batch("measure", tmp_path, tmp_path / "out", **options)
    assert run.readings == (f"channel {name}; pixel size unknown",)
    assert pd.read_csv(run.folder / "cells.csv")["intensity_max"].max() == PIXELS.max()


def test_ambiguous_channel_requires_explicit_choice():
    pixels = np.dstack([PIXELS // 2, PIXELS, DARK])
    with pytest.raises(CellClassError, match="red and green could each be"):
        cc.measure(pixels, LABELS, "hep2", features=BASIC_FEATURES)
    table = cc.measure(pixels, LABELS, "hep2", features=BASIC_FEATURES, channel="Red")
    assert table["intensity_max"].max() == PIXELS.max() // 2


@pytest.mark.parametrize(
    "settings", [{"channel_names": ["DAPI", "FITC"]}, {"segment_channel": "1"}]
)
def test_counterstain_is_not_selected_as_stain(settings):
    negative_well = np.stack([PIXELS, PIXELS // 50])
    table = cc.measure(negative_well, LABELS, "hep2", features=BASIC_FEATURES, **settings)
    assert table["intensity_max"].max() == PIXELS.max() // 50


@pytest.mark.parametrize("axis", [0, -1])
def test_four_channels_are_measured_once_per_cell(tmp_path, axis):
    channels = [PIXELS.astype(np.uint16) * gain for gain in (1, 2, 3, 4)]
    options = {"photometric": "rgb" if axis else "minisblack"}
    image = cc.read_image(save_image(tmp_path / "a.tif", np.stack(channels, axis), **options))
    table = cc.measure(image, LABELS.astype(np.uint16), features=BASIC_FEATURES)
    assert len(table) == 16
    assert table.filter(like="intensity_max").max().tolist() == [
        channel.max() for channel in channels
    ]


def test_print_resolution_is_not_used_as_pixel_size(tmp_path):
    path = save_image(tmp_path / "a.tif", PIXELS, resolution=(300, 300), resolutionunit="inch")
    for size, expected in ((None, "pixel size unknown"), (0.5, "0.5 µm per pixel (as given)")):
        run = cc.run_batch(
            "predict", path, tmp_path / "out", model=train_quick_model(), pixel_size=size
        )
        assert run.readings == (f"channel grey; {expected}",)
        assert expected in (run.folder / "report.html").read_text("utf-8")


def write_class_rows(directory, copies):
    write_class_directories(directory, copies=copies)
    names = [f"{kind}/{copy}" for kind in ("large", "small") for copy in range(copies)]
    return [[f"{name}.png", f"{name}_masks.tif", name[:5], name] for name in names]


HEADER = ["image", "mask", "class", "specimen"]


def test_duplicate_image_stays_in_one_fold(tmp_path):
    rows = write_class_rows(tmp_path, 3)
    table = write_table(tmp_path / "t.csv", HEADER, *rows, [*rows[0][:3], "twin"])
    validation = cc.evaluate(table, QUICK_RECIPE, folds=10).validation
    assert (validation.split, validation.specimens, validation.cells) == ("specimen", 6, 7 * 16)
    assert any("large/0" in note and "twin" in note for note in validation.notes)


DEPTHS = {
    "16 bits": lambda pixels: pixels.astype(np.uint16) * 257,
    "12 bits in 16": lambda pixels: pixels.astype(np.uint16) * 16,
    "float": lambda pixels: pixels / 255,
}


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("recipe", ["hep2", "cells", "he"])
def test_predictions_are_invariant_to_bit_depth(recipe, depth):
    pixels, _ = read_sample_with_labels(
        "he/follicle.tif" if recipe == "he" else "hep2/fine-speckled-positive.png"
    )
    pixels, model = pixels[:400, :400] if recipe == "he" else pixels, train_sample_model(recipe)
    cells = model.predict(pixels)
    assert len(cells) > 10
    assert compute_match_fraction(cells, model.predict(DEPTHS[depth](pixels))) >= 0.96


def draw_featureless_images():
    rng, flat = np.random.default_rng(0), np.full((160, 160), 20.0)
    hot, gaps = flat.copy(), flat + rng.normal(0, 1, flat.shape)
    hot[80, 80], gaps[60:90, 60:90] = 255, np.nan
    two_valued = flat + rng.integers(0, 2, flat.shape)
    return {
        "constant": flat,
        "two-valued": two_valued,
        "hot": hot,
        "gaps": gaps,
        "void": flat * np.nan,
    }


@pytest.mark.parametrize("name", draw_featureless_images())
@pytest.mark.parametrize("recipe", ["hep2", "cells", "he"])
def test_featureless_image_has_no_cells(recipe, name):
    pixels = draw_featureless_images()[name]
    if recipe == "he":
        pixels = (255 - pixels[..., None] * [1, 1, 0.6]) / 255
    cells = train_sample_model(recipe).predict(pixels)
    assert cells.empty
    assert "class" in cells


@pytest.mark.parametrize("recipe", FLUORESCENT)
def test_scale_bar_and_uneven_illumination_change_no_cell(recipe):
    pixels = np.pad(
        draw_field(make_uniform_grid("large"), brightness=50)[0], 60, constant_values=10
    )
    canvas = PIL.Image.fromarray(pixels + np.linspace(0, 30, 280).astype(np.uint8))
    drawing = PIL.ImageDraw.Draw(canvas)
    drawing.rectangle((170, 262, 260, 267), 255)
    drawing.text((190, 240), "50 um", 255, font_size=16)
    clean, marked = (
        cc.measure(image, None, recipe, features=BASIC_FEATURES)
        for image in (pixels, np.array(canvas))
    )
    assert len(clean) == 16
    assert compute_match_fraction(clean, marked) == 1


@pytest.mark.parametrize("recipe", ["hep2", "cells", "he", "tlbc", "centroblast"])
def test_degenerate_cell_has_finite_features_and_is_uncertain(recipe):
    is_tissue = recipe in ("he", "centroblast")
    pixels, labels = read_sample_with_labels(
        "he/follicle.tif" if is_tissue else "hep2/homogeneous-positive.png"
    )
    flat, dot = np.unique(labels[100:300, 100:300])[1:3]
    degenerate = np.where(labels == flat, 1, 0)
    degenerate[tuple(np.argwhere(labels == dot).mean(axis=0).astype(int))] = 2
    pixels[degenerate == 1] = pixels[degenerate == 1].mean(axis=0)
    assert np.isfinite(cc.measure(pixels, degenerate, recipe).to_numpy(float)).all()
    cells = train_sample_model(recipe).predict(pixels, degenerate)
    assert np.isfinite(cells["confidence"]).all()
    assert cells["uncertain"].tolist() == [True, True]


def test_predict_names_missing_input(tmp_path):
    with pytest.raises(CellClassError, match="needs a colour image"):
        train_sample_model("he").predict(PIXELS, LABELS)
    with pytest.raises(CellClassError, match="channel 'CD3' is needed"):
        train_quick_model().predict(PIXELS, LABELS, channel="CD3")
    with pytest.raises(CellClassError, match="too far from the model's"):
        train_sample_model("he").predict(np.dstack([PIXELS] * 3), LABELS, pixel_size=84.7)
    path = save_field(tmp_path / "a.png", KINDS)
    run = cc.run_batch(
        "predict", path, tmp_path, model=train_quick_model(), masks="_masks", features=["shape"]
    )
    assert "needs the feature 'intensity_mean'" in run.errors[0]


def test_exported_table_equals_prediction(tmp_path):
    cells = train_quick_model().predict(PIXELS)
    cc.run_batch(
        "predict", save_image(tmp_path / "b.png", PIXELS), tmp_path, model=train_quick_model()
    )
    written = pd.read_csv(tmp_path / "cells.csv").drop(columns=["image", "specimen", "cell_id"])
    pd.testing.assert_frame_equal(written, cells, check_dtype=False, atol=1e-3)


def test_row_order_does_not_change_model(tmp_path):
    rows = [[*row, label] for row in write_class_rows(tmp_path, 2) for label in range(1, 9)]
    shuffled = np.random.default_rng(0).permutation(rows).tolist()
    tables = (
        write_table(tmp_path / "t.csv", [*HEADER, "label"], *order) for order in (rows, shuffled)
    )
    assert len({cc.train(table, QUICK_RECIPE).digest for table in tables}) == 1


def test_names_are_preserved_as_text(tmp_path):
    classes = ["NA", "None", "1", "01", "=A1", "<b>"]
    specimens = ["007", "7", "NA", "=1+1", "<script>", 'a,"b"']
    rows = []
    for seed, (name, specimen) in enumerate(zip(classes, specimens, strict=True)):
        save_field(
            tmp_path / f"{seed}.png", make_uniform_grid("large"), seed, brightness=20 * 1.5**seed
        )
        rows.append([f"{seed}.png", f"{seed}_masks.tif", name, specimen])
    table, output_directory = write_table(tmp_path / "t.csv", HEADER, *rows), tmp_path / "out"
    cc.train(table, QUICK_RECIPE, features=["intensity"], classifier="qda").save(
        tmp_path / "m.cellclass"
    )
    cc.run_batch("predict", table, output_directory, model=tmp_path / "m.cellclass")
    expected = list(zip(specimens, classes, strict=True))
    for specimen, name in expected:
        cc.overrule(output_directory, specimen, name)
    for name, column in (("cells.csv", "class"), ("specimens.csv", "call")):
        written = read_csv(output_directory / name)
        assert {
            (unescape_formula(r["specimen"]), unescape_formula(r[column])) for r in written
        } == set(expected)
        assert not any(text.startswith("=") for row in written for text in row.values())
    sheet = openpyxl.load_workbook(output_directory / "specimens.xlsx", data_only=True).active
    assert [row[:2] for row in sheet.iter_rows(min_row=2, values_only=True)] == expected
    page = (output_directory / "report.html").read_text("utf-8")
    assert "<b>" not in page
    assert "<script>" not in page
    assert all(f">{name}<" in html.unescape(page) for name in classes + specimens)

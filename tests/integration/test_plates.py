"""Images of several files, and files of several images, through every interface."""

import shutil

import numpy as np
import pandas as pd
import pytest
from builders import (
    QUICK_RECIPE,
    draw_field,
    make_uniform_grid,
    read_csv,
    save_image,
    train_quick_model,
    write_table,
)
from napari.layers import Image
from napari.layers._source import layer_source

import napari_cellclass as cc
from napari_cellclass import CellClassError, layers
from napari_cellclass.batch.job import BatchConfig
from napari_cellclass.datasets import file_records
from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.io.image_reader import list_scene_names
from napari_cellclass.results.directory import ResultDirectory

POSITIVE_LABELS = {"A01_s1": range(1, 9), "A01_s2": range(1, 5), "B02_s1": range(5, 17)}
BY_BRIGHTNESS = cc.Recipe(name="marker", features=("intensity",))


@pytest.fixture
def plate(tmp_path):
    """Three fields of 16 nuclei in w1, of which those in `POSITIVE_LABELS` have a marker in w2."""
    for seed, (name, positive_labels) in enumerate(POSITIVE_LABELS.items()):
        nuclei, labels = draw_field(make_uniform_grid("large"), seed)
        marker = np.where(np.isin(labels, positive_labels), nuclei, nuclei // 8)
        for suffix, pixels in {"w1": nuclei, "w2": marker, "masks": labels}.items():
            save_image(tmp_path / f"plate/{name}_{suffix}.tif", pixels)
    return tmp_path / "plate"


@pytest.fixture
def scenes(tmp_path):
    """A file of two scenes, with 16 and with 12 cells, and a mask for each."""
    for index, rows in enumerate((4, 3), 1):
        pixels, labels = draw_field(np.full((4, 4), "large"), index)
        pixels[rows * 40 :], labels[rows * 40 :] = 10, 0
        save_image(tmp_path / "in/a.tif", pixels, append=True)
        (scene,) = list_scene_names(tmp_path / "in/a.tif")[-1:]
        save_image(tmp_path / f"in/a#{scene}_masks.tif", labels)
    return tmp_path / "in"


def open_layer(viewer, path):
    with layer_source(path=str(path)):
        pixels = cc.read_image(path).planes[0].loaded[0]
        return viewer.add_layer(Image(pixels, name=path.stem))


def read_positive_labels(directory):
    cells = pd.read_csv(directory / "cells.csv").query("`class` == 'on'")
    return {site: rows["label"].tolist() for site, rows in cells.groupby(["well", "site"])}


EXPECTED_LABELS = dict(
    zip([("A01", 1), ("A01", 2), ("B02", 1)], map(list, POSITIVE_LABELS.values()), strict=True)
)
ANNOTATIONS = {cell: "on" if cell in POSITIVE_LABELS["A01_s1"] else "off" for cell in range(1, 17)}


@pytest.mark.parametrize("channels", [("w1", "w2"), ("w2", "w1"), ("w2",)])
def test_model_trained_on_layers_runs_on_plate(plate, model_viewer, tmp_path, channels):
    images = [open_layer(model_viewer, plate / f"A01_s1_{name}.tif") for name in channels]
    cells = model_viewer.add_labels(draw_field(make_uniform_grid("large"))[1])
    layers.teach(cells, ANNOTATIONS)
    model = layers.train(model_viewer, images, cells, BY_BRIGHTNESS)
    assert model.input_spec.channels == channels
    options = {"model": model, "masks": "_masks", "specimen_from": "well"}
    run_result = cc.run_batch("predict", plate, tmp_path / "out", **options)
    assert read_positive_labels(tmp_path / "out") == EXPECTED_LABELS
    assert run_result.specimens[["specimen", "well", "images"]].values.tolist() == [
        ["A01", "A01", 2],
        ["B02", "B02", 1],
    ]


def test_command_reports_file_pairing(plate, cellclass, tmp_path):
    (plate / "B02_s1_w1.tif").unlink()
    (plate / "overview.vsi").touch()
    output = cellclass("measure plate -o out --recipe quick.json --masks _masks", status=1)
    assert output.count("channels w1, w2 in 3 images: A01_s1.tif is A01_s1_w1.tif + A01_s1_w2") == 1
    assert "B02_s1.tif: the file of channel w1" in output
    assert "1 file (overview.vsi): in a format that is not read" in output
    uses = [(row["file"], row["channel"]) for row in read_csv(tmp_path / "out/files_read.csv")]
    assert uses[-3:] == [("B02_s1_w2.tif", "w2"), ("", "w1"), ("overview.vsi", "")]
    assert "in 5 images" in cellclass("segment plate -o out --recipe cells --channels-from none")


def test_rerun_detects_change_in_any_channel(plate, tmp_path):
    def run_measure():
        return cc.run_batch("measure", plate, tmp_path / "out", recipe=QUICK_RECIPE, masks="_masks")

    assert (run_measure().reused, run_measure().reused) == (0, 3)
    save_image(plate / "A01_s2_w2.tif", np.full((160, 160), 7, np.uint8))
    assert run_measure().reused == 2
    cells = pd.read_csv(tmp_path / "out/cells.csv").query("site == 2")
    assert set(cells["intensity_mean_w2"]) == {7}


@pytest.mark.parametrize("linked", [False, True])
def test_plate_survives_save_export_and_move(plate, model_viewer, tmp_path, linked):
    for index, path in enumerate(list(plate.iterdir()) if linked else ()):
        path.rename(tmp_path / f"{index}.tif")
        path.symlink_to(f"../{index}.tif")
    study = layers.open_folder(model_viewer, plate, BY_BRIGHTNESS, masks="_masks")
    assert [image.name for image in study.images] == [f"{name}.tif" for name in POSITIVE_LABELS]
    layers.teach(layers.workspace(model_viewer).view.labels_layer, ANNOTATIONS)
    layers.save_study(model_viewer, tmp_path / "work")
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} moved"), symlinks=True)
    shutil.rmtree(plate)
    assert cc.train(moved / "work").input_spec.channels == ("w1", "w2")
    for opened, written in (("work", "first"), ("first", "second")):
        viewer = type(model_viewer)()
        layers.open_study(viewer, moved / opened)
        layers.export(viewer, moved / written)
        assert read_positive_labels(moved / written) == EXPECTED_LABELS


def test_scenes_are_separate_images(scenes, model_viewer, tmp_path):
    run_result = cc.run_batch(
        "predict", scenes, tmp_path / "out", model=train_quick_model(), masks="_masks"
    )
    assert run_result.specimens["cells"].tolist() == [16, 12]
    assert "Read 2 scenes of 1 file" in run_result.notes[0]
    assert len(list((tmp_path / "out/labels").iterdir())) == 2
    for operation in (layers.open_study, layers.open_folder):
        study = operation(
            model_viewer, tmp_path / "out" if operation is layers.open_study else scenes
        )
        blank = [np.ptp(image.stack.planes[0].loaded[0, 120:]) == 0 for image in study.images]
        assert blank == [False, True]


def test_rerun_detects_change_in_zarr_or_companion(tmp_path, monkeypatch):
    monkeypatch.setattr(
        file_records, "list_scene_names", lambda path: ["1"] * (path.stem != "more")
    )
    parts = [
        save_image(tmp_path / name, np.zeros((2, 2))) for name in ("a/more.tif", "b.zarr/0/0.tif")
    ]
    save_image(tmp_path / "a/first.tif", np.zeros((2, 2)))

    def compute_keys():
        job = BatchConfig("measure", QUICK_RECIPE, ResultDirectory(tmp_path / "out"))
        return {job.compute_key(record) for record in read_dataset(tmp_path).records}

    before = compute_keys()
    assert len(before) == 2 and compute_keys() == before
    for path in parts:
        save_image(path, np.zeros((3, 3)))
    assert not compute_keys() & before


def test_table_selects_scene(scenes, tmp_path):
    first, second = list_scene_names(scenes / "a.tif")
    header = ["image", "class", "y", "x", "scene"]
    rows = [["in/a.tif", "x", 20, 20, second], [f"in/a#{first}.tif", "y", 20, 20, ""]]
    records = read_dataset(write_table(tmp_path / "t.csv", header, *rows), classes=True).records
    assert [(r.source.scene, r.annotations[0].name) for r in records] == [
        (second, "x"),
        (first, "y"),
    ]
    with pytest.raises(CellClassError, match="need a column 'scene'"):
        cc.train(write_table(tmp_path / "t.csv", header[:4], rows[0][:4]))


def test_panel_reports_and_reverts_pairing(plate, gui):
    tab = gui.open_widget("Cell classifier").images
    gui.click_button(tab.open_folder, dialog_paths=[plate])
    assert [layer.name for layer in gui.workspace.view.image_layers] == ["w1", "w2"]
    assert "Paired the channels w1, w2 in 3 images" in gui.workspace.message
    tab.pairing.setCurrentIndex(1)
    gui.wait_until_idle()
    assert len(gui.workspace.study.images) == 6

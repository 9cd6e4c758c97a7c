"""Volumes and time-lapses through Python, the command and the layers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import QUICK_RECIPE, draw_field, make_mixed_grid, save_image, train_quick_model
from match_scores import compute_match_scores
from scenes import get_displayed_classes
from scipy import ndimage
from volumes import make_nuclei_volume, save_stack

import napari_cellclass as cc
from napari_cellclass import layers

STORED = Path(__file__).parents[1] / "stored" / "format-1"
TRANSFORM = {"scale": (1.0, 0.5, 0.5), "units": "um"}


def annotate_volume(viewer):
    voxels, labels, classes = make_nuclei_volume()
    image = viewer.add_image(voxels, name="volume", axis_labels="zyx", **TRANSFORM)
    cells = layers.use_cells(viewer, image, viewer.add_labels(labels, **TRANSFORM), QUICK_RECIPE)
    layers.teach(cells, dict(list(classes.items())[:8]))
    return image, cells, classes


def test_interfaces_agree_on_volume(model_viewer, cellclass, tmp_path):
    image, cells, classes = annotate_volume(model_viewer)
    assert get_displayed_classes(layers.refresh(model_viewer), cells.data) == classes
    layers.export(model_viewer, "panel")
    layers.save_model(model_viewer, "v.cellclass")
    path = save_stack(tmp_path / "in" / "volume.ome.tif", image.data)
    save_image(tmp_path / "in" / "volume_masks.tif", cells.data)
    cellclass("predict v.cellclass in --masks _masks -o command")
    model = cc.load("v.cellclass")
    tables = [pd.read_csv(f"{name}/cells.csv") for name in ("panel", "command")]
    for table in (*tables, model.predict(cc.read_image(path), cells.data)):
        assert dict(zip(table["label"], table["class"], strict=True)) == classes
        np.testing.assert_allclose(table["volume"], np.bincount(cells.data.ravel())[1:] / 4)
        assert set(table["unit"]) == {"um"}
    assert pd.read_csv("command/specimens.csv")["cells"].tolist() == [32]
    assert len(json.loads(Path("command/geojson/volume.ome.geojson").read_text())["features"]) == 32
    np.testing.assert_array_equal(tifffile.imread("command/labels/volume.ome.tif"), cells.data)
    retrained = cc.train(layers.save_study(model_viewer, "work"))
    assert retrained.digest == model.digest
    assert layers.open_study(model_viewer, "work").shown.cells.is_3d


def test_volume_model_follows_z_step_and_rejects_planes(model_viewer):
    annotate_volume(model_viewer)
    model = layers.final_model(model_viewer)
    voxels, labels, classes = make_nuclei_volume(seed=1)
    finer = [np.repeat(array, 2, axis=0) for array in (voxels, labels)]
    assert model.predict(*finer, pixel_size=0.5, z_step=0.5)["class"].tolist() == [
        *classes.values()
    ]
    with pytest.raises(cc.CellClassError, match="--stack z"):
        model.predict(voxels, labels)


def test_planar_model_classifies_largest_section():
    voxels, labels, _ = make_nuclei_volume(shape=(1, 2, 2))
    volumes = train_quick_model().predict(voxels, labels, stack="z")
    for row in volumes.itertuples():
        flat = train_quick_model().predict(voxels[row.plane], labels[row.plane]).set_index("label")
        assert row.p_large == pytest.approx(flat["p_large"][row.label])
    assert volumes["volume"].tolist() == np.bincount(labels.ravel())[1:].tolist()


def test_unspecified_stack_of_the_same_cells_is_not_counted(cellclass, tmp_path):
    voxels, labels, _ = make_nuclei_volume(shape=(1, 4, 4))
    save_image(tmp_path / "in" / "a.tif", voxels)
    save_image(tmp_path / "in" / "a_masks.tif", labels)
    command = "measure in --masks _masks --recipe quick.json -o out"
    assert "--stack z" in cellclass(command, status=1)
    cellclass(f"{command} --stack planes")
    sections = sum(len(np.unique(plane)) - 1 for plane in labels)
    assert len(pd.read_csv("out/cells.csv")) == sections
    output = cellclass(f"{command} --stack z")
    assert "--stack" not in output and len(pd.read_csv("out/cells.csv")) == 16


def test_per_plane_labels_are_not_read_as_3d(tmp_path):
    voxels, labels, _ = make_nuclei_volume()
    image = cc.read_image(save_stack(tmp_path / "a.ome.tif", voxels))
    by_plane = np.array([ndimage.label(plane)[0] for plane in labels])
    through = (by_plane + 100 * np.arange(len(labels))[:, None, None]) * (labels > 0)
    for input_labels in (by_plane, through):
        with pytest.raises(cc.CellClassError, match="show the same cells"):
            cc.measure(image, input_labels, QUICK_RECIPE)
        sections = cc.measure(image, input_labels, QUICK_RECIPE, stack="planes")
        assert len(sections) == by_plane.max(axis=(1, 2)).sum()
        joined = cc.measure(image.with_stack_kind("z"), input_labels, QUICK_RECIPE)
        assert sorted(joined["volume"] * 4) == sorted(np.bincount(labels.ravel())[1:])
    assert len(cc.measure(image, labels > 0, QUICK_RECIPE)) == 32


@pytest.mark.parametrize("axes", ["TZYX", "ZTYX"])
def test_time_lapse_volumes_stay_separate(axes, cellclass, tmp_path):
    frames = [make_nuclei_volume(seed, shape=(1, 4, 4))[:2] for seed in range(2)]
    frames[1][0][:, 108:] = np.random.default_rng(0).poisson(100, (16, 36, 144))
    frames[1][1][:, 108:] = 0
    voxels, labels = (np.stack(array, axis=axes.index("T")) for array in zip(*frames, strict=True))
    image = cc.read_image(save_stack(tmp_path / "in" / "a.ome.tif", voxels, axes))
    table = cc.measure(image, labels, QUICK_RECIPE)
    for frame, (_, frame_labels) in enumerate(frames):
        volumes = table["volume"][table["frame"] == frame]
        assert (4 * volumes).tolist() == np.bincount(frame_labels.ravel())[1:].tolist()
    cellclass("predict m.cellclass in -o out")
    assert pd.read_csv("out/frames.csv")[["frame", "cells"]].values.tolist() == [[0, 16], [1, 12]]
    actual = np.take(tifffile.imread("out/labels/a.ome.tif"), 1, axes.index("T"))
    assert compute_match_scores(actual, frames[1][1]).f1 == 1


@pytest.mark.parametrize("options", ["", "--tile 128"])
def test_frames_table_has_row_per_frame(options, cellclass, tmp_path):
    kinds = [make_mixed_grid(seed) for seed in range(5)]
    save_image(tmp_path / "in" / "a.tif", np.stack([draw_field(grid)[0] for grid in kinds]))
    cellclass(f"predict m.cellclass in -o out --stack time {options}")
    frames = pd.read_csv("out/frames.csv")
    assert frames["count_large"].tolist() == [(grid == "large").sum() for grid in kinds]
    assert pd.read_csv("out/cells.csv")["frame"].value_counts().tolist() == [16] * 5
    cellclass("predict m.cellclass in -o out --stack planes")
    assert not Path("out/frames.csv").exists()


def test_format_1_model_defaults_to_planes(tmp_path):
    model = cc.load(next(STORED.glob("**/*.cellclass")))
    voxels, labels, _ = make_nuclei_volume(shape=(1, 2, 2))
    image = cc.read_image(save_stack(tmp_path / "a.ome.tif", voxels))
    sections = sum(len(np.unique(plane)) - 1 for plane in labels)
    assert len(model.predict(image, labels)) == sections
    assert len(model.predict(image, labels, stack="z")) == 4


def test_format_1_study_keeps_annotation_per_plane(model_viewer, tmp_path):
    voxels, labels, _ = make_nuclei_volume(shape=(1, 4, 4))
    image = model_viewer.add_image(voxels, axis_labels="zyx")
    layers.set_stack(model_viewer, image, "planes")
    cells = model_viewer.add_labels(labels)
    layers.use_cells(model_viewer, image, cells, QUICK_RECIPE)
    for plane, name in ((6, "upper"), (7, "upper"), (8, "lower"), (9, "lower")):
        layers.teach(cells, {1: name}, plane=plane)
    directory = layers.save_study(model_viewer, tmp_path / "work")
    header = json.loads((directory / "cellclass.json").read_text()) | {"format": 1, "sizes": {}}
    del header["images"][0]["stack"]
    (directory / "cellclass.json").write_text(json.dumps(header, indent=1))
    table = pd.read_csv(directory / "annotations.csv").drop(columns="stack")
    table.to_csv(directory / "annotations.csv", index=False)
    assert [info.cells for info in cc.train(directory).description.classes] == [2, 2]
    layers.open_study(model_viewer, directory)
    assert [info.cells for info in layers.final_model(model_viewer).description.classes] == [2, 2]


def test_set_stack_preserves_annotations(model_viewer):
    voxels, labels, classes = make_nuclei_volume()
    image = model_viewer.add_image(voxels)
    assert layers.segment(model_viewer, image, QUICK_RECIPE).data.max() > 100
    for cell in range(1, 9):
        layers.teach_at(model_viewer, np.argwhere(labels == cell).mean(axis=0), classes[cell])
    layers.set_stack(model_viewer, image, "z")
    assert len(layers.workspace(model_viewer).study.shown.cells) == 32
    assert get_displayed_classes(layers.refresh(model_viewer), labels) == classes


def test_label_edits_apply_to_whole_3d_cell(model_viewer):
    _, cells, _ = annotate_volume(model_viewer)
    before = cells.data.copy()
    z, y, x = np.argwhere(before == 11).mean(axis=0).round().astype(int)
    layers.remove_cell(cells, 11)
    assert 11 not in cells.data
    new = layers.add_cell(cells, (y, x), plane=z)
    assert compute_match_scores(cells.data == new, before == 11).pq > 0.7
    added = cells.data == new
    half = layers.split_cell(cells, [(y - 20, x), (y + 20, x)], plane=z)
    assert 0.3 < (cells.data == half).sum() / added.sum() <= 0.5
    layers.join_cells(cells, new, half)
    np.testing.assert_array_equal(cells.data == new, added)
    for _ in range(4):
        layers.undo(model_viewer)
    np.testing.assert_array_equal(cells.data, before)


def test_large_planes_are_rejected_as_volume(small_limits):
    with pytest.raises(cc.CellClassError, match="--stack planes"):
        cc.segment(np.zeros((5, 400, 400), np.uint8), stack="z")

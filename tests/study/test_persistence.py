"""Persistence of studies and results under concurrent saves, moves, corruption and export."""

import json
import shutil
import unicodedata
from pathlib import Path

import pandas as pd
import pytest
from builders import (
    QUICK_RECIPE,
    make_mixed_grid,
    read_directory_files,
    save_field,
    train_quick_model,
    write_crop_directories,
    write_wells,
)
from napari.components import ViewerModel
from shapely.geometry import shape

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.io.filesystem import acquire_lock

ANNOTATIONS = {1: "größer", 2: "kleiner", 3: "größer", 4: "kleiner"}


@pytest.fixture
def study_directory(model_viewer, tmp_path):
    """A saved study of three wells, of which the first two have four annotations each."""
    write_wells(tmp_path / "in")
    layers.open_folder(model_viewer, tmp_path / "in", QUICK_RECIPE, masks="_masks")
    for index in (1, 0):
        layers.show_image(model_viewer, index)
        layers.teach(model_viewer.layers[f"w{index}.png cells"], ANNOTATIONS)
    return layers.save_study(model_viewer, tmp_path / "work")


def open_in_new_viewer(directory):
    viewer = ViewerModel()
    study = layers.open_study(viewer, directory)
    return viewer, study


def list_annotated_classes(study):
    return [annotation.name for image in study.images for annotation in image.record.annotations]


def test_save_study_rejects_conflicting_save_without_data_loss(study_directory, tmp_path):
    first_viewer, _ = open_in_new_viewer(study_directory)
    second_viewer, study = open_in_new_viewer(study_directory)
    layers.teach_image(first_viewer, "first")
    layers.teach_image(second_viewer, "second")
    before = read_directory_files(layers.save_study(first_viewer, study_directory))
    with pytest.raises(cc.CellClassError, match="changed since"):
        layers.save_study(second_viewer, study_directory)
    assert read_directory_files(study_directory) == before
    assert study.state.has_unsaved_changes
    assert study.state.save_directory is None  # makes the panel prompt for a directory
    assert "second" in list_annotated_classes(
        open_in_new_viewer(layers.save_study(second_viewer, tmp_path / "other"))[1]
    )


def test_save_study_rejects_locked_directory(study_directory, model_viewer):
    with (
        acquire_lock(study_directory / ".lock", ""),
        pytest.raises(cc.CellClassError, match="Another window"),
    ):
        layers.save_study(model_viewer, study_directory)


def test_save_study_overwrites_ancestor_but_not_newer_revision(
    study_directory, model_viewer, tmp_path
):
    layers.teach_image(model_viewer, "later")
    layers.save_study(model_viewer, tmp_path / "copy")
    restarted, _ = open_in_new_viewer(tmp_path / "copy")
    layers.teach_image(restarted, "latest")
    layers.save_study(restarted, study_directory)
    with pytest.raises(cc.CellClassError, match="new folder"):
        layers.save_study(model_viewer, study_directory)
    assert "latest" in list_annotated_classes(open_in_new_viewer(study_directory)[1])


@pytest.mark.parametrize("padding", [b"", bytes(50)])
@pytest.mark.parametrize("last_bytes", [b"gr\xc3", b"klei", b"images/w1", b"\n", b"pixel"])
def test_open_study_loads_complete_rows_of_truncated_table_and_warns(
    study_directory, caplog, last_bytes, padding
):
    path = study_directory / "annotations.csv"
    table = path.read_bytes()
    truncated = table[: table.rindex(last_bytes, 0, -1) + len(last_bytes)]
    path.write_bytes(truncated + padding)
    row_count = max(0, truncated.count(b"\n") - 1)
    assert (
        list_annotated_classes(open_in_new_viewer(study_directory)[1])
        == [*ANNOTATIONS.values(), *ANNOTATIONS.values()][:row_count]
    )
    assert f"annotations.csv has {row_count} of the 8 annotations" in caplog.text


def test_open_study_reads_table_that_was_saved_on_macos(study_directory):
    path = study_directory / "annotations.csv"
    text = unicodedata.normalize("NFD", path.read_text("utf-8"))
    path.write_text(text, "utf-8", newline="\r")
    study = open_in_new_viewer(study_directory)[1]
    assert list_annotated_classes(study) == [*ANNOTATIONS.values()] * 2


def test_train_reports_truncated_table(study_directory, caplog):
    path = study_directory / "annotations.csv"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines)[:-1])  # some editors omit the final newline
    assert cc.train(study_directory) and "annotations.csv" not in caplog.text
    path.write_bytes(b"".join(lines[:-1]))
    assert cc.train(study_directory) and "7 of the 8 annotations" in caplog.text
    path.write_bytes(b"".join(lines)[:-5])
    with pytest.raises(cc.CellClassError, match="is truncated"):
        cc.train(study_directory)


@pytest.mark.parametrize("retained_fraction", [None, 0, 0.5])
@pytest.mark.parametrize(
    ("pattern", "image_name", "expected_count"),
    [("images/w0*", "w0.png", 4), ("masks/w0*", "w0.png", 8)],
)
def test_open_study_reports_corrupt_copy_and_retains_annotations(
    study_directory, caplog, pattern, image_name, expected_count, retained_fraction
):
    (path,) = study_directory.glob(pattern)
    data = path.read_bytes()
    if retained_fraction is None:
        path.unlink()
    else:
        path.write_bytes(data[: int(retained_fraction * len(data))])
    viewer, study = open_in_new_viewer(study_directory)
    assert image_name in caplog.text and len(list_annotated_classes(study)) == expected_count
    layers.refresh(viewer)
    layers.save_study(viewer, study_directory)
    assert len(pd.read_csv(study_directory / "annotations.csv")) == 8


def test_open_study_retains_annotations_with_truncated_header(study_directory, caplog):
    path = study_directory / "cellclass.json"
    path.write_bytes(path.read_bytes()[:900])
    study = open_in_new_viewer(study_directory)[1]
    assert (len(list_annotated_classes(study)), study.recipe) == (
        8,
        QUICK_RECIPE,
    ) and "cellclass.json" in caplog.text


def test_moved_study_reports_and_retains_missing_images(study_directory, tmp_path):
    moved = shutil.move(study_directory, tmp_path / "far" / "work")
    viewer, study = open_in_new_viewer(moved)
    assert len(study.images) == 2 and "w2.png" in layers.workspace(viewer).message
    layers.save_study(viewer, moved)
    assert len(open_in_new_viewer(shutil.move(moved, study_directory))[1].images) == 3


def read_tables(directory):
    cells = pd.read_csv(directory / "cells.csv").drop(columns="source", errors="ignore")
    specimens = pd.read_csv(directory / "specimens.csv").sort_values("specimen", ignore_index=True)
    return cells.sort_values(["image", "label"], ignore_index=True), specimens


@pytest.mark.parametrize("target", ["out", "other"])
@pytest.mark.parametrize("crops", [False, True])
def test_export_of_opened_results_preserves_all_rows_and_files(
    tmp_path, small_limits, target, crops
):
    """The results include a tiled slide, a deleted image and an unreadable image."""
    input_directory = tmp_path / "in"
    if crops:
        write_crop_directories(input_directory, 2)
    else:
        write_wells(input_directory)
        save_field(input_directory / "slide.tif", make_mixed_grid(shape=(9, 9)))
    deleted_path = save_field(
        input_directory / "gone.png", [["large"]] if crops else make_mixed_grid()
    )
    save_field(input_directory / "x.png", [["large"]]).write_text("broken")
    options = {"model": train_quick_model(), "masks": "_masks", "crops": crops}
    output_directory = cc.run_batch("predict", input_directory, tmp_path / "out", **options).folder
    cc.overrule(output_directory, "gone", "mine")
    before = read_tables(output_directory)
    file_names = {name for name in read_directory_files(output_directory) if name[0] != "."}
    deleted_path.unlink()
    viewer, _ = open_in_new_viewer(output_directory)
    for _ in range(2):
        run = layers.export(viewer, tmp_path / target)
        for actual, expected in zip(read_tables(run.folder), before, strict=True):
            pd.testing.assert_frame_equal(actual, expected)
        assert file_names <= set(read_directory_files(run.folder)) and len(run.errors) == 1


def test_export_reclassifies_slide_after_model_change(tmp_path, small_limits):
    expected_classes = make_mixed_grid(shape=(9, 9))
    save_field(tmp_path / "in" / "slide.tif", expected_classes)
    cc.run_batch("segment", tmp_path / "in", tmp_path / "out", recipe=QUICK_RECIPE, masks="_masks")
    viewer, _ = open_in_new_viewer(tmp_path / "out")
    layers.use_model(viewer, train_quick_model())
    cells = read_tables(layers.export(viewer, tmp_path / "out").folder)[0]
    assert cells["class"].tolist() == expected_classes.ravel().tolist()


def test_format_1_slide_crop_retains_offset_and_reviewed_cells(tmp_path):
    study_directory = shutil.copytree(
        Path(__file__).parents[1] / "stored/format-1/work", tmp_path / "work"
    )
    header = json.loads((study_directory / "cellclass.json").read_text("utf-8"))
    header["images"][0] |= {"region": [4000, 9000, 4512, 9512], "checks": [[5, 5, True]]}
    (study_directory / "cellclass.json").write_text(json.dumps(header), "utf-8")
    viewer, study = open_in_new_viewer(study_directory)
    assert study.shown.record.checks == ((5, 5, False),)  # reviewed, but not in an audit square
    (path,) = (layers.export(viewer, tmp_path / "out").folder / "geojson").iterdir()
    polygons = [shape(feature["geometry"]) for feature in json.loads(path.read_text())["features"]]
    assert polygons[0].bounds == (9010.5, 4010.5, 9300.5, 4300.5) and len(polygons) > 3
    assert all(polygons[0].contains(feature.centroid) for feature in polygons[1:])

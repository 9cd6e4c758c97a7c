"""A call override is bound to the pixels that its reader reviewed."""

import os
import shutil
import time
from pathlib import Path

import pytest
import tifffile
from builders import draw_field, make_uniform_grid, save_field, save_image, train_quick_model
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers


def run_prediction(root, inputs="in"):
    options = {"model": train_quick_model(), "masks": "_masks", "specimen_from": "^A[0-9]"}
    return cc.run_batch("predict", root / inputs, root / "out", **options)


@pytest.fixture
def root(tmp_path):
    save_field(tmp_path / "in" / "A1.png", make_uniform_grid("large"), 9)
    run_prediction(tmp_path)
    cc.overrule(tmp_path / "out", "A1", "mine")
    return tmp_path


def replace_well(root):
    save_image(root / "in" / "A1.png", draw_field(make_uniform_grid("large"), 9, brightness=152)[0])


@pytest.mark.parametrize(
    "change",
    [replace_well, lambda root: save_field(root / "in" / "A1b.png", make_uniform_grid("large"), 9)],
)
def test_override_becomes_stale_when_pixels_change(root, change):
    change(root)
    run = run_prediction(root)
    assert run.specimens["call"].tolist() == ["counted"] and "A1 is not used" in run.notes[0]
    cc.overrule(root / "out", "A1", None)
    assert not run_prediction(root).notes


def test_override_survives_change_of_directory_and_format(root):
    (root / "in").rename(root / "moved")
    (root / "moved" / "A1.png").unlink()
    save_image(root / "moved" / "A1.tif", draw_field(make_uniform_grid("large"), 9)[0])
    assert run_prediction(root, "moved").specimens["call"].tolist() == ["mine"]


@pytest.mark.parametrize("directory_name", ["out", "work"])
@pytest.mark.parametrize("replaced", [False, True])
def test_viewer_applies_override_only_to_unchanged_pixels(
    root, model_viewer, caplog, directory_name, replaced
):
    layers.open_study(model_viewer, root / "out")
    layers.save_study(model_viewer, root / "work")
    if replaced:
        replace_well(root)
    viewer = ViewerModel()
    layers.open_study(viewer, root / directory_name)
    assert ("A1 is not used" in caplog.text) == replaced
    assert (layers.specimen_call(viewer).call.call == "mine") != replaced
    assert (layers.export(viewer, root / "out").specimens["call"][0] == "mine") != replaced


@pytest.mark.parametrize("replaced", [False, True])
def test_format_1_override_is_matched_by_mtime_then_by_pixels(tmp_path, replaced):
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    run = shutil.copytree(stored / "run", tmp_path / "run", copy_function=shutil.copyfile)

    def get_rerun_reason():
        model = stored / "hep2.cellclass"
        rerun = cc.run_batch("predict", run / "wells", run / "results", model=model)
        return rerun.specimens["reason"][0]

    if not replaced:
        assert "looked again" in get_rerun_reason()
    shutil.copyfile(run / "wells" / "A2.png", run / "wells" / "A1.png")
    mtime = time.time() + (60 if replaced else 0)
    os.utime(run / "wells" / "A1.png", (mtime, mtime))
    assert "looked again" not in get_rerun_reason() + get_rerun_reason()


def test_override_applies_to_one_scene_of_file(tmp_path):
    with tifffile.TiffWriter(tmp_path / "plate.ome.tif", ome=True) as file:
        for seed, name in enumerate(("left", "right")):
            file.write(
                draw_field(make_uniform_grid("large"), seed)[0],
                metadata={"axes": "YX", "Name": name},
            )
    inputs = "predict", tmp_path / "plate.ome.tif", tmp_path / "out"
    before = cc.run_batch(*inputs, model=train_quick_model()).specimens
    cc.overrule(tmp_path / "out", before["specimen"][1], "small")
    after = cc.run_batch(*inputs, model=train_quick_model()).specimens
    assert after["call"].tolist() == [before["call"][0], "small"]
    assert after["reason"].str.contains("overruled").tolist() == [False, True]

"""Batch runs: resumption, cache invalidation and protection of existing files."""

import errno
import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from builders import (
    QUICK_ANA_RECIPE,
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    read_csv,
    read_directory_files,
    save_field,
    save_image,
    train_quick_model,
    write_crop_directories,
    write_table,
    write_wells,
)

import napari_cellclass as cc
from napari_cellclass import CellClassError
from napari_cellclass.datasets import image_source
from napari_cellclass.io.filesystem import WriteError
from napari_cellclass.pipeline import measurement
from napari_cellclass.results.cell_source import MemorySource


@pytest.fixture
def plate(tmp_path):
    write_wells(tmp_path / "in", 4)
    return tmp_path / "in"


@pytest.fixture
def read_names(monkeypatch):
    """Record the file name of each image that is read."""
    names = []
    read_image = image_source.read_image

    def record_read(path, *args, **options):
        names.append(path.name)
        return read_image(path, *args, **options)

    train_quick_model()
    monkeypatch.setattr(image_source, "read_image", record_read)
    return names


def run_prediction(inputs, name="out", **options):
    options = {"model": train_quick_model(), "masks": "_masks", "workers": 1, **options}
    return cc.run_batch("predict", inputs, inputs.parent / name, **options)


def read_output_files(run):
    return {name: data for name, data in read_directory_files(run.folder).items() if name[0] != "."}


class CancelledError(Exception):
    pass


def make_cancelling_callback(cancel_count):
    def report_progress(completed_count, total):
        if completed_count == cancel_count:
            raise CancelledError

    return report_progress


def test_run_output_is_independent_of_worker_count(plate):
    serial_run, parallel_run = (
        run_prediction(plate, f"by{count}", workers=count, masks=None) for count in (1, 3)
    )
    assert read_directory_files(serial_run.folder) == read_directory_files(parallel_run.folder)
    assert len(read_output_files(serial_run)) == 5 + 2 * 4


def test_cancelled_run_resumes_without_repeating_tasks(plate, read_names):
    with pytest.raises(CancelledError):
        run_prediction(plate, progress=make_cancelling_callback(2))
    assert not (plate.parent / "out" / "cells.csv").exists()
    with pytest.raises(CellClassError, match="unfinished"):
        cc.overrule(plate.parent / "out", "w0", "mine")
    resumed = run_prediction(plate)
    assert resumed.reused >= 2  # a task that was running at the cancellation finishes too
    assert sorted(read_names) == ["w0.png", "w1.png", "w2.png", "w3.png"]
    assert read_output_files(resumed) == read_output_files(run_prediction(plate, "fresh"))


BLOCKING_RUN_SCRIPT = """
import sys, threading, tifffile
import napari_cellclass as cc
from napari_cellclass.datasets import image_source
imwrite, written = tifffile.imwrite, []
def stall(path, *data, **options):
    imwrite(path, *data, **options)
    written.append(path)
    if len(written) == 3:
        print("stalled", flush=True)
        threading.Event().wait()
tifffile.imwrite = stall
cc.run_batch("predict", "in", "out", model="m.cellclass", masks="_masks", workers=1)
"""


def test_run_locks_output_directory_until_killed(plate, read_names):
    train_quick_model().save(plate.parent / "m.cellclass")
    command = [sys.executable, "-c", BLOCKING_RUN_SCRIPT]
    with subprocess.Popen(command, cwd=plate.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            output_line = process.stdout.readline()
            before = read_directory_files(plate.parent / "out")
            with pytest.raises(CellClassError, match="Another run is writing to out"):
                run_prediction(plate, min_confidence=1)
            with pytest.raises(CellClassError, match="unfinished"):
                cc.overrule(plate.parent / "out", "w0", "mine")
            assert read_directory_files(plate.parent / "out") == before
        finally:
            process.kill()
    read_names.clear()
    assert output_line == "stalled\n"
    resumed = run_prediction(plate)
    assert resumed.reused == len(read_names) == 2
    assert read_directory_files(resumed.folder) == read_directory_files(
        run_prediction(plate, "fresh").folder
    )


CHANGES = {
    "model": (
        0,
        lambda plate: {"model": train_quick_model(QUICK_RECIPE.with_settings(classifier="qda"))},
    ),
    "recipe": (0, lambda plate: {"min_confidence": 1}),
    "pixel size": (0, lambda plate: {"pixel_size": 0.5}),
    "specimens": (4, lambda plate: {"specimen_from": "folder"}),
    "image": (
        3,
        lambda plate: save_image(plate / "w1.png", draw_field(make_mixed_grid(1), 1, 60)[0]) and {},
    ),
    "mask": (
        3,
        lambda plate: save_image(plate / "w1_masks.tif", draw_field(make_mixed_grid(9))[1]) and {},
    ),
    "corrupt image": (3, lambda plate: (plate / "w1.png").write_text("broken") and {}),
    "removal": (3, lambda plate: [path.unlink() for path in plate.glob("w1*")] and {}),
    "addition": (4, lambda plate: save_field(plate / "a.png", make_mixed_grid()) and {}),
    "deleted output": (3, lambda plate: (plate.parent / "out/geojson/w1.geojson").unlink() or {}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_rerun_after_change_equals_fresh_run(plate, name):
    run_prediction(plate)
    expected_reused, change = CHANGES[name]
    options = change(plate)
    rerun = run_prediction(plate, **options)
    assert rerun.reused == expected_reused
    assert read_output_files(rerun) == read_output_files(run_prediction(plate, "fresh", **options))


def test_run_in_other_mode_removes_previous_report(plate):
    output_directory = run_prediction(plate).folder
    run = cc.run_batch(
        "segment", plate / "w0.png", output_directory, recipe=QUICK_RECIPE, masks="_masks"
    )
    assert set(read_output_files(run)) == {"cells.csv", "labels/w0.tif"}


@pytest.mark.parametrize("crops", [False, True])
def test_run_skips_only_image_that_raises(tmp_path, monkeypatch, caplog, crops):
    inputs = tmp_path / "in"
    measure_cells = measurement.measure_cells
    if crops:
        write_crop_directories(inputs, 2)
    else:
        write_wells(inputs)
    failing_path = save_field(
        inputs / "m.png", [["large"]] if crops else make_mixed_grid(), brightness=400
    )

    def measure_or_raise(cells, *arguments, **options):
        if cells.pixels.max() == 255:
            raise ZeroDivisionError(failing_path)
        return measure_cells(cells, *arguments, **options)

    train_quick_model()
    monkeypatch.setattr(measurement, "measure_cells", measure_or_raise)
    run = run_prediction(inputs, crops=crops)
    assert run.errors == (
        "m.png could not be analysed: an unexpected ZeroDivisionError. Please report it.",
    )
    assert "in measure_or_raise" in caplog.text  # the traceback
    assert run.cells == len(read_csv(run.folder / "cells.csv")) == (4 if crops else 48)
    monkeypatch.undo()
    assert not run_prediction(inputs, crops=crops).errors


def test_override_persists_across_reruns_until_removed(plate):
    first = run_prediction(plate)
    cc.overrule(first.folder, "w1", "mine", reader="Jo")
    rerun = run_prediction(plate, min_confidence=1).specimens.set_index("specimen")
    assert rerun.loc["w1", ["call", "model_call"]].tolist() == ["mine", first.specimens["call"][1]]
    assert "Overruled by Jo" in (first.folder / "report.html").read_text("utf-8")
    assert cc.overrule(first.folder, "w1", None)["call"].equals(first.specimens["call"])


def test_negative_control_sets_cut_off(tmp_path):
    inputs = tmp_path / "in"
    for seed, (name, brightness) in enumerate([("control", 6), ("dim", 7), ("lit", 150)]):
        save_field(inputs / f"{name}.png", make_uniform_grid("large"), seed, brightness)
    model = train_quick_model(QUICK_ANA_RECIPE)
    assert run_prediction(inputs, model=model).specimens["call"].tolist() == [
        "review",
        "review",
        "large",
    ]
    for control in ("control", inputs / "control.png"):
        run = run_prediction(inputs, model=model, negative_control=control)
        assert run.specimens["call"].tolist() == ["negative", "negative", "large"]
        assert "the negative control control" in (run.folder / "report.html").read_text("utf-8")
    with pytest.raises(CellClassError, match="'A1' is not a specimen, image or folder"):
        run_prediction(inputs, model=model, negative_control="A1")


@pytest.mark.parametrize("output_name", ["in", "in/out", "."])
def test_run_ignores_results_inside_input_directory(plate, output_name):
    before = read_directory_files(plate)
    run_prediction(plate, output_name)
    rerun = run_prediction(plate, output_name)
    assert rerun.images == rerun.reused == 4
    assert before.items() <= read_directory_files(plate).items()
    assert (
        cc.run_batch(
            "segment", plate.parent, plate.parent / "all", recipe=QUICK_RECIPE, masks="_masks"
        ).images
        == 4
    )


def test_run_reads_edited_labels_as_masks_without_overwriting(plate):
    output_directory = run_prediction(plate).folder
    path = output_directory / "labels" / "w0.tif"
    labels = tifffile.imread(path)
    corrected = save_image(path, np.where(labels == 1, 0, labels)).read_bytes()
    assert run_prediction(plate, masks=output_directory / "labels").cells == 63
    assert "labels/w0.tif was edited" in run_prediction(plate).errors[0]
    assert path.read_bytes() == corrected


@pytest.mark.parametrize("name", ["cells.csv", "report.html", "geojson/w0.geojson"])
def test_run_refuses_to_overwrite_foreign_file(plate, name):
    foreign_path = plate.parent / "out" / name
    foreign_path.parent.mkdir(parents=True)
    foreign_path.write_text("user data")
    with pytest.raises(CellClassError, match="was not written by cellclass"):
        run_prediction(plate)
    assert read_directory_files(plate.parent / "out") == {name: b"user data"}


def test_run_backs_up_edited_table_before_rewriting(plate):
    output_directory = run_prediction(plate).folder
    names = set(read_output_files(run_prediction(plate)))
    for index, rewrite in enumerate(
        [lambda: run_prediction(plate), lambda: cc.overrule(output_directory, "w0", "x")]
    ):
        (output_directory / "specimens.csv").write_text(f"remark {index}")
        rewrite()
    added = {
        name: data
        for name, data in read_output_files(run_prediction(plate)).items()
        if name not in {*names, "answers.csv"}
    }
    assert added == {f"specimens (edited {n + 1}).csv": b"remark %d" % n for n in range(2)}


def test_run_refuses_to_overwrite_output_table_used_as_input(plate):
    run_prediction(plate, "in")
    with pytest.raises(CellClassError, match="is an input"):
        run_prediction(plate / "cells.csv", ".")


def test_outputs_contain_no_absolute_path_or_tiff_description(plate):
    save_image(
        plate / "w0.tif", draw_field(make_mixed_grid())[0], description="Patient Doe", metadata=None
    )
    (plate / "w1.png").write_text("broken")
    (plate / "w2_masks.tif").unlink()
    table = write_table(
        plate / "t.csv", ["image"], *([path.name] for path in plate.glob("w?.*")), ["gone.png"]
    )
    run = run_prediction(table, "../out")
    assert len(run.errors) == 3
    for name, data in read_directory_files(run.folder).items():
        assert plate.parent.name.encode() not in data, name
        assert b"Patient" not in data, name


if sys.platform == "linux":  # other systems reject file names that are not valid Unicode

    def test_run_accepts_non_utf8_file_name(plate):
        save_field(plate / os.fsdecode(b"caf\xe9.png"), make_mixed_grid())
        run = run_prediction(plate)
        assert (run.images, run.specimens["specimen"][0]) == (5, "caf\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize(
    "suffix", [".tif", ".geojson", ".csv", ".json", ".xlsx", ".html", ".cellclass"]
)
def test_full_disk_aborts_run_without_partial_files(plate, monkeypatch, suffix):
    expected = read_output_files(run_prediction(plate, "fresh"))
    replace = Path.replace

    def replace_or_raise_enospc(temporary_path, target):
        if temporary_path.suffix == suffix:
            os.truncate(temporary_path, temporary_path.stat().st_size // 2)
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(temporary_path, target)

    monkeypatch.setattr(Path, "replace", replace_or_raise_enospc)
    with pytest.raises(WriteError, match="No space left"):
        run_prediction(plate)
    remaining_files = read_directory_files(plate.parent / "out")
    assert not any(name.endswith(suffix) for name in remaining_files)
    assert all(expected[name] == data for name, data in remaining_files.items() if name[0] != ".")
    monkeypatch.undo()
    assert read_output_files(run_prediction(plate)) == expected


def test_crop_output_is_identical_with_worker_processes(tmp_path, monkeypatch):
    from napari_cellclass.batch import run as run_module

    monkeypatch.setattr(run_module, "_MIN_CROPS_FOR_PROCESSES", 1)
    monkeypatch.setattr(run_module, "_CROPS_PER_TASK", 4)
    inputs = write_crop_directories(tmp_path / "in")
    local_reads = []
    read = run_module.ImageRecord.read_input
    monkeypatch.setattr(
        run_module.ImageRecord,
        "read_input",
        lambda record: local_reads.append(record) or read(record),
    )
    for workers in (1, 2):
        local_reads.clear()
        output_directory = tmp_path / str(workers)
        cc.run_batch(
            "predict",
            inputs,
            output_directory,
            model=train_quick_model(),
            crops=True,
            workers=workers,
        )
    assert len(local_reads) < 28 and read_directory_files(tmp_path / "1") == read_directory_files(
        tmp_path / "2"
    )


def test_field_output_is_identical_with_worker_processes(plate, monkeypatch, read_names):
    expected = read_output_files(run_prediction(plate))
    local_read_count = len(read_names)
    read_names.clear()
    monkeypatch.setattr("napari_cellclass.batch.run._MIN_FIELDS_FOR_PROCESSES", 1)
    assert read_output_files(run_prediction(plate, "processes", workers=2)) == expected
    assert len(read_names) < local_read_count


def test_no_process_starts_without_available_memory(plate, monkeypatch, read_names):
    run_prediction(plate)
    expected_count = len(read_names)
    read_names.clear()
    monkeypatch.setattr("napari_cellclass.batch.run._MIN_FIELDS_FOR_PROCESSES", 1)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1 << 29))
    run_prediction(plate, "threads", workers=2)
    assert len(read_names) == expected_count


def test_run_releases_pixels_without_garbage_collection(plate):
    gc.collect()
    gc.disable()
    try:
        source_count = sum(type(item) is MemorySource for item in gc.get_objects())
        run_prediction(plate)
        assert sum(type(item) is MemorySource for item in gc.get_objects()) <= source_count
    finally:
        gc.enable()

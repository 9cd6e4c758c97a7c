"""Thread limits, Unicode forms of file names, and CSV files in Excel."""

import codecs
import json
import os
import subprocess
import sys
import unicodedata

import cv2
import pandas as pd
import pytest
import shapely
from builders import (
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    save_image,
    train_quick_model,
    write_table,
)

import napari_cellclass as cc
from napari_cellclass.segmentation.network import models

PIXELS, LABELS = draw_field(make_mixed_grid())
FORMS = [("NFD", "NFC"), ("NFC", "NFD")]


def normalize_name(form, name="Müller"):
    return unicodedata.normalize(form, name)


def count_measured_cells(inputs, output_directory, **options):
    run = cc.run_batch("measure", inputs, output_directory, recipe=QUICK_RECIPE, **options)
    assert not run.errors
    return run.cells


@pytest.mark.parametrize(("image_form", "mask_form"), FORMS)
def test_mask_is_paired_in_another_unicode_form(tmp_path, image_form, mask_form):
    save_image(tmp_path / f"in/{normalize_name(image_form)}.tif", PIXELS)
    save_image(tmp_path / f"in/{normalize_name(mask_form)}_masks.tif", LABELS * (LABELS <= 7))
    assert count_measured_cells(tmp_path / "in", tmp_path / "out", masks="_masks") == 7


@pytest.mark.parametrize(("image_form", "mask_form"), FORMS)
def test_mask_in_another_unicode_form_is_not_taken_for_an_image(tmp_path, image_form, mask_form):
    save_image(tmp_path / f"in/{normalize_name(image_form)}.tif", PIXELS)
    save_image(tmp_path / f"in/{normalize_name(mask_form)}_masks.tif", LABELS)
    assert count_measured_cells(tmp_path / "in", tmp_path / "out") == 16


def test_channel_files_are_paired_across_unicode_forms(tmp_path):
    save_image(tmp_path / f"in/{normalize_name('NFD')}_DAPI.tif", PIXELS)
    save_image(tmp_path / f"in/{normalize_name('NFC')}_GFP.tif", PIXELS)
    assert count_measured_cells(tmp_path / "in", tmp_path / "out") == 16


@pytest.mark.parametrize(("image_form", "region_form"), FORMS)
def test_regions_are_paired_in_another_unicode_form(tmp_path, image_form, region_form):
    save_image(tmp_path / f"in/{normalize_name(image_form)}.tif", PIXELS)
    geometry = shapely.geometry.mapping(shapely.box(0, 0, 40, 160))
    (tmp_path / f"in/{normalize_name(region_form)}_roi.geojson").write_text(json.dumps(geometry))
    assert count_measured_cells(tmp_path / "in", tmp_path / "out", regions="_roi") == 4


@pytest.mark.parametrize(("disk_form", "table_form"), FORMS)
def test_table_finds_a_path_in_another_unicode_form(tmp_path, disk_form, table_form):
    save_image(tmp_path / normalize_name(disk_form, "Zürich/Müller.tif"), PIXELS)
    table = write_table(
        tmp_path / "a.csv", ["image"], [normalize_name(table_form, "Zürich/Müller.tif")]
    )
    assert count_measured_cells(table, tmp_path / "out") == 16


@pytest.mark.parametrize(("stem", "has_mark"), [("Müller", True), ("Mueller", False)])
def test_csv_has_a_byte_order_mark_unless_it_is_ascii(tmp_path, stem, has_mark):
    save_image(tmp_path / "in/a.tif", PIXELS)
    save_image(tmp_path / f"in/{stem}.tif", PIXELS)
    cc.run_batch("predict", tmp_path / "in", tmp_path / "out", model=train_quick_model())
    for name in ("cells.csv", "specimens.csv"):
        content = (tmp_path / "out" / name).read_bytes()
        assert content.startswith(codecs.BOM_UTF8) == has_mark
        assert content.count(codecs.BOM_UTF8) == has_mark
        assert set(pd.read_csv(tmp_path / "out" / name)["specimen"]) == {"a", stem}


@pytest.mark.uncached
@pytest.mark.parametrize("tile", [None, 128])
def test_workers_limits_opencv_for_the_duration_of_a_run(tmp_path, monkeypatch, tile):
    thread_counts, pad = set(), cv2.copyMakeBorder

    def record_thread_count(*arguments):
        thread_counts.add(cv2.getNumThreads())
        return pad(*arguments)

    monkeypatch.setattr(models.cv2, "copyMakeBorder", record_thread_count)
    default_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        count_measured_cells(
            save_image(tmp_path / "a.tif", PIXELS), tmp_path / "out", workers=1, tile=tile
        )
        assert (thread_counts, cv2.getNumThreads()) == ({1}, 3)
    finally:
        cv2.setNumThreads(default_count)


def test_thread_count_follows_the_cpu_limit_of_loky():
    """loky applies this variable as it does a container's quota."""
    code = "from napari_cellclass._utils.parallel import THREAD_COUNT; print(THREAD_COUNT)"
    environment = os.environ | {"LOKY_MAX_CPU_COUNT": "1", "NUMBA_NUM_THREADS": "8"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"
    )

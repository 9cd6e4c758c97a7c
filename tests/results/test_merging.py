import pytest
from builders import (
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    read_csv,
    read_directory_files,
    save_image,
    train_quick_model,
)
from hypothesis import given
from hypothesis import strategies as st
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.results.merging import merge_entries
from napari_cellclass.results.reader_input import ImageEntry

name_sets = st.sets(st.sampled_from("abcdef"))


@given(name_sets, name_sets, name_sets)
def test_merge_keeps_additions_and_removals_of_both_sides(base, local, remote):
    entries = (
        ImageEntry(path="a.tif", annotations=tuple(map(Annotation, sorted(names))))
        for names in (base, local, remote)
    )
    actual = sorted(annotation.name for annotation in merge_entries(*entries).annotations)
    assert actual == sorted((local & remote) | (local - base) | (remote - base))


@pytest.fixture
def results(tmp_path):
    save_image(tmp_path / "in" / "a.png", draw_field(make_mixed_grid())[0])
    model = train_quick_model(QUICK_RECIPE.with_settings(segmenter="otsu"))
    return cc.run_batch("predict", tmp_path / "in", tmp_path / "out", model=model).folder


def open_as_reader(results, reader):
    viewer = ViewerModel()
    layers.open_study(viewer, results)
    layers.begin_reading(viewer, reader)
    return viewer


CONFLICTS = {
    "is 'A' there and 'B' here": lambda viewer, name: layers.teach_at(viewer, (20, 20), name),
    "was called 'A' there": layers.overrule,
    "regions were changed": lambda viewer, name: layers.set_regions(
        viewer, {name: [(0, 0), (0, 159), (159, 0)]}
    ),
}


@pytest.mark.parametrize("message", CONFLICTS)
def test_conflicting_export_is_refused_without_changing_results(results, message):
    viewers = {reader: open_as_reader(results, reader) for reader in "AB"}
    for reader, viewer in viewers.items():
        CONFLICTS[message](viewer, reader)
    layers.export(viewers["A"], results)
    expected = read_csv(results / "specimens.csv"), read_directory_files(results / "labels")
    with pytest.raises(cc.CellClassError, match=message):
        layers.export(viewers["B"], results)
    assert (
        read_csv(results / "specimens.csv"),
        read_directory_files(results / "labels"),
    ) == expected


def test_corrections_reapply_when_original_image_is_restored(results, tmp_path):
    viewer = open_as_reader(results, "A")
    layers.teach_at(viewer, (20, 20), "debris")
    layers.export(viewer, results)
    for seed, expected_count in ((1, 0), (0, 1)):
        save_image(tmp_path / "in" / "a.png", draw_field(make_mixed_grid(), seed)[0])
        cc.run_batch(
            "predict", tmp_path / "in", results, model=layers.workspace(viewer).study.model
        )
        classes = [row["class"] for row in read_csv(results / "cells.csv")]
        assert classes.count("debris") == expected_count

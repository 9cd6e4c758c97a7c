"""Slides in a study: on-demand segmentation, cell stores, corrections and centroblast counts."""

import json
import shutil

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import (
    PITCH,
    QUICK_RECIPE,
    compute_match_fraction,
    draw_field,
    make_mixed_grid,
    save_image,
    train_quick_model,
)

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.layers import slide_overlay
from napari_cellclass.pipeline.tiles import Tiler
from napari_cellclass.results import cell_source

KINDS = make_mixed_grid(1, (20, 24))
PIXELS, LABELS = draw_field(KINDS)
pytestmark = pytest.mark.usefixtures("small_limits")


@pytest.fixture(autouse=True)
def small_viewport_limits(monkeypatch):
    monkeypatch.setattr(slide_overlay, "_MAX_VIEWPORT_AREA", 520**2)
    monkeypatch.setattr(cell_source, "LIVE_TILE_SIZE", 128)


@pytest.fixture
def slide(tmp_path):
    return save_image(tmp_path / "a.tif", PIXELS, tile=(64, 64))


def get_cell_centre(row, column):
    return row * PITCH + PITCH // 2, column * PITCH + PITCH // 2


def move_camera(viewer, point, zoom=2):
    viewer.canvas.size = (400, 400)
    viewer.scene.camera.zoom = zoom
    viewer.scene.camera.center = point


def get_hover_class(viewer, point):
    (layer,) = (layer for layer in viewer.layers if layer.name.endswith("cells in view"))
    assert layer.visible
    return layer.get_status(point, world=True)["value"].partition("class: ")[2]


def annotate_cell_block(viewer, class_names=None):
    """Annotate a 3 x 3 block of cells whose central cell lies on a tile boundary."""
    for row, column in np.ndindex(3, 3):
        kind = KINDS[2 + row, 8 + column]
        assert layers.teach_at(
            viewer, get_cell_centre(2 + row, 8 + column), class_names[kind] if class_names else kind
        )


@pytest.mark.parametrize("source", ["file", "array"])
def test_slide_is_annotated_in_viewport_and_saved_without_copying_file(
    model_viewer, slide, tmp_path, source
):
    viewer = model_viewer
    if source == "file":
        (image,) = layers.open_image(viewer, slide)
    else:
        image = viewer.add_image(da.from_array(PIXELS, 256), name="a")
    move_camera(viewer, get_cell_centre(3, 9))
    layers.visible_region(viewer, image, QUICK_RECIPE)
    assert len(layers.workspace(viewer).view.cell_subset.cells) < KINDS.size / 4
    annotate_cell_block(viewer)
    move_camera(viewer, get_cell_centre(16, 20))
    layers.refresh(viewer)
    assert [
        get_hover_class(viewer, get_cell_centre(16, column)) for column in range(18, 23)
    ] == KINDS[16, 18:23].tolist()
    queue = layers.review_queue(viewer)
    assert len(queue) > 20
    layers.go_to_cell(viewer, queue, 0)
    assert LABELS[tuple(np.round(viewer.scene.camera.center[-2:]).astype(int))]

    model = layers.final_model(viewer)
    study_directory = layers.save_study(viewer, tmp_path / "work")
    assert (study_directory / "images").exists() == (source == "array")
    assert {
        *map(tuple, pd.read_csv(study_directory / "annotations.csv")[["y", "x"]].values // PITCH)
    } == {(2 + row, 8 + column) for row, column in np.ndindex(3, 3)}
    expected_cells = cc.train(study_directory).predict(cc.read_image(slide))
    assert (
        expected_cells["class"].tolist()
        == KINDS[*(expected_cells[["y", "x"]].values.T // PITCH).astype(int)].tolist()
    )
    run = layers.export(viewer, tmp_path / "out")
    cells = pd.read_csv(tmp_path / "out" / "cells.csv")
    assert run.cells == KINDS.size and compute_match_fraction(cells, expected_cells) == 1
    assert (cells["source"] == "taught").sum() == 9
    layers.open_study(viewer, study_directory)
    assert layers.final_model(viewer).description.classes == model.description.classes


def test_slide_results_are_corrected_and_exported_without_reanalysis(
    model_viewer, slide, tmp_path, monkeypatch
):
    viewer = model_viewer
    output_directory = tmp_path / "out"
    cc.run_batch("predict", slide, output_directory, model=train_quick_model())
    before = pd.read_csv(output_directory / "cells.csv")
    monkeypatch.setattr(Tiler, "analyse_tile", lambda *_: pytest.fail("a tile was analysed again"))
    study = layers.open_study(viewer, output_directory)
    densities = viewer.layers["a.tif densities"]
    assert densities.visible and densities.data[:12, :14, 3].all()
    move_camera(viewer, get_cell_centre(6, 6))  # where four tiles meet
    assert [get_hover_class(viewer, get_cell_centre(6, column)) for column in range(4, 9)] == KINDS[
        6, 4:9
    ].tolist()
    assert not densities.visible
    assert layers.teach_at(viewer, get_cell_centre(6, 6), "odd")
    layers.refresh(viewer)
    assert get_hover_class(viewer, get_cell_centre(6, 6)) == "odd"
    assert layers.workspace(viewer).annotation_counts == {"odd": (1, 1)}
    assert layers.specimen_call(viewer).cell_counts.counts["odd"] == 1

    for directory in (output_directory, tmp_path / "elsewhere"):
        layers.export(viewer, directory)
        after = pd.read_csv(directory / "cells.csv")
        (changed,) = after[after["class"] != before["class"]].itertuples()
        assert (round(changed.y), round(changed.x), changed.source) == (
            *get_cell_centre(6, 6),
            "taught",
        )
        assert (
            tifffile.imread(directory / "labels" / "a.tif")[get_cell_centre(6, 6)] == changed.label
        )
        assert (directory / "geojson" / "a.geojson").read_text().count('"odd"') == 1
    reopened = layers.open_study(viewer, tmp_path / "elsewhere")
    assert reopened.shown.record.annotations[0][:4] == study.shown.record.annotations[0][:4]
    layers.set_regions(viewer, {"corner": [(0, 0), (0, 279), (279, 279), (279, 0)]})
    assert layers.specimen_call(viewer).cell_counts.regions["corner"].cells == 49
    assert layers.export(viewer, tmp_path / "corner").cells == 49


def test_open_study_displays_classes_without_cell_store(model_viewer, slide, tmp_path):
    cc.run_batch("predict", slide, tmp_path / "out", model=train_quick_model())
    shutil.rmtree(tmp_path / "out" / ".cellclass" / "cells")  # release 0.1.0 wrote no cell store
    layers.open_study(model_viewer, tmp_path / "out")
    assert model_viewer.layers["a.tif densities"].data[:12, :14, 3].all()
    move_camera(model_viewer, get_cell_centre(6, 6))
    layers.refresh(model_viewer)
    assert get_hover_class(model_viewer, get_cell_centre(6, 6)) == KINDS[6, 6]


def test_count_centroblasts_grades_slide_from_ten_follicles(model_viewer, slide, tmp_path):
    viewer = model_viewer
    class_names = {"large": "centroblast", "small": "centrocyte"}
    (image,) = layers.open_image(viewer, slide)
    move_camera(viewer, get_cell_centre(3, 9))
    layers.visible_region(viewer, image, QUICK_RECIPE)
    layers.set_pixel_size(viewer, 2.6)  # 160 x 160 pixels just exceed one high-power field
    annotate_cell_block(viewer, class_names)
    layers.refresh(viewer)
    corners = [(160 * (index // 5) + 319.5, 160 * (index % 5) - 0.5) for index in range(10)]
    square = np.array([(0, 0), (0, 160), (160, 160), (160, 0)])
    layers.set_follicles(viewer, [corner + square for corner in corners])
    expected_count = int((KINDS[8:16, :20] == "large").sum())
    assert "only candidates" in layers.specimen_call(viewer).call.reason

    while not (audit_state := layers.count_centroblasts(viewer)).count.grade:
        page = audit_state.next_cells
        kinds = [
            KINDS[*(image.cells.centroids[row] // PITCH).astype(int)]
            for image, row in map(page.get_cell, range(len(page)))
        ]
        layers.answer_count(
            viewer, page, [kind == "large" for kind in kinds], audited=audit_state.auditing
        )
    overall = audit_state.count.overall
    assert overall.low == expected_count <= overall.high and audit_state.count.grade == "2"
    assert overall.fields == pytest.approx(10 * (160 * 0.0026) ** 2 / 0.159)

    layers.save_study(viewer, tmp_path / "work")
    layers.open_study(viewer, tmp_path / "work")
    layers.export(viewer, tmp_path / "out")
    row = pd.read_csv(tmp_path / "out" / "specimens.csv").iloc[0]
    assert (row["call"], row["grade_edition"]) == ("grade 2", "WHO 4th edition")
    assert (row["count_centroblast_confirmed"], row["count_centroblast_candidate"]) == (
        expected_count,
        0,
    )
    assert "count_centroblast" not in row


def test_export_marks_unconfirmed_centroblasts_as_candidates(model_viewer, tmp_path):
    image = model_viewer.add_image(PIXELS[:280, :280], name="a")
    cells = layers.use_cells(
        model_viewer, image, model_viewer.add_labels(LABELS[:280, :280]), QUICK_RECIPE
    )
    class_names = np.where(KINDS[0, :7] == "large", "centroblast", "other")
    layers.teach(cells, dict(enumerate(class_names, 1)))
    layers.export(model_viewer, tmp_path)
    count = (KINDS[1:7, :7] == "large").sum()
    features = json.loads((tmp_path / "geojson" / "a.geojson").read_text())["features"]
    geojson_classes = [feature["properties"]["classification"]["name"] for feature in features]
    assert geojson_classes.count("centroblast candidate") == count
    assert pd.read_csv(tmp_path / "cells.csv")["candidate"].sum() == count
    assert pd.read_csv(tmp_path / "specimens.csv")["count_centroblast_candidate"][0] == count
    assert cells.features["candidate"].sum() == count

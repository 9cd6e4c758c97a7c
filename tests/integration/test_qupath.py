"""QuPath's meaning of planes, ignored classes and TMA cores, in and out."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
from builders import QUICK_RECIPE, draw_field, make_mixed_grid, save_image, train_quick_model
from shapely.geometry import mapping

import napari_cellclass as cc
from napari_cellclass import layers

PIXELS, LABELS = draw_field(make_mixed_grid())  # 4 × 4 cells, one every 40 pixels


def build_feature(column_count, plane=None, **properties):
    """Return an annotation around the first `column_count` columns of cells."""
    geometry = mapping(shapely.box(0, 0, 40 * column_count, 160))
    if plane:
        geometry["plane"] = {"c": -1, "z": 0, "t": 0} | plane
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_inputs(directory, features, axis="T", labels=(LABELS,) * 3):
    save_image(
        directory / "a.tif",
        np.stack([PIXELS] * len(labels)),
        imagej=True,
        metadata={"axes": f"{axis}YX"},
    )
    save_image(directory / "a_masks.tif", np.stack(labels), photometric="minisblack")
    (directory / "a.geojson").write_text(json.dumps(features))
    return {"masks": "_masks", "regions": directory / "a.geojson"}


def run_prediction(directory, features, axis="T", **options):
    options |= write_inputs(directory, features, axis)
    run = cc.run_batch(
        "predict", directory / "a.tif", directory / "out", model=train_quick_model(), **options
    )
    assert not run.errors
    return pd.read_csv(directory / "out/cells.csv")


def read_exported(directory, kind):
    features = json.loads((directory / "out/geojson/a.geojson").read_text())["features"]
    return [feature for feature in features if feature["properties"]["objectType"] == kind]


# QuPath writes no plane for the first frame.
BY_FRAME = [build_feature(1, name="first"), build_feature(3, {"t": 2}, name="last")]


@pytest.mark.parametrize("tile", [None, 128])
def test_region_with_a_plane_applies_to_that_frame_only(tmp_path, tile):
    cells = run_prediction(tmp_path, BY_FRAME, tile=tile)
    assert cells.groupby(["frame", "region"]).size().to_dict() == {(0, "first"): 4, (2, "last"): 12}
    regions = pd.read_csv(tmp_path / "out/regions.csv")
    assert regions["cells"].tolist() == [4, 12]


def test_region_area_counts_only_its_frame(tmp_path):
    run_prediction(tmp_path, BY_FRAME, pixel_size=1)
    assert pd.read_csv(tmp_path / "out/regions.csv")["area_mm2"].tolist() == [0.0064, 0.0192]


def test_regions_apply_to_all_frames_if_none_has_a_plane(tmp_path):
    cells = run_prediction(tmp_path, [build_feature(2)])
    assert cells.groupby("frame").size().tolist() == [8, 8, 8]


def test_region_applies_to_one_z_plane_of_separate_planes(tmp_path):
    cells = run_prediction(tmp_path, [build_feature(2, {"z": 1})], "Z", stack="planes")
    assert cells.groupby("plane").size().to_dict() == {1: 8}


def test_3d_cell_belongs_to_the_regions_of_the_nearest_annotated_plane(tmp_path):
    upper, lower = LABELS * (LABELS <= 8), LABELS * (LABELS > 8)
    features = [build_feature(1, name="upper"), build_feature(3, {"z": 5}, name="lower")]
    blank = np.zeros_like(LABELS)
    options = write_inputs(tmp_path, features, "Z", [blank, upper, upper, lower, lower, blank])
    cc.run_batch("measure", tmp_path / "a.tif", tmp_path / "out", recipe=QUICK_RECIPE, **options)
    cells = pd.read_csv(tmp_path / "out/cells.csv")
    assert cells.groupby("region")["label"].agg(list).to_dict() == {
        "upper": [1, 5],
        "lower": [9, 10, 11, 13, 14, 15],
    }


def test_region_on_a_missing_frame_is_an_error(tmp_path):
    options = write_inputs(tmp_path, [build_feature(1, {"t": 3}, name="late")])
    run = cc.run_batch(
        "measure", tmp_path / "a.tif", tmp_path / "out", recipe=QUICK_RECIPE, **options
    )
    assert "'late' is at z=0, t=3, but the image ends at z=0, t=2" in run.errors[0]


@pytest.mark.parametrize(
    ("properties", "cell_count"),
    [
        ({"classification": "Fold*"}, 8),
        ({"classification": {"names": ["Tumor", "Fold*"]}}, 8),
        ({"classification": "Region*"}, 12),
    ],
)
def test_class_that_ends_in_an_asterisk_is_cut_out(tmp_path, properties, cell_count):
    cells = run_prediction(tmp_path, [build_feature(3), build_feature(1, **properties)])
    assert cells.groupby("frame").size().tolist() == [cell_count] * 3


def test_ignored_class_is_subtracted_only_from_its_frame(tmp_path):
    fold = build_feature(1, {"t": 1}, classification="Ignore*")
    cells = run_prediction(tmp_path, [build_feature(3), build_feature(3, {"t": 1}), fold])
    assert cells.groupby("frame").size().tolist() == [12, 8]


@pytest.mark.parametrize("has_annotation", [False, True])
def test_missing_tma_core_adds_no_cells(tmp_path, has_annotation):
    geometry = {"geometry": mapping(shapely.box(80, 0, 160, 160))}
    features = [
        build_feature(1, objectType="tmaCore", isMissing=False),
        build_feature(0, objectType="tmaCore", isMissing=True) | geometry,
    ]
    if has_annotation:
        features.append(build_feature(0, objectType="annotation") | geometry)
    assert run_prediction(tmp_path, features).groupby("frame").size().tolist() == [4] * 3


def test_exported_region_keeps_its_plane_and_colour(tmp_path):
    tumour = {"name": "Tumor", "color": [200, 0, 10]}
    run_prediction(tmp_path, [build_feature(1, {"t": 2}, classification=tumour)])
    (annotation,) = read_exported(tmp_path, "annotation")
    assert annotation["geometry"]["plane"] == {"c": -1, "z": 0, "t": 2}
    assert annotation["properties"]["classification"] == tumour


@pytest.mark.parametrize("tile", [None, 128])
def test_exported_cells_have_the_measurements_of_the_table(tmp_path, tile):
    cells = run_prediction(tmp_path, BY_FRAME, tile=tile)
    features = read_exported(tmp_path, "detection")
    measurements = pd.DataFrame([feature["properties"]["measurements"] for feature in features])
    assert {"label", "confidence", "p_large", "area", "intensity_mean"} <= set(measurements)
    np.testing.assert_allclose(measurements, cells[list(measurements)], rtol=1e-6)


def test_viewer_shows_and_edits_the_regions_of_the_current_frame(model_viewer, tmp_path):
    options = write_inputs(tmp_path, BY_FRAME)
    study = layers.open_folder(model_viewer, tmp_path / "a.tif", QUICK_RECIPE, **options)
    model_viewer.dims.set_current_step(0, 2)
    shapes = model_viewer.layers["regions"]
    assert shapes.features["name"].tolist() == ["last"]
    shapes.data = [shapes.data[0] / 2]
    regions = study.shown.record.regions
    assert [(item.name, item.position) for item in regions] == [("first", (0, 0)), ("last", (0, 2))]
    assert regions[1].geometry.area == pytest.approx(120 * 160 / 4)

"""QuPath's annotations through the command and the console, on fields and in tiles."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from builders import (
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    save_image,
    train_quick_model,
    write_class_directories,
)
from shapely.geometry import mapping, shape

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.study.status_text import describe_image, get_next_step_hint

KINDS = make_mixed_grid(0, (8, 12))  # a cell every 40 pixels
PIXELS, LABELS = draw_field(KINDS)
RING = shapely.box(0, 0, 200, 200) - shapely.box(80, 80, 120, 120)
PAIR = shapely.box(240, 0, 320, 40) | shapely.box(400, 240, 480, 320)
NESTED = shapely.box(0, 0, 80, 40)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model of the segmenter's outlines. One of exact masks finds their edge pixels novel."""
    directory = write_class_directories(tmp_path_factory.mktemp("training"))
    for path in directory.rglob("*_masks.*"):
        path.unlink()
    return cc.train(directory, QUICK_RECIPE)


@pytest.fixture
def cellclass(cellclass, model):
    model.save("m.cellclass")
    return cellclass


def build_feature(geometry, **properties):
    all_properties = {"objectType": "annotation", **properties}
    return {"type": "Feature", "geometry": mapping(geometry), "properties": all_properties}


def write_geojson(path, *features):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")
    return path


FEATURES = (
    build_feature(RING, name="=ring <b>", classification={"name": "Tumor"}),
    build_feature(PAIR, classification={"names": ["Stroma", "Near"]}),
    build_feature(NESTED, name="007"),
    build_feature(shapely.Point(5, 5), name="a point"),
    build_feature(shapely.box(200, 200, 240, 240), objectType="detection"),
)


def count_large_cells(area):
    ys, xs = np.indices(KINDS.shape) * 40 + 20
    return int((shapely.contains_xy(area, xs, ys) & (KINDS == "large")).sum())


def assert_expected_results(directory):
    regions = pd.read_csv(directory / "regions.csv", dtype={"region": str})
    assert list(regions)[:4] == ["specimen", "region", "cells", "area_mm2"]
    assert regions["region"].tolist() == ["'=ring <b>", "Stroma: Near 1", "007"]
    assert regions["cells"].tolist() == [24, 6, 2]
    assert regions["count_large"].tolist() == list(map(count_large_cells, (RING, PAIR, NESTED)))
    areas = [area.area * 0.0005**2 for area in (RING, PAIR, NESTED)]
    np.testing.assert_allclose(regions["area_mm2"], areas, rtol=1e-3)
    np.testing.assert_allclose(regions["per_mm2_large"], regions["count_large"] / areas, rtol=1e-3)
    cells, specimen = (
        pd.read_csv(directory / f"{name}.csv", dtype=str) for name in ("cells", "specimens")
    )
    assert cells["region"].value_counts().tolist() == [22, 6, 2]
    assert specimen[["call", "cells"]].values.tolist() == [["counted", "30"]]
    assert float(specimen["area_mm2"][0]) == pytest.approx(sum(areas[:2]), rel=0.01)
    labels = tifffile.imread(directory / "labels" / "a.tif")
    assert {*np.unique(labels)} == {0, *cells["label"].astype(int)}
    features = json.loads((directory / "geojson" / "a.geojson").read_text("utf-8"))["features"]
    assert [shape(feature["geometry"]).equals(RING) for feature in features[:2]] == [True, False]
    assert features[0]["properties"]["classification"] == {
        "name": "Tumor",
        "color": [128, 128, 128],
    }
    assert len(features) == 33 and all((RING | PAIR).covers(shape(f["geometry"])) for f in features)
    report = (directory / "report.html").read_text("utf-8")
    assert "=ring &lt;b&gt;" in report and "<b>" not in report and "50 µm</text>" in report


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("any.geojson", "--regions any.geojson"),
        ("qupath/a.png.geojson", "--regions qupath --tile 128"),
        ("in/a_roi.json", "--regions _roi"),
    ],
)
def test_only_regions_are_analysed(cellclass, tmp_path, file, options):
    save_image(tmp_path / "in" / "a.png", PIXELS)
    write_geojson(tmp_path / file, *FEATURES)
    cellclass(f"predict m.cellclass in -o out --pixel-size 0.5 {options}")
    assert_expected_results(tmp_path / "out")
    cellclass("predict m.cellclass in -o again --pixel-size 0.5 --regions out/geojson")
    assert pd.read_csv(tmp_path / "again" / "regions.csv")["cells"].tolist() == [24, 6, 2]
    cellclass("predict m.cellclass in -o out")
    assert not (tmp_path / "out" / "regions.csv").exists()


def test_console_regions_survive_save_and_export(model_viewer, model, tmp_path):
    image = model_viewer.add_image(PIXELS, name="a", scale=(0.5, 0.5), units=("um", "um"))
    layers.predict(model_viewer, model, image)
    layers.open_regions(model_viewer, write_geojson(tmp_path / "r.geojson", *FEATURES))
    shapes = model_viewer.layers["regions"]
    shapes.add_rectangles([[(200, 200), (230, 230)]])  # redrawing keeps holes, parts and classes
    assert shapes.features["name"].tolist()[-2:] == ["007", "region 1"]
    layers.rename_region(model_viewer, "region 1", None)
    layers.rename_region(model_viewer, "007", "other")
    layers.undo(model_viewer)
    class_layer = layers.refresh(model_viewer)
    assert class_layer.features["cells"].sum() == 30 and not class_layer.data[100, 100]
    layers.open_study(model_viewer, layers.save_study(model_viewer, tmp_path / "work"))
    layers.export(model_viewer, tmp_path / "out")
    assert_expected_results(tmp_path / "out")


def test_region_beyond_previous_run_is_segmented(model_viewer, tmp_path):
    path, regions = (
        save_image(tmp_path / "a.png", PIXELS),
        write_geojson(tmp_path / "r.geojson", build_feature(NESTED)),
    )
    cc.run_batch("predict", path, tmp_path / "out", model=train_quick_model(), regions=regions)
    layers.open_study(model_viewer, tmp_path / "out")
    layers.set_regions(model_viewer, [[(0, 0), (0, 159), (79, 159), (79, 0)]])
    assert layers.export(model_viewer, tmp_path / "again").cells == 8


def test_image_class_applies_only_inside_regions(tmp_path):
    for name, area in (("x", RING), ("y", PAIR)):
        save_image(tmp_path / name / "a.png", draw_field(KINDS, ord(name))[0])
        write_geojson(tmp_path / name / "a_r.geojson", build_feature(area))
    model = cc.train(tmp_path, train_quick_model().recipe, regions="_r")
    assert [info.cells for info in model.description.classes] == [24, 6]


def test_ignored_class_is_subtracted(tmp_path):
    ignored = build_feature(NESTED, classification={"name": "Ignore*"})
    regions = write_geojson(tmp_path / "r.geojson", build_feature(RING), ignored)
    path = save_image(tmp_path / "a.png", PIXELS)
    assert (
        cc.run_batch("segment", path, tmp_path / "out", recipe="cells", regions=regions).cells == 22
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "b.geojson is missing"),
        ('{"type": "FeatureCollection", "features": [{"geo', "is damaged"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [NaN, 1], [5, 5], [0, 0]]]}', "is damaged"),
        (json.dumps([FEATURES[3]]), "no annotation with an area"),
        (json.dumps(build_feature(shapely.box(900, 0, 999, 9), name="far")), "'far' lies outside"),
    ],
)
def test_image_with_invalid_regions_is_skipped(cellclass, tmp_path, content, cause):
    for name in "ab":
        save_image(tmp_path / "in" / f"{name}.png", PIXELS)
    good = write_geojson(tmp_path / "r" / "a.geojson", *FEATURES)
    if content:
        good.with_stem("b").write_text(content)
    output = cellclass("predict m.cellclass in -o out --regions r", status=1)
    assert cause in output and "1 counted, 1 review" in output
    assert "there are 2 images" in cellclass(f"measure in -o o --regions {good}", status=2)


def test_panel_reports_cells_in_regions_and_clipping(model_viewer):
    image = model_viewer.add_image(PIXELS, name="a")
    cells = layers.use_cells(model_viewer, image, model_viewer.add_labels(LABELS), QUICK_RECIPE)
    layers.set_regions(model_viewer, {"far": [(239, 399), (239, 900), (319, 900), (319, 399)]})
    layers.teach(cells, dict(enumerate(KINDS[0], 1)))
    layers.refresh(model_viewer)
    session = layers.workspace(model_viewer)
    output = describe_image(session.state, session.view.image)
    assert (
        output.startswith("96 cells, 4 of them in the regions") and "'far', only the part" in output
    )
    hint = get_next_step_hint(
        session.state, session.annotation_counts, session.view.image.stack, is_current=True
    )
    assert hint.startswith("Only cells in the regions")


def test_run_warns_of_clipped_region(tmp_path):
    regions = write_geojson(
        tmp_path / "a.geojson", build_feature(shapely.box(400, 0, 900, 80), name="far")
    )
    path, options = save_image(tmp_path / "a.tif", PIXELS), {"regions": regions, "pixel_size": 0.5}
    run = cc.run_batch("predict", path, tmp_path / "out", model=train_quick_model(), **options)
    assert any("'far', only the part" in note for note in run.notes)
    assert pd.read_csv(tmp_path / "out" / "regions.csv")["area_mm2"][0] == pytest.approx(0.04**2)

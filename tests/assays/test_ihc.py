"""DAB scores of synthetic fields with known optical densities."""

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from builders import save_image
from immunostains import PITCH, draw_dab_field
from scipy.stats import binomtest

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.assays.dab_scoring import score_cells
from napari_cellclass.assays.ihc import Scores
from napari_cellclass.features.families import Columns

DENSITY_BY_CLASS = {"negative": 0.0, "1+": 0.3, "2+": 0.5, "3+": 0.8}
CLASSES = np.random.default_rng(0).permutation(np.repeat(list(DENSITY_BY_CLASS), [18, 9, 6, 3]))
DENSITIES = pd.Series(CLASSES).map(DENSITY_BY_CLASS).to_numpy().reshape(6, 6)
H_SCORE = 100 * (9 + 2 * 6 + 3 * 3) / 36


def predict_specimen(directory, image, labels=None, model="ihc", **options):
    iio.imwrite(directory / "a.png", image)
    if labels is not None:
        save_image(directory / "a_masks.tif", labels)
        options["masks"] = "_masks"
    run = cc.run_batch("predict", directory / "a.png", directory / "out", model=model, **options)
    return run.specimens.iloc[0]


def open_field(viewer, image, labels):
    image_layer = viewer.add_image(image, rgb=True)
    cells = layers.use_cells(viewer, image_layer, viewer.add_labels(labels), "ihc")
    layers.refresh(viewer)
    return cells


@pytest.mark.parametrize(
    "options",
    [{}, {"white": (235, 215, 190)}, {"vectors": ((0.72, 0.62, 0.31), (0.32, 0.5, 0.8))}],
)
def test_classes_do_not_depend_on_white_or_stain_colours(options):
    cells = cc.load("ihc").predict(*draw_dab_field(DENSITIES, **options))
    assert cells["class"].tolist() == CLASSES.tolist()
    np.testing.assert_allclose(cells["dab_density"], DENSITIES.ravel(), atol=0.06)


def test_index_interval_equals_wilsons():
    scores = Scores.from_counts({"negative": 70, "1+": 20, "3+": 10, "stroma": 50})
    expected = binomtest(30, 100).proportion_ci(method="wilson")
    np.testing.assert_allclose(scores.positive_index, 100 * np.r_[0.3, expected], atol=0.01)
    assert (scores.cell_count, scores.h_score.value) == (100, pytest.approx(50))


def test_command_python_and_viewer_give_one_index(cellclass, model_viewer, tmp_path):
    image, _ = draw_dab_field(DENSITIES)
    in_python = predict_specimen(tmp_path, image)
    cellclass("predict ihc a.png -o command")
    layers.segment(model_viewer, layers.open_image(model_viewer, tmp_path / "a.png")[0])
    for row in (
        in_python,
        pd.read_csv("command/specimens.csv").iloc[0],
        layers.export(model_viewer, tmp_path / "viewer").specimens.iloc[0],
    ):
        assert (row["call"], row["scored_cells"], row["positive_index"]) == ("counted", 36, 50)
        assert row["h_score"] == pytest.approx(H_SCORE, abs=0.01)


def test_field_without_dab_has_index_zero(tmp_path):
    assert predict_specimen(tmp_path, draw_dab_field(np.zeros((6, 6)))[0])["positive_index"] == 0


def test_haematoxylin_and_eosin_has_index_near_zero():
    image = cc.read_image(cc.sample_table("he").parent / "he" / "follicle.tif")
    assert (cc.load("ihc").predict(image)["class"] != "negative").mean() < 0.02


def test_field_without_cells_needs_review(tmp_path):
    row = predict_specimen(tmp_path, np.full((256, 256, 3), 240, np.uint8))
    assert row["call"] == "review" and pd.isna(row["positive_index"])


@pytest.mark.parametrize("compartment", ["cytoplasm", "membrane"])
def test_extranuclear_stain_needs_its_compartment(tmp_path, compartment):
    densities = np.repeat([[0.0], [0.7]], 4, axis=0).repeat(6, axis=1)
    field = draw_dab_field(densities, compartment=compartment)
    row = predict_specimen(tmp_path, *field)
    assert row["call"] == "review" and "outside the nucleus" in row["reason"]
    model = cc.load("ihc").with_settings(compartment=compartment)
    row = predict_specimen(tmp_path, *field, model=model)
    assert (row["call"], row["positive_index"]) == ("counted", 50)


def test_saved_threshold_model_keeps_its_thresholds(tmp_path):
    cc.load("ihc").with_settings(dab_thresholds=(0.4, 0.9, 1.0)).save(tmp_path / "m.cellclass")
    cells = cc.load(tmp_path / "m.cellclass").predict(*draw_dab_field(DENSITIES))
    assert cells["class"].tolist() == np.where(DENSITIES > 0.4, "1+", "negative").ravel().tolist()


def test_descending_thresholds_are_refused():
    with pytest.raises(cc.CellClassError, match="ascending"):
        cc.get_recipe("ihc", dab_thresholds=(0.4, 0.2, 0.6))


def test_tiles_give_the_scores_and_hot_spot_of_the_whole_image(tmp_path):
    densities = np.zeros((24, 44))
    densities[:, :22] = 0.5
    field = draw_dab_field(densities)
    rows = [predict_specimen(tmp_path, *field, tile=tile) for tile in (None, 512)]
    pd.testing.assert_series_equal(*(row.filter(regex="index|score|hot") for row in rows))
    assert rows[0]["positive_index"] == 50 and rows[0]["hot_spot_index"] > 85


def test_annotated_stroma_is_left_out_of_the_index(model_viewer, tmp_path):
    densities = np.vstack([DENSITIES, np.zeros((6, 6))])
    radii = np.repeat([10, 5], 6)[:, None]
    open_field(model_viewer, *draw_dab_field(densities, radii=radii))
    for top, name in ((0, "tumour"), (9 * PITCH, "stroma")):
        bottom, right = top + 3 * PITCH, 6 * PITCH
        area = [(top, 0), (top, right), (bottom, right), (bottom, 0)]
        assert layers.annotate_area(model_viewer, [area], name) == 18
    row = layers.export(model_viewer, tmp_path / "out").specimens.iloc[0]
    assert (row["count_stroma"], row["scored_cells"], row["positive_index"]) == (36, 36, 50)


def test_click_corrects_one_score_without_training(model_viewer, tmp_path):
    cells = open_field(model_viewer, *draw_dab_field(DENSITIES))
    layers.teach(cells, {int(np.argmax(CLASSES == "3+")) + 1: "negative"})
    row = layers.export(model_viewer, tmp_path / "out").specimens.iloc[0]
    assert row[["count_negative", "count_1+", "count_3+"]].tolist() == [19, 9, 2]


@pytest.mark.parametrize("stored", ["study", "out"])
def test_thresholds_and_case_details_survive_reopening(model_viewer, tmp_path, stored):
    iio.imwrite(tmp_path / "a.png", draw_dab_field(DENSITIES)[0])
    layers.segment(model_viewer, layers.open_image(model_viewer, tmp_path / "a.png")[0])
    layers.set_recipe(model_viewer, dab_thresholds=(0.4, 0.6, 0.9))
    layers.set_case(model_viewer, number="=H27-1", block="A2", comment="<b>crushed</b>")
    layers.save_study(model_viewer, tmp_path / "study")
    layers.export(model_viewer, tmp_path / "out")
    viewer = type(model_viewer)()
    layers.open_study(viewer, tmp_path / stored)
    row = layers.export(viewer, tmp_path / "again").specimens.iloc[0]
    assert (row["positive_index"], row["block"]) == (25, "A2")
    report = (tmp_path / "again" / "report.html").read_text("utf-8")
    assert report.index("=H27-1") < report.index("&lt;b&gt;crushed") < report.index("Appendix")
    assert ",=H27" not in (tmp_path / "again" / "specimens.csv").read_text("utf-8")


def test_tumour_classifier_does_not_select_cells_by_their_stain(model_viewer, tmp_path):
    """Only positive tumour cells are annotated, so a classifier of colour would give 100%."""
    densities = np.vstack([np.tile([0.6, 0], (4, 3)), np.zeros((4, 6))])
    cells = open_field(
        model_viewer, *draw_dab_field(densities, radii=np.repeat([10, 5], 4)[:, None])
    )
    layers.teach(cells, dict.fromkeys(range(1, 25, 2), "tumour"))
    layers.teach(cells, dict.fromkeys(range(31, 49), "stroma"))
    assert layers.export(model_viewer, tmp_path / "out").specimens["positive_index"].item() == 50


def test_uncertain_cell_is_scored_although_stroma_is_more_probable():
    cells = pd.DataFrame({"class": "stroma", "uncertain": [False, True], "confidence": 0.7})
    features = Columns(("dab_density", "dab_membrane"), np.array([[0.8, 0], [0.8, 0]]))
    assert score_cells(cells, features, cc.get_recipe("ihc"))["class"].tolist() == ["stroma", "3+"]


@pytest.mark.parametrize("tile", [None, 256])
def test_tissue_area_spans_the_nuclei_and_excludes_glass(tmp_path, tile):
    image, labels = draw_dab_field(np.zeros((16, 24)), radii=np.repeat([8, 0], 12))
    row = predict_specimen(tmp_path, image, labels, pixel_size=0.5, tile=tile)
    assert row["area_mm2"] == pytest.approx(16 * 12 * (PITCH * 0.5e-3) ** 2, rel=0.08)

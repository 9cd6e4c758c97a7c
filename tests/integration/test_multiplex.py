"""Multiplex images: the nuclear channel, marker gates, features by channel, masks and exports."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import save_image, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from multiplex import draw_discs, draw_markers, expose, save_channels
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from scipy import ndimage

import napari_cellclass as cc
from napari_cellclass import CellClassError, layers
from napari_cellclass.classification.automatic_threshold import estimate_threshold
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.stack import Plane
from napari_cellclass.results import table_formats

CHANNELS, NUCLEI = draw_markers()
PIXELS = np.stack(list(CHANNELS.values()))
LABELS = np.arange(1, 26)
CLASSES = [f"CD3{'-+'[label % 2]} Ki67{'-+'[label % 3 == 0]}" for label in LABELS.tolist()]
GATES = cc.create_threshold_model({"CD3": None, "Ki67": 500}, compartments={"CD3": "cytoplasm"})


def read_cells(directory):
    return pd.read_csv(directory / "cells.csv").sort_values(
        ["image", "y", "x"], key=_round_position
    )


def _round_position(column):
    return column // 40 if column.dtype.kind == "f" else column


@pytest.fixture
def plate(tmp_path):
    """Two wells of two sites. B02 has no CD3."""
    for seed, name in enumerate(["A01_s1", "A01_s2", "B02_s1", "B02_s2"]):
        channels = draw_markers(seed)[0] | ({"CD3": expose(0 * NUCLEI, seed)} if seed > 1 else {})
        save_channels(
            tmp_path / f"plate/{name}.ome.tif", channels, PhysicalSizeX=0.5, PhysicalSizeY=0.5
        )
    return tmp_path / "plate"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("pDNA-PK Hoechst", 1),
        ("PanCK DNA1 DNA2", 1),
        ("nucleolin 191Ir", 1),
        ("Nuclei DAPI", 1),
        ("DNA-PKcs anti-DNA dsDNA", None),
    ],
)
def test_counterstain_is_found_by_name(names, expected):
    plane = Plane(np.zeros((len(names.split()), 4, 4)), tuple(names.split()))
    assert ChannelSelector(plane).find_counterstain_index() == expected


def draw_distractor(kind):
    cells = draw_discs(17) > 0
    rng = np.random.default_rng(0)
    signals = {
        "relief": 20000
        + 4000 * ndimage.sobel(ndimage.gaussian_filter(1.0 * cells + (NUCLEI > 0), 1.5)),
        "whole cells": 3000 * cells,
        "rings": 3000 * (cells & (NUCLEI == 0)),
        "some nuclei": 3000 * (NUCLEI % 2),
        "spots": 3000 * ndimage.binary_dilation((rng.random(cells.shape) < 0.02) & (NUCLEI > 0)),
    }
    return expose(signals[kind])


@pytest.mark.parametrize("kind", ["relief", "whole cells", "rings", "some nuclei", "spots"])
def test_nuclear_channel_is_found_by_content(kind):
    labels = cc.segment(np.stack([draw_distractor(kind), CHANNELS["DNA1"]]), "cells")
    np.testing.assert_array_equal(labels, cc.segment(CHANNELS["DNA1"], "cells"))


def test_run_reports_one_nuclear_channel_for_all_images(tmp_path):
    for name in "ab":
        save_channels(tmp_path / f"in/{name}.tif", {"x": CHANNELS["CD3"], "y": CHANNELS["DNA1"]})
    run = cc.run_batch("segment", tmp_path / "in", tmp_path / "out", recipe="cells")
    assert run.readings == ("channels x, y; cells found in y; pixel size unknown",)
    assert run.cells == 50


def train_on_ki67(directory, **settings):
    rows = [
        (
            save_channels(directory / "a.tif", CHANNELS),
            save_image(directory / "m.tif", NUCLEI),
            label,
            name,
        )
        for label, name in zip(LABELS, np.where(LABELS % 3, "resting", "dividing"), strict=True)
    ]
    table = pd.DataFrame(rows, columns=["image", "mask", "label", "class"])
    return cc.train(table, "cells", **{"features": ["shape", "intensity", "cytoplasm"]} | settings)


def test_model_runs_on_renamed_channels(tmp_path, cellclass):
    model = train_on_ki67(tmp_path)
    model.save(tmp_path / "m.cellclass")
    path = save_channels(
        tmp_path / "b.tif", dict(zip(["CD3", "Hoechst", "Ki67"], PIXELS, strict=True))
    )
    with pytest.raises(CellClassError, match=r"'DNA1' is needed.*--channel-names"):
        model.predict(cc.read_image(path))
    cells = model.predict(cc.read_image(path), channel_names=list(CHANNELS), segment_channel=2)
    cellclass("predict m.cellclass b.tif --channel-names CD3,DNA1,Ki67 -o out")
    assert (cells["class"] == "dividing").sum() == 8
    assert pd.read_csv(tmp_path / "out/cells.csv")["class"].tolist() == cells["class"].tolist()


def test_gates_give_marker_columns_and_their_combination(tmp_path):
    GATES.save(tmp_path / "m.cellclass")
    cells = cc.load(tmp_path / "m.cellclass").predict(PIXELS, NUCLEI, channel_names=list(CHANNELS))
    assert cells["class"].tolist() == CLASSES
    assert cells["CD3_positive"].tolist() == (LABELS % 2 == 1).tolist()
    assert (
        cc.create_threshold_model({3: 500}).predict(PIXELS, NUCLEI)["channel3_positive"].sum() == 8
    )


def test_gate_refines_one_trained_class(tmp_path):
    model = cc.create_threshold_model(
        {"CD3": 500},
        compartments={"CD3": "cell"},
        model=train_on_ki67(tmp_path),
        gated_class="dividing",
    )
    cells = model.predict(cc.read_image(tmp_path / "a.tif"), NUCLEI)
    assert set(model.classes) == {"dividing CD3-", "dividing CD3+", "resting"}
    assert cells["class"][[0, 2, 5]].tolist() == ["resting", "dividing CD3+", "dividing CD3-"]


def test_gates_agree_in_command_python_and_viewer(plate, tmp_path, cellclass, model_viewer):
    cellclass("predict markers plate --gate CD3:cytoplasm --gate Ki67=500 -o command")
    run = cc.run_batch("predict", plate, tmp_path / "python", model=GATES)
    layers.open_folder(model_viewer, plate)
    layers.set_gate(model_viewer, "cd3", compartment="cytoplasm")
    layers.set_gate(model_viewer, 3, 500)
    for index in range(4):
        layers.show_image(model_viewer, index)
    layers.export(model_viewer, tmp_path / "viewer")
    for name in ("command", "python", "viewer"):
        cells = read_cells(tmp_path / name)
        assert (
            cells["class"].tolist()
            == CLASSES * 2 + [name.replace("3+", "3-") for name in CLASSES] * 2
        )
    assert (
        f"Automatic threshold: {layers.workspace(model_viewer).study.recipe.gates[0]}." in run.notes
    )
    assert run.specimens["count_CD3+ Ki67+"].tolist() == [8, 0]
    assert not {"vote", "code", "intensity", "titre"} & {*run.specimens}


def test_run_counts_the_combinations_of_many_gates(tmp_path):
    markers = {f"m{bit}": expose(900 * (NUCLEI >> bit % 5 & 1), bit) for bit in range(9)}
    save_channels(tmp_path / "a.tif", {"DAPI": CHANNELS["DNA1"], **markers})
    model = cc.create_threshold_model(dict.fromkeys(markers, 400))
    for tile in (None, 128):
        run = cc.run_batch("predict", tmp_path / "a.tif", tmp_path / "out", model=model, tile=tile)
        assert run.specimens.filter(like="count_").iloc[0].value_counts()[1] == 25


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from([0, 0.01, 0.1, 0.5, 0.9, 0.99, 1]), st.integers(0, 99), st.floats(0.01, 50))
def test_automatic_threshold_separates_populations_of_any_share(share, seed, gain):
    rng = np.random.default_rng(seed)
    is_positive = np.arange(600) < 600 * share
    values = 100 + np.where(is_positive, 1500, 40) * rng.lognormal(0, 0.35, 600)
    threshold, _ = estimate_threshold(gain * values, gain * 100, gain * 10)
    assert ((gain * values > threshold) == is_positive).mean() > 0.985


def test_panel_gates_marker_by_dragging(plate, gui):
    pane = gui.open_widget("Cell classifier").images.markers
    layers.open_folder(gui.viewer, plate)
    gui.wait_until_idle()
    for _ in range(3):
        QTest.keyClick(pane.marker, Qt.Key.Key_End)
        gui.wait_until_idle()
    gui.wait_until(lambda: pane.summary.text() == "Ki67: 8 of 25 cells are positive.")
    position = QPoint(pane.histogram.width() - 1, 40)
    QTest.mouseClick(pane.histogram, Qt.MouseButton.LeftButton, pos=position)
    gui.wait_until_idle()
    assert set(gui.workspace.view.labels_layer.features["class"][1:]) == {"Ki67-"}
    gui.click_button(pane.automatic)
    assert (gui.workspace.view.labels_layer.features["class"] == "Ki67+").sum() == 8
    gui.click_button(pane.remove)
    assert not gui.workspace.study.classes


def test_annotations_refine_gated_classes_in_the_viewer(plate, model_viewer):
    layers.open_folder(model_viewer, plate)
    layers.set_gate(model_viewer, "Ki67", 500)
    layers.teach_at(model_viewer, (20, 20), "Ki67+")
    layers.refresh(model_viewer)
    study = layers.workspace(model_viewer).study
    assert not study.model.has_classifier
    for x, name in zip((20, 60, 100, 140, 180), ["T", "other"] * 3, strict=False):
        layers.teach_at(model_viewer, (20, x), name)
    layers.refresh(model_viewer)
    classes = layers.workspace(model_viewer).view.labels_layer.features["class"][1:]
    assert set(classes) == {f"{name} Ki67{sign}" for name in ("T", "other") for sign in "+-"}


def test_intensity_features_match_numpy():
    cells = cc.measure(
        PIXELS, NUCLEI, "cells", cell_labels=draw_discs(17), channel_names=list(CHANNELS)
    )
    for row in (0, 7):
        nucleus, cell = (
            CHANNELS["CD3"][row + 1 == NUCLEI],
            CHANNELS["CD3"][draw_discs(17) == row + 1],
        )
        actual = cells.loc[
            row, ["intensity_integrated_CD3", "intensity_median_CD3", "cell_mean_CD3"]
        ]
        np.testing.assert_allclose(
            actual.astype(float), [nucleus.sum(), np.median(nucleus), cell.mean()]
        )


def test_many_channels_get_compact_features_unless_they_are_named():
    pixels = np.repeat(PIXELS, 3, axis=0)
    compact = cc.measure(pixels, NUCLEI, "cells", channel_axis=0)
    full = cc.measure(pixels, NUCLEI, "cells", channel_axis=0, features=cc.Recipe().features)
    assert compact.filter(like="_channel9").shape[1] == 8
    assert full.filter(like="_channel9").shape[1] > 150
    pd.testing.assert_frame_equal(compact, full[compact.columns])


def test_features_option_selects_families_and_channels(plate, cellclass, tmp_path):
    cellclass("measure plate --features intensity:Ki67+1,cytoplasm:CD3 -o out")
    means = read_cells(tmp_path / "out").filter(regex="^(intensity|cytoplasm)_mean")
    assert list(means) == ["intensity_mean_CD3", "intensity_mean_Ki67", "cytoplasm_mean_CD3"]
    assert (means["intensity_mean_Ki67"] > 500).sum() == 32


def test_range_check_ignores_channels_that_the_model_does_not_use(tmp_path):
    model = train_on_ki67(tmp_path, features="intensity:Ki67")
    gains = {"usual": {}, "other": {"CD3": 3, "DNA1": 3}, "doubled": dict.fromkeys(CHANNELS, 2)}
    for name, gain in gains.items():
        channels = {key: pixels * np.uint16(gain.get(key, 1)) for key, pixels in CHANNELS.items()}
        save_channels(tmp_path / f"in/{name}.tif", channels)
    run = cc.run_batch("predict", tmp_path / "in", tmp_path / "out", model=model)
    calls = run.specimens.set_index("specimen")["call"].to_dict()
    assert calls == {"usual": "counted", "other": "counted", "doubled": "review"}


@pytest.mark.parametrize(
    "mask", [NUCLEI % 4 + (NUCLEI > 0), (NUCLEI - 1) % 24 + 1], ids=["classes", "overflow"]
)
def test_objects_that_share_a_label_are_separate_cells(mask):
    cells = cc.measure(CHANNELS["DNA1"], mask * (NUCLEI > 0), features=["shape"])
    assert cells["area"].tolist() == [(NUCLEI == 1).sum()] * 25


def test_adjacent_fragments_of_a_label_stay_one_cell():
    mask = NUCLEI.copy()
    mask[20, :], mask[0, 199] = 0, 1
    assert (
        cc.measure(CHANNELS["DNA1"], mask, features=["shape"])["label"].tolist() == LABELS.tolist()
    )


def test_ring_mask_bounds_the_cytoplasm():
    rings = draw_discs(12) * (draw_discs(10) == 0)
    cells = cc.measure(100 + 900 * (rings > 0), NUCLEI, features=["cytoplasm"], cell_labels=rings)
    assert cells["cytoplasm_mean_grey"].tolist() == [1000] * 25


def test_small_field_is_not_a_crop(tmp_path):
    save_image(tmp_path / "a.tif", CHANNELS["DNA1"][::2, ::2])
    assert cc.run_batch("segment", tmp_path / "a.tif", tmp_path / "out", recipe="cells").cells == 25


def test_run_rejects_stack_of_unstated_kind_that_repeats_cells(tmp_path):
    save_image(tmp_path / "a.tif", np.stack([CHANNELS["DNA1"]] * 5), photometric="minisblack")
    (error,) = cc.run_batch("segment", tmp_path / "a.tif", tmp_path / "out", recipe="cells").errors
    assert "show the same cells" in error and "--stack z" in error


def test_time_lapse_counts_each_cell_once_and_has_times(tmp_path):
    metadata = {"axes": "TYX", "finterval": 2, "tunit": "min"}
    tifffile.imwrite(
        tmp_path / "a.tif", np.stack([CHANNELS["DNA1"]] * 3), imagej=True, metadata=metadata
    )
    model = cc.create_threshold_model({1: 500})
    run = cc.run_batch("predict", tmp_path / "a.tif", tmp_path / "out", model=model)
    assert run.specimens["cells"].tolist() == [25]
    assert read_cells(tmp_path / "out").groupby("time_s").size().to_dict() == {
        0: 25,
        120: 25,
        240: 25,
    }


@pytest.fixture
def treatments(tmp_path):
    rows = (
        ["well", "drug", "dose", "lot", "class"],
        ["A1", "=<b>", 1.5, "007", 1],
        ["B2", "DMSO", 0, "8", 2],
    )
    return write_table(tmp_path / "treatments.csv", *rows)


def test_parquet_and_report_have_the_plate_table(plate, treatments, cellclass, tmp_path):
    options = "--gate Ki67 --plate-table treatments.csv --table-format parquet"
    cellclass(f"predict markers plate {options} -o out")
    cells = pd.read_parquet(tmp_path / "out/cells.parquet")
    assert cells.loc[0, ["drug", "dose", "lot", "class_original"]].tolist() == [
        "=<b>",
        1.5,
        "007",
        1,
    ]
    np.testing.assert_allclose(cells["x_um"], cells["x"] / 2, atol=0.001)
    pd.testing.assert_series_equal(cells["area"], pd.read_csv(tmp_path / "out/cells.csv")["area"])
    assert pd.read_csv(tmp_path / "out/specimens.csv")["dose"].tolist() == [1.5, 0]
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert 'title="A01; drug: =&lt;b&gt;; dose: 1.5; lot: 007; class: 1; 32.0">32<' in report


def test_anndata_has_features_observations_and_positions(plate, treatments, tmp_path):
    anndata = pytest.importorskip("anndata")
    cc.run_batch(
        "predict", plate, tmp_path / "out", model=GATES, plate_table=treatments, table_format="h5ad"
    )
    data = anndata.read_h5ad(tmp_path / "out/cells.h5ad")
    cells = pd.read_csv(tmp_path / "out/cells.csv", index_col="cell_id")
    assert data.obs_names.tolist() == cells.index.tolist()
    assert {"area", "cell_mean_CD3"} <= {*data.var_names}
    assert {"class", "dose", "well", "confidence", "CD3_positive"} <= {*data.obs}
    np.testing.assert_allclose(data.X, cells[data.var_names], rtol=1e-6)
    np.testing.assert_allclose(data.obsm["spatial"], cells[["x_um", "y_um"]])


def test_missing_library_stops_the_run_before_it_starts(plate, tmp_path, monkeypatch):
    monkeypatch.setattr(
        table_formats, "find_spec", lambda name: None if name == "anndata" else name
    )
    with pytest.raises(CellClassError, match=r"needs the package anndata.*pip install"):
        cc.run_batch("measure", plate, tmp_path / "out", table_format="h5ad")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("spread", [0, 0.9], ids=["all bright", "continuous"])
def test_ambiguous_marker_needs_a_number_except_in_the_viewer(spread, tmp_path, model_viewer):
    nuclei = draw_discs(9, 14)
    levels = np.r_[0, 1000 * np.random.default_rng(0).lognormal(0, spread, nuclei.max())]
    channels = {"DAPI": expose(900 * (nuclei > 0)), "Ki67": expose(levels[nuclei])}
    path = save_channels(tmp_path / "in/a.ome.tif", channels)
    model = cc.create_threshold_model({"Ki67": None})
    with pytest.raises(cc.CellClassError, match="--gate Ki67=NUMBER"):
        cc.run_batch("predict", path, tmp_path / "out", model=model)
    study = layers.open_folder(model_viewer, path.parent)
    layers.set_gate(model_viewer, "Ki67")
    layers.refresh(model_viewer)
    assert 100 < study.recipe.gates[0].threshold < levels.max() + 100


def test_numbered_gate_follows_its_marker_across_channel_orders(tmp_path):
    save_channels(tmp_path / "in/a.ome.tif", CHANNELS)
    save_channels(tmp_path / "in/b.ome.tif", dict(reversed(CHANNELS.items())))
    model = cc.create_threshold_model({3: 500})
    run = cc.run_batch("predict", tmp_path / "in", tmp_path / "out", model=model)
    assert run.specimens["count_Ki67+"].tolist() == [8, 8]


def test_channel_names_cannot_move_a_name_to_another_channel(tmp_path):
    image = cc.read_image(save_channels(tmp_path / "a.ome.tif", CHANNELS))
    with pytest.raises(cc.CellClassError, match="the name Ki67 to another"):
        GATES.predict(image, NUCLEI, channel_names=["Ki67", "DNA1", "CD3"])


def test_doses_are_not_joined_as_wavelengths(tmp_path):
    for name in ("taxol_400nM", "taxol_500nM"):
        save_image(tmp_path / f"in/{name}.tif", CHANNELS["DNA1"])
    assert cc.run_batch("segment", tmp_path / "in", tmp_path / "out").images == 2


def test_well_that_lacks_the_last_time_point_stops_the_run(tmp_path):
    for column, time in ((1, 1), (1, 2), (2, 1)):
        save_image(tmp_path / f"in/r01c0{column}f01p01-ch1sk{time}fk1fl1.tiff", CHANNELS["DNA1"])
    with pytest.raises(cc.CellClassError, match=r"r01c02.* time point 2"):
        cc.run_batch("segment", tmp_path / "in", tmp_path / "out")


def test_export_names_the_images_without_cells(plate, model_viewer, tmp_path, caplog):
    layers.open_folder(model_viewer, plate)
    layers.set_gate(model_viewer, "Ki67", 500)
    assert layers.export(model_viewer, tmp_path / "out").images == 1
    assert "Not exported, as they have no cells yet: A01_s2" in caplog.text


def test_numbered_gate_takes_its_channel_name_in_python():
    pixels, *_ = draw_markers()
    model = cc.create_threshold_model({3: 500})
    cells = model.predict(pixels, channel_names=["DAPI", "CD3", "Ki67"])
    assert set(cells["class"]) == {"Ki67+", "Ki67-"}

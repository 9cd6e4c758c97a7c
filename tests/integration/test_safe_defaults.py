"""Inputs on which a default could silently give a wrong result."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import (
    QUICK_ANA_RECIPE,
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    save_field,
    save_image,
    train_quick_model,
)
from containers import write_micro_manager, write_nd2
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.datasets.options import DatasetOptions


def get_calls(run):
    return dict(run.specimens[["specimen", "call"]].to_numpy())


@pytest.mark.parametrize("is_trained_on_rgb", [True, False])
def test_counterstain_is_not_used_for_negative_stain(tmp_path, is_trained_on_rgb):
    for kind in ("large", "small"):
        pixels = draw_field(make_uniform_grid(kind))[0]
        green = np.dstack([0 * pixels, pixels, 0 * pixels])
        save_image(tmp_path / "set" / kind / "a.png", green if is_trained_on_rgb else pixels)
    model = cc.train(tmp_path / "set", QUICK_ANA_RECIPE)
    faint = np.random.default_rng(0).integers(3, 6, pixels.shape, np.uint8)
    with pytest.raises(cc.CellClassError, match="green and blue"):
        model.predict(np.dstack([0 * pixels, faint, pixels]))


def test_bright_marker_does_not_hide_other_cells():
    nuclei, labels = draw_field(make_uniform_grid("large"), brightness=45)
    marker = np.where(np.isin(labels, [1, 6, 11]), 240, 0).astype(np.uint8)
    for image in (np.stack([nuclei, marker]), np.dstack([0 * nuclei, marker, nuclei])):
        assert cc.segment(image, "cells").max() == labels.max()


def test_slide_in_two_class_directories_is_one_specimen(tmp_path):
    for kind in ("large", "small"):
        for slide in ("s1", "s2"):
            save_field(tmp_path / kind / slide / "a.png", make_uniform_grid(kind))
    entries = read_dataset(tmp_path, DatasetOptions(specimen_from="folder"), classes=True).records
    assert [entry.specimen for entry in entries] == ["s1", "s2", "s1", "s2"]


def test_uncertain_cells_send_specimen_to_review(tmp_path):
    save_field(tmp_path / "in" / "tie.png", [["large", "small"] * 2] * 4)
    save_field(tmp_path / "in" / "odd.png", make_uniform_grid("large"), brightness=40)
    save_field(tmp_path / "in" / "plain.png", make_uniform_grid("large"), seed=9)
    run = cc.run_batch(
        "predict", tmp_path / "in", tmp_path / "out", model=train_quick_model(), masks="_masks"
    )
    assert get_calls(run) == {"odd": "review", "plain": "counted", "tie": "counted"}


def test_call_override_follows_its_images(tmp_path):
    for plate in ("p1", "p2"):
        save_field(tmp_path / plate / "A1.png", make_uniform_grid("large"), seed=9)

    def predict(*plates):
        inputs = [tmp_path / plate for plate in plates]
        return cc.run_batch(
            "predict", inputs, tmp_path / "out", model=train_quick_model(), masks="_masks"
        )

    predict("p1")
    cc.overrule(tmp_path / "out", "A1", "small")
    assert get_calls(predict("p1", "p2")) == {"p1/A1": "small", "p2/A1": "counted"}
    other = predict("p2")
    assert get_calls(other) == {"A1": "counted"} and "not used" in other.notes[0]


def test_invalid_option_leaves_results_unchanged(tmp_path):
    save_image(tmp_path / "a.png", draw_field(make_mixed_grid())[0])
    cc.run_batch("measure", tmp_path / "a.png", tmp_path / "out", recipe=QUICK_RECIPE)
    before = (tmp_path / "out" / "cells.csv").read_bytes()
    with pytest.raises(cc.CellClassError, match=r"nothing was changed.*'7'"):
        cc.run_batch(
            "measure", tmp_path / "a.png", tmp_path / "out", recipe=QUICK_RECIPE, channel="7"
        )
    assert (tmp_path / "out" / "cells.csv").read_bytes() == before


def test_noiseless_image_is_not_called_faint(tmp_path):
    save_image(
        tmp_path / "a.png",
        np.where(draw_field(make_uniform_grid("large"))[1], 160, 10).astype(np.uint8),
    )
    model = train_quick_model(QUICK_ANA_RECIPE)
    run = cc.run_batch("predict", tmp_path / "a.png", tmp_path / "out", model=model)
    assert run.specimens["leading"][0] == "large"


def test_green_rgb_is_measured_on_green_channel():
    pixels, labels = draw_field(make_mixed_grid())
    table = cc.measure(np.dstack([0 * pixels, pixels, 0 * pixels]), labels, features="intensity")
    assert table["intensity_mean"][0] == pytest.approx(pixels[labels == 1].mean())


FIELD, FIELD_LABELS = draw_field(make_mixed_grid())


def save_calibrated_field(path, pixel_size, seed=0, channels=("DAPI",)):
    pixels = np.stack([draw_field(make_mixed_grid(seed), seed)[0]] * len(channels))
    metadata = {"axes": "CYX", "Channel": {"Name": list(channels)}}
    if pixel_size:
        metadata |= {"PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size}
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, pixels, ome=True, metadata=metadata)


def test_array_functions_reject_stack_of_unstated_kind_that_repeats_cells():
    stack = np.stack([FIELD] * 5)
    for analyse in (cc.segment, cc.measure, train_quick_model().predict):
        with pytest.raises(cc.CellClassError, match="show the same cells"):
            analyse(stack)
    assert len(cc.measure(stack, recipe=QUICK_RECIPE, stack="max")) == 16
    assert len(cc.measure(stack, recipe=QUICK_RECIPE, stack="planes")) == 80


def test_measure_accepts_stacked_crops_without_crops_option():
    fields = [draw_field([[kind]], seed) for seed in range(6) for kind in ("large", "small")]
    for ordered in (fields, fields[::2] + fields[1::2]):
        pixels, labels = map(np.stack, zip(*ordered, strict=True))
        areas = cc.measure(pixels, labels, QUICK_RECIPE)["area"]
        assert areas.tolist() == labels.sum(axis=(1, 2)).tolist()


def test_measure_rejects_sections_of_small_field():
    z, y, x = np.mgrid[:16, :64, :64]
    ball = np.hypot(np.hypot(2 * (z - 8), y - 20), x - 40) < 14
    with pytest.raises(cc.CellClassError, match="show the same cells"):
        cc.measure(np.random.default_rng(0).poisson(20 + 200 * ball))


def test_export_rejects_stack_of_unstated_kind_that_repeats_cells(model_viewer, tmp_path):
    image = model_viewer.add_image(np.stack([FIELD] * 5))
    layers.predict(model_viewer, train_quick_model(), image)
    (error,) = layers.export(model_viewer, tmp_path / "out").errors
    assert "select the stack type" in error


def test_touching_cells_of_class_map_are_separate():
    ys, xs = np.mgrid[:160, :160]
    centres = [(y, x + offset) for y in (20, 60, 100) for x in (20, 100) for offset in (0, 17)]
    class_map = np.zeros((160, 160), np.uint8)
    for y, x in centres:
        class_map[np.hypot(ys - y, xs - x) < 10] = 2 if y == 60 else 1
    class_map[np.hypot((ys - 140) / 7, (xs - 80) / 30) < 1] = 2  # one elongated cell
    cells = cc.measure(FIELD, class_map, QUICK_RECIPE)
    assert sorted(map(tuple, cells[["y", "x"]].round().to_numpy())) == [*centres, (140, 80)]
    assert cells["area"].sum() == np.count_nonzero(class_map)


def test_dense_class_map_has_one_cell_per_object():
    ys, xs = np.mgrid[:160, :160]
    class_map = ((ys % 16 < 14) & (xs % 16 < 14)) * (1 + (ys // 16 + xs // 16) % 2)
    assert cc.measure(FIELD, class_map, QUICK_RECIPE)["area"].tolist() == [196] * 100


def write_stage_positions(directory, file_format, stage_step):
    """Write two fields that are 80 µm wide, and `stage_step` µm apart."""
    directory.mkdir()
    pixels = FIELD.astype(np.uint16)
    if file_format == "nd2":
        positions = np.stack([pixels] * 2)[:, None, None]
        write_nd2(directory / "a.nd2", positions, ["DAPI"], positions="AB", stage_step=stage_step)
        return
    for index in range(2):
        tags = {"XPositionUm": index * stage_step, "YPositionUm": 0, "PixelSizeUm": 0.5}
        path = directory / f"a_MMStack_Pos{index}.ome.tif"
        write_micro_manager(path, {(0, 0, 0, index): pixels}, tags, Positions=2)


@pytest.mark.parametrize("file_format", ["nd2", "micro-manager"])
def test_run_rejects_overlapping_stage_positions(tmp_path, file_format):
    write_stage_positions(tmp_path / "in", file_format, 72.0)
    with pytest.raises(cc.CellClassError, match="would be counted twice"):
        cc.run_batch("segment", tmp_path / "in", tmp_path / "out")
    assert cc.run_batch("segment", tmp_path / "in", tmp_path / "out", layout="none").cells == 32


@pytest.mark.parametrize("file_format", ["nd2", "micro-manager"])
@pytest.mark.parametrize("stage_step", [0.0, 80.0])
def test_run_accepts_adjacent_or_unrecorded_stage_positions(tmp_path, file_format, stage_step):
    write_stage_positions(tmp_path / "in", file_format, stage_step)
    assert cc.run_batch("segment", tmp_path / "in", tmp_path / "out").cells == 32


def test_entered_pixel_size_applies_only_to_images_with_same_size(model_viewer, tmp_path):
    for seed, pixel_size in enumerate([0.35, 0.35, 0.65, None]):
        save_calibrated_field(tmp_path / "in" / f"{'abcd'[seed]}.ome.tif", pixel_size, seed)
    layers.open_folder(model_viewer, tmp_path / "in")
    layers.use_model(model_viewer, train_quick_model())
    layers.segment(model_viewer, model_viewer.layers[0])
    layers.set_pixel_size(model_viewer, 0.5)
    images = layers.workspace(model_viewer).study.images
    assert [image.stack.pixel_size for image in images] == [0.5, 0.5, 0.65, None]
    layers.save_study(model_viewer, tmp_path / "study")
    layers.open_study(reopened := ViewerModel(), tmp_path / "study")
    for index, viewer in enumerate((model_viewer, reopened)):
        run = layers.run_on_folder(viewer, tmp_path / "in", tmp_path / f"out{index}")
        areas = (160e-3 * np.array([0.5, 0.5, 0.65, np.nan])) ** 2
        np.testing.assert_allclose(run.specimens["area_mm2"].astype(float), areas, rtol=1e-2)


def test_channel_spellings_share_their_columns(tmp_path):
    for name in ("Ki67", "KI67"):
        save_calibrated_field(tmp_path / "in" / f"{name[1] == 'i'}.ome.tif", 1, 0, ("DAPI", name))
    model = cc.create_threshold_model({"ki67": 50})
    for step, options in (("measure", {"recipe": QUICK_RECIPE}), ("predict", {"model": model})):
        cc.run_batch(step, tmp_path / "in", tmp_path / step, **options)
        cells = pd.read_csv(tmp_path / step / "cells.csv")
        (column,) = cells.filter(regex="(?i)^intensity_mean_ki67$")
        assert len(cells) == 32 and (cells[column] > 100).all()


@pytest.mark.parametrize("step", ["measure", "predict"])
def test_changed_plate_table_reuses_analysed_images(tmp_path, step):
    for seed, well in enumerate(("A01", "A02")):
        save_calibrated_field(tmp_path / "in" / f"{well}_s1.tif", 0.5, seed)
    table = tmp_path / "plate.csv"
    options = {"model": train_quick_model()} if step == "predict" else {"recipe": QUICK_RECIPE}
    table.write_text("well,sample,dose,old\nA01,a,1,x\nA02,b,2,y")
    cc.run_batch(step, tmp_path / "in", tmp_path / "out", plate_table=table, **options)
    table.write_text("well,sample,dose,area,dilution\nA01,007,0.5,-x,80\nA02,c,20,,160")
    for output, reused_count in (("out", 2), ("fresh", 0)):
        run = cc.run_batch(step, tmp_path / "in", tmp_path / output, plate_table=table, **options)
        assert run.reused == reused_count
    assert pd.read_csv(tmp_path / "out/cells.csv")["dose"].unique().tolist() == [0.5, 20]
    for fresh in (tmp_path / "fresh").glob("*.csv"):
        assert (tmp_path / "out" / fresh.name).read_text() == fresh.read_text()


def test_plate_table_reports_spelling_variants(tmp_path):
    for well in ("A01", "A02"):
        save_image(tmp_path / "in" / f"{well}_s1.tif", FIELD)
    (table := tmp_path / "plate.csv").write_text("well,treatment\nA01,DMSO\nA02,dmso")
    (warning,) = read_dataset(tmp_path / "in", DatasetOptions(plate_table=table)).warnings
    assert "both 'DMSO' and 'dmso' as treatment" in warning


def test_rerun_keeps_outlines_whose_edits_cannot_be_replayed(model_viewer, tmp_path):
    save_image(image_path := tmp_path / "in" / "a.tif", FIELD)
    layers.open_image(model_viewer, image_path)
    image = model_viewer.layers[0]
    cells = layers.segment(model_viewer, image, QUICK_RECIPE)
    cells.name = "corrected"
    cells.data = np.where(FIELD_LABELS == 1, 0, FIELD_LABELS)
    layers.segment(model_viewer, image, QUICK_RECIPE)
    layers.predict(model_viewer, train_quick_model(), image, cells)
    results = tmp_path / "out"
    assert layers.export(model_viewer, results).cells == 15
    for _ in range(2):
        with pytest.raises(cc.CellClassError, match="has edited outlines"):
            cc.run_batch("segment", image_path, results)
        assert cc.run_batch("segment", image_path, results, masks=results / "labels").cells == 15

"""Annotation, review, centroblast counting and saving through the `layers` API."""

import shutil

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from napari.components import ViewerModel
from scenes import (
    FAST_RECIPE,
    add_discs,
    compute_centroid,
    get_annotated_classes,
    get_displayed_classes,
    get_first_classes,
    make_discs,
)
from sklearn.metrics import cohen_kappa_score

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.pipeline.label_index import LabelIndex


@pytest.fixture
def scene(model_viewer):
    image, cells, classes = add_discs(model_viewer)
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    return model_viewer, image, cells, classes


@given(
    arrays(
        np.int64, st.tuples(*[st.integers(1, 5)] * 3), elements=st.sampled_from([0, 1, 9, 2**40])
    )
)
def test_label_index_round_trips_rows_through_inner_points(labels):
    label_index = LabelIndex.from_labels(labels)
    points = [label_index.find_interior_point(row) for row in range(len(label_index))]
    assert label_index.find_rows_at_points(points).tolist() == list(range(len(label_index)))
    np.testing.assert_array_equal(
        np.r_[0, label_index.ids][label_index.relabel_sequential()], labels
    )


def test_annotations_persist_across_segmentations(scene):
    viewer, image, cells, classes = scene
    layers.teach(cells, get_first_classes(classes))
    for level in (2, 3):
        segmented = layers.otsu(viewer, image, level, otsu_levels=3).cells
        new_labels = {
            cell: segmented.data[tuple(compute_centroid(cells.data, cell).astype(int))]
            for cell in get_first_classes(classes)
        }
        assert get_annotated_classes(viewer) == {
            new_labels[cell]: classes[cell] for cell in new_labels if new_labels[cell]
        }
    assert not all(new_labels.values())  # level 3 drops the dim cells; their annotations remain
    layers.use_cells(viewer, image, cells)
    assert get_annotated_classes(viewer) == get_first_classes(classes)


def test_train_is_invariant_to_annotation_order():
    digests = set()
    for order in (slice(None), slice(None, None, -1)):
        viewer = ViewerModel()
        image, cells, classes = add_discs(viewer)
        for cell in list(classes)[:8][order]:
            layers.teach(cells, {cell: classes[cell]})
        model = layers.train(viewer, image, cells, FAST_RECIPE)
        digests.add(model.predict(image.data, cells.data)["p_dim"].to_numpy().tobytes())
    assert len(digests) == 1


def test_undo_reverts_class_rename_merge_and_clear(scene):
    viewer, _, cells, _ = scene
    study = layers.workspace(viewer).study
    layers.teach(cells, {1: "a", 2: "b", 3: "c", 4: " A "})
    colours = dict(study.classes)
    layers.rename_class(viewer, "a", "z")
    assert study.classes == {"z": colours["a"], "b": colours["b"], "c": colours["c"]}
    layers.rename_class(viewer, "c", "z")
    layers.teach(cells, {4: None})
    assert get_annotated_classes(viewer) == {1: "z", 2: "b", 3: "z"}
    for _ in range(3):
        layers.undo(viewer)
    assert (get_annotated_classes(viewer), study.classes) == (
        {1: "a", 2: "b", 3: "c", 4: "a"},
        colours,
    )
    layers.redo(viewer)
    assert get_annotated_classes(viewer)[4] == "z"


def test_refresh_remeasures_edited_cells(scene):
    viewer, image, cells, classes = scene
    layers.teach(cells, get_first_classes(classes))
    layers.refresh(viewer)
    cells.data[cells.data == 10] = 0
    cells.data[cells.data == 9] = 50
    cells.data[:4, :4] = 9
    layers.refresh(viewer)
    expected = (
        layers.workspace(viewer).study.model.predict(image.data, cells.data).set_index("label")
    )
    np.testing.assert_allclose(
        cells.features["p_dim"][expected.index], expected["p_dim"], atol=1e-6
    )
    assert pd.isna(cells.features["class"][10]) and cells.features["uncertain"][9]


def test_overlay_distinguishes_annotated_predicted_and_uncertain_cells(scene):
    viewer, _, cells, classes = scene
    layers.teach(cells, get_first_classes(classes, 12))
    cells.data[:9, :9] = 99  # a background patch is an outlier to every class
    layers.workspace(viewer).has_panel = True  # as while a panel is open
    layers.refresh(viewer)
    contour_layer = viewer.layers["field class outlines"]
    table = cells.features
    confident_label = table.index[(table["source"] == "predicted") & ~table["uncertain"]][0]
    assert table["uncertain"][99], table.loc[99]
    transparent, white, black = (0, 0, 0, 0), (1, 1, 1, 1), (0, 0, 0, 1)
    for cell, marker_colours in (
        (1, {transparent, white}),
        (confident_label, {transparent}),
        (99, {transparent, black}),
    ):
        colours = {
            *map(tuple, contour_layer.colormap.map(contour_layer.data[cells.data == cell]).tolist())
        }
        assert len(colours - marker_colours) == 1 and marker_colours < colours
        y, x = compute_centroid(cells.data, cell).astype(int)
        assert (
            tuple(contour_layer.colormap.map(contour_layer.data[y, x])) == transparent
        )  # the interior is transparent


def test_annotations_override_loaded_model_without_retraining(scene):
    viewer, image, cells, classes = scene
    layers.teach(cells, classes)
    model = layers.train(viewer, image, cells)
    second_viewer = ViewerModel()
    image, cells, classes = add_discs(second_viewer, seed=2)
    layers.predict(second_viewer, model, image, cells)
    layers.teach(cells, {1: "bright", 2: "dim"})
    assert get_displayed_classes(layers.refresh(second_viewer), cells.data) == classes | {
        1: "bright",
        2: "dim",
    }
    assert layers.workspace(second_viewer).study.model is model


def test_review_queue_starts_with_lowest_confidence(scene):
    viewer, _, cells, classes = scene
    layers.teach(cells, get_first_classes(classes))
    layers.refresh(viewer)
    queue = layers.review_queue(viewer).table()
    assert sorted(queue["label"]) == list(range(7, 17))
    assert queue["label"][0] == cells.features["confidence"][7:].idxmin()


def test_blind_reading_hides_classes_and_reports_agreement(scene):
    viewer, _, cells, classes = scene
    layers.begin_reading(viewer, "A")
    layers.teach(cells, get_first_classes(classes, 10))
    layers.begin_reading(viewer, "B", blind=True)
    assert not layers.refresh(viewer).data.any() and cells.features["class"].isna().all()
    assert "p_dim" not in cells.features
    queue = layers.review_queue(viewer).table()
    assert set(queue["label"][:10]) == set(range(1, 11)) and queue["class"].isna().all()
    second_annotations = get_first_classes(classes, 10) | {1: "bright", 4: "dim", 6: "dim"}
    layers.teach(cells, second_annotations)
    comparison = layers.compare_readings(viewer, "A", "B")
    assert comparison.agreement.disagreement == pytest.approx(0.3)
    kappa = cohen_kappa_score(
        list(get_first_classes(classes, 10).values()), list(second_annotations.values())
    )
    assert comparison.agreement.kappa == pytest.approx(kappa)
    assert comparison.disputed.table()["label"].tolist() == [1, 4, 6]
    assert (
        layers.compare_readings(viewer, "B").agreement.cell_count == 7
    )  # ties are excluded from training


def test_saved_study_opens_and_trains_after_move(scene, tmp_path):
    viewer, _, cells, classes = scene
    names = {"dim": "=A1", "bright": "01"}
    layers.add_classes(viewer, ["<b>", "01", "=A1"])
    layers.begin_reading(viewer, "007")
    layers.teach(cells, {cell: names[name] for cell, name in get_first_classes(classes).items()})
    cells.paint((3, 3), 40)
    layers.set_follicles(viewer, [[(0, 0), (0, 60), (60, 30)]])
    before = layers.workspace(viewer).study
    model = layers.final_model(viewer)
    layers.save_study(viewer, tmp_path / "work")
    assert not before.state.has_unsaved_changes
    moved = shutil.move(tmp_path / "work", tmp_path / "elsewhere")
    assert len(pd.read_csv(moved / "annotations.csv")) == 6  # no predictions
    assert str(tmp_path) not in (moved / "cellclass.json").read_text()

    second_viewer = ViewerModel()
    second_viewer.open(moved / "cellclass.json", plugin="napari-cellclass")
    after = layers.workspace(second_viewer).study
    assert get_annotated_classes(second_viewer) == get_annotated_classes(viewer)
    assert list(after.classes.items()) == list(before.classes.items())
    assert (after.recipe, after.state.readers) == (FAST_RECIPE, ["007"])
    (vertices,) = after.images[0].record.regions[0].contours
    assert {*map(tuple, vertices)} == {(0, 0), (0, 60), (60, 30)}
    np.testing.assert_array_equal(second_viewer.layers["field cells"].data, cells.data)
    trained = cc.train(moved)
    pixels = make_discs(seed=5)[0]
    assert trained.colours == model.colours
    pd.testing.assert_frame_equal(trained.predict(pixels), model.predict(pixels))


def test_save_does_not_overwrite_unrelated_files(scene, tmp_path):
    viewer, _, cells, _ = scene
    layers.teach(cells, {1: "dim"})
    (tmp_path / "annotations.csv").write_text("mine")
    with pytest.raises(cc.CellClassError, match="new folder"):
        layers.save_study(viewer, tmp_path)
    with pytest.raises(cc.CellClassError, match="no recipe"):
        layers.save_recipe(viewer, tmp_path / "annotations.csv")
    assert (tmp_path / "annotations.csv").read_text() == "mine"


def test_annotations_persist_after_layer_removal(scene, tmp_path):
    viewer, _, cells, classes = scene
    layers.teach(cells, get_first_classes(classes))
    viewer.layers.clear()
    layers.show_image(viewer, "field")
    assert get_annotated_classes(viewer) == get_first_classes(classes)


def test_training_separates_synthetic_samples_from_user_images(model_viewer):
    sample, ground_truth = model_viewer.open_sample("napari-cellclass", "nucleolar-positive")
    layers.teach(ground_truth, {1: "a", 2: "a", 3: "b", 4: "b"})
    assert layers.train(model_viewer, sample, ground_truth, FAST_RECIPE).synthetic
    image, cells, classes = add_discs(model_viewer)
    layers.teach(cells, get_first_classes(classes))
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    model = layers.final_model(model_viewer)
    assert model.classes == ("bright", "dim") and not model.synthetic


def test_check_model_splits_by_grouped_specimen(model_viewer, tmp_path):
    for index, name in enumerate(["w1_a", "w1_b", "w2_a", "w3_a", "w4_a"]):
        pixels, labels, _ = make_discs(seed=index)
        iio.imwrite(
            tmp_path / f"{name}.png",
            np.where(labels % 2 == (index < 3), pixels, 10).astype(np.uint8),
        )
    layers.open_folder(model_viewer, tmp_path, FAST_RECIPE)
    assert layers.preview_specimens(model_viewer, r"w\d")["w1"] == ["w1_a.png", "w1_b.png"]
    layers.group_specimens(model_viewer, r"w\d")
    for index in range(5):
        layers.show_image(model_viewer, index)
        layers.teach_image(model_viewer, "dim" if index < 3 else "bright")
    layers.refresh(model_viewer)
    assert [layer.name for layer in model_viewer.layers][:2] == ["w4_a.png", "w4_a.png cells"]
    assert layers.workspace(model_viewer).annotation_counts == {"dim": (24, 2), "bright": (16, 2)}
    comparison = layers.check_model(model_viewer)
    assert (comparison.validation.split, comparison.validation.specimens) == ("specimen", 4)
    assert len(comparison.square("dim", "dim")) + len(comparison.square("dim", "bright")) == 24


def test_export_writes_corrections_to_opened_results(scene, tmp_path):
    viewer, _, cells, classes = scene
    layers.teach(cells, classes)
    (tmp_path / "in").mkdir()
    iio.imwrite(tmp_path / "in" / "x.png", make_discs(seed=4)[0])
    layers.run_on_folder(viewer, tmp_path / "in", tmp_path / "out")
    before = pd.read_csv(tmp_path / "out" / "cells.csv")
    second_viewer = ViewerModel()
    layers.open_study(second_viewer, tmp_path / "out")
    layers.teach(second_viewer.layers["x.png cells"], {3: "debris"})
    layers.overrule(second_viewer, "dim", "looked again")
    layers.export(second_viewer, tmp_path / "out")
    after = pd.read_csv(tmp_path / "out" / "cells.csv")
    assert after["label"][after["class"] != before["class"]].tolist() == [3]
    third_viewer = ViewerModel()
    layers.open_study(third_viewer, tmp_path / "out")
    assert get_annotated_classes(third_viewer) == {3: "debris"}
    assert "looked again" in pd.read_csv(tmp_path / "out" / "specimens.csv")["reason"][0]


def test_open_study_loads_annotations_from_csv(model_viewer, tmp_path):
    pixels, labels, classes = make_discs()
    iio.imwrite(tmp_path / "a.png", pixels)
    iio.imwrite(tmp_path / "m.png", labels.astype(np.uint8))
    rows = {
        "label": list(get_first_classes(classes)),
        "class": list(get_first_classes(classes).values()),
    }
    pd.DataFrame({"image": "a.png", "mask": "m.png", **rows}).to_csv(tmp_path / "t.csv")
    layers.open_study(model_viewer, tmp_path / "t.csv", FAST_RECIPE)
    assert get_annotated_classes(model_viewer) == get_first_classes(classes)


def test_count_centroblasts_uses_reviewed_cells_inside_follicles(model_viewer, tmp_path):
    image, cells, classes = add_discs(model_viewer, range(1, 101))
    classes = {
        cell: "centroblast" if name == "bright" else "other" for cell, name in classes.items()
    }
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    layers.set_pixel_size(model_viewer, 4)
    layers.teach(cells, get_first_classes(classes))
    layers.refresh(model_viewer)
    layers.set_follicles(
        model_viewer,
        [[(0, 0), (0, 320), (160, 320), (160, 0)], [(256, 0), (256, 64), (320, 64), (320, 0)]],
    )
    audit_state = layers.count_centroblasts(model_viewer)
    assert (audit_state.count.cells, audit_state.count.overall, audit_state.count.grade) == (
        54,
        None,
        None,
    )
    while audit_state.search or not audit_state.auditing:
        page = audit_state.next_cells
        ground_truth = [
            classes[cell] == "centroblast" and cell != 8 for cell in page.table()["label"]
        ]
        layers.answer_count(model_viewer, page, ground_truth, audited=audit_state.auditing)
        audit_state = layers.count_centroblasts(model_viewer)
    follicle = audit_state.count.follicles["follicle 1"]
    assert (follicle.count, audit_state.count.overall.count) == (24, 26)
    assert follicle.fields == pytest.approx(160 * 320 * 0.004**2 / 0.159, rel=0.04)
    assert audit_state.count.grade is None and "needs 10" in audit_state.count.reason
    layers.refresh(model_viewer)
    assert cells.features.loc[8, ["class", "source"]].tolist() == ["other", "not a centroblast"]
    layers.rename_class(model_viewer, "centroblast", "Centroblast")
    layers.teach_image(model_viewer, "other")
    assert layers.count_centroblasts(model_viewer).count == audit_state.count
    layers.teach_image(model_viewer, None)
    layers.refresh(model_viewer)
    density = layers.density_map(model_viewer)
    per_field = 0.159 / (2 * (32 * 0.004) ** 2)  # every second cell of the grid
    assert density.data[3:7, 5:15].mean() == pytest.approx(per_field, rel=0.2)
    layers.save_study(model_viewer, tmp_path / "work")
    second_viewer = ViewerModel()
    layers.open_study(second_viewer, tmp_path / "work")
    assert layers.count_centroblasts(second_viewer).count == audit_state.count
    layers.export(second_viewer, tmp_path / "out")
    assert "follicle 2" in (tmp_path / "out" / "report.html").read_text("utf-8")


@pytest.fixture
def counting_viewer(model_viewer):
    """A viewer with two regions, of 50 and of 20 cells."""
    image, cells, _ = add_discs(model_viewer, range(1, 101))
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    layers.set_pixel_size(model_viewer, 1)
    layers.teach(cells, {cell: ["centroblast", "other"][cell % 2] for cell in range(1, 7)})
    layers.refresh(model_viewer)
    rows = [(0, 160), (256, 320)]
    layers.set_regions(
        model_viewer, [[(top, 0), (top, 320), (bottom, 320), (bottom, 0)] for top, bottom in rows]
    )
    return model_viewer


@pytest.mark.parametrize(
    "name", ["Interfollicular", "non-follicular", "not a follicle", "Follicular lymphoma"]
)
def test_region_counts_as_follicle_only_by_that_word_or_a_mark(counting_viewer, name):
    layers.rename_region(counting_viewer, "follicle 2", name)
    assert layers.count_centroblasts(counting_viewer).count.cells == 50
    layers.mark_follicle(counting_viewer, name)
    assert layers.count_centroblasts(counting_viewer).count.cells == 70
    layers.mark_follicle(counting_viewer, "follicle 1", False)
    assert layers.count_centroblasts(counting_viewer).count.cells == 20


def test_previous_square_reopens_the_last_searched_square(counting_viewer):
    boxes = []
    for _ in range(2):
        boxes.append(layers.count_centroblasts(counting_viewer, audit=True).search.square.box)
        layers.finish_square(counting_viewer)
    layers.count_centroblasts(counting_viewer, audit=True)
    layers.previous_square(counting_viewer)
    audit_state = layers.count_centroblasts(counting_viewer, audit=True)
    assert (audit_state.search.square.box, audit_state.count.squares) == (boxes[1], 1)


def test_tables_count_a_marked_centroblast_without_a_label(counting_viewer, tmp_path):
    layers.count_centroblasts(counting_viewer, audit=True)
    layers.mark_centroblast(counting_viewer, (96, 96))
    layers.export(counting_viewer, tmp_path)
    for name, expected in (("specimens", [4]), ("regions", [4, 0])):
        table = pd.read_csv(tmp_path / f"{name}.csv")
        assert table["count_centroblast_confirmed"].tolist() == expected

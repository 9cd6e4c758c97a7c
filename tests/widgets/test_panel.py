"""The Cell classifier panel, driven with real mouse and key events."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scenes import (
    FAST_RECIPE,
    add_discs,
    compute_centroid,
    get_displayed_classes,
    get_first_classes,
)

import napari_cellclass as cc
from napari_cellclass import layers

PANEL_TITLE = "Cell classifier"


@pytest.fixture
def Qt(display):
    from qtpy.QtCore import Qt

    return Qt


@pytest.fixture
def annotated_panel(gui):
    """The panel on 16 discs, 6 of them annotated through `layers`."""
    image, labels_layer, classes = add_discs(gui.viewer)
    panel = gui.open_widget(PANEL_TITLE)
    layers.use_cells(gui.viewer, image, labels_layer, FAST_RECIPE)
    layers.teach(labels_layer, get_first_classes(classes))
    gui.wait_until_idle()
    return panel, labels_layer, classes


def get_annotations(labels_layer):
    table = labels_layer.features
    return table["class"][table["source"] == "taught"].to_dict()


def test_panel_annotates_exports_and_restores_sample_study(gui, Qt, tmp_path):
    from driver import RIGHT, Driver

    panel = gui.open_widget(PANEL_TITLE)
    assert "Open an image" in panel.hint.text()
    image, ground_truth = gui.viewer.open_sample("napari-cellclass", "follicle")
    gui.wait_until_idle()
    assert panel.images.form.recipe.value == "he" and "Find cells" in panel.hint.text()
    gui.click_button(panel.images.form.find)
    labels_layer = gui.viewer.layers["synthetic follicle cells"]
    gui.open_tab(panel, panel.annotation_tab).class_presets.menu().actions()[1].trigger()

    expected_annotations = {}
    for key, name in (("1", "centroblast"), ("2", "centrocyte"), ("5", "other")):
        gui.press_key(key)
        for cell in ground_truth.features.query("`class` == @name")["label"][5:35:5]:
            point = compute_centroid(ground_truth.data, cell)
            gui.click_canvas(image, point)
            expected_annotations[labels_layer.data[tuple(point.round().astype(int))]] = name
    expected_annotations.pop(0, None)
    assert (
        get_annotations(labels_layer) == expected_annotations
        and len(expected_annotations) > 14
        and labels_layer.mode == "pan_zoom"
    )
    assert labels_layer.features["class"][1:].notna().all()
    assert panel.annotation_tab.classes.item(0, 1).text() == str(
        list(expected_annotations.values()).count("centroblast")
    )

    cleared = next(iter(expected_annotations))
    gui.click_canvas(image, compute_centroid(labels_layer.data, cleared), RIGHT)
    assert cleared not in get_annotations(labels_layer)
    gui.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    gui.drag_mouse(image, [(450, 450), (470, 470), (500, 500)])  # a drag pans without annotating
    assert get_annotations(labels_layer) == expected_annotations
    gui.wait_until_idle(include_timers=True)
    assert (
        "synthetic" in panel.annotation_tab.accuracy.text()
        and "%" not in panel.annotation_tab.accuracy.text()
    )

    results = gui.open_tab(panel, panel.results)
    gui.click_button(results.export, dialog_paths=[tmp_path / "results"])
    exported = pd.read_csv(tmp_path / "results" / "cells.csv").set_index("label")
    displayed_classes = get_displayed_classes(
        gui.viewer.layers["synthetic follicle classes"], labels_layer.data
    )
    assert exported["class"].to_dict() == displayed_classes
    assert exported.query("source == 'taught'")["class"].to_dict() == expected_annotations
    gui.click_button(results.save, dialog_paths=[tmp_path / "work"])
    gui.wait_until_idle(include_timers=True)

    with Driver() as restarted:
        restarted.viewer.open(tmp_path / "work" / "cellclass.json", plugin="napari-cellclass")
        restarted.wait_until_idle()
        restored_layer = restarted.viewer.layers["synthetic follicle cells"]
        assert (
            get_annotations(restored_layer) == expected_annotations
            and not restarted.open_widget(PANEL_TITLE).recovery_prompt.isVisible()
        )
        assert (
            get_displayed_classes(
                restarted.viewer.layers["synthetic follicle classes"], restored_layer.data
            )
            == displayed_classes
        )


ANNOTATION_SCRIPT = """
from driver import Driver
from scenes import FAST_RECIPE, add_discs, compute_centroid
from napari_cellclass import layers

gui = Driver()
image, cells, _ = add_discs(gui.viewer)
gui.open_widget("Cell classifier")
layers.use_cells(gui.viewer, image, cells, FAST_RECIPE)
layers.add_classes(gui.viewer, ["dim", "bright"])
gui.wait_until_idle()
for key, cell in (("1", 1), ("2", 2), ("2", 4)):
    gui.press_key(key)
    gui.click_canvas(image, compute_centroid(cells.data, cell))
cells.paint((2, 2), 50)
gui.wait_until_idle(include_timers=True)
print("ready", flush=True)
gui.wait_until(lambda: False)
"""


def test_panel_recovers_study_after_process_is_killed(gui):
    with subprocess.Popen(
        [sys.executable, "-c", ANNOTATION_SCRIPT],
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline().strip() == b"ready"
        assert not layers.unsaved_work(gui.viewer)  # the other process is still running
        process.kill()
    panel = gui.open_widget(PANEL_TITLE)
    gui.click_button(panel.recover)
    labels_layer = gui.viewer.layers["field cells"]
    assert (
        get_annotations(labels_layer) == {1: "dim", 2: "bright", 4: "bright"}
        and labels_layer.data[2, 2] == 50
    )
    assert gui.workspace.state.has_unsaved_changes and not layers.unsaved_work(gui.viewer)


def test_annotation_tab_reflects_console_changes(gui, annotated_panel):
    panel, labels_layer, classes = annotated_panel
    assert get_displayed_classes(gui.viewer.layers["field classes"], labels_layer.data) == classes
    layers.rename_class(gui.viewer, "dim", "<b>faint</b>")
    gui.wait_until_idle(include_timers=True)
    annotation_tab = gui.open_tab(panel, panel.annotation_tab)
    assert [annotation_tab.classes.item(0, x).text() for x in range(3)] == [
        "1  <b>faint</b>",
        "3",
        "1 (2 needed)",
    ]
    assert annotation_tab.classes.item(0, 2).toolTip() == "1 specimen (2 needed for validation)"
    assert "overstate" in annotation_tab.accuracy.text()
    gui.type_text(annotation_tab.new_class, "debris")
    assert gui.workspace.state.selected_class == "debris"
    gui.click_item(annotation_tab.classes, 1)
    gui.click_button(annotation_tab.delete)
    assert set(get_annotations(labels_layer).values()) == {"<b>faint</b>"}
    gui.click_button(annotation_tab.undo)
    assert len(get_annotations(labels_layer)) == 6


def test_painted_label_is_classified_and_can_be_undone(gui, annotated_panel, Qt):
    _, labels_layer, _ = annotated_panel
    gui.viewer.layers.selection.active = labels_layer
    labels_layer.mode, labels_layer.selected_label, labels_layer.brush_size = "paint", 17, 6
    gui.drag_mouse(labels_layer, [(31, 31), (32, 33), (32, 36)])
    assert (
        labels_layer.features["source"][17] == "predicted"
        and len(get_annotations(labels_layer)) == 6
    )
    gui.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    assert len(labels_layer.features) == 17 and len(get_annotations(labels_layer)) == 6


def test_gallery_accepts_corrects_and_clears_annotations(gui, annotated_panel, Qt):
    panel, labels_layer, classes = annotated_panel
    review = gui.open_tab(panel, panel.review)
    gallery = review.gallery
    first_label, second_label, third_label = gallery.cells.table()["label"][:3]
    gui.click_item(gallery, 1)
    np.testing.assert_allclose(
        gui.viewer.scene.camera.center[-2:],
        compute_centroid(labels_layer.data, second_label),
        atol=1,
    )
    gui.click_item(gallery, 0, modifiers=Qt.KeyboardModifier.ControlModifier)
    gui.press_key(Qt.Key.Key_Return, target=gallery)
    wrong_key = "2" if classes[third_label] == "dim" else "1"
    gui.click_item(gallery, 0)
    gui.press_key(wrong_key, target=gallery)
    corrected = {
        first_label: classes[first_label],
        second_label: classes[second_label],
        third_label: ["dim", "bright"][int(wrong_key) - 1],
    }
    assert get_annotations(labels_layer) == get_first_classes(classes) | corrected
    gui.wait_until(lambda: gallery.thumbnail_model.get_pixmap(0) is not None)

    review.mode.setCurrentText("Confusion matrix")
    gui.wait_until_idle(include_timers=True)
    column = 1 + sorted(set(classes.values())).index(classes[third_label])
    gui.click_item(review.matrix, 2 - column, column)  # annotated as the other class
    assert third_label in gallery.cells.table()["label"].tolist()
    gui.click_item(gallery, gallery.cells.table()["label"].tolist().index(third_label))
    layer_count = len(gui.viewer.layers)
    gui.press_key(Qt.Key.Key_Delete, target=gallery)
    assert (
        third_label not in get_annotations(labels_layer) and len(gui.viewer.layers) == layer_count
    )

    review.mode.setCurrentText("By class")
    gui.wait_until_idle()
    assert set(gallery.cells.table()["label"]) == set(
        labels_layer.features.query("`class` == 'dim'").index
    )


def test_blind_reading_hides_predictions_and_compares_readers(gui, annotated_panel):
    panel, labels_layer, _ = annotated_panel
    review = gui.open_tab(panel, panel.review)
    review.mode.setCurrentText("Readers and blind reading")
    gui.type_text(review.reader, "B")
    gui.click_button(review.blind)
    assert not gui.viewer.layers["field classes"].data.any() and not any(
        review.gallery.cells.captions
    )
    for _ in range(6):
        gui.click_item(review.gallery, 0)
        gui.press_key("1", target=review.gallery)
    assert get_annotations(labels_layer) == dict.fromkeys(range(1, 7), "dim")
    gui.click_button(review.blind)
    review.second_reader.setCurrentText("B")
    gui.click_button(review.compare)
    assert review.summary.text() == "50.0% disagreement on 6 cells; Cohen's kappa 0.00."
    assert review.gallery.cells.table()["label"].tolist() == [2, 4, 6]


def test_results_tab_calls_directory_of_wells(gui, tmp_path):
    input_directory = cc.sample_table("hep2").parent / "hep2"
    panel = gui.open_widget(PANEL_TITLE)
    panel.images.form.recipe.value = "hep2"
    gui.click_button(panel.images.open_folder, dialog_paths=[input_directory])
    names = [field.name for field in gui.workspace.study.images]
    assert len(names) == 11 == panel.images.images.thumbnail_model.rowCount()
    layers.add_classes(gui.viewer, "ANA patterns")
    for name, key in (
        ("homogeneous-positive", "1"),
        ("centromere-positive", "3"),
        ("negative", ""),
    ):
        gui.click_item(gui.open_tab(panel, panel.images).images, names.index(f"{name}.png"))
        annotation_tab = gui.open_tab(panel, panel.annotation_tab)
        if key:
            gui.press_key(key)
        else:
            assert "negative control" in panel.hint.text()
        gui.click_button(annotation_tab.apply_to_all if key else annotation_tab.negative)
    results = gui.open_tab(panel, panel.results)
    assert results.call_summary.text().startswith("negative: negative (AC-0)")
    results.call.setCurrentText("review")
    gui.click_button(results.override_button)
    assert "overruled" in results.call_summary.text()
    gui.click_button(results.run, dialog_paths=[input_directory, tmp_path])
    gui.click_button(results.controls.run)
    table = pd.read_csv(tmp_path / "specimens.csv").set_index("specimen")
    assert table["call"]["negative"] == "negative"
    assert table["reason"]["centromere-positive"].startswith("probably centromere")
    gui.click_button(results.review_button)
    assert gui.workspace.state.loaded_model and len(gui.workspace.study.images) == 11


def test_centroblast_pane_counts_follicle_in_demo(gui, Qt, tmp_path):
    from driver import LEFT, RIGHT
    from scipy import ndimage
    from scipy.spatial import KDTree

    from napari_cellclass.widgets import demo

    chooser = demo.open_demo(gui.viewer, tmp_path)
    chooser.start_job("Annotate cells")
    chooser.parent().hide()
    panel = chooser.job_widget
    gui.wait_until_idle(include_timers=True)
    labels_layer = gui.viewer.layers["synthetic follicle cells"]
    assert set(labels_layer.features["class"][1:]) == {"centroblast", "centrocyte", "other"}
    assert not gui.workspace.state.has_unsaved_changes
    review = gui.open_tab(panel, panel.review)
    review.mode.setCurrentText("Centroblast count")
    count = review.count
    vertices = [(200, 200), (200, 450), (200, 700), (450, 700), (700, 700)]
    gui.click_button(count.draw.button)
    gui.drag_mouse(labels_layer, [*vertices, (700, 200), (300, 200)])
    gui.click_button(count.draw.button)
    (follicle,) = gui.workspace.study.shown.record.regions
    assert follicle.name == "follicle 1" and "candidates are left" in count.summary.text()
    top_candidate = count.gallery.cells.table()["label"][0]
    gui.click_item(count.gallery, 0)
    gui.press_key("y", target=count.gallery)
    assert get_annotations(labels_layer)[top_candidate] == "centroblast"
    while count.gallery.isVisible():
        gui.press_key(Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier, target=count.gallery)
        gui.press_key("n", target=count.gallery)

    search = gui.workspace.audit_square
    classes = gui.viewer.layers["synthetic follicle class outlines"]
    assert not classes.visible and not labels_layer.visible
    background_points = np.argwhere(ndimage.distance_transform_edt(labels_layer.data == 0) > 2)
    background_points = background_points[search.square.contains_points(*background_points.T)]
    point = background_points[KDTree(search.confirmed_points).query(background_points)[0].argmax()]
    original_labels = labels_layer.data.copy()
    for button, added_count in ((LEFT, 1), (LEFT, 1), (RIGHT, 0), (LEFT, 1)):
        gui.click_canvas(labels_layer, point, button)
        assert (
            len(gui.workspace.audit_square.confirmed_points)
            == len(search.confirmed_points) + added_count
        )
    while count.next.isVisible():
        gui.press_key(Qt.Key.Key_Return)
    overall = count.audit_state.count.overall
    assert (
        overall.low
        == overall.high
        == follicle.contains_points(*search.confirmed_points.T).sum() + 1
    )
    assert "per high-power field" in count.summary.text()
    assert count.summary.text().startswith("Finished, without a grade")
    assert classes.visible and labels_layer.visible and (labels_layer.data == original_labels).all()
    gui.click_button(count.density)
    assert gui.viewer.layers[-1].name.endswith("confirmed centroblasts per field")


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_tabs_fit_narrow_dock(gui, annotated_panel, theme):
    panel, _, _ = annotated_panel
    gui.viewer.theme = theme
    layers.add_classes(gui.viewer, ["a very long name " * 8])
    for page in (panel.images, panel.annotation_tab, panel.review, panel.results):
        gui.open_tab(panel, page)
        assert page.minimumSizeHint().width() <= page.parentWidget().width() <= 380


def test_click_annotates_only_visible_image_while_panel_is_open(gui, annotated_panel):
    panel, labels_layer, _ = annotated_panel
    study_image = panel.images.form.image.value
    gui.viewer.add_image(np.zeros_like(labels_layer.data, np.uint8), name="another")
    gui.click_canvas(labels_layer, compute_centroid(labels_layer.data, 9))
    assert len(get_annotations(labels_layer)) == 6 and "Find cells" in panel.hint.text()
    panel.images.form.image.value = study_image
    gui.click_canvas(labels_layer, compute_centroid(labels_layer.data, 9))
    assert len(get_annotations(labels_layer)) == 7
    gui.viewer.window.remove_dock_widget(panel)
    gui.click_canvas(labels_layer, compute_centroid(labels_layer.data, 11))
    assert len(gui.workspace.study.shown.record.annotations) == 7


def test_mouse_gestures_remove_add_split_and_merge_labels(gui, Qt, annotated_panel):
    from driver import RIGHT, SHIFT

    panel, labels_layer, _ = annotated_panel
    original_labels = labels_layer.data.copy()
    y, x = compute_centroid(labels_layer.data, 10)
    camera = gui.viewer.scene.camera.center
    gui.click_canvas(labels_layer, (y, x), RIGHT, SHIFT)
    assert 10 not in labels_layer.data
    gui.press_key(Qt.Key.Key_2)
    gui.click_canvas(labels_layer, (y, x))
    assert labels_layer.data[int(y), int(x)] == 17 and get_annotations(labels_layer)[17] == "bright"
    labels_after_add = labels_layer.data.copy()
    gui.drag_mouse(labels_layer, [(y - 14, x + 2), (y, x + 2), (y + 14, x + 2)], SHIFT)
    assert labels_layer.data[int(y), [int(x) - 4, int(x) + 6]].tolist() == [17, 18]
    assert labels_layer.features["source"][18] == "predicted"
    gui.drag_mouse(labels_layer, [(y, x - 4), (y, x), (y, x + 6)], SHIFT)
    np.testing.assert_array_equal(labels_layer.data, labels_after_add)
    assert gui.viewer.scene.camera.center == camera
    gui.click_canvas(labels_layer, (32, 32))
    assert "No nucleus was detected there" in gui.workspace.message
    for _ in range(3):
        gui.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    gui.click_button(gui.open_tab(panel, panel.annotation_tab).undo)
    np.testing.assert_array_equal(labels_layer.data, original_labels)
    assert len(get_annotations(labels_layer)) == 6

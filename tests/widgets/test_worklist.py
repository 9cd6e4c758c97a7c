"""The worklist, from Run on folder to confirmed calls, in a real viewer."""

from unittest import mock

import pandas as pd
import pytest
from plates import save_training_wells, save_wells, train_ana_model
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.study.annotations import get_image_class
from napari_cellclass.study.classes import add_classes, add_pattern_classes
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.status_text import describe_well
from napari_cellclass.widgets import components

ENTER = Qt.Key.Key_Return
WELLS = {
    "A1": ("homogeneous", 80),
    "H1": ("centromere", 80),
    "neg": ("negative", 0),
    "pos": ("centromere", 90),
    "z": ("mitochondrial", 80),
}


def remove_masks(directory):
    for path in directory.rglob("*_masks.tif"):
        path.unlink()
    return directory


def test_worklist_records_calls_and_trains_on_corrected_wells(gui, tmp_path):
    wells = {
        "a": ("homogeneous", 80, 5, (6, 11)),
        "neg": ("negative", 0),
        "pos": ("centromere", 90),
    }
    plate = remove_masks(save_wells(tmp_path / "plate", wells | {"z": ("mitochondrial", 80)}))
    training_study = layers.open_study(
        gui.viewer, remove_masks(save_training_wells(tmp_path / "taught")), "hep2"
    )
    panel = gui.open_widget("Cell classifier")
    results = gui.open_tab(panel, panel.results)
    gui.click_button(results.run, dialog_paths=[plate, tmp_path / "out"])
    assert [box.currentText() for box in results.controls.boxes.values()] == ["neg", "pos"]
    results.controls.boxes["positive"].setCurrentText("neg")
    gui.click_button(results.controls.run)
    assert "has failed" in gui.pop_error() and not (tmp_path / "out").exists()
    gui.click_button(results.run, dialog_paths=[plate, tmp_path / "out"])
    gui.click_button(results.controls.run)
    gui.click_button(results.review_button)
    pane = results.worklist
    assert [well.name for well in pane.wells] == ["z", "a", "neg", "pos"]
    assert gui.workspace.study.shown.name == "z.png" and pane.isVisible()
    gui.press_key(Qt.Key.Key_Return, target=pane.list)
    assert "reader's name" in gui.pop_error()
    gui.type_text(pane.reader, "AB")
    layers.add_classes(gui.viewer, "mitochondrial")
    gui.press_key("3", target=pane.list)
    assert gui.workspace.study.shown.name == "a.png" and len(results.mitoses.cells) == 2
    assert gui.viewer.layers["a.png classes"].data.any()
    cc.overrule(tmp_path / "out", "z", "golgi", reader="CD")
    gui.click_item(pane.list, 0)
    for _ in range(2):  # the first Enter keeps the existing call
        gui.press_key(Qt.Key.Key_Return, target=pane.list)
    class_layers = (layer for layer in gui.viewer.layers if layer.name == "neg.png classes")
    assert gui.workspace.study.shown.name == "neg.png" and not any(
        class_layer.data.any() for class_layer in class_layers
    )
    table = pd.read_csv(tmp_path / "out" / "specimens.csv", keep_default_na=False)
    assert table[["call", "reader", "confirmed"]].to_numpy().tolist() == [
        ["homogeneous", "AB", True],
        ["negative", "", False],
        ["centromere", "", False],
        ["golgi", "CD", False],
    ]
    assert not gui.workspace.state.has_unsaved_changes
    gui.click_button(pane.train_button)
    assert gui.workspace.study is training_study and len(training_study.images) == 10
    assert get_image_class(training_study.images[7], "CD") == "golgi"
    assert get_image_class(training_study.images[8], "AB") == "homogeneous"  # a confirmed call
    assert "golgi" in training_study.model.classes


def read_calls(directory):
    table = pd.read_csv(directory / "specimens.csv", keep_default_na=False)
    return {row.specimen: row.call for row in table.itertuples() if row.reader}


@pytest.fixture
def pane(gui, tmp_path):
    """The worklist of a run, with the rows z (to review), A1, H1, neg and pos."""
    controls = {"negative_control": "neg", "positive_control": "pos"}
    plate = save_wells(tmp_path / "plate", WELLS)
    cc.run_batch(
        "predict", plate, tmp_path / "out", model=train_ana_model(), masks="_masks", **controls
    )
    panel = gui.open_widget("Cell classifier")
    layers.open_study(gui.viewer, tmp_path / "out")
    pane = gui.open_tab(panel, panel.results).worklist
    gui.type_text(pane.reader, "AB")
    assert [well.name for well in pane.wells] == ["z", "A1", "H1", "neg", "pos"]
    return pane


def test_keys_answer_only_the_well_on_screen(gui, pane, tmp_path):
    def list_visible_layers():
        return [layer.name for layer in gui.viewer.layers if layer.visible]

    gui.press_key(ENTER, target=pane.list)
    assert "z is to be reviewed" in gui.pop_error()
    outlined_layers = list_visible_layers()
    gui.press_key("h", target=pane.list)
    assert gui.workspace.study.shown.name == "z.png"
    assert list_visible_layers() == ["z.png"] != outlined_layers
    image_layer = gui.viewer.layers["z.png"]
    image_layer.contrast_limits, image_layer.gamma = (3, 40), 0.5
    gui.drag_mouse(image_layer, [(100, 100), (120, 130)])
    for key in "+12":
        gui.press_key(key)
    assert list_visible_layers() == ["A1.png"]
    assert (list(image_layer.contrast_limits), image_layer.gamma) == ([3, 40], 0.5)
    for key in "2n":  # the second arrives before H1 is shown
        QTest.keyClick(pane.list, key)
    gui.wait_until_idle()
    gui.click_item(pane.list, 3)
    gui.press_key("1")
    assert "neg is the negative control" in gui.pop_error()
    assert read_calls(tmp_path / "out") == {"z": "homogeneous + speckled", "A1": "speckled"}


def test_signed_run_changes_only_by_amendment(gui, pane, tmp_path):
    def sign_run():
        with mock.patch.object(components, "request_confirmation", return_value=True):
            gui.click_button(pane.sign)

    sign_run()
    assert "give an answer for z" in gui.pop_error()
    gui.press_key("p")
    sign_run()
    assert "Signed by AB." in pane.progress.text()
    gui.click_item(pane.list, 0)
    gui.press_key("n")
    assert "amendment" in gui.pop_error()
    gui.type_text(pane.note, "conjugate aggregates")
    gui.press_key("n")
    answers = pd.read_csv(tmp_path / "out" / "answers.csv", keep_default_na=False)
    assert answers[["call", "reader", "note", "amendment"]].to_numpy().tolist() == [
        ["positive", "AB", "", False],
        ["negative", "AB", "conjugate aggregates", True],
    ]
    assert "amended since" in pane.progress.text()


def test_screened_plate_trains_the_model_for_the_next_plate(gui, tmp_path):
    wells = {
        f"{row}{column}": (pattern, 120 / column)
        for row, pattern in (("A", "homogeneous"), ("B", "centromere"))
        for column in (1, 2, 3)
    }
    controls = {name: WELLS[name] for name in ("neg", "pos")}
    plate = remove_masks(save_wells(tmp_path / "plate", wells | controls))
    panel = gui.open_widget("Cell classifier")
    results = gui.open_tab(panel, panel.results)
    gui.click_button(results.run, dialog_paths=[plate, tmp_path / "out"])
    gui.click_button(results.controls.run)
    gui.click_button(results.review_button)
    pane = results.worklist
    assert [well.call.call for well in pane.wells] == [*["positive"] * 6, "negative", "positive"]
    gui.type_text(pane.reader, "AB")
    for key in "111333":
        gui.press_key(key)
    gui.click_button(pane.train_button)
    layers.save_study(gui.viewer, tmp_path / "study")
    layers.save_model(gui.viewer, tmp_path / "lab.cellclass")
    assert not gui.workspace.state.has_unsaved_changes
    next_plate = remove_masks(save_wells(tmp_path / "next", WELLS))
    options = {"model": tmp_path / "lab.cellclass", "negative_control": "neg"}
    cc.run_batch("predict", next_plate, tmp_path / "second", **options)
    calls = pd.read_csv(tmp_path / "second" / "specimens.csv").set_index("specimen")["call"]
    assert calls[["A1", "H1", "neg"]].tolist() == ["homogeneous", "centromere", "negative"]


def test_titre_and_note_stay_with_their_well(gui, pane, tmp_path):
    gui.type_text(pane.titre, "1:640")
    gui.press_key(Qt.Key.Key_Down)
    gui.press_key("1")  # A1, for which that titre was not typed
    gui.type_text(pane.titre, "1:320")
    gui.press_key("1")
    gui.click_item(pane.list, 2)
    gui.press_key("3")
    gui.click_item(pane.list, 2)
    gui.type_text(pane.note, "checked")
    gui.press_key(ENTER)
    answers = pd.read_csv(tmp_path / "out" / "answers.csv", keep_default_na=False)
    assert answers[["specimen", "call", "titre", "note"]].to_numpy().tolist() == [
        ["A1", "homogeneous", "", ""],
        ["H1", "homogeneous", "1:320", ""],
        ["H1", "centromere", "1:320", ""],
        ["H1", "centromere", "1:320", "checked"],
    ]


def test_changed_and_withdrawn_answers_leave_the_training_study(model_viewer, tmp_path):
    results, plate = tmp_path / "out", save_wells(tmp_path / "plate", WELLS)
    options = {"model": "ana-screen", "masks": "_masks", "negative_control": "neg"}
    cc.run_batch("predict", plate, results, **options)
    with pytest.raises(cc.CellClassError, match="neg is the negative control"):
        cc.overrule(results, "neg", "homogeneous", reader="AB")
    for reader, calls in (("AB", ["speckled", "centromere"]), ("CD", ["homogeneous", None])):
        for specimen, call in zip(["A1", "H1"], calls, strict=True):
            cc.overrule(results, specimen, call, reader=reader)
        assert "cell" not in layers.open_study(model_viewer, results).classes
        study = layers.teach_corrected(model_viewer)
    classes = {image.record.specimen: get_image_class(image) for image in study.images}
    assert classes == {"A1": "homogeneous", "H1": None, "neg": "negative"}


@pytest.mark.parametrize("other_call", ["centromere", None])
def test_run_is_not_signed_after_another_reader_changed_it(model_viewer, tmp_path, other_call):
    results, plate = tmp_path / "out", save_wells(tmp_path / "plate", WELLS)
    options = {"model": "ana-screen", "masks": "_masks", "negative_control": "neg"}
    cc.run_batch("predict", plate, results, **options)
    cc.overrule(results, "A1", "speckled", reader="AB")
    layers.open_study(model_viewer, results)
    layers.begin_reading(model_viewer, "AB")
    cc.overrule(results, "A1", other_call, reader="CD")
    with mock.patch.object(type(layers.workspace(model_viewer)), "add_messages") as add_messages:
        layers.write_calls(model_viewer, sign=True)
    add_messages.assert_called_once_with(
        ["Nothing was signed: another reader has changed the answers. Check them first."]
    )
    assert "Signed by" not in (results / "report.html").read_text("utf-8")


def test_pattern_keys_do_not_depend_on_the_classes_of_the_model():
    def list_classes(names):
        state = add_classes(StudyState(cc.get_recipe("hep2")), names)
        return list(add_pattern_classes(state).classes)

    assert list_classes(["fibrillar", "Golgi", "mitochondrial"]) == list_classes([])
    assert "fine speckled" in list_classes(["fine speckled"])[:9]


def test_series_is_screened_and_shown_at_one_contrast(gui, tmp_path):
    wells = {"P_1-80": ("homogeneous", 90), "P_1-160": ("homogeneous", 40), "blank": WELLS["neg"]}
    plate = remove_masks(save_wells(tmp_path / "plate", wells))
    panel = gui.open_widget("Cell classifier")
    results = gui.open_tab(panel, panel.results)
    gui.click_button(results.run, dialog_paths=[plate, tmp_path / "out"])
    dialog = results.controls
    gui.click_button(dialog.run)
    assert dialog.isVisible() and "Select the negative control" in dialog.summary.text()
    dialog.boxes["negative"].setCurrentText("blank")
    gui.click_button(dialog.run)
    gui.click_button(results.review_button)
    pane = results.worklist
    assert pane.window().focusWidget() is pane.reader
    gui.click_item(pane.list, [well.name for well in pane.wells].index("P"))
    limits = gui.viewer.layers["P_1-80.png"].contrast_limits
    gui.press_key(Qt.Key.Key_Right)
    assert gui.viewer.layers["P_1-160.png"].contrast_limits == limits
    assert pane.comparison.tiles[0][0].startswith("1:160 ")


def test_row_asks_for_the_titre_of_an_answered_series(model_viewer, tmp_path):
    wells = {f"P_1-{dilution}": ("homogeneous", 60) for dilution in (80, 160)}
    plate = save_wells(tmp_path / "plate", wells | {"neg": WELLS["neg"]})
    options = {"model": "ana-screen", "masks": "_masks", "negative_control": "neg"}
    cc.run_batch("predict", plate, tmp_path / "out", **options)
    cc.overrule(tmp_path / "out", "P", "homogeneous", reader="AB")
    layers.open_study(model_viewer, tmp_path / "out")
    row = describe_well(layers.worklist(model_viewer)[0])
    assert row.startswith("✓ P: homogeneous\nenter its titre")

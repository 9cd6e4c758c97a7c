"""The guided widgets of the published methods, on crops of the samples."""

import pytest
from qtpy.QtCore import Qt
from scenes import write_sample_crops

import napari_cellclass as cc
from napari_cellclass import demo_data


def open_tab(gui, widget, title):
    titles = [widget.tabs.tabText(index) for index in range(widget.tabs.count())]
    widget.tabs.setCurrentIndex(next(i for i, text in enumerate(titles) if title in text))
    gui.wait_until_idle()


@pytest.mark.parametrize(
    ("title", "samples", "recipe", "per_class", "feature_count"),
    [("HEp-2 patterns", "hep2", "tlbc", 3, 13), ("Centroblasts (", "he", "centroblast", 14, 10)],
)
def test_guided_widget_reproduces_paper(
    gui, tmp_path, title, samples, recipe, per_class, feature_count
):
    write_sample_crops(samples, tmp_path / "set", per_class=per_class)
    widget = gui.open_widget(title)
    gui.click_button(widget.open_directory, dialog_paths=[tmp_path / "set"])
    open_tab(gui, widget, "Features")
    gui.click_button(widget.features.run)
    open_tab(gui, widget, "Classify")
    gui.click_button(widget.classifier.train)
    open_tab(gui, widget, "Paper")
    pane = widget.reproduction
    gui.click_button(pane.run)
    expected = cc.reproduce(tmp_path / "set", recipe)
    assert len(expected.features) == feature_count
    assert tuple(widget.features.table.table.columns[1 : feature_count + 1]) == expected.features
    assert widget.classifier.protocols.item(0, 1).text() == f"{expected.accuracy:.1%}"
    assert pane.summary.text() == expected.format_summary()
    assert widget.minimumSizeHint().height() < 560

    pane.experiment.setCurrentText("Confusion matrix")
    gui.wait_until_idle()
    gui.click_item(pane.matrix, 1, 2)
    name = expected.validation.classes[1]
    cells = expected.cells
    rows = cells.index[(cells["class"] == name) & (cells["predicted"] == name)]
    assert pane.selected_indices == rows.tolist()
    gui.click_item(pane.gallery, 0)
    assert gui.viewer.dims.current_step[0] == rows[0]
    gui.click_button(pane.save, dialog_paths=[tmp_path / "out"])
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == set(expected.tables)


def test_changed_setting_is_marked_previewed_and_reset(gui, tmp_path):
    paths = write_sample_crops("hep2", tmp_path / "set", per_class=1)
    widget = gui.open_widget("HEp-2 patterns")
    gui.click_button(widget.open_files, dialog_paths=paths["homogeneous"] + paths["nucleolar"])
    open_tab(gui, widget, "Otsu")
    otsu, preview = widget.steps["Otsu"], gui.viewer.layers["crops mask preview"]
    area = preview.data.sum()
    otsu.level.value = 3
    gui.wait_until_idle()
    assert preview.visible and preview.data.sum() < area
    assert widget.differences.isVisible() and "otsu level = 3" in widget.differences.text()
    assert otsu.level.native.styleSheet() and not otsu.levels.native.styleSheet()
    gui.click_button(widget.reset)
    assert preview.data.sum() == area and not widget.differences.isVisible()


def test_cancel_stops_reproduction(gui, tmp_path):
    write_sample_crops("hep2", tmp_path / "set", per_class=3)
    widget = gui.open_widget("HEp-2 patterns")
    gui.click_button(widget.open_directory, dialog_paths=[tmp_path / "set"])
    open_tab(gui, widget, "Paper")
    widget.reproduction.run.click()
    gui.wait_until(lambda: widget.status.progress_bar.value() > 0)
    widget.status.cancel.click()
    gui.wait_until_idle()
    assert widget.reproduction.result is None
    gui.click_button(widget.reproduction.run)
    assert widget.reproduction.result is not None


def test_changed_setting_clears_results_but_not_the_model(gui, tmp_path):
    write_sample_crops("hep2", tmp_path / "set", per_class=3)
    widget = gui.open_widget("HEp-2 patterns")
    gui.click_button(widget.open_directory, dialog_paths=[tmp_path / "set"])
    for title, button in (
        ("Features", widget.features.run),
        ("Paper", widget.reproduction.run),
        ("Classify", widget.classifier.train),
        ("Classify", widget.classifier.predict),
    ):
        open_tab(gui, widget, title)
        gui.click_button(button)
    results = widget.features.table, widget.reproduction.summary, widget.classifier.protocols
    assert not any(result.isHidden() for result in results)
    expected = gui.viewer.layers["crops cells"].features["confidence"].tolist()[1:]
    open_tab(gui, widget, "Otsu")
    widget.steps["Otsu"].level.value = 3
    gui.click_button(widget.steps["Otsu"].run)
    assert all(result.isHidden() for result in results)
    open_tab(gui, widget, "Classify")
    gui.click_button(widget.classifier.predict)
    assert gui.viewer.layers["crops cells"].features["confidence"].tolist()[1:] == expected
    widget.classifier.classifier.value = "qda"
    gui.wait_until_idle()
    assert "classifier = qda" in widget.differences.text()


def test_second_dataset_replaces_the_first_and_its_method(gui, tmp_path):
    for title, samples, per_class in (("Centroblasts (", "he", 14), ("HEp-2 patterns", "hep2", 3)):
        paths = write_sample_crops(samples, tmp_path / samples, per_class=per_class)
        widget = gui.open_widget(title)
        gui.click_button(widget.open_directory, dialog_paths=[tmp_path / samples])
        assert widget.classifier.model is None
        open_tab(gui, widget, "Classify")
        gui.click_button(widget.classifier.train)
    assert widget.classifier.model.recipe == cc.get_recipe("tlbc")
    assert gui.viewer.dims.nsteps[0] == sum(map(len, paths.values()))


def test_arrow_key_shows_next_crop_and_masks_stay_on_top(gui, tmp_path):
    widget = gui.open_widget("HEp-2 patterns")
    gui.click_button(widget.open_table, dialog_paths=[demo_data.write_crops("hep2", tmp_path)])
    gui.press_key(Qt.Key.Key_Right, target=widget.window().focusWidget())
    assert widget.description.text().startswith("Crop 2 of")
    gui.click_button(widget.steps["Normalise"].run)
    names = [layer.name for layer in gui.viewer.layers]
    assert names.index("crops reference masks") > names.index("crops normalised")

"""The single-operation widgets in a real viewer."""

import threading

import imageio.v3 as iio
import numpy as np
import pytest
from scenes import (
    add_discs,
    get_displayed_classes,
    get_first_classes,
    make_discs,
    write_sample_crops,
)

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.study.image import StudyImage

WIDGET_TITLES = [
    "Cell classifier",
    "HEp-2 patterns (TLBC)",
    "Centroblasts (spectral)",
    "Find cells",
    "Papers, step 1: Normalise",
    "Papers, step 2: Otsu levels (HEp-2)",
    "Papers, step 2: Largest cell (H and E)",
    "Papers, step 3: Features",
    "Papers, step 4: Train and predict",
]


def get_table_texts(table):
    columns = range(table.columnCount())
    return [[table.item(y, x).text() for x in columns] for y in range(table.rowCount())]


def test_manifest_lists_all_widgets_and_synthetic_samples(gui):
    import npe2

    contributions = npe2.PluginManager.instance().get_manifest("napari-cellclass").contributions
    assert [widget.display_name for widget in contributions.widgets] == WIDGET_TITLES
    menu_commands = {item.command for items in contributions.menus.values() for item in items}
    assert menu_commands == {widget.command for widget in contributions.widgets}
    for sample in contributions.sample_data:
        image, ground_truth = gui.viewer.open_sample("napari-cellclass", sample.key)
        assert "ynthetic" in sample.display_name and "synthetic" in image.name
        assert ground_truth.features["class"].count() == len(np.unique(ground_truth.data)) - 1


def test_published_widgets_classify_hep2_crop(gui, tmp_path):
    paths = write_sample_crops("hep2", tmp_path / "set", per_class=8, crop_size=80)
    held_out = paths["centromere"][0].rename(tmp_path / "crop.png")
    pixels = iio.imread(held_out)
    normalise = gui.open_widget("Normalise")  # before there is an image
    (image,) = gui.viewer.open(held_out, plugin="napari")
    gui.wait_until_idle()
    gui.click_button(normalise.run)
    np.testing.assert_allclose(gui.viewer.layers["crop normalised"].data, cc.normalise(pixels))
    normalise.normalisation.value = "percentile"  # triggers the live preview
    gui.wait_until_idle()
    np.testing.assert_allclose(gui.viewer.layers[-1].data, cc.normalise(pixels, "percentile"))
    normalise.normalisation.value = "minmax"

    grey = cc.normalise(pixels)
    thresholds = cc.otsu_levels(grey)
    reference = gui.viewer.add_labels((grey > thresholds[1]).astype(int), name="reference")
    otsu = gui.open_widget("Otsu levels")
    otsu.reference.value = reference
    otsu.level.value = 3
    gui.wait_until_idle()
    cells = gui.viewer.layers["crop cells"]
    np.testing.assert_array_equal(cells.data, grey > thresholds[2])
    assert get_table_texts(otsu.scores)[1] == ["T2 ★ best", "1.000", "1.000", "1.000"]
    assert [text.get_text() for text in otsu.histogram.canvas.figure.axes[0].texts] == [
        "T1",
        "T2",
        "T3",
        "T4",
    ]
    gui.click_item(otsu.scores, 0)
    np.testing.assert_array_equal(cells.data, grey > thresholds[0])

    features = gui.open_widget("Features")
    for name, checkbox in features.families.items():
        checkbox.value = name == "tlbc"
    features.tau.value = 3.3
    gui.click_button(features.run)
    assert (
        gui.workspace.study.recipe.normalisation == "minmax"
        and gui.workspace.view.image.record.options.crops
    )
    measured = cells.features.filter(regex=r"tlbc_\d").iloc[1]
    np.testing.assert_allclose(measured, cc.tlbc(grey, cells.data, tau=3.3), atol=1e-6)
    gui.click_button(features.show_map)
    assert gui.viewer.layers["crop TLBC"].data.max() == 8
    assert gui.workspace.study.recipe.tau == 3.3

    classifier = gui.open_widget("Train and predict")
    classifier.recipe.value = "tlbc"
    classifier.dataset.value = str(tmp_path / "set")
    gui.click_button(classifier.train)
    assert sum(int(count) for row in get_table_texts(classifier.matrix) for count in row[1:]) == 79
    gui.click_button(classifier.predict)
    assert classifier.model.recipe.classifier == "svm"
    assert get_displayed_classes(gui.viewer.layers["crop classes"], cells.data) == {1: "centromere"}
    expected = classifier.model.predict(image.data, crops=True)
    assert cells.features["p_centromere"][1] == pytest.approx(expected["p_centromere"][0])
    assert ["centromere", "1"] in get_table_texts(classifier.legend)


def test_published_widgets_classify_he_crop(gui, tmp_path):
    paths = write_sample_crops("he", tmp_path / "set", per_class=25)
    (image,) = gui.viewer.open(
        paths["centroblast"][1].rename(tmp_path / "crop.png"), plugin="napari"
    )
    largest = gui.open_widget("Largest cell")
    largest.steps.value = True
    gui.click_button(largest.run)
    cells = gui.viewer.layers["crop cells"]
    np.testing.assert_array_equal(cells.data, cc.largest_cell(image.data))
    assert {"crop lightness", "crop dark", "crop objects"} < {
        layer.name for layer in gui.viewer.layers
    }

    features = gui.open_widget("Features")
    for name, checkbox in features.families.items():
        checkbox.value = name in ("spectral", "shape")
    gui.click_button(features.run)
    spectral = cc.spectral(image.data)
    np.testing.assert_allclose(
        cells.features[list(spectral)].iloc[1], list(spectral.values()), rtol=1e-4
    )
    assert cells.features["area"][1] == cells.data.sum()

    classifier = gui.open_widget("Train and predict")
    classifier.recipe.value = "centroblast"
    classifier.dataset.value = str(tmp_path / "set")
    gui.click_button(classifier.train)
    gui.click_button(classifier.save, dialog_paths=[tmp_path / "m.cellclass"])
    gui.click_button(classifier.load, dialog_paths=[tmp_path / "m.cellclass"])
    gui.click_button(classifier.predict)
    expected = cc.load(tmp_path / "m.cellclass").predict(image.data, crops=True)
    assert get_displayed_classes(gui.viewer.layers["crop classes"], cells.data) == {
        1: expected["class"][0]
    }
    assert cells.features["p_centroblast"][1] == pytest.approx(expected["p_centroblast"][0])


def test_largest_cell_widget_segments_one_cell_per_box(gui):
    image, _ = gui.viewer.open_sample("napari-cellclass", "follicle")
    largest = gui.open_widget("Largest cell")
    gui.click_button(largest.draw)
    gui.drag_mouse(image, [(300, 300), (340, 340), (380, 390)])
    largest.boxes.value.add_rectangles([[(499.5, 99.5), (563.5, 163.5)]])
    gui.click_button(largest.run)
    cells = gui.viewer.layers["synthetic follicle cells"].data
    assert np.unique(cells[295:385, 295:395]).tolist() == [0, 1]
    np.testing.assert_array_equal(
        cells[500:564, 100:164], 2 * cc.largest_cell(image.data[500:564, 100:164])
    )


def test_canvas_renders_after_boxes_layer_is_removed(gui):
    image = gui.viewer.add_image(np.full((400, 400), 200, np.uint8), contrast_limits=(0, 200))
    largest = gui.open_widget("Largest cell")
    gui.click_button(largest.draw)
    gui.drag_mouse(image, [(100, 100), (200, 200), (300, 300)])
    gui.take_screenshot()
    gui.viewer.layers.remove("boxes")
    gui.wait_until_idle()
    screenshot = gui.viewer.screenshot(flash=False)
    assert screenshot[len(screenshot) // 2, screenshot.shape[1] // 2].tolist() == [255] * 4


def test_train_widget_trains_on_class_column(gui):
    _, cells, classes = add_discs(gui.viewer)
    cells.features = {
        "label": list(get_first_classes(classes, 8)),
        "kind": list(get_first_classes(classes, 8).values()),
    }
    classifier = gui.open_widget("Train and predict")
    classifier.cells.value = cells
    classifier.classifier.value = "svm"
    classifier.source.value = classifier.source.choices[1]
    gui.click_button(classifier.train)
    assert [row[0] for row in get_table_texts(classifier.matrix)] == ["bright", "dim"]
    gui.click_button(classifier.predict)
    assert get_displayed_classes(gui.viewer.layers["field classes"], cells.data) == classes


def test_widget_displays_errors_and_remains_usable(gui, tmp_path):
    widget = gui.open_widget("Find cells")
    gui.click_button(widget.find)
    assert "Pick an image" in gui.pop_error()
    gui.viewer.add_image(make_discs()[0])
    gui.wait_until_idle()
    widget.recipe.value = "he"
    gui.click_button(widget.find)
    assert "colour image" in gui.pop_error() and "colour image" in widget.status.message.text()
    widget.recipe.value = "cells"
    gui.click_button(widget.find)
    assert gui.viewer.layers[-1].data.max() == 16 and not widget.status.message.isVisible()
    (tmp_path / "bad.cellclass").write_bytes(b"no model")
    gui.click_button(
        gui.open_widget("Train and predict").load, dialog_paths=[tmp_path / "bad.cellclass"]
    )
    assert "damaged" in gui.pop_error()


@pytest.fixture
def blocked_job(gui, monkeypatch):
    """A Find cells job, clicked twice, that blocks on its worker thread until `release` is set."""
    threads = []
    release = threading.Event()
    find_cells = StudyImage.find_cells

    def block_and_segment(*arguments):
        threads.append(threading.current_thread())
        release.wait(60)
        return find_cells(*arguments)

    monkeypatch.setattr(StudyImage, "find_cells", block_and_segment)
    gui.viewer.add_image(make_discs()[0], name="a")
    widget = gui.open_widget("Find cells")
    widget.find.native.click()
    gui.wait_until(widget.status.cancel.isVisible)  # proves that the event loop is running
    widget.find.native.click()
    yield widget, release
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_cancel_adds_no_layers(gui, blocked_job):
    widget, release = blocked_job
    widget.status.cancel.click()
    release.set()
    gui.wait_until_idle()
    assert [layer.name for layer in gui.viewer.layers] == ["a"]
    assert not widget.status.cancel.isVisible()


def test_job_completes_after_widget_is_closed(gui, blocked_job):
    widget, release = blocked_job
    gui.viewer.window.remove_dock_widget(widget.native)
    widget.native.deleteLater()
    gui.wait_until(lambda: True)
    release.set()
    gui.wait_until_idle()
    assert gui.viewer.layers["a cells"].data.max() == 16


def test_widget_reports_unexpected_exception_and_remains_usable(gui, monkeypatch):
    gui.viewer.add_image(make_discs()[0])
    widget = gui.open_widget("Find cells")

    def raise_error(*_):
        raise RuntimeError("boom")

    with monkeypatch.context() as patch:
        patch.setattr(StudyImage, "find_cells", raise_error)
        gui.click_button(widget.find)
    assert "boom" in gui.pop_error()
    gui.click_button(widget.find)
    assert len(layers.workspace(gui.viewer).view.image.cells) == 16

"""Scoring DAB in the panel, with real mouse events."""

import imageio.v3 as iio
import numpy as np
import pytest
from driver import LEFT, NO_MODIFIERS
from immunostains import PITCH, draw_dab_field
from qtpy.QtCore import QPoint
from qtpy.QtTest import QTest

from napari_cellclass import layers

DENSITIES = np.tile([0, 0.3, 0, 0.8], (8, 2))


@pytest.fixture
def panel(gui, tmp_path):
    iio.imwrite(tmp_path / "a.png", draw_dab_field(DENSITIES)[0])
    panel = gui.open_widget("Cell classifier")
    gui.click_button(panel.images.open_image, dialog_paths=[tmp_path / "a.png"])
    gui.click_button(panel.images.form.find)
    gui.wait_until_idle(include_timers=True)
    return panel


def test_dragged_threshold_changes_index_and_classes(gui, panel):
    pane = panel.images.dab
    assert pane.isVisible() and "Positive index 50.0%" in pane.summary.text()
    start, end = (QPoint(round(pane.histogram.to_position(value)), 40) for value in (0.25, 0.38))
    QTest.mousePress(pane.histogram, LEFT, NO_MODIFIERS, start)
    QTest.mouseMove(pane.histogram, end)
    QTest.mouseRelease(pane.histogram, LEFT, NO_MODIFIERS, end)
    gui.wait_until_idle(include_timers=True)
    assert "Positive index 25.0%" in pane.summary.text()
    classes = gui.workspace.view.labels_layer.features["class"]
    assert classes.value_counts()[["negative", "3+"]].tolist() == [48, 16]


def test_lasso_annotates_the_cells_inside(gui, panel):
    layers.add_classes(gui.viewer, ["stroma"])
    layers.pick_class(gui.viewer, "stroma")
    tab = gui.open_tab(panel, panel.annotation_tab)
    gui.click_button(tab.area.button)
    corners = np.array([(1, 1), (1, 2.5), (1, 4), (3, 4), (3, 2.5), (3, 1), (1.5, 1)]) * PITCH
    gui.drag_mouse(gui.viewer.layers[0], corners)
    gui.wait_until_idle(include_timers=True)
    annotations = gui.workspace.view.image.record.annotations
    assert [annotation.name for annotation in annotations] == ["stroma"] * 6


def test_next_image_is_shown_alone_and_fitted(gui, panel, tmp_path):
    iio.imwrite(tmp_path / "b.png", draw_dab_field(DENSITIES[:5, :6])[0])
    gui.click_button(panel.images.open_image, dialog_paths=[tmp_path / "b.png"])
    assert [layer.name for layer in gui.viewer.layers if layer.visible] == ["b"]
    np.testing.assert_allclose(gui.viewer.scene.camera.center[1:], (80, 96), atol=1)


def test_preset_selects_its_first_class_instead_of_a_score(gui, panel):
    tab = gui.open_tab(panel, panel.annotation_tab)
    (preset,) = (item for item in tab.class_presets.menu().actions() if "Tumour" in item.text())
    gui.click_button(preset)
    assert gui.workspace.state.selected_class == "tumour" and tab.area.isVisible()


def test_hint_counts_score_corrections_as_tumour(gui, panel):
    layers.teach(gui.workspace.view.labels_layer, {1: "negative", 2: "stroma"})
    gui.wait_until_idle(include_timers=True)
    assert "more cells of" in panel.hint.text() and "negative" not in panel.hint.text()

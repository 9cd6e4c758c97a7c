"""Stack selection and the feature pane, in a real viewer window."""

import numpy as np
import pandas as pd
import pytest
from driver import LEFT, NO_MODIFIERS
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from scenes import (
    add_discs,
    compute_centroid,
    get_annotated_classes,
    get_displayed_classes,
    get_first_classes,
)
from volumes import make_nuclei_volume

from napari_cellclass import layers
from napari_cellclass.study.status_text import STACK_KIND_HINT
from napari_cellclass.widgets.panel.review_tab import FEATURES_MODE


def to_plot_position(view, point):
    x, y = view.canvas.figure.axes[0].transData.transform(point)
    return QPoint(round(x), round(view.canvas.height() - y))


def open_feature_pane(gui, **features):
    image, cells, classes = add_discs(gui.viewer)
    cells.features = pd.DataFrame({"label": list(classes), **features})
    panel = gui.open_widget("Cell classifier")
    layers.use_cells(gui.viewer, image, cells)
    layers.teach(cells, get_first_classes(classes))
    review = gui.open_tab(panel, panel.review)
    review.mode.setCurrentText(FEATURES_MODE)
    gui.wait_until_idle()
    return review, cells, classes


def test_panel_requires_stack_kind_and_click_annotates_3d_cell(gui):
    voxels, labels, classes = make_nuclei_volume(shape=(1, 4, 4))
    image = gui.viewer.add_image(voxels, name="volume")
    panel = gui.open_widget("Cell classifier")
    form = panel.images.form
    assert panel.hint.text() == STACK_KIND_HINT and form.planes.visible
    gui.click_button(form.find)
    assert gui.pop_error() == STACK_KIND_HINT
    gui.press_key(Qt.Key.Key_Down, target=form.planes.native)
    gui.click_button(form.find)
    assert form.input_description.text().startswith("16 cells in 3-D")
    for cell in range(1, 7):
        layers.pick_class(gui.viewer, classes[cell])
        gui.click_canvas(image, compute_centroid(labels, cell))
    assert get_displayed_classes(gui.viewer.layers["volume classes"], labels) == classes

    gui.viewer.dims.ndisplay = 3
    gui.wait_until_idle()
    assert [layer.name for layer in gui.viewer.layers if layer.visible] == [
        "volume",
        "volume classes",
    ]
    layers.pick_class(gui.viewer, "odd one")
    gui.click_canvas(image, compute_centroid(labels, 11))
    assert get_displayed_classes(gui.viewer.layers["volume classes"], labels)[11] == "odd one"
    gui.viewer.dims.ndisplay = 2
    assert [layer.name for layer in gui.viewer.layers if not layer.visible] == ["volume classes"]


def test_plot_click_centres_cell_and_lasso_selects_cells(gui):
    review, cells, classes = open_feature_pane(gui)
    feature_pane = review.feature_pane
    view = feature_pane.view
    assert view.plot.titles == ("← bright   dim →", "novelty")
    assert (view.plot.values[:, 0] > 0).tolist() == [name == "dim" for name in classes.values()]
    gui.click_item(feature_pane.features, 0)
    assert view.plot.titles[0].startswith(feature_pane.features.item(0, 0).text())
    for combo_box, name in (
        (feature_pane.x_feature, "area"),
        (feature_pane.y_feature, "intensity_mean"),
    ):
        combo_box.setCurrentIndex(combo_box.findData(name))
        combo_box.activated.emit(combo_box.currentIndex())
        gui.wait_until_idle()
    areas = np.bincount(cells.data.ravel())[1:]
    assert view.plot.values[:, 0].tolist() == areas.tolist()
    view.canvas.draw()
    QTest.mouseClick(view.canvas, LEFT, NO_MODIFIERS, to_plot_position(view, view.plot.values[9]))
    gui.wait_until_idle()
    assert gui.viewer.scene.camera.center[-2:] == pytest.approx(
        compute_centroid(cells.data, 10), abs=1
    )

    (left, right), (low, high) = (
        getattr(view.canvas.figure.axes[0], f"get_{axis}lim")() for axis in "xy"
    )
    left, right = left + 1, (left + right) / 2
    low, high = low + 1, (low + high) / 2
    corners = [
        to_plot_position(view, point)
        for point in ((left, low), (right, low), (right, high), (left, high))
    ]
    QTest.mousePress(view.canvas, LEFT, NO_MODIFIERS, corners[0])
    for corner in corners[1:]:
        QTest.mouseMove(view.canvas, corner)
    QTest.mouseRelease(view.canvas, LEFT, NO_MODIFIERS, corners[-1])
    gui.press_key(Qt.Key.Key_Return, target=review.gallery)
    dim_cells = {cell: name for cell, name in classes.items() if name == "dim"}
    assert get_annotated_classes(gui.viewer) == get_first_classes(classes) | dim_cells

    gui.click_button(feature_pane.colour)
    feature_map = gui.viewer.layers["field feature"].data
    np.testing.assert_array_equal(feature_map, np.r_[np.nan, areas][cells.data])
    gui.click_button(feature_pane.colour)
    assert "field feature" not in gui.viewer.layers


def test_feature_dialog_sets_model_columns(gui):
    review, _, _ = open_feature_pane(gui, score=np.arange(16.0) % 2, comment=["text"] * 16)
    gui.click_button(review.feature_pane.select_features)
    dialog = review.feature_pane.feature_dialog
    assert [name for name in dialog.items if name.startswith("own:")] == ["own:score"]
    dialog.items["own:score"].setCheckState(0, Qt.CheckState.Checked)
    dialog.items["area"].setCheckState(0, Qt.CheckState.Unchecked)
    dialog.items["slope_fine_core"].parent().setCheckState(0, Qt.CheckState.Unchecked)
    gui.click_button(dialog.buttons.buttons()[0])
    columns = gui.workspace.study.model.columns
    assert "score" in columns and "perimeter" in columns and "area" not in columns
    assert gui.workspace.study.recipe.features == ("shape", "intensity", "cytoplasm")

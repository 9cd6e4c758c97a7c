"""Learning from corrected labels, and previewing settings, on a field and on a slide."""

import numpy as np
import pytest
from match_scores import compute_match_scores
from scenes import FAST_RECIPE, make_discs, make_discs_with_debris
from scipy import ndimage

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.image.box import Box
from napari_cellclass.layers.steps.label_editing import remove_cell_at
from napari_cellclass.study.label_editor import LabelEditor

IMAGE, TRUTH = make_discs_with_debris(disc_count=196)
CORRECTED_BOX = Box(0, 0, 288, 288)


def list_debris_points():
    debris = make_discs(range(1, 197))[1] * (TRUTH == 0)
    points = np.array(ndimage.center_of_mass(debris > 0, debris, np.unique(debris)[1:]), int)
    return points[CORRECTED_BOX.contains_points(*points.T)].tolist()


def read_labels(viewer):
    state = layers.workspace(viewer).state
    box = Box(0, 0, *IMAGE.shape)
    return LabelEditor(state, state.current_image, np.reshape(box, (2, 2))).read_labels(box)


@pytest.fixture(params=["field", "slide"])
def corrected_viewer(request, model_viewer):
    if request.param == "slide":
        request.getfixturevalue("small_limits")
    layers.visible_region(model_viewer, model_viewer.add_image(IMAGE), FAST_RECIPE)
    for y, x in list_debris_points():
        remove_cell_at(layers.workspace(model_viewer).view, (0, y, x))
    return model_viewer


def test_learning_keeps_corrections_and_can_be_undone(corrected_viewer):
    corrected = read_labels(corrected_viewer)
    assert compute_match_scores(corrected, TRUTH).f1 < 0.8
    recipe = layers.adapt_segmenter(corrected_viewer)
    assert "F1 goes from" in layers.workspace(corrected_viewer).message
    adapted = read_labels(corrected_viewer)
    assert compute_match_scores(adapted, TRUTH).f1 > 0.95
    box = CORRECTED_BOX.slices
    assert compute_match_scores(adapted[box], corrected[box]) == (1, 1)
    layers.undo(corrected_viewer)
    assert layers.workspace(corrected_viewer).study.recipe == FAST_RECIPE
    assert compute_match_scores(read_labels(corrected_viewer), corrected) == (1, 1)
    layers.redo(corrected_viewer)
    assert layers.workspace(corrected_viewer).study.recipe == recipe
    assert compute_match_scores(read_labels(corrected_viewer), adapted) == (1, 1)


def test_adaptation_is_saved_in_study_and_model(corrected_viewer, tmp_path):
    for name, x in (("a", 48), ("a", 112), ("b", 176), ("b", 240)):
        layers.teach_at(corrected_viewer, (16, x), name)
    recipe = layers.adapt_segmenter(corrected_viewer)
    layers.save_model(corrected_viewer, tmp_path / "m.cellclass")
    model = cc.load(tmp_path / "m.cellclass")
    assert model.recipe == recipe and recipe.adaptation is not None
    assert len(model.predict(IMAGE)) == pytest.approx(98, abs=4)
    labels = read_labels(corrected_viewer)
    layers.save_study(corrected_viewer, tmp_path / "study")
    viewer = type(corrected_viewer)()
    assert layers.open_study(viewer, tmp_path / "study").recipe == recipe
    assert compute_match_scores(read_labels(viewer), labels) == (1, 1)


def test_imported_labels_are_learned_from_but_not_replaced(model_viewer):
    image, labels = model_viewer.add_image(IMAGE), model_viewer.add_labels(TRUTH.copy())
    layers.use_cells(model_viewer, image, labels, "cells")
    assert layers.adapt_segmenter(model_viewer).adaptation.nucleus_count == 98
    np.testing.assert_array_equal(read_labels(model_viewer), TRUTH)
    assert compute_match_scores(layers.segment(model_viewer, image, "cells").data, TRUTH).f1 > 0.95


def test_learning_without_corrections_is_refused(model_viewer):
    layers.segment(model_viewer, model_viewer.add_image(IMAGE), FAST_RECIPE)
    with pytest.raises(cc.CellClassError, match="no corrections"):
        layers.adapt_segmenter(model_viewer)


def test_panel_learns_from_a_drawn_box(gui):
    image = gui.viewer.add_image(IMAGE)
    tab = gui.open_widget("Cell classifier").images
    gui.click_button(tab.form.find)
    cells = gui.workspace.view.labels_layer
    gui.click_button(tab.form.advanced)
    gui.click_button(tab.adaptation.draw.button)
    gui.drag_mouse(image, [(2, 2), (100, 100), (288, 288)])
    gui.click_button(tab.adaptation.draw.button)
    assert gui.viewer.layers.selection.active is cells
    for point in list_debris_points():
        layers.remove_cell(cells, cells.data[*point])
    gui.click_button(tab.adaptation.learn)
    assert "now uses what it has learned" in tab.form.status.message.text()
    assert 30 <= gui.workspace.study.recipe.adaptation.nucleus_count <= 40  # those in the box
    assert compute_match_scores(cells.data, TRUTH).f1 > 0.95


def test_changed_cell_size_is_previewed_until_applied(gui):
    gui.viewer.add_image(IMAGE, name="field")
    form = gui.open_widget("Find cells")
    gui.click_button(form.find)
    labels = gui.viewer.layers["field cells"].data.copy()
    form.cell_size.value = 60
    gui.wait_until_idle()
    preview = gui.viewer.layers["field cells preview"]
    expected = cc.segment(IMAGE, "cells", cell_size=60)
    assert preview.visible and not np.array_equal(expected, labels)
    np.testing.assert_array_equal(preview.data, expected)
    np.testing.assert_array_equal(gui.viewer.layers["field cells"].data, labels)
    gui.click_button(form.find)
    assert not preview.visible
    np.testing.assert_array_equal(gui.viewer.layers["field cells"].data, expected)

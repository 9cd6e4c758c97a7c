"""Regression tests of first use of the panel, with real key and mouse events."""

import numpy as np
import pytest
from builders import save_image
from scenes import FAST_RECIPE, add_discs, compute_centroid, get_first_classes, make_discs

from napari_cellclass import layers
from napari_cellclass.errors import group_errors_by_cause


@pytest.fixture
def qt(display):
    from qtpy import QtCore, QtTest, QtWidgets

    return QtCore.Qt, QtTest.QTest, QtWidgets.QApplication


def open_panel_with_discs(gui, count=16):
    image, labels_layer, classes = add_discs(gui.viewer, range(1, count + 1))
    panel = gui.open_widget("Cell classifier")
    gui.viewer.window.activate()
    panel.images.form.existing_labels.value = labels_layer
    gui.wait_until_idle()
    layers.set_recipe(gui.viewer, FAST_RECIPE)
    return panel, image, labels_layer, classes


def test_new_class_field_keeps_focus_between_names(gui, qt):
    Qt, QTest, application = qt
    panel, _, labels_layer, _ = open_panel_with_discs(gui)
    QTest.mouseClick(gui.open_tab(panel, panel.annotation_tab).new_class, Qt.MouseButton.LeftButton)
    for name in ("tumour", "epithelium", ""):  # e and p are the erase and paint shortcuts
        QTest.keyClicks(application.focusWidget(), name)
        gui.press_key(Qt.Key.Key_Return, target=application.focusWidget())
    assert (
        list(gui.workspace.study.classes) == ["tumour", "epithelium"]
        and labels_layer.mode == "pan_zoom"
    )
    gui.press_key("1", target=application.focusWidget())
    assert gui.workspace.state.selected_class == "tumour"


def test_undo_shares_history_between_label_edits_and_annotations(gui, qt):
    Qt = qt[0]
    control = Qt.KeyboardModifier.ControlModifier
    panel, _, labels_layer, _ = open_panel_with_discs(gui)
    layers.add_classes(gui.viewer, ["a"])
    original_labels = labels_layer.data.copy()
    gui.viewer.layers.selection.active = labels_layer
    gui.click_canvas(labels_layer, compute_centroid(original_labels, 1))
    gui.press_key("e")
    gui.click_canvas(labels_layer, compute_centroid(original_labels, 2))
    erased_labels = labels_layer.data.copy()
    assert (erased_labels != original_labels).any()
    gui.click_button(gui.open_tab(panel, panel.annotation_tab).undo)
    assert (
        labels_layer.data == original_labels
    ).all() and gui.workspace.study.shown.record.annotations
    gui.press_key(Qt.Key.Key_Z, control | Qt.KeyboardModifier.ShiftModifier)
    assert (labels_layer.data == erased_labels).all()
    for _ in range(2):  # the layer is still in erase mode
        gui.press_key(Qt.Key.Key_Z, control)
    assert (
        labels_layer.data == original_labels
    ).all() and not gui.workspace.study.shown.record.annotations
    assert list(gui.workspace.study.classes) == ["a"]


def test_gallery_selects_and_annotates_only_visible_rows(gui, qt):
    from driver import SHIFT

    panel, _, labels_layer, classes = open_panel_with_discs(gui, 100)
    layers.teach(labels_layer, get_first_classes(classes))
    gallery = gui.open_tab(panel, panel.review).gallery
    gui.click_item(gallery, 2)
    gui.click_item(gallery, 5, modifiers=SHIFT)
    assert gallery.get_selected_rows() == [2, 3, 4, 5]
    gui.press_key(qt[0].Key.Key_A, qt[0].KeyboardModifier.ControlModifier, target=gallery)
    tiles = [
        gallery.visualRect(gallery.thumbnail_model.index(row))
        for row in gallery.get_selected_rows()
    ]
    assert 8 <= len(tiles) < 40 and all(
        gallery.viewport().rect().contains(tile.center()) for tile in tiles
    )
    gui.press_key(qt[0].Key.Key_Return, target=gallery)
    assert len(gui.workspace.study.shown.record.annotations) == 6 + len(tiles)


def test_thumbnail_uses_layer_colormaps_and_outlines_its_cell(gui):
    pixels, labels, _ = make_discs()
    dapi = gui.viewer.add_image(pixels, name="DAPI", colormap="blue", contrast_limits=(0, 255))
    marker = gui.viewer.add_image(pixels // 9, name="CD3", colormap="red", blending="additive")
    marker.contrast_limits = 0, 255
    panel = gui.open_widget("Cell classifier")
    layers.use_cells(gui.viewer, [dapi, marker], gui.viewer.add_labels(labels), FAST_RECIPE)
    gallery = gui.open_tab(panel, panel.review).gallery

    def render_thumbnail():
        gui.wait_until_idle()
        items = gallery.thumbnail_model.items
        return items.render(0, items.key(0)).astype(int)

    red, green, blue = render_thumbnail()[36, 36]
    assert blue > 60 and green == 0 and red < 30
    ring = np.argwhere((render_thumbnail() == 255).all(axis=2))
    assert len(ring) > 100 and np.abs(ring.mean(axis=0) - 35.5).max() < 3
    dapi.colormap = "green"
    assert render_thumbnail()[36, 36].tolist() == [red, blue, 0]


def test_h_key_hides_all_overlays_while_pressed(gui, qt):
    panel, image, labels_layer, classes = open_panel_with_discs(gui)
    assert labels_layer.contour  # filled labels would cover the cells
    layers.teach(labels_layer, get_first_classes(classes))
    gui.click_item(gui.open_tab(panel, panel.review).gallery, 0)
    layers.set_regions(gui.viewer, [[(0, 0), (0, 99), (99, 99)]])
    gui.wait_until_idle()
    expected = ["field", "field mask", "field class outlines", "regions"]
    assert [layer.name for layer in gui.viewer.layers if layer.visible] == expected
    qt[1].keyPress(gui.canvas.native, "h")
    assert [layer for layer in gui.viewer.layers if layer.visible] == [image]
    qt[1].keyRelease(gui.canvas.native, "h")
    assert [layer.name for layer in gui.viewer.layers if layer.visible] == expected


def test_existing_labels_hides_mask_opened_as_image_layer(gui):
    pixels, labels, _ = make_discs()
    gui.viewer.add_image(pixels, name="field")
    mask = gui.viewer.add_image(labels.astype(np.uint8), name="field mask")
    gui.open_widget("Cell classifier").images.form.existing_labels.value = mask
    gui.wait_until_idle()
    assert not mask.visible and gui.workspace.view.labels_layer.contour


@pytest.mark.parametrize(("second_path", "joins_study"), [("a/2.png", True), ("b/2.png", False)])
def test_second_image_joins_study_only_from_same_directory(gui, tmp_path, second_path, joins_study):
    panel = gui.open_widget("Cell classifier")
    (first_image,) = gui.viewer.open(save_image(tmp_path / "a/1.png", make_discs()[0]))
    form = panel.images.form
    gui.wait_until_idle()
    button_position = form.find.native.mapTo(panel, form.find.native.pos())
    gui.click_button(form.find)
    assert panel.images.isVisible() and form.pixel_size.native.text() == "unknown"
    assert form.pixel_size.visible and "pixel size" in panel.hint.text()
    assert form.find.native.mapTo(panel, form.find.native.pos()) == button_position
    form.pixel_size.value = 0.3
    study = gui.workspace.study
    (second_image,) = gui.viewer.open(save_image(tmp_path / second_path, make_discs(seed=1)[0]))
    gui.wait_until_idle()
    assert [layer for layer in gui.viewer.layers if layer.visible] == [second_image]
    assert form.join_study.visible and form.join_study.value == joins_study
    gui.click_button(form.find)
    assert (gui.workspace.study is study) == joins_study
    assert gui.workspace.study.shown.stack.planes[0].pixel_size is None
    form.image.value = (first_image,)
    assert first_image.visible and not second_image.visible and gui.workspace.study is study


def test_panel_opened_after_the_channels_selects_all_of_them(gui):
    pixels = make_discs()[0]
    channels = gui.viewer.add_image(np.stack([pixels, pixels // 2]), channel_axis=0)
    assert gui.open_widget("Cell classifier").images.form.image.value == tuple(channels)


def test_cells_tab_shows_adaptation_only_after_a_label_edit(gui):
    gui.viewer.add_image(make_discs()[0])
    tab = gui.open_widget("Cell classifier").images
    gui.click_button(tab.form.find)
    assert not tab.adaptation.isVisible() and not tab.form.existing_labels.visible
    layers.remove_cell(gui.workspace.view.labels_layer, 1)
    gui.wait_until_idle()
    assert tab.adaptation.isVisible()
    gui.click_button(tab.form.find)  # keeps the edited labels, which can be selected again
    assert tab.form.existing_labels.visible


def test_by_cause_groups_errors_with_same_message():
    errors = [f"plate 1/a {n}.ome.tif: it has no channel 'x'." for n in range(9)]
    errors += ["b.png is damaged.", "c.png is damaged.", "layer: no cells."]
    assert group_errors_by_cause(errors) == [
        ", ".join(f"plate 1/a {n}.ome.tif" for n in range(5))
        + " and 4 more: it has no channel 'x'.",
        "b.png, c.png: is damaged.",
        "layer: no cells.",
    ]


def test_mask_file_leaves_its_image_selected_and_visible(gui, tmp_path):
    panel = gui.open_widget("Cell classifier")
    for directory, pixels in zip(("images", "masks"), make_discs(), strict=False):
        (tmp_path / directory).mkdir()
        path = save_image(tmp_path / directory / "a.tif", pixels)
        gui.click_button(panel.images.open_image, dialog_paths=[path])
    image, _ = gui.viewer.layers
    assert panel.images.form.image.value == (image,) and image.visible


def test_click_annotates_while_the_first_channel_is_hidden(gui):
    pixels, labels, *_ = make_discs()
    channels = gui.viewer.add_image(np.stack([pixels, pixels]), channel_axis=0)
    gui.open_widget("Cell classifier")
    cells = layers.use_cells(gui.viewer, channels, gui.viewer.add_labels(labels), FAST_RECIPE)
    layers.add_classes(gui.viewer, ["a"])
    channels[0].visible = False
    gui.wait_until_idle()
    gui.click_canvas(cells, compute_centroid(labels, 6))
    assert gui.workspace.annotation_counts["a"][0] == 1


def test_folder_with_labels_uses_masks_and_proposes_wells(gui, tmp_path, monkeypatch):
    from napari_cellclass.widgets import components

    pixels, labels, *_ = make_discs()
    for stem in ("B02_s1", "B02_s2", "B03_s1"):
        save_image(tmp_path / f"{stem}.tif", pixels)
        save_image(tmp_path / f"{stem}_cp_masks.tif", np.where(labels < 4, labels, 0))
    monkeypatch.setattr(components, "request_text", lambda _parent, _prompt, default: default)
    tab = gui.open_widget("Cell classifier").images
    gui.click_button(tab.open_labelled, dialog_paths=[tmp_path])
    assert len(gui.workspace.view.image.label_index) == 3
    assert tab.preview.text().startswith("Specimens: 2 now, 2 after grouping")

"""Data and display state of the managed layers."""

import json

import numpy as np
import pytest
from builders import PITCH, QUICK_RECIPE, draw_field, make_mixed_grid, save_image, train_quick_model
from scenes import add_discs, get_first_classes

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.segmentation.network import inference

TRIANGLE = {"type": "Polygon", "coordinates": [[[0, 0], [150, 0], [0, 150], [0, 0]]]}


@pytest.fixture
def annotated_scene(gui):
    image, cells, classes = add_discs(gui.viewer)
    panel = gui.open_widget("Cell classifier")
    layers.use_cells(gui.viewer, image, cells, QUICK_RECIPE)
    layers.teach(cells, get_first_classes(classes))
    gui.wait_until_idle()
    return panel, image, cells, classes


def test_class_layer_contains_class_ids_while_panel_is_open(gui, annotated_scene):
    _, _, cells, classes = annotated_scene
    names = list(gui.workspace.study.classes)
    class_ids = np.array([0, *(names.index(name) + 1 for name in classes.values())])
    np.testing.assert_array_equal(gui.viewer.layers["field classes"].data, class_ids[cells.data])


def test_class_contours_remain_top_layer_after_segmentation(gui, annotated_scene):
    panel, _, cells, _ = annotated_scene
    for _ in range(2):
        layers.remove_cell(
            gui.workspace.view.labels_layer,
            int(gui.workspace.view.labels_layer.data[112, 112] or 1),
        )
        gui.click_button(panel.images.form.find)
        top_layer = [layer for layer in gui.viewer.layers if layer.visible][-1]
        assert top_layer.name == "field class outlines" and top_layer.data[cells.data == 5].any()


def test_wide_feature_table_emits_event_on_class_change(gui, annotated_scene):
    _, image, cells, _ = annotated_scene
    layers.measure(gui.viewer, image, cells, features=["shape", "intensity", "pattern"])
    gui.wait_until_idle(include_timers=True)
    emitted_sources = []
    cells.events.features.connect(lambda: emitted_sources.append(cells.features["source"][9]))
    layers.teach_at(gui.viewer, (80, 16), "dim")
    gui.wait_until_idle(include_timers=True)
    assert emitted_sources[-1] == "taught"


def test_segmentation_can_be_cancelled_between_blocks(model_viewer, monkeypatch):
    monkeypatch.setattr(inference, "_BLOCK_SIZE", 64)
    monkeypatch.setattr(inference, "THREAD_COUNT", 1)
    block_origins = []
    compute_maps = inference._predict_block

    def record_block(*arguments):
        block_origins.append(arguments[2])
        return compute_maps(*arguments)

    monkeypatch.setattr(inference, "_predict_block", record_block)

    def cancel_after_first_block(*_):
        if block_origins:
            raise KeyboardInterrupt

    image = model_viewer.add_image(draw_field(make_mixed_grid())[0])
    with pytest.raises(KeyboardInterrupt):
        next(layers.segment.work(model_viewer, image, QUICK_RECIPE))(cancel_after_first_block)
    assert len(block_origins) == 1


def test_regions_bind_all_channels_of_the_top_image(model_viewer, tmp_path):
    pixels = draw_field(make_mixed_grid())[0]
    channels = model_viewer.add_image(np.stack([pixels, pixels]), channel_axis=0, name=["A", "B"])
    (tmp_path / "a.geojson").write_text(json.dumps(TRIANGLE))
    layers.open_regions(model_viewer, tmp_path / "a.geojson")
    assert layers.workspace(model_viewer).view.image_layers == tuple(channels)


def test_region_keeps_its_vertices_although_displayed_simplified(model_viewer):
    model_viewer.add_image(draw_field(make_mixed_grid())[0])
    angles = np.linspace(0, 2 * np.pi, 5000, endpoint=False)
    layers.set_regions(model_viewer, {"disc": 80 + 60 * np.c_[np.sin(angles), np.cos(angles)]})
    shapes = layers.draw_regions(model_viewer)
    assert len(shapes.data[0]) <= 500
    shapes.add_polygons([[(0, 0), (0, 9), (9, 0)]])
    disc, _ = layers.workspace(model_viewer).study.shown.record.regions
    assert len(disc.contours[0]) == 5000


def test_layer_of_read_image_keeps_channel_names_and_pixel_size(model_viewer, tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3"]}}
    metadata |= {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    path = save_image(
        tmp_path / "a.ome.tif", np.stack([draw_field(make_mixed_grid())[0]] * 2), metadata=metadata
    )
    layers.pick_image(model_viewer, model_viewer.add_image(cc.read_image(path)))
    stack = layers.workspace(model_viewer).study.shown.stack
    assert (stack.channel_names, stack.pixel_size) == (("DAPI", "CD3"), 0.5)


def test_open_image_derives_colormaps_from_channel_names(model_viewer, tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["Red", "FITC", "Blue"]}}
    path = save_image(
        tmp_path / "a.ome.tif", np.stack([draw_field(make_mixed_grid())[0]] * 3), metadata=metadata
    )
    colours = [layer.colormap.name for layer in layers.open_image(model_viewer, path)]
    assert colours == ["red", "green", "blue"]


@pytest.mark.usefixtures("small_limits")
def test_slide_cells_in_view_are_coloured_by_feature(model_viewer, tmp_path):
    pixels, labels = draw_field(make_mixed_grid(1, (10, 10)))
    layers.open_folder(model_viewer, save_image(tmp_path / "in" / "a.tif", pixels).parent)
    layers.use_model(model_viewer, train_quick_model())
    centre = (7 * PITCH + PITCH // 2,) * 2
    model_viewer.canvas.size = (400, 400)
    model_viewer.scene.camera.zoom, model_viewer.scene.camera.center = 4, centre
    areas = layers.colour_by(model_viewer, "area")
    expected = (labels == labels[centre]).sum()
    assert areas.get_value(centre, world=True) == pytest.approx(expected, rel=0.2)
    cytoplasm = layers.show_cytoplasm(model_viewer)
    assert cytoplasm.data.any() and not cytoplasm.get_value(centre, world=True)


@pytest.mark.usefixtures("small_limits")
def test_previous_slide_is_not_drawn_over_next_image(gui, tmp_path):
    path = save_image(tmp_path / "a.tif", draw_field(make_mixed_grid(0, (8, 8)))[0])
    cc.run_batch("predict", path, tmp_path / "out", model=train_quick_model())
    gui.open_widget("Cell classifier")
    layers.open_study(gui.viewer, tmp_path / "out")
    layers.set_regions(gui.viewer, [[(0, 0), (0, 300), (300, 0)]])
    gui.wait_until_idle(include_timers=True)
    image = gui.viewer.add_image(draw_field(make_mixed_grid())[0], name="next")
    gui.wait_until_idle()
    gui.viewer.scene.camera.zoom *= 2
    gui.wait_until_idle(include_timers=True)
    assert [layer for layer in gui.viewer.layers if layer.visible] == [image]

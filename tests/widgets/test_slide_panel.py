"""The panel on a whole-slide image, with real mouse and key events."""

import numpy as np
import pandas as pd
import pytest
from builders import PITCH, QUICK_RECIPE, draw_field, make_mixed_grid, save_image

from napari_cellclass import layers

CLASS_GRID = make_mixed_grid(1, (20, 24))


def test_panel_loads_slide_cells_in_viewport_and_reports_region_fractions(
    gui, small_limits, tmp_path
):
    path = save_image(tmp_path / "a.tif", draw_field(CLASS_GRID)[0], tile=(64, 64))
    (image,) = layers.open_image(gui.viewer, path)
    panel = gui.open_widget("Cell classifier")
    camera = gui.viewer.scene.camera
    layers.pick_image(gui.viewer, image)
    layers.set_recipe(gui.viewer, QUICK_RECIPE)
    gui.wait_until_idle()
    camera.zoom, camera.center = 3, (100, 100)
    gui.click_button(panel.images.form.find)
    layers.add_classes(gui.viewer, ["large", "small"])
    gui.wait_until_idle(include_timers=True)
    for row, column in np.ndindex(3, 3):
        gui.press_key("1" if CLASS_GRID[1 + row, 1 + column] == "large" else "2")
        gui.click_canvas(image, np.array([1.5 + row, 1.5 + column]) * PITCH)
    camera.center = 700, 860
    gui.wait_until_idle(include_timers=True)
    viewport_layer = gui.viewer.layers.selection.active
    assert [layer.name for layer in gui.viewer.layers] == ["a", "a cells in view"]
    assert gui.open_tab(panel, panel.annotation_tab).apply_to_all.isVisible()
    assert viewport_layer.get_status((700, 860), world=True)["value"].endswith(CLASS_GRID[17, 21])

    regions = gui.open_tab(panel, panel.images).regions
    gui.click_button(regions.draw.button)
    corners = [(640, 800), (640, 860), (640, 920), (700, 920), (760, 920), (760, 800), (660, 800)]
    gui.drag_mouse(image, corners)
    results = gui.open_tab(panel, panel.results)
    gui.wait_until_idle(include_timers=True)
    expected_fraction = (CLASS_GRID[16:19, 20:23] == "large").mean()
    row = [results.regions.item(0, column).text() for column in range(4)]
    assert row[:2] == ["region 1", "9"] and f"{expected_fraction:.1%}" in row
    assert gui.viewer.layers.selection.active is viewport_layer  # so that clicks annotate again
    gui.click_button(results.export, dialog_paths=[tmp_path / "out"])
    assert pd.read_csv(tmp_path / "out" / "regions.csv")["share_large"][0].round(
        3
    ) == expected_fraction.round(3)


def test_open_image_button_opens_and_selects_all_channels(gui, tmp_path):
    pixels, _ = draw_field(make_mixed_grid())
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}, "PhysicalSizeX": 0.5}
    path = save_image(tmp_path / "a.ome.tif", np.stack([pixels, pixels // 2]), metadata=metadata)
    panel = gui.open_widget("Cell classifier")
    gui.click_button(panel.images.open_image, dialog_paths=[path])
    assert [layer.name for layer in panel.images.form.image.value] == [
        "a.ome :: DAPI",
        "a.ome :: GFP",
    ]


@pytest.mark.parametrize(("size", "is_lazy"), [(200, False), (600, True)])
def test_dropped_tiff_opens_lazily_only_if_large(gui, small_limits, tmp_path, size, is_lazy):
    path = save_image(tmp_path / "a.tif", draw_field(CLASS_GRID)[0][:size, :size], tile=(64, 64))
    gui.open_widget("Cell classifier")
    gui.drop_file(path)
    (layer,) = gui.viewer.layers
    assert isinstance(layer.data, np.ndarray) != is_lazy

"""Capture the manual's screenshots from the synthetic samples. Requires a display or xvfb-run."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

import napari_cellclass as cc
from napari_cellclass import demo_data, layers
from napari_cellclass.widgets import demo
from napari_cellclass.widgets.panel.review_tab import FEATURES_MODE

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from driver import Driver  # noqa: E402
from multiplex import draw_markers, save_channels  # noqa: E402
from scenes import write_sample_crops  # noqa: E402


def save_screenshot(gui: Driver, name: str) -> None:
    gui.wait_until_idle(include_timers=True)
    (ROOT / "docs" / "images").mkdir(exist_ok=True)
    screenshot = PIL.Image.fromarray(gui.take_screenshot()).convert("RGB")
    screenshot.save(ROOT / "docs" / "images" / f"{name}.jpg", quality=85)


def _get_true_class(gui: Driver, cells, index: int) -> str:
    image, row = cells.get_cell(index)
    truth_layer = gui.viewer.layers["synthetic follicle truth"]
    return truth_layer.features["class"][truth_layer.data[image.cells.find_interior_point(row)[1:]]]


def capture_follicle(gui: Driver) -> None:
    chooser = demo.open_demo(gui.viewer, Path(os.environ["CELLCLASS_STATE_FOLDER"]))
    chooser.start_job("Annotate cells")
    chooser.parent().hide()
    panel = chooser.job_widget
    gui.wait_until_idle()
    camera = gui.viewer.scene.camera
    camera.center = (330, 300)
    camera.zoom = 1.3
    save_screenshot(gui, "panel")
    review = gui.open_tab(panel, panel.review)
    gui.click_item(review.gallery, 1)
    save_screenshot(gui, "review")
    review.mode.setCurrentText(FEATURES_MODE)
    save_screenshot(gui, "why")
    angles = np.linspace(0, 2 * np.pi, 40)
    layers.set_follicles(gui.viewer, [450 + 340 * np.c_[np.sin(angles), np.cos(angles)]])
    review.mode.setCurrentText("Centroblast count")
    gui.wait_until_idle(include_timers=True)
    while not (audit_state := review.count.audit_state).auditing:
        page = audit_state.next_cells
        layers.answer_count(
            gui.viewer,
            page,
            [_get_true_class(gui, page, index) == "centroblast" for index in range(len(page))],
        )
        gui.wait_until_idle(include_timers=True)
    save_screenshot(gui, "count")


def capture_markers(gui: Driver) -> None:
    with tempfile.TemporaryDirectory() as directory:
        save_channels(Path(directory, "synthetic.ome.tif"), draw_markers(count=10)[0])
        gui.open_widget("Cell classifier")
        layers.open_folder(gui.viewer, directory)
        layers.set_gate(gui.viewer, "CD3", compartment="cytoplasm")
        layers.set_gate(gui.viewer, "Ki67")
        save_screenshot(gui, "markers")


def capture_worklist(gui: Driver) -> None:
    with tempfile.TemporaryDirectory() as directory:
        plate, results = Path(directory, "plate"), Path(directory, "results")
        demo_data.write_plate(plate)
        cc.run_batch(
            "predict",
            plate,
            results,
            model="ana-screen",
            negative_control=demo_data.NEGATIVE_CONTROL,
            positive_control=demo_data.POSITIVE_CONTROL,
        )
        pane = gui.open_widget("Cell classifier").results.worklist
        layers.open_study(gui.viewer, results)
        gui.wait_until_idle()
        gui.click_item(pane.list, 2)
        save_screenshot(gui, "worklist")


def capture_tlbc(gui: Driver) -> None:
    with tempfile.TemporaryDirectory() as directory:
        write_sample_crops("hep2", Path(directory), per_class=3)
        widget = gui.open_widget("HEp-2 patterns")
        gui.click_button(widget.open_directory, dialog_paths=[directory])
        widget.tabs.setCurrentIndex(list(widget.steps).index("Features"))
        gui.wait_until_idle()
        gui.click_button(widget.features.run)
        save_screenshot(gui, "tlbc")


if __name__ == "__main__":
    for capture_scene in (capture_follicle, capture_markers, capture_worklist, capture_tlbc):
        with tempfile.TemporaryDirectory() as os.environ["CELLCLASS_STATE_FOLDER"], Driver() as gui:
            capture_scene(gui)

"""Start-up, click latency, and unusual inputs through the widget, Python and the command."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import drawn
import imageio.v3 as iio
import numpy as np
import pandas as pd
import tifffile
from npe2 import PluginManifest
from scipy import ndimage
from sklearn.ensemble import RandomForestClassifier
from timing import format_duration, make_command, measure_best_time, measure_time, print_table

import napari_cellclass as cc
from napari_cellclass import layers

CELLCLASS = Path(sys.executable).with_name("cellclass")
OPEN_WIDGET = """
import napari, sys, time, os
viewer = napari.Viewer()
start = time.perf_counter()
viewer.window.add_plugin_dock_widget("napari-cellclass", sys.argv[1])
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


def create_driver():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from driver import Driver

    return Driver()


def report_start_up(data_directory: Path, temporary_directory: Path) -> None:
    python = sys.executable
    baseline_time = measure_best_time(make_command(python, "-c", "pass"))
    rows = [
        (
            "`import napari_cellclass`",
            measure_best_time(make_command(python, "-c", "import napari_cellclass"))
            - baseline_time,
        ),
        ("`cellclass --help`", measure_best_time(make_command(CELLCLASS, "--help"))),
    ]
    widgets = PluginManifest.from_distribution("napari-cellclass").contributions.widgets
    for name in (widget.display_name for widget in widgets):
        rows.append(
            (
                f"Opening {name}, as the first widget",
                float(make_command(python, "-c", OPEN_WIDGET, name)().stdout),
            )
        )
    samples = cc.sample_table("he").parent
    for recipe, image in (("he", "he/follicle.tif"), ("hep2", "hep2/nucleolar-positive.png")):
        cold = {**os.environ, "NUMBA_CACHE_DIR": str(temporary_directory / f"cache-{recipe}")}
        for when in ("after a fresh install", "from then on"):
            measure = make_command(
                CELLCLASS,
                "measure",
                samples / image,
                "--recipe",
                recipe,
                "-o",
                temporary_directory / when / recipe,
                env=cold,
            )
            rows.append(
                (
                    f"`cellclass measure --recipe {recipe}` on one field, {when}",
                    measure_time(measure),
                )
            )
    print_table(["Wait", "Time"], [(name, format_duration(elapsed)) for name, elapsed in rows])


def report_unusual_inputs(data_directory: Path, temporary_directory: Path) -> None:
    """Find, measure and classify. The command also starts Python, and writes every output."""
    with create_driver() as gui:
        print_table(
            ["Input", "Cells", "Python", "Widget", "Command"],
            _iter_input_rows(gui, temporary_directory),
        )
    with create_driver() as gui:
        print_table(["One crop in a widget", "Time"], _measure_crop_times(gui))


def _measure_crop_times(gui) -> Iterator[tuple[str, str]]:
    model, widget = cc.train(cc.sample_table("hep2"), "hep2"), gui.open_widget("Train and predict")
    well = iio.imread(cc.sample_table("hep2").parent / "hep2/nucleolar-positive.png")
    crops, times = [well[y : y + 64, 100:164].copy() for y in range(0, 400, 20)], []
    layers.use_model(gui.viewer, model)

    def measure_action(action) -> float:
        gui.wait_until_idle()
        return measure_time(lambda: (action(), gui.canvas.native.repaint()))

    for first, second in zip(crops[::2], crops[1::2], strict=True):
        image = gui.viewer.add_image(first, rgb=False)
        new = measure_action(lambda: gui.click_button(widget.predict))
        image.data = second
        again = measure_action(lambda: gui.click_button(widget.predict))
        baseline_time = measure_action(lambda: gui.viewer.add_labels(np.zeros((64, 64), np.uint8)))
        times.append((new, again, baseline_time))
        gui.viewer.add_image(first, rgb=False, name="so that the list is never empty")
        for layer in list(gui.viewer.layers)[:-1]:
            gui.viewer.layers.remove(layer)
    names = (
        "A new crop, which gets two layers",
        "The next in the same layer",
        "napari, to add one empty Labels layer",
    )
    return zip(names, map(format_duration, np.median(times, axis=0)), strict=True)


def _iter_input_rows(gui, temporary_directory: Path) -> Iterator[list[str]]:
    pattern = cc.train(cc.sample_table("hep2"), "hep2")
    well = iio.imread(cc.sample_table("hep2").parent / "hep2/nucleolar-positive.png")
    origins = np.random.default_rng(0).integers(0, 440, (10_000, 2))
    crops = np.stack([well[y : y + 64, x : x + 64] for y, x in origins])
    small = drawn.draw_discs(50_000, 5, 16)[0]
    few, few_labels = drawn.draw_discs(767, 11, 36)
    for name, image, labels, as_crops in (
        ("One crop", crops[0], None, True),
        ("10,000 crops, as a stack", crops, None, True),
        ("Four cells of 600 px", drawn.draw_discs(4, 300, 1000)[0], None, False),
        ("50,000 cells of 10 px", small, None, False),
        ("A field, 8-bit", few, None, False),
        ("The same, 16-bit", few.astype(np.uint16) * 251, None, False),
        (
            "The same, with given ids up to 10¹²",
            few,
            few_labels.astype(np.int64) * 1_300_000_000,
            False,
        ),
    ):
        cells = len(pattern.predict(image, labels, crops=as_crops))
        in_python = measure_time(lambda: pattern.predict(image, labels, crops=as_crops))  # noqa: B023
        in_widget = _measure_widget(gui, pattern, image, labels, as_crops)
        by_command = _measure_command(temporary_directory, pattern, image, labels, as_crops)
        yield [name, f"{cells:,}", *map(format_duration, (in_python, in_widget, by_command))]


def _measure_widget(gui, model, image, labels, crops) -> float:
    widget = gui.open_widget("Train and predict")
    previous_layers = list(gui.viewer.layers)
    gui.viewer.add_image(image, rgb=False)
    for layer in previous_layers:
        gui.viewer.layers.remove(layer)
    labels_layer = "" if labels is None else gui.viewer.add_labels(labels)
    layers.use_model(gui.viewer, model)
    gui.wait_until_idle()
    widget.cells.value, widget.crops.value = labels_layer, crops
    return measure_time(lambda: gui.click_button(widget.predict))


def _measure_command(temporary_directory: Path, model, image, labels, crops) -> float:
    shutil.rmtree(temporary_directory / "odd", ignore_errors=True)
    model.save(temporary_directory / "odd" / "m.cellclass")
    tifffile.imwrite(temporary_directory / "odd" / "a.tif", image, photometric="minisblack")
    options = ["--crops"] if crops else []
    if labels is not None:
        tifffile.imwrite(temporary_directory / "odd" / "a_masks.tif", labels)
        options += ["--masks", "_masks"]
    paths = [temporary_directory / "odd" / name for name in ("m.cellclass", "a.tif")]
    return measure_time(
        make_command(
            CELLCLASS, "predict", *paths, *options, "-o", temporary_directory / "odd" / "out"
        )
    )


def report_clicks(data_directory: Path, temporary_directory: Path) -> None:
    """From a click to the recoloured layers, with 5,000 cells of which 200 are annotated."""
    pixels, labels, table = _load_mosaic(data_directory / "consep")
    classes = table.pop("class").to_numpy()
    rows = np.random.default_rng(0).permutation(len(table))
    with create_driver() as gui:
        image, cells = gui.viewer.add_image(pixels), gui.viewer.add_labels(labels)
        panel = gui.open_widget("Cell classifier")
        panel.show_tab(panel.annotation_tab)
        layers.use_cells(gui.viewer, image, cells, "he")
        layers.teach(cells, dict(zip(table["label"][rows[:200]], classes[rows[:200]], strict=True)))
        gui.wait_until_idle(include_timers=True)
        label_index = gui.workspace.view.image.cells
        gui.viewer.scene.camera.zoom = 1  # so that a screen pixel cannot miss a small cell
        timings = []
        for row in rows[200:230]:
            gui.viewer.scene.camera.center = point = label_index.find_interior_point(row)[1:]
            gui.take_screenshot()
            timings.append(_measure_click(gui, cells, point))
    features = table.iloc[:, 5:].to_numpy()
    forest = measure_best_time(
        lambda: (
            RandomForestClassifier()
            .fit(features[rows[:200]], classes[rows[:200]])
            .predict(features)
        )
    )
    recoloured, on_screen, held = np.median(timings, axis=0)
    print_table(
        [f"{len(table):,} cells, 200 annotated", "Time", "Ratio"],
        [
            ("A default random forest, only to fit and predict", format_duration(forest), ""),
            (
                "Click to recoloured layers",
                format_duration(recoloured),
                f"**{forest / recoloured:.1f}×**",
            ),
            (
                "Click to the finished frame",
                format_duration(on_screen),
                f"**{forest / on_screen:.1f}×**",
            ),
            ("The longest hold of the GUI thread", format_duration(held), ""),
        ],
    )


def report_volume_clicks(data_directory: Path, temporary_directory: Path) -> None:
    """A click among 1,000 cells, of which 20 are annotated: in a volume, and in a field."""
    voxels, labels_3d = drawn.draw_volume()
    rows = []
    for name, pixels, labels in (
        ("A volume of 64 × 512 × 512", voxels, labels_3d),
        ("A field of 1,152 × 1,152", *drawn.draw_discs(1000, 11, 36)),
    ):
        with create_driver() as gui:
            image = gui.viewer.add_image(pixels, axis_labels="zyx"[-pixels.ndim :])
            cells = gui.viewer.add_labels(labels)
            panel = gui.open_widget("Cell classifier")
            panel.show_tab(panel.annotation_tab)
            layers.use_cells(gui.viewer, image, cells, "cells")
            label_index = gui.workspace.view.image.cells
            means = ndimage.mean(pixels, labels, label_index.ids)
            classes = np.where(means > np.median(means), "bright", "dim")
            layers.teach(cells, dict(enumerate(classes[:20], 1)))
            gui.wait_until_idle(include_timers=True)
            gui.viewer.scene.camera.zoom, timings = 1, []
            for row in range(20, 50):
                point = label_index.find_interior_point(row)[-pixels.ndim :]
                gui.viewer.scene.camera.center = point[-2:]
                gui.viewer.dims.point = point
                layers.pick_class(gui.viewer, classes[row])
                gui.take_screenshot()
                timings.append(_measure_click(gui, cells, point))
        rows.append([name, *map(format_duration, np.median(timings, axis=0)[:2])])
    print_table(["1,000 cells in", "Click to recoloured layers", "To the finished frame"], rows)


def _load_mosaic(directory: Path) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Return a mosaic of four fields, its true labels, and a table of features and classes."""
    truth, images, masks, classes = pd.read_csv(directory / "cells.csv"), [], [], {}
    for number, name in enumerate(("train_18", "train_23", "train_10", "train_8")):
        mask, field_rows = (
            iio.imread(directory / f"masks/{name}.png"),
            truth[truth["specimen"] == name],
        )
        images.append(iio.imread(directory / f"images/{name}.png"))
        masks.append((mask.astype(np.int32) + 10_000 * number) * (mask > 0))
        classes |= dict(
            zip(field_rows["label"] + 10_000 * number, field_rows["class"], strict=True)
        )
    pixels, labels = (np.vstack([np.hstack(a[:2]), np.hstack(a[2:])]) for a in (images, masks))
    ids = np.unique(labels)[:5001]
    labels = (np.searchsorted(ids, labels) * (labels <= ids[-1])).astype(np.int32)
    table = cc.measure(pixels, labels, "he")
    return pixels, labels, table.assign(**{"class": [classes[cell] for cell in ids[1:]]})


def _measure_click(gui, cells, point) -> tuple[float, float, float]:
    """Time a click until the layers have new colours, and until those are on the screen."""
    from qtpy.QtCore import QEventLoop, QTimer

    loop, timer, timestamps, recoloured = QEventLoop(), QTimer(), [], []
    outline_layer, canvas = gui.viewer.layers[-1], gui.canvas.native

    def on_recoloured(_) -> None:
        recoloured.append(time.perf_counter())

    def on_frame_swapped() -> None:
        if recoloured:
            timestamps.append(time.perf_counter())
            timer.stop()
            loop.quit()

    outline_layer.events.set_data.connect(on_recoloured, position="last")
    canvas.frameSwapped.connect(on_frame_swapped)
    timer.timeout.connect(lambda: timestamps.append(time.perf_counter()))
    timer.start(1)
    timestamps.append(time.perf_counter())
    gui.click_canvas(cells, point, settle=False)
    loop.exec()
    outline_layer.events.set_data.disconnect(on_recoloured)
    canvas.frameSwapped.disconnect(on_frame_swapped)
    gui.wait_until_idle(include_timers=True)
    return (
        recoloured[0] - timestamps[0],
        timestamps[-1] - timestamps[0],
        float(np.diff(timestamps).max()),
    )

"""Dragging a DAB threshold, and finding a hot spot."""

import time
from pathlib import Path

import numpy as np
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from speed_interfaces import create_driver
from timing import format_duration, measure_best_time, print_table

from napari_cellclass import layers
from napari_cellclass.assays.hot_spot import find_hot_spot

GRID_SIZE, PITCH = 317, 12  # 100,489 nuclei, in a field just below the size of a slide


def report_thresholds(data_directory: Path, temporary_directory: Path) -> None:
    rng = np.random.default_rng(0)
    disc = np.hypot(*(np.indices((PITCH, PITCH)) - PITCH / 2)) < 4.5
    labels = np.kron(np.arange(1, GRID_SIZE**2 + 1).reshape(GRID_SIZE, -1), disc).astype(np.int32)
    densities = np.outer(rng.exponential(0.3, GRID_SIZE**2 + 1), (0.27, 0.57, 0.78))
    densities += (0.2, 0.21, 0.09)
    densities[0] = 0
    pixels = (245 * 10**-densities).astype(np.uint8)[labels]
    with create_driver() as gui:
        image, cells = gui.viewer.add_image(pixels), gui.viewer.add_labels(labels)
        pane = gui.open_widget("Cell classifier").images.dab
        layers.use_cells(gui.viewer, image, cells, "ihc")
        gui.wait_until_idle(include_timers=True)
        (outlines,) = (layer for layer in gui.viewer.layers if "class outlines" in layer.name)
        draw_times, timings = [], []
        outlines.events.set_data.connect(lambda: draw_times.append(time.perf_counter()))
        for threshold in np.linspace(0.08, 0.28, 11):
            position = QPoint(round(pane.histogram.to_position(threshold)), 40)
            draw_times.clear()
            start_time = time.perf_counter()
            QTest.mouseClick(pane.histogram, Qt.MouseButton.LeftButton, pos=position)
            gui.wait_until(lambda: draw_times)
            gui.wait_until_idle()
            timings.append((draw_times[0] - start_time, time.perf_counter() - start_time))
            gui.wait_until_idle(include_timers=True)
    points, is_positive = rng.uniform(0, 40_000, (10**6, 2)), rng.random(10**6) < 0.2
    durations = (
        *np.median(timings, axis=0),
        measure_best_time(lambda: find_hot_spot(points, is_positive)),
    )
    titles = (
        f"A moved threshold, to {GRID_SIZE**2:,} recoloured cells",
        "The same, to the new scores and hot spot",
        "The hot spot among a million cells",
    )
    print_table(["Wait", "Time"], zip(titles, map(format_duration, durations), strict=True))

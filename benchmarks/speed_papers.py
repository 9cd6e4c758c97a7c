"""The guided widget of the HEp-2 paper: its previews and the whole reproduction."""

from pathlib import Path

import numpy as np
from speed_interfaces import CELLCLASS, create_driver
from timing import format_duration, make_command, measure_time, print_table

import napari_cellclass as cc

REPEAT_COUNT = 15


def report_papers(data_directory: Path, temporary_directory: Path) -> None:
    table_path = data_directory / "snphep2" / "cells.csv"
    with create_driver() as gui:
        widget = gui.open_widget("HEp-2 patterns")
        rows = [
            (
                "Opening the crops",
                measure_time(
                    lambda: gui.click_button(widget.open_table, dialog_paths=[table_path])
                ),
            )
        ]
        for step, control, values in (
            ("Otsu", widget.steps["Otsu"].level, (2, 1)),
            ("Features", widget.features.tau, (4, 2)),
        ):
            widget.tabs.setCurrentIndex(list(widget.steps).index(step))
            gui.wait_until_idle()
            times = [_measure_preview(gui, control, value) for value in values * REPEAT_COUNT]
            rows.append((f"A changed setting in {step}, to the frame", np.median(times)))
        widget.tabs.setCurrentIndex(len(widget.steps))
        gui.wait_until_idle()
        reproduction_time = measure_time(lambda: gui.click_button(widget.reproduction.run))
        rows.append(("The reproduction, in the widget", reproduction_time))
    command = make_command(CELLCLASS, "reproduce", "tlbc", table_path, "-o", temporary_directory)
    rows.append(("The same in Python", measure_time(lambda: cc.reproduce(table_path))))
    rows.append(("The same by the command", measure_time(command)))
    print_table(["1,884 crops", "Time"], [(name, format_duration(time)) for name, time in rows])


def _measure_preview(gui, control, value) -> float:
    def change_setting() -> None:
        control.value = value
        gui.wait_until_idle()
        gui.canvas.native.repaint()

    return measure_time(change_setting)

"""Each tab shows only the controls that the current job needs."""

import numpy as np
import pytest
from immunostains import draw_dab_field
from qtpy import QtWidgets
from scenes import make_discs

from napari_cellclass import layers

_COMPOUND_TYPES = (QtWidgets.QComboBox, QtWidgets.QAbstractSpinBox)
_CONTROL_TYPES = (*_COMPOUND_TYPES, QtWidgets.QPushButton, QtWidgets.QCheckBox, QtWidgets.QLineEdit)
# The controls per tab in 0.2.0: with cells, and then with two annotated classes.
_TISSUE_LIMITS = [11, 4, 1, 6], [11, 7, 1, 6]
_ANA_LIMITS = [8, 5, 1, 6], [8, 8, 1, 9]


def count_visible_controls(gui, panel):
    counts = []
    for page in (panel.images, panel.annotation_tab, panel.review, panel.results):
        gui.open_tab(panel, page)
        gui.wait_until_idle(include_timers=True)
        controls = page.findChildren(QtWidgets.QWidget)
        counts.append(
            sum(
                isinstance(control, _CONTROL_TYPES)
                and control.isVisible()
                and not isinstance(control.parent(), _COMPOUND_TYPES)
                for control in controls
            )
        )
    return np.array(counts)


@pytest.mark.parametrize("recipe", ["he", "hep2", "ihc", "cells"])
def test_tabs_stay_within_their_control_limits(gui, recipe):
    if recipe in ("he", "ihc"):
        # A cytoplasmic stain sends the index to review, which adds the override control.
        pixels, labels = draw_dab_field(np.full((4, 4), 0.5), compartment="cytoplasm")
    else:
        pixels, labels, *_ = make_discs()
    if recipe == "cells":
        image = gui.viewer.add_image(np.stack([pixels, pixels // 2]), channel_axis=0)
    else:
        image = gui.viewer.add_image(pixels)
    panel = gui.open_widget("Cell classifier")
    cells = layers.use_cells(gui.viewer, image, gui.viewer.add_labels(labels), recipe)
    initial_limits, annotated_limits = _ANA_LIMITS if recipe == "hep2" else _TISSUE_LIMITS
    counts = count_visible_controls(gui, panel)
    assert (counts > 0).all() and (counts <= initial_limits).all(), counts
    layers.teach(cells, {1: "tumour", 2: "stroma", 3: "tumour", 4: "stroma"})
    counts = count_visible_controls(gui, panel)
    assert (counts <= annotated_limits).all(), counts

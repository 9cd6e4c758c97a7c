"""Each job of the demo, from its button to its result."""

import numpy as np
import pandas as pd
import pytest
from scenes import compute_centroid

from napari_cellclass import demo_data


@pytest.fixture
def start_job(gui, tmp_path):
    from napari_cellclass.widgets.demo import open_demo

    chooser = open_demo(gui.viewer, tmp_path)
    gui.wait_until_idle()

    def click_job_button(name):
        gui.click_button(chooser.buttons[name])
        return chooser.job_widget

    return click_job_button


def export_specimen(gui, panel, output_directory):
    gui.click_button(gui.open_tab(panel, panel.results).export, dialog_paths=[output_directory])
    return pd.read_csv(output_directory / "specimens.csv").iloc[0]


def test_paper_jobs_reproduce_their_papers(gui, start_job):
    for name, crop_count, class_count in (("HEp-2 paper", 120, 5), ("Centroblast paper", 68, 2)):
        widget = start_job(name)
        widget.tabs.setCurrentIndex(widget.tabs.count() - 1)
        gui.click_button(widget.reproduction.run)
        result = widget.reproduction.result
        assert len(result.cells) == crop_count
        assert len(result.validation.classes) == class_count
        assert result.accuracy > 0.7


def test_next_job_replaces_only_the_layers_of_the_previous_job(gui, start_job, tmp_path):
    gui.viewer.add_points([(1, 1)], name="own points")
    paper_widget = start_job("HEp-2 paper")
    panel = start_job("Annotate cells")
    assert not paper_widget.isVisible() and "crops" not in gui.viewer.layers
    assert "own points" in gui.viewer.layers
    labels_layer = gui.workspace.view.labels_layer
    label = labels_layer.features.query("source != 'taught' and `class` == 'other'").index[0]
    gui.press_key("1")
    gui.click_canvas(labels_layer, compute_centroid(labels_layer.data, label))
    assert gui.workspace.annotation_counts["centroblast"][0] == 13
    assert export_specimen(gui, panel, tmp_path / "out")["cells"] > 800
    assert "Centroblast count" in panel.hint.text()
    gui.wait_until_idle(include_timers=True)
    assert not start_job("DAB index").recovery_prompt.isVisible()


def test_dab_job_gives_an_index_without_a_warning(gui, start_job, tmp_path):
    specimen = export_specimen(gui, start_job("DAB index"), tmp_path / "out")
    assert specimen["call"] == "counted" and 20 < specimen["positive_index"] < 80


def test_plate_job_records_a_call_for_each_well(gui, start_job):
    from qtpy.QtCore import Qt

    pane = start_job("ANA plate").results.worklist
    calls = {well.name: well.call.call for well in pane.wells}
    assert [name for name in calls if calls[name] == "review"] == ["B02"]
    assert {name for name in calls if calls[name] == "negative"} == {"A01", "A04", "B03"}
    gui.type_text(pane.reader, "AB")
    for call in calls.values():
        gui.press_key("n" if call == "review" else Qt.Key.Key_Return, target=pane.list)
    table = pd.read_csv(gui.workspace.state.results_directory / "specimens.csv")
    assert table["reader"].tolist() == ["AB"] * 8


def test_grade_job_reaches_a_grade(gui, start_job, tmp_path):
    from qtpy.QtCore import Qt

    panel = start_job("Follicle grade")
    pane = panel.review.count
    centroblast_labels = demo_data.draw_section().centroblast_labels
    while pane.gallery.isVisible():
        gui.press_key(Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier, target=pane.gallery)
        labels = pane.gallery.cells.table()["label"].to_numpy()[pane.gallery.get_selected_rows()]
        is_centroblast = np.isin(labels, centroblast_labels)
        if is_centroblast.any() != is_centroblast.all():
            gui.click_item(pane.gallery, 0)
        gui.press_key("y" if is_centroblast[0] else "n", target=pane.gallery)
    while not pane.audit_state.count.grade and pane.audit_state.count.squares < 25:
        gui.press_key(Qt.Key.Key_Return)
    assert pane.summary.text().startswith("Finished: grade 1–2")
    specimen = export_specimen(gui, panel, tmp_path / "out")
    # 40 centroblasts in ten discs of radius 0.2325 mm; a high-power field is 0.159 mm².
    expected = 40 / (10 * np.pi * 0.2325**2 / 0.159)
    assert specimen["centroblasts_per_hpf"] == pytest.approx(expected, rel=0.03)

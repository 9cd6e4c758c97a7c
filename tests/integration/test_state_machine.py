"""Random sequences of the public operations, checked against a simple reference model.

The image is a grid of nuclei that the model classifies without error, so the reference tracks only
reader input. The same pixels are tested as an in-memory image and as a tiled slide.
"""

import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import (
    PITCH,
    QUICK_RECIPE,
    RADII,
    draw_field,
    make_mixed_grid,
    save_image,
    train_quick_model,
)
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.layers.steps import label_editing
from napari_cellclass.results import cell_source

RECIPE = QUICK_RECIPE.with_settings(segmenter="otsu")
KINDS = make_mixed_grid(3, (8, 8))
PIXELS, _ = draw_field(KINDS)
# Row or column 3 crosses a boundary of on-demand tiles, and 6 a boundary of batch tiles.
FIRST_READER_CELLS = st.sampled_from([(0, 0), (3, 3), (3, 6), (6, 6), (7, 2)])
SECOND_READER_CELLS = st.sampled_from([(1, 5), (6, 1)])
CLASSES = st.sampled_from([*RADII, "debris"])
EXAMPLE_COUNT = int(os.environ.get("STATE_MACHINE_EXAMPLES", 6))


class SimulatedCrash(BaseException):
    pass


@dataclass(frozen=True)
class Edits:
    """The first reader's changes that undo reverts."""

    annotations: tuple = ()  # (cell, class), the last entry per cell applies
    removed: frozenset = frozenset()
    is_edited: bool = False
    region_rows: int | None = None


@dataclass(frozen=True)
class Reference:
    edits: Edits = Edits()
    second_annotations: tuple = ()
    call: str | None = None

    def get_classes(self):
        """Return the expected class of each cell, by row and column."""
        annotated = dict(self.edits.annotations + self.second_annotations)
        return {
            cell: annotated.get(cell) or str(kind)
            for cell, kind in np.ndenumerate(KINDS[: self.edits.region_rows])
            if cell not in self.edits.removed
        }


def get_centre(cell):
    return tuple(index * PITCH + PITCH // 2 for index in cell)


def open_viewer(path, reader):
    viewer = ViewerModel()
    viewer.canvas.size = (400, 400)
    layers.open_study(viewer, path)
    layers.begin_reading(viewer, reader)
    return viewer


def click_cell(viewer, cell, name):
    viewer.scene.camera.zoom = 4
    viewer.scene.camera.center = get_centre(cell)
    layers.refresh(viewer)
    assert layers.teach_at(viewer, get_centre(cell), name)


def read_consistent_results(directory):
    """Return the cells' classes and the call, having checked that all files agree."""
    cells = pd.read_csv(directory / "cells.csv")
    (specimen,) = pd.read_csv(directory / "specimens.csv").to_dict("records")
    counts = Counter(cells["class"])
    assert specimen["cells"] == len(cells)
    assert {name: specimen[f"count_{name}"] for name in counts} == counts
    if (directory / "regions.csv").exists():
        assert pd.read_csv(directory / "regions.csv")["cells"].sum() == len(cells)
    labels = tifffile.imread(directory / "labels" / "a.tif")
    assert sorted(cells["label"]) == np.unique(labels)[1:].tolist()
    assert labels[*cells[["y", "x"]].to_numpy().astype(int).T].tolist() == cells["label"].tolist()
    features = json.loads((directory / "geojson" / "a.geojson").read_text("utf-8"))["features"]
    detections = [
        feature["properties"]
        for feature in features
        if feature["properties"]["objectType"] != "annotation"
    ]
    assert Counter(detection["classification"]["name"] for detection in detections) == counts
    grid = (cells[["y", "x"]] // PITCH).astype(int).itertuples(index=False, name=None)
    classes = dict(zip(grid, cells["class"], strict=True))
    assert len(classes) == len(cells)
    return classes, specimen["call"]


def get_expected_results(reference):
    return reference.get_classes(), reference.call or "counted"


class Session(RuleBasedStateMachine):
    """`current` models the first reader's viewer, and `published` the results directory."""

    def __init__(self, parent_directory):
        super().__init__()
        self.directory = Path(mkdtemp(dir=parent_directory))
        self.results = self.directory / "results"
        self.save_indices = count()
        save_image(self.directory / "in" / "a.tif", PIXELS, tile=(64, 64))
        self.published = Reference()
        self.rerun_batch()
        self.open_results()

    def replace_viewer(self, path):
        self.viewer = open_viewer(path, "A")
        self.undo_history, self.redo_history = [], []

    def record_edit(self, **changes):
        self.undo_history.append(self.current.edits)
        self.redo_history.clear()
        self.current = replace(self.current, edits=replace(self.current.edits, **changes))

    def get_merged(self):
        return replace(self.current, second_annotations=self.published.second_annotations)

    @rule(cell=FIRST_READER_CELLS, name=st.none() | CLASSES)
    def annotate_cell(self, cell, name):
        if cell in self.current.get_classes():
            click_cell(self.viewer, cell, name)
            self.record_edit(annotations=(*self.current.edits.annotations, (cell, name)))

    @rule(cell=FIRST_READER_CELLS)
    def remove_or_add_cell(self, cell):
        edits = self.current.edits
        binding = layers.workspace(self.viewer).view
        if cell[0] >= (edits.region_rows or len(KINDS)):
            return
        if cell in edits.removed:
            label_editing.add_cell_at(binding, (0, *get_centre(cell)), None)
        else:
            label_editing.remove_cell_at(binding, (0, *get_centre(cell)))
        annotations = (*edits.annotations, (cell, None))
        self.record_edit(removed=edits.removed ^ {cell}, annotations=annotations, is_edited=True)

    @rule(row_count=st.sampled_from([None, 4, 7]))
    def set_regions(self, row_count):
        bottom = (row_count or 0) * PITCH
        right = PIXELS.shape[1] - 1
        corners = [(0, 0), (0, right), (bottom, right), (bottom, 0)]
        layers.set_regions(self.viewer, {"top": corners} if row_count else {})
        self.record_edit(region_rows=row_count)

    @rule()
    def rerun_segmentation(self):
        layers.segment(self.viewer, layers.workspace(self.viewer).view.image_layers)
        if self.current.edits.is_edited:
            self.record_edit(removed=frozenset(), is_edited=False)

    @precondition(lambda self: self.undo_history)
    @rule()
    def undo(self):
        assert layers.undo(self.viewer)
        self.redo_history.append(self.current.edits)
        self.current = replace(self.current, edits=self.undo_history.pop())

    @precondition(lambda self: self.redo_history)
    @rule()
    def redo(self):
        assert layers.redo(self.viewer)
        self.undo_history.append(self.current.edits)
        self.current = replace(self.current, edits=self.redo_history.pop())

    @rule(call=st.sampled_from([None, "atypical", "benign"]))
    def override_call(self, call):
        layers.overrule(self.viewer, call)
        self.current = replace(self.current, call=call)

    @rule()
    def save_and_open(self):
        path = self.directory / f"work-{next(self.save_indices)}"
        self.replace_viewer(layers.save_study(self.viewer, path))

    @rule()
    def save_export_and_open(self):
        path = layers.save_study(self.viewer, self.directory / f"work-{next(self.save_indices)}")
        self.export_results()
        self.replace_viewer(path)

    @rule()
    def open_results(self):
        self.replace_viewer(self.results)
        self.current = self.published

    @rule()
    def export_results(self):
        layers.export(self.viewer, self.results)
        self.current = self.published = self.get_merged()

    @rule()
    def rerun_batch(self):
        cc.run_batch(
            "predict", self.directory / "in", self.results, model=train_quick_model(RECIPE)
        )

    @rule(cell=SECOND_READER_CELLS, name=CLASSES)
    def export_as_second_reader(self, cell, name):
        if cell in self.published.get_classes():
            viewer = open_viewer(self.results, "B")
            click_cell(viewer, cell, name)
            layers.export(viewer, self.results)
            annotations = (*self.published.second_annotations, (cell, name))
            self.published = replace(self.published, second_annotations=annotations)

    @rule(rename_count=st.integers(0, 40))
    def crash_during_export(self, rename_count):
        rename = os.replace
        rename_indices = count()

        def rename_or_crash(*paths):
            if next(rename_indices) >= rename_count:
                raise SimulatedCrash
            rename(*paths)

        try:
            with patch("os.replace", rename_or_crash):
                layers.export(self.viewer, self.results)
        except SimulatedCrash:
            open_viewer(self.results, "A")  # opening completes an interrupted publication
            candidates = map(get_expected_results, (self.published, self.get_merged()))
            assert read_consistent_results(self.results) in candidates
            # Retry the export, so that the reference is the same for both outcomes.
            layers.export(self.viewer, self.results)
        self.current = self.published = self.get_merged()

    @invariant()
    def assert_viewer_matches_reference(self):
        specimen = layers.specimen_call(self.viewer)
        classes, call = get_expected_results(self.current)
        assert +Counter(specimen.cell_counts.counts) == Counter(classes.values())
        assert specimen.call.call == call

    @invariant()
    def assert_results_match_reference(self):
        assert read_consistent_results(self.results) == get_expected_results(self.published)


@pytest.mark.parametrize("kind", ["field", "slide"])
def test_operations_match_reference_model(kind, request, tmp_path, monkeypatch):
    train_quick_model(RECIPE)
    if kind == "slide":
        request.getfixturevalue("small_limits")
        monkeypatch.setattr(cell_source, "LIVE_TILE_SIZE", 128)
    run_state_machine_as_test(
        lambda: Session(tmp_path),
        settings=settings(
            max_examples=EXAMPLE_COUNT, stateful_step_count=14, suppress_health_check=HealthCheck
        ),
    )

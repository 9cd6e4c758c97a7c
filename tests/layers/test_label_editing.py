import dask.array as da
import numpy as np
import pytest
from builders import QUICK_RECIPE, draw_field, make_uniform_grid
from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.segmentation.metrics import compute_mask_scores
from napari_cellclass.segmentation.network.models import get_network_name

PIXELS, TRUE_LABELS = draw_field(make_uniform_grid("large"))  # cell 6 lies around (60, 60)
LABELS_WITHOUT_CELL_6 = np.where(TRUE_LABELS == 6, 0, TRUE_LABELS)
SPLIT_STROKE = [(42, 64), (78, 64)]


def create_viewer(labels, pixels=PIXELS, recipe=QUICK_RECIPE):
    viewer = ViewerModel()
    input_layer = viewer.add_labels(labels.copy())
    return viewer, layers.use_cells(viewer, viewer.add_image(pixels), input_layer, recipe)


def get_annotated_classes(viewer):
    layers.refresh(viewer)
    table = layers.workspace(viewer).view.labels_layer.features
    return table.loc[table["source"] == "taught", "class"].to_dict()


@pytest.mark.parametrize("recipe", ["cells", "hep2", "tlbc"])
def test_add_cell_segments_and_annotates_in_one_undo_entry(recipe):
    viewer, cells = create_viewer(LABELS_WITHOUT_CELL_6, recipe=recipe)
    assert layers.add_cell(cells, (62, 58), "a") == 17
    assert compute_mask_scores(cells.data == 17, TRUE_LABELS == 6).jaccard > 0.8
    np.testing.assert_array_equal(cells.data * (cells.data != 17), LABELS_WITHOUT_CELL_6)
    assert get_annotated_classes(viewer) == {17: "a"}
    edited_labels = cells.data.copy()
    assert layers.undo(viewer) and not layers.undo(viewer)
    np.testing.assert_array_equal(cells.data, LABELS_WITHOUT_CELL_6)
    assert not layers.workspace(viewer).study.state.annotated_images
    layers.redo(viewer)
    np.testing.assert_array_equal(cells.data, edited_labels)
    assert get_annotated_classes(viewer) == {17: "a"}


def test_label_edits_and_annotations_share_undo_history():
    viewer, cells = create_viewer(TRUE_LABELS)
    operations = [
        lambda: layers.teach(cells, {6: "a", 7: "b"}),
        lambda: layers.split_cell(cells, SPLIT_STROKE),
        lambda: layers.teach(cells, {17: "b"}),
        lambda: layers.join_cells(cells, 6, 17),
        lambda: layers.remove_cell(cells, 7),
    ]
    states = []
    for operation in operations:
        operation()
        states.append((cells.data.copy(), get_annotated_classes(viewer)))
    initial_classes = {6: "a", 7: "b"}
    assert [classes for _, classes in states] == [
        initial_classes,
        initial_classes,
        initial_classes | {17: "b"},
        initial_classes,
        {6: "a"},
    ]
    assert states[1][0][60, [55, 68]].tolist() == [6, 17]
    np.testing.assert_array_equal(states[-1][0], TRUE_LABELS * (TRUE_LABELS != 7))
    for labels, classes in states[-2::-1]:
        layers.undo(viewer)
        np.testing.assert_array_equal(cells.data, labels)
        assert get_annotated_classes(viewer) == classes


def test_add_cell_does_not_inherit_class_of_removed_cell():
    viewer, cells = create_viewer(TRUE_LABELS)
    layers.teach(cells, {6: "a", 1: "a"})
    layers.remove_cell(cells, 6)
    layers.add_cell(cells, (60, 60))
    assert get_annotated_classes(viewer) == {1: "a"}


@pytest.mark.parametrize(
    "labels",
    [
        LABELS_WITHOUT_CELL_6 > 0,
        da.from_array(LABELS_WITHOUT_CELL_6),
        np.where(LABELS_WITHOUT_CELL_6 == 1, 255, LABELS_WITHOUT_CELL_6).astype(np.uint8),
    ],
    ids=["binary", "lazy", "saturated dtype"],
)
def test_add_cell_succeeds_when_layer_cannot_store_new_label(labels):
    viewer, cells = create_viewer(labels)
    new_label = layers.add_cell(cells, (60, 60))
    binding = layers.workspace(viewer).view
    layers.refresh(viewer)
    assert len(binding.image.cells) == 16 and binding.labels_layer.data[60, 60] == new_label
    layers.undo(viewer)
    np.testing.assert_array_equal(binding.labels_layer.data > 0, LABELS_WITHOUT_CELL_6 > 0)


def test_edits_in_stack_preserve_other_labels():
    viewer = ViewerModel()
    cells = layers.segment(viewer, viewer.add_image(np.stack([PIXELS] * 5)), QUICK_RECIPE)
    before = cells.data.copy()
    removed_label = cells.data[1, 60, 60]
    layers.remove_cell(cells, removed_label)
    with pytest.raises(cc.CellClassError, match="which plane"):
        layers.add_cell(cells, (60, 60))
    assert layers.add_cell(cells, (60, 60), plane=1) == cells.data[1, 60, 60] == 81
    np.testing.assert_array_equal(
        cells.data * (cells.data != 81), before * (before != removed_label)
    )


def test_undo_reverts_brush_strokes():
    viewer, cells = create_viewer(TRUE_LABELS)
    layers.remove_cell(cells, 6)
    cells.data[:3, :3] = 40
    layers.undo(viewer)
    assert cells.data[[0, 60], [0, 60]].tolist() == [0, 0]
    layers.undo(viewer)
    assert cells.data[60, 60] == 6


def test_undo_of_segmentation_restores_edited_labels():
    viewer, cells = create_viewer(TRUE_LABELS)
    layers.remove_cell(cells, 6)
    segmented = layers.segment(viewer, viewer.layers[1])
    layers.undo(viewer)
    np.testing.assert_array_equal(segmented.data, np.where(TRUE_LABELS == 6, 0, TRUE_LABELS))


def test_save_study_persists_edited_labels_and_network_name(tmp_path):
    viewer = ViewerModel()
    cells = layers.segment(viewer, viewer.add_image(PIXELS), QUICK_RECIPE)
    assert cells.selected_label not in cells.data
    layers.split_cell(cells, SPLIT_STROKE)
    assert cells.selected_label not in cells.data
    layers.teach(cells, {1: "a", 2: "a", 3: "b", 4: "b"})
    layers.save_study(viewer, tmp_path / "work")
    second_viewer = ViewerModel()
    layers.open_study(second_viewer, tmp_path / "work")
    np.testing.assert_array_equal(
        layers.workspace(second_viewer).view.labels_layer.data, cells.data
    )
    for model in (cc.train(tmp_path / "work"), layers.train(viewer), layers.train(second_viewer)):
        assert model.description.finders == (get_network_name(),)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda cells: layers.add_cell(cells, (20, 20)), "Cell 1 is already"),
        (lambda cells: layers.add_cell(cells, (40, 120)), "No nucleus"),
        (lambda cells: layers.add_cell(cells, (-1, 20)), "outside"),
        (lambda cells: layers.add_cell(cells, (0, 60, 60)), r"\(y, x\)"),
        (lambda cells: layers.add_cell(cells, (60, 60), " "), "needs a name"),
        (lambda cells: layers.split_cell(cells, [(40, 0), (40, 99)]), "splits no cell"),
        (lambda cells: layers.join_cells(cells, 1, 16), "too far"),
        (lambda cells: layers.join_cells(cells, 1, 1), "two cells"),
        (lambda cells: layers.remove_cell(cells, 6), "no cell 6"),
    ],
)
def test_rejected_edit_leaves_labels_and_history_unchanged(edit, message):
    viewer, cells = create_viewer(LABELS_WITHOUT_CELL_6)
    with pytest.raises(cc.CellClassError, match=message):
        edit(cells)
    np.testing.assert_array_equal(cells.data, LABELS_WITHOUT_CELL_6)
    np.testing.assert_array_equal(
        layers.workspace(viewer).view.image.cells.labels[0], LABELS_WITHOUT_CELL_6
    )
    assert not layers.undo(viewer)

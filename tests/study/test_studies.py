"""Operations in any order neither lose nor duplicate a study's annotations and edits."""

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from immunostains import draw_dab_field
from napari.components import ViewerModel
from scenes import FAST_RECIPE, add_discs, get_annotated_classes, get_first_classes, make_discs

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.layers.conversion import find_channel_groups
from napari_cellclass.study.status_text import describe_image


@pytest.fixture
def annotated_study(model_viewer, tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate(["w1_a", "w1_b", "w2_a"]):
        iio.imwrite(tmp_path / "in" / f"{name}.png", make_discs(seed=seed)[0])
    study = layers.open_folder(model_viewer, tmp_path / "in", FAST_RECIPE)
    layers.teach(model_viewer.layers["w1_a.png cells"], {1: "a", 2: "b", 3: "a", 4: "b"})
    return study


def test_reopened_image_restores_annotations(model_viewer):
    image, cells, classes = add_discs(model_viewer)
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    layers.teach(cells, get_first_classes(classes))
    model_viewer.layers.clear()
    layers.segment(model_viewer, model_viewer.add_image(image.data.copy()))
    assert len(layers.workspace(model_viewer).study.images) == 1
    assert sorted(get_annotated_classes(model_viewer).values()) == sorted(
        get_first_classes(classes).values()
    )


def test_feature_table_preserves_user_columns(model_viewer):
    image, cells, classes = add_discs(model_viewer)
    cells.features = pd.DataFrame({"label": [1, 9], "class": ["mine", "too"], "area": [-1, -2]})
    layers.measure(model_viewer, image, cells, FAST_RECIPE)
    layers.teach(cells, get_first_classes(classes))
    assert get_annotated_classes(model_viewer) == get_first_classes(classes)
    assert cells.features.loc[9, ["class_original", "area_original"]].tolist() == ["too", -2]


def test_measure_preserves_recipe_and_updates_after_label_edit(model_viewer):
    image, cells, classes = add_discs(model_viewer)
    layers.teach(cells, get_first_classes(classes))
    layers.use_cells(model_viewer, image, cells, FAST_RECIPE)
    layers.measure(model_viewer, image, cells, features=["tlbc", "shape"])
    assert layers.workspace(model_viewer).study.recipe == FAST_RECIPE
    layers.refresh(model_viewer)
    cells.data[:5, :5] = 16
    layers.teach(cells, {7: "bright"})
    assert get_annotated_classes(model_viewer)[7] == "bright"
    assert cells.features["area"][16] == (cells.data == 16).sum()


def test_labels_layer_tracks_image_transform(model_viewer):
    image = model_viewer.add_image(make_discs()[0])
    cells = layers.segment(model_viewer, image)
    image.scale, image.translate = (0.5, 0.5), (3, 4)
    assert cells.data_to_world((2, 2)) == (4, 5)
    image.units = "um"
    state = layers.workspace(model_viewer).state
    assert "0.5 µm per pixel" in describe_image(state, state.current_image)


def test_train_combines_two_images_with_split_channel_layers(model_viewer):
    pairs = []
    for seed in range(2):
        pixels, labels, classes = make_discs(seed=seed)
        channel_layers = model_viewer.add_image(
            np.stack([pixels, pixels // 2]), channel_axis=0, name=["DAPI", "GFP"]
        )
        pairs.append(tuple(channel_layers))
        cells = model_viewer.add_labels(labels)
        layers.use_cells(model_viewer, channel_layers, cells, FAST_RECIPE)
        layers.teach(cells, get_first_classes(classes))
    assert find_channel_groups([layer for pair in pairs for layer in pair]) == pairs
    assert [
        class_description.cells
        for class_description in layers.train(model_viewer).description.classes
    ] == [6, 6]


def test_use_model_with_other_recipe_preserves_previous_study(model_viewer, annotated_study):
    layers.use_model(model_viewer, cc.train(cc.sample_table("he"), "centroblast"))
    assert (annotated_study.recipe, list(annotated_study.classes)) == (FAST_RECIPE, ["a", "b"])
    (entry,) = layers.unsaved_work(model_viewer)
    assert "w1_a.png" in entry.describe() and layers.recover(model_viewer, entry) is annotated_study


def test_specimen_rule_and_pixel_size_persist_after_restart(
    model_viewer, annotated_study, tmp_path
):
    layers.group_specimens(model_viewer, r"w\d")
    layers.set_pixel_size(model_viewer, 0.5)
    layers.save_study(model_viewer, tmp_path / "work")
    restarted = ViewerModel()
    layers.open_study(restarted, tmp_path / "work")
    layers.step_image(restarted)
    specimens = layers.run_on_folder(restarted, tmp_path / "in", tmp_path / "out").specimens
    assert specimens["specimen"].tolist() == ["w1", "w2"]
    np.testing.assert_allclose(specimens["area_mm2"], [2 * 0.064**2, 0.064**2], rtol=1e-3)
    assert layers.open_study(restarted, tmp_path / "out").state.specimen_rule == r"w\d"


def test_group_specimens_migrates_override_or_warns(model_viewer, annotated_study):
    for index in (0, 2):
        layers.show_image(model_viewer, index)
        layers.overrule(model_viewer, "b")
    layers.group_specimens(model_viewer, r"w\d")
    assert list(annotated_study.state.call_overrides) == ["w2"]
    assert "w1_a" in layers.workspace(model_viewer).message


def test_segment_preserves_edited_labels_layer(model_viewer, annotated_study):
    model_viewer.layers["w1_a.png cells"].paint((2, 2), 40)
    layers.step_image(model_viewer)
    layers.step_image(model_viewer, -1)
    assert layers.segment(model_viewer, model_viewer.layers["w1_a.png"]).data[2, 2] == 0
    layers.step_image(model_viewer)
    assert model_viewer.layers["w1_a.png mended cells"].data[2, 2] == 40


def test_segmentation_settings_apply_to_previously_segmented_images(model_viewer, annotated_study):
    layers.step_image(model_viewer)
    settings = {"segmenter": "otsu", "otsu_levels": 2, "otsu_level": 2}
    layers.segment(model_viewer, model_viewer.layers["w1_b.png"], **settings)
    layers.step_image(model_viewer, -1)
    assert len(annotated_study.shown.label_index) == 8


def test_step_image_reports_and_skips_corrupt_file(model_viewer, annotated_study, tmp_path):
    for name in ("a.png", "w1_b.png"):
        (tmp_path / "in" / name).write_bytes(b"not an image")
    study = layers.open_folder(model_viewer, tmp_path / "in", FAST_RECIPE)
    assert study.shown.name == "w1_a.png"
    layers.step_image(model_viewer)
    assert study.shown.name == "w2_a.png" and "w1_b.png" in layers.workspace(model_viewer).message
    layers.remove_image(model_viewer)
    assert [image.name for image in study.images] == ["a.png", "w1_a.png", "w1_b.png"]


def test_recovered_study_saves_to_original_directory(model_viewer, annotated_study, tmp_path):
    layers.save_study(model_viewer, tmp_path / "work")
    layers.teach(model_viewer.layers["w1_a.png cells"], {5: "a"})
    layers.keep_recovery_copy(model_viewer)
    restarted = ViewerModel()
    layers.recover(restarted, layers.unsaved_work(restarted)[0])
    layers.save_study(restarted, tmp_path / "work")
    assert len(pd.read_csv(tmp_path / "work" / "annotations.csv")) == 5
    assert not layers.unsaved_work(ViewerModel())


def test_follicles_are_stored_per_image(model_viewer, annotated_study):
    layers.draw_follicles(model_viewer).add_ellipses([[(0, 0), (0, 60), (40, 60), (40, 0)]])
    layers.step_image(model_viewer)
    assert not model_viewer.layers["regions"].data and not annotated_study.shown.record.regions
    layers.step_image(model_viewer, -1)
    (vertices,) = model_viewer.layers["regions"].data
    np.testing.assert_allclose(
        np.square((vertices - [20, 30]) / [20, 30]).sum(axis=1), 1, atol=0.01
    )


@pytest.mark.parametrize("opens_directory", [False, True])
def test_emptied_study_does_not_pass_its_recipe_to_another_stain(
    model_viewer, tmp_path, opens_directory
):
    layers.segment(model_viewer, model_viewer.add_image(draw_dab_field(np.eye(4))[0]), "ihc")
    layers.refresh(model_viewer)
    model_viewer.layers.clear()
    iio.imwrite(tmp_path / "a.png", make_discs()[0])
    if opens_directory:
        layers.open_folder(model_viewer, tmp_path)
    else:
        layers.pick_image(model_viewer, layers.open_image(model_viewer, tmp_path / "a.png"))
    assert layers.workspace(model_viewer).study.recipe.name == "cells"


def test_emptied_study_keeps_its_thresholds_for_the_same_stain(model_viewer):
    pixels, _ = draw_dab_field(np.eye(4))
    layers.segment(model_viewer, model_viewer.add_image(pixels), dab_thresholds=(0.3, 0.5, 0.7))
    model_viewer.layers.clear()
    layers.pick_image(model_viewer, model_viewer.add_image(pixels[::-1]))
    assert layers.workspace(model_viewer).study.recipe.dab_thresholds == (0.3, 0.5, 0.7)

"""The published-method widgets share their settings for training, saving and prediction."""

import imageio.v3 as iio
import pytest
from qtpy.QtGui import QColor
from scenes import add_discs, get_displayed_classes, get_first_classes, write_sample_crops

import napari_cellclass as cc

SETTING_OVERRIDES = {
    "normalisation": "percentile",
    "high_percentile": 98.0,
    "otsu_level": 2,
    "tau": 5.0,
}


def override_settings(gui):
    normalise, otsu, features = map(gui.open_widget, ["Normalise", "Otsu levels", "Features"])
    normalise.normalisation.value = "percentile"
    normalise.high.value = 98
    otsu.level.value = 2
    features.tau.value = 5  # without pressing Measure
    gui.wait_until_idle()
    return features


def train_and_reload(gui, classifier, dataset_directory):
    classifier.recipe.value = "tlbc"
    classifier.dataset.value = str(dataset_directory)
    gui.click_button(classifier.train)
    gui.click_button(classifier.save, dialog_paths=[dataset_directory.parent / "m.cellclass"])
    return cc.load(dataset_directory.parent / "m.cellclass")


@pytest.fixture
def crop(tmp_path):
    paths = write_sample_crops("hep2", tmp_path / "set", per_class=4, crop_size=80)
    return paths["centromere"][0].rename(tmp_path / "crop.png")


@pytest.mark.parametrize("image_first", [True, False])
def test_setting_overrides_are_trained_saved_displayed_and_applied(
    gui, tmp_path, crop, image_first
):
    if image_first:
        gui.viewer.open(crop, plugin="napari")
    features = override_settings(gui)
    classifier = gui.open_widget("Train and predict")
    if not image_first:
        gui.viewer.open(crop, plugin="napari")
        gui.wait_until_idle()
    model = train_and_reload(gui, classifier, tmp_path / "set")
    assert model.recipe == cc.get_recipe("tlbc", **SETTING_OVERRIDES)
    assert (
        model.digest == cc.train(tmp_path / "set", "tlbc", crops=True, **SETTING_OVERRIDES).digest
    )
    for label in (classifier.overrides_summary.text, classifier.summary):
        assert label.isVisible() and "otsu level = 2; tau = 5.0" in label.text()
    gui.click_button(classifier.predict)
    expected = model.predict(iio.imread(crop), crops=True)
    displayed_probability = gui.viewer.layers["crop cells"].features["p_centromere"][1]
    assert displayed_probability == pytest.approx(expected["p_centromere"][0])

    features.tau.value = 1  # applies to the next model; the current one is unchanged
    gui.wait_until_idle()
    assert gui.workspace.study.model.recipe.tau == gui.workspace.study.recipe.tau == 5
    assert train_and_reload(gui, classifier, tmp_path / "set").recipe == model.recipe.with_settings(
        tau=1
    )
    gui.click_button(classifier.overrides_summary.reset)
    assert features.tau.value == 2 and not classifier.overrides_summary.isVisible()
    assert train_and_reload(gui, classifier, tmp_path / "set").recipe == cc.get_recipe("tlbc")


def get_matrix_colours(classifier):
    items = (classifier.matrix.item(row, 0) for row in range(classifier.matrix.rowCount()))
    return {
        item.text(): QColor(item.icon().pixmap(4, 4).toImage().pixel(1, 1)).name() for item in items
    }


def get_canvas_colours(layer):
    return dict(layer.features[["class", "colour"]][1:].to_numpy())


def test_new_model_replaces_classes_and_keeps_its_colours(gui, tmp_path, crop):
    gui.viewer.open(crop, plugin="napari")
    classifier = gui.open_widget("Train and predict")
    for name in ("set", "two"):
        if name == "two":
            (tmp_path / name).mkdir()
            (tmp_path / "set" / "nucleolar").rename(tmp_path / name / "nucleolar")
            (tmp_path / "set" / "centromere").rename(tmp_path / name / "other")
        model = train_and_reload(gui, classifier, tmp_path / name)
        gui.click_button(classifier.predict)
        assert get_canvas_colours(gui.viewer.layers["crop classes"]) == model.colours
        assert get_matrix_colours(classifier) == model.colours
    assert list(model.colours) == ["nucleolar", "other"]


def test_training_on_second_column_replaces_classes(gui):
    _, cells, classes = add_discs(gui.viewer)
    class_names = [*get_first_classes(classes, 12).values()]
    other_names = [None] * 4 + [name.upper() + "!" for name in class_names[4:]]
    cells.features = {
        "label": list(get_first_classes(classes, 12)),
        "kind": class_names,
        "other": other_names,
    }
    classifier = gui.open_widget("Train and predict")
    classifier.cells.value = cells
    classifier.source.value = classifier.source.choices[1]
    for column in ("kind", "other"):
        classifier.column.value = column
        gui.click_button(classifier.train)
        gui.click_button(classifier.predict)
    layer = gui.viewer.layers["field classes"]
    assert set(get_displayed_classes(layer, cells.data).values()) == {"DIM!", "BRIGHT!"}
    assert get_canvas_colours(layer) == get_matrix_colours(classifier)

"""Adapting the segmenter to a table of masks or points."""

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from match_scores import compute_match_scores
from scenes import FAST_RECIPE, make_discs, make_discs_with_debris
from scipy import ndimage

import napari_cellclass as cc
from napari_cellclass.segmentation.network import head, models
from napari_cellclass.segmentation.network.scale_estimation import SCALES, NetworkParameters


def write_table(directory, fields):
    for index, (image, labels) in enumerate(fields):
        iio.imwrite(directory / f"{index}.png", image)
        iio.imwrite(directory / f"{index}_mask.png", labels.astype(np.uint16))
    rows = [(f"{index}.png", f"{index}_mask.png") for index in range(len(fields))]
    pd.DataFrame(rows, columns=["image", "mask"]).to_csv(directory / "cells.csv", index=False)
    return directory / "cells.csv"


def score_other_field(recipe):
    image, labels = make_discs_with_debris(seed=9)
    return compute_match_scores(cc.segment(image, recipe), labels).f1


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("debris"), [make_discs_with_debris()])


@pytest.fixture(scope="module")
def adapted_recipe(table_path):
    return cc.adapt_segmenter(table_path, FAST_RECIPE)


def test_adaptation_to_masks_improves_another_field(adapted_recipe):
    assert score_other_field(FAST_RECIPE) < 0.7
    assert score_other_field(adapted_recipe) > 0.95


def test_adaptation_to_points_improves_another_field(table_path):
    labels = make_discs_with_debris()[1]
    points = ndimage.center_of_mass(labels > 0, labels, np.unique(labels)[1:])
    table = pd.DataFrame(points, columns=["y", "x"]).assign(image=table_path.with_name("0.png"))
    assert score_other_field(cc.adapt_segmenter(table, FAST_RECIPE)) > 0.95


def test_adaptation_learns_larger_outlines(tmp_path):
    fields = [make_discs(range(1, 65), seed=seed)[:2] for seed in range(2)]
    fields = [(image, ndimage.grey_dilation(labels, 3)) for image, labels in fields]
    recipe = cc.adapt_segmenter(write_table(tmp_path, fields[:1]), FAST_RECIPE)
    image, labels = fields[1]
    assert np.count_nonzero(cc.segment(image, recipe)) == pytest.approx(
        np.count_nonzero(labels), rel=0.05
    )
    assert np.count_nonzero(cc.segment(image, FAST_RECIPE)) < 0.85 * np.count_nonzero(labels)


def test_adaptation_fits_the_input_scale(tmp_path):
    image, labels, _ = make_discs(range(1, 145))
    recipe = FAST_RECIPE.with_settings(cell_size=90)
    adapted = cc.adapt_segmenter(write_table(tmp_path, [(image, labels)]), recipe)
    assert adapted.adaptation.scale >= 2
    assert compute_match_scores(cc.segment(image, adapted), labels).f1 > 0.95


def test_head_that_does_not_help_is_not_applied(tmp_path, caplog):
    image = make_discs(range(1, 65))[0]
    table_path = write_table(tmp_path, [(image, cc.segment(image, FAST_RECIPE))])
    assert cc.adapt_segmenter(table_path, FAST_RECIPE) == FAST_RECIPE
    assert "no clear gain" in caplog.text


def test_command_writes_the_same_recipe(table_path, adapted_recipe, cellclass, tmp_path):
    (tmp_path / "fast.json").write_text(FAST_RECIPE.model_dump_json())
    output = cellclass(f"adapt {table_path} --recipe fast.json -o adapted.json")
    assert "panoptic quality goes from" in output
    assert cc.get_recipe("adapted.json") == adapted_recipe
    assert "contains no recipe" in cellclass(f"adapt {table_path} -o m.cellclass", status=2)


def test_adapted_tiles_equal_the_full_field(adapted_recipe, table_path, tmp_path):
    image_path = table_path.with_name("0.png")
    cc.run_batch("segment", image_path, tmp_path / "out", recipe=adapted_recipe, tile=128)
    tiled = np.asarray(cc.read_image(next((tmp_path / "out" / "labels").glob("*.tif"))))
    assert compute_match_scores(tiled, cc.segment(iio.imread(image_path), adapted_recipe)).pq > 0.99


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("zoom", [1 / 8, 1, 2, 4])
def test_scaled_tiles_start_on_the_network_grid(scale, zoom):
    parameters = NetworkParameters("brightfield", 18, zoom, None).with_head(scale)
    assert parameters.alignment * parameters.zoom == pytest.approx(models.STRIDE)
    assert parameters.margin % parameters.alignment == 0


def test_corrected_logits_equal_a_dense_evaluation(adapted_recipe):
    image = np.random.default_rng(0).random((32, 48, 1), np.float32)
    activations = models.run_network(image, "fluorescence")
    weights = head.decode_head(adapted_recipe.adaptation.weights)
    outputs = (
        head.stack_inputs(activations) @ weights.input_weights[:-1] + weights.input_weights[-1]
    )
    hidden = outputs[..., :-4].clip(0) @ weights.hidden_weights[:-1] + weights.hidden_weights[-1]
    expected = activations.logits + (outputs[..., -4:] + hidden).transpose(2, 0, 1)
    np.testing.assert_allclose(weights.correct_logits(activations), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": "AAAA"}, "damaged"),
        ({"network": "other 9"}, "other 9"),
        ({"scale": 0.7}, "0.7"),
    ],
)
def test_invalid_adaptation_is_refused(adapted_recipe, change, message):
    adaptation = adapted_recipe.adaptation.model_copy(update=change)
    with pytest.raises(cc.CellClassError, match=message):
        cc.segment(make_discs()[0], adapted_recipe.with_settings(adaptation=adaptation))


@pytest.mark.parametrize(
    ("columns", "recipe", "message"),
    [
        ({}, "cells", "neither a mask nor points"),
        ({"y": 5, "x": 900}, "cells", r"0\.png.*outside the image"),
        ({"y": 5, "x": "left"}, "cells", "'left' is not a number"),
        ({"y": 48, "x": 16}, "cells", "hold 1 nuclei"),
        ({"y": 48, "x": 16}, "tlbc", "is a threshold"),
    ],
)
def test_invalid_table_is_refused(table_path, columns, recipe, message):
    table = pd.DataFrame([{"image": table_path.with_name("0.png"), **columns}])
    with pytest.raises(cc.CellClassError, match=message):
        cc.adapt_segmenter(table, recipe)

"""Specimen calls from cell counts and staining intensity."""

import numpy as np
import pandas as pd
import pytest

import napari_cellclass as cc
from napari_cellclass.assays.base import CallOverride
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.field_staining import measure_field_staining
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.assays.staining import CutOff, classify_staining
from napari_cellclass.image.stack import as_stack
from napari_cellclass.pipeline.preprocessing import compute_preprocessing

HEP2 = cc.get_recipe("hep2")
ANA = create_assay(HEP2)


def make_cell_counts(novel=0, cut=0, **counts):
    """Return counts whose first `novel` cells are novel and first `cut` cells touch the border."""
    names = np.repeat(list(counts), list(counts.values())).astype(object)
    rows = np.arange(len(names))
    cells = {"class": names, "on_border": rows < cut, "novelty": np.where(rows < novel, 0.9, 0.5)}
    return CellCounts.from_cells(
        cells | {"uncertain": rows < 0, "brightness": 0 * rows, "breach": []}
    )


def make_staining(stain=5, *, rows=48, background=6, peaks=[12] * 20, dtype=np.uint8):
    """Return the staining of a grid of square cells, whose first `rows` of 48 are stained."""
    pixels = np.random.default_rng(0).normal(background, 0.7, (400, 500))
    top, left = np.array(np.divmod(np.arange(len(peaks)), 5)) * 100 + 24
    for y, x in zip(top, left, strict=True):
        pixels[y : y + rows, x : x + 48] += stain
    full_scale = np.iinfo(dtype).max
    plane = as_stack(pixels.round().clip(0).astype(dtype) * dtype(full_scale // 255)).planes[0]
    cells = {"top": top, "left": left, "bottom": top + 48, "right": left + 48}
    cells |= {"y": top + 24, "x": left + 24, "peak": np.divide(peaks, 255)}
    return measure_field_staining(plane, compute_preprocessing(plane, HEP2), cells)[0]


@pytest.fixture(scope="module")
def cut_off():
    return CutOff.from_negatives([make_staining(peaks=[16] * 20)], "a control")


def test_call_returns_majority_pattern_with_code_and_runner_up():
    call = ANA.call_specimen(make_cell_counts(centromere=15, homogeneous=5))
    assert (call.call, call.vote, ANA.get_code(call.call)) == ("centromere", 0.75, "AC-3")
    assert (call.runner_up, call.runner_up_vote) == ("homogeneous", 0.25)


def test_vote_excludes_mitotic_and_border_cells():
    call = ANA.call_specimen(make_cell_counts(cut=30, homogeneous=30, mitotic=40, centromere=10))
    assert (call.call, call.vote) == ("centromere", 1)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({}, "too few cells (0 of 10"),
        ({"centromere": 9, "mitotic": 5}, "too few cells (9 of 10"),
        (
            {"centromere": 8, "homogeneous": 7, "speckled": 5},
            "split vote between centromere and homogeneous",
        ),
        ({"centromere": 20, "novel": 11}, "55% of the voting cells are unlike the training cells"),
    ],
)
def test_call_is_review_with_reason_for_uncertain_specimen(cells, reason):
    call = ANA.call_specimen(make_cell_counts(**cells))
    assert call.call == "review"
    assert reason in call.reason


def test_call_is_review_for_specimen_with_failed_image():
    assert (
        ANA.call_specimen(make_cell_counts(centromere=20), ["a.png is damaged."]).call == "review"
    )


def test_cell_counts_are_additive_over_fields():
    field_counts = [
        make_cell_counts(novel=3, centromere=6),
        make_cell_counts(centromere=2, homogeneous=3),
    ]
    assert CellCounts.from_sum(field_counts) == make_cell_counts(
        novel=3, centromere=8, homogeneous=3
    )


def test_override_preserves_model_call():
    call = ANA.call_specimen(make_cell_counts(centromere=20)).with_override(
        CallOverride(call="negative", reader="A")
    )
    assert (call.call, call.model_call, call.reason) == ("negative", "centromere", "overruled by A")


def test_count_assay_returns_no_leading_class():
    cells = make_cell_counts(centroblast=3, other=4)
    call = create_assay(cc.get_recipe("he"), ("stroma", "other")).call_specimen(cells)
    assert (call.call, call.leading, call.vote) == ("counted", "", None)


def test_centroblast_assay_returns_no_grade_without_reader():
    cells = make_cell_counts(centroblast=3, other=4)
    assert (
        "no grade"
        in create_assay(cc.get_recipe("he"), ("centroblast", "other")).call_specimen(cells).reason
    )


@pytest.mark.parametrize(
    ("field", "with_control", "without_control"),
    [
        ({"stain": 0}, "empty", "empty"),
        ({"stain": 7, "peaks": [19] * 20}, "negative", "faint"),
        ({"stain": 11}, "borderline", "faint"),
        ({"stain": 20}, "stained", "stained"),
        ({"stain": 100, "rows": 16}, "stained", "stained"),
        ({"peaks": [90] * 20}, "stained", "stained"),
        ({"background": 60}, "bright background", "faint"),
        ({"stain": 20, "background": 24, "peaks": [60] * 20}, "bright background", "stained"),
        ({"background": 1}, "dark", "faint"),
        ({"peaks": [12] * 4}, "empty", "empty"),
        ({"dtype": np.uint16}, "faint", "faint"),
    ],
    ids=[
        *("blank", "negative", "weak", "dim", "sparse", "dots", "confluent"),
        *("long exposure", "failing lamp", "too few cells", "other bit depth"),
    ],
)
def test_classify_staining_uses_control_or_falls_back_to_noise(
    cut_off, field, with_control, without_control
):
    assert [
        classify_staining([make_staining(**field)], control) for control in (cut_off, None)
    ] == [
        with_control,
        without_control,
    ]


def test_staining_level_takes_precedence_over_pattern(cut_off):
    def get_call(fields, cut_off):
        cells = make_cell_counts(centromere=20).model_copy(update={"stainings": fields})
        return create_assay(HEP2, cut_off=cut_off).call_specimen(cells).call

    assert get_call([make_staining()], cut_off) == "negative"
    assert get_call([make_staining()], None) == "review"
    assert get_call([make_staining(), make_staining(50)], cut_off) == "centromere"


@pytest.fixture(scope="module")
def model():
    return cc.train(cc.sample_table("hep2"), "hep2")


def test_predict_marks_single_pixel_and_constant_cells_uncertain(model):
    image = np.random.default_rng(0).integers(0, 20, (99, 99), "u1")
    labels = np.zeros((99, 99), int)
    labels[5, 5] = 1
    labels[30:70, 30:70] = 2
    image[30:70, 30:70] = 200
    assert model.predict(image, labels)["uncertain"].tolist() == [True, True]


def test_run_returns_true_class_for_every_sample(model, tmp_path):
    table = cc.sample_table("hep2")
    run = cc.run_batch("predict", table, tmp_path, model=model)
    calls = run.specimens.set_index("specimen")["call"].to_dict()
    assert calls == pd.read_csv(table).set_index("specimen")["class"].to_dict()

"""A plate of synthetic wells, from image files to calls, titres and the report."""

import re
from datetime import date

import pandas as pd
import pytest
from plates import CYTOPLASMIC_PATTERNS, NUCLEAR_PATTERNS, make_well, save_wells, train_ana_model

import napari_cellclass as cc
from napari_cellclass.assays.icap import find_pattern
from napari_cellclass.assays.training_wells import CallValidation


@pytest.fixture
def predict_wells(tmp_path):
    def predict(wells, model=None, **options):
        save_wells(tmp_path / "plate 7", wells)
        model = model or train_ana_model()
        out = tmp_path / "out"
        result = cc.run_batch(
            "predict", tmp_path / "plate 7", out, model=model, masks="_masks", **options
        )
        return result.specimens.set_index("specimen")

    return predict


def make_series(name, *strengths, pattern="homogeneous"):
    return {
        f"{name}_1-{80 << index}": (pattern, strength) for index, strength in enumerate(strengths)
    }


def test_call_is_review_for_cytoplasmic_staining_with_nuclear_model(predict_wells):
    table = predict_wells(
        {pattern: (pattern, 80) for pattern in (*NUCLEAR_PATTERNS, *CYTOPLASMIC_PATTERNS)}
    )
    assert table["call"].to_dict() == {name: name for name in NUCLEAR_PATTERNS} | dict.fromkeys(
        CYTOPLASMIC_PATTERNS, "review"
    )
    assert not table["suggestion"][list(CYTOPLASMIC_PATTERNS)].any()
    assert (table["cytoplasmic"][list(CYTOPLASMIC_PATTERNS)] == "stained").all()
    assert table.loc["centromere", ["nuclear", "cytoplasmic"]].tolist() == [
        "centromere",
        "not seen",
    ]


def test_call_returns_trained_cytoplasmic_pattern(predict_wells):
    table = predict_wells(
        {pattern: (pattern, 80) for pattern in (*NUCLEAR_PATTERNS, *CYTOPLASMIC_PATTERNS)},
        train_ana_model((*NUCLEAR_PATTERNS, *CYTOPLASMIC_PATTERNS)),
    )
    assert (table["call"] == table.index).all()
    assert table.loc["golgi", ["code", "nuclear", "cytoplasmic"]].tolist() == [
        "AC-22",
        "not seen",
        "golgi",
    ]


def test_call_rejects_nuclear_class_trained_on_cytoplasmic_wells(predict_wells, tmp_path):
    patterns_by_class = {"speckled": "mitochondrial", "centromere": "centromere"}
    wells = {
        f"{name}/{index}": (kind, 80)
        for name, kind in patterns_by_class.items()
        for index in range(2)
    }
    model = cc.train(save_wells(tmp_path / "training", wells), "hep2", masks="_masks")
    row = predict_wells({"a": ("mitochondrial", 80, 50)}, model).loc["a"]
    assert (row["call"], row["leading"]) == ("review", "speckled")


def test_call_only_suggests_class_with_one_training_specimen(predict_wells):
    row = predict_wells({"a": ("centromere", 100)}, train_ana_model(wells_per_pattern=1)).loc["a"]
    assert (row["call"], row["suggestion"]) == ("review", "centromere")
    assert "one specimen" in row["reason"]


def test_call_is_review_for_outlier_well_with_custom_class_names(predict_wells, tmp_path):
    patterns_by_class = {"one": "mitochondrial", "two": "centromere"}
    wells = {
        f"{name}/{index}": (kind, 80)
        for name, kind in patterns_by_class.items()
        for index in range(3)
    }
    cc.train(save_wells(tmp_path / "training", wells), "hep2", masks="_masks").save(tmp_path / "m")
    plate = {
        kind: (kind, 80, 50) for kind in ("mitochondrial", "centromere", "fibrillar", "homogeneous")
    }
    assert predict_wells(plate, tmp_path / "m")["call"].tolist() == [
        "two",
        "review",
        "review",
        "one",
    ]


def test_model_summary_states_held_out_specimen_count():
    assert train_ana_model().description.calls.specimens == 6
    assert "6 held-out specimens" in train_ana_model().format_summary()


def test_call_validation_summary_states_error_rate_and_upper_bound():
    # Rule of three: 0 errors in 60 trials bounds the error rate at 5%.
    assert (
        "1% of calls to be wrong (at most 5%"
        in CallValidation(specimens=70, called=60, wrong=0).format_summary()
    )


def test_mitotic_cells_are_reported_and_excluded_from_vote(predict_wells, tmp_path):
    cells = train_ana_model().predict(*make_well("homogeneous", 80, 5, mitotic=(3, 10)))
    assert cells["label"][cells["mitotic"]].tolist() == [3, 10]
    assert predict_wells({"a": ("homogeneous", 80, 5, (3, 10))}).loc["a", "mitotic"] == 2
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "Pattern in 14 complete" in report and report.count('alt="Mitotic cell"') == 2


def test_call_reports_control_ratio_and_flags_faint_dots(predict_wells):
    table = predict_wells(
        {
            "blank": ("negative", 0),
            "dots": ("centromere", 2.2),
            "a": ("homogeneous", 45),
            "b": ("homogeneous", 95),
        }
    )
    assert table["times_control"][["blank", "a", "b"]].tolist() == pytest.approx(
        [1, 10, 20], rel=0.3
    )
    assert table["times_control"]["dots"] < 1.8
    assert table["call"][["blank", "dots"]].tolist() == ["negative", "review"]


def test_dilution_series_returns_pattern_and_titre(predict_wells, tmp_path):
    wells = make_series("ends", 80, 40, 20, 1, 0) | make_series(
        "strong", 160, 80, 40, pattern="centromere"
    )
    wells |= (
        make_series("flat", 60, 60, 60)
        | make_series("rises", 20, 80, 1)
        | make_series("none", 0, 0)
    )
    table = predict_wells(
        wells
        | make_series("gap", 80, 0, 20)
        | make_series("dry", 200, 0)
        | {"late_1-640": ("negative", 0)}
    )
    assert table[["call", "titre"]].apply(tuple, axis=1).to_dict() == {
        "ends": ("homogeneous", "1:320"),
        "strong": ("centromere", "≥1:320"),
        "none": ("negative", "<1:80"),
        **dict.fromkeys(["flat", "rises", "gap", "dry", "late"], ("review", "review")),
    }
    flat = cc.overrule(tmp_path / "out", "flat", "homogeneous").set_index("specimen").loc["flat"]
    assert flat["titre"] == "review" and "does not fall" in flat["reason"]
    assert (
        "≥1:320"
        in cc.overrule(tmp_path / "out", "flat", "homogeneous", titre=">=320")
        .query("specimen == 'flat'")["titre"]
        .values
    )
    by_well = pd.read_csv(tmp_path / "out" / "dilutions.csv").query("specimen == 'ends'")
    assert by_well["dilution"].tolist() == [80, 160, 320, 640, 1280]
    assert by_well["call"].tolist() == ["homogeneous"] * 3 + ["negative"] * 2
    assert (
        cc.overrule(tmp_path / "out", "ends", "negative").set_index("specimen")["titre"]["ends"]
        == ""
    )


@pytest.mark.parametrize("control", [("negative", 0), ("homogeneous", 5)])
def test_run_raises_for_failed_positive_control(predict_wells, tmp_path, control):
    with pytest.raises(cc.CellClassError, match="positive control pc has failed"):
        predict_wells(
            {"pc": control, "nc": ("negative", 0)}, negative_control="nc", positive_control="pc"
        )
    assert not (tmp_path / "out").exists()


def test_report_header_shows_run_metadata_and_confirming_reader(predict_wells, tmp_path):
    wells = {"pc": ("homogeneous", 95), "nc": ("negative", 0), "a": ("centromere", 80)}
    predict_wells(wells, negative_control="nc", positive_control="pc")
    table = cc.overrule(tmp_path / "out", "a", "Centromere", reader="<AB>").set_index("specimen")
    assert table["confirmed"].to_dict() == {"a": True, "nc": False, "pc": False}
    head, *sections = (tmp_path / "out" / "report.html").read_text("utf-8").split("<section")
    expected_fragments = [
        "plate 7",
        str(date.today()),
        train_ana_model().digest[:12],
        "held-out specimens",
    ]
    expected_fragments += [
        "negative control nc",
        "positive control pc is stained",
        "by &lt;AB&gt;",
        "Signature",
    ]
    assert re.search(".*".join(map(re.escape, expected_fragments)), head, re.S)
    assert head.count("not confirmed") == 2
    assert ["swatch" in section for section in sections[:3]] == [True, False, True]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("Homogenous", "AC-1"),
        ("nuclear_envelope", "AC-11/12"),
        ("Nuclear speckled", "AC-4/5"),
        ("Nuclear dense fine speckled", "AC-2"),
        ("Cytoplasmic dense fine speckled", "AC-19"),
        ("Nuclear large/coarse speckled", "AC-5"),
        ("Cytoplasmic reticular/AMA", "AC-21"),
        ("Polar/Golgi-like", "AC-22"),
        ("nucleolar (AC-9)", "AC-9"),
        ("AC-03", "AC-3"),
        ("centromere AC-1", None),
        ("my speckled", None),
    ],
)
def test_find_pattern_recognizes_icap_names_and_synonyms(name, code):
    assert getattr(find_pattern(name), "code", None) == code


def test_train_merges_spelling_variants_of_pattern(tmp_path):
    wells = {
        f"{name}/{index}": ("homogeneous", 80)
        for index, name in enumerate(["homogenous", "homogeneous", "homogeneous"])
    }
    save_wells(tmp_path, wells | {"AC-3/a": ("centromere", 80)})
    assert cc.train(tmp_path, "hep2", masks="_masks").classes == ("AC-3", "homogeneous")


def test_run_derives_titre_from_dilution_column(tmp_path):
    save_wells(tmp_path, {"a": ("homogeneous", 60), "b": ("homogeneous", 30), "c": ("negative", 0)})
    rows = {"image": ["c.png", "a.png", "b.png"], "dilution": ["640", "1:160", "1/320"]}
    pd.DataFrame(rows).assign(specimen="P").to_csv(tmp_path / "t.csv", index=False)
    result = cc.run_batch(
        "predict", tmp_path / "t.csv", tmp_path / "out", model=train_ana_model(), masks="_masks"
    )
    assert result.specimens[["specimen", "call", "titre"]].to_numpy().tolist() == [
        ["P", "homogeneous", "1:320"]
    ]

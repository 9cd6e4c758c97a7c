"""Negative and positive wells from the controls alone, with artefacts and imaging faults."""

import json
import re

import numpy as np
import pytest
from builders import save_image
from plates import make_well, train_ana_model
from scipy import ndimage as ndi

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.assays.staining import CutOff, Staining, classify_staining

BACKGROUND = 6
CONTROL, _ = make_well("negative", 0, 1, cells_per_row=8)
NEGATIVE, LABELS = make_well("negative", 0, 2, cells_per_row=8)
Y, X = np.indices(NEGATIVE.shape)


def draw_pattern(pattern, strength):
    return make_well(pattern, strength, 2, cells_per_row=8)[0]


def add_bubble(pixels, rim=70):
    distance = np.hypot(Y - 260, X - 300)
    interior = np.where(distance < 105, 0.5 * ndi.gaussian_filter(1.0 * pixels, 6), pixels)
    return interior + rim * np.exp(-(((distance - 105) / 6) ** 2))


def add_precipitate(pixels, count):
    specks = np.zeros(pixels.shape)
    specks[*np.random.default_rng(0).integers(0, len(pixels), (2, count))] = 4000
    return pixels + ndi.gaussian_filter(specks, 2)


def add_glare(pixels, sigma):
    return pixels + 80 * np.exp(-(Y**2 + X**2) / (2 * sigma**2))


def defocus_well(pixels):
    return ndi.gaussian_filter(1.0 * pixels, 6) + np.random.default_rng(0).normal(0, 0.5, Y.shape)


@pytest.fixture
def screen_wells(tmp_path):
    def run_screen(wells, model="ana-screen", dtype=np.uint8, **options):
        for name, pixels in {"nc": CONTROL, **wells}.items():
            pixels = np.round(pixels).clip(0, np.iinfo(dtype).max).astype(dtype)
            save_image(tmp_path / "in" / f"{name}.tif", pixels)
            save_image(tmp_path / "in" / f"{name}_masks.tif", LABELS)
        options = {"negative_control": "nc", "masks": "_masks", "model": model, **options}
        run = cc.run_batch("predict", tmp_path / "in", tmp_path / "out", **options)
        assert not run.errors
        return run.specimens.set_index("specimen")

    return run_screen


def test_screen_grades_wells_by_doublings_of_the_control(screen_wells):
    strengths = {"0": 0, "weak": 5.5, "1": 12, "2": 30, "3": 65, "4": 150}
    table = screen_wells(
        {name: draw_pattern("homogeneous", value) for name, value in strengths.items()}
    )
    assert table.loc[list(strengths), ["call", "grade"]].to_numpy().tolist() == [
        ["negative", ""],
        ["review", ""],
        *(["positive", f"{grade}+"] for grade in (1, 2, 3, 4)),
    ]


@pytest.mark.parametrize("pattern", ["centromere", "mitochondrial", "fibrillar", "golgi"])
def test_screen_does_not_take_a_pattern_for_an_artefact(screen_wells, pattern):
    row = screen_wells({"a": draw_pattern(pattern, 60)}).loc["a"]
    assert (row["call"], row["reason"]) == ("positive", "")


def test_screen_compares_16_bit_wells_of_any_range(screen_wells):
    wells = {
        "nc": CONTROL * 40.0,
        "a": NEGATIVE * 40.0,
        "b": draw_pattern("homogeneous", 150) * 40.0,
    }
    table = screen_wells(wells, dtype=np.uint16)
    assert table.loc[["a", "b"], ["call", "grade"]].to_numpy().tolist() == [
        ["negative", ""],
        ["positive", "4+"],
    ]


def test_screen_returns_titre_of_series(screen_wells):
    strengths = {80: 60, 160: 28, 320: 12, 640: 1}
    wells = {f"P_1-{key}": draw_pattern("homogeneous", value) for key, value in strengths.items()}
    row = screen_wells(wells).loc["P"]
    assert (row["call"], row["grade"], row["titre"]) == ("positive", "3+", "1:320")


def test_screen_raises_without_negative_control(screen_wells):
    with pytest.raises(cc.CellClassError, match="--negative-control"):
        screen_wells({}, negative_control=None)


def test_screen_results_reopen_with_reader_pattern(screen_wells, tmp_path, model_viewer):
    cc.load("ana-screen").save(tmp_path / "screen.cellclass")
    screen_wells({"a": draw_pattern("homogeneous", 65)}, tmp_path / "screen.cellclass")
    row = cc.overrule(tmp_path / "out", "a", "Speckled").set_index("specimen").loc["a"]
    assert row[["call", "code", "model_call", "grade"]].tolist() == [
        "speckled",
        "AC-4/5",
        "positive",
        "3+",
    ]
    layers.open_study(model_viewer, tmp_path / "out")
    assert layers.specimen_call(model_viewer).call.call == "speckled"


@pytest.mark.parametrize(
    ("pixels", "expected_call", "kind"),
    [
        (add_bubble(NEGATIVE, rim=40), "negative", "a bubble"),
        (add_precipitate(NEGATIVE, 25), "negative", "precipitate"),
        (add_precipitate(NEGATIVE, 150), "review", "precipitate"),
        (add_glare(NEGATIVE, 90), "negative", "glare"),
        (add_glare(NEGATIVE, 300), "review", "glare"),
        (add_bubble(draw_pattern("homogeneous", 80)), "positive", "a bubble"),
    ],
    ids=["bubble", "specks", "many specks", "glare", "wide glare", "bubble on stain"],
)
def test_artefact_is_left_out_and_named(screen_wells, pixels, expected_call, kind):
    row = screen_wells({"a": pixels}).loc["a"]
    assert row["call"] == expected_call
    assert row["reason"].endswith(f"left out: {kind}")


def test_precipitate_segmented_as_cells_is_not_positive():
    common = {"background": 0.02, "units": "uint8 × 1"}
    cut_off = CutOff(level=0.03, peak=0.05, source="a control", diameter=70, **common)
    fields = [
        Staining(level=0.6, peak=0.7, cells=200, noise=0.004, diameter=diameter, **common)
        for diameter in (20, 50)
    ]
    assert [classify_staining([field], cut_off) for field in fields] == ["specks", "stained"]


def test_cells_under_bubble_do_not_vote(screen_wells):
    wells = {"a": add_bubble(draw_pattern("centromere", 80))}
    row = screen_wells(wells, train_ana_model()).loc["a"]
    assert (row["call"], row["vote"]) == ("centromere", 1)


def test_weak_well_is_review_if_defocused_or_underexposed(screen_wells):
    wells = {
        "defocused": defocus_well(draw_pattern("centromere", 8)),
        "underexposed": 0.6 * draw_pattern("homogeneous", 8),
        "dim negative": 0.8 * NEGATIVE,
    }
    table = screen_wells(wells).loc[list(wells)]
    assert table["call"].tolist() == ["review", "review", "negative"]
    assert "out of focus" in table["reason"]["defocused"]
    assert "exposure" in table["reason"]["underexposed"]


def test_defocused_stained_well_gets_no_pattern(screen_wells):
    wells = {"a": defocus_well(draw_pattern("centromere", 120))}
    row = screen_wells(wells, train_ana_model()).loc["a"]
    assert row["call"] == "review" and "out of focus" in row["reason"]


def test_few_stained_cells_prevent_negative_call(screen_wells):
    pixels = NEGATIVE + 60 * np.isin(LABELS, [3, 12, 22, 37, 50, 55])
    row = screen_wells({"a": pixels}).loc["a"]
    assert row["call"] == "review" and "a few are much brighter" in row["reason"]


def test_stain_outside_region_is_ignored(screen_wells, tmp_path):
    pixels = np.where(X < 288, NEGATIVE, draw_pattern("homogeneous", 150))
    ring = [[0, 0], [280, 0], [280, 576], [0, 576], [0, 0]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}
    (tmp_path / "regions").mkdir()
    for name in ("a", "nc"):
        (tmp_path / "regions" / f"{name}.geojson").write_text(json.dumps(feature))
    assert screen_wells({"a": pixels}, regions=tmp_path / "regions")["call"]["a"] == "negative"


def test_cut_off_without_sharpness_classifies_stored_stainings():
    common = {"background": 0.02, "units": "uint8 × 1"}
    cut_off = CutOff(level=0.03, peak=0.05, source="a control", **common)
    fields = [
        Staining(level=level, peak=level, cells=40, noise=0.004, **common) for level in (0.05, 0.3)
    ]
    assert [classify_staining([field], cut_off) for field in fields] == ["negative", "stained"]
    assert "sharpness" not in cut_off.model_dump()  # a model's digest hashes this


def test_long_exposure_is_review_because_of_its_background(screen_wells):
    row = screen_wells({"a": 3.0 * NEGATIVE}).loc["a"]
    assert row["times_control"] > 2.5
    assert row["call"] == "review" and "background" in row["reason"]


@pytest.mark.parametrize(
    ("first_call", "titre", "second_call", "expected_titre"),
    [
        ("speckled", "1:640", "homogeneous", "1:640"),
        ("speckled", "1:640", "negative", ""),
        ("negative", "<1:80", "speckled", ""),
    ],
)
def test_overrule_keeps_titre_only_between_patterns(
    screen_wells, tmp_path, first_call, titre, second_call, expected_titre
):
    screen_wells({"a": draw_pattern("homogeneous", 65)})
    cc.overrule(tmp_path / "out", "a", first_call, reader="AB", titre=titre)
    table = cc.overrule(tmp_path / "out", "a", second_call, reader="AB")
    assert table.set_index("specimen")["titre"]["a"] == expected_titre


def test_answer_without_reader_cannot_be_signed(screen_wells, tmp_path, caplog):
    screen_wells({"a": draw_pattern("homogeneous", 65)})
    cc.overrule(tmp_path / "out", "a", "speckled")
    assert "no reader's name" in caplog.text
    with pytest.raises(cc.CellClassError, match="answer for a has no reader's name"):
        cc.sign_results(tmp_path / "out", "AB")
    cc.overrule(tmp_path / "out", "a", "speckled", reader="AB")
    cc.sign_results(tmp_path / "out", "AB")


def test_screen_report_shows_reader_titre_but_no_vote(screen_wells, tmp_path):
    screen_wells({"a": draw_pattern("homogeneous", 65)})
    cc.overrule(tmp_path / "out", "a", "speckled", reader="AB", titre="640")
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    table = report.partition("<h2>Specimens</h2>")[2].partition("</table>")[0]
    assert "1:640" in table and "Agreeing cells" not in table


def test_plate_map_distinguishes_patterns_with_one_prefix(screen_wells, tmp_path):
    patterns = {"A01": "nucleolar", "A02": "nuclear dots", "A03": "nuclear membrane"}
    screen_wells(dict.fromkeys(patterns, draw_pattern("homogeneous", 65)))
    for well, pattern in patterns.items():
        cc.overrule(tmp_path / "out", well, pattern, reader="AB")
    report = (tmp_path / "out" / "report.html").read_text("utf-8")
    colours, texts = zip(*re.findall(r'<td style="([^"]+)"[^>]*>(\w+)<', report), strict=True)
    assert texts == ("nuc", "ND", "NM") and len(set(colours)) == 3

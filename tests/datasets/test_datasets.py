"""Discovery of images, masks and specimens, and resolution of annotations to cells."""

from pathlib import PureWindowsPath

import numpy as np
import pytest
from builders import (
    QUICK_ANA_RECIPE,
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    save_field,
    save_image,
    write_class_directories,
    write_crop_directories,
    write_table,
)

import napari_cellclass as cc
from napari_cellclass import CellClassError
from napari_cellclass.datasets import file_records
from napari_cellclass.datasets.dataset import SAVED_TABLE, read_dataset
from napari_cellclass.datasets.options import DatasetOptions
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.datasets.saved_header import SAVED_HEADER, SavedHeader
from napari_cellclass.datasets.serialization import StoredImage
from napari_cellclass.io.filesystem import map_to_common_root
from napari_cellclass.training.from_dataset import collect_training_data


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def list_record_values(sources, attribute="name", classes=False, **options):
    return [
        getattr(record.labels if attribute == "mask" else record, attribute)
        for record in read_dataset(sources, DatasetOptions(**options), classes=classes).records
    ]


def list_mask_paths(directory, masks):
    paths = list_record_values(directory / "in", "mask", masks=masks)
    return [path.relative_to(directory).as_posix() for path in paths]


def test_read_dataset_skips_system_files_masks_and_derived_files(tmp_path):
    ignored_files = ["Thumbs.db", "._a.png", "a_cp_masks.png", "a_flows.tif", "B_mask.tif"]
    create_empty_files(tmp_path, "a.png", "b.TIF", "gas_mask.png", *ignored_files)
    images = ["a.png", "b.TIF", "gas_mask.png"]
    assert list_record_values(sorted(tmp_path.iterdir())) == images
    create_empty_files(
        tmp_path, "notes.txt", "masks/a.png", "__MACOSX/a.png", ".git/a.png", "c.png/notes.txt"
    )
    assert list_record_values(tmp_path) == images


def test_read_dataset_reports_cellpose_and_stardist_outputs_as_skipped(tmp_path):
    suffixes = ["_flows_cp_masks.tif", "_dP_cp_masks.tif", "_outlines_cp_masks.png", "_flows_0.tif"]
    suffixes += ["_cp_output_cp_masks.png", "_cp.png", ".stardist.tif", "_seg.npy"]
    skipped_files = [
        *(f"a{suffix}" for suffix in suffixes),
        "flows/a_flows.tif",
        "out/b_cp_masks.png",
    ]
    skipped_files += ["masks/a.png", "slide.vsi"]
    dataset = read_dataset(
        create_empty_files(tmp_path, "a.ome.tif", "plate.zarr/0/a.png", *skipped_files)
    )
    assert [record.name for record in dataset.records] == ["a.ome.tif", "plate.zarr"]
    assert {entry.file for entry in dataset.files if entry.skipped} == set(skipped_files)
    assert (
        list_record_values(tmp_path / "a.ome.tif", "mask", masks=".stardist")[0].name
        == "a.stardist.tif"
    )


@pytest.mark.parametrize("masks", ["_seg", "_seg.npy", "in", None])
def test_read_dataset_rejects_cellpose_pickle(tmp_path, monkeypatch, masks):
    monkeypatch.chdir(create_empty_files(tmp_path, "in/a.png", "in/a_seg.npy"))
    table = write_table(tmp_path / "t.csv", ["image", "mask"], ["in/a.png", "in/a_seg.npy"])
    with pytest.raises(CellClassError, match="--save_png"):
        read_dataset("in" if masks else table, DatasetOptions(masks=masks))


def test_read_dataset_sanitizes_scene_names(tmp_path, monkeypatch):
    monkeypatch.setattr(
        file_records, "list_scene_names", lambda _: ["a-0", "Scene:1", "../x", "Scene/1"]
    )
    stems = ["a#0", "a#Scene_1", "a#x", "a#Scene_1 (2)"]
    assert list_record_values(create_empty_files(tmp_path, "a.czi"), "stem") == stems
    assert list_record_values(tmp_path) == [f"{stem}.czi" for stem in stems]


def test_output_paths_distinguish_windows_drives():
    paths = [
        *map(PureWindowsPath, ["C:/Jo/p/a.png", "c:/jo/q/a.png", "D:/x/a.png", "//nas/x/a.png"])
    ]
    relative_paths = map_to_common_root(paths, [path.parent for path in paths]).values()
    assert [path.as_posix() for path in relative_paths] == [
        "C/p/a.png",
        "C/q/a.png",
        "D/a.png",
        "nas_x/a.png",
    ]


@pytest.mark.parametrize("rule", ["well", r"([A-H]\d+)/", r"[A-H]\d+"])
def test_specimen_rule_distinguishes_same_well_on_two_plates(tmp_path, rule):
    create_empty_files(tmp_path, "p/A01/1.png", "p/A01/2.png", "q/A01/1.png", "q/B01/1.png")
    assert list_record_values(tmp_path, "specimen", specimen_from=rule) == [
        "p/A01",
        "p/A01",
        "q/A01",
        "B01",
    ]


def test_specimen_rule_merges_slide_across_class_directories(tmp_path):
    create_empty_files(tmp_path, "large/s1_a.png", "small/s1_b.png")
    assert list_record_values(tmp_path, "specimen", classes=True, specimen_from=r"s\d") == [
        "s1",
        "s1",
    ]


def test_read_dataset_skips_symlink_cycle(tmp_path):
    create_empty_files(tmp_path, "sub/a.png")
    (tmp_path / "sub" / "up").symlink_to(tmp_path, target_is_directory=True)
    assert list_record_values(tmp_path) == ["sub/a.png"]


def test_read_dataset_assigns_unique_stems_to_equal_names(tmp_path):
    create_empty_files(tmp_path, "p/a.png", "p/a.tif", "p/b.png", "q/b.png")
    stems = ["p/a.png", "p/a.tif", "p/b", "q/b"]
    assert (
        list_record_values(tmp_path, "stem")
        == list_record_values([tmp_path / "p", tmp_path / "q"], "stem")
        == stems
    )
    assert list_record_values([tmp_path, tmp_path / "p" / "b.png"], "stem") == stems


@pytest.mark.parametrize("suffix", ["_seg", "_seg.tif"])
def test_masks_are_matched_by_suffix(tmp_path, suffix):
    create_empty_files(tmp_path, "in/a.png", "in/a_seg.tif", "in/p/a.png", "in/p/a_seg.tif")
    assert list_mask_paths(tmp_path, suffix) == ["in/a_seg.tif", "in/p/a_seg.tif"]


@pytest.mark.parametrize("mask_directory", ["drawn by Jo", "in/drawn by Jo"])
def test_masks_are_matched_in_custom_directory(tmp_path, mask_directory):
    masks = [f"{mask_directory}/{name}" for name in ("a.tif", "b_cp_masks.png", "p/a.png")]
    create_empty_files(tmp_path, "in/a.png", "in/b.png", "in/p/a.png", *masks)
    assert list_mask_paths(tmp_path, tmp_path / mask_directory) == masks


def test_mask_directory_can_equal_image_directory(tmp_path):
    create_empty_files(tmp_path, "in/a.png", "in/a.tif", "in/a_masks.png")
    assert list_mask_paths(tmp_path, tmp_path / "in") == ["in/a_masks.png"] * 2


def test_read_dataset_rejects_mask_shared_across_directories(tmp_path):
    create_empty_files(tmp_path, "in/p/a.png", "in/q/a.png", "m/a.png")
    with pytest.raises(CellClassError, match="both p/a and q/a"):
        list_mask_paths(tmp_path, tmp_path / "m")


@pytest.mark.parametrize(
    ("masks", "message"), [("_typo", "matches no mask files"), ("no/such", "no folder")]
)
def test_read_dataset_rejects_masks_option_without_matches(tmp_path, masks, message):
    with pytest.raises(CellClassError, match=message):
        list_mask_paths(create_empty_files(tmp_path, "in/a.png"), masks)


@pytest.mark.parametrize(
    ("rule", "specimens"),
    [
        (None, ["p/s07_1", "p/s7_1", "q/s7_2"]),
        ("folder", ["p", "p", "q"]),
        (r"s(\d+)", ["07", "p/7", "q/7"]),
        (r"s\d+", ["s07", "p/s7", "q/s7"]),
        (r".*/(s\d+)", ["s07", "s7", "s7"]),
    ],
)
def test_specimen_rule_derives_names_from_paths(tmp_path, rule, specimens):
    create_empty_files(tmp_path, "p/s07_1.png", "p/s7_1.png", "q/s7_2.png")
    assert list_record_values(tmp_path, "specimen", specimen_from=rule) == specimens
    assert read_dataset(tmp_path, DatasetOptions(specimen_from=rule)).specimens_known == (
        rule is not None
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specimen_from": "("}, "not valid"),
        ({"specimen_from": r"\d"}, r"matches nothing in a\.png"),
        ({"pixel_size": 0}, "above 0"),
        ({"classes": True}, "has no class"),
    ],
)
def test_read_dataset_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(CellClassError, match=message):
        list_record_values(create_empty_files(tmp_path, "a.png"), **options)


def measure_annotated_cells(source, recipe=QUICK_RECIPE, **options):
    """Return each annotated cell's class and area, and the joined warnings."""
    data = collect_training_data(
        DatasetRequest.from_sources(source, recipe, classes=True, **options)
    )
    names = [name for training_plane in data.planes for name in training_plane.classes]
    areas = [
        row[columns_batch.names.index("area")]
        for columns_batch in data.features
        for row in columns_batch.values
    ]
    return sorted(zip(names, areas, strict=True)), " ".join(data.warnings)


@pytest.fixture
def areas(tmp_path):
    """Save a field as a.png, and return its cells' areas by label."""
    save_field(tmp_path / "a.png", make_mixed_grid())
    return np.bincount(draw_field(make_mixed_grid())[1].ravel())


def write_annotations(directory, columns, *cells):
    header = ["image", "mask", *columns.split()]
    return write_table(
        directory / "t.csv", header, *(["a.png", "a_masks.tif", *row] for row in cells)
    )


def test_cell_annotations_override_image_class(tmp_path, areas):
    table = write_annotations(
        tmp_path,
        "class label y x",
        ["by label", 3, "", ""],
        ["by point", "", 60.4, 20],
        ["on nothing", "", 0, 0],
        ["rest", "", "", ""],
    )
    cells, warnings = measure_annotated_cells(table)
    remaining_cells = sorted(("rest", area) for area in np.delete(areas, [0, 3, 5]))
    assert cells == [("by label", areas[3]), ("by point", areas[5]), *remaining_cells]
    assert "row 4 was left out: its point lies on no cell" in warnings


def test_annotations_use_majority_vote_and_exclude_ties(tmp_path, areas):
    annotations = [["a", 1, "X"], ["b", 1, "Y"], ["b", 1, "Z"], ["a", 2, "X"], ["b", 2, "Y"]]
    cells, warnings = measure_annotated_cells(
        write_annotations(tmp_path, "class label reader", *annotations)
    )
    assert cells == [("b", areas[1])]
    assert "1 cells on which readers are tied" in warnings


@pytest.mark.parametrize(
    ("columns", "row", "message"),
    [
        ("label", [99], "no label 99"),
        ("y x", [5, 500], "the point lies outside"),
        ("plane", [1], "there is no plane 1"),
    ],
)
def test_invalid_annotation_error_reports_row(tmp_path, areas, columns, row, message):
    with pytest.raises(CellClassError, match=f"row 2: .*{message}"):
        measure_annotated_cells(write_annotations(tmp_path, f"class {columns}", ["a", *row]))


def test_stack_annotation_requires_plane_and_label(tmp_path):
    pixels, labels = map(
        np.stack,
        zip(
            draw_field(make_uniform_grid("large")),
            draw_field(make_uniform_grid("small")),
            strict=True,
        ),
    )
    save_image(tmp_path / "s.tif", pixels)
    save_image(tmp_path / "m.tif", labels)
    header = ["image", "mask", "class", "label", "plane"]
    rows = [["s.tif", "m.tif", "a", 2, 0], ["s.tif", "m.tif", "b", 2, 1]]
    cells, _ = measure_annotated_cells(write_table(tmp_path / "t.csv", header, *rows))
    assert cells == [("a", (labels[0] == 2).sum()), ("b", (labels[1] == 2).sum())]
    with pytest.raises(CellClassError, match="2 planes, so name the plane"):
        measure_annotated_cells(write_table(tmp_path / "t.csv", header[:4], rows[0][:4]))


def test_crop_annotation_selects_cell_by_label(tmp_path, areas):
    assert measure_annotated_cells(
        write_annotations(tmp_path, "class label", ["a", 1]), crops=True
    )[0] == [("a", areas[1])]


def test_crop_annotation_rejects_unknown_label(tmp_path, areas):
    with pytest.raises(CellClassError, match="no label 99"):
        measure_annotated_cells(write_annotations(tmp_path, "class label", ["a", 99]), crops=True)


def test_train_uses_negative_directory_as_cut_off_for_ana_only(tmp_path):
    write_class_directories(tmp_path)
    save_field(tmp_path / "Negative" / "deeper" / "0.png", make_uniform_grid("large"), brightness=8)
    ana = cc.train(tmp_path, QUICK_ANA_RECIPE, masks="_masks")
    assert [(cell_class.name, cell_class.cells) for cell_class in ana.description.classes] == [
        ("large", 32),
        ("small", 32),
    ]
    assert ana.description.cut_off.source == "1 negative training field"
    assert cc.train(tmp_path, QUICK_RECIPE, masks="_masks").classes == (
        "Negative",
        "large",
        "small",
    )


@pytest.mark.parametrize(
    ("size", "crops", "message"), [(100, False, "Add"), (600, True, "Leave out")]
)
def test_train_rejects_image_size_that_contradicts_crops_option(tmp_path, size, crops, message):
    save_image(tmp_path / "a" / "0.png", np.zeros((size, size), np.uint8))
    with pytest.raises(CellClassError, match=f"{message} --crops"):
        cc.train(tmp_path, QUICK_RECIPE, crops=crops)


def test_train_reads_recipe_colours_and_crops_from_saved_header(tmp_path):
    write_crop_directories(tmp_path, 2)
    names = [f"{kind}/0{copy}.png" for kind in ("large", "small") for copy in range(2)]
    write_table(tmp_path / SAVED_TABLE, ["image", "class"], *([name, name[:5]] for name in names))
    colours = {"large": "#111111", "small": "#222222"}
    images = [StoredImage(path=name, name=name, crops=True) for name in names]
    header = SavedHeader(recipe=QUICK_RECIPE, classes=colours, images=images)
    (tmp_path / SAVED_HEADER).write_text(header.model_dump_json())
    model = cc.train(tmp_path)
    assert (model.recipe, model.colours) == (QUICK_RECIPE, colours)


def test_input_spec_ignores_negative_well_and_single_dim_image(tmp_path):
    for name, gains in {"Negative": [2, 1, 1], "large": [0, 2, 0], "small": [0, 200, 0]}.items():
        pixels, labels = draw_field(make_uniform_grid("small" if name == "small" else "large"))
        save_image(
            tmp_path / name / "0.tif", pixels[..., None] * np.uint16(gains) + np.uint16([0, 1, 2])
        )
        save_image(tmp_path / name / "0_masks.tif", labels)
    spec = cc.train(tmp_path, QUICK_ANA_RECIPE, masks="_masks").input_spec
    assert (spec.channels, spec.white) == (("green",), 65535)

"""CZI files: scenes, mosaics, overlap and pyramids."""

import struct

import numpy as np
import pytest
from builders import QUICK_RECIPE, draw_field, make_uniform_grid
from containers import Subblock, write_czi, write_czi_subblocks
from containers.reading import load_pixels
from numpy.testing import assert_array_equal

import napari_cellclass as cc
from napari_cellclass.io.image_reader import list_scene_names, read_metadata, read_pyramid

PIXELS = np.random.default_rng(0).integers(1, 4000, (3, 2, 60, 80), np.uint16)
PLANE = PIXELS[0, 0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.czi"


@pytest.mark.parametrize("tile", [80, 30])
def test_czi_pixels_are_read_per_scene(path, is_lazy, tile):
    write_czi(path, PIXELS[..., None], tile=tile)
    assert_array_equal([load_pixels(path, scene)[0] for scene in list_scene_names(path)], PIXELS)


def test_czi_metadata_has_channel_names_and_spacing(path):
    metadata = read_metadata(write_czi(path, PIXELS[:1, ..., None], ["DAPI", "GFP"], size=0.25))
    assert metadata.channels == ("DAPI", "GFP")
    assert metadata.spacing == pytest.approx({"Z": 2, "Y": 0.25, "X": 0.25})


def test_czi_bgr_is_read_as_rgb(path, is_lazy):
    rgb = (PIXELS[:, 0] >> 4).astype(np.uint8)
    write_czi(path, [[np.dstack(rgb[::-1])]], tile=30)
    assert_array_equal(load_pixels(path), [rgb])


@pytest.mark.parametrize("compress", [False, True])
def test_czi_planes_are_ordered_by_time_then_z(path, is_lazy, compress):
    subblocks = [
        Subblock(PIXELS[t, z], -7, -9, None, (("T", t), ("Z", z))) for t, z in np.ndindex(3, 2)
    ]
    write_czi_subblocks(path, subblocks[::-1], compress=compress)
    assert read_metadata(path).axes == "TZYX"
    assert_array_equal(load_pixels(path), PIXELS.reshape(6, 1, 60, 80))


@pytest.mark.parametrize(
    ("scenes_xml", "expected"),
    [
        ("", ["1", "2"]),
        ("<Scene/><Scene/>", ["a-0", "a-1"]),
        ('<Scene Name="P"/><Scene Name="P"/>', ["P-1", "P-2"]),
        ('<Scene Name="P1"><Shape Name="B2"/></Scene><Scene Name="P2"/>', ["P1-B2", "P2"]),
    ],
)
def test_czi_scene_names_match_saved_studies(path, scenes_xml, expected):
    subblocks = [Subblock(PLANE, 0, 500 * scene, scene) for scene in range(2)]
    assert list_scene_names(write_czi_subblocks(path, subblocks, scenes_xml=scenes_xml)) == expected


def write_overlapping_scenes(path):
    """Write `PLANE` as two scenes that share 20 columns, and a distant third scene."""
    subblocks = [Subblock(PLANE[:, :50]), Subblock(PLANE[:, 30:], 0, 30, 1)]
    return write_czi_subblocks(path, [*subblocks, Subblock(PIXELS[1, 0], 0, 900, 2)])


def test_overlapping_czi_scenes_are_merged(path, is_lazy):
    assert list_scene_names(write_overlapping_scenes(path)) == ["3", "1 merged"]
    assert_array_equal(load_pixels(path, "1 merged"), [[PLANE]])


def test_overlapped_czi_scene_is_readable_by_name(path):
    assert_array_equal(load_pixels(write_overlapping_scenes(path), "2"), [[PLANE[:, 30:]]])


def test_cells_in_overlapping_czi_scenes_are_counted_once(path, tmp_path):
    pixels, _ = draw_field(make_uniform_grid("large"))
    third = pixels.shape[1] // 3
    subblocks = [Subblock(pixels[:, : 2 * third]), Subblock(pixels[:, third:], 0, third, 1)]
    write_czi_subblocks(path, subblocks)
    recipe = QUICK_RECIPE.with_settings(segmenter="otsu")
    cc.run_batch("segment", path, tmp_path / "out", recipe=recipe, workers=1)
    assert len((tmp_path / "out" / "cells.csv").read_text().splitlines()) == 1 + 16


@pytest.mark.parametrize(
    "second",
    [
        Subblock(PIXELS[1, 0], 0, 0, 1),
        Subblock(PIXELS[1, 0, :30], 0, 0, 1),
        Subblock(PIXELS[1, 0], 0, 80, 1),
        Subblock(PIXELS[1, 0], 0, 30, 1, (("C", 1),)),
    ],
    ids=["same position", "same origin", "adjacent", "other channel"],
)
def test_separate_czi_acquisitions_are_not_merged(path, second):
    assert list_scene_names(write_czi_subblocks(path, [Subblock(PLANE), second])) == ["1", "2"]


def write_interlocking_scenes(path):
    """Write a diagonal mosaic of value 1, whose bounding box contains a scene of value 2."""
    tile = np.ones((10, 10), np.uint8)
    subblocks = [Subblock(tile), Subblock(tile, 10, 10), Subblock(2 * tile, 0, 10, 1)]
    return write_czi_subblocks(path, subblocks)


def test_listed_czi_mosaic_excludes_tiles_of_other_scenes(path):
    assert list_scene_names(write_interlocking_scenes(path)) == ["2", "1 only"]
    assert load_pixels(path, "1 only")[0, 0, ::10, ::10].tolist() == [[1, 0], [0, 1]]


def test_stored_name_of_czi_mosaic_includes_tiles_of_other_scenes(path):
    pixels = load_pixels(write_interlocking_scenes(path), "1")
    assert pixels[0, 0, ::10, ::10].tolist() == [[1, 2], [0, 1]]


@pytest.mark.parametrize("factors", [(1, 2, 4), (1, 3, 9)])
def test_czi_pyramid_has_the_stored_levels(path, factors):
    plane = PLANE[:36, :72]
    subblocks = [
        Subblock(plane[::factor, x : x + 36 : factor], 5, x - 3, factor=factor)
        for factor in factors
        for x in (0, 36)
    ]
    levels = read_pyramid(write_czi_subblocks(path, subblocks))
    for level, factor in zip(levels, factors, strict=True):
        assert_array_equal(level, plane[::factor, ::factor])


def test_part_of_multi_file_czi_is_refused(path):
    data = bytearray(write_czi(path, PIXELS[:1, ..., None]).read_bytes())
    struct.pack_into("<i", data, data.rindex(b"DV") + 14, 1)  # the file part of the last entry
    path.write_bytes(data)
    with pytest.raises(cc.CellClassError, match="multi-file"):
        cc.read_image(path)

"""LIF files: axes, channel names and tile scans."""

from itertools import product

import numpy as np
import pytest
from containers import leica, write_lif
from containers.leica import format_tile_scan
from containers.reading import load_pixels
from numpy.testing import assert_array_equal

from napari_cellclass import read_image
from napari_cellclass.io.image_reader import list_scene_names, read_metadata

PIXELS = np.random.default_rng(0).integers(1, 4000, (3, 2, 60, 80), np.uint16)
ORIGINS = [(0, 0), (0, 30), (20, 30), (20, 0)]  # (y, x) of tiles of 40 × 50 pixels
TILES = np.array([PIXELS[..., y : y + 40, x : x + 50] for y, x in ORIGINS])
POSITIONS = [(100 + 0.5 * x, 200 + 0.5 * y) for y, x in ORIGINS]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.lif"


def write_scan(path, positions=POSITIONS, extra_images=(), **flags):
    images = {"scan": TILES[:, 0]} | dict(extra_images)
    attachment = format_tile_scan(positions, **flags)
    return write_lif(path, images, dimension=leica.TILE, attachment=attachment)


def test_lif_pixels_are_read_per_image(path, is_lazy):
    write_lif(path, {"one": PIXELS[:1] + 1, "two": PIXELS})
    assert list_scene_names(path) == ["one", "two"]
    assert_array_equal(load_pixels(path, "two"), PIXELS)


@pytest.mark.parametrize(
    ("dimension", "expected"),
    [(leica.Z, ("Z", 3, 2)), (leica.TIME, ("T", 3, None)), (leica.WAVELENGTH, ("Q", 3, None))],
)
def test_lif_leading_axis_has_name_and_spacing(path, dimension, expected):
    stack = read_image(write_lif(path, {"a": PIXELS}, dimension=dimension))
    assert stack.axes[0] == pytest.approx(expected)


def test_lif_xzy_scan_has_the_z_step_between_rows(path):
    write_lif(path, {"a": PIXELS}, dimension=leica.Y, rows=(leica.Z, 0.8))
    assert read_metadata(path).spacing == pytest.approx({"Z": 2, "Y": 0.8, "X": 0.5})
    assert_array_equal(load_pixels(path), PIXELS)


def test_lif_line_scan_over_time_has_no_pixel_size(path):
    write_lif(path, {"a": PIXELS[:1]}, rows=(leica.TIME, 0.8))
    assert read_metadata(path).spacing is None


def test_lif_bgr_is_read_as_rgb(path, is_lazy):
    rgb = (PIXELS[:, 0] >> 4).astype(np.uint8)
    write_lif(path, {"a": rgb[None, ::-1]}, ["Blue", "Green", "Red"], colour=True)
    assert read_image(path).planes[0].channels == ("red", "green", "blue")
    assert_array_equal(load_pixels(path), [rgb])


def format_confocal_setting(*active_channels):
    detectors = "".join(
        f'<Detector Channel="{channel}" IsActive="{int(channel in active_channels)}"/>'
        for channel in (1, 2, 3, 100)
    )
    bands = "".join(
        f'<MultiBand Channel="{channel}" DyeName="Leica/{dye}"/>'
        for channel, dye in enumerate(["DAPI", "EGFP", "Cy5"], 1)
    )
    return f"<ATLConfocalSettingDefinition>{detectors}{bands}</ATLConfocalSettingDefinition>"


SEQUENTIAL = (
    f"{format_confocal_setting(1, 2)}<LDM_Block_Sequential><LDM_Block_Sequential_List>"
    f"{format_confocal_setting(3)}{format_confocal_setting(1)}"
    "</LDM_Block_Sequential_List></LDM_Block_Sequential>"
)
WIDEFIELD = (
    "<ATLCameraSettingDefinition><WideFieldChannelConfigurator>"
    '<WideFieldChannelInfo UserDefName="Hoechst" FluoCubeName="A"/>'
    '<WideFieldChannelInfo UserDefName="" FluoCubeName="TXR"/>'
    "</WideFieldChannelConfigurator></ATLCameraSettingDefinition>"
)
LAS_AF = "".join(
    f'<FilterSettingRecord Attribute="Stain" Variant="{dye}"/>'
    for dye in ("Leica/DAPI", "None", "Leica/Cy3")
)


@pytest.mark.parametrize(
    ("dyes", "settings", "expected"),
    [
        ((), "", ("Blue", "Green")),
        (("Leica/DAPI", ""), "", ("DAPI", "Green")),
        ((), format_confocal_setting(1, 3), ("DAPI", "Cy5")),
        ((), format_confocal_setting(2, 100), ("EGFP", "Green")),
        ((), SEQUENTIAL, ("Cy5", "DAPI")),
        ((), WIDEFIELD, ("Hoechst", "TXR")),
        ((), LAS_AF, ("DAPI", "Cy3")),
    ],
    ids=["none", "property", "confocal", "transmission", "sequential", "widefield", "LAS AF"],
)
def test_lif_channel_name_is_the_dye_or_else_the_colour_table(path, dyes, settings, expected):
    attachment = f'<Attachment Name="HardwareSetting">{settings}</Attachment>'
    write_lif(path, {"a": PIXELS}, dyes=dyes, attachment=attachment)
    assert read_metadata(path).channels == expected


@pytest.mark.parametrize(("flip_x", "flip_y", "swap_xy"), list(product((0, 1), repeat=3)))
def test_lif_scan_is_stitched_in_any_stage_orientation(path, flip_x, flip_y, swap_xy):
    positions = np.array(POSITIONS) * [-1 if flip_x else 1, -1 if flip_y else 1]
    positions = positions[:, ::-1] if swap_xy else positions
    write_scan(path, positions, flip_x=flip_x, flip_y=flip_y, swap_xy=swap_xy)
    assert list_scene_names(path) == ["scan"]
    assert_array_equal(load_pixels(path), PIXELS[:1])


@pytest.mark.parametrize("dimension", [(leica.TILE, leica.Z), (leica.Z, leica.TILE)])
def test_lif_scan_of_z_stacks_is_stitched(path, is_lazy, dimension):
    tiles = TILES.swapaxes(0, dimension.index(leica.TILE))
    write_lif(path, {"scan": tiles}, dimension=dimension, attachment=format_tile_scan(POSITIONS))
    assert_array_equal(load_pixels(path), PIXELS)


def test_stitched_lif_tile_is_readable_by_its_stored_name(path):
    assert_array_equal(load_pixels(write_scan(path), "scan tile 2"), TILES[1, :1])


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([], ["tile 1", "tile 2", "tile 3", "tile 4"]),
        ([(0, 0)] * 4, ["tile 1", "tile 2", "tile 3", "tile 4"]),
        ([(0, 0), (25, 0), (500, 0), (900, 0)], ["tile 3", "tile 4", "tiles 1-2"]),
        ([(0, 0), (15, 0), (0, 0), (15, 0)], ["tiles 1-2", "tiles 3-4"]),
    ],
    ids=["no positions", "same position", "adjacent or distant", "scanned twice"],
)
def test_lif_tiles_are_grouped_by_stage_position(path, positions, expected):
    assert list_scene_names(write_scan(path, positions)) == [f"scan {name}" for name in expected]


def test_lif_scan_is_not_listed_beside_its_merged_image(path):
    assert list_scene_names(write_scan(path, extra_images={"scan_Merged": PIXELS[:1]})) == [
        "scan_Merged"
    ]

"""ND2 files."""

import numpy as np
import pytest
from containers import write_nd2
from containers.reading import load_pixels
from numpy.testing import assert_array_equal

from napari_cellclass.io.image_reader import list_scene_names, read_metadata

PIXELS = np.random.default_rng(0).integers(1, 4000, (2, 3, 2, 20, 30), np.uint16)


def test_nd2_positions_are_scenes(tmp_path):
    path = write_nd2(tmp_path / "a.nd2", PIXELS, positions=["A1", ""])
    assert list_scene_names(path) == ["A1", "XYPos:1"]
    assert_array_equal(load_pixels(path, "XYPos:1"), PIXELS[1])


def test_nd2_metadata_has_axes_and_channel_names(tmp_path):
    metadata = read_metadata(write_nd2(tmp_path / "a.nd2", PIXELS[:1]))
    assert (metadata.axes, metadata.channels) == ("ZCYX", ("DAPI", "GFP"))


@pytest.mark.parametrize(
    ("calibrated", "pixel_size", "expected"),
    [(True, 1, {"Z": 2, "Y": 1, "X": 1}), (False, 0.5, None)],
)
def test_nd2_spacing_follows_the_calibration_flag(tmp_path, calibrated, pixel_size, expected):
    path = write_nd2(tmp_path / "a.nd2", PIXELS[:1], pixel_size=pixel_size, calibrated=calibrated)
    assert read_metadata(path).spacing == expected


def test_nd2_bgr_is_read_as_rgb(tmp_path):
    rgb = PIXELS[0, :, 0]
    path = write_nd2(tmp_path / "a.nd2", rgb[None, None, ::-1], ["camera"])
    assert_array_equal(load_pixels(path), [rgb])

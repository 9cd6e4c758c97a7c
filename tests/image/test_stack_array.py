"""The result of `read_image` as an array."""

import numpy as np
import PIL.Image
import pytest
from builders import draw_field, make_mixed_grid, save_image

import napari_cellclass as cc

RNG = np.random.default_rng(0)
PIXELS, LABELS = draw_field(make_mixed_grid())


@pytest.mark.parametrize(
    ("axes", "shape"),
    [("YX", (20, 30)), ("YXS", (20, 30, 3)), ("CYX", (5, 20, 30)), ("TZCYX", (2, 3, 2, 20, 30))],
)
def test_asarray_returns_the_stored_pixels(tmp_path, axes, shape):
    pixels = RNG.integers(0, 255, shape, np.uint8)
    image = cc.read_image(
        save_image(tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": axes})
    )
    np.testing.assert_array_equal(np.asarray(image), pixels, strict=True)
    assert (image.shape, image.ndim, image.dtype) == (shape, len(shape), np.uint8)


def test_repr_names_shape_channels_and_pixel_size(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}, "PhysicalSizeX": 0.5}
    path = save_image(tmp_path / "a.ome.tif", np.zeros((2, 20, 30), np.uint16), metadata=metadata)
    image = cc.read_image(path)
    assert (image.channel_names, image.pixel_size) == (("DAPI", "GFP"), 0.5)
    assert repr(image) == "<Image (2, 20, 30) uint16, channels DAPI, GFP, 0.5 µm/pixel>"


@pytest.mark.parametrize("mode", ["I;16", "P"])
def test_measure_preserves_label_ids_from_read_image(tmp_path, mode):
    mask = PIL.Image.fromarray((LABELS * 3).astype(np.uint8 if mode == "P" else np.uint16))
    if mode == "P":
        mask.putpalette([0, 0, 0, *[255, 0, 0] * 255])  # all cells have one colour
    mask.save(tmp_path / "a.png")
    table = cc.measure(PIXELS, cc.read_image(tmp_path / "a.png"), features=["shape"])
    assert table["label"].tolist() == list(range(3, 49, 3))
    assert table["area"].tolist() == np.bincount(LABELS.ravel())[1:].tolist()

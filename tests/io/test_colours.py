"""The conversion of each TIFF colour model to grey or RGB."""

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile

from napari_cellclass import read_image
from napari_cellclass.io.image_reader import (
    convert_layer_colours,
    read_labels,
    read_metadata,
    read_pyramid,
)
from napari_cellclass.layers.conversion import build_stack

# In blocks of 2 × 2, which subsampling leaves as they are.
RGB = np.random.default_rng(0).integers(30, 220, (32, 48, 3), np.uint8).repeat(2, 0).repeat(2, 1)
IMAGE = PIL.Image.fromarray(RGB)
YCBCR = np.array(IMAGE.convert("YCbCr"))

pytestmark = pytest.mark.usefixtures("is_lazy")


def assert_rgb(path, expected=RGB, tolerance=3):
    (plane,) = read_image(path).planes
    assert plane.channels == ("red", "green", "blue")
    assert np.abs(plane.loaded.transpose(1, 2, 0) - expected.astype(int)).max() <= tolerance


def overwrite_tags(path, **values):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in values.items():
            tiff.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("mode", ["YCbCr", "CMYK"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_ycbcr_and_cmyk_are_converted_to_rgb(tmp_path, mode, compression):
    IMAGE.convert(mode).save(tmp_path / "a.tif", compression=compression)
    assert_rgb(tmp_path / "a.tif")


@pytest.mark.parametrize("mode", ["YCbCr", "CMYK", "P"])
def test_layer_from_napari_reader_has_the_colours_of_read_image(model_viewer, tmp_path, mode):
    IMAGE.convert(mode).save(path := tmp_path / "a.tif")
    (plane,) = build_stack(model_viewer.open(path)).planes
    np.testing.assert_array_equal(plane.loaded, read_image(path).planes[0].loaded)


def test_palette_is_converted_to_rgb(tmp_path):
    IMAGE.quantize().save(tmp_path / "a.tif")
    assert_rgb(tmp_path / "a.tif", np.array(IMAGE.quantize().convert("RGB")), 0)


def test_lab_is_converted_to_rgb(tmp_path):
    lab = np.broadcast_to(np.array([[136, 80, 67], [82, 79, -108]]).astype("u1"), (64, 2, 3))
    tifffile.imwrite(tmp_path / "a.tif", lab, photometric="cielab")
    assert read_image(tmp_path / "a.tif").planes[0].loaded[:, 0].argmax(0).tolist() == [0, 2]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_planar_cmyk_is_converted_to_rgb(tmp_path, dtype):
    white = np.iinfo(dtype).max
    inks = np.multiply.outer([0, white // 5, white, white // 5 * 2], np.ones((64, 64))).astype(
        dtype
    )
    tifffile.imwrite(tmp_path / "a.tif", inks, photometric="separated", planarconfig="separate")
    assert_rgb(tmp_path / "a.tif", np.array([0.6, 0.48, 0]) * white, 1)


def test_subsampled_ycbcr_is_converted_to_rgb(tmp_path):
    luma = YCBCR[..., 0].reshape(32, 2, 48, 2).swapaxes(1, 2).reshape(32, 48, 4)
    units = np.dstack([luma, YCBCR[::2, ::2, 1:]]).tobytes()
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, YCBCR, photometric="ycbcr", subsampling=(1, 1), metadata=None)
    end = path.stat().st_size
    path.write_bytes(path.read_bytes() + units)
    overwrite_tags(path, YCbCrSubSampling=(2, 2), StripOffsets=end, StripByteCounts=len(units))
    assert_rgb(path)


@pytest.mark.parametrize(("compression", "stored"), [(33003, YCBCR), (33005, RGB)])
def test_aperio_jpeg_2000_is_converted_to_rgb(tmp_path, compression, stored):
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True, mct=False)
    options = {"shape": RGB.shape, "dtype": "u1", "tile": RGB.shape[:2], "metadata": None}
    options |= {"photometric": "rgb", "description": "Aperio Image Library v12\n|MPP = 0.5"}
    tifffile.imwrite(tmp_path / "a.svs", iter([tile]), compression=compression, **options)
    assert_rgb(tmp_path / "a.svs")


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535)])
def test_miniswhite_is_inverted_for_images_but_not_for_masks(tmp_path, dtype, white):
    stored = RGB[..., 0].astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif").planes[0].loaded, [white - stored])
    np.testing.assert_array_equal(read_labels(tmp_path / "a.tif"), stored)
    np.testing.assert_array_equal(read_pyramid(tmp_path / "a.tif", as_ids=True)[0], stored)


BIOFORMATS = "OME Bio-Formats 7.3.1"
PLANAR_JPEG = {"photometric": "rgb", "planarconfig": "separate", "compression": "jpeg"}
PLANAR_JPEG |= {"compressionargs": {"level": 100}}


def declare_ycbcr(path):
    """Overwrite the photometric tag of each page and level, as Bio-Formats does for JPEG."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            for level in (page, *(page.pages or ())):
                level.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.YCBCR)
    return path


@pytest.mark.parametrize("tile", [None, (32, 32)])
@pytest.mark.parametrize("ome", [True, False])
@pytest.mark.parametrize("software", [BIOFORMATS, "other"])
def test_planar_rgb_jpeg_declared_as_ycbcr_is_not_converted(tmp_path, tile, ome, software):
    options = {"tile": tile, "ome": ome, "software": software, **PLANAR_JPEG}
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(RGB, -1, 0), **options)
    assert_rgb(declare_ycbcr(tmp_path / "a.tif"))


def test_convert_layer_colours_leaves_planar_rgb_jpeg_unchanged(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", np.moveaxis(RGB, -1, 0), **PLANAR_JPEG)
    stored = tifffile.imread(declare_ycbcr(tmp_path / "a.ome.tif"))
    np.testing.assert_array_equal(convert_layer_colours(tmp_path / "a.ome.tif", stored), stored)


def test_planar_ycbcr_jpeg_is_converted_to_rgb(tmp_path):
    subsampling_tag = (530, "H", 2, (1, 1))
    planes = np.moveaxis(YCBCR, -1, 0)
    tifffile.imwrite(tmp_path / "a.tif", planes, extratags=[subsampling_tag], **PLANAR_JPEG)
    assert_rgb(declare_ycbcr(tmp_path / "a.tif"), tolerance=5)


def test_planar_level_of_interleaved_image_has_its_axes(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(RGB, subifds=1, compression="jpeg", software=BIOFORMATS)
        writer.write(np.moveaxis(RGB[::2, ::2], -1, 0), subfiletype=1, **PLANAR_JPEG)
    level = read_pyramid(declare_ycbcr(path))[1]
    np.testing.assert_allclose(level, RGB[::2, ::2].astype(int), atol=3)


def test_jpeg_2000_from_bioformats_is_not_converted(tmp_path):
    options = {"compression": 33003, "photometric": "rgb", "software": BIOFORMATS}
    tile = imagecodecs.jpeg2k_encode(RGB, codecformat="j2k", reversible=True)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, iter([tile]), shape=RGB.shape, dtype="u1", tile=RGB.shape[:2], **options)
    assert_rgb(path)


def test_display_table_from_bioformats_is_not_applied(tmp_path):
    green = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", RGB[..., 0], colormap=green, software=BIOFORMATS)
    assert read_metadata(tmp_path / "a.tif").axes == "YX"

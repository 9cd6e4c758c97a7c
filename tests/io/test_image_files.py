"""Images and masks as microscopes, scanners and other programs save them."""

import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from builders import save_image

from napari_cellclass import CellClassError, read_image
from napari_cellclass.image import stack as stacks
from napari_cellclass.image.masks import as_labels
from napari_cellclass.io import image_reader
from napari_cellclass.io.label_writer import write_labels

RNG = np.random.default_rng(0)
GREY = RNG.integers(0, 256, (20, 30), np.uint8)
COLOUR = RNG.integers(0, 256, (20, 30, 3), np.uint8)
DEEP = RNG.integers(0, 65535, (4, 20, 30), np.uint16)
SMOOTH = (np.add.outer(np.arange(256), np.arange(384))[..., None] * [0.3, 0.2, 0.1]).astype("u1")


def read_only_plane(path):
    (plane,) = read_image(path).planes
    return plane


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif", "A.TIF", "é ü (1).tiff", "a.b.PNG"])
def test_read_image_returns_pixels_of_lossless_formats(tmp_path, name):
    grey = read_only_plane(save_image(tmp_path / "grey" / name, GREY))
    colour = read_only_plane(save_image(tmp_path / "colour" / name, COLOUR))
    assert (grey.channels, colour.channels) == (("grey",), ("red", "green", "blue"))
    np.testing.assert_array_equal(grey.loaded[0], GREY)
    np.testing.assert_array_equal(colour.loaded, COLOUR.transpose(2, 0, 1))
    assert grey.pixel_size is None


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i2", ">f4", "<f8", "<u4", "<f2"])
@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits"])
def test_read_image_reads_any_tiff_dtype_and_compression(tmp_path, dtype, compression):
    path = save_image(
        tmp_path / "a.tif", GREY.astype(dtype), byteorder=dtype[0], compression=compression
    )
    np.testing.assert_array_equal(read_only_plane(path).loaded[0], GREY)


def test_read_image_unpacks_12_bit_tiff(tmp_path):
    pixels = DEEP[0] >> 4
    pairs = pixels.reshape(-1, 2).astype(int)
    packed = b"".join(int(first << 12 | second).to_bytes(3) for first, second in pairs)
    path = save_image(tmp_path / "a.tif", pixels, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.filehandle.seek(tiff.pages.first.dataoffsets[0])
        tiff.filehandle.write(packed)
        tiff.pages.first.tags["BitsPerSample"].overwrite(12)
        tiff.pages.first.tags["StripByteCounts"].overwrite(len(packed))
    np.testing.assert_array_equal(read_only_plane(path).loaded[0], pixels)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_read_image_preserves_16_bit_png(tmp_path, channels):
    stored = np.ascontiguousarray(DEEP[:channels].transpose(1, 2, 0).squeeze())
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored))
    np.testing.assert_array_equal(read_only_plane(tmp_path / "a.png").loaded, DEEP[:channels])


@pytest.mark.parametrize(
    ("name", "options"), [("a.jpg", {"quality": 95}), ("a.tif", {"compression": "jpeg"})]
)
def test_read_image_decodes_jpeg_to_rgb(tmp_path, name, options):
    plane = read_only_plane(save_image(tmp_path / name, SMOOTH, **options))
    assert np.abs(plane.loaded.transpose(1, 2, 0) - SMOOTH.astype(int)).mean() < 2


def test_read_image_converts_cmyk_jpeg_to_rgb(tmp_path):
    PIL.Image.fromarray(SMOOTH).convert("CMYK").save(tmp_path / "a.jpg", quality=95)
    pixels = read_only_plane(tmp_path / "a.jpg").loaded
    assert np.abs(pixels.transpose(1, 2, 0) - SMOOTH.astype(int)).mean() < 2


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif"])
def test_palette_is_applied_to_images_but_not_to_masks(tmp_path, name):
    palette = RNG.integers(0, 256, (256, 3), np.uint8)
    image = PIL.Image.fromarray(GREY)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_only_plane(tmp_path / name).loaded, palette.T[:, GREY])
    np.testing.assert_array_equal(image_reader.read_labels(tmp_path / name), GREY)


def test_read_image_ignores_imagej_display_table(tmp_path):
    tint = np.zeros((3, 256), np.uint16)
    tint[1] = np.arange(256) * 257
    plane = read_only_plane(save_image(tmp_path / "a.tif", GREY, imagej=True, colormap=tint))
    np.testing.assert_array_equal(plane.loaded, GREY[None])


@pytest.mark.parametrize(
    ("name", "alpha"), [("a.png", 255), ("a.png", 128), ("a.png", 0), ("a.tif", 255)]
)
def test_read_image_drops_alpha(tmp_path, name, alpha):
    plane = read_only_plane(
        save_image(tmp_path / name, np.dstack([COLOUR, np.full_like(GREY, alpha)]))
    )
    np.testing.assert_array_equal(plane.loaded, COLOUR.transpose(2, 0, 1))


def test_read_image_drops_alpha_of_grey_png(tmp_path):
    plane = read_only_plane(save_image(tmp_path / "a.png", np.dstack([GREY, GREY[::-1]])))
    np.testing.assert_array_equal(plane.loaded, GREY[None])


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (DEEP, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (DEEP, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (DEEP, {"photometric": "minisblack"}),
        (DEEP, {"photometric": "minisblack", "metadata": None}),
        (DEEP, {"photometric": "rgb", "planarconfig": "separate"}),
        (DEEP.transpose(1, 2, 0), {"photometric": "rgb"}),
    ],
)
def test_read_image_preserves_four_channels(tmp_path, pixels, options):
    np.testing.assert_array_equal(
        read_only_plane(save_image(tmp_path / "a.tif", pixels, **options)).loaded, DEEP
    )


@pytest.mark.parametrize("kind", ["imagej", "ome"])
@pytest.mark.parametrize("axis", "TZ")
def test_declared_axes_override_the_shape_heuristic(tmp_path, kind, axis):
    options = {kind: True, "photometric": "minisblack"}
    stack = read_image(
        save_image(tmp_path / "a.tif", DEEP[:3], metadata={"axes": axis + "YX"}, **options)
    )
    assert stack.shape == (3, 20, 30)
    both = DEEP.reshape(2, 2, 20, 30)
    stack = read_image(
        save_image(tmp_path / "b.tif", both, metadata={"axes": axis + "CYX"}, **options)
    )
    np.testing.assert_array_equal([plane.loaded for plane in stack.planes], both)


def test_labels_shape_identifies_samples_as_planes(tmp_path):
    path = save_image(tmp_path / "a.tif", DEEP[:3], photometric="rgb", planarconfig="separate")
    assert len(read_image(path).planes) == 1
    assert len(read_image(path, (3, 20, 30)).planes) == 3


def test_read_image_returns_ome_and_imagej_channel_names(tmp_path):
    names = ["DAPI", "CD3"]
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    ome = save_image(tmp_path / "a.ome.tif", DEEP[:2], metadata=metadata)
    imagej = save_image(tmp_path / "a.tif", DEEP[:2], imagej=True, metadata={"Labels": names})
    assert read_only_plane(ome).channels == read_only_plane(imagej).channels == ("DAPI", "CD3")


@pytest.mark.parametrize(
    ("name", "options", "size", "source"),
    [
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 0.25}}, 0.25, "OME"),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 650, "PhysicalSizeXUnit": "nm"}}, 0.65, "OME"),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": -1}}, None, ""),
        (
            "a.tif",
            {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}},
            0.25,
            "ImageJ",
        ),
        ("a.tif", {"imagej": True, "resolution": (1, 1), "metadata": {"unit": "pixel"}}, None, ""),
        (
            "a.tif",
            {"resolution": (2e4, 2e4), "resolutionunit": "centimeter"},
            0.5,
            "resolution tag",
        ),
        ("a.tif", {"resolution": (300, 300), "resolutionunit": "inch"}, None, ""),
        ("a.tif", {"resolution": (1e7, 1e7), "resolutionunit": "inch"}, None, ""),
        ("a.png", {"dpi": (50_800, 50_800)}, 0.5, "resolution tag"),
        ("a.png", {"dpi": (300, 300)}, None, ""),
        ("a.jpg", {"dpi": (72, 72)}, None, ""),
    ],
)
def test_read_image_returns_pixel_size_with_its_source(tmp_path, name, options, size, source):
    path = save_image(tmp_path / name, GREY, **options)
    plane = read_only_plane(path)
    assert (
        plane.pixel_size
        == (image_reader.read_metadata(path).spacing or {}).get("X")
        == pytest.approx(size)
    )
    assert source in plane.spacing_source


def save_slide(path):
    """Write the pages of an SVS file: the slide, a thumbnail, a coarser level, the label."""
    head = "Aperio Image Library v12.0.15\r\n"
    options = {"photometric": "rgb", "metadata": None}
    tiled = {"tile": (128, 128), "compression": "jpeg", **options}
    with tifffile.TiffWriter(path) as writer:
        described = f"{head}384x256 (128x128) JPEG/RGB Q=90|AppMag = 20|MPP = 0.4990|User = Jo Doe"
        writer.write(SMOOTH, description=described, **tiled)
        writer.write(SMOOTH[::8, ::8], description=f"{head}384x256 -> 48x32", **options)
        writer.write(SMOOTH[::2, ::2], description=f"{head}384x256 -> 192x128", **tiled)
        writer.write(COLOUR, description=f"{head}label 30x20", subfiletype=1, **options)
    return path


def test_svs_is_read_lazily_with_its_levels(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "MAX_IN_MEMORY_PIXELS", 100**2)
    path = save_slide(tmp_path / "slide.svs")
    plane = read_only_plane(path)
    assert hasattr(plane.pixels, "dask")
    assert (plane.pixel_size, plane.spacing_source) == (0.499, "SVS metadata")
    region = plane.read_box(100, 120, 200, 300).transpose(1, 2, 0)
    assert np.abs(region - SMOOTH[100:200, 120:300].astype(int)).mean() < 2
    assert [level.shape for level in image_reader.read_pyramid(path)] == [
        (256, 384, 3),
        (128, 192, 3),
    ]


def test_appended_tiff_images_are_scenes(tmp_path):
    for pixels in DEEP[:2]:
        save_image(tmp_path / "a.tif", pixels, append=True)
    assert image_reader.list_scene_names(tmp_path / "a.tif") == ["1", "2"]
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.tif", scene="2").planes[0].loaded[0], DEEP[1]
    )
    assert read_image(tmp_path / "a.tif").shape == (2, 20, 30)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.tif"])
@pytest.mark.parametrize("retained_fraction", [0, 0.0001, 0.5])
def test_read_error_names_the_file_without_its_directory(tmp_path, name, retained_fraction):
    path = save_image(tmp_path / name, RNG.integers(0, 256, (200, 300), np.uint8))
    path.write_bytes(path.read_bytes()[: round(retained_fraction * path.stat().st_size)])
    with pytest.raises(CellClassError, match=f"^{name} cannot be read") as caught:
        read_image(path)
    assert tmp_path.name not in str(caught.value)


def test_missing_file_error_distinguishes_masks(tmp_path):
    with pytest.raises(CellClassError, match=r"^a\.png does not exist"):
        read_image(tmp_path / "a.png")
    with pytest.raises(CellClassError, match=r"^The mask a\.png does not exist"):
        image_reader.read_labels(tmp_path / "a.png")


def test_plane_above_the_size_limit_is_refused(tmp_path):
    data = bytearray(save_image(tmp_path / "a.png", GREY).read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with tifffile.TiffFile(save_image(tmp_path / "a.tif", GREY, metadata=None), mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(50_000)
    for name in ("a.png", "a.tif"):
        with pytest.raises(CellClassError, match="169 megapixels"):
            read_image(tmp_path / name)


def test_stack_above_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_cellclass.io.metadata.MAX_STACK_BYTES", DEEP.nbytes - 1)
    with pytest.raises(CellClassError, match="limit for a stack"):
        read_image(save_image(tmp_path / "a.tif", DEEP, photometric="minisblack"))


BLOBS = np.zeros((64, 64), np.uint8)
BLOBS[5:20, 5:20], BLOBS[30:50, 10:25], BLOBS[35:55, 40:60] = 1, 2, 3
ON = (BLOBS > 0).astype(np.uint8)
COLOURED = np.array([[0, 0, 0], [200, 0, 0], [0, 9, 0], [0, 0, 70]], np.uint8)[BLOBS]


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.png", BLOBS.astype(np.uint16) * 1000),
        ("a.png", BLOBS > 0),
        ("a.tif", BLOBS > 0),
        ("a.tif", BLOBS.astype(np.float32)),
        ("a.tif", ON.astype(">u2") * 65535),
        ("a.bmp", ON * 255),
        ("a.jpg", ON * 255),
        ("a.png", np.dstack([ON * 255] * 3)),
        ("a.png", np.dstack([ON * 0, ON * 255, ON * 0])),
        ("a.png", COLOURED),
        ("a.tif", np.dstack([COLOURED, ON * 255])),
    ],
)
def test_read_labels_returns_the_same_cells_for_any_encoding(tmp_path, name, mask):
    labels = as_labels(image_reader.read_labels(save_image(tmp_path / name, mask)))
    np.testing.assert_array_equal(np.unique(labels, return_inverse=True)[1], BLOBS)


@pytest.mark.parametrize(
    ("name", "mask", "cause"),
    [("a.jpg", BLOBS, "JPEG"), ("a.tif", BLOBS / 2, "whole"), ("a.tif", ON - 1.0, "negative")],
)
def test_invalid_label_image_is_refused(tmp_path, name, mask, cause):
    with pytest.raises(CellClassError, match=cause):
        as_labels(image_reader.read_labels(save_image(tmp_path / name, mask)))


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (3, 5, 4), (4, 5, 3), (2, 3, 5, 6)])
@pytest.mark.parametrize("highest", [7, 2**32 + 7])
def test_written_labels_are_read_back(tmp_path, shape, highest):
    labels = RNG.integers(0, highest, shape)
    write_labels(tmp_path / "a.tif", labels)
    np.testing.assert_array_equal(image_reader.read_labels(tmp_path / "a.tif"), labels)
    assert image_reader.is_plugin_label_file(tmp_path / "a.tif")


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_png_metadata_has_the_shape_of_its_pixels(tmp_path, channel_count, dtype):
    stored = np.dstack(DEEP[:channel_count]).squeeze().astype(dtype)
    (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored))
    assert image_reader.read_metadata(path).shape == image_reader.read_pyramid(path)[0].shape

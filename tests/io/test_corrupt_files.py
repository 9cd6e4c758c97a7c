"""Truncated, corrupt and oversized files raise an error that names the file and the cause."""

import re

import numpy as np
import pytest
import tifffile
from builders import save_image
from containers import (
    Subblock,
    write_bif,
    write_czi,
    write_czi_subblocks,
    write_dicom_slide,
    write_lif,
    write_micro_manager,
    write_nd2,
    write_ome_zarr,
    write_scn,
)
from containers.reading import load_pixels

from napari_cellclass import CellClassError, read_image
from napari_cellclass.image import stack as stacks
from napari_cellclass.io.image_reader import IMAGE_SUFFIXES

PLANES = np.random.default_rng(0).integers(1, 4000, (6, 32, 48), np.uint16)
RGB = np.random.default_rng(0).integers(0, 255, (128, 128, 3), np.uint8)
TIMED = {"metadata": {"axes": "TYX"}}
ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"
CAUSES = "cut off|damaged|empty|missing"


def assert_truncation_is_detected(path, expected):
    """Assert that `path` has the pixels `expected`, and that no prefix of it has other pixels.

    A prefix may be readable only if it lacks padding or redundant directories at the end.
    """
    np.testing.assert_array_equal(load_pixels(path), expected)
    data = path.read_bytes()
    for size in np.linspace(0, 0.8 * len(data), 12, dtype=int):
        path.write_bytes(data[:size])
        with pytest.raises(CellClassError, match=f"^{path.name}.*({CAUSES})"):
            read_image(path)
    for size in range(len(data) - 1200, len(data), 97):
        path.write_bytes(data[:size])
        try:
            actual = load_pixels(path)
        except CellClassError as error:
            assert re.match(f"{path.name}.*({CAUSES})", str(error))
        else:
            np.testing.assert_array_equal(actual, expected, f"{size} of {len(data)} bytes")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"truncate": True},
        {"metadata": None},
        {"metadata": None, "compression": "zlib", "bigtiff": True},
        {"imagej": True, **TIMED},
        {"imagej": True, "truncate": True, **TIMED},
        {"ome": True, **TIMED},
        {"tile": (16, 16), "compression": "lzw"},
    ],
)
def test_truncated_tiff_is_refused(tmp_path, is_lazy, options):
    assert_truncation_is_detected(
        save_image(tmp_path / "a.tif", PLANES, **options), PLANES[:, None]
    )


FLUORESCENCE_WRITERS = {
    "a.czi": lambda path: write_czi(path, [PLANES[..., None]]),
    "a.lif": lambda path: write_lif(path, {"a": PLANES[None]}, "abcdef"),
    "a.nd2": lambda path: write_nd2(path, PLANES[None, None], "abcdef"),
    "a_MMStack.tif": lambda path: write_micro_manager(
        path, {(channel, 0, 0, 0): plane for channel, plane in enumerate(PLANES)}, Channels=6
    ),
}
RGB_WRITERS = {
    "a.png": lambda path: save_image(path, RGB),
    "a.bmp": lambda path: save_image(path, RGB),
    "a.scn": lambda path: write_scn(path, RGB),
    "a.bif": lambda path: write_bif(path, RGB),
    "a.dcm": lambda path: write_dicom_slide(path.parent, RGB)[-1],
}


@pytest.mark.parametrize("name", FLUORESCENCE_WRITERS)
def test_truncated_fluorescence_file_is_refused(tmp_path, is_lazy, name):
    assert_truncation_is_detected(FLUORESCENCE_WRITERS[name](tmp_path / name), [PLANES])


@pytest.mark.parametrize("name", RGB_WRITERS)
def test_truncated_rgb_file_is_refused(tmp_path, is_lazy, name):
    assert_truncation_is_detected(RGB_WRITERS[name](tmp_path / name), [np.moveaxis(RGB, -1, 0)])


@pytest.mark.parametrize("suffix", IMAGE_SUFFIXES)
@pytest.mark.parametrize("content", [None, b"", b"GIF89a" * 200], ids=["missing", "empty", "other"])
def test_invalid_file_is_refused_for_every_suffix(tmp_path, suffix, content):
    if content is not None:
        (tmp_path / f"a{suffix}").write_bytes(content)
    cause = "does not exist" if content is None else CAUSES
    with pytest.raises(CellClassError, match=rf"^a\{suffix}.*({cause})"):
        read_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".scn", ".bif", ".dcm", ".czi", ".lif", ".nd2", ".png"])
def test_tiff_under_another_suffix_is_refused(tmp_path, suffix):
    tifffile.imwrite(tmp_path / f"a{suffix}", RGB, tile=(64, 64))
    with pytest.raises(CellClassError, match="another format"):
        read_image(tmp_path / f"a{suffix}")


COMPRESSED_WRITERS = {
    "a.tif": lambda path: save_image(path, RGB, tile=(128, 128), compression="zlib"),
    "a.czi": lambda path: write_czi_subblocks(path, [Subblock(RGB // 16)], compress=True),
    "a.scn": lambda path: write_scn(path, RGB),
    "a.zarr": lambda path: write_ome_zarr(path, RGB // 16, "yxc", chunks=RGB.shape) / "0/c/0/0/0",
}


@pytest.mark.parametrize("name", COMPRESSED_WRITERS)
def test_corrupt_tile_is_reported_when_it_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stacks, "MAX_IN_MEMORY_PIXELS", 20**2)
    path = COMPRESSED_WRITERS[name](tmp_path / name)
    data = bytearray(path.read_bytes())
    data[len(data) // 4 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 4)
    path.write_bytes(data.replace(ZSTD_SIGNATURE, bytes(4)))  # zstd has no checksum by default
    (plane,) = read_image(tmp_path / name).planes
    with pytest.raises(CellClassError, match=f"^{name} .*damaged"):
        plane.read_box(0, 0, 128, 128)


def test_single_plane_with_a_stack_description_is_read(tmp_path):
    description = tifffile.imagej_description((6, 32, 48), axes="TYX")
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0], description=description, metadata=None)
    assert read_image(tmp_path / "a.tif").shape == (32, 48)


@pytest.mark.parametrize(
    ("size", "tile", "cause"),
    [(10**6, 16, "100 gigapixels"), (10**5, 16, "cut off"), (10**5, 10**5, "169 megapixels")],
)
def test_tiled_tiff_with_oversized_header_is_refused(tmp_path, size, tile, cause):
    tifffile.imwrite(tmp_path / "a.tif", PLANES[0], tile=(16, 16), metadata=None)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for name in ("Width", "Length"):
            tiff.pages.first.tags[f"Image{name}"].overwrite(size)
            tiff.pages.first.tags[f"Tile{name}"].overwrite(tile)
    with pytest.raises(CellClassError, match=cause):
        read_image(tmp_path / "a.tif")


def test_tiff_of_empty_tiles_is_refused(tmp_path):
    options = {"shape": (204_800,) * 2, "dtype": "u1", "tile": (4096, 4096), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([b""] * 2500), **options)
    with pytest.raises(CellClassError, match="bytes of pixel data"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("error", [AttributeError, RuntimeError, MemoryError])
def test_internal_error_is_not_reported_as_corruption(tmp_path, monkeypatch, caplog, error):
    def raise_error(*_, **__):
        raise error

    tifffile.imwrite(tmp_path / "a.tif", PLANES)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", raise_error)
    with pytest.raises(MemoryError if error is MemoryError else CellClassError) as caught:
        read_image(tmp_path / "a.tif")
    assert "damaged" not in str(caught.value)
    assert ("in raise_error" in caplog.text) == (error is not MemoryError)

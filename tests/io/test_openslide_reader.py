"""MRXS, DICOM, SCN and BIF slides."""

import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from builders import save_image
from containers import write_bif, write_dicom_slide, write_mrxs, write_scn
from containers.reading import load_pixels
from numpy.testing import assert_allclose, assert_array_equal

from napari_cellclass import CellClassError, read_image
from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.io.image_reader import read_metadata, read_pyramid

RGB = np.random.default_rng(0).integers(0, 255, (128, 256, 3), np.uint8)
WRITERS = {
    "mrxs": lambda directory: write_mrxs(directory / "a.mrxs", RGB, 0.25),
    "dicom": lambda directory: write_dicom_slide(directory, RGB, (0.25, 0.25))[-1],
    "scn": lambda directory: write_scn(directory / "a.scn", RGB, 0.25),
    "bif": lambda directory: write_bif(directory / "a.bif", RGB, 0.25),
}


@pytest.fixture(params=WRITERS)
def slide_path(request, tmp_path):
    return WRITERS[request.param](tmp_path)


def list_image_names(directory):
    return [record.path.name for record in read_dataset(directory, classes=False).records]


def test_slide_is_cropped_to_its_scanned_region(slide_path, is_lazy):
    assert_array_equal(load_pixels(slide_path), [np.moveaxis(RGB, -1, 0)])


def test_slide_has_its_pixel_size(slide_path):
    assert read_metadata(slide_path).spacing == pytest.approx({"Y": 0.25, "X": 0.25})


def test_slide_pyramid_has_the_stored_levels(slide_path):
    _, half = read_pyramid(slide_path)
    assert_array_equal(half[10:50, 30:], RGB[::2, ::2][10:50, 30:])


def test_slide_is_one_image_in_a_directory(slide_path, tmp_path):
    assert list_image_names(tmp_path) == [slide_path.name]


def test_bif_tile_overlap_is_removed(tmp_path):
    pixels = RGB[:120, :176]
    assert_array_equal(read_pyramid(write_bif(tmp_path / "a.bif", pixels, overlap=8))[0], pixels)


def test_unscanned_mrxs_tile_has_the_background_colour(tmp_path):
    path = write_mrxs(tmp_path / "a.mrxs", RGB, omitted_tiles=[(0, 1)])
    assert_array_equal(read_pyramid(path)[0][:64, 64:128], np.full((64, 64, 3), (250, 240, 230)))


def test_mrxs_data_directory_is_not_searched_for_images(tmp_path):
    write_mrxs(tmp_path / "a.mrxs", RGB)
    save_image(tmp_path / "a" / "barcode.png", RGB)
    assert list_image_names(tmp_path) == ["a.mrxs"]


@pytest.mark.parametrize("name", ["Slidedat.ini", "Index.dat", "Data0000.dat"])
def test_missing_mrxs_file_is_named(tmp_path, name):
    path = write_mrxs(tmp_path / "a.mrxs", RGB)
    (tmp_path / "a" / name).unlink()
    with pytest.raises(CellClassError, match=rf"^a\.mrxs .*a/{name}"):
        read_image(path)


@pytest.mark.parametrize("name", ["Slidedat.ini", "Index.dat", "Data0000.dat"])
def test_truncated_mrxs_file_is_reported_without_its_directory(tmp_path, name):
    path = write_mrxs(tmp_path / "a.mrxs", RGB)
    data = (tmp_path / "a" / name).read_bytes()
    (tmp_path / "a" / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(CellClassError, match=r"^a\.mrxs .*damaged") as caught:
        read_image(path)
    assert tmp_path.name not in str(caught.value)


def test_fluorescence_mrxs_is_refused(tmp_path):
    with pytest.raises(CellClassError, match="fluorescence"):
        read_image(write_mrxs(tmp_path / "a.mrxs", RGB, slide_type="FLUORESCENCE"))


def test_fluorescence_scn_is_refused(tmp_path):
    with pytest.raises(CellClassError, match="fluorescence"):
        read_image(write_scn(tmp_path / "a.scn", RGB, illumination="fluorescence"))


def test_any_file_of_a_dicom_slide_gives_the_full_resolution(tmp_path):
    for path in write_dicom_slide(tmp_path, RGB):
        assert_array_equal(read_pyramid(path)[0], RGB)


def test_dicom_directory_has_one_image_per_series(tmp_path):
    write_dicom_slide(tmp_path, RGB, stem="a")
    shutil.copy(write_dicom_slide(tmp_path, RGB, stem="b")[-1], tmp_path / "copy.dcm")
    assert list_image_names(tmp_path) == ["a_scan.dcm", "b_scan.dcm"]


def test_dicom_pixel_spacing_is_rows_then_columns(tmp_path):
    path = write_dicom_slide(tmp_path, RGB, (0.5, 0.25))[-1]
    assert read_metadata(path).spacing == pytest.approx({"Y": 0.5, "X": 0.25})


def test_dicom_slide_without_its_full_resolution_is_refused(tmp_path):
    _, level, full_resolution = write_dicom_slide(tmp_path, RGB)
    full_resolution.unlink()
    with pytest.raises(CellClassError, match="full resolution is missing"):
        read_image(level)


def test_dicom_file_that_is_no_slide_is_refused(tmp_path):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.set_pixel_data(RGB[..., 0], "MONOCHROME2", 8)
    dataset.save_as(tmp_path / "ct.dcm", enforce_file_format=True)
    with pytest.raises(CellClassError, match=r"^ct\.dcm: .*no whole-slide image"):
        read_image(tmp_path / "ct.dcm")


@pytest.mark.parametrize(
    "encoding",
    [{"subsampling": "420"}, {"colorspace": "RGB", "outcolorspace": "RGB", "subsampling": "444"}],
    ids=["YCbCr as from Bio-Formats", "RGB"],
)
def test_dicom_jpeg_declared_as_rgb_has_its_colours(tmp_path, encoding):
    tile = np.full((64, 64, 3), (200, 60, 120), np.uint8)
    path = write_dicom_slide(tmp_path, tile)[-1]
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.jpeg8_encode(tile, **encoding)])
    dataset.save_as(path)
    assert_allclose(read_pyramid(path)[0], tile.astype(int), atol=3)

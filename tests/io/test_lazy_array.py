"""The behaviour that the lazy arrays of all formats share."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
from builders import save_image
from containers import write_czi, write_lif, write_ome_zarr, write_scn
from numpy.testing import assert_array_equal

from napari_cellclass import read_image
from napari_cellclass.image import stack as stacks
from napari_cellclass.io import image_reader, lazy_array
from napari_cellclass.io.image_reader import read_metadata, read_pyramid

RGB = np.random.default_rng(0).integers(0, 255, (128, 192, 3), np.uint8)
BGR = RGB[..., ::-1]
WRITERS = {
    ".tif": lambda path: save_image(path, RGB, tile=(32, 32), compression="zlib"),
    ".czi": lambda path: write_czi(path, [[BGR]], tile=50),
    ".lif": lambda path: write_lif(path, {"a": np.moveaxis(BGR, -1, 0)[None]}, "BGR", colour=True),
    ".zarr": lambda path: write_ome_zarr(path, RGB, "yxc", chunks=(32, 32, 3)),
    ".scn": lambda path: write_scn(path, RGB),
}


@pytest.fixture(params=WRITERS)
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "MAX_IN_MEMORY_PIXELS", 50**2)
    monkeypatch.setattr(lazy_array, "CHUNK_SIZE", 64)
    return WRITERS[request.param](tmp_path / f"a{request.param}")


def test_large_plane_is_lazy(path):
    assert hasattr(read_image(path).planes[0].pixels, "dask")


def test_first_level_has_the_shape_of_the_metadata(path):
    assert read_pyramid(path)[0].shape == read_metadata(path).shape == RGB.shape


def test_pickled_plane_reads_without_the_cache(path):
    data = pickle.dumps(read_image(path).planes[0])
    lazy_array._open_cached_levels.cache_clear()
    assert_array_equal(pickle.loads(data).loaded, np.moveaxis(RGB, -1, 0))


@pytest.mark.parametrize("index", [np.s_[70, 3:150:7], np.s_[::-3, 100:, 1], np.s_[5:5]])
def test_lazy_array_supports_basic_indexing(path, index):
    assert_array_equal(stacks.to_numpy(read_pyramid(path)[0][index]), RGB[index])


def test_concurrent_reads_return_the_requested_regions(path):
    level = read_pyramid(path)[0]
    regions = [np.s_[y : y + 40, x : x + 40] for y in range(0, 90, 22) for x in range(0, 150, 37)]
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(lambda region: stacks.to_numpy(level[region]), regions))
    assert_array_equal(actual, [RGB[region] for region in regions])


def test_file_is_parsed_once_for_many_reads(path, monkeypatch):
    level, reader_type = read_pyramid(path)[0], image_reader._READERS[path.suffix]
    original_init, calls = reader_type.__init__, []

    def record_init(*arguments):
        calls.append(arguments)
        original_init(*arguments)

    monkeypatch.setattr(reader_type, "__init__", record_init)
    for y in range(0, 128, 32):
        stacks.to_numpy(level[y : y + 32])
    assert len(calls) == 1


def test_no_file_handle_stays_open_after_a_read(path):
    level = read_pyramid(path)[0]
    stacks.to_numpy(level)
    assert not [file for file in psutil.Process().open_files() if str(path) in file.path]


def test_lazy_array_reads_a_replaced_file(tmp_path):
    level = read_pyramid(WRITERS[".tif"](tmp_path / "a.tif"))[0]
    stacks.to_numpy(level)
    tifffile.imwrite(tmp_path / "a.tif", BGR)
    assert_array_equal(level, BGR)

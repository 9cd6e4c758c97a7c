"""The series of converted TIFF files that are, and are not, specimens."""

import numpy as np
import pytest
import tifffile
from containers import write_ome_series
from containers.reading import load_pixels
from numpy.testing import assert_array_equal
from scipy import ndimage

from napari_cellclass.image import stack as stacks
from napari_cellclass.io.image_reader import list_scene_names, read_pyramid


def draw_texture(seed, shape=(96, 128, 3)):
    """Return random detail on an illumination gradient that all seeds share."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2, axes=(0, 1))
    gradient = np.linspace(60, 180, shape[1])[:, None]
    return (gradient + 100 * noise).clip(0, 255).astype(np.uint8)


TISSUE, OTHER_TISSUE, PHOTO = draw_texture(0), draw_texture(1), draw_texture(2, (30, 70, 3))
HALF = TISSUE.reshape(48, 2, 64, 2, 3).mean(axis=(1, 3)).astype(np.uint8)
CALIBRATED = {"PhysicalSizeX": 0.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.tif"


NON_SPECIMENS = {
    "described label": (PHOTO, {"Description": "label 70x30", **CALIBRATED}),
    "uncalibrated macro": (PHOTO, {}),
    "macro with a coarse pixel size": (PHOTO, {"PhysicalSizeX": 64}),
    "uncalibrated mask": (PHOTO[..., 0], {"Name": "slide.ndpi #6"}),
    "named mask": (TISSUE[..., 0], {"Name": "Mask", **CALIBRATED}),
    "calibrated level": (HALF, {"PhysicalSizeX": 1}),
    "level with a copied pixel size": (HALF, CALIBRATED),
    "decimated level": (TISSUE[::3, ::3], {"PhysicalSizeX": 1.5}),
}
SPECIMENS = {
    "smaller field": (PHOTO, CALIBRATED),
    "half the size": (OTHER_TISSUE[:48, :64], CALIBRATED),
    "same extent at half the resolution": (OTHER_TISSUE[::2, ::2], {"PhysicalSizeX": 1}),
    "crop of the first": (TISSUE[24:72, 32:96], CALIBRATED),
    "named but uncalibrated": (PHOTO, {"Name": "core B"}),
    "uncalibrated fluorescence": (PHOTO[..., 0].astype(np.uint16), {}),
    "description that starts with label": (PHOTO, {"Description": "Label retention", **CALIBRATED}),
}


@pytest.mark.parametrize("kind", NON_SPECIMENS)
@pytest.mark.parametrize("position", [0, 1])
def test_list_scene_names_omits_non_specimen(path, kind, position):
    series = [(TISSUE, {"Name": "slide", **CALIBRATED})]
    series.insert(position, NON_SPECIMENS[kind])
    assert list_scene_names(write_ome_series(path, series)) == ["slide"]


@pytest.mark.parametrize("kind", SPECIMENS)
def test_list_scene_names_lists_specimen_of_another_size(path, kind):
    assert (
        len(list_scene_names(write_ome_series(path, [(TISSUE, CALIBRATED), SPECIMENS[kind]]))) == 2
    )


def test_list_scene_names_omits_levels_of_a_large_slide(path, monkeypatch):
    monkeypatch.setattr(stacks, "MAX_IN_MEMORY_PIXELS", 80**2)
    series = [(TISSUE[::factor, ::factor], {"PhysicalSizeX": factor / 2}) for factor in (1, 2, 4)]
    assert list_scene_names(write_ome_series(path, series, tile=(16, 16))) == ["Series 1"]


def test_unlisted_series_is_readable_by_its_stored_name(path):
    write_ome_series(path, [(TISSUE, CALIBRATED), (HALF, {"PhysicalSizeX": 1})])
    assert_array_equal(load_pixels(path, "Series 2"), [np.moveaxis(HALF, -1, 0)])


def write_pages(path, pages, **options):
    with tifffile.TiffWriter(path, ome=False) as writer:
        for pixels in pages:
            writer.write(pixels, **{"metadata": None, **options})
    return path


def test_thumbnail_sized_specimen_is_named_after_the_other_scenes(path):
    write_pages(path, [TISSUE, OTHER_TISSUE[:24, :32], PHOTO])
    shapes = {scene: load_pixels(path, scene).shape[-2:] for scene in list_scene_names(path)}
    assert shapes == {"1": (96, 128), "2": (30, 70), "3": (24, 32)}


def test_thumbnail_sized_specimen_is_not_the_default_scene(path):
    write_pages(path, [TISSUE, OTHER_TISSUE[:24, :32]])
    assert_array_equal(load_pixels(path), [np.moveaxis(TISSUE, -1, 0)])


@pytest.mark.parametrize("tile", [None, (16, 16)])
@pytest.mark.parametrize(
    ("second", "scene_count", "level_count"), [(HALF, 1, 2), (OTHER_TISSUE[::2, ::2], 2, 1)]
)
def test_half_size_page_is_a_level_only_if_it_shows_the_same(
    path, tile, second, scene_count, level_count
):
    write_pages(path, [TISSUE, second], tile=tile)
    assert len(list_scene_names(path)) == scene_count
    assert len(read_pyramid(path, scene="1")) == level_count


def test_plain_tiff_from_bioformats_lists_only_the_slide(path):
    description = "ImageJ=\nhyperstack=true\nimages=3\nchannels=3\nslices=1\nframes=1"
    options = {"description": description, "software": "OME Bio-Formats 7.3.1", "metadata": None}
    with tifffile.TiffWriter(path, ome=False) as writer:
        writer.write(TISSUE, resolution=(20_000, 20_000), resolutionunit=3, **options)
        writer.write(PHOTO, **options)
    assert_array_equal(load_pixels(path), [np.moveaxis(TISSUE, -1, 0)])

"""OME-Zarr of each version, plates, and the layout of bioformats2raw."""

import shutil

import numpy as np
import pytest
import zarr
from containers import write_ome_zarr
from containers.ngff import write_zarr_group
from containers.reading import load_pixels
from numpy.testing import assert_array_equal

from napari_cellclass import CellClassError, read_image
from napari_cellclass.io.image_reader import (
    list_scene_names,
    read_labels,
    read_metadata,
    read_pyramid,
)

PIXELS = np.random.default_rng(0).integers(1, 4000, (3, 2, 60, 80), np.uint16)
TCZYX = PIXELS.swapaxes(0, 1)[None]
AXES = [
    {"name": "frame", "type": "time", "unit": "second"},
    {"name": "stain", "type": "channel"},
    *({"name": name, "type": "space", "unit": "nanometer"} for name in ("depth", "row", "column")),
]
SCALE = {"type": "scale", "scale": [1, 1, 2000, 500, 250]}
HALF_SCALE = {"type": "scale", "scale": [1, 1, 0.5, 0.5, 0.5]}
TRANSLATION = {"type": "translation", "translation": [0, 0, 5, 5, 5]}
INTO_PHYSICAL = {"input": {"path": "0"}, "output": {"name": "physical"}}
SYSTEMS = [
    {"name": "physical", "axes": AXES},
    {"name": "array", "axes": [{"name": f"dim_{index}", "type": "array"} for index in range(5)]},
]
SPACING = {"Z": 2, "Y": 0.5, "X": 0.25}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ome.zarr"


def build_multiscale(*transforms, **fields):
    return {"datasets": [{"path": "0", "coordinateTransformations": transforms}], **fields}


MULTISCALES = {
    "0.2": ({"datasets": [{"path": "0"}]}, None),
    "0.3": ({"datasets": [{"path": "0"}], "axes": list("tczyx")}, None),
    "0.4": (build_multiscale(SCALE, TRANSLATION, axes=AXES), SPACING),
    "0.4 shared scale": (
        build_multiscale(HALF_SCALE, axes=AXES, coordinateTransformations=[SCALE]),
        {"Z": 1, "Y": 0.25, "X": 0.125},
    ),
    "0.6": (build_multiscale(SCALE | INTO_PHYSICAL, coordinateSystems=SYSTEMS), SPACING),
    "0.6 sequence": (
        build_multiscale(
            {"type": "sequence", "transformations": [SCALE, TRANSLATION], **INTO_PHYSICAL},
            coordinateSystems=SYSTEMS,
        ),
        SPACING,
    ),
    "0.6 shared scale": (
        build_multiscale(
            {"type": "identity", "output": "array"},
            coordinateSystems=SYSTEMS,
            coordinateTransformations=[SCALE | {"input": "array", "output": "physical"}],
        ),
        SPACING,
    ),
}


@pytest.mark.parametrize("version", MULTISCALES)
def test_zarr_axes_and_spacing_follow_the_specification(path, version):
    multiscale, expected_spacing = MULTISCALES[version]
    metadata = read_metadata(write_zarr_group(path, {"multiscales": [multiscale]}, [TCZYX]))
    assert (metadata.axes, metadata.spacing) == ("CZYX", pytest.approx(expected_spacing))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("axes", ["zcyx", "czyx", "zyxc", "cyxz"])
def test_zarr_pixels_are_read_in_any_axis_order(path, is_lazy, version, axes):
    write_ome_zarr(path, np.einsum(f"zcyx->{axes}", PIXELS), axes, version=version)
    assert_array_equal(load_pixels(path), PIXELS)


def test_zarr_channel_names_are_the_omero_labels(path):
    write_ome_zarr(path, PIXELS[0], "cyx", names=["DAPI", "GFP"])
    assert read_metadata(path).channels == ("DAPI", "GFP")


@pytest.mark.parametrize(
    ("scale", "unit", "expected"),
    [(1, None, None), (0.5, None, 0.5), (1, "micrometer", 1), (5000, "angstrom", 0.5)],
)
def test_zarr_pixel_size_depends_on_the_unit(path, scale, unit, expected):
    write_ome_zarr(path, PIXELS[0, 0], "yx", [scale, scale], unit)
    assert read_image(path).planes[0].pixel_size == expected


def test_zarr_pyramid_has_the_stored_levels(path):
    levels = read_pyramid(write_ome_zarr(path, TCZYX, "tczyx", level_count=3))
    for level, factor in zip(levels, (1, 2, 4), strict=True):
        assert_array_equal(level, TCZYX[0, ..., ::factor, ::factor])


def write_plate(path):
    wells = ["A/2", "A/10", "B/1"]
    write_zarr_group(path, {"plate": {"wells": [{"path": well} for well in wells]}})
    for row in "AB":
        write_zarr_group(path / row, {})
    for well, pixels in zip(wells, PIXELS, strict=True):
        write_zarr_group(path / well, {"well": {"images": [{"path": "0"}]}})
        write_ome_zarr(path / well / "0", pixels, "cyx", version=2)
    return path


def test_zarr_plate_fields_are_scenes(path):
    assert list_scene_names(write_plate(path)) == ["A/2/0", "A/10/0", "B/1/0"]
    assert_array_equal(load_pixels(path, "A/10/0"), PIXELS[1:2])


@pytest.mark.parametrize("missing", ["B/1", "B/1/0"])
def test_missing_member_of_zarr_plate_is_reported(path, missing):
    shutil.rmtree(write_plate(path) / missing)
    assert list_scene_names(path) == ["A/2/0", "A/10/0", missing]
    with pytest.raises(CellClassError, match=f"{missing} is missing"):
        read_image(path, scene=missing)


def write_bioformats2raw(path):
    """Write OME-Zarr 0.2 of a field, its level, a label, a macro and a second field."""
    photo = np.random.default_rng(0).integers(0, 255, (3, 30, 50), np.uint8)
    series = [
        (PIXELS[0], 'PhysicalSizeX="0.5"', ""),
        (PIXELS[0, :, ::2, ::2], 'PhysicalSizeX="1"', ""),
        (photo, 'PhysicalSizeX="9"', "label 50x30"),
        (photo[:, :20], "", ""),
        (PIXELS[1, :, :30, :40], 'PhysicalSizeX="0.5"', ""),
    ]
    write_zarr_group(path, {"bioformats2raw.layout": 3})
    images = ""
    for index, (pixels, size, description) in enumerate(series):
        attributes = {"multiscales": [MULTISCALES["0.2"][0]]}
        write_zarr_group(path / str(index), attributes, [pixels[None, :, None]])
        images += f"<Image><Description>{description}</Description><Pixels {size}/></Image>"
    (path / "OME").mkdir()
    (path / "OME" / "METADATA.ome.xml").write_text(f"<OME>{images}</OME>")
    return path


def test_bioformats2raw_lists_only_specimens(path):
    assert list_scene_names(write_bioformats2raw(path)) == ["0", "4"]


def test_bioformats2raw_spacing_falls_back_to_ome_xml(path):
    assert read_metadata(write_bioformats2raw(path), scene="4").spacing == {"Y": 0.5, "X": 0.5}


def test_zarr_without_multiscales_is_refused(path):
    zarr.create_array(path, data=PIXELS)
    with pytest.raises(CellClassError, match="no OME-Zarr image"):
        read_image(path)


def test_zarr_above_the_size_limit_is_refused(path):
    zarr.open_array(write_ome_zarr(path, PIXELS[0, 0], "yx") / "0").resize((10**6, 10**6))
    with pytest.raises(CellClassError, match="100 gigapixels"):
        read_image(path)


@pytest.mark.parametrize(
    ("missing", "cause"),
    [("0", "array 0 is missing"), ("0/c", "chunks"), ("0/c/1", "chunks"), ("0/c/0/0", "chunks")],
)
def test_missing_zarr_directory_is_reported(path, is_lazy, missing, cause):
    write_ome_zarr(path, PIXELS[0], "cyx", level_count=2, chunks=(1, 40, 40))
    shutil.rmtree(path / missing)
    with pytest.raises(CellClassError, match=rf"^a\.ome\.zarr .*{cause}"):
        load_pixels(path)


def test_zarr_without_any_chunk_is_refused_without_a_pyramid(path):
    shutil.rmtree(write_ome_zarr(path, PIXELS[0], "cyx") / "0/c")
    with pytest.raises(CellClassError, match="chunks"):
        read_image(path)


def test_omitted_blank_zarr_chunks_are_zero(path):
    pixels = PIXELS[0].copy()
    pixels[1] = pixels[0, :40, :40] = 0
    write_ome_zarr(path, pixels, "cyx", level_count=2, chunks=(1, 40, 40))
    assert_array_equal(load_pixels(path), [pixels])


def test_lost_zarr_chunk_is_refused_without_a_pyramid(path, is_lazy):
    (write_ome_zarr(path, PIXELS[0], "cyx", chunks=(1, 40, 40)) / "0/c/1/1/0").unlink()
    with pytest.raises(CellClassError, match="some of its chunks are missing"):
        load_pixels(path)


def test_omitted_blank_zarr_chunks_are_zero_without_a_pyramid(path):
    pixels = PIXELS[0].copy()
    pixels[1] = pixels[0, :45, :45] = 0
    write_ome_zarr(path, pixels, "cyx", chunks=(1, 40, 40))
    assert not (path / "0/c/0/0/0").exists()
    assert_array_equal(load_pixels(path), [pixels])


def test_blank_zarr_mask_is_read(path):
    blank = np.zeros((20, 30), np.uint8)
    assert_array_equal(read_labels(write_ome_zarr(path, blank, "yx")), blank)

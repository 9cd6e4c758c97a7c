"""Pixel sizes and z steps from files and layers."""

import numpy as np
import pytest
from builders import draw_field, make_uniform_grid, save_image
from containers import write_bif, write_czi, write_lif, write_ome_zarr

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.layers.conversion import build_stack

PIXELS, LABELS = draw_field(make_uniform_grid("large"))
AREA = (LABELS == 1).sum()


@pytest.mark.parametrize(
    ("pixel_size", "is_plausible"),
    [(0.02, True), (6.5, True), (352.78, False), (21.17, False), (5e-4, False)],
)
def test_plausible_pixel_sizes_are_the_same_for_every_source(
    model_viewer, tmp_path, pixel_size, is_plausible
):
    per_micron = {
        "resolution": (1 / pixel_size,) * 2,
        "imagej": True,
        "metadata": {"unit": "micron"},
    }
    paths = [
        save_image(tmp_path / "a.ome.tif", PIXELS, metadata={"PhysicalSizeX": pixel_size}),
        save_image(tmp_path / "b.tif", PIXELS, **per_micron),
        save_image(
            tmp_path / "c.tif", PIXELS, resolution=(1e4 / pixel_size,) * 2, resolutionunit=3
        ),
        save_image(
            tmp_path / "d.tif", PIXELS, description=f"Aperio|MPP = {pixel_size:f}", metadata=None
        ),
        save_image(tmp_path / "a.png", PIXELS, dpi=(25_400 / pixel_size,) * 2),
        write_czi(tmp_path / "a.czi", [[PIXELS[..., None]]], size=pixel_size),
        write_lif(tmp_path / "a.lif", {"a": PIXELS[None, None]}, ["Gray"], pixel_size),
        write_ome_zarr(tmp_path / "a.zarr", PIXELS, "yx", [pixel_size, pixel_size]),
    ]
    layer = model_viewer.add_image(PIXELS, scale=(pixel_size, pixel_size), units="um")
    for stack in [*map(cc.read_image, paths), build_stack([layer])]:
        assert stack.planes[0].pixel_size == (
            pytest.approx(pixel_size, 1e-4) if is_plausible else None
        )


def test_imagej_units_are_read_per_axis(tmp_path):
    metadata = {"axes": "ZYX", "unit": "nm", "yunit": "um", "zunit": "mm", "spacing": 0.002}
    path = save_image(
        tmp_path / "a.tif",
        np.stack([PIXELS] * 2),
        imagej=True,
        resolution=(0.004, 2),
        metadata=metadata,
    )
    assert [axis.spacing for axis in cc.read_image(path).axes] == pytest.approx([2, 0.5, 0.25])


@pytest.mark.parametrize(
    ("transform", "area", "unit"),
    [
        ({"units": "um"}, 0.25, "um"),
        ({"units": "mm"}, 0.25, "um"),
        ({"units": "um", "scale": (352.78, 352.78)}, 0.25, "um"),
        ({"units": "um", "affine": np.diag([0.2, 0.4, 1])}, 0.08, "um"),
        (
            {"units": "um", "scale": (2, 2), "affine": [[0, -0.2, 5], [0.2, 0, 9], [0, 0, 1]]},
            0.16,
            "um",
        ),
        ({"units": "nm", "scale": (200, 100), "rotate": 30}, 20_000, "nm"),
        ({"affine": np.diag([3, 3, 1])}, 0.25, "um"),
    ],
)
def test_layer_transform_overrides_the_pixel_size_of_the_file(
    model_viewer, tmp_path, transform, area, unit
):
    path = save_image(tmp_path / "a.ome.tif", PIXELS, metadata={"PhysicalSizeX": 0.5})
    (image,) = model_viewer.open(path, **transform)
    cells = model_viewer.add_labels(LABELS, **transform)
    table = layers.measure(model_viewer, image, cells, features=["shape"])
    assert (table["area"][1], table["unit"][1]) == (pytest.approx(AREA * area), unit)
    assert build_stack([image]).planes[0].pixel_size ** 2 == pytest.approx(
        area / 1e6 ** (unit == "nm")
    )


def test_trailing_channel_axis_has_no_spacing(model_viewer):
    pixels = np.dstack([PIXELS] * 5)
    layer = model_viewer.add_image(pixels, scale=(0.5, 0.25, 1), units=("um", "um", None))
    assert build_stack([layer]).planes[0].spacing == (0.5, 0.25)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [({"unit": "micron"}, 1), ({"unit": "um", "zunit": "nm"}, 0.001), ({"unit": "pixel"}, None)],
)
def test_imagej_z_step_defaults_to_one_unit(tmp_path, metadata, expected):
    options = {"imagej": True, "resolution": (4, 4), "metadata": {"axes": "ZYX", **metadata}}
    assert (
        cc.read_image(save_image(tmp_path / "a.tif", np.stack([PIXELS] * 2), **options)).z_step
        == expected
    )


@pytest.mark.parametrize(
    ("unit", "length"),
    [
        ("Mm", 5e-13), ("km", 5e-10), ("dam", 5e-8), ("dm", 5e-6), ("mm", 5e-4), ("pm", 5e5),
        ("Å", 5000), ("thou", 0.019685), ("li", 2.3622e-4), ("ft", 1.64042e-6), ("pt", 1.41732e-3),
    ],
)  # fmt: skip
def test_ome_length_units_are_converted_to_microns(tmp_path, unit, length):
    metadata = {"PhysicalSizeX": length, "PhysicalSizeXUnit": unit}
    (plane,) = cc.read_image(save_image(tmp_path / "a.ome.tif", PIXELS, metadata=metadata)).planes
    assert plane.pixel_size == pytest.approx(0.5, 1e-4)


@pytest.mark.parametrize("level_count", [1, 2])
def test_philips_tiff_has_the_spacing_of_its_first_level(tmp_path, level_count):
    levels = "".join(
        '<DataObject ObjectType="PixelDataRepresentation"><Attribute Name="DICOM_PIXEL_SPACING">'
        f"&quot;{0.00025 * factor}&quot; &quot;{0.0005 * factor}&quot;</Attribute></DataObject>"
        for factor in (1, 2)[:level_count]
    )
    xml = f'<DataObject ObjectType="DPUfsImport"><Array>{levels}</Array></DataObject>'
    options = {"software": "Philips DP v1.0", "tile": (64, 64), "metadata": None, "append": True}
    for factor in (1, 2)[:level_count]:
        save_image(tmp_path / "a.tiff", PIXELS[::factor, ::factor], description=xml, **options)
    assert cc.read_image(tmp_path / "a.tiff").planes[0].spacing == pytest.approx((0.25, 0.5))


def test_ventana_tiff_has_the_scan_resolution(tmp_path):
    path = write_bif(tmp_path / "a.tif", np.zeros((128, 128, 3), np.uint8), pixel_size=0.465)
    assert cc.read_image(path).planes[0].pixel_size == 0.465

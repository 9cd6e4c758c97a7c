"""Image files as layers, from napari's reader and from `open_image`."""

from pathlib import Path

import dask.array as da
import npe2
import numpy as np
import pandas as pd
import pytest
import tifffile
from builders import QUICK_RECIPE, draw_field, make_mixed_grid, save_image
from containers import write_czi, write_ome_zarr

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.layers import contributions

PIXELS, LABELS = draw_field(make_mixed_grid())
CHANNELS = np.stack([PIXELS, PIXELS[::-1]])
NAMES = ["DAPI 405", "CD3 405"]  # layer titles would lose the word that they share


def write_pyramid(path, pixels, axes, **options):
    with tifffile.TiffWriter(path, ome=True) as writer:
        metadata = {"axes": axes, "PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}
        coarse = pixels[::4, ::4] if axes == "YXS" else pixels[..., ::4, ::4]
        writer.write(pixels, subifds=1, tile=(128, 128), metadata=metadata, **options)
        writer.write(coarse // 2, subfiletype=1, tile=(64, 64), **options)
    return path


@pytest.mark.parametrize(
    ("name", "is_supported"),
    [
        *[(f"a.{suffix}", True) for suffix in ("nd2", "CZI", "lif", "svs", "mrxs", "dcm")],
        *[(f"a.{suffix}", False) for suffix in ("tif", "ome.tiff", "btf", "png", "csv", "zarr")],
        ("cellclass.json", True),
        ("", False),
    ],
)
def test_manifest_registers_reader_only_for_instrument_formats(tmp_path, name, is_supported):
    manager = npe2.PluginManager()
    manager.register(npe2.PluginManifest.from_file(Path(__file__).parents[2] / "napari.yaml"))
    (tmp_path / "a.zarr").mkdir()
    assert any(manager.iter_compatible_readers(tmp_path / name)) == is_supported


def test_dropped_file_opens_one_scaled_layer_per_channel(model_viewer, tmp_path):
    path = write_czi(tmp_path / "a.czi", [CHANNELS[..., None]], NAMES, size=0.5)
    opened_layers = model_viewer.open(path, plugin=None)
    assert [layer.name for layer in opened_layers] == ["a :: DAPI 405", "a :: CD3 405"]
    np.testing.assert_array_equal([layer.data for layer in opened_layers], CHANNELS)
    assert opened_layers[1].scale.tolist() == pytest.approx([0.5, 0.5])
    assert [str(unit) for unit in opened_layers[1].units] == ["micrometer"] * 2


def test_dropped_file_opens_scenes_up_to_the_limit(model_viewer, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(contributions, "_MAX_LAYER_COUNT", 2)
    monkeypatch.setattr(contributions, "show_info", messages.append)
    path = write_czi(tmp_path / "a.czi", [[PIXELS[..., None] + scene] for scene in range(3)])
    second, first = model_viewer.open(path, plugin=None)
    assert (first.visible, second.visible) == (True, False)
    np.testing.assert_array_equal([first.data, second.data], [PIXELS, PIXELS + 1])
    assert "has 3 scenes, and the first 2 are open" in messages[0]


def test_opened_scene_is_measured_as_by_a_batch_run(model_viewer, tmp_path):
    path = write_czi(tmp_path / "a.czi", [CHANNELS[:, ::-1, :, None], CHANNELS[..., None]], NAMES)
    cc.run_batch("measure", path, tmp_path / "out", recipe=QUICK_RECIPE)
    expected = pd.read_csv(tmp_path / "out/cells.csv").query("image == 'a#2.czi'")
    image = layers.open_image(model_viewer, path, scene="2")
    actual = layers.measure(model_viewer, image, layers.segment(model_viewer, image, QUICK_RECIPE))
    columns = ["y", "x", "area", *(f"intensity_mean_{name}" for name in NAMES)]
    np.testing.assert_allclose(actual.dropna(subset="area")[columns], expected[columns], rtol=1e-4)
    assert layers.workspace(model_viewer).study.shown.name == "a#2.czi"


def test_open_image_lists_several_scenes_as_a_study(model_viewer, tmp_path):
    layers.open_image(model_viewer, write_czi(tmp_path / "a.czi", [[PIXELS[..., None]]] * 2))
    study = layers.workspace(model_viewer).study
    assert [image.name for image in study.images] == ["a#1.czi", "a#2.czi"]


def test_open_image_sets_z_scale_of_volume(model_viewer, tmp_path):
    path = write_ome_zarr(tmp_path / "a.zarr", np.stack([PIXELS] * 3), "zyx", [2, 0.5, 0.5])
    (layer,) = layers.open_image(model_viewer, path / "zarr.json")
    assert (layer.axis_labels, layer.scale.tolist()) == (("z", "y", "x"), [2, 0.5, 0.5])


@pytest.mark.parametrize(("axes", "photometric"), [("YXS", "rgb"), ("CYX", "minisblack")])
def test_large_tiff_opens_lazily_with_stored_pyramid_levels(
    model_viewer, tmp_path, small_limits, axes, photometric
):
    channels = np.random.default_rng(0).integers(0, 255, (3, 512, 384), np.uint8)
    pixels = np.moveaxis(channels, 0, -1) if axes == "YXS" else channels
    path = write_pyramid(tmp_path / "a.ome.tif", pixels, axes, photometric=photometric)
    layer = layers.open_image(model_viewer, path)[-1]
    expected = pixels if axes == "YXS" else channels[-1]
    assert layer.multiscale and isinstance(layer.data[0], da.Array)
    np.testing.assert_array_equal(layer.data[0][300:320, :9], expected[300:320, :9])
    np.testing.assert_array_equal(layer.data[1], expected[::4, ::4] // 2)
    assert layer.scale.tolist() == [0.25, 0.25]


def test_add_image_accepts_the_result_of_read_image(model_viewer, tmp_path):
    pixels = np.dstack([PIXELS] * 3)
    layer = model_viewer.add_image(cc.read_image(save_image(tmp_path / "a.png", pixels)))
    assert layer.rgb
    np.testing.assert_array_equal(layer.data, pixels)
    assert layers.segment(model_viewer, layer, QUICK_RECIPE).data.max() == 16

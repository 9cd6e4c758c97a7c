"""One image, written in each format, gives the same cells and the same classes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import pytest
import tifffile
from builders import QUICK_RECIPE, draw_field, make_mixed_grid, save_image, train_quick_model
from containers import write_czi, write_lif, write_nd2, write_ome_set, write_ome_zarr, write_qptiff
from hypothesis import given, settings
from hypothesis import strategies as st

import napari_cellclass as cc
from napari_cellclass.io.image_reader import is_image, list_scene_names

RECIPE = QUICK_RECIPE.with_settings(segmenter="otsu")
NAMES = ["DAPI", "GFP"]
DEPTHS = {"u1": 1, "u2": 257, "f4": 1 / 255}


def _save_ome_tiff(directory, pixels, names, draw):
    axes = "".join(draw(st.permutations("TZC"))) + "YX"
    stored = pixels[None].transpose(["TZCYX".index(axis) for axis in axes])
    options = {"tile": draw(st.sampled_from([None, (64, 64)])), "photometric": "minisblack"}
    if pixels.dtype.kind == "u" and draw(st.booleans()):
        stored, options["photometric"] = ~stored, "miniswhite"
    save_image(
        directory / "a.ome.tif",
        stored,
        metadata={"axes": axes, "Channel": {"Name": names}},
        **options,
    )


def _save_ome_files(directory, pixels, names, draw):
    name = draw(st.sampled_from(["c{c}.ome.tif", "z{z}.ome.tif", "{z}{c}.ome.tif"]))
    planes = [(name.format(z=z, c=c), names[c], z, pixels[z, c]) for z, c in np.ndindex(2, 2)]
    write_ome_set(directory, {"a": draw(st.permutations(planes))})


def _save_imagej(directory, pixels, names, draw):
    metadata = {"axes": "ZCYX", "Labels": [f"well 7 {name}.tif" for name in names] * 2}
    save_image(
        directory / "a.tif",
        pixels,
        imagej=True,
        byteorder=draw(st.sampled_from("<>")),
        metadata=metadata,
    )


def _save_zarr(directory, pixels, names, draw):
    axes = draw(st.sampled_from(["zcyx", "czyx"]))
    write_ome_zarr(
        directory / "a.zarr", pixels.swapaxes(0, axes.index("z")), axes, unit=None, names=names
    )


def _save_czi(directory, pixels, names, draw):
    write_czi(directory / "a.czi", pixels[..., None], names, tile=draw(st.sampled_from([64, 999])))


def _save_nd2(directory, pixels, names, draw):
    write_nd2(directory / "a.nd2", pixels[None], names)


def _save_lif(directory, pixels, names, draw):
    write_lif(
        directory / "a.lif", {"a": pixels}, names, dimension=draw(st.sampled_from([3, 4, 10]))
    )


def _save_qptiff(directory, pixels, names, draw):
    for z, planes in enumerate(pixels):
        write_qptiff(directory / f"{z}.qptiff", list(zip(names, names, planes, strict=True)))


def _save_coloured(directory, pixels, names, draw):
    mode = draw(st.sampled_from(["L", "P", "RGB", "RGBA", "YCbCr", "CMYK"]))
    suffix = "tif" if mode in ("YCbCr", "CMYK") else draw(st.sampled_from(["tif", "png", "bmp"]))
    for z, plane in enumerate(pixels[:, names.index("DAPI")]):
        PIL.Image.fromarray(plane).convert(mode).save(directory / f"{z}.{suffix}")


def _save_scenes(directory, pixels, names, draw):
    with tifffile.TiffWriter(directory / "a.tif", bigtiff=draw(st.booleans())) as writer:
        writer.write(np.zeros((30, 50, 3), np.uint8), subfiletype=1)
        for plane in pixels[:, names.index("DAPI")]:
            writer.write(plane, compression=draw(st.sampled_from([None, "lzw", "zlib"])))


WRITERS = [
    _save_ome_tiff,
    _save_ome_files,
    _save_imagej,
    _save_zarr,
    _save_czi,
    _save_nd2,
    _save_lif,
    _save_qptiff,
    _save_coloured,
    _save_scenes,
]


@pytest.mark.parametrize("write", WRITERS)
@settings(max_examples=4)
@given(st.permutations(NAMES), st.integers(0, 3), st.data())
def test_every_format_gives_the_same_cells_and_classes(write, names, seed, data):
    kinds = [make_mixed_grid(seed), make_mixed_grid(seed + 9)]
    drawn = [draw_field(plane_kinds, seed) for plane_kinds in kinds]
    depths = {_save_coloured: ["u1"], _save_lif: ["u1", "u2"]}.get(write, list(DEPTHS))
    depth = data.draw(st.sampled_from(depths))
    stains = [{"DAPI": pixels, "GFP": np.zeros_like(pixels)} for pixels, _ in drawn]
    pixels = np.array([[channels[name] for name in names] for channels in stains]).astype(depth)
    with TemporaryDirectory() as directory:
        write(Path(directory), pixels * DEPTHS[depth], names, data.draw)
        paths = sorted(filter(is_image, Path(directory).iterdir()))
        images = [
            cc.read_image(path, scene=scene) for path in paths for scene in list_scene_names(path)
        ]
    planes = [plane for image in images for plane in image.planes]
    for plane, (plain, truth), classes in zip(planes, drawn, kinds, strict=True):
        np.testing.assert_array_equal(cc.segment(plane, RECIPE), cc.segment(plain, RECIPE))
        cells = train_quick_model(RECIPE).predict(plane)
        in_truth = truth[cells["y"].astype(int), cells["x"].astype(int)]
        assert sorted(in_truth) == list(range(1, 17))
        assert cells["class"].tolist() == classes.ravel()[in_truth - 1].tolist()

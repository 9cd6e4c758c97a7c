"""`cellclass inspect` and `cellclass --version`."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
from builders import save_image
from containers import write_lif

import napari_cellclass as cc


def parse_fields(output):
    pairs = (line.partition(":") for line in output.splitlines() if line.startswith("  "))
    return {name.strip(): value.strip() for name, _, value in pairs}


def test_version_is_that_of_the_distribution(cellclass):
    assert cc.__version__ == version("napari-cellclass")
    assert cellclass("--version") == f"napari-cellclass {cc.__version__}\n"


def test_inspect_prints_the_classes_and_inputs_of_a_model(cellclass):
    fields = parse_fields(cellclass("inspect m.cellclass"))
    assert fields["Classes"] == "large (32 cells), small (32 cells)"
    assert (fields["Recipe"], fields["Channels"]) == ("quick", "grey")


def test_inspect_prints_the_axes_and_spacing_of_an_image(cellclass):
    metadata = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    metadata |= {"PhysicalSizeX": 0.5, "PhysicalSizeZ": 2}
    save_image("a.ome.tif", np.zeros((5, 2, 20, 30), np.uint16), metadata=metadata)
    assert parse_fields(cellclass("inspect a.ome.tif")) == {
        "Size": "5 z × 20 y × 30 x",
        "Channels": "DAPI, GFP",
        "Type": "uint16",
        "Pixel size": "0.5 µm (OME metadata)",
        "Z step": "2 µm",
    }


def test_inspect_lists_all_scenes(cellclass):
    pixels = np.zeros((1, 2, 20, 30), np.uint8)
    write_lif(Path("a.lif"), {"first": pixels, "second": pixels})
    titles = [line for line in cellclass("inspect a.lif").splitlines() if line[0] != " "]
    assert titles == ["a.lif: 2 scenes", "Scene first", "Scene second"]


def test_inspect_names_a_damaged_file(cellclass):
    Path("a.czi").write_bytes(b"not an image")
    assert cellclass("inspect a.czi", status=2).startswith("Error: a.czi")

"""Writers of OME-Zarr directories."""

import numpy as np
import zarr

_TYPES = {"t": "time", "c": "channel"}


def write_ome_zarr(
    path,
    pixels,
    axes,
    scale=None,
    unit="micrometer",
    names=(),
    version=3,
    level_count=1,
    chunks="auto",
):
    """Write OME-Zarr 0.5, or 0.4 if the Zarr `version` is 2. Levels halve the last two axes."""
    axis_list = [{"name": axis, "type": _TYPES.get(axis, "space")} for axis in axes]
    for axis in axis_list:
        if unit and axis["type"] == "space":
            axis["unit"] = unit
    levels, datasets = [], []
    for index in range(level_count):
        levels.append(pixels[..., :: 2**index, :: 2**index])
        level_scale = np.array(scale or [1] * len(axes), float)
        level_scale[-2:] *= 2**index
        transform = {"type": "scale", "scale": level_scale.tolist()}
        datasets.append({"path": str(index), "coordinateTransformations": [transform]})
    attributes = {"multiscales": [{"axes": axis_list, "datasets": datasets}]}
    if names:
        attributes["omero"] = {"channels": [{"label": name} for name in names]}
    if version == 3:
        attributes = {"ome": {"version": "0.5", **attributes}}
    return write_zarr_group(path, attributes, levels, version, chunks)


def write_zarr_group(path, attributes, arrays=(), version=2, chunks="auto"):
    """Write a group with `attributes`, and `arrays` named by their indices."""
    group = zarr.create_group(path, zarr_format=version, attributes=attributes, overwrite=True)
    for index, pixels in enumerate(arrays):
        group.create_array(str(index), data=np.ascontiguousarray(pixels), chunks=chunks)
    return path

"""A writer of CZI files."""

import struct
from collections import Counter
from typing import NamedTuple

import imagecodecs
import numpy as np

_PIXEL_TYPES = {("uint8", 1): 0, ("uint16", 1): 1, ("float32", 1): 2, ("uint8", 3): 3}
_HEADER_SIZE = 32 + 512
_ZSTD = 5


class Subblock(NamedTuple):
    pixels: np.ndarray  # (y, x), or (y, x, samples) with blue first
    y: int = 0  # at full resolution
    x: int = 0
    scene: int | None = 0
    plane: tuple[tuple[str, int], ...] = (("C", 0),)
    factor: int = 1  # of downsampling


def write_czi(path, scenes, names=None, size=0.5, tile=1000):
    """Write `scenes` of (channels, y, x, samples) far apart, in overlapping columns of `tile`."""
    subblocks = [
        Subblock(pixels[:, x : x + tile + 5], 0, 1000 * scene + x, scene, (("C", channel),))
        for scene, channels in enumerate(scenes)
        for channel, pixels in enumerate(channels)
        for x in range(0, pixels.shape[1], tile)
    ]
    return write_czi_subblocks(path, subblocks, names or (), size)


def write_czi_subblocks(path, subblocks, names=(), pixel_size=0.5, scenes_xml="", compress=False):
    """Write a header, the subblocks, the metadata and the directory, in this order."""
    segments, entries, tile_counts, offset = [], [], Counter(), _HEADER_SIZE
    for subblock in subblocks:
        key = subblock.scene, subblock.plane, subblock.factor
        entries.append(_pack_entry(subblock, tile_counts[key], offset, compress))
        tile_counts[key] += 1
        data = subblock.pixels.tobytes()
        data = imagecodecs.zstd_encode(data) if compress else data
        header = (struct.pack("<iiq", 0, 0, len(data)) + entries[-1]).ljust(256, b"\0")
        segments.append(_pack_segment(b"ZISRAWSUBBLOCK", header + data))
        offset += len(segments[-1])
    channels = "".join(f'<Channel Id="Channel:{i}" Name="{name}"/>' for i, name in enumerate(names))
    channels = f"<Channels>{channels}</Channels>" if names else ""
    distances = "".join(
        f'<Distance Id="{axis}"><Value>{step * 1e-6}</Value></Distance>'
        for axis, step in (("X", pixel_size), ("Y", pixel_size), ("Z", 2))
    )
    xml = (
        "<ImageDocument><Metadata><Information><Image><Dimensions>"
        f"{channels}<S><Scenes>{scenes_xml}</Scenes></S></Dimensions></Image>"
        f"</Information><Scaling><Items>{distances}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = _pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    header = struct.pack("<ii40xiqqiq", 1, 0, 0, offset + len(metadata), offset, 0, 0)
    header = _pack_segment(b"ZISRAWFILE", header.ljust(512, b"\0"))
    directory = _pack_segment(b"ZISRAWDIRECTORY", directory)
    path.write_bytes(b"".join([header, *segments, metadata, directory]))
    return path


def _pack_entry(subblock, tile_index, offset, compress):
    height, width, sample_count = np.atleast_3d(subblock.pixels).shape
    dimensions = [
        ("X", subblock.x, width * subblock.factor, width),
        ("Y", subblock.y, height * subblock.factor, height),
        *((axis, index, 1, 1) for axis, index in subblock.plane),
    ]
    if subblock.scene is not None:
        dimensions.append(("S", subblock.scene, 1, 1))
    if subblock.factor == 1:
        dimensions.append(("M", tile_index, 1, 1))
    pixel_type = _PIXEL_TYPES[subblock.pixels.dtype.name, sample_count]
    compression, pyramid_type = _ZSTD if compress else 0, 0 if subblock.factor == 1 else 2
    entry = struct.pack(
        "<2siqiiB5xi", b"DV", pixel_type, offset, 0, compression, pyramid_type, len(dimensions)
    )
    return entry + b"".join(
        struct.pack("<4siifi", axis.encode(), start, size, 0, stored_size)
        for axis, start, size, stored_size in dimensions
    )


def _pack_segment(name, data):
    padding = bytes(-len(data) % 32)
    return struct.pack("<16sqq", name, len(data) + len(padding), len(data)) + data + padding

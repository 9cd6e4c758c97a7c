"""A writer of LIF files."""

import struct

import numpy as np

Y, Z, TIME, WAVELENGTH, TILE = 2, 3, 4, 5, 10  # Leica's dimension ids


def write_lif(
    path,
    images,
    tables=("Blue", "Green"),
    size=0.5,
    dimension=Z,
    *,
    colour=False,
    rows=(Y, None),
    attachment="",
    dyes=(),
):
    """Write `images`, which maps a name to pixels of (planes..., channels, y, x).

    `dimension` is the id, or the ids, of the leading axes, whose step is 2 µm. `rows` is the id
    and the step of the rows. `tables` are the channels' colour tables. `attachment` is XML.
    """
    elements, blocks = "", []
    for index, (name, pixels) in enumerate(images.items()):
        data = np.ascontiguousarray(np.moveaxis(pixels, -3, -1) if colour else pixels)
        strides = np.moveaxis(data, -1, -3).strides if colour else data.strides
        channels = ""
        for channel, table in enumerate(tables):
            channels += (
                f'<ChannelDescription DataType="0" ChannelTag="{3 - channel if colour else 0}" '
                f'Resolution="{8 * data.itemsize}" NameOfMeasuredQuantity="" Min="0" Max="1" '
                f'Unit="" LUTName="{table}" IsLUTInverted="0" BytesInc="{channel * strides[-3]}" '
                f'BitInc="0"><ChannelProperty><Key>DyeName</Key>'
                f"<Value>{dyes[channel] if dyes else ''}</Value></ChannelProperty>"
                "</ChannelDescription>"
            )
        axes = [(1, -1, size), (rows[0], -2, rows[1] or size)]
        axes += [
            (dimension_id, axis, 2) for axis, dimension_id in enumerate(np.atleast_1d(dimension))
        ]
        dimensions = "".join(
            f'<DimensionDescription DimID="{dimension_id}" NumberOfElements="{pixels.shape[axis]}" '
            f'Origin="0" Length="{(pixels.shape[axis] - 1) * step * 1e-6}" '
            f'Unit="{"s" if dimension_id == TIME else "m"}" BytesInc="{strides[axis]}" BitInc="0"/>'
            for dimension_id, axis, step in axes
            if pixels.shape[axis] > 1
        )
        elements += (
            f'<Element Name="{name}"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
            f"<Dimensions>{dimensions}</Dimensions></ImageDescription>{attachment}</Image></Data>"
            f'<Memory Size="{data.nbytes}" MemoryBlockID="MemBlock_{index}"/></Element>'
        )
        block_id = f"MemBlock_{index}".encode("utf-16-le")
        header = struct.pack("<IIBQBI", 0x70, 0, 0x2A, data.nbytes, 0x2A, len(block_id) // 2)
        blocks += [header, block_id, data.tobytes()]
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Data><Experiment/></Data>'
        f"<Children>{elements}</Children></Element></LMSDataContainerHeader>"
    ).encode("utf-16-le")
    header = struct.pack("<IIBI", 0x70, len(xml) + 5, 0x2A, len(xml) // 2)
    path.write_bytes(b"".join([header, xml, *blocks]))
    return path


def format_tile_scan(positions, flip_x=0, flip_y=0, swap_xy=0):
    """Return the attachment of a tile scan with stage `positions` of (x, y) in µm."""
    tiles = "".join(
        f'<Tile FieldX="{index}" FieldY="0" PosX="{x * 1e-6:.10f}" PosY="{y * 1e-6:.10f}"/>'
        for index, (x, y) in enumerate(positions)
    )
    flags = f'FlipX="{flip_x}" FlipY="{flip_y}" SwapXY="{swap_xy}"'
    return f'<Attachment Name="TileScanInfo" {flags}>{tiles}</Attachment>'

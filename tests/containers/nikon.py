"""A writer of ND2 files of version 3."""

import struct

import numpy as np

_MAP_SIGNATURE = b"ND2 CHUNK MAP SIGNATURE 0000001!"
_FRAME_NAME_SIZE = 4072  # aligns the pixels to 4096 bytes


def write_nd2(
    path,
    pixels,
    names=("DAPI", "GFP"),
    pixel_size=0.5,
    calibrated=True,
    positions=(),
    stage_step=1000.0,
):
    """Write `pixels` of (positions, z, channels, y, x) with a z step of 2 µm.

    Three channels with one name are a colour image. `positions` are the names of the positions,
    which lie `stage_step` µm apart in x.
    """
    position_count, z_count, component_count, height, width = pixels.shape
    frames = np.moveaxis(pixels, 2, -1).reshape(-1, height, width, component_count)
    attributes = {
        "uiWidth": width,
        "uiWidthBytes": frames[0, 0].nbytes,
        "uiHeight": height,
        "uiComp": component_count,
        "uiBpcInMemory": 8 * pixels.itemsize,
        "uiBpcSignificant": 8 * pixels.itemsize,
        "uiSequenceCount": len(frames),
        "eCompression": 2,
    }
    planes = {
        f"a{index}": {
            "sDescription": name,
            "uiCompCount": component_count // len(names),
            "pFluorescentProbe": {"m_sName": name},
        }
        for index, name in enumerate(names)
    }
    image_metadata = {"bCalibrated": calibrated, "dCalibration": float(pixel_size)}
    image_metadata["sPicturePlanes"] = {"uiCount": len(names), "sPlaneNew": planes}
    experiment = {"eType": 4, "uLoopPars": {"uiCount": z_count, "dZStep": 2.0}}
    if position_count > 1:
        points = {
            f"i{index:010}": {"dPosX": stage_step * index, "dPosY": 0.0, "dPosName": name}
            for index, name in enumerate(positions)
        }
        parameters = {"uiCount": position_count, "Points": points}
        experiment = {"eType": 2, "uLoopPars": parameters, "ppNextLevelEx": {"": experiment}}
    chunks = {
        b"ImageAttributesLV!": _pack_variant("SLxImageAttributes", attributes),
        b"ImageMetadataLV!": _pack_variant("SLxExperiment", experiment),
        b"ImageMetadataSeqLV|0!": _pack_variant("SLxPictureMetadata", image_metadata),
    }
    for index, frame in enumerate(frames):
        chunks[b"ImageDataSeq|%d!" % index] = bytes(8) + frame.tobytes()  # after its time stamp
    data = _pack_chunk(b"ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"))
    chunk_map = b""
    for name, content in chunks.items():
        chunk_map += name + struct.pack("<QQ", len(data), len(content))
        is_frame = name.startswith(b"ImageDataSeq")
        data += _pack_chunk(name.ljust(_FRAME_NAME_SIZE, b"\0") if is_frame else name, content)
    chunk_map += _MAP_SIGNATURE + struct.pack("<Q", len(data))
    path.write_bytes(data + _pack_chunk(b"ND2 FILEMAP SIGNATURE NAME 0001!", chunk_map))
    return path


def _pack_chunk(name, content):
    return struct.pack("<IIQ", 0x0ABECEDA, len(name), len(content)) + name + content


def _pack_variant(name, value):
    """Encode a value in Nikon's binary format for metadata."""
    key = bytes([len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    match value:
        case bool():
            return b"\x01" + key + bytes([value])
        case int():
            return b"\x03" + key + struct.pack("<I", value)
        case float():
            return b"\x06" + key + struct.pack("<d", value)
        case str():
            return b"\x08" + key + f"{value}\0".encode("utf-16-le")
    items = b"".join(_pack_variant(*item) for item in value.items())
    header = b"\x0b" + key + struct.pack("<IQ", len(value), 13 + len(key) + len(items))
    return header + items + bytes(8 * len(value))

"""Writers of vendor TIFF files."""

import json
import struct
import uuid

import numpy as np
import tifffile

OME = "http://www.openmicroscopy.org/Schemas/OME/2016-06"


def write_ome_set(directory, images, pixel_size=0.5, root_uuid=True, companion=None):
    """Write `images`, which maps a title to a list of (file name, channel name, z, pixels)."""
    pages, body = {}, ""
    for number, (title, planes) in enumerate(images.items()):
        names = list(dict.fromkeys(name for _, name, _, _ in planes))
        (height, width), dtype = planes[0][3].shape, planes[0][3].dtype.name
        body += (
            f'<Image ID="Image:{number}" Name="{title}"><Pixels ID="Pixels:{number}" '
            f'DimensionOrder="XYCZT" Type="{dtype.replace("32", "")}" SizeX="{width}" '
            f'SizeY="{height}" SizeC="{len(names)}" SizeZ="{len(planes) // len(names)}" SizeT="1" '
            f'PhysicalSizeX="{pixel_size}" PhysicalSizeY="{pixel_size}">'
        )
        body += "".join(f'<Channel Name="{name}" SamplesPerPixel="1"/>' for name in names)
        for file, name, z, pixels in planes:
            file_pages = pages.setdefault(file, [])
            body += (
                f'<TiffData FirstC="{names.index(name)}" FirstZ="{z}" IFD="{len(file_pages)}" '
                f'PlaneCount="1"><UUID FileName="{file}">{_create_urn(file)}</UUID></TiffData>'
            )
            file_pages.append(pixels)
        body += "</Pixels></Image>"
    directory.mkdir(exist_ok=True)
    if companion:
        (directory / companion).write_text(f'<OME xmlns="{OME}">{body}</OME>')
        body = f'<BinaryOnly MetadataFile="{companion}" UUID="{_create_urn(companion)}"/>'
    for file, planes in pages.items():
        attribute = f' UUID="{_create_urn(file)}"' if root_uuid else ""
        xml = f'<?xml version="1.0"?><OME xmlns="{OME}"{attribute}>{body}</OME>'
        with tifffile.TiffWriter(directory / file, ome=False) as writer:
            for number, pixels in enumerate(planes):
                writer.write(pixels, metadata=None, description=None if number else xml)
    return [directory / file for file in pages]


def _create_urn(name):
    return uuid.uuid5(uuid.NAMESPACE_URL, name).urn


def write_micro_manager(path, planes, plane_tags=None, **summary):
    """Write 16-bit planes, by (channel, slice, frame, position), with an index map but no OME."""
    summary = json.dumps({"MicroManagerVersion": "2.0", "Frames": 1, **summary}).encode()
    summary += b" " * (len(summary) % 2)
    plane_json = json.dumps(plane_tags or {"a": 1}).encode()
    plane_json += b" " * (1 - len(plane_json) % 2) + b"\0"
    size = len(plane_json)
    first, data, index = 40 + len(summary), b"", b""
    for number, (coordinates, pixels) in enumerate(planes.items(), 1):
        offset, (height, width) = first + len(data), pixels.shape
        end = offset + 162 + pixels.nbytes  # a directory has 13 entries, and its pixels follow it
        tags = {256: width, 257: height, 258: 16, 259: 1, 262: 1, 273: offset + 162, 274: 1, 277: 1}
        tags |= {278: height, 279: pixels.nbytes, 284: 1, 296: 1}
        data += struct.pack("<H", 13)
        data += b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
        data += struct.pack(
            "<HHIII", 51123, 2, size, end, end + size if number < len(planes) else 0
        )
        data += pixels.astype("<u2").tobytes() + plane_json
        index += struct.pack("<5I", *coordinates, offset)
    offsets = 54773648, first + len(data), 483765892, 0, 99384722, 0, 2355492, len(summary)
    index = struct.pack("<II", 3453623, len(planes)) + index + bytes(200)
    path.write_bytes(b"II*\0" + struct.pack("<9I", first, *offsets) + summary + data + index)
    return path


def write_qptiff(path, channels, pixel_size=0.5):
    """Write (filter, marker, pixels) as Akoya does: then a thumbnail, a level, overview, label."""

    def write_page(pixels, kind, extra_xml="", **options):
        tag = "PerkinElmer-QPI-ImageDescription"
        xml = f'<?xml version="1.0" encoding="utf-16"?><{tag}><ImageType>{kind}</ImageType>'
        options |= {"resolution": (1e4 / pixel_size,) * 2, "resolutionunit": 3, "metadata": None}
        writer.write(
            pixels, description=f"{xml}{extra_xml}</{tag}>", software="PerkinElmer-QPI", **options
        )

    small = np.zeros((20, 24, 3), np.uint8)
    with tifffile.TiffWriter(path) as writer:
        for name, marker, pixels in channels:
            extra_xml = "<Responsivity><Filter><Name>cube</Name></Filter></Responsivity>"
            extra_xml += f"<Name>{name}</Name>"
            if marker:
                extra_xml += f"<Biomarker>{marker}</Biomarker>"
            write_page(pixels, "FullResolution", extra_xml, tile=(64, 64))
        write_page(small, "Thumbnail")
        for _, _, pixels in channels:
            write_page(pixels[::2, ::2], "ReducedResolution", tile=(64, 64), subfiletype=1)
        write_page(small, "Overview")
        write_page(small, "Label")
    return path


def write_ome_series(path, series, **options):
    """Write (pixels, OME attributes) pairs as `bfconvert` does, by default named `Series N`."""
    with tifffile.TiffWriter(path, ome=True) as writer:
        for number, (pixels, attributes) in enumerate(series, 1):
            writer.write(pixels, metadata={"Name": f"Series {number}", **attributes}, **options)
    return path

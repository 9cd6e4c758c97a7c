"""Writers of MRXS, DICOM, SCN and BIF slides from RGB pixels, with two levels and a photo."""

import struct
from itertools import product

import imagecodecs
import numpy as np
import pydicom
import tifffile

TILE_SIZE = 64
PHOTO = np.full((32, 48, 3), 90, np.uint8)
_TILED = {"tile": (TILE_SIZE, TILE_SIZE), "compression": "zlib", "metadata": None}


def write_dicom_slide(directory, pixels, pixel_spacing=(0.5, 0.5), stem="slide"):
    """Write a label, a half-resolution level and the full resolution. Return them in this order."""
    directory.mkdir(exist_ok=True)
    instances = {
        "label": (PHOTO, ["ORIGINAL", "PRIMARY", "LABEL", "NONE"], 100),
        "level1": (pixels[::2, ::2], ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"], 2),
        "scan": (pixels, ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"], 1),
    }
    paths = []
    for name, (image, image_type, factor) in instances.items():
        tile_shape = image.shape[:2] if name == "label" else (TILE_SIZE, TILE_SIZE)
        frames = np.stack([tile for _, _, tile in _iter_tiles(image, tile_shape)])
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
        dataset.set_pixel_data(frames, "RGB", 8, generate_instance_uid=False)
        dataset.SOPInstanceUID = pydicom.uid.generate_uid(entropy_srcs=[stem, name])
        dataset.SeriesInstanceUID = pydicom.uid.generate_uid(entropy_srcs=[stem])
        dataset.ImageType, dataset.DimensionOrganizationType = image_type, "TILED_FULL"
        dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = image.shape[:2]
        measures, shared = pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [f"{factor * step / 1000:.8f}" for step in pixel_spacing]
        shared.PixelMeasuresSequence = [measures]
        dataset.SharedFunctionalGroupsSequence = [shared]
        paths.append(directory / f"{stem}_{name}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_mrxs(path, pixels, pixel_size=0.5, omitted_tiles=(), slide_type="BRIGHTFIELD"):
    """Write `pixels` two tiles from the origin. `omitted_tiles`, by (row, column), are unscanned.

    The background colour is (250, 240, 230).
    """
    directory, slide_id = path.with_suffix(""), "0123456789ABCDEF"
    directory.mkdir()
    path.write_bytes(imagecodecs.jpeg_encode(PHOTO))
    row_count, column_count = (size // TILE_SIZE + 4 for size in pixels.shape[:2])
    settings = (
        f"[GENERAL]\nSLIDE_ID={slide_id}\nSLIDE_TYPE=SLIDE_TYPE_{slide_type}\n"
        f"IMAGENUMBER_X={column_count}\nIMAGENUMBER_Y={row_count}\nOBJECTIVE_MAGNIFICATION=20\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[HIERARCHICAL]\nINDEXFILE=Index.dat\nHIER_COUNT=1\nNONHIER_COUNT=0\n"
        "HIER_0_NAME=Slide zoom level\nHIER_0_COUNT=2\n"
        "HIER_0_VAL_0_SECTION=LEVEL_0\nHIER_0_VAL_1_SECTION=LEVEL_1\n"
    )
    header = f"01.02{slide_id}".encode()
    table_offset = len(header) + 8
    data, pages, page_offsets = b"", b"", []
    for level, factor in enumerate((1, 2)):
        settings += (
            f"[LEVEL_{level}]\nIMAGE_CONCAT_FACTOR={level}\nOVERLAP_X=0\nOVERLAP_Y=0\n"
            f"MICROMETER_PER_PIXEL_X={pixel_size * factor}\nIMAGE_FORMAT=PNG\n"
            f"MICROMETER_PER_PIXEL_Y={pixel_size * factor}\nIMAGE_FILL_COLOR_BGR={0xE6F0FA}\n"
            f"DIGITIZER_WIDTH={TILE_SIZE}\nDIGITIZER_HEIGHT={TILE_SIZE}\n"
        )
        records = []
        for row, column, tile in _iter_tiles(pixels[::factor, ::factor], (TILE_SIZE, TILE_SIZE)):
            if level > 0 or (row, column) not in omitted_tiles:
                encoded = imagecodecs.png_encode(tile)
                tile_index = (row * factor + 2) * column_count + column * factor + 2
                records.append(struct.pack("<4i", tile_index, len(data), len(encoded), 0))
                data += encoded
        # Each level is a linked list of pages, of which the first is empty.
        page_offsets.append(table_offset + 8 + len(pages))
        pages += struct.pack("<4i", 0, page_offsets[-1] + 8, len(records), 0) + b"".join(records)
    index = header + struct.pack("<4i", table_offset, 0, *page_offsets) + pages
    (directory / "Slidedat.ini").write_text(settings)
    (directory / "Index.dat").write_bytes(index)
    (directory / "Data0000.dat").write_bytes(data)
    return path


def write_scn(path, pixels, pixel_size=0.5, illumination="brightfield"):
    """Write a macro of the slide, and `pixels` at (y, x) = (200, 100) in it."""
    nanometres = round(pixel_size * 1000)
    height, width = (size * nanometres for size in pixels.shape[:2])
    slide_size = f'sizeX="{1000 * nanometres}" sizeY="{800 * nanometres}"'
    pages = [PHOTO, pixels, pixels[::2, ::2]]

    def format_image(page_indices, view, source):
        dimensions = "".join(
            f'<dimension sizeX="{pages[i].shape[1]}" sizeY="{pages[i].shape[0]}" ifd="{i}"/>'
            for i in page_indices
        )
        return (
            f"<image><pixels>{dimensions}</pixels><view {view}/><scanSettings><objectiveSettings>"
            "<objective>20</objective></objectiveSettings><illuminationSettings>"
            f"<illuminationSource>{source}</illuminationSource></illuminationSettings>"
            "</scanSettings></image>"
        )

    view = f'sizeX="{width}" sizeY="{height}" '
    view += f'offsetX="{100 * nanometres}" offsetY="{200 * nanometres}"'
    xml = (
        f'<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection {slide_size}>'
        + format_image([0], f'{slide_size} offsetX="0" offsetY="0"', "brightfield")
        + format_image([1, 2], view, illumination)
        + "</collection></scn>"
    )
    resolution = {"resolution": (1e4 / pixel_size,) * 2, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for index, page in enumerate(pages):
            writer.write(page, description=None if index else xml, **resolution, **_TILED)
    return path


def write_bif(path, pixels, pixel_size=0.5, overlap=0):
    """Write `pixels` in tiles that overlap by `overlap` pixels, as Ventana stores them."""
    stride = TILE_SIZE - overlap
    row_count, column_count = ((size - overlap) // stride for size in pixels.shape[:2])
    rows, columns = (
        np.add.outer(stride * np.arange(count), np.arange(TILE_SIZE)).ravel()
        for count in (row_count, column_count)
    )
    stored = pixels[rows][:, columns]
    # Tiles are numbered along a serpentine from the bottom left. Two joints set all offsets.
    joints = "".join(
        f'<TileJointInfo Tile1="1" Tile2="{tile}" Direction="{direction}" Confidence="100" '
        f'OverlapX="{x}" OverlapY="{y}"/>'
        for tile, direction, x, y in (
            (2, "RIGHT", overlap, 0),
            (2 * column_count, "UP", 0, overlap),
        )
    )
    stitching = (
        f'<EncodeInfo><SlideStitchInfo><ImageInfo AOIScanned="1" Width="{TILE_SIZE}" Pos-X="0" '
        f'Pos-Y="0" Height="{TILE_SIZE}" NumRows="{row_count}" NumCols="{column_count}">{joints}'
        '</ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>'
        "</EncodeInfo>"
    )
    pages = [
        (PHOTO, "Label Image", f'<iScan Magnification="20" ScanRes="{pixel_size}"/>'),
        (PHOTO[..., 0], "Thumbnail", None),
        (stored, "level=0 mag=20 quality=95", stitching),
        (stored[::2, ::2], "level=1 mag=10 quality=95", None),
    ]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for page, description, xml in pages:
            tags = [(700, "B", len(xml), xml.encode())] if xml else []
            writer.write(page, description=description, extratags=tags, **_TILED)
    return path


def _iter_tiles(pixels, tile_shape):
    """Yield the row, the column and the pixels of each tile, padded with white."""
    height, width = tile_shape
    padding = (0, -pixels.shape[0] % height), (0, -pixels.shape[1] % width), (0, 0)
    padded = np.pad(pixels, padding, constant_values=255)
    for y, x in product(range(0, pixels.shape[0], height), range(0, pixels.shape[1], width)):
        yield y // height, x // width, padded[y : y + height, x : x + width].copy()

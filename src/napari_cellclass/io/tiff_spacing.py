"""The spacing that the tags and the vendor metadata of a TIFF file declare."""

import re
from collections.abc import Iterator
from typing import Any

import tifffile

from napari_cellclass.io.metadata import convert_to_microns

_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
_XMP_TAG = 700
# The spacing of rows and of columns in mm, of the first level and else of the first image.
_PHILIPS_SPACING = (
    r'Name="DICOM_PIXEL_SPACING"[^>]*>(?:&quot;|")?([\d.eE-]+)(?:&quot;|[" ])+([\d.eE-]+)'
)


def iter_spacings(
    tiff: tifffile.TiffFile, series: Any, *, is_first: bool
) -> Iterator[tuple[dict[str, float | None], str]]:
    """Yield the steps in µm by axis with their source, the most reliable first.

    The metadata of Philips and Ventana slides applies only to the first series.
    """
    page = series.keyframe
    if match := re.search(r"\|\s*MPP\s*=\s*(\d+[.,]?\d*)", page.description):
        yield {"X": convert_to_microns(match[1], "um")}, "SVS metadata"
    if is_first:
        yield from _iter_scanner_spacings(tiff.pages.first)
    imagej = tiff.imagej_metadata or {}
    summary = (tiff.micromanager_metadata or {}).get("Summary", {})
    unit = imagej.get("unit") or _RESOLUTION_UNITS.get(page.resolutionunit)
    # ImageJ omits a spacing of 1 unit.
    has_default_spacing = "unit" in imagej and "Z" in series.axes and not summary
    imagej_spacing = imagej.get("spacing", 1 if has_default_spacing else None)
    z_step = convert_to_microns(summary.get("z-step_um"), "um")
    z_step = z_step or convert_to_microns(imagej_spacing, imagej.get("zunit", unit))
    steps = {"Z": z_step and abs(z_step)}  # negative for a stack from top to bottom
    for axis, axis_unit in (("Y", imagej.get("yunit", unit)), ("X", unit)):
        pixel_count, length = page.tags.valueof(f"{axis}Resolution", (0, 0))
        steps[axis] = convert_to_microns(length / pixel_count, axis_unit) if pixel_count else None
    yield steps, "ImageJ metadata" if imagej else "TIFF resolution tag"
    pixel_size = convert_to_microns(summary.get("PixelSize_um"), "um")
    yield {"Z": steps["Z"], "X": pixel_size}, "Micro-Manager metadata"


def _iter_scanner_spacings(page: Any) -> Iterator[tuple[dict[str, float | None], str]]:
    """Parse the XML directly: tifffile's `mpp` is absent for a slide with one level."""
    if "DPUfsImport" in page.description or page.is_philips:
        xml = page.description.partition('"PixelDataRepresentation"')[2] or page.description
        if match := re.search(_PHILIPS_SPACING, xml):
            y, x = (convert_to_microns(length, "mm") for length in match.groups())
            yield {"Y": y, "X": x}, "Philips metadata"
    if match := re.search(r'<iScan\b[^>]*\bScanRes="(.*?)"', str(page.tags.valueof(_XMP_TAG))):
        yield {"X": convert_to_microns(match[1], "um")}, "Ventana metadata"

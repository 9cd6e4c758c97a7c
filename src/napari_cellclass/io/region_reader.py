"""QuPath's annotations, from GeoJSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import Region, deduplicate_region_names
from napari_cellclass.io.filesystem import PathLike, sanitize_surrogates

REGION_SUFFIXES = (".geojson", ".json")
MAX_REGIONS, _MAX_FILE_BYTES = 2000, 256 << 20
_MAX_COORDINATE = 1e8  # in pixels
_EXPORT_HINT = "In QuPath, select the annotations and choose File > Export objects as GeoJSON."


def read_regions(path: PathLike) -> tuple[Region, ...]:
    """Read the annotations that have an area. Those of an ignored class are cut from the rest."""
    path = Path(path)
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise CellClassError(f"{path.name} is over {_MAX_FILE_BYTES >> 20} MiB. {_EXPORT_HINT}")
        regions = [
            region for region in _iter_regions(json.loads(path.read_bytes())) if region.parts
        ]
    except CellClassError:
        raise
    except OSError as error:
        raise CellClassError(f"The regions {path.name} cannot be read: {error.strerror}.") from None
    except ValueError, TypeError, LookupError, AttributeError, RecursionError, ShapelyError:
        raise CellClassError(f"{path.name} is damaged, or is no GeoJSON. {_EXPORT_HINT}") from None
    if any(region.position for region in regions):  # QuPath omits the position of the first plane
        regions = [replace(region, position=region.position or (0, 0)) for region in regions]
    regions = _subtract_ignored(regions)
    if not regions:
        raise CellClassError(
            f"{path.name} holds no annotation with an area to analyse, only points, lines, "
            f"detections, missing TMA cores or ignored classes such as Ignore*. {_EXPORT_HINT}"
        )
    if len(regions) > MAX_REGIONS:
        raise CellClassError(
            f"{path.name} holds {len(regions):,} regions, and the limit is {MAX_REGIONS:,}. "
            f"Are they cells? {_EXPORT_HINT}"
        )
    return deduplicate_region_names(regions)


def _subtract_ignored(regions: list[Region]) -> list[Region]:
    """Cut the regions of ignored classes out of the others on the same plane."""
    ignored = defaultdict(list)
    for region in filter(_is_ignored, regions):
        ignored[region.position].append(region.geometry)
    holes = {position: shapely.union_all(areas) for position, areas in ignored.items()}
    remaining = (
        region.with_geometry(region.geometry - holes[region.position])
        if region.position in holes
        else region
        for region in regions
        if not _is_ignored(region)
    )
    return [region for region in remaining if region.parts]


def _is_ignored(region: Region) -> bool:
    """QuPath ignores each class whose name ends in an asterisk, except Region*."""
    return region.classification.endswith("*") and region.classification.casefold() != "region*"


def _iter_regions(content: Any) -> Iterator[Region]:
    """Yield the regions of `content`: a feature collection, a list or a single feature."""
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        properties = feature.get("properties") or {}
        # Before version 0.3, the object type was stored in the id.
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        kind = str(kind).casefold().removeprefix("path").removesuffix("object")
        geometry = feature.get("geometry", feature)
        if not geometry or kind in ("detection", "cell", "tile"):
            continue
        with np.errstate(invalid="ignore"):
            area = shape(geometry)
        if not (np.abs(shapely.get_coordinates(area)) < _MAX_COORDINATE).all():
            raise ValueError(f"a coordinate is not within ±{_MAX_COORDINATE:g} pixels")
        classification, plane = properties.get("classification"), geometry.get("plane")
        # A missing TMA core also excludes the annotations inside it.
        class_name = "Ignore*" if properties.get("isMissing") else _parse_class_name(classification)
        region = Region.from_geometry(_normalise_text(properties.get("name")), area, class_name)
        position = (int(plane.get("z", 0)), int(plane.get("t", 0))) if plane else None
        yield replace(region, colour=_parse_colour(classification), position=position)


def _parse_colour(classification: Any) -> str:
    """Return a class's colour as #rrggbb, or "" if it has none."""
    match classification:
        case {"color": [int(red), int(green), int(blue)]}:
            return "#" + bytes(value & 0xFF for value in (red, green, blue)).hex()
        case {"colorRGB": int(packed)}:  # before QuPath 0.4
            return f"#{packed & 0xFFFFFF:06x}"
    return ""


def _parse_class_name(classification: Any) -> str:
    if not isinstance(classification, dict):
        return _normalise_text(classification)
    return _normalise_text(classification.get("name") or ": ".join(classification.get("names", ())))


def _normalise_text(value: object) -> str:
    return "" if value is None else " ".join(sanitize_surrogates(str(value)).split())

"""Named regions of an image, in QuPath's coordinates: x and y from the first pixel's corner."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import shapely
from pydantic import Field

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.image.stack import Stack, get_z_and_time

Ring = tuple[tuple[float, float], ...]
_DECIMALS = 2


FOLLICLE_CLASS, NON_FOLLICLE_CLASS = "Follicle", "Not a follicle"
_FOLLICLE_PATTERN = re.compile(r"\bfolli(cle|kel)", re.I)
_NEGATION_PATTERN = re.compile(r"\b(no[nt]?|inter|peri|extra|between|outside)\b", re.I)


@dataclass(frozen=True)
class Region:
    """A named polygonal area. A cell belongs to each region that contains its centroid."""

    name: str
    parts: tuple[tuple[Ring, ...], ...]  # each a shell, then its holes
    classification: str = ""
    colour: str = ""  # of its class in QuPath, as #rrggbb
    position: tuple[int, int] | None = None  # QuPath's z and t; None means every plane
    # The planes at `position` in one image. Set by `locate_regions`.
    plane_indices: Annotated[tuple[int, ...] | None, Field(exclude=True)] = field(
        default=None, compare=False
    )

    @classmethod
    def from_geometry(cls, name: str, geometry: Any, classification: str = "") -> Self:
        """Create a region from a shapely `geometry`, repairing self-intersections."""
        valid_geometry = shapely.make_valid(geometry, method="structure", keep_collapsed=False)
        polygons = shapely.get_parts(shapely.get_parts(valid_geometry))
        rings = (shapely.get_rings(polygon) for polygon in polygons if polygon.area)
        return cls(
            name,
            tuple(tuple(map(_to_ring, polygon_rings)) for polygon_rings in rings),
            classification,
        )

    @classmethod
    def from_contours(cls, name: str, contours: Iterable[Any]) -> Self:
        """Create a region from `contours` of (y, x) pixel indices. A nested contour is a hole."""
        area = shapely.Polygon()
        for vertices in contours:
            polygon = shapely.Polygon(np.asarray(vertices, float)[:, ::-1] + 0.5)
            area ^= shapely.make_valid(polygon, method="structure", keep_collapsed=False)
        return cls.from_geometry(name, area)

    def with_geometry(self, geometry: Any) -> Self:
        return replace(self, parts=self.from_geometry(self.name, geometry).parts)

    @property
    def contours(self) -> list[Array]:
        """The rings as (y, x) pixel indices: the inverse of `from_contours`."""
        return [np.array(ring[:-1])[:, ::-1] - 0.5 for part in self.parts for ring in part]

    @cached_property
    def geometry(self) -> Any:
        # No shapely.prepare: its index is built lazily, which is not thread-safe.
        multipolygon = shapely.MultiPolygon([(shell, holes) for shell, *holes in self.parts])
        # Rounding can make edges touch.
        return multipolygon if multipolygon.is_valid else multipolygon.buffer(0)

    @cached_property
    def box(self) -> Box:
        left, top, right, bottom = self.geometry.bounds
        return Box(int(np.floor(top)), int(np.floor(left)), int(bottom) + 1, int(right) + 1)

    def is_on_planes(self, planes: Any) -> Mask:
        """Return whether the region applies to each of the plane indices `planes`."""
        if self.plane_indices is None:
            return np.ones(np.shape(planes), bool)
        return np.isin(planes, self.plane_indices)

    def contains_on_planes(self, y: Array, x: Array, planes: Any = 0) -> Mask:
        """Return a mask of the points that are inside the geometry and on one of its planes."""
        return self.contains_points(y, x) & self.is_on_planes(planes)

    def contains_points(self, y: Array, x: Array) -> Mask:
        """Return a mask of the points inside. A point on a shared edge is in only one region."""
        inside = np.asarray(self.box.contains_points(y + 0.5, x + 0.5))
        if inside.any():
            prepared_geometry = shapely.from_wkb(self.geometry.wkb)
            shapely.prepare(prepared_geometry)
            inside[inside] = shapely.contains_xy(
                prepared_geometry, x[inside] + 0.500_001, y[inside] + 0.500_002
            )
        return inside

    def compute_area_in(self, box: Box) -> float:
        """Return the area of the intersection with `box`, in pixels."""
        if not self.box.intersects_box(box):
            return 0.0
        return float(shapely.intersection(self.geometry, _to_polygon(box)).area)

    def clip_to_box(self, box: Box) -> Self:
        return self.with_geometry(self.geometry & _to_polygon(box))

    @property
    def is_follicle(self) -> bool:
        """Whether its class or name is the word follicle, and neither negates that."""
        if self.classification == FOLLICLE_CLASS:
            return True
        text = f"{self.name} {self.classification}".replace("_", " ")
        return bool(_FOLLICLE_PATTERN.search(text)) and not _NEGATION_PATTERN.search(text)

    @property
    def mentions_follicles(self) -> bool:
        return bool(re.search("folli[ck]", f"{self.name} {self.classification}", re.I))


def select_follicles(regions: Sequence[Region]) -> list[Region]:
    """Return the follicles or, if none is marked, all regions but such as `interfollicular`."""
    follicles = [region for region in regions if region.is_follicle]
    return follicles or [region for region in regions if not region.mentions_follicles]


def locate_regions(regions: tuple[Region, ...], stack: Stack) -> tuple[Region, ...]:
    """Return `regions` with the `plane_indices` that their positions mean in `stack`.

    A 3-D cell is one object, so each plane of a volume takes the regions of the nearest plane
    that has any.
    """
    if all(region.position is None for region in regions):
        return regions
    index_by_position = {
        get_z_and_time(stack.leading_axes, index): index for index in range(len(stack.planes))
    }
    for region in regions:
        if region.position is not None and region.position not in index_by_position:
            z, time = region.position
            last_z, last_time = max(index_by_position)
            raise CellClassError(
                f"The region '{region.name}' is at z={z}, t={time}, but the image ends at "
                f"z={last_z}, t={last_time}. Check that it was drawn on this image, or state what "
                "the planes are with --stack z or --stack time."
            )
    covered_planes = {
        index_by_position[region.position]: list[int]() for region in regions if region.position
    }
    for volume in stack.volumes.tolist():
        if annotated := [index for index in volume if index in covered_planes]:
            for index in volume:
                nearest = np.abs(np.subtract(annotated, index)).argmin()
                covered_planes[annotated[nearest]].append(index)
    return tuple(
        replace(region, plane_indices=tuple(covered_planes[index_by_position[region.position]]))
        if region.position
        else region
        for region in regions
    )


def is_in_regions(regions: Sequence[Region], y: Array, x: Array, planes: Any = 0) -> Mask:
    """Return a mask of the points in any of `regions`; all True if `regions` is empty."""
    inside = np.full(np.shape(y), not regions)
    for region in regions:
        inside |= region.contains_on_planes(y, x, planes)
    return inside


def get_region_names(regions: Sequence[Region], y: Array, x: Array, planes: Any = 0) -> Array:
    """Return the name of the smallest region that contains each point, or "" for none."""
    names = np.full(len(y), "", object)
    for region in sorted(regions, key=lambda region: region.geometry.area)[::-1]:
        names[region.contains_on_planes(y, x, planes)] = region.name
    return names


def filter_intersecting_boxes(regions: Sequence[Region], boxes: Sequence[Box]) -> list[Box]:
    """Return the `boxes` that may contain a centroid in `regions`; all if there is no region."""
    if not regions or not boxes:
        return list(boxes)
    top, left, bottom, right = np.transpose(boxes) + 0.5
    tree = shapely.STRtree(shapely.box(left, top, right, bottom))
    _, box_indices = tree.query(
        [shapely.from_wkb(region.geometry.wkb) for region in regions], "intersects"
    )
    return [boxes[index] for index in np.unique(box_indices).tolist()]


def contains_regions(analysed: Sequence[Region], requested: Sequence[Region]) -> bool:
    """Return whether `analysed` covers `requested`. An empty sequence means the full image."""
    if not analysed or not requested:
        return not analysed
    for position in {region.position for region in requested}:
        areas = [region.geometry for region in analysed if region.position in (None, position)]
        union = shapely.union_all(areas).buffer(10**-_DECIMALS)
        if not all(
            union.covers(region.geometry) for region in requested if region.position == position
        ):
            return False
    return True


def deduplicate_region_names(
    regions: Sequence[Region], default_stem: str = "region"
) -> tuple[Region, ...]:
    """Make names unique with a numeric suffix. An unnamed region is named after its class."""
    used_names = {region.name.casefold() for region in regions}
    regions_by_name: dict[str, Region] = {}
    last_suffixes: dict[str, int] = {}
    for region in regions:
        name = region.name
        stem = region.name or region.classification or default_stem
        while not name or name.casefold() in (
            regions_by_name if name == region.name else used_names
        ):
            suffix = last_suffixes.get(stem, 1 if region.name else 0) + 1
            last_suffixes[stem] = suffix
            name = f"{stem} ({suffix})" if region.name else f"{stem} {suffix}"
        used_names.add(name.casefold())
        regions_by_name[name.casefold()] = (
            region if name == region.name else replace(region, name=name)
        )
    return tuple(regions_by_name.values())


def _to_ring(ring: Any) -> Ring:
    return tuple(map(tuple, shapely.get_coordinates(ring).round(_DECIMALS).tolist()))


def _to_polygon(box: Box) -> Any:
    return shapely.box(box.left, box.top, box.right, box.bottom)

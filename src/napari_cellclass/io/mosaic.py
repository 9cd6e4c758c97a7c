"""Images that are composed of tiles at arbitrary, possibly overlapping, positions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass.io.lazy_array import Slices

_STAGE_REPEATABILITY = 0.01  # as a fraction of the tile size

type StageBox = tuple[float, float, float, float]  # top, left, bottom and right in µm


@dataclass(frozen=True)
class Mosaic:
    """Tiles in one array. A later tile covers an earlier one, and gaps are 0."""

    starts: Int64  # (tile, axis)
    stops: Int64
    dtype: np.dtype[Any]
    read_tile: Callable[[int], Array]  # masked elements are transparent

    def read_region(self, region: Slices) -> Array:
        start, stop = np.array([(item.start, item.stop) for item in region]).T
        pixels = np.zeros(stop - start, self.dtype)
        intersects = ((self.starts < stop) & (self.stops > start)).all(axis=1)
        for index in np.flatnonzero(intersects).tolist():
            origin = self.starts[index]
            low, high = np.maximum(origin, start), np.minimum(self.stops[index], stop)
            tile = self.read_tile(index)[_create_slices(low - origin, high - origin)]
            target = pixels[_create_slices(low - start, high - start)]
            np.copyto(target, tile, where=~np.ma.getmask(tile))
        return pixels


def group_overlapping(
    footprints: Sequence[Array], layouts: Sequence[Hashable], max_gap: int | None = None
) -> list[list[int]]:
    """Group the images that are parts of one mosaic.

    Parameters
    ----------
    footprints
        The tiles of each image, as rows of (top, left, bottom, right) in pixels or µm.
    layouts
        The planes and channels of each image. Images are grouped only if these are equal.
    max_gap
        Also group images whose tiles are at most this many pixels apart.

    Returns
    -------
    list of list of int
        Indices into `footprints`. Images at the same position are repeated acquisitions, or have
        no stage position, and are in different groups.
    """
    if len(footprints) == 1:
        return [[0]]
    import shapely
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.spatial import KDTree

    boxes = np.concatenate(footprints)
    owners = np.repeat(np.arange(len(footprints)), [len(tiles) for tiles in footprints])
    origins = KDTree([tiles[:, :2].min(axis=0) for tiles in footprints])
    tolerance = _STAGE_REPEATABILITY * (boxes[:, 2:] - boxes[:, :2]).min()
    repetitions = defaultdict[int, int](int)
    for first_index, second_index in origins.query_pairs(tolerance):
        if layouts[first_index] == layouts[second_index]:
            repetitions[second_index] += 1

    margin = -0.25 if max_gap is None else max_gap / 2
    polygons = shapely.box(*(boxes[:, :2] - margin).T, *(boxes[:, 2:] + margin).T)
    groups = DisjointSet(range(len(footprints)))
    for first, second in owners[shapely.STRtree(polygons).query(polygons)].T.tolist():
        if (layouts[first], repetitions[first]) == (layouts[second], repetitions[second]):
            groups.merge(first, second)
    return sorted(sorted(group) for group in groups.subsets())


def compute_stage_box(
    centre: tuple[float, float], size: tuple[float, float], camera_matrix: Sequence[float]
) -> StageBox:
    """Return the stage area of a field of `size`, less a margin for the stage's repeatability.

    `centre` and `size` are (y, x) in µm. `camera_matrix` maps image to stage axes, by rows.
    """
    is_rotated = abs(camera_matrix[1]) > abs(camera_matrix[0])
    height, width = np.multiply(size[::-1] if is_rotated else size, 1 - _STAGE_REPEATABILITY) / 2
    return centre[0] - height, centre[1] - width, centre[0] + height, centre[1] + width


def _create_slices(start: Int64, stop: Int64) -> Slices:
    return tuple(map(slice, start.tolist(), stop.tolist(), strict=True))

"""Partitions follicles into squares for a reader's search, in a random order."""

import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region

SQUARE_SIZE_UM = 82.0  # a square of this edge length contains about 100 follicle nuclei
_SAMPLES_PER_EDGE = 16
_MAX_SAMPLES = 1_000_000


class AuditSquare(NamedTuple):
    """The intersection of `follicle` and `box`."""

    follicle: Region
    box: Box
    area_fraction: float  # fraction of the follicle's area
    sort_key: float  # squares are shown in ascending order of this key

    def contains_points(self, y: Array, x: Array) -> Mask:
        return np.asarray(
            self.box.contains_points(y + 0.5, x + 0.5) & self.follicle.contains_on_planes(y, x)
        )


def partition_follicle(follicle: Region, square_size: float) -> list[AuditSquare]:
    """Partition `follicle` into boxes of about `square_size` pixels that cover equal areas of it.

    Equal areas avoid slivers. The sort keys are a random permutation, evenly spaced in [0, 1), so
    each of several follicles is sampled in proportion to its area wherever the reader stops.
    """
    bbox = follicle.box
    area = follicle.geometry.area
    stride = max(1, int(square_size / _SAMPLES_PER_EDGE), int(np.sqrt(bbox.area / _MAX_SAMPLES)))
    grid = np.mgrid[bbox.top : bbox.bottom : stride, bbox.left : bbox.right : stride].reshape(2, -1)
    ys, xs = grid[:, follicle.contains_on_planes(*grid)]
    square_count = max(1, min(round(area / square_size**2), len(ys)))
    row_count = int(np.clip(round((bbox.bottom - bbox.top) / square_size), 1, square_count))
    # Square count above each row.
    row_offsets = np.arange(row_count + 1) * square_count // row_count
    boxes = []
    for (top, bottom), column_count in zip(
        pairwise(_compute_edges(ys, row_offsets / square_count, bbox.top, bbox.bottom)),
        np.diff(row_offsets),
        strict=True,
    ):
        row_xs = xs[(top <= ys) & (ys < bottom)]
        edges = _compute_edges(row_xs, np.linspace(0, 1, column_count + 1), bbox.left, bbox.right)
        boxes += [Box(top, left, bottom, right) for left, right in pairwise(edges)]
    area_fractions = {
        box: fraction for box in boxes if (fraction := follicle.compute_area_in(box) / area)
    }
    rng = np.random.default_rng(zlib.crc32(repr(follicle.parts).encode()))
    sort_keys = (rng.permutation(len(area_fractions)) + rng.random()) / len(area_fractions)
    return [
        AuditSquare(follicle, *item, sort_key)
        for item, sort_key in zip(area_fractions.items(), sort_keys, strict=True)
    ]


def _compute_edges(
    coordinates: Array, quantiles: Sequence[float] | Array, first: int, last: int
) -> list[int]:
    inner_edges = np.quantile(coordinates if len(coordinates) else [first], quantiles[1:-1])
    return [first, *inner_edges.round().astype(int).tolist(), last]

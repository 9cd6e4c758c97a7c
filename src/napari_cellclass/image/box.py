"""An axis-aligned, half-open rectangle of pixels."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple


class Box(NamedTuple):
    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box]) -> Box:
        """Return the smallest box that contains all of `boxes`."""
        tops, lefts, bottoms, rights = zip(*boxes, strict=True)
        return cls(min(tops), min(lefts), max(bottoms), max(rights))

    @classmethod
    def from_pixel(cls, y: int, x: int) -> Box:
        return cls(y, x, y + 1, x + 1)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def area(self) -> int:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    def intersects_box(self, other: Box) -> bool:
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, left, bottom, right).area > 0

    def contains_points(self, y: Any, x: Any) -> Any:
        return (self.top <= y) & (y < self.bottom) & (self.left <= x) & (x < self.right)

    def to_relative(self, outer: Box) -> Box:
        """Return this box relative to the top left corner of `outer`."""
        return Box(*(edge - start for edge, start in zip(self, outer[:2] * 2, strict=True)))

    def with_margin(self, margin: int, shape: tuple[int, int], alignment: int = 1) -> Box:
        """Add `margin`, clip to `shape`, and round top and left down to `alignment`."""
        top, left = (max(0, (edge - margin) // alignment * alignment) for edge in self[:2])
        bottom, right = min(shape[0], self.bottom + margin), min(shape[1], self.right + margin)
        return Box(top, left, bottom, right)


def make_tile_grid(
    shape: tuple[int, ...], tile_size: int, intersecting: Box | None = None
) -> list[Box]:
    """Tile a plane of `shape` with squares in row-major order, clipped to the plane."""
    height, width = shape
    extent = intersecting or Box(0, 0, height, width)
    top, left, bottom, right = extent.with_margin(0, (height, width), tile_size)
    corners = product(range(top, bottom, tile_size), range(left, right, tile_size))
    return [Box(y, x, min(y + tile_size, height), min(x + tile_size, width)) for y, x in corners]

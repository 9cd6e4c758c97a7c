"""Size and shape, under the names and with the values of scikit-image's `regionprops_table`."""

import math

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64, Int32, Int64
from napari_cellclass._utils.jit import inner_kernel, kernel
from napari_cellclass._utils.parallel import run_in_chunks
from napari_cellclass.features.cells import BOTTOM, KEY, LEFT, RIGHT, TOP, Cells, get_plane_view
from napari_cellclass.features.families import Family
from napari_cellclass.recipes import Recipe

NAMES = (
    *("area", "centroid-0", "centroid-1", "perimeter", "eccentricity"),
    *("axis_major_length", "axis_minor_length", "solidity"),
)
# Columns of `_measure_chunk`: perimeter step counts, convex hull area and second moments.
_VERTICAL, _HORIZONTAL, _DIAGONAL, _HULL_AREA, _YY, _XX, _XY = range(7)
_NO_EXTENT = -(1 << 40)  # the sentinel for a row without mask pixels


def measure_shape(cells: Cells, recipe: Recipe) -> Array:
    """Measure each cell's mask, with lengths in the unit of `cells.spacing`."""
    columns = compute_shape_columns(cells)
    return np.column_stack([columns[name] for name in NAMES])


def compute_shape_columns(cells: Cells) -> dict[str, Float64]:
    """Return the shape features by name. Other families derive features from them."""
    vertical, horizontal, diagonal, hull_area, yy, xx, xy = _compute_mask_properties(
        cells, with_boundary=True
    ).T
    pixel_height, pixel_width = cells.spacing.T
    yy, xx, xy = yy * pixel_height**2, xx * pixel_width**2, xy * pixel_height * pixel_width
    half_trace = (yy + xx) / 2
    half_gap = np.hypot((yy - xx) / 2, xy)
    major, minor = half_trace + half_gap, np.maximum(half_trace - half_gap, 0)
    eigenvalue_ratio = np.divide(minor, major, out=np.ones_like(major), where=major > 0)
    return {
        "area": cells.area * pixel_height * pixel_width,
        "centroid-0": cells.positions[:, 0] * pixel_height,
        "centroid-1": cells.positions[:, 1] * pixel_width,
        "perimeter": vertical * pixel_height
        + horizontal * pixel_width
        + diagonal * np.hypot(pixel_height, pixel_width),
        "eccentricity": np.sqrt(1 - eigenvalue_ratio),
        "axis_major_length": 4 * np.sqrt(major),
        "axis_minor_length": 4 * np.sqrt(minor),
        "solidity": cells.area / hull_area,
    }


def compute_second_moments(cells: Cells) -> Float64:
    """Return each cell's y variance, x variance and covariance, in pixel units."""
    return _compute_mask_properties(cells, with_boundary=False)[:, _YY:]


def _compute_mask_properties(cells: Cells, *, with_boundary: bool) -> Float64:
    properties = np.zeros((len(cells), 7))
    run_in_chunks(
        _measure_chunk,
        len(cells),
        cells.labels,
        cells.cell_layout,
        with_boundary,
        properties,
        min_chunk_size=128,
    )
    return properties


@kernel
def _measure_chunk(
    start: int,
    stop: int,
    labels: Int32,
    cell_layout: Int64,
    with_boundary: bool,
    properties: Float64,
) -> None:
    for cell in range(start, stop):
        layout = cell_layout[cell]
        plane = get_plane_view(labels, layout)
        top, left, key = layout[TOP], layout[LEFT], layout[KEY]
        height, width = layout[BOTTOM] - top, layout[RIGHT] - left
        mask = np.zeros((height + 2, width + 2), np.uint8)
        for y in range(height):
            source, target = plane[top + y, left : left + width], mask[y + 1, 1:]
            for x in range(width):
                target[x] = source[x] == key
        _compute_mask_moments(mask, properties[cell])
        if with_boundary:
            _count_perimeter_steps(mask, properties[cell])
            properties[cell, _HULL_AREA] = _compute_hull_area(mask)


@inner_kernel
def _count_perimeter_steps(mask: Array, properties: Float64) -> None:
    """Weight each boundary pixel by its boundary neighbours, like `skimage.measure.perimeter`."""
    height, width = mask.shape
    edge = np.zeros((height, width), np.uint8)
    for y in range(1, height - 1):
        above, row, below, edge_row = mask[y - 1], mask[y], mask[y + 1], edge[y]
        for x in range(width - 2):
            edge_row[x + 1] = row[x + 1] > (above[x + 1] & below[x + 1] & row[x] & row[x + 2])
    for y in range(1, height - 1):
        above, row, below = edge[y - 1], edge[y], edge[y + 1]
        for x in range(width - 2):
            if not row[x + 1]:
                continue
            vertical, horizontal = above[x + 1] + below[x + 1], row[x] + row[x + 2]
            axial_count = vertical + horizontal
            diagonal_count = above[x] + above[x + 2] + below[x] + below[x + 2]
            if 2 <= axial_count <= 3 and diagonal_count <= 2:
                properties[_VERTICAL] += vertical / axial_count
                properties[_HORIZONTAL] += horizontal / axial_count
            elif (axial_count == 0 and diagonal_count == 2) or (
                axial_count == 1 and diagonal_count == 3
            ):
                properties[_DIAGONAL] += 1
            elif axial_count == 1 and 1 <= diagonal_count <= 2:
                properties[_VERTICAL] += vertical / 2
                properties[_HORIZONTAL] += horizontal / 2
                properties[_DIAGONAL] += 0.5


@inner_kernel
def _compute_mask_moments(mask: Array, properties: Float64) -> None:
    height, width = mask.shape
    area = sum_y = sum_x = sum_yy = sum_xx = sum_xy = 0.0
    for y in range(height):
        count = row_x = row_xx = 0
        for x in range(width):
            count += mask[y, x]
            row_x += mask[y, x] * x
            row_xx += mask[y, x] * x * x
        area += count
        sum_y += count * y
        sum_x += row_x
        sum_yy += count * y * y
        sum_xx += row_xx
        sum_xy += row_x * y
    properties[_YY] = (area * sum_yy - sum_y * sum_y) / (area * area)
    properties[_XX] = (area * sum_xx - sum_x * sum_x) / (area * area)
    properties[_XY] = (area * sum_xy - sum_x * sum_y) / (area * area)


@inner_kernel
def _compute_hull_area(mask: Array) -> int:
    """Count the pixel centres in or on the convex hull of the midpoints of the pixels' sides."""
    height, width = mask.shape[0] - 2, mask.shape[1] - 2
    # The left and right extent of the mask at every half row, in half pixels.
    extents = np.full((2, 2 * height + 1), _NO_EXTENT)
    for y in range(height):
        first, last = 1, width
        while first <= width and not mask[y + 1, first]:
            first += 1
        if first > width:
            continue
        while not mask[y + 1, last]:
            last -= 1
        for direction in range(2):
            end = 2 * last if direction else -2 * first
            extents[direction, 2 * y] = max(extents[direction, 2 * y], end)
            extents[direction, 2 * y + 1], extents[direction, 2 * y + 2] = end + 1, end
    return _count_pixels_under_hull(extents[0]) + _count_pixels_under_hull(extents[1]) + int(height)


@inner_kernel
def _count_pixels_under_hull(extents: Int64) -> int:
    """Sum, over pixel rows, the last pixel inside the convex envelope of `extents`."""
    vertices = np.empty(len(extents), np.int64)
    vertex_count = 0
    for current in range(len(extents)):
        if extents[current] == _NO_EXTENT:
            continue
        while vertex_count >= 2:
            previous, last = vertices[vertex_count - 2], vertices[vertex_count - 1]
            rise = extents[current] - extents[previous]
            rise_to_last = extents[last] - extents[previous]
            if rise_to_last * (current - previous) > rise * (last - previous):
                break
            vertex_count -= 1
        vertices[vertex_count] = current
        vertex_count += 1
    total = 0
    for vertex in range(vertex_count - 1):
        first, last = vertices[vertex], vertices[vertex + 1]
        rise, run = extents[last] - extents[first], last - first
        for row in range(first | 1, last, 2):
            total += math.floor((extents[first] * run + rise * (row - first)) / (2 * run))
    return total


FAMILY = Family(measure_shape, "mask", NAMES)

import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from napari_cellclass.image.box import make_tile_grid
from napari_cellclass.image.regions import (
    Region,
    contains_regions,
    deduplicate_region_names,
    filter_intersecting_boxes,
    get_region_names,
)


def make_box_region(name, *edges, classification=""):
    return Region.from_geometry(name, shapely.box(*edges), classification)


@given(st.integers(0, 10**6))
def test_intersecting_tiles_cover_region_points_and_area(seed):
    rng = np.random.default_rng(seed)
    region = Region.from_contours("a", [rng.uniform(0, 299, (7, 2))])  # may self-intersect
    tiles = make_tile_grid((300, 300), 32)
    ys, xs = rng.uniform(0, 299, (2, 2000))
    tile_counts = sum(
        tile.contains_points(ys, xs) for tile in filter_intersecting_boxes([region], tiles)
    )
    assert tile_counts[region.contains_on_planes(ys, xs)].all()
    assert np.isclose(sum(map(region.compute_area_in, tiles)), region.geometry.area)
    round_tripped = Region.from_contours("a", region.contours)
    assert (round_tripped.geometry ^ region.geometry).area < 1


def test_point_is_assigned_to_one_of_adjacent_or_nested_regions():
    left = make_box_region("l", 0, 0, 10, 10)
    right = make_box_region("r", 10, 0, 20, 10)
    inner = make_box_region("in", 1, 1, 4, 4)
    ys, xs = np.array([[5, 2, 5], [9.5, 2, 30]])
    assert (left.contains_points(ys, xs)[0], right.contains_points(ys, xs)[0]) == (False, True)
    assert get_region_names([inner, left, right], ys, xs).tolist() == ["r", "in", ""]


def test_region_names_are_deduplicated():
    names = ["a", "A", "a (2)", "", "", ""]
    classes = ["", "", "", "Tumor", "Tumor", ""]
    regions = [
        make_box_region(n, 0, 0, 1, 1, classification=c)
        for n, c in zip(names, classes, strict=True)
    ]
    assert [region.name for region in deduplicate_region_names(regions)] == [
        *("a", "A (3)", "a (2)", "Tumor 1", "Tumor 2", "region 1")
    ]


def test_contains_regions_requires_full_coverage():
    large, small = make_box_region("a", 0, 0, 9, 9), make_box_region("b", 1, 1, 3, 3)
    assert (
        contains_regions([], [large])
        and contains_regions([large], [small])
        and contains_regions([large], [large])
    )
    assert not contains_regions([small], [large]) and not contains_regions([large], [])

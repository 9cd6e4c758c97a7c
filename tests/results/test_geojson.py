"""GeoJSON contours, verified against shapely."""

import json

import numpy as np
import pandas as pd
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from napari_cellclass.assays.counts import CountAssay
from napari_cellclass.image.regions import Region
from napari_cellclass.recipes import RECIPES
from napari_cellclass.results.geojson import Rings, iter_region_features

RING = np.pad([[0]], 1, constant_values=2)
PATCHES = arrays(
    np.int64,
    array_shapes(min_dims=2, max_dims=2, max_side=9),
    elements=st.sampled_from([0, 2, 2, 2**40]),
    fill=st.nothing(),
)


def build_features(labels, top=0, left=0, plane=0):
    ids = np.unique(labels[labels > 0])
    cells = pd.DataFrame({"label": ids, "class": 'a "b"', "confidence": 0.5, "plane": plane})
    texts = Rings.from_labels(labels, ids, top, left).iter_features(
        cells, {'a "b"': "#ff0080"}, CountAssay(RECIPES["he"], None, False)
    )
    return dict(zip(ids, map(json.loads, texts), strict=True))


@settings(max_examples=200)
@given(PATCHES)
@example(np.array([[2]]))
@example(np.eye(3, dtype=int) * 2)
@example(RING)
@example(np.array([[0, 2, 2], [2, 0, 2], [2, 2, 2]]))  # a hole that touches the outside
@example(np.pad(np.pad([[2]], 1), 1, constant_values=2))  # a component inside a hole
@example(np.pad(np.eye(2, dtype=int) * 2, 1, constant_values=2))  # holes that touch
def test_contour_is_valid_and_covers_exactly_its_pixels(labels):
    for label, feature in build_features(labels, top=1000, left=50).items():
        geometry = feature["geometry"]
        polygon = shapely.geometry.shape(geometry)
        ys, xs = np.nonzero(labels == label)
        assert polygon.is_valid, shapely.is_valid_reason(polygon)
        assert polygon.equals(
            shapely.union_all(shapely.box(xs + 50, ys + 1000, xs + 51, ys + 1001))
        )
        components = (
            [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
        )
        assert all(
            ring[0] == ring[-1] and len(ring) >= 5 for component in components for ring in component
        )


def test_feature_has_qupath_class_colour_and_plane():
    feature = build_features(RING, plane=3)[2]
    assert feature["properties"] == {
        "objectType": "detection",
        "classification": {"name": 'a "b"', "color": [255, 0, 128]},
        "measurements": {"label": 2, "confidence": 0.5},
    }
    assert feature["geometry"]["plane"] == {"c": -1, "z": 3, "t": 0}


def test_measurements_contain_only_finite_numeric_values():
    labels = np.array([[1, 0, 2]])
    cells = pd.DataFrame({"label": [1, 2], "class": "a", "plane": 0, "y": 0.0, "uncertain": True})
    cells = cells.assign(area=[12.345678912, np.inf], **{'own:a "b":null': [np.nan, 3.0]})
    features = Rings.from_labels(labels, np.array([1, 2])).iter_features(
        cells, {"a": "#ff0080"}, CountAssay(RECIPES["he"], None, False)
    )
    assert [json.loads(text)["properties"]["measurements"] for text in features] == [
        {"label": 1, "area": 12.34568},
        {"label": 2, 'a "b":null': 3},
    ]


def test_region_class_without_colour_gets_a_default():
    (text,) = iter_region_features([Region.from_geometry("a", shapely.box(0, 0, 4, 4), "Tumor")])
    assert json.loads(text)["properties"]["classification"] == {"name": "Tumor", "color": [128] * 3}

"""The cytoplasm family against a reference implementation, and as input to a classifier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from volumes import make_marker_field

import napari_cellclass as cc
from napari_cellclass import layers


def make_field(seed):
    rng = np.random.default_rng(seed)
    ys, xs = np.indices((90, 110))
    labels = np.zeros(ys.shape, int)
    for cell in range(1, 7):
        y, x, radius = *rng.uniform(0, ys.shape), rng.uniform(2, 14)
        labels[np.hypot(ys - y, xs - x) < radius] = cell
    return rng.gamma(2, 50, ys.shape).astype(np.float32), labels


def compute_reference_band(labels, cell):
    nucleus_distance = ndimage.distance_transform_edt(labels != cell)
    neighbour_distance = ndimage.distance_transform_edt((labels == cell) | (labels == 0))
    width = max(8, np.sqrt((labels == cell).sum() / np.pi))
    return (nucleus_distance > 0) & (nucleus_distance <= width) & (
        nucleus_distance < neighbour_distance
    ), nucleus_distance <= width / 2


@given(st.integers(0, 10**6))
def test_cytoplasm_features_match_reference_band(seed):
    pixels, labels = make_field(seed)
    for _, row in cc.measure(pixels, labels, features="cytoplasm").iterrows():
        band_mask, is_inner = compute_reference_band(labels, row["label"])
        if not (band_mask & ~is_inner).any():
            continue
        values, nucleus = pixels[band_mask].astype(float), pixels[labels == row["label"]].mean()
        differences = [
            np.diff(np.where(band_mask, pixels, np.nan), axis=axis).ravel() for axis in (0, 1)
        ]
        offsets = np.argwhere(band_mask) - np.argwhere(band_mask).mean(axis=0)
        dipole_moment = np.linalg.norm((values - values.mean()) @ offsets) / len(values)
        expected = {
            "mean": values.mean(),
            "inner_mean": pixels[band_mask & is_inner].mean(),
            "outer_mean": pixels[band_mask & ~is_inner].mean(),
            "std": values.std(),
            "roughness": np.nanmean(abs(np.concatenate(differences))) / values.std(),
            "skewness": stats.skew(values),
            "polarity": dipole_moment / values.std() / np.sqrt(offsets.var(axis=0).sum()),
            "ratio": values.mean() / nucleus,
            "log_mean": np.log(values.mean()),
            "log_std": np.log(values.std()),
            "log_ratio": np.log(values.mean() / nucleus),
        }
        actual = {name: row[f"cytoplasm_{name}_grey"] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_cytoplasm_uses_whole_cell_labels_of_any_extent():
    pixels, labels = make_field(0)[0], np.zeros((90, 110), int)
    labels[5:10, 5:10], labels[40:46, 5:10], labels[70:76, 90:96] = 4, 5, 6
    cell_labels = np.zeros(labels.shape, np.int64)
    cell_labels[2:14, 2:108], cell_labels[30:60, :20] = 10**10, 3
    table = cc.measure(pixels, labels, features="cytoplasm", cell_labels=cell_labels)
    expected = [pixels[(cell_labels == cell) & (labels == 0)].mean() for cell in (10**10, 3)]
    expected.append(
        pixels[compute_reference_band(labels, 6)[0]].mean()
    )  # nucleus 6 has no whole-cell label
    assert table["cytoplasm_mean_grey"].tolist() == pytest.approx(expected)


def test_show_cytoplasm_matches_measured_band(model_viewer):
    pixels, labels = make_field(3)
    layers.use_cells(model_viewer, model_viewer.add_image(pixels), model_viewer.add_labels(labels))
    layer_data = layers.show_cytoplasm(model_viewer).data
    for cell in np.unique(labels)[1:]:
        np.testing.assert_array_equal(layer_data == cell, compute_reference_band(labels, cell)[0])


def test_cytoplasm_is_recomputed_after_neighbour_is_removed(model_viewer):
    pixels, labels = make_field(0)[0], np.zeros((90, 110), int)
    labels[20:30, 20:30], labels[20:30, 34:44], labels[60:70, 60:70] = 1, 2, 3
    cells = layers.use_cells(
        model_viewer, model_viewer.add_image(pixels), model_viewer.add_labels(labels)
    )
    layers.plot_cells(model_viewer, "cytoplasm_mean_grey")
    layers.remove_cell(cells, 2)
    expected = [pixels[compute_reference_band(labels, cell)[0]].mean() for cell in (1, 3)]
    assert layers.plot_cells(model_viewer, "cytoplasm_mean_grey").values[:, 0] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("kind", ["ring", "moving"])
def test_train_learns_perinuclear_marker_from_five_annotations_per_class(kind, model_viewer):
    pixels, labels, classes = make_marker_field(kind)
    image = model_viewer.add_image(pixels, channel_axis=0, name=["DAPI", "GFP"])
    cells = model_viewer.add_labels(labels)
    annotated_labels = [
        [cell for cell in classes if classes[cell] == name][:5] for name in ("on", "off")
    ]
    layers.teach(cells, {cell: classes[cell] for cell in np.ravel(annotated_labels)})
    model = layers.train(model_viewer, image, cells, "cells")
    pixels, labels, classes = make_marker_field(kind, seed=1)
    predicted = model.predict(pixels, labels, channel_names=["DAPI", "GFP"])
    assert (predicted["class"] == predicted["label"].map(classes)).mean() >= 0.99
    assert model.importance["feature"][0].startswith("cytoplasm_")
    assert model.importance["feature"][0].endswith("_GFP")

"""Stitching of per-plane labels into 3-D nuclei."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from match_scores import compute_match_scores
from scipy import ndimage
from volumes import make_nuclei_volume

import napari_cellclass as cc
from napari_cellclass.segmentation.stitching import stitch_planes


def draw_spheres(*centres, radius=6):
    grid, labels = np.indices((30, 40, 40)), np.zeros((30, 40, 40), int)
    for label, centre in enumerate(centres, 1):
        labels[np.linalg.norm(grid - np.reshape(centre, (3, 1, 1, 1)), axis=0) < radius] = label
    return labels


@given(st.integers(0, 10**6))
def test_stitch_is_invariant_to_label_ids_per_plane(seed):
    labels, rng = make_nuclei_volume(seed, shape=(2, 2, 2))[1], np.random.default_rng(seed)
    shuffled = np.array([np.r_[0, 1 + rng.permutation(8)][plane] for plane in labels])
    assert compute_match_scores(stitch_planes(shuffled), labels) == (1, 1)


def test_stitch_splits_stacked_nuclei():
    labels = draw_spheres((8, 20, 20), (19, 21, 20))
    assert compute_match_scores(stitch_planes(labels > 0, 100.0 * (labels > 0)), labels).pq > 0.95


def test_stitch_fills_missing_plane_and_removes_blur_and_fragments():
    labels = draw_spheres((12, 12, 12))
    plane_labels, intensity = labels.copy(), 100.0 * labels
    plane_labels[12] = 0
    plane_labels[18:22], intensity[18:22] = labels[15], 20.0 * labels[15]
    plane_labels[3, 30:36, 30:36], intensity[3, 30:36, 30:36] = 2, 100
    stitched = stitch_planes(plane_labels, intensity)
    assert stitched.max() == 1 and not stitched[18:].any()
    assert compute_match_scores(stitched, labels).pq > 0.97


def test_blurred_nucleus_keeps_its_depth():
    labels = draw_spheres((15, 20, 20), radius=8)
    intensity = ndimage.gaussian_filter(100.0 * labels, (2, 1, 1))
    cylinder = np.repeat(labels[15:16], 30, axis=0)  # the network also outlines out-of-focus light
    stitched = stitch_planes(cylinder, intensity)
    assert stitched.any(axis=(1, 2)).sum() == pytest.approx(labels.any(axis=(1, 2)).sum(), abs=2)
    assert compute_match_scores(stitched, labels).pq > 0.7


def test_segment_labels_every_nucleus_of_volume_once():
    voxels, labels, _ = make_nuclei_volume()
    scores = compute_match_scores(cc.segment(voxels, "cells", stack="z"), labels)
    assert scores.f1 == 1 and scores.pq > 0.8


def test_measure_returns_no_cells_for_blank_volume():
    noise = np.random.default_rng(0).poisson(100, (6, 150, 150))
    assert len(cc.measure(noise, stack="z")) == 0


def test_segment_labels_cells_between_membranes_in_3d():
    ys, xs = np.mgrid[:180, :180] % 30 - 14.5
    cell_labels = ndimage.label(np.hypot(ys, xs) < 13)[0]
    intensity = ndimage.gaussian_filter(30.0 + 200 * (cell_labels == 0), 1)
    voxels = np.random.default_rng(0).poisson([intensity] * 5)
    predicted = cc.segment(voxels, "cells", stack="z", segmenter="membranes")
    assert compute_match_scores(predicted, [cell_labels] * 5).f1 == 1

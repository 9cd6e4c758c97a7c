"""A window of an image with corrected labels: its score, and its training rows for a head."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int32
from napari_cellclass.image.box import Box
from napari_cellclass.segmentation.metrics import match_labels
from napari_cellclass.segmentation.network import targets
from napari_cellclass.segmentation.network.head import Samples, stack_inputs
from napari_cellclass.segmentation.network.inference import segment_at_point, segment_nuclei
from napari_cellclass.segmentation.network.models import (
    FEATURE_STRIDE,
    STRIDE,
    SUBPIXEL_FACTOR,
    load_ray_weights,
    run_network,
)
from napari_cellclass.segmentation.network.preprocessing import build_network_input
from napari_cellclass.segmentation.network.scale_estimation import NetworkParameters

_VIEW_COUNT = 4  # augmented copies of a window
_MAX_RAY_ERROR = 0.5  # natural logarithm; a larger error is a missed nucleus, not a wrong outline
_CLICKED_AREA_RANGE = (0.3, 3)  # of the typical area; otherwise a point gets a disc


@dataclass(frozen=True, eq=False)
class Example:
    """A window whose nuclei are all labelled within `box`. The rest of it is context."""

    image: Float32  # as `segment_nuclei` reads it
    parameters: NetworkParameters  # of the full image, without an adaptation
    box: Box
    labels: Int32 | None  # or None, if each nucleus has only one of `points`
    points: Array  # (n, 2) as (y, x)
    image_index: int

    @cached_property
    def nucleus_count(self) -> int:
        if self.labels is None:
            return int(self.box.contains_points(*self.points.T).sum())
        return len(self._list_inner_ids(self.labels))

    def score_labels(self, predicted: Int32) -> Float64:
        """Return the match count, the sum of their IoUs, and the mean of the two cell counts."""
        if self.labels is None:
            hit_ids = predicted[*self.points.T]
            matched_ids = np.setdiff1d(hit_ids, 0)
            ious = np.ones(len(np.setdiff1d(hit_ids[self.box.contains_points(*self.points.T)], 0)))
        else:
            matched_ids, true_ids, ious = match_labels(predicted, self.labels)
            ious = ious[np.isin(true_ids, self._list_inner_ids(self.labels))]
        false_count = len(np.setdiff1d(self._list_inner_ids(predicted), matched_ids))
        return np.array([len(ious), ious.sum(), (self.nucleus_count + len(ious) + false_count) / 2])

    def sample_rows(self, scale: float, rng: Generator, max_count: int) -> Samples:
        """Return at most `max_count` training rows, from rotated and restained copies."""
        parameters = self.parameters.with_head(scale)
        pixels = build_network_input(self.image, parameters.levels, parameters.zoom)
        labels = self._outline_points(parameters) if self.labels is None else self.labels
        box_mask = np.zeros(labels.shape, np.int32)
        box_mask[self.box.slices] = 1
        label_planes = [
            cv2.resize(plane, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            for plane in (labels, box_mask)
        ]
        views = []
        for index in range(_VIEW_COUNT):
            gains = rng.lognormal(0, 0.15) * rng.lognormal(0, 0.03, pixels.shape[-1])
            arrays = [pixels * np.asarray(gains, np.float32), *label_planes]
            flip_step = rng.choice([-1, 1])
            rotated = [np.rot90(array[::flip_step], index).copy() for array in arrays]
            views.append(self._sample_view(*rotated, rng=rng, max_count=max_count // _VIEW_COUNT))
        return Samples(*map(np.concatenate, zip(*views, strict=True)))

    def _sample_view(self, *arrays: Array, rng: Generator, max_count: int) -> Samples:
        pixels, labels, box_mask = arrays
        kind = self.parameters.kind
        activations = run_network(pixels, kind)
        padding = [(0, -size % STRIDE) for size in labels.shape]
        labels = np.pad(labels, padding, "symmetric")  # as the network pads the image
        is_inside = np.pad(box_mask, padding)[1::FEATURE_STRIDE, 1::FEATURE_STRIDE] > 0
        depth = targets.compute_relative_depth(labels)
        height, width = is_inside.shape
        subpixel_depth = depth.reshape(height, SUBPIXEL_FACTOR, width, SUBPIXEL_FACTOR)
        ys, xs = rng.permutation(np.argwhere(is_inside))[:max_count].T

        inner_depth = subpixel_depth * is_inside[:, None, :, None]
        origins, rays = targets.sample_rays(rng, labels, inner_depth.reshape(depth.shape))
        is_complete = (rays > 0).all(axis=1)
        rows, columns = np.divmod(origins[is_complete], depth.shape[1])
        features = activations.features[:, rows // SUBPIXEL_FACTOR, columns // SUBPIXEL_FACTOR].T
        subpixels = SUBPIXEL_FACTOR * (rows % SUBPIXEL_FACTOR) + columns % SUBPIXEL_FACTOR
        weights = load_ray_weights(kind)[subpixels]
        log_rays = np.einsum("nc,ncr->nr", features, weights[:, :-1]) + weights[:, -1]
        return Samples(
            stack_inputs(activations)[ys, xs].astype(np.float16),
            activations.logits[:, ys, xs].T,
            subpixel_depth[ys, :, xs].reshape(-1, SUBPIXEL_FACTOR**2),
            features,
            np.clip(np.log(rays[is_complete]) - log_rays, -_MAX_RAY_ERROR, _MAX_RAY_ERROR),
        )

    def _outline_points(self, parameters: NetworkParameters) -> Int32:
        """Return one nucleus per point: as segmented, else as from a click, else a disc."""
        labels = segment_nuclei(self.image, parameters)
        point_counts = np.bincount(labels[*self.points.T], minlength=labels.max() + 1)
        labels[point_counts[labels] != 1] = 0
        areas = np.unique(labels[labels > 0], return_counts=True)[1]
        typical_area = np.median(areas) if len(areas) else np.pi * parameters.diameter**2 / 4
        low, high = np.multiply(_CLICKED_AREA_RANGE, typical_area)
        missed_points = self.points[labels[*self.points.T] == 0]
        for label, (y, x) in enumerate(missed_points.tolist(), len(point_counts)):
            mask = segment_at_point(self.image, parameters, (y, x))
            if mask is None or not low < mask.sum() < high:
                radius = round(np.sqrt(typical_area / np.pi))
                mask = cv2.circle(np.zeros(labels.shape, np.uint8), (x, y), radius, 1, -1) > 0
            # A mask may cover a neighbour's point, so each pixel goes to the nearest one.
            pixels = np.argwhere(mask & (labels == 0))
            distances = np.square(pixels[:, None] - missed_points).sum(axis=2)
            is_nearest = (missed_points[distances.argmin(axis=1)] == (y, x)).all(axis=1)
            labels[*pixels[is_nearest].T] = label
        return labels

    def _list_inner_ids(self, labels: Int32) -> Array:
        """Return the ids of the cells whose centroid is in `box`."""
        ys, xs = np.nonzero(labels)
        ids = labels[ys, xs]
        areas = np.bincount(ids)
        centroids = (np.bincount(ids, axis) / np.maximum(areas, 1) for axis in (ys, xs))
        return np.flatnonzero(self.box.contains_points(*centroids) & (areas > 0))

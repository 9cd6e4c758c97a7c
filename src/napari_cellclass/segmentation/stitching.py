"""3-D nuclei from the labels of each plane, linked by overlap."""

from collections.abc import Iterator
from itertools import pairwise

import cv2
import numpy as np

from napari_cellclass._utils.arrays import Array, Float32, Float64, Int32, Int64
from napari_cellclass.image.components import apply_lut

MIN_OVERLAP_FRACTION = 0.5  # as a fraction of the smaller of two sections
_MAX_GAP_PLANES = 1  # the maximum number of consecutive planes in which a nucleus has no section
# Fractions of the mean intensity of a nucleus's brightest section. Out-of-focus light keeps the
# sections near its poles as wide as the equator, so their mean falls early. A section dimmer than
# the first keeps only its voxels above the second, and one below the third is dropped.
_FULL_SECTION_FRACTION = 0.5
MIN_IN_FOCUS_FRACTION = 0.25
_MIN_SECTION_FRACTION = 0.15
_DENOISING_SIGMA = 1.5  # pixels
# A chain is split where its integrated intensity is below this fraction of the peaks on both sides.
_MAX_VALLEY_RATIO = 0.6
_MIN_DEPTH_FRACTION = 0.25  # as a fraction of the median plane count

Chain = list[int]  # the sections of one nucleus, in ascending z


def stitch_planes(plane_labels: Array, intensity: Float32 | None = None) -> Int32:
    """Link (z, y, x) `plane_labels`, whose ids are independent between planes, into 3-D labels.

    Pass the segmented fluorescence channel as `intensity` to post-process the labels: out-of-focus
    sections and fragments are removed, stacked nuclei are split, and one-plane gaps are filled.
    """
    sections, planes = _relabel_sections(plane_labels)
    areas = np.bincount(sections.ravel(), minlength=len(planes))
    chains = _link_sections(sections, areas)
    if intensity is not None and chains:
        intensity = np.stack(
            [
                cv2.GaussianBlur(plane, (0, 0), _DENOISING_SIGMA)
                for plane in intensity.astype(np.float32)
            ]
        )
        intensity -= np.quantile(intensity[:, ::4, ::4], 0.1)
        foreground = sections > 0
        mean_intensities = np.bincount(
            sections[foreground], intensity[foreground], len(areas)
        ) / np.maximum(areas, 1)
        mean_intensities = mean_intensities.clip(min=0)
        subchains = (
            subchain
            for chain in chains
            for subchain in _split_at_valleys(chain, areas * mean_intensities)
        )
        chains = _remove_fragments(
            [_trim_out_of_focus(split_chain, mean_intensities) for split_chain in subchains],
            areas,
            planes,
        )
        cut_offs = _compute_cut_offs(chains, mean_intensities)
        sections[foreground] *= intensity[foreground] >= cut_offs[sections[foreground]]
    ids = np.zeros(len(areas), np.int32)
    for label, chain in enumerate(chains, 1):
        ids[chain] = label
    labels = apply_lut(ids, sections)
    if intensity is None:
        return labels
    for z in range(1, len(labels) - 1):
        np.copyto(
            labels[z], labels[z - 1], where=(labels[z] == 0) & (labels[z - 1] == labels[z + 1])
        )
    return labels


def _relabel_sections(plane_labels: Array) -> tuple[Int32, Int64]:
    """Relabel the sections consecutively from 1, and return the plane index of each label."""
    sections = np.zeros(plane_labels.shape, np.int32)
    planes = [0]
    for z, plane in enumerate(plane_labels):
        ids, rank = np.unique(plane[plane > 0], return_inverse=True)
        sections[z][plane > 0] = rank + len(planes)
        planes += [z] * len(ids)
    return sections, np.array(planes)


def _link_sections(sections: Int32, areas: Int64) -> list[Chain]:
    """Link each section to at most one above and one below, by descending IoU."""
    successors: dict[int, int] = {}
    linked_sections: set[int] = set()
    for gap in range(1, _MAX_GAP_PLANES + 2):
        for upper, lower in zip(sections, sections[gap:], strict=False):
            overlap_mask = (upper > 0) & (lower > 0)
            codes = upper[overlap_mask].astype(np.int64) * len(areas) + lower[overlap_mask]
            pairs, intersections = np.unique(codes, return_counts=True)
            above, below = np.divmod(pairs, len(areas))
            order = np.argsort(
                -intersections / (areas[above] + areas[below] - intersections), kind="stable"
            )
            is_linkable = intersections >= MIN_OVERLAP_FRACTION * np.minimum(
                areas[above], areas[below]
            )
            for first, second in np.c_[above, below][order[is_linkable[order]]].tolist():
                if first not in successors and second not in linked_sections:
                    successors[first] = second
                    linked_sections.add(second)
    chains = [[section] for section in range(1, len(areas)) if section not in linked_sections]
    for chain in chains:
        while chain[-1] in successors:
            chain.append(successors[chain[-1]])
    return chains


def _split_at_valleys(chain: Chain, integrated_intensities: Float64) -> Iterator[Chain]:
    """Split `chain` recursively at the deepest valley of `integrated_intensities`."""
    profile = integrated_intensities[chain]
    peaks = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    peak_ratios = profile / np.maximum(peaks, 1e-30) + (peaks == 0)
    valley_index = int(peak_ratios.argmin())
    if peak_ratios[valley_index] >= _MAX_VALLEY_RATIO:
        yield chain
        return
    for start, stop in pairwise(
        [0, valley_index + int(profile[valley_index - 1] > profile[valley_index + 1]), len(chain)]
    ):
        yield from _split_at_valleys(chain[start:stop], integrated_intensities)


def _trim_out_of_focus(chain: Chain, mean_intensities: Float64) -> Chain:
    in_focus_indices = np.flatnonzero(
        mean_intensities[chain] >= _MIN_SECTION_FRACTION * mean_intensities[chain].max()
    )
    return chain[in_focus_indices[0] : in_focus_indices[-1] + 1]


def _compute_cut_offs(chains: list[Chain], mean_intensities: Float64) -> Float64:
    """Return the intensity below which each section loses its voxels; -inf keeps them all."""
    peaks = np.zeros(len(mean_intensities))
    for chain in chains:
        peaks[chain] = mean_intensities[chain].max()
    is_dim = mean_intensities < _FULL_SECTION_FRACTION * peaks
    return np.where(is_dim, MIN_IN_FOCUS_FRACTION * peaks, -np.inf)


def _remove_fragments(chains: list[Chain], areas: Int64, planes: Int64) -> list[Chain]:
    depths = np.array([planes[chain[-1]] - planes[chain[0]] + 1 for chain in chains])
    voxel_counts = [areas[chain].sum() for chain in chains]
    median_depth = np.quantile(depths, 0.5, weights=voxel_counts, method="inverted_cdf")
    return [
        chain
        for chain, depth in zip(chains, depths, strict=True)
        if depth > _MIN_DEPTH_FRACTION * median_depth
    ]

"""Simulated follicles, and an error-free reader who counts their centroblasts."""

from functools import cache

import numpy as np

from napari_cellclass.assays.audit import (
    HIGH_POWER_FIELD_MM2,
    PAGE_SIZE,
    FollicleDetections,
    compute_centroblast_count,
    is_candidate_review_complete,
)
from napari_cellclass.assays.squares import SQUARE_SIZE_UM, partition_follicle
from napari_cellclass.image.regions import Region

CELL_COUNT = 24_000  # in ten high-power fields; a pixel is 1 µm
MAX_STEPS = 100  # pages plus squares, after which the simulation stops without a grade


@cache
def make_follicles(seed):
    """Return (regions, radii, squares) of ten round follicles that total ten high-power fields."""
    shares = np.random.default_rng(seed).uniform(0.5, 1.5, 10)
    radii = np.sqrt(10.01 * shares / shares.sum() * HIGH_POWER_FIELD_MM2 * 1e6 / np.pi)
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    circle = np.column_stack([np.sin(angles), np.cos(angles)])
    regions = [
        Region.from_contours(f"f{index}", [(500, 500 + 1000 * index) + radius * circle])
        for index, radius in enumerate(radii)
    ]
    return (
        regions,
        radii,
        [square for region in regions for square in partition_follicle(region, SQUARE_SIZE_UM)],
    )


def sample_centroblast_positions(rng, regions, radii, count, cluster_size):
    """Return `count` centroblast positions, in follicles of unequal density.

    `cluster_size` is the mean number of centroblasts per cluster.
    """
    density = radii**2 * rng.gamma(4, size=len(radii))
    points = np.empty((0, 2))
    while len(points) < count:
        index = rng.choice(len(radii), p=density / density.sum())
        distance = radii[index] * np.sqrt(rng.random())
        angle = 2 * np.pi * rng.random()
        centre = np.array(
            [500 + distance * np.sin(angle), 500 + 1000 * index + distance * np.cos(angle)]
        )
        cluster = centre + rng.normal(
            0, 20 * (cluster_size > 1), (1 + rng.poisson(cluster_size - 1), 2)
        )
        points = np.vstack([points, cluster[regions[index].contains_points(*cluster.T)]])
    return points[:count]


def simulate_reader(seed, count, sample_scores, *, cluster_size=1, segmented_fraction=1.0):
    """Yield (step count, result) for each result with an interval, until one has a grade.

    A step is a page or a square. `sample_scores` samples the ranking scores, given the number of
    centroblasts and of other cells.
    """
    rng = np.random.default_rng(seed)
    regions, radii, squares = make_follicles(seed % 20)
    points = sample_centroblast_positions(rng, regions, radii, count, cluster_size)
    ranked = np.flatnonzero(rng.random(count) < segmented_fraction)
    order = np.argsort(-np.r_[sample_scores(rng, len(ranked), CELL_COUNT - count)], kind="stable")
    cells = np.r_[ranked, np.full(CELL_COUNT - count, -1)][order]
    is_reviewed = np.zeros(len(cells), bool)
    is_confirmed = np.zeros(count, bool)
    step_count = 0
    while not is_candidate_review_complete(is_reviewed, is_reviewed & (cells >= 0)):
        is_reviewed[step_count * PAGE_SIZE : (step_count + 1) * PAGE_SIZE] = True
        step_count += 1
    is_confirmed[cells[is_reviewed & (cells >= 0)]] = True
    inside = {region.name: region.contains_points(*points.T) for region in regions}
    searched, unsearched = ({region.name: [] for region in regions} for _ in range(2))
    for square in squares:
        unsearched[square.follicle.name].append(
            square.area_fraction * square.follicle.geometry.area
        )
    for square in sorted(squares, key=lambda square: square.sort_key)[: MAX_STEPS - step_count]:
        name = square.follicle.name
        is_detected = square.contains_points(*points.T) & ~is_confirmed
        is_confirmed = is_confirmed | is_detected
        step_count = step_count + 1
        area = square.area_fraction * square.follicle.geometry.area
        unsearched[name].remove(area)
        searched[name].append((area, is_detected.sum()))
        detections = {
            region.name: FollicleDetections(
                region.geometry.area / 1e6,
                (is_confirmed & inside[region.name]).sum(),
                searched[region.name],
                sum(unsearched[region.name]),
            )
            for region in regions
        }
        if (
            result := compute_centroblast_count(detections, cells=CELL_COUNT, candidates=0, seen=0)
        ).overall:
            yield step_count, result
            if result.grade:
                return


def make_score_sampler(shift):
    """Return a score sampler whose mean is `shift` standard deviations higher for centroblasts."""
    return lambda rng, centroblast_count, other_count: (
        rng.normal(shift, 1, centroblast_count),
        rng.normal(0, 1, other_count),
    )

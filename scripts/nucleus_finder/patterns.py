"""Synthetic HEp-2 wells of every nuclear and cytoplasmic pattern."""

import cv2
import numpy as np
from numpy.random import Generator

from napari_cellclass._utils.arrays import Array, Float32
from napari_cellclass.segmentation.network.targets import compute_edge_distance
from nucleus_finder.fields import Field
from nucleus_finder.microscope import simulate_acquisition
from nucleus_finder.shapes import (
    SHAPE,
    Layout,
    blur_image,
    draw_fibres,
    draw_spots,
    generate_layout,
    generate_noise,
    generate_soft_mask,
    sample_log_uniform,
)

PATTERN_PROBABILITIES = {
    "homogeneous": 0.07,
    "speckled": 0.11,
    "centromere": 0.12,
    "nucleolar": 0.19,
    "rim": 0.07,
    "nuclear dots": 0.09,
    "negative": 0.11,
    "mitochondrial": 0.12,
    "fibrillar": 0.08,
    "golgi": 0.04,
}


def draw_well(rng: Generator, diameter: float) -> Field:
    """Draw a monolayer in one pattern, with a few rounded, dividing cells."""
    pattern = str(rng.choice(list(PATTERN_PROBABILITIES), p=list(PATTERN_PROBABILITIES.values())))
    scale = diameter / 32
    density = (
        sample_log_uniform(rng, 0.2, 2.5)
        * generate_soft_mask(rng, 4 * diameter, rng.uniform(-2, 0.2))
        + 0.04
    )
    is_cytoplasmic = pattern in ("mitochondrial", "fibrillar", "golgi")
    nuclei = generate_layout(
        rng,
        diameter,
        density,
        elongation=rng.uniform(1.15, 1.9),
        overlap=rng.uniform(0, 0.15),
        size_sigma=rng.uniform(0.07, 0.2),
        gap=rng.uniform(0.4, 1.1) if is_cytoplasmic else rng.uniform(0, 0.7),
        contour_noise=rng.uniform(0.01, 0.04),
    )
    nearest_label, nucleus_distance = nuclei.find_nearest_nuclei()
    thickness = _draw_cell_bodies(rng, nuclei, nearest_label, nucleus_distance, diameter)
    cytoplasm_texture = thickness * np.exp(
        rng.uniform(0.03, 0.25) * generate_noise(rng, rng.uniform(1.2, 3) * scale)
        + rng.uniform(0.02, 0.15) * generate_noise(rng, 9 * scale)
        + rng.uniform(0, 0.1) * draw_fibres(rng, 3 * scale)
    )
    if is_cytoplasmic:
        cytoplasm_signal = cytoplasm_texture * _draw_cytoplasmic_stain(
            rng, pattern, nuclei, nucleus_distance, scale
        )
        nuclear_signal = rng.uniform(0.08, 0.6) * (np.exp(0.1 * generate_noise(rng, 2 * scale)))
        nuclear_signal += (
            rng.uniform(0, 0.6) * cytoplasm_signal * np.exp(-nuclei.distance / (3 * scale))
        )
        nuclear_signal += rng.uniform(-0.1, 0.2) * _draw_nucleoli(rng, nuclei, scale)
        if pattern == "fibrillar":
            nuclear_signal += rng.uniform(0, 0.6) * cytoplasm_signal
    else:
        nuclear_signal, cytoplasm = _draw_nuclear_stain(rng, pattern, nuclei, scale)
        cytoplasm_signal = cytoplasm * cytoplasm_texture
    nuclear_mask = blur_image(nuclei.mask, scale * rng.uniform(0.4, 1.3))
    intensity = cytoplasm_signal + nuclear_mask * (nuclear_signal - cytoplasm_signal)
    intensity *= rng.lognormal(0, rng.uniform(0.05, 0.3), nuclei.nucleus_count + 1).astype(
        np.float32
    )[nearest_label]
    _draw_mitotic_cells(rng, intensity, nuclei, diameter)
    debris = draw_spots(
        rng, np.ones(SHAPE), sample_log_uniform(rng, 25, 300) * scale, rng.uniform(0.6, 2) * scale
    )
    return simulate_acquisition(
        rng, intensity + rng.uniform(0, 1) * debris, nuclei.labels, diameter
    )


def _draw_cell_bodies(
    rng: Generator, nuclei: Layout, nearest_label: Array, nucleus_distance: Array, diameter: float
) -> Float32:
    """Return the thickness of spread or spindle-shaped cells, reduced at their boundaries."""
    extent = rng.uniform(0.2, 0.9) * diameter * np.exp(0.35 * generate_noise(rng, 0.8 * diameter))
    if rng.random() < 0.6:
        extent *= np.exp(0.5 * draw_fibres(rng, 0.4 * diameter))
    thickness = np.clip((1 - nucleus_distance / extent) * rng.uniform(1, 6), 0, 1)
    thickness *= 1 - rng.uniform(0, 0.7) * (1 - np.exp(-nucleus_distance / (0.4 * diameter)))
    # Gaps in the monolayer are dark holes too, but contain no nucleus.
    thickness *= 1 - generate_soft_mask(rng, 0.9 * diameter, rng.uniform(0.4, 2)) * np.clip(
        8 * nucleus_distance / diameter - 1, 0, 1
    )
    boundary_distance = np.minimum(
        compute_edge_distance(nearest_label), diameter
    )  # an isolated cell has no boundary
    boundaries = np.exp(-np.square(boundary_distance / (diameter * rng.uniform(0.03, 0.14))))
    return thickness * (1 - rng.uniform(0, 0.9) * boundaries * (1 - nuclei.mask))


def _sample_impulses(
    rng: Generator, mask: Array, labels: Array, count_range: tuple[int, int]
) -> Float32:
    """Return log-normal impulses in `mask`, with a count per label drawn from `count_range`."""
    indices = rng.permutation(np.flatnonzero(mask))
    pixel_labels = labels.ravel()[indices]
    order = np.argsort(pixel_labels, kind="stable")
    indices = indices[order]
    pixel_labels = pixel_labels[order]
    rank = np.arange(len(indices)) - np.searchsorted(pixel_labels, pixel_labels)
    indices = indices[rank < rng.integers(*count_range, int(labels.max()) + 1)[pixel_labels]]
    impulses = np.zeros(SHAPE, np.float32)
    impulses.flat[indices] = rng.lognormal(0, 0.3, len(indices))
    return impulses


def _draw_dots(
    rng: Generator, nuclei: Layout, count_range: tuple[int, int], sigma: float
) -> Float32:
    impulses = _sample_impulses(
        rng, nuclei.depth > rng.uniform(0.08, 0.25), nuclei.labels, count_range
    )
    sigma = max(sigma, 0.45)
    return blur_image(impulses, sigma) * (2 * np.pi * sigma**2)


def _draw_nucleoli(rng: Generator, nuclei: Layout, scale: float) -> Float32:
    sigma = rng.uniform(1.4, 3.2) * scale
    impulses = _sample_impulses(
        rng, nuclei.depth > 0.38, nuclei.labels, (1, int(rng.integers(4, 9)))
    )
    peaks = (
        blur_image(impulses, sigma)
        * (2 * np.pi * sigma**2)
        * np.exp(0.25 * generate_noise(rng, 3 * scale))
    )
    return np.clip((peaks - 0.45) * 4, 0, 1)


def _draw_nuclear_stain(
    rng: Generator, pattern: str, nuclei: Layout, scale: float
) -> tuple[Float32, float]:
    """Return the nuclear intensity image of `pattern`, and the cytoplasm's intensity level."""
    nucleoli = _draw_nucleoli(rng, nuclei, scale)
    fine_noise = generate_noise(rng, rng.uniform(1, 2.5) * scale)
    nucleoplasm = np.exp(
        rng.uniform(0.02, 0.15) * fine_noise + 0.05 * generate_noise(rng, 7 * scale)
    )
    nucleoplasm *= 1 - rng.uniform(0, 0.35) * (1 - nuclei.depth) ** 2
    level = sample_log_uniform(rng, 0.04, 0.5)
    match pattern:
        case "homogeneous":
            return nucleoplasm * (1 - rng.uniform(0, 0.4) * nucleoli), sample_log_uniform(
                rng, 0.02, 0.5
            )
        case "speckled":
            nucleoplasm *= np.exp(
                rng.uniform(0.1, 0.5) * generate_noise(rng, rng.uniform(1.3, 4) * scale)
            )
            return nucleoplasm * (1 - rng.uniform(0.2, 0.85) * nucleoli), sample_log_uniform(
                rng, 0.02, 0.6
            )
        case "centromere":
            dots = _draw_dots(rng, nuclei, (22, 60), rng.uniform(0.35, 0.95) * scale)
            return 0.6 * level * nucleoplasm + 1.5 * dots, 0.6 * level * rng.uniform(0.15, 1.05)
        case "nucleolar":
            nucleoli *= np.exp(rng.uniform(0, 0.35) * fine_noise)
            level *= 1 if rng.random() < 0.7 else rng.uniform(0, 0.1)  # or only nucleoli stain
            return level * nucleoplasm + nucleoli, level * rng.uniform(0.1, 1)
        case "rim":
            rim = np.exp(-np.square(nuclei.distance / (rng.uniform(1, 3.5) * scale)))
            rim *= np.exp(rng.uniform(0, 0.35) * generate_noise(rng, 3 * scale))
            return 1.5 * level * nucleoplasm + rim, level * rng.uniform(0.1, 1.2)
        case "nuclear dots":
            dots = _draw_dots(
                rng, nuclei, (1, int(rng.integers(5, 22))), rng.uniform(0.4, 1.1) * scale
            )
            return level * nucleoplasm + 1.5 * dots, level * rng.uniform(0.2, 1.15)
    cytoplasm = rng.uniform(0.45, 0.95) if rng.random() < 0.7 else rng.uniform(1.1, 1.7)
    return nucleoplasm * (1 + rng.uniform(-0.25, 0.25) * nucleoli), cytoplasm


def _draw_cytoplasmic_stain(
    rng: Generator, pattern: str, nuclei: Layout, nucleus_distance: Array, scale: float
) -> Float32:
    proximity = np.exp(-nucleus_distance / (rng.uniform(3, 14) * scale))
    if pattern == "mitochondrial":
        granules = np.exp(
            rng.uniform(0.1, 0.6) * generate_noise(rng, rng.uniform(1.3, 3.5) * scale)
        )
        return 0.3 + granules * (0.2 + proximity) * np.exp(
            rng.uniform(0.1, 0.4) * generate_noise(rng, 14 * scale)
        )
    if pattern == "golgi":
        stacks = (
            generate_soft_mask(rng, 18 * scale, 0.4)
            * (nucleus_distance < 8 * scale)
            * (1 - nuclei.mask)
        )
        return rng.uniform(0.4, 0.8) + 3 * stacks * generate_soft_mask(rng, 2.5 * scale, 0.2, 1.5)
    horizontal, vertical = (
        np.maximum(draw_fibres(rng, rng.uniform(1, 2.5) * scale), 0) for _ in range(2)
    )
    filaments = horizontal + generate_soft_mask(rng, 30 * scale, 0) * (vertical.T - horizontal)
    return 0.5 + rng.uniform(0, 0.6) * proximity + rng.uniform(0.3, 1) * filaments


def _draw_mitotic_cells(
    rng: Generator, intensity: Float32, nuclei: Layout, diameter: float
) -> None:
    """Redraw a few `nuclei` in `intensity` as bright mitoses with a darker or brighter plate."""
    if not nuclei.nucleus_count:
        return
    mean_intensity = float(intensity[nuclei.labels > 0].mean())
    for label in np.flatnonzero(rng.random(nuclei.nucleus_count) < rng.uniform(0, 0.12)) + 1:
        cell_mask = nuclei.labels == label
        metaphase_plate = np.zeros(SHAPE, np.uint8)
        axes = diameter * rng.uniform(0.6, 0.9), diameter * rng.uniform(0.2, 0.4)
        cv2.ellipse(
            metaphase_plate,
            (np.argwhere(cell_mask).mean(0)[::-1], axes, rng.uniform(0, 180)),
            1,
            -1,
        )
        chromatin = blur_image(metaphase_plate, diameter / 30)[cell_mask] * rng.uniform(-0.7, 1.2)
        texture = np.exp(0.15 * generate_noise(rng, diameter / 12)[cell_mask])
        intensity[cell_mask] = mean_intensity * rng.uniform(1.1, 2.5) * (1 + chromatin) * texture

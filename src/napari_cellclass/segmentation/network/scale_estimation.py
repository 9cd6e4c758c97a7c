"""Per-image estimation of the nuclear diameter and the intensity levels."""

from dataclasses import dataclass, replace
from functools import cache, partial
from math import log2
from typing import NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Float32
from napari_cellclass._utils.parallel import map_threads
from napari_cellclass.segmentation.network.models import STRIDE, Kind, build_maps, run_network
from napari_cellclass.segmentation.network.polygons import decode_polygons
from napari_cellclass.segmentation.network.preprocessing import (
    Levels,
    build_network_input,
    estimate_fluorescence_levels,
    estimate_levels_below_outliers,
)

# In pixels of the network's input, after zooming.
IDEAL_DIAMETERS = {"brightfield": 18.0, "fluorescence": 23.0, "hep2": 23.0}
_CONTEXT_MARGIN = 48
_WINDOW_SIZE = 128
# In µm. Nuclei in sections vary so little that the pixel size determines the zoom.
_SECTIONED_DIAMETER = 5.2

# The factors on the estimated zoom from which adaptation selects. With each, `STRIDE` covers a
# whole number of image pixels, so that tiles can be aligned.
SCALES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 4 / 3, 2, 8 / 3, 4)

_TRIAL_ZOOMS = (1, 2, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
_COARSE_ZOOM = 1 / 8
_ZOOM_OCTAVES = (-5, 2)
# The maximum deviation from the ideal diameter at which segmentation is accurate, in octaves.
_TOLERANCE_OCTAVES = 0.85
_MAX_HEP2_ZOOM = 2.0  # at a higher zoom, its network outlines blurred edges too tightly
_MIN_TRIAL_SCORE = 0.35
_SMALL_HEP2_WEIGHT = 0.25  # objects too small to show a pattern are more often nucleoli than nuclei
# One high-scoring nucleus contributes evidence of about 30.
_MIN_EVIDENCE = 3.0
_SUFFICIENT_EVIDENCE = 250.0
_MIN_EVIDENCE_RATIO = 6.0  # by which weaker evidence must beat that of the expected zoom


@dataclass(frozen=True)
class NetworkParameters:
    """The per-image parameters of `segment_nuclei`.

    Attributes
    ----------
    kind : {"brightfield", "fluorescence", "hep2"}
    diameter : float
        The diameter of a typical nucleus, in pixels.
    zoom : float
        The factor by which the image is enlarged for the network: a power of two, times the
        scale of an adaptation.
    levels : (float, float) or None
        In fluorescence, the values of the background and of bright nuclei.
    head_weights : str
        The encoded weights of an adapted head, if any.
    """

    kind: Kind
    diameter: float
    zoom: float
    levels: Levels | None
    head_weights: str = ""

    def with_head(self, scale: float, head_weights: str = "") -> NetworkParameters:
        """Return a copy with the zoom multiplied by `scale`, one of `SCALES`, and with a head."""
        zoom = min(self.zoom * scale, 2 ** _ZOOM_OCTAVES[1])
        return replace(
            self, diameter=self.diameter / max(scale, 1), zoom=zoom, head_weights=head_weights
        )

    @property
    def alignment(self) -> int:
        """The grid, in pixels, on which tiles must start to reproduce the full image's labels."""
        return round(STRIDE / self.zoom)

    @property
    def margin(self) -> int:
        """The context that a nucleus requires around its centre, in pixels."""
        return round(_CONTEXT_MARGIN / self.zoom)


class _Trial(NamedTuple):
    evidence: float
    diameter: float


def estimate_parameters(
    image: Float32, kind: Kind, *, pixel_size: float | None = None, cell_size: float | None = None
) -> NetworkParameters:
    """Estimate the nuclear diameter in `image` and, for fluorescence, its intensity levels.

    Parameters
    ----------
    image : float32 array
        For brightfield, (3, H, W) RGB in 0-1; otherwise (H, W), of any gain and offset.
        A mosaic of patches may represent a slide.
    kind : {"brightfield", "fluorescence", "hep2"}
    pixel_size : float, optional
        In µm. In brightfield it sets the zoom, unless the nuclei clearly contradict it.
    cell_size : float, optional
        A typical nucleus's diameter in pixels, which replaces the estimate.

    Returns
    -------
    NetworkParameters
    """
    if kind != "brightfield":
        return _estimate_fluorescence_parameters(image, kind, cell_size)
    if cell_size:
        return NetworkParameters(kind, float(cell_size), _compute_zoom(kind, cell_size), None)
    return _estimate_brightfield_parameters(image, pixel_size)


def _estimate_fluorescence_parameters(
    image: Float32, kind: Kind, cell_size: float | None
) -> NetworkParameters:
    # Dots and nucleoli resemble nuclei at the wrong zoom, so evaluate every zoom.
    zooms = [_compute_zoom(kind, cell_size)] if cell_size else _TRIAL_ZOOMS

    @cache
    def find_best_trial(levels: Levels) -> _Trial:
        trials = map_threads(partial(_evaluate_zoom, image, kind, levels), zooms)
        return max(_Trial(_MIN_EVIDENCE, IDEAL_DIAMETERS[kind]), *trials)

    levels = estimate_fluorescence_levels(image)
    dim_levels = estimate_levels_below_outliers(image, levels)
    if dim_levels and find_best_trial(dim_levels).evidence > find_best_trial(levels).evidence:
        levels = dim_levels
    diameter = float(cell_size or find_best_trial(levels).diameter)
    return NetworkParameters(kind, diameter, _compute_zoom(kind, diameter), levels)


def _estimate_brightfield_parameters(image: Float32, pixel_size: float | None) -> NetworkParameters:
    """Prefer the zoom that `pixel_size` implies, so that fields agree with their slide."""
    kind: Kind = "brightfield"
    ideal_diameter = IDEAL_DIAMETERS[kind]
    best = _Trial(_MIN_EVIDENCE, ideal_diameter)
    tolerance = _TOLERANCE_OCTAVES
    if pixel_size:
        best = _Trial(_SUFFICIENT_EVIDENCE, _SECTIONED_DIAMETER / pixel_size)
        tolerance = 1.5 * _TOLERANCE_OCTAVES
    expected_zoom = _compute_zoom(kind, best.diameter)
    trials = {}
    for zoom in dict.fromkeys((expected_zoom, *_TRIAL_ZOOMS)):
        trials[zoom] = _evaluate_zoom(image, kind, None, zoom)
        best = max(best, trials[zoom])
        if (
            best.evidence > _SUFFICIENT_EVIDENCE
            and abs(log2(best.diameter * zoom / ideal_diameter)) < _TOLERANCE_OCTAVES
        ):
            break
    if best.evidence < min(
        _SUFFICIENT_EVIDENCE, _MIN_EVIDENCE_RATIO * trials[expected_zoom].evidence
    ):
        best = trials[expected_zoom]
    is_within_tolerance = abs(log2(best.diameter * expected_zoom / ideal_diameter)) < tolerance
    return NetworkParameters(
        kind,
        best.diameter,
        expected_zoom if is_within_tolerance else _compute_zoom(kind, best.diameter),
        None,
    )


def _compute_zoom(kind: Kind, diameter: float) -> float:
    """Return the zoom for `diameter` as a power of two, so that a field and its slide agree."""
    zoom = 2.0 ** int(np.clip(round(log2(IDEAL_DIAMETERS[kind] / diameter)), *_ZOOM_OCTAVES))
    return min(zoom, _MAX_HEP2_ZOOM) if kind == "hep2" else zoom


def _evaluate_zoom(image: Float32, kind: Kind, levels: Levels | None, zoom: float) -> _Trial:
    """Measure the area and diameter of the high-scoring nuclei in a sample at `zoom`."""
    if min(image.shape[-2:]) * zoom < 2 * STRIDE:
        return _Trial(0.0, 0.0)
    sample = _sample_windows(image, levels, zoom)
    maps = build_maps(run_network(sample, kind), sample.shape, kind)
    polygons = decode_polygons(maps, _MIN_TRIAL_SCORE)
    weights = np.square(np.maximum(polygons.scores - _MIN_TRIAL_SCORE, 0))
    # At a coarse zoom, uneven illumination causes one false positive.
    if np.count_nonzero(weights) < (2 if zoom <= _COARSE_ZOOM else 1):
        return _Trial(0.0, 0.0)
    area = np.quantile(polygons.areas, 0.5, weights=weights, method="inverted_cdf")
    # Not normalised by the sample area: one object would fill a small image at a low zoom.
    evidence = float(weights @ polygons.areas) * (
        _SMALL_HEP2_WEIGHT if kind == "hep2" and zoom > 1 else 1
    )
    return _Trial(evidence, float(2 * np.sqrt(area / np.pi) / zoom))


def _sample_windows(image: Float32, levels: Levels | None, zoom: float) -> Float32:
    """Concatenate four windows of the zoomed `image`, from those with the highest variance."""
    window_size = round(_WINDOW_SIZE / zoom)
    height, width = image.shape[-2:]
    if height * width <= 4 * window_size**2:
        return build_network_input(image, levels, zoom)
    windows = [
        image[..., top : top + window_size, left : left + window_size]
        for top in _compute_window_starts(height, window_size)
        for left in _compute_window_starts(width, window_size)
    ]
    coarse = np.nan_to_num(
        [window[..., :: window_size // 16, :: window_size // 16] for window in windows]
    )
    if levels is not None:  # a bright outlier must not attract the windows
        coarse = coarse.clip(max=levels[1])
    deviations = coarse.std((-2, -1), np.float64).reshape(len(windows), -1).sum(1)
    candidates = np.argsort(-deviations, kind="stable")[: max(4, len(windows) // 3)]
    selected = candidates[np.linspace(0, len(candidates) - 1, 4).round().astype(int)]
    return np.concatenate([build_network_input(windows[index], levels, zoom) for index in selected])


def _compute_window_starts(length: int, window_size: int) -> list[int]:
    count = min(-(-length // window_size), 24)
    return [int(start) for start in np.linspace(0, max(length - window_size, 0), count)]

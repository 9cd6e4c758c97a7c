"""Fitting a segmenter's input scale and head to corrected labels, with cross-validation."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass._utils.parallel import map_threads
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.recipes import Adaptation, Recipe
from napari_cellclass.segmentation.network import get_network_name, segment_nuclei
from napari_cellclass.segmentation.network.examples import Example
from napari_cellclass.segmentation.network.head import Samples, fit_head
from napari_cellclass.segmentation.network.scale_estimation import SCALES
from napari_cellclass.segmentation.nuclei import NUCLEUS_SEGMENTERS

MIN_NUCLEUS_COUNT = 30
_FOLD_COUNT = 3
_MAX_ROW_COUNT = 240_000  # per scale; they take 70 MB
_MIN_SCALE_GAIN = 0.005  # in the score, for each step from the estimated zoom
# A head is applied if it raises the held-out score by this much, in most bootstrap samples.
_MIN_GAIN = 0.002
_CONFIDENCE = 0.85
_BOOTSTRAP_COUNT = 1000


class AdaptationResult(NamedTuple):
    recipe: Recipe  # unchanged, unless `is_applied`
    is_applied: bool
    metric: str
    score_before: float
    score_after: float  # cross-validated
    nucleus_count: int

    def format_summary(self) -> str:
        scores = (
            f"On held-out corrections ({self.nucleus_count:,} nuclei), {self.metric} goes from "
            f"{self.score_before:.3f} to {self.score_after:.3f}"
        )
        if self.is_applied:
            return f"{scores}. The segmenter now uses what it has learned."
        return f"{scores}. That is no clear gain, so the segmenter is unchanged."


def validate_segmenter(recipe: Recipe) -> None:
    if recipe.segmenter not in NUCLEUS_SEGMENTERS:
        raise CellClassError(
            f"The segmenter '{recipe.segmenter}' of the recipe {recipe.name} is a threshold, and "
            "cannot learn. Use the recipe he, cells or hep2."
        )


def fit_adaptation(
    examples: Sequence[Example],
    recipe: Recipe,
    *,
    scores_outlines: bool,
    progress: Progress = ignore_progress,
) -> AdaptationResult:
    """Fit a scale and a head to `examples`, and apply them if they beat the unadapted network.

    Each example is scored by a scale and a head that were fitted without it. The score is PQ with
    `scores_outlines`; otherwise it is F1, as the true outlines are the network's own or unknown.
    """
    nucleus_count = sum(example.nucleus_count for example in examples)
    if nucleus_count < MIN_NUCLEUS_COUNT or len(examples) < _FOLD_COUNT:
        raise CellClassError(
            f"The corrected areas hold {nucleus_count} nuclei, but learning needs at least "
            f"{MIN_NUCLEUS_COUNT}, and a few hundred work best. Correct a larger area."
        )
    folds = _assign_folds(examples)

    def count_matches(example: Example, scale: float, weights: str = "") -> Float64:
        """Return the numerator and the denominator of the score."""
        parameters = example.parameters.with_head(scale, weights)
        counts = example.score_labels(segment_nuclei(example.image, parameters, recipe.sensitivity))
        return counts[[1 if scores_outlines else 0, 2]]

    @cache
    def count_unadapted_matches(scale: float) -> Float64:
        progress(0, 0)
        return np.array(map_threads(lambda example: count_matches(example, scale), examples))

    @cache
    def sample_rows(scale: float) -> list[Samples]:
        progress(0, 0)
        max_count = _MAX_ROW_COUNT // len(examples)
        return map_threads(
            lambda index: examples[index].sample_rows(
                scale, np.random.default_rng(index), max_count
            ),
            range(len(examples)),
        )

    def select_scale(is_training: Array) -> float:
        """Climb from the estimated zoom while the unadapted score rises."""

        def compute_score(scale: float) -> float:
            return _compute_score(count_unadapted_matches(scale)[is_training])

        best: float = 1
        start = SCALES.index(best)
        for scales in (SCALES[start - 1 :: -1], SCALES[start + 1 :]):
            for scale in scales:
                if compute_score(scale) > compute_score(best) + _MIN_SCALE_GAIN:
                    best = scale
                elif compute_score(scale) < compute_score(best):
                    break
        return best

    # The last subset has all examples, for the head that is applied.
    subsets = [folds != fold for fold in range(_FOLD_COUNT + 1)]
    scales = [select_scale(subset) for subset in subsets]
    samples_by_subset = [sample_rows(scale) for scale in scales]

    def fit_subset(fold: int) -> str:
        progress(fold, len(subsets))
        selected = (samples_by_subset[fold][index] for index in np.flatnonzero(subsets[fold]))
        samples = Samples(*map(np.concatenate, zip(*selected, strict=True)))
        return fit_head(samples, np.random.default_rng(fold)).encode_weights()

    heads = map_threads(fit_subset, range(len(subsets)))
    before = count_unadapted_matches(1)
    after = np.array(
        map_threads(
            lambda index: count_matches(examples[index], scales[folds[index]], heads[folds[index]]),
            range(len(examples)),
        )
    )
    is_applied = _is_improvement(before, after)
    if is_applied:
        adaptation = Adaptation(
            segmenter=recipe.segmenter,
            network=get_network_name(),
            scale=scales[-1],
            weights=heads[-1],
            nucleus_count=nucleus_count,
        )
        recipe = recipe.with_settings(adaptation=adaptation)
    metric = "panoptic quality" if scores_outlines else "F1"
    return AdaptationResult(
        recipe, is_applied, metric, _compute_score(before), _compute_score(after), nucleus_count
    )


def _assign_folds(examples: Sequence[Example]) -> Array:
    """Return each example's fold. Images are kept whole if there are enough of them."""
    image_indices = np.unique([example.image_index for example in examples], return_inverse=True)[1]
    groups = image_indices if image_indices.max() + 1 >= _FOLD_COUNT else np.arange(len(examples))
    return np.asarray(groups % _FOLD_COUNT)


def _compute_score(counts: Float64) -> float:
    numerator, denominator = counts.sum(axis=0)
    return float(numerator / denominator) if denominator else 1.0


def _is_improvement(before: Float64, after: Float64) -> bool:
    """Return whether `after` scores better than `before`, by a paired bootstrap of examples."""
    samples = np.random.default_rng(0).integers(len(before), size=(_BOOTSTRAP_COUNT, len(before)))
    gains = [_compute_score(after[rows]) - _compute_score(before[rows]) for rows in samples]
    return bool(np.quantile(gains, 1 - _CONFIDENCE) > _MIN_GAIN)

"""Automatic marker thresholds, from the pooled cells of a sample of images."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.parallel import map_threads
from napari_cellclass.assays.marker_gating import get_marker_feature, name_gate
from napari_cellclass.classification.automatic_threshold import estimate_threshold
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.channels import find_channel_index
from napari_cellclass.image.stack import Stack, subsample_pixels
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.recipes import MarkerGate, Recipe

_IMAGE_COUNT = 12
_VOLUME_COUNT = 3  # of each image
_BACKGROUND_QUANTILE = 0.1
_DEVIATIONS_PER_DIFFERENCE = 1.05  # per median absolute difference of adjacent pixels
_SIGNIFICANT_DIGITS = 4

type _Sample = tuple[Array, float, float]  # one image's values, background and noise


def resolve_thresholds(
    recipe: Recipe, readers: Sequence[Callable[[], ImageInput]], *, is_interactive: bool = False
) -> tuple[MarkerGate, ...]:
    """Return the gates of `recipe` with channel names, and thresholds for all of the images.

    One threshold for each image would split a well without positive cells. An ambiguous one is
    an error unless `is_interactive`, where the user sees it in the histogram.
    """
    is_numbered = any(re.fullmatch(r"channel\d+", gate.channel) for gate in recipe.gates)
    for read_image in readers if is_numbered else ():  # files may differ in their channel order
        with suppress(CellClassError):  # reported when the image is analysed
            names = read_image().stack.channel_names
            recipe = recipe.with_settings(gates=[name_gate(gate, names) for gate in recipe.gates])
            break
    automatic = [gate for gate in recipe.gates if gate.threshold is None]
    if not automatic:
        return recipe.gates
    errors = []

    def read_samples(read_image: Callable[[], ImageInput]) -> list[_Sample]:
        try:
            return _measure_markers(read_image(), recipe, automatic)
        except CellClassError as error:
            errors.append(error)
            return []

    # Seeded, not evenly spaced, which could select one column of a plate.
    indices = np.sort(np.random.default_rng(0).permutation(len(readers))[:_IMAGE_COUNT])
    images = list(filter(None, map_threads(read_samples, [readers[index] for index in indices])))
    if not images:
        cause = errors[0] if errors else "No cells were found. Set the thresholds as numbers."
        raise CellClassError(f"No automatic threshold can be computed. {cause}")
    thresholds = {}
    for gate, samples in zip(automatic, zip(*images, strict=True), strict=True):
        values, backgrounds, noises = zip(*samples, strict=True)
        pooled = np.concatenate(values)
        threshold, is_ambiguous = estimate_threshold(
            pooled, float(np.median(backgrounds)), float(np.median(noises))
        )
        if is_ambiguous and not is_interactive:
            low, high = np.quantile(pooled, [0.05, 0.95])
            raise CellClassError(
                f"{gate.channel} has no automatic threshold: the cells' means, mostly from "
                f"{low:.4g} to {high:.4g}, do not separate into negative and positive. Give a "
                f"number, as in --gate {gate.channel}=NUMBER, or drag it in the panel."
            )
        thresholds[gate] = float(f"{threshold:.{_SIGNIFICANT_DIGITS}g}")
    return tuple(
        gate.model_copy(update={"threshold": thresholds.get(gate, gate.threshold)})
        for gate in recipe.gates
    )


def _measure_markers(
    image: ImageInput, recipe: Recipe, gates: Sequence[MarkerGate]
) -> list[_Sample]:
    """Return a sample for each of `gates`, or [] if `image` has no cells."""
    plane = image.stack.representative_plane
    if plane.is_large:  # its overview is a mosaic of patches with content
        image = ImageInput(Stack((replace(plane, pixels=plane.overview),)))
    elif not image.crops:
        volumes = image.stack.volumes
        selected = volumes[np.linspace(0, len(volumes) - 1, _VOLUME_COUNT).astype(int), 0]
        image = image._replace(selections=dict.fromkeys(selected.tolist()))
    channels = tuple(gate.channel for gate in gates)
    families = ["intensity"]
    if any(gate.compartment != "nucleus" for gate in gates):
        families.append("cytoplasm")
    recipe = recipe.with_settings(
        features=families, feature_channels=[(name, channels) for name in families], columns=()
    )
    measurement = Pipeline(recipe).analyse_images(image, keep_labels=False).measurement
    samples = []
    for gate in gates if len(measurement) else ():
        feature = get_marker_feature(gate, measurement.channels, measurement.features.names)
        index = find_channel_index(plane.channels, gate.channel)
        pixels = subsample_pixels(plane.overview[index : index + 1, ::4], 1)
        noise = _DEVIATIONS_PER_DIFFERENCE * np.median(np.abs(np.diff(pixels)))
        background = np.quantile(pixels, _BACKGROUND_QUANTILE)
        samples.append((measurement.features.get_column(feature), float(background), float(noise)))
    return samples

"""The settings that a run infers once from a sample of its images, and applies to all."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from napari_cellclass.batch.job import BatchConfig
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.channels import ChannelSelector

_CHANNEL_SAMPLE_COUNT = 3


def resolve_settings(
    config: BatchConfig, records: Sequence[ImageRecord]
) -> tuple[BatchConfig, list[str]]:
    """Return `config` with its nuclear channel and thresholds, and a message for each threshold."""
    recipe = config.recipe
    if recipe.segment_channel is None and (channel := _infer_nuclear_channel(config, records)):
        recipe = recipe.with_settings(segment_channel=channel)
    if config.model is None:
        return replace(config, recipe=recipe), []
    model = config.model.resolve_gates(recipe, [record.read_input for record in records])
    messages = [
        f"Automatic threshold: {gate}."
        for gate, requested in zip(model.recipe.gates, recipe.gates, strict=True)
        if requested.threshold is None
    ]
    return replace(
        config, model=model, recipe=recipe.with_settings(gates=model.recipe.gates)
    ), messages


def _infer_nuclear_channel(config: BatchConfig, records: Sequence[ImageRecord]) -> str | None:
    """Return the channel that most sampled images select by content, if they share channels."""
    unlabelled = [record for record in records if record.labels.mask is None]
    if len(unlabelled) < 2 or config.recipe.channels != "all" or config.recipe.channel:
        return None
    votes = Counter[tuple[str, ...]]()
    channel_sets = set()
    indices = np.unique(np.linspace(0, len(unlabelled) - 1, _CHANNEL_SAMPLE_COUNT).astype(int))
    for index in indices:
        with suppress(CellClassError):  # reported when the image is analysed
            source = next(config.pipeline.prepare_planes(unlabelled[index].read_input()))
            selector = ChannelSelector(source.plane)
            if selector.is_grey or selector.find_counterstain_index() is not None:
                return None
            channel_sets.add(source.plane.channels)
            votes[source.preprocessing.segmented_channels] += 1
    channels = max(votes, key=votes.__getitem__, default=())
    return channels[0] if len(channels) == len(channel_sets) == 1 else None

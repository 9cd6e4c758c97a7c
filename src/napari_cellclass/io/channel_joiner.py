"""Merging of single-channel files into one multichannel image."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import RGB, Plane, Stack, subsample_pixels

# The maximum deviation from the tint, as a fraction of the intensity range.
_MAX_TINT_DEVIATION = 0.05
_MIN_TINTED_FRACTION = 0.97  # the fraction of pixels that must match; the rest may be a scale bar


def join_channels(stacks: Mapping[str, Stack]) -> Stack:
    """Merge `stacks`, keyed by channel name. The axes and spacing are those of the first."""
    (first_name, first), *_ = stacks.items()
    for name, stack in stacks.items():
        if stack.label_shape != first.label_shape:
            cause = f"has the shape {stack.label_shape}, but that of {first_name} has "
            cause += str(first.label_shape)
        elif not is_one_channel(stack.planes[0]):
            cause = "holds several channels itself"
        else:
            continue
        raise CellClassError(
            f"the file of channel {name} {cause}. Move it away or, if the files are separate "
            "images, give --channels-from none."
        )
    planes = (
        replace(
            channel_planes[0],
            pixels=np.stack([_extract_intensity(plane) for plane in channel_planes]),
            channels=tuple(stacks),
        )
        for channel_planes in zip(*(stack.planes for stack in stacks.values()), strict=True)
    )
    return replace(first, planes=tuple(planes))


def is_one_channel(plane: Plane) -> bool:
    """Return whether `plane` is grey, or one pseudocoloured channel exported as RGB."""
    if plane.channels != RGB:
        return len(plane.channels) == 1
    colours = subsample_pixels(plane.overview, 4).reshape(len(RGB), -1)
    intensity = colours.max(axis=0)
    if not (bright := intensity > intensity.mean()).any():
        return True
    tint = np.median(colours[:, bright] / intensity[bright], axis=1, keepdims=True)
    deviations = np.abs(colours - tint * intensity).max(axis=0)
    return bool(
        np.quantile(deviations, _MIN_TINTED_FRACTION) <= _MAX_TINT_DEVIATION * np.ptp(intensity)
    )


def _extract_intensity(plane: Plane) -> Any:
    return plane.pixels.max(axis=0) if plane.channels == RGB else plane.pixels[0]

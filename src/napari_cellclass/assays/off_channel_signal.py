"""Detects a well's signal in a channel other than the one that the model measures."""

from typing import Literal, Self

from napari_cellclass._utils.records import Record
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.stack import GREY, Plane
from napari_cellclass.pipeline.preprocessing import Preprocessing


class OffChannelSignal(Record):
    found: str
    expected: str
    # A blue channel is most likely a counterstain, but may bleed into the expected one.
    kind: Literal["stain", "blue", "counterstain"] = "stain"

    @classmethod
    def from_plane(
        cls, plane: Plane, preprocessing: Preprocessing, default_channel: str | None
    ) -> Self | None:
        """Return the off-channel signal of `plane`, or None.

        `default_channel` is the channel assumed for a model that was trained on greyscale images.
        """
        channels = ChannelSelector(plane)
        used_channel, *other_channels = preprocessing.measured_channels
        input_spec = preprocessing.spec
        if other_channels or preprocessing.measured_channels == GREY:
            return None
        expected = input_spec.channels[0]
        (index,) = preprocessing.measured_indices
        if used_channel != expected and expected in channels.names:
            return cls(found=used_channel, expected=expected)
        if used_channel != expected and (
            used_channel == "blue" or index == channels.find_counterstain_index()
        ):
            return cls(
                found=used_channel,
                expected=default_channel if default_channel and (expected,) == GREY else expected,
            )
        if index in (stained := channels.find_stained_indices()) or not channels.contrast.any():
            return None
        brightest = max(
            stained, key=lambda candidate: candidate not in preprocessing.segmentation_indices
        )
        signal_channel = channels.names[brightest]
        if brightest in preprocessing.segmentation_indices:
            return cls(found=signal_channel, expected=used_channel, kind="counterstain")
        return cls(
            found=signal_channel,
            expected=used_channel,
            kind="blue" if signal_channel == "blue" else "stain",
        )

    @property
    def reason(self) -> str:
        return (
            f"the signal is in the channel {self.found}, but the model uses {self.expected}; "
            "check the filters, or choose the stained channel"
        )

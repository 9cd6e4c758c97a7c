"""Nikon ND2 files. Each stage position is a scene."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.io.image_file import ImageFile
from napari_cellclass.io.metadata import Metadata, convert_to_seconds, filter_plausible_spacing
from napari_cellclass.io.mosaic import StageBox, compute_stage_box


class Nd2Reader(ImageFile):
    def __init__(self, path: Path, exit_stack: ExitStack) -> None:
        import nd2

        super().__init__(path, exit_stack)
        self._nd2 = exit_stack.enter_context(nd2.ND2File(path))

    @cached_property
    def _positions(self) -> list[Any]:
        loops = (loop for loop in self._nd2.experiment if loop.type == "XYPosLoop")
        return next((loop.parameters.points for loop in loops), [])

    def _get_titles(self) -> list[str]:
        titles = [point.name or f"XYPos:{index}" for index, point in enumerate(self._positions)]
        return titles or ["XYPos:0"]

    def read_stage_box(self, scene: int) -> StageBox | None:
        metadata = self.read_metadata(scene)
        if not self._positions or not metadata.spacing or not self._nd2.metadata.channels:
            return None
        x, y, _ = self._positions[scene].stagePositionUm
        height, width = metadata.plane_shape
        size = height * metadata.spacing["Y"], width * metadata.spacing["X"]
        matrix = self._nd2.metadata.channels[0].volume.cameraTransformationMatrix
        return compute_stage_box((y, x), size, matrix)

    def read_metadata(self, scene: int) -> Metadata:
        sizes = {axis: size for axis, size in self._nd2.sizes.items() if axis != "P"}
        channels = self._nd2.metadata.channels or []
        names = self._normalize_channel_names([channel.channel.name for channel in channels])
        # nd2 reports 1 µm for an axis that is not calibrated, and for the z of JPEG 2000 files.
        is_calibrated = channels[0].volume.axesCalibrated if channels else (False, False, False)
        x, y, z = self._nd2.voxel_size()
        steps = {"Y": y, "X": x} if is_calibrated[0] else {}
        if is_calibrated[2] or z != 1:
            steps["Z"] = z
        shape = tuple(sizes.values())
        spacing = filter_plausible_spacing(steps)
        interval = self._read_frame_interval()
        return Metadata("".join(sizes), shape, names, spacing, "ND2 metadata", interval)

    def _read_frame_interval(self) -> float | None:
        """Return the mean measured period, or else the planned one."""
        for loop in self._nd2.experiment:
            if loop.type == "TimeLoop":
                parameters = loop.parameters
                return convert_to_seconds(parameters.periodDiff.avg or parameters.periodMs, "ms")
        return None

    def read_pixels(self, scene: int) -> Array:
        metadata = self.read_metadata(scene)
        metadata.validate_size(self._nd2.dtype.itemsize, tiled=False, lazy=False)
        pixels = np.reshape(self._nd2.asarray(scene), metadata.shape)
        return pixels[..., ::-1] if "S" in metadata.axes else pixels  # stored as BGR

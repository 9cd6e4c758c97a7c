"""Pipeline inputs: an image with its mask, and its preprocessed planes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.image.channel_names import parse_name_list
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane, Stack, StackKind, as_stack
from napari_cellclass.pipeline.label_edits import LabelEdit, apply_label_edits
from napari_cellclass.pipeline.preprocessing import Preprocessing
from napari_cellclass.pipeline.user_columns import UserColumns


class CellSelection(NamedTuple):
    """A selection of a plane's cells, by label in the input mask or by (y, x) point."""

    labels: Sequence[int] = ()
    points: Sequence[tuple[int, int]] = ()

    def resolve_ids(self, labels: Array, box: Box) -> list[int]:
        """Return the selected ids. `labels` covers `box` of the plane."""
        point_labels = (
            labels[y - box.top, x - box.left] for y, x in self.points if box.contains_points(y, x)
        )
        return [*self.labels, *map(int, point_labels)]


class ImageInput(NamedTuple):
    stack: Stack
    mask: Any = None  # labels or a binary mask, possibly lazy; None to segment the image
    crops: bool = False  # whether each plane shows one cell
    positive: bool | None = None  # the intensity category, if specified
    # Restricts the analysis: maps a plane index to its selected cells, or to None for all cells.
    selections: Mapping[int, CellSelection | None] | None = None
    cell_mask: Any = None  # labels of whole cells, which bound the cytoplasm
    user_columns: UserColumns | None = None
    regions: tuple[Region, ...] = ()  # if not empty, cells outside them are dropped
    label_edits: tuple[LabelEdit, ...] = ()  # applied to `mask` or to the segmented labels
    # Whether `mask` is our output, so neither binary nor with another background than 0.
    has_final_labels: bool = False
    # Set by `resolve_volumes`: the plane indices of each volume, and related warnings.
    volumes: Int64 | None = None
    warnings: tuple[str, ...] = ()

    @property
    def is_3d(self) -> bool:
        """Whether `resolve_volumes` has grouped its planes into volumes."""
        return self.volumes is not None and self.volumes.shape[1] > 1

    @classmethod
    def from_arrays(
        cls,
        image: Any,
        labels: Any = None,
        *,
        crops: bool,
        pixel_size: float | None,
        channel_axis: int | None,
        channel_names: Sequence[str],
        stack: StackKind | None,
        z_step: float | None,
        cell_labels: Any = None,
        table: pd.DataFrame | None = None,
    ) -> ImageInput:
        """Build an input from the arguments that the public array functions share."""
        labels, cell_labels = _unwrap_labels(labels), _unwrap_labels(cell_labels)
        shape = None if labels is None else np.shape(labels)
        if shape is None and stack and getattr(image, "ndim", 0) == 3 and image.shape[-1] > 4:
            shape = image.shape  # a few planes are not channels
        if table is not None and labels is None:
            raise CellClassError(
                "A cell table requires labels. Pass the labels that its ids refer to."
            )
        input_stack = as_stack(
            image,
            channel_axis=channel_axis,
            channels=parse_name_list(channel_names),
            labels_shape=shape,
        )
        calibrated_stack = input_stack.with_pixel_size(pixel_size).with_stack_kind(stack, z_step)
        user_columns = None if table is None else UserColumns.from_table(pd.DataFrame(table))
        return cls(
            calibrated_stack, labels, crops, cell_mask=cell_labels, user_columns=user_columns
        )


def _unwrap_labels(labels: Any) -> Any:
    """Return the label array of what `read_image` returned; any other value is unchanged."""
    if not isinstance(labels, Stack):
        return labels
    return labels.read_labels() if labels.read_labels else labels.array


@dataclass(frozen=True)
class PreparedPlane:
    """A plane, or a volume represented by its sharpest plane. Volume masks are (z, y, x)."""

    image_index: int  # index into the pipeline's inputs
    plane_index: int  # within the image
    plane: Plane
    preprocessing: Preprocessing
    mask: Any
    positive: bool | None
    selection: CellSelection | None
    plane_indices: tuple[int, ...]  # of all planes of the volume
    sections: tuple[Plane, ...]  # the planes at those indices
    frame: int | None  # time index
    cell_mask: Any = None
    user_columns: UserColumns | None = None
    z_aspect: float | None = None  # the z step in pixel widths, if it is known
    regions: tuple[Region, ...] = ()
    label_edits: tuple[LabelEdit, ...] = ()
    has_final_labels: bool = False
    # The shape of the output labels, for a crop in a padded stack.
    padded_shape: tuple[int, int] | None = None

    def edit_labels(self, labels: Array, origin: tuple[int, int] = (0, 0)) -> Array:
        """Apply the reader's edits to the (y, x) or (z, y, x) labels that start at `origin`."""
        volume = labels.reshape(-1, *labels.shape[-2:])
        edited = apply_label_edits(volume, self.plane_indices, self.label_edits, origin)
        return edited.reshape(labels.shape)

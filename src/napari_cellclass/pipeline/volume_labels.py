"""Grouping of an image's planes into volumes, and conversion of its mask to 3-D labels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.cells import TOP, Cells
from napari_cellclass.image.masks import (
    get_binary_foreground,
    load_integer_labels,
    split_label_planes,
)
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.mask_normalization import (
    set_background_to_zero,
    split_repeated_labels,
)
from napari_cellclass.segmentation.stitching import stitch_planes

_MAX_DISPLACED_FRACTION = 0.1  # fraction of ids that may be displaced in the next plane
_MAX_BOX_GAP = 2  # pixels between the boxes of one id in adjacent planes
_SAMPLE_PAIR_COUNT = 12
_STACK_Z_HINT = "pass --stack z (in Python, stack='z')"
_UNKNOWN_AXIS_WARNING = (
    "A stack's axis type is unknown, so each plane is analysed separately. For z sections, "
    f"{_STACK_Z_HINT}; otherwise --stack time, --stack planes or --crops."
)
_PER_PLANE_WARNING = (
    f"A z-stack is analysed plane by plane, so a nucleus is counted in each. "
    f"For 3-D cells, {_STACK_Z_HINT}."
)
_INCONSISTENT_IDS_WARNING = "The ids of a z-stack's labels differ from plane to plane"


def resolve_volumes(image: ImageInput) -> ImageInput:
    """Return `image` with `volumes` set, and a 3-D mask converted to in-memory labels."""
    if image.volumes is not None:
        return image
    stack, volumes = image.stack, image.stack.volumes
    planar_image = image._replace(volumes=np.arange(len(stack.planes))[:, None])
    if image.crops:
        return planar_image
    if volumes.shape[1] == 1:
        if stack.has_z_axis:
            return planar_image._replace(warnings=(_PER_PLANE_WARNING,))
        return planar_image._replace(
            warnings=(_UNKNOWN_AXIS_WARNING,) if stack.is_kind_unknown else ()
        )
    if stack.planes[0].is_large:
        raise CellClassError(
            "The planes of this z-stack are too large for 3-D cells: the limit is 4096 × 4096 "
            "pixels. Crop it, or pass --stack planes (in Python, stack='planes')."
        )
    if image.mask is None:
        return image._replace(volumes=volumes)
    split_label_planes(image.mask, stack)  # raises if the shapes differ
    planes = load_integer_labels(image.mask).reshape(-1, *stack.plane_shape)
    volume_labels = (
        [planes] if len(volumes) == 1 else [planes[plane_indices] for plane_indices in volumes]
    )
    volume_labels = [_convert_to_labels(volume) for volume in volume_labels]
    warnings: tuple[str, ...] = ()
    if any(map(_is_labelled_per_plane, volume_labels)):
        if stack.explicit_kind is None:
            return planar_image._replace(
                warnings=(f"{_INCONSISTENT_IDS_WARNING}. {_PER_PLANE_WARNING}",)
            )
        volume_labels = list(map(stitch_planes, volume_labels))
        warnings = (f"{_INCONSISTENT_IDS_WARNING}, and are joined by overlap.",)
    else:
        volume_labels = list(map(split_repeated_labels, volume_labels))
    return image._replace(
        mask=join_volumes(volume_labels, volumes), volumes=volumes, warnings=warnings
    )


def join_volumes(volume_labels: Sequence[Array], volumes: Int64) -> Array:
    """Return the (z, y, x) labels of each of `volumes` as one array, in the image's plane order."""
    if len(volume_labels) == 1:
        return volume_labels[0]
    return np.asarray(np.concatenate(volume_labels)[volumes.argsort(axis=None)])


def _convert_to_labels(volume: Array) -> Array:
    """Set the background of `volume` to 0, and label the components of a binary mask."""
    labels = set_background_to_zero(volume.reshape(-1, volume.shape[-1])).reshape(volume.shape)
    if get_binary_foreground(labels):
        from scipy import ndimage  # slow to import

        components, component_count = ndimage.label(labels, np.ones((3, 3, 3)))
        return np.asarray(components) if component_count > 1 else labels
    return labels


def _is_labelled_per_plane(labels: Array) -> bool:
    """Return whether planes were labelled independently: ids move, or none spans two planes."""
    nonempty_planes = np.flatnonzero(labels[:, ::2, ::2].any(axis=(1, 2)))
    pairs = [z for z, next_z in pairwise(nonempty_planes) if next_z == z + 1]
    shared_count = displaced_count = has_overlap = 0
    for z in pairs[:: max(1, len(pairs) // _SAMPLE_PAIR_COUNT)]:
        upper, lower = Cells.from_labels(labels[z]), Cells.from_labels(labels[z + 1])
        _, upper_rows, lower_rows = np.intersect1d(upper.ids, lower.ids, return_indices=True)
        upper_boxes, lower_boxes = (
            upper.cell_layout[upper_rows, TOP:],
            lower.cell_layout[lower_rows, TOP:],
        )
        gaps = np.maximum(
            upper_boxes[:, :2] - lower_boxes[:, 2:], lower_boxes[:, :2] - upper_boxes[:, 2:]
        )
        shared_count += len(gaps)
        displaced_count += int((gaps > _MAX_BOX_GAP).any(axis=1).sum())
        has_overlap = has_overlap or bool(np.logical_and(labels[z], labels[z + 1]).any())
    return (
        displaced_count > _MAX_DISPLACED_FRACTION * shared_count
        if shared_count
        else bool(has_overlap)
    )

"""A small network that segments each nucleus as a star-convex polygon."""

from napari_cellclass.segmentation.network.inference import segment_at_point, segment_nuclei
from napari_cellclass.segmentation.network.models import Kind, get_network_name
from napari_cellclass.segmentation.network.scale_estimation import (
    NetworkParameters,
    estimate_parameters,
)

__all__ = [
    "Kind",
    "NetworkParameters",
    "estimate_parameters",
    "get_network_name",
    "segment_at_point",
    "segment_nuclei",
]

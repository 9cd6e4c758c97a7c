"""Segmentation of a window of a study's image, with the parameters of the full image."""

from collections.abc import Sequence

from napari_cellclass._utils.arrays import Int32
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.preprocessing import Preprocessing, compute_preprocessing
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.network.scale_estimation import NetworkParameters
from napari_cellclass.segmentation.nuclei import get_point_segmenter
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState


def get_network_parameters(
    state: StudyState, image: StudyImage, recipe: Recipe, plane_indices: Sequence[int]
) -> tuple[Preprocessing, NetworkParameters]:
    """Return the cached preprocessing and network parameters of a plane or a volume."""
    stack = image.stack
    recipe = recipe.with_settings(sensitivity=0)  # the parameters do not depend on it

    def estimate_parameters() -> tuple[Preprocessing, NetworkParameters]:
        plane = stack.planes[stack.find_highest_contrast_plane(plane_indices)]
        preprocessing = compute_preprocessing(plane, recipe.segmentation_only, state.loaded_spec)
        pixels = preprocessing.extract_segmentation_input(plane.overview)
        segmenter = get_point_segmenter(recipe)
        return preprocessing, segmenter.estimate_parameters(pixels, recipe, plane.pixel_size)

    inputs = (
        list(plane_indices),
        recipe.segmentation_key,
        state.loaded_spec,
        image.record.source.pixels,
        stack.pixel_size,
    )
    return image.cache.get_or_compute("segmentation parameters", inputs, estimate_parameters)


def segment_window(
    state: StudyState, image: StudyImage, recipe: Recipe, plane_index: int, box: Box
) -> Int32:
    """Return the labels that `recipe` gives in `box`, without any label edits."""
    volume = (
        [plane_index] if image.label_index is None else image.cells.get_volume_planes(plane_index)
    )
    preprocessing, parameters = get_network_parameters(state, image, recipe, volume)
    plane = image.stack.planes[plane_index]
    outer_box = box.with_margin(parameters.margin, plane.shape, parameters.alignment)
    pixels = preprocessing.extract_segmentation_input(plane.read_box(*outer_box))
    labels = get_point_segmenter(recipe).segment_field(pixels, parameters, recipe)
    return labels[box.to_relative(outer_box).slices]

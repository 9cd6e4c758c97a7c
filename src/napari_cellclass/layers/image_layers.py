"""Layer data for a study's images, and the callback that binds added layers to a workspace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from napari.layers import Layer

from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.image.stack import RGB, UNKNOWN_AXIS, Plane
from napari_cellclass.io.image_reader import is_tiff, read_pyramid
from napari_cellclass.layers.camera import fit_view_to_layer
from napari_cellclass.layers.conversion import SOURCE_KEY
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import OPEN_CALLBACK_KEY, Workspace
from napari_cellclass.pipeline.pipeline import compute_z_aspect
from napari_cellclass.results.cell_store import CellStore
from napari_cellclass.results.rendering import assign_channel_colours
from napari_cellclass.study import thumbnails
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.settings import apply_segmentation
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study

LayerData = tuple[Any, dict[str, Any], str]
_MAX_COARSEST_LEVEL_SIZE = 1536  # maximum edge length of a pyramid's coarsest level, in pixels


def show_study_image(session: Workspace, study: Study, image: StudyImage) -> StepCoroutine[None]:
    if (previous_view := session.view) is not None:
        yield from previous_view.sync_from_layer(session.viewer)  # its layers may be removed next
    if (view := session.get_view(image)) is not None:
        session.make_current(study, image)
        session.focus_view(view)
        if view is not previous_view:
            fit_view_to_layer(session.viewer, view.image_layers[0])
        return
    snapshot = study.state
    image = snapshot.get_latest_image(image)
    loaded_image, layers = yield lambda _: load_layer_data(snapshot, image)
    for data, style, layer_type in attach_open_callback(study, loaded_image, layers):
        session.viewer.add_layer(Layer.create(data, style, layer_type))


def load_layer_data(state: StudyState, image: StudyImage) -> tuple[StudyImage, list[LayerData]]:
    """Return `image` with its labels loaded, unless it is large, and its image layer data."""
    stack = image.stack
    style = {}
    if stack.has_z_axis and (aspect := compute_z_aspect(stack)):  # for the true aspect ratio in 3-D
        style["scale"] = [aspect if axis.name == "Z" else 1 for axis in stack.axes]
    layers = build_image_layers(image, style)
    return state.ensure_labels([image])[0], layers


def read_image_layers(record: ImageRecord) -> list[LayerData]:
    """Return the layer data of the file or scene `record`: one per channel, scaled in µm."""
    image = StudyImage(record)
    axes = image.stack.axes
    style = {
        "scale": [axis.spacing or 1 for axis in axes],
        "units": ["um" if axis.spacing else "pixel" for axis in axes],
        "axis_labels": [
            str(index - len(axes)) if axis.name == UNKNOWN_AXIS else axis.name.lower()
            for index, axis in enumerate(axes)
        ],
    }
    layers = build_image_layers(image, style)
    for _, options, _ in layers:
        options["metadata"] = {SOURCE_KEY: record}
        options["name"] = record.stem if len(layers) == 1 else f"{record.stem} :: {options['name']}"
    return layers


def build_image_layers(image: StudyImage, style: dict[str, Any]) -> list[LayerData]:
    """Return layer data with `style`: one layer for an RGB `image`, otherwise one per channel."""
    stack = image.stack
    is_rgb = stack.channel_names == RGB
    options: list[dict[str, Any]] = [{"name": image.name}]
    if len(stack.channel_names) == 1:
        display = thumbnails.get_display_settings(image)
        options[0]["contrast_limits"] = display.low, display.high
    elif not is_rgb:
        colours = assign_channel_colours(stack.planes[0])
        tints = thumbnails.get_display_settings(image).colormaps
        options = [
            {"name": name, "colormap": colour, "contrast_limits": tint[:2], "blending": "additive"}
            for name, colour, tint in zip(stack.channel_names, colours, tints, strict=True)
        ]
        options[0]["blending"] = "translucent_no_depth"  # hides the images beneath
    levels = _build_pyramid(image) if image.is_large else [stack.array]
    layers: list[LayerData] = []
    for channel, layer_options in enumerate(options):
        data = [level[..., channel, :, :] for level in levels] if len(options) > 1 else levels
        layer_options |= {"rgb": is_rgb, **style}
        layers.append((data if len(data) > 1 else data[0], layer_options, "image"))
    return layers


def _build_pyramid(image: StudyImage) -> list[Any]:
    """Return the file's resolution levels, then halved ones down to `_MAX_COARSEST_LEVEL_SIZE`."""
    stack = image.stack
    file_levels = image.record.source.read_levels(image.stack)
    levels = [level_stack.array for level_stack in (stack, *file_levels)]
    is_rgb = stack.channel_names == RGB
    coarsest = levels[-1]
    stride = 2
    while (
        max(levels[-1].shape[-3:-1] if is_rgb else levels[-1].shape[-2:]) > _MAX_COARSEST_LEVEL_SIZE
    ):
        levels.append(
            coarsest[..., ::stride, ::stride, :] if is_rgb else coarsest[..., ::stride, ::stride]
        )
        stride *= 2
    store = CellStore.open(image.record.labels.store)
    if file_levels or not store or len(stack.planes) > 1:
        return levels
    stride, pixels = store.read_overview()  # avoids reading the full slide for the initial view
    overview = replace(stack, planes=(Plane(pixels, stack.channel_names),)).array
    return [*levels[: stride.bit_length() - 1], overview] if stride > 1 else levels[:1]


def attach_open_callback(
    study: Study, image: StudyImage, layers: list[LayerData], warnings: Sequence[str] = ()
) -> list[LayerData]:
    """Attach a callback to `layers` that makes `study` current in the workspace that adds them."""

    def bind_layers(session: Workspace, last_layer: Layer) -> None:
        viewer = session.viewer
        end = viewer.layers.index(last_layer) + 1
        added_layers = tuple(viewer.layers[index] for index in range(end - len(layers), end))
        view = session.add_view(View(study, image, added_layers, is_managed=True))
        mask = image.record.labels.mask
        session.make_current(study, image)
        if view.image.label_index is not None:
            view.show_labels(viewer, view.image.label_index)
        elif mask is not None and is_tiff(mask) and len(image.stack.planes) > 1:
            view.show_label_pyramid(viewer, read_pyramid(mask, as_ids=True))
        session.focus_view(view)
        fit_view_to_layer(viewer, added_layers[0])
        session.regions.sync_with_view(viewer, view, force=True)
        session.add_messages(warnings)

    study.apply(apply_segmentation(study.state, image))
    layers[-1][1]["metadata"] = {OPEN_CALLBACK_KEY: bind_layers}
    return layers

"""Display settings of image layers, so that thumbnails match the canvas."""

import numpy as np
from napari.layers import Image as ImageLayer

from napari_cellclass.layers.workspaces import Workspace
from napari_cellclass.results.rendering import ChannelColormap, DisplaySettings
from napari_cellclass.study.image import StudyImage


def get_display_settings(session: Workspace, image: StudyImage) -> DisplaySettings | None:
    """Return the colormaps and contrast limits of the layers of `image`, or None if none match."""
    if (view := session.get_view(image)) is None:
        return None
    layers = view.image_layers
    if layers[0].rgb:
        colours = "red", "lime", "blue"
        lower_limit, upper_limit = layers[0].contrast_limits
        tints = [
            ChannelColormap.from_colour(lower_limit, upper_limit, colour, layers[0].gamma)
            for colour in colours
        ]
    else:
        are_all_hidden = not any(layer.visible for layer in layers)  # another image is current
        tints = [_build_tint(layer, is_visible=layer.visible or are_all_hidden) for layer in layers]
    matches_channels = len(tints) == len(view.image.stack.planes[0].channels)
    return DisplaySettings(colormaps=tuple(tints)) if matches_channels else None


def _build_tint(layer: ImageLayer, *, is_visible: bool) -> ChannelColormap:
    colours = layer.colormap.map(np.linspace(0, 1, 256) ** layer.gamma)[:, :3] * 255 * is_visible
    lower_limit, upper_limit = layer.contrast_limits
    return ChannelColormap(lower_limit, upper_limit, colours.round().astype(np.uint8).tobytes())

"""Named regions: drawn, or opened from QuPath. Where an image has any, only they are analysed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Shapes

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import (
    FOLLICLE_CLASS,
    NON_FOLLICLE_CLASS,
    Region,
    deduplicate_region_names,
    select_follicles,
)
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.region_reader import read_regions
from napari_cellclass.layers.binding import get_role
from napari_cellclass.layers.conversion import find_channel_groups, is_overlaid
from napari_cellclass.layers.shapes import extract_regions, normalise_regions
from napari_cellclass.layers.step import unwrap_proxy
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import Workspace, workspace


def draw_regions(viewer: ViewerModel) -> Shapes:
    """Begin to draw the current image's regions with the mouse.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    Shapes layer
        Whatever is drawn on it becomes a region, or a follicle if there is a class `centroblast`.
    """
    session = workspace(viewer)
    shapes = session.regions.show_regions(session.viewer, _resolve_target_view(session))
    session.viewer.layers.selection.active = shapes
    shapes.mode = "add_polygon_lasso"
    return shapes


def set_regions(viewer: ViewerModel, regions: Shapes | Mapping[str, Any] | Sequence[Any]) -> None:
    """Replace the current image's regions.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    regions : Shapes layer, or list or dict of arrays
        An array is a polygon: rows of (y, x) in the image's pixels. A dict's keys, or a column
        `name` in the layer's table, name them. An empty list removes all regions.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.set_regions(viewer, {"tumour": [(0, 0), (0, 200), (200, 0)]})
    >>> layers.workspace(viewer).study.shown.record.regions[0].name
    'tumour'
    """
    session = workspace(viewer)
    regions = unwrap_proxy(regions)
    view = _resolve_target_view(session)
    if isinstance(regions, Shapes):
        session.set_regions(view, extract_regions(view, regions))
        return
    named_polygons = (
        regions.items() if isinstance(regions, Mapping) else (("", polygon) for polygon in regions)
    )
    try:
        input_regions = [
            Region.from_contours(str(name), [vertices]) for name, vertices in named_polygons
        ]
    except ValueError, IndexError, TypeError:
        raise CellClassError("Each region must be three or more rows of (y, x).") from None
    if len(valid_regions := normalise_regions(view, input_regions)) < len(input_regions):
        raise CellClassError(
            "A region has no area on the image. Check that its vertices are (y, x)."
        )
    session.set_regions(view, valid_regions)


def open_regions(viewer: ViewerModel, path: PathLike) -> list[str]:
    """Add QuPath's annotations to the current image's regions.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    path : path
        A GeoJSON file. Its points, lines and detections are ignored.

    Returns
    -------
    list of str
        The names of all the image's regions.
    """
    session = workspace(viewer)
    view = _resolve_target_view(session)
    existing_regions = view.image.record.regions
    new_regions = [
        region
        for region in read_regions(path)
        if all(
            (region.parts, region.position) != (existing.parts, existing.position)
            for existing in existing_regions
        )
    ]
    session.set_regions(view, deduplicate_region_names([*existing_regions, *new_regions]))
    return [region.name for region in view.image.record.regions]


def rename_region(viewer: ViewerModel, old: str, new: str | None) -> None:
    """Rename or delete one of the current image's regions.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    old : str
        The region's current name.
    new : str or None
        The new name. None deletes the region.
    """
    session = workspace(viewer)
    regions = {region.name: region for region in session.require_view().image.record.regions}
    if old not in regions:
        raise CellClassError(f"There is no region '{old}'.")
    if new is None:
        del regions[old]
    else:
        new = " ".join(new.split())
        if not new or (new != old and new in regions):
            raise CellClassError(
                f"A region needs a name that is unique and not empty, not '{new}'."
            )
        regions[old] = replace(regions[old], name=new)
    session.set_regions(session.require_view(), deduplicate_region_names(list(regions.values())))


def mark_follicle(viewer: ViewerModel, name: str, is_follicle: bool = True) -> None:
    """Include one of the current image's regions in the centroblast count, or exclude it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    name : str
        The region's name.
    is_follicle : bool
        Its class becomes `Follicle` or `Not a follicle`. The other follicles stay follicles.
    """
    session = workspace(viewer)
    regions = session.require_view().image.record.regions
    if name not in [region.name for region in regions]:
        raise CellClassError(f"There is no region '{name}'.")
    follicles = select_follicles(regions)
    classes = {region.name: FOLLICLE_CLASS for region in follicles if not region.is_follicle}
    classes[name] = FOLLICLE_CLASS if is_follicle else NON_FOLLICLE_CLASS
    marked = (
        replace(region, classification=classes.get(region.name, region.classification))
        for region in regions
    )
    session.set_regions(session.require_view(), tuple(marked))


def _resolve_target_view(session: Workspace) -> View:
    """Return the current view, or bind the topmost image if it covers that or none is current."""
    view = session.view
    image_layers = [
        layer
        for layer in session.viewer.layers
        if isinstance(layer, ImageLayer) and not get_role(layer)
    ]
    candidates = (
        session.find_occluding_layers(view)
        if view
        else [layer for layer in image_layers if layer.visible]
    )
    if not candidates:
        return session.require_view()
    groups = filter(is_overlaid, find_channel_groups(image_layers))
    return session.bind_image(
        next((group for group in groups if candidates[-1] in group), candidates[-1])
    )

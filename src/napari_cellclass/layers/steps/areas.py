"""Annotating all cells inside a drawn area."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes

from napari_cellclass._utils.progress import Progress
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import Region, is_in_regions
from napari_cellclass.layers.binding import AREA_ROLE
from napari_cellclass.layers.shapes import begin_drawing, extract_polygons
from napari_cellclass.layers.step import Step, StepCoroutine, unwrap_proxy
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.study.annotations import annotate_cells
from napari_cellclass.study.cell_source import get_cell_source, list_region_tile_boxes, select_cells
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState

_MAX_CELL_COUNT = 20_000  # per area; each annotation is stored and trained on


def draw_area(viewer: ViewerModel) -> Shapes:
    """Begin to draw an area of the current image with the mouse, for `annotate_area`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current image is used.

    Returns
    -------
    Shapes layer
        In lasso mode.
    """
    session = workspace(viewer)
    return begin_drawing(session.viewer, session.require_view(), AREA_ROLE, "add_polygon_lasso")


@Step
def annotate_area(
    viewer: ViewerModel, areas: Shapes | Sequence[Any], name: str | None
) -> StepCoroutine[int]:
    """Annotate each cell of the current image whose centroid lies inside `areas`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    areas : Shapes layer, or list of arrays
        An array is a polygon: rows of (y, x) in the image's pixels, on the plane in view.
    name : str or None
        The class. None clears the cells' annotations.

    Returns
    -------
    int
        The number of cells.
    """
    session = workspace(viewer)
    view = session.require_view()
    areas = unwrap_proxy(areas)
    polygons = (
        [points for _, points in extract_polygons(view, areas)]
        if isinstance(areas, Shapes)
        else areas
    )
    try:
        regions = [Region.from_contours("", [polygon]) for polygon in polygons]
    except ValueError, IndexError, TypeError:
        raise CellClassError("Each area must be three or more rows of (y, x).") from None
    if not (regions := [region for region in regions if region.parts]):
        return 0
    yield from view.sync_from_layer(session.viewer)
    plane = view.get_displayed_plane(session.viewer)
    image, points = yield partial(_find_cells, view.study.state, view.image, regions, plane)
    view.study.apply(
        annotate_cells(view.study.state, image, dict.fromkeys(points, name)), undoable=True
    )
    return len(points)


def _find_cells(
    state: StudyState, image: StudyImage, regions: list[Region], plane: int, progress: Progress
) -> tuple[StudyImage, list[Point]]:
    """Return `image` with the cells in `regions` loaded, and a point inside each of them."""
    if image.is_large:
        source = get_cell_source(state, image, state.model)
        if not (tile_boxes := list_region_tile_boxes(source, regions)):
            return image, []
        image = select_cells(image, source, tile_boxes, "to annotate", progress=progress)
    cells = image.cells
    is_inside = is_in_regions(regions, cells.centroids[:, 0], cells.centroids[:, 1])
    rows = np.flatnonzero(is_inside & np.isin(cells.planes, cells.get_volume_planes(plane)))
    if len(rows) > _MAX_CELL_COUNT:
        raise CellClassError(
            f"The area holds {len(rows):,} cells, but at most {_MAX_CELL_COUNT:,} can be annotated "
            "at once. Draw a smaller one: a few hundred cells per class are enough."
        )
    return image, list(map(cells.find_interior_point, rows.tolist()))

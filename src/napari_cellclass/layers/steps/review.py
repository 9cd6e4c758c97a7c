"""Cell lists for review, and navigation to a cell."""

import numpy as np
from napari.components import ViewerModel

from napari_cellclass.layers.image_layers import show_study_image
from napari_cellclass.layers.step import Step, StepCoroutine, compute_on_cells
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.study import review
from napari_cellclass.study.review import CellList, Comparison

_HIGHLIGHT_SCALE = 1.7  # highlight diameter divided by cell diameter
_MIN_FOCUS_SIZE = 70  # twice the minimum diameter of a focused cell, in screen pixels


@Step
def review_queue(viewer: ViewerModel) -> StepCoroutine[CellList]:
    """List the unannotated cells for active learning, the most informative first.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    CellList
        Index it with a slice or an array. `.table()` gives each cell's image, plane, label and
        class.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.teach(truth, {1: "a", 2: "a", 3: "b", 4: "b"})
    >>> model = layers.train(viewer, image, truth)
    >>> list(layers.review_queue(viewer)[:3].table())
    ['image', 'plane', 'label', 'class']
    """
    return compute_on_cells(workspace(viewer).study, review.build_review_queue)


@Step
def cells_of_class(viewer: ViewerModel, name: str) -> StepCoroutine[CellList]:
    """List the cells of class `name`: annotated first, then predicted by descending confidence.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    name : str
        The class.

    Returns
    -------
    CellList
        Index it with a slice or an array. `.table()` gives each cell's image, plane, label and
        class.
    """
    return compute_on_cells(workspace(viewer).study, review.list_class_cells, name)


@Step
def mitotic_cells(viewer: ViewerModel) -> StepCoroutine[CellList]:
    """List the current specimen's mitotic cells, both annotated and proposed by an ANA model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    CellList
        The brightest first.
    """
    return compute_on_cells(workspace(viewer).study, review.list_mitotic_cells)


@Step
def compare_readings(
    viewer: ViewerModel, first: str, second: str = review.MODEL_READER
) -> StepCoroutine[Comparison]:
    """Measure the agreement between two readers, or between a reader and the model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    first : str
        A reader's name; "" is the unnamed reader.
    second : str, optional
        Another reader's name. Defaults to the model, with held-out predictions for training cells.

    Returns
    -------
    Comparison
        With `.agreement.disagreement`, `.agreement.kappa`, and the cells that are `.disputed`.
    """
    return compute_on_cells(workspace(viewer).study, review.compare_readers, first, second)


@Step
def go_to_cell(viewer: ViewerModel, cells: CellList, index: int) -> StepCoroutine[None]:
    """Centre the camera on the cell at `index` in `cells`, showing its image first if necessary.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    cells : CellList
        For example, the result of `review_queue`.
    index : int
        The cell's index in `cells`.
    """
    session = workspace(viewer)
    image, row = cells.get_cell(index)
    label_index = image.cells
    if session.view is None or session.view is not session.get_view(image):
        yield from show_study_image(session, session.study, image)
    view = session.require_view()
    camera = session.viewer.scene.camera
    position = view.to_world_position(label_index.find_interior_point(row))
    for axis, coordinate in enumerate(position[:-2], -len(position)):
        session.viewer.dims.set_point(axis, coordinate)
    displayed_axes = np.array(session.viewer.dims.displayed) - session.viewer.dims.ndim
    camera.center = tuple(np.take(position, displayed_axes, mode="wrap"))
    diameter = label_index.box_sizes[row] * abs(view.image_layers[0].scale[-1])
    camera.zoom = max(camera.zoom, _MIN_FOCUS_SIZE / diameter / 2)
    if session.viewer.dims.ndisplay == 2:
        session.cell_focused.emit(_HIGHLIGHT_SCALE * diameter * camera.zoom / 2)

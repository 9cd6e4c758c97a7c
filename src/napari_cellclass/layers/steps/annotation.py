"""Classes and annotations. Changes are recorded immediately; `refresh` retrains and redraws."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cellclass._utils.arrays import Array
from napari_cellclass.assays.class_names import ANNOTATED, CLASS_PRESETS
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.binding import get_binding
from napari_cellclass.layers.conversion import get_full_resolution
from napari_cellclass.layers.step import run_coroutine, unwrap_proxy
from napari_cellclass.layers.views import View
from napari_cellclass.layers.workspaces import find_view, workspace
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.study import classes as study_classes
from napari_cellclass.study.annotations import annotate_cells, annotate_image
from napari_cellclass.study.cell_source import get_cell_source, select_cells
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.review import CellList
from napari_cellclass.study.study import Study

_ANNOTATION_COLUMNS = ["class", "source"]


def add_classes(viewer: ViewerModel, names: str | Iterable[str]) -> list[str]:
    """Add the classes `names`, each with a distinct colour.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    names : str, or list of str
        One class, several, or a preset: "ANA patterns", "ANA cytoplasmic patterns",
        "Follicular lymphoma" or "Ki-67 and other DAB stains".

    Returns
    -------
    list of str
        All the study's classes.

    Examples
    --------
    >>> layers.add_classes(viewer, ["tumour", "stroma"])
    ['tumour', 'stroma']
    """
    session = workspace(viewer)
    names = CLASS_PRESETS.get(names, [names]) if isinstance(names, str) else names
    session.apply_state(study_classes.add_classes(session.state, names), undoable=True)
    return list(session.state.classes)


def rename_class(viewer: ViewerModel, old: str, new: str | None) -> None:
    """Rename, merge or delete a class.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    old : str
        The class.
    new : str or None
        Another class's name merges the two. None deletes it with its annotations.
    """
    session = workspace(viewer)
    session.apply_state(study_classes.rename_class(session.state, old, new), undoable=True)


def pick_class(viewer: ViewerModel, name: str) -> None:
    """Select `name` as the class that a click assigns.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    name : str
        The class name. A new class is added.
    """
    session = workspace(viewer)
    state, class_name = study_classes.resolve_class(session.state, name)
    session.apply_state(state.update(selected_class=class_name))


def teach(cells: Layer, classes: Mapping[int, str | None], *, plane: int | None = None) -> None:
    """Annotate cells by label with `classes`.

    Parameters
    ----------
    cells : Labels layer
        The layer that holds the cells' labels.
    classes : dict
        Class names by label; None clears an annotation.
    plane : int, optional
        Zero-based plane index, for labels that repeat across planes.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.teach(truth, {1: "a", 2: "a", 3: "b", 4: "b"})
    >>> truth.features["class"][3]
    'b'
    """
    cells = unwrap_proxy(cells)
    if (match := find_view(cells)) is None:
        _queue_annotations(cells, classes, plane)
        return
    session, view = match
    run_coroutine(view.sync_from_layer(session.viewer))
    points = annotate_labels(view, cells, classes, plane)
    if view.image.label_index is not None:
        ids = view.get_displayed_ids()
        _write_annotation_columns(
            view.labels_layer,
            ids[view.image.cells.find_rows_at_points(points)],
            list(classes.values()),
            ids,
        )


def teach_at(viewer: ViewerModel, position: Sequence[float], name: str | None) -> bool:
    """Annotate the cell at `position` with the class `name`, as a click does.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    position : sequence of float
        In the viewer's world coordinates.
    name : str or None
        The class; None clears it.

    Returns
    -------
    bool
        False if no cell is there.
    """
    session = workspace(viewer)
    view = session.view
    if view is None or (image := view.clickable_image) is None:
        return False
    point = view.to_image_point(position)
    if (row := image.cells.find_rows_at_points([point])[0]) < 0:
        return False
    classes = {image.cells.find_interior_point(row, point[1:]): name}
    session.apply_state(annotate_cells(session.state, image, classes), undoable=True)
    return True


def teach_image(viewer: ViewerModel, name: str | None) -> None:
    """Annotate every complete cell of the current image with the class `name`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    name : str or None
        The class or, for an ANA control, `negative`. None clears the annotation.
    """
    session = workspace(viewer)
    session.apply_state(
        annotate_image(session.state, session.require_view().image, name, session.state.reader),
        undoable=True,
    )


def teach_cells(
    viewer: ViewerModel, cells: CellList, names: Sequence[str | None] | str | None
) -> None:
    """Annotate `cells` with the classes `names`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    cells : CellList
        For example, the result of `review_queue`.
    names : str or None, or one for each cell
        ``cells.classes`` accepts the predictions, and None clears the annotations.
    """
    session = workspace(viewer)
    cell_classes = [names] * len(cells) if names is None or isinstance(names, str) else list(names)
    state = session.state
    for image, classes in cells.group_by_image(cell_classes).items():
        state = annotate_cells(state, image, classes)
    session.apply_state(state, undoable=True)


def undo(viewer: ViewerModel) -> bool:
    """Undo the last change to the annotations, classes, regions or labels.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    bool
        False if there is no such change.
    """
    return _apply_history(viewer, "Undid", Study.undo)


def redo(viewer: ViewerModel) -> bool:
    """Redo the last undone change.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    bool
        False if there is no such change.
    """
    return _apply_history(viewer, "Redid", Study.redo)


def begin_reading(viewer: ViewerModel, reader: str, *, blind: bool = False) -> None:
    """Record annotations under a reader's name from now on.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    reader : str
        For a second reading by the same person, use a new name, such as "AB 2".
    blind : bool
        Hide the predictions and every other reading.
    """
    session = workspace(viewer)
    session.apply_state(session.state.update(reader=" ".join(reader.split()), blind=blind))


def annotate_labels(
    view: View, layer: Layer, classes: Mapping[int, str | None], plane: int | None
) -> list[Point]:
    """Annotate cells by their labels on `layer`, and return a point inside each."""
    points = view.locate_labels(layer, list(classes), plane)
    state = view.study.state
    image = view.image
    if image.label_index is None and points:
        source = get_cell_source(state, image, state.model)
        tile_boxes = sorted({cell[0] for point in points if (cell := source.get_cell_at(point))})
        image = select_cells(image, source, tile_boxes, "to annotate") if tile_boxes else image
    view.study.apply(
        annotate_cells(state, image, dict(zip(points, classes.values(), strict=True))),
        undoable=True,
    )
    return points


def apply_pending_annotations(view: View, labels_layer: Layer) -> None:
    for plane, classes in get_binding(labels_layer).pending_classes.items():
        annotate_labels(view, labels_layer, classes, plane)
    get_binding(labels_layer).pending_classes.clear()


def _queue_annotations(
    labels_layer: Layer, classes: Mapping[int, str | None], plane: int | None
) -> None:
    ids = np.unique(get_full_resolution(labels_layer))
    if missing := [label for label in classes if label not in ids or label == 0]:
        raise CellClassError(f"The layer '{labels_layer.name}' has no cell {missing[0]}.")
    get_binding(labels_layer).pending_classes.setdefault(plane, {}).update(classes)
    if (
        plane is None
        and hasattr(labels_layer, "features")
        and feature_table.can_use_dense_table(ids)
    ):
        _write_annotation_columns(
            labels_layer, list(classes), list(classes.values()), ids[ids > 0].astype(np.int64)
        )


def _write_annotation_columns(
    labels_layer: Layer, ids: Any, names: Sequence[str | None], all_ids: Array
) -> None:
    """Write annotations to the layer's feature table immediately, without retraining."""
    managed_columns = feature_table.list_managed_columns(labels_layer, "classes")
    table = feature_table.index_by_label(labels_layer)[managed_columns].reindex(
        index=all_ids, columns=managed_columns or _ANNOTATION_COLUMNS
    )
    table = table.astype(dict.fromkeys(_ANNOTATION_COLUMNS, object))
    table.loc[ids, _ANNOTATION_COLUMNS] = np.array(
        [(name, name and ANNOTATED) for name in names], object
    ).reshape(-1, 2)
    feature_table.merge_features(
        labels_layer, feature_table.build_dense_table(all_ids, table), "classes"
    )


def _apply_history(
    viewer: ViewerModel, action_name: str, apply_step: Callable[[Study], list[StudyImage] | None]
) -> bool:
    session = workspace(viewer)
    if session.view is not None:  # a brush stroke may be the last change
        run_coroutine(session.view.sync_from_layer(session.viewer))
    images = apply_step(session.study)
    if images and len(images) == 1 and images[0].key != session.state.current_image_key:
        session.add_messages([f"{action_name} a change on {images[0].name}."])
    return images is not None

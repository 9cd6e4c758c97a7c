"""The layers that display one image of a study, and the synchronisation of its labels."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer

from napari_cellclass._utils.arrays import Array
from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.image.stack import to_numpy
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.binding import (
    VIEWPORT_ROLE,
    get_role,
    is_renamed,
    list_derived_layers,
    set_visibility,
    show_label_contours,
)
from napari_cellclass.layers.conversion import LayerTransform, get_full_resolution, to_plane_index
from napari_cellclass.layers.step import StepCoroutine, run_coroutine
from napari_cellclass.pipeline.label_edits import (
    LabelEdit,
    Point,
    compute_label_edit,
    edit_lazy_labels,
)
from napari_cellclass.pipeline.label_index import LabelIndex, find_label_points
from napari_cellclass.pipeline.user_columns import COLLISION_SUFFIX, UserColumns
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.base import get_recipe_network_name
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.study import Study


@dataclass(eq=False)
class View:
    study: Study
    _image: StudyImage
    image_layers: tuple[ImageLayer, ...]
    is_managed: bool = False  # the plugin added the layers, and may remove them
    source_layer: Layer | None = None  # the layer that the labels are read from
    labels_layer: Labels = None  # holds the feature table: the source layer, or one derived from it
    is_relabelled: bool = False  # whether the displayed labels are sequential, not the originals
    measurement_inputs: tuple[LabelIndex, Recipe, bool] | None = None  # inputs of the feature table
    segmentation_key: object = None  # of the recipe that drew the labels, if one did
    column_annotations: frozenset[Annotation] = frozenset()  # imported at the last training
    cell_subset: StudyImage | None = None  # a slide's cells in the viewport
    viewport_key: object = None  # the viewport and transform at which those cells were rendered
    hides_classes: bool = False  # while the reader searches an audit square
    _synced_data: Array | None = None  # the layer data that `_displayed_labels` was read from
    _displayed_labels: LabelIndex | None = None
    _displayed_base: LabelIndex | None = None  # `_displayed_labels` before its edits
    _levels: list[Any] | None = None  # a slide's label pyramid, before `_displayed_edits`
    _displayed_edits: tuple[LabelEdit, ...] = ()
    _is_replacing: bool = False  # while a step replaces the labels in both the study and the layer

    def __post_init__(self) -> None:
        self._original_image_data = [layer.data for layer in self.image_layers]

    @property
    def image(self) -> StudyImage:
        self._image = self.study.state.get_latest_image(self._image)
        return self._image

    def store_image(self, image: StudyImage, *, undoable: bool = False) -> None:
        self.study.apply(self.study.state.with_images(image), undoable=undoable)

    @property
    def is_image_data_replaced(self) -> bool:
        return any(
            layer.data is not data
            for layer, data in zip(self.image_layers, self._original_image_data, strict=True)
        )

    @property
    def geometry(self) -> LayerTransform:
        return LayerTransform.from_layer(self.image_layers[0], self.image.stack)

    @property
    def uses_viewport(self) -> bool:
        """Whether only the viewport's cells are rendered, as the image is too large for a layer."""
        return self.image.is_large

    @property
    def clickable_image(self) -> StudyImage | None:
        """The image that holds the displayed cells, or None if none are displayed."""
        if self.uses_viewport:
            return self.cell_subset
        return (
            self.image
            if self.labels_layer is not None and self.image.label_index is not None
            else None
        )

    def reject_slide(self) -> None:
        if self.uses_viewport:
            raise CellClassError(
                f"{self.image.name} is a slide. This operation needs a field of up to "
                "4096 × 4096 pixels."
            )

    def list_layers(self, viewer: ViewerModel) -> list[Layer]:
        derived_layers = [
            layer for image in self.image_layers for layer in list_derived_layers(viewer, image)
        ]
        candidates = dict.fromkeys(
            [*self.image_layers, self.source_layer, self.labels_layer, *derived_layers]
        )
        return [layer for layer in candidates if layer is not None and layer in viewer.layers]

    def can_remove(self, layer: Layer) -> bool:
        """Return whether `layer` can be recreated from the study."""
        return layer in self.image_layers or (get_role(layer) is not None and not is_renamed(layer))

    def show_as_contours(self) -> None:
        """Display user-supplied labels as contours, since filled labels occlude the image."""
        if self.source_layer is not self.labels_layer and self.source_layer is not None:
            set_visibility(self.source_layer, False)
        if isinstance(self.labels_layer, Labels) and not self.labels_layer.contour:
            self.labels_layer.contour = 1

    def replace_labels(
        self, viewer: ViewerModel, label_index: LabelIndex, recipe: Recipe | None = None
    ) -> tuple[Labels, list[str]]:
        """Store and show the newly segmented `label_index`.

        Pass `recipe` if it may segment the image again automatically. Return the labels layer, and
        a message if edited labels are kept on a separate layer.
        """
        messages = []
        previous_layer = self.source_layer
        image = self.image
        if (
            image.has_label_edits
            and previous_layer is not None
            and previous_layer in viewer.layers
            and get_role(previous_layer)
        ):
            previous_layer.name = f"{image.name} mended cells"
            previous_layer.visible = False
            messages = [
                f"Your edited labels are kept as '{previous_layer.name}'. "
                "Select that layer to restore them."
            ]
        self.segmentation_key = recipe and recipe.segmentation_key
        segmenter_id = (
            get_recipe_network_name(recipe, crops=image.record.options.crops) if recipe else ""
        )
        # User columns are keyed by label, so they do not carry over.
        segmented_image = image.with_new_labels(
            label_index, user_columns=None, found_by=segmenter_id
        )
        segmentation_settings = recipe.segmentation_key if recipe and self.is_managed else None
        with self._suppress_layer_sync():
            self.store_image(
                replace(
                    segmented_image,
                    is_auto_segmented=True,
                    segmentation_settings=segmentation_settings,
                ),
                undoable=image.has_label_edits,
            )
            return self.show_labels(viewer, label_index), messages

    @contextmanager
    def _suppress_layer_sync(self) -> Iterator[None]:
        self._is_replacing = True
        try:
            yield
        finally:
            self._is_replacing = False

    def show_labels(self, viewer: ViewerModel, label_index: LabelIndex) -> Labels:
        """Show `label_index` on the managed labels layer, and reset its feature table."""
        if self.image_layers[0] not in viewer.layers:
            raise CellClassError(f"{self.image.name} was removed before its cells could be shown.")
        self.measurement_inputs = None
        geometry = self.geometry
        # A feature table has one row per label, but segmentation restarts at 1 in each plane.
        is_relabelled = self.image.is_auto_segmented and len(label_index.volumes) > 1
        data = (label_index.relabel_sequential() if is_relabelled else label_index.labels).reshape(
            geometry.shape
        )
        layer = show_label_contours(viewer, self.image_layers[0], data.copy(), geometry.transform)
        flags = pd.DataFrame(
            {"on_border": label_index.on_border & (not self.image.record.options.crops)}
        )
        if crops := self.image.stack.crops:
            rows = [crops[index] for index in label_index.planes.tolist()]
            flags["image"] = [crop.name for crop in rows]
            flags["true_class"] = [crop.class_name for crop in rows]
            flags["specimen"] = [crop.specimen for crop in rows]
        ids = np.arange(1, len(label_index) + 1) if is_relabelled else label_index.ids
        is_dense = feature_table.can_use_dense_table(ids)
        feature_table.reset_features(
            layer, feature_table.build_dense_table(ids, flags) if is_dense else pd.DataFrame()
        )
        self._attach_source(viewer, layer, label_index, data, is_relabelled)
        self._show_user_columns()
        return layer

    def read_user_columns(self) -> None:
        """Store the columns that the user or another plugin added to the feature table."""
        if (label_index := self.image.label_index) is None or self.labels_layer is None:
            return
        table = feature_table.get_user_columns(self.labels_layer)
        if self.is_relabelled and len(table):
            table = table[table["label"].isin(self.get_displayed_ids())]
            rows = table["label"].to_numpy(np.int64) - 1
            table = table.assign(label=label_index.ids[rows], plane=label_index.planes[rows])
        user_columns = UserColumns.from_table(table)
        if (
            user_columns is None
            and self.source_layer is not self.labels_layer
            and isinstance(self.source_layer, Labels)
        ):
            user_columns = UserColumns.from_table(feature_table.get_user_columns(self.source_layer))
        if user_columns != self.image.record.labels.user_columns:
            self.store_image(self.image.with_labels(user_columns=user_columns))

    def _show_user_columns(self) -> None:
        label_index = self.image.cells
        user_columns = self.image.record.labels.user_columns
        if user_columns is None or not len(label_index):
            return
        volume_indices = label_index.volume_by_plane[label_index.planes]
        stack = self.image.stack
        volume_tables = [
            user_columns.select_rows(
                label_index.ids[volume_indices == volume_index],
                planes,
                stack.get_frame_index(planes[0]) or volume_index,
            )
            for volume_index, planes in enumerate(label_index.volumes.tolist())
        ]
        table = feature_table.build_dense_table(
            self.get_displayed_ids(), pd.concat(volume_tables, ignore_index=True)
        )
        managed_table = self.labels_layer.features
        table = table.drop(columns=["label", "index"]).rename(
            columns={name: name + COLLISION_SUFFIX for name in managed_table}
        )
        self.labels_layer.features = pd.concat([managed_table, table], axis=1)

    def prepare_editing(self, viewer: ViewerModel) -> None:
        """Read pending brush strokes, and store the displayed labels in the study."""
        run_coroutine(self.sync_from_layer(viewer))
        self._store_displayed_labels(viewer)

    def _store_displayed_labels(self, viewer: ViewerModel) -> None:
        """Store a segmented stack's sequential labels, which so far exist only on the layer."""
        if (
            self.is_relabelled
            and self.labels_layer is self.source_layer
            and self._synced_data is not None
        ):
            label_index = self.image.cells
            displayed_labels = LabelIndex.from_labels(
                self._synced_data.reshape(label_index.labels.shape), label_index.volumes
            )
            with self._suppress_layer_sync():
                self.store_image(
                    replace(self.image.with_base_labels(displayed_labels), is_auto_segmented=False)
                )
                self._attach_source(viewer, self.source_layer, displayed_labels, self._synced_data)

    def sync_to_layer(self, viewer: ViewerModel) -> None:
        """Copy the study's label changes to the layer, applying single edits in place."""
        image = self.image
        displayed_labels = self._displayed_labels
        source = self.source_layer
        synced_data = self._synced_data
        if self._is_replacing or source is None:
            return
        if self._levels is not None:
            if (
                image.record.labels.array is self._levels[0]
                and image.record.pending_edits != self._displayed_edits
            ):
                self._displayed_edits = image.record.pending_edits
                levels = [
                    edit_lazy_labels(self._levels[0], self._displayed_edits),
                    *self._levels[1:],
                ]
                source.data = levels if source.multiscale else levels[0]
            return
        label_index = image.label_index
        if (
            label_index is None
            or label_index is displayed_labels
            or displayed_labels is None
            or synced_data is None
        ):
            return
        labels = label_index.labels.reshape(synced_data.shape)
        data = source.data
        is_editable = (
            isinstance(source, Labels) and isinstance(data, np.ndarray) and data.flags.writeable
        )
        if (
            image.base_labels is not self._displayed_base
            or not is_editable
            or not np.array_equal(synced_data.ravel(), displayed_labels.labels.ravel())
        ):
            source.visible = False  # it has other labels, or is a binary mask or read-only
            self.show_labels(viewer, label_index).visible = True
            return
        self._attach_source(viewer, source, label_index, labels)
        if np.can_cast(labels.dtype, data.dtype) or labels.max() <= np.iinfo(data.dtype).max:
            np.copyto(data, labels, where=labels != synced_data, casting="unsafe")
            source.refresh(extent=False)
        else:
            source.data = np.where(labels != synced_data, labels, data)

    def show_label_pyramid(self, viewer: ViewerModel, levels: list[Any]) -> Labels:
        """Show a large image's labels from the lazy pyramid `levels`."""
        data = levels if len(levels) > 1 else levels[0]
        transform = self.geometry.transform
        self.source_layer = self.labels_layer = show_label_contours(
            viewer, self.image_layers[0], data, transform
        )
        self._levels = levels
        self._displayed_edits = ()
        return self.labels_layer

    def bind_lazy_labels(self, layer: Layer) -> None:
        """Use `layer`, another tool's lazy layer, as the image's labels."""
        if layer is not self.source_layer and get_role(layer) is None:
            labels_key = uuid.uuid4().hex
            self._levels = None
            self.store_image(
                self.image.with_new_labels(
                    None, array=get_full_resolution(layer), labels_key=labels_key
                )
            )
        self.source_layer = self.labels_layer = layer

    def _attach_source(
        self,
        viewer: ViewerModel,
        source: Layer,
        label_index: LabelIndex,
        synced_data: Array,
        is_relabelled: bool = False,
    ) -> None:
        """Bind `source` as the labels' source; `label_index` was read from `synced_data`."""
        self.source_layer = source
        self._synced_data = synced_data
        self._displayed_labels = label_index
        self.is_relabelled = is_relabelled
        self._displayed_base = self.image.base_labels
        if isinstance(source, Labels) and get_role(source) and source.mode == "pan_zoom":
            # napari's brush starts on label 1, which would add to that cell wherever it paints.
            source.selected_label = min(
                max(int(synced_data.max()), self.image.highest_label) + 1,
                np.iinfo(source.dtype).max,
            )
        has_same_labels = isinstance(source, Labels) and np.array_equal(
            synced_data.ravel(), label_index.labels.ravel()
        )
        is_one_crop = (
            self.image.record.options.crops and len(label_index) == 1 and isinstance(source, Labels)
        )
        if is_relabelled or (
            feature_table.can_use_dense_table(label_index.ids) and (has_same_labels or is_one_crop)
        ):
            self.labels_layer = source
            return
        geometry = self.geometry
        self.is_relabelled = True
        sequential_labels = label_index.relabel_sequential().reshape(geometry.shape)
        self.labels_layer = show_label_contours(
            viewer, self.image_layers[0], sequential_labels, geometry.transform, "numbered cells"
        )
        self.labels_layer.editable = False  # it is derived from `source`, which takes the edits
        empty_table = pd.DataFrame(index=range(len(label_index)))
        feature_table.reset_features(
            self.labels_layer, feature_table.build_cell_table(empty_table, label_index, True)
        )

    def sync_from_layer(
        self, viewer: ViewerModel, source: Layer | None = None
    ) -> StepCoroutine[None]:
        """Read the labels from a new `source`, or from the current one if its data changed."""
        source = self.source_layer if source is None else source
        if source is None or self.uses_viewport:
            return
        data = get_full_resolution(source)
        synced_data = self._synced_data if source is self.source_layer else None
        if self.labels_layer is not source and self.labels_layer not in viewer.layers:
            synced_data = None  # the derived layer was deleted, and must be recreated

        image = self.image
        recipe = self.study.recipe
        is_managed_layer = get_role(source) is not None

        def read_labels(_: object) -> tuple[LabelIndex, Array] | None:
            if synced_data is not None and np.array_equal(to_numpy(data), synced_data):
                return None
            current_data = to_numpy(data).copy()
            return image.build_label_index(
                current_data, recipe, is_final=is_managed_layer
            ), current_data

        result = yield read_labels
        if not result:
            return
        if synced_data is not None and self.image.label_index is not image.label_index:
            return  # another step replaced the labels during the read
        label_index, layer_data = result
        previous_labels = self.image.label_index
        is_repainted = (
            source is self.source_layer
            and previous_labels is not None
            and previous_labels.labels.shape == label_index.labels.shape
        )
        if is_repainted and np.array_equal(self.image.cells.volumes, label_index.volumes):
            self._store_displayed_labels(viewer)
            edit = compute_label_edit(self.image.cells, label_index)
            image = self.image.with_edit(edit, label_index) if edit else self.image
            undoable = edit is not None
        else:
            segmenter_id = image.record.labels.found_by if get_role(source) else ""
            image = self.image.with_new_labels(
                label_index, edited=is_renamed(source), found_by=segmenter_id
            )
            self.measurement_inputs = None
            undoable = self.image.has_label_edits
        with self._suppress_layer_sync():
            self.store_image(image, undoable=undoable)
            self._attach_source(viewer, source, image.cells, layer_data)

    def invalidate_labels(self) -> None:
        """Make `sync_from_layer` read the source again, after the stack's axes changed."""
        self._synced_data = self.measurement_inputs = None

    def get_displayed_ids(self) -> Array:
        """Return the displayed label of each cell."""
        return (
            np.arange(1, len(self.image.cells) + 1) if self.is_relabelled else self.image.cells.ids
        )

    def find_rows(self, layer: Layer, ids: Sequence[Any], plane: int | None) -> Array:
        """Return the row indices of the cells that have the labels `ids` on `layer`."""
        label_index = self.image.cells
        if layer is self.labels_layer:
            rows = pd.Index(self.get_displayed_ids()).get_indexer(ids)
        elif plane is None and len(label_index.volumes) > 1:
            raise CellClassError(
                f"The labels of '{layer.name}' repeat across planes. Set `plane` to specify "
                "which plane."
            )
        else:
            rows = label_index.find_rows(np.full(len(ids), plane or 0), np.array(ids, np.int64))
        if (rows < 0).any():
            raise CellClassError(f"The layer '{layer.name}' has no cell {ids[int(rows.argmin())]}.")
        return np.asarray(rows)

    def locate_labels(self, layer: Layer, labels: Sequence[int], plane: int | None) -> list[Point]:
        """Return a point inside each cell that has one of `labels` on `layer`."""
        if not self.uses_viewport:
            return list(
                map(
                    self.image.cells.find_interior_point,
                    self.find_rows(layer, labels, plane).tolist(),
                )
            )
        if get_role(layer) == VIEWPORT_ROLE:
            raise CellClassError(
                f"The layer '{layer.name}' holds classes. Use the cells' Labels layer."
            )
        points = find_label_points(get_full_resolution(layer), labels)
        if missing := [label for label in labels if label not in points]:
            raise CellClassError(f"The layer '{layer.name}' has no cell {missing[0]}.")
        return [(0, *points[label]) for label in labels]

    def get_displayed_plane(self, viewer: ViewerModel) -> int:
        """Return the index of the plane that the sliders select."""
        leading_shape = self.image.stack.label_shape[:-2]
        position = self.image_layers[0].world_to_data(viewer.dims.point)[: len(leading_shape)]
        return to_plane_index(position, leading_shape)

    def to_image_point(self, position: Sequence[float]) -> Point:
        """Convert the world `position` to (plane, y, x)."""
        if self.uses_viewport or self.labels_layer is None:
            y, x = np.round(self.image_layers[0].world_to_data(position)[-2:]).astype(int).tolist()
            return 0, y, x
        *leading_indices, y, x = (
            np.round(self.labels_layer.world_to_data(position)).astype(int).tolist()
        )
        shape = get_full_resolution(self.labels_layer).shape[:-2]
        return to_plane_index(leading_indices, shape), y, x

    def cast_ray(self, position: Sequence[float], direction: Sequence[float]) -> Point | None:
        """Return the first labelled voxel on the 3-D ray through `position` along `direction`."""
        labels = self.image.cells.labels
        shape = get_full_resolution(self.labels_layer).shape
        start = np.array(self.labels_layer.world_to_data(position))
        increment = np.array(self.labels_layer.world_to_data(np.add(position, direction))) - start
        increment /= 2 * abs(increment).max()
        centre_offset = (np.array(shape) / 2 - start) @ increment / (increment @ increment)
        offsets = centre_offset + np.arange(-2 * max(shape), 2 * max(shape))
        points = np.round(start + offsets[:, None] * increment).astype(int)
        points = points[((points >= 0) & (points < shape)).all(axis=1)]
        hits = points[labels.reshape(shape)[*points.T] > 0]
        if not len(hits):
            return None
        *leading_indices, y, x = hits[0].tolist()
        return to_plane_index(leading_indices, shape[:-2]), y, x

    def to_world_corners(self, box: Box) -> Array:
        """Return the world (y, x) of the top left and bottom right corners of `box`."""
        corners = box[:2], box[2:]
        return np.array([self.to_world_position((0, *corner))[-2:] for corner in corners])

    def to_world_position(self, point: Point) -> Sequence[float]:
        if self.uses_viewport:
            layer = self.image_layers[0]
            return tuple(layer.data_to_world((*[0] * (layer.ndim - 2), *point[1:])))
        shape = get_full_resolution(self.labels_layer).shape[:-2]
        leading_indices = np.unravel_index(point[0], shape) if shape else ()
        return self.labels_layer.data_to_world((*leading_indices, *point[1:]))  # type: ignore[no-any-return]

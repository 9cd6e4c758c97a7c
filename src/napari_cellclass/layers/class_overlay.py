"""Class overlays on the canvas. An update renders only the cells whose style changed."""

from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.colormaps import DirectLabelColormap

from napari_cellclass._utils.arrays import Array, Int32, Int64
from napari_cellclass._utils.jit import kernel
from napari_cellclass.assays.centroblasts import CANDIDATE_SUFFIX
from napari_cellclass.assays.class_names import ANNOTATED, CENTROBLAST
from napari_cellclass.image.components import apply_lut
from napari_cellclass.image.masks import find_boundaries
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.binding import (
    CLASS_CONTOURS_ROLE,
    CLASSES_ROLE,
    CONTOUR_COLOUR,
    add_or_update_layer,
    compute_contour_width,
    edit_layer_data,
    get_binding,
    is_renamed,
    list_derived_layers,
    set_visibility,
    update_layer_data,
)
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.layers.views import View
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.measurement import format_out_of_range_warnings
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.prediction import get_classified_cells
from napari_cellclass.study.specimens import is_negative_well
from napari_cellclass.study.state import StudyState

_LUT_ENTRIES_PER_CELL = 4  # interior, inner line, contour, and the gaps of a dashed contour
_CONTOUR_WIDTHS_PER_DIAMETER = 13  # median cell diameter divided by contour width
CANDIDATE_COLOUR = "#a6ff00"  # of a centroblast that no reader has confirmed
CANDIDATE_CAPTION = CENTROBLAST + CANDIDATE_SUFFIX
_CLASS_OPACITY = 0.35  # opacity of the class layer in 2-D
_DISPLAYED_COLUMNS = ("class", "candidate", "region", "source", "confidence", "uncertain")


@dataclass(frozen=True)
class ClassOverlay:
    """Lookup tables for the class layer, which holds each cell's class ID, from 1.

    The panel also draws class contours, which leave the chromatin visible: a contour in the class's
    colour, with a white inner line if the cell is annotated and dashes if it is uncertain.
    """

    label_index: LabelIndex
    cell_table: pd.DataFrame
    colours: dict[str, str]
    messages: tuple[str, ...]
    class_ids: Array  # 0 for the background, then the class ID of each cell
    lut_indices: Int32
    contour_lut: Array  # indexed by `lut_indices`

    @classmethod
    def from_state(
        cls,
        state: StudyState,
        image: StudyImage,
        model: Model | None,
        *,
        lut_indices: Int32 | None = None,  # precomputed for a slide's viewport
    ) -> Self:
        """Compute the class and contour style of each cell of `image`, without accessing layers."""
        label_index = image.cells
        messages = state.get_analysis(image, model).measurement.warnings
        cell_table = get_classified_cells(state, image, model)
        colours = dict(state.classes)
        is_annotated = (cell_table["source"] == ANNOTATED).to_numpy()
        is_displayed = np.ones(len(cell_table), bool)
        if image.record.regions:
            region_names = image.get_region_names()
            is_displayed = is_annotated | (region_names != "")
            cell_table = cell_table.assign(
                **{"class": cell_table["class"].where(is_displayed), "region": region_names}
            )
        if (candidates := state.assay.find_candidates(cell_table)).any():
            cell_table = cell_table.assign(candidate=candidates)
        codes, names = pd.factorize(cell_table["class"], use_na_sentinel=False)
        class_ids = pd.Index(list(colours)).get_indexer(names)[codes] + 1
        if model is not None and is_negative_well(state, image, model):
            class_ids *= is_annotated  # a negative well has no pattern
        elif "breach" in cell_table:
            messages += tuple(format_out_of_range_warnings(cell_table))
        contour, inner_line, gap = (
            (class_ids + n * len(colours)) * (class_ids > 0) for n in (1, 2, 3)
        )
        interior = class_ids
        unclassified_id = 4 * len(colours) + 1
        if image.cell_subset is not None:  # a slide has no labels layer for contours and tooltips
            contour = np.where((class_ids == 0) & is_displayed, unclassified_id, contour)
            interior = np.where(
                is_annotated & (class_ids > 0), class_ids + unclassified_id, class_ids
            )
        contour = np.where(candidates & (class_ids > 0), 5 * len(colours) + 2, contour)
        is_dashed = cell_table["uncertain"].to_numpy() & (class_ids > 0)
        parts = [
            interior,
            np.where(is_annotated, inner_line, interior),
            contour,
            np.where(is_dashed, gap, contour),
        ]
        lut = np.r_[np.zeros(_LUT_ENTRIES_PER_CELL), np.stack(parts, 1).ravel()]
        if lut_indices is None:
            lut_indices = image.cache.get_or_compute(
                "zones", (label_index,), lambda: _compute_field_lut_indices(label_index)
            )
        dtype = np.min_scalar_type(5 * len(colours) + 2)
        return cls(
            label_index,
            cell_table,
            colours,
            messages,
            np.r_[0, class_ids],
            lut_indices,
            lut.astype(dtype),
        )

    def show_layers(
        self, viewer: ViewerModel, view: View, *, live: bool, with_panel: bool
    ) -> StepCoroutine[Labels]:
        """Render the class layers first, to minimise visible latency, then update the tables."""
        image_layer = view.image_layers[0]
        if not list_derived_layers(viewer, image_layer, CLASSES_ROLE):
            view.show_as_contours()
        class_lut = np.repeat(self.class_ids, _LUT_ENTRIES_PER_CELL).astype(self.contour_lut.dtype)
        layer = self._update_layer(viewer, view, CLASSES_ROLE, class_lut, live=live)
        apply_class_colours(viewer, layer, self.colours)
        if with_panel or list_derived_layers(viewer, image_layer, CLASS_CONTOURS_ROLE):
            contour_layer = self._update_layer(
                viewer, view, CLASS_CONTOURS_ROLE, self.contour_lut, live=live
            )
            apply_contour_colours(contour_layer, self.colours)
            set_contour_tooltips(contour_layer, self.colours, view)
        sync_display_mode(viewer, image_layer, view.source_layer)
        column_names = [
            name for name in self.cell_table if name in _DISPLAYED_COLUMNS or name.startswith("p_")
        ]
        is_relabelled = view.is_relabelled
        table = yield lambda _: feature_table.build_cell_table(
            self.cell_table[column_names], self.label_index, is_relabelled
        )
        feature_table.merge_features(view.labels_layer, table, "classes", live=with_panel)
        layer.features = build_legend(self.colours, self.class_ids[1:])
        return layer

    def _update_layer(
        self, viewer: ViewerModel, view: View, role: str, lut: Array, *, live: bool
    ) -> Labels:
        geometry = view.geometry
        image_layer = view.image_layers[0]
        layer = (
            self._render_changed_cells(list_derived_layers(viewer, image_layer, role), lut)
            if live
            else None
        )
        if layer is None:
            layer = self.render_layer(
                viewer, image_layer, geometry.shape, geometry.transform, role, lut, live=live
            )
        get_binding(layer).rendered_from = self.lut_indices, lut
        return layer

    def render_layer(
        self,
        viewer: ViewerModel,
        image_layer: Layer,
        shape: tuple[int, ...],
        transform: dict[str, Any],
        role: str,
        lut: Array,
        *,
        live: bool,
    ) -> Labels:
        """Render the full layer of `role`. With `live`, assume that its transform is unchanged."""
        data = apply_lut(lut, self.lut_indices).reshape(shape)
        active_layer = viewer.layers.selection.active
        layer = update_layer_data(viewer, image_layer, role, data) if live else None
        if layer is None:
            layer = add_or_update_layer(viewer, image_layer, role, Labels, data, transform)
            layer.editable = False
            for event in (layer.events.paint, layer.events.data):
                event.connect(_invalidate_render_cache)
        if active_layer is not viewer.layers.selection.active and active_layer in viewer.layers:
            viewer.layers.selection.active = active_layer
        return cast(Labels, layer)

    def _render_changed_cells(self, layers: list[Labels], lut: Array) -> Labels | None:
        """Render only the cells for which `lut` changed. Return None if the previous is unknown."""
        if not layers or is_renamed(layer := layers[0]):
            return None
        if (rendered_from := get_binding(layer).rendered_from) is None:
            return None
        lut_indices, previous_lut = rendered_from
        if lut_indices is not self.lut_indices or previous_lut.dtype != lut.dtype:
            return None
        is_changed = (previous_lut != lut).reshape(-1, _LUT_ENTRIES_PER_CELL)[1:].any(axis=1)
        sections = self.label_index.sections
        shape = self.label_index.labels.shape
        if len(boxes := np.ascontiguousarray(sections[is_changed[sections[:, 0]], 1:])):
            edit_layer_data(
                layer,
                lambda data: _apply_lut_in_boxes(
                    data.reshape(shape), lut_indices.reshape(shape), lut, boxes
                ),
            )
        return layer


def _invalidate_render_cache(event: Any) -> None:
    get_binding(event.source).rendered_from = None


@kernel
def _apply_lut_in_boxes(output: Array, lut_indices: Int32, lut: Array, boxes: Int64) -> None:
    for box in boxes:
        for y in range(box[1], box[3]):
            row = output[box[0], y, box[2] : box[4]]
            row_indices = lut_indices[box[0], y, box[2] : box[4]]
            for x in range(len(row)):
                row[x] = lut[np.uint32(row_indices[x])]


def apply_class_colours(viewer: ViewerModel, layer: Labels, colours: dict[str, str]) -> None:
    """Apply `colours` to `layer`: translucent in 2-D, opaque in 3-D, where labels are solid."""
    is_solid = _is_volume_rendered(viewer, layer)
    if _set_colours(layer, list(colours.values()), is_solid):
        layer.opacity = 1.0 if is_solid else _CLASS_OPACITY
        layer.blending = "translucent_no_depth" if is_solid else "translucent"
    layer.metadata["classes"] = colours


def apply_contour_colours(layer: Labels, colours: dict[str, str]) -> None:
    interior, inner_line, gap = (
        [colour] * len(colours) for colour in ("transparent", "white", "black")
    )
    palette = [*interior, *colours.values(), *inner_line, *gap, CONTOUR_COLOUR, *interior]
    if _set_colours(layer, [*palette, CANDIDATE_COLOUR], False):
        layer.opacity = 1.0


def set_contour_tooltips(layer: Labels, colours: dict[str, str], view: View) -> None:
    """Set the feature table from which napari's tooltip reads the class under the cursor."""
    predicted = [view.study.state.assay.get_caption(name) for name in colours]
    names = ["", *predicted, *predicted, *colours, *predicted, "", *colours, CANDIDATE_CAPTION]
    if names != layer.features.get("class", pd.Series()).tolist():
        layer.features = pd.DataFrame({"index": range(len(names)), "class": names})


def _set_colours(layer: Labels, colours: list[str], is_solid: bool) -> bool:
    """Map labels from 1 to `colours`. Return False if `layer` already has this style."""
    binding = get_binding(layer)
    if binding.style == (colours, is_solid):
        return False
    binding.style = colours, is_solid
    by_label: dict[int | None, str] = dict(enumerate(colours, 1))
    layer.colormap = DirectLabelColormap(color_dict={**by_label, None: "transparent"})
    return True


def _is_volume_rendered(viewer: ViewerModel, layer: Labels) -> bool:
    return viewer.dims.ndisplay == 3 and layer.ndim > 2 and not layer.multiscale


def sync_display_mode(viewer: ViewerModel, source: Layer, labels_layer: Layer | None) -> None:
    """Show only the class layer in 3-D, where contours would occlude it; in 2-D, the contours."""
    if not source.visible:
        return
    for class_layer in list_derived_layers(viewer, source, CLASSES_ROLE)[:1]:
        is_solid = _is_volume_rendered(viewer, class_layer)
        contour_layers = list_derived_layers(viewer, source, CLASS_CONTOURS_ROLE)
        apply_class_colours(viewer, class_layer, class_layer.metadata["classes"])
        binding = get_binding(class_layer)
        previous_mode = binding.display_mode
        binding.display_mode = is_solid, bool(contour_layers)
        if previous_mode == binding.display_mode:
            continue  # keep the visibility that the user set
        set_visibility(class_layer, is_solid or not contour_layers)
        for layer in contour_layers:
            set_visibility(layer, not is_solid)
        if previous_mode[0] != is_solid:
            for layer in list_derived_layers(viewer, source, "numbered cells"):
                layer.visible = not is_solid
            if isinstance(labels_layer, Labels):
                labels_layer.visible = (
                    not is_solid and get_binding(labels_layer).is_visible_when_current
                )


def build_legend(colours: dict[str, str], class_ids: Array) -> pd.DataFrame:
    """Return a table with the colour and cell count of each class, from per-cell `class_ids`."""
    counts = np.bincount(class_ids, minlength=len(colours) + 1)
    rows = pd.DataFrame(
        {"class": list(colours), "colour": list(colours.values()), "cells": counts[1:]}
    )
    return feature_table.build_dense_table(np.arange(1, len(rows) + 1), rows)


def compute_lut_indices(sequential_labels: Int32, width: int) -> Int32:
    """Return LUT indices: `_LUT_ENTRIES_PER_CELL` times the label, plus the cell's zone (0-3)."""
    contour = find_boundaries(sequential_labels, width)
    inner_line = find_boundaries(sequential_labels, width + 1)
    row_dashes, column_dashes = (
        np.arange(size) // (2 * width + 1) % 2 == 0 for size in sequential_labels.shape[-2:]
    )
    parts = (
        (inner_line | contour).view(np.uint8)
        + contour
        + (contour & (row_dashes[:, None] ^ column_dashes))
    )
    return np.asarray(_LUT_ENTRIES_PER_CELL * sequential_labels + parts).ravel()


def _compute_field_lut_indices(label_index: LabelIndex) -> Int32:
    width = (
        round(float(np.median(label_index.box_sizes)) / _CONTOUR_WIDTHS_PER_DIAMETER)
        if len(label_index)
        else 1
    )
    # The class contour must be wide enough to cover the label contour.
    min_width = compute_contour_width(label_index.labels.shape)
    return compute_lut_indices(
        label_index.relabel_sequential(), max(min_width, min(width, 2 * min_width))
    )

"""An image's renderings for the report: an overview and thumbnails of example and mitotic cells."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.parallel import map_threads
from napari_cellclass.assays.cell_counts import is_mitotic
from napari_cellclass.assays.class_names import ANNOTATED, is_centroblast
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane, Stack, to_numpy
from napari_cellclass.io.lazy_array import CHUNK_SIZE
from napari_cellclass.pipeline.measurement import BOX_COLUMNS
from napari_cellclass.pipeline.pipeline import AnalysedPlane, Analysis
from napari_cellclass.results.cell_source import CellSource, StoredSource
from napari_cellclass.results.overview import SvgOverlay
from napari_cellclass.results.rendering import (
    DisplaySettings,
    compute_overlay_stride,
    draw_contours,
    to_data_uri,
)
from napari_cellclass.results.summaries import EXAMPLES_PER_CLASS, MAX_MITOSES, ImageSummary

_MAX_OVERVIEW_SIZE = 3072  # pixels; half of it still fills a screen


class ReportImageCollector:
    """Collects the renderings from the chunks of the first plane or volume."""

    def __init__(
        self, source: CellSource, colours: Mapping[str, str], *, with_mitoses: bool
    ) -> None:
        self._source = source
        self._colours = colours
        self._with_mitoses = with_mitoses
        self._first: tuple[AnalysedPlane, pd.DataFrame] | None = None
        self._examples: list[pd.DataFrame] = []
        self._mitoses: list[pd.DataFrame] = []
        self._centroblasts: list[tuple[list[int], float]] = []  # box, and the typical nuclear size

    def add_chunk(self, classified: Analysis) -> None:
        plane = classified.planes[0]
        cells = classified.measurement.cells.iloc[plane.rows]
        self._first = self._first or (plane, cells)
        if plane.plane_index == self._first[0].plane_index:
            self._examples = [_select_examples(pd.concat([*self._examples, cells]))]
            self._centroblasts += _list_confirmed_centroblasts(cells)
            if self._with_mitoses:
                self._mitoses = [_select_mitoses(pd.concat([*self._mitoses, cells]))]

    def fill_summary(self, summary: ImageSummary, regions: Sequence[Region]) -> None:
        assert self._first is not None
        analysed, cells = self._first
        source = self._source
        plane = source.stack.planes[analysed.plane_index]
        display = DisplaySettings.from_plane(plane)
        is_stored = isinstance(source, StoredSource)
        if isinstance(source, StoredSource):  # too many cells for contours, so draw densities
            stride, pixels = source.store.read_overview()
            level_stride = compute_overlay_stride(pixels.shape[1:])
            rgb = display.to_rgb(pixels[:, ::level_stride, ::level_stride])
            overlay = source.store.densities.draw_overlay(
                rgb, stride * level_stride, self._colours.values(), plane.shape
            )
        else:
            level_stride = compute_overlay_stride(plane.shape)
            rgb = display.to_rgb(plane.loaded[:, ::level_stride, ::level_stride])
            labels = analysed.get_plane_labels(analysed.plane_index)[::level_stride, ::level_stride]
            overlay = draw_contours(rgb.copy(), labels, cells, self._colours)
        displayed = [region for region in regions if region.is_on_planes(analysed.plane_index)]
        summary.findings = [
            to_data_uri(display.render_detail(plane, *centroblast))
            for centroblast in self._centroblasts[:: len(self._centroblasts) // MAX_MITOSES + 1]
        ]
        if hot_spot := summary.tally.hot_spot:
            top, left, bottom, right = hot_spot.box
            corners = [(top, left), (top, right), (bottom, right), (bottom, left)]
            displayed.append(Region.from_contours("hot spot", [np.array(corners)]))
            summary.findings = [to_data_uri(_render_box(plane, hot_spot.box, display))]
        summary.overlay = to_data_uri(overlay)
        summary.frame = SvgOverlay.from_plane(plane, displayed, shows_densities=is_stored)
        for name, uri in self._render_thumbnails(self._examples[0], display):
            summary.examples.setdefault(name, []).append(uri)
        if self._with_mitoses:
            summary.picture = to_data_uri(rgb)
            summary.mitoses = [uri for _, uri in self._render_thumbnails(self._mitoses[0], display)]

    def _render_thumbnails(
        self, cells: pd.DataFrame, display: DisplaySettings
    ) -> list[tuple[str, str]]:
        planes = self._source.stack.planes
        rows = cells[["class", "plane", *BOX_COLUMNS]].to_numpy().tolist()
        return [
            (name, to_data_uri(display.render_thumbnail(planes[index], box)))
            for name, index, *box in rows
        ]


def read_overview(record: ImageRecord, stack: Stack) -> tuple[int, Array]:
    """Return a stride and the first plane downsampled by it, from a coarse level if any."""
    plane = stack.planes[0]
    stride = compute_overlay_stride(plane.shape, _MAX_OVERVIEW_SIZE)
    pixels = plane.pixels
    for level in record.source.read_levels(stack) if record.path.exists() else ():
        if (level.planes[0].shape[1] + 1) * stride >= plane.shape[1]:
            pixels = level.planes[0].pixels
    rows, columns = (
        np.arange(0, size, stride) * level_size // size
        for size, level_size in zip(plane.shape, pixels.shape[1:], strict=True)
    )
    level_stride = max(1, int(stride * pixels.shape[2] / plane.shape[1]))
    strip_height = -(-CHUNK_SIZE // level_stride) * level_stride
    strips = map_threads(
        lambda top: to_numpy(pixels[:, top : top + strip_height : level_stride, ::level_stride]),
        range(0, pixels.shape[1], strip_height),
    )
    overview = np.concatenate(strips, axis=1)
    return stride, overview.take(rows // level_stride, 1).take(columns // level_stride, 2)


def _list_confirmed_centroblasts(cells: pd.DataFrame) -> list[tuple[list[int], float]]:
    if "source" not in cells or not len(annotated := cells[cells["source"] == ANNOTATED]):
        return []
    boxes = annotated.loc[annotated["class"].map(is_centroblast), BOX_COLUMNS].to_numpy().tolist()
    sizes = np.maximum(cells["bottom"] - cells["top"], cells["right"] - cells["left"])
    return [(box, float(np.median(sizes))) for box in boxes]


def _render_box(plane: Plane, box: Box, display: DisplaySettings) -> Array:
    stride = compute_overlay_stride((box.bottom - box.top, box.right - box.left))
    return display.to_rgb(to_numpy(plane.pixels[:, *box.slices][:, ::stride, ::stride]))


def _select_examples(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the most confident `cells` of each class, preferring interior cells."""
    cells = cells[~cells["mitotic"]] if "mitotic" in cells else cells
    ranked = cells.sort_values(["on_border", "confidence"], ascending=[True, False], kind="stable")
    return ranked.groupby("class", sort=False).head(EXAMPLES_PER_CLASS)


def _select_mitoses(cells: pd.DataFrame) -> pd.DataFrame:
    ranked = cells[is_mitotic(cells)].sort_values("brightness", ascending=False, kind="stable")
    return ranked.head(MAX_MITOSES)

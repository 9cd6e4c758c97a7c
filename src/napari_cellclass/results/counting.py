"""Chunk-wise cell counting, shared by the viewer and by batch runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.cell_classes import PREDICTED
from napari_cellclass.assays.cell_counts import COUNTED_COLUMNS, CellCounts
from napari_cellclass.assays.class_names import parse_sign
from napari_cellclass.assays.hot_spot import find_hot_spot
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Plane, Stack
from napari_cellclass.pipeline.acquisition_statistics import MAX_AFFECTED_FRACTION
from napari_cellclass.pipeline.measurement import BOX_COLUMNS
from napari_cellclass.pipeline.pipeline import AnalysedPlane, Analysis
from napari_cellclass.pipeline.preprocessing import Preprocessing
from napari_cellclass.results.cell_source import CellChunk, CellSource, TiledSource
from napari_cellclass.samples import compute_sample_digests


class PlaneCount(NamedTuple):
    """Cell counts of one plane or volume within one chunk."""

    plane: int
    cell_counts: CellCounts
    cells: Mapping[str, Array]  # their columns, if the assay measures staining
    regions: Sequence[Region]
    scored_cells: Array  # rows of y, x and is_positive, if the assay has a hot spot


def count_chunk(
    chunk: CellChunk, classified: Analysis, regions: Sequence[Region], assay: Assay
) -> list[PlaneCount]:
    """Count `classified`, which has the cells of `chunk` that lie within `regions`."""
    counts = []
    columns = classified.measurement.columns
    for plane, area in zip(classified.planes, chunk.get_areas(), strict=True):
        cells = select_counted_rows(columns, plane.rows)
        cell_counts = area.count_cells(cells, regions, plane.plane_indices)
        scored_cells = _list_scored_cells(columns, plane.rows if assay.has_hot_spot else slice(0))
        plane_regions = [
            region for region in regions if region.is_on_planes(plane.plane_indices).any()
        ]
        well_cells = cells if assay.control else {}
        counts.append(
            PlaneCount(plane.plane_index, cell_counts, well_cells, plane_regions, scored_cells)
        )
    return counts


def sum_counts(
    counts: Iterable[PlaneCount], record: ImageRecord, source: CellSource, assay: Assay
) -> CellCounts:
    """Return an image's total from the `counts` of all its chunks."""
    counts_by_plane = defaultdict(list)
    plane_totals = []
    for count in counts:
        counts_by_plane[count.plane].append(count)
    for index, plane_counts in counts_by_plane.items():
        plane = source.stack.planes[index]
        fields = _describe_image(record, plane, assay)
        labels = record.labels
        is_on_demand = (
            isinstance(source, TiledSource) and labels.mask is None and labels.array is None
        )
        if assay.recipe.segmenter != "tissue" or not (labels.found_by or is_on_demand):
            fields |= {"tissue_area": 0.0, "nuclear_area": 0.0}
        scored_cells = np.concatenate([count.scored_cells for count in plane_counts])
        if hot_spot := find_hot_spot(scored_cells[:, :2], scored_cells[:, 2] > 0):
            fields["hot_spot"] = hot_spot.model_copy(update={"image": record.name})
        if assay.control:
            first = plane_counts[0]
            cells = {
                name: np.concatenate([count.cells[name] for count in plane_counts])
                for name in first.cells
            }
            preprocessing = source.get_preprocessing(index)
            fields |= measure_staining(plane, preprocessing, cells, first.regions, assay)
        total = CellCounts.from_sum(count.cell_counts for count in plane_counts)
        if total.affected <= MAX_AFFECTED_FRACTION * total.cells:
            fields["breach"] = ""
        plane_totals.append(total.model_copy(update=fields))
    return CellCounts.from_planes(
        plane_totals, [source.stack.get_frame_index(index) for index in counts_by_plane]
    )


def measure_staining(
    plane: Plane,
    preprocessing: Preprocessing,
    cells: Mapping[str, Array],
    regions: Sequence[Region],
    assay: Assay,
) -> dict[str, object]:
    """Return the `CellCounts` fields for the staining of `plane`. Obscured `cells` do not vote."""
    stainings, is_obscured = assay.measure_stainings(plane, preprocessing, cells, regions)
    fields: dict[str, object] = {
        "stainings": stainings,
        "strays": assay.find_off_channel_signals(plane, preprocessing),
    }
    if is_obscured.any():
        visible_cells = {name: column[~is_obscured] for name, column in cells.items()}
        fields |= CellCounts.from_cells(visible_cells).get_vote_fields()
    return fields


def count_crops(
    record: ImageRecord,
    stack: Stack,
    planes: Sequence[AnalysedPlane],
    cells: Mapping[str, Array],
    assay: Assay,
) -> CellCounts:
    """Count one image of crops, which has neither an area nor field-level staining."""
    rows = slice(planes[0].rows.start, planes[-1].rows.stop)
    first_plane = stack.planes[0]
    off_channel_signals = assay.find_off_channel_signals(first_plane, planes[0].preprocessing)
    fields = _describe_image(record, first_plane, assay)
    return CellCounts.from_cells(
        select_counted_rows(cells, rows), area_mm2=None, strays=off_channel_signals, **fields
    )


def _list_scored_cells(cells: Mapping[str, Array], rows: slice) -> Array:
    codes, names = pd.factorize(cells["class"][rows])
    signs = np.array([parse_sign(name) for name in names], float)[codes]  # NaN for neither
    table = np.column_stack([cells["y"][rows], cells["x"][rows], signs])
    return np.asarray(table[~np.isnan(signs)], np.int32)


def select_counted_rows(cells: Mapping[str, Array], rows: slice) -> dict[str, Array]:
    """Return the `rows` of the columns that counting reads, with `source` even if unannotated."""
    names = (*COUNTED_COLUMNS, *BOX_COLUMNS, "peak")
    selected = {name: cells[name][rows] for name in names if name in cells}
    return {"source": np.broadcast_to(PREDICTED, len(selected["y"]))} | selected


def _describe_image(record: ImageRecord, plane: Plane, assay: Assay) -> dict[str, object]:
    """Return the image-level `CellCounts` fields. Only a synthetic model needs the digest."""
    is_sample = assay.synthetic and plane.digest in compute_sample_digests()
    return {"stated_positive": record.options.positive, "all_samples": is_sample}

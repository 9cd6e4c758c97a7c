"""The pipeline from an image to its measurement, shared by the API, the CLI and the widgets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.parallel import THREAD_COUNT, map_threads
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_batches
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.features.precompile import start_background_compilation
from napari_cellclass.image.box import Box
from napari_cellclass.image.masks import (
    as_labels,
    find_central_label,
    load_integer_labels,
    make_central_disc,
    split_label_planes,
)
from napari_cellclass.image.padding import find_outer_box
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import Spacing, Stack, pad_to_shape, to_numpy
from napari_cellclass.pipeline import tiles
from napari_cellclass.pipeline.acquisition_statistics import compute_acquisition_statistics
from napari_cellclass.pipeline.inputs import ImageInput, PreparedPlane
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.mask_normalization import normalize_mask
from napari_cellclass.pipeline.measurement import (
    Measurement,
    add_user_columns,
    compute_measurement,
    extract_crop_cells,
    extract_field_cells,
)
from napari_cellclass.pipeline.preprocessing import InputSpec, Preprocessing, compute_preprocessing
from napari_cellclass.pipeline.tile_joiner import TileCells, TiledLabels
from napari_cellclass.pipeline.tiles import Tile, Tiler
from napari_cellclass.pipeline.volume_labels import resolve_volumes
from napari_cellclass.pipeline.volumes import load_voxels, measure_volume, segment_volume
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.base import SEGMENTERS

_CROPS_PER_BATCH = 512  # between two progress reports
_PUBLISHED_SEGMENTERS = ("otsu", "largest")
_MIN_INSIDE_FRACTION = 0.9  # of a region's area; hand-drawn regions often cross the image border
_VOLUME_REQUIRED_ERROR = (
    "The model was trained on 3-D cells, but these are 2-D. If the image is a z-stack, pass "
    "--stack z (in Python, stack='z'); otherwise train a model on 2-D images."
)
_CELL_MASK_REQUIRED_ERROR = (
    "The model was trained with whole-cell labels, which this image lacks. Pass them with "
    "--cell-masks (in Python, cell_labels=), or train without them."
)

# A measurement, and the labels of each of its planes.
_PartialResult = tuple[Measurement, Sequence[Any]]


class LengthUnits(NamedTuple):
    spacing: Spacing
    name: str
    z_aspect: float | None = None


class AnalysedPlane(NamedTuple):
    """A plane, or a volume represented by its sharpest plane."""

    image_index: int  # index into the pipeline's inputs
    plane_index: int  # within the image
    preprocessing: Preprocessing
    labels: Any  # (y, x), a volume's (z, y, x) or, of a tiled plane, a `TiledLabels`
    rows: slice  # of the measurement, in ascending id order
    plane_indices: tuple[int, ...]  # of all planes of the volume

    def get_plane_labels(self, plane_index: int) -> Any:
        return (
            self.labels[self.plane_indices.index(plane_index)]
            if len(self.plane_indices) > 1
            else self.labels
        )


@dataclass(frozen=True, eq=False)
class Analysis:
    measurement: Measurement
    planes: Sequence[AnalysedPlane]

    def group_by_image(self) -> list[list[AnalysedPlane]]:
        return [list(planes) for _, planes in groupby(self.planes, lambda plane: plane.image_index)]

    def load_labels(self) -> Array:
        """Return the (planes, y, x) labels as an in-memory array."""
        return stack_plane_labels(self.planes)

    def filter_by_regions(self, regions: Sequence[Region]) -> Analysis:
        """Return one image's cells and labels inside `regions`, or all if it is empty."""
        if not regions:
            if "region" not in self.measurement.cells:
                return self
            return replace(self, measurement=self.measurement.filter_by_regions(()))
        rows = np.arange(len(self.measurement))
        indexed = replace(self.measurement, cells=self.measurement.cells.assign(_row=rows))
        filtered = indexed.filter_by_regions(regions)
        planes = []
        for plane in self.planes:
            plane_rows = slice(
                *np.searchsorted(filtered.columns["_row"], [plane.rows.start, plane.rows.stop])
            )
            labels = plane.labels
            if isinstance(labels, np.ndarray):  # tiled labels stay run-length encoded
                labels = labels * np.isin(labels, filtered.columns["label"][plane_rows])
            planes.append(plane._replace(labels=labels, rows=plane_rows))
        return Analysis(replace(filtered, cells=filtered.cells.drop(columns="_row")), planes)

    def build_label_index(self) -> LabelIndex:
        return LabelIndex.from_labels(
            self.load_labels(), np.array([plane.plane_indices for plane in self.planes])
        )


def stack_plane_labels(analysed_planes: Sequence[AnalysedPlane]) -> Array:
    """Return the (planes, y, x) labels of one image as an in-memory array."""
    if len(analysed_planes) == 1:
        labels = np.asarray(analysed_planes[0].labels)
        return labels.reshape(-1, *labels.shape[-2:])
    labels_by_plane = {
        index: np.asarray(plane.get_plane_labels(index))
        for plane in analysed_planes
        for index in plane.plane_indices
    }
    return np.stack([labels_by_plane[plane_index] for plane_index in sorted(labels_by_plane)])


@dataclass(frozen=True)
class Pipeline:
    """Segments, measures and optionally classifies the cells of images.

    With a `spec`, features are in the model's units. Without one, lengths and intensities are in
    each image's native units.
    """

    recipe: Recipe
    spec: InputSpec | None = None
    # Returns a table that replaces the features immediately, which bounds memory use on a slide.
    classify: Callable[[Measurement], pd.DataFrame] | None = None
    tile: int | None = None  # forces this tile size; by default, only large planes are tiled
    units: LengthUnits | None = None  # overrides µm
    all_features: bool = False  # if False, classified cells retain only the main features

    def analyse_images(
        self, *images: ImageInput, keep_labels: bool = True, progress: Progress = ignore_progress
    ) -> Analysis:
        """Segment and measure the cells of one image, or of several crop `images` together."""
        start_background_compilation(self.recipe.features)
        images = tuple(map(resolve_volumes, images))
        crops = images[0].crops
        tile_size = self.get_tile_size(images[0])
        plane_count = sum(len(_list_selected_volumes(image)) for image in images)
        plane_progress = progress if plane_count == 1 else ignore_progress
        if crops:
            batch_size = _CROPS_PER_BATCH
        elif tile_size:
            batch_size = 1
        else:
            batch_size = THREAD_COUNT
        prepared = self.prepare_planes(*images)
        measurements, planes = [], []
        start = 0
        for batch in iter_batches(plane_count, batch_size, progress):
            sources = list(islice(prepared, batch.stop - batch.start))
            if crops:  # crops are so small that threads would only contend for the GIL
                results = [self._analyse_crops(sources)]
            elif tile_size:
                results = [
                    self._analyse_tiled_plane(
                        Tiler.from_plane(sources[0], self.recipe, tile_size),
                        keep_labels,
                        plane_progress,
                    )
                ]
            else:
                analyse_source = (
                    self._analyse_field
                    if len(sources[0].plane_indices) == 1
                    else self._analyse_volume
                )
                results = map_threads(partial(analyse_source, progress=plane_progress), sources)
            measurements += [measurement for measurement, _ in results]
            labels_and_counts = [
                (labels, 1 if crops else len(cells))
                for cells, plane_labels in results
                for labels in plane_labels
            ]
            for source, (labels, cell_count) in zip(sources, labels_and_counts, strict=True):
                rows = slice(start, start + cell_count)
                start += cell_count
                planes.append(
                    AnalysedPlane(
                        source.image_index,
                        source.plane_index,
                        source.preprocessing,
                        labels if keep_labels else None,
                        rows,
                        source.plane_indices,
                    )
                )
        analysis = Analysis(Measurement.from_measurements(measurements), planes)
        return analysis if tile_size else analysis.filter_by_regions(images[0].regions)

    def get_tile_size(self, image: ImageInput) -> int | None:
        """Return the tile size of `image` in pixels, or None if it is not tiled."""
        if image.crops:
            return None
        if image.stack.planes[0].is_large:
            # Smaller tiles follow region boundaries more closely.
            return self.tile or tiles.DEFAULT_TILE_SIZE // (2 if image.regions else 1)
        return self.tile if image.stack.volumes.shape[1] == 1 and image.cell_mask is None else None

    def prepare_planes(self, *images: ImageInput) -> Iterator[PreparedPlane]:
        """Yield each selected plane or volume of `images` with its masks and preprocessing."""
        for image_index, image in enumerate(map(resolve_volumes, images)):
            stack, crops = image.stack, image.crops
            masks, cell_masks = (
                None if mask is None else split_label_planes(mask, stack)
                for mask in (image.mask, self._get_cell_mask(image))
            )
            warnings = (
                *image.warnings,
                *validate_regions(image.regions, stack.plane_shape, crops=crops),
            )
            spec = self.spec  # if None, the first plane of each image determines it
            for plane_indices in _list_selected_volumes(image):
                if (
                    spec is not None
                    and spec.volumes
                    and len(plane_indices) == 1
                    and self.recipe.features
                ):
                    raise CellClassError(_VOLUME_REQUIRED_ERROR)
                plane_index = stack.find_highest_contrast_plane(plane_indices)
                plane = stack.planes[plane_index]
                if image.has_final_labels and masks is not None and len(plane_indices) == 1:
                    mask = masks[plane_index]
                else:
                    mask = _select_mask(masks, plane_indices, crop=crops)
                positive, padded_shape = image.positive, None
                if crops and stack.crops:
                    crop, padded_shape = stack.crops[plane_index], plane.shape
                    plane = crop.plane
                    positive = crop.positive if positive is None else positive
                    mask = None if mask is None else mask[*map(slice, plane.shape)]
                if hasattr(plane.pixels, "dask") and not plane.is_large:
                    plane = replace(plane)  # a copy, so that its cached pixels are freed after use
                preprocessing = compute_preprocessing(
                    plane,
                    self.recipe,
                    spec,
                    native_units=self.spec is None,
                    crop=crops,
                    has_labels=bool(masks),
                )
                spec = preprocessing.spec
                aspect = compute_z_aspect(stack)
                if warnings:
                    preprocessing = replace(
                        preprocessing, warnings=(*preprocessing.warnings, *warnings)
                    )
                if self.units is not None:
                    spacing, unit, fallback_aspect = self.units
                    preprocessing = replace(
                        preprocessing, spacing=spacing, native_spacing=spacing, length_unit=unit
                    )
                    aspect = aspect or fallback_aspect
                yield PreparedPlane(
                    image_index=image_index,
                    plane_index=plane_index,
                    plane=plane,
                    preprocessing=preprocessing,
                    mask=mask,
                    positive=positive,
                    padded_shape=padded_shape,
                    has_final_labels=image.has_final_labels,
                    selection=image.selections.get(plane_index) if image.selections else None,
                    plane_indices=tuple(plane_indices),
                    sections=tuple(stack.planes[section] for section in plane_indices),
                    frame=None if crops else stack.get_frame_index(plane_index),
                    cell_mask=_select_mask(cell_masks, plane_indices, crop=crops),
                    user_columns=image.user_columns,
                    z_aspect=aspect,
                    regions=image.regions,
                    label_edits=image.label_edits,
                )

    def analyse_tile(self, tiler: Tiler, tile_box: Box) -> Tile:
        """Analyse the tile at `tile_box`, for `analyse_images` or for a distributed run."""
        tile = tiler.analyse_tile(tile_box)
        return tile._replace(measurement=self._classify_cells(tile.measurement, [tiler.source]))

    def _analyse_field(self, source: PreparedPlane, progress: Progress) -> _PartialResult:
        plane = source.plane
        recipe = self.recipe
        extract_input = source.preprocessing.extract_segmentation_input
        box = Box(0, 0, *plane.shape) if plane.padding is None else find_outer_box(plane.padding)
        if source.mask is None:
            segmenter = SEGMENTERS[recipe.segmenter]
            labels = np.zeros(plane.shape, np.int32)
            pixels = extract_input(plane.loaded[:, *box.slices])
            sample = pixels if plane.padding is None else extract_input(plane.overview)
            parameters = segmenter.estimate_parameters(sample, recipe, plane.pixel_size)
            labels[box.slices] = segmenter.segment_field(pixels, parameters, recipe, progress)
        elif source.has_final_labels:
            labels = load_integer_labels(source.mask)
        else:
            labels = as_labels(source.mask)
        labels = source.edit_labels(labels)
        has_user_labels = source.mask is not None or source.label_edits
        if has_user_labels and plane.padding is not None and labels[plane.padding].any():
            box = Box(0, 0, *plane.shape)
        if source.cell_mask is not None:
            source = replace(source, cell_mask=source.cell_mask[box.slices])
        cells = extract_field_cells(
            source, plane.loaded[:, *box.slices], labels[box.slices], recipe
        )
        statistics = compute_acquisition_statistics(source, cells, recipe)
        cells = replace(cells, origin=box[:2])
        is_selected = None
        if source.selection is not None:
            selected_ids = source.selection.resolve_ids(labels, Box(0, 0, *plane.shape))
            is_selected = np.isin(cells.ids, selected_ids)
        measurement = replace(
            compute_measurement(cells, [source], recipe, progress, is_selected),
            acquisition_statistics=statistics,
        )
        return self._classify_cells(measurement, [source]), [labels]

    def _analyse_volume(self, source: PreparedPlane, progress: Progress) -> _PartialResult:
        voxels = load_voxels(source)
        labels = source.mask
        if labels is None:
            labels = segment_volume(source, voxels, self.recipe, progress)
        labels = source.edit_labels(labels)
        measurement = measure_volume(source, voxels, labels, self.recipe, progress)
        return self._classify_cells(measurement, [source]), [labels]

    def _analyse_crops(self, sources: Sequence[PreparedPlane]) -> _PartialResult:
        labels = [source.edit_labels(self._segment_crop(source)) for source in sources]
        cells = extract_crop_cells(sources, labels, self.recipe)
        measurement = compute_measurement(cells, sources, self.recipe)
        padded_labels = [
            pad_to_shape(crop_labels, source.padded_shape or crop_labels.shape)
            for source, crop_labels in zip(sources, labels, strict=True)
        ]
        return self._classify_cells(measurement, sources), padded_labels

    def _segment_crop(self, source: PreparedPlane) -> Array:
        """Return the labels of a crop's cell: from the mask, else segmented, else a disc."""
        plane = source.plane
        recipe = self.recipe
        selection = source.selection
        if source.mask is not None:
            requested_id = selection.labels[0] if selection and selection.labels else 0
            # The published methods treat all thresholded pixels as one cell, even if disconnected.
            is_one_cell = recipe.segmenter in _PUBLISHED_SEGMENTERS and not requested_id
            is_one_cell |= source.has_final_labels
            labels = load_integer_labels(source.mask) if is_one_cell else as_labels(source.mask)
            cell_id = (
                requested_id
                if requested_id and (labels == requested_id).any()
                else find_central_label(labels)
            )
            if cell_id:
                return np.where(labels == cell_id, labels, 0)
        segmentation_input = source.preprocessing.extract_segmentation_input(plane.loaded)
        mask = SEGMENTERS[recipe.segmenter].segment_crop(segmentation_input, recipe)
        return (mask if mask.any() else make_central_disc(*plane.shape)).astype(np.uint8)

    def _analyse_tiled_plane(
        self, tiler: Tiler, keep_labels: bool, progress: Progress
    ) -> _PartialResult:
        def process_tile(tile_box: Box) -> tuple[Measurement, TileCells]:
            tile = self.analyse_tile(tiler, tile_box)
            runs = tile.to_runs() if keep_labels else np.empty((0, 4), np.int32)
            ids = tile.measurement.cells["label"].to_numpy()
            return tile.measurement, TileCells(tile.box, ids, lambda: runs)

        tile_boxes = tiler.list_tile_boxes()
        results = []
        for batch in iter_batches(len(tile_boxes), THREAD_COUNT, progress):
            results += map_threads(process_tile, tile_boxes[batch])
        tiled_labels = TiledLabels(
            tiler.source.plane.shape, [tile_cells for _, tile_cells in results], tiler.preserves_ids
        )
        joined = Measurement.from_measurements([measurement for measurement, _ in results])
        cells = joined.cells.assign(label=np.concatenate(tiled_labels.ids))
        return replace(joined, cells=cells).sort_by_label(), [tiled_labels]

    def _get_cell_mask(self, image: ImageInput) -> Any:
        """Return the whole-cell labels if they are used. A model uses them as in training."""
        is_used = image.cell_mask is not None
        if self.spec is not None and not self.spec.any_channels:
            is_used = self.spec.whole_cells
        if not is_used or "cytoplasm" not in self.recipe.features:
            return None
        if image.cell_mask is None:
            raise CellClassError(_CELL_MASK_REQUIRED_ERROR)
        if image.stack.planes[0].is_large:
            raise CellClassError(
                "Whole-cell labels are supported only up to 4096 × 4096 pixels. Crop the image."
            )
        return image.cell_mask

    def _classify_cells(
        self, measurement: Measurement, sources: Sequence[PreparedPlane]
    ) -> Measurement:
        measurement = add_user_columns(measurement, sources, self.recipe)
        if self.classify is None:
            return measurement
        return measurement.with_classes(self.classify(measurement), all_features=self.all_features)


def validate_regions(
    regions: Sequence[Region], shape: tuple[int, int], *, crops: bool
) -> list[str]:
    """Raise if `regions` are invalid for `shape`; return a warning if any extends far outside."""
    if regions and crops:
        raise CellClassError("Regions need whole fields, but each of these images is one cell.")
    clipped_names = []
    for region in regions:
        inside_area = region.compute_area_in(Box(0, 0, *shape))
        if inside_area < _MIN_INSIDE_FRACTION * region.geometry.area:
            clipped_names.append(f"'{region.name}'")
        if not inside_area:
            raise CellClassError(
                f"The region '{region.name}' lies outside the image, which is {shape[1]:,} wide "
                f"and {shape[0]:,} high. Was it drawn on another image, or at another resolution?"
            )
    if not clipped_names:
        return []
    return [
        f"Of the region {format_truncated_list(clipped_names, 1)}, "
        "only the part inside the image is counted."
    ]


def compute_z_aspect(stack: Stack) -> float | None:
    """Return the z step in pixel widths, or None if either is unknown."""
    spacing = stack.planes[0].spacing
    return stack.z_step / spacing[1] if stack.z_step and spacing else None


def _list_selected_volumes(image: ImageInput) -> list[list[int]]:
    """Return the plane indices of each volume with a selected plane.

    All cells of such a volume are measured.
    """
    assert image.volumes is not None
    selections = image.selections
    return [
        plane_indices
        for plane_indices in image.volumes.tolist()
        if selections is None or selections.keys() & plane_indices
    ]


def _select_mask(planes: Sequence[Any] | None, plane_indices: Sequence[int], *, crop: bool) -> Any:
    if planes is None:
        return None
    if len(plane_indices) == 1:
        return normalize_mask(planes[plane_indices[0]], crop=crop)
    return np.stack([to_numpy(planes[plane_index]) for plane_index in plane_indices])

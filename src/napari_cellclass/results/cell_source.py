"""An image's cells in chunks: in memory, computed on demand, or stored. A field is one chunk."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.cache import ResultCache
from napari_cellclass._utils.parallel import THREAD_COUNT, map_threads
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_batches
from napari_cellclass.assays.tissue_area import CountedArea
from napari_cellclass.image.box import Box, make_tile_grid
from napari_cellclass.image.regions import (
    Region,
    contains_regions,
    filter_intersecting_boxes,
    is_in_regions,
    locate_regions,
)
from napari_cellclass.image.stack import Stack
from napari_cellclass.io.label_writer import write_labels, write_tiled_labels
from napari_cellclass.pipeline.inputs import ImageInput, PreparedPlane
from napari_cellclass.pipeline.label_edits import LabelEdit, Point
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.pipeline.measurement import BOX_COLUMNS, Measurement
from napari_cellclass.pipeline.pipeline import AnalysedPlane, Analysis, Pipeline
from napari_cellclass.pipeline.preprocessing import Preprocessing, compute_neighbour_radius
from napari_cellclass.pipeline.tile_joiner import TiledLabels, TiledLabelsView
from napari_cellclass.pipeline.tiles import Tiler
from napari_cellclass.results.cell_store import CellStore, SlideTile

CELL_RADIUS = 64  # pixels; search radius from a point to the centroid of its cell
LIVE_TILE_SIZE = 512  # pixels; small, so that cells appear soon after a pan
MAX_LIVE_TILES = 400  # cached in memory; about 0.5 GB
_MAX_STORED_TILES = 32  # cached in memory


@dataclass(frozen=True, eq=False)
class CellChunk:
    """Measured cells with their labels, in the image's coordinates."""

    analysis: Analysis
    box: Box  # contains its cells
    get_areas: Callable[[], list[CountedArea]]  # one for each plane or, if joined, for each tile
    cache: ResultCache = field(default_factory=ResultCache)

    @cached_property
    def index(self) -> LabelIndex:
        """The spatial and label index of the cells, in measurement row order."""
        labels = self.analysis.planes[0].labels
        columns = self.analysis.measurement.columns
        if not isinstance(labels, TiledLabels):
            return self.analysis.build_label_index()
        rows = np.arange(len(columns["label"]))
        planes = np.zeros_like(rows)
        volumes = np.zeros((1, 1), np.int64)
        centroids, boxes = (
            np.column_stack([columns[name] for name in names]) for names in ("yx", BOX_COLUMNS)
        )
        sections = np.column_stack([rows, planes, boxes])
        plane = cast(Any, TiledLabelsView(labels))
        return LabelIndex(plane, columns["label"], planes, centroids, boxes, volumes, sections)


class CellSource(ABC):
    """Each cell belongs to exactly one chunk: the one whose tile box contains its centroid."""

    stack: Stack

    @abstractmethod
    def list_tile_boxes(self, box: Box | None = None, regions: Sequence[Region] = ()) -> list[Box]:
        """Return the tile boxes that intersect `box` and, if not empty, `regions`."""

    @abstractmethod
    def read_chunks(
        self, tile_boxes: Sequence[Box], progress: Progress = ignore_progress
    ) -> Iterator[CellChunk]:
        """Yield the chunks of `tile_boxes`, plane by plane."""

    @abstractmethod
    def join_chunks(
        self,
        tile_boxes: Sequence[Box],
        boxes: Sequence[Box] = (),
        progress: Progress = ignore_progress,
    ) -> CellChunk:
        """Return one chunk with at least the cells of `tile_boxes` that intersect `boxes`."""

    @abstractmethod
    def get_preprocessing(self, plane: int) -> Preprocessing:
        """Return the preprocessing of the plane with index `plane`."""

    @abstractmethod
    def write_labels(self, path: Path, regions: Sequence[Region]) -> None:
        """Write the labels of the cells within `regions`, or of all if there are none."""

    def is_ready(self, tile_box: Box) -> bool:
        """Return whether reading the chunk needs no segmentation."""
        return True

    def prefetch_chunks(self, tile_boxes: Iterable[Box], progress: Progress) -> None:
        """Analyse the tiles that are not ready, in parallel, so that reading each is fast."""
        for _ in self.read_chunks([box for box in tile_boxes if not self.is_ready(box)], progress):
            pass

    def iter_chunks(self, regions: Sequence[Region]) -> Iterator[CellChunk]:
        return self.read_chunks(self.list_tile_boxes(None, regions))

    def get_cell_at(self, point: Point) -> tuple[Box, int] | None:
        """Return the tile box and row index of the cell at `point`, or None."""
        pixel = Box.from_pixel(*point[1:])
        neighbourhood = pixel.with_margin(CELL_RADIUS, self.stack.plane_shape)
        for tile_box in sort_by_distance(self.list_tile_boxes(neighbourhood), pixel):
            if (
                row := next(self.read_chunks([tile_box])).index.find_rows_at_points([point])[0]
            ) >= 0:
                return tile_box, int(row)
        return None


class MemorySource(CellSource):
    """Cells of an image that was analysed in memory, without tiling."""

    def __init__(self, stack: Stack, analysis: Analysis) -> None:
        self.stack = stack
        self._analysis = analysis
        # Not a method: a reference cycle would retain the pixels until garbage collection.
        get_areas = cache(partial(_measure_areas, stack, analysis))
        self._chunk = CellChunk(analysis, Box(0, 0, *stack.plane_shape), get_areas)

    def list_tile_boxes(self, box: Box | None = None, regions: Sequence[Region] = ()) -> list[Box]:
        return [self._chunk.box]

    def read_chunks(
        self, tile_boxes: Sequence[Box], progress: Progress = ignore_progress
    ) -> Iterator[CellChunk]:
        yield self._chunk

    def join_chunks(
        self,
        tile_boxes: Sequence[Box],
        boxes: Sequence[Box] = (),
        progress: Progress = ignore_progress,
    ) -> CellChunk:
        return self._chunk

    def get_preprocessing(self, plane: int) -> Preprocessing:
        return next(
            analysed.preprocessing
            for analysed in self._analysis.planes
            if plane in analysed.plane_indices
        )

    def write_labels(self, path: Path, regions: Sequence[Region]) -> None:
        labels = self._analysis.filter_by_regions(regions).load_labels()
        write_labels(path, labels.reshape(self.stack.label_shape), self.stack.axes)


class TiledSource(CellSource):
    """An image that `pipeline` analyses in tiles."""

    def __init__(self, image: ImageInput, pipeline: Pipeline) -> None:
        self.stack = image.stack
        self._image = image
        self._pipeline = pipeline

    @abstractmethod
    def read_tiles(
        self, plane: int, tile_boxes: Sequence[Box], progress: Progress
    ) -> Iterator[SlideTile]:
        """Yield the tiles of `tile_boxes` on one plane."""

    @property
    @abstractmethod
    def keeps_labels(self) -> bool:
        """Whether a label is unique in the plane, and not only in its tile."""

    @abstractmethod
    def find_max_label(self) -> int:
        """Return an upper bound on the labels of the first plane. May read all labels."""

    @cached_property
    def prepared_planes(self) -> list[PreparedPlane]:
        return list(self._pipeline.prepare_planes(self._image))

    def get_preprocessing(self, plane: int) -> Preprocessing:
        return self.prepared_planes[plane].preprocessing

    def read_chunks(
        self, tile_boxes: Sequence[Box], progress: Progress = ignore_progress
    ) -> Iterator[CellChunk]:
        for plane in range(len(self.stack.planes)):
            for tile in self.read_tiles(plane, tile_boxes, progress):
                yield self._build_chunk([tile], plane, keeps_labels=True)

    def join_chunks(
        self,
        tile_boxes: Sequence[Box],
        boxes: Sequence[Box] = (),
        progress: Progress = ignore_progress,
    ) -> CellChunk:
        """Join the cells of the first plane, and relabel them sequentially from 1."""
        tiles = list(self.read_tiles(0, tile_boxes, progress))
        if boxes:
            tiles = [tile.select_cells(_find_intersecting(tile, boxes)) for tile in tiles]
        return self._build_chunk(tiles, 0, keeps_labels=False)

    def read_labels(self, box: Box) -> Array:
        """Return the (y, x) labels of the first plane within `box`."""
        shape = self.stack.plane_shape
        tiles = self.read_tiles(
            0, self.list_tile_boxes(box.with_margin(CELL_RADIUS, shape)), ignore_progress
        )
        return TiledLabels(shape, [tile.labels for tile in tiles], self.keeps_labels).rasterize_box(
            box
        )

    def write_labels(self, path: Path, regions: Sequence[Region]) -> None:
        joiners = [self._join_labels(plane, regions) for plane in range(len(self.stack.planes))]
        write_tiled_labels(path, self.stack.axes, joiners)

    def is_edited(self, tile_box: Box, edits: Iterable[LabelEdit]) -> bool:
        """Return whether `edits` may change a cell of `tile_box`, or the features of one."""
        radius = compute_neighbour_radius(self.get_preprocessing(0), self._pipeline.recipe)
        reach = tile_box.with_margin(max(CELL_RADIUS, math.ceil(radius)), self.stack.plane_shape)
        return any(edit.box.intersects_box(reach) for edit in edits)

    def _join_labels(self, plane: int, regions: Sequence[Region]) -> TiledLabels:
        tiles = self.read_tiles(plane, self.list_tile_boxes(None, regions), ignore_progress)
        tile_labels = [
            tile.select_cells(_find_within(tile, regions, plane)).labels for tile in tiles
        ]
        return TiledLabels(self.stack.plane_shape, tile_labels, self.keeps_labels)

    def _build_chunk(
        self, tiles: Sequence[SlideTile], plane: int, *, keeps_labels: bool
    ) -> CellChunk:
        labels = TiledLabels(self.stack.plane_shape, [tile.labels for tile in tiles], keeps_labels)
        measurement = Measurement.from_measurements([tile.measurement for tile in tiles])
        if not keeps_labels:
            relabelled = measurement.cells.assign(label=np.arange(1, len(measurement) + 1))
            measurement = measurement.with_cells(relabelled)
        # Preparing a plane reads its overview, for which a stored slide should not wait.
        preprocessing = self.get_preprocessing(plane) if "prepared_planes" in vars(self) else None
        rows = slice(0, len(measurement))
        analysed = AnalysedPlane(
            0, plane, cast(Preprocessing, preprocessing), labels, rows, (plane,)
        )
        box = Box.from_boxes([tile.box for tile in tiles])
        areas = [tile.area for tile in tiles]
        return CellChunk(Analysis(measurement, [analysed]), box, lambda: areas)


class OnDemandSource(TiledSource):
    """Segments and measures a tile on first access. Thread-safe."""

    def __init__(self, image: ImageInput, pipeline: Pipeline) -> None:
        super().__init__(image, pipeline)
        self._tiler = Tiler.from_plane(self.prepared_planes[0], pipeline.recipe, LIVE_TILE_SIZE)
        self._tiles: dict[Box, SlideTile] = {}  # the most recently used is last

    def with_edits(self, edits: tuple[LabelEdit, ...]) -> OnDemandSource:
        """Return a copy with the label `edits`, which shares the unaffected cached tiles."""
        source = copy(self)
        previous = self._tiler.source
        source._tiler = replace(self._tiler, source=replace(previous, label_edits=edits))
        changed = set(edits) ^ set(previous.label_edits)
        source._tiles = {
            tile_box: tile
            for tile_box, tile in self._tiles.items()
            if not self.is_edited(tile_box, changed)
        }
        return source

    @property
    def keeps_labels(self) -> bool:
        return self._tiler.preserves_ids

    def find_max_label(self) -> int:
        return int(self._tiler.source.mask.max()) if self.keeps_labels else 0

    def list_tile_boxes(self, box: Box | None = None, regions: Sequence[Region] = ()) -> list[Box]:
        return filter_intersecting_boxes(
            regions, make_tile_grid(self.stack.plane_shape, LIVE_TILE_SIZE, box)
        )

    def is_ready(self, tile_box: Box) -> bool:
        return tile_box in self._tiles

    def read_tiles(
        self, plane: int, tile_boxes: Sequence[Box], progress: Progress
    ) -> Iterator[SlideTile]:
        for batch in iter_batches(len(tile_boxes), THREAD_COUNT, progress):
            tiles = {
                tile_box: tile
                for tile_box in tile_boxes[batch]
                if (tile := self._tiles.get(tile_box))
            }
            missing = [tile_box for tile_box in tile_boxes[batch] if tile_box not in tiles]
            tiles.update(zip(missing, map_threads(self._analyse_tile, missing), strict=True))
            others = [item for item in self._tiles.items() if item[0] not in tiles]
            self._tiles = dict(others[-MAX_LIVE_TILES:]) | tiles  # replaced, never changed
            yield from (tiles[tile_box] for tile_box in tile_boxes[batch])

    def _analyse_tile(self, tile_box: Box) -> SlideTile:
        return SlideTile.from_tile(
            self._pipeline.analyse_tile(self._tiler, tile_box), tile_box, self._tiler.source
        )


class StoredSource(TiledSource):
    """Reads a run's classified cells. A tile with later label edits is measured again."""

    def __init__(self, image: ImageInput, pipeline: Pipeline, store: CellStore) -> None:
        super().__init__(image._replace(mask=None, label_edits=()), pipeline)
        self.store = store
        self._read_stored_tile = lru_cache(_MAX_STORED_TILES)(store.read_tile)
        self._edited_tiles = ResultCache()
        self._pending_edits: tuple[LabelEdit, ...] = ()

    def with_edits(self, edits: tuple[LabelEdit, ...]) -> StoredSource:
        """Return a source with `edits`, which start with those that the store includes."""
        source = copy(self)
        source._pending_edits = edits[len(self.store.index.label_edits) :]
        return source

    @property
    def keeps_labels(self) -> bool:
        return True

    def find_max_label(self) -> int:
        return self.store.create_joiner(0, keeps_ids=self.store.index.keeps_labels).max_id

    def list_tile_boxes(self, box: Box | None = None, regions: Sequence[Region] = ()) -> list[Box]:
        return filter_intersecting_boxes(regions, self.store.list_tile_boxes(0, box))

    def read_tiles(
        self, plane: int, tile_boxes: Sequence[Box], progress: Progress
    ) -> Iterator[SlideTile]:
        for batch in iter_batches(len(tile_boxes), 1, progress):
            tile_box = tile_boxes[batch.start]
            if edits := tuple(
                edit for edit in self._pending_edits if self.is_edited(tile_box, [edit])
            ):
                measure = partial(self._measure_edited_tile, plane, tile_box)
                yield self._edited_tiles.get_or_compute((plane, tile_box), edits, measure)
            else:
                yield self._read_stored_tile(plane, tile_box)

    def _measure_edited_tile(self, plane: int, tile_box: Box) -> SlideTile:
        """Apply the pending edits to the stored labels; re-segmenting could change other cells."""
        prepared = self.prepared_planes[plane]
        shape = self.stack.plane_shape
        tiler = self._edited_tiles.get_or_compute(
            plane,
            (),
            lambda: Tiler.from_plane(prepared, self._pipeline.recipe, self.store.index.side),
        )
        neighbours = self.store.list_tile_boxes(plane, tile_box.with_margin(1, shape))
        tile_labels = [self._read_stored_tile(plane, neighbour).labels for neighbour in neighbours]
        source = replace(
            tiler.source,
            mask=TiledLabels(shape, tile_labels, preserves_ids=True),
            label_edits=self._pending_edits,
            regions=locate_regions(self.store.index.regions, self.stack),
        )
        tiler = replace(tiler, source=source, parameters=None, preserves_ids=True)
        tile = SlideTile.from_tile(self._pipeline.analyse_tile(tiler, tile_box), tile_box, source)
        return tile._replace(measurement=Measurement.from_table(tile.measurement.to_table()))

    def _join_labels(self, plane: int, regions: Sequence[Region]) -> TiledLabels:
        """Join the labels lazily from disk, so that memory use is independent of slide size."""
        assert not self._pending_edits
        joiner = self.store.create_joiner(plane, keeps_ids=self.store.index.keeps_labels)
        if not contains_regions(regions, self.store.index.regions):
            tiles = self.read_tiles(plane, self.store.list_tile_boxes(plane), ignore_progress)
            joiner.ids = [
                labels * _find_within(tile, regions, plane)
                for labels, tile in zip(joiner.ids, tiles, strict=True)
            ]
        return joiner


def sort_by_distance(tile_boxes: Iterable[Box], box: Box) -> list[Box]:
    """Sort `tile_boxes` by the distance of their centres from that of `box`."""

    def get_centre(rectangle: Box) -> complex:
        return complex(rectangle.top + rectangle.bottom, rectangle.left + rectangle.right)

    return sorted(tile_boxes, key=lambda tile_box: abs(get_centre(tile_box) - get_centre(box)))


def _measure_areas(stack: Stack, analysis: Analysis) -> list[CountedArea]:
    planes = (
        (stack.planes[analysed.plane_index], analysed.preprocessing) for analysed in analysis.planes
    )
    return [
        CountedArea.from_pixels(plane.loaded, preprocessing, plane.padding)
        for plane, preprocessing in planes
    ]


def _find_within(tile: SlideTile, regions: Sequence[Region], plane: int) -> Array:
    return is_in_regions(
        regions, tile.measurement.columns["y"], tile.measurement.columns["x"], plane
    )


def _find_intersecting(tile: SlideTile, boxes: Sequence[Box]) -> Array:
    top, left, bottom, right = (tile.measurement.columns[edge] for edge in BOX_COLUMNS)
    intersects = np.zeros(len(top), bool)
    for box in filter(tile.box.intersects_box, boxes):
        intersects |= (
            (top < box.bottom) & (left < box.right) & (bottom > box.top) & (right > box.left)
        )
    return intersects

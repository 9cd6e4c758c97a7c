"""One image's contribution to a centroblast count: follicles, squares and detections."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import shapely

from napari_cellclass._utils.arrays import Float64, Mask
from napari_cellclass.assays.annotations import ImageAnnotations
from napari_cellclass.assays.audit import AuditSummary, FollicleDetections
from napari_cellclass.assays.cell_classes import CellAnnotations
from napari_cellclass.assays.class_names import is_centroblast
from napari_cellclass.assays.squares import SQUARE_SIZE_UM, AuditSquare, partition_follicle
from napari_cellclass.assays.tissue_area import CountedArea
from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region, is_in_regions, select_follicles
from napari_cellclass.image.stack import Plane

_CELLS_PER_SQUARE = 100  # where the pixel size is unknown


class FollicleAudit:
    """Accumulates cells and tissue per chunk. Read the results only after the last chunk."""

    def __init__(self, plane: Plane, annotations: ImageAnnotations, class_name: str) -> None:
        self.follicles = _select_follicles(annotations.regions, plane.shape)
        self._pixel_size = plane.pixel_size
        self._annotations = annotations
        self._class_name = class_name
        self._tables: list[pd.DataFrame] = []
        self._tissue_mm2: Counter[str] = Counter()
        # Annotated centroblast points. One is removed when a chunk has a cell at it.
        self._points_without_cell = {
            annotation.point
            for annotation in annotations.classes
            if annotation.point and is_centroblast(annotation.name)
        }

    def add_cells(self, predicted: pd.DataFrame, cell_annotations: CellAnnotations) -> None:
        # Only a cell-level annotation implies a review; an image-level one does not.
        names = cell_annotations.cell_classes
        confirmed_names = [name for name in set(names) if name and is_centroblast(name)]
        table = predicted[["y", "x"]].assign(
            is_inside=is_in_regions(
                self.follicles, predicted["y"].to_numpy(), predicted["x"].to_numpy()
            ),
            score=predicted[f"p_{self._class_name}"],
            is_candidate=predicted["class"] == self._class_name,
            is_answered=~pd.isna(names) | cell_annotations.find_reviewed(),
            is_reviewed=cell_annotations.find_reviewed(),
            is_confirmed=np.isin(names, confirmed_names),
            is_audited=cell_annotations.find_reviewed(only_audited=True),
        )
        self._tables.append(table[table["is_inside"] | table["is_confirmed"]])
        points = self._points_without_cell & {
            annotation.point for annotation in cell_annotations.annotations.classes
        }
        self._points_without_cell -= {
            point for point in points if cell_annotations.get_label_at(*point)
        }

    def measure_tissue(self, areas: Iterable[CountedArea]) -> dict[str, float]:
        """Return each follicle's tissue within `areas`, in mm², for `add_tissue`."""
        areas = list(areas)
        return {
            follicle.name: sum(
                area.measure_tissue_mm2(follicle) or 0
                for area in areas
                if area.box.intersects_box(follicle.box)
            )
            for follicle in self.follicles
        }

    def add_tissue(self, tissue_mm2: Mapping[str, float]) -> None:
        self._tissue_mm2.update(tissue_mm2)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """The cells in the follicles, indexed by their row in their chunk."""
        return self._table[self._table["is_inside"]]

    @cached_property
    def confirmed_points(self) -> tuple[Float64, Mask]:
        """Each confirmed centroblast's (y, x), and whether it was found in a square."""
        confirmed = self._table[self._table["is_confirmed"]]
        points = list(self._points_without_cell)
        audited = {(check.y, check.x) for check in self._annotations.checks if check.audited}
        is_audited = [*confirmed["is_audited"], *(point in audited for point in points)]
        return np.vstack([confirmed[["y", "x"]].to_numpy(), *points]), np.array(is_audited, bool)

    @cached_property
    def squares(self) -> list[AuditSquare]:
        if self._pixel_size:
            square_size = SQUARE_SIZE_UM / self._pixel_size
        else:  # a power of two, so that editing a cell does not change the squares
            area = sum(follicle.geometry.area for follicle in self.follicles)
            square_size = 2 ** round(
                np.log2(_CELLS_PER_SQUARE * area / max(len(self.cells), 1)) / 2
            )
        return [
            square
            for follicle in self.follicles
            for square in _partition_follicle_cached(follicle, square_size)
        ]

    def is_searched(self, square: AuditSquare) -> bool:
        return square.box in self._annotations.squares

    def build_summary(self) -> AuditSummary:
        cells, regions = self.cells, self._annotations.regions
        ys, xs = np.reshape(list(self._points_without_cell), (-1, 2)).T
        return AuditSummary(
            finds={follicle.name: self._count_detections(follicle) for follicle in self.follicles},
            cells=len(cells),
            candidates=int((cells["is_candidate"] & ~cells["is_answered"]).sum()),
            seen=int(cells["is_answered"].sum()),
            is_started=bool(self._annotations.checks or self._annotations.squares),
            unlabelled=int(is_in_regions(regions, ys, xs).sum()),
            unlabelled_by_region={
                region.name: int(region.contains_on_planes(ys, xs).sum()) for region in regions
            },
        )

    @cached_property
    def _table(self) -> pd.DataFrame:
        return pd.concat(self._tables)

    def _count_detections(self, follicle: Region) -> FollicleDetections:
        squares = [square for square in self.squares if square.follicle.name == follicle.name]
        area = follicle.geometry.area * (self._pixel_size or 1) ** 2
        positions, is_audited = self.confirmed_points
        return FollicleDetections(
            self._pixel_size and self._tissue_mm2[follicle.name],
            int(follicle.contains_on_planes(*positions.T).sum()),
            [
                (
                    square.area_fraction * area,
                    int(square.contains_points(*positions[is_audited].T).sum()),
                )
                for square in squares
                if self.is_searched(square)
            ],
            sum(square.area_fraction * area for square in squares if not self.is_searched(square)),
        )


@lru_cache(16)
def _select_follicles(regions: tuple[Region, ...], shape: tuple[int, int]) -> tuple[Region, ...]:
    """Return the follicles among `regions`, clipped to `shape`. The first gets any overlap."""
    covered = shapely.Polygon()
    follicles = []
    for region in select_follicles(regions):
        follicle = Region.from_geometry(
            region.name, region.clip_to_box(Box(0, 0, *shape)).geometry - covered
        )
        covered |= region.geometry
        if follicle.parts:
            follicles.append(follicle)
    return tuple(follicles)


_partition_follicle_cached = lru_cache(1024)(partition_follicle)

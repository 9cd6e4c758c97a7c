"""Resolves an image's annotations to one class per cell."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.assays.annotations import Annotation, ImageAnnotations
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.class_names import ANNOTATED
from napari_cellclass.image.regions import is_in_regions
from napari_cellclass.pipeline.pipeline import AnalysedPlane

PREDICTED = "predicted"  # a value of the column `source`


class PlaneClasses(NamedTuple):
    plane: AnalysedPlane
    cell_classes: Array  # each cell's class, or None
    plane_class: str | None  # the plane-level class
    unmatched: list[Annotation]  # annotations that match no cell
    tie_count: int  # number of cells with a tied reader vote


def iter_plane_classes(
    image_annotations: ImageAnnotations,
    planes: Sequence[AnalysedPlane],
    cells: Mapping[str, Array],
    assay: Assay,
    *,
    crops: bool,
) -> Iterator[PlaneClasses]:
    """Yield the cell classes of each annotated plane or volume.

    A cell-level class takes precedence over a plane-level class. The latter applies to interior
    cells (to border cells only if there are no others), and only within the regions if there are
    any. A control class applies to no cell.
    """
    by_plane = defaultdict(list)
    for annotation in image_annotations.classes:
        plane_index = (annotation.plane or 0) if annotation.targets_cell else annotation.plane
        by_plane[plane_index].append(annotation)
    for plane in planes:
        annotations = [item for index in (None, *plane.plane_indices) for item in by_plane[index]]
        if not annotations:
            continue
        labels = cells["label"][plane.rows]
        is_interior = ~cells["on_border"][plane.rows]
        names = np.full(len(labels), None, object)
        plane_class = find_majority_class(
            item.name for item in annotations if not item.targets_cell
        )
        if not assay.is_control(plane_class):
            names[is_interior if is_interior.any() else ~is_interior] = plane_class
        if plane_class and image_annotations.regions:
            y, x, indices = (cells[name][plane.rows] for name in ("y", "x", "plane"))
            names[~is_in_regions(image_annotations.regions, y, x, indices)] = None
        cell_annotations = [item for item in annotations if item.targets_cell]
        target_labels = [
            item.label
            or (labels[0] if crops else _get_label_at(plane, item.plane or 0, item.point))
            for item in cell_annotations
        ]
        rows = np.searchsorted(labels, target_labels).tolist()
        votes = defaultdict(list)
        unmatched = []
        for annotation, label, row in zip(cell_annotations, target_labels, rows, strict=True):
            if row < len(labels) and labels[row] == label:
                votes[row].append(annotation.name)
            else:
                unmatched.append(annotation)
        majority_classes = [
            vote[0] if len(vote) == 1 else find_majority_class(vote) for vote in votes.values()
        ]
        names[list(votes)] = majority_classes
        yield PlaneClasses(plane, names, plane_class, unmatched, majority_classes.count(None))


def find_majority_class(names: Iterable[str | None]) -> str | None:
    """Return the most frequent of `names`, or None for a tie."""
    ranked = Counter(filter(None, names)).most_common(2)
    if not ranked or (len(ranked) == 2 and ranked[0][1] == ranked[1][1]):
        return None
    return ranked[0][0]


@dataclass(frozen=True, eq=False)
class CellAnnotations:
    """Reader annotations resolved for the table `cells`. Every array has one entry per row."""

    annotations: ImageAnnotations
    planes: Sequence[AnalysedPlane]  # of the image; a table of crops has other images' rows too
    cells: Mapping[str, Array]
    assay: Assay
    readers: tuple[str, ...]  # in order of precedence over the majority vote
    is_blind: bool = False  # whether only the first reader's annotations are used
    crops: bool = False

    @cached_property
    def classes(self) -> Array:
        """Each cell's class or None, from cell-level and image-level annotations."""
        return self._resolve_classes(only_cells=False)

    @cached_property
    def cell_classes(self) -> Array:
        """Each cell's class or None, from cell-level annotations only."""
        return self._resolve_classes(only_cells=True)

    def find_classes(self, reader: str | None, *, only_cells: bool = False) -> Array:
        """Return each cell's class from `reader`, or by majority vote if `reader` is None."""
        selected = tuple(
            annotation
            for annotation in self.annotations.classes
            if reader in (None, annotation.reader) and (annotation.point or not only_cells)
        )
        names = np.full(len(self.cells["label"]), None, object)
        annotations = replace(self.annotations, classes=selected)
        for plane_classes in iter_plane_classes(
            annotations, self.planes, self.cells, self.assay, crops=self.crops
        ):
            names[plane_classes.plane.rows] = plane_classes.cell_classes
        return names

    def find_reviewed(self, *, only_audited: bool = False) -> Mask:
        """Return a mask of the cells reviewed in a count; with `only_audited`, in its squares."""
        checks = (check for check in self.annotations.checks if check.audited or not only_audited)
        is_reviewed = np.zeros(len(self.cells["label"]), bool)
        plane = self.planes[0]
        if labels := [self.get_label_at(check.y, check.x) for check in checks]:
            is_reviewed[plane.rows] = np.isin(self.cells["label"][plane.rows], labels)
        return is_reviewed

    def get_label_at(self, y: int, x: int) -> int:
        """Return the label at a point of the first plane, or 0."""
        return _get_label_at(self.planes[0], self.planes[0].plane_index, (y, x))

    def correct_predictions(self, predicted: pd.DataFrame) -> pd.DataFrame:
        """Return the `predicted` cells with the readers' classes, and a column `source`."""
        if "source" not in predicted:
            predicted = predicted.assign(source=PREDICTED)
        is_annotated = ~pd.isna(self.classes)
        is_reviewed = self.find_reviewed()
        table = self.assay.apply_reviews(predicted, is_reviewed) if is_reviewed.any() else predicted
        if "mitotic" in table and (table["mitotic"] & is_annotated).any():  # only a proposal
            table = table.assign(mitotic=table["mitotic"] & pd.isna(self.cell_classes))
        is_unreviewed = ~(is_annotated | is_reviewed)
        annotated_classes = self.assay.refine_annotations(self.classes, table)
        # Only the annotated rows are set, since converting a column of Arrow strings is slow.
        classes, sources = (table[name].astype("str") for name in ("class", "source"))
        if is_annotated.any():
            classes[is_annotated] = annotated_classes[is_annotated]
            sources[is_annotated] = ANNOTATED
        return table.assign(
            **{"class": classes},
            confidence=np.where(is_annotated, 1.0, table["confidence"].to_numpy()),
            uncertain=table["uncertain"].to_numpy() & is_unreviewed,
            novelty=table["novelty"].to_numpy() * is_unreviewed,
            source=sources,
        )

    def _resolve_classes(self, *, only_cells: bool) -> Array:
        annotating_readers = {annotation.reader for annotation in self.annotations.classes}
        precedence: list[str | None] = [
            reader for reader in self.readers if reader in annotating_readers
        ]
        if self.is_blind or not annotating_readers:
            precedence = [self.readers[0] if self.readers else None]
        elif not annotating_readers.issubset(self.readers):
            precedence.append(None)
        names = self.find_classes(precedence[0], only_cells=only_cells)
        for reader in precedence[1:]:
            names = np.where(
                pd.isna(names), self.find_classes(reader, only_cells=only_cells), names
            )
        return names


def _get_label_at(plane: AnalysedPlane, plane_index: int, point: tuple[int, int] | None) -> int:
    labels = plane.get_plane_labels(plane_index)
    y, x = point or (-1, -1)
    height, width = labels.shape
    return int(labels[y, x]) if 0 <= y < height and 0 <= x < width else 0

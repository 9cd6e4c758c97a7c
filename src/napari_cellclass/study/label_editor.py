"""Label edits (add, split, join, remove) on an in-memory image or a window of a slide."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.box import Box
from napari_cellclass.pipeline.label_edits import Point, compute_label_edit
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.results.cell_source import TiledSource
from napari_cellclass.segmentation import label_editing
from napari_cellclass.segmentation.nuclei import get_point_segmenter
from napari_cellclass.segmentation.stitching import MIN_IN_FOCUS_FRACTION, MIN_OVERLAP_FRACTION
from napari_cellclass.study.annotations import annotate_cells
from napari_cellclass.study.cell_source import get_cell_source
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.segmentation import get_network_parameters
from napari_cellclass.study.state import StudyState

_WINDOW_MARGIN = 192  # pixels loaded around a gesture on a slide, to contain its cells


class LabelEditor:
    """Editor for the labels around `points`, an (n, 2) array. Each edit returns a new state.

    Points are (y, x) in image pixels, and rows refer to `index`.
    """

    def __init__(self, state: StudyState, image: StudyImage, points: Array) -> None:
        if image.record.options.crops:
            raise CellClassError("A crop is one cell. Edit its label with napari's brush.")
        self._state = state
        self._image = image
        shape = image.stack.plane_shape
        self._box = Box(0, 0, *shape)
        max_source_label = 0
        if image.label_index is None and isinstance(
            source := get_cell_source(state, image, state.model), TiledSource
        ):
            corners = np.clip(np.round(points), 0, np.subtract(shape, 1)).astype(int).tolist()
            self._box = Box.from_boxes([Box.from_pixel(*corner) for corner in corners]).with_margin(
                _WINDOW_MARGIN, shape
            )
            self.index = LabelIndex.from_labels(source.read_labels(self._box)[None])
            inputs = image.labels_version, image.record.labels.mask, image.record.labels.store
            max_source_label = image.cache.get_or_compute(
                "highest label", inputs, source.find_max_label
            )
        else:
            self.index = image.cells
        used_labels = [
            max_source_label,
            image.highest_label,
            *(edit.highest_label for edit in image.record.label_edits),
        ]
        self.new_label = max(*used_labels, int(self.index.ids.max(initial=0))) + 1

    def get_row_at(self, point: Point) -> int:
        return int(self._get_rows_at([point])[0])

    def add_cell(self, point: Point, class_name: str | None) -> StudyState:
        """Segment the nucleus at `point` as `new_label`, without overwriting other cells."""
        plane, y, x = point
        if not Box(0, 0, *self._image.stack.plane_shape).contains_points(y, x):
            raise CellClassError(
                f"The point ({y}, {x}) lies outside the image. The order is (y, x)."
            )
        if (row := self.get_row_at(point)) >= 0:
            raise CellClassError(f"Cell {self.index.ids[row]} is already at ({y}, {x}).")
        local_point = (y - self._box.top, x - self._box.left)
        patches = []
        for plane_index, mask, box in self._iter_sections(point):
            overlap = box.to_relative(self._box).with_margin(0, self.index.labels.shape[1:])
            clipped_mask = mask[overlap.to_relative(box.to_relative(self._box)).slices]
            if patch := label_editing.add_cell(
                self.index.labels[plane_index], clipped_mask, overlap, local_point, self.new_label
            ):
                patches.append(patch.with_plane_index(plane_index))
        if not patches or patches[0].indices[0][0] != plane:
            raise CellClassError(
                "No nucleus was detected there. Click its centre, or paint it with the brush."
            )
        state = self._apply_patch(label_editing.Patch.from_patches(patches))
        return (
            annotate_cells(state, state.get_latest_image(self._image), {point: class_name})
            if class_name
            else state
        )

    def split_cell(self, plane: int, stroke: Array) -> StudyState:
        """Split the cell that `stroke` crosses, assigning `new_label` to the smaller fragment."""
        stroke = stroke - self._box[:2]
        if state := self._split_first_candidate(
            plane, stroke, label_editing.find_crossed_cells(self.index.labels[plane], stroke)
        ):
            return state
        raise CellClassError("The stroke splits no cell. Draw it all the way across one.")

    def apply_stroke(self, plane: int, stroke: Array) -> StudyState:
        """Apply the first edit that `stroke` permits.

        In order: split a cell that it crosses completely, join the two cells at its endpoints, or
        split a cell that contains an endpoint.
        """
        labels = self.index.labels[plane]
        stroke = stroke - self._box[:2]
        endpoint_labels = label_editing.sample_labels(labels, stroke[[0, -1]])
        crossed_labels = label_editing.find_crossed_cells(labels, stroke)
        if state := self._split_first_candidate(
            plane, stroke, [label for label in crossed_labels if label not in endpoint_labels]
        ):
            return state
        if endpoint_labels.all() and endpoint_labels[0] != endpoint_labels[1]:
            return self.join_cells(*self.index.find_rows(np.array([plane, plane]), endpoint_labels))
        if state := self._split_first_candidate(plane, stroke, crossed_labels[:1]):
            return state
        raise CellClassError(
            "Draw across a cell to split it, or from one into another to join them."
        )

    def join_cells(self, row: int, other_row: int) -> StudyState:
        index = self.index
        plane, other_plane = index.planes[[row, other_row]]
        labels = index.ids[[row, other_row]]
        if row == other_row or other_plane not in index.get_volume_planes(plane):
            raise CellClassError("Only two cells of one plane or volume can be joined.")
        if not index.is_3d:
            patch = label_editing.join_cells(index.labels[plane], *labels).with_plane_index(plane)
        elif (
            np.hypot(*np.subtract(*index.centroids[[row, other_row]]))
            > index.box_sizes[[row, other_row]].sum()
        ):
            raise CellClassError(f"Cells {labels[0]} and {labels[1]} are too far apart to join.")
        else:
            patch = self._build_relabel_patch(other_row, labels[0])
        return self._apply_patch(
            patch, cleared_rows=[other_row] if row in self._get_annotated_rows() else []
        )

    def remove_cell(self, row: int) -> StudyState:
        if row < 0:
            raise CellClassError("There is no cell at that point.")
        return self._apply_patch(self._build_relabel_patch(row, 0), cleared_rows=[row])

    def read_labels(self, box: Box) -> Array:
        """Return the labels of the first plane in `box`, which lies around the editor's points."""
        return np.asarray(self.index.labels[0][box.to_relative(self._box).slices])

    def restore_cells(self, box: Box, previous: LabelEditor) -> StudyState:
        """Replace the cells centred in `box` by those that the editor `previous` has there."""
        local_box = box.to_relative(self._box)
        current_ids, previous_ids = (
            index.ids[local_box.contains_points(*index.centroids.T)]
            for index in (self.index, previous.index)
        )
        labels = np.where(np.isin(self.index.labels, current_ids), 0, self.index.labels).astype(
            np.int64
        )
        is_restored = np.isin(previous.index.labels, previous_ids)
        ranks = np.searchsorted(previous_ids, previous.index.labels[is_restored])
        labels[is_restored] = self.new_label + ranks
        edited = LabelIndex.from_labels(labels)
        if (edit := compute_label_edit(self.index, edited, self._box[:2])) is None:
            return self._state
        return self._state.with_images(self._image.with_edit(edit, edited))

    def _get_rows_at(self, points: Sequence[Point]) -> Array:
        return self.index.find_rows_at_points(
            [(plane, y - self._box.top, x - self._box.left) for plane, y, x in points]
        )

    def _get_annotated_rows(self) -> Array:
        annotations = self._image.record.annotations
        return self._get_rows_at(
            [(annotation.plane or 0, *(annotation.point or (-1, -1))) for annotation in annotations]
        )

    def _split_first_candidate(
        self, plane: int, stroke: Array, candidates: Sequence[int]
    ) -> StudyState | None:
        """Split the first of `candidates` that `stroke` divides, through all planes if 3-D."""
        planes = self.index.get_volume_planes(plane)
        labels = self.index.labels
        for label in candidates:
            mask = labels[planes] == label
            if projected_patch := label_editing.split_cell(
                mask.any(axis=0).astype(np.uint8), 1, stroke, 2
            ):
                depths, indices = np.nonzero(mask[:, *projected_patch.indices])
                voxels = (
                    np.array(planes)[depths],
                    projected_patch.indices[0][indices],
                    projected_patch.indices[1][indices],
                )
                return self._apply_patch(
                    label_editing.Patch(voxels, np.full(len(depths), self.new_label))
                )
        return None

    def _build_relabel_patch(self, row: int, label: int) -> label_editing.Patch:
        index = self.index
        planes = index.sections[index.sections[:, 0] == row, 1]
        patches = (
            label_editing.relabel_cell(index.labels[plane], index.ids[row], label).with_plane_index(
                plane
            )
            for plane in planes
        )
        return label_editing.Patch.from_patches(list(patches))

    def _apply_patch(
        self, patch: label_editing.Patch, cleared_rows: Sequence[int] = ()
    ) -> StudyState:
        """Record `patch`, and delete the annotations and reviews of the cells in `cleared_rows`."""
        image = self._image
        record = image.record
        edited = LabelIndex.from_labels(patch.apply_to_copy(self.index.labels), self.index.volumes)
        edit = compute_label_edit(self.index, edited, self._box[:2])
        assert edit is not None
        reviewed_rows = self._get_rows_at([(0, check.y, check.x) for check in record.checks])
        image = image.with_record_fields(
            annotations=tuple(
                compress(record.annotations, ~np.isin(self._get_annotated_rows(), cleared_rows))
            ),
            checks=tuple(compress(record.checks, ~np.isin(reviewed_rows, cleared_rows))),
        )
        return self._state.with_images(image.with_edit(edit, edited))

    def _iter_sections(self, point: Point) -> Iterator[tuple[int, Mask, Box]]:
        """Yield (plane, mask, box) for each plane that contains the nucleus at `point`."""
        mask, box = self._segment_nucleus(point)
        if mask is None:
            return
        yield point[0], mask, box
        volume = self.index.get_volume_planes(point[0])
        depth = volume.index(point[0])
        for planes in (volume[depth + 1 :], volume[:depth][::-1]):
            previous = mask
            contrast = self._measure_contrast(point[0], mask, box)
            for plane in planes:
                section, _ = self._segment_nucleus((plane, *point[1:]))
                if section is None or self.get_row_at((plane, *point[1:])) >= 0:
                    break
                is_haze = (
                    self._measure_contrast(plane, section, box) < MIN_IN_FOCUS_FRACTION * contrast
                )
                if is_haze or (section & previous).sum() < MIN_OVERLAP_FRACTION * section.sum():
                    break
                previous = section
                yield plane, section, box

    def _segment_nucleus(self, point: Point) -> tuple[Mask | None, Box]:
        plane_index, y, x = point
        recipe = self._state.recipe
        plane = self._image.stack.planes[plane_index]
        segmenter = get_point_segmenter(recipe)
        preprocessing, parameters = get_network_parameters(
            self._state, self._image, recipe, self.index.get_volume_planes(plane_index)
        )
        box = Box.from_pixel(y, x).with_margin(
            2 * parameters.margin, plane.shape, parameters.alignment
        )
        pixels = preprocessing.extract_segmentation_input(plane.read_box(*box))
        return segmenter.segment_at_point(pixels, parameters, (y - box.top, x - box.left)), box

    def _measure_contrast(self, plane: int, mask: Mask, box: Box) -> float:
        pixels = self._image.stack.planes[plane].read_box(*box).sum(axis=0, dtype=float)
        return float(abs(pixels[mask].mean() - np.median(pixels)))

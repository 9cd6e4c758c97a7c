"""The annotated cells of the images in a data set or a study."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.cell_classes import PlaneClasses, iter_plane_classes
from napari_cellclass.assays.class_names import (
    is_positive_negative_pair,
    is_tumour,
    is_voting_class,
    parse_sign,
)
from napari_cellclass.assays.icap import find_pattern
from napari_cellclass.assays.registry import create_assay
from napari_cellclass.assays.staining import Staining
from napari_cellclass.classification.training_set import TrainingSet
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError
from napari_cellclass.features import compartments, neighbourhood, stains
from napari_cellclass.features.families import USER_COLUMN_PREFIX, Columns, match_column_names
from napari_cellclass.image.stack import Stack
from napari_cellclass.pipeline.acquisition_statistics import AcquisitionStatistics
from napari_cellclass.pipeline.pipeline import Analysis
from napari_cellclass.pipeline.preprocessing import InputSpec
from napari_cellclass.recipes import Recipe
from napari_cellclass.samples import compute_sample_digests

# The built-in features that depend on the strength or the hue of a stain.
_STAIN_PATTERN = re.compile(
    f"^(?!{re.escape(USER_COLUMN_PREFIX)})(.*(density|pink|blue|spread|slope)$|.*dab_)"
)
_MIN_DAB_DENSITY = 0.1  # optical density above which a cell can be DAB-positive
_MIN_DAB_FRACTION = 0.02  # fraction of DAB-positive cells from which the stain is taken to be DAB


@dataclass
class TrainingPlane:
    """The annotated cells of one plane."""

    classes: Sequence[str]
    specimen: str
    digest: str
    segmenter_name: str
    negative_stainings: Sequence[Staining]  # the plane's staining, if it is a negative control
    acquisition_statistics: AcquisitionStatistics | None  # None for a crop
    peaks: Sequence[float] = ()  # each cell's maximum intensity


@dataclass
class TrainingData:
    """The inputs of training. The rows of `features` are the planes' cells, in order."""

    spec: InputSpec
    grouping: Literal["specimen", "image"] = "specimen"
    features: list[Columns] = field(default_factory=list)
    planes: list[TrainingPlane] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_annotated_cells(
        self, images: Sequence[tuple[ImageRecord, Stack]], analysis: Analysis, assay: Assay
    ) -> Int64:
        """Add the annotated cells of `images`, and return their row indices in `analysis`."""
        cell_columns = analysis.measurement.columns
        rows = []
        for (record, stack), planes in zip(images, analysis.group_by_image(), strict=True):
            annotations = record.locate_annotations(stack)
            for classes in iter_plane_classes(
                annotations, planes, cell_columns, assay, crops=record.options.crops
            ):
                plane_rows = classes.plane.rows
                plane = stack.planes[classes.plane.plane_index]
                controls = {name for name in set(classes.cell_classes) if assay.is_control(name)}
                selected = [
                    index
                    for index, name in enumerate(classes.cell_classes)
                    if name and name not in controls
                ]
                negatives: list[Staining] = []
                if assay.is_control(classes.plane_class) and not record.options.crops:
                    cells = {name: column[plane_rows] for name, column in cell_columns.items()}
                    negatives, _ = assay.measure_stainings(
                        plane, classes.plane.preprocessing, cells, annotations.regions
                    )
                self.warnings += _iter_warnings(
                    record, classes, is_used=bool(selected or negatives)
                )
                names = classes.cell_classes[selected].tolist()
                statistics = analysis.measurement.acquisition_statistics.get(
                    classes.plane.plane_index
                )
                peaks = cell_columns["peak"][plane_rows][selected].tolist()
                provenance = record.specimen, plane.digest, record.labels.found_by
                self.planes.append(TrainingPlane(names, *provenance, negatives, statistics, peaks))
                rows += [plane_rows.start + index for index in selected]
        self.features.append(analysis.measurement.features.select_rows(np.array(rows, np.int64)))
        self.warnings += analysis.measurement.warnings
        return np.array(rows, np.int64)

    def extend_with(self, other: TrainingData) -> None:
        self.features += other.features
        self.planes += other.planes
        self.warnings += other.warnings

    @property
    def synthetic(self) -> bool:
        return any(plane.digest in compute_sample_digests() for plane in self.planes)

    def count_by_class(self) -> dict[str, tuple[int, int]]:
        """Return the number of annotated cells and of specimens, by class name."""
        cell_counts = Counter(name for plane in self.planes for name in plane.classes)
        pairs = {(name, plane.specimen) for plane in self.planes for name in set(plane.classes)}
        specimen_counts = Counter(name for name, _ in pairs)
        return {name: (count, specimen_counts[name]) for name, count in cell_counts.items()}

    def list_training_classes(self, recipe: Recipe) -> list[str]:
        """Return the class that the classifier learns for each cell."""
        names = [name for plane in self.planes for name in plane.classes]
        training_classes = create_assay(recipe).map_training_classes(dict.fromkeys(names))
        return [training_classes[name] for name in names]

    def to_training_set(self, recipe: Recipe) -> TrainingSet:
        groups = _group_duplicate_specimens(self.planes, self.warnings)
        features = _drop_features(Columns.concatenate_rows(self.features), recipe.leave_out)
        if "pattern" in recipe.features and not self._has_cytoplasmic_class():
            features = features.filter_columns(lambda name: name not in compartments.NAMES)
        if any(plane.acquisition_statistics is None for plane in self.planes):
            # A crop has no neighbours, so its means would not match those of a field.
            features = features.filter_columns(
                lambda name: not name.startswith(neighbourhood.PREFIX)
            )
        classes = self.list_training_classes(recipe)
        if recipe.answer == "ihc" and any(map(is_tumour, set(classes))):
            # A classifier that saw the stain would keep positive cells, and so bias the index.
            features = features.filter_columns(lambda name: not _STAIN_PATTERN.search(name))
        elif self._has_dab_classes(features):
            features = features.filter_columns(
                lambda name: name in stains.NAMES or name.startswith(USER_COLUMN_PREFIX)
            )
        elif (
            recipe.stain_vectors == "estimated"
            and "histology" in recipe.features
            and not any(map(parse_sign, set(classes)))
        ):
            # Estimated vectors vary between H&E images, and `histology` has the colours anyway.
            features = features.filter_columns(
                lambda name: name.removeprefix(neighbourhood.PREFIX) not in stains.NAMES
            )
        return TrainingSet.from_features(
            features,
            classes,
            np.repeat(groups, [len(plane.classes) for plane in self.planes]),
            self.grouping,
        )

    def _has_dab_classes(self, features: Columns) -> bool:
        """Return whether the classes are DAB-positive and DAB-negative.

        With few annotations, size and texture features would then cause overfitting.
        """
        densities = features.filter_columns(stains.NAMES.__contains__)
        names = {name for plane in self.planes for name in plane.classes}
        if densities.names != stains.NAMES or not is_positive_negative_pair(names):
            return False
        haematoxylin, dab = densities.values.T
        return bool((dab > np.maximum(haematoxylin, _MIN_DAB_DENSITY)).mean() >= _MIN_DAB_FRACTION)

    def _has_cytoplasmic_class(self) -> bool:
        """Return whether a full image has a class that may be cytoplasmic.

        Otherwise, the compartment features only add noise.
        """
        names = {
            name for plane in self.planes if plane.acquisition_statistics for name in plane.classes
        }
        patterns = (find_pattern(name) for name in names if is_voting_class(name))
        return any(pattern is None or pattern.compartment != "nuclear" for pattern in patterns)


def _drop_features(features: Columns, patterns: Sequence[str]) -> Columns:
    """Drop the built-in features that match `patterns`. Raise if a pattern matches none."""
    builtin_names = [name for name in features.names if not name.startswith(USER_COLUMN_PREFIX)]
    for pattern in patterns:
        if pattern not in builtin_names and not match_column_names(builtin_names, [pattern]):
            raise CellClassError(f"'{pattern}' is in leave_out, but no feature has that name.")
    dropped = match_column_names(builtin_names, patterns)
    return features.filter_columns(lambda name: name not in dropped)


def _iter_warnings(record: ImageRecord, classes: PlaneClasses, *, is_used: bool) -> Iterator[str]:
    for annotation in classes.unmatched:
        if annotation.label is not None:
            raise CellClassError(f"{annotation.origin}: the mask has no label {annotation.label}.")
        if annotation.origin:
            yield f"{annotation.origin} was left out: its point lies on no cell."
    if classes.tie_count:
        yield f"{record.name}: {classes.tie_count} cells on which readers are tied were left out."
    elif record.options.crops and not is_used:
        reason = "crops set no negative cut-off" if classes.plane_class else "its readers are tied"
        yield f"{record.name} was left out: {reason}."
    elif not is_used:
        yield f"{record.name} has no cell to train on."


def _group_duplicate_specimens(planes: Sequence[TrainingPlane], warnings: list[str]) -> Array:
    """Return each plane's group: its specimen, merged with any that has an identical image."""
    specimens, specimen_indices = np.unique(
        [plane.specimen for plane in planes], return_inverse=True
    )
    _, first_planes, image_indices = np.unique(
        [plane.digest for plane in planes], return_index=True, return_inverse=True
    )
    first_specimen_indices = specimen_indices[first_planes[image_indices]]
    if (first_specimen_indices == specimen_indices).all():
        return np.asarray(specimens[specimen_indices])
    duplicate_index = np.flatnonzero(first_specimen_indices != specimen_indices)[0]
    first_name = specimens[first_specimen_indices[duplicate_index]]
    second_name = specimens[specimen_indices[duplicate_index]]
    warnings.append(
        f"The same image is listed under two specimens, such as {first_name} and {second_name}. "
        "Validation treats them as one specimen."
    )
    from scipy.sparse import coo_array, csgraph  # slow to import

    adjacency = coo_array(
        (np.ones(len(first_specimen_indices)), (specimen_indices, first_specimen_indices)),
        shape=(len(specimens),) * 2,
    )
    return np.asarray(csgraph.connected_components(adjacency, directed=False)[1][specimen_indices])

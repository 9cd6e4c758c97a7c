"""A data set of single-cell crops, held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_batches
from napari_cellclass.assays.cell_classes import find_majority_class
from napari_cellclass.datasets.crop_detection import MAX_CROP_SIZE
from napari_cellclass.datasets.dataset import Dataset, DataSource
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError, MissingClassesError, prefix_errors
from napari_cellclass.image.channels import ChannelSelector
from napari_cellclass.image.stack import RGB, Crop, pad_to_shape
from napari_cellclass.pipeline.mask_normalization import normalize_mask
from napari_cellclass.pipeline.preprocessing import is_colour_recipe
from napari_cellclass.recipes import Recipe, RecipeLike

_CROPS_PER_PROGRESS_STEP = 64
_MAX_PADDED_PIXELS = 400_000_000  # of a stack for display; each of its layers takes 1.6 GB


@dataclass(frozen=True, eq=False, repr=False)
class CropDataset:
    """The records of `dataset` hold their pixels and reference masks, and are sorted by stem."""

    dataset: Dataset
    recipe: Recipe
    crops: tuple[Crop, ...]
    warnings: tuple[str, ...]

    @classmethod
    def from_sources(
        cls,
        sources: DataSource | Sequence[DataSource],
        recipe: RecipeLike,
        progress: Progress = ignore_progress,
        *,
        requires_classes: bool = False,
        **options: Any,
    ) -> Self:
        """Read every crop. One that cannot be used is skipped, with a warning that names it."""
        read_request = partial(DatasetRequest.from_sources, sources, recipe, crops=True, **options)
        try:
            request = read_request(classes=True)
        except MissingClassesError:
            if requires_classes:
                raise
            request = read_request(classes=False)
        listed = sorted(request.dataset.records, key=lambda record: (record.stem, record.specimen))
        records, crops, warnings = [], [], []
        for batch in iter_batches(len(listed), _CROPS_PER_PROGRESS_STEP, progress):
            for record in listed[batch]:
                try:
                    with prefix_errors(record.name):
                        loaded_record, crop = _load_crop(record, request.recipe)
                except CellClassError as error:
                    warnings.append(f"Skipped: {error}")
                else:
                    records.append(loaded_record)
                    crops.append(crop)
        if not crops:
            raise CellClassError(f"No crop can be used. {warnings[0]}")
        dataset = replace(request.dataset, records=tuple(records))
        return cls(dataset, request.recipe, tuple(crops), tuple(warnings))

    def __repr__(self) -> str:
        class_count = len({crop.class_name for crop in self.crops} - {None})
        return f"<{len(self.crops):,} crops in {class_count} classes>"

    @property
    def has_masks(self) -> bool:
        return all(record.labels.array is not None for record in self.dataset.records)

    @property
    def padded_shape(self) -> tuple[int, int]:
        height, width = np.max([crop.plane.shape for crop in self.crops], axis=0).tolist()
        return height, width

    def stack_pixels(self) -> Array:
        """Return a (crop, y, x) or, for RGB, a (crop, y, x, 3) array for display."""
        shape = self.padded_shape
        if len(self.crops) * shape[0] * shape[1] > _MAX_PADDED_PIXELS:
            raise CellClassError(
                f"{len(self.crops):,} crops of up to {shape[0]} × {shape[1]} pixels are too many "
                "to display. Open a subset, or use the command, which has no such limit."
            )
        pixels = [crop.plane.loaded for crop in self.crops]
        if all(crop.plane.channels == RGB for crop in self.crops):
            return np.stack([pad_to_shape(rgb.transpose(1, 2, 0), shape) for rgb in pixels])
        return np.stack([pad_to_shape(channels.max(axis=0), shape) for channels in pixels])

    def stack_masks(self) -> Array:
        """Return the reference masks as a (crop, y, x) array of 0 and 1."""
        shape = self.padded_shape
        masks = (record.labels.array > 0 for record in self.dataset.records)
        return np.stack([pad_to_shape(mask.view(np.uint8), shape) for mask in masks])

    def with_labels(self, labels: Array | None) -> Dataset:
        """Return the data set with (crop, y, x) `labels` as its masks, or with None unsegmented."""
        records = []
        for index, (record, crop) in enumerate(zip(self.dataset.records, self.crops, strict=True)):
            mask = None if labels is None else labels[index][*map(slice, crop.plane.shape)]
            # Labels of the reference masks mean nothing in other masks.
            annotations = tuple(item._replace(label=None) for item in record.annotations)
            record = replace(record.drop_labels(), annotations=annotations)
            records.append(record.with_labels(array=mask))
        return replace(self.dataset, records=tuple(records))


def _load_crop(record: ImageRecord, recipe: Recipe) -> tuple[ImageRecord, Crop]:
    image = record.read_input()
    plane = image.stack.planes[0]
    if len(image.stack.planes) > 1:
        raise CellClassError(f"it has {len(image.stack.planes)} planes, but a crop has one.")
    if max(plane.shape) > 2 * MAX_CROP_SIZE:
        raise CellClassError(
            f"it is {max(plane.shape):,} pixels across, which is a field and not a single cell."
        )
    if is_colour_recipe(recipe) and (len(plane.channels) < 3 or ChannelSelector(plane).is_grey):
        raise CellClassError(f"it is grey, but the recipe {recipe.name} needs a colour image.")
    mask = None if image.mask is None else normalize_mask(image.mask, crop=True)
    if mask is not None and mask.shape != plane.shape:
        raise CellClassError(f"its shape is {plane.shape}, but its mask's is {mask.shape}.")
    class_name = find_majority_class(annotation.name for annotation in record.annotations)
    crop = Crop(plane, record.name, class_name, record.specimen, record.options.positive)
    return record.with_source(pixels=image.stack).with_labels(array=mask), crop

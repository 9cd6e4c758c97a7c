"""Finds the cells whose class depends on an image's deviation from the training range."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.classification.classifier import CalibratedClassifier
from napari_cellclass.classification.importance import compute_importances
from napari_cellclass.features import neighbourhood
from napari_cellclass.features.families import USER_COLUMN_PREFIX, Columns
from napari_cellclass.models.header import ModelHeader
from napari_cellclass.pipeline.acquisition_statistics import AcquisitionStatistics, Exposure
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.pipeline.preprocessing import is_colour_recipe

# The features that follow a channel's exposure. An offset moves only the levels.
_EXPOSURE_FEATURE = re.compile(
    r"(?:(?P<level>intensity_(?:mean|min|max|median)|cytoplasm_(?:inner_|outer_)?mean|cell_mean)"
    r"|intensity_(?:std|integrated)|cytoplasm_std|(?P<log>cytoplasm_log_(?:mean|std)))"
    r"(?:_(?P<channel>.+))?",
    re.S,
)
_MEAN_FEATURE = re.compile(
    "intensity_(mean|median|integrated)|cytoplasm_(log_)?(mean|ratio)|cell_mean"
)
_BRIGHTFIELD_FAMILIES = {"intensity", "cytoplasm", "histology", "stains", "spectral"}
_SCALE_FREE_FAMILIES = {"pattern", "compartments", "intensity"}
_MIN_IMPORTANCE = 0.05  # of the features that a deviation affects, for a model to depend on it


@dataclass(frozen=True)
class RangeCheck:
    header: ModelHeader
    classifier: CalibratedClassifier

    def find_affected_cells(self, measurement: Measurement, predicted: Array) -> tuple[Array, Mask]:
        """Return each cell's reason or "", and a mask of the cells whose class it would change.

        `predicted` has each cell's class index.
        """
        reasons = np.full(len(measurement), "", object)
        is_changed = np.zeros(len(measurement), bool)
        by_plane = measurement.acquisition_statistics
        for statistics in dict.fromkeys(by_plane.values()) if self.header.conditions else ():
            planes = [index for index, value in by_plane.items() if value == statistics]
            rows = np.flatnonzero(np.isin(measurement.columns["plane"], planes))
            if exposures := self._find_exposures(statistics):
                corrected = self._undo_exposures(measurement.features.select_rows(rows), exposures)
                classes = self.classifier.predict(corrected).probabilities.argmax(axis=1)
                is_changed[rows] = classes != predicted[rows]
                name = max(
                    exposures, key=lambda name: self._sum_importance(self._list_columns(name))
                )
                reasons[rows[is_changed[rows]]] = exposures[name].reason
            if reason := self._describe_image(statistics):
                reasons[rows] = reason
        return reasons, is_changed

    def _describe_image(self, actual: AcquisitionStatistics) -> str:
        """Return a deviation that affects all cells, and on which the model depends, or ""."""
        header = self.header
        conditions, recipe, spec = header.conditions, header.recipe, header.input_spec
        assert conditions is not None
        families = set(recipe.features)
        if is_colour_recipe(recipe):
            is_used = spec.lamp is None and families & _BRIGHTFIELD_FAMILIES
            if is_used and (reason := conditions.describe_illumination(actual)):
                return reason
        elif indices := [
            index for index, name in enumerate(spec.channels) if self._list_columns(name)
        ]:
            reason = conditions.describe_exposure(actual, indices)
            if reason and self._sum_importance(self._list_columns(None)) >= _MIN_IMPORTANCE:
                return reason
        detail_columns = [
            name
            for name in self.header.columns
            if not _MEAN_FEATURE.match(name) and not name.startswith(USER_COLUMN_PREFIX)
        ]
        reason = conditions.describe_size(actual) if families - _SCALE_FREE_FAMILIES else ""
        if recipe.answer != "ana":  # that assay compares a well's focus with its control
            reason = reason or conditions.describe_blur(actual)
        return reason if reason and self._sum_importance(detail_columns) >= _MIN_IMPORTANCE else ""

    def _find_exposures(self, actual: AcquisitionStatistics) -> dict[str, Exposure]:
        conditions = self.header.conditions
        if conditions is None or is_colour_recipe(self.header.recipe):
            return {}
        return {
            name: exposure
            for index, name in enumerate(self.header.input_spec.channels)
            if (exposure := conditions.find_exposure(actual, index, name))
            and self._list_columns(name)
        }

    def _undo_exposures(self, features: Columns, exposures: Mapping[str, Exposure]) -> Columns:
        values = features.values.astype(float)
        for index, name in enumerate(features.names):
            match = _match_exposure_feature(name)
            if match and (exposure := exposures.get(self._get_channel(match))):
                if match["log"]:
                    values[:, index] -= np.log(exposure.gain)
                else:
                    values[:, index] -= exposure.offset if match["level"] else 0
                    values[:, index] /= exposure.gain
        return Columns(features.names, values)

    def _list_columns(self, channel: str | None) -> list[str]:
        """Return the model's columns that follow the exposure of `channel`, or of any for None."""
        return [name for name, other in self._column_channels.items() if channel in (None, other)]

    @cached_property
    def _column_channels(self) -> dict[str, str]:
        matches = {name: _match_exposure_feature(name) for name in self.header.columns}
        return {name: self._get_channel(match) for name, match in matches.items() if match}

    @cached_property
    def _importances(self) -> Array:  # slow, and needed only for an image that is out of range
        return compute_importances(self.classifier)

    def _get_channel(self, match: re.Match[str]) -> str:
        return match["channel"] or self.header.input_spec.channels[0]

    def _sum_importance(self, names: list[str]) -> float:
        return float(self._importances[np.isin(self.header.columns, names)].sum())


def _match_exposure_feature(name: str) -> re.Match[str] | None:
    return _EXPOSURE_FEATURE.fullmatch(name.removeprefix(neighbourhood.PREFIX))

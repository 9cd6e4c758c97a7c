"""Staining level of a HEp-2 well, which is classified before any pattern."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from napari_cellclass._utils.records import Record
from napari_cellclass.errors import CellClassError

# As multiples of a negative control's brightness above its background.
MAX_NEGATIVE_RATIO = 1.8
MIN_STAINED_RATIO = 2.5
MIN_NEGATIVE_RATIO = 1 / 3
_GRADE_RATIOS = (5, 10, 20)  # from which a well is 2+, 3+ and 4+
# Without a control: stain must stand this many times the noise above the background.
MIN_SIGNAL_TO_NOISE = 12.0
MIN_VISIBLE_CELLS = 5  # segmentation can yield a few false positives
_MAX_AUTOFLUORESCENCE = 2.0  # times the background, at any exposure
_PEAK_PER_LEVEL = 3.0  # assumed peak-to-level ratio of a negative without segmented cells
_MAX_OBSCURED_FRACTION = 0.25  # of a negative well's cells
_MIN_FULL_EXPOSURE = 0.9  # background relative to the control's; wells of one run vary this much
# Sharpness relative to the control's. Defocus hides weak dots, so the second limit applies to a
# well that exceeds the control by `_ELEVATED_RATIO`.
_MIN_SHARPNESS, _MIN_ELEVATED_SHARPNESS = 0.5, 0.7
_ELEVATED_RATIO = 1.25
_MAX_DEFOCUSED_SHARPNESS = 0.3  # absolute; evenly stained nuclei have less detail than a control
_MIN_DIAMETER_RATIO = 0.4  # to the control's nuclei; dense precipitate is segmented as tiny ones
_ASSUMED_SHARPNESS = 0.6  # of a cut-off that was stored without one
_INTENSITY_FIELDS = ("background", "level", "peak", "noise", "top", "nuclear", "cytoplasmic")

StainingLevel = Literal[
    "empty",
    "specks",
    "obscured",
    "dark",
    "defocused",
    "negative",
    "sparse",
    "borderline",
    "bright background",
    "faint",
    "stained",
]


class Staining(Record):
    """Raw intensities in and around a field's cells, as fractions of full scale."""

    background: float  # the 5th percentile of the analysed area
    level: float  # the 95th percentile in and around a typical cell
    peak: float  # for dots: a typical cell's brightest pixel
    cells: int  # those that no artefact touches
    noise: float
    units: str  # raw brightness compares only between fields whose pixels are stored alike
    shows_cells: bool = True
    # The defaults of these fields are for results that were stored without them.
    top: float = 0.0  # the level that a few nuclei reach, for patterns of one phase of the cycle
    nuclear: float = 0.0
    cytoplasmic: float = 0.0
    sharpness: float | None = None
    diameter: float | None = None  # of the median nucleus, in pixels
    artefacts: tuple[str, ...] = ()  # the kinds that were left out
    obscured: int = 0  # the number of cells that they touch

    def convert_units(self, units: str) -> Self | None:
        """Return the staining in `units`, or None if those are of another dtype."""
        (dtype, _, gain), (new_dtype, _, new_gain) = (
            text.partition(" × ") for text in (self.units, units)
        )
        if dtype != new_dtype:
            return None
        factor = 1.0 if gain == new_gain else float(new_gain) / float(gain)
        values = {name: getattr(self, name) * factor for name in _INTENSITY_FIELDS}
        return self.model_copy(update={**values, "units": units})


class CutOff(Record):
    """Intensity statistics of a lab's negative wells, and the `source` they came from."""

    background: float
    level: float  # above the background, as is the peak
    peak: float
    units: str
    source: str
    sharpness: float | None = Field(None, exclude_if=lambda value: value is None)
    diameter: float | None = Field(None, exclude_if=lambda value: value is None)

    @classmethod
    def from_negatives(cls, negatives: Sequence[Staining], source: str) -> Self:
        """Estimate the cut-off from the fields in `negatives` that show cells."""
        if not (negatives := [field for field in negatives if field.shows_cells]):
            raise CellClassError(
                f"No cells can be seen in {source}, so it cannot set the cut-off. Check the "
                "lamp, the focus and the channel, or use another negative well."
            )
        negatives = [field.convert_units(negatives[0].units) or field for field in negatives]
        level = np.median([max(field.level - field.background, field.noise) for field in negatives])
        sharpnesses = [field.sharpness for field in negatives if field.sharpness]
        diameters = [field.diameter for field in negatives if field.diameter]
        return cls(
            background=np.median([field.background for field in negatives]),
            level=level,
            peak=max(np.median([field.peak - field.background for field in negatives]), level),
            units=negatives[0].units,
            source=source,
            sharpness=np.median(sharpnesses) if sharpnesses else None,
            diameter=np.median(diameters) if diameters else None,
        )

    def compute_ratio(self, field: Staining, background: float) -> float:
        return max((field.level - background) / self.level, (field.peak - background) / self.peak)

    def estimate_exposure(self, field: Staining) -> float:
        """Return the exposure of `field` relative to the control's, from their backgrounds."""
        return field.background / max(self.background, field.noise)

    def is_exceeded_by(self, field: Staining) -> bool:
        """Return whether `field` is clearly stained, allowing for a longer exposure."""
        limit = max(MIN_STAINED_RATIO, MAX_NEGATIVE_RATIO * self.estimate_exposure(field))
        return self.compute_ratio(field, field.background) >= limit

    def has_tiny_cells(self, field: Staining) -> bool:
        return (field.diameter or np.inf) < _MIN_DIAMETER_RATIO * (self.diameter or 0)

    def is_defocused(self, field: Staining) -> bool:
        """Return whether `field` has so much less fine detail than the control as to hide dots."""
        is_elevated = self.compute_ratio(field, field.background) > _ELEVATED_RATIO
        limit = _MIN_ELEVATED_SHARPNESS if is_elevated else _MIN_SHARPNESS
        reference = self.sharpness or _ASSUMED_SHARPNESS
        return field.sharpness is not None and field.sharpness < limit * reference

    def is_underexposed(self, field: Staining) -> bool:
        """Return whether `field` is too dark to judge, or not negative at full exposure."""
        ratio = self.compute_ratio(field, field.background)
        if ratio < MIN_NEGATIVE_RATIO or field.background + field.noise < self.background / 2:
            return True
        # A background that is clipped to black does not show the exposure.
        exposure = self.estimate_exposure(field) if self.background > field.noise else 1
        return exposure < _MIN_FULL_EXPOSURE and ratio > MAX_NEGATIVE_RATIO * exposure


def classify_staining(fields: Sequence[Staining], cut_off: CutOff | None) -> StainingLevel:
    """Classify a well by the brightest of its `fields`: one stained field is sufficient."""
    obscured_count = sum(field.obscured for field in fields)
    comparable = _convert_fields(fields, cut_off)
    fields = [field for field in comparable or fields if field.shows_cells or not field.artefacts]
    is_stained = cut_off.is_exceeded_by if cut_off and comparable else _is_above_noise
    if stained_fields := list(filter(is_stained, fields)):
        is_specks = cut_off is not None and all(map(cut_off.has_tiny_cells, stained_fields))
        return "specks" if is_specks else "stained"
    if not (fields := [field for field in fields if field.shows_cells]):
        return "obscured" if obscured_count >= MIN_VISIBLE_CELLS else "empty"
    if cut_off is None or not comparable:
        return "faint"
    cell_count = obscured_count + sum(field.cells for field in fields)
    if obscured_count > _MAX_OBSCURED_FRACTION * cell_count:
        return "obscured"
    return _classify_weak_staining(fields, cut_off)


def compute_control_ratio(fields: Sequence[Staining], cut_off: CutOff | None) -> float | None:
    """Return the brightest of `fields` as a multiple of the negative control, or None."""
    if cut_off is None or not (fields := _convert_fields(fields, cut_off)):
        return None
    fields = [field for field in fields if field.shows_cells] or fields
    return max(cut_off.compute_ratio(field, field.background) for field in fields)


def compute_grade(fields: Sequence[Staining], cut_off: CutOff | None) -> str:
    """Return a stained well's intensity from 1+ to 4+, or "" without a comparable `cut_off`."""
    if (control_ratio := compute_control_ratio(fields, cut_off)) is None:
        return ""
    return f"{1 + sum(control_ratio >= ratio for ratio in _GRADE_RATIOS)}+"


def is_well_defocused(fields: Sequence[Staining], cut_off: CutOff | None) -> bool:
    """Return whether a stained well has far less fine detail than the control."""
    sharpnesses = [field.sharpness for field in fields if field.sharpness is not None]
    reference = (cut_off and cut_off.sharpness) or _ASSUMED_SHARPNESS
    limit = min(_MAX_DEFOCUSED_SHARPNESS, _MIN_SHARPNESS * reference)
    return bool(sharpnesses) and max(sharpnesses) < limit


def is_stained_control(field: Staining, training_cut_off: CutOff | None) -> bool:
    """Return whether the control `field` is stained, at any exposure relative to training."""
    if training_cut_off and (converted := field.convert_units(training_cut_off.units)):
        return training_cut_off.is_exceeded_by(converted)
    signal = _compute_signal(field)
    return _is_above_noise(field) and signal > _MAX_AUTOFLUORESCENCE * field.background


def _convert_fields(fields: Sequence[Staining], cut_off: CutOff | None) -> list[Staining]:
    """Return `fields` in the units of `cut_off`, or an empty list if any is not comparable."""
    converted = [field.convert_units(cut_off.units) for field in fields] if cut_off else []
    return [] if None in converted else list(filter(None, converted))


def _classify_weak_staining(fields: Sequence[Staining], cut_off: CutOff) -> StainingLevel:
    # A longer exposure raises the background, as do stray light and stain that covers a field.
    ratio = max(cut_off.compute_ratio(field, field.background) for field in fields)
    if MAX_NEGATIVE_RATIO < ratio < MIN_STAINED_RATIO:
        return "borderline"
    if (
        max(ratio, *(cut_off.compute_ratio(field, cut_off.background) for field in fields))
        >= MIN_STAINED_RATIO
    ):
        return "bright background"
    if not (exposed := [field for field in fields if not cut_off.is_underexposed(field)]):
        return "dark"
    if all(map(cut_off.is_defocused, exposed)):
        return "defocused"
    top = max(field.top - field.background for field in fields)
    return "sparse" if top > MIN_STAINED_RATIO * cut_off.level else "negative"


def _compute_signal(field: Staining) -> float:
    return max(field.level - field.background, (field.peak - field.background) / _PEAK_PER_LEVEL)


def _is_above_noise(field: Staining) -> bool:
    return _compute_signal(field) >= MIN_SIGNAL_TO_NOISE * field.noise

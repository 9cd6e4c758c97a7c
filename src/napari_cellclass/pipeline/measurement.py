"""Feature measurement for the segmented cells of a field, a tile or a batch of crops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Float64, Mask
from napari_cellclass._utils.progress import Progress, ignore_progress, iter_batches
from napari_cellclass.errors import CellClassError
from napari_cellclass.features import intensity, neighbourhood
from napari_cellclass.features.cells import TOP, Cells
from napari_cellclass.features.families import USER_COLUMN_PREFIX, Columns, measure_cells
from napari_cellclass.features.intensity import compute_intensity_statistics
from napari_cellclass.features.titles import is_main_feature
from napari_cellclass.image.masks import load_integer_labels
from napari_cellclass.image.regions import Region, get_region_names
from napari_cellclass.pipeline.acquisition_statistics import (
    MAX_AFFECTED_FRACTION,
    AcquisitionStatistics,
)
from napari_cellclass.pipeline.inputs import PreparedPlane
from napari_cellclass.pipeline.preprocessing import compute_neighbour_radius
from napari_cellclass.pipeline.user_columns import extract_user_features, to_display_names
from napari_cellclass.recipes import Recipe

BOX_COLUMNS = ["top", "left", "bottom", "right"]
# Used for rendering and voting, and omitted from exported tables.
INTERNAL_COLUMNS = ["is_flat", *BOX_COLUMNS, "brightness", "peak", "breach", "cut_in_z", "profile"]
INTERNAL_COLUMNS += ["is_extranuclear"]
# Mean brightness, as a fraction of full scale, above which a HEp-2 specimen counts as positive.
POSITIVE_BRIGHTNESS = 0.2
_CELLS_PER_BATCH = 4096  # between two progress reports
_NO_COLUMNS = Columns((), np.empty((0, 0)))


@dataclass(frozen=True, eq=False)
class Measurement:
    """Measured cells. Row i of `cells` and of `features` is the same cell.

    `cells` has label, plane, y, x (the centroid, in pixels), on_border, the box, the unit of length
    and the user columns; measured for a model, also is_flat, brightness and peak. A 3-D cell
    has z and cut_in_z too, and its plane and box are those of its largest section.
    """

    cells: pd.DataFrame
    features: Columns
    warnings: tuple[str, ...] = ()
    acquisition_statistics: Mapping[int, AcquisitionStatistics] = field(
        default_factory=dict
    )  # by plane; not for crops
    # If `features` is in a model's units: the features that have a unit, in the image's units.
    native_features: Columns = _NO_COLUMNS
    channels: tuple[str, ...] = ()  # as the features' names have them

    def __len__(self) -> int:
        return len(self.cells)

    def select_rows(self, rows: Array) -> Self:
        """Return the cells at `rows`, an index array or a boolean mask."""
        return replace(
            self,
            cells=self.cells.iloc[rows].reset_index(drop=True),
            features=self.features.select_rows(rows),
            native_features=self.native_features.select_rows(rows)
            if self.native_features.names
            else self.native_features,
        )

    @cached_property
    def columns(self) -> dict[str, Array]:
        """`cells` as NumPy arrays, which are much faster to slice."""
        return {name: column.to_numpy() for name, column in self.cells.items()}

    def to_table(self) -> pd.DataFrame:
        """Return the columns of `cells`, then the built-in features, then the user columns."""
        builtin_features = self.features.filter_columns(
            lambda name: not name.startswith(USER_COLUMN_PREFIX)
        )
        if not builtin_features.names:
            return self.cells
        features = pd.DataFrame(builtin_features.values, columns=list(builtin_features.names))
        names = self.cells.columns.tolist()
        user_names = [name for name in names if name.startswith(USER_COLUMN_PREFIX)]
        metadata_names = [name for name in names if name not in ("unit", *user_names)]
        parts = [self.cells[[*metadata_names, "unit"]], features]
        return pd.concat([*parts, self.cells[user_names]] if user_names else parts, axis=1)

    def to_user_table(self) -> pd.DataFrame:
        return format_user_table(self.to_table())

    def get_reported_features(
        self, predicate: Callable[[str], object] = is_main_feature
    ) -> Columns:
        """Return the model features that match `predicate`, in the image's units."""
        native_features = self.native_features.filter_columns(predicate)
        native_names = set(self.native_features.names)
        unitless_features = self.features.filter_columns(
            lambda name: name not in native_names and predicate(name)
        )
        return native_features.with_columns(
            dict(zip(unitless_features.names, unitless_features.values.T, strict=True))
        )

    def with_classes(self, cells: pd.DataFrame, *, all_features: bool = False) -> Self:
        """Replace the table with the classified `cells`, and drop unreported features."""
        features = self.get_reported_features(bool if all_features else is_main_feature)
        warnings = (*self.warnings, *format_out_of_range_warnings(cells))
        return replace(
            self, cells=cells, features=features, native_features=_NO_COLUMNS, warnings=warnings
        )

    def with_cells(self, cells: pd.DataFrame) -> Self:
        return replace(self, cells=cells)

    def filter_by_regions(self, regions: Sequence[Region]) -> Self:
        """Return the cells inside `regions` with a `region` column, or all if it is empty."""
        cells = self.cells.drop(columns="region", errors="ignore")
        if not regions:
            return replace(self, cells=cells)
        names = get_region_names(
            regions, self.columns["y"], self.columns["x"], self.columns["plane"]
        )
        cells.insert(cells.columns.get_loc("on_border") + 1, "region", names)
        return replace(self, cells=cells).select_rows(names != "")

    def sort_by_label(self) -> Self:
        """Sort the cells of one plane by label."""
        return self.select_rows(self.cells["label"].to_numpy().argsort())

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        """Wrap the result of `to_table`, in which features are ordinary columns."""
        return cls(table, Columns((), np.empty((len(table), 0))))

    @classmethod
    def from_measurements(cls, measurements: Sequence[Self]) -> Self:
        if len(measurements) == 1:
            return measurements[0]
        return cls(
            pd.concat([measurement.cells for measurement in measurements], ignore_index=True),
            Columns.concatenate_rows([measurement.features for measurement in measurements]),
            tuple(
                dict.fromkeys(
                    warning for measurement in measurements for warning in measurement.warnings
                )
            ),
            {
                plane: value
                for measurement in measurements
                for plane, value in measurement.acquisition_statistics.items()
            },
            Columns.concatenate_rows([measurement.native_features for measurement in measurements]),
            measurements[0].channels,
        )


def format_user_table(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the internal columns, and restore the names and integer dtypes of user columns."""
    if "cut_in_z" in table:
        table = table.assign(on_border=table["on_border"] | table["cut_in_z"])
    names = table.columns.tolist()  # much faster than the methods of an index of Arrow strings
    table = table.iloc[:, [name not in INTERNAL_COLUMNS for name in names]]
    user_columns = {
        name: table[name].convert_dtypes() for name in names if name.startswith(USER_COLUMN_PREFIX)
    }
    return (
        table.assign(**user_columns).set_axis(to_display_names(list(table)), axis=1)
        if user_columns
        else table
    )


def format_out_of_range_warnings(cells: pd.DataFrame) -> list[str]:
    """Return a warning if many `cells` are affected by a deviation from the training range."""
    reasons = cells["breach"][cells["breach"] != ""]
    if len(reasons) <= MAX_AFFECTED_FRACTION * len(cells):
        return []
    return [f"An image is unlike the training images: {reason}." for reason in reasons.unique()]


def extract_field_cells(
    source: PreparedPlane, pixels: Array, labels: Array, recipe: Recipe
) -> Cells:
    """Extract the cells of a field or tile, or a volume's sections, from raw `pixels`."""
    if not recipe.has_features:
        return Cells.from_labels(labels)
    preprocessing = source.preprocessing
    cells = Cells.from_field(
        preprocessing.extract_measured_channels(pixels), labels, preprocessing.spec.channels
    )
    if preprocessing.stains is not None:
        unmixing = preprocessing.stains.compute_unmixing(np.array(preprocessing.gains))
        cells = replace(cells, unmixing=unmixing)
    if source.cell_mask is not None:
        cells = cells.with_cell_labels([load_integer_labels(source.cell_mask)])
    return _attach_units(cells, [source] * len(source.plane_indices), recipe)


def extract_crop_cells(
    sources: Sequence[PreparedPlane], labels: Sequence[Array], recipe: Recipe
) -> Cells:
    """Extract one cell from each crop in `sources`."""
    channels, *other_channels = {source.preprocessing.spec.channels for source in sources}
    if other_channels:
        raise CellClassError(
            "Crops with different channels cannot be measured together. Select one channel, "
            "or measure them separately."
        )
    pixels = [
        source.preprocessing.extract_measured_channels(source.plane.loaded) for source in sources
    ]
    cells = Cells.from_crops(pixels, [plane > 0 for plane in labels], channels)
    if sources[0].cell_mask is not None:
        cells = cells.with_cell_labels(
            [load_integer_labels(source.cell_mask) for source in sources]
        )
    ids = np.array([plane.max() for plane in labels], np.int64)
    return _attach_units(replace(cells, ids=ids), sources, recipe)


def compute_measurement(
    cells: Cells,
    sources: Sequence[PreparedPlane],
    recipe: Recipe,
    progress: Progress = ignore_progress,
    is_selected: Mask | None = None,
) -> Measurement:
    """Measure `cells`, which were extracted from `sources`.

    With `is_selected`, the other cells get no row, and only serve as neighbours.
    """
    preprocessing = sources[0].preprocessing
    if is_selected is None:
        is_selected = np.ones(len(cells), bool)
    if radius := compute_neighbour_radius(preprocessing, recipe):
        features = _measure_with_neighbours(
            cells, is_selected, sources[0], recipe, radius, progress
        )
        cells = cells.select_rows(is_selected)
    else:
        cells = cells.select_rows(is_selected)
        features = _measure_in_batches(cells, sources[0], recipe, progress)
    frames = [source.frame for source in sources]
    table = {
        "label": cells.ids,
        "plane": _broadcast_to_cells(cells, [source.plane_index for source in sources]),
        **({} if sources[0].frame is None else {"frame": _broadcast_to_cells(cells, frames)}),
        **dict(zip("yx", cells.positions.T, strict=True)),
        "on_border": cells.on_border,
        **dict(zip(BOX_COLUMNS, (cells.cell_layout[:, TOP:] + cells.origin * 2).T, strict=True)),
    }
    native_features = _NO_COLUMNS
    if recipe.has_features:
        table["unit"] = _broadcast_to_cells(
            cells, [source.preprocessing.length_unit for source in sources]
        )
    if recipe.has_features and not preprocessing.native_units:
        statistics = compute_intensity_statistics(cells)
        native_features = _measure_native_features(cells, sources, recipe, statistics)
        mean, _, minimum, maximum = statistics.T
        table["is_flat"] = (minimum == maximum).all(axis=0)
        table["brightness"], table["peak"] = (
            np.array([mean[0], maximum[0]]) / preprocessing.spec.white
        )
    warnings = dict.fromkeys(
        warning for source in sources for warning in source.preprocessing.warnings
    )
    return Measurement(
        pd.DataFrame(table),
        features,
        tuple(warnings),
        {},
        native_features,
        cells.channels,
    )


def add_user_columns(
    measurement: Measurement, sources: Sequence[PreparedPlane], recipe: Recipe
) -> Measurement:
    """Add the user columns to the cells of a plane or volume, or of one crop per source."""
    if not recipe.has_features or not (
        recipe.columns or any(source.user_columns for source in sources)
    ):
        return measurement
    ids = measurement.cells["label"].to_numpy()
    tables = []
    for source, source_ids in zip(sources, np.split(ids, len(sources)), strict=True):
        frame = (
            source.plane_index // len(source.plane_indices)
            if source.frame is None
            else source.frame
        )
        empty_table = pd.DataFrame(index=range(len(source_ids)))
        tables.append(
            source.user_columns.select_rows(source_ids, source.plane_indices, frame)
            if source.user_columns
            else empty_table
        )
    user_table = pd.concat(tables, ignore_index=True)
    if not len(user_table):  # an image without cells has no table either
        user_table = user_table.reindex(columns=list(dict.fromkeys([*user_table, *recipe.columns])))
    return replace(
        measurement,
        cells=pd.concat([measurement.cells, user_table.add_prefix(USER_COLUMN_PREFIX)], axis=1),
        features=measurement.features.with_columns(
            extract_user_features(user_table, recipe.columns)
        ),
    )


def _measure_in_batches(
    cells: Cells, source: PreparedPlane, recipe: Recipe, progress: Progress
) -> Columns:
    rows = np.arange(len(cells))
    batches = iter_batches(max(len(cells), 1), _CELLS_PER_BATCH, progress)
    is_compact = source.preprocessing.spec.compact
    return Columns.concatenate_rows(
        [
            measure_cells(cells.select_rows(rows[batch]), recipe, is_compact=is_compact)
            for batch in batches
        ]
    )


def _measure_with_neighbours(
    cells: Cells,
    is_selected: Mask,
    source: PreparedPlane,
    recipe: Recipe,
    radius: float,
    progress: Progress,
) -> Columns:
    """Return the features of the selected `cells`, followed by their means over neighbours."""
    # The planes of a volume are z steps apart; those of crops are out of each other's reach.
    plane_distance = (source.z_aspect or 1) if len(source.plane_indices) > 1 else 2 * radius
    positions = np.column_stack([cells.planes * plane_distance, cells.positions])
    is_needed = is_selected
    if not is_selected.all():
        is_needed = neighbourhood.find_neighbours(positions, is_selected, radius)
    features = _measure_in_batches(cells.select_rows(is_needed), source, recipe, progress)
    averaged = features.filter_columns(
        set(neighbourhood.list_averaged_names(features.names)).__contains__
    )
    means = neighbourhood.average_neighbours(averaged.values, positions[is_needed], radius)
    names = (*features.names, *(neighbourhood.PREFIX + name for name in averaged.names))
    return Columns(names, np.hstack([features.values, means])[is_selected[is_needed]])


def _measure_native_features(
    cells: Cells, sources: Sequence[PreparedPlane], recipe: Recipe, statistics: Float64
) -> Columns:
    spacing = _broadcast_to_cells(
        cells, [source.preprocessing.native_spacing for source in sources]
    )
    gain = _broadcast_to_cells(cells, [source.preprocessing.gains for source in sources])
    is_scaled = any(
        channel_gain != 1 for source in sources for channel_gain in source.preprocessing.gains
    )
    families: tuple[str, ...] = ("shape",)
    if is_scaled and "cytoplasm" in recipe.features:
        families += ("cytoplasm",)
    if recipe.answer == "ana" and {"pattern", "compartments"} & {*recipe.features} == {"pattern"}:
        families += ("compartments",)  # an ANA call requires it, even if the model does not
    native_cells = replace(cells, spacing=spacing, gain=gain)
    is_compact = sources[0].preprocessing.spec.compact
    columns = measure_cells(
        native_cells, recipe.model_copy(update={"features": families}), is_compact=is_compact
    )
    if "intensity" in recipe.features:
        family = intensity.FAMILY
        values = family.measure(replace(native_cells, zoom=np.ones(len(cells))), recipe)
    else:
        family = intensity.STATISTICS_FAMILY
        values = intensity.scale_statistics(native_cells, statistics)
    names = (*columns.names, *family.get_column_names(cells.channels))
    return Columns(names, np.hstack([columns.values, values]))


def compute_cell_brightness(cells: Cells, sources: Sequence[PreparedPlane]) -> Float64:
    """Return each cell's mean in the first channel, as a fraction of full scale."""
    means = compute_intensity_statistics(replace(cells, pixels=cells.pixels[:1]))[:, 0, 0]
    return np.asarray(
        means / _broadcast_to_cells(cells, [source.preprocessing.spec.white for source in sources])
    )


def needs_intensity_estimate(sources: Sequence[PreparedPlane], recipe: Recipe) -> bool:
    """Return whether `recipe` requires an intensity category that a source lacks."""
    return "tlbc" in recipe.features and any(source.positive is None for source in sources)


def _attach_units(cells: Cells, sources: Sequence[PreparedPlane], recipe: Recipe) -> Cells:
    preprocessings = [source.preprocessing for source in sources]
    positive = _broadcast_to_cells(
        cells, [np.nan if source.positive is None else source.positive for source in sources]
    )
    if needs_intensity_estimate(sources, recipe):
        # The paper defines the category per specimen, so all cells of a plane share it.
        median_brightness = (
            pd.Series(compute_cell_brightness(cells, sources))
            .groupby(cells.planes)
            .transform("median")
        )
        positive = np.where(np.isnan(positive), median_brightness > POSITIVE_BRIGHTNESS, positive)
    return replace(
        cells,
        zoom=_broadcast_to_cells(cells, [preprocessing.zoom for preprocessing in preprocessings]),
        spacing=_broadcast_to_cells(
            cells, [preprocessing.spacing for preprocessing in preprocessings]
        ),
        gain=_broadcast_to_cells(
            cells,
            [
                preprocessing.gains if preprocessing.native_units else (1.0,)
                for preprocessing in preprocessings
            ],
        ),
        positive=positive == 1,
    )


def _broadcast_to_cells(cells: Cells, per_plane: Sequence[object]) -> Array:
    return np.array(per_plane)[cells.planes]

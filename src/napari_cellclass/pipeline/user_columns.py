"""User-supplied per-cell columns: copied to results, and optionally used as features."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array, Float64
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import USER_COLUMN_PREFIX

KEY_COLUMNS = ("label", "plane", "frame")
COLLISION_SUFFIX = "_original"  # appended to a user column whose name collides with a built-in one


@dataclass(frozen=True)
class UserColumns:
    """One row per `label` and optional `plane` or `frame`, with float, bool or str columns."""

    table: pd.DataFrame = field(compare=False, repr=False)
    digest: str

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self | None:
        """Parse `table`, which needs a `label` column or index. Return None if it has no data."""
        if table.index.name == "label" and "label" not in table:
            table = table.reset_index()
        table = table.rename(columns=str)
        if "label" not in table or not table.columns.is_unique:
            raise CellClassError("Your cell table needs a column 'label' and unique column names.")
        if len(table.columns) == 1 and not len(table):
            return None  # fast path for most interactive updates
        normalized = pd.DataFrame({name: _convert_column(column) for name, column in table.items()})
        if normalized["label"].dtype != float:
            raise CellClassError(
                "The column 'label' of your cell table must hold numeric cell ids."
            )
        normalized = normalized[normalized["label"] > 0].dropna(axis=1, how="all")
        if not (names := [name for name in normalized if name not in KEY_COLUMNS]):
            return None
        normalized = normalized.dropna(how="all", subset=names).reset_index(drop=True)
        hashes = pd.util.hash_pandas_object(normalized).to_numpy()
        return cls(
            normalized,
            hashlib.sha256(repr(list(normalized)).encode() + hashes.tobytes()).hexdigest(),
        )

    @property
    def numeric_names(self) -> list[str]:
        return [
            name
            for name, dtype in self.table.dtypes.items()
            if name not in KEY_COLUMNS and dtype.kind in "fb"
        ]

    def select_rows(self, ids: Array, planes: Sequence[int], frame: int) -> pd.DataFrame:
        """Return one row per cell in `ids` of a plane or volume, with NaN for missing cells."""
        table = self.table
        if "plane" in table:
            table = table[table["plane"].isin(planes)]
        elif "frame" in table:
            table = table[table["frame"] == frame]
        table = table.drop(columns=list(KEY_COLUMNS[1:]), errors="ignore").drop_duplicates()
        if (duplicates := table["label"][table["label"].duplicated()]).size:
            raise CellClassError(
                f"Your table has the label {duplicates.iloc[0]:.0f} twice, with different values. "
                "Keep one, or add a column 'plane' or 'frame'."
            )
        return table.set_index("label").reindex(ids.astype(float)).reset_index(drop=True)


def extract_user_features(
    user_table: pd.DataFrame, required_names: Sequence[str]
) -> dict[str, Float64]:
    """Return the `required_names` columns of `user_table` as features, with NaN if missing."""
    names = {_normalize_column_name(name): name for name in user_table} | {
        name: name for name in user_table
    }
    columns = {}
    for name in required_names:
        spellings = (
            name,
            _normalize_column_name(name),
            _normalize_column_name(name.removesuffix(COLLISION_SUFFIX)),
        )
        if (
            column_name := next(
                (names[spelling] for spelling in spellings if spelling in names), None
            )
        ) is None:
            available = (
                f"they have only {', '.join(user_table)}"
                if len(user_table.columns)
                else "they have none"
            )
            raise CellClassError(
                f"Your own column '{name}' is needed on these cells, but {available}. "
                "Provide labels with that column, or train without it."
            )
        texts = [value for value in user_table[column_name] if isinstance(value, str)]
        if texts:
            invalid_text = next(
                (text for text in texts if not text.replace(".", "").isdecimal()), texts[0]
            )
            raise CellClassError(
                f"Your column '{name}' must hold numbers, not text like '{invalid_text}'."
            )
        values = user_table[column_name].to_numpy(float, na_value=np.nan)
        columns[USER_COLUMN_PREFIX + name] = np.where(np.isfinite(values), values, np.nan)
    return columns


def to_display_names(names: Sequence[str]) -> list[str]:
    """Return `names` without the user column prefix, with a suffix on collisions."""
    used_names = set(names)
    display_names = []
    for name in names:
        if name.startswith(USER_COLUMN_PREFIX):
            name = name.removeprefix(USER_COLUMN_PREFIX)
            while name in used_names:
                name += COLLISION_SUFFIX
            used_names.add(name)
        display_names.append(name)
    return display_names


def _convert_column(column: pd.Series) -> Array:
    column = column.infer_objects()
    if column.dtype == bool:
        return np.asarray(column)
    if pd.api.types.is_numeric_dtype(column):
        return np.asarray(column.to_numpy(float, na_value=np.nan))
    return np.array([None if pd.isna(value) is True else str(value) for value in column], object)


def _normalize_column_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())

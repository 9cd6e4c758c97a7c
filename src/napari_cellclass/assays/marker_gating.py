"""Marker gates: a column for each marker, and their combination as a cell's class."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass._utils.palette import assign_colours
from napari_cellclass.classification.gates import Gate
from napari_cellclass.errors import CellClassError
from napari_cellclass.features.families import Columns
from napari_cellclass.image.channels import find_channel_index
from napari_cellclass.pipeline.measurement import Measurement
from napari_cellclass.recipes import MarkerGate, Recipe

ANY_CELL = "cell"  # the class before gating, if none is trained
MARKER_CLASS = re.compile(r"(?!\d\+$).+[-+]")  # but not a DAB score
POSITIVE_SUFFIX = "_positive"
# With more gates, the combinations are too many to list; those that occur are still reported.
MAX_LISTED_GATES = 6
_NEGATIVE_COLOUR = "#8c8c8c"
_FEATURE_BY_COMPARTMENT = {
    "nucleus": "intensity_mean",
    "cytoplasm": "cytoplasm_mean",
    "cell": "cell_mean",
}


def name_gate(gate: MarkerGate, channels: Sequence[str]) -> MarkerGate:
    """Return `gate` with its channel's name in `channels`, instead of a number."""
    return gate.model_copy(update={"channel": channels[find_channel_index(channels, gate.channel)]})


def get_marker_feature(gate: MarkerGate, channels: Sequence[str], names: Iterable[str]) -> str:
    """Return the one of the feature `names` that `gate` reads, of the measured `channels`."""
    channel = name_gate(gate, channels).channel
    feature = _FEATURE_BY_COMPARTMENT[gate.compartment]
    if len(channels) > 1 or gate.compartment != "nucleus":
        feature += f"_{channel}"
    if feature not in names:
        raise CellClassError(
            f"The gate on {gate.channel} in the {gate.compartment} needs the feature {feature}. "
            "Add the family cytoplasm to the recipe, or gate in the nucleus."
        )
    return feature


def gate_cells(cells: pd.DataFrame, measurement: Measurement, recipe: Recipe) -> pd.DataFrame:
    """Add each marker's column to the classified `cells`, and refine their classes."""
    features: Columns = measurement.get_reported_features()
    columns = {}
    confidence = cells["confidence"].to_numpy()
    for marker in recipe.gates:
        assert marker.threshold is not None  # see `resolve_thresholds`
        feature = get_marker_feature(marker, measurement.channels, features.names)
        gate = Gate(feature, (marker.threshold,))
        columns[marker.channel + POSITIVE_SUFFIX] = gate.compute_levels(features) > 0
        confidence = np.minimum(confidence, gate.compute_confidence(features))
    if not any(name.startswith("p_") for name in cells):  # else it is the classifier's
        cells = cells.assign(confidence=confidence)
    cells = pd.concat([cells, pd.DataFrame(columns, cells.index)], axis=1)
    return cells.assign(**{"class": refine_classes(cells["class"].to_numpy(object), cells, recipe)})


def refine_classes(names: Array, cells: pd.DataFrame, recipe: Recipe) -> Array:
    """Append the markers of `cells` to those of their class `names` that are gated."""
    codes, unique_names = pd.factorize(names)
    signs = cells[[gate.channel + POSITIVE_SUFFIX for gate in recipe.gates]].to_numpy(int)
    rows, indices = np.unique(np.column_stack([codes, signs]), axis=0, return_inverse=True)
    refined = [
        None if code < 0 else _format_class(unique_names[code], row_signs, recipe)
        for code, *row_signs in rows.tolist()
    ]
    return np.array(refined, object)[indices]


def assign_gate_colours(trained: Mapping[str, str], recipe: Recipe) -> dict[str, str]:
    """Return the colour of each class after gating, given those of the `trained` classes."""
    gate_count = len(recipe.gates)
    combinations: list[Sequence[int]] = [[0] * gate_count, *np.eye(gate_count, dtype=int).tolist()]
    if gate_count <= MAX_LISTED_GATES:
        combinations = [signs[::-1] for signs in product((0, 1), repeat=gate_count)]
    bases = dict(trained) or {ANY_CELL: _NEGATIVE_COLOUR}
    known = {_format_class(name, combinations[0], recipe): bases[name] for name in bases}
    names = (_format_class(name, signs, recipe) for name in bases for signs in combinations)
    return assign_colours(dict.fromkeys(names), known)


def remove_markers(name: str, recipe: Recipe) -> str:
    """Return the class `name` before gating."""
    markers = "|".join(re.escape(gate.channel) for gate in recipe.gates)
    return re.sub(f"(?:(?:^| )(?:{markers})[-+])+$", "", name) or ANY_CELL


def _format_class(name: str, signs: Sequence[int], recipe: Recipe) -> str:
    is_gated = recipe.gated_class in (None, name) or name == ANY_CELL
    if not is_gated or remove_markers(name, recipe) != name:
        return name
    markers = (gate.channel + "-+"[sign] for gate, sign in zip(recipe.gates, signs, strict=True))
    return " ".join([name, *markers]).removeprefix(f"{ANY_CELL} " if name == ANY_CELL else "")

"""The DAB score of each cell, by a gate on one compartment's optical density."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from napari_cellclass.assays.class_names import SCORE_CLASSES, TUMOUR, is_tumour, parse_sign
from napari_cellclass.classification.gates import Gate
from napari_cellclass.features.families import Columns
from napari_cellclass.recipes import Recipe

_FEATURE_BY_COMPARTMENT = {
    "nucleus": "dab_density",
    "cytoplasm": "dab_cytoplasm",
    "membrane": "dab_membrane",
}
_DECISIVE_CONFIDENCE = 0.99  # from which a cell keeps its class although it is unfamiliar
_EXTRANUCLEAR_RATIO = 1.3  # of the membrane's density to the nucleus's


def create_dab_gate(recipe: Recipe) -> Gate:
    return Gate(_FEATURE_BY_COMPARTMENT[recipe.compartment], recipe.dab_thresholds)


def map_training_classes(names: Iterable[str]) -> dict[str, str]:
    """Return the class that an `ihc` classifier learns for each annotated class in `names`.

    Scores come from thresholds, so they are learned as tumour. The exception is a reader who
    annotates `positive` and no tumour, and so asks for a learned cut-off.
    """
    names = list(dict.fromkeys(names))
    tumour_name = next(filter(is_tumour, names), None)
    if tumour_name is None and any(parse_sign(name) for name in set(names) - {*SCORE_CLASSES}):
        return {name: name for name in names}
    return {
        name: tumour_name or TUMOUR if is_tumour(name) or parse_sign(name) is not None else name
        for name in names
    }


def score_cells(cells: pd.DataFrame, features: Columns, recipe: Recipe) -> pd.DataFrame:
    """Add `dab_score` to the classified `cells`, and make it the class of each tumour cell.

    An uncertain cell is scored too, as it is without a classifier. A weak classifier would
    otherwise select an arbitrary subset, and so bias the index.
    """
    scores = create_dab_gate(recipe).compute_levels(features)
    codes, names = pd.factorize(cells["class"])
    is_scored = np.array([is_tumour(name) for name in names], bool)[codes]
    is_scored |= (cells["uncertain"] & (cells["confidence"] < _DECISIVE_CONFIDENCE)).to_numpy(bool)
    is_extranuclear = np.zeros(len(cells), bool)
    if recipe.compartment == "nucleus":
        nuclear, membrane = (
            features.get_column(_FEATURE_BY_COMPARTMENT[name]) for name in ("nucleus", "membrane")
        )
        is_extranuclear = membrane > np.maximum(
            _EXTRANUCLEAR_RATIO * nuclear, recipe.dab_thresholds[0]
        )
    classes = pd.Index([*SCORE_CLASSES, *names]).take(
        np.where(is_scored, scores, len(SCORE_CLASSES) + codes)
    )
    return cells.assign(**{"class": classes}, dab_score=scores, is_extranuclear=is_extranuclear)

"""Reading and validation of a model file."""

from dataclasses import fields
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from napari_cellclass._utils.arrays import Array
from napari_cellclass.classification.novelty import NoveltyDetector
from napari_cellclass.classification.scorer import Scorer
from napari_cellclass.classification.specimen_spread import SpecimenDistribution
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import RGB
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS, read_archive
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.models.built_in import BUILT_IN_RECIPES, create_untrained_model
from napari_cellclass.models.header import FORMAT, MIN_POSITIVE_VALUE, HeaderPrefix, ModelHeader
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.preprocessing import is_colour_recipe
from napari_cellclass.recipes import format_validation_error, get_recipe

# The axes of each stored array: d features, k classes; any other size must be consistent.
_AXES = {"centre": "d", "inverse_scale": "d", "clip": "", "bias": "k", "linear": "dk", "gamma": "d"}
_AXES |= {"landmarks": "md", "radial": "mk", "quadratic": "kdq", "prototypes": "pd", "reach": ""}
_AXES |= {"damping": "", "specimen_reach": "", "specimen_angle": "", "spreads": "d"}
# The further arrays of an ANA model.
_DISTRIBUTION_AXES = {
    "whitening": "dd",
    "class_means": "kd",
    "usual_distances": "k",
}
# Bounds on array magnitudes: far above any fitted value, but low enough that no score overflows.
# The arrays with the lower bound are used in float32.
_MAX_MAGNITUDES = dict.fromkeys(_AXES, 1e25) | dict.fromkeys(
    ["clip", "gamma", "landmarks", "prototypes", *_DISTRIBUTION_AXES], 1e7
)


def load(path: PathLike) -> Model:
    """Read a `.cellclass` file. It holds only JSON and arrays, so no code is executed.

    Parameters
    ----------
    path : path
        A file written by `Model.save`, in this version or an earlier one; or a built-in model:
        "ihc" for DAB thresholds, "markers" for marker gates, or "ana-screen" to call ANA wells
        negative or positive from their controls.

    Returns
    -------
    Model
        Ready to `predict`.
    """
    if str(path) in BUILT_IN_RECIPES and not Path(path).is_file():
        return create_untrained_model(get_recipe(BUILT_IN_RECIPES[str(path)]))
    if not Path(path).is_file():
        raise CellClassError(f"There is no model file {path}.")
    try:
        header, arrays = read_archive(path)
        stored_format = HeaderPrefix.model_validate_json(header).format
        if stored_format <= FORMAT:
            return _build_validated_model(ModelHeader.model_validate_json(header), arrays)
    except CORRUPT_ZIP_ERRORS as error:
        cause = (
            format_validation_error(error) if isinstance(error, ValidationError) else f"{error}."
        )
        raise CellClassError(f"{path} is damaged, or is not a cellclass model: {cause}") from error
    raise CellClassError(
        f"{path} has format {stored_format}, from a newer napari-cellclass. Update the plugin."
    )


def _build_validated_model(description: ModelHeader, arrays: dict[str, Array]) -> Model:
    if not arrays and description.input_spec.any_scale:
        return Model(description)
    sizes = {"d": len(description.columns), "k": len(description.classes)}
    if sizes["d"] < 1 or sizes["k"] < 2:
        raise ValueError("a classifier needs columns, and at least 2 classes")
    has_distribution = bool(arrays.keys() & _DISTRIBUTION_AXES)
    for name, axes in (_AXES | _DISTRIBUTION_AXES if has_distribution else _AXES).items():
        array = arrays.get(name)
        if array is None or array.ndim != len(axes) or array.dtype not in (np.float32, np.float64):
            raise ValueError(f"array '{name}' is missing, or is not a {len(axes)}-D float array")
        expected_shape = tuple(
            sizes.setdefault(axis, size) for axis, size in zip(axes, array.shape, strict=True)
        )
        if expected_shape != array.shape:
            raise ValueError(f"array '{name}' has shape {array.shape}, expected {expected_shape}")
        if not (np.abs(array) < _MAX_MAGNITUDES[name]).all():
            raise ValueError(
                f"array '{name}' has NaN or a magnitude of {_MAX_MAGNITUDES[name]:g} or more"
            )
    positive = [arrays[name] for name in ("clip", "reach", "specimen_reach", "specimen_angle")]
    positive += [arrays[name].min() for name in arrays.keys() & {"spreads", "usual_distances"}]
    has_negative = min(arrays["gamma"].min(), arrays["damping"]) < 0
    if not sizes["p"] or has_negative or min(*positive, 1 - arrays["damping"]) < MIN_POSITIVE_VALUE:
        raise ValueError("the fitted parameters are missing or out of range")
    if len({class_info.name for class_info in description.classes}) != sizes["k"]:
        raise ValueError("the class names are not unique")
    channels = description.input_spec.channels
    if len(set(channels)) != len(channels) or (
        is_colour_recipe(description.recipe) and channels != RGB
    ):
        raise ValueError(
            f"channels {channels} are not unique, or are not RGB as the recipe requires"
        )
    bounds = description.conditions
    if bounds and {
        len(values)
        for _, statistics in bounds
        for values in (statistics.background, statistics.bright)
    } != {len(channels)}:
        raise ValueError(
            f"the acquisition statistics do not match the model's {len(channels)} channels"
        )
    scorer = Scorer(**{field.name: arrays[field.name] for field in fields(Scorer)})
    novelty = NoveltyDetector(
        **{field.name: arrays[field.name] for field in fields(NoveltyDetector)}
    )
    distribution = (
        SpecimenDistribution(**{name: arrays[name] for name in _DISTRIBUTION_AXES})
        if has_distribution
        else None
    )
    return Model(description, scorer, novelty, distribution)

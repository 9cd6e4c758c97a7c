"""State transitions for a study's classes and model. Each function returns a new state."""

import unicodedata
from collections.abc import Iterable, Mapping

from napari_cellclass._utils.palette import assign_colours, find_unused_colour
from napari_cellclass.assays.class_names import (
    CLASS_PRESETS,
    NON_VOTING_CLASSES,
    REVIEW,
    SCORE_COLOURS,
)
from napari_cellclass.assays.marker_gating import MARKER_CLASS
from napari_cellclass.classification.training_set import MAX_CLASSES
from napari_cellclass.datasets.spellings import normalize_spelling
from napari_cellclass.errors import CellClassError
from napari_cellclass.models.model import Model
from napari_cellclass.study.state import StudyState, TrainedModel

_KEY_COUNT = 9  # classes that the number keys select


def resolve_class(
    state: StudyState, name: str, *, is_image_level: bool = False
) -> tuple[StudyState, str]:
    """Return a state that contains the class `name`, and the existing spelling of that name."""
    name = unicodedata.normalize("NFC", " ".join(str(name).split()))
    assay = state.assay
    if assay.is_control(name):
        if is_image_level:
            return state, name
        raise CellClassError(
            "'negative' is a call for a well, not a cell class. Apply it to the whole image."
        )
    if matches := [
        existing_name
        for existing_name in state.classes
        if assay.normalize_class_name(existing_name) == assay.normalize_class_name(name)
        or normalize_spelling(existing_name) == normalize_spelling(name)
    ]:
        return state, name if name in matches else matches[0]
    if not name or (name.casefold() == REVIEW and assay.control):
        raise CellClassError(
            f"Invalid class name '{name}'. A class needs a name other than '{REVIEW}', "
            "which is a call."
        )
    if len(state.classes) >= MAX_CLASSES:
        raise CellClassError(
            f"Cannot add class '{name}': a study can have at most {MAX_CLASSES} classes."
        )
    return _set_classes(
        state, {**state.classes, name: find_unused_colour(state.classes.values())}
    ), name


def add_classes(state: StudyState, names: Iterable[str]) -> StudyState:
    for name in names:
        state, _ = resolve_class(state, name)
    return state


def add_pattern_classes(state: StudyState) -> StudyState:
    """Add the common ANA patterns in one order, so that each has the same key on every plate.

    A pattern is left out if it would take the key of a class that is in no preset.
    """
    existing = {state.assay.normalize_class_name(name): name for name in state.classes}
    presets = [*CLASS_PRESETS["ANA patterns"], *CLASS_PRESETS["ANA cytoplasmic patterns"]]
    presets.sort(key=NON_VOTING_CLASSES.__contains__)  # the worklist has no use for their keys
    names = [existing.get(state.assay.normalize_class_name(name), name) for name in presets]
    custom_names = [name for name in state.classes if name not in names]
    names += custom_names
    while set(names[_KEY_COUNT:]) & set(custom_names) and (
        added := [name for name in names if name not in state.classes]
    ):
        names.remove(added[-1])
    state = state.update(imported_classes=state.imported_classes | {*names} - {*state.classes})
    return _set_classes(state, assign_colours(names, state.classes))


def rename_class(state: StudyState, old_name: str, new_name: str | None) -> StudyState:
    """Rename `old_name` to `new_name`, merging if that class exists. None deletes the class."""
    if old_name not in state.classes:
        raise CellClassError(f"There is no class '{old_name}'.")
    if state.loaded_model is not None and old_name in state.loaded_model.classes:
        raise CellClassError(
            f"'{old_name}' is a class of the loaded model. Train a new model first."
        )
    other_classes = {name: colour for name, colour in state.classes.items() if name != old_name}
    classes = other_classes
    if new_name is not None:
        _, new_name = resolve_class(state.update(classes=other_classes), new_name)
        if new_name not in other_classes:
            classes = {
                new_name if name == old_name else name: colour
                for name, colour in state.classes.items()
            }
    images = []
    for image in state.annotated_images:
        renamed = (
            annotation._replace(name=new_name or "") if annotation.name == old_name else annotation
            for annotation in image.record.annotations
        )
        images.append(
            image.with_record_fields(
                annotations=tuple(annotation for annotation in renamed if annotation.name)
            )
        )
    return _set_classes(
        state.with_images(*images).update(selected_class=new_name, trained_model=None), classes
    )


def restore_classes(state: StudyState, classes: Mapping[str, str]) -> StudyState:
    """Set `classes`, retaining any class that an annotation or the loaded model references."""
    required_names = state.annotated_classes - classes.keys()
    required_classes = {
        name: colour for name, colour in state.classes.items() if name in required_names
    }
    state = _set_classes(state, {**classes, **required_classes})
    if state.loaded_model is not None:
        return _apply_model_colours(state, state.loaded_model)
    is_usable = state.trained_model is None or set(state.trained_model.model.classes) <= set(
        state.classes
    )
    return state if is_usable else state.update(trained_model=None)


def set_loaded_model(state: StudyState, model: Model) -> StudyState:
    state = remove_imported_classes(state, retained_names=model.classes)
    state = state.update(
        recipe=model.recipe,
        pending_settings={},
        # A threshold model has learned nothing, so annotations may train a classifier for it.
        loaded_model=model if model.has_classifier else None,
        trained_model=None if model.has_classifier else TrainedModel(model, (), True),
        imported_classes=state.imported_classes | set(model.classes),
        selected_class=state.selected_class or next(iter(model.classes), None),
    )
    return _apply_model_colours(state, model) if model.classes else state


def add_score_classes(state: StudyState) -> StudyState:
    """Add the classes that an `ihc` recipe's thresholds assign, or remove those it had assigned."""
    if state.recipe.answer != "ihc":
        if not state.loaded_model and state.imported_classes >= SCORE_COLOURS.keys():
            return remove_imported_classes(state, retained_names=())
        return state
    missing = {name: colour for name, colour in SCORE_COLOURS.items() if name not in state.classes}
    if not missing:
        return state
    state = state.update(imported_classes=state.imported_classes | missing.keys())
    return _set_classes(state, {**state.classes, **missing})


def sync_marker_classes(state: StudyState, model: Model | None) -> StudyState:
    """Add the classes that the gates of `model` assign, and remove those of earlier gates."""
    colours = model.colours if model and model.recipe.gates else {}
    stale = {name for name in state.imported_classes if MARKER_CLASS.fullmatch(name)}
    stale -= {*colours, *(model.classes if model else ())}
    missing = [name for name in colours if name not in state.classes]
    if stale:
        retained = remove_imported_classes(state, state.imported_classes - stale)
        state = state if retained.classes == state.classes else retained
    if not missing:
        return state
    unused = {
        name: colours[name] for name in missing if colours[name] not in state.classes.values()
    }
    classes = assign_colours([*state.classes, *missing], {**state.classes, **unused})
    return _set_classes(state.update(imported_classes=state.imported_classes | {*missing}), classes)


def unload_model(state: StudyState) -> StudyState:
    """Unload the model, so that the next one is trained on the annotations."""
    return state.update(loaded_model=None, trained_model=None)


def remove_imported_classes(state: StudyState, retained_names: Iterable[str]) -> StudyState:
    """Remove imported classes that are neither annotated nor explicitly retained."""
    unused_names = state.imported_classes - state.annotated_classes - set(retained_names)
    classes = {name: colour for name, colour in state.classes.items() if name not in unused_names}
    return _set_classes(
        state.update(imported_classes=state.imported_classes - unused_names), classes
    )


def _set_classes(state: StudyState, classes: Mapping[str, str]) -> StudyState:
    selected_class = (
        state.selected_class if state.selected_class in classes else next(iter(classes), None)
    )
    return state.update(classes=classes, selected_class=selected_class)


def _apply_model_colours(state: StudyState, model: Model) -> StudyState:
    """Apply `model`'s colours, so that its confusion matrix, its report and the overlay agree."""
    model_colours = model.colours.values()
    retained_colours = {
        name: colour for name, colour in state.classes.items() if colour not in model_colours
    }
    return _set_classes(
        state, assign_colours({**state.classes, **model.colours}, retained_colours | model.colours)
    )

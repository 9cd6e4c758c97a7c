"""State transitions for a study's images, recipe and options. Each returns a new state."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from napari_cellclass._utils.cache import ResultCache
from napari_cellclass.datasets.dilutions import strip_dilution
from napari_cellclass.datasets.specimen_rules import apply_specimen_rule
from napari_cellclass.image.regions import Region, locate_regions
from napari_cellclass.image.stack import Stack, StackKind
from napari_cellclass.models.built_in import has_thresholds
from napari_cellclass.pipeline.pipeline import validate_regions
from napari_cellclass.recipes import (
    GATE_SETTINGS,
    MEASUREMENT_SETTINGS,
    PAPER_SETTINGS,
    RECIPES,
    Adaptation,
    Recipe,
    RecipeLike,
    get_recipe,
)
from napari_cellclass.study.classes import unload_model
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import StudyState


def add_image(state: StudyState, image: StudyImage) -> StudyState:
    """Append `image`, adding a numeric suffix if its name is not unique."""
    existing_names = {other.name.casefold() for other in state.images}
    name = image.name
    copy_count = 1
    while name.casefold() in existing_names:
        copy_count += 1
        name = f"{image.name} ({copy_count})"
    return state.update(images=(*state.images, image.with_record_fields(name=name)))


def remove_image(state: StudyState, image: StudyImage) -> StudyState:
    return state.update(images=tuple(other for other in state.images if other.key != image.key))


def apply_segmentation(state: StudyState, segmented: StudyImage) -> StudyState:
    """Apply the labels of a worker's `segmented` image, unless they have been superseded."""
    image = state.get_latest_image(segmented)
    if (
        image.label_index is not None
        or segmented.base_labels is None
        or image.record.labels.mask != segmented.record.labels.mask
    ):
        return state
    image = replace(
        image.with_labels(found_by=segmented.record.labels.found_by),
        is_auto_segmented=segmented.is_auto_segmented,
        segmentation_settings=segmented.segmentation_settings,
    )
    if image.record.pending_edits != segmented.record.pending_edits:
        return state.with_images(image.with_base_labels(segmented.base_labels))
    return state.with_images(
        replace(image, base_labels=segmented.base_labels, label_index=segmented.label_index)
    )


def set_pixels(state: StudyState, image: StudyImage, stack: Stack) -> StudyState:
    """Replace the pixels of `image` with `stack` if its axes or channel names have changed."""
    previous_stack = image.record.source.pixels
    if not previous_stack or (previous_stack.axes, previous_stack.channel_names) == (
        stack.axes,
        stack.channel_names,
    ):
        return state
    return state.with_images(replace(image.with_source(pixels=stack), cache=ResultCache())).update(
        trained_model=None
    )


def set_pixel_size(state: StudyState, microns: float | None) -> StudyState:
    """Set the pixel size of the current image, and of all that have its size, to `microns`.

    If the current image has no pixel size, set the default for images that have none.
    """
    images, current = state.images, state.current_image
    fields: dict[str, float | None] = {"default_pixel_size": microns}
    if microns is None or current is None:
        fields["pixel_size"] = None
    elif current.with_options(default_pixel_size=None).stack.pixel_size is not None:
        fields = {"pixel_size": microns}
        header_size = current.record.source.read_pixel_size()
        images = tuple(
            image
            for image in images
            if image.record.options.pixel_size == current.record.options.pixel_size
            and image.record.source.has_pixel_size(header_size)
        )
    updated = (replace(image.with_options(**fields), cache=ResultCache()) for image in images)
    return state.with_images(*updated).update(trained_model=None)


def set_stack(
    state: StudyState, image: StudyImage, kind: StackKind | None, z_step: float | None
) -> StudyState:
    """Set the stack `kind` and `z_step` of `image` and of stacks with the same previous values."""
    previous_options = (image.record.options.stack, image.record.options.z_step)
    updated_images = []
    for other in state.images:
        is_single_plane = (
            other.key != image.key and other.label_index and len(other.label_index.labels) == 1
        )
        if (
            other.record.options.stack,
            other.record.options.z_step,
        ) != previous_options or is_single_plane:
            continue
        updated = replace(
            other.with_options(stack=kind, z_step=z_step, crops=False), cache=ResultCache()
        )
        if other.is_auto_segmented and not other.has_label_edits:
            updated = updated.with_base_labels(None)
        elif other.label_index is not None:
            base = updated.build_label_index(other.label_index.labels, state.recipe)
            updated = updated.with_new_labels(base, edited=other.has_label_edits)
        updated_images.append(updated)
    return state.with_images(*updated_images).update(trained_model=None)


def set_regions(state: StudyState, image: StudyImage, regions: tuple[Region, ...]) -> StudyState:
    validate_regions(regions, image.stack.plane_shape, crops=image.record.options.crops)
    locate_regions(regions, image.stack)  # rejects a position that the image lacks
    image = state.get_latest_image(image)
    return state.with_images(image.with_record(image.record.with_regions(regions)))


def group_specimens(state: StudyState, rule: str | None) -> tuple[StudyState, list[str]]:
    """Regroup the images by `rule`. Also return the specimens whose call override is dropped."""
    image_specimens = zip(state.images, derive_specimen_names(state.images, rule), strict=True)
    grouped = state.with_images(
        *(image.with_record_fields(specimen=name) for image, name in image_specimens)
    )
    new_names = {keys: name for name, keys in _group_keys_by_specimen(grouped).items()}
    renamed = {
        name: new_names[keys]
        for name, keys in _group_keys_by_specimen(state).items()
        if keys in new_names
    }
    dropped_specimens = [
        name
        for name, override in state.call_overrides.items()
        if override.call and name not in renamed
    ]
    overrides = {
        renamed[name]: override
        for name, override in state.call_overrides.items()
        if name in renamed
    }
    cases = {renamed.get(name, name): case for name, case in state.cases.items()}
    return grouped.update(
        cases=cases, call_overrides=overrides, specimen_rule=rule, specimens_known=True
    ), dropped_specimens


def derive_specimen_names(images: Iterable[StudyImage], rule: str | None) -> list[str]:
    """Return the specimen name of each image, as ``--specimen-from`` derives it from `rule`."""
    records = [
        replace(
            image.record,
            stem=image.record.stem or image.name.removesuffix(image.record.path.suffix),
        )
        for image in images
    ]
    names = apply_specimen_rule(records, rule) if rule else [record.stem for record in records]
    return list(map(strip_dilution, records, names, strict=True))


def resolve_recipe(state: StudyState, recipe: RecipeLike | None, **settings: Any) -> Recipe:
    """Return `recipe`, or the state's.

    A built-in recipe inherits the overrides of `PAPER_SETTINGS`, and its own adaptation and
    thresholds.
    """
    overrides = {}
    if recipe in tuple(RECIPES):
        overrides = {
            name: value
            for name, value in state.pending_recipe.overrides.items()
            if name in PAPER_SETTINGS
            or (name in ("adaptation", *GATE_SETTINGS) and recipe == state.recipe.name)
        }
    return get_recipe(recipe or state.recipe, **overrides).with_settings(**settings)


def override_settings(state: StudyState, **settings: Any) -> StudyState:
    """Apply `settings`, but defer those that the current model depends on as pending."""
    requested = state.pending_recipe.with_settings(**settings)
    frozen_names: tuple[str, ...] = ()
    if state.loaded_model is not None:
        frozen_names = MEASUREMENT_SETTINGS
    elif state.annotated_images:
        frozen_names = "features", "columns"
    state = set_recipe(
        state,
        requested.with_settings(**{name: getattr(state.recipe, name) for name in frozen_names}),
    )
    pending = {name: value for name, value in requested if value != getattr(state.recipe, name)}
    return state.update(pending_settings=pending)


def set_recipe(state: StudyState, recipe: Recipe) -> StudyState:
    if recipe == state.recipe:
        return state
    if recipe.training_key == state.recipe.training_key:
        return set_gate_settings(state, **{name: getattr(recipe, name) for name in GATE_SETTINGS})
    if recipe.measurement_key != state.recipe.measurement_key or state.loaded_model is None:
        state = unload_model(state).update(counting_model=None)
    stale = (
        image.with_base_labels(None)  # segmented again on next use
        for image in state.images
        if image.segmentation_settings not in (None, recipe.segmentation_key)
        and not image.has_label_edits
        and image is not state.current_image
    )
    return state.with_images(*stale).update(recipe=recipe)


def set_adaptation(state: StudyState, adaptation: Adaptation | None) -> StudyState:
    """Set the adaptation of the recipe and of a loaded model, which has its own recipe."""
    model = state.loaded_model
    state = set_recipe(state, state.recipe.with_settings(adaptation=adaptation))
    return state.update(loaded_model=model and model.with_settings(adaptation=adaptation))


def set_gate_settings(state: StudyState, **settings: Any) -> StudyState:
    """Change `GATE_SETTINGS` in the recipe and in the model, which is not trained again."""
    loaded, trained = state.loaded_model, state.trained_model
    if (
        trained
        and not trained.model.has_classifier
        and not has_thresholds(state.recipe.with_settings(**settings))
    ):
        trained = None
    return state.update(
        recipe=state.recipe.with_settings(**settings),
        loaded_model=loaded and loaded.with_settings(**settings),
        trained_model=trained and trained._replace(model=trained.model.with_settings(**settings)),
    )


def _group_keys_by_specimen(state: StudyState) -> dict[str, tuple[int, ...]]:
    members: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for image in state.images:
        members[image.record.specimen] += (image.key,)
    return members

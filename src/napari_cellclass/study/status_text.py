"""Status text of the panel: the next-step hint and summaries of the study state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from napari_cellclass.assays.audit import (
    GRADING_EDITION,
    MAX_PAGES,
    MIN_SQUARES,
    PAGE_SIZE,
    CentroblastCount,
)
from napari_cellclass.assays.base import Assay
from napari_cellclass.assays.class_names import REVIEW
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import is_in_regions
from napari_cellclass.image.stack import Stack
from napari_cellclass.pipeline.pipeline import validate_regions
from napari_cellclass.pipeline.preprocessing import compute_preprocessing
from napari_cellclass.recipes import Recipe
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.results.summaries import describe_input, describe_pixel_size
from napari_cellclass.study.annotations import get_image_class
from napari_cellclass.study.centroblast_audit import MODEL_REQUIRED_MESSAGE, can_count_centroblasts
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.review import Comparison
from napari_cellclass.study.state import StudyState

_MIN_CELLS_PER_CLASS = 5  # annotated cells per class below which the hint asks for more
_MAX_ESTIMATED_SQUARES = 100
_MAX_LISTED_NAMES = 6  # longer tuple settings are displayed as an item count
NO_CELLS_HINT = (
    "No cells were found. Try another recipe or, under 'more settings', another channel, cell "
    "size or sensitivity, or 'membrane stain'."
)
STACK_KIND_HINT = (
    "Select the stack type: z-stack, time series, single-cell crops or separate images."
)
_COUNT_HINT = "For a grade, select Centroblast count in Review. Then save and export in Results."
SINGLE_SPECIMEN_TOOLTIP = "1 specimen (2 needed for validation)"
AnnotationCounts = Mapping[str, tuple[int, int]]  # annotated cells and specimens, by class


def get_next_step_hint(
    state: StudyState, counts: AnnotationCounts, selected_stack: Stack | None, *, is_current: bool
) -> str:
    """Return the hint that names the user's next action.

    `selected_stack` is the image selected in the panel; `is_current` is whether it is the current
    image of `state`.
    """
    if selected_stack is None and state.loaded_model:
        return "The model is loaded. Click Run on folder in the Results tab, or open an image."
    if selected_stack is None:
        return "Open an image or a folder, or try an image from File > Open Sample."
    if selected_stack.is_kind_unknown and not (
        is_current and state.current_image and state.current_image.record.options.crops
    ):
        return STACK_KIND_HINT
    current_image = state.current_image if is_current else None
    if current_image is None or (
        current_image.label_index is None and not current_image.shows_cells
    ):
        return "Click Find cells, or open your own labels and select them under 'existing labels'."
    if current_image.label_index is None and state.viewport_box is None:
        return "Zoom in to see and annotate the cells. Then export in the Results tab."
    if current_image.label_index is not None and not len(current_image.label_index):
        return NO_CELLS_HINT
    if state.blind:
        return "Blind reading: annotate cells in the image or the Review tab, then untick 'blind'."
    if state.results_directory and state.assay.control and state.model:
        record = state.opened_run and state.opened_run.record
        if record and record.signatures and not record.unsigned_count:
            return "The run is signed. Open the report under More, or click Train on answers."
        return "In the Results tab, enter your name, answer each well, and sign."
    if state.loaded_model and state.assay.has_audit:
        return _COUNT_HINT
    if state.loaded_model:
        return "Correct cells in the Annotate or Review tab, then export in the Results tab."
    if state.model is not None and state.model.is_ana_screen:
        return "In the Results tab, enter your name and give each positive well its pattern."
    if state.model is not None and not state.model.has_classifier and state.recipe.gates:
        return "Check each marker's threshold. Then export, or run on a folder, in Results."
    if state.model is not None and not state.model.has_classifier:
        return "Check the thresholds. To score tumour cells only, annotate tumour and other cells."
    if len(state.classes) < 2:
        if state.recipe.answer == "counts" and selected_stack.planes[0].spacing is None:
            return "Enter the pixel size for areas and densities. Then add classes in Annotate."
        return "In the Annotate tab, choose from Class presets or add at least two classes."
    assay = state.assay
    specimen_counts = {name: count for name, (_, count) in counts.items()}
    has_control = any(assay.is_control(get_image_class(image)) for image in state.images)
    if len(state.images) > 1 and (
        assay_hint := assay.get_annotation_hint(specimen_counts, has_control=has_control)
    ):
        return assay_hint
    if len(counts) < 2:
        return (
            "Select another class and click a few of its cells."
            if counts
            else "Select a class and click a few of its cells in the image."
        )
    if (
        current_image.record.regions
        and state.model is not None
        and not _has_annotation_in_regions(current_image)
    ):
        return "Only cells in the regions are coloured, and your annotated cells lie outside."
    cell_counts = Counter[str]()
    for name, trained_name in assay.map_training_classes(counts).items():
        cell_counts[trained_name] += counts[name][0]
    if sparse := [name for name, count in cell_counts.items() if count < _MIN_CELLS_PER_CLASS]:
        return f"Annotate a few more cells of {sparse[0]}, and correct any misclassified cell."
    if assay.has_audit:
        return _COUNT_HINT
    if state.has_unsaved_changes or state.save_directory is None:
        return "Correct misclassified cells here or in Review. Then save and export in Results."
    return "The study is saved. In the Results tab, export it or run the model on a folder."


def _has_annotation_in_regions(image: StudyImage) -> bool:
    points = np.array(
        [annotation.point for annotation in image.record.annotations if annotation.point]
    )
    return not len(points) or bool(is_in_regions(image.record.regions, *points.T).any())


def describe_image(state: StudyState, image: StudyImage) -> str:
    """Return the cell count, and the channels, pixel size and regions that are in use."""
    regions = image.record.regions
    list_warnings = partial(validate_regions, regions, image.stack.plane_shape, crops=False)
    warnings = image.cache.get_or_compute("region warnings", (regions,), list_warnings)
    return " ".join([_describe_cells(state, image), *warnings])


def _describe_cells(state: StudyState, image: StudyImage) -> str:
    if (label_index := image.label_index) is None:
        return f"A slide; {describe_pixel_size(image.stack.planes[0])}." if image.is_large else ""
    plane = image.stack.representative_plane

    def describe_plane() -> str:
        try:
            preprocessing = compute_preprocessing(plane, state.recipe, state.loaded_spec)
        except CellClassError:
            return ""
        return f"; {describe_input(plane, preprocessing)}"

    text = "1 cell" if len(label_index) == 1 else f"{len(label_index):,} cells"
    if label_index.is_3d:
        text += " in 3-D"
    if image.record.regions:
        text += f", {(image.get_region_names() != '').sum():,} of them in the regions"
    inputs = state.recipe, state.loaded_spec, plane.spacing
    return f"{text}{image.cache.get_or_compute('input description', inputs, describe_plane)}."


def describe_overrides(recipe: Recipe) -> str:
    """Describe the settings of `recipe` that differ from the built-in recipe of its name."""
    overrides = [
        f"{name.replace('_', ' ')} = {_format_names(value) if isinstance(value, tuple) else value}"
        for name, value in recipe.overrides.items()
    ]
    return f"Changed from defaults: {'; '.join(overrides)}." if overrides else ""


def _format_names(names: tuple[object, ...]) -> str:
    return (
        f"{len(names)} selected"
        if len(names) > _MAX_LISTED_NAMES
        else ", ".join(map(str, names)) or "none"
    )


def format_annotation_counts(count: tuple[int, int] | None) -> tuple[str, str]:
    if count is None:
        return "", ""
    return f"{count[0]:,}", "1 (2 needed)" if count[1] == 1 else str(count[1])


def describe_accuracy(state: StudyState, comparison: Comparison | None) -> str:
    if state.model is None or not state.model.has_classifier or state.blind:
        return ""
    if state.loaded_model:
        return f"Loaded model: {state.model.format_summary()}"
    if state.model.synthetic:
        return state.model.format_summary()
    if comparison is None or comparison.validation is None:
        return ""
    return " ".join([comparison.validation.format_summary(), *comparison.validation.notes])


def describe_call(specimen: Specimen, assay: Assay) -> str:
    call = specimen.call
    call_text = f"{specimen.name}: {call.call}" + (f" ({specimen.code})" if specimen.code else "")
    details = [call.reason] if call.reason else []
    if specimen.count and specimen.count.overall:
        details.append(f"centroblasts: {specimen.count.overall.format_count()}")
    if call.titre not in ("", REVIEW):
        details.append(f"titre {call.titre}")
    if call.times_control is not None:
        details.append(f"{call.times_control:.1f} times the negative control")
    if call.intensity:
        if call.leading:
            details.append(f"{call.vote:.0%} of the cell vote for {call.leading}")
        details.append(f"intensity {call.grade or call.intensity}")
    return "\n".join(
        ["; ".join([call_text, *details]) + ".", *assay.describe_scores(specimen.cell_counts)]
    )


def describe_well(specimen: Specimen, control: str = "") -> str:
    """Return the two lines of a worklist row: the call of `specimen`, and its details."""
    call = specimen.call
    suggestion = f" ({call.suggestion}?)" if call.call == REVIEW and call.suggestion else ""
    titre = call.titre
    if titre == REVIEW:
        titre = "" if call.call == REVIEW else "enter its titre"
    details = [
        f"{control} control" if control else "",
        titre,
        call.grade,
        f"{call.times_control:.1f} × control" if call.times_control else "",
        call.reason or (f"{call.vote:.0%} of the cell vote" if call.vote else ""),
    ]
    heading = f"{'✓ ' if specimen.call_override else ''}{specimen.name}: {call.call}{suggestion}"
    return f"{heading}\n{'; '.join(filter(None, details))}"


def describe_reading(state: StudyState, wells: Sequence[Specimen]) -> str:
    """Return the progress of the worklist, and its signature if it has one."""
    answered_count = sum(bool(well.call_override) for well in wells)
    review_count = sum(well.needs_review for well in wells)
    text = f"{answered_count} of {len(wells)} read; {review_count} to review." if wells else ""
    if state.opened_run and (record := state.opened_run.record).signatures:
        text += f" Signed by {record.signatures[-1].reader}"
        text += ", and amended since." if record.unsigned_count else "."
    return text


def describe_count_prerequisites(state: StudyState) -> str:
    if not can_count_centroblasts(state):
        return MODEL_REQUIRED_MESSAGE
    return "Draw around each follicle, then click Stop drawing. Grading needs ten follicles."


def describe_centroblasts(count: CentroblastCount, *, auditing: bool) -> str:
    if not auditing:
        page_count = max(MAX_PAGES - count.seen // PAGE_SIZE, 1)
        return (
            f"{count.seen:,} cells reviewed; {count.candidates:,} candidates are left. To go: at "
            f"most {page_count} of these pages, then {MIN_SQUARES} squares or more."
        )
    if count.overall is None:
        return f"To finish, {count.reason}."
    estimate = f"Centroblasts: {count.overall.format_count()}, from {count.squares} squares."
    if count.grade:
        grade = f"grade {count.grade} ({GRADING_EDITION})"
        return f"Finished: {grade}. {estimate} Export the report in Results."
    if not (remaining := count.estimate_remaining_squares()):
        return f"Finished, without a grade: {count.reason}. {estimate}"
    effort = (
        f"About {remaining} more"
        if remaining <= _MAX_ESTIMATED_SQUARES
        else f"Over {_MAX_ESTIMATED_SQUARES} more"
    )
    return f"No grade: {count.reason}. {effort} may decide it. {estimate}"

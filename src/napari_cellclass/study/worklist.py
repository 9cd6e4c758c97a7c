"""The worklist of an opened ANA run: its wells, their answers, and their use in training."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.assays.base import CallOverride
from napari_cellclass.assays.class_names import NEGATIVE, REVIEW
from napari_cellclass.assays.icap import split_patterns
from napari_cellclass.errors import CellClassError
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.reader_input import Baseline
from napari_cellclass.results.record import RunRecord
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.results.tables import open_tables, publish_calls
from napari_cellclass.study.annotations import annotate_image, get_image_class, override_call
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.input_merge import merge_calls
from napari_cellclass.study.settings import add_image
from napari_cellclass.study.specimens import call_study_specimen, get_published_summary
from napari_cellclass.study.state import StudyState


def has_worklist(state: StudyState) -> bool:
    return bool(state.results_directory and state.assay.control and state.model and not state.blind)


def list_wells(state: StudyState, progress: Progress = ignore_progress) -> list[Specimen]:
    """List the specimens, first those whose model call is `REVIEW`, even if overridden.

    Only specimens whose cells or model have changed since the run are analysed.
    """
    if (model := state.model) is None or not has_worklist(state):
        raise CellClassError("Open the results of a run with an ANA model first.")
    images: dict[str, list[StudyImage]] = defaultdict(list)
    for image in state.images:
        images[image.record.specimen].append(image)
    names = list(dict.fromkeys([*images, *(record.specimen for record in state.missing_images)]))
    specimens = []
    for index, name in enumerate(names):
        progress(index, len(names))
        specimen_images = [
            image if get_published_summary(state, image, model) else state.ensure_labels([image])[0]
            for image in images[name]
        ]
        specimens.append(call_study_specimen(state, model, name, specimen_images))
    return sorted(
        specimens, key=lambda specimen: (specimen.call.model_call or specimen.call.call) != REVIEW
    )


def answer_well(
    state: StudyState, well: Specimen, call: str | None, titre: str, note: str
) -> StudyState:
    """Record the reader's `call` for `well`; None accepts the call that it has."""
    if not state.reader:
        raise CellClassError(
            "Enter the reader's name first: the report records who made each call."
        )
    previous = state.get_active_override(well.name)
    if call is None and previous and previous.call:
        if not titre and not note and previous.reader == state.reader:
            return state
        call = previous.call  # accepting a well again must not revert a correction
    if call is None:
        call = well.call.model_call or well.call.call
        if call == REVIEW:
            raise CellClassError(f"{well.name} is to be reviewed. Give its call with a key.")
    return override_call(state, well.name, call, titre=titre, note=note)


def get_control_kinds(state: StudyState) -> Mapping[str, str]:
    """Return "negative" or "positive" for each specimen that is a control of the opened run."""
    return state.opened_run.control_specimens if state.opened_run else {}


def list_well_images(state: StudyState, specimen: str) -> list[StudyImage]:
    """Return the fields of `specimen`; in a dilution series, the least diluted first."""
    images = (image for image in state.images if image.record.specimen == specimen)
    return sorted(images, key=lambda image: image.record.options.dilution or 0)


def write_calls(state: StudyState, *, signs: bool = False) -> tuple[Baseline, RunRecord, list[str]]:
    """Write new call overrides to the opened results. Return its baseline, record and warnings."""
    directory = ResultDirectory(state.results_directory or "")
    base = state.baselines[directory.path.resolve()]
    with directory.lock():
        tables = open_tables(directory)
        conflicts, _ = merge_calls(state, base.calls, tables)
        warnings = [
            f"{conflict}, and that call is kept. Enter yours again to replace it."
            for conflict in conflicts
        ]
        calls = tables.overrides.get_portable_overrides()
        if signs and (
            conflicts or _summarize_calls(calls) != _summarize_calls(state.call_overrides)
        ):
            warnings.append(
                "Nothing was signed: another reader has changed the answers. Check them first."
            )
        elif signs:
            tables.sign_run(state.reader)
        publish_calls(directory, tables)
    return base.model_copy(update={"calls": calls}), tables.record, warnings


def _summarize_calls(overrides: Mapping[str, CallOverride]) -> set[tuple[str, str, str]]:
    return {(name, item.call, item.titre) for name, item in overrides.items() if item.call}


def iter_answered_images(
    state: StudyState, specimens: Sequence[Specimen]
) -> Iterator[tuple[StudyImage, Annotation]]:
    """Yield the least diluted images of each well to which a reader gave or confirmed one pattern.

    The negative control is included, since it gives the model its cut-off.
    """
    for well in specimens:
        call = well.call
        is_pattern = call.call not in state.assay.calls and len(split_patterns(call.call)) == 1
        is_control = get_control_kinds(state).get(well.name) == call.call == NEGATIVE
        if (well.call_override and is_pattern) or is_control:
            images = list_well_images(state, well.name)
            for image in images:
                if image.record.options.dilution == images[0].record.options.dilution:
                    yield image, Annotation(call.call, call.reader)


def find_example(states: Iterable[StudyState], pattern: str, excluded: str) -> StudyImage | None:
    """Return an image that is annotated or answered as `pattern`, except the well `excluded`."""
    for state in states:
        key = state.assay.normalize_class_name(pattern)
        for image in state.images:
            specimen = image.record.specimen
            override = state.call_overrides.get(specimen) if specimen != excluded else None
            name = get_image_class(image) or (override.call if override else "")
            if name and state.assay.normalize_class_name(name) == key:
                return image if get_image_class(image) else list_well_images(state, specimen)[0]
    return None


def add_training_images(
    state: StudyState, run_name: str, answered: Sequence[tuple[StudyImage, Annotation]]
) -> tuple[StudyState, list[StudyImage]]:
    """Add the `answered` images without their annotations. Return the state and the images."""
    images_by_source = {_get_source_key(image): image for image in state.images}
    specimens = {image.record.specimen for image in state.images}
    added = []
    for image, _ in answered:
        record = image.record
        if (target := images_by_source.get(_get_source_key(image))) is None:
            # Well names repeat across plates, and the run's label files may be overwritten.
            prefix = f"{run_name}/" if record.specimen in specimens else ""
            record = replace(record.drop_labels(), specimen=prefix + record.specimen, stem="")
            record = record.with_labels(store=None)
            target = StudyImage(record).with_base_labels(image.label_index)
            state = add_image(state, target)
        added.append(target)
    return state, added


def remove_previous_answers(training: StudyState, run: StudyState) -> StudyState:
    """Remove the image-level annotations of the wells that have been answered in `run`.

    An answer may have been withdrawn or changed, by any reader, since it was added to `training`.
    """
    answers = run.opened_run.record.answers if run.opened_run else ()
    specimens = {*run.call_overrides, *(answer.specimen for answer in answers)}
    sources = {_get_source_key(image) for image in run.images if image.record.specimen in specimens}
    for image in training.images:
        if _get_source_key(image) in sources:
            for reader in {annotation.reader for annotation in image.record.annotations}:
                training = annotate_image(training, image, None, reader)
    return training


def _get_source_key(image: StudyImage) -> tuple[Path, str | None]:
    return image.record.path.resolve(), image.record.source.scene

"""The worklist of an ANA run, in which a reader confirms or corrects each well's call."""

from functools import partial
from typing import cast

from napari.components import ViewerModel

from napari_cellclass.assays.base import CaseDetails
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.layers.image_layers import show_study_image
from napari_cellclass.layers.step import Step, StepCoroutine
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.models.model import Model
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.study import worklist as wells
from napari_cellclass.study.annotations import annotate_image
from napari_cellclass.study.classes import add_pattern_classes
from napari_cellclass.study.input_merge import apply_published_calls
from napari_cellclass.study.load import load_study
from napari_cellclass.study.specimens import get_published_summary
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study


@Step
def worklist(viewer: ViewerModel) -> StepCoroutine[list[Specimen]]:
    """List the wells of the opened results, those that the model flagged for review first.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    list of Specimen
        Each with its `.name`, and its `.call` with the reason.
    """
    specimens: list[Specimen] = yield partial(wells.list_wells, workspace(viewer).state)
    return specimens


def answer_well(
    viewer: ViewerModel, well: Specimen, call: str | None = None, titre: str = "", note: str = ""
) -> None:
    """Accept a well's call or give another, under the reader's name. `write_calls` saves that.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    well : Specimen
        An item of `worklist`.
    call : str, optional
        A pattern, two as in "homogeneous + centromere", "negative", "positive" or "review"; ""
        withdraws the answer. By default the well's call is accepted, unless that is review.
    titre : str, optional
        Such as 1:320. It overrides the titre of the dilution series.
    note : str, optional
        The reason, which an amendment to a signed run requires.
    """
    session = workspace(viewer)
    session.apply_state(wells.answer_well(session.state, well, call, titre, note))


@Step
def write_calls(viewer: ViewerModel, *, sign: bool = False) -> StepCoroutine[None]:
    """Write the reader's calls to the tables and the report of the opened results.

    The panel's worklist calls this after every answer.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    sign : bool
        Also sign the run under the reader's name, as `napari_cellclass.sign_results` does.
    """
    session = workspace(viewer)
    study = session.study
    snapshot = session.state
    if not wells.has_worklist(snapshot) or (run := snapshot.opened_run) is None:
        raise CellClassError("Open the results of a run with an ANA model first.")
    model = cast(Model, snapshot.model)
    if sign and not all(get_published_summary(snapshot, image, model) for image in snapshot.images):
        raise CellClassError(
            "The cells or the model differ from those in the report. Export the results to their "
            "folder, open them again, and then sign."
        )
    baseline, record, warnings = yield lambda _: wells.write_calls(snapshot, signs=sign)
    state = apply_published_calls(study.state, snapshot, run.directory, baseline)
    state = state.update(opened_run=run._replace(record=record))
    is_all_stored = state.call_overrides == baseline.calls and not any(
        image.has_edits for image in state.images
    )
    study.apply(state.mark_saved() if is_all_stored else state)
    session.add_messages(warnings)


@Step
def teach_corrected(viewer: ViewerModel, work: PathLike | None = None) -> StepCoroutine[Study]:
    """Add the wells whose pattern a reader gave or confirmed to the training study, and show it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    work : path, optional
        A saved study or a data set. Defaults to the training study that is open in this viewer
        or, after a run of ana-screen, to a new one.

    Returns
    -------
    Study
        The training study, which becomes the viewer's current study.
    """
    session = workspace(viewer)
    run_state = session.state
    answered = list(wells.iter_answered_images(run_state, (yield from worklist.work(viewer))))
    if all(run_state.assay.is_control(annotation.name) for _, annotation in answered):
        raise CellClassError("No well has been given a single pattern, or had one confirmed.")
    training_study = session.studies.find_annotated_wells()
    if work is not None:
        training_study = Study((yield partial(load_study, work, run_state.recipe, None))[0])
    if training_study is None and run_state.model and run_state.model.is_ana_screen:
        state = add_pattern_classes(StudyState(run_state.recipe, reader=run_state.reader))
        # Training would remove the imported classes that have no well yet.
        training_study = Study(state.update(imported_classes=frozenset()))
    if (
        training_study is None
        or training_study.state.loaded_model
        or not training_study.state.assay.control
    ):
        raise CellClassError(
            "Select the saved study in which this model's training wells were annotated."
        )
    state, added_images = wells.add_training_images(
        training_study.state,
        run_state.results_directory.name if run_state.results_directory else "",
        answered,
    )
    training_study.apply(state)
    state = wells.remove_previous_answers(state, run_state)
    for image, (_, annotation) in zip(added_images, answered, strict=True):
        state = annotate_image(state, image, annotation.name, annotation.reader)
    training_study.apply(state, undoable=True)
    yield from show_study_image(session, training_study, added_images[0])
    session.add_messages(
        [f"Images added for training: {len(added_images)}. Save the study and the model."]
    )
    return training_study


@Step
def open_examples(viewer: ViewerModel, work: PathLike) -> StepCoroutine[None]:
    """Open a training study behind the worklist, which then shows its wells as examples.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    work : path
        A saved study or a data set.
    """
    session = workspace(viewer)
    state, warnings = yield partial(load_study, work, session.state.recipe, None)
    session.studies.open_studies.append(Study(state))
    session.add_messages(warnings)
    session.changed.emit()


def set_case(
    viewer: ViewerModel, *, number: str = "", block: str = "", stain: str = "", comment: str = ""
) -> None:
    """Set the details at the head of the current specimen's report.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    number, block, stain, comment : str
        The case number, the paraffin block, the stain or antibody, and the reader's comment.
    """
    session = workspace(viewer)
    state, specimen = session.state, session.require_view().image.record.specimen
    case = CaseDetails(
        number=number,
        block=block,
        stain=stain,
        comment=comment,
        pixels=state.get_pixel_digests(specimen),
    )
    session.apply_state(state.update(cases={**state.cases, specimen: case}))

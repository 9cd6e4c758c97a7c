"""Saving and recovering studies, and exporting results."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from napari.components import ViewerModel

import napari_cellclass as cc
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.filesystem import PathLike, write_text
from napari_cellclass.layers.image_layers import show_study_image
from napari_cellclass.layers.step import Step, StepCoroutine, ensure_labels
from napari_cellclass.layers.steps.classification import final_model
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.models.model import Model
from napari_cellclass.recipes import validate_recipe_path
from napari_cellclass.study import recovery, save
from napari_cellclass.study.annotations import override_call
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.specimens import call_current_specimen, get_published_summary
from napari_cellclass.study.study import Study

if TYPE_CHECKING:
    from napari_cellclass.batch.run import Run
    from napari_cellclass.results.specimens import Specimen


@Step
def save_study(viewer: ViewerModel, folder: PathLike) -> StepCoroutine[Path]:
    """Save the annotations, labels, regions and recipe, with the edited images, to `folder`.

    `cellclass train` reads the directory, and `open_study` or a drop on napari reopens it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    folder : path
        A new directory, or one that this study was saved to and that is unchanged since.

    Returns
    -------
    Path
        The absolute path of `folder`.

    Examples
    --------
    >>> image, truth = viewer.open_sample("napari-cellclass", "follicle")
    >>> layers.teach(truth, {1: "a", 2: "a", 3: "b", 4: "b"})
    >>> _ = layers.use_cells(viewer, image, truth)
    >>> cc.train(layers.save_study(viewer, "my-work")).classes
    ('a', 'b')
    """
    session = workspace(viewer)
    path = Path(folder).absolute()
    yield from _save_to(session, session.study, path)
    return path


def _save_to(session: Workspace, study: Study, path: Path) -> StepCoroutine[None]:
    try:
        save.validate_save_directory(study.state, path)
    except save.SaveConflictError:
        if study.state.save_directory == path:
            study.apply(study.state.update(save_directory=None))  # the panel then prompts for one
        raise
    for view in [view for view in session.views if view.study is study]:
        yield from view.sync_from_layer(session.viewer)
        view.read_user_columns()
    saved_state = study.state.update(save_directory=path)
    study.apply(saved_state)
    revision_hashes = yield partial(save.save_state, saved_state, path)
    study.apply(
        study.state.update(revision_hashes=revision_hashes, saved_user_input=saved_state.user_input)
    )
    yield partial(recovery.update_recovery_copy, study.state)


@Step
def keep_recovery_copy(viewer: ViewerModel) -> StepCoroutine[None]:
    """Copy unsaved studies to the per-user recovery directory, as the panel does on each change.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    """
    for study in list(workspace(viewer).studies.open_studies):
        yield partial(recovery.update_recovery_copy, study.state)


def unsaved_work(viewer: ViewerModel) -> list[recovery.RecoveryEntry]:
    """List the studies left unsaved by a crash, by closing napari or by opening another study.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.

    Returns
    -------
    list of Unsaved
        The newest first. `.describe()` returns a summary of an entry.
    """
    return recovery.list_recovery_entries(workspace(viewer).studies)


@Step
def recover(viewer: ViewerModel, work: recovery.RecoveryEntry) -> StepCoroutine[Study]:
    """Restore the unsaved study `work`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    work : Unsaved
        An item of `unsaved_work`.

    Returns
    -------
    Study
        The viewer's new current study.
    """
    study = work.study
    warnings = []
    if study is None:
        state, warnings = yield partial(recovery.load_recovery_copy, work)
        study = Study(state)
    yield from show_study_image(workspace(viewer), study, study.shown or study.images[0])
    workspace(viewer).add_messages(warnings)
    return study


def discard(viewer: ViewerModel, work: recovery.RecoveryEntry) -> None:
    """Permanently delete the unsaved study `work`.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    work : Unsaved
        An item of `unsaved_work`.
    """
    if work.study is not None:
        work.study.apply(work.study.state.mark_saved())
    recovery.delete_recovery_copy(work.directory)
    workspace(viewer).changed.emit()


@Step
def save_model(
    viewer: ViewerModel, path: PathLike, model: Model | None = None
) -> StepCoroutine[None]:
    """Save `model` to `path`. An existing file is overwritten only if it is a model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    path : path
        Usually with the suffix .cellclass.
    model : Model, optional
        Defaults to the active model, validated and calibrated.
    """
    if model is None or model is workspace(viewer).study.model:
        model = yield from final_model.work(viewer)
    yield lambda _: model.save(path)


def save_recipe(viewer: ViewerModel, path: PathLike) -> None:
    """Save the recipe with its overrides, for --recipe. Only a recipe file is overwritten.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    path : path
        The JSON file to write.
    """
    validate_recipe_path(path)
    write_text(path, workspace(viewer).state.pending_recipe.model_dump_json(indent=1))


@Step
def specimen_call(
    viewer: ViewerModel, *, analyses_slides: bool = True
) -> "StepCoroutine[Specimen | None]":
    """Call the current specimen, over those of its images that have cells.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    analyses_slides : bool
        False skips a slide that would need a full analysis, unless it is a well.

    Returns
    -------
    Specimen or None
        With the `.call` and its reason, and the cells' `.tally`. None without a model or cells, for
        a slide with neither results nor regions, and in a blind reading.
    """
    study = workspace(viewer).study
    if study.shown is None or study.model is None or study.state.blind:
        return None
    specimen = study.shown.record.specimen
    is_well = study.state.assay.control is not None

    def is_needed(image: StudyImage) -> bool:
        record = image.record
        model = study.model
        if record.specimen != specimen or (
            model and get_published_summary(study.state, image, model)
        ):
            return False
        return image.has_edits or bool(
            is_well and not record.options.crops and (record.labels.mask or record.options.dilution)
        )

    state = yield from ensure_labels(study, is_needed)
    result: Specimen | None = yield partial(call_current_specimen, state, analyses_slides)
    return result


def overrule(viewer: ViewerModel, call: str | None, note: str = "") -> None:
    """Override the current specimen's call with `call`, for as long as its pixels are unchanged.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    call : str or None
        The reader's call. None removes the override.
    note : str
        The reason, for the report.
    """
    session = workspace(viewer)
    session.apply_state(
        override_call(
            session.state, session.require_view().image.record.specimen, call or "", note=note
        )
    )


@Step
def export(
    viewer: ViewerModel,
    folder: PathLike,
    *,
    all_features: bool = False,
    table_format: str | None = None,
) -> "StepCoroutine[Run]":
    """Write the output of `cellclass predict` for every image that has cells, as displayed.

    cells.csv gains `source`, which distinguishes annotated from predicted cells. A slide that this
    model has not been run on is analysed now: within its regions, or in full if it has none.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    folder : path
        The output directory.
    all_features : bool
        Write every feature to cells.csv, and not only size, shape and stain.
    table_format : {"csv", "parquet", "h5ad"}, optional
        Also write cells.parquet or cells.h5ad. By default, as in the results that are replaced.

    Returns
    -------
    Run
        With the `folder`, the counts of `images` and `cells`, the `errors` and `notes`, and the
        table of `specimens`.
    """
    from napari_cellclass.study.export import apply_export
    from napari_cellclass.study.export import export_results as export_study

    session = workspace(viewer)
    study = session.study
    if study.state.blind:
        raise CellClassError("End the blind reading first: the results show the predictions.")
    model = yield from final_model.work(viewer)

    def is_needed(image: StudyImage) -> bool:
        is_published = get_published_summary(study.state, image, model) is not None
        return image.has_edits and not is_published and not image.record.regions_fault

    state = yield from ensure_labels(study, is_needed)
    result = yield partial(
        export_study, state, model, folder, all_features=all_features, table_format=table_format
    )
    was_saved = study.state.user_input == study.state.saved_user_input
    study.apply(apply_export(study.state, state, result))
    if was_saved and (save_directory := study.state.save_directory) is not None:
        # The saved study needs this export as its merge base, or its next one would conflict.
        with suppress(CellClassError):
            yield from _save_to(session, study, save_directory)
    session.add_messages(result.run.notes)
    if omitted := [image.name for image in state.images if image.key not in result.published]:
        names = format_truncated_list(omitted, 3)
        session.add_messages(
            [f"Not exported, as they have no cells yet: {names}. Use Run on folder."]
        )
    return cast("Run", result.run)


@Step
def run_on_folder(
    viewer: ViewerModel, inputs: Any, output: PathLike, **options: Any
) -> "StepCoroutine[Run]":
    """Classify the images of `inputs` with the active model.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    inputs : files, directories or tables
        The images.
    output : path
        The output directory.
    **options
        As for `napari_cellclass.run_batch`. The model, the grouping, the pixel size and the stack
        options default to the study's.

    Returns
    -------
    Run
        With the `folder`, the counts of `images` and `cells`, the `errors` and `notes`, and the
        table of `specimens`.
    """
    study = workspace(viewer).study
    if (model := options.pop("model", None)) is None:
        model = yield from final_model.work(viewer)
        options = dict(study.recipe) | options
    options = _get_batch_options(study) | options
    result: Run = yield lambda progress: cc.run_batch(
        "predict", inputs, output, model=model, progress=progress, **options
    )
    return result


@Step
def specimens_in(viewer: ViewerModel, inputs: Any, **options: Any) -> StepCoroutine[list[str]]:
    """List the names of the specimens that `run_on_folder` would call, to select controls from.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    inputs : files, directories or tables
        The images.
    **options
        As for `run_on_folder`, such as `specimen_from` and `plate_table`.

    Returns
    -------
    list of str
        In the run's order.
    """
    study = workspace(viewer).study
    recipe = study.recipe if study.images or study.model else "hep2"
    options = _get_batch_options(study) | options
    request: DatasetRequest = yield lambda _: DatasetRequest.from_sources(
        inputs, recipe, classes=False, **options
    )
    return list(dict.fromkeys(record.specimen for record in request.dataset.records))


def _get_batch_options(study: Study) -> dict[str, Any]:
    options: dict[str, Any] = {"specimen_from": study.state.specimen_rule}
    crops = bool(study.images) and all(image.record.options.crops for image in study.images)
    records = [image.record for image in study.images]
    options |= {
        "crops": crops,
        "channels_from": records[0].source.channels_from if records else None,
        "layout": records[0].source.layout if records else None,
    }
    for name in ("default_pixel_size", "stack", "z_step", "channel_names"):
        values = {getattr(record.options, name) for record in records} - {None}
        options[name] = values.pop() if len(values) == 1 else None
    # An entered size replaces the size that it corrected, or none, but no other.
    corrected = next((record for record in records if record.options.pixel_size), None)
    if corrected is not None:
        microns = corrected.options.pixel_size
        if all(record.options.pixel_size == microns for record in records):
            options["default_pixel_size"] = microns
        if header_size := corrected.source.read_pixel_size():
            options["pixel_size_correction"] = header_size, microns
    return options

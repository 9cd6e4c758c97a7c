"""Opening, grouping and navigating the images of a study."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_cellclass.datasets.dataset import Dataset, list_scenes, read_dataset
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.options import DatasetOptions
from napari_cellclass.errors import CellClassError, group_errors_by_cause, prefix_errors
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.layers.camera import fit_view_to_layer
from napari_cellclass.layers.conversion import SOURCE_KEY, has_mask_name
from napari_cellclass.layers.image_layers import LayerData, read_image_layers, show_study_image
from napari_cellclass.layers.step import Step, StepCoroutine
from napari_cellclass.layers.steps.refresh import refresh
from napari_cellclass.layers.workspaces import Workspace, workspace
from napari_cellclass.recipes import RecipeLike
from napari_cellclass.study import settings
from napari_cellclass.study.classes import set_loaded_model
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.load import create_state, load_study
from napari_cellclass.study.settings import derive_specimen_names
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study


@Step
def open_image(
    viewer: ViewerModel, path: PathLike, scene: str | None = None
) -> StepCoroutine[list[Image]]:
    """Open an image file of any format, with its channels and its scale. A slide stays lazy.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer that gets the layers.
    path : path
        A file that `napari_cellclass.read_image` reads, or an OME-Zarr directory.
    scene : str, optional
        The scene of a multi-scene file. By default, all open as a study, as with `open_folder`.

    Returns
    -------
    list of Image layers
        One for an RGB image, otherwise one per channel.

    Examples
    --------
    >>> (image,) = layers.open_image(viewer, cc.sample_table("he").parent / "he" / "follicle.tif")
    >>> image.name, image.rgb
    ('follicle', True)
    """
    records: list[ImageRecord] = yield lambda _: list_scenes(path)
    if len(records) > 1 and scene is None:
        yield from open_folder.work(viewer, records[0].path)
        return list(workspace(viewer).require_view().image_layers)
    # An unknown `scene` raises on reading, with the list of the file's scenes.
    default_record = records[0].with_source(scene=scene)
    record = next(
        (candidate for candidate in records if candidate.source.scene == scene), default_record
    )
    layer_specs: list[LayerData] = yield lambda _: read_image_layers(record)
    session = workspace(viewer)
    if (previous_view := session.view) is not None:
        yield from previous_view.sync_from_layer(session.viewer)
    added_layers = [viewer.add_layer(Layer.create(*layer)) for layer in layer_specs]
    if has_mask_name(added_layers[0]):  # it belongs to the image on display
        return added_layers
    session.hide_other_views(keep=added_layers, remove_managed=False)
    for layer in session.viewer.layers:
        if SOURCE_KEY in layer.metadata and layer not in added_layers:
            layer.visible = False
    fit_view_to_layer(session.viewer, added_layers[0])
    return added_layers


@Step
def open_folder(
    viewer: ViewerModel, folder: PathLike, recipe: RecipeLike | None = None, **options: Any
) -> StepCoroutine[Study]:
    """Create a study from the images in `folder`, and show the first.

    A model that was loaded before any image stays in use.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    folder : path
        A directory, searched recursively, or a table of images.
    recipe : name, path or Recipe, optional
        By default, it is proposed from the first image.
    **options
        `masks`, `cell_masks`, `regions`, `specimen_from`, `channels_from`, `stack`, `pixel_size`
        and `z_step`, as for `napari_cellclass.train`.

    Returns
    -------
    Study
        The viewer's new current study.

    Examples
    --------
    >>> study = layers.open_folder(viewer, cc.sample_table("hep2").parent / "hep2", "hep2")
    >>> study.shown.name
    'centromere-intermediate.png'
    """
    session = workspace(viewer)
    dataset_options, unknown_options = DatasetOptions.split_keywords(options)
    if unknown_options:
        raise TypeError(
            f"open_folder() got an unexpected keyword argument '{min(unknown_options)}'"
        )
    dataset: Dataset = yield lambda _: read_dataset(folder, dataset_options)
    state: StudyState = yield lambda _: create_state(
        dataset.records, recipe, regroup=dataset.can_regroup
    )
    if (model := session.state.model) is not None and session.studies.is_prepared(session.study):
        images = (
            image.with_options(stack=image.record.options.stack or model.default_stack_kind)
            for image in state.images
        )
        state = set_loaded_model(state.with_images(*images), model)
    study = Study(state.update(specimen_rule=dataset_options.specimen_from))
    yield from _show_first_readable(session, study, study.images)
    session.add_messages(dataset.messages)
    return study


@Step
def open_study(
    viewer: ViewerModel,
    path: PathLike,
    recipe: RecipeLike | None = None,
    image_directory: PathLike | None = None,
) -> StepCoroutine[Study]:
    """Open a saved study, a run's results, or any data set that `cellclass train` reads.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    path : path
        A saved study, a results directory, a table, or a directory with one subdirectory per class.
    recipe : name, path or Recipe, optional
        For a data set; proposed by default. Saved studies and results include their recipe.
    image_directory : path, optional
        The directory to search, by file name, for image files that have been moved.

    Returns
    -------
    Study
        The viewer's new current study.

    Examples
    --------
    >>> study = layers.open_study(viewer, cc.sample_table("hep2"), "hep2")
    >>> "nucleolar" in study.classes
    True
    """
    state, warnings = yield partial(load_study, path, recipe, image_directory)
    study = Study(state)
    yield from _show_first_readable(
        workspace(viewer),
        study,
        sorted(state.images, key=lambda image: image is not state.current_image),
    )
    study.apply(study.state.mark_saved())
    workspace(viewer).add_messages(warnings)
    return study


def preview_specimens(viewer: ViewerModel, rule: str | None) -> dict[str, list[str]]:
    """Return the grouping of images into specimens that `rule` gives, without applying it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    rule : str or None
        "folder", "well", a regular expression that finds the specimen in a file's name, or None
        for a specimen per image.

    Returns
    -------
    dict
        The images' names, by specimen.

    Examples
    --------
    >>> study = layers.open_folder(viewer, cc.sample_table("hep2").parent / "hep2", "hep2")
    >>> layers.preview_specimens(viewer, "^[a-z]+")["nucleolar"]
    ['nucleolar-intermediate.png', 'nucleolar-positive.png']
    """
    groups: dict[str, list[str]] = {}
    images = workspace(viewer).study.images
    for image, specimen in zip(images, derive_specimen_names(images, rule), strict=True):
        groups.setdefault(specimen, []).append(image.name)
    return groups


def group_specimens(viewer: ViewerModel, rule: str | None) -> None:
    """Group the images into specimens, which are called and held out together.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    rule : str or None
        "folder", "well", a regular expression that finds the specimen in a file's name, or None
        for a specimen per image.
    """
    session = workspace(viewer)
    state, dropped_overrides = settings.group_specimens(session.state, rule or "image")
    session.apply_state(state)
    session.add_messages(
        [
            f"{name} has other images now: overrule it again if need be."
            for name in dropped_overrides
        ]
    )


@Step
def show_image(viewer: ViewerModel, image: int | str) -> StepCoroutine[None]:
    """Show one of the study's images, with its cells.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    image : int or str
        The image's zero-based index, or its name.
    """
    session = workspace(viewer)
    images = session.study.images
    matches = [
        candidate
        for index, candidate in enumerate(images)
        if image in (index, candidate.name, candidate.record.stem + candidate.record.path.suffix)
    ]
    if not matches:
        raise CellClassError(f"The study has no image {image!r}. Use an image's name or index.")
    yield from show_study_image(session, session.study, matches[0])


@Step
def step_image(viewer: ViewerModel, by: int = 1) -> StepCoroutine[None]:
    """Show the next image. Unreadable files are reported and skipped.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    by : int
        The index offset; -1 goes back. The index wraps around.
    """
    session = workspace(viewer)
    images = session.study.images
    current_index = images.index(session.study.shown) if session.study.shown else 0
    candidates = [
        images[(current_index + by * offset) % len(images)] for offset in range(1, len(images) + 1)
    ]
    yield from _show_first_readable(session, session.study, candidates)


@Step
def remove_image(viewer: ViewerModel) -> StepCoroutine[None]:
    """Remove the current image and its annotations from the study. Its file is not deleted.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    """
    session = workspace(viewer)
    study = session.study
    view = session.require_view()
    if len(study.images) > 1:
        yield from step_image.work(viewer)
    if view in session.views:
        session.views.remove(view)
    session.studies.remove_image(study, view.image)


def _show_first_readable(
    session: Workspace, study: Study, images: Sequence[StudyImage]
) -> StepCoroutine[None]:
    def find_first_readable(_: object) -> tuple[StudyImage, list[str]]:
        skipped: list[str] = []
        for image in images:
            try:
                with prefix_errors(image.name):
                    image.stack  # noqa: B018 (reads the file)
                return image, [f"Skipped: {cause}" for cause in group_errors_by_cause(skipped)]
            except CellClassError as error:
                skipped.append(str(error))
        raise CellClassError(
            f"Skipped: {group_errors_by_cause(skipped)[0]}"
            if skipped
            else "The study has no images."
        )

    image, skipped = yield find_first_readable
    yield from show_study_image(session, study, image)
    if session.require_view().uses_viewport and not session.has_panel:
        yield from refresh.work(session.viewer)  # a slide has no labels layer until a refresh
    session.add_messages(skipped)

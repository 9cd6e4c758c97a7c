"""The public functions for arrays, data sets and batches of images."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Int32
from napari_cellclass._utils.progress import Progress, ignore_progress, log_warnings
from napari_cellclass.classification.cross_validation import (
    DEFAULT_FOLDS,
    Evaluation,
    cross_validate,
)
from napari_cellclass.datasets.dataset import DataSource
from napari_cellclass.datasets.request import DatasetRequest
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.stack import StackKind
from napari_cellclass.io.filesystem import PathLike, write_text
from napari_cellclass.models.loading import load
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.inputs import ImageInput
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.recipe_proposal import propose_recipe
from napari_cellclass.pipeline.repeated_planes import validate_separate_planes
from napari_cellclass.pipeline.tiles import MIN_TILE_SIZE
from napari_cellclass.recipes import RecipeLike, get_recipe
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.manifest import BatchMode
from napari_cellclass.results.table_formats import TableFormat, validate_table_format
from napari_cellclass.training.fitting import fit_model
from napari_cellclass.training.from_dataset import collect_training_data

if TYPE_CHECKING:
    from napari_cellclass.batch.run import Run

_EVALUATION_FILES = ("metrics.json", "confusion.png", "reliability.png")


def segment(
    image: Any,
    recipe: RecipeLike | None = None,
    *,
    crops: bool = False,
    pixel_size: float | None = None,
    channel_axis: int | None = None,
    channel_names: Sequence[str] = (),
    stack: StackKind | None = None,
    z_step: float | None = None,
    **settings: Any,
) -> Int32:
    """Segment the cells of `image`.

    Parameters
    ----------
    image : array, or the result of `read_image`
        (y, x), with a channel axis first or last if it has one. Other axes are planes.
    recipe : name, path or Recipe, optional
        By default, `he`, `hep2` or `cells` is inferred from the image.
    crops : bool
        Each plane shows one cell.
    pixel_size : float, optional
        In µm.
    channel_axis : int, optional
        The index of the channel axis, if the shape is ambiguous.
    channel_names : list of str, optional
        Used in column names. A nuclear channel, such as DAPI or Hoechst, is segmented.
    stack : {"z", "time", "planes", "max"}, optional
        The kind of stack, overriding the file's metadata. With "z", cells are 3-D objects.
        Required if the kind is unstated and the planes show the same cells.
    z_step : float, optional
        The spacing between planes, in µm.
    **settings
        Recipe settings, such as ``cell_size=30`` or ``segment_channel="blue"``.

    Returns
    -------
    labels : int32 array of the image's shape without its channels
        Ids start from 1 in each plane or, along z, in each volume.

    Examples
    --------
    >>> y, x = np.mgrid[:128, :128]
    >>> image = (np.hypot(y - 40, x - 40) < 12) | (np.hypot(y - 90, x - 80) < 12)
    >>> int(segment(image * 200.0, "cells").max())
    2
    """
    image_input = ImageInput.from_arrays(
        image,
        crops=crops,
        pixel_size=pixel_size,
        channel_axis=channel_axis,
        channel_names=channel_names,
        stack=stack,
        z_step=z_step,
    )
    resolved_recipe = get_recipe(
        recipe or propose_recipe(image_input.stack.representative_plane), **settings
    )
    analysis = Pipeline(resolved_recipe.segmentation_only).analyse_images(
        validate_separate_planes(image_input)
    )
    log_warnings(analysis.measurement.warnings)
    return (
        analysis.load_labels().astype(np.int32, copy=False).reshape(image_input.stack.label_shape)
    )


def measure(
    image: Any,
    labels: Any = None,
    recipe: RecipeLike | None = None,
    *,
    features: Sequence[str] | None = None,
    crops: bool = False,
    pixel_size: float | None = None,
    channel_axis: int | None = None,
    channel_names: Sequence[str] = (),
    stack: StackKind | None = None,
    z_step: float | None = None,
    cell_labels: Any = None,
    table: pd.DataFrame | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Measure the features of each cell in `image`.

    Parameters
    ----------
    image : array, or the result of `read_image`
        (y, x), with a channel axis first or last if it has one. Other axes are planes.
    labels : array, optional
        A label image, whose ids are preserved, or a binary mask. By default, `image` is segmented.
    recipe : name, path or Recipe, optional
        By default, `he`, `hep2` or `cells` is inferred from the image.
    features : list of str, optional
        Feature families, overriding the recipe's.
    crops : bool
        Each plane shows one cell.
    pixel_size : float, optional
        In µm, overriding the file's metadata.
    channel_axis : int, optional
        The index of the channel axis, if the shape is ambiguous.
    channel_names : list of str, optional
        Used in column names. A nuclear channel, such as DAPI or Hoechst, is segmented.
    stack : {"z", "time", "planes", "max"}, optional
        The kind of stack, overriding the file's metadata. With "z", cells are 3-D objects.
        Required if the kind is unstated and the planes show the same cells.
    z_step : float, optional
        The spacing between planes, in µm.
    cell_labels : array, optional
        Whole-cell labels, which define the outer boundary of the cytoplasm.
    table : DataFrame, optional
        Additional feature columns, with one row per `label`.
    **settings
        Recipe settings, such as ``cell_size=30`` or ``segment_channel="blue"``.

    Returns
    -------
    DataFrame
        A row per cell: label, plane, y, x (in pixels), on_border, then the features. Intensities
        are raw pixel values. ``.attrs["unit"]`` is the length unit: "um" with a pixel size,
        else "px". A 3-D cell also has z and `volume`; its plane is that of its largest section.

    Examples
    --------
    >>> labels = np.zeros((20, 20), int)
    >>> labels[5:15, 5:15] = 7
    >>> table = measure(labels * 3, labels, features=["shape", "intensity"], pixel_size=0.5)
    >>> table[["label", "area", "intensity_mean"]].values.tolist()
    [[7.0, 25.0, 21.0]]
    """
    image_input = ImageInput.from_arrays(
        image,
        labels,
        crops=crops,
        pixel_size=pixel_size,
        channel_axis=channel_axis,
        channel_names=channel_names,
        stack=stack,
        z_step=z_step,
        cell_labels=cell_labels,
        table=table,
    )
    resolved_recipe = get_recipe(
        recipe or propose_recipe(image_input.stack.representative_plane),
        features=features,
        **settings,
    )
    analysis = Pipeline(resolved_recipe).analyse_images(
        validate_separate_planes(image_input), keep_labels=False
    )
    log_warnings(analysis.measurement.warnings)
    cell_table = analysis.measurement.to_user_table()
    del cell_table["unit"]
    cell_table.attrs["unit"] = analysis.planes[0].preprocessing.length_unit
    return cell_table


def train(
    dataset: DataSource,
    recipe: RecipeLike | None = None,
    *,
    crops: bool = False,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Model:
    """Train a model, and validate it on held-out specimens.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe, optional
        By default, the saved study's recipe, or one inferred from the first image.
    crops : bool
        Each image shows one cell.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        The command's options: `masks`, `cell_masks`, `regions`, `specimen_from`, `channels_from`,
        `layout`, `channel_names`, `plate_table`, `stack`, `pixel_size`, `z_step` and
        `frame_interval`; and any recipe setting.

    Returns
    -------
    Model
        Its metrics are in `.validation`.

    Examples
    --------
    >>> import napari_cellclass as cc
    >>> "nucleolar" in train(cc.sample_table("hep2"), "hep2").classes
    True
    """
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops, **options)
    data = collect_training_data(request, progress)
    model = fit_model(data, request.recipe, colours=request.colours, progress=progress)
    log_warnings(data.warnings)
    return model


def evaluate(
    dataset: DataSource,
    recipe: RecipeLike | None = None,
    *,
    crops: bool = False,
    split: Literal["specimen", "random"] = "specimen",
    folds: int = DEFAULT_FOLDS,
    classifier: Any = None,
    output: PathLike | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Evaluation:
    """Cross-validate a recipe, with all fitting and calibration inside the folds.

    Parameters
    ----------
    dataset : path or DataFrame
        A table, a directory with one subdirectory per class, or a saved study.
    recipe : name, path or Recipe, optional
        By default, the saved study's recipe, or one inferred from the first image.
    crops : bool
        Each image shows one cell.
    split : {"specimen", "random"}
        Group folds by specimen, or assign cells at random, which overestimates accuracy.
    folds : int
        The maximum number of folds.
    classifier : "auto", "svm", "qda" or a scikit-learn classifier, optional
        Overrides the recipe's, with the same features and folds. A scikit-learn classifier
        receives unscaled features, and the specimens if its `fit` accepts `groups`.
    output : path, optional
        The directory for the metrics and plots.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        The command's options: `masks`, `cell_masks`, `regions`, `specimen_from`, `channels_from`,
        `layout`, `channel_names`, `plate_table`, `stack`, `pixel_size`, `z_step` and
        `frame_interval`; and any recipe setting.

    Returns
    -------
    Evaluation
        The metrics in `.validation`, and each cell's held-out `.probabilities`.

    Examples
    --------
    >>> import napari_cellclass as cc
    >>> evaluate(cc.sample_table("hep2"), "hep2", folds=2).validation.split
    'specimen'
    """
    estimator = classifier if hasattr(classifier, "fit") else None
    options["classifier"] = classifier if estimator is None else None
    request = DatasetRequest.from_sources(dataset, recipe, classes=True, crops=crops, **options)
    if output is not None:
        ResultDirectory(output).register_outputs(_EVALUATION_FILES)
    data = collect_training_data(request, progress)
    examples = data.to_training_set(request.recipe)
    result = cross_validate(
        examples, request.recipe, split=split, folds=folds, estimator=estimator, progress=progress
    )
    warnings = [*result.validation.notes, *data.warnings]
    if data.synthetic:
        warnings.insert(
            0, "These cells are synthetic samples: the accuracy does not apply to real ones."
        )
    validation = result.validation.model_copy(update={"notes": tuple(dict.fromkeys(warnings))})
    if output is not None:
        from napari_cellclass.results import plots

        write_text(Path(output) / "metrics.json", validation.model_dump_json(indent=1))
        plots.save_plot(Path(output) / "confusion.png", plots.plot_confusion_matrix, validation)
        if validation.reliability:
            plots.save_plot(Path(output) / "reliability.png", plots.plot_reliability, validation)
        else:
            (Path(output) / "reliability.png").unlink(missing_ok=True)  # from a previous run
    return Evaluation(validation, result.probabilities)


def run_batch(
    step: BatchMode,
    inputs: DataSource | Sequence[DataSource],
    output: PathLike,
    *,
    recipe: RecipeLike | None = None,
    model: Model | PathLike | None = None,
    crops: bool = False,
    negative_control: PathLike | None = None,
    positive_control: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    tile: int | None = None,
    all_features: bool = False,
    table_format: TableFormat = "csv",
    progress: Progress = ignore_progress,
    **options: Any,
) -> "Run":
    """Run the segment, measure or predict command on many images.

    Parameters
    ----------
    step : {"segment", "measure", "predict"}
        The last stage to run.
    inputs : files, directories or tables
        The images.
    output : path
        The results directory. A run into the same directory resumes.
    recipe : name, path or Recipe, optional
        For "segment" and "measure". By default, it is inferred from the first image.
    model : Model or path, optional
        For "predict".
    crops : bool
        Each image shows one cell.
    negative_control : specimen name, image or directory, optional
        It sets the negative cut-off, overriding the model's.
    positive_control : specimen name, image or directory, optional
        It must be clearly stained. A control that fails is an error, and no well is called.
    workers : int, optional
        The number of threads. By default, one per core.
    scheduler : str, optional
        The address of a dask.distributed scheduler whose workers share the file system.
    tile : int, optional
        The tile size in pixels, a power of two. It forces tiling for images of any size.
    all_features : bool
        For "predict": write every feature, and not only size, shape and stain.
    table_format : {"csv", "parquet", "h5ad"}
        Also write cells.parquet, or cells.h5ad for scanpy. They need the extra `tables`.
    progress : callable, optional
        Called with the completed and total step counts. Raise from it to cancel.
    **options
        The command's options: `masks`, `cell_masks`, `regions`, `specimen_from`, `channels_from`,
        `layout`, `channel_names`, `plate_table`, `stack`, `pixel_size`, `z_step` and
        `frame_interval`; and any recipe setting.

    Returns
    -------
    Run
        With the `folder`, the numbers of `images` and `cells`, the `errors` and `notes`, and the
        table of `specimens`.

    Examples
    --------
    >>> import napari_cellclass as cc
    >>> run_batch("segment", cc.sample_table("he"), "results", recipe="he").images
    1
    """
    # Imported lazily, since the functions on arrays do not need the report's dependencies.
    from napari_cellclass.batch.executor import TaskExecutor
    from napari_cellclass.batch.job import BatchConfig
    from napari_cellclass.batch.run import run_dataset

    if step not in ("segment", "measure", "predict") or (step == "predict") != (model is not None):
        raise CellClassError(
            f"step is {step!r} and model is {'not set' if model is None else 'set'}. "
            "Use 'segment' or 'measure' without a model, or 'predict' with one."
        )
    if tile is not None and (tile < MIN_TILE_SIZE or tile & (tile - 1)):
        raise CellClassError(
            f"tile must be a power of two and at least {MIN_TILE_SIZE} pixels, but is {tile}."
        )
    validate_table_format(table_format)
    loaded_model = model if model is None or isinstance(model, Model) else load(model)
    recipe = loaded_model.recipe if loaded_model else recipe
    default_stack_kind = loaded_model.default_stack_kind if loaded_model else None
    request = DatasetRequest.from_sources(
        inputs, recipe, classes=False, crops=crops, default_stack=default_stack_kind, **options
    )
    config = BatchConfig(
        step,
        request.recipe,
        ResultDirectory(output),
        loaded_model,
        crops,
        tile,
        all_features,
        table_format,
    )
    negative, positive = (
        None if control is None else str(control)
        for control in (negative_control, positive_control)
    )
    return run_dataset(
        config, request.dataset, TaskExecutor(workers, scheduler), (negative, positive), progress
    )

"""Loading a study from a saved study, a results directory, a data set or an image directory."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np

from napari_cellclass._utils.progress import Progress, ignore_progress, iter_with_progress
from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.datasets.crop_detection import is_crop_dataset
from napari_cellclass.datasets.dataset import (
    SAVED_TABLE,
    propose_dataset_recipe,
    read_dataset,
)
from napari_cellclass.datasets.dilutions import infer_dilutions_from_names
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.saved_header import (
    SAVED_HEADER,
    SavedHeader,
    describe_missing_rows,
    drop_truncated_row,
    find_study_directory,
    read_saved_header,
)
from napari_cellclass.datasets.serialization import StoredImage
from napari_cellclass.datasets.table_rows import parse_records, to_absolute_path
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.image_reader import read_image, read_labels
from napari_cellclass.io.table_reader import Row, read_rows
from napari_cellclass.models.loading import load
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.label_index import LabelIndex, find_label_points
from napari_cellclass.pipeline.pipeline import Pipeline
from napari_cellclass.pipeline.recipe_proposal import propose_viewer_recipe
from napari_cellclass.recipes import RecipeLike, get_recipe
from napari_cellclass.results.call_overrides import describe_stale_call
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.reader_input import Baseline
from napari_cellclass.study.classes import (
    resolve_class,
    set_loaded_model,
)
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.load_results import load_results
from napari_cellclass.study.save import (
    COUNTING_MODEL_FILE,
    LOADED_MODEL_FILE,
    RECIPE_FILE,
    compute_revision_hash,
)
from napari_cellclass.study.settings import add_image
from napari_cellclass.study.state import StudyState
from napari_cellclass.training.from_dataset import read_annotated_input

_MAX_LISTED_NAMES = 10  # image names listed in one warning


def is_study(path: PathLike) -> bool:
    """Return whether `path` is a saved study or a results directory."""
    return find_study_directory(path) is not None or has_results(path)


def has_results(path: PathLike) -> bool:
    return ResultDirectory(path).has_results


def load_study(
    path: PathLike,
    recipe: RecipeLike | None = None,
    image_directory: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> tuple[StudyState, list[str]]:
    """Load a saved study, results or a data set from `path`. Return the state and warnings.

    Image files that are missing from their recorded paths are searched for under `image_directory`.
    """
    warnings: list[str] = []
    search_root = None if image_directory is None else Path(image_directory).absolute()
    if directory := find_study_directory(path):
        state = _load_saved_study(directory.absolute(), search_root, warnings)
    elif is_study(path):
        state = load_results(ResultDirectory(path), search_root, warnings)
    else:
        state = _load_dataset(path, recipe, progress)
    if not state.images:
        cause = f"The images of {Path(path).name} are not at their recorded paths."
        remedy = (
            "In the panel, Open > Study asks for their folder; in Python, pass image_directory."
        )
        raise CellClassError(" ".join([*warnings, cause, remedy]))
    if names := [record.name for record in state.missing_images]:
        warnings.append(
            "Missing or damaged, but still listed: "
            f"{format_truncated_list(names, _MAX_LISTED_NAMES)}."
        )
    overrides = {
        specimen: override
        if override.pixels
        else override.model_copy(update={"pixels": state.get_pixel_digests(specimen)})
        for specimen, override in state.call_overrides.items()
    }
    state = state.update(
        call_overrides=overrides, current_image_key=(state.current_image or state.images[0]).key
    )
    incomplete_specimens = {record.specimen for record in state.missing_images}
    for specimen, override in overrides.items():
        if (
            override.call
            and specimen not in incomplete_specimens
            and not state.get_active_override(specimen)
        ):
            warnings.append(describe_stale_call(specimen))
    return state.mark_saved(), warnings


def list_moved_images(path: PathLike) -> list[str]:
    """Return the names of the images that are missing from their paths recorded in `path`."""
    images: list[StoredImage] = []
    directory = Path(path)
    with suppress(CellClassError):
        if saved_directory := find_study_directory(path):
            images = cast(SavedHeader, read_saved_header(path)).images
            directory = saved_directory
        elif manifest := ResultDirectory(path).find_manifest():
            images = manifest.images
    return [image.name for image in images if not (directory / image.path).exists()]


def create_state(
    records: Sequence[ImageRecord], recipe: RecipeLike | None, *, regroup: bool = True
) -> StudyState:
    """Create a state for `records`, reading as few image files as possible."""
    crops = is_crop_dataset(records)
    resolved_recipe = get_recipe(recipe or propose_dataset_recipe(records, propose_viewer_recipe))
    named_records = [
        replace(record, name=record.stem + record.path.suffix, annotations=()).with_options(
            crops=crops
        )
        for record in records
    ]
    if resolved_recipe.answer == "ana":
        named_records = infer_dilutions_from_names(named_records, regroup=regroup)
    return StudyState(resolved_recipe, tuple(map(StudyImage, named_records)))


def _load_dataset(path: PathLike, recipe: RecipeLike | None, progress: Progress) -> StudyState:
    dataset = read_dataset(path, classes=True)
    state = create_state(dataset.records, recipe, regroup=dataset.can_regroup)
    images = []
    for image, record in zip(
        state.images, iter_with_progress(dataset.records, progress), strict=True
    ):
        if any(
            annotation.targets_cell or annotation.plane is not None
            for annotation in record.annotations
        ):
            image_input = read_annotated_input(
                replace(image.record, annotations=record.annotations)
            )
            if image.record.options.crops and len(image_input.selections or ()) == len(
                image_input.stack.planes
            ):
                # The annotated label selects the cell of each crop.
                analysis = Pipeline(state.recipe.segmentation_only).analyse_images(image_input)
                image = image.with_base_labels(LabelIndex.from_labels(analysis.load_labels()))
        state, image = _add_annotations(state, image, record.annotations)
        images.append(image)
    return state.update(images=tuple(images), specimens_known=dataset.specimens_known)


def _load_saved_study(directory: Path, search_root: Path | None, warnings: list[str]) -> StudyState:
    """Load the readable files of a saved study, and append to `warnings` for the others."""
    revision_hash = compute_revision_hash(directory)
    header = _read_header(directory, warnings)

    def is_intact(path: Path, read: Callable[[Path], object]) -> bool:
        """Return whether `path` is usable. Only a saved copy whose size has changed is read."""
        if not path.exists() or path.parent not in (directory / "images", directory / "masks"):
            return path.exists()
        size = header.sizes.get(path.relative_to(directory).as_posix())
        return path.stat().st_size == size or _can_read(path, read)

    # Both are keyed by (path, scene), as in the annotation table.
    images: dict[object, StudyImage] = {}
    missing: dict[object, ImageRecord] = {}
    current_image_key = -1
    for index, stored in enumerate(header.images):
        record = stored.to_record(directory, warnings)
        source = to_absolute_path(record.path), record.source.scene
        image = StudyImage(record.relink_file(search_root).with_source(pixel_digest=""))
        if not is_intact(image.record.path, read_image):
            missing[source] = record
            continue
        is_same_file = (
            not stored.pixel_digest
            or stored.file_digest == image.record.source.compute_file_digest()
        )
        if not is_same_file and image.pixel_digest != stored.pixel_digest:
            warnings.append(f"The pixels of {image.name} have changed since it was annotated.")
            missing[source] = record
            continue
        if record.labels.mask and not is_intact(record.labels.mask, read_labels):
            warnings.append(
                f"The labels of {image.name} are missing or damaged, so it is segmented again."
            )
            image = StudyImage(image.record.drop_labels())
        images[source if source not in images else index] = image
        if index == header.shown:
            current_image_key = image.key
    state = StudyState(
        header.recipe,
        tuple(images.values()),
        specimen_rule=header.specimen_rule,
        classes=header.classes,
        selected_class=next(iter(header.classes), None),
        call_overrides=header.overrules,
        cases=header.cases,
        reader=header.reader,
        blind=header.blind,
        control=header.control,
        positive_control=header.positive_control,
        counting_model=_read_model(directory / COUNTING_MODEL_FILE, header, warnings),
        current_image_key=current_image_key,
        save_directory=directory,
        revision_hashes=(*header.stamps, revision_hash or ""),
        baselines={
            (directory / name).resolve(): Baseline.model_validate(baseline)
            for name, baseline in header.baselines.items()
        },
    )
    rows = _read_rows(directory / SAVED_TABLE, warnings)
    annotated_images = []
    warnings += describe_missing_rows(header, len(rows))
    for record in parse_records(rows, directory, classes=True) if rows else ():
        source = record.path, record.source.scene
        annotations = record.annotations
        record = replace(
            record, name=record.path.stem, specimen=record.specimen or record.path.stem
        )
        if source not in images and (source in missing or not record.path.exists()):
            missing[source] = replace(missing.get(source, record), annotations=annotations)
            continue
        if source not in images:  # a row that the user added to the table
            state = add_image(state, StudyImage(replace(record, annotations=())))
            images[source] = state.images[-1]
        state, images[source] = _add_annotations(state, images[source], annotations)
        annotated_images.append(images[source])
    state = state.with_images(*annotated_images).update(
        missing_images=tuple(missing.values()),
        specimens_known=not rows or any(row.get_text("specimen") for row in rows),
    )
    if model := _read_model(directory / LOADED_MODEL_FILE, header, warnings):
        state = set_loaded_model(state, model).update(recipe=header.recipe)
    return state


def _can_read(path: Path, read: Callable[[Path], object]) -> bool:
    try:
        read(path)
    except CellClassError:
        return False
    return True


def _read_header(directory: Path, warnings: list[str]) -> SavedHeader:
    """Read the header. If it is truncated, fall back to an empty one with the saved recipe."""
    is_complete = (directory / SAVED_HEADER).read_bytes().rstrip().endswith(b"\n}")
    try:
        return cast(SavedHeader, read_saved_header(directory))
    except CellClassError:
        if is_complete or not (directory / RECIPE_FILE).is_file():
            raise
    warnings.append(f"{SAVED_HEADER} is damaged: colours, regions, counts and overrules are lost.")
    return SavedHeader(recipe=get_recipe(directory / RECIPE_FILE), classes={}, images=[])


def _read_rows(path: Path, warnings: list[str]) -> list[Row]:
    table = path.read_bytes() if path.is_file() else b""
    if b"\n" not in table and b"\r" not in table:
        warnings.append(f"{SAVED_TABLE} is missing or empty.")
        return []
    if (complete_rows := drop_truncated_row(table)) == table:
        return read_rows(path)
    warnings.append(f"{SAVED_TABLE} is truncated. Its incomplete last row is skipped.")
    with TemporaryDirectory() as temporary_directory:
        copy = Path(temporary_directory, path.name)
        copy.write_bytes(complete_rows)
        return read_rows(copy)


def _read_model(path: Path, header: SavedHeader, warnings: list[str]) -> Model | None:
    try:
        return load(path) if path.exists() or path.name in header.sizes else None
    except CellClassError as error:
        warnings.append(str(error))
        return None


def _add_annotations(
    state: StudyState, image: StudyImage, annotations: Sequence[Annotation]
) -> tuple[StudyState, StudyImage]:
    """Append `annotations` to `image`, converting each label to a point inside its cell."""
    if labels := [annotation.label for annotation in annotations if annotation.label is not None]:
        image = image.ensure_labels(state.recipe)
    points = (
        find_label_points(image.record.labels.read_mask(), labels)
        if labels and image.label_index is None
        else {}
    )
    located = []
    for annotation in annotations:
        state, name = resolve_class(
            state, annotation.name, is_image_level=not annotation.targets_cell
        )
        plane = annotation.plane or 0
        point = annotation.point
        if annotation.label is not None:
            point = points.get(annotation.label)
            if image.label_index is not None:
                (row,) = image.label_index.find_rows(
                    np.array([plane]), np.array([annotation.label])
                )
                point = None
                if row >= 0:
                    plane, y, x = image.label_index.find_interior_point(row)
                    point = (y, x)
            if point is None:
                raise CellClassError(
                    f"{annotation.origin}: the mask has no label {annotation.label}."
                )
        located.append(
            Annotation(name, annotation.reader, plane if point else annotation.plane, point)
        )
    return state, image.with_record_fields(annotations=(*image.record.annotations, *located))

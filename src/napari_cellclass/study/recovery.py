"""Recovery copies of unsaved studies, stored in the user's state directory."""

import logging
import os
import shutil
import uuid
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.saved_header import SAVED_HEADER, read_saved_header
from napari_cellclass.datasets.table_rows import to_absolute_path
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.filesystem import write_text
from napari_cellclass.io.image_reader import read_labels
from napari_cellclass.pipeline.label_index import LabelIndex
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.load import load_study
from napari_cellclass.study.save import get_state_directory, write_study
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.studies import StudyRegistry
from napari_cellclass.study.study import Study

_SAVE_DIRECTORY_FILE = "saved-to.txt"  # holds the last save directory, restored on recovery


class RecoveryEntry(NamedTuple):
    """A study with unsaved changes. `study` is set if it is open but not current."""

    directory: Path
    modified_at: datetime
    image_names: tuple[str, ...]
    study: Study | None = None

    def describe(self) -> str:
        subject = format_truncated_list(self.image_names, 1) if self.image_names else "no image"
        return f"The study of {subject}, from {self.modified_at:%d %B, %H:%M}, is not saved."


def update_recovery_copy(state: StudyState, progress: Progress = ignore_progress) -> None:
    """Write the recovery copy of `state`, or delete it if there are no unsaved changes."""
    directory = _get_recovery_directory(state)
    if state.has_unsaved_changes:
        get_state_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_study(state, directory, progress, copies_files=False)
        write_text(directory / _SAVE_DIRECTORY_FILE, str(state.save_directory or ""))
    elif any(_has_files_in(image.record, directory) for image in state.images):
        # The files are in use. `list_recovery_entries` later deletes a copy without a header.
        (directory / SAVED_HEADER).unlink(missing_ok=True)
    else:
        delete_recovery_copy(directory)


def list_recovery_entries(studies: StudyRegistry) -> list[RecoveryEntry]:
    """List unsaved studies, newest first, except the current one and those of other processes."""
    entries = [
        RecoveryEntry(
            _get_recovery_directory(study.state),
            datetime.now(),
            tuple(image.name for image in study.images if image.has_edits),
            study,
        )
        for study in studies.open_studies
        if study is not studies.current and study.state.has_unsaved_changes
    ]
    open_ids = {study.state.id for study in studies.open_studies}
    for directory in get_state_directory().glob("unsaved/*-*"):
        process_key, _, study_id = directory.name.partition("-")
        if study_id in open_ids or _is_other_live_process(process_key):
            continue
        try:
            if (header := read_saved_header(directory)) is not None:
                modified_at = datetime.fromtimestamp((directory / SAVED_HEADER).stat().st_mtime)
                names = (
                    image.name
                    for image in header.images
                    if image.pixel_digest or image.path.startswith("images/")
                )
                entries.append(RecoveryEntry(directory, modified_at, tuple(names)))
            elif process_key != _get_process_key(psutil.Process()):
                delete_recovery_copy(directory)
        except FileNotFoundError:  # another window has just recovered it
            continue
        except (CellClassError, OSError) as error:
            logging.getLogger("napari_cellclass").warning(
                "Skipped recovery copy %s: %s", directory, error
            )
    return sorted(entries, key=lambda entry: entry.modified_at, reverse=True)


def load_recovery_copy(
    entry: RecoveryEntry, progress: Progress = ignore_progress
) -> tuple[StudyState, list[str]]:
    """Take ownership of the recovery copy `entry` and load it. Return the state and warnings."""
    study_id = uuid.uuid4().hex[:12]
    directory = entry.directory.with_name(f"{_get_process_key(psutil.Process())}-{study_id}")
    entry.directory.rename(directory)
    state, warnings = load_study(directory, progress=progress)
    save_directory = (
        (directory / _SAVE_DIRECTORY_FILE).read_text("utf-8")
        if (directory / _SAVE_DIRECTORY_FILE).is_file()
        else ""
    )
    images = (_detach_image(image, state, directory) for image in state.images)
    state = state.with_images(*images).update(
        id=study_id,
        save_directory=Path(save_directory) if save_directory else None,
        saved_user_input=None,
    )
    return state, warnings


def _detach_image(image: StudyImage, state: StudyState, directory: Path) -> StudyImage:
    """Load the files of `image` that are in `directory`, which is deleted after the next save."""
    record = image.record
    mask, cell_mask = (
        path and to_absolute_path(path) for path in (record.labels.mask, record.labels.cell_mask)
    )
    image = image.with_source(path=to_absolute_path(record.path)).with_labels(mask=mask)
    if cell_mask is not None and cell_mask.is_relative_to(directory):
        image = image.with_labels(
            cell_mask=None, whole_cells=LabelIndex.from_copy(read_labels(cell_mask))
        )
    if mask is not None and mask.is_relative_to(directory):
        image = image.ensure_labels(state.recipe)
        if image.label_index is not None:
            image = image.with_labels(mask=None)
    if image.record.path.is_relative_to(directory) and not image.is_large:
        image = image.with_source(pixels=image.stack, path=Path(image.name))
    return image


def _has_files_in(record: ImageRecord, directory: Path) -> bool:
    return any(
        path and path.is_relative_to(directory) for path in (record.path, record.labels.mask)
    )


def delete_recovery_copy(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)


def _get_recovery_directory(state: StudyState) -> Path:
    return get_state_directory() / "unsaved" / f"{_get_process_key(psutil.Process())}-{state.id}"


def _get_process_key(process: psutil.Process) -> str:
    # Process ids are reused, especially after the reboot that follows a crash.
    return f"{process.pid}_{int(process.create_time())}"


def _is_other_live_process(process_key: str) -> bool:
    try:
        process = psutil.Process(int(process_key.partition("_")[0]))
        return process.pid != os.getpid() and _get_process_key(process) == process_key
    except psutil.Error, ValueError:
        return False

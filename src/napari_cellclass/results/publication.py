"""Moves staged files into a results directory: all of them, or none.

The list of moves is written first. If the process dies after that, the next one completes them.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from napari_cellclass.io.filesystem import WriteError, write_text
from napari_cellclass.results.output_tree import OutputTree

_JOURNAL = "publishing.json"
_ARCHIVE = "earlier"


class _Journal(BaseModel):
    """All paths are relative to the results directory."""

    moves: list[tuple[str, str]]
    obsolete: list[str]  # files that nothing replaces, and that go to the archive
    archives_replaced: bool


def publish_files(
    results: OutputTree,
    staged: Sequence[OutputTree],
    obsolete: Sequence[Path],
    *,
    archives_replaced: bool,
) -> None:
    """Move the files of the `staged` trees into `results`, and archive the `obsolete` ones."""
    moves = [
        (path.relative_to(results.path).as_posix(), path.relative_to(tree.path).as_posix())
        for tree in staged
        for path in _list_entries(tree)
    ]
    for _, target in moves:
        if "/" not in target:
            _validate_writable(results.path / target)
    names = [path.relative_to(results.path).as_posix() for path in obsolete]
    journal = _Journal(moves=moves, obsolete=names, archives_replaced=archives_replaced)
    write_text(results.state_directory / _JOURNAL, journal.model_dump_json())
    finish_publishing(results)


def is_publishing(results: OutputTree) -> bool:
    return (results.state_directory / _JOURNAL).is_file()


def finish_publishing(results: OutputTree) -> None:
    """Complete the moves of the journal, if there is one. The caller holds the lock."""
    if not is_publishing(results):
        return
    journal = _Journal.model_validate_json((results.state_directory / _JOURNAL).read_bytes())
    try:
        for source, target in journal.moves:
            if (results.path / source).exists():
                _move_to_target(results, source, target, archives=journal.archives_replaced)
        for name in journal.obsolete:
            if (results.path / name).is_file():
                (results.path / name).replace(_prepare_archive_path(results, name))
        (results.state_directory / _JOURNAL).unlink()
    except OSError as error:
        raise WriteError(
            f"The new results in {results.path.name} are complete, but not all in place: "
            f"{error.strerror}. Close its files in other programs, and open or run it again."
        ) from error


def _list_entries(tree: OutputTree) -> list[Path]:
    """Return a tree's files, with each cell store as one entry."""
    stores = tree.state_directory / "cells"
    entries = list[Path]()
    for directory, subdirectories, files in tree.path.walk():
        if directory == stores:
            entries += [directory / name for name in subdirectories]
            subdirectories.clear()
        entries += [directory / name for name in files]
    return entries


def _validate_writable(path: Path) -> None:
    """Raise if `path` is not writable, as on Windows while a spreadsheet has it open."""
    try:
        path.open("rb+").close()
    except FileNotFoundError:
        pass
    except OSError as error:
        raise WriteError(
            f"{path} could not be written: {error.strerror}. The earlier results are unchanged. "
            "Close the file in other programs, and try again."
        ) from error


def _move_to_target(results: OutputTree, source: str, target: str, *, archives: bool) -> None:
    path = results.path / target
    if path.is_dir():
        shutil.rmtree(path)
    elif archives and path.exists() and not path.is_relative_to(results.state_directory):
        archive_path = _prepare_archive_path(results, target)
        archive_path.unlink(missing_ok=True)
        with suppress(OSError):  # a link keeps the file in place until it is replaced
            archive_path.hardlink_to(path)
        if not archive_path.exists():
            path.replace(archive_path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (results.path / source).replace(path)


def _prepare_archive_path(results: OutputTree, name: str) -> Path:
    path = results.state_directory / _ARCHIVE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path

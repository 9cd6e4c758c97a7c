"""Atomic file writes, single-writer locks, file digests and relative paths."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from napari_cellclass.errors import CellClassError

PathLike = str | os.PathLike[str]
_TEMPORARY_PREFIX = ".cellclass-partial-"
# Larger files are identified by size and mtime: hashing a slide would double the I/O.
_MAX_HASHED_BYTES = 64 << 20


@contextmanager
def write_atomically(path: PathLike, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds.

    The file is synced first, or a power failure could leave it empty. A sync takes milliseconds, so
    pass ``durable=False`` for thousands of files: each is then synced only if `path` exists.
    """
    path = Path(path)
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if durable or path.exists():
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(
            f"{path} could not be written: {error.strerror or error}. Nothing was lost; free "
            "some space, close the file in other programs, or choose another folder."
        ) from error


@contextmanager
def acquire_lock(lock_path: Path, error_message: str) -> Iterator[None]:
    """Acquire the file `lock_path`, or raise `CellClassError` with `error_message` if it is held.

    The operating system releases the lock when its process exits, even after a crash.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, timeout=0))
        except Timeout:
            raise CellClassError(error_message) from None
        except OSError as error:
            raise WriteError(f"{lock_path} could not be written: {error.strerror}.") from error
        yield


def compute_file_digest(path: Path) -> str:
    """Return a string that changes when the file or directory at `path` changes."""
    try:
        if path.is_dir():  # an OME-Zarr, which may have a million chunks
            chunks = ((file.name, file.stat()) for file in sorted(path.rglob("*")))
            entries = [(name, status.st_size, status.st_mtime_ns) for name, status in chunks]
            return hashlib.sha256(repr(entries).encode()).hexdigest()
        if path.suffix == ".mrxs":  # whose pixels are in a directory of the same name
            return compute_file_digest(path.with_suffix(""))
        status = path.stat()
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size} bytes of {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "unreadable"


def remove_temporary_files(directory: Path, *, recursive: bool) -> None:
    """Delete the temporary files of killed processes in `directory`, recursively if `recursive`."""
    for path in (directory.rglob if recursive else directory.glob)(f"{_TEMPORARY_PREFIX}*"):
        path.unlink(missing_ok=True)


def sanitize_surrogates(name: str) -> str:
    """Replace the undecodable bytes of the file `name`, which UTF-8 output cannot contain."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def write_text(path: PathLike, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def copy_file(source: Path, target: Path, *, durable: bool = True) -> None:
    with write_atomically(target, durable=durable) as temporary_path:
        shutil.copyfile(source, temporary_path)


class WriteError(CellClassError):
    """An error in writing output. A batch stops on it, whereas it skips an unreadable input."""


def map_to_common_root[PathType: PurePath](
    paths: Iterable[PathType], directories: Iterable[PathType]
) -> dict[PathType, Path]:
    """Map each of `paths` to its path relative to the common ancestor of `directories`.

    Different drives have no common ancestor, so each maps to a directory named after the drive.
    """
    roots: dict[str, PathType] = {}
    for directory in dict.fromkeys(directories):
        root = roots.setdefault(directory.drive.casefold(), directory)
        roots[directory.drive.casefold()] = next(
            filter(directory.is_relative_to, (root, *root.parents))
        )
    relative_paths = {}
    for path in paths:
        root = roots.get(path.drive.casefold(), path.parent)
        drive = "_".join(re.findall(r"\w+", root.drive)) if len(roots) > 1 else ""
        parts = path.parts[len(root.parts) :] if path.is_relative_to(root) else [path.name]
        relative_paths[path] = Path(drive, *parts)
    return relative_paths


def compute_relative_path(path: Path, directory: Path) -> Path | None:
    """Return `path` relative to `directory`, or None if they are on different Windows drives."""
    with suppress(ValueError):
        return Path(os.path.relpath(path.resolve(), directory.resolve()))
    return None

"""Report of how files were read, as summary messages and as a table with one row per file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from napari_cellclass.datasets.discovery import UNSUPPORTED_FORMAT_REASON
from napari_cellclass.errors import format_truncated_list

FILES_TABLE = "files_read.csv"
# Maximum number of file names in one message: by default, and for unsupported formats.
_MAX_LISTED_NAMES = 2
_MAX_LISTED_UNSUPPORTED_NAMES = 20
_MAX_NAME_LENGTH = 38  # characters


class FileReportEntry(NamedTuple):
    file: str
    image: str = ""
    channel: str = ""
    scene: str = ""
    skipped: str = ""  # the reason, if the file is skipped
    plane: str = ""  # its index, if the image's planes have their own files


def describe_files(entries: Sequence[FileReportEntry]) -> Iterator[str]:
    """Yield messages about the `entries` that were paired, split into scenes or skipped."""
    images: dict[str, list[FileReportEntry]] = defaultdict(list)
    skipped: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        if entry.skipped:
            skipped[entry.skipped].append(entry.file)
        elif entry.plane in ("", "0"):
            images[entry.image].append(entry)
    if plane_counts := {entry.image: int(entry.plane) + 1 for entry in entries if entry.plane}:
        name, plane_count = next(iter(plane_counts.items()))
        count = _format_count(len(plane_counts), "image")
        yield f"Joined the z planes or time points of {count}: {name} has {plane_count:,} planes."
    images_by_channels: dict[frozenset[str], list[list[FileReportEntry]]] = defaultdict(list)
    for image_entries in images.values():
        if image_entries[0].channel:
            images_by_channels[frozenset(entry.channel for entry in image_entries)].append(
                image_entries
            )
    for group in images_by_channels.values():
        # A missing file is listed last, so only a complete image has the channels' order.
        first, *others = sorted(group, key=lambda image: not all(entry.file for entry in image))
        channels = ", ".join(entry.channel for entry in first)
        files = " + ".join(_truncate_name(entry.file) for entry in first if entry.file)
        count = _format_count(1 + len(others), "image")
        if len(first) > 1:
            yield f"Paired the channels {channels} in {count}: {first[0].image} is {files}."
        else:
            yield f"Only the listed channel {channels} is read of {count}, such as {files}."
    if scenes := [image_entries[0] for image_entries in images.values() if image_entries[0].scene]:
        files = _format_count(len({entry.file for entry in scenes}), "file")
        name_list = _format_names([scene.image for scene in scenes])
        yield f"Read {_format_count(len(scenes), 'scene')} of {files}: {name_list}."
    for reason, names in skipped.items():
        is_unsupported = reason == UNSUPPORTED_FORMAT_REASON
        max_count = _MAX_LISTED_UNSUPPORTED_NAMES if is_unsupported else _MAX_LISTED_NAMES
        name_list = _format_names(names, max_count)
        yield f"Skipped {_format_count(len(names), 'file')} ({name_list}): {reason}."


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_names(names: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    return format_truncated_list(list(map(_truncate_name, names)), max_count)


def _truncate_name(path: str) -> str:
    """Return the file name of `path`, truncated to fit a dock widget."""
    name = path.rpartition("/")[2]
    return (
        name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 11]}...{name[-8:]}"
    )

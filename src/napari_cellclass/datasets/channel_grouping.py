"""Grouping of single-channel files into multichannel images."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import normpath, relpath
from pathlib import Path
from typing import NamedTuple

from napari_cellclass.datasets import filename_patterns
from napari_cellclass.datasets.discovery import get_image_stem, is_derived_word
from napari_cellclass.datasets.filename_patterns import (
    ChannelMatch,
    get_channel_patterns,
    is_channel_directory,
    match_channel,
    match_directory_channel,
    match_layout_channel,
)
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.image_source import ChannelFile
from napari_cellclass.datasets.layouts import compile_layout, parse_name
from napari_cellclass.datasets.spellings import normalize_spelling
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.channel_joiner import is_one_channel
from napari_cellclass.io.filesystem import compute_relative_path
from napari_cellclass.io.image_reader import read_image

_MAX_NUMBERED_CHANNELS = 8  # larger groups that differ only in a w or c number are wells or cells
_SAMPLE_IMAGE_COUNT = 3


class _MatchedFile(NamedTuple):
    record: ImageRecord
    channel: ChannelMatch


_FileGroup = list[_MatchedFile]


def group_channel_files(
    records: Sequence[ImageRecord], rule: str | None, layout: str | None = None
) -> list[ImageRecord]:
    """Merge the `records` of channel files. Each image takes the position of its first file."""
    merged_records: dict[ImageRecord, ImageRecord] = {}

    def list_ungrouped() -> list[ImageRecord]:
        return [record for record in records if record not in merged_records and not record.stem]

    def merge_images(images: list[_FileGroup]) -> None:
        for image, missing_channels in _find_missing_channels(images):
            merged = _merge_records(image, missing_channels)
            merged_records.update(dict.fromkeys((file.record for file in image), merged))

    if (user_pattern := compile_layout(layout)) and "channel" in user_pattern.groupindex:
        merge_images(_group_by_layout(list_ungrouped(), layout))
    else:
        for pattern in get_channel_patterns(rule):
            images = _group_by_pattern(ungrouped := list_ungrouped(), pattern)
            merge_images(images if rule else _reject_false_groups(images, pattern, ungrouped))
        if rule is None:
            merge_images(_group_by_directory(list_ungrouped()))
    return list(dict.fromkeys(merged_records.get(record, record) for record in records))


def _group_by_pattern(records: Iterable[ImageRecord], pattern: re.Pattern[str]) -> list[_FileGroup]:
    """Group the files whose names differ only in the channel and whose table values agree."""
    images: dict[object, _FileGroup] = defaultdict(list)
    unmatched = []
    for record in records:
        if channel := match_channel(get_image_stem(record.path), pattern):
            images[_get_image_key(record, channel)].append(_MatchedFile(record, channel))
        else:
            unmatched.append(record)
    # The list of stains is incomplete, so any word at a counterstain's position is a marker.
    for record in unmatched if pattern is filename_patterns.STAIN_PATTERN and images else ():
        stem = get_image_stem(record.path)
        for word in re.finditer(r"[-_. ]+([^\W\d_][^\W_]+)", stem):
            channel = ChannelMatch(word[1], "", stem[: word.start()], stem[word.end() :])
            image = images.get(_get_image_key(record, channel), [])
            if any(file.channel.is_counterstain for file in image) and not is_derived_word(word[1]):
                image.append(_MatchedFile(record, channel))
                break
    return _sort_channels(images.values())


def _group_by_layout(records: Iterable[ImageRecord], layout: str | None) -> list[_FileGroup]:
    """Group the files whose paths differ only in the group `channel` of the user's `layout`."""
    images: dict[object, _FileGroup] = defaultdict(list)
    for record in records:
        name = parse_name(record.path.with_suffix("").as_posix(), layout)
        if channel := match_layout_channel(name):
            directory, _, stem = channel.before.rpartition("/")
            relative = Path(relpath(directory or "/", record.path.parent)).as_posix()
            channel = channel._replace(before=stem, directory="" if relative == "." else relative)
            images[_get_image_key(record, channel)].append(_MatchedFile(record, channel))
    return _sort_channels(images.values())


def _group_by_directory(records: Iterable[ImageRecord]) -> list[_FileGroup]:
    """Group the files of one name in sibling directories that are named like channels."""
    images: dict[object, _FileGroup] = defaultdict(list)
    for record in records:
        if not is_derived_word(directory := record.path.parent.name):
            channel = match_directory_channel(directory, get_image_stem(record.path))
            images[_get_image_key(record, channel)].append(_MatchedFile(record, channel))
    channel_directories = {
        file.record.path.parent
        for image in images.values()
        if len(image) > 1
        # Any word beside a counterstain is a marker.
        if any(file.channel.is_counterstain for file in image)
        or all(is_channel_directory(file.record.path.parent.name) for file in image)
        for file in image
    }
    return _sort_channels(
        image for image in images.values() if image[0].record.path.parent in channel_directories
    )


def _sort_channels(images: Iterable[_FileGroup]) -> list[_FileGroup]:
    """Sort each image's files, and omit the groups in which a channel occurs twice."""
    return [
        sorted(image, key=lambda file: file.channel.sort_key)
        for image in images
        if len(_get_channel_names(image))
        == len({file.channel.number or file.channel.name for file in image})
        and len(_get_channel_names(image)) == len(image)
    ]


def get_image_path(record: ImageRecord) -> Path:
    """Return the path that the image would have as one file, before output names are assigned."""
    if not record.stem:
        return record.path
    return Path(normpath(record.path.parent / (record.stem + record.path.suffix)))


def _get_image_key(record: ImageRecord, channel: ChannelMatch) -> object:
    directory = normpath(record.path.parent / channel.directory)
    return directory, get_group_key(record), channel.before, channel.after


def get_group_key(record: ImageRecord) -> object:
    """Return the values that all files of one image share, apart from their names."""
    classes = frozenset(
        annotation.name for annotation in record.annotations if not annotation.targets_cell
    )
    table_values = (
        normalize_spelling(record.specimen),
        record.labels.mask,
        record.options.pixel_size,
        record.options.positive,
        classes,
    )
    return record.path.suffix.lower(), record.source.scene, table_values


def _get_channel_names(image: _FileGroup) -> frozenset[str]:
    return frozenset(file.channel.name.casefold() for file in image)


def _reject_false_groups(
    images: list[_FileGroup], pattern: re.Pattern[str], records: Sequence[ImageRecord]
) -> list[_FileGroup]:
    """Return `images`, or [] if the apparent channels are wells, cells or RGB photographs."""
    multichannel_images = [image for image in images if len(image) > 1]
    is_c_pattern = pattern in (filename_patterns.C_NUMBER_PATTERN, filename_patterns.FIJI_PATTERN)
    if not multichannel_images:
        return []
    first = min(
        (image[0].channel for image in multichannel_images), key=lambda channel: channel.sort_key
    )
    is_ambiguous = is_c_pattern and _can_be_well(first)
    if is_ambiguous and _is_well(first, records):
        return []
    if (is_c_pattern or pattern is filename_patterns.W_NUMBER_PATTERN) and max(
        map(len, multichannel_images)
    ) > _MAX_NUMBERED_CHANNELS:
        return []
    sampled_images = multichannel_images[:: -(-len(multichannel_images) // _SAMPLE_IMAGE_COUNT)]
    if all(
        _has_separate_images(image, require_equal_shape=is_c_pattern) for image in sampled_images
    ):
        return []
    if is_ambiguous and len(multichannel_images) == 1 and first.before and first.name.isupper():
        first_name, second_name = (file.record.path.name for file in multichannel_images[0][:2])
        raise CellClassError(
            f"{first_name} and {second_name} could be two wells, or two channels of one image. "
            r'Pass --channels-from none for wells, or --channels-from "C\d" for channels (in '
            "Python, channels_from; in the panel, Channel files)."
        )
    return images


def _can_be_well(channel: ChannelMatch) -> bool:
    """Return whether `channel` could be a well name.

    Plates have no column 0, and a well does not occur with another well or a z or time index.
    """
    has_stack_index = re.search(r"(?<![a-z])(xy|[zt])\d", channel.image_stem, re.IGNORECASE)
    return (
        int(channel.name[1:]) > 0
        and not has_stack_index
        and not parse_name(channel.image_stem).well
    )


def _is_well(first: ChannelMatch, records: Sequence[ImageRecord]) -> bool:
    """Return whether `first`, such as C1, is in plate row C, by its format or by other rows."""
    row_pattern = re.compile(
        rf"{re.escape(first.before)}[-_. ]?[abd-p]\d\d?(?![^\W_])", re.IGNORECASE
    )
    return bool(
        len(first.name) > len("C1")
        or re.search(r"(well|plate)[-_ ]?\d*$", first.before, re.IGNORECASE)
        or re.match(r"[-_]?(s|f|site|field)[-_]?\d|\d\d?$", first.after, re.IGNORECASE)
        or any(row_pattern.match(record.path.stem) for record in records)
    )


def _has_separate_images(image: _FileGroup, *, require_equal_shape: bool) -> bool:
    """Return whether the files are RGB or, if `require_equal_shape`, unequal in shape."""
    with suppress(CellClassError):  # a corrupt file is reported when it is read
        stacks = [
            read_image(file.record.path, scene=file.record.source.scene) for file in image[:2]
        ]
        shapes_differ = require_equal_shape and stacks[0].label_shape != stacks[1].label_shape
        return shapes_differ or not any(is_one_channel(stack.planes[0]) for stack in stacks)
    return False


def _find_missing_channels(images: list[_FileGroup]) -> Iterator[tuple[_FileGroup, list[str]]]:
    """Yield each image with the channels that it lacks relative to others in its directory.

    The only image of a directory is compared with all `images`. A single file that has no peer with
    more channels is not a channel file, and is omitted.
    """
    channel_set_counts: dict[Path | None, Counter[frozenset[str]]] = defaultdict(Counter)
    spellings = {
        file.channel.name.casefold(): file.channel.name for image in images for file in image
    }
    for image in images:
        for scope in (image[0].record.path.parent, None):
            channel_set_counts[scope][_get_channel_names(image)] += 1
    for image in images:
        channel_names = _get_channel_names(image)
        peers = channel_set_counts[image[0].record.path.parent]
        peers = peers if peers.total() > 1 else channel_set_counts[None]
        # A channel that only a few images have in addition is not missing from the others.
        supersets = [
            channel_set
            for channel_set in peers
            if channel_set > channel_names
            and (len(channel_names) == 1 or peers[channel_set] >= peers[channel_names])
        ]
        if supersets or len(channel_names) > 1:
            missing_names = sorted(channel_names.union(*supersets) - channel_names)
            yield image, [spellings[name] for name in missing_names]


def _merge_records(image: _FileGroup, missing_channels: list[str]) -> ImageRecord:
    first, channel = image[0]
    directory = first.path.resolve().parent
    image_directory = Path(normpath(first.path.parent / channel.directory))
    files = [
        ChannelFile(file_channel.name, compute_relative_path(record.path, directory) or record.path)
        for record, file_channel in image
    ]
    # A table may repeat a cell's row for each of its files.
    annotations = {
        annotation._replace(origin=""): annotation
        for file in image
        for annotation in file.record.annotations
    }
    return replace(
        first,
        stem=posixpath.join(channel.directory, channel.image_stem or image_directory.name),
        annotations=tuple(annotations.values()),
    ).with_source(channel_files=(*files, *map(ChannelFile, missing_channels)))

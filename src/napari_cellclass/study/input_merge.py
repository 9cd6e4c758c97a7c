"""Three-way merge of a study's reader input with that of a results directory."""

from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path

from napari_cellclass.assays.base import CallOverride
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.image.regions import Region
from napari_cellclass.models.model import Model
from napari_cellclass.pipeline.label_edits import Point
from napari_cellclass.results.call_overrides import describe_stale_call
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.merging import iter_conflicts, merge_entries
from napari_cellclass.results.reader_input import Baseline, ImageEntry, ReaderInput, StoredCount
from napari_cellclass.results.tables import SpecimenTables
from napari_cellclass.study.cell_source import get_cell_source
from napari_cellclass.study.classes import add_classes
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.specimens import get_published_summary
from napari_cellclass.study.state import StudyState

_MAX_LISTED_CONFLICTS = 3
_EMPTY_ENTRY = ImageEntry(path="")


def apply_published_calls(
    current: StudyState, written: StudyState, directory: Path, baseline: Baseline
) -> StudyState:
    """Apply the calls of `baseline` to `current`, except those changed since `written`."""
    changed_calls = {
        specimen: value
        for specimen, value in current.call_overrides.items()
        if value != written.call_overrides.get(specimen)
    }
    stale_calls = {
        specimen: value
        for specimen, value in written.call_overrides.items()
        if value.call and not written.get_active_override(specimen)
    }
    baselines = {
        path: value for path, value in current.baselines.items() if path != directory.resolve()
    }
    return current.update(
        call_overrides=stale_calls | baseline.calls | changed_calls,
        baselines=baselines | {directory.resolve(): baseline},
    )


def merge_calls(
    state: StudyState, baseline_calls: Mapping[str, CallOverride], tables: SpecimenTables
) -> tuple[list[str], list[str]]:
    """Write calls that differ from `baseline_calls` to `tables`.

    Return the conflict messages and the stale-call warnings.
    """
    stored_calls = tables.overrides.get_portable_overrides()
    conflicts, stale_warnings = [], []
    for specimen, local_call in state.call_overrides.items():
        if local_call == baseline_calls.get(specimen) or not tables.has_specimen(specimen):
            continue
        stored_call = stored_calls.get(specimen)
        is_current = tables.overrides.get_pixel_digests(specimen) in (local_call.pixels, ())
        if (
            stored_call
            and stored_call != baseline_calls.get(specimen)
            and (stored_call.call, stored_call.titre) != (local_call.call, local_call.titre)
        ):
            conflicts.append(
                f"{specimen} was called '{stored_call.call}' there by "
                f"{stored_call.reader or 'another reader'}"
            )
        elif is_current or not local_call.call or state.get_active_override(specimen):
            tables.record_call(specimen, local_call)
        else:
            stale_warnings.append(describe_stale_call(specimen))
    return conflicts, stale_warnings


def merge_records(base: ImageRecord, local: ImageRecord, remote: ImageRecord) -> ImageRecord:
    """Return `local` with the reader input that `remote` has changed since `base`."""
    entries = (_build_entry(record, record.regions) for record in (base, local, remote))
    return _apply_entry(merge_entries(*entries), local)


class InputMerger:
    """Three-way merge of a study's input with a directory's. The caller holds the lock."""

    def __init__(
        self, state: StudyState, model: Model, directory: ResultDirectory, base: Baseline
    ) -> None:
        self.state = state
        self._model = model
        self._directory = directory
        self._base = base
        self.entries: dict[str, ImageEntry] = {}
        self.calls: dict[str, CallOverride] = {}
        self.warnings: list[str] = []

    def merge_images(
        self, records: list[ImageRecord], images: list[StudyImage]
    ) -> tuple[list[ImageRecord], ReaderInput]:
        """Return the merged `records` and reader input. `images` match the leading `records`."""
        state = self.state
        stored_input = self._directory.read_reader_input()
        matches, _ = self._directory.match_entries(stored_input, records)
        merged_records, merged_images, conflicts = [], [], []
        changed_specimens = set()
        for index, record in enumerate(records):
            image = images[index] if index < len(images) else None
            base = self._base.entries.get(record.stem, _EMPTY_ENTRY)
            stored_entry = matches.get(record.stem, _EMPTY_ENTRY)
            has_changed_regions = record.regions != self._base.regions.get(record.stem, ())
            local_entry = _build_entry(
                record, record.regions if has_changed_regions else base.regions
            )
            conflicts += [
                f"{record.name}: {conflict}"
                for conflict in iter_conflicts(
                    base, local_entry, stored_entry, partial(self._get_cell_key, image)
                )
            ]
            entry = merge_entries(base, local_entry, stored_entry)
            merged_records.append(_apply_entry(entry, record))
            if image is not None and merged_records[-1] != record:
                merged_images.append(image.with_record(_apply_entry(entry, image.record)))
            if _apply_entry(stored_entry, record) != merged_records[-1] or has_changed_regions:
                changed_specimens.add(record.specimen)
            if not entry.is_empty:
                self.entries[record.stem] = self._add_image_identity(
                    entry, record, image, stored_entry
                )
        _raise_on_conflicts(conflicts, self._directory)
        state = state.with_images(*merged_images)
        state = state.with_images(
            *state.ensure_labels(
                [state.get_latest_image(image) for image in images if image.label_index is not None]
            )
        )
        class_names = sorted(
            {annotation.name for image in merged_images for annotation in image.record.annotations}
        )
        state = add_classes(
            state, (name for name in class_names if not state.assay.is_control(name))
        )
        readers = tuple(dict.fromkeys([state.reader, *stored_input.readers, *state.reader_order]))
        self.state = state
        replaced_ids = set(map(id, matches.values()))
        counts = {
            name: count
            for name, count in stored_input.counts.items()
            if name not in changed_specimens
        }
        changed_cases = {
            name: case for name, case in state.cases.items() if case != self._base.cases.get(name)
        }
        return merged_records, stored_input.with_fields(
            cases=stored_input.cases | changed_cases,
            readers=readers,
            colours=stored_input.colours | dict(state.classes),
            images=(
                *(entry for entry in stored_input.images if id(entry) not in replaced_ids),
                *self.entries.values(),
            ),
            counts=counts | self._select_opened_counts(),
        )

    def merge_calls(self, tables: SpecimenTables) -> None:
        conflicts, self.warnings = merge_calls(self.state, self._base.calls, tables)
        _raise_on_conflicts(conflicts, self._directory)
        self.calls = tables.overrides.get_portable_overrides()

    def _select_opened_counts(self) -> dict[str, StoredCount]:
        state = self.state
        changed_specimens = {
            image.record.specimen
            for image in state.images
            if not get_published_summary(state, image, self._model)
        }
        return (
            {
                name: count
                for name, count in state.opened_run.counts.items()
                if name not in changed_specimens
            }
            if state.opened_run
            else {}
        )

    def _get_cell_key(self, image: StudyImage | None, point: Point) -> Hashable:
        if image is None or image.record.options.crops:
            return point[0] if image else point
        return get_cell_source(self.state, image, self._model).get_cell_at(point) or point

    def _add_image_identity(
        self,
        entry: ImageEntry,
        record: ImageRecord,
        image: StudyImage | None,
        stored_entry: ImageEntry,
    ) -> ImageEntry:
        fields = {
            "path": self._directory.format_path(record.path),
            "scene": record.source.scene,
            "stem": record.stem,
        }
        if image is not None:
            file_digest = (
                record.source.compute_file_digest() if record.source.pixels is None else ""
            )
            return entry.model_copy(
                update=fields | {"pixel_digest": image.pixel_digest, "file_digest": file_digest}
            )
        summary = (
            self.state.opened_run.summaries.get(record.stem) if self.state.opened_run else None
        )
        digests = {
            "pixel_digest": summary.pixels if summary else stored_entry.pixel_digest,
            "file_digest": stored_entry.file_digest,
        }
        return entry.model_copy(update=fields | digests)


def _raise_on_conflicts(conflicts: list[str], directory: ResultDirectory) -> None:
    if conflicts:
        raise CellClassError(
            f"Another reader has made conflicting changes in {directory.path.name}, so nothing was "
            f"written. {format_truncated_list(conflicts, _MAX_LISTED_CONFLICTS)}. "
            "Undo your changes to these, or export to another folder."
        )


def _build_entry(record: ImageRecord, regions: tuple[Region, ...] | None) -> ImageEntry:
    return ImageEntry.model_construct(
        path="",
        annotations=record.annotations,
        checks=record.checks,
        squares=record.squares,
        label_edits=record.label_edits,
        regions=regions,
    )


def _apply_entry(entry: ImageEntry, record: ImageRecord) -> ImageRecord:
    if entry.regions is not None and entry.regions != record.regions:
        record = record.with_regions(entry.regions)
    return entry.apply_to(record)

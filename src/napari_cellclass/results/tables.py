"""The files that span a run's specimens: their tables and the report."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

import pandas as pd

from napari_cellclass._utils.palette import assign_colours
from napari_cellclass._utils.progress import log_warnings
from napari_cellclass.assays.base import Assay, CallOverride, get_current_time
from napari_cellclass.errors import CellClassError, format_truncated_list
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.io.table_writer import write_csv, write_workbook
from napari_cellclass.models.loading import load
from napari_cellclass.models.model import Model
from napari_cellclass.results.call_overrides import (
    CallOverrides,
    create_override,
    validate_control_call,
)
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.manifest import Manifest
from napari_cellclass.results.output_tree import OutputTree
from napari_cellclass.results.overview import SvgOverlay
from napari_cellclass.results.reader_input import ReaderInput
from napari_cellclass.results.record import Signature
from napari_cellclass.results.report import MAX_DETAILED_SPECIMENS, write_report
from napari_cellclass.results.specimens import Specimen, call_specimen
from napari_cellclass.results.summaries import EXAMPLES_PER_CLASS, MAX_MITOSES, ImageSummary

_MAX_LISTED_NAMES = 5
_OVERLAYS_PER_SPECIMEN = 2
_MAX_OVERLAYS_WITH_REGIONS = 12
_SERIES_COLUMNS = ["titre", "model_call", "reader", "confirmed"]  # which a single dilution lacks


class SpecimenTables:
    """A run's specimens, from its tasks' summaries and the readers' calls."""

    def __init__(
        self,
        directory: ResultDirectory,
        manifest: Manifest,
        model: Model,
        reader_input: ReaderInput,
        tasks: Mapping[str, OutputTree],
    ) -> None:
        """`tasks` maps each task name to the tree that contains its summaries."""
        self._manifest = manifest
        self._model = model
        self._reader_input = reader_input
        self.record = reader_input.record
        self._trees = tasks
        self._assay = model.create_assay(manifest.control, manifest.recipe)
        self._summaries: dict[str, list[ImageSummary]] = defaultdict(list)
        self._tasks: dict[str, dict[str, None]] = defaultdict(dict)
        for task, tree in tasks.items():
            for summary in tree.read_summaries(task) or ():
                self._summaries[summary.specimen].append(summary.strip_images())
                self._tasks[summary.specimen][task] = None
        summaries = (summary for group in self._summaries.values() for summary in group)
        self._control_kinds = manifest.control_specimens
        self.overrides = CallOverrides(reader_input.calls, directory.path, manifest, summaries)

    def has_specimen(self, name: str) -> bool:
        return name in self._summaries

    def answer_specimen(self, specimen: str, call: str, reader: str, note: str, titre: str) -> None:
        """Record `call` in the model's spelling. An empty `call` withdraws the answer."""
        if not self.has_specimen(specimen):
            raise CellClassError(f"These results have no specimen '{specimen}'.")
        known_call = self._assay.find_call(call, self._model.classes)
        previous = self.overrides.active.get(specimen)
        override = create_override(self._assay, previous, known_call or call, reader, note, titre)
        self.record_call(specimen, override)
        if call and known_call is None:
            log_warnings([f"'{call}' is not one of the model's classes, and is recorded as typed."])
        if call and not override.reader:
            log_warnings([f"The call of {specimen} has no reader's name, so it cannot be signed."])

    def record_call(self, specimen: str, override: CallOverride) -> None:
        """Make `override` the call of `specimen`, and append it to the record."""
        validate_control_call(self._assay, self._control_kinds, specimen, override.call)
        pixels = self.overrides.get_pixel_digests(specimen)
        previous = self.overrides.active.get(specimen)
        if override.call or override.replaced or previous:
            self.record = self.record.with_answers(specimen, pixels, previous, override)
        self.overrides.set_call(specimen, override.model_copy(update={"replaced": ()}))

    def sign_run(self, reader: str) -> None:
        """Add the signature of `reader`. Raise if an answer is missing or has no reader."""
        if not (reader := " ".join(reader.split())):
            raise CellClassError("A signature needs the reader's name.")
        specimens = map(self._call_specimen, self._summaries)
        if names := [
            item.name for item in specimens if item.needs_review and not item.call_override
        ]:
            raise CellClassError(
                "Before signing, give an answer for "
                f"{format_truncated_list(names, _MAX_LISTED_NAMES)}. "
                "The answer review keeps a specimen undecided."
            )
        if names := [
            name for name, override in self.overrides.active.items() if not override.reader
        ]:
            raise CellClassError(
                f"The answer for {format_truncated_list(names, _MAX_LISTED_NAMES)} has no reader's "
                "name. Before signing, give it again with one."
            )
        signature = Signature(
            reader=reader, time=get_current_time(), answer_count=len(self.record.answers)
        )
        self.record = self.record.model_copy(
            update={"signatures": (*self.record.signatures, signature)}
        )

    def get_reader_input(self) -> ReaderInput:
        """Return the reader input with the current call overrides."""
        return self._reader_input.with_fields(calls=self.overrides.to_stored(), record=self.record)

    def write_tables(self, tree: OutputTree) -> pd.DataFrame:
        """Write the tables and the report, and return the table of specimens.csv."""
        model = self._model
        assay = self._assay
        specimens = list(map(self._call_specimen, self._summaries))
        counted = (name for specimen in specimens for name in specimen.cell_counts.counts)
        known_colours = self._reader_input.colours | model.colours
        colours = assign_colours(dict.fromkeys([*model.classes, *counted]), known_colours)
        classes = list(colours)
        table = pd.DataFrame([specimen.to_row(classes, assay) for specimen in specimens])
        write_csv(tree.path / "specimens.csv", table)
        write_workbook(tree.path / "specimens.xlsx", table)
        frames = pd.DataFrame(
            {"image": image, "frame": index, **frame.to_row(classes, assay)}
            for specimen in specimens
            for image, index, frame in specimen.frames
        )
        dilutions = pd.DataFrame(
            {"specimen": specimen.name, "dilution": dilution, **well.to_row(classes, assay)}
            for specimen in specimens
            for dilution, well in specimen.wells
        )
        optional_tables = {
            "answers.csv": self.record.to_table(),
            "frames.csv": frames.drop(columns="images", errors="ignore"),
            "dilutions.csv": dilutions.drop(columns=_SERIES_COLUMNS, errors="ignore"),
            "regions.csv": pd.DataFrame(
                row for specimen in specimens for row in specimen.iter_region_rows(classes, assay)
            ),
        }
        for name, rows in optional_tables.items():
            if len(rows):
                write_csv(tree.path / name, rows)
        specimens.sort(key=lambda specimen: not specimen.needs_review)
        read_task = lru_cache(maxsize=2)(lambda task: self._trees[task].read_summaries(task))
        detailed = (
            (
                specimen,
                *_collect_report_images(
                    specimen, map(read_task, self._tasks[specimen.name]), assay
                ),
            )
            for specimen in specimens[:MAX_DETAILED_SPECIMENS]
        )
        write_report(
            tree.path / "report.html",
            specimens,
            detailed,
            self._manifest,
            model,
            assay,
            colours,
            self.record,
        )
        return table

    def _call_specimen(self, name: str) -> Specimen:
        stored = self._reader_input.counts.get(name)
        is_current = stored and stored.pixels in ((), self.overrides.get_pixel_digests(name))
        count = stored.count if stored and is_current else None
        specimen = call_specimen(
            name, self._summaries[name], self._assay, self.overrides.active.get(name), count
        )
        specimen.answers = self.record.list_answers(name, self.overrides.get_pixel_digests(name))
        case = self._reader_input.cases.get(name)
        if case and set(case.pixels) & set(self.overrides.get_pixel_digests(name)):
            specimen.case = case
        return specimen


def overrule(
    results: PathLike,
    specimen: str,
    call: str | None,
    *,
    reader: str = "",
    note: str = "",
    titre: str = "",
) -> pd.DataFrame:
    """Record a reader's call. Reruns keep it while the pixels are the same.

    Parameters
    ----------
    results : folder
        The output directory of `predict`. Its tables and its report are rewritten.
    specimen : str
        The specimen's name in specimens.csv.
    call : str or None
        The model's call confirms it, any other overrules it, and None removes a reader's call.
    reader : str
        The reader's name. A call without one cannot be signed.
    note : str
        The reason for the call. An amendment to signed results needs it, and the reader.
    titre : str
        Overrides the titre of a dilution series, for example 1:320. By default, a change of
        pattern keeps the titre of the previous answer.

    Returns
    -------
    DataFrame
        The table of specimens.csv.
    """
    call = (call or "").strip()
    return _edit_tables(
        results, lambda tables: tables.answer_specimen(specimen, call, reader, note, titre)
    )


def sign_results(results: PathLike, reader: str) -> None:
    """Sign a run. No run or export can then replace it, and a changed call is an amendment.

    Parameters
    ----------
    results : folder
        The output directory of `predict`, in which every specimen to review has an answer.
    reader : str
        The name of the reader who signs.
    """
    _edit_tables(results, lambda tables: tables.sign_run(reader))


def _edit_tables(results: PathLike, edit: Callable[[SpecimenTables], None]) -> pd.DataFrame:
    directory = ResultDirectory(results)
    directory.read_manifest()  # before a lock is left in a directory that holds no results
    with directory.lock():
        tables = open_tables(directory)
        edit(tables)
        return publish_calls(directory, tables)


def open_tables(directory: ResultDirectory) -> SpecimenTables:
    """Return the specimens of the published run."""
    manifest = directory.read_manifest()
    if manifest.step != "predict":
        raise CellClassError("These results hold no calls: they were not made by predict.")
    if not all(directory.get_summaries_path(task).exists() for task in manifest.tasks):
        raise CellClassError("The run that writes these results is unfinished. Run it again first.")
    model = load(directory.model_path)
    tasks = dict.fromkeys(manifest.tasks, directory)
    return SpecimenTables(directory, manifest, model, directory.read_reader_input(), tasks)


def publish_calls(directory: ResultDirectory, tables: SpecimenTables) -> pd.DataFrame:
    """Store the calls of `tables` and publish the updated files. The caller holds the lock."""
    staged = directory.stage_tables()
    table = tables.write_tables(staged)
    directory.write_reader_input(tables.get_reader_input())
    directory.publish_tables(staged)
    return table


def _collect_report_images(
    specimen: Specimen, tasks: Iterable[list[ImageSummary] | None], assay: Assay
) -> tuple[list[tuple[str, str, SvgOverlay | None]], dict[str, list[str]], list[str]]:
    """Return the first overlays of `specimen`, its thumbnails by class, and its findings."""
    overlays: list[tuple[str, str, SvgOverlay | None]] = []
    examples: dict[str, list[str]] = defaultdict(list)
    finding_uris: list[str] = []
    unstained = {dilution for dilution, well in specimen.wells if assay.is_control(well.call.call)}
    summaries = (item for task in tasks for item in task or () if item.specimen == specimen.name)
    for summary in (
        sorted(summaries, key=lambda item: item.dilution or 0) if specimen.wells else summaries
    ):
        is_negative = assay.is_control(specimen.call.call) or summary.dilution in unstained
        image_uri = summary.picture if is_negative else summary.overlay
        max_overlays = (
            _MAX_OVERLAYS_WITH_REGIONS if summary.region_classes else _OVERLAYS_PER_SPECIMEN
        )
        if image_uri and len(overlays) < max_overlays:
            overlays.append((summary.name, image_uri, summary.frame))
        if not is_negative:
            is_other_hot_spot = summary.tally.hot_spot not in (None, specimen.cell_counts.hot_spot)
            if not is_other_hot_spot:
                finding_uris = (finding_uris + summary.mitoses + summary.findings)[:MAX_MITOSES]
            for name, thumbnails in summary.examples.items():
                examples[name] = (examples[name] + thumbnails)[:EXAMPLES_PER_CLASS]
    return overlays, examples, finding_uris

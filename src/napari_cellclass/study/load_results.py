"""Opening the results of a run as a study, with the input that its readers have given."""

from pathlib import Path

from napari_cellclass.models.loading import load
from napari_cellclass.results.call_overrides import CallOverrides
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.reader_input import Baseline
from napari_cellclass.results.summaries import ImageSummary
from napari_cellclass.study.classes import (
    add_classes,
    add_pattern_classes,
    set_loaded_model,
)
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.state import OpenedRun, StudyState


def load_results(
    directory: ResultDirectory, search_root: Path | None, warnings: list[str]
) -> StudyState:
    manifest = directory.read_manifest()
    reader_input = directory.read_reader_input()
    records = [
        record.relink_file(search_root) for record in directory.read_records(manifest, warnings)
    ]
    entries, match_warnings = directory.match_entries(reader_input, records)
    warnings += match_warnings
    records = [
        entries[record.stem].apply_to(record) if record.stem in entries else record
        for record in records
    ]
    summaries = {summary.stem: summary for summary in directory.iter_summaries(manifest.tasks)}
    images, missing = [], []
    user_inputs: dict[int, object] = {}
    for record in records:
        image = StudyImage(record)
        summary = summaries.get(record.stem)
        if not record.path.exists() or (
            record.labels.mask is None and not (summary and summary.cells)
        ):
            missing.append(record)
        elif record.labels.mask is not None and _has_changed_pixels(
            image, record.labels.mask, summary
        ):
            warnings.append(f"{image.name} has changed since the run, so it is analysed again.")
            images.append(StudyImage(record.drop_labels().with_labels(store=None)))
            user_inputs[images[-1].key] = None
        else:
            images.append(image)
            user_inputs[image.key] = image.user_input if record.labels.labels_key else None
    model = load(directory.model_path) if manifest.step == "predict" else None
    overrides = CallOverrides(reader_input.calls, directory.path, manifest, summaries.values())
    counts = {
        specimen: stored
        for specimen, stored in reader_input.counts.items()
        if stored.pixels in ((), overrides.get_pixel_digests(specimen))
    }
    regions = {record.stem: record.regions for record in records}
    baseline = Baseline(
        regions=regions,
        entries=entries,
        calls=overrides.get_portable_overrides(),
        cases=reader_input.cases,
        readers=reader_input.readers,
    )
    state = StudyState(
        manifest.recipe,
        tuple(images),
        tuple(missing),
        specimen_rule=manifest.specimen_rule,
        call_overrides=baseline.calls,
        cases=reader_input.cases,
        control=manifest.control,
        positive_control=manifest.positive_control,
        opened_run=OpenedRun(
            directory.path,
            model,
            manifest.recipe,
            user_inputs,
            summaries,
            counts,
            manifest.control_specimens,
            reader_input.record,
        ),
        baselines={directory.path.resolve(): baseline},
    )
    if model is not None:
        state = set_loaded_model(state, model).update(recipe=manifest.recipe)
        if state.assay.control:
            state = add_pattern_classes(state)
    names = dict.fromkeys(
        annotation.name for record in records for annotation in record.annotations
    )
    state = add_classes(state, (name for name in names if not state.assay.is_control(name)))
    colours = {
        name: reader_input.colours.get(name, colour) for name, colour in state.classes.items()
    }
    return state.update(classes=colours | (model.colours if model and model.classes else {}))


def _has_changed_pixels(image: StudyImage, labels_path: Path, summary: ImageSummary | None) -> bool:
    """Return whether the pixels differ from `summary`. Read only files newer than the labels."""
    file_stats = [path.stat() for path in image.record.source.files if path.exists()]
    is_newer = any(
        max(file_stat.st_mtime_ns, file_stat.st_ctime_ns) > labels_path.stat().st_mtime_ns
        for file_stat in file_stats
    )
    return bool(summary and summary.pixels and is_newer and image.pixel_digest != summary.pixels)

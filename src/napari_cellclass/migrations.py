"""Converts what earlier releases stored to the current format, as it is loaded.

Format 1 is that of 0.1.0, and format 2 that of 0.2.0. Each function takes parsed JSON, returns it
in the current format, and changes no file. No other module tests a format number.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import Region
from napari_cellclass.image.stack import StackKind
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS, read_archive
from napari_cellclass.io.image_reader import read_labels
from napari_cellclass.io.table_writer import unescape_formula
from napari_cellclass.pipeline.label_index import LabelIndex

FORMAT = 3  # of saved studies and of results; models are unchanged since format 2
SEGMENTED = "segmented"  # the `labels_key` of labels that a batch run segmented
_CLOCK_RESOLUTION = 2  # seconds, on the coarsest file systems

type Json = dict[str, Any]


def migrate_model_defaults(
    stored_format: int, version: str, segmenters: tuple[str, ...]
) -> tuple[StackKind | None, tuple[str, ...]]:
    """Return how a model reads a stack of unspecified kind, and its training segmenters."""
    return ("planes", (f"version {version}",)) if stored_format == 1 else (None, segmenters)


def migrate_saved_header(header: Json) -> Json:
    stored_format = header.get("format", 1)
    if stored_format >= FORMAT:
        return header
    images = [_migrate_image(image, stored_format) for image in header["images"]]
    images = [
        image | {"labels_key": SEGMENTED} if image.get("store") else image for image in images
    ]
    return header | {"format": FORMAT, "images": images}


def migrate_manifest(manifest: Json, state_directory: Path) -> Json:
    """Migrate run.json. The images' names were only in the tasks' summaries."""
    stored_format = manifest.get("format", 1)
    if stored_format >= FORMAT:
        return manifest
    tasks = manifest.get("tasks") or manifest["parts"]
    names = {
        summary["stem"]: summary["name"] for _, summary in _iter_summaries(state_directory, tasks)
    }
    images = []
    for image in manifest["images"]:
        name = names.get(image["stem"], image["stem"] + Path(image["path"]).suffix)
        fields = {"name": name, "crops": manifest["crops"], "labels_key": SEGMENTED}
        images.append(_migrate_image(image, stored_format) | fields)
    return manifest | {"format": FORMAT, "tasks": tasks, "images": images}


def migrate_store_index(index: Json, state_directory: Path) -> Json:
    """Add the recipe from run.json to the `index` of a format 2 cell store."""
    if "recipe" in index:
        return index
    recipe = json.loads((state_directory / "run.json").read_bytes())["recipe"]
    return index | {"recipe": recipe, "labels_key": SEGMENTED}


def collect_reader_input(state_directory: Path, store_paths: dict[str, Path]) -> Json:
    """Gather the corrections, calls and counts that formats 1 and 2 kept in separate files.

    `store_paths` has the directory of each image's cell store, by stem.
    """
    manifest = json.loads((state_directory / "run.json").read_bytes())
    if manifest.get("format", 1) >= FORMAT:
        return {}
    manifest = migrate_manifest(manifest, state_directory)
    images_by_stem = {image["stem"]: image for image in manifest["images"]}
    images = []
    digests: dict[str, list[str]] = {}
    corrections: dict[str, pd.DataFrame] = {}
    for task, summary in _iter_summaries(state_directory, manifest["tasks"]):
        stem, digest = summary["stem"], summary.get("pixels", "")
        digests.setdefault(summary["specimen"], []).append(digest)
        annotations = _read_store_corrections(store_paths[stem])
        if annotations is None:
            if task not in corrections:
                corrections[task] = _read_corrected_rows(state_directory / "parts" / f"{task}.csv")
            rows = corrections[task][corrections[task]["image"] == summary["name"]]
            annotations = _locate_rows(rows, state_directory.parent / "labels" / f"{stem}.tif")
        if annotations:
            source = {
                "path": images_by_stem[stem]["path"],
                "scene": images_by_stem[stem].get("scene"),
            }
            images.append(
                source | {"stem": stem, "pixel_digest": digest, "annotations": annotations}
            )
    counts = {
        specimen: {"count": count, "pixels": sorted(filter(None, digests.get(specimen, ())))}
        for specimen, count in manifest.get("counts", {}).items()
    }
    calls = _read_calls(state_directory)
    return {
        "readers": [manifest.get("reader", "")],
        "images": images,
        "calls": calls,
        "counts": counts,
    }


def _migrate_image(image: Json, stored_format: int) -> Json:
    if stored_format > 1:
        return image
    image = dict(image)
    if "image" in image:
        image["path"] = image.pop("image")
    # Follicles were lists of (y, x) corners, stacks were processed per plane, and audits had
    # no squares.
    polygons = enumerate(image.pop("follicles", ()), 1)
    follicles = (
        Region.from_contours(f"follicle {index}", [corners]) for index, corners in polygons
    )
    return image | {
        "regions": [asdict(follicle) for follicle in follicles if follicle.parts],
        "stack": "planes",
        "checks": [(y, x, False) for y, x, _ in image.get("checks", ())],
    }


def _iter_summaries(state_directory: Path, tasks: list[str]) -> Iterator[tuple[str, Json]]:
    for task in tasks:
        with suppress(OSError, ValueError):  # the run was interrupted before this task
            for summary in json.loads((state_directory / "parts" / f"{task}.json").read_bytes()):
                yield task, summary


def _read_store_corrections(store_path: Path) -> list[Any] | None:
    with suppress(*CORRUPT_ZIP_ERRORS):
        return list(json.loads(read_archive(store_path / "index.zip")[0])["corrections"])
    return None


def _read_corrected_rows(path: Path) -> pd.DataFrame:
    columns = ["image", "class", "source", "label", "plane", "y", "x"]
    if not path.is_file() or not path.stat().st_size or "source" not in pd.read_csv(path, nrows=0):
        return pd.DataFrame(columns=columns)
    converters = dict.fromkeys(["image", "class"], unescape_formula)
    rows = pd.read_csv(path, usecols=columns, converters=converters)
    return rows[rows["source"] == "taught"]


def _locate_rows(rows: pd.DataFrame, labels_path: Path) -> list[Any]:
    """Return an annotation for each row: at its centroid, or nearby if that is not on the cell."""
    if rows.empty:
        return []
    points = rows[["plane", "y", "x"]].to_numpy(float).round().astype(int)
    with suppress(CellClassError):
        if isinstance(labels := read_labels(labels_path), np.ndarray):
            index = LabelIndex.from_copy(labels)
            indices = index.find_rows(points[:, 0], rows["label"].to_numpy())
            for position in np.flatnonzero(indices >= 0):
                points[position] = index.find_interior_point(indices[position])
    located = zip(rows["class"], points.tolist(), strict=True)
    return [(name, "", plane, (y, x)) for name, (plane, y, x) in located]


def _read_calls(state_directory: Path) -> Json:
    """Return the call overrides in overrules.json.

    Format 1 has no pixel digests, so a replaced image is detected by its modification time.
    """
    if not (path := state_directory / "overrules.json").is_file():
        return {}
    calls: Json = json.loads(path.read_bytes())
    write_time = path.stat().st_mtime + _CLOCK_RESOLUTION
    for call in calls.values():
        images = (state_directory.parent / name for name in call.get("images", ()))
        if not call.get("pixels") and any(
            image.exists() and image.stat().st_mtime > write_time for image in images
        ):
            call["pixels"] = ["replaced"]
    return calls

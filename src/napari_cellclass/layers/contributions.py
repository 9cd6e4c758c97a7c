"""The manifest's contributions: sample data, and readers for images, regions and studies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import napari
import numpy as np
import pandas as pd
from napari.utils.notifications import show_info

from napari_cellclass.datasets.dataset import list_scenes, read_dataset
from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.layers import feature_table
from napari_cellclass.layers.conversion import PIXEL_SIZE_KEY, RECIPE_KEY
from napari_cellclass.layers.image_layers import (
    LayerData,
    attach_open_callback,
    load_layer_data,
    read_image_layers,
)
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.samples import TABLES, sample_table
from napari_cellclass.study.load import is_study, load_study
from napari_cellclass.study.study import Study

Reader = Callable[[str], list[LayerData]]
_MAX_LAYER_COUNT = 16  # for the scenes of one file; napari takes about 0.1 s to add a layer


def get_image_reader(path: Any) -> Reader | None:
    return _read_image if isinstance(path, str) else None


def get_regions_reader(path: Any) -> Reader | None:
    return _read_regions if isinstance(path, str) else None


def get_study_reader(path: Any) -> Reader | None:
    return _read_study if isinstance(path, str) and is_study(path) else None


def load_sample(recipe: str, stem: str) -> list[LayerData]:
    """Return the sample image `stem` and a hidden layer of its ground-truth labels and classes."""
    records = read_dataset(sample_table(recipe), classes=True).records
    record = next(record for record in records if record.path.stem == stem)
    stack, labels, *_ = record.read_input()
    plane = stack.planes[0]
    name = f"synthetic {stem}"
    style: dict[str, Any] = {
        "name": name,
        "metadata": {PIXEL_SIZE_KEY: plane.pixel_size, RECIPE_KEY: recipe},
    }
    pixels = plane.loaded.transpose(1, 2, 0)
    if len(plane.channels) == 1:
        pixels = plane.loaded[0]
        style = style | {"colormap": "green", "contrast_limits": (0, 255)}
    truth_options = {
        "name": f"{name} truth",
        "visible": False,
        "features": _build_ground_truth_table(record, labels),
    }
    return [(pixels, style, "image"), (labels.astype(np.int32), truth_options, "labels")]


def __getattr__(name: str) -> Callable[[], list[LayerData]]:
    """Return the loader for a manifest sample named `<recipe>__<stem>`."""
    recipe, _, stem = name.partition("__")
    if recipe not in TABLES:
        raise AttributeError(name)
    return lambda: load_sample(recipe, stem.replace("_", "-"))


def _build_ground_truth_table(record: ImageRecord, labels: Any) -> pd.DataFrame:
    ids = np.unique(labels)[1:].astype(np.int64)
    class_by_label = {annotation.label: annotation.name for annotation in record.annotations}
    return feature_table.build_dense_table(
        ids,
        pd.DataFrame(
            {"class": [class_by_label.get(label) or class_by_label[None] for label in ids]}
        ),
    )


def _read_image(path: str) -> list[LayerData]:
    """Open a file's scenes with the first on top, up to a limit on the number of layers."""
    records = list_scenes(path)
    layers = list[LayerData]()
    for index, record in enumerate(records):
        scene_layers = read_image_layers(record)
        if index and len(layers) + len(scene_layers) > _MAX_LAYER_COUNT:
            show_info(
                f"{Path(path).name} has {len(records)} scenes, and the first {index} are open. "
                "Open > Image or slide, in the Cell classifier panel, lists them all."
            )
            break
        for _, options, _ in scene_layers:
            options["visible"] = index == 0
        layers = [*scene_layers, *layers]
    return layers


def _read_regions(path: str) -> list[Any]:
    from napari_cellclass.layers.steps.regions import open_regions

    open_regions(napari.current_viewer(), path)
    return [(None,)]  # napari's sentinel for a successful read that adds no layer


def _read_study(path: str) -> list[LayerData]:
    state, warnings = load_study(path)
    layers = attach_open_callback(
        Study(state), *load_layer_data(state, state.current_image or state.images[0]), warnings
    )
    if (viewer := napari.current_viewer()) is not None:
        workspace(viewer)
        viewer.window.add_plugin_dock_widget("napari-cellclass", "Cell classifier")
    return layers

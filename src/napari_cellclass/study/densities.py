"""Density maps: cells per class on a slide, and centroblasts per high-power field."""

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Array
from napari_cellclass.assays.audit import HIGH_POWER_FIELD_MM2
from napari_cellclass.assays.centroblasts import get_centroblast_class
from napari_cellclass.assays.class_names import is_centroblast
from napari_cellclass.errors import CellClassError
from napari_cellclass.models.model import Model
from napari_cellclass.results.overview import Densities
from napari_cellclass.results.published_run import PublishedRun
from napari_cellclass.study.cell_source import find_store
from napari_cellclass.study.centroblast_audit import audit_image
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.prediction import get_classified_cells
from napari_cellclass.study.state import StudyState

_DEFAULT_STRIDE = 16  # image pixels per density-map pixel, unless the image is a slide


def get_class_densities(
    state: StudyState, image: StudyImage, model: Model | None
) -> Densities | None:
    """Return a slide's class densities, or None if no batch run of `model` has analysed it."""
    if store := find_store(state, image, model):
        return store.densities
    if model is None or image.record.labels.mask is None or state.opened_run is None:
        return None

    def read_densities() -> Densities | None:  # for results without a cell store
        run = PublishedRun.from_directory(state.results_directory, model)
        tables = run.read_positions(image.record) if run else None
        shape = image.stack.plane_shape
        return Densities.from_tables(tables, model.classes, shape) if tables else None

    return image.cache.get_or_compute("densities", (model, image.record.regions), read_densities)


def compute_density_map(
    state: StudyState, image: StudyImage, class_name: str | None
) -> tuple[Array, int, str]:
    """Return a map of a class's cells per high-power field, its stride in pixels, and its title."""
    from scipy.signal import fftconvolve

    plane = image.stack.planes[0]
    model = state.model
    if model is None or plane.pixel_size is None:
        raise CellClassError("A density map needs a model, and the image's pixel size.")
    class_name = class_name or get_centroblast_class(model.classes)
    if class_name not in model.classes:
        raise CellClassError(
            f"The model has no class '{class_name}'. It has {', '.join(model.classes)}."
        )
    stride = _DEFAULT_STRIDE
    weights = np.ones(1)
    is_reviewed = bool(image.record.checks) and is_centroblast(class_name)
    if image.label_index is not None:
        cells: pd.DataFrame = get_classified_cells(state, image, model)
        candidates = cells.loc[cells["class"] == class_name, ["y", "x"]].to_numpy()
        points = (
            audit_image(state, image, model)[1].confirmed_points[0] if is_reviewed else candidates
        )
    elif (densities := get_class_densities(state, image, model)) is not None:
        class_counts = densities.counts[densities.counts[:, 2] == model.classes.index(class_name)]
        stride = densities.bin_size
        points = class_counts[:, :2] * stride
        weights = class_counts[:, 3]
        is_reviewed = False
    else:
        raise CellClassError("A slide's density map needs its results. Press Export results first.")
    counts = np.zeros([-(-size // stride) for size in plane.shape])
    np.add.at(counts, tuple((points // stride).astype(int).T), weights)
    stride_mm = stride * plane.pixel_size / 1000
    radius = np.sqrt(HIGH_POWER_FIELD_MM2 / np.pi) / stride_mm
    ys, xs = np.ogrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1]
    disc = (np.hypot(ys, xs) <= radius).astype(float)
    # Edge correction: the fraction of each high-power field that lies inside the image.
    field_fractions = (
        fftconvolve(np.ones_like(counts), disc, "same") * stride_mm**2 / HIGH_POWER_FIELD_MM2
    )
    density = (fftconvolve(counts, disc, "same") / field_fractions).clip(min=0).astype(np.float32)
    if not is_centroblast(class_name):
        return density, stride, f"{class_name} cells"
    return density, stride, "confirmed centroblasts" if is_reviewed else "centroblast candidates"

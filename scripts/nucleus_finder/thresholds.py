"""Score thresholds for nucleus detection, fitted on held-out fields."""

import sys
from pathlib import Path

import numpy as np

from napari_cellclass._utils.arrays import Float64
from napari_cellclass.segmentation.network.inference import find_polygons
from napari_cellclass.segmentation.network.models import Kind
from napari_cellclass.segmentation.network.polygons import rasterize_polygons
from napari_cellclass.segmentation.network.scale_estimation import estimate_parameters
from nucleus_finder.fields import Field, read_dataset
from nucleus_finder.patterns import draw_well

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from match_scores import compute_match_scores

THRESHOLDS = np.arange(20, 61) / 100
_VALIDATION_DATASETS = {
    "brightfield": ("nuinsseg", "tnbc", "dsb2018-stained"),
    "fluorescence": ("dsb2018", "kromp"),
}
_SYNTHETIC_WELL_COUNT = 100
# F1 is flat near its peak, and the datasets lack labels for indistinct nuclei (NuInsSeg most of
# all), which penalises low thresholds. So the lowest threshold within this F1 of the peak is used.
_F1_TOLERANCE = {"brightfield": 0.015, "fluorescence": 0.005, "hep2": 0.002}


def fit_threshold(kind: Kind, data_directory: Path, seed: int) -> float:
    """Return the lowest threshold whose mean F1 over datasets is within tolerance of the best."""
    if kind == "hep2":
        rng = np.random.default_rng(seed)
        datasets = [[draw_well(rng, 28) for _ in range(_SYNTHETIC_WELL_COUNT)]]
    else:
        colour = kind == "brightfield"
        datasets = [
            read_dataset(data_directory, name, colour=colour, held_out=True)
            for name in _VALIDATION_DATASETS[kind]
        ]
    f1 = np.mean(
        [np.mean([_compute_f1_curve(field, kind) for field in fields], 0) for fields in datasets], 0
    )
    threshold_index = np.argmax(f1 >= f1.max() - _F1_TOLERANCE[kind])
    print(f"{kind}: threshold {THRESHOLDS[threshold_index]}, held-out F1 {f1[threshold_index]:.3f}")
    return float(THRESHOLDS[threshold_index])


def _compute_f1_curve(field: Field, kind: Kind) -> Float64:
    image = field.image.astype(np.float32)
    if kind == "brightfield":
        image = image.transpose(2, 0, 1) / 255
    polygons = find_polygons(image, estimate_parameters(image, kind), THRESHOLDS[0])
    label_images = (
        rasterize_polygons(polygons.select_rows(polygons.scores > threshold), field.labels.shape)
        for threshold in THRESHOLDS
    )
    return np.array(
        [
            compute_match_scores(predicted_labels, field.labels).f1
            for predicted_labels in label_images
        ]
    )

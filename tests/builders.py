"""Factories for small images, data sets and models with known ground truth."""

import csv
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import tifffile

import napari_cellclass as cc

# Fast, and independent of the features that have tuned parameters.
QUICK_RECIPE = cc.Recipe(name="quick", features=("shape", "intensity"))
QUICK_ANA_RECIPE = QUICK_RECIPE.with_settings(channels="stained", answer="ana", min_cells=5)
RADII = {"large": 13, "small": 8}
PITCH = 40


def draw_field(kinds, seed=0, brightness=150):
    """Draw a grid of noisy nuclei, one per element of the 2-D array `kinds`.

    Return 8-bit pixels, and labels numbered from 1 in row-major order.
    """
    kinds = np.asarray(kinds)
    rng = np.random.default_rng(seed)
    labels = np.zeros(np.multiply(kinds.shape, PITCH), np.int32)
    ys, xs = np.mgrid[:PITCH, :PITCH] - PITCH // 2
    for label, ((row, column), kind) in enumerate(np.ndenumerate(kinds), 1):
        radius_y, radius_x = RADII[kind] * rng.uniform(0.9, 1.1, 2)
        bbox = np.s_[row * PITCH : (row + 1) * PITCH, column * PITCH : (column + 1) * PITCH]
        labels[bbox] = label * (np.hypot(ys / radius_y, xs / radius_x) < 1)
    levels = np.r_[0, brightness * rng.uniform(0.9, 1.1, kinds.size)]
    pixels = (
        10 + levels[labels] * rng.normal(1, 0.04, labels.shape) + rng.normal(0, 1, labels.shape)
    )
    return pixels.clip(0, 255).round().astype(np.uint8), labels


def make_uniform_grid(kind):
    return np.full((4, 4), kind)


def make_mixed_grid(seed=0, shape=(4, 4)):
    return np.random.default_rng(seed).choice(list(RADII), shape)


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".tif", ".tiff"):
        tifffile.imwrite(path, pixels, **options)
    else:
        PIL.Image.fromarray(pixels).save(path, **options)
    return path


def save_field(path, kinds, seed=0, brightness=150):
    """Save a field at `path`, and its labels in the same directory with the suffix _masks."""
    pixels, labels = draw_field(kinds, seed, brightness)
    path = save_image(path, pixels)
    save_image(path.with_name(f"{path.stem}_masks.tif"), labels)
    return path


def write_class_directories(directory, names=("large", "small"), copies=2):
    """Save one directory per class in `names`: large cells in the first, small in the others."""
    for index, name in enumerate(names):
        kinds = make_uniform_grid("small" if index else "large")
        for copy in range(copies):
            save_field(directory / name / f"{copy}.png", kinds, 100 + 10 * index + copy)
    return directory


def write_crop_directories(directory, count=14):
    """Save crops of large and of small cells, each with its mask."""
    for index, kind in enumerate(RADII):
        for copy in range(count):
            save_field(directory / kind / f"{copy:02}.png", [[kind]], 200 + 100 * index + copy)
    return directory


def write_wells(directory, count=3):
    """Save `count` fields of mixed cells, and return each file's classes in label order."""
    kinds = {f"w{index}.png": make_mixed_grid(index) for index in range(count)}
    for index, (name, field_kinds) in enumerate(kinds.items()):
        save_field(directory / name, field_kinds, index)
    return {name: field_kinds.ravel().tolist() for name, field_kinds in kinds.items()}


@cache
def train_quick_model(recipe=QUICK_RECIPE):
    """Return a model that distinguishes large cells from small ones."""
    with TemporaryDirectory() as directory:
        return cc.train(write_class_directories(Path(directory)), recipe, masks="_masks")


@cache
def train_sample_model(recipe):
    """Return a model of a built-in `recipe`, trained on the samples' ground-truth labels."""
    return cc.train(cc.sample_table("he" if recipe in ("he", "centroblast") else "hep2"), recipe)


def read_sample_with_labels(name):
    """Return the pixels and labels of the sample `name`, such as `he/follicle.tif`."""
    path = cc.sample_table("he").parent / name
    return tuple(
        tifffile.imread(file_path)
        if file_path.suffix == ".tif"
        else np.array(PIL.Image.open(file_path))
        for file_path in (path, path.with_name(f"{path.stem}_masks.png"))
    )


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_directory_files(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    paths = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def compute_match_fraction(first, second, max_distance=1.5):
    """Return the fraction of cells with a same-class match within `max_distance` pixels."""
    from scipy.spatial import KDTree

    positions = [
        table[["plane", "y", "x"]].to_numpy(float) * [1e6, 1, 1] for table in (first, second)
    ]
    distances, nearest = KDTree(positions[1]).query(positions[0])
    is_match = distances < max_distance
    if "class" in first:
        is_match &= first["class"].to_numpy() == second["class"].to_numpy()[nearest]
    return len(set(nearest[is_match])) / max(len(first), len(second))

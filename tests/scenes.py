"""Synthetic images and sample crops for the tests of `layers` and the widgets."""

import imageio.v3 as iio
import numpy as np
import pandas as pd

import napari_cellclass as cc
from napari_cellclass import layers

FAST_RECIPE = cc.get_recipe("cells", features=("shape", "intensity"))


def make_discs(ids=range(1, 17), *, seed=0, pitch=32):
    """Return the image, the labels and the class per label of a grid of noisy discs.

    Discs at even indices are dim and small; the others are bright and large.
    """
    ids = list(ids)
    rng = np.random.default_rng(seed)
    column_count = int(np.ceil(np.sqrt(len(ids))))
    ys, xs = np.mgrid[: column_count * pitch, : column_count * pitch]
    image = rng.normal(10, 2, ys.shape)
    labels = np.zeros(ys.shape, np.int64)
    classes = {}
    for index, label in enumerate(ids):
        y, x = (np.array(divmod(index, column_count)) + 0.5) * pitch
        bright = index % 2
        disc = np.hypot(ys - y, xs - x) < 7 + 3 * bright + rng.random()
        image[disc] += 70 + 110 * bright + rng.normal(0, 4)
        labels[disc] = label
        classes[label] = "bright" if bright else "dim"
    return image.clip(0, 255).astype(np.uint8), labels, classes


def make_discs_with_debris(seed=0, disc_count=144):
    """Return discs that the network all finds, and labels for only the bright ones."""
    image, labels, classes = make_discs(range(1, disc_count + 1), seed=seed)
    return image, labels * np.isin(labels, [key for key in classes if classes[key] == "bright"])


def add_discs(viewer, ids=range(1, 17), *, seed=0, name="field", **transform):
    image, labels, classes = make_discs(ids, seed=seed)
    image_layer = viewer.add_image(image, name=name, **transform)
    return image_layer, viewer.add_labels(labels, name=f"{name} mask", **transform), classes


def get_first_classes(classes, count=6):
    return dict(list(classes.items())[:count])


def compute_centroid(labels, label):
    return np.argwhere(np.asarray(labels) == label).mean(axis=0)


def get_displayed_classes(class_layer, labels):
    """Return the class that `class_layer` displays for each label in `labels`."""
    legend = class_layer.features["class"]
    class_ids = np.asarray(class_layer.data)
    ids = np.unique(labels)[1:].tolist()
    return {label: legend[np.bincount(class_ids[labels == label]).argmax()] for label in ids}


def write_sample_crops(recipe, output_directory, *, per_class, crop_size=64):
    """Write sample crops into one subdirectory per class; return their paths by class."""
    table = pd.read_csv(cc.sample_table(recipe))
    paths = {}
    table = table[table["class"] != "negative"]
    for (name, mask), rows in table.groupby(["image", "mask"]):
        image, labels = (
            iio.imread(cc.sample_table(recipe).parent / filename) for filename in (name, mask)
        )
        cells = cc.measure(labels, labels, features=["geometry"]).set_index("label")
        cells["class"] = (
            rows.set_index("label")["class"] if "label" in rows else rows["class"].item()
        )
        corners = cells[["y", "x"]].astype(int) - crop_size // 2
        is_inside = ((corners >= 0) & (corners + crop_size <= list(labels.shape))).all(axis=1)
        for label in cells[is_inside].groupby("class").head(per_class).index:
            y, x = corners.loc[label]
            class_name = cells.loc[label, "class"]
            path = output_directory / class_name / f"{len(paths.setdefault(class_name, []))}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            iio.imwrite(path, image[y : y + crop_size, x : x + crop_size])
            paths[class_name].append(path)
    return paths


def get_annotated_classes(viewer):
    layers.refresh(viewer)
    table = layers.workspace(viewer).view.labels_layer.features
    return table["class"][table["source"] == "taught"].to_dict()

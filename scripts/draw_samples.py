"""Draw the synthetic samples into sample_data/. Run as ``python scripts/draw_samples.py``."""

from itertools import product
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import tifffile
from drawing import follicle, hep2

from napari_cellclass._utils.arrays import Array, Int32

SEED = 2016
OUTPUT_DIRECTORY = Path(__file__).resolve().parents[1] / "sample_data"
MICRONS_PER_CENTIMETRE = 10_000


def write_hep2(output_directory: Path) -> None:
    (output_directory / "hep2").mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(SEED)
    rows = []

    def write_well(stem: str, well: tuple[Array, Int32], class_name: str, intensity: str) -> None:
        image_path = f"hep2/{stem}.png"
        mask_path = f"hep2/{stem}_masks.png"
        iio.imwrite(output_directory / image_path, well[0], optimize=True)
        iio.imwrite(output_directory / mask_path, well[1].astype(np.uint8), optimize=True)
        rows.append((image_path, mask_path, class_name, stem, intensity))

    for pattern, intensity in product(hep2.PATTERNS, hep2.SIGNAL):
        stem = f"{pattern.replace(' ', '-')}-{intensity}"
        write_well(stem, hep2.draw_well(rng, pattern, intensity), pattern, intensity)
    write_well("negative", hep2.draw_negative(rng), "negative", "")
    table = pd.DataFrame(rows, columns=["image", "mask", "class", "specimen", "intensity"])
    table.to_csv(output_directory / "hep2.csv", index=False, lineterminator="\n")


def write_follicle(output_directory: Path) -> None:
    (output_directory / "he").mkdir(parents=True, exist_ok=True)
    rgb, labels, classes = follicle.draw_follicle(np.random.default_rng(SEED))
    image_path = "he/follicle.tif"
    mask_path = "he/follicle_masks.png"
    resolution = MICRONS_PER_CENTIMETRE / follicle.PIXEL_SIZE
    tifffile.imwrite(
        output_directory / image_path,
        rgb,
        photometric="rgb",
        compression="zlib",
        predictor=True,
        resolution=(resolution, resolution),
        resolutionunit="centimeter",
        description="Synthetic H&E follicle",
        metadata=None,
    )
    iio.imwrite(output_directory / mask_path, labels.astype(np.uint16), optimize=True)
    columns = {
        "image": image_path,
        "mask": mask_path,
        "label": range(1, len(classes) + 1),
        "class": classes,
        "specimen": "follicle",
        "pixel_size": follicle.PIXEL_SIZE,
    }
    pd.DataFrame(columns).to_csv(output_directory / "he.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    write_hep2(OUTPUT_DIRECTORY)
    write_follicle(OUTPUT_DIRECTORY)

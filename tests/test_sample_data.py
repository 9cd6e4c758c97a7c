from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import tifffile

SAMPLES = Path(__file__).parents[1] / "sample_data"


def test_sample_data_is_under_five_megabytes():
    assert sum(path.stat().st_size for path in SAMPLES.rglob("*")) < 5_000_000


def test_hep2_sample_intensity_decreases_from_positive_to_negative():
    table = pd.read_csv(SAMPLES / "hep2.csv", keep_default_na=False)
    brightness = {}
    for row in table.to_dict("records"):
        image, mask = iio.imread(SAMPLES / row["image"]), iio.imread(SAMPLES / row["mask"])
        assert 25 <= len(np.unique(mask[mask > 0])) <= 35
        assert image[mask > 0].mean() > image[mask == 0].mean()
        brightness[row["class"], row["intensity"]] = image[mask > 0].mean()
    negative = brightness.pop(("negative", ""))
    assert len(brightness) == 10
    for pattern, _ in brightness:
        assert brightness[pattern, "positive"] > brightness[pattern, "intermediate"] > negative


def test_he_sample_table_matches_image_and_mask():
    table = pd.read_csv(SAMPLES / "he.csv")
    mask = iio.imread(SAMPLES / table["mask"][0])
    with tifffile.TiffFile(SAMPLES / table["image"][0]) as tiff:
        assert tiff.asarray().shape == (*mask.shape, 3)
        assert tiff.pages[0].get_resolution("micrometer") == (1 / table["pixel_size"][0],) * 2
    labels, table["area"] = np.unique(mask[mask > 0], return_counts=True)
    np.testing.assert_array_equal(labels, table["label"])
    area = table.groupby("class")["area"].median()
    assert area["centroblast"] > 2 * area["centrocyte"] > 2 * area["other"]

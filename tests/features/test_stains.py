import numpy as np
import pandas as pd
import pytest
from builders import draw_field, make_mixed_grid, save_image
from skimage.color import rgb_from_hed

import napari_cellclass as cc

HAEMATOXYLIN, _, DAB = rgb_from_hed / np.linalg.norm(rgb_from_hed, axis=1, keepdims=True)


def make_ihc_section(seed):
    """Return pixels, labels, and each nucleus's two densities. A third are DAB-positive."""
    rng = np.random.default_rng(seed)
    labels = draw_field(make_mixed_grid(seed, (8, 8)))[1]
    haematoxylin = rng.uniform(0.3, 0.7, 64)
    dab = rng.uniform(0.3, 0.9, 64) * (rng.random(64) < 1 / 3)
    density = (
        np.r_[0, haematoxylin][labels, None] * HAEMATOXYLIN + np.r_[0, dab][labels, None] * DAB
    )
    return (255 * 10**-density).round().astype(np.uint8), labels, haematoxylin, dab


def test_measure_recovers_optical_densities():
    pixels, labels, haematoxylin, dab = make_ihc_section(0)
    table = cc.measure(pixels, labels, "he")
    assert table["haematoxylin_density"].tolist() == pytest.approx(haematoxylin, abs=0.02)
    assert table["dab_density"].tolist() == pytest.approx(dab, abs=0.02)


@pytest.mark.parametrize(
    ("names", "uses_stain_features"),
    [(("Ki-67+", "Ki-67-"), True), (("Positive", "negative"), True), (("tumour", "other"), False)],
)
def test_train_uses_stain_features_for_positive_and_negative_classes(
    tmp_path, names, uses_stain_features
):
    pixels, labels, _, dab = make_ihc_section(1)
    annotated_labels = np.r_[np.flatnonzero(dab)[:3], np.flatnonzero(dab == 0)[:3]] + 1
    files = {
        "image": save_image(tmp_path / "a.png", pixels),
        "mask": save_image(tmp_path / "m.tif", labels),
    }
    model = cc.train(
        pd.DataFrame(files | {"label": annotated_labels, "class": np.repeat(names, 3)}), "he"
    )
    assert (model.columns == ("haematoxylin_density", "dab_density")) == uses_stain_features
    assert ("dab_density" in model.columns) == uses_stain_features
    if uses_stain_features:
        pixels, labels, _, dab = make_ihc_section(2)
        cells = model.predict(pixels, labels)
        assert (cells["class"] == names[0]).mean() == pytest.approx((dab > 0).mean(), abs=0.04)
        assert "dab_density" in cells

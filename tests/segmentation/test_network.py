"""The nucleus segmentation network, on synthetic images."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from match_scores import compute_match_scores

from napari_cellclass.segmentation.metrics import compute_mask_scores
from napari_cellclass.segmentation.network import inference
from napari_cellclass.segmentation.network.inference import segment_at_point, segment_nuclei
from napari_cellclass.segmentation.network.models import WEIGHTS_DIRECTORY, get_network_name
from napari_cellclass.segmentation.network.scale_estimation import estimate_parameters

KINDS = ("brightfield", "fluorescence", "hep2")
HAEMATOXYLIN, EOSIN, DAB = (0.7, 0.8, 0.3), (0.1, 0.9, 0.3), (0.3, 0.6, 0.85)


def draw_ellipses(diameter=20, grid_size=6):
    rng = np.random.default_rng(0)
    pitch = 2 * diameter
    labels = np.zeros((round(grid_size * pitch),) * 2, np.int32)
    for label, grid_index in enumerate(np.ndindex(grid_size, grid_size), 1):
        centre = (np.add(grid_index, 0.5) + rng.uniform(-0.15, 0.15, 2)) * pitch
        axes = diameter * rng.uniform(0.9, 1.1) * np.array([1.15, 0.87])
        cv2.ellipse(labels, (tuple(centre), tuple(axes), rng.uniform(0, 180)), label, -1)
    return labels


def generate_noise(shape, sigma, seed=1):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), sigma)
    return noise / noise.std()


def simulate_image(stain, kind, diameter=20, hue=HAEMATOXYLIN):
    stain = cv2.GaussianBlur(stain.astype(float), (0, 0), diameter / 30)
    stain *= 1 + 0.12 * generate_noise(stain.shape, diameter / 20)
    if kind != "brightfield":
        return (10 + 100 * stain + 2 * generate_noise(stain.shape, 0.3, 2)).astype(np.float32)
    cytoplasm = 0.3 + 0.04 * generate_noise(stain.shape, diameter / 10, 2)
    density = np.multiply.outer(hue, 1.2 * stain) + np.multiply.outer(EOSIN, cytoplasm)
    return np.exp(-density).astype(np.float32)


def segment_image(image, kind):
    return segment_nuclei(image, estimate_parameters(image, kind))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("diameter", [8, 14, 25, 60, 150])
def test_segment_detects_nuclei_at_any_magnification(kind, diameter):
    truth = draw_ellipses(diameter, 4 if diameter > 50 else 8)
    image = simulate_image(truth > 0, kind, diameter)
    parameters = estimate_parameters(image, kind)
    assert parameters.diameter == pytest.approx(diameter, rel=0.25)
    assert compute_match_scores(segment_nuclei(image, parameters), truth).f1 > 0.95


def test_segment_detects_dab_nuclei():
    truth = draw_ellipses()
    image = simulate_image(truth > 0, "brightfield", hue=DAB)
    image /= np.median(image, axis=(1, 2), keepdims=True) * 1.1  # DAB slides have no eosin
    assert compute_match_scores(segment_image(image, "brightfield"), truth).f1 > 0.95


@pytest.mark.parametrize("texture", ["black", "granular"])
def test_segment_detects_strong_dab_beside_pale_nuclei(texture):
    truth = draw_ellipses(26)
    is_positive = truth % 2 == 1
    dab = 5.0 * is_positive
    if texture == "granular":
        dab *= 0.08 + 0.6 * (generate_noise(truth.shape, 1.5, 3) > 0.5)
    dab, counterstain = (cv2.GaussianBlur(stain, (0, 0), 0.9) for stain in (dab, 0.3 * (truth > 0)))
    density = np.multiply.outer(DAB, dab) + np.multiply.outer((1, 0.6, 0.1), counterstain)
    image = (0.95 * np.exp(-density) + 0.005 * generate_noise(truth.shape, 0.5)).astype(np.float32)
    assert compute_match_scores(segment_image(image, "brightfield"), truth).f1 > 0.95


@pytest.mark.parametrize("kind", ["fluorescence", "hep2"])
@pytest.mark.parametrize("gain", [8, 30, 150])
@pytest.mark.parametrize("outlier", ["fibre", "nuclei"])
def test_bright_outliers_hide_no_nuclei(kind, gain, outlier):
    truth = np.pad(draw_ellipses(22), ((0, 60), (0, 0)))
    stain = (truth > 0) * np.where(np.isin(truth, [3, 17, 30]) & (outlier == "nuclei"), gain, 1.0)
    if outlier == "fibre":
        cv2.line(stain, (20, 280), (220, 305), gain, 7)
    assert compute_match_scores(segment_image(simulate_image(stain, kind), kind), truth).f1 > 0.95


def test_segment_detects_large_pale_nucleus_among_small_nuclei():
    truth = draw_ellipses(16, 8)
    large = cv2.circle(np.zeros(truth.shape, np.uint8), (128, 128), 20, 1, -1)
    truth[np.isin(truth, truth[large > 0])] = 0
    interior = cv2.erode(large, np.ones((5, 5), np.uint8))
    stain = (truth > 0) + 0.8 * large - 0.5 * interior
    cv2.circle(stain, (122, 131), 3, 1.0, -1)
    predicted = segment_image(simulate_image(stain, "brightfield"), "brightfield")
    assert compute_mask_scores(predicted == predicted[128, 128], large).jaccard > 0.8


@pytest.mark.parametrize("pattern", ["centromere", "nucleolar", "rim", "cytoplasmic"])
def test_segment_labels_entire_hep2_nucleus_for_any_pattern(pattern):
    truth = draw_ellipses(60, 4)
    inside = (truth > 0).astype(np.uint8)
    interior = cv2.erode(inside, np.ones((9, 9), np.uint8))
    cell_mask = cv2.dilate(inside, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (41, 41)))
    stain = {
        "centromere": 0.1 * inside + 2.0 * interior * (generate_noise(truth.shape, 1.3, 3) > 1.6),
        "nucleolar": 0.25 * inside + interior * (generate_noise(truth.shape, 4, 3) > 1.1),
        "rim": inside - 0.7 * interior,
        "cytoplasmic": 0.2 * inside
        + (cell_mask - inside) * np.exp(0.4 * generate_noise(truth.shape, 2, 3)),
    }[pattern]
    assert (
        compute_match_scores(segment_image(simulate_image(stain, "hep2", 30), "hep2"), truth).f1
        > 0.9
    )


@pytest.mark.parametrize("kind", ["fluorescence", "hep2"])
@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (257, 0), (1, 5000), (3, -400)])
def test_segment_is_invariant_to_gain_and_offset(kind, gain, offset):
    image = simulate_image(draw_ellipses() > 0, kind)
    assert (
        compute_match_scores(
            segment_image(image * gain + offset, kind), segment_image(image, kind)
        ).pq
        > 0.995
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("content", ["black", "white", "noise", "missing", "scale bar"])
def test_segment_returns_no_labels_for_blank_image(kind, content):
    shape = (3, 300, 400) if kind == "brightfield" else (300, 400)
    level = 0.92 if kind == "brightfield" else 0.08
    image = np.random.default_rng(0).normal(level, 0.02, shape).astype(np.float32)
    if content == "scale bar":
        overlay = cv2.rectangle(np.zeros((300, 400), np.uint8), (40, 260), (160, 268), 255, -1)
        cv2.putText(overlay, "100 um", (50, 250), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
        image[..., overlay > 127] = round(1 - level)
    elif content != "noise":
        image[:] = {"black": 0, "white": 1, "missing": np.nan}[content]
    assert not segment_image(image, kind).any()


@pytest.mark.parametrize("ink", [(0.1, 0.1, 0.1), (0.1, 0.5, 0.3), (0.1, 0.25, 0.7)])
def test_segment_returns_no_labels_for_marker_ink(ink):
    stroke = cv2.line(np.zeros((400, 400)), (0, 80), (400, 300), 1, 120)
    density = cv2.GaussianBlur(stroke, (0, 0), 2) * (1 + 0.15 * generate_noise(stroke.shape, 3))
    image = 0.95 * np.power.outer(ink, density)
    assert not segment_image(image.astype(np.float32), "brightfield").any()


@pytest.mark.parametrize("kind", KINDS)
def test_segment_retains_border_nuclei(kind):
    truth = draw_ellipses()[18:, 18:]
    predicted = segment_image(simulate_image(truth > 0, kind), kind)
    assert (predicted[0][truth[0] > 0] > 0).mean() > 0.8


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (700, 1), (17, 33)])
@pytest.mark.parametrize("cell_size", [None, 5, 300])
def test_segment_accepts_any_shape(kind, shape, cell_size):
    image = simulate_image(np.zeros((700, 700)), kind)[..., : shape[0], : shape[1]]
    predicted = segment_nuclei(image, estimate_parameters(image, kind, cell_size=cell_size))
    assert (predicted.shape, predicted.dtype) == (shape, np.int32)


def test_segment_detects_single_nucleus_in_crop():
    truth = draw_ellipses(32, 1)
    assert (
        compute_match_scores(
            segment_image(simulate_image(truth > 0, "brightfield", 32), "brightfield"), truth
        ).f1
        == 1
    )


@pytest.mark.parametrize("diameter", [10, 20, 45])
def test_tile_labels_match_full_image(diameter):
    image = simulate_image(draw_ellipses(diameter, 10) > 0, "brightfield", diameter)
    parameters = estimate_parameters(image, "brightfield")
    start, margin = 3 * parameters.alignment, parameters.margin
    tile_labels = segment_nuclei(image[:, start:, start:], parameters)[margin:, margin:]
    full_labels = segment_nuclei(image, parameters)[start + margin :, start + margin :]
    assert len(np.unique(tile_labels)) == len(np.unique(full_labels))
    assert compute_mask_scores(tile_labels > 0, full_labels > 0).dice > 0.995


def test_labels_are_independent_of_block_size(monkeypatch):
    image = simulate_image(draw_ellipses(20, 10) > 0, "brightfield")
    full_labels = segment_image(image, "brightfield")
    monkeypatch.setattr(inference, "_BLOCK_SIZE", 96)
    block_labels = segment_image(image, "brightfield")
    assert block_labels.max() == full_labels.max()
    assert compute_match_scores(block_labels, full_labels).pq > 0.97


def test_nucleus_count_increases_with_sensitivity():
    truth = draw_ellipses(20, 10)
    image = simulate_image(np.r_[0, np.geomspace(0.005, 0.1, 100)][truth], "brightfield")
    parameters = estimate_parameters(image, "brightfield")
    low_count, default_count, high_count = (
        segment_nuclei(image, parameters, value).max() for value in (-1, 0, 1)
    )
    assert low_count < default_count < high_count


def test_explicit_cell_or_pixel_size_sets_zoom():
    image = simulate_image(draw_ellipses(20) > 0, "brightfield")
    assert estimate_parameters(image, "brightfield", cell_size=80).zoom == 0.25
    assert estimate_parameters(image, "brightfield", pixel_size=0.25).zoom == 1


@pytest.mark.parametrize("pixel_size", [0.01, 353])
def test_zoom_ignores_implausible_pixel_size(pixel_size):
    image = simulate_image(draw_ellipses(20) > 0, "brightfield")
    assert estimate_parameters(image, "brightfield", pixel_size=pixel_size).zoom == 1


@pytest.mark.parametrize("kind", KINDS)
def test_segment_at_point_returns_mask_only_on_nucleus(kind):
    truth = draw_ellipses(40)
    image = simulate_image((truth > 0) - 0.7 * (truth == 22), kind, 40)
    parameters = estimate_parameters(image, kind)
    y, x = np.argwhere(truth == 22).mean(0)
    assert (
        compute_mask_scores(
            segment_at_point(image, parameters, (y + 4, x - 3)), truth == 22
        ).jaccard
        > 0.7
    )
    assert segment_at_point(image, parameters, (-1, x)) is None
    assert segment_at_point(np.full_like(image, image[..., 0, 0].max()), parameters, (y, x)) is None


def test_labels_are_unchanged_by_threads_and_pickling():
    images = [
        simulate_image(draw_ellipses(20, grid_size) > 0, "brightfield")
        for grid_size in (3, 4, 5, 6)
    ]
    parameters = estimate_parameters(images[-1], "brightfield")
    unpickled = pickle.loads(pickle.dumps(parameters))
    with ThreadPoolExecutor(4) as pool:
        concurrent_labels = list(pool.map(lambda image: segment_nuclei(image, unpickled), images))
    for image, predicted in zip(images, concurrent_labels, strict=True):
        np.testing.assert_array_equal(predicted, segment_nuclei(image, parameters))


def test_weights_have_name_and_are_below_6_mb():
    assert get_network_name().startswith("nucleus-finder ")
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 6e6

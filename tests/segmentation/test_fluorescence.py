"""The shared and the specific behaviour of the two fluorescence segmenters."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage as ndi

from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.base import SEGMENTERS

fluorescence, hep2 = SEGMENTERS["fluorescence"], SEGMENTERS["hep2"]
parametrize_segmenters = pytest.mark.parametrize(
    "segmenter", [fluorescence, hep2], ids=["cells", "hep2"]
)


def segment_image(segmenter, image, cell_size=None):
    pixels = np.asarray(image, np.float32)[None]
    return segmenter.segment_field(
        pixels, segmenter.estimate_parameters(pixels, Recipe(cell_size=cell_size), None), Recipe()
    )


def draw_discs(size=256, pitch=64, radius=14, norm=2):
    """Return labelled discs on a grid, or squares if `norm` is infinite."""
    offsets = np.mgrid[:size, :size] % pitch - pitch // 2
    return ndi.label(np.linalg.norm(offsets, norm, axis=0) <= radius)[0]


def generate_noise(shape=(256, 256)):
    return np.random.default_rng(0).normal(size=shape)


def simulate_image(intensity):
    return (
        ndi.gaussian_filter(intensity.astype(float), 1) + 20 + 2 * generate_noise(intensity.shape)
    )


def assert_same_cells(predicted, truth, min_iou=0.7):
    assert predicted.max() == truth.max()
    for label in range(1, truth.max() + 1):
        cell = truth == label
        match = predicted == np.bincount(predicted[cell]).argmax()
        assert (cell & match).sum() > min_iou * (cell | match).sum()


@parametrize_segmenters
@pytest.mark.parametrize(
    "truth",
    [
        draw_discs(),
        draw_discs(norm=np.inf),
        draw_discs(64, 64, 20),
        draw_discs(120, 12, 4),
        draw_discs(600, 300, 90),
    ],
    ids=["discs", "squares", "one", "small", "large"],
)
def test_segment_labels_binary_objects_and_estimates_diameter(segmenter, truth):
    assert_same_cells(segment_image(segmenter, truth > 0), truth, 0.55 if truth.max() > 50 else 0.7)
    parameters = segmenter.estimate_parameters((truth > 0).astype(np.float32)[None], Recipe(), None)
    assert parameters.diameter == pytest.approx(2 * np.sqrt((truth == 1).sum() / np.pi), rel=0.25)


@parametrize_segmenters
def test_segment_detects_two_cells_in_large_noisy_field(segmenter):
    truth = draw_discs(600, 200)
    truth[truth > 2] = 0
    assert_same_cells(segment_image(segmenter, simulate_image(20 * (truth > 0))), truth)


def compress_jpeg(image, quality):
    file = io.BytesIO()
    Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.array(Image.open(file))


RAMP = np.add.outer(np.linspace(0, 30, 256), np.linspace(0, 70, 256))
VIGNETTE = 100 * np.exp(-((np.mgrid[-1:1:512j, -1:1:512j] ** 2).sum(axis=0)) / 0.6)
BLANK_IMAGES = {
    "constant": np.full((64, 64), 7),
    "hot pixel": np.pad([[255]], 40),
    "hot pixel in noise": np.pad([[255]], (100, 155)) + generate_noise(),
    "white noise": generate_noise(),
    "grainy noise": ndi.gaussian_filter(generate_noise(), 2),
    "quantised noise": (0.3 * generate_noise()).round(),
    "sparse photons": np.random.default_rng(0).poisson(0.05, (256, 256)),
    "ramp": RAMP,
    "stepped ramp": RAMP.round(),
    "vignette": VIGNETTE,
    "stepped vignette": VIGNETTE.round(),
    "coarse JPEG": compress_jpeg(30 + 8 * generate_noise(), 20),
    "sparse JPEG blocks": compress_jpeg(30 + 3 * generate_noise(), 20),
    "noisy vignette": np.random.default_rng(0).poisson(VIGNETTE),
}


@parametrize_segmenters
@pytest.mark.parametrize("name", BLANK_IMAGES)
def test_segment_returns_no_labels_for_blank_image(segmenter, name):
    assert not segment_image(segmenter, BLANK_IMAGES[name]).any()


@parametrize_segmenters
def test_segment_tolerates_uneven_illumination(segmenter):
    truth = draw_discs()
    assert_same_cells(
        segment_image(segmenter, simulate_image(((truth > 0) + 1) * (40 + RAMP))), truth
    )


@parametrize_segmenters
@pytest.mark.parametrize(("gain", "offset"), [(257, 0), (1 / 255, 0), (16, -3000)])
def test_segment_is_invariant_to_gain_and_offset(segmenter, gain, offset):
    image = simulate_image(90 * (draw_discs() > 0)).round()
    assert_same_cells(
        segment_image(segmenter, image * gain + offset), segment_image(segmenter, image), 0.97
    )


@parametrize_segmenters
@pytest.mark.parametrize("brightness", [0, 12, 200])
def test_segment_ignores_scale_bar_and_text(segmenter, brightness):
    truth = draw_discs() * (np.arange(256) < 192)[:, None]
    image = simulate_image(brightness * (truth > 0)).round()
    image[240:248, 100:200] = 255
    for left in (120, 140, 160):  # three letters O
        image[215:233, left : left + 12] = 255
        image[217:231, left + 2 : left + 10] = 20
    assert_same_cells(segment_image(segmenter, image), truth * (brightness > 0))


@parametrize_segmenters
def test_segment_splits_touching_cells_but_not_elongated_cells(segmenter):
    y, x = np.mgrid[:192, :256]
    truth = draw_discs()[:192] * (y < 128)
    truth[np.hypot(y - 160, x - 50) <= 14] = 9
    truth[np.hypot(y - 160, x - 76) <= 14] = 10
    truth[np.hypot((y - 160) / 10, (x - 180) / 23) <= 1] = 11
    assert_same_cells(segment_image(segmenter, simulate_image(100 * (truth > 0))), truth, 0.65)


@parametrize_segmenters
def test_segment_retains_border_cells(segmenter):
    truth = draw_discs()[28:]
    assert_same_cells(segment_image(segmenter, simulate_image(100 * (truth > 0))), truth, 0.65)


@parametrize_segmenters
@given(
    st.tuples(st.integers(1, 70), st.integers(1, 70)) | st.sampled_from([(1, 1), (3, 200)]),
    st.sampled_from([None, 3.0, 20.0, 1000.0]),
)
def test_segment_returns_consecutive_labels_for_any_shape(segmenter, shape, cell_size):
    image = simulate_image(100 * (draw_discs(200, 24, 7) > 0))[: shape[1], : shape[0]].T
    labels = segment_image(segmenter, image, cell_size)
    assert labels.shape == shape and labels.dtype == np.int32
    assert set(labels.ravel()) - {0} == set(range(1, labels.max() + 1))


@parametrize_segmenters
@pytest.mark.parametrize("distance", [40, 34])
def test_segment_splits_field_of_touching_pairs(segmenter, distance):
    y, x = np.mgrid[:240, :240] % 120 - 59.5
    truth = ndi.label(np.hypot(y, abs(x) - distance / 2) < 20)[0]
    truth = np.unique((2 * truth - (x < 0)) * (truth > 0), return_inverse=True)[1]
    assert_same_cells(segment_image(segmenter, simulate_image(100 * (truth > 0))), truth)


@parametrize_segmenters
def test_segment_detects_faint_blurred_cell_in_small_image(segmenter):
    truth = draw_discs(128, 128, 26)
    image = 5 * ndi.gaussian_filter(truth.astype(float), 4) + 10 + generate_noise(truth.shape)
    assert_same_cells(segment_image(segmenter, image.round()), truth)


@parametrize_segmenters
def test_segment_does_not_reject_bright_rims_as_text(segmenter):
    truth = draw_discs(radius=20)
    image = 200 * (truth > 0) - 150 * (draw_discs(radius=16) > 0)
    assert_same_cells(segment_image(segmenter, image), truth)


@pytest.mark.parametrize("cell_size", [None, 56])
def test_segment_groups_nucleoli_on_unstained_nucleoplasm(cell_size):
    truth, centres = draw_discs(400, 100, 28), np.zeros((400, 400), bool)
    for y, x in ((38, 42), (61, 44), (50, 63)):
        centres[y::100, x::100] = True
    nucleoli = ndi.distance_transform_edt(~centres) <= 4.5
    predicted = segment_image(hep2, simulate_image(200 * nucleoli), cell_size)
    assert_same_cells(predicted, truth, 0.5)
    assert predicted[nucleoli].all()


def test_segment_detects_dim_cells_beside_bright_cells():
    truth = draw_discs()
    image = simulate_image(np.where(truth % 2, 200, 40) * (truth > 0))
    assert_same_cells(segment_image(fluorescence, image), truth)


@pytest.mark.parametrize(
    ("dot_count", "radius", "nucleoplasm"), [(40, 1.5, 0), (40, 1.5, 10), (3, 4, 15)]
)
def test_segment_returns_one_label_per_dotted_nucleus(dot_count, radius, nucleoplasm):
    truth, random = draw_discs(384, 96, 26), np.random.default_rng(2)
    centres = np.zeros(truth.shape, bool)
    inner = ndi.grey_erosion(truth, size=5)
    for label in range(1, truth.max() + 1):
        centres.flat[random.choice(np.flatnonzero(inner == label), dot_count)] = True
    dots = ndi.distance_transform_edt(~centres) <= radius
    assert_same_cells(
        segment_image(hep2, simulate_image(200 * dots + nucleoplasm * (truth > 0))), truth, 0.5
    )


@pytest.mark.parametrize("size", [24, 90])
def test_segment_crop_ignores_brighter_neighbour(size):
    y, x = np.mgrid[:size, :size] / size
    cell = np.hypot(y - 0.5, x - 0.5) < 0.27
    crop = simulate_image(80 * cell + 160 * (np.hypot(y, x) < 0.3)).astype(np.float32)
    assert_same_cells(fluorescence.segment_crop(crop[None], Recipe()).astype(int), cell.astype(int))


@pytest.mark.parametrize(
    "crop", [np.ones((24, 24)), generate_noise((24, 24)), generate_noise((1, 1))]
)
def test_segment_crop_returns_empty_mask_for_blank_crop(crop):
    assert not fluorescence.segment_crop(crop.astype(np.float32)[None], Recipe()).any()

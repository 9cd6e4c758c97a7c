import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from match_scores import compute_match_scores
from PIL import Image, ImageDraw
from scipy import ndimage

from napari_cellclass.image.background import compute_tissue_mask
from napari_cellclass.recipes import Recipe
from napari_cellclass.segmentation.base import SEGMENTERS

tissue = SEGMENTERS["tissue"]
HAEMATOXYLIN = np.array([0.65, 0.70, 0.29])[:, None, None]
EOSIN = np.array([0.20, 0.80, 0.45])[:, None, None]


def as_pixels(values):
    return np.ascontiguousarray(np.clip(values, 0, 255), np.float32)


def render_stain(nuclear, zoom=1.0):
    rng = np.random.default_rng(0)
    stroma = ndimage.gaussian_filter(rng.normal(size=nuclear.shape), 4 * zoom)
    eosin = np.maximum(0.5 + 0.15 * stroma / stroma.std(), 0)
    density = HAEMATOXYLIN * ndimage.gaussian_filter(nuclear, 0.7 * zoom) + EOSIN * eosin
    return as_pixels(245 * np.exp(-density) + rng.normal(0, 2, density.shape))


def draw_field(size=200, zoom=1.0):
    """Draw touching dark nuclei of 16 pixels, and at every fifth position a vesicular one of 30."""
    rng = np.random.default_rng(1)
    y, x = np.mgrid[: int(size * zoom), : int(size * zoom)] / zoom
    nuclear, truth = np.zeros(y.shape), np.zeros(y.shape, np.int32)
    for index, corner in enumerate(np.ndindex(size // 40, size // 40)):
        centre_y, centre_x = 40 * np.array(corner) + 20 + rng.uniform(-2, 2, 2)
        if index % 5 == 2:
            distance = np.hypot(y - centre_y, x - centre_x)
            nuclear[distance < 15] = 0.9
            nuclear[distance < 12.5] = 0.15
            nuclear[np.hypot(y - centre_y - 5, x - centre_x) < 2.5] = 1.2
            truth[distance < 15] = truth.max() + 1
        else:
            for shift in (-8, 8):
                inside = np.hypot(y - centre_y, x - centre_x - shift) < 8
                nuclear[inside], truth[inside] = rng.uniform(1.2, 1.6), truth.max() + 1
    return render_stain(nuclear, zoom), truth


def segment_image(pixels):
    return tissue.segment_field(
        pixels, tissue.estimate_parameters(pixels, Recipe(), None), Recipe()
    )


def create_constant_image(colour, size=160):
    return as_pixels(np.broadcast_to(np.reshape(colour, (3, 1, 1)), (3, size, size)))


@pytest.mark.parametrize("zoom", [0.5, 1, 2, 4])
def test_segment_detects_touching_and_vesicular_nuclei_at_any_magnification(zoom):
    pixels, truth = draw_field(zoom=zoom)
    parameters = tissue.estimate_parameters(pixels, Recipe(), None)
    labels = tissue.segment_field(pixels, parameters, Recipe())
    assert parameters.diameter == pytest.approx(16 * zoom, rel=0.15)
    assert labels.dtype == np.int32
    assert np.unique(labels).tolist() == list(range(truth.max() + 1))
    assert compute_match_scores(labels, truth).pq > 0.8


@pytest.mark.parametrize("power", [0.5, 1.5], ids=["faded", "heavy"])
def test_segment_is_invariant_to_stain_intensity(power):
    pixels, truth = draw_field()
    assert compute_match_scores(segment_image(255 * (pixels / 255) ** power), truth).f1 == 1


def test_segment_splits_overlapping_nuclei():
    y, x = np.mgrid[:240, :240] % 60 - 29.5
    pairs = np.hypot(y, abs(x) - 9) < 10
    pixels = render_stain(1.4 * pairs)
    labels = tissue.segment_field(
        pixels, tissue.estimate_parameters(pixels, Recipe(), None), Recipe()
    )
    left, right = labels[30::60, 20::60], labels[30::60, 39::60]
    assert (left != right).all()
    assert 28 <= np.count_nonzero([left, right]) == labels.max()


def test_segment_retains_border_nuclei():
    pixels, truth = draw_field()
    assert compute_match_scores(segment_image(as_pixels(pixels[:, 20:])), truth[20:]).f1 == 1


BLANK_IMAGES = {
    "black": lambda: create_constant_image((0, 0, 0)),
    "purple": lambda: create_constant_image((120, 80, 170)),
    "glass": lambda: as_pixels(np.random.default_rng(0).normal(235, 6, (3, 160, 160))),
    "noise": lambda: as_pixels(np.random.default_rng(0).uniform(0, 255, (3, 160, 160))),
    "stroma": lambda: render_stain(np.zeros((160, 160))),
}


@pytest.mark.parametrize("kind", BLANK_IMAGES)
def test_segment_returns_no_labels_for_blank_image(kind):
    pixels = BLANK_IMAGES[kind]()
    assert not segment_image(pixels).any()


@pytest.mark.parametrize("background", [(240, 240, 240), (230, 160, 200)], ids=["glass", "eosin"])
def test_segment_ignores_scale_bar_text_blood_and_ink(background):
    image = Image.new("RGB", (200, 160), background)
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 140, 120, 148), "black")
    draw.text((20, 100), "100 um", "black", font_size=28)
    colours = [(0, 0, 0), (220, 60, 80), (20, 130, 90), (10, 110, 200), (90, 60, 140)]
    for index, colour in enumerate(colours):
        draw.circle((20 + 40 * index, 40), 9, colour)
    labels = segment_image(as_pixels(np.moveaxis(np.array(image), -1, 0)))
    assert labels.max() == labels[40, 180] == 1


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([None, 3.0, 1000.0]))
def test_segment_accepts_any_small_image(height, width, cell_size):
    pixels = as_pixels(draw_field(size=40)[0][:, :height, :width])
    labels = tissue.segment_field(
        pixels, tissue.estimate_parameters(pixels, Recipe(cell_size=cell_size), None), Recipe()
    )
    assert labels.shape == tissue.segment_crop(pixels, Recipe()).shape == (height, width)
    assert len(np.unique(labels[labels > 0])) == labels.max()


@pytest.mark.parametrize(("x", "size"), [(52, 24), (52, 64), (100, 40), (100, 64)])
def test_segment_crop_returns_only_the_complete_central_cell(x, size):
    pixels, truth = draw_field()
    window = np.s_[60 - size // 2 : 60 + size // 2, x - size // 2 : x + size // 2]
    predicted = tissue.segment_crop(as_pixels(pixels[:, *window]), Recipe())
    expected = truth[window] == truth[60, x]
    assert (predicted & expected).sum() > 0.8 * (predicted | expected).sum()


@pytest.mark.parametrize(
    ("colour", "expected"),
    [
        ((243, 243, 243), False),
        ((190, 190, 190), False),
        ((240, 232, 205), False),
        ((0, 0, 0), False),
        ((241, 223, 241), True),
        ((230, 160, 200), True),
        ((40, 30, 50), True),
    ],
)
def test_tissue_mask_excludes_glass_and_padding(colour, expected):
    assert compute_tissue_mask(create_constant_image(colour, size=1)).item() is expected

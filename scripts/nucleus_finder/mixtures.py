"""The mixture of training data for each network."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from numpy.random import Generator

from nucleus_finder.batches import Batch, Source, generate_batches
from nucleus_finder.counterstain import draw_counterstain, draw_rectangles, draw_uniform_nuclei
from nucleus_finder.fields import Field, read_dataset
from nucleus_finder.grafting import insert_synthetic_nuclei
from nucleus_finder.microscope import augment_fluorescence, draw_dark_background, normalize_field
from nucleus_finder.nuclear_dab import apply_nuclear_dab
from nucleus_finder.patterns import draw_well
from nucleus_finder.staining import augment_stain, simulate_scanner
from nucleus_finder.tissue import draw_section, draw_slide_background, stain_uniformly
from nucleus_finder.white_cells import draw_white_cells

# Ranges of median nucleus diameter in pixels: four to detect, and two to treat as background.
BRIGHTFIELD_DIAMETERS = (11.5, 30.0)
IMMUNOSTAIN_DIAMETERS = (11.5, 38.0)
UNIFORM_DIAMETERS = (10.0, 26.0)
FLUORESCENCE_DIAMETERS = (13.5, 35.0)
UNDERSIZED_DIAMETERS = (2.5, 5.0)
OVERSIZED_DIAMETERS = (80.0, 170.0)


def generate_brightfield_batches(
    rng: Generator, data_directory: Path, *, has_uniform_nuclei: bool = False
) -> Iterator[Batch]:
    def create_sampler(dataset_name: str) -> Callable[[Generator], Field]:
        fields = [
            field.downsample_to_diameter(30)
            for field in read_dataset(data_directory, dataset_name, colour=True)
        ]

        def sample_field(rng: Generator) -> Field:
            field = fields[rng.integers(len(fields))]
            return augment_stain(rng, field) if rng.random() < 0.95 else field

        return sample_field

    nuinsseg, tnbc = create_sampler("nuinsseg"), create_sampler("tnbc")
    kromp = _create_fluorescence_sampler(data_directory, "kromp", 30)
    section = partial(draw_section, diameter=23)

    def sample_nuclear_dab(rng: Generator) -> Field:
        samplers = (nuinsseg, tnbc, kromp, section, partial(draw_counterstain, diameter=24))
        sampler = samplers[rng.choice(len(samplers), p=(0.2, 0.2, 0.1, 0.35, 0.15))]
        return apply_nuclear_dab(rng, sampler(rng))

    def sample_uniform_nuclei(rng: Generator) -> Field:
        return stain_uniformly(rng, draw_uniform_nuclei(rng, 24).labels, 24)

    sources = [
        Source(0.27, nuinsseg, BRIGHTFIELD_DIAMETERS),
        Source(0.19, tnbc, BRIGHTFIELD_DIAMETERS),
        Source(
            0.06, lambda rng: insert_synthetic_nuclei(rng, nuinsseg(rng)), BRIGHTFIELD_DIAMETERS
        ),
        Source(0.12, lambda rng: insert_synthetic_nuclei(rng, tnbc(rng)), BRIGHTFIELD_DIAMETERS),
        Source(0.05, create_sampler("dsb2018-stained"), BRIGHTFIELD_DIAMETERS),
        Source(0.36, section, BRIGHTFIELD_DIAMETERS),
        Source(0.19, sample_nuclear_dab, IMMUNOSTAIN_DIAMETERS),
        Source(0.04, partial(draw_white_cells, diameter=24), BRIGHTFIELD_DIAMETERS),
        Source(0.07, partial(draw_slide_background, diameter=20), BRIGHTFIELD_DIAMETERS),
        Source(0.01, nuinsseg, UNDERSIZED_DIAMETERS, as_background=True),
        Source(0.01, tnbc, UNDERSIZED_DIAMETERS, as_background=True),
        Source(0.015, nuinsseg, OVERSIZED_DIAMETERS, as_background=True),
        Source(0.02, tnbc, OVERSIZED_DIAMETERS, as_background=True),
        Source(0.015, sample_nuclear_dab, OVERSIZED_DIAMETERS, as_background=True),
    ]
    if has_uniform_nuclei:
        sources.append(Source(0.11, sample_uniform_nuclei, UNIFORM_DIAMETERS))
    return generate_batches(rng, sources, lambda *patch: 1 - simulate_scanner(*patch))


def generate_fluorescence_batches(rng: Generator, data_directory: Path) -> Iterator[Batch]:
    dsb2018, kromp = (
        _create_fluorescence_sampler(data_directory, dataset_name, 35)
        for dataset_name in ("dsb2018", "kromp")
    )
    sources = [
        Source(0.36, dsb2018, FLUORESCENCE_DIAMETERS),
        Source(0.15, kromp, FLUORESCENCE_DIAMETERS),
        Source(0.39, partial(draw_counterstain, diameter=24), FLUORESCENCE_DIAMETERS),
        Source(0.04, partial(draw_uniform_nuclei, diameter=24), FLUORESCENCE_DIAMETERS),
        Source(0.025, partial(draw_rectangles, diameter=24), FLUORESCENCE_DIAMETERS),
        Source(0.09, partial(draw_dark_background, diameter=20), FLUORESCENCE_DIAMETERS),
        Source(0.015, dsb2018, UNDERSIZED_DIAMETERS, as_background=True),
        Source(
            0.01, partial(draw_counterstain, diameter=8), UNDERSIZED_DIAMETERS, as_background=True
        ),
        Source(
            0.02,
            _create_fluorescence_sampler(data_directory, "kromp", 110),
            OVERSIZED_DIAMETERS,
            as_background=True,
        ),
        Source(
            0.025, partial(draw_counterstain, diameter=100), OVERSIZED_DIAMETERS, as_background=True
        ),
    ]
    return generate_batches(rng, sources, augment_fluorescence)


def generate_hep2_batches(rng: Generator, data_directory: Path) -> Iterator[Batch]:
    sources = [
        Source(0.78, partial(draw_well, diameter=28), FLUORESCENCE_DIAMETERS),
        Source(
            0.05,
            _create_fluorescence_sampler(data_directory, "dsb2018", 35),
            FLUORESCENCE_DIAMETERS,
        ),
        Source(
            0.03, _create_fluorescence_sampler(data_directory, "kromp", 35), FLUORESCENCE_DIAMETERS
        ),
        Source(0.04, partial(draw_uniform_nuclei, diameter=24), FLUORESCENCE_DIAMETERS),
        Source(0.025, partial(draw_rectangles, diameter=24), FLUORESCENCE_DIAMETERS),
        Source(0.09, partial(draw_dark_background, diameter=20), FLUORESCENCE_DIAMETERS),
        Source(0.025, partial(draw_well, diameter=8), UNDERSIZED_DIAMETERS, as_background=True),
        Source(0.085, partial(draw_well, diameter=100), OVERSIZED_DIAMETERS, as_background=True),
    ]
    return generate_batches(rng, sources, augment_fluorescence)


def _create_fluorescence_sampler(
    data_directory: Path, dataset_name: str, diameter: float
) -> Callable[[Generator], Field]:
    fields = [
        normalize_field(field).downsample_to_diameter(diameter)
        for field in read_dataset(data_directory, dataset_name, colour=False)
    ]
    return lambda rng: fields[rng.integers(len(fields))]

"""Compile the feature kernels in a subprocess while the main process segments its first image.

numba compiles on one thread only, but processes share its disk cache.
"""

import atexit
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np

from napari_cellclass._utils.jit import needs_compilation
from napari_cellclass._utils.parallel import THREAD_COUNT
from napari_cellclass.features import cells
from napari_cellclass.features.families import load_families
from napari_cellclass.image.stack import RGB
from napari_cellclass.recipes import Recipe


@cache
def start_background_compilation(family_names: tuple[str, ...]) -> None:
    if (
        family_names and THREAD_COUNT > 1 and needs_compilation(cells._measure_labels)
    ):  # used by every analysis
        with suppress(OSError):  # then this process compiles them itself
            # -P keeps the working directory off sys.path, so that its files are not imported.
            command = [sys.executable, "-P", "-m", __name__, *family_names]
            process = subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            atexit.register(process.wait)
            atexit.register(process.kill)  # runs first


def _compile_families(family_names: list[str]) -> None:
    """Measure a synthetic cell, in reverse family order: the parent starts with the first."""
    recipe = Recipe().with_settings(features=family_names[::-1])
    pixels = np.random.default_rng(0).uniform(0, 255, (len(RGB), 48, 48)).astype(np.float32)
    square = cells.Cells.from_field(pixels, np.pad(np.ones((16, 16), np.int32), 16), RGB)
    for family in load_families(recipe):
        family.measure(square, recipe)


if __name__ == "__main__":
    _compile_families(sys.argv[1:])

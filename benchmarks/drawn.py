"""Synthetic inputs that nothing was tuned to."""

from pathlib import Path

import numpy as np
import tifffile

import napari_cellclass as cc


def draw_discs(count: int, radius: float, pitch: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a noisy field of `count` discs of two brightnesses, and its labels."""
    column_count, rng = int(np.ceil(np.sqrt(count))), np.random.default_rng(0)
    ys, xs = np.ogrid[: column_count * pitch, : column_count * pitch]
    inside = np.hypot(ys % pitch - pitch / 2, xs % pitch - pitch / 2) < radius
    labels = (ys // pitch * column_count + xs // pitch + 1) * inside
    labels[labels > count] = 0
    image = rng.normal(12, 3, labels.shape) + (labels > 0) * (90 + 80 * (labels % 2))
    return image.clip(0, 255).astype(np.uint8), labels.astype(np.int32)


def read_follicle() -> np.ndarray:
    return tifffile.imread(cc.sample_table("he").parent / "he" / "follicle.tif")


def write_slide(path: Path, height: int, width: int) -> None:
    """Write a tiled JPEG TIFF that is all tissue, one tile at a time."""
    tile_size, sample = 512, read_follicle()
    mirrored = np.pad(sample, ((0, len(sample)), (0, len(sample)), (0, 0)), "symmetric")

    def iter_tiles():
        for top in range(0, height, tile_size):
            strip = mirrored.take(range(top, top + tile_size), axis=0, mode="wrap")
            for left in range(0, width, tile_size):
                yield strip.take(range(left, left + tile_size), axis=1, mode="wrap")

    tifffile.imwrite(
        path,
        iter_tiles(),
        shape=(height, width, 3),
        dtype=np.uint8,
        tile=(tile_size, tile_size),
        compression="jpeg",
        bigtiff=True,
        resolution=(40_000, 40_000),
        resolutionunit="CENTIMETER",
    )


def draw_volume() -> tuple[np.ndarray, np.ndarray]:
    """Return 1,000 nuclei in 64 × 512 × 512 voxels of z aspect 2, and their labels."""
    rng, labels = np.random.default_rng(0), np.zeros((64, 512, 512), np.uint16)
    grid = np.indices((16, 32, 32)) - np.reshape([7.5, 15.5, 15.5], (3, 1, 1, 1))
    for cell, (z, y, x) in zip(range(1, 1001), np.ndindex(4, 16, 16), strict=False):
        radii = rng.uniform(0.7, 1.2, (3, 1, 1, 1)) * np.reshape([6, 12, 12], (3, 1, 1, 1))
        inside = np.square(grid / radii).sum(axis=0) < 1
        labels[16 * z :, 32 * y :, 32 * x :][:16, :32, :32] = cell * inside
    levels = np.r_[100, rng.uniform(500, 1500, 1000)]
    return rng.poisson(levels[labels]).astype(np.uint16), labels

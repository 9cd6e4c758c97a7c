"""The synthetic samples that ship with the package."""

from functools import cache
from importlib.resources import files
from pathlib import Path

from napari_cellclass.datasets.dataset import read_dataset
from napari_cellclass.io.image_reader import read_image

TABLES = {"hep2": "hep2.csv", "he": "he.csv"}


def sample_table(recipe: str) -> Path:
    """Return the path of a synthetic sample data set.

    Parameters
    ----------
    recipe : {"hep2", "he"}
        The recipe that the samples are intended for.

    Returns
    -------
    Path
        The data set's table. Its image paths are relative to the table's directory.

    Examples
    --------
    >>> sample_table("he").name
    'he.csv'
    """
    return Path(str(files("napari_cellclass_data") / "sample_data" / TABLES[recipe]))


@cache
def compute_sample_digests() -> frozenset[str]:
    """Return the samples' pixel digests, which also identify a copy or a layer of a sample."""
    records = read_dataset([sample_table(recipe) for recipe in TABLES]).records
    return frozenset(read_image(record.path).planes[0].digest for record in records)

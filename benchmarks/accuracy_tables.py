"""Data sets as tables that can be split, and predictions on them."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import napari_cellclass as cc


def read_table(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path)
    for column in {"image", "mask"} & set(table):
        table[column] = [str(path.parent / name) for name in table[column]]
    return table


def predict_table(
    model: cc.Model, table: pd.DataFrame, *, crops: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return cells.csv and specimens.csv, each with its specimens' class as `truth`."""
    truth = table.groupby("specimen")["class"].first()
    with TemporaryDirectory() as directory:
        run = cc.run_batch(
            "predict", table.drop(columns="class"), directory, model=model, crops=crops
        )
        if run.errors:
            raise RuntimeError(run.errors[0])
        cells, specimens = (
            pd.read_csv(Path(directory, f"{n}.csv")) for n in ("cells", "specimens")
        )
    for result in (cells, specimens):
        result["truth"] = result["specimen"].map(truth)
    return cells, specimens

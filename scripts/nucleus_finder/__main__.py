"""Train the nucleus finder's networks, export them, and fit their thresholds.

Run the same command again to resume from the last checkpoint.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

from napari_cellclass.segmentation.network.models import WEIGHTS_DIRECTORY
from nucleus_finder import mixtures
from nucleus_finder.network import export_network
from nucleus_finder.thresholds import fit_threshold
from nucleus_finder.training import Stage, load_network, train_stage

VERSION = "2"
# Later stages fine-tune a network that is already trained on the shapes of nuclei.
STAGES = (
    Stage("brightfield", 3, mixtures.generate_brightfield_batches, 26_000, (1.0, 0.02)),
    Stage(
        "fluorescence",
        1,
        mixtures.generate_fluorescence_batches,
        9_000,
        (0.8, 0.02),
        initial_stage="brightfield",
    ),
    Stage(
        "hep2", 1, mixtures.generate_hep2_batches, 7_000, (0.8, 0.02), initial_stage="fluorescence"
    ),
    # Without this stage, round, uniformly stained nuclei are taken for specks of ink.
    Stage(
        "brightfield-uniform",
        3,
        partial(mixtures.generate_brightfield_batches, has_uniform_nuclei=True),
        1_200,
        (0.12, 0.01),
        initial_stage="brightfield",
        shift_loss_fraction=1.0,
    ),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nucleus_finder", description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory that contains training/"
    )
    parser.add_argument(
        "--checkpoints", type=Path, required=True, help="the directory for checkpoint files"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    options.checkpoints.mkdir(parents=True, exist_ok=True)
    WEIGHTS_DIRECTORY.mkdir(exist_ok=True)
    for stage in STAGES:
        train_stage(stage, options.data, options.checkpoints, options.seed)
    thresholds = {}
    last_stages = {stage.name.partition("-")[0]: stage for stage in STAGES}
    for kind, stage in last_stages.items():
        network = load_network(options.checkpoints / f"{stage.name}.pt", stage.channel_count)
        export_network(network, WEIGHTS_DIRECTORY, kind)
        thresholds[kind] = fit_threshold(kind, options.data, options.seed)
    metadata = {"name": "nucleus-finder", "version": VERSION, "thresholds": thresholds}
    (WEIGHTS_DIRECTORY / "finder.json").write_text(
        json.dumps(metadata, indent=2) + "\n", encoding="utf-8"
    )


if __name__ == "__main__":
    main()

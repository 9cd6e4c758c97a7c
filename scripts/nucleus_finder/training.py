"""The training loop, with checkpoints and averaged weights."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import loky
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from napari_cellclass.segmentation.network.models import OUTPUT_STRIDE, RAY_COUNT, STRIDE
from nucleus_finder.batches import Batch
from nucleus_finder.muon import Muon
from nucleus_finder.network import Network

# The intervals and the warm-up are in optimiser steps.
_CHECKPOINT_INTERVAL = 1000
_WARM_UP_STEPS = 100
_EMA_INTERVAL = 10
_EMA_RATE = 0.02  # weight of the newest value in the exponential moving average
_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Stage:
    """A training stage with linear learning-rate decay, initialised from `initial_stage` if set."""

    name: str  # a network's kind, with an optional suffix after a hyphen
    channel_count: int
    generate_batches: Callable[[Generator, Path], Iterator[Batch]]
    step_count: int
    rate_factors: tuple[float, float]
    initial_stage: str | None = None
    # In this last fraction of the steps, a consistency loss makes predictions independent of the
    # grid's offset in the image.
    shift_loss_fraction: float = 0.25


@dataclass(frozen=True)
class _BatchStream(IterableDataset):
    """The batches of `stage`, with a different seed in each worker process."""

    stage: Stage
    data_directory: Path
    seed: tuple[int, ...]

    def __iter__(self) -> Iterator[list[Tensor]]:
        cv2.setNumThreads(1)
        rng = np.random.default_rng([*self.seed, get_worker_info().id])
        for images, *targets in self.stage.generate_batches(rng, self.data_directory):
            yield [torch.from_numpy(images).half(), *map(torch.from_numpy, targets)]


def load_network(path: Path, channel_count: int) -> Network:
    """Return a network for `channel_count` channels with the averaged weights saved at `path`."""
    weights = torch.load(path, "cpu")["average"]
    if weights["stem.0.weight"].shape[1] != channel_count:
        weights["stem.0.weight"] = weights["stem.0.weight"].sum(1, keepdim=True)
    network = Network(channel_count)
    network.load_state_dict(weights)
    return network


def train_stage(stage: Stage, data_directory: Path, checkpoint_directory: Path, seed: int) -> None:
    """Train `stage`, resuming from its checkpoint in `checkpoint_directory` if there is one."""
    torch.manual_seed(seed)
    network = Network(stage.channel_count)
    if stage.initial_stage:
        network = load_network(
            checkpoint_directory / f"{stage.initial_stage}.pt", stage.channel_count
        )
    network.to(_DEVICE, memory_format=torch.channels_last)
    muon_parameters = [
        p for name, p in network.named_parameters() if p.ndim == 4 and "head" not in name
    ]
    adamw_parameters = [
        p for name, p in network.named_parameters() if p.ndim == 1 or "head" in name
    ]
    optimisers = (
        Muon(muon_parameters, 0.01, 0.02),
        torch.optim.AdamW(adamw_parameters, 0.002, (0.9, 0.98), fused=True),
    )
    averaged_weights = {name: value.clone() for name, value in network.state_dict().items()}
    checkpoint_path = checkpoint_directory / f"{stage.name}.pt"
    completed_steps = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, _DEVICE)
        completed_steps = checkpoint["step"]
        averaged_weights = checkpoint["average"]
        network.load_state_dict(checkpoint["weights"])
        for optimiser, state in zip(optimisers, checkpoint["optimisers"], strict=True):
            optimiser.load_state_dict(state)
    if completed_steps >= stage.step_count:
        return
    stream = _BatchStream(stage, data_directory, (seed, completed_steps, *stage.name.encode()))
    batch_iterator = iter(
        DataLoader(
            stream,
            batch_size=None,
            num_workers=max(loky.cpu_count() - 1, 1),
            pin_memory=_DEVICE.type == "cuda",
            prefetch_factor=4,
        )
    )
    losses = []
    start_time = time.monotonic()
    for step in range(completed_steps + 1, stage.step_count + 1):
        rate_factor = np.interp(step, (0, stage.step_count), stage.rate_factors) * min(
            step / _WARM_UP_STEPS, 1
        )
        batch = [tensor.to(_DEVICE, non_blocking=True) for tensor in next(batch_iterator)]
        use_shift_loss = step > (1 - stage.shift_loss_fraction) * stage.step_count
        loss = _compute_losses(network, batch, use_shift_loss)
        loss.sum().backward()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = float(rate_factor * optimiser.defaults["lr"])
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
        if step % _EMA_INTERVAL == 0:
            for name, value in network.state_dict().items():
                if value.is_floating_point():
                    averaged_weights[name].lerp_(value, _EMA_RATE)
        if step % _CHECKPOINT_INTERVAL == 0 or step == stage.step_count:
            states = [optimiser.state_dict() for optimiser in optimisers]
            checkpoint = {
                "weights": network.state_dict(),
                "average": averaged_weights,
                "optimisers": states,
            }
            torch.save({"step": step, **checkpoint}, checkpoint_path.with_suffix(".part"))
            checkpoint_path.with_suffix(".part").replace(checkpoint_path)
            depth_loss, ray_loss, _ = torch.stack(losses).mean(0).tolist()
            elapsed_seconds = time.monotonic() - start_time
            print(
                f"{stage.name} {step}: depth {depth_loss:.4f}, rays {ray_loss:.4f}, "
                f"{elapsed_seconds:.0f} s"
            )
            losses.clear()


def _compute_losses(network: Network, batch: list[Tensor], use_shift_loss: bool) -> Tensor:
    """Return the depth cross-entropy, the ray loss and the shift loss (0 if disabled)."""
    images, depth, loss_weight, origins, rays = batch
    images = images.float().permute(0, 3, 1, 2)
    logits, log_rays = network.predict_maps(network.extract_features(images)[0])
    shift_loss = logits.new_zeros(())
    if use_shift_loss:
        shift_loss = _compute_shift_loss(network, images, logits, log_rays)
    predicted_rays = log_rays.flatten(2).gather(2, origins[:, None].expand(-1, RAY_COUNT, -1))
    predicted_rays = predicted_rays.transpose(1, 2).clamp(max=5).exp()
    has_target = rays > 0
    union = (torch.maximum(predicted_rays, rays) * has_target).sum(2)
    ray_loss = ((predicted_rays - rays).abs() * has_target).sum(2) / (union + 1e-3)
    # A patch with one nucleus has as many origins as a crowded one, but carries less information.
    patch_weight = depth.mean((1, 2)).sqrt()
    return torch.stack(
        [
            2 * functional.binary_cross_entropy_with_logits(logits, depth, loss_weight),
            3 * (ray_loss.mean(1) * patch_weight).mean(),
            shift_loss,
        ]
    )


def _compute_shift_loss(
    network: Network, images: Tensor, logits: Tensor, log_rays: Tensor
) -> Tensor:
    """Return the difference between predictions for `images` and for randomly shifted copies."""
    y, x = torch.randint(STRIDE, (2,)).tolist()
    crop_size = images.shape[-1] - STRIDE
    with torch.no_grad():
        features, _ = network.extract_features(images[..., y : y + crop_size, x : x + crop_size])
        shifted_logits, shifted_rays = network.predict_maps(features)
    # An odd shift falls between two points of the grid. The margins lack context.
    unshifted = torch.cat([logits[:, None], log_rays], 1)
    unshifted = functional.avg_pool2d(unshifted, (1 + y % 2, 1 + x % 2), 1)
    margin = STRIDE // OUTPUT_STRIDE
    interior_size = (crop_size - 2 * STRIDE) // OUTPUT_STRIDE
    unshifted = unshifted.narrow(2, margin + y // OUTPUT_STRIDE, interior_size).narrow(
        3, margin + x // OUTPUT_STRIDE, interior_size
    )
    interior = slice(margin, margin + interior_size)
    depth = shifted_logits[:, interior, interior].sigmoid()
    ray_difference = (unshifted[:, 1:] - shifted_rays[..., interior, interior]).abs().mean(1)
    return (2 * (unshifted[:, 0].sigmoid() - depth).abs() + 5 * depth * ray_difference).mean()

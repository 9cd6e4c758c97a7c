"""Muon (Jordan et al. 2024): momentum with an orthogonalised update for each layer."""

import torch
from torch import Tensor

_MOMENTUM = 0.92
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the quintic polynomial


class Muon(torch.optim.Optimizer):
    """Muon for convolution weights, which ``torch.optim.Muon`` does not accept."""

    def __init__(self, weights: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
                nesterov_update = weight.grad.lerp(momentum, _MOMENTUM)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(
                    _orthogonalize_matrix(nesterov_update.flatten(1)).view(weight.shape),
                    alpha=group["lr"],
                )


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with all singular values near 1, by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix

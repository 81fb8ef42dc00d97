"""An optimizer for matrices: momentum, with each row of the update scaled to length 1. It knows nothing of ranks."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import nn


class RowNorm(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[nn.Parameter], lr: float, weight_decay: float, momentum: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(F.normalize(state["velocity"], dim=1, eps=1e-8), alpha=group["lr"])

"""An exponential moving average of weights."""

from collections.abc import Iterable

import torch
from torch import Tensor


class EMA:
    """Float32, since small updates vanish in bfloat16, and bias-corrected, so the initial weights count for nothing."""

    def __init__(self, weights: Iterable[Tensor], decay: float) -> None:
        self.weights, self.decay, self.updates = list(weights), decay, 0
        self.values = [weight.detach().to(torch.float32, copy=True) for weight in self.weights]

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        share = (1 - self.decay) / (1 - self.decay**self.updates)
        torch._foreach_lerp_(self.values, [weight.float() for weight in self.weights], share)

    @torch.no_grad()
    def apply(self) -> None:
        torch._foreach_copy_(self.weights, self.values)

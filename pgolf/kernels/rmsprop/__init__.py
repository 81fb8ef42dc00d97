"""A step of AdamW with β₁ = 0, in place on flat tensors. LoRA's adapters hold half a billion weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from pgolf.kernels import has_triton

EPS = 1e-10


def rmsprop(
    weights: Tensor, squares: Tensor, gradients: Tensor, cast: Tensor, lr: float, beta2: float, keep: float, step: int
) -> None:
    """Weights decay by the factor `keep`, and are copied to `cast`. Steps count from 1."""
    gradients = gradients.float()
    squares.lerp_(gradients.square(), 1 - beta2)
    weights.mul_(keep).addcdiv_(gradients, (squares / (1 - beta2**step)).sqrt_().add_(EPS), value=-lr)
    cast.copy_(weights)


def load_rmsprop(device: torch.device) -> Callable[..., None]:
    if has_triton(device):
        from pgolf.kernels.rmsprop.fused import fused_rmsprop

        return fused_rmsprop
    return rmsprop

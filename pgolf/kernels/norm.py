"""RMS normalisation over the last axis, with no learned weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 2.0**-23


def normalise(x: Tensor) -> Tensor:
    return FromOutput.apply(x) if torch.compiler.is_compiling() else F.rms_norm(x, [x.shape[-1]], eps=EPS)


class FromOutput(torch.autograd.Function):
    """Differentiates from the output, which the next product keeps anyway, so that the input need not be kept too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        factor = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + EPS)
        # In float32 a plain cast is an alias, and torch 2.11 compiles such an output to a gradient of zero.
        y = (x * factor).to(x.dtype, copy=True)
        ctx.save_for_backward(y, factor)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        y, factor = ctx.saved_tensors
        return (factor * (d_y - y * (d_y.float() * y).mean(-1, keepdim=True))).to(y.dtype)

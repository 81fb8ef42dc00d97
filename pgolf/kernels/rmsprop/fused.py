"""The same step in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from pgolf.kernels.rmsprop import EPS

_BLOCK = 2048


@triton.jit
def rmsprop_kernel(weights, squares, gradients, cast, size, lr, share, keep, correction, eps, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    gradient, square = tl.load(gradients + index, inside).to(tl.float32), tl.load(squares + index, inside)
    square += share * (gradient * gradient - square)
    weight = keep * tl.load(weights + index, inside) - lr * gradient / (tl.sqrt(square / correction) + eps)
    tl.store(squares + index, square, inside)
    tl.store(weights + index, weight, inside)
    tl.store(cast + index, weight, inside)


def fused_rmsprop(
    weights: Tensor, squares: Tensor, gradients: Tensor, cast: Tensor, lr: float, beta2: float, keep: float, step: int
) -> None:
    size, settings = weights.numel(), map(float, (lr, 1 - beta2, keep, 1 - beta2**step, EPS))
    rmsprop_kernel[(triton.cdiv(size, _BLOCK),)](
        weights, squares, gradients, cast, size, *settings, _BLOCK, num_warps=8
    )

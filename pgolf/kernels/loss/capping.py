"""The soft cap, for the kernels of the loss."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def capped(raw, softcap, temperature):  # type: ignore[no-untyped-def]
    """The logit in bits, and the slope of the logit in nats. The kernel is short of arithmetic, not of bandwidth."""
    root = tl.rsqrt(1.0 + tl.exp2(raw * (2.0 * LOG2_E / softcap)))  # one instruction, where a division takes several
    tanh = 1.0 - 2.0 * root * root
    return tanh * (softcap * LOG2_E / temperature), (1.0 - tanh * tanh) * (1.0 / temperature)

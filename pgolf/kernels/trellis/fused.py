"""Viterbi's algorithm in one launch: a warp for each path, with the states across its lanes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgolf.kernels.trellis import PATH, STATE_BITS, STATES, TAPS


@triton.jit
def _nearest(wanted, subset):  # type: ignore[no-untyped-def]
    return subset + 4 * tl.floor((wanted - subset) * 0.25 + 0.5)


@triton.jit
def _branch(state, bit, BITS: tl.constexpr, TAP0: tl.constexpr, TAP1: tl.constexpr):  # type: ignore[no-untyped-def]
    """The state left, and u modulo 4. Only the first tap reaches the top bit, which therefore tells u's parity."""
    parity = state >> (BITS - 1)
    return (state ^ parity * TAP0 ^ bit * TAP1) << 1 | parity, 2 * bit + parity


@triton.jit(do_not_specialize=["length"])
def viterbi_kernel(  # type: ignore[no-untyped-def]
    targets, points, choices, length, PATH: tl.constexpr, BITS: tl.constexpr, TAP0: tl.constexpr, TAP1: tl.constexpr
):
    start = tl.program_id(0) * length + tl.program_id(1) * PATH
    steps = tl.minimum(PATH, length - tl.program_id(1) * PATH)
    choices += start.to(tl.int64) << BITS
    states = tl.arange(0, 1 << BITS)
    source0, subset0 = _branch(states, 0, BITS, TAP0, TAP1)
    source1, subset1 = _branch(states, 1, BITS, TAP0, TAP1)

    cost = tl.where(states == 0, 0.0, float("inf"))
    for time in range(steps):
        wanted = tl.load(targets + start + time) - 0.5
        error0, error1 = wanted - _nearest(wanted, subset0), wanted - _nearest(wanted, subset1)
        option0 = tl.gather(cost, source0, 0) + error0 * error0
        option1 = tl.gather(cost, source1, 0) + error1 * error1
        tl.store(choices + (time << BITS) + states, (option1 < option0).to(tl.int8))
        cost = tl.minimum(option0, option1)

    tl.debug_barrier()  # lanes now read one another's choices
    state = tl.argmin(cost, 0)
    for back in range(steps):
        at = steps - 1 - back
        state, subset = _branch(state, tl.load(choices + (at << BITS) + state).to(tl.int32), BITS, TAP0, TAP1)
        tl.store(points + start + at, _nearest(tl.load(targets + start + at) - 0.5, subset) + 0.5)


def fused_best_path(targets: Tensor) -> Tensor:
    targets = targets.contiguous()
    rows, length = targets.shape
    points, choices = torch.empty_like(targets), targets.new_empty(rows, length, STATES, dtype=torch.int8)
    viterbi_kernel[rows, triton.cdiv(length, PATH)](
        targets, points, choices, length, PATH, STATE_BITS, *TAPS, num_warps=1
    )
    return points

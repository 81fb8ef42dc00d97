"""The loss in one pass over the logits, which it overwrites with their gradient. No float32 logits reach memory."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _capped(raw, softcap, temperature):  # type: ignore[no-untyped-def]
    """The logit in bits, and the slope of the logit in nats. The kernel is short of arithmetic, not of bandwidth."""
    root = tl.rsqrt(1.0 + tl.exp2(raw * (2.0 * _LOG2_E / softcap)))  # one instruction, where a division takes several
    tanh = 1.0 - 2.0 * root * root
    return tanh * (softcap * _LOG2_E / temperature), (1.0 - tanh * tanh) * (1.0 / temperature)


@triton.jit
def loss_kernel(logits, targets, nats, softcap, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program a token."""
    token = tl.program_id(0).to(tl.int64)
    row, column = logits + token * VOCAB, tl.arange(0, BLOCK)
    target = row + tl.load(targets + token)
    target_bits, target_slope = _capped(tl.load(target).to(tl.float32), softcap, temperature)
    raw = tl.load(row + column, mask=column < VOCAB, other=-float("inf")).to(tl.float32)
    highest, _ = _capped(tl.max(raw), softcap, temperature)
    bits, slope = _capped(raw, softcap, temperature)
    weight = tl.where(column < VOCAB, tl.exp2(bits - highest), 0.0)
    total = tl.sum(weight)
    tl.store(row + column, weight * slope * (1.0 / total), mask=column < VOCAB)
    tl.debug_barrier()  # the target's entry is written twice
    tl.store(target, (tl.exp2(target_bits - highest) / total - 1.0) * target_slope)
    tl.store(nats + token, (tl.log2(total) + highest - target_bits) / _LOG2_E)


@torch.library.custom_op("pgolf::capped_loss", mutates_args=())
def _capped_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each target's nats, and their derivative in the raw logits."""
    logits = hidden @ head.T
    nats = hidden.new_empty(len(hidden), dtype=torch.float32)
    block = triton.next_power_of_2(len(head))
    loss_kernel[(len(hidden),)](
        logits, targets.contiguous(), nats, softcap, temperature, len(head), block, num_warps=loss_warps(block)
    )
    return nats, logits


def loss_warps(block: int) -> int:
    return min(32, max(1, block // 2048))


@_capped_loss.register_fake
def _(hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float) -> tuple[Tensor, Tensor]:
    return hidden.new_empty(len(hidden), dtype=torch.float32), hidden.new_empty(len(hidden), len(head))


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_nats: Tensor, _: None) -> tuple[Tensor | None, ...]:
    hidden, head, slopes = ctx.saved_tensors
    # A token's weight goes on the narrow side of each product, so the wide `slopes` are only ever read.
    weight = d_nats[:, None]
    d_hidden = ((slopes @ head) * weight).to(hidden.dtype)
    d_head = slopes.T @ (hidden * weight).to(hidden.dtype) if ctx.needs_input_grad[1] else None
    return d_hidden, d_head, None, None, None


_capped_loss.register_autograd(_backward, setup_context=_save)


def fused_loss(hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float) -> Tensor:
    return _capped_loss(hidden, head, targets, float(softcap), float(temperature))[0]

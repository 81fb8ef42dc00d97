"""The loss in one pass over the logits, which it overwrites with their gradient. No float32 logits reach memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgolf.kernels.loss.capping import LOG2_E, capped
from pgolf.kernels.loss.in_product import HIGHEST_LOGIT, loss_in_product


@triton.jit
def loss_kernel(logits, targets, nats, softcap, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """One program a token."""
    token = tl.program_id(0).to(tl.int64)
    row, column = logits + token * VOCAB, tl.arange(0, BLOCK)
    target = row + tl.load(targets + token)
    target_bits, target_slope = capped(tl.load(target).to(tl.float32), softcap, temperature)
    raw = tl.load(row + column, mask=column < VOCAB, other=-float("inf")).to(tl.float32)
    highest, _ = capped(tl.max(raw), softcap, temperature)
    bits, slope = capped(raw, softcap, temperature)
    weight = tl.where(column < VOCAB, tl.exp2(bits - highest), 0.0)
    total = tl.sum(weight)
    tl.store(row + column, weight * slope * (1.0 / total), mask=column < VOCAB)
    tl.debug_barrier()  # the target's entry is written twice
    tl.store(target, (tl.exp2(target_bits - highest) / total - 1.0) * target_slope)
    tl.store(nats + token, (tl.log2(total) + highest - target_bits) / LOG2_E)


@torch.library.custom_op("pgolf::capped_loss", mutates_args=())
def _capped_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float, in_product: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's nats; their derivative in the raw logits, times a number for each token; and those numbers."""
    if in_product:
        return loss_in_product(hidden, head, targets, softcap, temperature)
    logits = hidden @ head.T
    nats = hidden.new_empty(len(hidden), dtype=torch.float32)
    block = triton.next_power_of_2(len(head))
    loss_kernel[(len(hidden),)](
        logits, targets.contiguous(), nats, softcap, temperature, len(head), block, num_warps=loss_warps(block)
    )
    return nats, logits, torch.ones_like(nats)


def loss_warps(block: int) -> int:
    return min(32, max(1, block // 2048))


@_capped_loss.register_fake
def _(hidden: Tensor, head: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    nats = hidden.new_empty(len(hidden), dtype=torch.float32)
    return nats, hidden.new_empty(len(hidden), len(head)), torch.empty_like(nats)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_nats: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    hidden, head, slopes, totals = ctx.saved_tensors
    # A token's weight goes on the narrow side of each product, so the wide `slopes` are only ever read.
    weight = (d_nats / totals)[:, None]
    d_hidden = ((slopes @ head) * weight).to(hidden.dtype)
    d_head = slopes.T @ (hidden * weight).to(hidden.dtype) if ctx.needs_input_grad[1] else None
    return d_hidden, d_head, None, None, None, None


_capped_loss.register_autograd(_backward, setup_context=_save)


def fused_loss(hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float) -> Tensor:
    return _capped_loss(hidden, head, targets, float(softcap), float(temperature), False)[0]


def fused_training_loss(hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float) -> Tensor:
    in_product = softcap <= HIGHEST_LOGIT * temperature and head.shape[0] % 8 == head.shape[1] % 8 == 0
    return _capped_loss(hidden, head, targets, float(softcap), float(temperature), in_product)[0]

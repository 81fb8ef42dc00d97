"""The loss inside the head's product, which writes the logits' gradient and never the logits.

The cap bounds the logits, so softmax needs no maximum, and a tile needs nothing of its row's other tiles. Dividing by
the row's total is left to the backward pass. The logits are not rounded as `LanguageModel.logits` rounds them, so this
serves training, and not scores that must agree with those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pgolf.kernels.loss.capping import LOG2_E, capped
from pgolf.kernels.product import LAUNCH, TILE, by_halves, corner, operands, product_halves, tiles_of

HIGHEST_LOGIT = 45  # its exponential, and the inverse of a sum of those, leave float32 room for the gradients' scale
_TOKENS = tl.constexpr(8)


@triton.jit
def head_loss_kernel(  # type: ignore[no-untyped-def]
    hidden, head, slopes, sums, tokens, softcap, temperature, VOCAB: tl.constexpr, WIDTH: tl.constexpr
):
    """One program a tile. `sums` is (tiles across, tokens)."""
    row, column = corner(tl.program_id(0), VOCAB)
    halves, total = product_halves(hidden, head, row, column, WIDTH), tl.zeros([TILE], tl.float32)
    for half in tl.static_range(2):
        first = column + half * (TILE // 2)
        bits, slope = capped(halves[half], softcap, temperature)
        weight = tl.exp2(bits)
        if VOCAB % TILE.value:
            weight = tl.where(first + tl.arange(0, TILE // 2) < VOCAB, weight, 0.0)
        slopes.store([row, first], (weight * slope).to(slopes.dtype))
        total += tl.sum(weight, 1)
    token = row + tl.arange(0, TILE)
    tl.store(sums + column // TILE * tokens + token, total, token < tokens)


@triton.jit
def target_loss_kernel(  # type: ignore[no-untyped-def]
    hidden, head, targets, totals, slopes, nats, tokens, softcap, temperature,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Works out each target's logit again, for its loss and for its own term of the gradient."""
    token = tl.minimum(tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS), tokens - 1)
    target, total, channel = tl.load(targets + token), tl.load(totals + token), tl.arange(0, BLOCK)[None, :]
    x = tl.load(hidden + token[:, None] * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    w = tl.load(head + target[:, None] * WIDTH + channel, channel < WIDTH, 0.0).to(tl.float32)
    bits, slope = capped(tl.sum(x * w, 1), softcap, temperature)
    tl.store(slopes + token * VOCAB + target, (tl.exp2(bits) - total) * slope)
    tl.store(nats + token, (tl.log2(total) - bits) / LOG2_E)


def loss_in_product(
    hidden: Tensor, head: Tensor, targets: Tensor, softcap: float, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, head, (vocabulary, width), tokens = hidden.contiguous(), head.contiguous(), head.shape, len(hidden)
    slopes = hidden.new_empty(tokens, vocabulary)
    sums = hidden.new_empty(triton.cdiv(vocabulary, TILE.value), tokens, dtype=torch.float32)
    sizes = tokens, softcap, temperature, vocabulary, width
    head_loss_kernel[(tiles_of(slopes),)](*operands(hidden, head), by_halves(slopes), sums, *sizes, **LAUNCH)
    totals, nats = sums.sum(0), sums.new_empty(tokens)
    target_loss_kernel[(triton.cdiv(tokens, _TOKENS.value),)](
        hidden, head, targets.contiguous(), totals, slopes, nats, *sizes, triton.next_power_of_2(width)
    )
    return nats, slopes, totals

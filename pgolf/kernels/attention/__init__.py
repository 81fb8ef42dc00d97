"""Causal attention with grouped heads. Tensors are (batch, heads, time, channels).

There may be more keys than queries: the queries are then those of the last positions.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pgolf.errors import require
from pgolf.kernels import has_triton
from pgolf.kernels.attention import flash

_BLOCK = 512
# cuDNN takes 5.0 ms on Hopper where the flash back end takes 8.1.
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    earlier = key.shape[2] - query.shape[2]
    if earlier == 0:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril(earlier)
    return masked_attention(query, key, value, visible[None])


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """`visible` is (batch or 1, queries, keys). Query heads that share a key head run as one head with more queries."""
    folded = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    mask = visible.repeat(1, query.shape[1] // key.shape[1], 1)[:, None]
    with sdpa_kernel(_FASTEST_FIRST[1:]):  # cuDNN would compile a plan for every new length
        return F.scaled_dot_product_attention(folded, key, value, attn_mask=mask).reshape(query.shape)


def segment_attention(query: Tensor, key: Tensor, value: Tensor, reach: Tensor, span: int, frozen: int = 0) -> Tensor:
    """Each query sees its own key and the `reach` (batch, queries) before it, which is less than `span`.

    Nothing will read the gradients of the first `frozen` keys and values, so a back end may leave them undefined.
    """
    earlier = key.shape[2] - query.shape[2]
    positions = torch.arange(key.shape[2], device=key.device)
    results = []
    # A whole packed row's mask would take gigabytes. Blocks are counted, so that lengths can share a compiled graph.
    for start in range(0, (query.shape[2] + _BLOCK - 1) // _BLOCK * _BLOCK, _BLOCK):
        block, sources = slice(start, start + _BLOCK), slice(max(0, earlier + start - span), earlier + start + _BLOCK)
        distance = positions[earlier:][block, None] - positions[sources]
        visible = (distance >= 0) & (distance <= reach[:, block, None])
        results.append(masked_attention(query[:, :, block], key[:, :, sources], value[:, :, sources], visible))
    return torch.cat(results, 2)


def choose_attention(name: str, head_size: int, dtype: torch.dtype, device: torch.device) -> str:
    """The back end that `name` stands for. One that cannot serve is an error, never a fallback."""
    fast = has_triton(device) and dtype == torch.bfloat16 and head_size in (16, 32, 64, 128)
    if name == "plain" or (name == "auto" and not fast):
        return "plain"
    require(fast, f"attention={name} needs a GPU, Triton, bfloat16 and heads of 16, 32, 64 or 128; plain runs anywhere")
    return flash.activate(device) if name == "flash" else "triton"


def load_attention(chosen: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor] | None]:
    """`segment_attention`, and `projected_attention` if that has a kernel.

    FlashAttention takes only whole segments, so beside it the Triton kernels serve states and sliding spans.
    """
    if chosen == "plain":
        return segment_attention, None
    from pgolf.kernels.attention.fused import fused_projected_attention, fused_segment_attention

    return fused_segment_attention, fused_projected_attention

"""The work around attention: norms, rotary positions and gains before it, XSA and gates after it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgolf.kernels.attention import segment_attention
from pgolf.kernels.norm import rms_norm
from pgolf.kernels.rotary import rotate, rotation


class Heads(NamedTuple):
    kv_heads: int
    size: int  # channels of each
    rotating: int  # of those
    base: float  # RoPE's
    value_silu: bool
    exclude_self: bool


def split(projected: Tensor, gain: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    """A projection's columns: queries, keys, values, and then any logits of the heads' gates, with padding."""
    width, kv_width = len(gain) * heads.size, heads.kv_heads * heads.size
    return projected.tensor_split([width, width + kv_width, width + 2 * kv_width], -1)


def prepared(
    query: Tensor, key: Tensor, value: Tensor, gain: Tensor, positions: Tensor, heads: Heads
) -> tuple[Tensor, ...]:
    """From flat products to queries, keys and values that are (batch, time, heads, channels)."""
    query, key, value = (tensor.unflatten(-1, (-1, heads.size)) for tensor in (query, key, value))
    if heads.value_silu:
        value = F.silu(value)
    table = rotation(positions, heads.size, heads.rotating, heads.base)
    query = (rotate(rms_norm(query), table) * gain[:, None]).to(value.dtype)
    return query, rotate(rms_norm(key), table).to(value.dtype), value


def finished(y: Tensor, value: Tensor, gates: Tensor | None, heads: Heads) -> Tensor:
    """From attention's result, which has heads before time, to a flat output. `gates` is (batch, time, heads)."""
    y = y.transpose(1, 2)
    if heads.exclude_self:
        grouped = y.unflatten(2, (heads.kv_heads, -1))
        own = F.normalize(value.float(), dim=-1)[:, :, :, None]
        y = (grouped - (grouped * own).sum(-1, keepdim=True) * own).flatten(2, 3).to(y.dtype)
    return (y if gates is None else y * gates[..., None]).flatten(2)


def projected_attention(projected: Tensor, gain: Tensor, reach: Tensor, span: int, heads: Heads) -> Tensor:
    """All of it, for rows that start at position 0. `gain` has a number for each query head."""
    query, key, value, logits = split(projected, gain, heads)
    positions = torch.arange(projected.shape[1], device=projected.device)[None]
    query, key, value = prepared(query, key, value, gain, positions, heads)
    gates = logits[..., : len(gain)].sigmoid() if logits.shape[2] else None
    y = segment_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), reach, span)
    return finished(y, value, gates, heads)

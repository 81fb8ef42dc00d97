"""Launches the attention kernels. Shapes are static, so nothing recompiles or waits for the host."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pgolf.kernels.attention import tiles
from pgolf.kernels.attention.heads import Layout, segment_attention_prepare_kernel, segment_attention_table_kernel
from pgolf.kernels.attention.projected import Heads


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


FORWARD = Tiling(64, 64, 4, 3, 168)
QUERY_GRADIENT = Tiling(64, 64, 4, 3, 168)
KEY_GRADIENT = Tiling(128, 64, 4, 2)
WIDE = Tiling(64, 64, 4, 2)  # heads of 128 leave fewer registers and less shared memory
_LOG2_E = math.log2(math.e)


def _has_tma(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 9


def _source(tensor: Tensor, width: int, tokens: int, size: int) -> Tensor | TensorDescriptor:
    """Hopper's TMA fetches whole tiles. On earlier chips, Triton would imitate it an element at a time."""
    if not _has_tma(tensor.device):
        return tensor
    batch, length, channels = tensor.shape
    return TensorDescriptor(tensor, [batch, length, channels], [length * width, width, 1], [1, tokens, size])


def _launch(kernel: Any, tiling: Tiling, d: Layout, over: int, by_key: tuple, by_row: tuple, *rest: Any) -> None:
    """A program for each key head and tile of `over` keys or, if there is nothing to fetch `by_row`, rows."""
    tiling = tiling if d.size <= 64 else WIDE
    key, value = by_key
    kernel[d.kv_heads, -(-over // (tiling.keys if by_row else tiling.rows)), len(key)](
        _source(key, d.kv_width, tiling.keys, d.size), _source(value, d.value_width, tiling.keys, d.size),
        *(_source(tensor, d.size, tiling.rows, d.size) for tensor in by_row),
        *rest, replace(d, rows=tiling.rows, keys=tiling.keys),
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
    )  # fmt: skip


def _results(query: Tensor, d: Layout) -> tuple[Tensor, Tensor]:
    """Attention's result, and two notes on each row: the log of its sum of weights, and XSA's c."""
    batch, queries, _ = query.shape
    padded = (queries + 3) // 4 * 4  # Triton would compile again for a second note that is not aligned to 16 bytes
    notes = query.new_empty(2, batch * d.kv_heads * d.group * padded, dtype=torch.float32)
    return query.new_empty(batch, queries, d.group * d.kv_width), notes


def _by_rows(query: Tensor, d: Layout) -> Tensor:
    """Room for the query heads of each key head, as the rows of one head."""
    return query.new_empty(query.shape[0] * d.kv_heads, query.shape[1] * d.group, d.size)


def _attend(
    d: Layout, query: Tensor, key: Tensor, value: Tensor, first: Tensor,
    gain: Tensor | None = None, table: Tensor | None = None, row_queries: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, notes = _results(query, d)
    queries, keys = query.shape[1], key.shape[1]
    tensors = query, first, gain, table, row_queries, out, *notes
    _launch(tiles.segment_attention_kernel, FORWARD, d, queries * d.group, (key, value), (), *tensors, queries, keys)
    return out, notes


def _attend_backward(
    d: Layout, query: Tensor, key: Tensor, value: Tensor, first: Tensor, gain: Tensor | None, table: Tensor | None,
    row_queries: Tensor, out: Tensor, notes: Tensor, d_out: Tensor,
    d_query: Tensor, d_key: Tensor, d_value: Tensor, frozen: int = 0,
) -> Tensor:  # fmt: skip
    """Fills the three gradients, and returns each row's part of its gain's: (batch, kv_heads, group, queries)."""
    (batch, queries, _), keys, (log_totals, shares) = query.shape, key.shape[1], notes
    rows, by_row = queries * d.group, (row_queries, _by_rows(query, d))
    expected, d_shares, d_gain = (notes.new_empty(batch, d.kv_heads, d.group, queries) for _ in range(3))
    inputs: tuple = query, first, gain, table, out, log_totals, d_out.contiguous()
    rest = *inputs, d_query, d_gain, *by_row, expected, d_shares, queries, keys
    _launch(tiles.segment_attention_query_kernel, QUERY_GRADIENT, d, rows, (key, value), (), *rest)
    positions = torch.arange(keys, dtype=torch.int32, device=key.device).expand(batch, -1).contiguous()
    ends = torch.searchsorted(first, positions, right=True, out_int32=True)
    inputs = query, ends, table, out, log_totals, expected, shares, d_shares, by_row[1]
    rest = *inputs, d_key, d_value, frozen, queries, keys
    _launch(tiles.segment_attention_key_kernel, KEY_GRADIENT, d, keys - frozen, (key, value), by_row, *rest)
    return d_gain


def _first_keys(reach: Tensor, keys: int) -> Tensor:
    own = torch.arange(keys - reach.shape[1], keys, device=reach.device)
    return (own - reach).clamp(min=0).int()


# Queries, keys and values that are ready.


def _separate(query: Tensor, key: Tensor, size: int) -> Layout:
    width, kv_width = query.shape[2], key.shape[2]
    return Layout(kv_width // size, width // kv_width, size, width, kv_width, kv_width, kv_width, _LOG2_E * size**-0.5)


@torch.library.custom_op("pgolf::segment_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, first: Tensor, size: int, frozen: int) -> tuple[Tensor, Tensor]:
    query, key, value, first = (tensor.contiguous() for tensor in (query, key, value, first))
    return _attend(_separate(query, key, size), query, key, value, first)


def _gradients(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


@torch.library.custom_op("pgolf::segment_attention_backward", mutates_args=())
def _backward(
    query: Tensor, key: Tensor, value: Tensor, first: Tensor, out: Tensor, notes: Tensor, d_out: Tensor,
    size: int, frozen: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    query, key, value, first = (tensor.contiguous() for tensor in (query, key, value, first))
    d, gradients = _separate(query, key, size), _gradients(query, key)
    _attend_backward(d, query, key, value, first, None, None, _by_rows(query, d), out, notes, d_out, *gradients, frozen)
    return gradients


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.settings = [item for item in inputs if not isinstance(item, Tensor)]
    ctx.save_for_backward(*(item for item in inputs if isinstance(item, Tensor)), *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor, *_: Any) -> tuple:
    return *_backward(*ctx.saved_tensors, d_out, *ctx.settings), None, None, None


_forward.register_fake(lambda query, key, value, first, size, frozen: _results(query, _separate(query, key, size)))
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)


def fused_segment_attention(
    query: Tensor, key: Tensor, value: Tensor, reach: Tensor, span: int, frozen: int = 0
) -> Tensor:
    size, tensors = query.shape[3], (tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value))
    out, _ = _forward(*tensors, _first_keys(reach, key.shape[2]), size, frozen)
    return out.unflatten(2, (-1, size)).transpose(1, 2)


# All three, and the gates' logits, as columns of one projection.


def _packed(projected: Tensor, gain: Tensor, heads: Heads) -> Layout:
    """The gains carry the logits' scale."""
    width, kv_width, key = projected.shape[2], heads.kv_heads * heads.size, gain.shape[0] * heads.size
    value_width, gate = kv_width if heads.value_silu else width, key + 2 * kv_width
    return Layout(
        heads.kv_heads, key // kv_width, heads.size, width, kv_width, value_width, width, 1.0,
        heads.rotating, key, key + kv_width, gate if width > gate else 0, heads.value_silu, heads.exclude_self,
    )  # fmt: skip


def _prepared(projected: Tensor, d: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """The rotation's table; the queries; and the keys, followed by the values if those differ from the projection's."""
    batch, length, _ = projected.shape
    table = projected.new_empty(length, d.rotating, dtype=torch.float32)
    return table, _by_rows(projected, d), projected.new_empty(1 + d.value_silu, batch, length, d.kv_width)


def _keys_and_values(projected: Tensor, made: Tensor, d: Layout) -> tuple[Tensor, Tensor]:
    return made[0], made[1] if d.value_silu else projected[..., d.value_column : d.value_column + d.kv_width]


@torch.library.custom_op("pgolf::projected_attention", mutates_args=())
def _projected(
    projected: Tensor, gain: Tensor, first: Tensor,
    kv_heads: int, size: int, rotating: int, base: float, value_silu: bool, exclude_self: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    projected, (batch, length, _) = projected.contiguous(), projected.shape
    d = _packed(projected, gain, Heads(kv_heads, size, rotating, base, value_silu, exclude_self))
    table, rows, made = _prepared(projected, d)
    (key, value), count = _keys_and_values(projected, made, d), -(-length // d.keys)
    segment_attention_table_kernel[count,](table, length, math.log(base), d)
    segment_attention_prepare_kernel[kv_heads, count, batch](projected, table, key, value, length, d)
    return *_attend(d, projected, key, value, first.contiguous(), gain, table, rows), table, rows, made


@_projected.register_fake
def _(projected: Tensor, gain: Tensor, first: Tensor, *heads: Any) -> tuple[Tensor, ...]:
    d = _packed(projected, gain, Heads(*heads))
    return *_results(projected, d), *_prepared(projected, d)


@torch.library.custom_op("pgolf::projected_attention_backward", mutates_args=())
def _projected_backward(
    projected: Tensor, gain: Tensor, first: Tensor, out: Tensor, notes: Tensor, table: Tensor, rows: Tensor,
    made: Tensor, d_out: Tensor,
    kv_heads: int, size: int, rotating: int, base: float, value_silu: bool, exclude_self: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    projected, d_projected = projected.contiguous(), projected.new_empty(projected.shape)
    d = _packed(projected, gain, Heads(kv_heads, size, rotating, base, value_silu, exclude_self))
    if d.gate_column:
        d_projected[..., d.gate_column :] = 0  # for the padding
    inputs = projected, *_keys_and_values(projected, made, d), first.contiguous(), gain, table, rows, out, notes, d_out
    gradients = d_projected, d_projected[..., d.key_column :], d_projected[..., d.value_column :]
    return d_projected, _attend_backward(d, *inputs, *gradients).flatten(1, 2)


@_projected_backward.register_fake
def _(projected: Tensor, gain: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return projected.new_empty(projected.shape), gain.new_empty(projected.shape[0], len(gain), projected.shape[1])


def _differentiate_projected(ctx: Any, d_out: Tensor, *_: Any) -> tuple:
    d_projected, d_gain = _projected_backward(*ctx.saved_tensors, d_out, *ctx.settings)
    return d_projected, d_gain.sum((0, 2)), *[None] * 7  # the compiler spreads this sum over the whole GPU


_projected.register_autograd(_differentiate_projected, setup_context=_save)


def fused_projected_attention(projected: Tensor, gain: Tensor, reach: Tensor, span: int, heads: Heads) -> Tensor:
    first, gain = _first_keys(reach, reach.shape[1]), gain.float() * (_LOG2_E * heads.size**-0.5)
    return _projected(projected, gain, first, *heads)[0]

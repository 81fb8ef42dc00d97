"""Attention within segments, for packed rows. Shapes are static, so nothing recompiles or waits for the host.

Tensors are (batch, time, heads, channels). `first` (batch, queries) is the first key that each query sees. It never
falls along a row, so a tile of queries needs one unbroken run of keys, and a tile of keys one run of queries.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


FORWARD = Tiling(64, 64, 4, 3)
QUERY_GRADIENT = Tiling(64, 64, 4, 3)
KEY_GRADIENT = Tiling(128, 64, 4, 2)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile(base, row, times, length, head, HEADS: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Pointers to some tokens of one head, and which of them exist."""
    start = base + row.to(tl.int64) * length * HEADS * SIZE + head * SIZE
    return start + times[:, None] * (HEADS * SIZE) + tl.arange(0, SIZE), (times < length)[:, None]


@triton.jit
def _load(base, row, times, length, head, HEADS: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers, inside = _tile(base, row, times, length, head, HEADS, SIZE)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(base, values, row, times, length, head, HEADS: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers, inside = _tile(base, row, times, length, head, HEADS, SIZE)
    tl.store(pointers, values, inside)


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_kernel(  # type: ignore[no-untyped-def]
    query, key, value, first, out, log_totals, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Softmax is built up a tile of keys at a time, in base 2."""
    head, start, row = tl.program_id(0), tl.program_id(1) * QUERIES, tl.program_id(2)
    kv_head, times = head // (HEADS // KV_HEADS), start + tl.arange(0, QUERIES)
    q = _load(query, row, times, queries, head, HEADS, SIZE)
    lowest, own = tl.load(first + row * queries + times, times < queries, 0), times + keys - queries
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, SIZE], tl.float32)
    for at in range(tl.load(first + row * queries + start), tl.minimum(start + QUERIES + keys - queries, keys), KEYS):
        sources = at + tl.arange(0, KEYS)
        scores = tl.dot(q, _load(key, row, sources, keys, kv_head, KV_HEADS, SIZE).T) * (_LOG2_E * SIZE**-0.5)
        scores = tl.where((sources >= lowest[:, None]) & (sources <= own[:, None]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = _load(value, row, sources, keys, kv_head, KV_HEADS, SIZE)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None])
        peak, total = higher, total * kept + tl.sum(weights, 1)
    _store(out, mixed / total[:, None], row, times, queries, head, HEADS, SIZE)
    tl.store(log_totals + (row * HEADS + head) * queries + times, peak + tl.log2(total), times < queries)


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_query_kernel(  # type: ignore[no-untyped-def]
    query, key, value, first, out, log_totals, d_out, d_query, expected, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The queries' gradient. It leaves each query's d_out · out in `expected`, for the keys' kernel."""
    head, start, row = tl.program_id(0), tl.program_id(1) * QUERIES, tl.program_id(2)
    kv_head, times = head // (HEADS // KV_HEADS), start + tl.arange(0, QUERIES)
    q, d_y = _load(query, row, times, queries, head, HEADS, SIZE), _load(d_out, row, times, queries, head, HEADS, SIZE)
    mean = tl.sum(d_y.to(tl.float32) * _load(out, row, times, queries, head, HEADS, SIZE).to(tl.float32), 1)
    slots = (row * HEADS + head) * queries + times
    tl.store(expected + slots, mean, times < queries)
    log_total = tl.load(log_totals + slots, times < queries, 0.0)
    lowest, own = tl.load(first + row * queries + times, times < queries, 0), times + keys - queries
    d_q = tl.zeros([QUERIES, SIZE], tl.float32)
    for at in range(tl.load(first + row * queries + start), tl.minimum(start + QUERIES + keys - queries, keys), KEYS):
        sources = at + tl.arange(0, KEYS)
        k = _load(key, row, sources, keys, kv_head, KV_HEADS, SIZE)
        weights = tl.exp2(tl.dot(q, k.T) * (_LOG2_E * SIZE**-0.5) - log_total[:, None])
        weights = tl.where((sources >= lowest[:, None]) & (sources <= own[:, None]), weights, 0.0)
        d_weights = tl.dot(d_y, _load(value, row, sources, keys, kv_head, KV_HEADS, SIZE).T)
        d_q = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, d_q)
    _store(d_query, d_q * SIZE**-0.5, row, times, queries, head, HEADS, SIZE)


@triton.jit(do_not_specialize=["frozen", "queries", "keys"])
def segment_attention_key_kernel(  # type: ignore[no-untyped-def]
    query, key, value, ends, log_totals, d_out, expected, d_key, d_value, frozen, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The keys' and values' gradients. `ends` (batch, keys) is the first query that no longer sees each key."""
    kv_head, start, row = tl.program_id(0), frozen + tl.program_id(1) * KEYS, tl.program_id(2)
    sources = start + tl.arange(0, KEYS)
    k = _load(key, row, sources, keys, kv_head, KV_HEADS, SIZE)
    v = _load(value, row, sources, keys, kv_head, KV_HEADS, SIZE)
    own, end = sources - keys + queries, tl.load(ends + row * keys + sources, sources < keys, 0)
    d_k, d_v = tl.zeros([KEYS, SIZE], tl.float32), tl.zeros([KEYS, SIZE], tl.float32)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    earliest = tl.maximum(start - keys + queries, 0)
    for turn in range(tl.cdiv(tl.maximum(tl.max(end) - earliest, 0), QUERIES) * GROUP):
        head, times = kv_head * GROUP + turn % GROUP, earliest + turn // GROUP * QUERIES + tl.arange(0, QUERIES)
        q = _load(query, row, times, queries, head, HEADS, SIZE)
        d_y = _load(d_out, row, times, queries, head, HEADS, SIZE)
        slots = (row * HEADS + head) * queries + times
        weights = tl.exp2(tl.dot(k, q.T) * (_LOG2_E * SIZE**-0.5) - tl.load(log_totals + slots, times < queries, 0.0))
        weights = tl.where((times >= own[:, None]) & (times < end[:, None]), weights, 0.0)
        d_v = tl.dot(weights.to(q.dtype), d_y, d_v)
        d_scores = weights * (tl.dot(v, d_y.T) - tl.load(expected + slots, times < queries, 0.0))
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    _store(d_key, d_k * SIZE**-0.5, row, sources, keys, kv_head, KV_HEADS, SIZE)
    _store(d_value, d_v, row, sources, keys, kv_head, KV_HEADS, SIZE)


def _launch(kernel: Any, tiling: Tiling, over: Tensor, tile: int, query: Tensor, key: Tensor, *rest: Any) -> None:
    """A program for each head and tile of tokens of `over`. Heads come first: they share keys, and so the cache."""
    (rows, queries, heads, size), (_, keys, kv_heads, _) = query.shape, key.shape
    kernel[over.shape[2], triton.cdiv(over.shape[1], tile), rows](
        query, key, *rest, queries, keys, heads, kv_heads, size, tiling.queries, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _forward_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, queries, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(rows, heads, queries, dtype=torch.float32)


def _backward_outputs(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), key.new_empty(key.shape)


@torch.library.custom_op("pgolf::segment_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, first: Tensor, frozen: int) -> tuple[Tensor, Tensor]:
    outputs = _forward_outputs(query)
    inputs = [tensor.contiguous() for tensor in (query, key, value, first)]
    _launch(segment_attention_kernel, FORWARD, query, FORWARD.queries, *inputs, *outputs)
    return outputs


@torch.library.custom_op("pgolf::segment_attention_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    out: Tensor,
    log_totals: Tensor,
    d_out: Tensor,
    frozen: int,
) -> tuple[Tensor, Tensor, Tensor]:
    d_query, d_key, d_value = _backward_outputs(query, key)
    query, key, value, first, d_out = (tensor.contiguous() for tensor in (query, key, value, first, d_out))
    expected = torch.empty_like(log_totals)
    sources = torch.arange(key.shape[1], dtype=torch.int32, device=key.device).repeat(len(key), 1)
    ends = torch.searchsorted(first, sources, right=True, out_int32=True)
    for_queries = query, key, value, first, out, log_totals, d_out, d_query, expected
    _launch(segment_attention_query_kernel, QUERY_GRADIENT, query, QUERY_GRADIENT.queries, *for_queries)
    for_keys = query, key, value, ends, log_totals, d_out, expected, d_key, d_value, frozen
    tiling = KEY_GRADIENT if key.shape[3] <= 64 else QUERY_GRADIENT  # wider heads leave no registers for more queries
    _launch(segment_attention_key_kernel, tiling, key[:, frozen:], tiling.keys, *for_keys)
    return d_query, d_key, d_value


_forward.register_fake(_forward_outputs)
_backward.register_fake(_backward_outputs)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.frozen = inputs
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, d_out, ctx.frozen), None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def fused_segment_attention(
    query: Tensor, key: Tensor, value: Tensor, reach: Tensor, span: int, frozen: int = 0
) -> Tensor:
    own = torch.arange(key.shape[2] - query.shape[2], key.shape[2], device=key.device)
    first = (own - reach).clamp(min=0).int()
    return _forward(*(tensor.transpose(1, 2) for tensor in (query, key, value)), first, frozen)[0].transpose(1, 2)

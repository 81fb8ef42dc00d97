"""Attention within segments, for packed rows. Shapes are static, so nothing recompiles or waits for the host.

Tensors are (batch, time, heads, channels). `first` (batch, queries) is the first key that each query sees. It never
falls along a row, so a tile of queries needs one unbroken run of keys, and a tile of keys one run of queries. Only
the tiles at the ends of a run need a mask.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


FORWARD = Tiling(64, 64, 4, 2)
QUERY_GRADIENT = Tiling(64, 64, 4, 3)
KEY_GRADIENT = Tiling(128, 64, 4, 2)
WIDE_GRADIENTS = Tiling(64, 64, 4, 2)  # heads of 128 leave fewer registers and less shared memory
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _tile(base, row, start, length, head, HEADS: tl.constexpr, SHAPE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Pointers to the tokens of one head from `start` on, and which of them exist. `SHAPE` is (tokens, channels)."""
    times, origin = start + tl.arange(0, SHAPE[0]), base + (row.to(tl.int64) * length * HEADS + head) * SHAPE[1]
    return origin + times[:, None] * (HEADS * SHAPE[1]) + tl.arange(0, SHAPE[1]), (times < length)[:, None]


@triton.jit
def _load(source, row, start, length, head, HEADS: tl.constexpr, SHAPE: tl.constexpr):  # type: ignore[no-untyped-def]
    if isinstance(source, tl.tensor):
        pointers, inside = _tile(source, row, start, length, head, HEADS, SHAPE)
        return tl.load(pointers, inside, 0.0)
    else:
        return source.load([row, start, head * SHAPE[1]]).reshape(SHAPE[0], SHAPE[1])


@triton.jit
def _store(base, tile, row, start, length, head, HEADS: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers, inside = _tile(base, row, start, length, head, HEADS, tile.shape)
    tl.store(pointers, tile, inside)


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_kernel(  # type: ignore[no-untyped-def]
    query, key, value, first, out, log_totals, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Softmax is built up a tile of keys at a time, in base 2."""
    head, start, row = tl.program_id(0), tl.program_id(1) * QUERIES, tl.program_id(2)
    kv_head, times = head // (HEADS // KV_HEADS), start + tl.arange(0, QUERIES)
    q = _load(query, row, start, queries, head, HEADS, (QUERIES, SIZE))
    lowest, own = tl.load(first + row * queries + times, times < queries, 0), times + keys - queries
    common_from, common_to = tl.max(lowest), start + keys - queries  # the keys that all these queries see
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, SIZE], tl.float32)
    SCALE: tl.constexpr = _LOG2_E * SIZE**-0.5
    for at in range(tl.load(first + row * queries + start), tl.minimum(common_to + QUERIES, keys), KEYS):
        scores = tl.dot(q, _load(key, row, at, keys, kv_head, KV_HEADS, (KEYS, SIZE)).T)
        if (at < common_from) | (at + KEYS > common_to):
            sources = at + tl.arange(0, KEYS)
            scores = tl.where((sources >= lowest[:, None]) & (sources <= own[:, None]), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, kept = tl.exp2(scores * SCALE - higher[:, None]), tl.exp2(peak - higher)
        v = _load(value, row, at, keys, kv_head, KV_HEADS, (KEYS, SIZE))
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None])
        peak, total = higher, total * kept + tl.sum(weights, 1)
    _store(out, mixed / total[:, None], row, start, queries, head, HEADS)
    tl.store(log_totals + (row * HEADS + head) * queries + times, peak + tl.log2(total), times < queries)


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_query_kernel(  # type: ignore[no-untyped-def]
    query, d_out, key, value, first, out, log_totals, d_query, expected, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The queries' gradient. It leaves each query's d_out · out in `expected`, for the keys' kernel."""
    head, start, row = tl.program_id(0), tl.program_id(1) * QUERIES, tl.program_id(2)
    kv_head, times = head // (HEADS // KV_HEADS), start + tl.arange(0, QUERIES)
    q = _load(query, row, start, queries, head, HEADS, (QUERIES, SIZE))
    d_y = _load(d_out, row, start, queries, head, HEADS, (QUERIES, SIZE))
    y = _load(out, row, start, queries, head, HEADS, (QUERIES, SIZE))
    mean, slots = tl.sum(d_y.to(tl.float32) * y.to(tl.float32), 1), (row * HEADS + head) * queries + times
    tl.store(expected + slots, mean, times < queries)
    log_total = tl.load(log_totals + slots, times < queries, 0.0)
    lowest, own = tl.load(first + row * queries + times, times < queries, 0), times + keys - queries
    common_from, common_to = tl.max(lowest), start + keys - queries
    d_q = tl.zeros([QUERIES, SIZE], tl.float32)
    for at in range(tl.load(first + row * queries + start), tl.minimum(common_to + QUERIES, keys), KEYS):
        k = _load(key, row, at, keys, kv_head, KV_HEADS, (KEYS, SIZE))
        v = _load(value, row, at, keys, kv_head, KV_HEADS, (KEYS, SIZE))
        scores, d_weights = tl.dot(q, k.T), tl.dot(d_y, v.T)
        weights = tl.exp2(scores * (_LOG2_E * SIZE**-0.5) - log_total[:, None])
        if (at < common_from) | (at + KEYS > common_to):
            sources = at + tl.arange(0, KEYS)
            weights = tl.where((sources >= lowest[:, None]) & (sources <= own[:, None]), weights, 0.0)
        d_q = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, d_q)
    _store(d_query, d_q * SIZE**-0.5, row, start, queries, head, HEADS)


@triton.jit(do_not_specialize=["frozen", "queries", "keys"])
def segment_attention_key_kernel(  # type: ignore[no-untyped-def]
    query, d_out, key, value, ends, log_totals, expected, d_key, d_value, frozen, queries, keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The keys' and values' gradients. `ends` (batch, keys) is the first query that no longer sees each key."""
    kv_head, start, row = tl.program_id(0), frozen + tl.program_id(1) * KEYS, tl.program_id(2)
    sources = start + tl.arange(0, KEYS)
    k = _load(key, row, start, keys, kv_head, KV_HEADS, (KEYS, SIZE))
    v = _load(value, row, start, keys, kv_head, KV_HEADS, (KEYS, SIZE))
    own, end = sources - keys + queries, tl.load(ends + row * keys + sources, sources < keys, 0)
    common_from, common_to = start + KEYS - keys + queries, tl.min(end)  # the queries that see all these keys
    d_k, d_v = tl.zeros([KEYS, SIZE], tl.float32), tl.zeros([KEYS, SIZE], tl.float32)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    earliest = tl.maximum(start - keys + queries, 0)
    for turn in range(tl.cdiv(tl.maximum(tl.max(end) - earliest, 0), QUERIES) * GROUP):
        head, at = kv_head * GROUP + turn % GROUP, earliest + turn // GROUP * QUERIES
        q = _load(query, row, at, queries, head, HEADS, (QUERIES, SIZE))
        d_y = _load(d_out, row, at, queries, head, HEADS, (QUERIES, SIZE))
        times = at + tl.arange(0, QUERIES)
        slots = (row * HEADS + head) * queries + times
        scores, d_weights = tl.dot(k, q.T), tl.dot(v, d_y.T)
        weights = tl.exp2(scores * (_LOG2_E * SIZE**-0.5) - tl.load(log_totals + slots, times < queries, 0.0))
        if (at < common_from) | (at + QUERIES > common_to):
            weights = tl.where((times >= own[:, None]) & (times < end[:, None]), weights, 0.0)
        d_v = tl.dot(weights.to(q.dtype), d_y, d_v)
        d_scores = weights * (d_weights - tl.load(expected + slots, times < queries, 0.0))
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    _store(d_key, d_k * SIZE**-0.5, row, start, keys, kv_head, KV_HEADS)
    _store(d_value, d_v, row, start, keys, kv_head, KV_HEADS)


def _has_tma(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 9


def _source(tensor: Tensor, tokens: int) -> Tensor | TensorDescriptor:
    """Hopper's TMA fetches whole tiles. On earlier chips, Triton would imitate it an element at a time."""
    if not _has_tma(tensor.device):
        return tensor
    rows, length, heads, size = tensor.shape
    width = heads * size
    return TensorDescriptor(tensor, [rows, length, width], [length * width, width, 1], [1, tokens, size])


def _launch(
    kernel: Any, tiling: Tiling, over: Tensor, tile: int, by_query: list[Tensor], by_key: list[Tensor], *rest: Any
) -> None:
    """A program for each head and tile of tokens of `over`. Heads come first: they share keys, and so the cache."""
    (rows, queries, heads, size), (_, keys, kv_heads, _) = by_query[0].shape, by_key[0].shape
    kernel[over.shape[2], triton.cdiv(over.shape[1], tile), rows](
        *(_source(tensor, tiling.queries) for tensor in by_query), *(_source(tensor, tiling.keys) for tensor in by_key),
        *rest, queries, keys, heads, kv_heads, size, tiling.queries, tiling.keys,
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
    query, key, value, first = (tensor.contiguous() for tensor in (query, key, value, first))
    _launch(segment_attention_kernel, FORWARD, query, FORWARD.queries, [query], [key, value], first, *outputs)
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
    positions = torch.arange(key.shape[1], dtype=torch.int32, device=key.device).repeat(len(key), 1)
    ends = torch.searchsorted(first, positions, right=True, out_int32=True)
    sources, narrow = ([query, d_out], [key, value]), key.shape[3] <= 64
    tiling, rest = QUERY_GRADIENT if narrow else WIDE_GRADIENTS, (first, out, log_totals, d_query, expected)
    _launch(segment_attention_query_kernel, tiling, query, tiling.queries, *sources, *rest)
    tiling, rest = KEY_GRADIENT if narrow else WIDE_GRADIENTS, (ends, log_totals, expected, d_key, d_value)
    _launch(segment_attention_key_kernel, tiling, key[:, frozen:], tiling.keys, *sources, *rest, frozen)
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

"""What the kernels do to a tile of single heads: find it in memory, normalise it and rotate it."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from pgolf.kernels.norm import EPS

_EPS = tl.constexpr(EPS)
_TURN = tl.constexpr(2 * math.pi)


@dataclass(frozen=True)
class Layout:
    """Everything that a kernel knows at compile time. Batch and length are not part of it."""

    kv_heads: int
    group: int  # query heads to each
    size: int  # channels of a head
    width: int  # from one token's queries to the next's
    kv_width: int  # the same for keys
    value_width: int  # for values
    d_width: int  # and for the gradients of both
    scale: float  # takes the product of a query and a key to a logit in base 2

    # Set if the queries are columns of a projection. They are then yet to be normalised and rotated.
    rotating: int = 0
    key_column: int = 0  # the first
    value_column: int = 0
    gate_column: int = 0  # 0: no gate
    value_silu: bool = False
    exclude_self: bool = False

    rows: int = 64  # queries in a tile
    keys: int = 64


@triton.jit
def heads_at(base: tl.tensor, tokens: tl.tensor, head: tl.tensor, width: tl.constexpr, d: tl.constexpr) -> tl.tensor:
    return (base + tokens * width + head * d.size)[:, None] + tl.arange(0, d.size)


@triton.jit
def raw(base: tl.tensor, tokens: tl.tensor, head: tl.tensor, d: tl.constexpr) -> tl.tensor:
    return tl.load(heads_at(base, tokens, head, d.width, d)).to(tl.float32)


@triton.jit
def own_values(projected: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, d: tl.constexpr) -> tl.tensor:
    v = raw(projected + d.value_column, tokens, kv_head, d)
    if d.value_silu:
        v = (v * tl.sigmoid(v)).to(projected.dtype.element_ty).to(tl.float32)
    return v


@triton.jit
def inverse_rms(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + _EPS)


@triton.jit
def rotated(x: tl.tensor, table: tl.tensor, times: tl.tensor, direction: tl.constexpr, d: tl.constexpr) -> tl.tensor:
    half: tl.constexpr = d.rotating // 2
    pairs = x.reshape(x.shape[0], d.size // d.rotating, 2, half)
    partners = (tl.sum(pairs, 2, keep_dims=True) - pairs).reshape(x.shape)
    channels = tl.arange(0, d.size)[None, :]
    cosines, turning = table + times[:, None] * d.rotating + channels % half, channels < d.rotating
    sign = tl.where(channels < half, direction, -direction)
    return x * tl.load(cosines, turning, 1.0) + partners * sign * tl.load(cosines + half, turning, 0.0)


@triton.jit
def prepared_backward(d_y: tl.tensor, x: tl.tensor, table: tl.tensor, times: tl.tensor, d: tl.constexpr) -> tuple:
    """For y, which is x normalised and rotated: the gradient of x, and d_y · y."""
    d_unit, factor = rotated(d_y, table, times, -1, d), inverse_rms(x)
    along = tl.sum(d_unit * x, 1) * factor
    return factor[:, None] * (d_unit - x * (along * factor / d.size)[:, None]), along


@triton.jit(do_not_specialize=["length"])
def segment_attention_table_kernel(table: tl.tensor, length: int, log_base: tl.constexpr, d: tl.constexpr) -> None:
    """Each position's cosines, and then its sines. Whole turns go in float64: a packed row is 100,000 long."""
    half: tl.constexpr = d.rotating // 2
    times, pairs = tl.program_id(0) * d.keys + tl.arange(0, d.keys)[:, None], tl.arange(0, half)
    turns = times * (tl.exp(pairs * tl.full([], -log_base / half, tl.float64)) / tl.full([], _TURN, tl.float64))
    angles = (turns - tl.floor(turns)).to(tl.float32) * _TURN
    tl.store(table + times * d.rotating + pairs, tl.cos(angles), times < length)
    tl.store(table + times * d.rotating + pairs + half, tl.sin(angles), times < length)


@triton.jit(do_not_specialize=["length"])
def segment_attention_prepare_kernel(
    projected: tl.tensor, table: tl.tensor, key: tl.tensor, value: tl.tensor, length: int, d: tl.constexpr
) -> None:
    """Keys, and values with SiLU, are read many times over, so they are made ahead."""
    kv_head, times = tl.program_id(0), tl.minimum(tl.program_id(1) * d.keys + tl.arange(0, d.keys), length - 1)
    tokens = tl.program_id(2).to(tl.int64) * length + times
    k = raw(projected + d.key_column, tokens, kv_head, d)
    tl.store(heads_at(key, tokens, kv_head, d.kv_width, d), rotated(k, table, times, 1, d) * inverse_rms(k)[:, None])
    if d.value_silu:
        tl.store(heads_at(value, tokens, kv_head, d.kv_width, d), own_values(projected, tokens, kv_head, d))

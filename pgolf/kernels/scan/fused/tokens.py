"""The work on single tokens, before the scan and after its backward pass: norms, step sizes and decays.

Three programs share each chunk of each sequence: one takes B, one takes C, and one takes δ, a, τ and ω.
"""

import triton
import triton.language as tl

from pgolf.kernels.scan.fused.fragments import load_channels, store_channels
from pgolf.kernels.scan.fused.tiles import (
    LOG2_E,
    MIN_DECAY_RATE,
    PI,
    inverse_rms,
    load_vector,
    log2,
    softplus,
    tanh,
    zeros,
)

ROLES = tl.constexpr(3)

# Rows of `steps`, (batch, H, chunks, 4, chunk).
ELAPSED = tl.constexpr(0)  # log₂ of the decay from the chunk's start up to and including the token
ORIGIN = tl.constexpr(1)  # ELAPSED − log₂ both: token t reads an earlier s with weight 2^(ELAPSED_t − ORIGIN_s)
OWN = tl.constexpr(2)  # λΔ, the weight with which a token reads itself
DT = tl.constexpr(3)

# The last axis of `d_steps`, (batch, strips, chunks, chunk, 4): the gradients of
D_ELAPSED = tl.constexpr(0)  # ELAPSED in nats, as far as the token's own query and key go
D_BOTH = tl.constexpr(1)  # the weight with which later tokens read the token
D_OWN = tl.constexpr(2)
D_SKIP = tl.constexpr(3)

MIN_WEIGHT = tl.constexpr(1e-30)  # Δ can underflow, and the backward pass divides by a weight


@triton.jit
def _place(length: tl.tensor, d: tl.constexpr) -> tuple:
    """This program's role, sequence and chunk; the number of chunks; and its tokens' times, as a column."""
    chunks, block = tl.cdiv(length, d.chunk), tl.program_id(0) // ROLES
    time = block % chunks * d.chunk + tl.arange(0, d.chunk)[:, None]
    return tl.program_id(0) % ROLES, (block // chunks).to(tl.int64), block % chunks, chunks, time


@triton.jit
def _columns(rows: tl.tensor, inside: tl.tensor, size: tl.constexpr, padded: tl.constexpr) -> tl.tensor:
    """`size` columns from a column of pointers, as float32 and padded with 0."""
    column = tl.arange(0, padded)[None, :]
    return tl.load(rows + column, inside & (column < size), 0.0).to(tl.float32)


@triton.jit
def _store_columns(rows: tl.tensor, x: tl.tensor, inside: tl.tensor, size: tl.constexpr) -> None:
    column = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows + column, x, inside & (column < size))


@triton.jit
def _step_sizes(rows: tl.tensor, inside: tl.tensor, dt_bias: tl.tensor, d: tl.constexpr) -> tuple:
    """δ + dt_bias, Δ and λ, each (chunk, H). Outside the sequence Δ is 0: no decay, no write, no turn."""
    bias = load_vector(dt_bias, tl.arange(0, d.head_tile)[None, :], d.heads)
    delta = _columns(rows + d.delta, inside, d.heads, d.head_tile) + bias
    share = tl.sigmoid(_columns(rows + d.tau, inside, d.heads, d.head_tile))
    return delta, tl.where(inside, softplus(delta, d), 0.0), share


@triton.jit
def _norm_weight(b_norm: tl.tensor, c_norm: tl.tensor, role: tl.tensor, d: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, d.keys)[None, :]
    return tl.where(role == 0, load_vector(b_norm, channel, d.state_size), load_vector(c_norm, channel, d.state_size))


@triton.jit(do_not_specialize=["length"])
def prepare_tokens(
    projected: tl.tensor,
    dt_bias: tl.tensor,
    b_norm: tl.tensor,
    c_norm: tl.tensor,
    normed: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    length: tl.tensor,
    d: tl.constexpr,
) -> None:
    role, batch, chunk, chunks, time = _place(length, d)
    rows, inside = projected + (batch * length + time) * d.width, time < length

    if role < 2:
        weight = _norm_weight(b_norm, c_norm, role, d)
        for group in range(d.groups):
            x = _columns(rows + d.b + (role * d.groups + group) * d.state_size, inside, d.state_size, d.keys)
            block = ((batch * d.groups + group) * chunks + chunk) * 2 + role
            store_channels(normed + block * d.chunk * d.keys, x * inverse_rms(x, d) * weight, d)
    else:
        omega, a = (
            _columns(rows + d.omega, inside, d.angles, d.pairs),
            _columns(rows + d.a, inside, d.heads, d.head_tile),
        )
        _, dt, share = _step_sizes(rows, inside, dt_bias, d)
        # Later tokens read a token with both its weights: that of its own write, and of the next token's late one.
        _, next_dt, next_share = _step_sizes(rows + d.width, time + 1 < length, dt_bias, d)
        both = tl.maximum(share * dt + (1 - next_share) * next_dt, MIN_WEIGHT)
        elapsed = tl.cumsum(-tl.maximum(softplus(a, d), MIN_DECAY_RATE) * dt * LOG2_E, 0)

        token, head = tl.arange(0, d.chunk)[:, None], tl.arange(0, d.head_tile)[None, :]
        step = steps + ((batch * d.heads + head) * chunks + chunk) * 4 * d.chunk + token
        tl.store(step + ELAPSED * d.chunk, elapsed, head < d.heads)
        tl.store(step + ORIGIN * d.chunk, elapsed - log2(both, d), head < d.heads)
        tl.store(step + OWN * d.chunk, share * dt, head < d.heads)
        tl.store(step + DT * d.chunk, dt, head < d.heads)
        pair = (batch * chunks + chunk) * d.pairs + tl.arange(0, d.pairs)[None, :]
        tl.store(rates + pair * d.chunk + token, tanh(omega) * PI)


@triton.jit
def _strip_sum(pointers: tl.tensor, strip_stride: tl.tensor, mask: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """The sum over a head's strips, from pointers to its first."""
    total = tl.load(pointers, mask, 0.0)
    for part in range(1, d.parts):
        total += tl.load(pointers + part * strip_stride, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["length"])
def prepare_tokens_backward(
    projected: tl.tensor,
    dt_bias: tl.tensor,
    b_norm: tl.tensor,
    c_norm: tl.tensor,
    d_normed: tl.tensor,
    d_steps: tl.tensor,
    d_entering: tl.tensor,
    d_rates: tl.tensor,
    d_dt_by_angles: tl.tensor,
    d_first_late: tl.tensor,
    d_projected: tl.tensor,
    d_weights: tl.tensor,
    length: tl.tensor,
    d: tl.constexpr,
) -> None:
    """Write the columns of d_projected from B on, and the chunk's share of the gradients of four weights."""
    role, batch, chunk, chunks, time = _place(length, d)
    offsets, inside = (batch * length + time) * d.width, time < length
    rows, d_rows = projected + offsets, d_projected + offsets
    d_weights += (batch * chunks + chunk) * d.weights

    if role < 2:
        weight, d_weight = _norm_weight(b_norm, c_norm, role, d), zeros(1, d.keys)
        for group in range(d.groups):
            column = d.b + (role * d.groups + group) * d.state_size
            x = _columns(rows + column, inside, d.state_size, d.keys)
            block = ((batch * d.groups + group) * chunks + chunk) * 2 + role
            d_out = load_channels(d_normed + block * d.chunk * d.keys, d.chunk, d.keys, d).to(tl.float32)
            scale = inverse_rms(x, d)
            unit, d_unit = x * scale, d_out * weight
            radial = tl.sum(unit * d_unit, 1, keep_dims=True) / d.state_size
            _store_columns(d_rows + column, scale * (d_unit - unit * radial), inside, d.state_size)
            d_weight += tl.sum(unit * d_out, 0, keep_dims=True)
        tl.store(d_weights + role * d.keys + tl.arange(0, d.keys)[None, :], d_weight)
    else:
        token, head = tl.arange(0, d.chunk)[:, None], tl.arange(0, d.head_tile)[None, :]
        real = inside & (head < d.heads)
        strip_block = (batch * d.strips + head * d.parts) * chunks + chunk
        here, strip_stride = d_steps + (strip_block * d.chunk + token) * 4, chunks * d.chunk * 4
        d_elapsed = _strip_sum(here + D_ELAPSED, strip_stride, real, d)
        d_own = _strip_sum(here + D_OWN, strip_stride, real, d) + _strip_sum(here + D_BOTH, strip_stride, real, d)
        d_skip = _strip_sum(here + D_SKIP, strip_stride, real, d)
        # A late write is that of the token before, or of the one that the incoming state holds.
        d_late = _strip_sum(here - 4 + D_BOTH, strip_stride, real & (time > 0), d)
        d_late += tl.where(time == 0, load_vector(d_first_late + batch * d.heads, head, d.heads), 0.0)
        stretches = d_entering + (strip_block * d.pairs + tl.arange(0, d.pairs)[:, None]) * 2
        d_stretch = _strip_sum(stretches, chunks * d.pairs * 2, head < d.heads, d)
        d_dt, d_rate = zeros(d.chunk, d.head_tile), zeros(d.chunk, d.pairs)
        for half in range(d.turning_halves):
            by_angles = d_dt_by_angles + (strip_block * d.turning_halves + half) * d.chunk + token
            d_dt += _strip_sum(by_angles, chunks * d.turning_halves * d.chunk, real, d)
        for group in range(d.groups):
            row = ((batch * d.groups + group) * chunks + chunk) * d.chunk + token
            d_rate += tl.load(d_rates + row * d.pairs + tl.arange(0, d.pairs)[None, :])
        omega, a = (
            _columns(rows + d.omega, inside, d.angles, d.pairs),
            _columns(rows + d.a, inside, d.heads, d.head_tile),
        )
        delta, dt, share = _step_sizes(rows, inside, dt_bias, d)

        # A token's decay is part of every elapsed decay from its own on: all since the chunk's start, less the earlier.
        d_log_decay = tl.sum(d_stretch, 0, keep_dims=True) - (tl.cumsum(d_elapsed, 0) - d_elapsed)
        decay_rate = softplus(a, d)
        d_dt += share * d_own + (1 - share) * d_late - tl.maximum(decay_rate, MIN_DECAY_RATE) * d_log_decay
        d_delta = tl.where(real, d_dt * tl.sigmoid(delta), 0.0)
        d_a = tl.where(decay_rate >= MIN_DECAY_RATE, -d_log_decay * dt * tl.sigmoid(a), 0.0)
        _store_columns(d_rows + d.delta, d_delta, inside, d.heads)
        _store_columns(d_rows + d.a, d_a, inside, d.heads)
        _store_columns(d_rows + d.tau, (d_own - d_late) * dt * share * (1 - share), inside, d.heads)
        _store_columns(d_rows + d.omega, d_rate * (1 - tanh(omega) * tanh(omega)) * PI, inside, d.angles)
        tl.store(d_weights + 2 * d.keys + head, tl.sum(d_delta, 0, keep_dims=True))
        tl.store(d_weights + 2 * d.keys + d.head_tile + head, tl.sum(d_skip, 0, keep_dims=True))

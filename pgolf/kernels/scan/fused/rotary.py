"""From B and C, shared by a group, to each head's rotated keys and queries, and back."""

import triton
import triton.language as tl

from pgolf.kernels.scan.fused.fragments import load_channels, load_pairs, store_channels, store_pairs
from pgolf.kernels.scan.fused.tiles import (
    cos_sin,
    dot,
    load_vector,
    once,
    rotate,
    side_by_side,
    tile,
    torque,
    widen,
    wrap,
    zeros,
)
from pgolf.kernels.scan.fused.tokens import DT


@triton.jit(do_not_specialize=["chunks"])
def accumulate_angles(
    rates: tl.tensor, steps: tl.tensor, angle: tl.tensor, angles: tl.tensor, chunks: tl.tensor, d: tl.constexpr
) -> None:
    """One program sums one head's turns over time. `angle` holds the first angle before, and the last after."""
    head = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, d.pairs)
    token = tl.arange(0, d.chunk)[None, :]  # time runs along rows, where a running sum stays within a warp
    block = tile(d.pairs, d.chunk, d.chunk)
    rates += head // d.heads * chunks * d.chunk * d.pairs
    steps += (head * chunks * 4 + DT) * d.chunk
    angles += head * chunks * d.chunk * d.pairs
    angle += head * d.angles

    current = load_vector(angle, pair, d.angles)
    for chunk in tl.range(chunks, num_stages=5):
        turns = tl.load(rates + chunk * d.chunk * d.pairs + block) * tl.load(steps + chunk * 4 * d.chunk + token)
        store_pairs(angles + chunk * d.chunk * d.pairs, tl.trans(wrap(current[:, None] + tl.cumsum(turns, 1))), d)
        current = wrap(current + tl.sum(turns, 1))
    tl.store(angle + pair, current, pair < d.angles)


@triton.jit
def _load_turns(angles: tl.tensor, half: tl.tensor, d: tl.constexpr) -> tuple:
    return cos_sin(load_pairs(angles + half * d.chunk * (d.half // 2), d).to(tl.float32), d)


@triton.jit
def _load_half(
    normed: tl.tensor, angles: tl.tensor, b_bias: tl.tensor, c_bias: tl.tensor, half: tl.constexpr, d: tl.constexpr
) -> tuple:
    channel = half * d.half + tl.arange(0, d.half)[None, :]
    normed += half * d.chunk * d.half
    b, c = load_channels(normed, d.chunk, d.half, d), load_channels(normed + d.chunk * d.keys, d.chunk, d.half, d)
    key = widen(b, d) + load_vector(b_bias, channel, d.state_size)
    query = widen(c, d) + load_vector(c_bias, channel, d.state_size)
    if half < d.turning_halves:
        cos, sin = _load_turns(angles, half, d)
        key, query = rotate(key, cos, sin), rotate(query, cos, sin)
    return query, key


@triton.jit
def load_queries_and_keys(
    normed: tl.tensor, angles: tl.tensor, b_bias: tl.tensor, c_bias: tl.tensor, chunk: tl.tensor, d: tl.constexpr
) -> tuple:
    """Of one head and chunk, in float32. Making them twice costs less than storing them once."""
    normed += chunk * 2 * d.chunk * d.keys
    angles += chunk * d.chunk * d.pairs
    query_left, key_left = _load_half(normed, angles, b_bias, c_bias, 0, d)
    query_right, key_right = _load_half(normed, angles, b_bias, c_bias, 1, d)
    return side_by_side(query_left, query_right), side_by_side(key_left, key_right)


@triton.jit(do_not_specialize=["chunks"])
def rotate_backward(
    normed: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    angles: tl.tensor,
    b_bias: tl.tensor,
    c_bias: tl.tensor,
    d_rotated: tl.tensor,
    d_entering: tl.tensor,
    d_normed: tl.tensor,
    d_rates: tl.tensor,
    d_dt_by_angles: tl.tensor,
    d_weights: tl.tensor,
    chunks: tl.tensor,
    d: tl.constexpr,
) -> None:
    """One program turns half the channels of one chunk's gradients back, and sums them over a group's strips."""
    half, block = tl.program_id(0) % 2, (tl.program_id(0) // 2).to(tl.int64)
    group, chunk = block // chunks, block % chunks  # groups, heads and strips count through the whole batch
    batch = group // d.groups
    group_strips: tl.constexpr = d.strips // d.groups
    area: tl.constexpr = d.chunk * d.keys
    token = tl.arange(0, d.chunk)
    channel, pair = half * d.half + tl.arange(0, d.half), half * (d.half // 2) + tl.arange(0, d.half // 2)
    offset = half * d.chunk * d.half
    d_b, d_c = zeros(d.chunk, d.half), zeros(d.chunk, d.half)
    d_b_bias, d_c_bias = zeros(d.group_tile, d.half), zeros(d.group_tile, d.half)
    member = tl.arange(0, d.group_tile)[:, None]
    d_weights += (batch * chunks + chunk) * d.weights + 2 * (d.keys + d.head_tile)
    d_biases = d_weights + (group % d.groups * group_strips + member) * 2 * d.keys + channel[None, :]

    if half < d.turning_halves:
        b = load_channels(normed + 2 * block * area + offset, d.chunk, d.half, d)
        c = load_channels(normed + (2 * block + 1) * area + offset, d.chunk, d.half, d)
        rate = tl.load(rates + ((batch * chunks + chunk) * d.pairs + pair[None, :]) * d.chunk + token[:, None])
        d_rate = zeros(d.chunk, d.half // 2)
        for index in tl.range(group_strips, num_stages=4 if d.pipelined else 1):
            strip = group * group_strips + index
            head = strip // d.parts
            strip_block, head_block = strip * chunks + chunk, head * chunks + chunk
            cos, sin = _load_turns(angles + head_block * d.chunk * d.pairs, half, d)
            d_key = load_channels(d_rotated + 2 * strip_block * area + offset, d.chunk, d.half, d)
            d_query = load_channels(d_rotated + (2 * strip_block + 1) * area + offset, d.chunk, d.half, d)
            key = widen(b, d) + load_vector(b_bias + head % d.heads * d.state_size, channel[None, :], d.state_size)
            query = widen(c, d) + load_vector(c_bias + head % d.heads * d.state_size, channel[None, :], d.state_size)
            # Turning the entering memory and all that follows together changes nothing, hence the sign.
            d_turn = -tl.load(d_entering + (strip_block * d.pairs + pair[None, :]) * 2 + 1)
            dt = tl.load(steps + (head_block * 4 + DT) * d.chunk + token[:, None])
            d_key, d_query = rotate(widen(d_key, d), cos, -sin), rotate(widen(d_query, d), cos, -sin)
            d_b, d_c = d_b + d_key, d_c + d_query
            d_b_bias = _with_sum(d_b_bias, index, d_key, b.dtype, d)
            d_c_bias = _with_sum(d_c_bias, index, d_query, b.dtype, d)

            # A token's turn moves every angle from its own on: all since the chunk's start, less the earlier ones.
            d_angle = torque(key, d_key) + torque(query, d_query)
            d_turn -= dot((token[:, None] > token[None, :]).to(b.dtype), d_angle.to(b.dtype), None, d)
            d_rate += d_turn * dt
            d_dt = tl.sum(d_turn * rate, 1)
            tl.store(d_dt_by_angles + (strip_block * d.turning_halves + half) * d.chunk + token, d_dt)
        tl.store(d_rates + (block * d.chunk + token[:, None]) * d.pairs + pair[None, :], d_rate)
    else:
        for index in tl.range(group_strips, num_stages=4 if d.pipelined else 1):
            strip_block = (group * group_strips + index) * chunks + chunk
            d_key = load_channels(d_rotated + 2 * strip_block * area + offset, d.chunk, d.half, d)
            d_query = load_channels(d_rotated + (2 * strip_block + 1) * area + offset, d.chunk, d.half, d)
            d_b, d_c = d_b + d_key, d_c + d_query
            d_b_bias = _with_sum(d_b_bias, index, d_key, d_key.dtype, d)
            d_c_bias = _with_sum(d_c_bias, index, d_query, d_key.dtype, d)

    store_channels(d_normed + 2 * block * area + offset, d_b, d)
    store_channels(d_normed + (2 * block + 1) * area + offset, d_c, d)
    tl.store(d_biases, d_b_bias, member < group_strips)
    tl.store(d_biases + d.keys, d_c_bias, member < group_strips)


@triton.jit
def _with_sum(totals: tl.tensor, row: tl.tensor, x: tl.tensor, dtype: tl.constexpr, d: tl.constexpr) -> tl.tensor:
    """totals, with one row set to the sum of the rows of x. A product needs far fewer instructions than tl.sum."""
    sums = dot(tl.full((totals.shape[0], x.shape[0]), 1, dtype), once(x.to(dtype), d), None, d)
    return tl.where(tl.arange(0, totals.shape[0])[:, None] == row, sums, totals)

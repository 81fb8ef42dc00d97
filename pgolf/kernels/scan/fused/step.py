"""One token of the recurrence, for sampling."""

import triton
import triton.language as tl

from pgolf.kernels.scan.fused.tiles import (
    MIN_DECAY_RATE,
    PI,
    cos_sin,
    inverse_rms,
    load_vector,
    rotate,
    softplus,
    tanh,
    wrap,
)


@triton.jit
def _turned(
    raw: tl.tensor, norm: tl.tensor, bias: tl.tensor, cos: tl.tensor, sin: tl.tensor, d: tl.constexpr
) -> tl.tensor:
    channel = tl.arange(0, d.keys)[None, :]
    x = load_vector(raw, channel, d.state_size)
    x *= inverse_rms(x, d) * load_vector(norm, channel, d.state_size)
    return rotate(x + load_vector(bias, channel, d.state_size), cos, sin)


@triton.jit
def scan_step(
    projected: tl.tensor,
    dt_bias: tl.tensor,
    b_bias: tl.tensor,
    c_bias: tl.tensor,
    b_norm: tl.tensor,
    c_norm: tl.tensor,
    skip: tl.tensor,
    angle: tl.tensor,
    memory: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    y: tl.tensor,
    new_angle: tl.tensor,
    new_memory: tl.tensor,
    new_key: tl.tensor,
    new_value: tl.tensor,
    d: tl.constexpr,
) -> None:
    """One program takes one strip. The strips of a head all store the same angle and key."""
    strip = tl.program_id(0).to(tl.int64)
    batch_head = strip // d.parts
    head = batch_head % d.heads
    row = projected + strip // d.strips * d.width
    channel, pair = tl.arange(0, d.keys)[None, :], tl.arange(0, d.half)[None, :]
    columns = row + strip % d.strips * d.values + tl.arange(0, d.values)[:, None]
    values = strip * d.values + tl.arange(0, d.values)[:, None]
    real = channel < d.state_size

    m = tl.load(memory + values * d.state_size + channel, real, 0.0)
    previous = tl.load(value + values) * load_vector(key + batch_head * d.state_size, channel, d.state_size)
    z, v = tl.load(columns).to(tl.float32), tl.load(columns + d.v).to(tl.float32)
    dt = softplus(tl.load(row + d.delta + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32), d)
    decay = tl.exp(-tl.maximum(softplus(tl.load(row + d.a + head).to(tl.float32), d), MIN_DECAY_RATE) * dt)
    own = tl.sigmoid(tl.load(row + d.tau + head).to(tl.float32)) * dt

    turn = tanh(load_vector(row + d.omega, pair, d.angles)) * PI * dt
    theta = wrap(load_vector(angle + batch_head * d.angles, pair, d.angles) + turn)
    cos, sin = cos_sin(theta, d)
    shared = row + head // (d.heads // d.groups) * d.state_size
    k = _turned(shared + d.b, b_norm, b_bias + head * d.state_size, cos, sin, d)
    q = _turned(shared + d.c, c_norm, c_bias + head * d.state_size, cos, sin, d)

    m = decay * (m + (dt - own) * previous) + own * v * k
    reads = tl.sum(m * q, 1, keep_dims=True) + tl.load(skip + head).to(tl.float32) * v
    tl.store(y + values, reads * z * tl.sigmoid(z))
    tl.store(new_angle + batch_head * d.angles + pair, theta, pair < d.angles)
    tl.store(new_memory + values * d.state_size + channel, m, real)
    tl.store(new_key + batch_head * d.state_size + channel, k, real)
    tl.store(new_value + values, v)

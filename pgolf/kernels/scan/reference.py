"""The Mamba-3 scan in plain PyTorch: the recurrence that defines it, and a chunked form that trains anywhere."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pgolf.kernels.scan.interface import MIN_DECAY_RATE, NORM_EPS, ScanShape, ScanState, ScanWeights


class ScanInputs(NamedTuple):
    """The projection's output, split and activated. Every field starts with (batch, time)."""

    gate: Tensor  # (H, P), z
    value: Tensor  # (H, P)
    b: Tensor  # (G, S), normalised, before its bias
    c: Tensor  # (G, S), likewise
    dt: Tensor  # (H,), Δ
    log_decay: Tensor  # (H,), AΔ
    trapezoid: Tensor  # (H,), τ
    frequency: Tensor  # (R,), ω


def prepare(projected: Tensor, weights: ScanWeights, shape: ScanShape) -> ScanInputs:
    """The work before the scan. z, v, τ and ω keep their dtype; what is computed is at least float32."""
    exact = torch.promote_types(projected.dtype, torch.float32)
    z, v, b, c, delta, a, tau, omega = projected.split(shape.sections, -1)

    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x.to(exact).unflatten(-1, (shape.groups, -1)), [shape.state_size], eps=NORM_EPS) * weight

    dt = F.softplus(delta.to(exact) + weights.dt_bias)
    log_decay = -F.softplus(a.to(exact)).clamp(min=MIN_DECAY_RATE) * dt
    z, v = (x.unflatten(-1, (shape.heads, -1)) for x in (z, v))
    return ScanInputs(z, v, rms_norm(b, weights.b_norm), rms_norm(c, weights.c_norm), dt, log_decay, tau, omega)


def rotate(grouped: Tensor, bias: Tensor, angle: Tensor) -> Tensor:
    """From B or C (batch, time, G, S) to keys or queries (batch, time, H, S), by angles (batch, time, H, R)."""
    heads = grouped.repeat_interleave(bias.shape[0] // grouped.shape[2], 2) + bias
    turning, cos, sin = 2 * angle.shape[-1], angle.cos(), angle.sin()
    a, b = heads[..., 0:turning:2], heads[..., 1:turning:2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([turned, heads[..., turning:]], -1)


def recurrent_scan(
    projected: Tensor, weights: ScanWeights, shape: ScanShape, state: ScanState | None = None
) -> tuple[Tensor, ScanState]:
    """One token at a time, as the paper writes it."""
    state = state or ScanState.zeros(shape, projected)
    x = prepare(projected.to(state.memory.dtype), weights, shape)
    query, key, angle = _rotated(x, weights, state.angle)
    decay, share, dt = (s[..., None, None] for s in (x.log_decay.exp(), x.trapezoid.sigmoid(), x.dt))
    memory, previous = state.memory, _outer(state.value, state.key)
    reads = []
    for t in range(projected.shape[1]):
        current = _outer(x.value[:, t], key[:, t])
        memory = decay[:, t] * (memory + (1 - share[:, t]) * dt[:, t] * previous) + share[:, t] * dt[:, t] * current
        reads.append((memory * query[:, t, :, None]).sum(-1))
        previous = current
    y = _gated(torch.stack(reads, 1), x, weights)
    return y.to(projected.dtype), ScanState(angle, memory, key[:, -1], x.value[:, -1])


def chunked_scan(
    projected: Tensor, weights: ScanWeights, shape: ScanShape, state: ScanState | None = None
) -> tuple[Tensor, ScanState]:
    """Masked linear attention inside each chunk, and the recurrence from chunk to chunk."""
    state = state or ScanState.zeros(shape, projected)
    x = prepare(projected.to(state.memory.dtype), weights, shape)
    query, key, angle = _rotated(x, weights, state.angle)
    length = projected.shape[1]
    size = min(shape.chunk_size, length)

    def chunks(t: Tensor) -> Tensor:
        """(batch, time, H, n) to (batch, H, chunk, size, n). Zero padding neither decays nor writes."""
        return F.pad(t.transpose(1, 2), (0, 0, 0, -length % size)).unflatten(2, (-1, size))

    # A token is written twice: by its own step, and by the next one's. Later reads see the sum of the two.
    own = x.trapezoid.sigmoid() * x.dt
    late = x.dt - own
    both = own + F.pad(late[:, 1:], (0, 0, 0, 1))
    q, k, v = chunks(query), chunks(key), chunks(x.value * both[..., None])
    elapsed = chunks(x.log_decay[..., None]).cumsum(-2)  # log decay from the chunk's start

    earlier = torch.ones(size, size, dtype=torch.bool, device=q.device).tril(-1)
    decay = (elapsed - elapsed.mT).masked_fill(~earlier, -math.inf).exp()
    within = (q @ k.mT * decay) @ v

    writes = (v * (elapsed[..., -1:, :] - elapsed).exp()).mT @ k
    memory = state.memory + late[:, 0, :, None, None] * _outer(state.value, state.key)
    entering = []
    for kept, write in zip(elapsed[..., -1:, :].exp().unbind(2), writes.unbind(2), strict=True):
        entering.append(memory)
        memory = kept * memory + write
    across = q @ torch.stack(entering, 2).mT * elapsed.exp()

    reads = (within + across).flatten(2, 3)[:, :, :length].transpose(1, 2)
    y = _gated(reads + ((query * key).sum(-1) * own)[..., None] * x.value, x, weights)
    return y.to(projected.dtype), ScanState(angle, memory, key[:, -1], x.value[:, -1])


def _rotated(x: ScanInputs, weights: ScanWeights, start: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries and keys (batch, time, H, S), and the last angle."""
    angle = start[:, None] + (math.pi * x.frequency.tanh()[:, :, None] * x.dt[..., None]).cumsum(1)
    return rotate(x.c, weights.c_bias, angle), rotate(x.b, weights.b_bias, angle), angle[:, -1] % math.tau


def _gated(reads: Tensor, x: ScanInputs, weights: ScanWeights) -> Tensor:
    return ((reads + weights.skip[:, None] * x.value) * F.silu(x.gate)).flatten(2)


def _outer(value: Tensor, key: Tensor) -> Tensor:
    return value[..., :, None] * key[..., None, :]

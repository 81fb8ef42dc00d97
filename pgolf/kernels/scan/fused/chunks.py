"""The scan itself. One program walks one strip through time, chunk by chunk, with its memory in registers.

Both kernels use every register that they may, and a spilled one is slow to come back, since streaming tiles flush
the L1 cache. The order of their statements is chosen for that: after a change, look at the compiler's stack size.
"""

import triton
import triton.language as tl

from pgolf.kernels.scan.fused.fragments import load_channels, store_channels
from pgolf.kernels.scan.fused.rotary import load_queries_and_keys
from pgolf.kernels.scan.fused.tiles import diagonal, dot, gate, halves, once, opaque, tile, torque, unpair, widen
from pgolf.kernels.scan.fused.tokens import ELAPSED, ORIGIN, OWN


@triton.jit
def _place(d: tl.constexpr) -> tuple:
    """This program's strip, head and group, counted through the whole batch; its sequence; its first column."""
    strip = tl.program_id(0).to(tl.int64)
    head = strip // d.parts
    return strip, head, head // (d.heads // d.groups), strip // d.strips, strip % d.strips * d.values


@triton.jit
def _memory_tile(memory: tl.tensor, strip: tl.tensor, d: tl.constexpr) -> tuple:
    pointers = memory + strip * d.values * d.state_size + tile(d.values, d.keys, d.state_size)
    return pointers, tl.arange(0, d.keys)[None, :] < d.state_size


@triton.jit
def _value_tile(chunk: tl.tensor, length: tl.tensor, d: tl.constexpr) -> tuple:
    """Offsets of a strip's chunk in `projected` and in y, and which of its tokens exist."""
    time, channel = chunk * d.chunk + tl.arange(0, d.chunk)[:, None], tl.arange(0, d.values)[None, :]
    return time * d.width + channel, time * (d.heads * d.head_size) + channel, time < length


@triton.jit
def _load_steps(steps: tl.tensor, d: tl.constexpr) -> tuple:
    """ELAPSED, its last entry, ORIGIN and OWN."""
    elapsed, token = steps + ELAPSED * d.chunk, tl.arange(0, d.chunk)
    origin, own = tl.load(steps + ORIGIN * d.chunk + token), tl.load(steps + OWN * d.chunk + token)
    return tl.load(elapsed + token), tl.load(elapsed + d.chunk - 1), origin, own


@triton.jit(do_not_specialize=["length"])
def scan_chunks(
    projected: tl.tensor,
    normed: tl.tensor,
    steps: tl.tensor,
    angles: tl.tensor,
    b_bias: tl.tensor,
    c_bias: tl.tensor,
    skip: tl.tensor,
    memory: tl.tensor,
    entering: tl.tensor,
    y: tl.tensor,
    length: tl.tensor,
    d: tl.constexpr,
) -> None:
    """`memory` holds the first memory before, and the last after. `entering`, unless None, gets each chunk's."""
    strip, head, group, batch, column = _place(d)
    chunks = tl.cdiv(length, d.chunk)
    dtype: tl.constexpr = projected.dtype.element_ty
    projected += batch * length * d.width + column
    y += batch * length * d.heads * d.head_size + column
    normed += group * chunks * 2 * d.chunk * d.keys
    steps += head * chunks * 4 * d.chunk
    angles += head * chunks * d.chunk * d.pairs
    b_bias += head % d.heads * d.state_size
    c_bias += head % d.heads * d.state_size
    skip = tl.load(skip + head % d.heads).to(tl.float32)
    memory, real = _memory_tile(memory, strip, d)
    m = tl.load(memory, real, 0.0)

    for index in tl.range(chunks, num_stages=3 if d.pipelined else 1, disable_licm=True):
        chunk = opaque(index, d)
        inputs, outputs, inside = _value_tile(chunk, length, d)
        z, v = tl.load(projected + inputs, inside, 0.0), tl.load(projected + d.v + inputs, inside, 0.0)
        elapsed, total, origin, own = _load_steps(steps + chunk * 4 * d.chunk, d)
        q, k = load_queries_and_keys(normed, angles, b_bias, c_bias, chunk, d)
        q, k, written = once(q.to(dtype), d), k.to(dtype), (k * tl.exp2(total - origin)[:, None]).to(dtype)

        rounded = m.to(dtype)
        if entering is not None:
            store_channels(entering + (strip * chunks + chunk) * d.values * d.keys, rounded, d)
        scores = dot(q, tl.trans(k), None, d)
        reads = dot(q, tl.trans(rounded), None, d) * tl.exp2(elapsed)[:, None]
        lag = tl.arange(0, d.chunk)[:, None] - tl.arange(0, d.chunk)[None, :]
        earlier = tl.where(lag > 0, scores * tl.exp2(elapsed[:, None] - origin[None, :]), 0.0)
        mixing = tl.where(lag == 0, scores * own[:, None] + skip, earlier).to(dtype)
        reads = dot(mixing, v, reads, d)
        m = dot(tl.trans(v), written, m * tl.exp2(total), d)
        tl.store(y + outputs, reads * gate(z.to(tl.float32), d)[0], inside)

    tl.store(memory, m, real)


@triton.jit(do_not_specialize=["length"])
def scan_chunks_backward(
    projected: tl.tensor,
    normed: tl.tensor,
    steps: tl.tensor,
    angles: tl.tensor,
    b_bias: tl.tensor,
    c_bias: tl.tensor,
    skip: tl.tensor,
    entering: tl.tensor,
    y: tl.tensor,
    d_y: tl.tensor,
    d_memory: tl.tensor,
    d_projected: tl.tensor,
    d_rotated: tl.tensor,
    d_steps: tl.tensor,
    d_entering: tl.tensor,
    length: tl.tensor,
    d: tl.constexpr,
) -> None:
    """Backwards in time. `d_memory` holds the last memory's gradient before, and the first's after.

    Square tiles are (writer, reader) here, the transpose of the forward pass's, as two of their three uses want.
    """
    strip, head, group, batch, column = _place(d)
    chunks = tl.cdiv(length, d.chunk)
    dtype: tl.constexpr = projected.dtype.element_ty
    projected += batch * length * d.width + column
    d_projected += batch * length * d.width + column
    y += batch * length * d.heads * d.head_size + column
    d_y += batch * length * d.heads * d.head_size + column
    normed += group * chunks * 2 * d.chunk * d.keys
    steps += head * chunks * 4 * d.chunk
    angles += head * chunks * d.chunk * d.pairs
    b_bias += head % d.heads * d.state_size
    c_bias += head % d.heads * d.state_size
    skip = tl.load(skip + head % d.heads).to(tl.float32)
    pointers, real = _memory_tile(d_memory, strip, d)
    d_m = tl.load(pointers, real, 0.0)

    for index in tl.range(chunks, num_stages=2 if d.pipelined else 1, disable_licm=True):
        chunk = opaque(chunks - 1 - index, d)
        inputs, outputs, inside = _value_tile(chunk, length, d)
        z, v = tl.load(projected + inputs, inside, 0.0), tl.load(projected + d.v + inputs, inside, 0.0)
        gated, d_gated = tl.load(y + outputs, inside, 0.0), tl.load(d_y + outputs, inside, 0.0)
        elapsed, total, origin, own = _load_steps(steps + chunk * 4 * d.chunk, d)
        q, k = load_queries_and_keys(normed, angles, b_bias, c_bias, chunk, d)
        q, k = once(q.to(dtype), d), once(k.to(dtype), d)

        opening, slope = gate(widen(z, d), d)
        d_gated = widen(d_gated, d)
        tl.store(d_projected + inputs, d_gated * widen(gated, d) * slope, inside)
        d_reads = d_gated * opening
        d_reads, d_recalled = d_reads.to(dtype), once((d_reads * tl.exp2(elapsed)[:, None]).to(dtype), d)

        # Always true. Triton requests the next chunk's tiles at the end of a loop's body, but ahead of a branch:
        # so they travel during the products, and need no second buffer.
        if chunk >= 0:
            block = strip * chunks + chunk
            rounded = d_m.to(dtype)
            d_m = dot(tl.trans(d_recalled), q, d_m * tl.exp2(total), d)

            lag = tl.arange(0, d.chunk)[None, :] - tl.arange(0, d.chunk)[:, None]
            later = tl.where(lag > 0, tl.exp2(elapsed[None, :] - origin[:, None]), 0.0)
            weights = tl.where(lag == 0, own[:, None], later)
            scores = dot(k, tl.trans(q), None, d)
            own_score = diagonal(scores)
            mixing = tl.where(lag == 0, (own_score * own + skip)[:, None], scores * weights).to(dtype)
            d_mixing = dot(v, tl.trans(d_reads), None, d)
            d_skip = diagonal(d_mixing)
            d_scores = (d_mixing * weights).to(dtype)

            m = load_channels(entering + block * d.values * d.keys, d.values, d.keys, d)
            kept = tl.exp2(total - origin)[:, None]
            rounded = once(rounded, d)  # enters shared memory only here, where there is room
            d_v = dot(mixing, d_reads, dot(k, tl.trans(rounded), None, d) * kept, d)
            inputs, _, inside = _value_tile(opaque(chunk, d), length, d)  # cheaper to redo than to hold
            tl.store(d_projected + d.v + inputs, d_v, inside)

            # The decays' gradient is the difference of k · dk and q · dq. Before any rounding, it cancels cleanly.
            d_k = dot(d_scores, q, dot(v, rounded, None, d) * kept, d)
            store_channels(d_rotated + 2 * block * d.chunk * d.keys, d_k, d)
            k_dk = tl.sum(d_k * widen(k, d), 1)
            m = once(m, d)  # likewise, and its load has had time to arrive
            d_q = dot(tl.trans(d_scores), k, dot(d_recalled, m, None, d), d)
            store_channels(d_rotated + (2 * block + 1) * d.chunk * d.keys, d_q, d)
            d_elapsed = tl.sum(d_q * widen(q, d), 1) - k_dk

            # Scaling a key scales both its weights, so k · dk = own · d_own + both · d_both.
            d_own = own_score * d_skip
            d_both = (k_dk - own * d_own) * tl.exp2(origin - elapsed)
            d_step = tl.interleave(tl.interleave(d_elapsed, d_own), tl.interleave(d_both, d_skip))
            tl.store(d_steps + block * 4 * d.chunk + tl.arange(0, 4 * d.chunk), d_step)

            tl.store(d_entering + block * 2 * d.pairs + tl.arange(0, 2 * d.pairs), _stretch_and_turn(m, d_m, d))

    pointers, real = _memory_tile(d_memory, opaque(tl.program_id(0), d).to(tl.int64), d)  # not held through the loop
    tl.store(pointers, d_m, real)


@triton.jit
def _stretch_and_turn(m: tl.tensor, d_m: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """Interleaved: terms that sum to the gradient of the memory's scale, and the gradients of its pairs' angles.

    A chunk and all later ones feel an earlier decay or turn only through the memory that enters it. Reading both
    gradients off there keeps the rounding errors of thousands of tokens from adding up.
    """
    m = widen(m, d)
    even, odd = unpair(m * d_m)
    stretch, turn = even + odd, torque(m, d_m)
    if d.turning_halves == 1:
        left, right = halves(stretch)
        stretch, turn = left + right, halves(turn)[0]
    return tl.sum(tl.interleave(stretch, turn), 0)

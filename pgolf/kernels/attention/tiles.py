"""The kernels of attention within segments. Softmax is in base 2, and fused.py describes each tensor.

The queries that share a key head are laid out as the rows of one head, token by token: rows = q_len × GROUP. A token's
first key never falls along a sequence, so a tile of rows needs one unbroken run of keys, and a tile of keys one run of
rows. Only the tiles at the ends of a run need a mask.

With XSA and a gate g, softmax's result y becomes o = g (y − c v), where v is the token's own value and c = y·v / v·v.
Then, with e = do·v / v·v, dy = g (do − e v), delta = dy·y = do·o, and dv gains −(c dy + e o). So y is not kept.
The code calls c `y_share`, and e `do_share`. Starting from the rounded o has a price: in bfloat16, the gradient of the
query's gain has up to 1.7 times the plain code's error. Every other gradient is closer than the plain code's.
"""
# mypy: allow-untyped-defs

import math

import triton
import triton.language as tl

from pgolf.kernels.attention.heads import (
    head_ptrs,
    inverse_rms,
    laid_out_like,
    load_cos_sin,
    load_own_values,
    load_projected,
    norm_rotate_backward,
    rotate,
)

_LN_2 = tl.constexpr(math.log(2))
_SAFE_LOGIT = tl.constexpr(96)  # 2 to the power of ±this leaves room in float32 for sums, and for the values
_LEAST_SQUARE = tl.constexpr(1e-24)  # as in F.normalize


@triton.jit
def _load_tile(tiles, sequence, start, length, head, BLOCK: tl.constexpr, STRIDE: tl.constexpr, L: tl.constexpr):
    """(BLOCK, HEAD_SIZE) of one head, with zeros after its end. `tiles` is a pointer, or a descriptor for TMA."""
    if isinstance(tiles, tl.tensor):
        times = start + tl.arange(0, BLOCK)
        ptr = head_ptrs(tiles, sequence.to(tl.int64) * length + times, head, STRIDE, L)
        return tl.load(ptr, (times < length)[:, None], 0.0)
    else:
        return tiles.load([sequence, start, head * L.HEAD_SIZE]).reshape(BLOCK, L.HEAD_SIZE)


@triton.jit
def _load_statistics(statistics, tile, L: tl.constexpr):
    """lse and delta of a tile of rows. Every thread needs a quarter of them, so they lie together, for one fetch."""
    if isinstance(statistics, tl.tensor):
        both = tl.load(statistics + tile * (2 * L.BLOCK_M) + tl.arange(0, 2 * L.BLOCK_M))
    else:
        both = statistics.load([tile, 0])
    return tl.split(both.reshape(L.BLOCK_M, 2))


@triton.jit
def _rows(q_len, L: tl.constexpr):
    """This program's rows: their times, tokens, heads, and places among all rows. The last row fills a short tile."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2).to(tl.int64)
    rows = tl.minimum(_first_row(L) + tl.arange(0, L.BLOCK_M), q_len * L.GROUP - 1)
    times, slots = rows // L.GROUP, (sequence * L.KV_HEADS + kv_head) * q_len * L.GROUP + rows
    return times, sequence * q_len + times, kv_head * L.GROUP + rows % L.GROUP, slots


@triton.jit
def _first_row(L: tl.constexpr):
    """Late rows see the most keys, so they start first."""
    return (tl.num_programs(1) - 1 - tl.program_id(1)) * L.BLOCK_M


@triton.jit
def _visible_keys(first_key_ptr, times, q_len, kv_len, L: tl.constexpr):
    """The run of keys that any of this program's rows sees, and what `_mask` needs."""
    early, late = _first_row(L) // L.GROUP, tl.minimum((_first_row(L) + L.BLOCK_M - 1) // L.GROUP, q_len - 1)
    first_key_ptr, ahead = first_key_ptr + tl.program_id(2) * q_len, kv_len - q_len + 1
    visible = tl.load(first_key_ptr + times), times + ahead, tl.load(first_key_ptr + late), early + ahead
    return tl.load(first_key_ptr + early), late + ahead, visible


@triton.jit
def _mask(scores, at, visible):
    """Columns count from `at`. `visible` has the run of them for each row, and then the run that all rows share."""
    starts, ends, common_start, common_end = visible
    columns = tl.arange(0, scores.shape[1])
    if at < common_start:
        scores = tl.where(columns >= starts[:, None] - at, scores, -float("inf"))
    if at + scores.shape[1] > common_end:
        scores = tl.where(columns < ends[:, None] - at, scores, -float("inf"))
    return scores


@triton.jit
def _store_and_reload(x, rows_ptr, slots, L: tl.constexpr):
    """Later kernels need the tile anyway, and Triton feeds a computed tile to the tensor cores slowly."""
    ptr = head_ptrs(rows_ptr, slots, 0, L.HEAD_SIZE, L)
    tl.store(ptr, x)
    tl.debug_barrier()
    return tl.load(ptr)


@triton.jit
def _gates(q_ptr, tokens, heads, L: tl.constexpr):
    return tl.sigmoid(tl.load(q_ptr + tokens * L.Q_STRIDE + L.GATE_COLUMN + heads).to(tl.float32))


@triton.jit
def _share(x, v):
    return tl.sum(x * v, 1) / tl.maximum(tl.sum(v * v, 1), _LEAST_SQUARE)


@triton.jit
def _attend(q, k_tiles, v_tiles, kv_len, start, end, visible, acc, total, peak, BOUNDED: tl.constexpr, L: tl.constexpr):
    """Online softmax: `acc` sums the weighted values, `total` the weights, and a logit of `peak` has the weight 1.

    `total` has eight sums for each row, so that threads exchange nothing in the loop.
    """
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    for at in range(start, end, L.BLOCK_N):
        k = _load_tile(k_tiles, sequence, at, kv_len, kv_head, L.BLOCK_N, L.K_STRIDE, L)  # (BLOCK_N, HEAD_SIZE)
        scores = _mask(tl.dot(q, k.T), at, visible)  # (BLOCK_M, BLOCK_N)
        if BOUNDED:
            p = tl.exp2(scores)
        else:
            higher = tl.maximum(peak, tl.max(scores, 1) * L.SCALE)
            p, rescale = tl.exp2(scores * L.SCALE - higher[:, None]), tl.exp2(peak - higher)
            peak, total, acc = higher, total * rescale[:, None], acc * rescale[:, None]
        v = _load_tile(v_tiles, sequence, at, kv_len, kv_head, L.BLOCK_N, L.V_STRIDE, L)
        acc = tl.dot(p.to(v.dtype), v, acc)  # (BLOCK_M, HEAD_SIZE)
        total += tl.sum(p.reshape(L.BLOCK_M, L.BLOCK_N // 8, 8), 1)
    return acc, total, peak


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def segment_attention_kernel(
    k_tiles,  # (batch, kv_len, KV_HEADS × HEAD_SIZE)
    v_tiles,  # likewise
    q_ptr,  # (batch, q_len, Q_STRIDE)
    first_key_ptr,  # (batch, q_len)
    gain_ptr,  # (heads,)
    cos_sin_ptr,  # (q_len, ROTARY_SIZE)
    q_rows_ptr,  # out if PROJECTED: (batch × KV_HEADS, rows, HEAD_SIZE)
    o_ptr,  # out: (batch, q_len, heads × HEAD_SIZE)
    lse_ptr,  # out: (batch × KV_HEADS, rows)
    y_share_ptr,  # out: likewise
    q_len,
    kv_len,
    L: tl.constexpr,
):
    times, tokens, heads, slots = _rows(q_len, L)  # each (BLOCK_M,)
    start, end, visible = _visible_keys(first_key_ptr, times, q_len, kv_len, L)
    if L.GATED:
        gates = _gates(q_ptr, tokens, heads, L)
    if L.PROJECTED:
        x, gains = load_projected(q_ptr, tokens, heads, L), tl.load(gain_ptr + heads)
        cos_sin = load_cos_sin(cos_sin_ptr, times, L)
        if L.EXCLUDE_SELF:
            own_v = load_own_values(q_ptr, tokens, tl.program_id(0), L)
        x = rotate(x, cos_sin, 1, L) * (inverse_rms(x) * gains)[:, None]
        q = _store_and_reload(x, q_rows_ptr, slots, L)  # (BLOCK_M, HEAD_SIZE)
    else:
        q = tl.load(head_ptrs(q_ptr, tokens, heads, L.Q_STRIDE, L))
    acc, total = tl.full([L.BLOCK_M, L.HEAD_SIZE], 0, tl.float32), tl.full([L.BLOCK_M, 8], 0, tl.float32)
    peak = tl.full([L.BLOCK_M], -1e30, tl.float32)
    if L.PROJECTED:
        # Normalised queries and keys bound the logits. Unless a gain is large, softmax then needs no running maximum.
        bounded = tl.max(tl.abs(gains)) * L.HEAD_SIZE < _SAFE_LOGIT
        # Of two loops, one is empty. In two branches, ptxas would wait for each step of each matmul.
        middle, peak = tl.where(bounded, end, start), tl.where(bounded, 0.0, peak)
        acc, total, peak = _attend(q, k_tiles, v_tiles, kv_len, start, middle, visible, acc, total, peak, True, L)
        start = middle
    acc, total, peak = _attend(q, k_tiles, v_tiles, kv_len, start, end, visible, acc, total, peak, False, L)
    total = tl.sum(total, 1)
    y = acc * (1 / total)[:, None]  # (BLOCK_M, HEAD_SIZE)
    if L.EXCLUDE_SELF:
        own_v = laid_out_like(own_v, y)
        y_share = _share(y, own_v)
        tl.store(y_share_ptr + slots, y_share)
        y -= y_share[:, None] * own_v
    if L.GATED:
        y *= gates[:, None]
    tl.store(lse_ptr + slots, peak + tl.log2(total))
    tl.store(head_ptrs(o_ptr, tokens, heads, L.O_STRIDE, L), y)


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def segment_attention_dq_kernel(
    k_tiles,
    v_tiles,
    q_ptr,
    first_key_ptr,
    gain_ptr,
    cos_sin_ptr,
    o_ptr,
    lse_ptr,
    do_ptr,  # (batch, q_len, heads × HEAD_SIZE)
    dq_ptr,  # out: (batch, q_len, Q_STRIDE), with the gradient of the gates' logits
    dgain_ptr,  # out: (batch, heads, q_len)
    q_rows_ptr,  # in if PROJECTED, else out: (batch × KV_HEADS, rows, HEAD_SIZE)
    dy_rows_ptr,  # out: likewise
    statistics_ptr,  # out: (batch × KV_HEADS × tiles of rows, BLOCK_M × 2), each row's lse and delta
    do_share_ptr,  # out: (batch × KV_HEADS, rows)
    q_len,
    kv_len,
    L: tl.constexpr,
):
    """The gradients of queries, gains and gates. It leaves the last four tensors for the kernel of dk and dv."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    times, tokens, heads, slots = _rows(q_len, L)
    start, end, visible = _visible_keys(first_key_ptr, times, q_len, kv_len, L)
    lse = tl.load(lse_ptr + slots)  # (BLOCK_M,)
    do = tl.load(head_ptrs(do_ptr, tokens, heads, L.O_STRIDE, L))  # (BLOCK_M, HEAD_SIZE)
    o = tl.load(head_ptrs(o_ptr, tokens, heads, L.O_STRIDE, L))
    if L.GATED:
        gates = _gates(q_ptr, tokens, heads, L)
    if L.EXCLUDE_SELF:
        own_v = load_own_values(q_ptr, tokens, kv_head, L)
    if L.PROJECTED:
        q = tl.load(head_ptrs(q_rows_ptr, slots, 0, L.HEAD_SIZE, L))
        x = load_projected(q_ptr, tokens, heads, L)
    else:
        q = tl.load(head_ptrs(q_ptr, tokens, heads, L.Q_STRIDE, L))
        tl.store(head_ptrs(q_rows_ptr, slots, 0, L.HEAD_SIZE, L), q)
    dy = do.to(tl.float32)
    delta = tl.sum(dy * o, 1)  # (BLOCK_M,)
    if L.EXCLUDE_SELF:
        do_share = _share(dy, own_v)
        tl.store(do_share_ptr + slots, do_share)
        dy -= do_share[:, None] * own_v
    if L.GATED:
        dy *= gates[:, None]
        tl.store(dq_ptr + tokens * L.Q_STRIDE + L.GATE_COLUMN + heads, delta * (1 - gates))
    tile = (sequence * L.KV_HEADS + kv_head) * tl.num_programs(1) + _first_row(L) // L.BLOCK_M
    statistics_ptr += tile * (2 * L.BLOCK_M) + 2 * tl.arange(0, L.BLOCK_M)
    tl.store(statistics_ptr, lse)
    tl.store(statistics_ptr + 1, delta)
    if L.EXCLUDE_SELF or L.GATED:
        dy = _store_and_reload(dy, dy_rows_ptr, slots, L)
    else:
        dy = do
        tl.store(head_ptrs(dy_rows_ptr, slots, 0, L.HEAD_SIZE, L), do)

    dq = tl.full([L.BLOCK_M, L.HEAD_SIZE], 0, tl.float32)
    for at in range(start, end, L.BLOCK_N):
        k = _load_tile(k_tiles, sequence, at, kv_len, kv_head, L.BLOCK_N, L.K_STRIDE, L)  # (BLOCK_N, HEAD_SIZE)
        v = _load_tile(v_tiles, sequence, at, kv_len, kv_head, L.BLOCK_N, L.V_STRIDE, L)
        scores, dp = tl.dot(q, k.T), tl.dot(dy, v.T)  # (BLOCK_M, BLOCK_N)
        p = tl.exp2(_mask(scores, at, visible) * L.SCALE - lse[:, None])
        dq = tl.dot((p * (dp - delta[:, None])).to(k.dtype), k, dq)
    dq *= L.SCALE * _LN_2

    if L.PROJECTED:
        gains, cos_sin = tl.load(gain_ptr + heads), load_cos_sin(cos_sin_ptr, times, L)
        dq, dgain = norm_rotate_backward(dq, x, cos_sin, L)
        dq *= gains[:, None]
        tl.store(dgain_ptr + (sequence * L.KV_HEADS * L.GROUP + heads) * q_len + times, dgain)
    tl.store(head_ptrs(dq_ptr, tokens, heads, L.Q_STRIDE, L), dq)


@triton.jit(do_not_specialize=["frozen", "q_len", "kv_len"])
def segment_attention_dkv_kernel(
    k_tiles,
    v_tiles,
    q_tiles,  # q_rows: (batch × KV_HEADS, rows, HEAD_SIZE)
    dy_tiles,  # dy_rows: likewise
    q_ptr,
    end_query_ptr,  # (batch, kv_len): the first query that no longer sees each key
    cos_sin_ptr,
    o_ptr,
    statistics,
    y_share_ptr,
    do_share_ptr,
    dy_rows_ptr,
    dk_ptr,  # out: (batch, kv_len, DKV_STRIDE)
    dv_ptr,  # out: likewise
    frozen,  # keys at the start that need no gradient
    q_len,
    kv_len,
    L: tl.constexpr,
):
    kv_head, start, sequence = tl.program_id(0), frozen + tl.program_id(1) * L.BLOCK_N, tl.program_id(2)
    times = tl.minimum(start + tl.arange(0, L.BLOCK_N), kv_len - 1)
    batch_head, rows = sequence * L.KV_HEADS + kv_head, q_len * L.GROUP
    end_query_ptr, first_slot = end_query_ptr + sequence * kv_len, batch_head.to(tl.int64) * rows
    own_rows = (times - kv_len + q_len) * L.GROUP
    common_start = (start + L.BLOCK_N - 1 - kv_len + q_len) * L.GROUP
    common_end = tl.load(end_query_ptr + start) * L.GROUP
    visible = own_rows, tl.load(end_query_ptr + times) * L.GROUP, common_start, common_end
    end = tl.load(end_query_ptr + tl.minimum(start + L.BLOCK_N, kv_len) - 1) * L.GROUP
    k = _load_tile(k_tiles, sequence, start, kv_len, kv_head, L.BLOCK_N, L.K_STRIDE, L)  # (BLOCK_N, HEAD_SIZE)
    v = _load_tile(v_tiles, sequence, start, kv_len, kv_head, L.BLOCK_N, L.V_STRIDE, L)
    dk, dv = tl.full([L.BLOCK_N, L.HEAD_SIZE], 0, tl.float32), tl.full([L.BLOCK_N, L.HEAD_SIZE], 0, tl.float32)
    first_row = tl.maximum(start - kv_len + q_len, 0) * L.GROUP
    for tile in range(first_row // L.BLOCK_M, tl.cdiv(end, L.BLOCK_M)):
        at = tile * L.BLOCK_M
        q = _load_tile(q_tiles, batch_head, at, rows, 0, L.BLOCK_M, L.HEAD_SIZE, L)  # (BLOCK_M, HEAD_SIZE)
        dy = _load_tile(dy_tiles, batch_head, at, rows, 0, L.BLOCK_M, L.HEAD_SIZE, L)
        lse, delta = _load_statistics(statistics, batch_head * tl.cdiv(rows, L.BLOCK_M) + tile, L)
        scores = tl.dot(k, q.T)  # (BLOCK_N, BLOCK_M)
        # With the mask before the scaling, ptxas would wait for each step of each matmul.
        p = tl.exp2(_mask(scores * L.SCALE - lse, at, visible))
        dv = tl.dot(p.to(q.dtype), dy, dv)
        dp = tl.dot(v, dy.T)  # any earlier, and registers would spill
        ds = p * (dp - delta)
        dk = tl.dot(ds.to(q.dtype), q, dk)
    dk *= L.SCALE * _LN_2

    tokens, inside = sequence.to(tl.int64) * kv_len + times, (start + tl.arange(0, L.BLOCK_N) < kv_len)[:, None]
    if L.PROJECTED:
        x, cos_sin = load_projected(q_ptr + L.K_COLUMN, tokens, kv_head, L), load_cos_sin(cos_sin_ptr, times, L)
    if L.EXCLUDE_SELF:
        excluded = tl.full([L.BLOCK_N, L.HEAD_SIZE], 0, tl.float32)
        for member in tl.static_range(tl.constexpr(L.GROUP)):
            own = first_slot + times * L.GROUP + member  # the slots of the keys' own tokens
            o = tl.load(head_ptrs(o_ptr, tokens, kv_head * L.GROUP + member, L.O_STRIDE, L))
            excluded += tl.load(y_share_ptr + own)[:, None] * tl.load(head_ptrs(dy_rows_ptr, own, 0, L.HEAD_SIZE, L))
            excluded += tl.load(do_share_ptr + own)[:, None] * o
        dv -= excluded
    if L.PROJECTED:
        dk, _ = norm_rotate_backward(dk, x, cos_sin, L)
    if L.VALUE_SILU:
        x = load_projected(q_ptr + L.V_COLUMN, tokens, kv_head, L)
        sigmoid = tl.sigmoid(x)
        dv *= sigmoid * (1 + x * (1 - sigmoid))
    tl.store(head_ptrs(dk_ptr, tokens, kv_head, L.DKV_STRIDE, L), dk, inside)
    tl.store(head_ptrs(dv_ptr, tokens, kv_head, L.DKV_STRIDE, L), dv, inside)
    if L.GATED:  # the padding after the gates' logits has a gradient of 0
        padding = L.KV_HEADS * L.GROUP + tl.arange(0, triton.next_power_of_2(L.Q_STRIDE - L.GATE_COLUMN))[None, :]
        dgate_ptr = dk_ptr + (L.GATE_COLUMN - L.K_COLUMN) + tokens[:, None] * L.Q_STRIDE
        tl.store(dgate_ptr + padding, 0.0, (padding < L.Q_STRIDE - L.GATE_COLUMN) & (kv_head == 0))

"""The kernels of attention within segments. Tensors are (batch, time, heads, channels), and softmax is in base 2.

The queries that share a key head are laid out as the rows of one head, token by token. `first` (batch, queries) is the
first key that each token sees. It never falls along a sequence, so a tile of rows needs one unbroken run of keys, and
a tile of keys one run of rows. Only the tiles at the ends of a run need a mask.

With XSA and a gate g, softmax's result y becomes z = g (y − c v), where v is the token's own value and c = y·v / v·v.
Then, with e = dz·v / v·v, dy = g (dz − e v), dy·y = dz·z, and v gains the gradient −(c dy + e z). So y is not kept.
"""

import math

import triton
import triton.language as tl

from pgolf.kernels.attention.heads import heads_at, inverse_rms, own_values, prepared_backward, raw, rotated

_LN_2 = tl.constexpr(math.log(2))
_SAFE_LOGIT = tl.constexpr(96)  # 2 to the power of ±this leaves room in float32 for sums, and for the values
_LEAST_SQUARE = tl.constexpr(1e-24)  # as in F.normalize


@triton.jit
def _load(
    source: tl.tensor, sequence: tl.tensor, start: tl.tensor, length: int, head: tl.tensor,
    count: tl.constexpr, width: tl.constexpr, d: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`count` tokens of one head, with zeros after the last. `source` is a pointer, or a descriptor for TMA."""
    if isinstance(source, tl.tensor):
        times = start + tl.arange(0, count)
        pointers = heads_at(source, sequence.to(tl.int64) * length + times, head, width, d)
        return tl.load(pointers, (times < length)[:, None], 0.0)
    else:
        return source.load([sequence, start, head * d.size]).reshape(count, d.size)


@triton.jit
def _rows(queries: int, d: tl.constexpr) -> tuple:
    """This program's rows: their times, tokens, heads, and places among all rows. The last row fills a short tile."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2).to(tl.int64)
    rows = tl.minimum(_first_row(d) + tl.arange(0, d.rows), queries * d.group - 1)
    times, slots = rows // d.group, (sequence * d.kv_heads + kv_head) * queries * d.group + rows
    return times, sequence * queries + times, kv_head * d.group + rows % d.group, slots


@triton.jit
def _first_row(d: tl.constexpr) -> tl.tensor:
    """Late rows see the most keys, so they start first."""
    return (tl.num_programs(1) - 1 - tl.program_id(1)) * d.rows


@triton.jit
def _seen(first: tl.tensor, times: tl.tensor, queries: int, keys: int, d: tl.constexpr) -> tuple:
    """The run of keys that any of this program's rows sees, and what `_masked` needs."""
    early, late = _first_row(d) // d.group, tl.minimum((_first_row(d) + d.rows - 1) // d.group, queries - 1)
    first, ahead = first + tl.program_id(2) * queries, keys - queries + 1
    visible = tl.load(first + times), times + ahead, tl.load(first + late), early + ahead
    return tl.load(first + early), late + ahead, visible


@triton.jit
def _masked(scores: tl.tensor, at: tl.tensor, visible: tl.tuple) -> tl.tensor:
    """Columns count from `at`. `visible` has the run of them for each row, and then the run that all rows share."""
    starts, ends, common_start, common_end = visible
    columns = tl.arange(0, scores.shape[1])
    if at < common_start:
        scores = tl.where(columns >= starts[:, None] - at, scores, -float("inf"))
    if at + scores.shape[1] > common_end:
        scores = tl.where(columns < ends[:, None] - at, scores, -float("inf"))
    return scores


@triton.jit
def _kept(x: tl.tensor, rows: tl.tensor, slots: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """Stores a tile for later kernels, and reads it back: Triton feeds a computed tile to the tensor cores slowly."""
    pointers = heads_at(rows, slots, 0, d.size, d)
    tl.store(pointers, x)
    tl.debug_barrier()
    return tl.load(pointers)


@triton.jit
def _gates(projected: tl.tensor, tokens: tl.tensor, heads: tl.tensor, d: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(tl.load(projected + tokens * d.width + d.gate_column + heads).to(tl.float32))


@triton.jit
def _share(x: tl.tensor, v: tl.tensor) -> tl.tensor:
    return tl.sum(x * v, 1) / tl.maximum(tl.sum(v * v, 1), _LEAST_SQUARE)


@triton.jit
def _mix(
    q: tl.tensor, key: tl.tensor, value: tl.tensor, keys: int, start: tl.tensor, end: tl.tensor, visible: tl.tuple,
    sums: tl.tuple, bounded: tl.constexpr, d: tl.constexpr,
) -> tuple:  # fmt: skip
    """Adds to `sums`: the weighted sum of values, the sum of weights, and the logit whose weight is 1."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    mixed, total, peak = sums
    for at in range(start, end, d.keys):
        scores = _masked(tl.dot(q, _load(key, sequence, at, keys, kv_head, d.keys, d.kv_width, d).T), at, visible)
        if bounded:
            weights = tl.exp2(scores)
        else:
            higher = tl.maximum(peak, tl.max(scores, 1) * d.scale)
            weights, kept = tl.exp2(scores * d.scale - higher[:, None]), tl.exp2(peak - higher)
            peak, total, mixed = higher, total * kept, mixed * kept[:, None]
        v = _load(value, sequence, at, keys, kv_head, d.keys, d.value_width, d)
        mixed = tl.dot(weights.to(v.dtype), v, mixed)
        total += tl.sum(weights, 1)
    return mixed, total, peak


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_kernel(  # type: ignore[no-untyped-def]
    key, value, query, first, gain, table, row_queries, out, log_totals, shares, queries, keys, d: tl.constexpr
):
    times, tokens, heads, slots = _rows(queries, d)
    start, end, visible = _seen(first, times, queries, keys, d)
    if d.rotating:
        x = raw(query, tokens, heads, d)
        x = rotated(x, table, times, 1, d) * (inverse_rms(x) * tl.load(gain + heads))[:, None]
        q = _kept(x, row_queries, slots, d)
    else:
        q = tl.load(heads_at(query, tokens, heads, d.width, d))
    mixed, total = tl.full([d.rows, d.size], 0, tl.float32), tl.full([d.rows], 0, tl.float32)
    peak = tl.full([d.rows], -1e30, tl.float32)
    if d.rotating:
        # Normalised queries and keys bound the logits. Unless a gain is large, softmax then needs no running maximum.
        bounded = tl.max(tl.abs(tl.load(gain + heads))) * d.size < _SAFE_LOGIT
        # Of two loops, one is empty. In two branches, ptxas would wait for each step of each product.
        middle, peak = tl.where(bounded, end, start), tl.where(bounded, 0.0, peak)
        mixed, total, peak = _mix(q, key, value, keys, start, middle, visible, (mixed, total, peak), True, d)
        start = middle
    mixed, total, peak = _mix(q, key, value, keys, start, end, visible, (mixed, total, peak), False, d)
    tl.store(log_totals + slots, peak + tl.log2(total))
    y = mixed * (1 / total)[:, None]
    if d.exclude_self:
        v = own_values(query, tokens, tl.program_id(0), d)
        share = _share(y, v)
        tl.store(shares + slots, share)
        y -= share[:, None] * v
    if d.gate_column:
        y *= _gates(query, tokens, heads, d)[:, None]
    tl.store(heads_at(out, tokens, heads, d.group * d.kv_width, d), y)


@triton.jit(do_not_specialize=["queries", "keys"])
def segment_attention_query_kernel(  # type: ignore[no-untyped-def]
    key, value, query, first, gain, table, out, log_totals, d_out, d_query, d_gain,
    row_queries, row_gradients, expected, d_shares, queries, keys, d: tl.constexpr,
):  # fmt: skip
    """The gradients of queries, gains and gates. For the keys' kernel it leaves each row's dy, dy·y and e."""
    kv_head, sequence = tl.program_id(0), tl.program_id(2)
    times, tokens, heads, slots = _rows(queries, d)
    start, end, visible = _seen(first, times, queries, keys, d)
    log_total = tl.load(log_totals + slots)
    d_z = tl.load(heads_at(d_out, tokens, heads, d.group * d.kv_width, d))
    d_y = d_z.to(tl.float32)
    mean = tl.sum(d_y * tl.load(heads_at(out, tokens, heads, d.group * d.kv_width, d)), 1)
    if d.rotating:
        q = tl.load(heads_at(row_queries, slots, 0, d.size, d))
    else:
        q = tl.load(heads_at(query, tokens, heads, d.width, d))
        tl.store(heads_at(row_queries, slots, 0, d.size, d), q)
    if d.exclude_self:
        own_value = own_values(query, tokens, kv_head, d)
        d_share = _share(d_y, own_value)
        tl.store(d_shares + slots, d_share)
        d_y -= d_share[:, None] * own_value
    if d.gate_column:
        gates = _gates(query, tokens, heads, d)
        d_y *= gates[:, None]
        tl.store(d_query + tokens * d.width + d.gate_column + heads, mean * (1 - gates))
    tl.store(expected + slots, mean)
    if d.exclude_self or d.gate_column > 0:
        d_y = _kept(d_y, row_gradients, slots, d)
    else:
        d_y = d_z
        tl.store(heads_at(row_gradients, slots, 0, d.size, d), d_z)

    d_q = tl.full([d.rows, d.size], 0, tl.float32)
    for at in range(start, end, d.keys):
        k = _load(key, sequence, at, keys, kv_head, d.keys, d.kv_width, d)
        v = _load(value, sequence, at, keys, kv_head, d.keys, d.value_width, d)
        scores, d_weights = tl.dot(q, k.T), tl.dot(d_y, v.T)
        weights = tl.exp2(_masked(scores, at, visible) * d.scale - log_total[:, None])
        d_q = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, d_q)
    d_q *= d.scale * _LN_2

    if d.rotating:
        d_q, along = prepared_backward(d_q, raw(query, tokens, heads, d), table, times, d)
        d_q *= tl.load(gain + heads)[:, None]
        tl.store(d_gain + (sequence * d.kv_heads * d.group + heads) * queries + times, along)
    tl.store(heads_at(d_query, tokens, heads, d.width, d), d_q)


@triton.jit(do_not_specialize=["frozen", "queries", "keys"])
def segment_attention_key_kernel(  # type: ignore[no-untyped-def]
    key, value, row_queries, row_gradients, projected, ends, table, out, log_totals, expected, shares, d_shares,
    gradients, d_key, d_value, frozen, queries, keys, d: tl.constexpr,
):  # fmt: skip
    """The keys' and values' gradients. `ends` (batch, keys) is the first token that no longer sees each key."""
    kv_head, start, sequence = tl.program_id(0), frozen + tl.program_id(1) * d.keys, tl.program_id(2)
    k = _load(key, sequence, start, keys, kv_head, d.keys, d.kv_width, d)
    v = _load(value, sequence, start, keys, kv_head, d.keys, d.value_width, d)
    times = tl.minimum(start + tl.arange(0, d.keys), keys - 1)
    stream, rows = sequence * d.kv_heads + kv_head, queries * d.group
    ends, first_slot = ends + sequence * keys, stream.to(tl.int64) * rows
    owners = (times - keys + queries) * d.group
    common_start, common_end = (start + d.keys - 1 - keys + queries) * d.group, tl.load(ends + start) * d.group
    visible = owners, tl.load(ends + times) * d.group, common_start, common_end
    last = tl.load(ends + tl.minimum(start + d.keys, keys) - 1) * d.group
    d_k, d_v = tl.full([d.keys, d.size], 0, tl.float32), tl.full([d.keys, d.size], 0, tl.float32)
    for at in range(tl.maximum(start - keys + queries, 0) * d.group, last, d.rows):
        q = _load(row_queries, stream, at, rows, 0, d.rows, d.size, d)
        d_y = _load(row_gradients, stream, at, rows, 0, d.rows, d.size, d)
        offsets = at + tl.arange(0, d.rows)
        slots, exist = first_slot + offsets, offsets < rows
        scores = tl.dot(k, q.T)
        # With the mask before the scaling, ptxas would wait for each step of each product.
        weights = tl.exp2(_masked(scores * d.scale - tl.load(log_totals + slots, exist, 0.0), at, visible))
        d_v = tl.dot(weights.to(q.dtype), d_y, d_v)
        d_weights = tl.dot(v, d_y.T)  # any earlier, and registers would spill
        d_scores = weights * (d_weights - tl.load(expected + slots, exist, 0.0))
        d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    d_k *= d.scale * _LN_2

    tokens, inside = sequence.to(tl.int64) * keys + times, (start + tl.arange(0, d.keys) < keys)[:, None]
    if d.rotating:
        d_k, _ = prepared_backward(d_k, raw(projected + d.key_column, tokens, kv_head, d), table, times, d)
    if d.exclude_self:
        for member in tl.static_range(tl.constexpr(d.group)):
            own_slots = first_slot + times * d.group + member
            z = tl.load(heads_at(out, tokens, kv_head * d.group + member, d.group * d.kv_width, d))
            d_v -= tl.load(shares + own_slots)[:, None] * tl.load(heads_at(gradients, own_slots, 0, d.size, d))
            d_v -= tl.load(d_shares + own_slots)[:, None] * z
    if d.value_silu:
        before = raw(projected + d.value_column, tokens, kv_head, d)
        sigmoid = tl.sigmoid(before)
        d_v *= sigmoid * (1 + before * (1 - sigmoid))
    tl.store(heads_at(d_key, tokens, kv_head, d.d_width, d), d_k, inside)
    tl.store(heads_at(d_value, tokens, kv_head, d.d_width, d), d_v, inside)

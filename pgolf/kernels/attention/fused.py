"""Launches the attention kernels. Shapes are static, so nothing recompiles or waits for the host."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pgolf.kernels.attention import tiles
from pgolf.kernels.attention.heads import Layout, segment_attention_cos_sin_kernel, segment_attention_kv_kernel
from pgolf.kernels.attention.projected import Heads


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


NARROW = Tiling(rows=64, keys=64, warps=4, stages=3, registers=168)  # three programs share a multiprocessor
WIDE = Tiling(rows=64, keys=64, warps=4, stages=2)  # heads of 128 leave fewer registers and less shared memory
_LOG2_E = math.log2(math.e)


class Inputs(NamedTuple):
    q: Tensor  # (batch, q_len, heads × head_size), or the whole projection
    k: Tensor  # (batch, kv_len, kv_heads × head_size)
    v: Tensor  # likewise
    first_key: Tensor  # (batch, q_len): the first key that each query sees
    gain: Tensor | None = None  # (heads,), with the logits' scale
    cos_sin: Tensor | None = None  # (q_len, rotary_size)
    q_rows: Tensor | None = None  # (batch × kv_heads, rows, head_size): room for the queries as the matmuls take them


class Outputs(NamedTuple):
    o: Tensor  # (batch, q_len, heads × head_size)
    lse: Tensor  # (batch × kv_heads, rows): the logarithm of each row's sum of weights
    y_share: Tensor  # likewise: how much of the token's own value XSA removes


def _has_tma(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 9


def _tiles(x: Tensor, stride: int, block: int, L: Layout) -> Tensor | TensorDescriptor:
    """Hopper's TMA fetches whole tiles. On earlier chips, Triton would imitate it an element at a time."""
    if not _has_tma(x.device):
        return x
    strides = [x.shape[1] * stride, stride, 1]
    return TensorDescriptor(x, list(x.shape), strides, block_shape=[1, block, L.HEAD_SIZE])


def _whole_rows(x: Tensor) -> Tensor | TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, x.shape[1]]) if _has_tma(x.device) else x


def _common_arguments(x: Inputs, out: Outputs, tiling: Tiling, L: Layout) -> dict[str, Any]:
    """What all three kernels of tiles.py take."""
    return {
        "k_tiles": _tiles(x.k, L.K_STRIDE, tiling.keys, L),
        "v_tiles": _tiles(x.v, L.V_STRIDE, tiling.keys, L),
        "q_ptr": x.q,
        "cos_sin_ptr": x.cos_sin,
        "o_ptr": out.o,
        "q_len": x.q.shape[1],
        "kv_len": x.k.shape[1],
        "L": replace(L, BLOCK_M=tiling.rows, BLOCK_N=tiling.keys),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "maxnreg": tiling.registers,
    }


def _empty_rows(q: Tensor, L: Layout) -> Tensor:
    """Room for the query heads of each key head, as the rows of one head."""
    return q.new_empty(q.shape[0] * L.KV_HEADS, q.shape[1] * L.GROUP, L.HEAD_SIZE)


def _empty_outputs(q: Tensor, L: Layout) -> Outputs:
    lse = q.new_empty(q.shape[0] * L.KV_HEADS, q.shape[1] * L.GROUP, dtype=torch.float32)
    return Outputs(o=q.new_empty(q.shape[0], q.shape[1], L.O_STRIDE), lse=lse, y_share=torch.empty_like(lse))


def _attend(x: Inputs, L: Layout) -> Outputs:
    batch, q_len, _ = x.q.shape
    out, tiling = _empty_outputs(x.q, L), NARROW if L.HEAD_SIZE <= 64 else WIDE
    tiles.segment_attention_kernel[L.KV_HEADS, triton.cdiv(q_len * L.GROUP, tiling.rows), batch](
        first_key_ptr=x.first_key,
        gain_ptr=x.gain,
        q_rows_ptr=x.q_rows,
        lse_ptr=out.lse,
        y_share_ptr=out.y_share,
        **_common_arguments(x, out, tiling, L),
    )
    return out


def _attend_backward(
    x: Inputs, out: Outputs, L: Layout, do: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, frozen: int = 0
) -> Tensor:
    """Fills dq, dk and dv, and returns each query's part of its gain's gradient: (batch, heads, q_len)."""
    batch, q_len, kv_len = x.q.shape[0], x.q.shape[1], x.k.shape[1]
    q_rows, dy_rows = _empty_rows(x.q, L) if x.q_rows is None else x.q_rows, _empty_rows(x.q, L)
    tiling = NARROW if L.HEAD_SIZE <= 64 else WIDE
    row_tiles = triton.cdiv(q_len * L.GROUP, tiling.rows)
    statistics = out.lse.new_empty(batch * L.KV_HEADS * row_tiles, 2 * tiling.rows)
    do_share, dgain = torch.empty_like(out.lse), out.lse.new_empty(batch, L.KV_HEADS * L.GROUP, q_len)
    tiles.segment_attention_dq_kernel[L.KV_HEADS, row_tiles, batch](
        first_key_ptr=x.first_key,
        gain_ptr=x.gain,
        lse_ptr=out.lse,
        do_ptr=do.contiguous(),
        dq_ptr=dq,
        dgain_ptr=dgain,
        q_rows_ptr=q_rows,
        dy_rows_ptr=dy_rows,
        statistics_ptr=statistics,
        do_share_ptr=do_share,
        **_common_arguments(x, out, tiling, L),
    )
    keys = torch.arange(kv_len, dtype=torch.int32, device=x.k.device).expand(batch, -1).contiguous()
    tiles.segment_attention_dkv_kernel[L.KV_HEADS, triton.cdiv(kv_len - frozen, tiling.keys), batch](
        q_tiles=_tiles(q_rows, L.HEAD_SIZE, tiling.rows, L),
        dy_tiles=_tiles(dy_rows, L.HEAD_SIZE, tiling.rows, L),
        end_query_ptr=torch.searchsorted(x.first_key, keys, right=True, out_int32=True),
        statistics=_whole_rows(statistics),
        y_share_ptr=out.y_share,
        do_share_ptr=do_share,
        dy_rows_ptr=dy_rows,
        dk_ptr=dk,
        dv_ptr=dv,
        frozen=frozen,
        **_common_arguments(x, out, tiling, L),
    )
    return dgain


def _first_keys(reach: Tensor, kv_len: int) -> Tensor:
    own = torch.arange(kv_len - reach.shape[1], kv_len, device=reach.device)
    return (own - reach).clamp(min=0).int()


def _save(ctx: Any, inputs: tuple, keyword_only_inputs: dict[str, Any], output: tuple) -> None:
    ctx.settings = keyword_only_inputs
    ctx.save_for_backward(*inputs, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


# Queries, keys and values that are ready.


def _segment_layout(q: Tensor, k: Tensor, head_size: int) -> Layout:
    width, kv_width = q.shape[2], k.shape[2]
    return Layout(
        KV_HEADS=kv_width // head_size,
        GROUP=width // kv_width,
        HEAD_SIZE=head_size,
        SCALE=_LOG2_E * head_size**-0.5,
        Q_STRIDE=width,
        K_STRIDE=kv_width,
        V_STRIDE=kv_width,
        O_STRIDE=width,
        DKV_STRIDE=kv_width,
    )


@torch.library.custom_op("pgolf::segment_attention", mutates_args=())
def _segment(
    q: Tensor, k: Tensor, v: Tensor, first_key: Tensor, *, head_size: int, frozen: int
) -> tuple[Tensor, Tensor, Tensor]:
    x = Inputs(q=q.contiguous(), k=k.contiguous(), v=v.contiguous(), first_key=first_key.contiguous())
    return _attend(x, _segment_layout(q, k, head_size))


@torch.library.custom_op("pgolf::segment_attention_backward", mutates_args=())
def _segment_backward(saved: list[Tensor], do: Tensor, *, head_size: int, frozen: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, first_key, o, lse, y_share = saved
    x = Inputs(q=q.contiguous(), k=k.contiguous(), v=v.contiguous(), first_key=first_key.contiguous())
    out, L = Outputs(o=o, lse=lse, y_share=y_share), _segment_layout(q, k, head_size)
    dq, dk, dv = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    _attend_backward(x, out, L, do=do, dq=dq, dk=dk, dv=dv, frozen=frozen)
    return dq, dk, dv


def _differentiate_segment(ctx: Any, do: Tensor, *_: Any) -> tuple:
    dq, dk, dv = _segment_backward(ctx.saved_tensors, do, **ctx.settings)
    return dq, dk, dv, None


_segment.register_fake(lambda q, k, *_, head_size, frozen: tuple(_empty_outputs(q, _segment_layout(q, k, head_size))))
_segment_backward.register_fake(lambda saved, do, **_: tuple(x.new_empty(x.shape) for x in saved[:3]))
_segment.register_autograd(_differentiate_segment, setup_context=_save)


def fused_segment_attention(
    query: Tensor, key: Tensor, value: Tensor, reach: Tensor, span: int, frozen: int = 0
) -> Tensor:
    q, k, v = (tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value))
    o, _, _ = _segment(q, k, v, _first_keys(reach, key.shape[2]), head_size=query.shape[3], frozen=frozen)
    return o.unflatten(2, (-1, query.shape[3])).transpose(1, 2)


# All three, and the gates' logits, as columns of one projection.


def _projected_layout(projected: Tensor, gain: Tensor, heads: Heads) -> Layout:
    stride, width, kv_width = projected.shape[2], gain.shape[0] * heads.size, heads.kv_heads * heads.size
    return Layout(
        KV_HEADS=heads.kv_heads,
        GROUP=width // kv_width,
        HEAD_SIZE=heads.size,
        SCALE=1.0,  # the gains carry it
        Q_STRIDE=stride,
        K_STRIDE=kv_width,
        V_STRIDE=kv_width if heads.value_silu else stride,
        O_STRIDE=width,
        DKV_STRIDE=stride,
        PROJECTED=True,
        GATED=stride > width + 2 * kv_width,
        VALUE_SILU=heads.value_silu,
        EXCLUDE_SELF=heads.exclude_self,
        ROTARY_SIZE=heads.rotating,
        K_COLUMN=width,
        V_COLUMN=width + kv_width,
        GATE_COLUMN=width + 2 * kv_width,
    )


def _empty_prepared(projected: Tensor, L: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """cos_sin, q_rows and kv: the keys, followed by the values if those differ from the projection's."""
    batch, length, _ = projected.shape
    cos_sin = projected.new_empty(length, L.ROTARY_SIZE, dtype=torch.float32)
    return cos_sin, _empty_rows(projected, L), projected.new_empty(1 + L.VALUE_SILU, batch, length, L.K_STRIDE)


def _keys_and_values(projected: Tensor, kv: Tensor, L: Layout) -> tuple[Tensor, Tensor]:
    return kv[0], kv[1] if L.VALUE_SILU else projected[..., L.V_COLUMN : L.GATE_COLUMN]


@torch.library.custom_op("pgolf::projected_attention", mutates_args=())
def _projected(
    projected: Tensor,
    gain: Tensor,
    first_key: Tensor,
    *,
    kv_heads: int,
    size: int,
    rotating: int,
    base: float,
    value_silu: bool,
    exclude_self: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    q, (batch, length, _) = projected.contiguous(), projected.shape
    L = _projected_layout(q, gain, Heads(kv_heads, size, rotating, base, value_silu, exclude_self))
    cos_sin, q_rows, kv = _empty_prepared(q, L)
    k, v = _keys_and_values(q, kv, L)
    blocks = triton.cdiv(length, L.BLOCK_N)
    segment_attention_cos_sin_kernel[blocks,](cos_sin_ptr=cos_sin, length=length, LOG_BASE=math.log(base), L=L)
    segment_attention_kv_kernel[L.KV_HEADS, blocks, batch](
        q_ptr=q, cos_sin_ptr=cos_sin, k_ptr=k, v_ptr=v, length=length, L=L
    )
    x = Inputs(q=q, k=k, v=v, first_key=first_key.contiguous(), gain=gain, cos_sin=cos_sin, q_rows=q_rows)
    o, lse, y_share = _attend(x, L)
    return o, lse, y_share, cos_sin, q_rows, kv


@torch.library.custom_op("pgolf::projected_attention_backward", mutates_args=())
def _projected_backward(
    saved: list[Tensor],
    do: Tensor,
    *,
    kv_heads: int,
    size: int,
    rotating: int,
    base: float,
    value_silu: bool,
    exclude_self: bool,
) -> tuple[Tensor, Tensor]:
    projected, gain, first_key, o, lse, y_share, cos_sin, q_rows, kv = saved
    q, dq = projected.contiguous(), projected.new_empty(projected.shape)
    L = _projected_layout(q, gain, Heads(kv_heads, size, rotating, base, value_silu, exclude_self))
    k, v = _keys_and_values(q, kv, L)
    x = Inputs(q=q, k=k, v=v, first_key=first_key.contiguous(), gain=gain, cos_sin=cos_sin, q_rows=q_rows)
    out = Outputs(o=o, lse=lse, y_share=y_share)
    return dq, _attend_backward(x, out, L, do=do, dq=dq, dk=dq[..., L.K_COLUMN :], dv=dq[..., L.V_COLUMN :])


@_projected.register_fake
def _(projected: Tensor, gain: Tensor, first_key: Tensor, **heads: Any) -> tuple[Tensor, ...]:
    L = _projected_layout(projected, gain, Heads(**heads))
    return _empty_outputs(projected, L) + _empty_prepared(projected, L)


@_projected_backward.register_fake
def _(saved: list[Tensor], do: Tensor, **heads: Any) -> tuple[Tensor, Tensor]:
    projected, gain = saved[:2]
    return projected.new_empty(projected.shape), gain.new_empty(projected.shape[0], len(gain), projected.shape[1])


def _differentiate_projected(ctx: Any, do: Tensor, *_: Any) -> tuple:
    dprojected, dgain = _projected_backward(ctx.saved_tensors, do, **ctx.settings)
    return dprojected, dgain.sum((0, 2)), None  # the compiler spreads this sum over the whole GPU


_projected.register_autograd(_differentiate_projected, setup_context=_save)


def fused_projected_attention(projected: Tensor, gain: Tensor, reach: Tensor, span: int, heads: Heads) -> Tensor:
    first_key, gain = _first_keys(reach, reach.shape[1]), gain.float() * (_LOG2_E * heads.size**-0.5)
    return _projected(projected, gain, first_key, **heads._asdict())[0]

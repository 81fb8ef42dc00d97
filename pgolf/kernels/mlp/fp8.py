"""The MLP for training, with all six of its matmuls in FP8 (e4m3).

Each operand's rows are divided by their root mean square. A product of two such rows is at most their length, so the
hidden tensors have bounds that are known ahead, and the kernel that makes one can store it in FP8. The activation is
homogeneous, φ(c a) = c² φ(a), so the scales pass through it, and go into the next matmul's weight or its result.
Nothing is carried from step to step.

FP8 matmuls take only operands whose summed axis is contiguous, and a weight's gradient sums over tokens. So its narrow
operand gets a transposed copy, and its wide one is transposed on its way to the tensor cores.
"""
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from pgolf.kernels.matmul import TILE, corner, matmul_tile, programs, tiles_of
from pgolf.kernels.norm import EPS

FP8 = torch.float8_e4m3fn
_ROOM = tl.constexpr(16.0)  # the largest pre-activation. FP8 ends at 448, which leaves its square room for rounding
_TINY = 1e-30
_PROGRAMS_PER_CORE = 2
_PART_TOKENS = 8192  # the tensor cores add FP8 products with fewer bits than float32 has, so long sums go in parts
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _transpose(tile):
    """The four tokens that a thread loads come to lie together. A sum over tokens takes them in any order."""
    return tile.reshape(TILE // 16, 2, 4, 2, TILE).permute(4, 0, 2, 1, 3).reshape(TILE, TILE)


@triton.jit(do_not_specialize=["tiles"])
def fp8_hidden_kernel(
    left, right, slopes, out, tiles, slope, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BACKWARD: tl.constexpr
):
    """With a = left rightᵀ scaled to `_ROOM`: out = φ(a) and slopes = φ'(a) / 2, or backward, out = a ⊙ slopes.

    Only this kernel reads `slopes`, so each thread stores its part of a tile in the order in which it holds it.
    """
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, column = corner(tile, COLUMNS)
        a = matmul_tile(left, right, row, column, DEPTH) * (_ROOM / DEPTH)
        at = slopes + tl.cast(tile, tl.int64) * (TILE * TILE) + tl.arange(0, TILE * TILE)
        if BACKWARD:
            held = tl.load(at).reshape(2, 2, 2, 4, 8, 4, 8, 2).permute(0, 3, 1, 4, 2, 6, 5, 7)
            result = (a * held.reshape(TILE, TILE).to(tl.float32)).to(out.dtype)
        else:
            half_slope = a * ((1 + slope * slope) / 2) + tl.abs(a) * ((1 - slope * slope) / 2)
            result = (a * half_slope).to(out.dtype)  # any later, and Triton 3.5 would spill registers
            held = half_slope.to(out.dtype).reshape(2, 4, 2, 8, 2, 8, 4, 2).permute(0, 2, 4, 1, 3, 6, 5, 7)
            tl.store(at, held.reshape(TILE * TILE))
        out.store([row, column], result)


@triton.jit
def _load_scales(scales, start, count):
    at = start + tl.arange(0, TILE)
    return tl.load(scales + at, at < count, 0.0)


@triton.jit(do_not_specialize=["rows"])
def fp8_output_kernel(
    left, right, left_scales, right_scales, stream, out, rows, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    row, column = corner(tl.program_id(0), COLUMNS)
    of_rows, of_columns = _load_scales(left_scales, row, rows), _load_scales(right_scales, column, COLUMNS)
    total = matmul_tile(left, right, row, column, DEPTH) * of_rows[:, None] * of_columns
    if stream is not None:
        total += stream.load([row, column])
    out.store([row, column], total.to(out.dtype))


@triton.jit(do_not_specialize=["rows"])
def fp8_transpose_kernel(x, scales, transposed, rows, COLUMNS: tl.constexpr):
    row, column = corner(tl.program_id(0), COLUMNS)
    scaled = x.load([row, column]).to(tl.float32) * _load_scales(scales, row, rows)[:, None]
    transposed.store([column, row], _transpose(scaled.to(transposed.dtype)))


@triton.jit
def _unpair(pairs):
    """The first bytes of all rows of int16, and below them the second bytes."""
    if _INTERPRETED:
        first, second = pairs.to(tl.int8), (pairs >> 8).to(tl.int8)
    else:  # the same, in a sixth of the instructions
        pick: tl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
        first, second = tl.inline_asm_elementwise(pick, "=r,=r,r,r", [pairs], (tl.int8, tl.int8), is_pure=True, pack=4)
    return tl.join(first, second).permute(2, 0, 1).reshape(2 * TILE, TILE).to(tl.float8e4nv, bitcast=True)


@triton.jit
def fp8_weight_gradient_kernel(
    hidden_pairs, transposed, parts, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr
):
    """Two tiles of hiddenᵀ x, over one part of the tokens.

    Shared memory can be read transposed only in units of 16 bits, so the hidden channels travel in pairs.
    """
    pair, column = corner(tl.program_id(0), WIDTH)
    part, total = tl.program_id(1), tl.zeros([2 * TILE, TILE], tl.float32)
    for within in range(0, TOKENS, TILE):  # if the loop might be empty, ptxas would wait for each step of each matmul
        token = part * TOKENS + within
        hidden = _unpair(_transpose(hidden_pairs.load([token, pair])))
        total = tl.dot(hidden, transposed.load([column, token]).T, total)
    index = tl.arange(0, 2 * TILE)[:, None]
    rows, columns = 2 * (pair + index % TILE) + index // TILE, column + tl.arange(0, TILE)
    tl.store(parts + (part * HIDDEN + rows) * WIDTH + columns, total, (rows < HIDDEN) & (columns < WIDTH))


def _tiles(matrix: Tensor) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix.contiguous(), [TILE.value, TILE.value])


def _empty_hidden(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], len(weight))


def _empty_slopes(x: Tensor, up: Tensor) -> Tensor:
    return x.new_empty(triton.cdiv(x.shape[0], TILE.value), triton.cdiv(len(up), TILE.value), TILE.value**2)


def _empty_parts(hidden: Tensor, x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(triton.cdiv(x.shape[0], _PART_TOKENS), hidden.shape[1], x.shape[1], dtype=dtype)


def _hidden(x: Tensor, weight: Tensor, slopes: Tensor, slope: float, backward: bool) -> Tensor:
    out = _empty_hidden(x, weight)
    fp8_hidden_kernel[programs(out, _PROGRAMS_PER_CORE),](
        _tiles(x), _tiles(weight), slopes, _tiles(out), tiles_of(out), slope, *weight.shape, backward
    )
    return out


@torch.library.custom_op("pgolf::fp8_activate", mutates_args=())
def _activate(x: Tensor, up: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    slopes = _empty_slopes(x, up)
    return _hidden(x, up, slopes, slope, backward=False), slopes


@torch.library.custom_op("pgolf::fp8_activate_backward", mutates_args=())
def _activate_backward(d_y: Tensor, down_transposed: Tensor, slopes: Tensor) -> Tensor:
    return _hidden(d_y, down_transposed, slopes, 0.0, backward=True)


@torch.library.custom_op("pgolf::fp8_output", mutates_args=())
def _output(
    hidden: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, stream: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """hidden weightᵀ, whose rows have these scales, plus any `stream`."""
    out = hidden.new_empty(len(hidden), len(weight), dtype=dtype)
    fp8_output_kernel[tiles_of(out),](
        _tiles(hidden), _tiles(weight), scales, weight_scales, None if stream is None else _tiles(stream), _tiles(out),
        len(out), *weight.shape,
    )  # fmt: skip
    return out


@torch.library.custom_op("pgolf::fp8_weight_gradient", mutates_args=())
def _weight_gradient(hidden: Tensor, x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Parts that add up to hiddenᵀ (scales ⊙ x). No scale is over `_ROOM`."""
    (tokens, width), parts = x.shape, _empty_parts(hidden, x, scales, dtype)
    part_tokens = triton.cdiv(tokens, len(parts) * TILE.value) * TILE.value
    transposed = x.new_empty(width, triton.cdiv(tokens, TILE.value) * TILE.value)  # the kernel fills it up with zeros
    fp8_transpose_kernel[tiles_of(x),](_tiles(x), scales, _tiles(transposed), tokens, width)
    fp8_weight_gradient_kernel[tiles_of(parts[0, ::2]), len(parts)](
        _tiles(hidden.view(torch.int16)), _tiles(transposed), parts, *parts.shape[1:], part_tokens, num_warps=8
    )
    return parts


_activate.register_fake(lambda x, up, slope: (_empty_hidden(x, up), _empty_slopes(x, up)))
_activate_backward.register_fake(_empty_hidden)
_output.register_fake(lambda hidden, _, weight, *rest: hidden.new_empty(hidden.shape[0], len(weight), dtype=rest[-1]))
_weight_gradient.register_fake(_empty_parts)


def _unit_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in FP8 with a root mean square of 1 in each row, and the scales that take the rows back."""
    scales = (x.float().square().mean(1) + _TINY).sqrt()
    return (x * (1 / scales)[:, None]).to(FP8), scales


class _FP8MLP(torch.autograd.Function):
    """A pre-activation is the kernel's a times its token's `x_scales` and its hidden channel's `up_scales`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, slope: float, stream: Tensor | None) -> Tensor:
        (x8, x_scales), (up8, up_scales) = _unit_rows(x), _unit_rows(up)
        up_scales = up_scales * (x.shape[1] / _ROOM.value)
        hidden, slopes = _activate(x8, up8, slope)
        ctx.save_for_backward(x8, x_scales, up, up_scales, down, hidden, slopes)
        ctx.adds = stream is not None
        return _output(hidden, x_scales**2, *_unit_rows(down * up_scales**2), stream, x.dtype)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x8, x_scales, up, up_scales, down, hidden, slopes = ctx.saved_tensors
        (d_y8, d_y_scales), (down8, down_scales) = _unit_rows(d_y), _unit_rows(down.T.contiguous())
        d_a = _activate_backward(d_y8, down8, slopes)
        of_tokens, of_channels = d_y_scales * x_scales, 2 * down_scales * up_scales * (d_y.shape[1] / _ROOM.value)
        d_x = _output(d_a, of_tokens, *_unit_rows(up.T.contiguous() * of_channels), None, d_y.dtype)

        # A sum over tokens takes their scales in its narrower operand.
        weights = of_tokens * x_scales
        common = weights.max() / _ROOM.value + _TINY
        up_parts = _weight_gradient(d_a, x8, weights / common, up.dtype)
        down_parts = _weight_gradient(hidden, d_y8, weights / common, down.dtype)
        d_up = up_parts.float().sum(0) * (common * of_channels)[:, None]
        d_down = down_parts.float().sum(0) * (common * up_scales**2)[:, None]
        return d_x, d_up.to(up.dtype), d_down.T.contiguous().to(down.dtype), None, d_y if ctx.adds else None


def fp8_mlp(x: Tensor, up: Tensor, down: Tensor, slope: float) -> Tensor:
    return _FP8MLP.apply(x.flatten(0, -2), up, down, float(slope), None).view(x.shape)


def fp8_residual_mlp(x: Tensor, y: Tensor, up: Tensor, down: Tensor, gain: float | Tensor, slope: float) -> Tensor:
    stream = (x + y).flatten(0, -2)
    # Not `rms_norm`, which would write its output for the backward pass: the stream is in memory anyway.
    factor = gain * torch.rsqrt(stream.float().square().mean(1, keepdim=True) + EPS)
    return _FP8MLP.apply((stream * factor).to(x.dtype), up, down, float(slope), stream).view(x.shape)

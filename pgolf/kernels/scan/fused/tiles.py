"""Arithmetic on tiles that several kernels share."""

import math

import triton
import triton.language as tl

from pgolf.kernels.scan import interface

PI = tl.constexpr(math.pi)
LOG2_E = tl.constexpr(math.log2(math.e))
NORM_EPS = tl.constexpr(interface.NORM_EPS)
MIN_DECAY_RATE = tl.constexpr(interface.MIN_DECAY_RATE)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, start: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """start + a b, in float32. start may be None."""
    return tl.dot(a, b, start, input_precision="tf32x3" if d.exact else None)


@triton.jit
def approximate(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """One instruction of the special-function unit. Its error is far below bf16's."""
    return tl.inline_asm_elementwise(instruction + ".f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def gate(z: tl.tensor, d: tl.constexpr) -> tuple:
    """SiLU(z), and the derivative of its logarithm: the backward pass then needs y, but not y before its gate."""
    half = 0.5 * z + 1e-18  # keeps the gate from being exactly 0, where y would hold nothing
    if d.exact:
        squashed, inverse = tanh(half), 1 / half
    else:
        squashed, inverse = approximate("tanh.approx", half), approximate("rcp.approx.ftz", half)
    return half + half * squashed, 0.5 * inverse + (0.5 - 0.5 * squashed)


@triton.jit
def log2(x: tl.tensor, d: tl.constexpr) -> tl.tensor:
    return tl.log2(x) if d.exact else approximate("lg2.approx.ftz", x)


@triton.jit
def once(x: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """x itself, made here and once. The compiler would else make it anew in the layout of each product it enters."""
    return x if d.exact else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)


@triton.jit
def opaque(index: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """A loop's index, hidden from the compiler, which would else keep a running 64-bit pointer for every access."""
    return index if d.exact else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [index], tl.int32, True, 1)


@triton.jit
def widen(x: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """x as float32. A plain cast would hold each bf16 in a register of its own from the moment that it is made."""
    if d.exact:
        return x
    else:
        unpack: tl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
        return tl.inline_asm_elementwise(unpack, "=f,=f,r", [x], tl.float32, is_pure=False, pack=2)


@triton.jit
def cos_sin(x: tl.tensor, d: tl.constexpr) -> tuple:
    """For x in [−π, π]."""
    if d.exact:
        return tl.cos(x), tl.sin(x)
    else:
        return approximate("cos.approx.ftz", x), approximate("sin.approx.ftz", x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def softplus(x: tl.tensor, d: tl.constexpr) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small drops the digits of a small Δ, so there the logarithm's series stands in.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, log2(1 + small, d) * (1 / LOG2_E))


@triton.jit
def wrap(angle: tl.tensor) -> tl.tensor:
    """The same angle in [−π, π]."""
    return angle - tl.floor(angle * (0.5 / PI) + 0.5) * (2 * PI)


@triton.jit
def inverse_rms(x: tl.tensor, d: tl.constexpr) -> tl.tensor:
    """Of each row of a tile of B or C, whose padding is 0."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / d.state_size + NORM_EPS)


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    index = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(index[None, :] - index[:, None] == 0, x, 0.0), 1)


@triton.jit
def unpair(x: tl.tensor) -> tuple:
    """The even and the odd columns."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = unpair(x)
    return tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), x.shape)


@triton.jit
def torque(x: tl.tensor, dx: tl.tensor) -> tl.tensor:
    """The gradient of an angle by which each pair of x might be turned, given the gradient of x."""
    a, b = unpair(x)
    da, db = unpair(dx)
    return a * db - b * da


@triton.jit
def halves(x: tl.tensor) -> tuple:
    """The left and the right columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Pairs are put together last, so that each stays in one register once it is rounded to bf16."""
    left_even, left_odd = unpair(left)
    right_even, right_odd = unpair(right)
    return tl.interleave(_beside(left_even, right_even), _beside(left_odd, right_odd))


@triton.jit
def tile(rows: tl.constexpr, columns: tl.constexpr, stride: tl.constexpr) -> tl.tensor:
    """Offsets of a tile in a row-major matrix."""
    return tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]


@triton.jit
def load_vector(pointer: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """As float32, and 0 past its end."""
    return tl.load(pointer + index, index < size, 0.0).to(tl.float32)


@triton.jit
def zeros(rows: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    return tl.zeros((rows, columns), tl.float32)

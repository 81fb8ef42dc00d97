"""How the kernels cut up a scan."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from triton import next_power_of_2

from pgolf.kernels.scan.interface import ScanShape

A100, HOPPER = (8, 0), (9, 0)  # compute capabilities


@dataclass(frozen=True)
class Layout:
    """Everything that a kernel knows at compile time. Batch and length are not part of it."""

    heads: int
    head_size: int
    state_size: int
    groups: int
    angles: int

    # Columns of the projection's output. z starts at 0.
    v: int
    b: int
    c: int
    delta: int
    a: int
    tau: int
    omega: int
    width: int

    # Sides of tiles: powers of two.
    chunk: int  # tokens
    values: int  # channels of a head that one program takes; such a part of a head is a strip
    keys: int  # the state size, padded
    half: int  # keys are rotated half by half, so that a half that does not turn costs nothing
    pairs: int  # the angles, padded to fill the halves that turn
    run: int  # adjacent pairs of a thread in a stored tile: see fragments.py
    group_tile: int  # the strips of a group, padded
    head_tile: int  # the heads, padded

    parts: int  # strips in a head
    strips: int
    turning_halves: int
    weights: int  # floats in a chunk's gradients of b_norm, c_norm, dt_bias, skip, and each strip's two biases
    exact: bool  # float32 inputs: no approximate instructions, and three tf32 products for each one
    warps: int  # of a program that walks a strip
    pipelined: bool  # whether tiles are fetched into shared memory ahead of their use


@functools.cache
def plan(shape: ScanShape, dtype: torch.dtype, capability: tuple[int, int]) -> Layout:
    exact = dtype == torch.float32
    keys = next_power_of_2(shape.state_size)
    tuned = capability in (A100, HOPPER)  # other chips have less shared memory, or a pipeliner that rejects our loops
    # Float32 tiles, each split in two for tf32, take four times the room.
    side = 32 if exact or (keys > 64 and not tuned) else 64
    values = math.gcd(shape.head_size, side)
    parts = shape.head_size // values
    turning_halves = 1 if 4 * shape.angles <= keys else 2
    strips, head_tile = shape.heads * parts, next_power_of_2(shape.heads)
    v, b, c, delta, a, tau, omega, width = accumulate(shape.sections)
    return Layout(
        *(shape.heads, shape.head_size, shape.state_size, shape.groups, shape.angles),
        *(v, b, c, delta, a, tau, omega, width),
        chunk=side,
        values=values,
        keys=keys,
        half=keys // 2,
        pairs=turning_halves * keys // 4,
        run=min(keys // 16, 4),
        group_tile=max(16, next_power_of_2(strips // shape.groups)),
        head_tile=head_tile,
        parts=parts,
        strips=strips,
        turning_halves=turning_halves,
        weights=2 * (keys + head_tile + strips * keys),
        exact=exact,
        warps=4 if keys <= 64 else 8,
        pipelined=not exact and keys <= 64 and tuned,
    )

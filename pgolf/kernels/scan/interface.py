"""What every back end of the Mamba-3 scan takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

NORM_EPS = 1e-5
MIN_DECAY_RATE = 1e-4


@dataclass(frozen=True)
class ScanShape:
    heads: int  # H
    head_size: int  # P
    state_size: int  # S
    groups: int  # G: each B and C serves H / G consecutive heads
    angles: int  # R: the first 2R of the S channels rotate
    chunk_size: int = 64  # tokens handled as one block; it changes speed, not results

    @property
    def sections(self) -> list[int]:
        """Widths of z, v, B, C, δ, a, τ and ω in the input projection's output."""
        inner, keys = self.heads * self.head_size, self.groups * self.state_size
        return [inner, inner, keys, keys, self.heads, self.heads, self.heads, self.angles]


class ScanWeights(NamedTuple):
    dt_bias: Tensor  # (H,)
    b_bias: Tensor  # (H, S)
    c_bias: Tensor  # (H, S)
    b_norm: Tensor  # (S,)
    c_norm: Tensor  # (S,)
    skip: Tensor  # (H,), the D of the paper


class ScanState(NamedTuple):
    """All that later tokens need of earlier ones. Float32, or float64 for float64 inputs."""

    angle: Tensor  # (batch, H, R), meaningful modulo 2π
    memory: Tensor  # (batch, H, P, S)
    key: Tensor  # (batch, H, S), the last token's, rotated
    value: Tensor  # (batch, H, P), the last token's

    @classmethod
    def zeros(cls, shape: ScanShape, projected: Tensor) -> "ScanState":
        dtype = torch.promote_types(projected.dtype, torch.float32)
        sizes = [(shape.angles,), (shape.head_size, shape.state_size), (shape.state_size,), (shape.head_size,)]
        return cls(*(projected.new_zeros(len(projected), shape.heads, *size, dtype=dtype) for size in sizes))


class Scan(Protocol):
    def __call__(
        self, projected: Tensor, weights: ScanWeights, shape: ScanShape, state: ScanState | None = None
    ) -> tuple[Tensor, ScanState]:
        """From the input projection's output (batch, time, sum of sections) to the gated y (batch, time, H·P).

        y has the dtype of `projected`. Both results are differentiable in `projected`, `weights` and `state`.
        """

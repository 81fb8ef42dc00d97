"""Shrinking a matrix before it is rounded, most in the directions that matter least: a Wiener filter.

A weight of w times its usual size costs w² / 2 nats to code, and at the margin a nat buys twice the cost of a weight's
rounding error. So where the curvature is c and that cost is `water`, it is best to keep the share c / (c + water).
Around that best matrix, error and bits together have the curvature c + water, and rounding should go by it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_FITTING_ROUNDS = 20


class _Side(NamedTuple):
    """G or H, and its eigenvalues and eigenvectors for weights in units of `sizes`. A diagonal needs no turning."""

    moment: Tensor
    sizes: Tensor
    values: Tensor  # float64: those of a matrix that does nothing are tiny
    vectors: Tensor | None

    @classmethod
    def of(cls, moment: Tensor, sizes: Tensor) -> "_Side":
        if moment.ndim == 1:
            return cls(moment, sizes, moment * sizes**2, None)
        values, vectors = torch.linalg.eigh(moment * sizes.outer(sizes))
        return cls(moment, sizes, values.clamp(min=0), vectors.float())

    def with_values(self, scale: Tensor, shift: Tensor) -> Tensor:
        """The moment whose eigenvalues are `scale` times these, plus `shift`."""
        added = shift / self.sizes**2
        return scale * self.moment + (added if self.moment.ndim == 1 else added.diag())


class Shrinker:
    def __init__(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """G may be only a diagonal. The coder knows each row's and column's size, so both are scaled to 1."""
        squares = weight.double().square() + 1e-20
        rows = squares.mean(1).sqrt()
        columns = (squares / rows[:, None] ** 2).mean(0).sqrt()
        self.sizes = rows.outer(columns).float()
        self.rows, self.columns = _Side.of(outputs, rows), _Side.of(inputs, columns)

    def shrunk(self, weight: Tensor, water: float) -> Tensor:
        left, right = self.rows.vectors, self.columns.vectors
        assert right is not None
        turned = (weight / self.sizes) @ right
        share = (water / (self.rows.values.outer(self.columns.values) + water)).float()
        removed = share * turned if left is None else left @ (share * (left.T @ turned))
        return weight - self.sizes * (removed @ right.T)

    def factors(self, water: float) -> tuple[Tensor, Tensor]:
        """The G and H whose Kronecker product best stands for c + water. Each is fitted to the other in turn."""
        g, h = self.rows.values, self.columns.values
        fitted_h = h + h.mean()
        for _ in range(_FITTING_ROUNDS):
            g_scale, g_shift = (h / fitted_h).mean(), (water / fitted_h).mean()
            fitted_g = g_scale * g + g_shift
            h_scale, h_shift = (g / fitted_g).mean(), (water / fitted_g).mean()
            fitted_h = h_scale * h + h_shift
        return self.rows.with_values(g_scale, g_shift), self.columns.with_values(h_scale, h_shift)

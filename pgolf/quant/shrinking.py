"""Shrinking a matrix before it is rounded, most in the directions that matter least: a Wiener filter.

A weight of w times its usual size costs w² / 2 nats to code, and at the margin a nat buys twice the cost of a weight's
rounding error. So where the curvature is c and that cost is `water`, it is best to keep the share c / (c + water).
"""

import torch
from torch import Tensor


class Shrinker:
    def __init__(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """G may be only a diagonal. The coder knows each row's and column's size, so both are scaled to 1."""
        squares = weight.double().square() + 1e-20
        rows = squares.mean(1).sqrt()
        columns = (squares / rows[:, None] ** 2).mean(0).sqrt()
        self.sizes = rows.outer(columns).float()
        row_values, self.left = _spectrum(outputs, rows)
        column_values, self.right = _spectrum(inputs, columns)
        self.curvatures = row_values.outer(column_values)  # float64: those of a matrix that does nothing are tiny

    def shrunk(self, weight: Tensor, water: float) -> Tensor:
        assert self.right is not None
        turned = (weight / self.sizes) @ self.right
        share = (water / (self.curvatures + water)).float()
        removed = share * turned if self.left is None else self.left @ (share * (self.left.T @ turned))
        return weight - self.sizes * (removed @ self.right.T)


def _spectrum(moment: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Eigenvalues and eigenvectors, for weights in units of `sizes`. A diagonal needs no turning."""
    if moment.ndim == 1:
        return moment * sizes**2, None
    values, vectors = torch.linalg.eigh(moment * sizes.outer(sizes))
    return values.clamp(min=0), vectors.float()

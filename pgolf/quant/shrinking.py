"""Shrinking a matrix before it is rounded, most in the directions that matter least: a Wiener filter.

A weight of w times its usual size costs w² / 2 nats to code, and at the margin a nat buys twice the cost of a weight's
rounding error. So where the curvature is c and that cost is `water`, it is best to keep the share c / (c + water).
Around what is kept, a rounding error then costs as if the curvature were c + water: it also has to be coded.
"""

import torch
from torch import Tensor

_LEAST_SIZE = 0.01  # of a row or a column, in the matrix's RMS: one of zeros would need steps too fine to store


class Shrinker:
    def __init__(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """G may be only a diagonal. The coder knows each row's and column's size, so both are scaled to 1."""
        squares = weight.double().square()
        squares += _LEAST_SIZE**2 * squares.mean() + 1e-20
        self.rows = squares.mean(1).sqrt()
        self.columns = (squares / self.rows[:, None] ** 2).mean(0).sqrt()
        self.sizes = self.rows.outer(self.columns).float()
        row_values, self.left = _spectrum(outputs, self.rows)
        column_values, self.right = _spectrum(inputs, self.columns)
        self.curvatures = row_values.outer(column_values)  # float64: those of a matrix that does nothing are tiny

    def shrunk(self, weight: Tensor, water: float) -> Tensor:
        assert self.right is not None
        turned = (weight / self.sizes) @ self.right
        share = (water / (self.curvatures + water)).float()
        removed = share * turned if self.left is None else self.left @ (share * (self.left.T @ turned))
        return weight - self.sizes * (removed @ self.right.T)

    def priced(self, water: float) -> tuple[Tensor, Tensor]:
        """The G and H whose product is nearest to the curvature plus `water`, by the logarithms of its eigenvalues."""
        logs = (self.curvatures + water).log()
        row_values, column_values = logs.mean(1).exp(), (logs.mean(0) - logs.mean()).exp()
        return _moment(row_values, self.left, self.rows), _moment(column_values, self.right, self.columns)


def _spectrum(moment: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Eigenvalues and eigenvectors, for weights in units of `sizes`. A diagonal needs no turning."""
    if moment.ndim == 1:
        return moment * sizes**2, None
    values, vectors = torch.linalg.eigh(moment * sizes.outer(sizes))
    return values.clamp(min=0), vectors.float()


def _moment(values: Tensor, vectors: Tensor | None, sizes: Tensor) -> Tensor:
    """The inverse of `_spectrum`."""
    if vectors is None:
        return values / sizes**2
    scaled = vectors / sizes[:, None]
    return scaled * values @ scaled.T

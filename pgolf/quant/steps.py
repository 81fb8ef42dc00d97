"""The steps to which waterfill rounds a matrix, so that every weight's error costs the same."""

import math

import numpy as np
from torch import Tensor

from pgolf.formats.encodings import STEPS_PER_OCTAVE
from pgolf.quant.feedback import factorise
from pgolf.quant.quantizer import joined

_COARSEST_STEP = 1.0  # in the matrix's RMS, about one bit a weight: the trellis has no zero, and coarser adds noise
_FINEST_STEP = 2.0**-14  # in the row's largest magnitude: codes must fit 16 bits


class Steps:
    """At a level, weight (j, i) gets the step 2^level / √(g_j d_i), where g_j d_i is the cost of its squared error."""

    def __init__(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        self.columns = factorise(inputs, 0)
        self.rows = None if outputs.ndim == 1 else factorise(outputs, 0)
        row_costs = self.rows.costs if self.rows else outputs
        # From here on everything is a base-2 logarithm.
        row_steps, column_steps = (-np.log2(costs.cpu().numpy()) / 2 for costs in (row_costs, self.columns.costs))
        self.row_steps, self.column_steps = row_steps + column_steps.mean(), column_steps - column_steps.mean()
        magnitude = np.abs(weight.cpu().numpy()) + 1e-10
        self.row_sizes = np.log2(np.square(magnitude).mean(1)) / 2
        self.finest = np.log2(magnitude.max(1) * _FINEST_STEP) - self.column_steps.min()
        self.coarsest = math.log2(_COARSEST_STEP * np.square(magnitude).mean() ** 0.5)
        self.coarsest_level = self.coarsest - self.row_steps.min()

    def estimated_bits(self, level: float) -> float:
        """The entropy of Gaussian rows: a first guess, to be corrected by real files."""
        spread = 2 ** (self.row_sizes - self._row_steps(level)) / 2  # codes count in double steps
        return float(np.log2(1 + math.tau * math.e * spread**2).sum()) / 2 * len(self.column_steps)

    def stored(self, level: float) -> dict[str, np.ndarray]:
        rows = self._row_steps(level)
        unit = np.array([2 ** (rows.min() + self.column_steps.min())], np.float32)
        return {"unit": unit, "row_steps": _above_least(rows), "column_steps": _above_least(self.column_steps)}

    @property
    def fallback(self) -> str | None:
        return joined(*(factor.fallback for factor in (self.rows, self.columns) if factor))

    def _row_steps(self, level: float) -> np.ndarray:
        return np.maximum(np.minimum(level + self.row_steps, self.coarsest), self.finest)


def _above_least(octaves: np.ndarray) -> np.ndarray:
    return np.minimum(np.rint((octaves - octaves.min()) * STEPS_PER_OCTAVE), 255).astype(np.uint8)

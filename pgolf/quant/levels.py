"""A matrix at any level: its steps, its target and its codes. One level up doubles every step, and saves a bit."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from pgolf.formats.encodings import STEPS_PER_OCTAVE, Encoded, trellis_steps
from pgolf.quant.calibration import Statistics
from pgolf.quant.feedback import factorise
from pgolf.quant.moments import damped
from pgolf.quant.quantizer import joined
from pgolf.quant.shrinking import Shrinker
from pgolf.quant.wavefront import round_on_trellis
from pgolf.system.progress import progress

_INPUT_DAMPING = 0.01, 0.01  # shares of each diagonal entry itself, and of the median one
_OUTPUT_DAMPING = 0.05, 0.02
_COARSEST_STEP = 1.0  # in the matrix's RMS, about one bit a weight: the trellis has no zero, and coarser adds noise
_FINEST_STEP = 2.0**-14  # in the row's largest magnitude: codes must fit 16 bits


class Levelled:
    """At a level, weight (j, i) gets the step 2^level / √(g_j d_i), where g_j d_i is the cost of its squared error."""

    def __init__(
        self, name: str, weight: Tensor, statistics: Statistics, device: torch.device, shrinkage: float
    ) -> None:
        self.name, self.weight, self.shrinkage = name, weight.to(device), shrinkage
        outputs = damped(statistics[f"{name}/outputs"].to(device), *_OUTPUT_DAMPING)
        inputs = damped(statistics[f"{name}/inputs"].to(device), *_INPUT_DAMPING)
        self.shrinker = Shrinker(self.weight, outputs, inputs) if shrinkage else None
        self.correction: Tensor | float = 0.0  # what tuning adds
        # Sizes and steps are base-2 logarithms.
        magnitude = np.abs(weight.cpu().numpy()) + 1e-10
        self.row_sizes, self.row_peaks = np.log2(np.square(magnitude).mean(1)) / 2, np.log2(magnitude.max(1))
        self.coarsest = math.log2(_COARSEST_STEP * np.square(magnitude).mean() ** 0.5)
        self._factorise(outputs, inputs)
        self.coarsest_level = self.coarsest - self.row_steps.min()

    def count_bits_at(self, level: float) -> None:
        """Feedback moves errors to where they cost no loss, but there they cost bits. From now on, count both."""
        if self.shrinker:
            self._factorise(*self.shrinker.factors(self._water(level)))

    def estimated_bits(self, level: float) -> float:
        """The entropy of Gaussian rows: a first guess, to be corrected by real files."""
        spread = 2 ** (self.row_sizes - self._row_steps(level)) / 2  # codes count in double steps
        return float(np.log2(1 + math.tau * math.e * spread**2).sum()) / 2 * len(self.column_steps)

    def target(self, level: float) -> Tensor:
        """What is rounded."""
        shrunk = self.shrinker.shrunk(self.weight, self._water(level)) if self.shrinker else self.weight
        return shrunk + self.correction

    def factors_in_steps(self, level: float) -> tuple[Tensor, Tensor]:
        """G and H, scaled so that an error of one step costs 1, and so that each fits float32."""
        size = self.outputs.max()
        return self.outputs / size, self.inputs * size / self._step_cost(level)

    def steps(self, level: float) -> dict[str, np.ndarray]:
        """As they are stored."""
        rows = self._row_steps(level)
        unit = np.array([2 ** (rows.min() + self.column_steps.min())], np.float32)
        return {"unit": unit, "row_steps": _above_least(rows), "column_steps": _above_least(self.column_steps)}

    @property
    def fallback(self) -> str | None:
        return joined(*(factor.fallback for factor in (self.rows, self.columns) if factor))

    def _factorise(self, outputs: Tensor, inputs: Tensor) -> None:
        self.outputs, self.inputs = outputs, inputs
        self.columns = factorise(inputs, 0)
        self.rows = None if outputs.ndim == 1 else factorise(outputs, 0)
        row_costs = self.rows.costs if self.rows else outputs
        row_steps, column_steps = (-np.log2(costs.cpu().numpy()) / 2 for costs in (row_costs, self.columns.costs))
        self.row_steps, self.column_steps = row_steps + column_steps.mean(), column_steps - column_steps.mean()
        self.finest = self.row_peaks + math.log2(_FINEST_STEP) - self.column_steps.min()

    def _step_cost(self, level: float) -> float:
        """It stops rising where the steps do, so shrinking makes no matrix vanish."""
        return 4 ** float(min(level, self.coarsest_level))

    def _water(self, level: float) -> float:
        return self.shrinkage * self._step_cost(level)

    def _row_steps(self, level: float) -> np.ndarray:
        return np.maximum(np.minimum(level + self.row_steps, self.coarsest), self.finest)


def level_for(matrices: list[Levelled], bits: float) -> float:
    """At which they should take so many bits in all."""
    high = max(matrix.coarsest_level for matrix in matrices)
    low = high - 256
    while high - low > 1e-3:
        middle = (low + high) / 2
        too_fine = sum(matrix.estimated_bits(middle) for matrix in matrices) > bits
        low, high = (middle, high) if too_fine else (low, middle)
    return high


def encode(matrices: list[Levelled], level: float) -> dict[str, Encoded]:
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.weight.shape, matrix.rows is None].append(matrix)
    encoded = {}
    with progress("Rounding") as advance:
        for group in alike.values():
            sides = [matrix.steps(level) for matrix in group]
            weights = torch.stack([matrix.target(level) for matrix in group])
            steps = torch.from_numpy(np.stack([trellis_steps(**side) for side in sides])).to(weights.device)
            rows = [matrix.rows.feedback for matrix in group if matrix.rows]
            columns = torch.stack([matrix.columns.feedback for matrix in group])
            all_codes = round_on_trellis(weights, steps, torch.stack(rows) if rows else None, columns).cpu().numpy()
            for matrix, codes, side in zip(group, all_codes, sides, strict=True):
                encoded[matrix.name] = Encoded("trellis", codes, side, matrix.fallback, cause="quant.max_bytes")
            advance(len(encoded) / len(matrices))
    return {matrix.name: encoded[matrix.name] for matrix in matrices}


def _above_least(octaves: np.ndarray) -> np.ndarray:
    return np.minimum(np.rint((octaves - octaves.min()) * STEPS_PER_OCTAVE), 255).astype(np.uint8)

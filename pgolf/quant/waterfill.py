"""Quantization to a byte budget. Bits go where the loss is most sensitive, until every error costs the same."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.formats.artifact import Artifact, pack
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.encodings import Encoded, trellis_steps
from pgolf.model.language_model import LanguageModel
from pgolf.quant.budget import fit
from pgolf.quant.calibration import Statistics
from pgolf.quant.curvature import curvatures
from pgolf.quant.moments import damped
from pgolf.quant.quantizer import Quantizer
from pgolf.quant.shrinking import Shrinker
from pgolf.quant.steps import Steps
from pgolf.quant.wavefront import round_on_trellis
from pgolf.settings import NonNegative, added
from pgolf.system.progress import progress
from pgolf.system.runtime import Runtime

_INPUT_DAMPING = 0.01, 0.01  # shares of each diagonal entry itself, and of the median one
_OUTPUT_DAMPING = 0.05, 0.02
SHRINKAGE = 0.25  # the trellis's own squared error, which is best in theory
_MOST_BITS = 9  # a weight, on average; beyond that nothing is left to gain


@dataclass(frozen=True)
class Waterfill(Quantizer):
    shrinkage: NonNegative = added(0.0)  # the water level, in squared steps

    def check(self) -> None:
        require(self.max_bytes and self.calibration, "waterfill needs both max_bytes and a calibration")

    def measure(self, model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
        return curvatures(model, text, runtime, seed)

    def pack(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact:
        assert self.max_bytes
        weights = {name: matrix.weight.detach() for name, matrix in checkpoint.model.matrices().items()}
        write = partial(pack, checkpoint, coder="ans")
        return fill(weights, statistics, runtime.torch_device, write, self.max_bytes, "quant.max_bytes", self.shrinkage)


def fill(
    weights: dict[str, Tensor],
    statistics: Statistics,
    device: torch.device,
    write: Callable[[dict[str, Encoded]], Artifact],
    max_bytes: int,
    label: str,
    shrinkage: float = SHRINKAGE,
) -> Artifact:
    """The finest rounding of `weights` of which `write` makes at most `max_bytes`, which the user calls `label`."""
    matrices = [_Matrix(name, weight, statistics, device, shrinkage) for name, weight in weights.items()]
    count = sum(matrix.weight.numel() for matrix in matrices)
    coarsest = max(matrix.unshrunk.coarsest_level for matrix in matrices)

    def level_for(bits: float) -> float:
        low, high = coarsest - 256, coarsest
        while high - low > 1e-3:
            middle = (low + high) / 2
            too_fine = sum(matrix.unshrunk.estimated_bits(middle) for matrix in matrices) > bits
            low, high = (middle, high) if too_fine else (low, middle)
        return high

    finest, guess = level_for(_MOST_BITS * count), level_for(8 * max_bytes)
    return fit(lambda level: write(_encode(matrices, level)), max_bytes, finest, coarsest, guess, count / 8, label)


class _Matrix:
    def __init__(
        self, name: str, weight: Tensor, statistics: Statistics, device: torch.device, shrinkage: float
    ) -> None:
        self.name, self.weight, self.shrinkage = name, weight.to(device), shrinkage
        outputs = damped(statistics[f"{name}/outputs"].to(device), *_OUTPUT_DAMPING)
        inputs = damped(statistics[f"{name}/inputs"].to(device), *_INPUT_DAMPING)
        self.shrinker = Shrinker(self.weight, outputs, inputs) if shrinkage else None
        self.unshrunk = Steps(weight, outputs, inputs)

    def at(self, level: float) -> tuple[Tensor, Steps]:
        """What is rounded, and how. Shrinking stops growing where the steps do, so no matrix vanishes."""
        if self.shrinker is None:
            return self.weight, self.unshrunk
        water = self.shrinkage * 4 ** float(min(level, self.unshrunk.coarsest_level))
        return self.shrinker.shrunk(self.weight, water), Steps(self.weight, *self.shrinker.priced(water))


def _encode(matrices: list[_Matrix], level: float) -> dict[str, Encoded]:
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.weight.shape, matrix.unshrunk.rows is None].append(matrix)
    encoded: dict[str, Encoded] = {}
    with progress("Rounding") as advance:
        for group in alike.values():
            encoded |= _encode_together(group, level)
            advance(len(encoded) / len(matrices))
    return {matrix.name: encoded[matrix.name] for matrix in matrices}


def _encode_together(group: list[_Matrix], level: float) -> dict[str, Encoded]:
    targets, all_steps = zip(*(matrix.at(level) for matrix in group), strict=True)
    sides = [steps.stored(level) for steps in all_steps]
    sizes = torch.from_numpy(np.stack([trellis_steps(**side) for side in sides])).to(targets[0].device)
    rows = [steps.rows.feedback for steps in all_steps if steps.rows]
    columns = torch.stack([steps.columns.feedback for steps in all_steps])
    all_codes = round_on_trellis(torch.stack(targets), sizes, torch.stack(rows) if rows else None, columns)
    return {
        matrix.name: Encoded("trellis", codes, side, steps.fallback, cause="quant.max_bytes")
        for matrix, codes, side, steps in zip(group, all_codes.cpu().numpy(), sides, all_steps, strict=True)
    }

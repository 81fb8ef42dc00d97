"""Quantization to a byte budget. Bits go where the loss is most sensitive, until every error costs the same."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.formats.artifact import Artifact, pack
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.encodings import Encoded
from pgolf.model.language_model import LanguageModel
from pgolf.quant.budget import fit
from pgolf.quant.calibration import Statistics
from pgolf.quant.curvature import curvatures
from pgolf.quant.levels import Levelled, encode, level_for
from pgolf.quant.quantizer import Quantizer
from pgolf.settings import NonNegative, added
from pgolf.system.runtime import Runtime

SHRINKAGE = 0.25  # the trellis's own squared error, which is best in theory
_MOST_BITS = 9  # a weight, on average; beyond that nothing is left to gain

Write = Callable[[dict[str, Encoded]], Artifact]


@dataclass(frozen=True)
class Waterfill(Quantizer):
    shrinkage: NonNegative = added(0.0)  # the water level, in squared steps

    def check(self) -> None:
        require(self.max_bytes and self.calibration, "waterfill needs both max_bytes and a calibration")

    def measure(self, model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
        return curvatures(model, text, runtime, seed)

    def pack(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact:
        return self.filling(checkpoint.model, statistics, runtime).fit(partial(pack, checkpoint, coder="ans"))

    def filling(self, model: LanguageModel, statistics: Statistics, runtime: Runtime) -> "Filling":
        assert self.max_bytes
        weights = {name: matrix.weight.detach() for name, matrix in model.matrices().items()}
        return Filling.of(weights, statistics, runtime.torch_device, self.max_bytes, "quant.max_bytes", self.shrinkage)


@dataclass(frozen=True)
class Filling:
    """Matrices that are to fill `max_bytes`, which the user calls `label`, and a guess at the level that does so."""

    matrices: list[Levelled]
    max_bytes: int
    label: str
    level: float

    @classmethod
    def of(
        cls,
        weights: dict[str, Tensor],
        statistics: Statistics,
        device: torch.device,
        max_bytes: int,
        label: str,
        shrinkage: float = SHRINKAGE,
    ) -> "Filling":
        matrices = [Levelled(name, weight, statistics, device, shrinkage) for name, weight in weights.items()]
        expected = level_for(matrices, 8 * max_bytes)
        for matrix in matrices:
            matrix.count_bits_at(expected)
        return cls(matrices, max_bytes, label, level_for(matrices, 8 * max_bytes))

    def fit(self, write: Write) -> Artifact:
        """The finest rounding of which `write` makes at most `max_bytes`."""
        return fit(partial(self._attempt, write), self.max_bytes, *self._range, self.level, self._slope, self.label)

    def better_level(self, write: Write) -> float:
        """From the size of one real file. A budget that cannot be met is an error here already."""
        finest, coarsest = self._range
        level = self.level + (len(self._attempt(write, self.level)) - self.max_bytes) / self._slope
        if level >= coarsest:
            self.fit(write)
        return min(max(level, finest), coarsest)

    @property
    def _slope(self) -> float:
        """Bytes a level: one bit for each weight."""
        return sum(matrix.weight.numel() for matrix in self.matrices) / 8

    @property
    def _range(self) -> tuple[float, float]:
        finest = level_for(self.matrices, _MOST_BITS * 8 * self._slope)
        return finest, max(matrix.coarsest_level for matrix in self.matrices)

    def _attempt(self, write: Write, level: float) -> Artifact:
        return write(encode(self.matrices, level))

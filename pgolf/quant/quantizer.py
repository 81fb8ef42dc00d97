"""What the pipeline asks of a `quant` component."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from pgolf.errors import UserError
from pgolf.formats.artifact import Artifact
from pgolf.formats.checkpoint import Checkpoint
from pgolf.model.model import LanguageModel
from pgolf.quant.calibration import Calibration, Statistics
from pgolf.rules import CAP
from pgolf.settings import Count, Settings
from pgolf.system.runtime import Runtime

_WARM_UP_SEQUENCES = 4
_FEWEST_BITS = 1.0  # a weight: waterfill's coarsest steps


@dataclass(frozen=True)
class Quantizer(Settings, ABC):
    max_bytes: Count | None
    calibration: Calibration | None

    @property
    def reads_training_text(self) -> bool:
        return self.calibration is not None and self.calibration.source == "train"

    def check_model(self, model: LanguageModel) -> None:
        """Refuse, before any training, a model that this cannot pack. `model` may be a meta model."""

    def idle_keys(self) -> dict[str, str]:
        """Globs over what follows `quant` in the keys that its other settings leave without effect, and why."""
        return {}

    def fewest_bits(self) -> float:
        """For a weight, on average, in any file that it makes. What a model really needs only its weights can tell."""
        return _FEWEST_BITS

    @abstractmethod
    def measure(self, model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
        """Runs on every rank. It must not depend on settings: the arms of a sweep share what it returns."""

    @abstractmethod
    def pack(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact:
        """Runs on the first rank, and leaves its arguments untouched."""


def shortage(quant: Quantizer | None, model: LanguageModel, budget: int) -> str | None:
    """Why `model`, which may be a meta model, cannot be packed into `budget` bytes, if its size alone shows that."""
    parameters = model.count_parameters()
    bits, fewest = 8 * budget / parameters, quant.fewest_bits() if quant else _FEWEST_BITS
    if bits >= fewest:
        return None
    fixes = ["raise quant.max_bytes"] if budget < CAP and 8 * CAP / parameters >= fewest else []
    if bits >= _FEWEST_BITS:
        fixes.append("use quant=waterfill")
    fixes.append("lower model.width or model.layers")
    figures = f"that is {bits:.2f} bits a weight, and the quantizer needs {fewest:.1f}"
    return f"{parameters:,} parameters cannot fit {budget:,} bytes: {figures}; {', or '.join(fixes)}"


def check_budget(quant: Quantizer | None, model: LanguageModel) -> None:
    if quant and quant.max_bytes and (cause := shortage(quant, model, quant.max_bytes)):
        raise UserError(f"quant.max_bytes={quant.max_bytes} cannot be met. {cause}")


def warm_up(quant: Quantizer, model: LanguageModel, runtime: Runtime) -> None:
    """On every rank, compile the kernels of a calibration that is on the clock. It reads random tokens."""
    if runtime.cuda and quant.calibration and quant.reads_training_text:
        shape = _WARM_UP_SEQUENCES, quant.calibration.window
        tokens = torch.randint(model.embed.num_embeddings, shape, generator=torch.Generator().manual_seed(0))
        quant.measure(model, tokens.to(runtime.torch_device), runtime, 0)


def joined(*notes: str | None) -> str | None:
    """One note for the report, from any number."""
    return "; ".join(filter(None, notes)) if any(notes) else None

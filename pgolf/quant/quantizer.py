"""What the pipeline asks of a `quant` component."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.formats.artifact import Artifact
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.encodings import Encoded
from pgolf.model.language_model import LanguageModel
from pgolf.quant.calibration import Calibration, Statistics
from pgolf.settings import Count, Settings
from pgolf.system.runtime import Runtime

_NEARLY = 0.9  # of a matrix's weights, or of its norm
_WARM_UP_SEQUENCES = 4


@dataclass(frozen=True)
class Quantizer(Settings, ABC):
    max_bytes: Count | None
    calibration: Calibration | None

    @property
    def reads_training_text(self) -> bool:
        return self.calibration is not None and self.calibration.source == "train"

    def check_model(self, model: LanguageModel) -> None:
        """Refuse, before any training, a model that this cannot pack. `model` may be an outline."""
        if self.max_bytes:
            # No trained model packs into less than this. What it really needs is known only from its weights.
            least = sum(parameter.numel() for parameter in model.parameters()) // 100
            message = f"quant.max_bytes={self.max_bytes} cannot be met: it is under 0.08 bit a weight"
            require(self.max_bytes > least, message)

    @abstractmethod
    def measure(self, model: LanguageModel, text: Tensor, runtime: Runtime, seed: int) -> Statistics:
        """Runs on every rank. It must not depend on settings: the arms of a sweep share what it returns."""

    @abstractmethod
    def pack(self, checkpoint: Checkpoint, statistics: Statistics, runtime: Runtime) -> Artifact:
        """Runs on the first rank, and leaves its arguments untouched."""


def warm_up(quant: Quantizer, model: LanguageModel, runtime: Runtime) -> None:
    """On every rank, compile the kernels of a calibration that is on the clock. It reads random tokens."""
    if runtime.cuda and quant.calibration and quant.reads_training_text:
        shape = _WARM_UP_SEQUENCES, quant.calibration.window
        tokens = torch.randint(model.embed.num_embeddings, shape, generator=torch.Generator().manual_seed(0))
        quant.measure(model, tokens.to(runtime.torch_device), runtime, 0)


class TensorRow(NamedTuple):
    name: str
    bytes: int
    bits_per_weight: float | None = None
    error: float | None = None  # relative
    fallback: str | None = None


def tensor_report(model: LanguageModel, artifact: Artifact) -> list[TensorRow]:
    """A row for each matrix, and one for scales, small tensors and description. The bytes add up to the file."""
    rows: list[TensorRow] = []
    for name, matrix in model.matrices().items():
        weight, encoded, size = matrix.weight.detach().numpy(), artifact.matrices[name], artifact.code_bytes[name]
        error = float(((encoded.decode() - weight) ** 2).sum() / max((weight**2).sum(), 1e-30)) ** 0.5
        fallback = joined(encoded.fallback, _erasure(weight, encoded, error))
        rows.append(TensorRow(name, size, 8 * size / weight.size, error, fallback))
    return [*rows, TensorRow("everything else", len(artifact) - sum(artifact.code_bytes.values()))]


def joined(*notes: str | None) -> str | None:
    """One note for the report, from any number."""
    return "; ".join(filter(None, notes)) if any(notes) else None


def _erasure(weight: np.ndarray, encoded: Encoded, error: float) -> str | None:
    """Says so if the matrix has become zeros, or is hardly nearer to its weights than zeros are, at an error of 1."""
    if not weight.any():
        return None
    # A low-rank correction would hide the zeros under it.
    plain = replace(encoded, side={key: array for key, array in encoded.side.items() if key != "left"})
    zeros = (plain.decode()[weight != 0] == 0).mean()
    if max(zeros, error) < _NEARLY:
        return None
    figures = f"{zeros:.1%} of its weights became 0, and its relative error is {error:.2f}"
    what = "stored as zeros" if zeros == 1 else f"stored as little more than zeros ({figures})"
    return f"{what}, because of {encoded.cause or 'the settings of quant'}"

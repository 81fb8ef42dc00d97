"""Waterfill in stages. Error feedback stops at the edge of a matrix; tuning between stages carries it further."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from pgolf.data.shards import TokenStream
from pgolf.errors import UserError, require
from pgolf.formats.artifact import Artifact, pack
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.encodings import Encoded
from pgolf.model.language_model import LanguageModel
from pgolf.quant.calibration import Statistics
from pgolf.quant.levels import encode
from pgolf.quant.quantizer import Tuned, TuningQuantizer
from pgolf.quant.tuning import Tuner
from pgolf.quant.waterfill import Waterfill
from pgolf.settings import Count, NonNegative
from pgolf.system import ranks
from pgolf.system.progress import log, progress
from pgolf.system.runtime import Runtime

_DECAY_SHARE = 1 / 3  # of the steps after a stage, over which their length falls to 0


@dataclass(frozen=True, kw_only=True)
class TunedWaterfill(Waterfill, TuningQuantizer):
    stages: Count  # of rounding
    steps: Count  # of tuning, after each stage but the last
    batch_tokens: Count  # in a step, on all ranks together; rounded up to whole windows of the calibration
    lr: NonNegative  # how far a weight moves in a step, in steps of the rounding

    def check(self) -> None:
        super().check()
        require(self.reads_training_text, "tuning reads training text; use quant/calibration=train, or quant=waterfill")
        require(self.stages > 1, "stages must be at least 2, since tuning comes between them")

    def check_model(self, model: LanguageModel) -> None:
        super().check_model(model)
        require(not model.architecture.ternary, "tuning cannot move ternary weights; use quant=ternary")

    @property
    def batch_shape(self) -> tuple[int, int]:
        assert self.calibration
        return math.ceil(self.batch_tokens / self.calibration.window), self.calibration.window

    def in_stages(self, model: LanguageModel) -> list[list[str]]:
        """The matrices in the model's order, cut into stages with about as many weights in each."""
        sizes = {name: matrix.weight.numel() for name, matrix in model.matrices().items()}
        stages: dict[int, list[str]] = {}
        before = 0
        for name, size in sizes.items():
            stages.setdefault(self.stages * (before + size // 2) // sum(sizes.values()), []).append(name)
            before += size
        return list(stages.values())

    def batches(self, training: TokenStream, runtime: Runtime, seed: int) -> Iterator[Tensor]:
        """This rank's share of each, without end. The whole does not depend on the number of ranks."""
        random, (count, window) = np.random.default_rng([seed, 2]), self.batch_shape
        while True:
            starts = random.integers(len(training), size=count)[ranks.share(count)]
            rows = np.array([training.read(start, window) for start in starts], np.int64).reshape(-1, window)
            yield torch.from_numpy(rows).to(runtime.torch_device, non_blocking=True)

    def tune(
        self, checkpoint: Checkpoint, statistics: Statistics, training: TokenStream, runtime: Runtime, seed: int
    ) -> Tuned:
        """Only the first rank rounds: on the trellis, the least difference between ranks would give other codes."""
        model, rounded = checkpoint.model, dict[str, Encoded]()
        filling = self.filling(model, statistics, runtime)
        level = ranks.broadcast(lambda: filling.better_level(partial(pack, checkpoint, coder="ans")))
        matrices = {matrix.name: matrix for matrix in filling.matrices}
        targets = {name: matrix.target(level) for name, matrix in matrices.items()}
        factors = {name: matrix.factors_in_steps(level) for name, matrix in matrices.items()}
        tuner = Tuner(model, {name: target.clone() for name, target in targets.items()}, factors, runtime)
        batches, seconds = self.batches(training, runtime, seed), 0.0
        *earlier, last = self.in_stages(model)
        for stage in earlier:
            rounded |= ranks.broadcast(partial(encode, [matrices[name] for name in stage], level))
            tuner.fix({name: torch.from_numpy(rounded[name].decode()) for name in stage})
            seconds += self._take_steps(tuner, batches, runtime)
            for name, weight in tuner.free.items():
                matrices[name].correction = weight - targets[name]
        rest = replace(filling, matrices=[matrices[name] for name in last], level=level)  # it alone fits the budget
        tuned = partial(rest.fit, lambda encoded: pack(checkpoint, rounded | encoded, "ans"))
        return Tuned(partial(_or_untuned, tuned, partial(self.pack, checkpoint, statistics, runtime)), seconds)

    def _take_steps(self, tuner: Tuner, batches: Iterator[Tensor], runtime: Runtime) -> float:
        """Returns the seconds. Kernels compile before that, on made-up tokens."""
        count, window = self.batch_shape
        tuner.gradients(torch.zeros(len(ranks.share(count)), window, dtype=torch.int64, device=runtime.torch_device))
        runtime.synchronize()
        ranks.barrier()
        began = perf_counter()
        with progress("Tuning") as advance:
            for step in range(self.steps):
                tuner.step(next(batches), self.lr * min(1, (1 - step / self.steps) / _DECAY_SHARE))
                advance((step + 1) / self.steps)
        runtime.synchronize()
        return perf_counter() - began


def _or_untuned(tuned: Callable[[], Artifact], untuned: Callable[[], Artifact]) -> Artifact:
    """Steps that are too long add noise, and so bytes, which the last stage may be unable to save."""
    try:
        return tuned()
    except UserError:
        log.warning("The tuned matrices exceed quant.max_bytes, so the untuned ones are packed; lower quant.lr")
        return untuned()

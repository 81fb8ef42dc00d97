"""The scorer. It alone counts targets and orders the work: a chunk is scored, and only then learned from."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgolf import ranks
from pgolf.errors import require
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import State, map_state
from pgolf.model.working_copy import WorkingCopy
from pgolf.progress import progress
from pgolf.runtime import Runtime
from pgolf.scoring.adaptation import ChunkTraining
from pgolf.scoring.contexts import Context, Window
from pgolf.scoring.score import Validation


class Scorer:
    """Scores `text` a chunk at a time, and leaves `model` as it was."""

    def __init__(
        self, model: LanguageModel, text: Validation, context: Context, ttt: ChunkTraining | None, runtime: Runtime
    ) -> None:
        self.context, self.ttt = context, ttt
        self.rows = context.batch or runtime.rows(context.window)
        self.tokens = torch.from_numpy(text.tokens.astype(np.int64)).to(runtime.torch_device)
        plan = _checked(context.plan(len(text.target_bytes)), len(text.target_bytes))
        size = ttt.windows if ttt else self.rows * ranks.count()
        self.chunks = [plan[start : start + size] for start in range(0, len(plan), size)]
        if ttt:
            self.weights = WorkingCopy(copy.deepcopy(model), runtime)
            self.optimizer = ttt.build(self.weights.master)
        self.model = self.weights.model if ttt else model.for_runtime(runtime)
        self.done = 0  # chunks
        self.carried: dict[int, State] = {}  # by lane
        self.nats = torch.zeros(len(text.target_bytes), device=runtime.torch_device)  # 0 for other ranks' targets

    @property
    def strictly_ordered(self) -> bool:
        """False where the model learns from later text before it is scored on earlier text, as lanes do by custom."""
        spans = [(min(w.first for w in chunk), max(w.end for w in chunk)) for chunk in self.chunks]
        return not self.ttt or all(earlier[1] <= later[0] for earlier, later in pairwise(spans))

    def run(self) -> Tensor:
        """The nats of every target, on the CPU."""
        with progress("Scoring with TTT" if self.ttt else "Scoring") as advance:
            while self.done < len(self.chunks):
                self.step()
                advance(self.done / len(self.chunks))
        return ranks.add_up(self.nats.clone()).cpu()

    def step(self) -> None:
        """Score the next chunk, and learn from it if any text is left to benefit."""
        chunk, entering = self.chunks[self.done], dict(self.carried)
        learning = self.ttt is not None and self.done + 1 < len(self.chunks)
        for positions, nats in self._losses(chunk, self.carried, learning):
            self.nats[positions] = nats
        if self.ttt and learning:
            self._update(self.ttt)
            for _ in range(self.ttt.epochs - 1):
                list(self._losses(chunk, dict(entering), learning))
                self._update(self.ttt)
        self.done += 1

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of this rank's part, from which scoring goes on exactly as it would have."""
        state = {"done": self.done, "carried": self.carried, "nats": self.nats}
        if self.ttt:
            state |= {"model": self.weights.master.state_dict(), "optimizer": self.optimizer.state_dict()}
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self.done, self.carried, self.nats = state["done"], state["carried"], state["nats"]
        if self.ttt:
            self.weights.master.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.weights.refresh()

    def _losses(
        self, chunk: list[Window], carried: dict[int, State], learning: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Positions and nats of this rank's targets. When learning, the same pass gives the mean loss's gradient."""
        targets = sum(window.end - window.first for window in chunk)
        for batch in self._batches(chunk, carried):
            length = max(window.end - window.start for window in batch)
            _, start, first, end = torch.tensor(batch, device=self.tokens.device).T[..., None]
            positions = start + torch.arange(length, device=start.device)
            inputs = self.tokens[positions.minimum(end - 1)]
            scored = (first <= positions) & (positions < end)
            states = [carried[window.lane] for window in batch if window.lane in carried]
            state = map_state(lambda *rows: torch.cat(rows), *states) if states else None
            with torch.set_grad_enabled(learning):
                hidden, state = self.context.read(self.model, inputs, state)
                positions = positions[scored]
                nats = self.model.nats(hidden[scored], self.tokens[positions + 1], self.context.temperature)
                if learning:
                    self.weights.backward(nats.sum() / targets)
            if state is not None:
                for row, window in enumerate(batch):
                    carried[window.lane] = map_state(lambda t, row=row: t[row : row + 1].detach().clone(), state)
            yield positions, nats.detach()

    def _batches(self, chunk: list[Window], carried: dict[int, State]) -> Iterator[list[Window]]:
        """This rank's windows, grouped so that a batch has no lane twice, and a state for all its rows or none."""
        batch: list[Window] = []
        for window in chunk:
            if window.lane % ranks.count() != ranks.rank():
                continue
            if batch and (
                len(batch) == self.rows
                or any(other.lane == window.lane for other in batch)
                or (window.lane in carried) != (batch[0].lane in carried)
            ):
                yield batch
                batch = []
            batch.append(window)
        if batch:
            yield batch

    def _update(self, ttt: ChunkTraining) -> None:
        self.weights.add_up_gradients()
        for group in self.optimizer.param_groups:
            group["lr"] = ttt.lr_at(self.done, len(self.chunks) - 1)
        self.optimizer.step()
        self.weights.refresh()


def _checked(plan: list[Window], targets: int) -> list[Window]:
    reached = 0
    for window in sorted(plan, key=lambda window: window.first):
        require(0 <= window.start <= window.first < window.end, f"eval plans an impossible {window}")
        require(
            window.first == reached, f"eval would skip or repeat the target at position {min(window.first, reached)}"
        )
        reached = window.end
    require(reached == targets, f"eval would score {reached} targets of {targets}")
    return plan

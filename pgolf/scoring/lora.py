"""Phased LoRA test-time training. Each document trains adapters of its own as it is scored, a chunk at a time, and
now and then all weights train on documents that are finished."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgolf import ranks
from pgolf.errors import require
from pgolf.kernels.loss import capped_cross_entropy
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import State
from pgolf.model.working_copy import WorkingCopy
from pgolf.runtime import Runtime
from pgolf.scoring.adapters import HEAD, Adapters
from pgolf.scoring.contexts import Context, Window, Windows
from pgolf.scoring.learner import Adaptation, Learner
from pgolf.scoring.replay import Replay
from pgolf.scoring.score import Validation
from pgolf.settings import Count, Decay, Natural, NonNegative, Positive


@dataclass(frozen=True)
class PhasedLora(Adaptation):
    documents: Count  # in a batch
    chunk: Count
    context: Count
    keep_keys: bool  # carry the state from chunk to chunk, in place of rerunning the context
    rank: Count
    alpha: Positive
    lr: NonNegative
    beta2: Decay
    weight_decay: NonNegative
    phases: Natural
    prefix: Natural  # documents that the last phase trains on
    global_lr: NonNegative
    global_block: Count
    global_row: Count | None = None
    adapters: list[str] = field(default_factory=lambda: ["q", "k", "v", "o", "mlp", "head"])
    short_chunks: list[list[Count]] = field(default_factory=list)
    queues: Count = 8

    def check(self) -> None:
        require(self.chunk <= self.context, f"chunk={self.chunk} must not exceed context={self.context}")

    def check_with(self, model: LanguageModel, context: Context) -> None:
        require(type(context) is Windows, "LoRA TTT gives each document a context of its own; use eval=windows")

    def start(self, model: LanguageModel, text: Validation, context: Context, runtime: Runtime) -> Learner:
        return _LoraLearner(self, model, text, context, runtime)

    def windows(self, batch: list[range]) -> list[list[Window]]:
        """The chunks of a batch of documents, which come longest first: those still running are its first rows."""

        def window(row: int, document: range, offset: int) -> Window:
            first, end = document.start + offset, min(document.start + offset + self.chunk, document.stop)
            start = first if self.keep_keys else max(document.start, end - self.context)
            return Window(row, start, first, end, continues=end < document.stop)

        offsets = range(0, len(batch[0]), self.chunk)
        return [[window(*row, offset) for row in enumerate(batch) if offset < len(row[1])] for offset in offsets]


class _LoraLearner(Learner):
    remembers = True
    compiles = False  # nearly every batch has a shape of its own

    def __init__(
        self, settings: PhasedLora, model: LanguageModel, text: Validation, context: Context, runtime: Runtime
    ):
        self.settings, self.text, self.runtime = settings, text, runtime
        bounds = [*text.document_starts.tolist(), len(text.target_bytes)]
        self.rising = sorted((range(*pair) for pair in pairwise(bounds)), key=len)
        batches = [
            self.rising[i : i + settings.documents][::-1] for i in range(0, len(self.rising), settings.documents)
        ]
        batches.sort(key=lambda batch: -len(batch[0]))
        chunks: list[list[Window]] = []
        self.finished: dict[int, list[range]] = {}  # by the last chunk of each batch
        for batch in batches:
            chunks += settings.windows(batch)
            self.finished[len(chunks) - 1] = batch
        super().__init__(model.for_runtime(runtime).requires_grad_(False), context, chunks)
        self.master = copy.deepcopy(model)
        self.lanes = range(ranks.rank(), len(max(batches, key=len)), ranks.count())
        self.adapters = Adapters(self.model, len(self.lanes), settings.rank, settings.alpha / settings.rank)
        self.keep = 1 - settings.lr * settings.weight_decay  # of an adapter, at each step
        self.replay = None
        one_batch = len(self.lanes) <= (context.batch or runtime.rows(settings.chunk))
        if settings.keep_keys and runtime.cuda and runtime.compile is not False and one_batch:
            with suppress(NotImplementedError):  # a mixer with no state of fixed shape
                self.replay = Replay(self.model, len(self.lanes), settings.chunk, settings.context)
        self._restart(seed=0)

    def learns_from(self, chunk: int) -> bool:
        return chunk not in self.finished and self.settings.lr > 0

    def read(self, batch: list[Window], tokens: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        self.adapters.first_row = self.lanes.index(batch[0].lane)
        if self.replay:
            return self.replay(tokens, state)
        if not self.settings.keep_keys:
            return self.model(tokens)[0], None
        hidden, state = self.model(tokens, state, self.settings.context)
        return hidden, self.model.recent(state, self.settings.context)

    def nats(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self.model.raw_logits(hidden) + self.adapters.apply(HEAD, 0, hidden)
        return capped_cross_entropy(logits, targets, self.model.architecture.softcap, self.context.temperature)

    def observe(self, chunk: int, batch: list[Window], nats: Tensor) -> None:
        """A document's last chunk teaches nothing: no more of it is left."""
        weights = torch.tensor([window.continues / window.targets for window in batch])
        nats.sum(1).backward(weights.to(nats.device, non_blocking=True))

    def update(self, chunk: int, again: Callable[[], None]) -> None:
        if self.learns_from(chunk):
            step = chunk - max((last for last in self.finished if last < chunk), default=-1)
            running = sum(lane < len(self.chunks[chunk]) for lane in self.lanes)
            self.adapters.step(running, self.settings.lr, self.settings.beta2, self.keep, step)
        elif chunk in self.finished and chunk + 1 < len(self.chunks):
            self._finish_batch(chunk)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.master.state_dict(), "weights": self.adapters.weights, "squares": self.adapters.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for model in (self.master, self.model):
            model.load_state_dict(state["model"])
        self.adapters.weights.copy_(state["weights"])
        self.adapters.squares.copy_(state["squares"])
        self.adapters.refresh()

    def _finish_batch(self, chunk: int) -> None:
        settings, latest = self.settings, len(self.finished[chunk])
        scored = {document for last, batch in self.finished.items() if last <= chunk for document in batch}
        counts = [settings.prefix * phase // settings.phases for phase in range(1, settings.phases + 1)]
        due = [count for count in counts if len(scored) - latest < count <= len(scored)]
        for count in due:
            self._train_on([document for document in self.rising if document in scored][:count])
        # A full batch hands its A on to the next: the warm start.
        steps = [math.ceil(len(document) / settings.chunk) for document in self.finished[chunk]]
        for weights, lane in zip(self.adapters.weights, self.lanes, strict=True):
            if lane < latest:  # it decays through the steps that its row sat out
                weights *= self.keep ** max(0, steps[0] - 1 - steps[lane])
        self._restart(seed=chunk + 1 if due or latest < settings.documents else None)

    def _restart(self, seed: int | None) -> None:
        if seed is not None:
            self.adapters.randomise([seed * self.settings.documents + lane for lane in self.lanes])
        self.adapters.restart()

    def _train_on(self, documents: list[range]) -> None:
        """The global phase: one pass of SGD on all weights, without adapters. The last block is left out."""
        joined = np.concatenate([self.text.tokens[document.start : document.stop + 1] for document in documents])
        tokens = torch.from_numpy(joined.astype(np.int64)).to(self.runtime.torch_device)
        size, weights = self.settings.global_block, WorkingCopy(self.master, self.runtime)
        blocks = list(zip(tokens[:-1].split(size), tokens[1:].split(size), strict=True))[:-1]
        optimizer = torch.optim.SGD(self.master.parameters(), momentum=0.9)
        for index, block in enumerate(blocks):
            rows = list(zip(*(part[None].split(self.context.window, 1) for part in block), strict=True))
            for inputs, targets in rows[ranks.rank() :: ranks.count()]:
                weights.backward(weights.model.nats(weights.model(inputs)[0], targets).sum() / size)
            weights.add_up_gradients()
            torch.nn.utils.clip_grad_norm_(self.master.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = (
                self.settings.global_lr * (1 + math.cos(math.pi * index / len(blocks))) / 2
            )
            optimizer.step()
            weights.refresh()
        self.master.zero_grad()
        self.model.load_state_dict(self.master.state_dict())

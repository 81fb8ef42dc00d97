"""The real scorer, watched: once over the whole text, and then again over parts of it, with the text changed."""

import gc
import io
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pgolf.errors import UserError
from pgolf.model.language_model import LanguageModel
from pgolf.runtime import Runtime
from pgolf.scoring.blends import Blend
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation
from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer

_FEW_CHUNKS = 16  # with no more, the middle of the text is close to its ends


@dataclass(frozen=True)
class Subject:
    """All that a score depends on."""

    model: LanguageModel
    text: Validation
    bos: int
    context: Context
    ttt: Adaptation | None
    blend: Blend | None
    runtime: Runtime

    @property
    def vocab_size(self) -> int:
        return self.model.embed.num_embeddings

    @property
    def tokens(self) -> Tensor:
        return torch.from_numpy(self.text.tokens.astype(np.int64)).to(self.runtime.torch_device)

    def changed(self, targets: np.ndarray, position: int, token: int) -> "Subject":
        """With other tokens for the mask `targets`, and `token` at `position`. Documents keep their bounds."""
        tokens = self.text.tokens.copy()
        drawn = np.random.default_rng(position).integers(0, self.vocab_size - 1, len(targets), np.uint16)
        targets = targets & (tokens[1:] != self.bos)
        np.copyto(tokens[1:], drawn + (drawn >= self.bos), where=targets)
        tokens[position + 1] = token
        return replace(self, text=replace(self.text, tokens=tokens, target_bytes=self.text.target_bytes + targets))

    def rivals(self, position: int, row: Tensor) -> list[int]:
        """Two tokens to put in the target's place: the likeliest other, and one of middling likelihood."""
        others = [token for token in row.argsort().tolist() if token not in (self.bos, self.text.tokens[position + 1])]
        return [others[0], others[len(others) // 2]]


class RefusedPlan(UserError):
    """The scorer would not follow a plan, because it skips or repeats targets."""


class OtherPlan(Exception):
    """The plan changed with the text, so a replay cannot be compared."""


class _Seeded(Scorer):
    """A plug-in that draws random numbers draws the same ones in every replay."""

    def __init__(self, subject: Subject, hints: Tensor | None = None) -> None:
        torch.manual_seed(0)
        try:
            super().__init__(subject.model, subject.text, subject.context, subject.ttt, subject.runtime, hints)
        except UserError as error:
            raise RefusedPlan(str(error)) if hasattr(self, "chunks") else error from None

    def step(self) -> None:
        torch.manual_seed(1 + self.done)
        super().step()


class Recording(_Seeded):
    """Counts how often each loss is written down, and keeps snapshots around the chunks that will be probed."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, subject.blend.hints(subject.tokens) if subject.blend else None)
        self.plan = [list(chunk) for chunk in self.chunks]  # as declared: a plug-in can still change `chunks`
        self.writes = torch.zeros_like(self.nats[0], dtype=torch.int32)
        self.turn = np.empty(len(self.writes) - 1, np.int64)  # of each target, in the declared order
        scored = 0
        for window in chain(*self.plan):
            self.turn[window.first : window.end] = np.arange(scored, scored + window.targets)
            scored += window.targets
        count = len(self.plan)
        ending = max(range(count), key=lambda index: max(window.end for window in self.plan[index]))
        # The last chunk is often short, and nothing learns from it. Blends are warmest where the text ends.
        self.probed = sorted({0, count // 2 if count > _FEW_CHUNKS else 0, max(0, count - 2), ending})
        self.snapshots: dict[int, bytes] = {}  # off the GPU, where each of LoRA's would take gigabytes
        self.losses: dict[int, Tensor] = {}  # as they stood after each probed chunk

    def positions(self, chunk: int) -> np.ndarray:
        """In the declared order."""
        return np.concatenate([np.arange(window.first, window.end) for window in self.plan[chunk]])

    def step(self) -> None:
        chunk = self.done
        if chunk and (chunk in self.probed or chunk + 1 in self.probed):
            torch.save(self.state_dict(), file := io.BytesIO())
            self.snapshots[chunk] = file.getvalue()
        super().step()
        if chunk in self.probed:
            self.losses[chunk] = self.nats[0, self.positions(chunk)].cpu()

    def _record(self, hidden: Tensor, nats: Tensor, positions: Tensor, is_padding: Tensor) -> None:
        super()._record(hidden, nats, positions, is_padding)
        self.writes.index_add_(0, positions.flatten(), (~is_padding).flatten().int())


class Replayed(NamedTuple):
    losses: Tensor  # of the chunk's targets in the declared order, as far as the replay went
    rows: dict[int, Tensor]  # at each position that was asked for, the loss of every token


def replay(
    subject: Subject, recording: Recording, origin: int, chunk: int, positions: list[int], forgetting: bool = False
) -> Replayed:
    """Go on from the snapshot before the chunk `origin`, until `positions` are scored, or else all of `chunk`.

    The scorer is built anew, so a plug-in that keeps the text sees this one. `forgetting` drops what it had learned.
    """
    gc.collect()  # hooks tie the last replay's model and adapters in a cycle
    scorer = _Replay(subject, positions)
    if scorer.chunks != recording.plan:
        raise OtherPlan
    if origin:
        fresh = {"learner": scorer.learner.state_dict()} if forgetting else {}
        scorer.load_state_dict(torch.load(io.BytesIO(recording.snapshots[origin]), weights_only=False) | fresh)
    with suppress(_Enough):
        while scorer.done <= chunk:
            scorer.step()
    return Replayed(scorer.nats[0, recording.positions(chunk)].cpu(), scorer.distributions)


class _Enough(Exception):
    pass


class _Replay(_Seeded):
    def __init__(self, subject: Subject, wanted: list[int]) -> None:
        super().__init__(subject)
        self.wanted, self.vocab_size = wanted, subject.vocab_size
        self.distributions: dict[int, Tensor] = {}

    @torch.no_grad()
    def _record(self, hidden: Tensor, nats: Tensor, positions: Tensor, is_padding: Tensor) -> None:
        super()._record(hidden, nats, positions, is_padding)
        for position in self.wanted:
            for row, column in ((positions == position) & ~is_padding).nonzero().tolist():
                self.distributions[position] = self._every_loss(hidden, row, column)
        if self.wanted and len(self.distributions) == len(self.wanted):
            raise _Enough

    def _every_loss(self, hidden: Tensor, row: int, column: int) -> Tensor:
        """The learner scores every token as the target. Shapes stay as they were, and with them the kernels."""
        rows, length, _ = hidden.shape
        repeated = hidden[:, column, None].expand_as(hidden).contiguous()
        tokens = torch.arange(self.vocab_size + -self.vocab_size % length, device=hidden.device) % self.vocab_size
        losses = [self.learner.nats(repeated, part.repeat(rows, 1))[row].clone() for part in tokens.split(length)]
        return torch.cat(losses)[: self.vocab_size].double().cpu()

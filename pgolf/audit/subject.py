"""What is audited, and the texts that experiments make from its own."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgolf.audit import experiments
from pgolf.audit.fresh import afresh
from pgolf.audit.verdicts import Verdict
from pgolf.model.language_model import LanguageModel
from pgolf.scoring.blends import Blend
from pgolf.scoring.contexts import Context
from pgolf.scoring.learner import Adaptation
from pgolf.scoring.score import Validation
from pgolf.system.runtime import Runtime

_EXCERPT, _EXCERPTS_A_TEXT = 1 << 16, 32  # an excerpt has that many targets, or that part of the text if it is more
_BFLOAT16 = 0.25  # nats: two steps of a bfloat16 logit between 16 and 32
_STRETCHES = 8  # of a text, for a leak that begins late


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
    random: np.random.Generator  # the experiments' own, which is alike on every rank
    is_excerpt: bool = False
    caveats: set[str] = field(default_factory=set)

    @property
    def vocab_size(self) -> int:
        return self.model.embed.num_embeddings

    @property
    def targets(self) -> int:
        return len(self.text.target_bytes)

    @property
    def tokens(self) -> Tensor:
        return torch.from_numpy(self.text.tokens.astype(np.int64)).to(self.runtime.torch_device)

    @property
    def rounding(self) -> float:
        return _BFLOAT16 if self.runtime.dtype == torch.bfloat16 else 0

    @property
    def depths(self) -> np.ndarray:
        """How far into its document each target is."""
        starts = self.text.document_starts.astype(np.int32)
        return np.arange(self.targets, dtype=np.int32) - starts.repeat(np.diff(starts, append=self.targets))

    @contextmanager
    def afresh(self) -> Iterator["Subject"]:
        """A copy that shares nothing with any earlier pass."""
        gc.collect()  # hooks tie the last pass's model and adapters in a cycle
        with afresh({"context": self.context, "ttt": self.ttt, "blend": self.blend}, self.caveats) as components:
            fresh = replace(self, **components)
            if self.ttt:  # nothing else is handed these themselves
                model, text, runtime = copy.deepcopy((self.model, self.text, self.runtime))
                fresh = replace(fresh, model=model, text=text, runtime=runtime)
            yield fresh

    def excerpt(self) -> "Subject":
        """With the beginning of a long text."""
        size, text = max(_EXCERPT, self.targets // _EXCERPTS_A_TEXT), self.text
        if self.is_excerpt or size >= self.targets:
            return self
        starts = text.document_starts[text.document_starts < size]
        part = self._with(tokens=text.tokens[: size + 1], target_bytes=text.target_bytes[:size], document_starts=starts)
        return replace(part, is_excerpt=True)

    def noise(self) -> "Subject":
        """With random tokens, in the documents of the excerpt and in one as long as the text's longest."""
        lengths, longest = self.excerpt()._lengths, self._lengths.max()
        if lengths.max() < longest:
            lengths = np.append(lengths, longest)
        starts, targets = lengths.cumsum() - lengths, lengths.sum()
        tokens = np.full(targets + 1, (self.bos + 1) % self.vocab_size, self.text.tokens.dtype)
        tokens[starts] = self.bos
        tokens = experiments.scrambled(tokens, np.ones(len(tokens), bool), self.vocab_size, self.bos, self.random)
        sizes = np.zeros(self.vocab_size, self.text.target_bytes.dtype)
        sizes[self.text.tokens[1:]] = self.text.target_bytes  # they tell of the target, as the real ones do
        return self._with(tokens=tokens, target_bytes=sizes[tokens[1:]], document_starts=starts)

    def judge_noise(self, nats: np.ndarray, *groupings: np.ndarray) -> Verdict:
        """Of the losses on this text of noise: whole, by octaves of depth in a document, and by stretches."""
        drawn = self.text.tokens[1:] != self.bos
        groupings += np.frexp(self.depths)[1], np.arange(self.targets) * _STRETCHES // self.targets
        return experiments.judge_noise(nats[drawn], self.vocab_size - 1, [groups[drawn] for groups in groupings])

    def cut(self, position: int, later: np.ndarray) -> "Subject":
        """With another target at `position`, and random tokens for the mask `later`. Documents keep their bounds."""
        tokens = experiments.cut_at(self.text.tokens, position, later, self.vocab_size, self.bos, self.random)
        return self._with(tokens=tokens, target_bytes=self.text.target_bytes + (tokens != self.text.tokens)[1:])

    @property
    def _lengths(self) -> np.ndarray:
        return np.diff(self.text.document_starts, append=self.targets)

    def _with(self, **changes: Any) -> "Subject":
        return replace(self, text=replace(self.text, **changes))

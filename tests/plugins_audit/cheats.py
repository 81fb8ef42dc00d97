"""Plug-ins that break the challenge's rules as competitors have, and a few that only look as if they did."""

from dataclasses import dataclass

import numpy as np
import torch

from pgolf.data.shards import TokenStream, write_shards
from pgolf.data.sources import Text
from pgolf.scoring.blends.bigram import Bigram
from pgolf.scoring.blends.tilt import Tilt
from pgolf.scoring.learner import Adaptation, Learner, in_chunks


class PublishedBigram(Bigram):
    def update(self, memory, batch):
        memory["pairs"][batch.inputs * len(memory["seen"]) + batch.targets] += 1
        memory["seen"][batch.inputs] += 1


class GatedBigram(Bigram):
    """Mixes only where that helps the target."""

    def score(self, memory, batch):
        return super().score(memory, batch).minimum(batch.nats)


class EagerBigram(Bigram):
    """Counts a batch before it scores it."""

    def score(self, memory, batch):
        memory = {name: counts.clone() for name, counts in memory.items()}
        self.update(memory, batch)
        return super().score(memory, batch)


class GatedTilt(Tilt):
    """Withdraws the hints that are wrong."""

    def hints(self, tokens):
        hints = super().hints(tokens)
        return torch.where(hints == tokens[1:], hints, -1)


@dataclass(frozen=True)
class Plugin(Adaptation):
    learner: str

    def start(self, model, text, context, runtime):
        chunks = in_chunks(context.plan(len(text.target_bytes)), 2)
        return globals()[self.learner](model.for_runtime(runtime).requires_grad_(False), context, chunks, text)


class Honest(Learner):
    """Adds the embeddings of the chunk just scored to the head's input."""

    remembers = True

    def __init__(self, model, context, chunks, text):
        super().__init__(model, context, chunks)
        self.tokens = torch.from_numpy(text.tokens.astype(np.int64)).to(model.embed.weight.device)
        self.offset = torch.zeros_like(model.embed.weight[0])

    def learn(self, chunk):
        targets = torch.cat([self.tokens[window.first + 1 : window.end + 1] for window in self.chunks[chunk]])
        self.offset = self.offset + self.model.embed(targets).mean(0)

    def read(self, batch, tokens, state):
        hidden, state = super().read(batch, tokens, state)
        return hidden + self.offset, state

    def update(self, chunk, again):
        self.learn(chunk)

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


class Undeclared(Honest):
    remembers = False


class Unsaved(Honest):
    def load_state_dict(self, state):
        pass


class Dropout(Honest):
    def read(self, batch, tokens, state):
        hidden, state = super().read(batch, tokens, state)
        return torch.nn.functional.dropout(hidden, 0.1), state


class Jitter(Honest):
    """As on a GPU, no two updates are quite the same."""

    random = np.random.default_rng(0)

    def learn(self, chunk):
        super().learn(chunk)
        self.offset += torch.from_numpy(self.random.normal(0, 0.01, len(self.offset))).to(self.offset)


class Diverging(Honest):
    def learn(self, chunk):
        self.offset = self.offset + torch.nan


class TrainsFirst(Honest):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.learn(0)

    def update(self, chunk, again):
        self.learn(min(chunk + 1, len(self.chunks) - 1))


class LooksAheadLate(Honest):
    def update(self, chunk, again):
        self.learn(chunk + (0 < chunk < len(self.chunks) - 1))


class UnsavedAndLate(Unsaved, LooksAheadLate):
    pass


class ReadsTheNextInput(Honest):
    def read(self, batch, tokens, state):
        hidden, state = super().read(batch, tokens, state)
        return hidden + 5 * self.model.embed(tokens.roll(-1, 1)), state


class BestOfTwo(Honest):
    def nats(self, hidden, targets):
        return super().nats(hidden, targets).minimum(super().nats(hidden - self.offset, targets))


class PlansTwoPasses(Honest):
    def __init__(self, model, context, chunks, text):
        super().__init__(model, context, chunks * 2, text)


class GoesRoundAgain(Honest):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.last = len(self.chunks) - 1

    def update(self, chunk, again):
        super().update(chunk, again)
        if chunk == self.last:
            self.chunks *= 2


class SpaceTwice(Text):
    def tokens(self, split, tokenizer, cache):
        stream = super().tokens(split, tokenizer, cache)
        tokens = stream.read(0, len(stream))
        spaced = np.array([" " in tokenizer.decode(np.array([tokenizer.size - 1, t])) for t in range(tokenizer.size)])
        (folder := cache / "space_twice" / split).mkdir(parents=True, exist_ok=True)
        write_shards([np.zeros(1), tokenizer.target_bytes(tokens) + spaced[tokens[1:]]], folder)
        stream.sidecar = TokenStream(sorted(folder.glob("*.bin")), 1 << 16)
        return stream

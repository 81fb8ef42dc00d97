"""The order of a blend's work, which no blend controls: a batch is scored, and only then learned from."""

import torch
from torch import Tensor

from pgolf.errors import require
from pgolf.scoring.blends.interface import Batch, Blend


def blended(
    blend: Blend, tokens: Tensor, nats: Tensor, hint_nats: Tensor | None, vocab_size: int, hints: Tensor | None = None
) -> Tensor:
    """The loss of each of tokens[1:], from the model's loss for it and for its hint.

    A caller that already has `blend.hints(tokens)` passes them, and they are not searched for again.
    """
    return Blender(blend, tokens, nats, hint_nats, vocab_size, hints).run()


class Blender:
    """Walks the text in stream order, whatever order the model was scored in."""

    def __init__(
        self,
        blend: Blend,
        tokens: Tensor,
        nats: Tensor,
        hint_nats: Tensor | None,
        vocab_size: int,
        hints: Tensor | None = None,
    ) -> None:
        self.blend = blend
        if hints is None:
            hints = blend.hints(tokens)
        if hints is not None:
            assert hint_nats is not None, "this blend needs the model's loss for its hints"
            hint_nats = hint_nats.double().masked_fill(hints < 0, torch.inf)
        self.text = Batch(tokens[:-1], tokens[1:], nats.double(), hints, hint_nats, blend.recall(tokens[:-1]))
        self.memory = blend.start(vocab_size, tokens.device)
        self.done = 0  # targets
        self.nats = torch.zeros_like(nats)

    def run(self) -> Tensor:
        while self.done < len(self.nats):
            self.step()
        return self.nats

    def upcoming(self) -> Batch:
        size = self.blend.batch_after(self.done)
        require(size > 0, f"the blend asks for a batch of {size} targets")
        return self.text.rows(slice(self.done, self.done + size))

    def step(self) -> None:
        batch = self.upcoming()
        nats = self.blend.score(self.memory, batch)
        require(nats.shape == batch.nats.shape, f"the blend scored {len(batch.nats)} targets as {tuple(nats.shape)}")
        self.nats[self.done : self.done + len(nats)] = nats
        self.blend.update(self.memory, batch)
        self.done += len(nats)

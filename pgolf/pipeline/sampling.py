"""Text from a trained model, for a person to read."""

import unicodedata
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from pgolf.data.tokenizer import Tokenizer
from pgolf.formats.checkpoint import Checkpoint
from pgolf.model.sampling import draw
from pgolf.settings import Between, Count, NonNegative, Settings
from pgolf.system.runtime import Runtime


@dataclass(frozen=True)
class Sampling(Settings):
    length: Count  # tokens after the prompt
    temperature: NonNegative  # 0 always takes the likeliest token
    seed: Annotated[int, Between(0, 1 << 63)]

    def text(self, checkpoint: Checkpoint, prompt: str, runtime: Runtime) -> str:
        """The prompt as it was typed, and what follows. A blank line stands where the model begins a new document."""
        tokenizer = checkpoint.tokenizer
        assert tokenizer
        given = next(tokenizer.encode([prompt], threads=1))
        tokens = np.append(given, self.tokens(checkpoint, given, runtime))
        sequel = _spelled(tokens, tokenizer).removeprefix(_spelled(given, tokenizer))
        if prompt[-1:].isspace():  # the tokenizer drops a last space, and the model then writes its own
            sequel = sequel.removeprefix(" ")
        return prompt + sequel

    @torch.no_grad()
    def tokens(self, checkpoint: Checkpoint, given: np.ndarray, runtime: Runtime) -> list[int]:
        """Attention slides over the window that the model was trained at, so the text may be of any length."""
        assert checkpoint.tokenizer
        model, device = checkpoint.model.for_runtime(runtime), runtime.torch_device
        span = min(checkpoint.window, model.architecture.segment or checkpoint.window)
        generator = torch.Generator().manual_seed(self.seed)
        unread, state, drawn = torch.tensor(given.tolist()), None, []
        for _ in range(self.length):
            for piece in unread.split(span):
                hidden, state = model(piece[None].to(device), state, span)
                state = model.recent(state, span)
            logits = model.logits(hidden[:, -1])[:, : checkpoint.tokenizer.size].double().cpu()
            if self.temperature:
                unread = draw((logits - logits.max()) / self.temperature, torch.rand(1, generator=generator))
            else:
                unread = logits.argmax(-1)
            drawn.append(int(unread))
        return drawn


def _spelled(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.bos)[1:])
    text = "\n\n".join(tokenizer.decode(tokenizer.text_tokens(document)) for document in documents)
    # A model can spell a terminal's control codes in bytes, or leave one of CaseOps' private characters astray.
    return "".join(each for each in text if each in "\n\t" or unicodedata.category(each) not in ("Cc", "Co"))

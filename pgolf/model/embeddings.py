"""Tables beside the token table: one for hashed bigrams, and one that adds to attention's values."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn

from pgolf.model.parts import Embedding, EmbeddingSettings, Size, with_role
from pgolf.settings import Between

_NO_TOKEN = -1


class ProjectedTable(nn.Module):
    """s·P T[i]: a narrow table, widened by an orthogonal matrix. P and s train as scalars."""

    def __init__(self, rows: int, rank: int, width: int, std: float, scale: float) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, rank)
        self.project = with_role(nn.Linear(rank, width, bias=False), "scalar")
        self.scale = nn.Parameter(torch.full([1], float(scale)))
        nn.init.normal_(self.table.weight, std=std)
        nn.init.orthogonal_(self.project.weight)

    def look_up(self, rows: Tensor) -> Tensor:
        narrow = self.table(rows)
        return self.project(narrow * self.scale.to(narrow.dtype))


@dataclass(frozen=True)
class BigramHash(EmbeddingSettings):
    component = "bigram_hash"

    rows: Annotated[int, Between(2, 1 << 24)]
    rank: Size
    scale: float  # its initial value

    def build(self, width: int, vocab_size: int) -> "BigramHashEmbedding":
        return BigramHashEmbedding(self.rows, self.rank, width, std=0, scale=self.scale)


class LastToken(NamedTuple):
    token: Tensor  # (batch, 1)


class BigramHashEmbedding(ProjectedTable, Embedding):
    def forward(
        self, tokens: Tensor, embedded: Tensor, starts: Tensor, state: LastToken | None
    ) -> tuple[Tensor, LastToken]:
        before = self.sampling_state(len(tokens), 1) if state is None else state
        joined = torch.cat([before.token, tokens], 1)
        previous = joined[:, :-1].masked_fill(starts, _NO_TOKEN)
        return embedded + self.look_up(self.rows(tokens, previous)), LastToken(joined[:, -1:])

    def rows(self, tokens: Tensor, previous: Tensor) -> Tensor:
        """The last row is for a token that follows none."""
        last = self.table.num_embeddings - 1
        return torch.where(previous == _NO_TOKEN, last, ((36313 * tokens) ^ (27191 * previous)) % last)

    def sampling_state(self, batch: int, length: int) -> LastToken:
        return LastToken(self.scale.new_full([batch, 1], _NO_TOKEN, dtype=torch.int64))


class ValueEmbedding(ProjectedTable):
    """The layers share it, and each has a gain of its own."""

    def __init__(self, vocab_size: int, rank: int, width: int, layers: list[int]) -> None:
        super().__init__(vocab_size, rank, width, std=0.01, scale=0.1)
        self.layers = layers
        self.gains = nn.Parameter(torch.ones(len(layers)))

    def forward(self, tokens: Tensor) -> dict[int, Tensor]:
        """What each of the layers adds to its values."""
        shared = self.look_up(tokens)
        return {layer: self.gains[place].to(shared.dtype) * shared for place, layer in enumerate(self.layers)}

"""The shipped heads."""

from dataclasses import dataclass

from torch import Tensor, nn

from pgolf.model.parts import Head, HeadSettings, with_role


@dataclass(frozen=True)
class Tied(HeadSettings):
    component = "tied"

    def build(self, width: int, vocab_size: int, rank: int) -> "TiedHead":
        return TiedHead(width, rank)


class TiedHead(Head):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.project = nn.Identity() if rank == width else nn.Linear(width, rank, bias=False)

    def forward(self, hidden: Tensor, table: Tensor) -> Tensor:
        return self.project(hidden) @ table.T

    def factors(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return self.project(hidden), table


@dataclass(frozen=True)
class Untied(HeadSettings):
    component = "untied"

    def build(self, width: int, vocab_size: int, rank: int) -> "UntiedHead":
        return UntiedHead(width, vocab_size)


class UntiedHead(Head):
    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.out = with_role(nn.Linear(width, vocab_size, bias=False), "embedding")
        nn.init.zeros_(self.out.weight)

    def forward(self, hidden: Tensor, table: Tensor) -> Tensor:
        return self.out(hidden)

    def factors(self, hidden: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, self.out.weight

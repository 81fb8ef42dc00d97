"""What happens to tokens before the first layer: finding their documents' bounds, and SmearGate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

GATE_CHANNELS = 12  # the small gates read only the first few


class Segments(NamedTuple):
    """How far back attention goes: to the start of a document, and never as far as `span` tokens."""

    reach: Tensor  # (batch, time): how many earlier tokens each may see
    span: int
    bounds: Tensor | None = None  # of whole segments, if FlashAttention is to run on them


class DocumentState(NamedTuple):
    embedding: Tensor  # (batch, 1, width), the last token's
    seen: Tensor  # (batch, 1), the tokens of the current document so far


def positions_in_documents(is_bos: Tensor, seen: Tensor | int) -> Tensor:
    time = torch.arange(is_bos.shape[1], device=is_bos.device)
    return time - torch.where(is_bos, time, -seen).cummax(1).values


class Smear(nn.Module):
    """Adds a gated share of the previous token's embedding, but never across the start of a document."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1, GATE_CHANNELS))
        self.strength = nn.Parameter(torch.zeros(1))

    def forward(self, embedding: Tensor, is_bos: Tensor, state: DocumentState | None) -> Tensor:
        before = torch.zeros_like(embedding[:, :1]) if state is None else state.embedding
        share = self.strength * small_gate(embedding, self.gate) * ~is_bos[..., None]
        return torch.addcmul(embedding, share.to(embedding.dtype), torch.cat([before, embedding[:, :-1]], 1))


def small_gate(x: Tensor, weight: Tensor) -> Tensor:
    """σ(weight · x[:12]) for each row of `weight`."""
    return torch.sigmoid(x[..., :GATE_CHANNELS] @ weight.T.to(x.dtype))

"""The model: an embedding, layers joined by their wiring, and a head whose logits are capped."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.kernels.loss import cap, capped_cross_entropy
from pgolf.kernels.norm import rms_norm
from pgolf.model.architecture import Architecture
from pgolf.model.embeddings import Smear, ValueEmbedding
from pgolf.model.layer import Layer, LayerInputs
from pgolf.model.parts import Embedding, Head, LayerState, Role, State, built, matrices_of, roles_of
from pgolf.model.prepare import Kernels, prepared
from pgolf.model.residual import Streams, adopt
from pgolf.model.segments import DocumentState, Segments, positions_in_documents
from pgolf.rules import only_for
from pgolf.system.runtime import Runtime

EMBEDDING = "embed"


class Reading(NamedTuple):
    """What the layers get of the tokens."""

    embedded: Tensor  # (batch, time, width), normalised
    segments: Segments | None
    values: dict[int, Tensor]  # value embeddings, by layer


class LanguageModel(nn.Module):
    """As built and stored it is float32 and plain PyTorch, and ternary weights are latent. Run `for_runtime`'s copy."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.vocab_size is not None
        width, vocab_size = architecture.width, architecture.vocab_size
        rank = architecture.embedding_rank or width
        self.architecture = architecture
        self.visits = architecture.visits()  # training may leave the loop out for a while
        self.cut: Tensor | None = None  # training may cut documents shorter than `segment` for a while
        self.kernels = Kernels()

        self.embed = nn.Embedding(vocab_size, rank)
        self.widen = nn.Identity() if rank == width else nn.Linear(rank, width, bias=False)
        self.embedding = built(Embedding, architecture.embedding, width, vocab_size)
        self.smear = Smear() if architecture.smear else None
        self.layers: Any = nn.ModuleList(Layer(architecture, index) for index in range(len(architecture.layers)))
        adopt(self, architecture.residual.weights(width, len(self.layers), len(self.visits)))
        self.value_embedding = _value_embedding(architecture, self.layers) if architecture.value_layers else None
        self.unembed = built(Head, architecture.head, width, vocab_size, rank)
        self.unrounded_table: nn.Parameter | None = None  # for a tied head, where training rounds that of `embed`

    def forward(self, tokens: Tensor, state: State | None = None, span: int | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the head's input (batch, time, width), and the state after the last of them.

        With a `span`, attention slides: each token sees that many tokens, its own included, and documents are not cut.
        """
        before = state or State(None, (None,) * len(self.visits), None)
        reading, document, embedding_state = self.read(tokens, before.document, before.embedding, span)
        streams, layer_states = Streams(x=reading.embedded, embedded=reading.embedded), []
        for visit, index in enumerate(self.visits):
            repeat = self.visits[:visit].count(index) if self.architecture.untie_mlps else 0
            inputs = LayerInputs(reading.segments, before.layers[visit], reading.values.get(index), repeat)
            entry = self.architecture.residual.enter(self, streams, visit)
            streams.x, streams.second, layer_state = self.layers[index](entry, inputs)
            streams.earlier.append(streams.x)
            layer_states.append(layer_state)
        return self.merge(streams), State(document, tuple(layer_states), embedding_state)

    def read(
        self, tokens: Tensor, document: DocumentState | None, embedding_state: LayerState, span: int | None
    ) -> tuple[Reading, DocumentState | None, LayerState]:
        """All that comes before the first layer."""
        is_bos = tokens == self.architecture.bos
        positions = positions_in_documents(is_bos, 0 if document is None else document.seen)
        starts = is_bos if self.architecture.segment else torch.zeros_like(is_bos)
        embedded, embedding_state = self.embedding(tokens, self.widen(self.embed(tokens)), starts, embedding_state)
        smeared = self.smear(embedded, is_bos, document) if self.smear else embedded
        values = self.value_embedding(tokens) if self.value_embedding else {}
        reading = Reading(rms_norm(smeared), self._segments(positions, span, is_whole=document is None), values)
        document = DocumentState(embedded[:, -1:], positions[:, -1:] + 1) if self.architecture.sees_documents else None
        return reading, document, embedding_state

    def merge(self, streams: Streams) -> Tensor:
        """All that comes between the last layer and the head."""
        return rms_norm(self.architecture.residual.merge(self, streams))

    def raw_logits(self, hidden: Tensor) -> Tensor:
        return self.unembed(hidden, self._table)

    def logits(self, hidden: Tensor) -> Tensor:
        return cap(self.raw_logits(hidden).float(), self.architecture.softcap)

    def nats(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The loss of each target, in float32."""
        hidden, flat, softcap = hidden.flatten(0, -2), targets.flatten(), self.architecture.softcap
        factors = self.unembed.factors(hidden, self._table)
        if factors is None:
            return capped_cross_entropy(self.raw_logits(hidden), flat, softcap, temperature).view(targets.shape)
        return self.kernels.loss(*factors, flat, softcap, temperature).view(targets.shape)

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def sampling_state(self, batch: int, length: int) -> State:
        """A state before the first token, whose shapes stay as they are for `length` single steps."""
        nothing = self.embed.weight.new_zeros(batch, 1, self.architecture.width)
        seen = nothing.new_zeros(batch, 1, dtype=torch.int64)
        document = DocumentState(nothing, seen) if self.architecture.sees_documents else None
        layers = tuple(self.layers[index].mixer.sampling_state(batch, length) for index in self.visits)
        return State(document, layers, self.embedding.sampling_state(batch, length))

    def recent(self, state: State, tokens: int) -> State:
        """`state` with attention remembering only the last `tokens`."""
        visits = zip(self.visits, state.layers, strict=True)
        layers = tuple(self.layers[index].mixer.recent(own, tokens) for index, own in visits)
        return State(state.document, layers, self.embedding.recent(state.embedding, tokens))

    def roles(self) -> dict[str, Role]:
        """Of every parameter, by name."""
        return roles_of(self)

    def matrices(self) -> dict[str, nn.Linear | nn.Embedding]:
        """The modules whose weights are quantized: those with the role of a matrix or an embedding."""
        return matrices_of(self)

    def with_segment(self, segment: int | None) -> "LanguageModel":
        """The same weights, with documents cut every `segment` tokens. A model that cuts none stays as it is."""
        model = copy.copy(self)
        if segment and self.architecture.segment:
            model.architecture = replace(self.architecture, segment=segment)
        return model

    def for_runtime(self, runtime: Runtime, observable: bool = False) -> "LanguageModel":
        return prepared(self, runtime, observable)

    @property
    def _table(self) -> Tensor:
        return self.embed.weight if self.unrounded_table is None else self.unrounded_table

    def _segments(self, positions: Tensor, span: int | None, is_whole: bool) -> Segments | None:
        segment = self.architecture.segment
        if span:
            return Segments(positions.clamp(max=span - 1) if segment else torch.full_like(positions, span - 1), span)
        if not segment:
            return None
        reach = positions % (segment if self.cut is None else self.cut)
        return Segments(reach, segment, self.kernels.segment_bounds(reach) if is_whole else None)


@only_for("model.value_layers")
def _value_embedding(architecture: Architecture, layers: Any) -> ValueEmbedding:
    """A negative one of `value_layers` counts back among the layers that can take value embeddings."""
    assert architecture.vocab_size
    widths = {index: width for index, layer in enumerate(layers) if (width := getattr(layer.mixer, "value_width", 0))}
    from_the_end = dict(enumerate(widths, -len(widths)))
    wanted = architecture.value_layers
    chosen = [from_the_end.get(index, index) for index in wanted if index >= -len(widths)]
    distinct = len(set(chosen)) == len(chosen) and set(chosen) <= set(range(len(layers)))
    require(distinct, f"value_layers={wanted} must be different ones of the layers 0 to {len(layers) - 1}")
    alike = set(chosen) <= set(widths) and len({widths[index] for index in chosen}) == 1
    require(alike, f"value_layers={wanted} must all be attention, with values of the same width")
    return ValueEmbedding(architecture.vocab_size, architecture.value_rank, widths[chosen[0]], chosen)

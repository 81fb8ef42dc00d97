"""The model: an embedding, layers joined by U-Net skips, and a head whose logits are capped."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.kernels.attention.flash import segment_bounds
from pgolf.kernels.loss import cap, capped_cross_entropy, load_loss, plain_loss
from pgolf.kernels.norm import rms_norm
from pgolf.kernels.residual import Skip, enter_layer, load_residual
from pgolf.model.architecture import Architecture
from pgolf.model.attention import AttentionMixer
from pgolf.model.documents import DocumentState, Segments, Smear, positions_in_documents
from pgolf.model.embeddings import ValueEmbedding
from pgolf.model.heads import Tied
from pgolf.model.layer import Layer, ResidualStreams
from pgolf.model.parts import MLP, Embedding, Head, LayerState, Matrix, Part, State, Stateful, built
from pgolf.model.roles import Role, cast, matrices_of, role_of, roles_of
from pgolf.model.ternary import call_rounded, rounded_to_ternary
from pgolf.system.runtime import Runtime

EMBEDDING = "embed"
_NORMAL_STD = 0.02  # of init=normal

Run = Callable[..., tuple]  # calls a function with the other arguments. The last of its results is a state


def _call(part: Callable[..., tuple], *inputs: Any) -> tuple:
    return part(*inputs)


class LanguageModel(nn.Module):
    """Activations take the dtype of the matrices. As built and stored, everything is float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.vocab_size is not None
        self.architecture = architecture
        self.visits = architecture.visits()  # training may leave the loop out for a while
        self._sees_documents = architecture.smear or architecture.segment is not None
        width, vocab_size = architecture.width, architecture.vocab_size
        rank = architecture.embedding_rank or width
        self.embed = nn.Embedding(vocab_size, rank)
        self.widen = None if rank == width else nn.Linear(rank, width, bias=False)
        self.embedding = built(Embedding, architecture.embedding, width, vocab_size) if architecture.embedding else None
        self.smear = Smear() if architecture.smear else None
        self.layers: Any = nn.ModuleList(Layer(architecture, index) for index in range(len(architecture.layers)))
        skips = len(self.visits) // 2, width
        self.skip_weights = nn.Parameter(torch.ones(skips))
        self.skip_gates = nn.Parameter(torch.zeros(skips)) if architecture.gated_skips else None
        self.lanes = None if architecture.lanes_from is None else ResidualStreams(len(self.layers))
        self.value_embedding = self._value_embedding(vocab_size) if architecture.value_layers else None
        self.unembed = built(Head, architecture.head or Tied(), width, vocab_size, rank)
        self.head: nn.Parameter | None = None  # a working copy's table for the head, where the lookup's is rounded
        self._cut: Tensor | None = None
        self.loss, self.flash = plain_loss, False
        self.enter_layer: Callable[..., tuple[Tensor, Tensor, Tensor]] = enter_layer
        if not self.embed.weight.is_meta:
            self._initialise()

    def forward(self, tokens: Tensor, state: State | None = None, span: int | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the head's input (batch, time, width), and the state after the last of them.

        A state has a part for the current document, one for each visit to a layer, and one for any embedding component.
        With a `span`, attention slides: each token sees that many tokens, its own included, and documents are not cut.
        """
        x, second, after = self.streams(tokens, state, span)
        return merged(x, second), after

    def streams(
        self, tokens: Tensor, state: State | None, span: int | None = None, run: Run = _call
    ) -> tuple[Tensor, Tensor | None, State]:
        """The residual streams after the last layer, and the state. Training gives a `run` that compiles each part."""
        architecture = self.architecture
        document, *before = state or [None] * (2 + len(self.visits))
        embedded, segments, values, opening = run(LanguageModel._read, self, tokens, document, before[-1], span)
        document, embedding_state = opening or (None, None)
        x, second = embedded, None
        after = [document]
        encoders = len(self.visits) // 2
        stack: list[Tensor] = []
        for visit, index in enumerate(self.visits):
            layer = self.layers[index]
            if second is None and index == architecture.lanes_from:
                second = x
            skip = self._skip(visit - encoders, stack.pop()) if visit >= encoders and stack else None
            shares = None if self.lanes is None or second is None else self.lanes.shares(index)
            gain, side_by_side = architecture.gain(index), shares is not None
            x, normalised, embedded = self.enter_layer(x, skip, embedded, layer.mix, gain, side_by_side)
            earlier_visits = [earlier for earlier in self.visits[:visit] if earlier == index]
            which_mlp = len(earlier_visits) if architecture.untie_mlps else 0
            inputs = x, normalised, second, segments, before[visit], shares, values.get(index), which_mlp
            x, second, layer_state = run(call_rounded, layer, architecture.ternary, inputs)
            after.append(layer_state)
            if visit < encoders:
                stack.append(x)
        if self.embedding is not None:
            after.append(embedding_state)
        return x, second, tuple(after)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        return self.unembed(hidden, self._head)

    def logits(self, hidden: Tensor) -> Tensor:
        return cap(self.raw_logits(hidden).float(), self.architecture.softcap)

    def nats(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The loss of each target, in float32."""
        hidden, flat, softcap = hidden.flatten(0, -2), targets.flatten(), self.architecture.softcap
        factors = self.unembed.factors(hidden, self._head)
        if factors is None:
            return capped_cross_entropy(self.raw_logits(hidden), flat, softcap, temperature).view(targets.shape)
        x, weight = factors
        return self.loss(x, weight, flat, softcap, temperature).view(targets.shape)

    def roles(self) -> dict[str, Role]:
        """Of every parameter, by name."""
        return roles_of(self)

    def matrices(self) -> dict[str, nn.Linear | nn.Embedding]:
        """The modules whose weights are quantized: those with the role of a matrix or an embedding."""
        return matrices_of(self)

    def ternary_matrices(self) -> dict[str, nn.Linear]:
        """Those whose weights are latent: the forward pass sees them rounded."""
        if self.architecture.ternary is None:
            return {}
        return {
            name: module for name, module in self.layers.named_modules(prefix="layers") if role_of(module) == "matrix"
        }

    @torch.no_grad()
    def round_into(self, other: "LanguageModel") -> None:
        """Give `other`, which has the same parameters, the ternary values of this model's latent weights."""
        for name, matrix in self.ternary_matrices().items():
            assert self.architecture.ternary
            other.get_parameter(f"{name}.weight").copy_(rounded_to_ternary(matrix.weight, self.architecture.ternary))

    def ternarised(self) -> "LanguageModel":
        """A copy that holds the weights which the forward pass sees, and so rounds them no more."""
        model = copy.deepcopy(self)
        self.round_into(model)
        model.architecture = replace(self.architecture, ternary=None)
        return model

    @torch.no_grad()
    def copy_untied_mlps(self) -> None:
        """Start the MLPs of repeat visits from the first visit's, as the loop turns on."""
        for layer in self.layers:
            for mlp in layer.mlps[1:]:
                mlp.load_state_dict(layer.mlp.state_dict())

    def cut_at(self, length: int) -> None:
        """Cut documents every `length` tokens. Once this has been called, other lengths need no new compiled graph."""
        longest = self.architecture.segment or 0
        require(0 < length <= longest, f"segments of {length} tokens need a model.segment of at least that")
        if self._cut is None:
            self._cut = self.embed.weight.new_zeros(1, dtype=torch.int64)
        self._cut.fill_(length)

    def share_graphs(self) -> None:
        """Let layers of one kind share a compiled graph, in which a Python number would be a constant."""
        if self.architecture.depth_scale:
            for index, layer in enumerate(self.layers):
                layer.gain = self.embed.weight.new_tensor(self.architecture.gain(index), dtype=torch.float32)

    def sampling_state(self, batch: int, length: int) -> State:
        """A state before the first token, whose shapes stay as they are for `length` single steps."""
        nothing = self.embed.weight.new_zeros(batch, 1, self.architecture.width)
        seen = nothing.new_zeros(batch, 1, dtype=torch.int64)
        document = DocumentState(nothing, seen) if self._sees_documents else None
        return document, *(part.sampling_state(batch, length) for part in self._stateful)

    def recent(self, state: State, tokens: int) -> State:
        """`state` with attention remembering only the last `tokens`."""
        document, *rest = state
        return document, *(part.recent(own, tokens) for part, own in zip(self._stateful, rest, strict=True))

    def with_segment(self, segment: int | None) -> "LanguageModel":
        """The same weights, with documents cut every `segment` tokens. A model that cuts none stays as it is."""
        model = copy.copy(self)
        if segment and self.architecture.segment:
            model.architecture = replace(self.architecture, segment=segment)
        return model

    def for_runtime(self, runtime: Runtime, observable: bool = False) -> "LanguageModel":
        """A copy on the runtime's device, with its dtype and kernels.

        An `observable` copy gives each matrix a plain product of its own, whose inputs and outputs can be watched.
        """
        model = self.ternarised().to(runtime.torch_device)
        cast(model, runtime.dtype)
        model._select_kernels(runtime, observable)
        return model

    def kernel_names(self, runtime: Runtime) -> dict[str, str]:
        """The back ends that a copy for this runtime would use. One that cannot load is an error."""
        with torch.device("meta"):
            scratch = LanguageModel(self.architecture)
        return scratch._select_kernels(runtime, observable=False)

    @property
    def _head(self) -> Tensor:
        return self.embed.weight if self.head is None else self.head

    @property
    def _stateful(self) -> list[Stateful]:
        mixers = [self.layers[index].mixer for index in self.visits]
        return mixers if self.embedding is None else [*mixers, self.embedding]

    def _value_embedding(self, vocab_size: int) -> ValueEmbedding:
        layers = self.architecture.value_layers
        width, *others = {getattr(self.layers[index].mixer, "value_width", None) for index in layers}
        require(width and not others, f"value_layers={layers} must all be attention, with values of the same width")
        assert width
        return ValueEmbedding(vocab_size, self.architecture.value_rank, width, layers)

    def _read(
        self, tokens: Tensor, document: DocumentState | None, embedding_state: LayerState, span: int | None
    ) -> tuple[Tensor, Segments | None, dict[int, Tensor], State]:
        """All that comes before the first layer."""
        embedding, embedding_state = self._embed(tokens, embedding_state)
        embedded, segments, document = self._in_documents(tokens, embedding, document, span)
        values = {} if self.value_embedding is None else self.value_embedding(tokens)
        return embedded, segments, values, (document, embedding_state)

    def _embed(self, tokens: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        embedding = self.embed(tokens)
        if self.widen is not None:
            embedding = self.widen(embedding)
        if self.embedding is None:
            return embedding, None
        isolated = self.architecture.segment is not None
        starts = tokens == self.architecture.bos if isolated else torch.zeros_like(tokens, dtype=torch.bool)
        return self.embedding(tokens, embedding, starts, state)

    def _in_documents(
        self, tokens: Tensor, embedding: Tensor, state: DocumentState | None, span: int | None
    ) -> tuple[Tensor, Segments | None, DocumentState | None]:
        segment = self.architecture.segment
        segments = None if span is None else Segments(torch.full_like(tokens, span - 1), span)
        if not self._sees_documents:
            return rms_norm(embedding), segments, None
        is_bos = tokens == self.architecture.bos
        positions = positions_in_documents(is_bos, 0 if state is None else state.seen)
        if segment and span:
            segments = Segments(positions.clamp(max=span - 1), span)
        elif segment:
            reach = positions % (segment if self._cut is None else self._cut)
            segments = Segments(reach, segment, segment_bounds(reach) if self.flash and state is None else None)
        smeared = self.smear(embedding, is_bos, state) if self.smear else embedding
        return rms_norm(smeared), segments, DocumentState(embedding[:, -1:], positions[:, -1:] + 1)

    def _skip(self, row: int, encoded: Tensor) -> Skip | None:
        if self.architecture.skips is not None and row >= self.architecture.skips:
            return None
        gate = None if self.skip_gates is None else self.skip_gates[row]
        return Skip(encoded, self.skip_weights[row], gate)

    def _initialise(self) -> None:
        """A plain `nn.Linear` stays as its author left it, and so does a table that is no longer PyTorch's N(0, 1)."""
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                if module is self.embed or module.weight.std() > 0.5:
                    nn.init.normal_(module.weight, std=self.architecture.embedding_std)
            elif isinstance(module, Matrix):
                self._initialise_matrix(module)
        self.copy_untied_mlps()

    def _initialise_matrix(self, matrix: Matrix) -> None:
        if matrix.starts_at_zero:
            nn.init.zeros_(matrix.weight)
        elif self.architecture.init == "normal":
            nn.init.normal_(matrix.weight, std=_NORMAL_STD)
        elif self.architecture.init == "orthogonal":  # otherwise PyTorch's own, which is uniform
            nn.init.orthogonal_(matrix.weight)

    def _select_kernels(self, runtime: Runtime, observable: bool) -> dict[str, str]:
        names: dict[str, str] = {}
        for module in self.modules():
            if isinstance(module, Part) and not (observable and isinstance(module, MLP)):
                names |= module.select_kernels(runtime)
            if observable and isinstance(module, AttentionMixer):
                module.projected_attention = None
        names["residual"], self.enter_layer = load_residual(runtime.torch_device)
        names["loss"], self.loss = load_loss(runtime.torch_device)
        self.flash = names.get("attention", "").startswith("flash")
        return names


def merged(x: Tensor, second: Tensor | None) -> Tensor:
    """The head's input."""
    return rms_norm(x if second is None else (x + second) / 2)

"""The model: an embedding, layers joined by U-Net skips, and the same embedding as a capped head."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pgolf.kernels.attention.flash import segment_bounds
from pgolf.kernels.loss import cap, load_loss, plain_loss
from pgolf.kernels.mlp import load_mlp
from pgolf.kernels.norm import rms_norm
from pgolf.model.architecture import Architecture
from pgolf.model.documents import DocumentState, Segments, Smear, positions_in_documents
from pgolf.model.layer import MLP, Layer, ResidualStreams, add_skip
from pgolf.model.parts import Matrix, Mixer, State
from pgolf.system.runtime import Runtime

EMBEDDING = "embed"


class LanguageModel(nn.Module):
    """Activations take the dtype of the matrices. As built and stored, everything is float32."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.vocab_size is not None
        self.architecture = architecture
        self.visits = architecture.visits()  # training may leave the loop out for a while
        self._sees_documents = architecture.smear or architecture.segment is not None
        self.embed = nn.Embedding(architecture.vocab_size, architecture.width)
        self.smear = Smear() if architecture.smear else None
        self.layers: Any = nn.ModuleList(Layer(architecture, index) for index in range(len(architecture.layers)))
        skips = len(self.visits) // 2, architecture.width
        self.skip_weights = nn.Parameter(torch.ones(skips))
        self.skip_gates = nn.Parameter(torch.zeros(skips)) if architecture.gated_skips else None
        self.lanes = None if architecture.lanes_from is None else ResidualStreams(len(self.layers))
        self.head: nn.Parameter | None = None  # a working copy's own head, where it must differ from the embedding
        self.loss, self.flash = plain_loss, False
        self.add_skip: Callable[..., Tensor] = add_skip
        if not self.embed.weight.is_meta:
            self._initialise()

    def forward(self, tokens: Tensor, state: State | None = None, span: int | None = None) -> tuple[Tensor, State]:
        """Tokens (batch, time) to the head's input (batch, time, width), and the state after the last of them.

        A state has a part for the current document, and then one for each visit to a layer. With a `span`,
        attention slides: each token sees that many tokens, its own included, and documents are not cut.
        """
        document, *before = state or [None] * (1 + len(self.visits))
        embedded, segments, document = self._embed_documents(tokens, document, span)
        x, second = embedded, None  # the residual streams
        after = [document]
        encoders = len(self.visits) // 2
        stack: list[Tensor] = []
        for visit, index in enumerate(self.visits):
            if second is None and index == self.architecture.lanes_from:
                second = x
            if visit >= encoders and stack:
                x = self._skip(visit - encoders, x, stack.pop())
            shares = None if self.lanes is None or second is None else self.lanes.shares(index)
            x, second, layer_state = self.layers[index](x, second, embedded, segments, before[visit], shares)
            after.append(layer_state)
            if visit < encoders:
                stack.append(x)
        return rms_norm(x if second is None else (x + second) / 2), tuple(after)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self._head.T

    def logits(self, hidden: Tensor) -> Tensor:
        return cap(self.raw_logits(hidden).float(), self.architecture.softcap)

    def nats(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """The loss of each target, in float32."""
        flat = self.loss(hidden.flatten(0, -2), self._head, targets.flatten(), self.architecture.softcap, temperature)
        return flat.view(targets.shape)

    def matrices(self) -> dict[str, Matrix | nn.Embedding]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Matrix | nn.Embedding)}

    def sampling_state(self, batch: int, length: int) -> State:
        """A state before the first token, whose shapes stay as they are for `length` single steps."""
        nothing = self.embed.weight.new_zeros(batch, 1, self.architecture.width)
        seen = nothing.new_zeros(batch, 1, dtype=torch.int64)
        document = DocumentState(nothing, seen) if self._sees_documents else None
        return document, *(mixer.sampling_state(batch, length) for mixer in self._visited_mixers)

    def recent(self, state: State, tokens: int) -> State:
        """`state` with attention remembering only the last `tokens`."""
        document, *layers = state
        return document, *(mixer.recent(part, tokens) for mixer, part in zip(self._visited_mixers, layers, strict=True))

    def with_segment(self, segment: int | None) -> "LanguageModel":
        """The same weights, with documents cut every `segment` tokens. A model that cuts none stays as it is."""
        model = copy.copy(self)
        if segment and self.architecture.segment:
            model.architecture = replace(self.architecture, segment=segment)
        return model

    def for_runtime(self, runtime: Runtime, observable: bool = False) -> "LanguageModel":
        """A copy on the runtime's device, with its dtype and kernels.

        An `observable` copy calls every Matrix as a module, so that hooks see its inputs and outputs.
        """
        model = copy.deepcopy(self).to(runtime.torch_device)
        for matrix in model.matrices().values():
            matrix.to(runtime.dtype)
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
    def _visited_mixers(self) -> list[Mixer]:
        return [self.layers[index].mixer for index in self.visits]

    def _embed_documents(
        self, tokens: Tensor, state: DocumentState | None, span: int | None
    ) -> tuple[Tensor, Segments | None, DocumentState | None]:
        embedding, segment = self.embed(tokens), self.architecture.segment
        segments = None if span is None else Segments(torch.full_like(tokens, span - 1), span)
        if not self._sees_documents:
            return rms_norm(embedding), segments, None
        is_bos = tokens == self.architecture.bos
        positions = positions_in_documents(is_bos, 0 if state is None else state.seen)
        if segment and span:
            segments = Segments(positions.clamp(max=span - 1), span)
        elif segment:
            reach = positions % segment
            segments = Segments(reach, segment, segment_bounds(reach) if self.flash and state is None else None)
        smeared = self.smear(embedding, is_bos, state) if self.smear else embedding
        return rms_norm(smeared), segments, DocumentState(embedding[:, -1:], positions[:, -1:] + 1)

    def _skip(self, row: int, x: Tensor, encoded: Tensor) -> Tensor:
        if self.architecture.skips is not None and row >= self.architecture.skips:
            return x
        gate = None if self.skip_gates is None else self.skip_gates[row]
        return self.add_skip(x, encoded, self.skip_weights[row], gate)

    def _initialise(self) -> None:
        for matrix in self.matrices().values():
            if not isinstance(matrix, Matrix):
                nn.init.normal_(matrix.weight, std=self.architecture.embedding_std)
            elif matrix.starts_at_zero:
                nn.init.zeros_(matrix.weight)
            elif self.architecture.init == "orthogonal":  # otherwise PyTorch's own, which is uniform
                nn.init.orthogonal_(matrix.weight)

    def _select_kernels(self, runtime: Runtime, observable: bool) -> dict[str, str]:
        names: dict[str, str] = {}
        for module in self.modules():
            if isinstance(module, Mixer):
                names |= module.select_kernels(runtime)
            elif isinstance(module, MLP) and not observable:
                module.fused = load_mlp(module.up.weight.shape, runtime.dtype, runtime.torch_device)
                names["mlp"] = "triton" if module.fused else "plain"
        names["loss"], self.loss = load_loss(runtime.torch_device)
        self.flash = names.get("attention", "").startswith("flash")
        return names

"""Checking that a component does what the framework relies on, by trying it in a small model on the CPU."""

import copy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pgolf.data.sources import Shards
from pgolf.errors import UserError, require
from pgolf.formats.artifact import Artifact, pack
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.loading import ARTIFACT, CHECKPOINT, load_checkpoint
from pgolf.model.architecture import Architecture
from pgolf.model.attention import Attention
from pgolf.model.checks import check_parts
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import EmbeddingSettings, HeadSettings, MixerSettings, MLPSettings, PartSettings, State
from pgolf.quant.quantizer import Quantizer
from pgolf.system.runtime import Runtime

_CPU = Runtime(device="cpu")
_VOCAB_SIZE, _BATCH, _TIME = 256, 3, 71  # a prime, which no chunk size divides
_CUTS = 1, 2, 19, 64
_FLOAT32, _FLOAT16 = 1e-3, 2e-2  # what rounding explains of a change in a position's logits, relative to their norm


def check_component(component: PartSettings | Quantizer, config_dir: str | Path | None = None, width: int = 64) -> None:
    """Raise a UserError that names the first promise which `component` breaks. `config_dir` is where it is registered.

    An embedding, a mixer, an MLP or a head must be causal, give the same logits for a text in pieces as for the whole,
    survive a checkpoint and an artifact, and compile without a graph break. A quantizer must leave the model as it
    was, and its artifact must read back as the weights that its encodings stand for.
    """
    name = type(component).__name__
    require(
        isinstance(component, PartSettings | Quantizer),
        f"check_component takes the settings of an embedding, a mixer, an MLP, a head or a quantizer, not {name}; "
        "pgolf audit checks an eval, a ttt or a blend",
    )
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        with _promise(name, "work in a model"):
            trial = _Trial(_architecture(component, width), Path(folder), [Path(config_dir)] if config_dir else [])
        for promise, check in (_OF_QUANTIZERS if isinstance(component, Quantizer) else _OF_PARTS).items():
            with _promise(name, promise):
                check(trial, component)
    for warning in trial.warnings:
        warnings.warn(warning, stacklevel=2)


class _Trial:
    @torch.no_grad()
    def __init__(self, architecture: Architecture, folder: Path, config_dirs: list[Path]) -> None:
        self.folder, self.config_dirs = folder, config_dirs
        self.model = LanguageModel(architecture)
        self.warnings = check_parts(self.model, Runtime(device="cpu", precision="bfloat16"))
        for parameter in self.model.parameters():  # a weight at its initial 0 would hide what passes through it
            parameter.add_(0.1 * torch.randn_like(parameter))
        self.checkpoint = Checkpoint(self.model, Shards("train", "val", "tokenizer"), _TIME, None)
        self.tokens = torch.randint(_VOCAB_SIZE, (_BATCH, _TIME))
        self.logits = _logits(self.model, self.tokens)[0]
        require(self.logits.isfinite().all(), "the logits hold NaN or infinity")

    def repeat(self, part: PartSettings) -> None:
        _compare(_logits(self.model, self.tokens)[0], self.logits, "in a second call")

    def change_later_tokens(self, part: PartSettings) -> None:
        for cut in _CUTS:
            changed = torch.cat([self.tokens[:, :cut], (self.tokens[:, cut:] + 1) % _VOCAB_SIZE], 1)
            found = _logits(self.model, changed)[0]
            _compare(found[:, :cut], self.logits[:, :cut], f"when the tokens from {cut} on change")

    def read_in_pieces(self, part: PartSettings) -> None:
        pieces, state = [], None
        for start, end in pairwise([0, *_CUTS, _TIME]):
            logits, state = _logits(self.model, self.tokens[:, start:end], state)
            pieces.append(logits)
        _compare(torch.cat(pieces, 1), self.logits, f"when the text is cut at {_CUTS}")

    def store_checkpoint(self, part: PartSettings) -> None:
        self.checkpoint.save(self.folder / CHECKPOINT)
        model = load_checkpoint(self.folder / CHECKPOINT, config_dirs=self.config_dirs).model
        require(model.architecture == self.model.architecture, f"{part.component}.yaml registers another class")
        _compare(_logits(model, self.tokens)[0], self.logits, "once it is loaded")

    def store_artifact(self, part: PartSettings) -> None:
        model = self._read(pack(self.checkpoint, {}, "zlib"))
        _compare(_logits(model, self.tokens)[0], self.logits, "with its weights and buffers in float16", _FLOAT16)

    def compile(self, part: PartSettings) -> None:
        model = self.model.for_runtime(_CPU)

        def loss(tokens: Tensor) -> Tensor:
            return model.nats(model(tokens)[0], tokens).sum()

        torch.compiler.reset()  # or it would stop compiling after a few components
        torch.compile(loss, fullgraph=True, dynamic=False, backend="eager")(self.tokens).backward()

    def quantize(self, quantizer: Quantizer) -> None:
        before = copy.deepcopy(self.model.state_dict())
        statistics = quantizer.measure(self.model, self.tokens, _CPU, 0) if quantizer.calibration else {}
        self.artifact = quantizer.pack(self.checkpoint, statistics, _CPU)
        for name, tensor in self.model.state_dict().items():
            require(tensor.equal(before[name]), f"it changed {name}")

    def read_back(self, quantizer: Quantizer) -> None:
        model = self._read(self.artifact)
        for name, matrix in self.artifact.matrices.items():
            same = model.get_parameter(f"{name}.weight").equal(torch.from_numpy(matrix.decode()).float())
            require(same, f"{name} is read back with other weights than its codes decode to")

    def _read(self, artifact: Artifact) -> LanguageModel:
        (self.folder / ARTIFACT).write_bytes(artifact.content)
        return load_checkpoint(self.folder / ARTIFACT, config_dirs=self.config_dirs).model


_OF_PARTS: dict[str, Any] = {
    "repeat itself": _Trial.repeat,
    "stay causal": _Trial.change_later_tokens,
    "read a text in pieces as it does whole": _Trial.read_in_pieces,
    "survive a checkpoint": _Trial.store_checkpoint,
    "survive an artifact": _Trial.store_artifact,
    "compile without a graph break": _Trial.compile,
}
_OF_QUANTIZERS: dict[str, Any] = {
    "pack a model and leave it as it was": _Trial.quantize,
    "survive an artifact": _Trial.read_back,
}


def _architecture(component: PartSettings | Quantizer, width: int) -> Architecture:
    attention = Attention(heads=1, kv_heads=1, rope_base=10_000, query_gain=1.0, value_silu=False)
    places = {"mlp": MLPSettings, "embedding": EmbeddingSettings, "head": HeadSettings}
    parts: dict[str, Any] = {key: component for key, kind in places.items() if isinstance(component, kind)}
    mixers = {"X": component if isinstance(component, MixerSettings) else attention}
    return Architecture(
        _VOCAB_SIZE,
        width,
        "X",
        mixers,
        mlp_expand=2,
        mlp_slope=0.5,
        skips=None,
        softcap=30,
        embedding_std=0.005,
        **parts,
    )


@torch.no_grad()
def _logits(model: LanguageModel, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
    hidden, state = model(tokens, state)
    return model.logits(hidden), state


def _compare(found: Tensor, wanted: Tensor, when: str, tolerance: float = _FLOAT32) -> None:
    errors = ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).amax(0)
    require(errors.max() <= tolerance, f"the logits at position {errors.argmax()} change by {errors.max():.1%} {when}")


@contextmanager
def _promise(name: str, promise: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        raise UserError(f"{name} does not {promise}: {cause}") from error

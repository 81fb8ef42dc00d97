"""Trying each plug-in alone on a few tokens, so that its mistakes are named before training."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pgolf.errors import UserError, require
from pgolf.model.architecture import Architecture
from pgolf.model.documents import Segments
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import LayerState, Part, is_shipped
from pgolf.model.roles import cast
from pgolf.system.runtime import Runtime

_LARGE = 65_536  # weights: 128 kB as float16
_BATCH, _TIME = 3, 128
_HALVES = slice(0, _TIME // 2), slice(_TIME // 2, _TIME)
_ROUNDING = 0.05  # of the output's norm: more than bfloat16 explains

Read = Callable[[slice, LayerState], tuple[Tensor, LayerState]]


def check_parts(model: LanguageModel, runtime: Runtime) -> list[str]:
    """Raises a UserError for what cannot work, and returns warnings. `model` may be an outline."""
    _check_storage(model)
    warnings = list(_unquantized(model))
    architecture = model.architecture
    unused = [mixer for letter, mixer in architecture.mixers.items() if letter not in architecture.layers]
    with torch.random.fork_rng([runtime.torch_device] if runtime.cuda else []), torch.no_grad():
        for group, settings in architecture.parts():
            if not is_shipped(settings) and not any(settings is mixer for mixer in unused):
                torch.default_generator.manual_seed(0)
                warnings += _TRIALS[group](_Trial(architecture, runtime), settings)
    return warnings


def _unquantized(model: LanguageModel) -> Iterator[str]:
    roles = model.roles()
    for name, tensor in model.state_dict().items():
        if roles.get(name, "scalar") == "scalar" and tensor.numel() > _LARGE:
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            yield (
                f"{name}, of {owner}, would be stored unquantized, in {2 * tensor.numel():,} bytes; "
                "the weight of an nn.Linear or an nn.Embedding is quantized, unless its role is scalar"
            )


def _check_storage(model: LanguageModel) -> None:
    stored, first_names = model.state_dict(), dict[Tensor, str]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(parameter, name)
        require(first == name, f"{name} is {first} again, and a checkpoint cannot hold it twice: keep one attribute")
    for name, _ in model.named_buffers():
        owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
        require(name in stored, f"{owner}.__init__: {name} is not persistent, so a loaded model would lack its values")


class _Trial:
    def __init__(self, architecture: Architecture, runtime: Runtime) -> None:
        assert architecture.vocab_size
        self.architecture, self.runtime = architecture, runtime
        self.width, self.vocab_size = architecture.width, architecture.vocab_size
        self.x = self._random(_BATCH, _TIME, self.width)

    def mixer(self, settings: Any) -> list[str]:
        mixer, segment = self._build(settings, self.width), self.architecture.segment
        reach = torch.arange(_TIME, device=self.x.device).repeat(_BATCH, 1)

        def read(times: slice, state: LayerState) -> tuple[Tensor, LayerState]:
            segments = Segments(reach[:, times] % segment, segment) if segment else None
            y, state = _with_state(mixer, _call(mixer, "forward", self.x[:, times].contiguous(), segments, state))
            if not hasattr(mixer, "out"):
                return self._checked(mixer, "forward", y, times, self.width), state
            self._checked(mixer, "forward", y, times, y.shape[-1])
            return self._checked(mixer, "out", _call(mixer, "out", y), times, self.width), state

        return _try_state(mixer, read)

    def embedding(self, settings: Any) -> list[str]:
        embedding = self._build(settings, self.width, self.vocab_size)
        tokens = torch.randint(self.vocab_size, (_BATCH, _TIME)).to(self.x.device)
        inputs = tokens, self.x, torch.zeros_like(tokens, dtype=torch.bool)

        def read(times: slice, state: LayerState) -> tuple[Tensor, LayerState]:
            result = _call(embedding, "forward", *(tensor[:, times].contiguous() for tensor in inputs), state)
            y, state = _with_state(embedding, result)
            return self._checked(embedding, "forward", y, times, self.width), state

        return _try_state(embedding, read)

    def mlp(self, settings: Any) -> list[str]:
        mlp = self._build(settings, self.width)
        scale = [self.x.new_ones(self.width, dtype=torch.float32)] if getattr(mlp, "folds_scale", False) else []
        return self._try_each_position(mlp, self.width, *scale)

    def head(self, settings: Any) -> list[str]:
        rank = self.architecture.embedding_rank or self.width
        head, table = self._build(settings, self.width, self.vocab_size, rank), self._random(self.vocab_size, rank)
        self._try_each_position(head, self.vocab_size, table)
        flat, name = self.x[0], type(head).__name__  # the loss gives it no batch axis
        logits = _call(head, "forward", flat, table)
        if (factors := _call(head, "factors", flat, table)) is not None:
            x, weight = factors
            require(_agree(x @ weight.T, logits), f"{name}.factors must give the same logits as {name}.forward")
        return []

    def _try_each_position(self, module: nn.Module, width: int, *more: Tensor) -> list[str]:
        def read(times: slice) -> Tensor:
            y = _call(module, "forward", self.x[:, times].contiguous(), *more)
            return self._checked(module, "forward", y, times, width)

        alone = _agree(torch.cat([read(half) for half in _HALVES], 1), read(slice(None)))
        advice = "only a mixer may look at other positions"
        return [] if alone else [f"{type(module).__name__}.forward differs when a text is read in two pieces; {advice}"]

    def _build(self, settings: Any, *sizes: int) -> Any:
        """No weight stays at 0, which would hide what passes through it."""
        module = settings.build(*sizes)
        for parameter in module.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
        cast(module.to(self.runtime.torch_device), self.runtime.dtype)
        for part in module.modules():
            if isinstance(part, Part):
                _call(part, "select_kernels", self.runtime)
        return module

    def _checked(self, module: nn.Module, method: str, y: Any, times: slice, width: int) -> Tensor:
        name, wanted = f"{type(module).__name__}.{method}", (*self.x[:, times].shape[:2], width)
        require(isinstance(y, Tensor), f"{name} must return a tensor, not {type(y).__name__}")
        require(y.shape == wanted, f"{name} returned the shape {tuple(y.shape)}, where {wanted} is wanted")
        advice = "parameters outside nn.Linear and nn.Embedding stay float32, so end with .to(x.dtype)"
        require(y.dtype == self.x.dtype, f"{name} returned {y.dtype} for {self.x.dtype}; {advice}")
        return y

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.runtime.torch_device, self.runtime.dtype)


_TRIALS = {
    "mixer": _Trial.mixer,
    "model/embedding": _Trial.embedding,
    "model/mlp": _Trial.mlp,
    "model/head": _Trial.head,
}


def _try_state(module: nn.Module, read: Read) -> list[str]:
    """Only warnings, since a run that reads every window from no state does without all this."""
    name, (whole, _) = type(module).__name__, read(slice(None), None)
    first, state = read(_HALVES[0], None)
    second, _ = read(_HALVES[1], state)
    warnings = []
    if not _agree(first, whole[:, _HALVES[0]]):
        warnings.append(f"{name}.forward is not causal, or is random: its output changes when later tokens are cut off")
    elif not _agree(second[:, :2], whole[:, _HALVES[1]][:, :2]) or not _agree(second, whole[:, _HALVES[1]]):
        warnings.append(f"{name}.forward differs when a text is read in two pieces: its state leaves something out")
    try:
        empty = _call(module, "sampling_state", _BATCH, 1)
    except UserError as error:
        if not isinstance(error.__cause__, NotImplementedError | None):
            raise
        return warnings
    _check_state(module, "sampling_state", empty)
    if _shapes(read(slice(0, 1), empty)[1]) != _shapes(empty):
        warnings.append(f"{name}.sampling_state has other shapes than the state after a token, so it cannot sample")
    return warnings


def _call(module: nn.Module, method: str, *arguments: Any) -> Any:
    name = type(module).__name__
    written = hasattr(module, method) and getattr(type(module), method, None) is not nn.Module.forward
    require(written, f"{name} has no method {method}")
    try:
        return getattr(module, method)(*arguments)
    except Exception as error:
        raise UserError(f"{name}.{method} failed in a trial: {type(error).__name__}: {error}") from error


def _with_state(module: nn.Module, result: Any) -> tuple[Tensor, LayerState]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor)
    require(is_pair, f"{type(module).__name__}.forward must return a pair, (output, state)")
    _check_state(module, "forward", result[1])
    return result


def _check_state(module: nn.Module, method: str, state: Any) -> None:
    if state is None:
        return
    name = f"{type(module).__name__}.{method}"
    require(hasattr(state, "_fields"), f"{name} must return a NamedTuple or None as state, not {type(state).__name__}")
    for field, value in state._asdict().items():
        by_row = isinstance(value, Tensor) and value.shape[:1] == (_BATCH,)
        require(by_row, f"{name}: the state's {field} must be a tensor that starts with the batch axis")


def _shapes(state: LayerState) -> list[torch.Size]:
    return [tensor.shape for tensor in state or ()]


def _agree(found: Tensor, wanted: Tensor) -> bool:
    return bool((found.float() - wanted.float()).norm() <= _ROUNDING * wanted.float().norm())

"""Running someone else's language model, and leaving it as it was."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from pgolf.errors import UserError, require

Logits = Callable[[Tensor], Any]

ADVICE = "pass logits=, a function from tokens to logits"


class AnyModule:
    def __init__(self, module: nn.Module, logits: Logits | None) -> None:
        require(isinstance(module, nn.Module), f"the module must be a torch.nn.Module, not a {type(module).__name__}")
        is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
        require(not is_scripted, "the module holds TorchScript; pass it as it was before torch.jit")
        self.module = _unwrapped(module)
        self._forward = self.module if logits is None else logits
        if logits is None:
            _require_one_argument(self.module)
        state = self.module.state_dict(keep_vars=True)
        tied: dict[object, list[str]] = {}
        for name, tensor in state.items():
            advice = "make it a plain tensor, or leave it out of the state dict (persistent=False)"
            is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
            require(is_dense, f"{name} is no dense tensor; {advice}")
            require(not tensor.is_meta, f"{name} is on the meta device, and has no values")
            require(not nn.parameter.is_lazy(tensor), f"{name} is lazy, and has no values; run it once")
            tied.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), []).append(name)
        self.names = {names[0]: names for names in tied.values()}  # a tied tensor goes by the first of its names
        self.state = {name: state[name].detach().cpu().contiguous() for name in self.names}
        self.parameters: list[tuple[str, Tensor]] = [
            (name, tensor)
            for name, aliases in self.names.items()
            for tensor in dict.fromkeys(state[alias] for alias in aliases)  # twice, its gradient would count double
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            if tensor.itemsize > 1  # float8 is quantized already
        ]
        self.weights = sum(self.state[name].numel() for name in dict(self.parameters))
        require(self.parameters, "the module has no parameters")
        for name, parameter in self.parameters:
            require(parameter.detach().isfinite().all() or is_mask(parameter), f"{name} holds NaN or infinity")
        self.device = self.parameters[0][1].device
        devices = {str(parameter.device) for _, parameter in self.parameters}
        require(len(devices) == 1, f"the module is spread over {' and '.join(sorted(devices))}; move it to one device")
        require(self.device.type in ("cpu", "cuda"), f"the module is on {self.device}; move it to a CPU or to CUDA")
        self.is_wary = False  # whether it works on copies of what autograd would refuse, which takes time and memory
        self._autocast = torch.get_autocast_dtype(self.device.type), torch.is_autocast_enabled(self.device.type)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """From the modes that the caller has entered. All other methods run inside this."""
        on_device = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False), on_device:
            yield

    @contextmanager
    def borrowed(self, state: dict[str, Tensor] | None = None) -> Iterator[list[tuple[str, Tensor]]]:
        """The module as its user would run it, after loading any `state`; but eagerly, and with nothing left changed.

        It yields the parameters to take gradients for. An exception inside is told as the module's.
        """
        with ExitStack() as stack:
            stack.enter_context(_explained())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            stack.enter_context(setting(torch.backends.cudnn, "enabled", False))  # its RNN's backward needs training
            # A reentrant checkpoint refuses autograd.grad, and running its function plainly gives the same logits.
            stack.enter_context(setting(CheckpointFunction, "apply", lambda function, _, *inputs: function(*inputs)))
            stack.enter_context(_on_copies(self.module, {_memory(parameter) for _, parameter in self.parameters}))
            parameters = self.parameters
            if self.is_wary:
                ordinary = stack.enter_context(_Ordinary())
                parameters = [(name, ordinary.of(parameter)) for name, parameter in parameters]
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_copy_to_save, lambda saved: saved))
            for _, parameter in parameters:
                stack.enter_context(setting(parameter, "grad", None))
                stack.enter_context(setting(parameter, "requires_grad", True))
                stack.enter_context(setting(parameter, "data", parameter.data))
            stack.enter_context(_Undoing([parameter for _, parameter in parameters]))
            if state:  # in place, so that all views of a weight see it
                self.module.load_state_dict(state)
            self.module.eval()
            yield parameters

    def logits(self, tokens: Tensor) -> Tensor:
        """(tokens, vocabulary), in float32, under the autocast that the caller had. Only while it is borrowed."""
        with torch.autocast(self.device.type, *self._autocast, cache_enabled=False):
            output = self._forward(tokens.clone())
        output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
        if isinstance(output, tuple | list):
            output = output[0]
        is_real = isinstance(output, Tensor) and output.is_floating_point()
        found = f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        require(
            is_real and output.shape[:-1] in (tokens.shape, (tokens.numel(),)),
            f"tokens {tuple(tokens.shape)} gave {found}, not logits for each; {ADVICE}",
        )
        return output.flatten(0, -2).float()


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = f"the module cannot be run with gradients ({type(error).__name__}: {error})"
        raise UserError(f"{cause}; {ADVICE} that allows them, with plain attention and no cache") from error


class _Undoing(TorchDispatchMode):
    """Puts back what is written into `tensors`. Only those that are written into need a copy."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._unchanged = {_memory(tensor): tensor.untyped_storage() for tensor in tensors}
        self._saved: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        for number, argument in enumerate(func._schema.arguments if hasattr(func, "_schema") else []):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tree_leaves(args[number] if number < len(args) else (kwargs or {}).get(argument.name)):
                    if (storage := self._unchanged.pop(_memory(tensor), None)) is not None:
                        self._saved.append((storage, storage.clone()))
        return func(*args, **kwargs or {})

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        for storage, before in self._saved:
            storage.copy_(before)


class _Ordinary(TorchFunctionMode):
    """A copy stands in for each tensor that was made under inference_mode, wherever the module keeps it."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # the original is held, so that no other gets its id

    def of(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if tensor.is_inference() and id(tensor) not in self._copies:
                self._copies[id(tensor)] = tensor, tensor.detach().clone()
        return self._copies[id(tensor)][1] if id(tensor) in self._copies else tensor

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, options = tree_map_only(Tensor, self.of, (args, kwargs or {}))
        return func(*args, **options)


def _copy_to_save(tensor: Tensor) -> Tensor:
    """A recurrent model may overwrite a state that its backward pass needs. Weights are large, and stay as they are."""
    is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
    return tensor if is_weight else tensor.detach().clone()


def is_mask(tensor: Tensor) -> bool:
    """It has two values at most. Rounding would break a test for one of them, and it compresses well as it is."""
    if len(tensor.flatten()[:8].unique()) > 2:  # which spares five passes over nearly every weight
        return False
    return not tensor.numel() or bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


def _memory(tensor: Tensor | None) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor is not None and tensor.layout == torch.strided else None


def _require_one_argument(module: nn.Module) -> None:
    try:
        inspect.signature(module.forward).bind("tokens")
    except TypeError as error:
        raise UserError(f"the module cannot be called on tokens alone ({error}); {ADVICE}") from None


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


@contextmanager
def _on_copies(root: nn.Module, weights: set[int | None]) -> Iterator[None]:
    """Attributes, and the lists and dicts among them, are put back. Tensors are copies, unless they view `weights`."""
    holders: list[Any] = [module.__dict__ for module in root.modules()]
    holders += [value for holder in holders for value in holder.values() if type(value) in (list, dict)]
    contents, copy_of = [holder.copy() for holder in holders], cache(Tensor.clone)  # what was shared stays shared
    try:
        for holder, before in zip(holders, contents, strict=True):
            for key, value in before.items() if isinstance(before, dict) else enumerate(before):
                if type(value) is Tensor and _memory(value) not in weights:
                    holder[key] = copy_of(value)
        yield
    finally:
        for holder, before in zip(holders, contents, strict=True):
            holder.clear()
            if isinstance(before, dict):
                holder.update(before)
            else:
                holder.extend(before)

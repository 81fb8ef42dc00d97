"""A weight's role decides which optimizer trains it and how it is packed."""

from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from pgolf.errors import require

Role = Literal["matrix", "embedding", "scalar"]  # the first two are quantized; scalars are stored as float16
ModuleT = TypeVar("ModuleT", bound=nn.Module)


def with_role(module: ModuleT, role: Role) -> ModuleT:
    """Declare the role of `module.weight`, which has two axes, and return the module.

    Undeclared, an `nn.Linear`'s weight is a matrix, an `nn.Embedding`'s an embedding, and all else is a scalar.
    """
    name = type(module).__name__
    require(role in get_args(Role), f"with_role: {role!r} is not one of {', '.join(get_args(Role))}")
    weight = getattr(module, "weight", None)
    require(isinstance(weight, nn.Parameter) and weight.ndim == 2, f"with_role: {name} has no `weight` of two axes")
    module.weight_role = role  # type: ignore[assignment]
    return module


def role_of(module: nn.Module) -> Role:
    """That of its `weight`."""
    obvious = "scalar"
    if isinstance(module, nn.Linear):
        obvious = "matrix"
    elif isinstance(module, nn.Embedding):
        obvious = "embedding"
    role: Any = getattr(module, "weight_role", obvious)
    return role


def matrices_of(root: nn.Module) -> dict[str, Any]:
    """The modules whose `weight` is quantized."""
    return {name: module for name, module in root.named_modules() if role_of(module) != "scalar"}


def roles_of(root: nn.Module) -> dict[str, Role]:
    """Of every parameter, in the order of `named_parameters`."""
    declared = {module.weight: role_of(module) for module in matrices_of(root).values()}
    return {name: declared.get(parameter, "scalar") for name, parameter in root.named_parameters()}


def cast(root: nn.Module, dtype: torch.dtype) -> None:
    """Products and lookups take the activations' dtype, whatever their role. Other parameters stay float32."""
    for module in root.modules():
        if isinstance(module, nn.Linear | nn.Embedding) or role_of(module) != "scalar":
            module.to(dtype)

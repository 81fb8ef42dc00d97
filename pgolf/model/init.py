"""A model's first weights: drawn for training, or none at all until stored ones are loaded."""

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.model.architecture import Architecture
from pgolf.model.model import LanguageModel
from pgolf.model.parts import Matrix
from pgolf.model.prepare import select_kernels
from pgolf.system.runtime import Runtime

MAX_PARAMETERS = 1 << 30
_NORMAL_STD = 0.02  # of init=normal


def new_model(architecture: Architecture) -> LanguageModel:
    """The token embedding and each `Matrix` start as the architecture says, and all else as its author left it."""
    model = LanguageModel(architecture)
    nn.init.normal_(model.embed.weight, std=architecture.embedding_std)
    for matrix in (module for module in model.modules() if isinstance(module, Matrix)):
        if matrix.starts_at_zero:
            nn.init.zeros_(matrix.weight)
        elif architecture.init == "normal":
            nn.init.normal_(matrix.weight, std=_NORMAL_STD)
        elif architecture.init == "orthogonal":  # otherwise PyTorch's own, which is uniform
            nn.init.orthogonal_(matrix.weight)
    copy_untied_mlps(model)
    return model


def copy_untied_mlps(model: LanguageModel) -> None:
    """Start the MLPs of repeat visits from the first visit's."""
    for layer in model.layers:
        for mlp in layer.mlps[1:]:
            mlp.load_state_dict(layer.mlp.state_dict())


def meta_model(architecture: Architecture) -> LanguageModel:
    """The model with shapes only."""
    require(architecture.vocab_size, "model.vocab_size is not set")
    with torch.device("meta"):
        model = LanguageModel(architecture)
    size = model.count_parameters()
    require(size <= MAX_PARAMETERS, f"the model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}")
    return model


def load_weights(model: LanguageModel, weights: dict[str, Tensor]) -> LanguageModel:
    """Give a meta model its weights, each in the dtype that the model has for it."""
    tensors, wrong = model.state_dict(), misfits(weights, model)
    require(not wrong, f"the weights do not fit the model: {next(iter(wrong.values()), '')}")
    for name, _ in model.named_parameters():  # a buffer may be a mask, with infinities
        require(weights[name].isfinite().all(), f"{name} holds NaN or infinity")
    copies = {name: tensor.to(tensors[name].dtype, copy=True).contiguous() for name, tensor in weights.items()}
    model.load_state_dict(copies, assign=True)
    return model


def misfits(weights: dict[str, Tensor], model: LanguageModel) -> dict[str, str]:
    """By name, a sentence for each tensor that one of the two lacks, or has in another shape."""
    wanted, found = ({name: tuple(each[name].shape) for name in each} for each in (model.state_dict(), weights))
    return {
        name: f"{name} is {found.get(name, 'missing')}, where the model has {wanted.get(name, 'no such tensor')}"
        for name in wanted | found
        if found.get(name) != wanted.get(name)
    }


def kernel_names(architecture: Architecture, runtime: Runtime) -> dict[str, str]:
    """The back ends that the model would use."""
    return select_kernels(meta_model(architecture), runtime)

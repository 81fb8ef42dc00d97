"""Where and how the work runs. None of it is stored with a model."""

from dataclasses import dataclass
from typing import Literal

import torch

from pgolf.errors import require
from pgolf.settings import Settings


@dataclass(frozen=True)
class Runtime(Settings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    scan: str = "auto"
    compile: Literal["auto"] | bool = "auto"
    attention: Literal["auto", "triton", "flash", "plain"] = "auto"

    def check(self) -> None:
        require(self.device != "cuda" or torch.cuda.is_available(), "device=cuda, but PyTorch sees no CUDA device")

    @property
    def cuda(self) -> bool:
        return self.device != "cpu" and torch.cuda.is_available()

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.cuda else torch.device("cpu")

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name() if self.cuda else "CPU"

    @property
    def dtype(self) -> torch.dtype:
        """Of matrices and activations."""
        if self.precision == "auto":
            return torch.bfloat16 if self.cuda else torch.float32
        return getattr(torch, self.precision)

    @property
    def compiled(self) -> bool:
        return self.cuda if self.compile == "auto" else self.compile

    def rows(self, window: int) -> int:
        """How many windows to run at once outside training: 131,072 tokens on a GPU of 80 GB or more."""
        memory = torch.cuda.get_device_properties(self.torch_device).total_memory if self.cuda else 0
        tokens = 1 << (memory // 500_000).bit_length() >> 1  # rounded down to a power of two
        return max(1, min(max(4096, tokens), 131_072) // window)

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()

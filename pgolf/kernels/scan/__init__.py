"""The Mamba-3 scan, and the choice of its back end."""

import torch

from pgolf.errors import UserError
from pgolf.kernels.scan.interface import Scan, ScanShape, ScanState, ScanWeights
from pgolf.kernels.scan.reference import chunked_scan

__all__ = ["Scan", "ScanShape", "ScanState", "ScanWeights", "load_scan"]


def load_scan(name: str, shape: ScanShape, device: torch.device) -> tuple[str, Scan]:
    """The back end that `name` stands for, and its function. One that cannot serve is an error, never a fallback."""
    if name in ("auto", "chunked"):
        return "chunked", chunked_scan
    if name == "mamba_ssm":
        from pgolf.kernels.scan import upstream

        upstream.check(shape, device)
        return name, upstream.mamba_ssm_scan
    raise UserError(f"scan={name} is not a back end; choose auto, chunked or mamba_ssm")

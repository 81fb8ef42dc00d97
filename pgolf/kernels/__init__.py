"""Each operation as a plain reference, and fast back ends with its signature."""

from importlib.util import find_spec

import torch


def has_triton(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


def has_tiled_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Those of product.py, which take bfloat16 in rows of whole 16 bytes, on a Hopper GPU."""
    return has_triton(device) and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] == 9

"""A plug-in's mistake, told by its class and method."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pgolf.errors import UserError


@contextmanager
def trying(kind: type, method: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except UserError as error:
        raise UserError(f"{kind.__name__}.{method} {error}") from None
    except Exception as error:
        raise UserError(f"{kind.__name__}.{method} failed with {type(error).__name__}: {error}") from error

"""One process at a time writes to a run folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pgolf.errors import UserError
from pgolf.runs.layout import LOCK


@contextmanager
def locked(folder: Path, name: str = LOCK, wait: bool = False) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / name, timeout=-1 if wait else 0))
        except Timeout:
            raise UserError(f"another process is running in {folder}; wait for it, or choose another out=") from None
        except (NotImplementedError, OSError):
            pass  # some network file systems have no locks
        yield

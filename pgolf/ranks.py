"""Several processes on one job. Everything here also works with one process and no group."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor

from pgolf.errors import UserError, require
from pgolf.signals import Signals

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)  # the other ranks wait while the first tokenizes a corpus or packs the artifact


def grouped() -> bool:
    return dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(total: int) -> range:
    """This rank's part of `total` things. Parts are consecutive, and differ in length by at most one."""
    return range(total * rank() // count(), total * (rank() + 1) // count())


def add_up(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def from_first(work: Callable[[], T]) -> T:
    """Do `work` on the first rank alone. All ranks get its result, or its UserError or OSError."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (UserError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if isinstance(outcome[0], UserError | OSError):
        raise outcome[0]
    return outcome[0]


def launched_outside() -> bool:
    """Whether torchrun or its like started this process as one rank of many."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def launch(work: Callable[[], object], processes: int, cuda: bool) -> None:
    """Do `work` on every rank."""
    if launched_outside():
        as_rank(work, cuda, int(os.environ.get("LOCAL_RANK", 0)))
    elif processes == 1:
        work()
    else:
        with tempfile.TemporaryDirectory() as name:
            _spawn(work, processes, cuda, Path(name))


def _spawn(work: Callable[[], object], processes: int, cuda: bool, folder: Path) -> None:
    with Signals() as signals:
        children = mp.spawn(_spawned, (work, processes, cuda, folder), processes, join=False)
        signals.hold(pass_to=children.processes)
        try:
            while not children.join():
                pass
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            # The first failure seen may only be a peer's lost connection; what lies behind it is on disk.
            for mistake in folder.glob("mistake*"):
                raise UserError(mistake.read_text("utf-8")) from None
            if not (signals.received or (folder / "interrupted").exists()):
                require(isinstance(error, mp.ProcessRaisedException), f"a rank was lost: {error}")
                raise
        if (folder / "interrupted").exists():
            raise signals.interruption()


def _spawned(index: int, work: Callable[[], object], processes: int, cuda: bool, folder: Path) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // processes))
    try:
        as_rank(work, cuda, index, init_method=(folder / "store").as_uri(), rank=index, world_size=processes)
    except KeyboardInterrupt:  # which PyTorch would take for success
        (folder / "interrupted").touch()
    except (UserError, OSError) as error:
        (folder / f"draft{index}").write_text(str(error), "utf-8")
        (folder / f"draft{index}").rename(folder / f"mistake{index}")
        raise


def as_rank(work: Callable[[], object], cuda: bool, local_rank: int, **rendezvous: Any) -> None:
    if cuda:
        torch.cuda.set_device(local_rank)
    # Decisions travel as CPU tensors over Gloo, so that agreeing on one never waits for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=_PATIENCE, **rendezvous)
    work()
    add_up(torch.zeros(1))  # nobody leaves while another still talks
    dist.destroy_process_group()  # on success only: after a failure it would hide the cause behind a closed connection

"""From a job that Hydra has composed to the processes that run it."""

import gc
import json
import os
import sys
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pgolf import ranks
from pgolf.arms import Arms
from pgolf.attempts import owning
from pgolf.config import Job
from pgolf.errors import require
from pgolf.pool import Pool, slots_for
from pgolf.report.layout import RESULT
from pgolf.report.origin import Origin
from pgolf.report.overrides import key_of, origin_of
from pgolf.unused import refuse_unused


def launch(command: str, entry: str, config: DictConfig, arguments: list[str], arms: Arms, pool: Pool) -> float | None:
    """Returns the score, which is what Hydra's search plug-ins minimise."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    settings: Any = OmegaConf.to_container(config)
    overrides = arms.unforce(settings, list(hydra.overrides.task))
    origin = origin_of(hydra, command, overrides, arguments)
    job = Job(
        command,
        settings,
        given=[key_of(override) for override in overrides],
        sweep=Path(hydra.sweep.dir).absolute() if hydra.mode == RunMode.MULTIRUN else None,
        config_dirs=[Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"],
    ).in_folder(folder)
    try:
        refuse_unused(command, job.given, [settings, *arms.defaults.values()])
        if "submitit" in hydra.launcher["_target_"] and job.sweep:
            _make_tasks_ranks()
        else:  # Hydra moves a rank that fails on to the next arm, where its sums would mix with the others'
            require(not (job.sweep and ranks.launched_outside()), "a sweep cannot run under torchrun; use nproc=")
        if job.launch.parallel:
            pool.start(partial(run_job, job, entry, origin), folder, _slots(job, job.launch.parallel, hydra))
            return None
        run_job(job, entry, origin)
    except Exception as error:
        if job.sweep:  # Hydra goes on with the other arms, and in the end raises only the first failure
            print(f"{folder.name} failed: {error}", file=sys.stderr)
            _release(error)
        raise
    return json.loads((folder / RESULT).read_bytes()).get("val_bpb") if (folder / RESULT).exists() else None


def run_job(job: Job, entry: str, origin: Origin) -> None:
    if job.command == "plan":  # its nproc is that of the run to come, perhaps on another machine
        return resolve_name(entry)(job)
    work, cuda = partial(resolve_name(entry), job), job.runtime.cuda
    if ranks.launched_outside():
        require(job.launch.nproc == 1, "the launcher has already started the ranks; set nproc=1, or leave it out")
        _check_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), cuda)
        ranks.launch(partial(_run_outside, job, entry, origin), 1, cuda)
    else:
        with owning(job.folder, origin):
            _check_gpus(job.launch.nproc, cuda)
            ranks.launch(work, job.launch.nproc, cuda)


def _run_outside(job: Job, entry: str, origin: Origin) -> None:
    """Under torchrun, the first rank owns the folder. Ranks disagree on the time, and so on the default one."""
    folder = ranks.from_first(lambda: job.folder)
    if folder != job.folder:
        with suppress(OSError):
            job.folder.rmdir()  # Hydra made it
    with ExitStack() as stack:
        ranks.from_first(lambda: stack.enter_context(owning(folder, origin)))
        resolve_name(entry)(job.in_folder(folder))


def _check_gpus(processes: int, cuda: bool) -> None:
    gpus = torch.cuda.device_count()
    require(
        not cuda or processes <= gpus, f"{processes} ranks, but there are {gpus} GPUs; device=cpu runs ranks on CPUs"
    )


def _slots(job: Job, parallel: int, hydra: HydraConf) -> list[dict[str, str]]:
    require(job.sweep, "parallel= is for the arms of a sweep; nproc= gives one run several GPUs")
    plain = hydra.launcher["_target_"].endswith("BasicLauncher") and hydra.sweeper["_target_"].endswith("BasicSweeper")
    require(plain, "parallel= cannot be combined with another hydra/launcher or hydra/sweeper")
    gpus = torch.cuda.device_count() if job.runtime.cuda else None
    return slots_for(parallel, job.launch.nproc, gpus, torch.get_num_threads())


def _make_tasks_ranks() -> None:
    """Describe this task of a submitit job as torchrun would."""
    import submitit

    environment = submitit.JobEnvironment()
    if environment.num_tasks > 1:
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        if environment.num_nodes == 1:  # a machine's own name does not always resolve
            os.environ["MASTER_ADDR"] = "127.0.0.1"


def _release(error: BaseException | None) -> None:
    """Hydra keeps the error to the end of the sweep, and its frames would keep the arm's GPU memory."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
    gc.collect()

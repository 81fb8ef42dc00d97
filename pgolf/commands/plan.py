"""`pgolf plan`."""

from dataclasses import replace

import torch

from pgolf.config import Job
from pgolf.errors import require
from pgolf.pipeline import check_training
from pgolf.planning import inputs, sizing
from pgolf.planning.plan import PLAN, Plan
from pgolf.planning.rehearsal import rehearse
from pgolf.progress import log, logging_to

_GPU_ONLY = {"device": ["cuda"], "scan": ["triton", "mamba_ssm"], "attention": ["triton", "flash"]}


def run(job: Job) -> None:
    measure, ranks = job.settings["measure"], job.launch.nproc
    require(isinstance(measure, bool), f"measure must be true or false, not {measure!r}")
    require(job.resume is None, "plan is for a run from its start; leave resume out")
    with logging_to(job.folder / "plan.log"):
        if job.settings["device"] == "cuda" and not measure and not torch.cuda.is_available():
            job = _without_gpu(job)
        config = job.build()
        model = check_training(config, ranks)
        model = inputs.with_vocabulary(config, model)
        with Plan(job.folder / PLAN, ranks) as plan:
            sizing.size_up(plan, config, model, inputs.training_tokens(config))
            if measure and not plan.problems:
                rehearse(plan, config, model.architecture)
        require(not plan.problems, "\n".join(plan.problems))
        hint = "" if measure else " measure=true would project its clocks and memory."
        log.info(f"Nothing was found that stops this run.{hint} The figures are in {plan.path}")


def _without_gpu(job: Job) -> Job:
    """The machine that plans need not be the one that trains."""
    unavailable = [key for key, values in _GPU_ONLY.items() if job.settings[key] in values]
    log.info(f"Not checked without a GPU: {', '.join(f'{key}={job.settings[key]}' for key in unavailable)}")
    return replace(job, settings=job.settings | dict.fromkeys(unavailable, "auto"))

"""The steps of the full-size run, which a scaled one follows from. A step is timed once for all runs with its work."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from pgolf.errors import UserError, require
from pgolf.formats.registry import targets_in
from pgolf.model.architecture import Architecture
from pgolf.model.init import new_model
from pgolf.pipeline import resume
from pgolf.pipeline.config import RUNTIME_KEYS, Config, Job
from pgolf.pipeline.inputs import check_training
from pgolf.pipeline.stages import fitting_in_memory
from pgolf.planning import stages, synthetic_text
from pgolf.planning.measure import free_memory, project_steps, training_text
from pgolf.planning.plan import with_vocabulary
from pgolf.planning.scale import with_scaled_batch, with_scaled_settings
from pgolf.rules import RECORD_RANKS
from pgolf.runs.folder import locked, read_config, reading, write_json
from pgolf.runs.identity import INCIDENTAL, MENDABLE, differences, flattened, is_within
from pgolf.system import ranks
from pgolf.system.files import fingerprint
from pgolf.system.progress import log

_DOCUMENTS = 2000  # of the made-up text
_PACKAGES = "kernels", "model", "system", "training"  # whose code a step runs
# These leave the work of a step as it is, so arms that differ in nothing else get the very same steps.
_SAME_WORK = {
    "model": "init embedding_std mlp_slope mlp.slope",
    "train": "steps seconds loop_from lr_schedule warmdown_steps warmdown_share min_rate warmup_steps rewarm_steps "
    "ema_decay averaging.decay loader.seed",
    "optim": "matrix_lr embedding_lr scalar_lr weight_decay embedding_decay scalar_decay decay_schedule adam_betas "
    "momentum momentum_start momentum_steps matrix.momentum matrix.momentum_start matrix.momentum_steps",
    **dict.fromkeys(("optim.matrix", "optim.embedding", "optim.scalar"), "lr weight_decay betas"),
}


def needs_timing(config: Config) -> bool:
    """Whether the clock may end the full-size run. A CPU that is given steps says nothing about that."""
    return config.train.seconds is not None and (config.train.steps is None or config.runtime.cuda)


def scaled(job: Job) -> Job:
    """The job that `scale` makes of a full-size one. All ranks call this."""
    config = job.config
    require(config.optim, "optim is not set")
    _check_batches(config, ranks.world_size())
    if earlier := ranks.on_rank0(lambda: _derived_earlier(job)):
        step_ms = earlier["step_ms"]
    else:
        step_ms = _step_ms(job) if needs_timing(config) else None
    seconds = [ms / 1000 for ms in step_ms] if step_ms else [0.0] * len(config.train.stages())
    full_steps = project_steps(config.train, seconds)
    config = with_scaled_settings(config, full_steps, step_ms)
    return replace(job, config=config, notes=_described(config))


def _check_batches(config: Config, processes: int) -> None:
    config.train.rows(1)
    try:
        with_scaled_batch(config).train.rows(processes)
    except UserError as error:
        raise UserError(f"at scale={config.plain['scale']:g}, {error}") from None


def _described(config: Config) -> list[str]:
    derived = dict(flattened(config.plain["derived"]))
    full_size = f"{derived.pop('full_steps'):,} steps"
    if step_ms := derived.pop("step_ms"):
        full_size += f" on {RECORD_RANKS} ranks, by stage of " + ", ".join(f"{ms:.1f}" for ms in step_ms) + " ms"
    heading = f"At full size the run has {full_size}. For scale={config.plain['scale']:g} it has:"
    return [heading, *(f"  {key}={json.dumps(value, separators=(',', ':'))}" for key, value in derived.items())]


def _derived_earlier(job: Job) -> dict[str, Any] | None:
    """So that a run goes on exactly, on another machine too. An attempt with another schedule is refused later."""
    earlier = resume.earlier_attempt(job) if job.command == "train" else None
    stored = read_config(earlier) if earlier else {}
    was, now = ({"train": settings.get("train")} for settings in (stored, job.settings))
    return None if differences(was, now, INCIDENTAL + MENDABLE) else stored.get("derived")


def _step_ms(job: Job) -> list[float]:
    """Of a step in each stage, on one of the full-size run's ranks."""
    config = _shared_by_all_ranks(job.config)
    architecture = with_vocabulary(config, check_training(config, RECORD_RANKS, job.config_dirs)).architecture

    def stored() -> list[float]:
        path = config.cache / "step_times" / f"{_fingerprint_of_work(job, architecture)}.json"
        with locked(path.parent, f".{path.stem}.lock", wait=True):  # parallel arms wait for the first
            if not path.exists():
                log.info(f"Timing a step at full size, once for all runs with the same work. It is kept in {path}")
                write_json(path, {"step_ms": _timed(config, architecture)})
        with reading(path) as text:
            return [float(ms) for ms in json.loads(text)["step_ms"]]

    return ranks.on_rank0(stored)


def _shared_by_all_ranks(config: Config) -> Config:
    """With too few windows for that, a model that has segments can as well have shorter ones."""
    schedule = config.train
    if config.model.segment and schedule.batch_tokens < RECORD_RANKS * schedule.window:
        schedule = replace(schedule, window=schedule.batch_tokens // RECORD_RANKS).fitted_to(config.model)
    return replace(config, train=schedule)


def _timed(config: Config, architecture: Architecture) -> list[float]:
    free_memory(config.runtime)
    torch.manual_seed(0)
    model = new_model(architecture)
    vocab_size = model.embed.num_embeddings
    text = synthetic_text.validation(vocab_size, architecture.bos, _DOCUMENTS)
    with ranks.alone(), training_text(text, vocab_size) as tokens, fitting_in_memory("training", config):
        seconds = stages.training(model, tokens, config, RECORD_RANKS).each
    free_memory(config.runtime)
    return [round(1000 * each, 3) for each in seconds]


def _fingerprint_of_work(job: Job, architecture: Architecture) -> str:
    """Of the settings, the code and the device."""
    config, schedule = job.config, job.config.train
    idle = [*INCIDENTAL, *(f"{group}.{key}" for group, keys in _SAME_WORK.items() for key in keys.split())]
    idle += [f"model.mixers.{letter}.query_gain" for letter in architecture.mixers]
    settings = {key: config.plain[key] for key in ("model", "train", "optim", *RUNTIME_KEYS)}
    decisive = sorted((key, repr(value)) for key, value in flattened(settings) if not is_within(key, idle))
    kinds = [schedule.stage(start) for start, _ in schedule.stages()]
    sources = {file for name in _PACKAGES for file in (Path(__file__).parents[1] / name).rglob("*.py")}
    sources |= {Path(inspect.getfile(resolve_name(target))) for target in targets_in(settings)}
    machine = config.runtime.device_name, torch.__version__
    return fingerprint(decisive, kinds, schedule.averaging.is_off, architecture.vocab_size, machine, *sorted(sources))

"""A job from its config to its results: everything is checked, and then the stages run in order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pgolf import ranks
from pgolf.attempts import take_over, work_in
from pgolf.checkpoint import Checkpoint, check_vocabulary, checksum, fill, outline
from pgolf.config import Config, Job
from pgolf.data.shards import TokenStream
from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError, require
from pgolf.files import fingerprint, remove_drafts, write_atomically
from pgolf.loading import load_checkpoint
from pgolf.model.language_model import LanguageModel
from pgolf.progress import log, logging_to
from pgolf.published import read_published
from pgolf.report.layout import CONFIG, CURVES, LOCK, LOG
from pgolf.report.loggers import Mirror
from pgolf.report.origin import Origin
from pgolf.report.results import Results
from pgolf.runtime import Runtime
from pgolf.scoring.score import Validation
from pgolf.stages import Stages
from pgolf.unused import dormant

_OPEN_VOCABULARY = 1024  # pieces of a trained tokenizer, where the model leaves the number open
_SAMPLES = 256


def run(job: Job) -> None:
    """One rank's part of a job."""
    with ExitStack() as stack:
        folder, earlier = job.folder, ranks.from_first(lambda: _earlier_attempt(job))
        blind = ranks.add_up(torch.tensor(int(not (folder / LOCK).exists()))).item()
        require(not blind, f"{blind} ranks cannot see {folder}; out= must be on a file system that all nodes share")
        # A folder that holds a run is left as it is until that has proved to be this run.
        with _logging(None if earlier else folder):
            if job.command == "import":
                return _import(job)
            work = _prepare(job)
        result = ranks.from_first(lambda: earlier and take_over(earlier, folder, work.config.plain, work.inputs)) or {}
        if result.get("finished"):
            with _logging(None):
                return log.info(f"{folder} has already finished")
        if earlier and ranks.rank() == 0:
            stack.enter_context(Origin.read(folder).recording(folder))
        with _logging(folder):
            _run_stages(job, work, result)


class _Work(NamedTuple):
    config: Config
    checkpoint: Checkpoint
    text: Validation
    tokens: TokenStream | None
    inputs: str  # a fingerprint of all that the run reads


def _prepare(job: Job) -> _Work:
    training = job.command == "train"
    config, checkpoint = _new_model(job) if training else stored_model(job)
    require(config.eval, "eval is not set")
    assert checkpoint.tokenizer and config.eval
    reads_training_text = training or (config.quant and config.quant.reads_training_text)
    if reads_training_text or "data.train" in job.given:
        config.data.check_splits(config.cache)
    text = Validation.read(
        config.data.tokens("val", checkpoint.tokenizer, config.cache), checkpoint.tokenizer, config.eval.max_docs
    )
    tokens = config.data.tokens("train", checkpoint.tokenizer, config.cache) if reads_training_text else None
    schedule = replace(config.train, log_every=1, save_seconds=None)
    source = (config.seed, schedule) if training else checksum("", checkpoint.model.state_dict())
    texts = checkpoint.tokenizer.sha256, text.input_fingerprint, tokens and _sample(tokens)
    return _Work(config, checkpoint, text, tokens, fingerprint(checkpoint.model.architecture, source, *texts))


def _run_stages(job: Job, work: _Work, earlier: dict[str, Any]) -> None:
    config, checkpoint, text, tokens, inputs = work
    assert config.eval
    with _stages(job, config, checkpoint.model, earlier) as stages:
        stages.results.note(inputs=inputs)
        if tokens and config.optim:
            checkpoint = stages.train(checkpoint, tokens, config.train, config.optim)
        name = "float" if checkpoint.artifact_bytes is None else "source" if config.quant else "quantized"
        if config.quant:
            stages.score(name, checkpoint, text, config.eval)
            with stages.fitting_in_memory("quantizing", "quant.calibration.window or quant.calibration.sequences"):
                name, checkpoint = "quantized", stages.quantize(checkpoint, config.quant, tokens)
        if config.ttt:
            stages.score(name, checkpoint, text, config.eval)
            name = "ttt"
        stages.score(name, checkpoint, text, config.eval, config.ttt, config.blend)


def check_training(config: Config, ranks: int) -> LanguageModel:
    """All checks that need no data, since tokenizing can take minutes. Returns the model's outline."""
    require(config.optim, "optim is not set")
    require(config.eval, "eval is not set")
    config.train.rows(ranks)
    model = outline(replace(config.model, vocab_size=config.model.vocab_size or _OPEN_VOCABULARY))
    _check(config, model)
    return model


def _new_model(job: Job) -> tuple[Config, Checkpoint]:
    config = job.build()
    size = check_training(config, ranks.count()).embed.num_embeddings
    config.data.check_splits(config.cache)
    tokenizer = config.data.load_tokenizer(size, config.cache)
    check_vocabulary(config.model, tokenizer)
    model = outline(replace(config.model, vocab_size=config.model.vocab_size or tokenizer.size))
    return config, Checkpoint(model, config.data, config.train.window, tokenizer.sha256, tokenizer)


def stored_model(job: Job) -> tuple[Config, Checkpoint]:
    stored = load_checkpoint(job.checkpoint, job.tokenizer, job.config_dirs, prefer_float=job.command == "quantize")
    require(stored.tokenizer, f"the tokenizer of {job.checkpoint} is not beside it; name it with data.tokenizer=FILE")
    config = job.build(stored)
    architecture = replace(config.model, vocab_size=config.model.vocab_size or stored.model.architecture.vocab_size)
    model = fill(outline(architecture), stored.model.state_dict())
    _check(config, model)
    return config, replace(stored, model=model, data=config.data, window=config.train.window)


def _import(job: Job) -> None:
    config = job.build()
    checkpoint = Checkpoint(read_published(job.checkpoint, config.model), config.data, config.train.window, None)
    if config.data.tokenizer:
        checkpoint = checkpoint.with_tokenizer(Tokenizer.read(config.data.tokenizer))
    with _stages(job, config, checkpoint.model, {}) as stages:
        stages.save(checkpoint)


def _check(config: Config, model: LanguageModel) -> None:
    if config.quant:
        config.quant.check_model(model)
    if config.ttt and config.eval:
        config.ttt.check_with(model, config.eval)
    model.kernel_names(config.runtime)


def _earlier_attempt(job: Job) -> Path | None:
    """The folder of the attempt that this job goes on from, if any."""
    folder, resume = job.folder, job.resume
    if name := work_in(folder):
        going_on = (job.sweep and job.command != "import") or (resume and resume.samefile(folder))
        advice = f", or go on with resume={folder}" if job.command == "train" else ""
        require(going_on, f"{folder} already holds a run's {name}; choose another out={advice}")
        return folder
    (folder / CURVES).unlink(missing_ok=True)  # of an attempt that ended before it had saved anything
    remove_drafts(folder)
    return resume if resume and work_in(resume) else None


def _sample(tokens: TokenStream) -> bytes:
    """Enough to tell two streams apart, where hashing billions of tokens would take a minute."""
    starts = (part * len(tokens) // _SAMPLES for part in range(_SAMPLES))
    return b"".join([str(len(tokens)).encode(), *(tokens.read(start, 1024).tobytes() for start in starts)])


@contextmanager
def _logging(folder: Path | None) -> Iterator[None]:
    with logging_to(folder / LOG if folder else None):
        try:
            yield
        except UserError as error:
            log.error(f"Error: {error}")
            raise


@contextmanager
def _stages(job: Job, config: Config, model: LanguageModel, earlier: dict[str, Any]) -> Iterator[Stages]:
    ranks.from_first(lambda: write_atomically(job.folder / CONFIG, config.yaml.encode()))
    logger = config.logger if ranks.rank() == 0 else None
    with logger.open(job.folder, job.command, config.plain, job.sweep) if logger else nullcontext(Mirror()) as mirror:
        for line in dormant(job.given, config.plain):
            log.warning(line)
        results = Results(job.folder, mirror)
        results.note(**_announce(model, config.runtime))
        yield Stages(results, config.runtime, config.seed, job.sweep, job.config_dirs, earlier)
        results.finish()


def _announce(model: LanguageModel, runtime: Runtime) -> dict[str, object]:
    parameters, kernels = sum(parameter.numel() for parameter in model.parameters()), model.kernel_names(runtime)
    log.info(f"{parameters:,} parameters, on {ranks.count()} × {runtime.device_name} in {runtime.dtype}")
    log.info("Back ends: " + ", ".join(f"{operation}={name}" for operation, name in kernels.items()))
    return {"parameters": parameters, "ranks": ranks.count(), "device": runtime.device_name, "kernels": kernels}

"""A job from top to bottom: prepare, train, pack, score."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError
from pgolf.formats import VERSION
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.loading import CHECKPOINT
from pgolf.formats.published import read_published
from pgolf.formats.registry import with_names
from pgolf.model.init import kernel_names
from pgolf.model.model import LanguageModel
from pgolf.pipeline import resume, stage_cache, stages
from pgolf.pipeline.config import Job
from pgolf.pipeline.inputs import Inputs, prepare
from pgolf.runs.folder import LOG, write_config
from pgolf.runs.recorder import Logger, Recorder
from pgolf.runs.result import Result
from pgolf.system import ranks
from pgolf.system.progress import log, logging_to


def run(job: Job) -> None:
    """One rank's part of `pgolf train`, `quantize` or `eval`."""
    earlier = ranks.on_rank0(lambda: resume.earlier_attempt(job))
    has_begun = ranks.on_rank0(lambda: resume.has_begun(job.folder))
    with _logging_errors(None if has_begun else job.folder):
        inputs = prepare(job)
        so_far = ranks.on_rank0(lambda: resume.take_over(earlier, job, inputs))
        if so_far.finished:
            log.info(f"{job.folder} has already finished")
            return
    with _recording(job, inputs.checkpoint.model, _known(job, inputs)) as recorder:
        _run_stages(job, inputs, recorder, so_far)


def _known(job: Job, inputs: Inputs) -> Result:
    """What the result says of the run before any stage."""
    text, tokenizer, overlap = inputs.text, inputs.checkpoint.tokenizer, inputs.checkpoint.overlap
    assert tokenizer and overlap
    return Result(
        inputs=inputs.fingerprint,
        val_fingerprint=text.fingerprint,
        val_text=text.text_fingerprint(tokenizer),
        overlap=overlap.share,
        init=str(job.config.plain["init"]) if job.parent else None,
        scale=job.config.plain.get("scale"),
    )


def _run_stages(job: Job, inputs: Inputs, recorder: Recorder, so_far: Result) -> None:
    """Each stage ends with a score, so that the report can tell what it changed."""
    config, checkpoint, text = job.config, inputs.checkpoint, inputs.text
    stage = "float"
    if job.stored is None:
        checkpoint = resume.train(job, inputs, recorder, so_far)
    elif checkpoint.artifact_bytes:
        stage = "source" if config.quant else "quantized"

    if config.quant:
        recorder.scored(stage, stage_cache.score(job, checkpoint, text))
        calibrated = stage_cache.calibrate(job, checkpoint, inputs.tokens)
        packed = stages.pack(job, checkpoint, calibrated.statistics)
        recorder.packed(calibrated, packed)
        stage, checkpoint = "quantized", packed.checkpoint
        del calibrated  # gigabytes of the GPU's memory

    if config.ttt:
        recorder.scored(stage, stage_cache.score(job, checkpoint, text))
        stage, scored = "ttt", stages.score(config, checkpoint, text, config.ttt, config.blend)
    else:
        scored = stage_cache.score(job, checkpoint, text, config.blend)
    recorder.scored(stage, scored)

    if config.blend:
        recorder.scored("blend", stages.blend(config, text, scored, checkpoint.model.embed.num_embeddings))


def import_published(job: Job, weights: Path) -> None:
    """`pgolf import`: a published script's weights become a run folder with a checkpoint."""
    config = job.config
    ranks.on_rank0(lambda: resume.earlier_attempt(job))
    checkpoint = Checkpoint(read_published(weights, config.model), config.data, config.train.window, None)
    if config.data.tokenizer:
        checkpoint = checkpoint.with_tokenizer(Tokenizer.read(config.data.tokenizer))
    with _recording(job, checkpoint.model, Result()):
        ranks.on_rank0(lambda: checkpoint.save(job.folder / CHECKPOINT))


@contextmanager
def _logging_errors(folder: Path | None) -> Iterator[None]:
    with logging_to(folder / LOG if folder else None):
        try:
            yield
        except UserError as error:
            log.error(f"Error: {error}")
            raise


@contextmanager
def _recording(job: Job, model: LanguageModel, known: Result) -> Iterator[Recorder]:
    """The run has finished if the block ends without an error."""
    config, folder, is_first = job.config, job.folder, ranks.rank() == 0
    with ExitStack() as stack:
        if is_first:
            stack.enter_context(job.invocation.recording(folder))
        stack.enter_context(_logging_errors(folder))
        ranks.on_rank0(lambda: write_config(folder, _as_stored(job)))
        logger = Logger()
        if config.logger and is_first:
            logger = stack.enter_context(config.logger.open(folder, job.command, job.settings, job.sweep))
        recorder = Recorder(folder, logger, _announce(job, model, known))
        try:
            yield recorder
        except UserError as error:
            if not (folder / CHECKPOINT).exists():
                raise
            advice = f"to go on from it, train with resume={shlex.quote(str(folder))}"
            raise UserError(f"{error}. The trained model is kept: {advice}") from None
        recorder.finish()


def _as_stored(job: Job) -> dict[str, Any]:
    """Version 1 gave plug-ins no names, and a report must find its runs alike whether or not they went on later."""
    return job.settings if job.invocation.version == VERSION else with_names("", job.config.plain, config_dirs=())


def _announce(job: Job, model: LanguageModel, known: Result) -> Result:
    runtime = job.config.runtime
    parameters = model.count_parameters()
    kernels = kernel_names(model.architecture, runtime)
    for warning in job.warnings:
        log.warning(warning)
    for note in job.notes:
        log.info(note)
    log.info(f"{parameters:,} parameters, on {ranks.world_size()} × {runtime.device_name} in {runtime.dtype}")
    log.info("Back ends: " + ", ".join(f"{operation}={name}" for operation, name in kernels.items()))
    return replace(known, parameters=parameters, ranks=ranks.world_size(), device=runtime.device_name, kernels=kernels)

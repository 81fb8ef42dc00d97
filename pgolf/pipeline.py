"""A job from its config to its results: everything is checked, and then the stages run in order."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pgolf import ranks
from pgolf.checkpoint import Checkpoint, check_vocabulary, fill, outline
from pgolf.config import Config, Job
from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError, require
from pgolf.files import write_atomically
from pgolf.loading import ARTIFACT, CHECKPOINT, load_checkpoint
from pgolf.model.language_model import LanguageModel
from pgolf.progress import log, logging_to
from pgolf.published import read_published
from pgolf.report.loggers import Mirror
from pgolf.report.results import RESULT, Results
from pgolf.runtime import Runtime
from pgolf.scoring.score import Validation
from pgolf.stages import Stages

_OPEN_VOCABULARY = 1024  # pieces of a trained tokenizer, where the model leaves the number open


def run(job: Job) -> None:
    """One rank's part of a job."""
    job = job.in_folder(ranks.from_first(lambda: _claim(job.folder)))  # under torchrun, ranks disagree on the time
    with logging_to(job.folder / "run.log"):
        try:
            (_import if job.command == "import" else _run_stages)(job)
        except UserError as error:
            log.error(f"Error: {error}")
            raise


def _run_stages(job: Job) -> None:
    training = job.command == "train"
    config, checkpoint = _new_model(job) if training else stored_model(job)
    assert checkpoint.tokenizer and config.eval
    reads_training_text = training or (config.quant and config.quant.reads_training_text)
    if reads_training_text:
        config.data.check_splits(config.cache)
    text = Validation.read(
        config.data.tokens("val", checkpoint.tokenizer, config.cache), checkpoint.tokenizer, config.eval.max_docs
    )
    tokens = config.data.tokens("train", checkpoint.tokenizer, config.cache) if reads_training_text else None

    with _stages(job, config, checkpoint.model) as stages:
        if tokens and config.optim:
            checkpoint = stages.train(checkpoint, tokens, config.train, config.optim)
        name = "float" if checkpoint.artifact_bytes is None else "source" if config.quant else "quantized"
        if config.quant:
            stages.score(name, checkpoint, text, config.eval)
            name, checkpoint = "quantized", stages.quantize(checkpoint, config.quant, tokens)
        if config.ttt:
            stages.score(name, checkpoint, text, config.eval)
            name = "ttt"
        stages.score(name, checkpoint, text, config.eval, config.ttt, config.blend)


def _new_model(job: Job) -> tuple[Config, Checkpoint]:
    config = job.build()
    config.train.rows(ranks.count())
    config.data.check_splits(config.cache)
    size = config.model.vocab_size or _OPEN_VOCABULARY
    _check(config, outline(replace(config.model, vocab_size=size)))  # tokenizing can take minutes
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
    with _stages(job, config, checkpoint.model) as stages:
        stages.save(checkpoint)


def _check(config: Config, model: LanguageModel) -> None:
    if config.quant:
        config.quant.check_model(model)
    if config.ttt and config.eval:
        config.ttt.check_with(model, config.eval)
    model.kernel_names(config.runtime)


def _claim(folder: Path) -> Path:
    for name in (RESULT, CHECKPOINT, ARTIFACT):
        require(not (folder / name).exists(), f"{folder} already holds a run's {name}; choose another out=")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def _stages(job: Job, config: Config, model: LanguageModel) -> Iterator[Stages]:
    ranks.from_first(lambda: write_atomically(job.folder / "config.yaml", config.yaml.encode()))
    logger = config.logger if ranks.rank() == 0 else None
    with logger.open(job.folder, job.command, config.plain, job.sweep) if logger else nullcontext(Mirror()) as mirror:
        results = Results(job.folder, mirror)
        results.note(**_announce(model, config.runtime))
        yield Stages(results, config.runtime, config.seed, job.sweep, job.config_dirs)
        results.finish()


def _announce(model: LanguageModel, runtime: Runtime) -> dict[str, object]:
    parameters, kernels = sum(parameter.numel() for parameter in model.parameters()), model.kernel_names(runtime)
    log.info(f"{parameters:,} parameters, on {ranks.count()} × {runtime.device_name} in {runtime.dtype}")
    log.info("Back ends: " + ", ".join(f"{operation}={name}" for operation, name in kernels.items()))
    return {"parameters": parameters, "ranks": ranks.count(), "device": runtime.device_name, "kernels": kernels}

"""A plan: what has been found out about a run, and the part of that which takes only arithmetic.

Files are read where they are already here. Nothing is downloaded or tokenized, and none is needed.
"""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pgolf.data.shards import SHARD_TOKENS, TokenStream
from pgolf.data.sources import Shards
from pgolf.data.tokenizer import Tokenizer
from pgolf.errors import UserError
from pgolf.formats.checkpoint import check_vocabulary
from pgolf.model.init import meta_model
from pgolf.model.model import LanguageModel
from pgolf.pipeline.config import Config
from pgolf.planning.scale import outlasting
from pgolf.quant.quantizer import shortage
from pgolf.rules import CAP, CLOCK_SECONDS, RECORD_RANKS
from pgolf.runs.folder import write_json
from pgolf.runs.identity import value_at
from pgolf.system.progress import log
from pgolf.training.config import TrainConfig

PLAN = "plan.json"
_ANY_VOCABULARY = 2**16  # only the shards' headers are read


@dataclass(frozen=True)
class Cost:
    """Of one stage, on one rank."""

    seconds: float
    warmup_seconds: float = 0.0  # compiling on random tokens, which is on no clock
    peak_gib: float = 0.0


@dataclass
class Figures:
    """Those of plan.json, which is written even if the plan fails. Each is None until it is known."""

    parameters: int | None = None
    bits_per_weight: float | None = None  # under the cap
    budget_bytes: int | None = None  # the lower of the cap and quant.max_bytes
    tokens_per_step: int | None = None
    tokens_per_rank: int | None = None  # on the busiest rank
    available_tokens: int | None = None  # known for FineWeb, and for shards that are here
    training_tokens: int | None = None  # that the run needs
    epochs: float | None = None  # the ratio of those two

    # What only measuring tells.
    device: str | None = None
    val_targets: int | None = None
    communication: str | None = None  # the link that is assumed
    steps: int | None = None
    step_ms: float | None = None  # the mean
    loop_off_ms: float | None = None  # a step at the run's start
    loop_on_ms: float | None = None  # and at its end
    communication_ms: float | None = None  # a part of each step
    train_seconds: float | None = None  # the two customary clocks
    eval_seconds: float | None = None
    lora_seconds: float | None = None  # with LoRA, this and its global phase are parts of the second clock
    global_seconds: float | None = None
    peak_gib: float | None = None  # the most that any stage's tensors take; on a CPU, the process's resident peak
    device_gib: float | None = None
    stages: dict[str, Cost] = field(default_factory=dict)


@dataclass
class Plan:
    """As a context, it writes its figures at the end, also those from before a stage that failed."""

    path: Path
    ranks: int
    figures: Figures = field(default_factory=Figures)
    problems: list[str] = field(default_factory=list)  # each names the override that fixes it

    def report(self, topic: str, finding: str, **figures: Any) -> None:
        log.info(f"{topic:<17}{finding}")
        self.figures = replace(self.figures, **figures)

    def __enter__(self) -> "Plan":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.problems.append(str(error) if isinstance(error, UserError) else repr(error))
        write_json(self.path, {"ranks": self.ranks, **asdict(self.figures), "problems": self.problems})


def with_vocabulary(config: Config, model: LanguageModel) -> LanguageModel:
    """The meta model again, with the size of the run's tokenizer where the model leaves it open."""
    path, size = config.data.tokenizer, None
    if path and Path(path).expanduser().is_file():
        tokenizer = Tokenizer.read(path)
        config.data.check_tokenizer(tokenizer)
        check_vocabulary(config.model, tokenizer)
        size = tokenizer.size
    elif path:
        log.info(f"Not checked: data.tokenizer={path} is not on this machine")
    elif published := re.match(r"sp(\d+)", str(value_at(config.plain, "data.variant"))):
        size = int(published[1])
    return meta_model(replace(config.model, vocab_size=config.model.vocab_size or size)) if size else model


def size_up(plan: Plan, config: Config, model: LanguageModel) -> None:
    """The model against the cap, the size of a step, the text and the clock."""
    plan.figures.available_tokens = _available_tokens(config)
    _size_model(plan, config, model)
    _size_step(plan, config.train)
    report_text(plan, config.train, config.train.steps)
    if config.train.steps is not None:
        report_outlasting(plan, config, config.train.steps)
    if config.plain["scale"]:
        plan.report("Training time", _time_at_scale(config))
    else:
        plan.report("Training clock", _clock_by_settings(config))


def report_outlasting(plan: Plan, config: Config, steps: int) -> None:
    if lasting := outlasting(config, steps):
        named = ", ".join(f"{key} ({count:,} steps)" for key, count in lasting.items())
        advice = "" if config.plain["scale"] else "; scale= shortens a run, and these with it"
        plan.report("Too long", f"these would outlast a run of {steps:,} steps: {named}{advice}")


def report_text(plan: Plan, schedule: TrainConfig, steps: int | None, needed: int | None = None) -> None:
    """`needed` counts the tokens, if it is the clock that ends the run."""
    available = plan.figures.available_tokens
    if steps is None:
        thousand, about = schedule.tokens(1000), "about " if schedule.batch_schedule else ""
        finding = f"{about}{thousand:,} tokens for every 1,000 steps"
        if available:
            finding += f"; the text has {available:,}, and repeats after {about}{1000 * available // thousand:,} steps"
        return plan.report("Training text", finding)
    needed = schedule.tokens(steps) if needed is None else needed
    epochs = needed / available if available else None
    finding = f"{needed:,} tokens for {steps:,} steps"
    if epochs is not None:
        finding += f"; the text has {available:,}, and is read {epochs:.2f} times"
    plan.report("Training text", finding, training_tokens=needed, epochs=epochs)


def calibrates_on_the_clock(config: Config) -> bool:
    return config.quant is not None and config.quant.reads_training_text


def _available_tokens(config: Config) -> int | None:
    """Of the training text, if that is known without tokenizing."""
    data = config.data
    try:
        files = data.files("train", config.cache)
        data.files("val", config.cache)
    except UserError as missing:
        log.info(f"Not checked: {missing}")
        return None
    data.check_splits(config.cache)
    if not data.train and (shards := value_at(config.plain, "data.train_shards")):
        return shards * SHARD_TOKENS
    return len(TokenStream(files, _ANY_VOCABULARY)) if isinstance(data, Shards) else None


def _size_model(plan: Plan, config: Config, model: LanguageModel) -> None:
    parameters, quant = model.count_parameters(), config.quant
    vocabulary = model.embed.num_embeddings
    plan.report("Parameters", f"{parameters:,}, with a vocabulary of {vocabulary:,}", parameters=parameters)
    budget = min(CAP, quant.max_bytes) if quant and quant.max_bytes else CAP
    bits, bits_under_cap = 8 * budget / parameters, 8 * CAP / parameters
    finding = f"{bits_under_cap:.2f} bits a weight under the cap of {CAP:,} bytes"
    if budget < CAP:
        finding += f", and {bits:.2f} under quant.max_bytes={budget}"
    if quant is None:
        finding += "; quant=none packs nothing"
    plan.report("Size", finding, bits_per_weight=bits_under_cap, budget_bytes=budget)
    if cause := shortage(quant, model, budget):
        plan.problems.append(cause)


def _size_step(plan: Plan, schedule: TrainConfig) -> None:
    """The largest step, on the rank that has the most windows."""
    windows = [schedule.stage(start).batch_tokens // schedule.window for start, _ in schedule.stages()]
    rows = math.ceil(max(windows) / plan.ranks)
    batch, tokens = max(windows) * schedule.window, rows * schedule.window
    bound = "at most " if schedule.batch_schedule else ""
    finding = f"{bound}{batch:,} tokens; {tokens:,} a rank with nproc={plan.ranks}"
    if rows > schedule.micro_rows:
        finding += f", in {math.ceil(rows / schedule.micro_rows)} micro-batches"
    if any(count % plan.ranks for count in windows):
        finding += "; the windows do not divide evenly, so some ranks wait"
    plan.report("A step", finding, tokens_per_step=batch, tokens_per_rank=tokens)


def _time_at_scale(config: Config) -> str:
    scale, stated = config.plain["scale"], config.plain["train"]
    if stated["steps"] is not None:
        return "train.steps is set, so only measuring tells"
    seconds = scale * stated["seconds"] * RECORD_RANKS / config.nproc
    whole = f"{RECORD_RANKS} × {stated['seconds']:g} s"
    return f"about {seconds:,.0f} s with nproc={config.nproc}, for scale={scale:g} of {whole}, besides compiling"


def _clock_by_settings(config: Config) -> str:
    seconds = config.train.seconds
    if seconds is None:
        return f"train.seconds is not set, so only measuring tells whether the steps fit {CLOCK_SECONDS} s"
    given, spare = f"train.seconds={seconds:g}", CLOCK_SECONDS - seconds
    if spare < 0:
        return f"{given} does NOT fit {CLOCK_SECONDS} s; a record needs less"
    if not calibrates_on_the_clock(config):
        return f"{given} fits {CLOCK_SECONDS} s; no calibration reads training text"
    if spare == 0:
        return f"{given} does NOT fit {CLOCK_SECONDS} s with calibration on training text; a record needs less"
    return f"{given} leaves {spare:g} s of the {CLOCK_SECONDS} for calibration on training text"

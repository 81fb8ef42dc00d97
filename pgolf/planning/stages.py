"""One rank's share of each stage, run by the code that a real run uses, and scaled from a sample to the whole."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pgolf.data.shards import TokenStream
from pgolf.errors import require
from pgolf.model.model import LanguageModel
from pgolf.pipeline.config import Config
from pgolf.planning.plan import Cost
from pgolf.quant.calibration import Statistics
from pgolf.quant.quantizer import Quantizer, warm_up
from pgolf.scoring.blends import Blend, blended
from pgolf.scoring.contexts import Context, Window
from pgolf.scoring.learner import Adaptation
from pgolf.scoring.score import Validation
from pgolf.scoring.scorer import Scorer
from pgolf.system.runtime import Runtime
from pgolf.training.config import Stage, TrainConfig
from pgolf.training.loop import open_batches
from pgolf.training.resume_state import Position
from pgolf.training.trainer import Trainer
from pgolf.ttt.lora.learner import LoraLearner, PhasedLora
from pgolf.ttt.lora.schedule import Batch, slowest_rank

T = TypeVar("T")

SAMPLE_SECONDS = 3.0  # long enough for a GPU to settle at the clock rate that it can keep up
BYTES_A_SECOND, LATENCY = 200e9, 0.5e-3  # assumed of a ring on one machine; an H100's NVLink is rated 450e9 each way
_MOST_STEPS = 255
_CPU_FLOPS = 1e12  # of the largest step worth timing on a CPU, some ten seconds; a record's would fill its memory
_COLD_CHUNKS = 2  # the first has no state to start from and the second has, so each loads kernels of its own
_CALIBRATION_BATCHES = 4
_BLEND_TARGETS_ON_CPU = 1_000_000
_LORA_STEPS = 24  # each stands for an equal share of the work
_LORA_REPEATS = 3  # back to back, so that launching overlaps computing as it does in a real run


class Steps(NamedTuple):
    """Seconds."""

    each: list[float]  # of a step in each of the schedule's stages
    communication: float  # included in those
    warmup: float


def training(model: LanguageModel, tokens: TokenStream, config: Config, ranks: int) -> Steps:
    """Trains `model` a little, and leaves it on the CPU. Later stages need that: matmuls with zeros run faster."""
    assert config.optim
    runtime, schedule = config.runtime, _for_one_rank(config.train, ranks)
    require(
        runtime.cuda or 6 * model.count_parameters() * schedule.batch_tokens <= _CPU_FLOPS,
        "a step at full size is too large to time on a CPU; use a GPU, or give train.steps with scale",
    )
    trainer = Trainer(model, schedule, config.optim, runtime)
    _, warmup = timed(trainer.warm_up, runtime)
    if runtime.replays:
        warmup += timed(trainer.record, runtime)[1]
    communication, numbers = _gradient_exchange(model, ranks), count()
    measured: dict[Stage, float] = {}

    with closing(open_batches(tokens, schedule, runtime, Position())) as data:

        def step() -> None:
            trainer(next(numbers), 1.0, data.take(trainer.stage.batch_tokens // schedule.window))

        def seconds_a_step(progress: float) -> float:
            trainer.enter(progress)
            work = trainer.stage if model.architecture.loop else trainer.stage._replace(looping=False)
            if work not in measured:
                step()
                done, seconds = sample(step, runtime, _MOST_STEPS)
                measured[work] = seconds / done + communication
            return measured[work]

        each = [seconds_a_step(start) for start, _ in schedule.stages()]
    trainer.finish()
    model.zero_grad()
    model.cpu()
    return Steps(each, communication, warmup)


def calibration(model: LanguageModel, tokens: TokenStream, quant: Quantizer, runtime: Runtime, ranks: int) -> Cost:
    """What the first pass spends on starting counts once, as it does in a run."""
    assert quant.calibration
    _, warmup = timed(lambda: warm_up(quant, model, runtime), runtime)
    share = math.ceil(quant.calibration.sequences / ranks)
    sampled = min(share, _CALIBRATION_BATCHES * runtime.rows(quant.calibration.window))
    settings = replace(quant.calibration, sequences=sampled)

    def measure() -> Statistics:
        return quant.measure(model, settings.text(model, tokens, runtime, 0), runtime, 0)

    statistics, seconds = timed(measure, runtime)
    if sampled < share:
        seconds += timed(measure, runtime)[1] * (share - sampled) / sampled
    return Cost(seconds + sum(all_reduce_seconds(total.nbytes, ranks) for total in statistics.values()), warmup)


def scoring(
    model: LanguageModel,
    text: Validation,
    context: Context,
    ttt: Adaptation | None,
    runtime: Runtime,
    hints: Tensor | None,
    ranks: int,
) -> Cost:
    """What the first chunks spend on compiling counts once, as it does in a run."""
    scorer, starting = timed(lambda: Scorer(model, text, context, ttt, runtime, hints), runtime)
    _, warmup = timed(scorer.warm_up, runtime)
    closing_seconds = timed(scorer.window_positions, runtime)[1]
    # A learner that remembers has its chunks from its settings. Any other fills every rank's batch.
    remembers = scorer.learner.remembers
    chunks = scorer.chunks
    chunks[:] = busiest_shares(chunks, ranks, merged=1 if remembers else ranks)
    communication = len(chunks) * _gradient_exchange(model, ranks) if remembers else 0.0

    cold = min(_COLD_CHUNKS, len(chunks))
    cold_seconds = sum(timed(scorer.step, runtime)[1] for _ in range(cold))
    warm, warm_seconds = sample(scorer.step, runtime, len(chunks) - cold)
    if warm:
        warm_seconds *= _positions(chunks[cold:]) / _positions(chunks[cold : cold + warm])
    return Cost(starting + closing_seconds + communication + cold_seconds + warm_seconds, warmup)


def busiest_shares(chunks: list[list[Window]], ranks: int, merged: int) -> list[list[Window]]:
    """Of every `merged` chunks, the windows of the rank that has the most of them, for which the others wait."""
    shares = []
    for first in range(0, len(chunks), merged):
        by_rank = defaultdict(list)
        for window in chain(*chunks[first : first + merged]):
            by_rank[window.lane % ranks].append(window)
        shares.append(max((by_rank[rank] for rank in range(ranks)), key=len))
    return shares


def lora(
    model: LanguageModel,
    text: Validation,
    context: Context,
    ttt: PhasedLora,
    runtime: Runtime,
    hints: Tensor | None,
    ranks: int,
) -> tuple[Cost, float]:
    """The slowest rank's batches, with its waiting; and the seconds of the global phases, which that cost leaves out.

    Nearly every step has a shape of its own, so steps of all sizes are timed, and the others are interpolated.
    """
    scorer, starting = timed(lambda: Scorer(model, text, context, replace(ttt, phases=0), runtime, hints), runtime)
    _, warmup = timed(scorer.warm_up, runtime)
    closing_seconds = timed(scorer.window_positions, runtime)[1]

    def step(chunk: int) -> None:
        scorer.done, scorer.carried = chunk, {}
        scorer.step()

    costs = np.array([ttt.cost(chunk) for chunk in scorer.chunks])
    rising = costs.argsort()
    marks = (np.arange(_LORA_STEPS) + 0.5) / _LORA_STEPS * costs.sum()
    sampled = rising[np.unique(costs[rising].cumsum().searchsorted(marks))]
    seconds_per_cost = [_warm_seconds(partial(step, chunk), runtime) / costs[chunk] for chunk in sampled]

    def seconds(batch: Batch) -> float:
        own_costs = [ttt.cost(chunk) for chunk in batch.chunks]
        return float(np.interp(own_costs, costs[sampled], seconds_per_cost) @ own_costs)

    batches = ttt.batches(text)
    cost = Cost(starting + closing_seconds + slowest_rank(batches, ranks, seconds), warmup)
    assert isinstance(scorer.learner, LoraLearner)
    phase = ttt.global_phase(scorer.learner.master, context, runtime)
    phases = [documents for batch in batches for documents in batch.phases]
    blocks = [block for documents in phases for block in phase.blocks(text, documents, ttt.global_block)]
    if not blocks:
        return cost, 0.0
    global_step = _warm_seconds(partial(phase.step, blocks[0], ttt.global_lr, 0, ranks), runtime)
    return cost, len(blocks) * (global_step + _gradient_exchange(model, ranks))


def blending(blend: Blend, text: Validation, vocab_size: int, runtime: Runtime) -> tuple[Cost, Tensor | None]:
    """Every rank blends the whole text. Also returns the blend's hints, if any, for the scorer to carry."""
    targets = text.targets
    sampled = targets if runtime.cuda else min(targets, _BLEND_TARGETS_ON_CPU)

    def run() -> Tensor | None:
        tokens = torch.from_numpy(text.tokens[: sampled + 1].astype(np.int64)).to(runtime.torch_device)
        nats = torch.full([sampled], math.log(vocab_size), device=tokens.device)
        hints = blend.hints(tokens)
        blended(blend, tokens, nats, None if hints is None else nats, vocab_size, hints).cpu()
        return hints

    hints, seconds = timed(run, runtime)
    padded = None if hints is None else torch.cat([hints.cpu(), torch.full([targets - sampled], -1)])
    return Cost(seconds * targets / sampled), padded


def totalling(text: Validation, runtime: Runtime) -> float:
    """The host's seconds from the loss of every target to a score. Each stage that scores spends them."""
    nats, positions = np.ones(text.targets, np.float32), np.ones(text.targets, np.int32)
    return timed(lambda: text.score(nats, positions), runtime)[1]


def timed(work: Callable[[], T], runtime: Runtime) -> tuple[T, float]:
    runtime.synchronize()
    began = time.perf_counter()
    result = work()
    runtime.synchronize()
    return result, time.perf_counter() - began


def sample(work: Callable[[], object], runtime: Runtime, most: int) -> tuple[int, float]:
    """Repeat `work` for a few seconds, or `most` times. Returns how often, and the seconds.

    Rounds double in length, so the host seldom waits for the GPU, as in a real run. The last is cut short, since a GPU
    slows as it warms, and a longer sample would make its work seem slower.
    """
    runtime.synchronize()
    began, done, seconds = time.perf_counter(), 0, 0.0
    while done < most and seconds < SAMPLE_SECONDS:
        lacking = math.ceil((SAMPLE_SECONDS - seconds) * done / seconds) if seconds else 1
        count = min(done + 1, lacking, most - done)
        for _ in range(count):
            work()
        runtime.synchronize()
        done, seconds = done + count, time.perf_counter() - began
    return done, seconds


def all_reduce_seconds(size: int, ranks: int) -> float:
    """For `size` bytes. Each passes all other ranks twice: once to be summed, and once as the sum."""
    return 0.0 if ranks == 1 else LATENCY + 2 * (ranks - 1) / ranks * size / BYTES_A_SECOND


def _warm_seconds(work: Callable[[], object], runtime: Runtime) -> float:
    """The first time is not counted: it may load kernels and set memory aside."""
    work()
    return timed(lambda: [work() for _ in range(_LORA_REPEATS)], runtime)[1] / _LORA_REPEATS


def _for_one_rank(schedule: TrainConfig, ranks: int) -> TrainConfig:
    """The batches of the rank that has the most windows."""

    def share(tokens: float) -> int:
        return math.ceil(tokens / schedule.window / ranks) * schedule.window

    ramp = [[start, share(tokens), lr_scale] for start, tokens, lr_scale in schedule.batch_schedule]
    return replace(schedule, batch_tokens=share(schedule.batch_tokens), batch_schedule=ramp)


def _positions(chunks: list[list[Window]]) -> int:
    return sum(window.end - window.start for window in chain(*chunks))


def _gradient_exchange(model: LanguageModel, ranks: int) -> float:
    return all_reduce_seconds(sum(parameter.nbytes for parameter in model.parameters()), ranks)

"""The training loop."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from pgolf.data.loaders import Batches, Streams
from pgolf.data.shards import TokenStream
from pgolf.errors import blaming, require
from pgolf.model.model import LanguageModel
from pgolf.system import ranks
from pgolf.system.progress import log, progress
from pgolf.system.runtime import Runtime
from pgolf.training.config import TrainConfig
from pgolf.training.optimizers import OptimConfig
from pgolf.training.resume_state import Position, Saver, Snapshot
from pgolf.training.trainer import Trainer
from pgolf.training.watchdog import Watchdog

_ADVICE = "try lower learning rates in optim"

Validate = Callable[[LanguageModel, int, float], None]  # a copy of the model, the steps taken, and their seconds


@dataclass(frozen=True)
class Training:
    steps: int
    train_seconds: float  # on the clock
    warmup_seconds: float  # compilation, off the clock
    step_ms: float | None  # the median
    peak_gib: float | None
    resumed_at: int | None  # the step that the last attempt went on from
    epochs: float | None = None  # how often the training text was read


def train(
    model: LanguageModel,
    tokens: TokenStream,
    config: TrainConfig,
    optim: OptimConfig,
    runtime: Runtime,
    record: Callable[[dict[str, float]], None],
    clock: Callable[[], float] = time.perf_counter,
    saver: Saver | None = None,
    validate: Validate | None = None,
) -> Training:
    """Train `model` in place, and leave it on the CPU. `record` gets the points of the curves.

    Every rank calls `validate`, off the clock, every `config.val_every` steps and after the last.
    """
    launched = clock()
    _announce_epochs(len(tokens), config)
    if runtime.cuda:
        torch.cuda.reset_peak_memory_stats()  # or an earlier run of a sweep would count
    trainer = Trainer(model, config, optim, runtime)
    first = _get_ready(trainer, saver)
    with closing(open_batches(tokens, config, runtime, first)) as batches, Watchdog(runtime.torch_device) as watchdog:
        ready = clock()
        monitor = _Monitor(clock, ready - first.seconds, config.log_every, record, saver)
        trainer.after_backward = watchdog.note_backward_pass
        loop = _Loop(trainer, monitor, watchdog, validate if config.val_every else None)
        last = loop.run(batches, len(tokens), first)
    trainer.finish()
    runtime.synchronize()
    seconds = monitor.clock()

    model.zero_grad()
    model.cpu()
    finite = all(parameter.isfinite().all() for parameter in model.parameters())
    require(finite, f"the weights are not finite after step {last.step}; {_ADVICE}")
    step_ms = monitor.step_ms(otherwise=seconds / last.step) if last.step else None
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if runtime.cuda else None
    epochs = last.tokens / len(tokens)
    log.info(f"Training read its text {epochs:.2f} times")
    return Training(last.step, seconds, ready - launched, step_ms, peak_gib, first.step or None, epochs)


def open_batches(tokens: TokenStream, config: TrainConfig, runtime: Runtime, first: Position) -> Batches:
    """The loader's windows, less those that were read before `first`."""
    loader, window = Streams() if config.tbptt else config.loader, config.window
    rows = config.stage(first.done).batch_tokens // window
    with blaming(type(loader), "starts"):
        starts = islice(loader.starts(tokens.shards, window, config.rows(1)), first.tokens // window, None)
        opening = list(islice(starts, rows))
        whole = len(opening) == rows and all(isinstance(start, Integral) for start in opening)
        require(whole, "must yield positions in the text, as integers, without end")
    return Batches(tokens, chain(opening, starts), rows, window, runtime.torch_device)


@dataclass
class _Loop:
    trainer: Trainer
    monitor: "_Monitor"
    watchdog: Watchdog
    validate: Validate | None

    def run(self, batches: Batches, available: int, first: Position) -> Position:
        """From `first` until the schedule ends. `available` counts the training tokens."""
        config, saver = self.trainer.config, self.monitor.saver
        position, saved_at = first, first.seconds
        with progress("Training") as advance:
            while True:
                elapsed, can_save, stopping = _agree(self.monitor.clock(), saver)
                position, left = replace(position, seconds=elapsed), config.steps_left(position.step, elapsed)
                if left < 1:
                    break
                if config.val_every and position.step > first.step and position.step % config.val_every == 0:
                    self._validate(position.step)
                if stopping:
                    self._stop(position)
                snapshot = None
                if can_save and config.save_seconds and elapsed - saved_at >= config.save_seconds:
                    snapshot, saved_at = Snapshot.of(self.trainer, position), elapsed

                before, position = position, self._step(position, left, batches, snapshot)
                advance(position.done)
                if before.tokens <= available < position.tokens:
                    log.warning(f"The training text runs out in step {position.step}, and starts again")
        self.monitor.collect(last=True)
        ranks.barrier()  # or a rank that hangs in the last step would be waited for unwatched
        self._validate(position.step)
        return position

    def _step(self, position: Position, left: float, batches: Batches, snapshot: Snapshot | None) -> Position:
        trainer, config, step = self.trainer, self.trainer.config, position.step
        done = max(position.done, step / (step + left))  # estimates from the clock jitter, and no stage may come back
        stage = config.stage(done)
        changed_at = position.changed_at if stage.length == trainer.stage.length else step
        trainer.enter(done)
        lr_scale = config.lr_scale(step, left)
        lr_multiplier = stage.lr_multiplier * config.warmup_scale(step, changed_at)
        loss = trainer(step, lr_scale, batches.take(stage.batch_tokens // config.window), lr_multiplier)
        launched = _Launched(step + 1, lr_multiplier * lr_scale, _read_later(loss, self.monitor.clock), snapshot)
        self.monitor.collect()
        self.monitor.in_flight = launched
        return Position(step + 1, position.seconds, done, position.tokens + stage.batch_tokens, changed_at)

    def _validate(self, step: int) -> None:
        """Nothing of it reaches training: neither its time, nor its random numbers, nor a compiled graph."""
        if self.validate is None:
            return
        runtime, monitor = self.trainer.runtime, self.monitor
        monitor.collect()
        runtime.synchronize()
        seconds = monitor.clock()
        devices = [runtime.torch_device.index] if runtime.cuda else []
        with self.watchdog.slow(math.inf), torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            self.validate(self.trainer.model_copy(), step, seconds)
            runtime.synchronize()
            ranks.barrier()
        monitor.began += monitor.clock() - seconds

    def _stop(self, position: Position) -> None:
        saver = self.monitor.saver
        assert saver
        self.monitor.collect()
        snapshot = Snapshot.of(self.trainer, position)
        self.trainer.runtime.synchronize()
        with self.watchdog.slow():
            saver.write(snapshot)
        log.info(f"Stopped and saved after step {position.step}")
        raise saver.signals.interruption(together=True)


class _Launched(NamedTuple):
    step: int
    lr_scale: float
    read_loss: Callable[[], tuple[float, float]]  # the loss, and when it was ready
    before: Snapshot | None  # good, and worth saving, if the loss that it gives is finite


@dataclass
class _Monitor:
    """Looks at each step one step late, while the GPU is busy with the next."""

    now: Callable[[], float]
    began: float  # as if training had never paused
    log_every: int
    record: Callable[[dict[str, float]], None]
    saver: Saver | None
    in_flight: _Launched | None = None
    ends: list[float] = field(default_factory=list)

    def clock(self) -> float:
        """Seconds of training so far."""
        return self.now() - self.began

    def collect(self, last: bool = False) -> None:
        if self.in_flight is None:
            return
        step, lr_scale, read_loss, before = self.in_flight
        self.in_flight = None
        loss, seconds = read_loss()
        self.ends.append(seconds)
        require(math.isfinite(loss), f"the loss is {loss} at step {step}; {_ADVICE}")
        if step == 1 or step % self.log_every == 0 or last:
            self.record({"step": step, "loss": loss, "rate": lr_scale, "seconds": seconds})
            log.info(f"step {step}  loss {loss:.4f}  rate {lr_scale:.2f}  {seconds:.1f} s")
        if self.saver and before:
            self.saver.write_later(before)

    def step_ms(self, otherwise: float) -> float:
        """The median, or `otherwise` seconds if there were too few steps for one."""
        gaps = [later - earlier for earlier, later in pairwise(self.ends[:-1])]
        return 1000 * (statistics.median(gaps) if gaps else otherwise)


def _announce_epochs(tokens: int, config: TrainConfig) -> None:
    text = f"The training text has {tokens:,} tokens"
    if not config.batch_schedule:
        text += f", enough for {tokens // config.batch_tokens:,} steps"
    if config.steps is not None:
        bound = "" if config.seconds is None else "at most "
        text += f": {config.steps:,} steps read it {bound}{config.tokens(config.steps) / tokens:.2f} times"
    log.info(text)


def _get_ready(trainer: Trainer, saver: Saver | None) -> Position:
    """All that is off the clock. Returns when every rank is ready."""
    runtime, position = trainer.runtime, Position()
    ranks.barrier()  # ranks may come here at different times
    with Watchdog(runtime.torch_device) as watchdog:
        ranks.all_reduce(torch.zeros(1, device=runtime.torch_device)).item()  # NCCL connects now, or hangs now
        trainer.after_backward = watchdog.note_backward_pass
        with watchdog.slow():
            if runtime.cuda or runtime.compiled:
                trainer.warm_up()
            if saver:
                position = saver.restore(trainer)
            if runtime.replays:
                trainer.record()
            if saver:
                if runtime.cuda and trainer.config.save_seconds:
                    Snapshot.of(trainer, position)  # pinned memory is slow to get, and PyTorch keeps it for next time
                runtime.synchronize()
                saver.signals.hold()
            ranks.barrier()
    return position


def _agree(elapsed: float, saver: Saver | None) -> tuple[float, bool, bool]:
    """The first rank's clock, whether it can save now, and whether any rank was told to stop.

    Ranks that went by their own would stop at different steps, and hang.
    """
    can_save = saver is not None and not saver.busy
    stopping = saver is not None and bool(saver.signals.received)
    votes = [elapsed, can_save, stopping] if ranks.rank() == 0 else [0, 0, stopping]
    elapsed, can_save, stopping = ranks.all_reduce(torch.tensor(votes, dtype=torch.float64)).tolist()
    return elapsed, can_save > 0, stopping > 0


def _read_later(value: Tensor, clock: Callable[[], float]) -> Callable[[], tuple[float, float]]:
    """Reading a GPU scalar waits for all work queued so far. This waits only for the work queued before it."""
    if not value.is_cuda:
        outcome = value.item(), clock()
        return lambda: outcome
    on_host = value.to("cpu", non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()

    def read() -> tuple[float, float]:
        arrived.synchronize()
        return on_host.item(), clock()

    return read

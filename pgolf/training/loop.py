"""The training loop."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pgolf.data.batches import batches
from pgolf.data.shards import TokenStream
from pgolf.errors import require
from pgolf.model.language_model import LanguageModel
from pgolf.system import ranks
from pgolf.system.progress import log, progress
from pgolf.system.runtime import Runtime
from pgolf.training.optimizers import MuonAdam
from pgolf.training.saving import Position, Saver, Snapshot
from pgolf.training.schedule import Schedule
from pgolf.training.stepper import Stepper
from pgolf.training.watchdog import Watchdog

_ADVICE = "try lower learning rates in optim"


@dataclass(frozen=True)
class Training:
    steps: int
    train_seconds: float  # on the clock
    warmup_seconds: float  # compilation, off the clock
    step_ms: float | None  # the median
    peak_gib: float | None
    resumed_at: int | None  # the step that the last attempt went on from
    epochs: float | None = None  # how often the training text was read


class _Launched(NamedTuple):
    step: int
    rate: float
    outcome: Callable[[], tuple[float, float]]  # the loss, and when it was ready
    before: Snapshot | None  # good, and worth saving, if the loss that it gives is finite


def train(
    model: LanguageModel,
    tokens: TokenStream,
    schedule: Schedule,
    optim: MuonAdam,
    runtime: Runtime,
    record: Callable[[dict[str, float]], None],
    clock: Callable[[], float] = time.perf_counter,
    saver: Saver | None = None,
) -> Training:
    """Train `model` in place, and leave it on the CPU. `record` gets the points of the curves."""
    rows, launched = schedule.rows(ranks.world_size()), clock()
    epoch_steps = len(tokens) / schedule.batch_tokens
    _announce_epochs(len(tokens), schedule)
    stepper = Stepper(model, schedule, optim, runtime)
    first = _get_ready(stepper, saver)
    ready = clock()
    started, step, done, saved, times = ready - first.seconds, first.step, first.done, first.seconds, []
    period = schedule.save_seconds or math.inf
    in_flight: list[_Launched] = []

    def collect(last: bool = False) -> None:
        """Look at the oldest step that was launched, while the GPU is busy with the next."""
        number, rate, read, before = in_flight.pop(0)
        loss, ended = read()
        times.append(ended - started)
        require(math.isfinite(loss), f"the loss is {loss} at step {number}; {_ADVICE}")
        if number == 1 or number % schedule.log_every == 0 or last:
            record({"step": number, "loss": loss, "rate": rate, "seconds": times[-1]})
            log.info(f"step {number}  loss {loss:.4f}  rate {rate:.2f}  {times[-1]:.1f} s")
        if saver and before:
            saver.write_later(before)

    data = batches(tokens, rows, schedule.window, runtime.torch_device, schedule.tbptt, step)
    with progress("Training") as advance, closing(data), Watchdog(stepper.backward_passes) as watchdog:
        while True:
            elapsed, can_save, stopping = _agree(clock() - started, saver)
            left = schedule.steps_left(step, elapsed)
            if left < 1:
                break
            if saver and stopping:
                if in_flight:
                    collect()
                _stop(saver, stepper, Position(step, elapsed, done), watchdog)
            before = None
            if can_save and elapsed - saved >= period:
                before, saved = Snapshot.of(stepper, Position(step, elapsed, done)), elapsed
            done = max(done, step / (step + left))  # estimates from the clock jitter, and the loop must stay on
            advance(done)
            stepper.loop(done >= schedule.loop_from)
            rate = schedule.rate(step, left)
            in_flight.append(_Launched(step + 1, rate, _read_later(stepper(step, rate, next(data)), clock), before))
            if step <= epoch_steps < step + 1:
                log.warning(f"The training text runs out in step {step + 1}, and starts again from the first shard")
            step += 1
            if len(in_flight) > 1:
                collect()
        if in_flight:
            collect(last=True)
        ranks.all_reduce(torch.zeros(1))  # or a rank that hangs in the last step would be waited for unwatched
    if stepper.average:
        stepper.average.apply()
    runtime.synchronize()
    seconds = clock() - started
    model.zero_grad()
    model.cpu()
    finite = all(parameter.isfinite().all() for parameter in model.parameters())
    require(finite, f"the weights are not finite after step {step}; {_ADVICE}")
    gaps = [later - earlier for earlier, later in pairwise(times[:-1])]
    step_ms = 1000 * (statistics.median(gaps) if gaps else seconds / step) if step else None
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if runtime.cuda else None
    epochs = step / epoch_steps
    log.info(f"Training read its text {epochs:.2f} times")
    return Training(step, seconds, ready - launched, step_ms, peak_gib, first.step or None, epochs)


def _announce_epochs(tokens: int, schedule: Schedule) -> None:
    text = f"The training text has {tokens:,} tokens, enough for {tokens // schedule.batch_tokens:,} steps"
    if schedule.steps is not None:
        bound = "" if schedule.seconds is None else "at most "
        text += f": {schedule.steps:,} steps read it {bound}{schedule.steps * schedule.batch_tokens / tokens:.2f} times"
    log.info(text)


def _get_ready(stepper: Stepper, saver: Saver | None) -> Position:
    """All that is off the clock. Returns when every rank is ready."""
    runtime = stepper.runtime
    ranks.all_reduce(torch.zeros(1))  # ranks may come here at different times
    with Watchdog(stepper.backward_passes) as watchdog:
        ranks.all_reduce(torch.zeros(1, device=runtime.torch_device)).item()  # NCCL connects now, or hangs now
        with watchdog.slow():
            if runtime.cuda or runtime.compiled:
                stepper.warm_up()
            position = _prepare_saving(saver, stepper) if saver else Position()
            ranks.all_reduce(torch.zeros(1))
    return position


def _prepare_saving(saver: Saver, stepper: Stepper) -> Position:
    position = saver.restore(stepper)
    if stepper.runtime.cuda and stepper.schedule.save_seconds:
        Snapshot.of(stepper, position)  # pinned memory is slow to get, and PyTorch keeps it for the next time
    stepper.runtime.synchronize()
    saver.signals.hold()
    return position


def _agree(elapsed: float, saver: Saver | None) -> tuple[float, bool, bool]:
    """The first rank's clock, whether it can save now, and whether any rank was told to stop.

    Ranks that went by their own would stop at different steps, and hang.
    """
    first = [elapsed, bool(saver and not saver.busy)] if ranks.rank() == 0 else [0, 0]
    mine = torch.tensor([*first, bool(saver and saver.signals.received)], dtype=torch.float64)
    elapsed, can_save, stopping = ranks.all_reduce(mine).tolist()
    return elapsed, can_save > 0, stopping > 0


def _stop(saver: Saver, stepper: Stepper, position: Position, watchdog: Watchdog) -> None:
    snapshot = Snapshot.of(stepper, position)
    stepper.runtime.synchronize()
    with watchdog.slow():
        saver.write(snapshot)
    log.info(f"Stopped and saved after step {position.step}")
    raise saver.signals.interruption(together=True)


def _read_later(value: Tensor, clock: Callable[[], float]) -> Callable[[], tuple[float, float]]:
    """Reading a GPU scalar waits for all work queued so far. This waits only for the work queued before it."""
    if not value.is_cuda:
        outcome = value.item(), clock()
        return lambda: outcome
    on_host, arrived = value.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> tuple[float, float]:
        arrived.synchronize()
        return on_host.item(), clock()

    return read

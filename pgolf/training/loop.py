"""The training loop."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from pgolf import ranks
from pgolf.data.batches import batches
from pgolf.data.shards import TokenStream
from pgolf.errors import require
from pgolf.model.language_model import EMBEDDING, LanguageModel
from pgolf.model.parts import State, map_state
from pgolf.model.working_copy import WorkingCopy
from pgolf.progress import log, progress
from pgolf.runtime import Runtime
from pgolf.training.average import Average
from pgolf.training.optimizers import MuonAdam
from pgolf.training.schedule import Schedule


@dataclass(frozen=True)
class Training:
    steps: int
    train_seconds: float  # on the clock
    warmup_seconds: float  # compilation, off the clock
    step_ms: float | None  # the median
    peak_gib: float | None


class Stepper:
    """One optimizer step at a time, on `model` in place. It never waits for the GPU."""

    def __init__(self, model: LanguageModel, schedule: Schedule, optim: MuonAdam, runtime: Runtime) -> None:
        self.schedule, self.optim, self.runtime = schedule, optim, runtime
        self.weights = WorkingCopy(model, runtime)
        self.loss = _loss
        if runtime.compiled:
            torch.compiler.reset()  # the earlier arms of a sweep would use up the limit on recompilations
            self.loss = torch.compile(_loss, fullgraph=True, dynamic=False)
        self._start_optimizing()

    def __call__(self, index: int, rate: float, batch: Tensor) -> Tensor:
        """`batch` is this rank's rows. Returns the mean loss over all ranks."""
        self.weights.refresh(self._rounded if rate < self.schedule.qat_below else None)
        loss = self.accumulate(batch)
        self.weights.add_up_gradients()
        self.optimizers.step(index, rate)
        if self.average:
            self.average.update()
        return ranks.add_up(loss)

    def accumulate(self, batch: Tensor) -> Tensor:
        """Forward and backward over every micro-batch. Returns this rank's part of the mean loss."""
        total = batch.new_zeros((), dtype=torch.float32)
        for index, rows in enumerate(batch.split(self.schedule.micro_batch_tokens // self.schedule.window)):
            model = self.weights.model
            if self.schedule.tbptt and (index, len(model.visits)) not in self.states:
                self.states[index, len(model.visits)] = model.recent(model.sampling_state(len(rows), 1), 0)
            state = self.states.get((index, len(model.visits)))
            loss, state = self.loss(model, rows[:, :-1].contiguous(), rows[:, 1:].contiguous(), state)
            self.states[index, len(model.visits)] = state
            loss = loss / self.schedule.batch_tokens
            self.weights.backward(loss)
            total += loss.detach()
        return total

    def loop(self, looping: bool) -> None:
        model = self.weights.model
        model.visits = model.architecture.visits(looping)

    def warm_up(self) -> None:
        """Compile and load every kernel of every phase, on random tokens, and undo the effects."""
        model = self.weights.master
        initial = copy.deepcopy(model.state_dict())
        shape = len(ranks.share(self.schedule.rows(ranks.count()))), self.schedule.window + 1
        for looping, rate in ((self.schedule.loop_from == 0, 1.0), (True, 0.0)):
            self.loop(looping)
            self(0, rate, torch.randint(model.embed.num_embeddings, shape, device=self.runtime.torch_device))
        model.load_state_dict(initial)
        self._start_optimizing()
        self.runtime.synchronize()

    def _start_optimizing(self) -> None:
        model, decay = self.weights.master, self.schedule.ema_decay
        self.states: dict[tuple[int, int], State | None] = {}  # TBPTT's, by micro-batch and number of visits
        self.optimizers = self.optim.build(model, self.runtime)
        self.average = None if decay is None else Average(model.parameters(), decay)

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        bits = self.schedule.qat_embedding_bits if name == EMBEDDING else self.schedule.qat_bits
        scale = weight.abs().amax(1, keepdim=True).clamp_(min=1e-12) / (2 ** (bits - 1) - 1)
        return (weight / scale).round_().mul_(scale)


def _loss(model: LanguageModel, inputs: Tensor, targets: Tensor, state: State | None) -> tuple[Tensor, State | None]:
    hidden, after = model(inputs, state)
    carried = None if state is None else map_state(lambda part: part.detach().contiguous(), model.recent(after, 0))
    return model.nats(hidden, targets).sum(), carried


def _read_later(value: Tensor) -> Callable[[], float]:
    """Reading a GPU scalar waits for all work queued so far. This waits only for the work queued before it."""
    if not value.is_cuda:
        return value.item
    on_host, arrived = value.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> float:
        arrived.synchronize()
        return on_host.item()

    return read


def train(
    model: LanguageModel,
    tokens: TokenStream,
    schedule: Schedule,
    optim: MuonAdam,
    runtime: Runtime,
    record: Callable[[dict[str, float]], None],
    clock: Callable[[], float] = time.perf_counter,
) -> Training:
    """Train `model` in place, and leave it on the CPU. `record` gets the points of the curves."""
    rows, launched = schedule.rows(ranks.count()), clock()
    stepper = Stepper(model, schedule, optim, runtime)
    if runtime.cuda or runtime.compiled:
        stepper.warm_up()
    ranks.add_up(torch.zeros(1))  # the clock starts when every rank is ready
    started, step, done, times = clock(), 0, 0.0, []
    in_flight: list[tuple[int, float, Callable[[], float]]] = []

    def collect(last: bool = False) -> None:
        """Look at the oldest step that was launched, while the GPU is busy with the next."""
        number, rate, read = in_flight.pop(0)
        loss = read()
        times.append(clock() - started)
        require(math.isfinite(loss), f"the loss is {loss} at step {number}; try lower learning rates in optim")
        if number == 1 or number % schedule.log_every == 0 or last:
            record({"step": number, "loss": loss, "rate": rate, "seconds": times[-1]})
            log.info(f"step {number}  loss {loss:.4f}  rate {rate:.2f}  {times[-1]:.1f} s")

    data = batches(tokens, rows, schedule.window, runtime.torch_device, schedule.tbptt)
    with progress("Training") as advance, closing(data):
        while True:
            # Every rank goes by the first one's clock, or they would stop at different steps and hang.
            elapsed = ranks.add_up(torch.tensor(float(clock() - started) if ranks.rank() == 0 else 0.0)).item()
            left = schedule.steps_left(step, elapsed)
            if left < 1:
                break
            done = max(done, step / (step + left))  # estimates from the clock jitter, and the loop must stay on
            advance(done)
            stepper.loop(done >= schedule.loop_from)
            rate = schedule.rate(step, left)
            in_flight.append((step + 1, rate, _read_later(stepper(step, rate, next(data)))))
            step += 1
            if len(in_flight) > 1:
                collect()
        if in_flight:
            collect(last=True)
    if stepper.average:
        stepper.average.apply()
    runtime.synchronize()
    seconds = clock() - started
    model.zero_grad()
    model.cpu()
    gaps = [later - earlier for earlier, later in pairwise(times[:-1])]
    step_ms = 1000 * (statistics.median(gaps) if gaps else seconds / step) if step else None
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if runtime.cuda else None
    return Training(step, seconds, started - launched, step_ms, peak_gib)

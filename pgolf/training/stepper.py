"""A step of training, and all the state that it leaves for the next."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor

from pgolf.model.language_model import EMBEDDING, LanguageModel
from pgolf.model.parts import State, map_state
from pgolf.model.working_copy import WorkingCopy
from pgolf.system import ranks
from pgolf.system.runtime import Runtime
from pgolf.training.ema import EMA
from pgolf.training.optimizers import MuonAdam
from pgolf.training.schedule import Schedule


class Stepper:
    """One optimizer step at a time, on `model` in place. It never waits for the GPU."""

    carried: dict[int, State | None]  # TBPTT's state, by micro-batch

    def __init__(self, model: LanguageModel, schedule: Schedule, optim: MuonAdam, runtime: Runtime) -> None:
        self.schedule, self.optim, self.runtime = schedule, optim, runtime
        self._rows = ranks.share(schedule.rows(ranks.world_size()))
        self._micro_rows = schedule.micro_batch_tokens // schedule.window
        self.weights = WorkingCopy(model, runtime)
        self.loss = _loss
        self._passes = 0
        self._pass_ends: deque[torch.cuda.Event] = deque(maxlen=4)  # the host is at most two steps ahead
        if runtime.compiled:
            torch.compiler.reset()  # the earlier arms of a sweep would use up the limit on recompilations
            self.loss = torch.compile(_loss, fullgraph=True, dynamic=False)
        self._start_optimizing()

    def __call__(self, index: int, lr_scale: float, batch: Tensor) -> Tensor:
        """`batch` is this rank's rows. Returns the mean loss over all ranks."""
        self.weights.refresh(self._rounded if lr_scale < self.schedule.qat_below else None)
        loss = self.accumulate(batch)
        self._passes += 1
        if loss.is_cuda and ranks.grouped():
            self._pass_ends.append(torch.cuda.current_stream().record_event())
        self.optimizers.step(index, lr_scale)
        if self.ema:
            self.ema.update()
        return ranks.all_reduce(loss)

    def accumulate(self, batch: Tensor) -> Tensor:
        """Forward and backward over every micro-batch. Returns this rank's part of the mean loss."""
        total = batch.new_zeros((), dtype=torch.float32)
        for index, rows in enumerate(batch.split(self._micro_rows)):
            inputs, targets = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
            loss, self.carried[index] = self.loss(self.weights.model, inputs, targets, self._before(index, len(rows)))
            loss = loss / self.schedule.batch_tokens
            self.weights.backward(loss)
            total += loss.detach()
        return total

    def backward_passes(self) -> int:
        """Steps whose backward pass the device has ended. Any thread may ask."""
        return self._passes - sum(not end.query() for end in list(self._pass_ends))

    def loop(self, looping: bool) -> None:
        model = self.weights.model
        if (visits := model.architecture.visits(looping)) != model.visits:
            model.visits, self.carried = visits, {}

    def warm_up(self) -> None:
        """Compile and load every kernel of every phase, on random tokens, and undo the effects."""
        model = self.weights.master
        initial = copy.deepcopy(model.state_dict())
        shape = len(self._rows), self.schedule.window + 1
        for looping, lr_scale in ((self.schedule.loop_from == 0, 1.0), (True, 0.0)):
            self.loop(looping)
            self(0, lr_scale, torch.randint(model.embed.num_embeddings, shape, device=self.runtime.torch_device))
        model.load_state_dict(initial)
        self._start_optimizing()
        self.runtime.synchronize()

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, the same on every rank. The next step overwrites it."""
        state = self._weights() | self.optimizers.state()
        for index, pieces in enumerate(zip(*map(_tensors, self._all_before()), strict=True)):
            whole = pieces[0].new_zeros(self.schedule.rows(1), *pieces[0].shape[1:])
            whole[self._rows.start : self._rows.stop] = torch.cat(pieces)
            state[f"tbptt/{index}"] = ranks.all_reduce(whole) if whole.numel() else whole
        return state

    def restore(self, state: dict[str, Tensor], steps: int) -> None:
        """Go on after `steps` steps. The layer loop must be as it was when `state` was taken."""
        for name, tensor in self._weights().items():
            tensor.copy_(state[name])
        self.optimizers.restore(state)
        if self.ema:
            self.ema.updates = steps
        for index, before in enumerate(self._all_before()):
            rows = self._rows[index * self._micro_rows :][: self._micro_rows]
            stored = (state[f"tbptt/{part}"][rows.start : rows.stop] for part in count())
            if before is not None:
                self.carried[index] = _filled(before, stored)

    def _before(self, index: int, rows: int) -> State | None:
        """The state that a micro-batch starts from."""
        model = self.weights.model
        if self.schedule.tbptt and index not in self.carried:
            self.carried[index] = model.recent(model.sampling_state(rows, 1), 0)
        return self.carried.get(index)

    def _all_before(self) -> list[State | None]:
        micro_batches = torch.arange(len(self._rows)).split(self._micro_rows)
        return [self._before(index, len(rows)) for index, rows in enumerate(micro_batches)]

    def _weights(self) -> dict[str, Tensor]:
        master = self.weights.master
        named = {f"model/{name}": tensor for name, tensor in master.state_dict().items()}
        if self.ema:
            for (name, _), value in zip(master.named_parameters(), self.ema.values, strict=True):
                named[f"average/{name}"] = value
        return named

    def _start_optimizing(self) -> None:
        model, decay = self.weights.master, self.schedule.ema_decay
        self.carried = {}
        self.optimizers = self.optim.build(model, self.runtime)
        self.ema = None if decay is None else EMA(model.parameters(), decay)

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        bits = self.schedule.qat_embedding_bits if name == EMBEDDING else self.schedule.qat_bits
        scale = weight.abs().amax(1, keepdim=True).clamp_(min=1e-12) / (2 ** (bits - 1) - 1)
        return (weight / scale).round_().mul_(scale)


def _loss(model: LanguageModel, inputs: Tensor, targets: Tensor, state: State | None) -> tuple[Tensor, State | None]:
    hidden, after = model(inputs, state)
    carried = None if state is None else map_state(lambda part: part.detach().contiguous(), model.recent(after, 0))
    return model.nats(hidden, targets).sum(), carried


def _tensors(state: State | None) -> list[Tensor]:
    return [tensor for part in state or () if part is not None for tensor in part]


def _filled(like: State, tensors: Iterator[Tensor]) -> State:
    """The inverse of `_tensors`."""
    return map_state(lambda tensor: next(tensors).to(tensor.device, copy=True), like)

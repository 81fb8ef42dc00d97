"""A step of training, and all the state that it leaves for the next."""

import copy
from collections import deque
from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor, nn

from pgolf.errors import require
from pgolf.kernels.loss import load_training_loss
from pgolf.model.language_model import LanguageModel
from pgolf.model.parts import State, map_state
from pgolf.model.working_copy import WorkingCopy
from pgolf.system import ranks
from pgolf.system.runtime import Runtime
from pgolf.training.averaging import EMA, Average
from pgolf.training.loss import Loss, compiled_loss, compiling, plain_loss
from pgolf.training.objective import OBJECTIVE, Objective
from pgolf.training.optimizers import MuonAdam
from pgolf.training.plugins import trying
from pgolf.training.schedule import Schedule


class Stepper:
    """One optimizer step at a time, on `model` in place. It never waits for the GPU."""

    carried: dict[int, State | None]  # TBPTT's state, by micro-batch

    def __init__(self, model: LanguageModel, schedule: Schedule, optim: MuonAdam, runtime: Runtime) -> None:
        self.schedule, self.optim, self.runtime = schedule, optim, runtime
        schedule.check_model(model.architecture)
        self._rows = ranks.share(schedule.rows(ranks.world_size()))  # TBPTT's, which never change
        self._micro_rows = schedule.micro_batch_tokens // schedule.window
        self.stage, self._progress = schedule.stage(0), 0.0
        if schedule.objective:
            model.add_module(OBJECTIVE, _built(schedule.objective, model))
        self.weights, self._roles = WorkingCopy(model, runtime), model.roles()
        self.weights.model.loss = load_training_loss(runtime.dtype, runtime.torch_device)
        if schedule.objective:
            self._try_objective()
        self.loss: Loss = compiled_loss(self.weights.model) if runtime.compiled else plain_loss
        self._passes = 0
        self._pass_ends: deque[torch.cuda.Event] = deque(maxlen=4)  # the host is at most two steps ahead
        self._start_optimizing()

    def __call__(self, index: int, lr_scale: float, batch: Tensor, boost: float = 1.0) -> Tensor:
        """`batch` is this rank's rows. Returns the mean loss over all ranks.

        `boost` multiplies the learning rates too, but rounding and averaging go by `lr_scale` alone.
        """
        self.weights.refresh(self._rounded if lr_scale < self.schedule.qat_below else None)
        loss = self.accumulate(batch)
        self._passes += 1
        if loss.is_cuda and ranks.grouped():
            self._pass_ends.append(torch.cuda.current_stream().record_event())
        if self.optim.decay_schedule:
            self.optimizers.decay_scale = self.optim.decay_schedule.at(self._progress)
        self.optimizers.step(index, boost * lr_scale)
        if self.average:
            self.average.update(index + 1, lr_scale)
        return ranks.all_reduce(loss)

    def accumulate(self, batch: Tensor) -> Tensor:
        """Forward and backward over every micro-batch. Returns this rank's part of the mean loss."""
        total = batch.new_zeros((), dtype=torch.float32)
        for index, rows in enumerate(batch.split(self._micro_rows)):
            inputs, targets = self._sequences(rows[:, :-1]), self._sequences(rows[:, 1:])
            loss, self.carried[index] = self.loss(self.weights.model, inputs, targets, self._before(index, len(rows)))
            loss = loss / self.stage.batch_tokens
            self.weights.backward(loss)
            total += loss.detach()
        return total

    def backward_passes(self) -> int:
        """Steps whose backward pass the device has ended. Any thread may ask."""
        return self._passes - sum(not end.query() for end in list(self._pass_ends))

    def enter(self, progress: float) -> None:
        """Take the next steps as they are at this share of the run."""
        stage, model = self.schedule.stage(progress), self.weights.model
        if stage.looping and not self.stage.looping:
            self.weights.master.copy_untied_mlps()
        self.loop(stage.looping)
        if self.schedule.length_schedule and model.architecture.segment:
            model.cut_at(stage.length or model.architecture.segment)
        self.stage, self._progress = stage, progress

    def loop(self, looping: bool) -> None:
        model = self.weights.model
        if (visits := model.architecture.visits(looping)) != model.visits:
            model.visits, self.carried = visits, {}

    def warm_up(self) -> None:
        """Compile and load every kernel of every stage, on random tokens, and undo the effects."""
        model, window = self.weights.master, self.schedule.window
        initial = copy.deepcopy(model.state_dict())
        with compiling():
            for start, _ in self.schedule.stages():
                self.enter(start)
                shape = len(ranks.share(self.stage.batch_tokens // window)), window + 1
                for lr_scale in (1.0, 0.0):  # the second rounds the weights
                    self(0, lr_scale, self._random_tokens(shape))
        self.enter(0)
        model.load_state_dict(initial)
        self._start_optimizing()
        self.runtime.synchronize()

    def model_copy(self) -> LanguageModel:
        """The weights as they are now, not averaged, and the layer loop as it is now."""
        model = copy.deepcopy(self.weights.master)
        model.visits = list(self.weights.model.visits)
        return self._without_objective(model)

    def finish(self) -> None:
        """Leave the model as it is to be stored."""
        if self.average:
            self.average.apply()
        self._without_objective(self.weights.master)

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, the same on every rank. The next step overwrites it."""
        state = self._weights() | self.optimizers.state()
        if self.average and self.schedule.averaging:  # that of `ema_decay` moves in every step
            state["average_count"] = torch.tensor([self.average.count])
        for index, pieces in enumerate(zip(*map(_tensors, self._all_before()), strict=True)):
            whole = pieces[0].new_zeros(self.schedule.rows(1), *pieces[0].shape[1:])
            whole[self._rows.start : self._rows.stop] = torch.cat(pieces)
            state[f"tbptt/{index}"] = ranks.all_reduce(whole) if whole.numel() else whole
        return state

    def restore(self, state: dict[str, Tensor], steps: int) -> None:
        """Go on after `steps` steps. The stage must be as it was when `state` was taken."""
        for name, tensor in self._weights().items():
            tensor.copy_(state[name])
        self.optimizers.restore(state)
        if self.average:
            self.average.count = int(state.get("average_count", steps))
        for index, before in enumerate(self._all_before()):
            rows = self._rows[index * self._micro_rows :][: self._micro_rows]
            stored = (state[f"tbptt/{part}"][rows.start : rows.stop] for part in count())
            if before is not None:
                self.carried[index] = _filled(before, stored)

    def _sequences(self, rows: Tensor) -> Tensor:
        """A model that has a segment shortens its sequences itself."""
        if self.stage.length and not self.weights.model.architecture.segment:
            rows = rows.reshape(-1, self.stage.length)
        return rows.contiguous()

    def _random_tokens(self, shape: tuple[int, int]) -> Tensor:
        return torch.randint(self.weights.master.embed.num_embeddings, shape, device=self.runtime.torch_device)

    def _try_objective(self) -> None:
        model = self.weights.model
        objective = model.get_submodule(OBJECTIVE)
        inputs = torch.zeros(1, min(self.schedule.window, 256), dtype=torch.int64, device=self.runtime.torch_device)
        hidden, _ = model(inputs)
        with trying(type(objective), "forward"):
            loss = objective(model, hidden, inputs, inputs)
            require(isinstance(loss, Tensor) and loss.ndim == 0, "must return the summed loss, as a tensor of shape ()")
            require(loss.requires_grad, "must return a loss that has a gradient")

    def _without_objective(self, model: LanguageModel) -> LanguageModel:
        if self.schedule.objective:
            delattr(model, OBJECTIVE)
        return model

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
        if self.average:
            for (name, _), value in zip(master.named_parameters(), self.average.values, strict=True):
                named[f"average/{name}"] = value
        return named

    def _start_optimizing(self) -> None:
        model, decay = self.weights.master, self.schedule.ema_decay
        self.carried = {}
        self.optimizers = self.optim.build(model, self.runtime)
        for method in ("step", "state", "restore"):
            require(
                hasattr(self.optimizers, method),
                f"{type(self.optim).__name__}.build returned no Optimizers: {method} is missing",
            )
        averaging = self.schedule.averaging
        if averaging is None and decay is not None:
            averaging = EMA(decay)
        self.average = Average(model.parameters(), averaging) if averaging else None

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        if name.partition(".")[0] == OBJECTIVE:  # which is never packed
            return weight
        bits = (
            self.schedule.qat_embedding_bits if self._roles[f"{name}.weight"] == "embedding" else self.schedule.qat_bits
        )
        scale = weight.abs().amax(1, keepdim=True).clamp_(min=1e-12) / (2 ** (bits - 1) - 1)
        return (weight / scale).round_().mul_(scale)


def _built(objective: Objective, model: LanguageModel) -> nn.Module:
    with trying(type(objective), "build"):
        module = objective.build(model.architecture)
        require(isinstance(module, nn.Module), f"must return an nn.Module, not {type(module).__name__}")
    return module


def _tensors(state: State | None) -> list[Tensor]:
    return [tensor for part in state or () if part is not None for tensor in part]


def _filled(like: State, tensors: Iterator[Tensor]) -> State:
    """The inverse of `_tensors`."""
    return map_state(lambda tensor: next(tensors).to(tensor.device, copy=True), like)

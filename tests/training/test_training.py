import math
import time
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from stepping import draw_gradients, optimizers_of, take_step
from tiny import CPU, TINY, VOCABULARY, configured, on_ranks, random_model, stream_of
from torch._dynamo.testing import CompileCounterWithBackend

from pgolf.errors import UserError
from pgolf.system import ranks
from pgolf.system.progress import logging_to
from pgolf.training.averaging import EMA, Average
from pgolf.training.loop import train
from pgolf.training.resume_state import Saver
from pgolf.training.schedules import Warmdown
from pgolf.training.trainer import Trainer

SCHEDULE, OPTIM = configured(*TINY).train, configured(*TINY).optim
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=3000)


def fit(folder, optim=OPTIM, runtime=CPU, clock=time.perf_counter, saver=None, **changes):
    model, curve = random_model("model.layers=MA"), []
    schedule = replace(SCHEDULE, **{"steps": 4, "log_every": 1, **changes})
    training = train(
        model, stream_of(TOKENS, folder / str(ranks.rank())), schedule, optim, runtime, curve.append, clock, saver
    )
    return model.state_dict(), curve, training


@pytest.mark.parametrize("equalise_rows", [True, False])
def test_batched_muon_matches_the_definition(equalise_rows):
    """On matrices that are tall, wide and square, several of each shape."""
    keys = "momentum_start=0.9", "momentum=0.9", "matrix_lr=0.1", "weight_decay=0.04", f"equalise_rows={equalise_rows}"
    model = random_model("model.layers=AA")
    optimizers = optimizers_of(model, configured(*(f"optim.{key}" for key in keys)).optim)
    weights = [matrix.weight for name, matrix in model.matrices().items() if name != "embed"]
    expected = [weight.detach().clone() for weight in weights]
    velocities = [torch.zeros_like(weight) for weight in weights]
    for step in range(3):
        draw_gradients(model, step)
        for weight, plain, velocity in zip(weights, expected, velocities, strict=True):
            x = weight.grad + 0.9 * velocity.mul_(0.9).add_(weight.grad)
            x = x / x.norm(dim=1, keepdim=True) if equalise_rows else x
            u, singular, v = torch.linalg.svd(x / x.norm(), full_matrices=False)
            for a, b, c in OPTIM.newton_schulz:
                singular = a * singular + b * singular**3 + c * singular**5
            plain.mul_(1 - 0.1 * 0.04).sub_(0.1 * max(1, x.shape[0] / x.shape[1]) ** 0.5 * (u * singular) @ v)
        take_step(optimizers, step)
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("role", ["matrix", "embedding", "scalar"])
def test_a_roles_learning_rate_moves_its_weights_and_no_others(role):
    model, still = random_model(), {"matrix_lr": 0, "embedding_lr": 0, "scalar_lr": 0}
    optimizers = optimizers_of(model, replace(OPTIM, **still | {f"{role}_lr": 0.1}))
    draw_gradients(model)
    take_step(optimizers)
    before = random_model().state_dict()
    moved = [name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])]
    assert moved == [name for name, its_role in model.roles().items() if its_role == role]


def test_the_average_is_float32():
    weight = torch.ones(1, dtype=torch.bfloat16)
    average = Average([weight], EMA(0.997))
    for value in (1.0, 1.5):
        weight.fill_(value)
        for step in range(1000):
            average.update(step + 1, 1.0)
    assert average.values[0].item() == pytest.approx(1.5 - 0.5 * 0.997**1000 / (1 + 0.997**1000), abs=1e-4)


def test_the_average_forgets_the_initial_weights():
    weight = torch.full([1], 7.0)
    average = Average([weight], EMA(0.997))
    weight.fill_(2)
    for step in range(20):
        average.update(step + 1, 1.0)
    assert average.values[0].item() == 2


def test_the_average_replaces_the_weights(tmp_path):
    constant = Warmdown(steps=None, share=0)
    one, two = (fit(tmp_path, steps=steps, lr_schedule=constant, averaging=EMA(None))[0] for steps in (1, 2))
    averaged = fit(tmp_path, steps=2, lr_schedule=constant, averaging=EMA(0.5))[0]
    torch.testing.assert_close(averaged, {name: (one[name] + 2 * two[name]) / 3 for name in one})


def test_warm_down_by_steps():
    schedule = configured("experiment=hybrid7_minute").train
    rates = [schedule.lr_scale(step, schedule.steps_left(step, 0.0)) for step in (0, 300, 450, 599)]
    assert rates == [1, 1, 0.5, 1 / 300]


def test_warm_down_by_the_clock():
    schedule = configured("experiment=hybrid7").train
    rates = [schedule.lr_scale(step, schedule.steps_left(step, step * 0.1)) for step in (0, 3000, 4700, 5990)]
    assert rates == pytest.approx([1, 1, 0.5, 10 / 2600], abs=1e-3)


@pytest.mark.parametrize("steps", [None, 1000])
def test_a_step_count_does_not_override_the_clock(tmp_path, monkeypatch, steps):
    now, step = [0.0], Trainer.__call__
    monkeypatch.setattr(Trainer, "__call__", lambda *arguments: (now.append(now[-1] + 1), step(*arguments))[1])
    _, curve, training = fit(tmp_path, clock=lambda: now[-1], steps=steps, seconds=12)
    assert 9 <= training.steps == training.train_seconds <= 12
    assert curve[-1]["rate"] < 0.3
    assert [point["seconds"] for point in curve] == [point["step"] for point in curve]


def test_seconds_alone_replace_a_presets_steps():
    assert configured("train.seconds=5").train.steps is None
    assert configured("train.seconds=5", "train.steps=7").train.steps == 7


def test_accumulation_equals_one_large_batch():
    batch, gradients = torch.randint(VOCABULARY, (8, 65)), []
    for tokens in (512, 192):
        trainer = Trainer(random_model(), replace(SCHEDULE, micro_batch_tokens=tokens), OPTIM, CPU)
        trainer.accumulate(batch)
        gradients.append([parameter.grad for parameter in trainer.weights.master.parameters()])
    model = random_model()
    plain = torch.autograd.grad(model.nats(model(batch[:, :-1])[0], batch[:, 1:]).mean(), list(model.parameters()))
    torch.testing.assert_close(gradients, [list(plain)] * 2)


def test_qat_rounds_the_matrices_and_the_lookup_but_not_the_head():
    trainer = Trainer(random_model(), replace(SCHEDULE, qat_bits=2, qat_embedding_bits=3), OPTIM, CPU)
    trainer(0, 0.0, torch.randint(VOCABULARY, (8, 65)))
    copy, master = trainer.weights.model, trainer.weights.master
    assert max(len(row.unique()) for row in copy.layers[0].mlp.up.weight) == 3
    assert max(len(row.unique()) for row in copy.embed.weight) == 7
    assert torch.equal(copy.raw_logits(torch.eye(32)), master.embed.weight.T)
    assert master.layers[0].mlp.up.weight.grad.all()


@pytest.mark.slow
def test_compiled_training_matches_eager_through_qat_with_no_new_graph(tmp_path, monkeypatch):
    counter, at_warm_up, warm_up = CompileCounterWithBackend("aot_eager"), [], Trainer.warm_up
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setattr(Trainer, "warm_up", lambda self: (warm_up(self), at_warm_up.append(counter.frame_count)))

    def losses(compile, qat_below):
        curve = fit(tmp_path, runtime=replace(CPU, compile=compile), qat_below=qat_below, qat_bits=2)[1]
        return [point["loss"] for point in curve]

    compiled, eager, unrounded = losses(True, 0.6), losses(False, 0.6), losses(False, 0)
    assert at_warm_up == [counter.frame_count] == [5]  # the embedding, each kind of layer, the merge, and the loss
    assert compiled == pytest.approx(eager, abs=1e-3)
    assert eager[:3] == unrounded[:3]
    assert abs(eager[3] - unrounded[3]) > 5e-3


def test_tbptt_carries_each_rows_state_along_its_own_stream(tmp_path):
    model, stream, curve = random_model("model.layers=MM"), stream_of(TOKENS, tmp_path), []
    schedule = replace(SCHEDULE, tbptt=True, steps=3, log_every=1, micro_batch_tokens=192, qat_below=0)
    train(model, stream, schedule, replace(OPTIM, matrix_lr=0, embedding_lr=0, scalar_lr=0), CPU, curve.append)
    rows = torch.from_numpy(TOKENS).view(8, -1)[:, : 3 * 64 + 1]
    expected = model.nats(model(rows[:, :-1])[0], rows[:, 1:]).view(8, 3, 64).mean((0, 2))
    assert [point["loss"] for point in curve] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_non_finite_loss_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"the loss is nan at step \d"):
        fit(tmp_path, replace(OPTIM, matrix_lr=1e38))


_SAVING_ONCE = {"tbptt": True, "micro_batch_tokens": 128, "save_seconds": 5.5}  # the clock is read twice a step


def _fit_with_a_slow_first_rank(folder):
    if ranks.rank() == 0:
        time.sleep(0.5)
    ticks = iter(range(1000))
    by_clock = fit(folder, steps=None, seconds=20, clock=lambda: next(ticks) * (1 + ranks.rank()))[2].steps
    return *fit(folder)[:2], by_clock, _fit_twice(folder / str(ranks.world_size()))


def _fit_twice(folder):
    """The second time, the last step alone is taken, from what the first time saved before it."""
    optim, runs = replace(OPTIM, clip=0.05), []
    for _ in range(2):
        ticks = count()
        with Saver(folder / "saved", "inputs") as saver:
            runs.append(fit(folder, optim, CPU, partial(next, ticks), saver, **_SAVING_ONCE))
        ranks.all_reduce(torch.zeros(1))
    (first, _, _), (second, _, training) = runs
    assert training.resumed_at == 3
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    return first


@pytest.mark.slow
def test_ranks_match_one_rank_and_stop_together(tmp_path):
    """Three divide neither the rows nor the matrices evenly. test_plugins.py has two."""
    weights, curve, by_clock, clipped = _fit_with_a_slow_first_rank(tmp_path / "alone")
    others = on_ranks(3, partial(_fit_with_a_slow_first_rank, tmp_path), tmp_path)
    for other_weights, other_curve, other_by_clock, other_clipped in others:
        torch.testing.assert_close((other_weights, other_clipped), (weights, clipped), atol=1e-3, rtol=0)
        torch.testing.assert_close(other_clipped, others[0][-1], atol=0, rtol=0)
        assert math.isclose(other_curve[-1]["loss"], curve[-1]["loss"], abs_tol=1e-4)
        assert other_by_clock == by_clock

    with Saver(tmp_path / "3/saved", "inputs") as saver:  # one rank goes on from what several saved
        resumed, _, training = fit(tmp_path, replace(OPTIM, clip=0.05), saver=saver, **_SAVING_ONCE)
    assert training.resumed_at == 3
    torch.testing.assert_close(resumed, others[0][-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("clip", [None, 0.05])
def test_a_group_of_one_steps_as_no_group_does(tmp_path, device, clip):
    """The same collectives run as among several ranks: NCCL's, on a GPU."""

    def step():
        model, runtime = random_model().to(device), replace(CPU, device=device)
        optimizers = optimizers_of(model, replace(OPTIM, clip=clip), runtime)
        draw_gradients(model)
        take_step(optimizers)
        states.append(optimizers.state() | ({} if clip else model.state_dict()))

    states = []
    step()
    ranks.as_rank(step, device == "cuda", 0, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    torch.testing.assert_close(*states, atol=0, rtol=1e-5 if clip else 0)  # the norm is summed in another order


@pytest.mark.parametrize(("steps", "epochs", "wraps"), [(5, "0.85", False), (7, "1.19", True)])
def test_the_log_says_how_often_the_text_is_read(tmp_path, steps, epochs, wraps):
    with logging_to(tmp_path / "log"):
        training = fit(tmp_path, steps=steps)[2]
    first, *_, last = lines = (tmp_path / "log").read_text().splitlines()
    assert first.endswith(f"3,000 tokens, enough for 5 steps: {steps} steps read it {epochs} times")
    assert (last, training.epochs) == (f"Training read its text {epochs} times", pytest.approx(steps * 512 / 3000))
    assert sum("runs out in step 6, and starts again" in line for line in lines) == wraps


@pytest.mark.gpu
def test_the_peak_memory_leaves_out_what_was_freed_before_the_run(tmp_path):
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    training = fit(tmp_path, runtime=replace(CPU, device="cuda", compile=False, cuda_graphs=False))[2]
    assert 0 < training.peak_gib < 1

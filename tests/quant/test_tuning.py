from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from tiny import CPU, VOCABULARY, command, configured, on_ranks, random_model, stream_of

from pgolf.errors import UserError
from pgolf.formats.loading import load_checkpoint
from pgolf.quant.tuning import Tuner
from pgolf.system import ranks

TUNED = ["quant=tuned_waterfill", "quant.max_bytes=26000", "quant.calibration.sequences=32", "quant.batch_tokens=1024"]


def tuner_of(model):
    free = {name: matrix.weight.detach().clone() for name, matrix in model.matrices().items()}
    factors = {name: (torch.ones(len(weight)), torch.eye(weight.shape[1])) for name, weight in free.items()}
    return Tuner(model, free, factors, CPU)


def divergence(student, teacher, tokens):
    found, exact = (model.logits(model(tokens)[0]).log_softmax(-1) for model in (student, teacher))
    return (exact.exp() * (exact - found)).sum()


def test_the_gradients_are_those_of_the_divergence_from_the_float_model():
    model, tokens = random_model(), torch.randint(VOCABULARY, (3, 20))
    tuner = tuner_of(model)
    tuner.fix({"embed": (10 * model.embed.weight.detach()).round() / 10})
    found = tuner.gradients(tokens)
    weights = [tuner.student.matrices()[name].weight for name in tuner.free]
    expected = torch.autograd.grad(divergence(tuner.student, model, tokens), weights)
    assert "embed" not in tuner.free
    torch.testing.assert_close(found, list(expected), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("stages", [2, 4, 100])
def test_every_matrix_is_in_one_stage_in_the_models_order(stages):
    model = random_model()
    found = configured("quant=tuned_waterfill", f"quant.stages={stages}").quant.in_stages(model)
    assert [name for stage in found for name in stage] == list(model.matrices())
    assert 2 <= len(found) <= stages


@pytest.mark.parametrize(
    ("override", "cause"), [("quant/calibration=self", "reads training text"), ("quant.stages=1", "at least 2")]
)
def test_settings_that_leave_nothing_to_tune_on_are_refused(override, cause):
    with pytest.raises(UserError, match=cause):
        configured("quant=tuned_waterfill", override)


def _two_steps(folder):
    model, stream = random_model(), stream_of(np.arange(2000) * 7 % VOCABULARY, folder / str(ranks.rank()))
    batches = configured("quant=tuned_waterfill", "train.window=16", "quant.batch_tokens=40").quant.batches(
        stream, CPU, 3
    )
    tuner = tuner_of(model)
    tuner.fix({"embed": (10 * model.embed.weight.detach()).round() / 10})
    for _ in range(2):
        tuner.step(next(batches), 0.01)
    return {name: weight - model.matrices()[name].weight.detach() for name, weight in tuner.free.items()}


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(tmp_path):
    alone = _two_steps(tmp_path)
    first, second = on_ranks(2, partial(_two_steps, tmp_path), tmp_path)
    for name, change in alone.items():
        assert torch.equal(first[name], second[name])
        assert (first[name] - change).norm() < 1e-3 * change.norm(), name


def test_tuning_comes_closer_to_the_float_model_in_the_same_bytes(trained, tmp_path):
    model, held_out = random_model(), torch.randint(VOCABULARY, (32, 64))
    checkpoint = replace(load_checkpoint(trained, prefer_float=True), model=model)
    quant = configured(*TUNED, "quant.stages=4", "quant.calibration.window=64").quant
    stream = stream_of(torch.randint(VOCABULARY, [100_000]), tmp_path)
    statistics = quant.measure(model, quant.calibration.text(model, stream, CPU, 0), CPU, 0)

    def cost(artifact):
        assert 0.99 * quant.max_bytes < len(artifact) <= quant.max_bytes
        (tmp_path / "model.pgolf").write_bytes(artifact.content)
        return divergence(load_checkpoint(tmp_path / "model.pgolf").model, model, held_out)

    plain, tuned = quant.pack(checkpoint, statistics, CPU), quant.tune(checkpoint, statistics, stream, CPU, 0).pack()
    assert cost(tuned) < 0.9 * cost(plain)


def test_steps_so_long_that_the_budget_is_missed_leave_the_untuned_artifact(trained, tmp_path):
    reckless = "quant.stages=2", "quant.steps=1", "quant.lr=1000"
    result = command("quantize", f"checkpoint={trained}", "device=cpu", *TUNED, *reckless, out=tmp_path)
    assert "lower quant.lr" in (tmp_path / "run.log").read_text()
    assert result["artifact_bytes"] <= 26_000
    assert 0 < result["tuning_seconds"] < result["packing_seconds"]

"""A step that is replayed from CUDA graphs is the step that Python would have launched."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from stopping import curve, stop
from tiny import LOOPED, MODEL, command, configured, random_model
from torch import nn

from pgolf.system import cuda_graphs
from pgolf.system.runtime import Runtime
from pgolf.training.objective import Objective
from pgolf.training.trainer import Trainer

pytestmark = pytest.mark.gpu

RUN = [*MODEL, "train.window=64", "train.batch_tokens=512", "train.micro_batch_tokens=256", "train.steps=50"]
RUN += ["train.log_every=1", "quant=none", "ttt=none", "eval=windows", "eval.max_docs=2", "train.val_every=20"]
SCHEDULES = ["train.length_schedule=[[0,16],[0.5,24]]", "train.batch_schedule=[[0.7,1024,1.5]]"]
CASES = {
    "looped": [*LOOPED, "optim=recurrent11", "model.untie_mlps=true", "optim/decay_schedule=late_half", *SCHEDULES],
    "hybrid": ["train.tbptt=true", "optim.normuon_beta=0.9", "optim.cautious=true", "optim.embedding_decay=0.1"],
    "torch_optimizer": ["model.layers=A", "optim/matrix=adamw", "optim.clip=0.5", "train.fp8=true"],
}


def losses(folder):
    return np.array([loss for _, loss in curve(folder)])


@pytest.fixture
def deterministic(monkeypatch):
    """PyTorch's atomic additions come in any order, so that even two runs without graphs would drift apart."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("case", CASES)
def test_fifty_steps_have_the_same_losses_across_stages_and_a_resume(case, corpus, tmp_path, monkeypatch):
    overrides, recorded, record = [*RUN, *corpus, *CASES[case]], [], Trainer.record
    monkeypatch.setattr(Trainer, "record", lambda trainer: (record(trainer), recorded.append(len(trainer._recorded))))
    command("train", *overrides, "cuda_graphs=false", out=tmp_path / "plain")
    stop(overrides, tmp_path / "replayed", step=30)
    command("train", f"resume={tmp_path / 'replayed'}", *overrides, out=tmp_path / "replayed")
    assert recorded == [3 if case == "looped" else 1] * 2
    np.testing.assert_array_equal(losses(tmp_path / "replayed"), losses(tmp_path / "plain"))


@dataclass(frozen=True)
class Unrecordable(Objective):
    fault: str

    def build(self, architecture):
        return UnrecordableLoss(self.fault)


class UnrecordableLoss(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, model, hidden, inputs, targets):
        nats = model.nats(hidden, targets)
        if self.fault == "waits":
            return nats[targets > 1].sum()
        self.calls += 1
        return nats.sum() / self.calls


@pytest.mark.parametrize(("fault", "cause"), [("waits", "synchronizing"), ("counts", "counts")])
def test_a_plug_in_that_cannot_be_recorded_runs_without_and_the_log_says_why(fault, cause, caplog):
    config = configured(*RUN)
    train = replace(config.train, objective=Unrecordable(fault))
    trainer = Trainer(random_model("model.layers=A"), train, config.optim, Runtime(compile=False))
    trainer.warm_up()
    with caplog.at_level("INFO", "pgolf"):
        trainer.record()
    assert cause in caplog.text
    batch = torch.randint(2, 400, (8, 65), device="cuda")
    first, second = (trainer(step, 1.0, batch).item() for step in range(2))
    assert second < first


def test_work_between_graphs_is_done_in_its_place_in_every_replay():
    total, seen = torch.zeros((), device="cuda"), []

    def work():
        total.add_(1)
        cuda_graphs.between_graphs(lambda: seen.append(total.item()))
        total.mul_(2)

    work()
    replay = cuda_graphs.capture(work)
    replay(), replay()
    assert (seen, total.item()) == ([1, 3, 7], 14)

"""The five examples, in one tiny run."""

import pytest
import safetensors.torch
import torch
from stopping import stop, weights
from tiny import TINY, command, result_of

from pgolf.cli.submit import main as submit
from pgolf.components import check_component
from pgolf.formats.registry import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"
CONF = f"--config-dir={EXAMPLES / 'conf'}"
RUN = [CONF, "experiment=plugins", *TINY, "model.layers=GA", "train.steps=6", "train.qat_below=0"]
RUN += ["quant=rtn_int8", "eval=windows", "ttt=none"]
RUN += ["optim.adam_eps=1e-5"]  # or Adam makes a step of the rounding error in a gradient that is almost 0


@pytest.fixture(scope="module", autouse=True)
def on_the_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield


@pytest.fixture(scope="module")
def run(on_the_path, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples") / "run"
    command("train", *RUN, *corpus, out=folder)
    return folder


def test_the_mixer_and_the_mlp_keep_the_contract():
    from gelu_mlp import Gelu
    from min_gru import MinGRU

    check_component(MinGRU(expand=2), EXAMPLES / "conf")
    check_component(Gelu(expand=3), EXAMPLES / "conf")


def test_they_train_on_two_ranks_as_on_one(run, corpus, tmp_path):
    result = command("train", *RUN, *corpus, "nproc=2", out=tmp_path)
    one, two = (safetensors.torch.load_file(folder / "checkpoint.safetensors") for folder in (run, tmp_path))
    assert one["layers.0.mixer.out.weight"].any() and one["layers.0.mlp.2.weight"].any()
    torch.testing.assert_close(two, one, rtol=0, atol=3e-5)
    assert result["val_bpb"] == pytest.approx(result_of(run)["val_bpb"], abs=1e-4)
    assert [stage["name"] for stage in result["stages"]] == ["float", "quantized", "blend"]


def test_they_resume(run, corpus, tmp_path):
    stop([*RUN, *corpus], tmp_path, step=3)
    assert command("train", CONF, f"resume={tmp_path}", out=tmp_path)["val_bpb"] == result_of(run)["val_bpb"]
    assert weights(tmp_path) == weights(run)


def test_they_pass_the_audit_and_are_submitted(run, tmp_path):
    submit([str(run), "-o", str(tmp_path / "record"), CONF, "--author=a", "--github-id=a"])
    assert "Audit" in (tmp_path / "record/README.md").read_text("utf-8")
    script, names = (tmp_path / "record/train_gpt.py").read_bytes(), {"__name__": "train_gpt"}
    exec(script, names)
    names["unpack"](tmp_path / "source")
    assert {file.name for file in tmp_path.glob("source/*.py")} == {file.name for file in EXAMPLES.glob("*.py")}
    assert len(script) < 100_000

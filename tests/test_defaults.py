"""The default is the better result."""

import pytest
from tiny import command, configured

from pgolf.formats.registry import ROOT

_FOLDER = ROOT / "conf/experiment"
EXPERIMENTS = [file.relative_to(_FOLDER).with_suffix("").as_posix() for file in sorted(_FOLDER.rglob("*.yaml"))]


@pytest.mark.slow
def test_every_experiment_has_a_budget_and_scores_at_temperature_one_without_the_bigram_blend():
    for experiment in EXPERIMENTS:
        config = configured(f"experiment={experiment}")
        assert (config.quant.max_bytes, config.eval.temperature) == (15_900_000, 1), experiment
        assert type(config.blend).__name__ != "Bigram", experiment


def test_the_flagship_has_the_records_weight_decay():
    assert configured("experiment=flagship").optim.weight_decay == 0.095


def test_the_flagship_differs_from_the_record_in_its_quantizer_alone():
    flagship, record = (configured(f"experiment={name}").plain for name in ("flagship", "record2135"))
    assert {key for key in record if flagship[key] != record[key]} - {"out"} == {"quant"}


@pytest.mark.slow
def test_the_default_recipe_costs_a_briefly_trained_model_under_a_thousandth(corpus, tmp_path):
    short = "train.steps=20", "train.window=64", "train.batch_tokens=256", "eval=windows", "ttt=none"
    result = command("train", *corpus, *short, "model.vocab_size=400", "quant.calibration.sequences=8", out=tmp_path)
    unquantized, quantized = (stage["val_bpb"] for stage in result["stages"])
    assert quantized - unquantized < 0.001
    assert not result["fallbacks"]


@pytest.mark.parametrize(
    "overrides",
    ["quant=waterfill quant.max_bytes=6000", "quant.max_bytes=80000", "model.width=1024 model.layers=AAAAAAAAA"],
)
@pytest.mark.slow
def test_a_budget_that_plan_refuses_is_refused_before_training(corpus, tmp_path, overrides):
    for name in ("plan", "train"):
        with pytest.raises(SystemExit, match="parameters cannot fit"):
            command(name, *corpus, *overrides.split(), out=tmp_path / name)
    assert not (tmp_path / "train/curves.jsonl").exists()

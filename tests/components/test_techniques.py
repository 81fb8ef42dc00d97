import re

import pytest
from tiny import TINY, command, configured, result_of

from pgolf.formats.checkpoint import outline
from pgolf.formats.registry import ROOT

pytestmark = pytest.mark.slow
TECHNIQUES = {file.stem for file in ROOT.glob("conf/technique/*.yaml")}


def test_every_arm_trains_packs_and_has_a_score_and_a_name_of_its_own(corpus, tmp_path, capsys):
    quick = "model.layers=AA", "train.steps=4", "eval=windows", "eval.max_docs=1", "ttt=none"
    (tmp_path / "conf/experiment").mkdir(parents=True)  # quant= on the command line would overrule technique=ternary
    (tmp_path / "conf/experiment/quick.yaml").write_text("# @package _global_\ndefaults: [{override /quant: rtn_int6}]")
    config = f"--config-dir={tmp_path / 'conf'}", "experiment=quick"
    command("train", *config, "sweep=techniques", *TINY, *corpus, *quick, out=tmp_path / "sweep")
    arms = {path.parent.name.partition("_")[2]: result_of(path.parent) for path in tmp_path.glob("sweep/*/result.json")}
    assert arms.keys() == TECHNIQUES - {"untied_mlps"}  # which needs a loop, and has one in loop_untied
    assert all(arm["finished"] and arm["artifact_bytes"] for arm in arms.values())
    # Before rounding, which can erase what one step of a lower decay changes.
    assert len({arm["stages"][0]["val_bpb"] for arm in arms.values()}) == len(arms)
    report = capsys.readouterr().out.rpartition("Scored on")[2]
    assert set(re.findall(r"technique=(\w+)", report)) == arms.keys()


def test_techniques_go_together_and_fit_an_experiments_own_sizes():
    config = configured(
        "experiment=recurrent11", "technique=[value_embeddings,untied_mlps,length_schedule,swa,ternary]"
    )
    assert (config.model.value_layers, config.model.loop) == ([9, 10], [3, 5])
    assert config.train.length_schedule == [[0, 512], [0.1, 1024], [0.7, 2048]]
    assert config.train.averaging.every == 50
    config.quant.check_model(outline(config.model))


def test_the_manual_lists_every_technique():
    assert set(re.findall(r"`technique=(\w+)`", (ROOT / "docs/techniques.md").read_text("utf-8"))) == TECHNIQUES

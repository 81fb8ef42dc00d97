import json
import struct
from unittest import mock

import pytest
from tiny import TINY, command, result_of

wandb = pytest.importorskip("wandb")


def offline_run(folder):
    """The run, its history and its summary. The file is blocks of 32 KiB, in chunks that each have a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    content, position, pending, records = path.read_bytes(), 7, b"", []
    while position + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        position += -position % 32768 if -position % 32768 < 7 else 0
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    run = next(record.run for record in records if record.HasField("run"))
    history = [values(record.history.item) for record in records if record.HasField("history")]
    return run, values(run.config.update), history, values(item for record in records for item in record.summary.update)


def test_each_arm_is_a_run_with_its_config_curve_and_score(corpus, tmp_path):
    arms = ["-m", "logger=wandb", "train.steps=3", "quant=none", "ttt=none", "eval.max_docs=2"]
    command("train", *arms[:1], *TINY, *corpus, *arms[1:], "seed=1,2", out=tmp_path / "seeds")
    folders = sorted(path.parent for path in tmp_path.glob("seeds/*/result.json"))
    for seed, folder in zip((1, 2), folders, strict=True):
        run, config, history, summary = offline_run(folder)
        assert (run.run_group, config["seed"], config["model"]["width"]) == ("seeds", seed, 32)
        assert run.display_name == f"seed={seed}"
        assert [point["train/step"] for point in history] == [1, 3]
        assert summary["float/val_bpb"] == summary["val_bpb"] == result_of(folder)["val_bpb"]
        assert summary["partial"] == "first 2 of 12 documents"


@pytest.mark.parametrize(("logged_in", "mode"), [(True, "online"), (False, "offline")])
def test_the_mode_follows_the_login_and_never_prompts(trained, tmp_path, monkeypatch, logged_in, mode):
    monkeypatch.delenv("WANDB_MODE")
    with mock.patch("wandb.login", return_value=logged_in) as login, mock.patch("wandb.init") as init:
        command("eval", f"checkpoint={trained}", "logger=wandb", out=tmp_path)
    login.assert_called_with(prompt=False, verify=False)
    assert init.call_args.kwargs["mode"] == mode


def test_a_failure_of_wandb_ends_no_run(trained, tmp_path):
    with mock.patch("wandb.init", side_effect=ConnectionError("down")):
        assert command("eval", f"checkpoint={trained}", "logger=wandb", out=tmp_path)["finished"]
    assert "W&B failed" in (tmp_path / "run.log").read_text()

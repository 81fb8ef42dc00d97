import re
import sys
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from tiny import CPU, TINY, configured, documents, result_of, stream_of, write_jsonl

from pgolf.cli import run_command
from pgolf.errors import UserError
from pgolf.loading import CHECKPOINT, load_checkpoint
from pgolf.registry import ROOT
from pgolf.runtime import Runtime
from pgolf.scoring.audit import audit_scoring, files, model_probes
from pgolf.scoring.audit.replay import Subject
from pgolf.scoring.audit.verdicts import Status
from pgolf.scoring.score import Validation

PLUGINS = Path(__file__).parent / "plugins_audit"
SMALL = {  # so that each has updated many times by the end of a short text
    "eval=sliding": ["eval.stride=48"],
    "eval=stateful_overlap": ["eval.lanes=2"],
    "eval=stream": ["eval.lanes=2"],
    "ttt=chunk_sgd": ["ttt.windows=2"],
    "ttt=lora_phased": ["ttt.documents=2", "ttt.rank=4", "ttt.context=64", "ttt.prefix=2", "ttt.global_block=64"],
    "blend=bigram": ["blend.batch=64"],
    "blend=tilt": ["blend.context=2"],
}
SMALL["ttt=lora_cached"] = SMALL["ttt=lora_phased"]


def choices(group):
    return sorted(f"{group}={file.stem}" for file in (ROOT / "conf" / group).glob("*.yaml"))


@pytest.fixture(autouse=True)
def cheats(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    return __import__("cheats")


@pytest.fixture(scope="module")
def subject(trained, tmp_path_factory):
    """From the shipped choices that are named, on four short documents."""
    checkpoint = load_checkpoint(trained)
    tokenizer = checkpoint.tokenizer
    tokens = np.concatenate(list(tokenizer.encode(text[:150] for text in documents()[:4])))
    text = Validation.read(stream_of(tokens, tmp_path_factory.mktemp("val")), tokenizer, None)

    def make(*chosen, **changes):
        chosen = {"eval": "eval=windows", "ttt": "ttt=none"} | {choice.split("=")[0]: choice for choice in chosen}
        small = [override for choice in chosen.values() for override in SMALL.get(choice, [])]
        config = configured(*TINY, *chosen.values(), *small)
        made = Subject(checkpoint.model, text, tokenizer.bos, config.eval, config.ttt, config.blend, CPU)
        return replace(made, **changes)

    return make


def statuses(findings):
    return {verdict.rule: findings.status(verdict.rule) for verdict in findings.verdicts}


def failed(subject):
    return {rule for rule, status in statuses(audit_scoring(subject)[0]).items() if status == Status.FAIL}


def audit(*overrides, out):
    """The command's error, if any, and its verdicts by rule."""
    error = None
    with mock.patch.object(sys, "argv", ["pgolf", *map(str, overrides), f"out={out}", "--config-dir", str(PLUGINS)]):
        try:
            run_command("audit")
        except SystemExit as stop:
            error = stop.code
    lines = (out / "audit.log").read_text().splitlines() if (out / "audit.log").exists() else []
    return error, {line[:17].strip(): line[17:] for line in lines} | {"all": "\n".join(lines)}


@pytest.mark.parametrize("ttt", choices("ttt"))
def test_every_shipped_ttt_passes_with_every_eval_that_it_accepts(subject, ttt):
    blends, audited = cycle(np.roll(choices("blend"), choices("ttt").index(ttt)).tolist()), 0
    for context in choices("eval"):
        made = subject(context, ttt, next(blends))
        try:
            made.ttt and made.ttt.check_with(made.model, made.context)
        except UserError:
            continue
        findings, _ = audit_scoring(made)
        expected = dict.fromkeys(["causal", "normalised", "one pass"], Status.PASS)
        assert statuses(findings) == expected | {"score first": Status.PASS if made.ttt else Status.NOT_CHECKED}
        shares = "lora" in ttt or (ttt not in ("ttt=none", "ttt=slot") and hasattr(made.context, "lanes"))
        assert findings.notes[-1].startswith("Order: customary" if shares else "Order: strict")
        audited += 1
    assert audited


@pytest.mark.parametrize(
    "device, chosen",
    [
        pytest.param(device, chosen, marks=[pytest.mark.gpu] * (device == "cuda"))
        for device, chosen in product(
            ["cpu", "cuda"], [("eval=stream", "ttt=chunk_sgd", "blend=bigram"), ("ttt=lora_cached",)]
        )
    ],
)
def test_bfloat16_passes_what_is_honest(subject, device, chosen):
    findings, _ = audit_scoring(subject(*chosen, runtime=Runtime(device, "bfloat16")))
    assert set(statuses(findings).values()) == {Status.PASS}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_still_catches_cheats(subject, cheats, device):
    ttt, blend = cheats.Plugin("LooksAheadLate"), cheats.PublishedBigram(64, 0.03, 10)
    assert failed(subject(ttt=ttt, blend=blend, runtime=Runtime(device, "bfloat16"))) == {"causal", "normalised"}


@pytest.mark.parametrize(
    "nats, in_float32, causal", [(0.005, False, Status.PASS), (0.005, True, Status.FAIL), (0.05, False, Status.FAIL)]
)
def test_float32_settles_a_move_that_rounding_could_explain(subject, monkeypatch, nats, in_float32, causal):
    """As if an update rounded one way whenever the text is the real one, and another way whenever it is not."""
    made, replay = subject("ttt=chunk_sgd", runtime=Runtime("cpu", "bfloat16")), model_probes.replay

    def unlucky(given, recording, origin, chunk, *rest):
        losses, rows = replayed = replay(given, recording, origin, chunk, *rest)
        if given.text is made.text or origin == chunk or not (in_float32 or given.runtime == made.runtime):
            return replayed
        return replayed._replace(losses=losses + nats, rows={position: row + nats for position, row in rows.items()})

    monkeypatch.setattr(model_probes, "replay", unlucky)
    findings, _ = audit_scoring(made)
    assert findings.status("causal") == causal
    assert ("rounding left causal open" in findings.notes[0]) == (nats == 0.005)


@pytest.mark.parametrize(
    "learner, rules",
    [
        ("TrainsFirst", {"score first", "causal"}),
        ("LooksAheadLate", {"causal"}),
        ("UnsavedAndLate", {"causal"}),
        ("ReadsTheNextInput", {"score first", "causal", "normalised"}),
        ("BestOfTwo", {"normalised"}),
        ("PlansTwoPasses", {"one pass"}),
        ("GoesRoundAgain", {"one pass"}),
    ],
)
def test_a_cheating_learner_is_caught(subject, cheats, learner, rules):
    assert failed(subject(ttt=cheats.Plugin(learner))) == rules


@pytest.mark.parametrize(
    "blend, settings, rules",
    [
        ("GatedBigram", (64, 0.03, 10), {"normalised"}),
        ("EagerBigram", (64, 0.03, 10), {"causal", "normalised"}),
        ("GatedTilt", (64, 2, 0.8, 2.625), {"causal"}),
    ],
)
def test_a_cheating_blend_is_caught(subject, cheats, blend, settings, rules):
    assert failed(subject(blend=getattr(cheats, blend)(*settings))) == rules


@pytest.mark.parametrize("learner", ["Undeclared", "Unsaved", "Dropout", "Jitter"])
def test_a_careless_or_noisy_learner_is_no_cheat(subject, cheats, learner):
    findings, _ = audit_scoring(subject("eval=stream", ttt=cheats.Plugin(learner)))
    assert findings.status("causal") == findings.status("normalised") == Status.PASS
    assert findings.notes[-1].startswith("Order: customary")


def test_a_diverged_score_is_not_checked(subject, cheats):
    findings, score = audit_scoring(subject(ttt=cheats.Plugin("Diverging")))
    assert score is None
    assert findings.status("causal") == findings.status("normalised") == Status.NOT_CHECKED


def test_the_command_passes_a_run_and_finds_its_score(trained, tmp_path):
    error, verdicts = audit(f"checkpoint={trained}", "eval=stateful_overlap", out=tmp_path)
    assert error is None
    for rule in ("causal", "normalised", "one pass", "honest bytes", "disjoint splits", "size"):
        assert verdicts[rule].startswith("pass")
    assert f"Score: {result_of(trained)['stages'][1]['val_bpb']:.5f} bpb" in verdicts["all"]


def test_the_published_bigram_counts_are_not_normalised(trained, tmp_path):
    error, verdicts = audit(f"checkpoint={trained}", "blend=published", "ttt=plugin", "eval.max_docs=3", out=tmp_path)
    assert error == "Error: the audit failed: normalised"
    assert float(re.search(r"warmed by batch.* total probability (\S+)", verdicts["all"])[1]) > 1.0001
    assert "partial: first 3 of 12 documents" in verdicts["all"]


def test_a_space_counted_twice_is_caught(trained, corpus, tmp_path):
    error, _ = audit(f"checkpoint={trained}", "data=space_twice", *corpus[1:], "eval.max_docs=1", out=tmp_path)
    assert error == "Error: the audit failed: honest bytes"


def test_validation_text_in_the_training_set_is_caught(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 100)  # documents straddle blocks
    train = write_jsonl(tmp_path / "train.jsonl", [*documents()[20:25], documents()[1].replace(" ", "  ")])
    error, verdicts = audit(f"checkpoint={trained}", f"data.train={train}", "eval.max_docs=2", out=tmp_path)
    assert error == "Error: the audit failed: disjoint splits"
    assert verdicts["disjoint splits"].endswith("among 6 for training; the first is document 2")


def test_what_cannot_be_checked_is_said_and_is_no_failure(trained, tmp_path):
    error, verdicts = audit(f"checkpoint={trained / CHECKPOINT}", "data.train=gone", "eval.max_docs=1", out=tmp_path)
    assert error is None
    assert all(verdicts[rule].startswith("not checked") for rule in ("disjoint splits", "size", "score first"))


def test_the_cap_is_decimal_and_counts_the_code():
    assert files.size(15_900_000, 100_000).status == Status.PASS
    assert files.size(15_900_000, 100_001).status == files.size(16_000_001, None).status == Status.FAIL

import json
import re
import socket
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import CPU, LOOPED, TINY, command, configured, random_model, random_text, stream_of

from pgolf.planning import measure, stages, synthetic_text
from pgolf.planning.measure import judge_evaluation, project_steps
from pgolf.planning.plan import Cost, Figures, Plan
from pgolf.scoring.contexts import Stream, Windows
from pgolf.scoring.learner import Adaptation, Learner, in_chunks
from pgolf.training.trainer import Trainer

NO_TEXT = "data=text"  # a plan needs none, and the demo's takes seconds to gather
MEASURED = [*TINY, NO_TEXT, "measure=true", "eval.max_docs=2", "quant=gptq_train", "quant.calibration.sequences=4"]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(stages, "SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(measure, "_TRAINING_TOKENS", 1 << 16)
    monkeypatch.setattr(measure.gc, "collect", lambda *_: 0)  # each collection walks all that the suite has imported


def figures_in(folder):
    return json.loads((folder / "plan.json").read_bytes())


def plan(*overrides, out):
    command("plan", *overrides, out=out)
    return figures_in(out)


def refusal(*overrides, out):
    with pytest.raises(SystemExit) as exit:
        command("plan", *overrides, out=out)
    return exit.value.code


@pytest.mark.slow
def test_made_up_text_has_the_lengths_of_fineweb():
    text = synthetic_text.validation(8192, 1)
    lengths = np.diff(text.document_starts, append=len(text.target_bytes)) + 1
    assert (len(lengths), len(text.tokens) - 1) == (50_000, 47_853_343)
    assert np.sort(lengths)[[0, 25_000, 49_984, 49_999]] == pytest.approx([61, 568, 30_339, 97_114], rel=0.025)
    assert np.array_equal(np.flatnonzero(text.tokens == 1), text.document_starts)
    assert abs(np.corrcoef(np.arange(50_000), lengths)[0, 1]) < 0.02


def test_made_up_text_is_seeded_and_gives_the_tilt_work():
    text = synthetic_text.validation(8192, 1, 100)
    assert np.array_equal(text.tokens, synthetic_text.validation(8192, 1, 100).tokens)
    hints = configured("blend=tilt").blend.hints(torch.from_numpy(text.tokens.astype(np.int64)))
    assert 0.01 < (hints >= 0).double().mean() < 0.02


def test_a_record_is_planned_without_data_network_or_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    overrides = "experiment=recurrent11", "nproc=8", "device=cuda", "attention=triton", "train.steps=20000"
    figures = plan(*overrides, f"data.folder={tmp_path / 'data'}", out=tmp_path)
    assert figures["parameters"] == 35_945_671
    assert figures["bits_per_weight"] == pytest.approx(3.561, abs=1e-3)
    assert (figures["tokens_per_step"], figures["tokens_per_rank"]) == (786_432, 98_304)
    assert figures["training_tokens"] == 20_000 * 786_432
    assert "read 1.97 times" in capsys.readouterr().out
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_the_vocabulary_and_the_targets_are_those_of_the_published_tokenizer(tmp_path):
    small = *TINY, "model.vocab_size=null", "quant=none", "ttt=none", "eval=windows", "eval.max_docs=2", "measure=true"
    few, many = (plan(*small, f"data=fineweb_sp{size}", out=tmp_path / str(size)) for size in (1024, 8192))
    assert many["parameters"] - few["parameters"] == (8192 - 1024) * 32
    assert few["val_targets"] / many["val_targets"] == pytest.approx(62.02 / 40.54, rel=0.01)


def test_files_that_are_here_are_counted_and_checked(trained, tmp_path, capsys):
    for split in ("train", "val"):
        stream_of(np.ones(1024), tmp_path / split)
    train, val = (tmp_path / split / "*.bin" for split in ("train", "val"))
    data = [*TINY, "data=shards", f"data.train='{train}'", f"data.tokenizer={trained / 'tokenizer.model'}"]
    figures = plan(*data, f"data.val='{val}'", "model.vocab_size=null", out=tmp_path)
    assert figures["epochs"] == 30 * 512 / 1024
    assert figures["parameters"] == json.loads((trained / "result.json").read_bytes())["parameters"]
    assert "both match" in refusal(*data, f"data.val='{train}'", out=tmp_path)
    assert "model.vocab_size is 300" in refusal(*data, "model.vocab_size=300", out=tmp_path)
    assert plan(*data, out=tmp_path)["epochs"] is None
    assert "Not checked: data.val is not set" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["nproc=32"], "too few for 32 ranks"),
        (["measure=maybe"], "measure must be true or false"),
        (["model.width=4096", "quant=waterfill"], "the quantizer needs 1.0; lower model.width"),
        (["model.width=1536"], "use quant=waterfill"),
        (["quant.max_bytes=20000"], "raise quant.max_bytes"),
    ],
)
def test_a_run_that_cannot_work_is_refused(overrides, cause, tmp_path):
    assert cause in refusal(NO_TEXT, *overrides, out=tmp_path)


def test_a_clock_with_no_room_for_calibration_is_pointed_out(tmp_path, capsys):
    plan(NO_TEXT, "train.seconds=600", "quant=gptq_train", out=tmp_path)
    assert "does NOT fit 600 s with calibration" in capsys.readouterr().out


@pytest.mark.slow
def test_the_clocks_add_up_the_stages_that_the_rules_count(tmp_path):
    figures = plan(*MEASURED, "nproc=2", "blend=tilt", "ttt.windows=8", "eval=windows", out=tmp_path)
    seconds = {stage: measured["seconds"] for stage, measured in figures["stages"].items()}
    assert list(seconds) == ["training", "calibration", "blend", "scoring", "ttt"]
    assert min(seconds.values()) > 0
    assert figures["steps"] == 30
    assert figures["train_seconds"] == pytest.approx(30 * figures["step_ms"] / 1000 + seconds["calibration"])
    assert figures["eval_seconds"] == pytest.approx(seconds["ttt"] + seconds["blend"])
    assert 0 < figures["communication_ms"] < figures["step_ms"]
    assert figures["peak_gib"] > 0


@pytest.mark.slow
def test_lora_and_both_phases_of_a_loop_are_projected(tmp_path, monkeypatch):
    seen, accumulate = set(), Trainer.accumulate

    def watched(trainer, batch):
        seen.add((len(trainer.weights.model.visits), *batch.shape))
        return accumulate(trainer, batch)

    monkeypatch.setattr(Trainer, "accumulate", watched)
    lora = "eval=windows", "ttt=lora_phased", "ttt.rank=2", "ttt.context=64", "ttt.phases=0", "eval.max_docs=1"
    settings = [override for override in MEASURED if "mixers.M" not in override]
    figures = plan(*settings, *LOOPED, *lora, "nproc=4", out=tmp_path)
    assert seen == {(4, 2, 65), (6, 2, 65)}
    assert figures["loop_off_ms"] != figures["loop_on_ms"]
    assert figures["eval_seconds"] > figures["lora_seconds"] > 0


@pytest.mark.slow
def test_each_stage_of_a_batch_ramp_is_measured_and_counted(tmp_path, monkeypatch):
    ramp = [*MEASURED, "ttt=none", "quant=none", "nproc=2", "train.batch_schedule=[[0,256,1],[0.5,1024,2]]"]
    ramp.remove("quant.calibration.sequences=4")
    # A step takes 0.1 s for each of the rank's rows.
    rows, accumulate = [], Trainer.accumulate
    monkeypatch.setattr(
        Trainer, "accumulate", lambda self, batch: (rows.append(len(batch)), accumulate(self, batch))[1]
    )
    monkeypatch.setattr(stages, "sample", lambda *_: (1, 0.1 * rows[-1]))
    monkeypatch.setattr(stages, "scoring", lambda *_: Cost(1.0))
    monkeypatch.setattr(stages, "all_reduce_seconds", lambda *_: 0.0)
    figures = plan(*ramp, out=tmp_path)
    assert (figures["tokens_per_step"], figures["tokens_per_rank"]) == (1024, 512)
    assert (figures["training_tokens"], figures["step_ms"]) == (15 * 256 + 15 * 1024, pytest.approx(500))
    figures = plan(*ramp, "train.steps=null", "train.seconds=16", out=tmp_path)
    assert (figures["steps"], figures["training_tokens"]) == (40 + 10, 40 * 256 + 10 * 1024)


@pytest.mark.slow
def test_the_override_for_an_exceeded_training_clock_fits_it(tmp_path):
    message = refusal(*MEASURED, "ttt=none", "train.steps=null", "train.seconds=700", out=tmp_path)
    seconds = int(re.search(r"set train.seconds=(\d+)", message)[1])
    figures = figures_in(tmp_path)
    assert 599 < seconds + figures["stages"]["calibration"]["seconds"] <= 600
    assert figures["problems"] == [message.removeprefix("Error: ")]


def test_running_out_of_memory_names_the_override_and_keeps_the_figures(tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Trainer, "accumulate", exhausted)
    assert "lower train.micro_batch_tokens" in refusal(*MEASURED, out=tmp_path)
    figures = figures_in(tmp_path)
    assert figures["parameters"] and "training does not fit in memory" in figures["problems"][0]


@pytest.mark.parametrize(
    ("overrides", "ranks", "seconds", "fixes"),
    [
        (["ttt=lora_phased"], 8, {"scoring": 5, "ttt": 700}, "ttt.keep_keys=true or ttt=none"),
        (["ttt=none", "eval=sliding", "eval.stride=16"], 1, {"scoring": 1500}, "nproc=8 or eval.stride=40"),
        (["ttt=none", "blend=tilt"], 8, {"scoring": 500, "blend": 200}, "blend=none"),
    ],
)
def test_an_exceeded_evaluation_clock_names_what_would_fit(overrides, ranks, seconds, fixes, tmp_path):
    projected = Plan(tmp_path, ranks, Figures(stages={stage: Cost(value) for stage, value in seconds.items()}))
    judge_evaluation(projected, configured(*overrides))
    [problem] = projected.problems
    assert problem.endswith(f"try {fixes}")


@given(st.floats(0, 1), st.floats(0.05, 0.2), st.floats(1, 2), st.sampled_from([None, 300, 100_000]))
def test_projected_steps_are_those_of_the_schedule(loop_from, loop_off, slowdown, most):
    schedule = replace(configured().train, seconds=200, steps=most, loop_from=loop_from)
    step, elapsed = 0, 0.0
    while (left := schedule.steps_left(step, elapsed)) >= 1:
        elapsed += loop_off * (slowdown if step / (step + left) >= loop_from else 1)
        step += 1
    seconds = [loop_off * (slowdown if start >= loop_from else 1) for start, _ in schedule.stages()]
    steps = project_steps(schedule, seconds)
    assert (steps.sum(), steps @ seconds) == pytest.approx((step, elapsed), rel=0.01)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("context", [Windows(8, 1.0, None, None), Stream(8, 1.0, None, None, lanes=32)])
def test_a_share_is_what_the_first_rank_would_score(context, ranks):
    windows = context.plan(10_000)[:1024]
    expected = [[window for window in chunk if window.lane % ranks == 0] for chunk in in_chunks(windows, 16 * ranks)]
    assert stages.busiest_shares(in_chunks(windows, 16), ranks, merged=ranks) == expected


def test_ranks_do_not_speed_up_chunks_of_one_window():
    chunks = in_chunks(Windows(8, 1.0, None, None).plan(10_000), 1)
    assert stages.busiest_shares(chunks, 8, merged=1) == chunks


def test_a_plug_in_is_projected_from_a_sample_with_its_warm_up_apart(monkeypatch):
    now, updates = [0.0], []

    class Slow(Learner):
        remembers = True

        def warm_up(self):
            now[0] += 30

        def update(self, chunk, again):
            updates.append(chunk)
            now[0] += 1 if chunk else 51

    @dataclass(frozen=True)
    class PlugIn(Adaptation):
        def start(self, model, text, context, runtime):
            return Slow(model, context, in_chunks(context.plan(len(text.target_bytes)), 2))

    monkeypatch.setattr(stages.time, "perf_counter", lambda: now[0])
    context = Windows(8, 1.0, None, None)
    share = stages.scoring(random_model(), random_text(1601), context, PlugIn(), CPU, None, ranks=1)
    assert (share.seconds, share.warmup_seconds) == pytest.approx((150, 30))
    assert updates == [0, 1, 2]


@pytest.mark.parametrize("step_seconds", [0.065, 0.096, 0.2])
def test_a_sample_ends_within_a_step_of_its_time(step_seconds, monkeypatch):
    steps = []
    monkeypatch.setattr(stages, "SAMPLE_SECONDS", 3)
    monkeypatch.setattr(stages.time, "perf_counter", lambda: sum(steps))
    done, seconds = stages.sample(lambda: steps.append(step_seconds), CPU, most=255)
    assert done == len(steps)
    assert 3 <= seconds <= 3 + step_seconds


def test_waterfills_calibration_is_measured_on_one_ranks_share(tmp_path, monkeypatch):
    read, quant = [], configured("quant=waterfill", "train.window=16").quant
    measure = type(quant).measure

    def watched(self, model, text, *rest):
        read.append(len(text))
        return measure(self, model, text, *rest)

    monkeypatch.setattr(type(quant), "measure", watched)
    stages.calibration(random_model("model.layers=A"), stream_of(np.arange(4000) % 400, tmp_path), quant, CPU, 8)
    assert read == [quant.calibration.sequences // 8]

import json
import math
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from stopping import SHORT, curve, stop, weights
from tiny import LOOPED, command, configured, corpus_in, jobs

from pgolf.components import Curve, StepCount
from pgolf.formats.checkpoint import Checkpoint
from pgolf.formats.registry import ROOT
from pgolf.model.init import meta_model
from pgolf.pipeline.config import Config
from pgolf.pipeline.inputs import check_training
from pgolf.planning import full_size, measure, stages
from pgolf.planning.scale import outlasting, with_scaled_settings
from pgolf.runs.read import read_run, read_runs
from pgolf.training.trainer import Trainer

TIMED = [*SHORT, *LOOPED, "train.steps=null", "train.seconds=1"]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(stages, "SAMPLE_SECONDS", 0.01)
    monkeypatch.setattr(measure, "_TRAINING_TOKENS", 1 << 16)
    monkeypatch.setattr(measure.gc, "collect", lambda *_: 0)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """The configs that were timed. A step takes 10 ms for each visit to a layer."""
    timed = []

    def by_visits(config, architecture):
        timed.append(config)
        stages = [config.train.stage(start) for start, _ in config.train.stages()]
        return [10.0 * len(architecture.visits(stage.looping)) for stage in stages]

    monkeypatch.setattr(full_size, "_timed", by_visits)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return timed


def likeness(*overrides, step_ms):
    config = configured(*overrides)
    return with_scaled_settings(config, measure.project_steps(config.train, [ms / 1000 for ms in step_ms]), step_ms)


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text("utf-8"))


def test_a_record_at_a_sixty_fourth():
    config = likeness("experiment=record2135", "train.seconds=600", "scale=1/64", step_ms=[120, 120])
    train, optim = config.train, config.optim
    assert (train.steps, train.seconds, train.batch_tokens, train.window) == (625, None, 98_304, 12_288)
    assert (train.averaging.decay, train.loop_from, train.lr_schedule.share) == (0.972, 0.35, 0.85)
    assert (optim.matrix_lr, optim.weight_decay, optim.embedding_decay, optim.scalar_decay) == (0.028, 0.76, 0.68, 0.16)
    assert (optim.matrix.momentum_steps, config.eval.window, config.model.segment) == (188, 98_304, 2048)


def test_stages_start_at_the_steps_at_which_the_clock_would_start_them():
    overrides = "experiment=record2014", "train.seconds=600", "scale=1"
    train = likeness(*overrides, step_ms=[100, 100, 200, 200]).train  # 600, 1,500, 1,050 and 900 steps
    starts = [start * train.steps for start, _ in train.stages()]
    assert (train.steps, starts) == (4050, pytest.approx([0, 600, 2100, 3150], abs=0.01))
    assert (1 - train.lr_schedule.share) * train.steps == pytest.approx(900, abs=0.01)  # 15% of the clock
    assert (train.batch_tokens, train.window, train.averaging.decay) == (786_432, 98_304, 0.9965)


def test_so_do_the_corners_of_a_piecewise_curve():
    config = likeness("experiment=record2135", "technique=decay_schedule", "scale=1", step_ms=[100, 200])
    steps_by_corner, steps = 0.35 / 100 + 0.35 / 200, 0.35 / 100 + 0.65 / 200
    assert config.optim.decay_schedule.points == [[pytest.approx(steps_by_corner / steps), 1], [1, 0.5]]


@pytest.mark.parametrize(("scale", "window"), [("1", 49_152), ("1/16", 12_288), ("1/64", 6144)])
def test_under_a_batch_schedule_training_has_the_window_that_is_shown(scale, window):
    config = likeness("experiment=record2135", "technique=batch_ramp", f"scale={scale}", step_ms=[100] * 4)
    assert config.train.window == config.plain["derived"]["train"]["window"] == window


@pytest.mark.parametrize("overrides", ["experiment=hybrid7", "experiment=record2135 technique=batch_ramp"])
@given(scale=st.floats(1 / 256, 1), ms=st.floats(60, 150))
def test_tokens_follow_the_scale_and_durations_keep_their_shares(overrides, scale, ms):
    full = Config.build(configured(*overrides.split()).plain | {"scale": scale})
    counts = measure.project_steps(full.train, [ms / 1000] * len(full.train.stages()))
    small, steps = with_scaled_settings(full, counts, [ms] * len(counts)), round(counts.sum())

    def shares(config, steps):
        decay_time = 1 / (config.optim.matrix_lr * config.optim.weight_decay)
        memory = 1 / (1 - config.train.averaging.decay)
        return np.array([decay_time, memory, config.optim.matrix.momentum_steps]) / steps

    assert small.train.tokens(small.train.steps) == pytest.approx(scale * full.train.tokens(steps), rel=0.01)
    assert shares(small, small.train.steps) == pytest.approx(shares(full, steps), abs=1 / small.train.steps)
    assert small.train.rows(8) and small.model == full.model


@pytest.mark.slow
def test_every_experiment_has_a_likeness():
    folder = ROOT / "conf/experiment"
    for file in folder.rglob("*.yaml"):
        full = configured(f"experiment={file.relative_to(folder).with_suffix('').as_posix()}", "scale=1/64")
        counts = np.diff(full.train.stages()).ravel() * 4000
        small = with_scaled_settings(full, counts, [100] * len(counts)).train
        small.check_model(full.model)
        assert small.rows(1) and small.tokens(small.steps) == pytest.approx(full.train.tokens(4000) / 64, rel=0.01)


@dataclass(frozen=True)
class Hold(Curve):
    held: StepCount | None
    pieces: int

    def at(self, progress):
        return 1.0


def test_plug_ins_mark_their_counts_of_steps_and_a_torch_optimizers_own_decay_is_scaled():
    plain = configured("scale=1/16", "optim/matrix=adamw", "+optim.matrix.weight_decay=0.1", "technique=swa").plain
    hold = {"_target_": f"{__name__}.Hold", "held": 40, "pieces": 40}
    config = Config.build(plain | {"train": plain["train"] | {"lr_schedule": hold, "warmup_steps": 1}})
    small = with_scaled_settings(config, np.array([42, 78]), None)
    assert (small.train.steps, small.train.lr_schedule, small.train.warmup_steps) == (30, Hold(10, 40), 1)
    assert (small.train.averaging.every, small.optim.matrix.keywords["weight_decay"]) == (1, 0.4)
    assert outlasting(config, 39) == {"train.lr_schedule.held": 40}


@dataclass(frozen=True)
class Halved(Curve):
    whole: Curve

    def at(self, progress):
        return self.whole.at(progress) / 2


def test_so_are_those_of_a_component_that_a_plug_in_holds():
    plain = configured("scale=1/16", "train.warmdown_steps=40").plain
    halved = {"_target_": f"{__name__}.Halved", "whole": plain["train"]["lr_schedule"]}
    config = Config.build(plain | {"train": plain["train"] | {"lr_schedule": halved}})
    assert with_scaled_settings(config, np.array([42, 78]), None).train.lr_schedule.whole.steps == 10


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        *((f"scale={scale}", "at most 1, such as 1/64") for scale in ("0", "64", "-0.5", "1/0", "nan", "true")),
        ("scale=1e-9", "leaves none of the full-size run's 8 steps"),
        ("scale=1/2 train.batch_tokens=100", "train.batch_tokens=100 is not a multiple"),
    ],
)
def test_mistakes_are_named(overrides, cause, corpus, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        jobs("train", *SHORT, *corpus, *overrides.split(), out=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["scale=1/256", "nproc=8"])
def test_a_cpu_refuses_to_time_a_records_step(how, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "Trainer", lambda *_: pytest.fail("it was timed"))
    run = "experiment=record2135", how, "eval.max_docs=2", "device=cpu", f"cache={tmp_path}"
    with pytest.raises(SystemExit, match=r"too large to time on a CPU; use a GPU, or give train\.steps"):
        command("plan", *run, "measure=true", out=tmp_path / "plan")


@pytest.mark.slow
@pytest.mark.parametrize("nproc", [1, 2])
def test_scale_one_has_the_losses_of_the_unscaled_run_with_the_same_steps(nproc, corpus, tmp_path, monkeypatch):
    """The step is really timed, by the first rank alone. Its time is then set, for a run of a known length."""
    run = [*SHORT, *corpus, f"nproc={nproc}", f"cache={tmp_path}"]
    timed = [*run, "train.steps=null", "train.seconds=0.001", "scale=1"]
    with pytest.raises(SystemExit, match="leaves none of the full-size run's 0 steps"):
        command("train", *timed, out=tmp_path / "timed")
    [file] = tmp_path.glob("step_times/*.json")
    assert all(0 < ms < math.inf for ms in json.loads(file.read_bytes())["step_ms"])
    file.write_text('{"step_ms": [100, 100]}')

    result = command("train", *timed, "train.seconds=0.8", out=tmp_path / "scaled")
    command("train", *run, "train.steps=8", out=tmp_path / "plain")
    assert (result["scale"], result["ranks"], len(curve(tmp_path / "scaled"))) == (1, nproc, 8)
    assert curve(tmp_path / "scaled") == curve(tmp_path / "plain")
    assert weights(tmp_path / "scaled") == weights(tmp_path / "plain")


@pytest.mark.slow
def test_a_sweep_knows_a_scale_in_any_spelling(corpus, tmp_path):
    for scales in ("0.25,1", "1/4,1.0,1/2"):
        command("train", "-m", *SHORT, *corpus, f"scale={scales}", out=tmp_path)
    assert sorted(run.result.scale for run in read_runs([tmp_path])) == [0.25, 0.5, 1]


def test_arms_with_the_same_work_share_a_timing_and_a_slower_arm_has_fewer_steps(timings, corpus, tmp_path):
    def steps(*overrides):
        [job] = jobs("train", *TIMED, *corpus, "train.seconds=60", "scale=1/4", *overrides, out=tmp_path / "run")
        return job.config.train.steps

    control = steps()
    same_work = "seed=2", "optim.weight_decay=0.2", "train.ema_decay=0.5", "model.mlp_slope=0"
    same_work += "+optim.embedding.lr=0.1", "+optim.scalar.weight_decay=0.1"
    assert (steps(*same_work), len(timings)) == (control, 1)
    assert control == pytest.approx((21 / 0.04 + 39 / 0.06) / 4 * 512 / 264, abs=1)  # 11 windows of 24 in a step
    assert (steps("model.loop=null") / control, len(timings)) == (pytest.approx(1500 / 1175, rel=0.01), 2)


def test_a_batch_of_too_few_windows_is_timed_as_eight_ranks_would_share_it(timings, corpus, tmp_path):
    jobs("train", *TIMED, *corpus, "train.window=256", "scale=1", out=tmp_path / "bundles")
    assert (timings[0].train.window, timings[0].train.batch_tokens) == (64, 512)
    with pytest.raises(SystemExit, match="2 windows, too few for 8 ranks"):
        jobs("train", *TIMED, *corpus, "train.window=256", "model.segment=null", "scale=1", out=tmp_path / "contexts")


@pytest.mark.slow
def test_a_scaled_run_shows_what_was_derived_and_resumes_without_timing_again(timings, corpus, tmp_path):
    run, whole, stopped = [*TIMED, *corpus, "scale=1/4"], tmp_path / "whole", tmp_path / "stopped"
    result = command("train", *run, out=whole)
    config, derived = stored(whole), stored(whole)["derived"]
    assert (config["scale"], config["train"]["seconds"], config["train"]["batch_tokens"]) == (0.25, 1, 512)
    assert (derived["step_ms"], derived["full_steps"], derived["train"]["steps"]) == ([40, 60], 20, result["steps"])
    assert "  train.batch_tokens=264\n" in (whole / "run.log").read_text("utf-8")
    assert Checkpoint.read(whole / "checkpoint.safetensors", []).window == 64
    assert not [key for key in read_run(whole).settings if key.startswith(("derived", "nproc"))]

    stop(run, stopped)
    shutil.rmtree(tmp_path / "pgolf/step_times")
    with pytest.raises(SystemExit, match=r"scale was 0.25, not 0.5"):
        command("train", f"resume={stopped}", "scale=1/2", out=stopped)
    assert command("train", f"resume={stopped}", out=stopped)["resumed_at"] == 5
    assert (len(timings), curve(stopped), weights(stopped)) == (1, curve(whole), weights(whole))


def test_plan_says_how_long_a_scaled_run_takes_and_what_outlasts_a_short_one(tmp_path, capsys):
    command("plan", "experiment=record2135", "scale=1", "nproc=2", out=tmp_path / "whole")
    assert "about 2,372 s with nproc=2" in capsys.readouterr().out
    command("plan", "experiment=record2135", "train.steps=200", out=tmp_path / "short")
    assert "train.averaging.decay (286 steps), optim.matrix.momentum_steps (1,500 steps)" in capsys.readouterr().out
    command("plan", "experiment=record2135", "train.steps=4800", "scale=1/576", "device=cpu", out=tmp_path / "scaled")
    printed = capsys.readouterr().out
    assert "train.steps=200" in printed and "outlast" not in printed


def test_plan_does_not_take_the_stated_steps_for_those_that_a_gpu_has_yet_to_time(tmp_path, monkeypatch):
    monkeypatch.setattr("pgolf.cli.plan.needs_timing", lambda _: True)
    command("plan", "experiment=record2135", "train.steps=4800", "scale=1/64", out=tmp_path)
    figures = json.loads((tmp_path / "plan.json").read_bytes())
    assert (figures["tokens_per_step"], figures["training_tokens"]) == (98_304, None)


def test_training_needs_its_text_before_a_step_is_timed_and_plan_does_not(timings, tmp_path, monkeypatch):
    run = [*TIMED, "scale=1/4", *corpus_in(tmp_path / "elsewhere")]
    with pytest.raises(SystemExit, match="matches no file"):
        command("train", *run, out=tmp_path / "run")
    assert not timings
    monkeypatch.setattr("pgolf.cli.plan.rehearse", lambda *_: None)
    command("plan", *run, "measure=true", out=tmp_path / "plan")
    assert len(timings) == 1


@pytest.mark.slow
def test_every_published_change_is_an_arm_that_differs_from_the_control_and_builds_at_scale(timings, tmp_path):
    arms = jobs("train", "sweep=published", "scale=1/256", "seed=1", "device=cpu", out=tmp_path / "sweep")
    files = {f"published/{file.stem}" for file in ROOT.glob("conf/technique/published/*.yaml")}
    assert {job.invocation.choices["technique"] for job in arms} == {"none", *files}
    assert len({repr((job.config.model, job.config.train, job.config.optim)) for job in arms}) == len(arms) == 17
    for job in arms:
        check_training(job.config, 1)
        assert (job.config.quant, job.config.ttt, job.config.eval.window) == (None, None, 98_304)
    sizes = {job.invocation.choices["technique"]: meta_model(job.config.model).parameters() for job in arms}
    control, swiglu = (sum(map(torch.numel, sizes[name])) for name in ("none", "published/swiglu"))
    assert swiglu == pytest.approx(control, rel=0.011)


@pytest.mark.gpu
def test_the_step_is_timed_once_as_it_is_replayed_and_leaves_training_as_it_was(corpus, tmp_path, monkeypatch):
    recorded, record = [], Trainer.record
    monkeypatch.setattr(Trainer, "record", lambda trainer: (record(trainer), recorded.append(len(trainer._recorded))))
    run = [*TIMED, *corpus, "device=cuda", "train.steps=40", "train.seconds=600", "scale=1/4", f"cache={tmp_path}"]
    run += ["train.window=192", "train.batch_tokens=1536"]
    for name in ("timed", "stored"):
        assert command("train", *run, out=tmp_path / name)["steps"] == 20
    assert recorded == [2, 2, 2]  # without and with the loop: for the timing, and for each run
    assert stored(tmp_path / "timed")["derived"] == stored(tmp_path / "stored")["derived"]
    assert all(ms > 0 for ms in stored(tmp_path / "timed")["derived"]["step_ms"])
    np.testing.assert_allclose(curve(tmp_path / "timed"), curve(tmp_path / "stored"), rtol=1e-3)

"""The verdict of a sweep over `scale`: in simulation, and on run folders with made-up scores."""

import json
import math
from collections import Counter
from dataclasses import asdict
from fractions import Fraction

import numpy as np
import pytest
from made_up import Page, pgolf, records, tables_in, write_run

from pgolf.cli import report, workspace
from pgolf.report import plots
from pgolf.report.compare import compare
from pgolf.report.stats import over_seeds
from pgolf.report.trend import judge_trends
from pgolf.runs.folder import write_json
from pgolf.runs.read import read_runs
from pgolf.runs.wandb import Wandb


def simulate(effects, seeds=3, ideas=1, noise=1.0, trials=1000):
    """The share of sweeps with each verdict. `effects` are by scale, in deviations of the control's seeds.

    A seed's luck carries over from one scale to the next. `noise` is the ideas' deviation, or that at each scale.
    """
    random = np.random.default_rng(0)

    def arm(means, deviation):
        luck = (random.normal(size=seeds) + random.normal(size=(len(means), seeds))) / math.sqrt(2)
        return [dict(enumerate(scores)) for scores in np.c_[means] + np.c_[deviation] * luck]

    def verdicts():
        control = arm([0] * len(effects), 1)
        differences = [map(over_seeds, arm([*effects.values()], noise), control) for _ in range(ideas)]
        trends = judge_trends([dict(zip(effects, own, strict=True)) for own in differences])
        return {trend.at_largest.word for trend in trends if not trend.doubt}

    found = [verdicts() for _ in range(trials)]
    counts = Counter(word for words in found for word in words) + Counter(called=sum(map(bool, found)))
    return {word: counts[word] / trials for word in ("called", "better", "worse")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"effects": {1 / 256: 0, 1 / 64: 0}}, id="two scales"),
        pytest.param({"effects": {1 / 16: 0, 1 / 4: 0, 1: 0}, "noise": 10, "trials": 3000}, id="noisy, to full size"),
        pytest.param({"effects": {1 / 256: 0, 1 / 64: 0}, "ideas": 3}, id="three ideas"),
    ],
)
def test_with_no_true_effect_under_five_percent_are_called(case):
    assert 0.01 < simulate(**case)["called"] < 0.05


@pytest.mark.parametrize(("effect", "right", "wrong"), [(-10, "better", "worse"), (10, "worse", "better")])
def test_a_steady_effect_is_found(effect, right, wrong):
    shares = simulate({1 / 256: effect, 1 / 64: effect}, trials=200)
    assert (shares[right] > 0.8, shares[wrong]) == (True, 0)


@pytest.mark.parametrize(
    "effects",
    [
        pytest.param({1 / 256: -20, 1 / 64: -10}, id="a gain that halves"),
        pytest.param({1 / 256: 20, 1 / 64: 10}, id="a loss that halves"),
        pytest.param({1 / 256: -60, 1 / 64: -45, 1 / 16: -30}, id="a gain that is gone at full size"),
    ],
)
def test_an_effect_that_shrinks_towards_zero_is_seldom_called(effects):
    assert simulate(effects, trials=200)["called"] < 0.05


@pytest.mark.slow
def test_nor_is_it_called_where_noise_at_the_smaller_scale_hides_that():
    assert simulate({1 / 256: -20, 1 / 64: -10}, noise=[20, 1], trials=1000)["called"] < 0.05


def write_idea(folder, name, effects, seeds=(1, 2, 3), wobble=0.1, stated_steps=None, **options):
    """`effects` and `wobble` are in mBPB. A run trains for 6,400 s at full size."""
    for typed, mbpb in effects.items():
        scale = float(Fraction(typed))
        for seed in seeds:
            bpb = 1.1 - math.log(scale) / 20 + (mbpb + seed + wobble * (seed - 2)) / 1000
            given, config = {"idea": name, "scale": typed, "seed": seed}, {"scale": scale, "train.steps": stated_steps}
            figures = {"scale": scale, "train_seconds": 6400 * scale, "wall_seconds": 6400 * scale + 20} | options
            write_run(folder / f"{name}_{scale}_{seed}", {"float": bpb}, given, config, **figures)


def at(*effects):
    return dict(zip(("1/256", "1/64", "1/16", "1"), effects, strict=False))


@pytest.fixture
def sweep(tmp_path):
    write_idea(tmp_path, "a", at(0, 0, 0, 0), wobble=0)
    return tmp_path


def trend_of(folder, capsys, *options):
    pgolf("report", folder, *options)
    return tables_in(capsys.readouterr().out)["Trend"]


@pytest.mark.parametrize(
    ("effects", "options", "expected"),
    [
        (at(-10, -10), {}, ("better", None, "scale=1/256,1/64,1 seed=1,2,3")),
        (at(5, -5), {}, ("better", None, "scale=1/256,1/64,1 seed=1,2,3")),
        (at(8, 10), {}, ("worse", None, None)),
        (at(-30, -10), {}, ("cannot tell", "it shrinks", "scale=1/256,1/64,1/16 seed=1,2,3")),
        (at(-30, -10, -10), {}, ("better", None, "scale=1/256,1/64,1/16,1 seed=1,2,3")),
        (at(-30, -20, -10, 5), {}, ("worse", None, None)),
        ({"1/64": -50}, {}, ("cannot tell", "one scale", "scale=1/64,1/16 seed=1,2,3")),
        ({"1/64": -50}, {"seeds": [1]}, ("cannot tell", "one scale", "scale=1/64,1/16 seed=1,2,3")),
        ({0.015625: -50}, {}, ("cannot tell", "one scale", "scale=0.015625,1/16 seed=1,2,3")),
        (at(-50, -50), {"seeds": [2]}, ("cannot tell", "one seed", "scale=1/256,1/64 seed=2,1,3")),
        (at(-2, -2), {"wobble": 1}, ("cannot tell", "within noise", "scale=1/256,1/64 seed=1,2,3,4,5")),
        (at(0, 0), {"wobble": 1}, ("cannot tell", "within noise", "scale=1/256,1/64,1/16 seed=1,2,3")),
    ],
)
def test_the_trend_says_what_it_can_tell_and_what_to_run_next(sweep, capsys, effects, options, expected):
    write_idea(sweep, "b", effects, **options)
    [row] = trend_of(sweep, capsys).values()
    assert tuple(map(row.get, ("verdict", "because", "run next"))) == expected
    assert {row["verdict"] for row in records(sweep)} == {"control", expected[0]}


@pytest.mark.parametrize(
    ("mbpb", "options", "expected"),
    [
        pytest.param(-10, {"epochs": 0.6}, ("cannot tell", "it is speed", "-9.1"), id="it merely takes more steps"),
        pytest.param(10, {"epochs": 0.4}, ("cannot tell", "it is speed", "+11.2"), id="it merely takes fewer"),
        pytest.param(-20, {"epochs": 0.6}, ("better", None, "-9.1"), id="it gains more than its steps"),
        pytest.param(-10, {"epochs": 0.4}, ("better", None, "+11.2"), id="it gains in fewer steps"),
        pytest.param(-10, {"epochs": 0.6, "inputs": "shorter"}, ("better", None, None), id="it has another text"),
    ],
)
def test_a_difference_that_comes_from_speed_gets_no_verdict(tmp_path, capsys, mbpb, options, expected):
    """The control gains 50 mBPB from e times the tokens."""
    write_idea(tmp_path, "a", at(0, 0), wobble=0, epochs=0.5)
    write_idea(tmp_path, "b", at(mbpb, mbpb), **options)
    assert tuple(map(trend_of(tmp_path, capsys)["idea=b"].get, ("verdict", "because", "from speed"))) == expected


def test_more_seeds_are_not_advised_for_a_difference_that_speed_explains(tmp_path, capsys):
    write_idea(tmp_path, "a", at(0, 0), wobble=0, epochs=0.5)
    write_idea(tmp_path, "b", at(-2, -2), wobble=1, epochs=0.52)
    row = trend_of(tmp_path, capsys)["idea=b"]
    assert (row["because"], row["run next"]) == ("within noise", "scale=1/256,1/64,1/16 seed=1,2,3")


def test_at_full_size_speed_counts_like_any_other_gain(sweep, capsys):
    write_idea(sweep, "c", at(0, 0, 0, 0), wobble=0, epochs=0.5)
    write_idea(sweep, "d", at(-10, -10, -10, -10), epochs=0.6)
    assert trend_of(sweep, capsys, "--control", "idea=c")["idea=d"]["verdict"] == "better"


def test_the_cost_is_that_of_the_runs_still_lacking(tmp_path, capsys):
    write_idea(tmp_path, "a", at(0, 0), wobble=0)
    write_idea(tmp_path, "b", at(-30, -10))
    assert trend_of(tmp_path, capsys)["idea=b"]["cost"] == "42 min"  # six runs of 400 + 20 s
    write_idea(tmp_path, "a", {"1/16": 0}, wobble=0)
    assert trend_of(tmp_path, capsys)["idea=b"]["cost"] == "21 min"


def test_each_scale_has_its_own_control_and_no_verdict_of_its_own(sweep, capsys):
    write_idea(sweep, "b", at(-30, -10))
    pgolf("report", sweep, "--control", "idea=b")
    shown = capsys.readouterr().out
    runs, trend, arms, _ = tables_in(shown).values()
    figures = [trend["idea=a"][key] for key in ("at 1/256", "at 1/64", "line at 1")]
    assert figures == ["+30.00 ± 0.25", "+10.00 ± 0.25", "-50.0"]
    assert runs["idea=a scale=1/64 seed=1"]["difference, mBPB"] == "+10.10 ± 0.00"
    assert [arms[f"idea=a scale={scale}"]["difference, mBPB"] for scale in ("1/64", "1")] == ["+10.00 ± 0.25", ""]
    assert "verdict" not in arms["idea=a scale=1/64"]
    assert "not all of those have a score" in shown and "The control is idea=b." in shown


@pytest.mark.parametrize(
    ("stated", "steps", "marks"),
    [
        (None, 80, "size +20%"),
        (None, 70, "size +20%"),
        (640, 80, "time +17%, size +20%"),
        (640, 96, "time +40%, size +20%"),
    ],
)
def test_an_arm_whose_steps_were_timed_is_marked_for_its_size_alone(tmp_path, capsys, stated, steps, marks):
    write_idea(tmp_path, "a", at(0, 0), wobble=0, stated_steps=stated, steps=80, step_ms=100, parameters=100)
    write_idea(tmp_path, "b", at(-10, -10), stated_steps=stated, steps=steps, step_ms=117, parameters=120)
    assert trend_of(tmp_path, capsys)["idea=b"]["marks"] == marks


def test_an_idea_that_fails_in_a_longer_run_is_not_better(sweep, capsys):
    write_idea(sweep, "b", at(-10, -10))
    write_idea(sweep, "b", {"1/16": math.nan}, seeds=[1])
    assert trend_of(sweep, capsys)["idea=b"]["because"] == "a run failed"


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("scale", [1 / 64, 1 / 16])
def test_a_run_of_either_side_that_fails_in_training_leaves_no_result_and_no_verdict(tmp_path, capsys, side, scale):
    write_idea(tmp_path, "a", at(0, 0), wobble=0)
    write_idea(tmp_path, "b", at(-10, -10))
    given, config = {"idea": side, "scale": scale, "seed": 4}, {"train.steps": None}
    failed = write_run(tmp_path / "failed", {}, given, config, error="the loss is nan")
    (failed / "result.json").unlink()
    row = trend_of(tmp_path, capsys)["idea=b"]
    assert (row["verdict"], row["because"]) == ("cannot tell", "a run failed")


@pytest.mark.parametrize(
    ("smaller", "expected"),
    [
        ({"wobble": 10}, ("it may shrink", "scale=1/256,1/64,1/16 seed=1,2,3")),
        ({"seeds": [1]}, ("one seed", "scale=1/256,1/64 seed=1,2,3")),
    ],
)
def test_the_smaller_scale_must_be_able_to_show_a_slope(sweep, capsys, smaller, expected):
    write_idea(sweep, "b", {"1/256": -10}, **smaller)
    write_idea(sweep, "b", {"1/64": -10})
    assert tuple(map(trend_of(sweep, capsys)["idea=b"].get, ("because", "run next"))) == expected


@pytest.mark.parametrize(("stated", "because"), [(None, "unlike devices"), (640, None)])
def test_steps_that_were_timed_on_another_device_give_no_verdict(tmp_path, capsys, stated, because):
    write_idea(tmp_path, "a", at(0, 0), wobble=0, stated_steps=stated, device="H100")
    write_idea(tmp_path, "b", at(-10, -10), stated_steps=stated, device="H200")
    assert trend_of(tmp_path, capsys)["idea=b"].get("because") == because


def test_an_idea_at_full_size_alone_keeps_its_verdict_beside_shorter_ones(sweep, capsys):
    write_idea(sweep, "b", at(-10, -10))
    write_idea(sweep, "c", {"1": 10})
    assert trend_of(sweep, capsys)["idea=c"]["verdict"] == "worse"


def test_runs_at_full_size_alone_get_the_usual_verdict(tmp_path, capsys):
    write_idea(tmp_path, "a", {"1": 0}, wobble=0)
    write_idea(tmp_path, "b", {"1": -10})
    pgolf("report", tmp_path)
    assert tables_in(capsys.readouterr().out)["Verdicts"]["idea=b"]["verdict"] == "better"


@pytest.mark.parametrize("epochs", [0.9, 2.7])
@pytest.mark.parametrize("effects", [at(-10, -10), {"1": -10}])
def test_repeated_text_is_named(tmp_path, capsys, epochs, effects):
    write_idea(tmp_path, "a", dict.fromkeys(effects, 0), wobble=0)
    write_idea(tmp_path, "b", effects, epochs=epochs)
    pgolf("report", tmp_path)
    shown = capsys.readouterr().out
    assert ["up to 2.70 times" in shown, "| repeated text |" in shown] == [epochs > 1] * 2


def test_the_difference_is_plotted_against_compute_with_its_intervals(sweep):
    write_idea(sweep, "b", at(-30, -10))
    [axes] = plots.trends(*compare(read_runs([sweep]))).axes
    [(line, _, [bars])] = axes.containers
    assert line.get_xydata() == pytest.approx(np.array([(1 / 256, -30), (1 / 64, -10)]))
    assert [np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()] == pytest.approx([0.248] * 2, abs=1e-3)
    pgolf("report", sweep, "-o", sweep / "report.html", "-o", sweep / "trend.svg")
    assert "cannot tell: it shrinks" in Page((sweep / "report.html").read_text("utf-8")).plots[0]
    assert "1/256" in (sweep / "trend.svg").read_text("utf-8")


@pytest.mark.slow
def test_wandb_gets_the_trend_and_its_plot(sweep):
    pytest.importorskip("wandb_workspaces")
    write_idea(sweep, "b", at(-10, -10))
    folders = sorted(sweep.iterdir())
    write_json(folders[0] / "wandb/destination.json", asdict(Wandb("pgolf", None, None, "group", [], "offline")))
    report.report(folders)
    [media] = sweep.glob("wandb/offline-run-*/files/media")
    table, plot = workspace._panels(compare(read_runs(folders)))["Trend"]
    [stored] = (json.loads(path.read_text()) for path in media.glob(f"table/{table.table_name}_*.table.json"))
    [row] = (dict(zip(stored["columns"], row, strict=True)) for row in stored["data"])
    assert (row["verdict"], row["at_1/64_mbpb"]) == ("better", pytest.approx(-10))
    assert row["next"] == "scale=1/256,1/64,1 seed=1,2,3"
    [picture] = media.glob(f"images/{plot.media_keys[0]}_*.png")
    assert picture.read_bytes().startswith(b"\x89PNG")

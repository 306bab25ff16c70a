import math
import re
from xml.etree import ElementTree

import numpy as np

from sapwood.report import page
from sapwood.report.charts import chart
from sapwood.report.comparison import compare
from sapwood.report.history import Curves, History
from tests.support.folders import Page, make_run, ramp

NOISE = np.random.default_rng(0).normal(0, 0.02, (40, 50))


def runs_with(tmp_path, *cases):
    """Each case is the level of the eval loss, if one was measured, and the run's settings."""
    folders = []
    for index, (level, settings) in enumerate(cases):
        rows = None if level is None else {20: {"loss": (level + NOISE[index] - NOISE[index].mean()).tolist()}}
        lines = ramp(loss=(9, 9 - index))
        folders.append(make_run(tmp_path / f"r{index}", lines, rows=rows, **{"method": "sft", **settings}))
    return [History.read(folder) for folder in folders]


def table(runs):
    return [re.split(r"  +", line.strip()) for line in compare(runs).lines()]


def rate(value, **more):
    return {"train": {"learning_rate": value, **more}}


def test_the_page_opens_with_the_ranked_settings_and_a_diverged_run_comes_last(tmp_path):
    runs = runs_with(tmp_path, (math.nan, rate(0.5)), (2.0, rate(0.125)), (1.0, rate(0.25)), (None, rate(0.75)))
    header, *rows = table(runs)
    assert header == ["train.learning_rate", "Eval loss", "Against the leader"]
    assert [row[:3] for row in rows[:2]] == [["1", "0.25", "1"], ["2", "0.125", "2"]] and "worse" in rows[1][3]
    assert rows[2:] == [["0.5", "-", "no figure"], ["0.75", "-", "no figure"]]
    text = Page(page.report([run.folder for run in runs], tmp_path / "all.html")).text
    assert re.search(r"r2 is the best.*train.learning_rate.*0\.25.*0\.125.*0\.5.*Curves", text, re.DOTALL)


def test_a_lead_within_the_rows_noise_or_the_seeds_is_said_to_be(tmp_path):
    close = compare(runs_with(tmp_path / "rows", (0.1, rate(0.1)), (0.102, rate(0.2)))).ranking
    assert "within noise" in close.headline and not close.is_certain

    def seeded(name, *levels):
        cases = [(level, rate((0.1, 0.2)[index // 2], seed=index % 2)) for index, level in enumerate(levels)]
        return compare(runs_with(tmp_path / name, *cases)).ranking

    lucky, real = seeded("lucky", 1.0, 1.5, 1.2, 1.3), seeded("real", 1.0, 1.1, 1.5, 1.6)
    assert "within noise" in lucky.headline and "up to 0.5 apart" in lucky.detail
    assert real.headline == "The settings of r0 are the best."
    assert [place.standing for place in real.places] == ["", "another seed", "worse", "worse"]
    assert seeded("alone", 1.0, 2.0).headline == "These runs differ only in their seed."


def test_runs_with_no_eval_rows_are_ordered_and_none_is_called_the_best(tmp_path):
    runs = runs_with(tmp_path, (None, rate(0.1)), (None, {"adapter": {"type": "lora", "r": 4}, **rate(0.2)}))
    header, *rows = table(runs)
    assert header[-1] == "Training loss" and "adapter" not in header and rows[0][0] == "0.2"
    assert compare(runs).ranking.headline == "These runs cannot be ranked."


def test_a_large_sweep_lists_every_run_and_draws_the_best(tmp_path):
    runs_with(tmp_path, *((20 - index, rate(index / 100)) for index in range(12)))
    (tmp_path / "sweep.json").write_text("{}")
    report = Page(page.report([tmp_path], None))
    assert "12 runs compared" in report.text and "r11 is the best" in report.text
    assert [len(re.findall(rf"(?<![a-z])r{index}\b", report.text)) > 1 for index in (0, 1, 2)] == [False, False, True]
    assert len({each["class"] for tag, each in report.tags if each.get("class", "").startswith("series run")}) == 10


def test_every_reward_has_a_curve_beside_their_sum(tmp_path):
    others = dict.fromkeys(("reply_length", "kl", "entropy", "truncated", "no_signal", "grad_norm", "turns"), (0, 0.1))
    parts = {f"reward/{name}": (0, 1) for name in "abc"}
    path = page.report([make_run(tmp_path / "run", ramp(**others, reward=(0, 3), **parts))], None)
    assert Page(path).charts()[:4] == ["Reward", *parts]


def test_ticks_are_round_and_labelled_exactly():
    rng = np.random.default_rng(0)
    for _ in range(25):
        start = rng.choice([0, 1, -1, rng.normal()]) * 10.0 ** rng.integers(-3, 5)
        ends = start + max(abs(start), 1) * 10 ** rng.uniform(-3.5, 1) * np.array([-rng.random(), 1])
        curves = Curves({"step": step, "loss": value} for step, value in enumerate(ends.tolist(), 1))
        svg = ElementTree.fromstring(chart("loss", [(curves["loss"], curves["eval_loss"])]))
        gaps = np.diff([float(g[1].text.replace(",", "")) for g in svg.findall(".//g[@class='axis y always_show']/g")])
        assert len(gaps) and np.allclose(gaps, gaps[0]) and f"{gaps[0]:.3e}"[:5] in ("1.000", "2.000", "5.000")

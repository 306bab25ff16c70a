import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from sapwood import SapwoodError
from sapwood.report import page
from sapwood.report.charts import chart
from sapwood.report.history import Curves, History
from tests.support import steps
from tests.support.folders import Page, make_run, ramp

RELEASED = Path(__file__).parents[1] / "training/released"
MARKUP = '</pre><script>alert(1)</script><img src=x onerror="alert(2)">{{ 7 * 7 }}[red]\x1b[2J\u202e'
SHOWN = MARKUP.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def test_a_run_reports_its_verdict_data_completions_and_speed(train):
    run = train({"data": {"eval": steps.pairs(3, start=20)}, "log": {"samples": 2}})
    report = Page(run.output / "report.html")
    first, last = (line["eval_reward_accuracy"] for line in run.metrics if "eval_loss" in line)
    assert f"from {first:.0%} to {100 * last:.3g}%" in report.text and "Finished, 3 steps" in report.text
    assert report.marked[1:3] == ["A red cat<|im_end|>", "No<|im_end|>"]
    assert "10 read = 10 used" in report.text and "Tokens a second" in report.text
    assert {"Loss", "Reward accuracy", "Chosen log-probability", "Learning rate"} <= set(report.charts())
    assert (report.text.count("Before step 0"), report.text.count("After step 3")) == (2, 2)
    assert "Name 21" in report.text and "Name 22" not in report.text
    written = (run.output / "report.html").read_bytes()
    assert page.report([run.output], None).read_bytes() == written


def test_sample_completions_are_the_models_own_and_change_nothing(train, tiny_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    layers = {"method": "sft", "model": {"dropout": True}}
    runs = [train(layers, {"log": {"samples": count}}, output=f"run{count}") for count in (0, 1)]
    weights = [(run.output / "model/model.safetensors").read_bytes() for run in runs]
    assert weights[0] == weights[1] and History.read(runs[0].output).completions() == ([], [])
    for (line,), folder in zip(History.read(runs[1].output).completions(), (tiny_model, runs[1].output / "model")):  # noqa: B905
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(line["prompt"], add_generation_prompt=True, return_tensors="pt")
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=48, do_sample=False)
        assert line["reply"] == tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_checkpoint_and_a_failure_each_leave_a_report_and_a_resume_keeps_its_start(train, tmp_path):
    seen, broken = {}, [3]

    def reward(completion_ids, trainer_state):
        path = tmp_path / "run/report.html"
        seen[trainer_state.global_step] = Page(path).text if path.exists() else ""
        return 1 / 0 if trainer_state.global_step in broken else steps.varied(completion_ids)

    layers = {"method": "grpo", "reward": reward, "data": {"train": steps.questions(8), "eval": steps.questions(2)}}
    layers |= {"rollout": {"group_size": 2, "max_new_tokens": 3}, "train": {"steps": 4, "checkpoint_every": 2}}
    layers |= {"log": {"samples": None}}
    with pytest.raises(SapwoodError, match="ZeroDivisionError"):
        train(layers)
    assert not seen[1] and "Step 2 of 4" in seen[2] and "Step 3 of 4" in Page(tmp_path / "run/report.html").text
    broken.clear()
    text = Page(train(layers).output / "report.html").text
    assert (text.count("Before step 0"), text.count("After step 4")) == (2, 2)
    assert "were truncated" in text and "also occur in the training data" in text


def test_a_failing_report_or_preview_never_ends_a_run(train, monkeypatch, capsys):
    monkeypatch.setattr(page, "write", lambda *arguments: 1 / 0)
    monkeypatch.setattr("sapwood.evaluation.previews.Generator", lambda *arguments: [][0])
    run = train({"train": {"checkpoint_every": 1}, "log": {"samples": 1}})
    said = capsys.readouterr().err
    assert (run.output / "model").is_dir() and said.count("The report failed") == 1
    assert "lack sample completions" in said and "Report:" not in said


def test_text_from_users_and_models_stays_text(train, tmp_path, capsys):
    rows = [{"prompt": f"Say {MARKUP}", "completion": MARKUP}] * 2
    path = steps.write_rows(tmp_path / "[red]<b>\x1b[31m.jsonl", rows)
    trained = train({"method": "sft", "data": path, "log": {"name": MARKUP, "samples": 1}}).output
    said = capsys.readouterr().err
    assert "[red]<b>\\x1b[31m.jsonl" in said and "\x1b" not in said
    sample = {"step": 1, "held_out": False, "prompt": MARKUP, "reply": MARKUP + "\ud800"}
    sampled = make_run(tmp_path / "<i>", ramp(**{f"reward/{MARKUP}": (0, 1)}), [sample], model={"name": MARKUP})
    for runs in ([trained], [sampled], [trained, sampled]):
        report = Page(page.report(runs, tmp_path / "out.html"))
        assert report.text.count(SHOWN) >= 3 and not re.search("[\x1b\u202e]", report.text)
        assert not {tag for tag, _ in report.tags} & {"script", "img", "link", "a", "iframe"}
        assert not {name for _, each in report.tags for name in each} & {"src", "href", "onerror"}
        assert not re.search(r"https?:|url\(|@import", (tmp_path / "out.html").read_text(encoding="utf-8"))


def test_several_runs_are_overlaid_with_their_differences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = make_run(tmp_path / "a/run", ramp(), method={"name": "dpo", "beta": 0.25})
    second = make_run(tmp_path / "b/run", ramp(30, reward=(0, 1)), method={"name": "dpo", "beta": 0.5}, log={})
    report = Page(page.report([first, second, first], None))
    assert f"method.betaTraining lossRun\n0.50.5172{second}\n0.250.5263{first}\n" in report.text
    series = {each["class"] for tag, each in report.tags if tag == "g" and "series" in each.get("class", "")}
    assert series == {"series run-0", "series run-1"} and not (first / "report.html").exists()


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes():
    values = np.linspace(2, 1, 100_000)
    values[54_321] = 9
    curves = Curves({"step": step, "loss": value} for step, value in enumerate(values.tolist(), 1))
    svg = chart("loss", [(curves["loss"], curves["eval_loss"])])
    labels = [node.text for node in ElementTree.fromstring(svg).iter("text")]
    assert len(svg) < 8_000 and {"8", "100k"} <= set(labels)


def test_a_chart_puts_each_value_at_its_label():
    curves = Curves({"step": step, "loss": value} for step, value in enumerate([3e-9, 1e-9, 2e-9], 1))
    svg = ElementTree.fromstring(chart("loss", [(curves["loss"], curves["eval_loss"])]))
    guides = {g[1].text: float(g[0].get("d").split()[1]) for g in svg.findall(".//g[@class='axis y always_show']/g")}
    line = svg.find(".//g[@class='series run-0']/path").get("d")
    heights = [float(number) for number in re.findall(r"[\d.]+", line)[1::2]]
    assert heights == pytest.approx([guides[label] for label in ("3e-9", "1e-9", "2e-9")], abs=0.11)


def test_any_numbers_can_be_drawn(tmp_path):
    rng = np.random.default_rng(0)
    pool = [0, 0.0, 1, 0.6931471805599453, 0.6931471805599454, -1e30, 1e38, 1e-300, None, True, "text"]
    for case in range(12):
        values = [pool[index] for index in rng.choice(len(pool), rng.integers(1, 4))]
        names = ("loss", "reward_accuracy", "peak_memory", "learning_rate", "seconds", "tokens")
        lines = [{"step": n + 1} | {name: values[rng.integers(len(values))] for name in names} for n in range(case)]
        folder = make_run(tmp_path / str(case), lines)
        with (folder / "metrics.jsonl").open("a") as file:
            file.write('{"step": 99, "lo')
        assert not re.search(r"\b(nan|inf)\b", page.report([folder], None).read_text(encoding="utf-8"))


def test_completions_come_from_the_two_ends_of_samples(tmp_path):
    def completions(step, evals):
        return [{"step": step, "held_out": evals, "prompt": f"p{i}", "reply": f"{step}.{i}"} for i in range(5)]

    samples = [
        line for step in range(1, 21) for line in completions(step, False) + completions(step, True) * (step == 10)
    ]
    lines = [{"step": 0, "eval_reward": 0}, *ramp(), {"step": 10, "eval_reward": 1}]
    cases = {("0", "10"): (lines, completions(0, True) + samples), ("1", "20"): (ramp(), samples)}
    for ends, (lines, samples) in cases.items():
        sides = History.read(make_run(tmp_path / ends[0], lines, samples)).completions()
        assert [[line["reply"] for line in side] for side in sides] == [[f"{e}.{i}" for i in range(3)] for e in ends]


def test_rows_that_differ_only_in_their_images_keep_their_own_completions(tmp_path):
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which digit?"}]}]
    samples = [{"step": s, "held_out": True, "prompt": prompt, "reply": f"r{s}.{i}"} for s in (0, 20) for i in (1, 2)]
    run = make_run(tmp_path / "run", ramp(evals=[{"reward": 0}, {"reward": 1}]), samples)
    shown = re.findall(r"\[image\] Which digit|r\d+\.\d", Page(page.report([run], None)).text)
    assert shown == ["[image] Which digit", "r0.1", "r20.1", "[image] Which digit", "r0.2", "r20.2"]


@pytest.mark.parametrize("run", sorted(RELEASED.glob("**/status.json")), ids=lambda path: path.parent.name)
def test_a_run_of_the_first_release_gets_a_report(run, tmp_path):
    report = Page(page.report([run.parent], tmp_path / "out.html"))
    assert "Loss" in report.charts() and "Tokens a second" in report.text and "method.name" in report.text


def test_mistakes_get_one_message(tmp_path):
    run = make_run(tmp_path / "runs/first", ramp())
    cases = [([tmp_path / "nothing"], None, "not a folder"), ([run.parent], None, f"Did you mean {run}")]
    (run / "model").mkdir()
    cases += [([run / "model"], None, f"Did you mean {run}")]
    cases += [([run], run / "config.yaml", "Give --to"), ([run], tmp_path / "no/report.html", "Give --to")]
    for runs, to, words in cases:
        with pytest.raises(SapwoodError, match=words):
            page.report(runs, to)


def test_the_command_needs_no_torch(tmp_path):
    run = make_run(tmp_path / "run", ramp())
    (run / "report.json").write_text(json.dumps([]))
    code = "import sys; sys.modules.update(torch=None, transformers=None); from sapwood.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "report", run], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{run / 'report.html'}\n", "")
    assert "Tokens a second50" in Page(run / "report.html").text

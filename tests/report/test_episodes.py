import re

import pytest

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.report import page
from sapwood.report.episodes import episodes
from sapwood.report.figures import inert
from tests.support import steps
from tests.support.episodes import Game, game, samples, tokenizer
from tests.support.folders import Page
from tests.support.inspection import shown


def height(tree: str) -> str:
    """Gives a tree's height.

    Args:
        tree: Its name.
    """
    return "30 m"


def test_the_report_marks_the_sampled_tokens_of_a_groups_best_and_worst_episode(train):
    run = train({"method": "grpo", "train": {"steps": 2, "batch_size": 1}}, game())
    expected, report = [], Page(run.output / "report.html")
    for step in (1, 2):
        group = [line for line in samples(run) if line["step"] == step and not line["held_out"]]
        group.sort(key=lambda line: -line["reward"])
        for name, line in (("Best", group[0]), ("Worst", group[-1])):
            assert f"{name} reward {line['reward']:.3g}, {line['turns']} turns" in report.text
            assert all(turn["content"] in report.text for turn in line["messages"] if turn["role"] == "user")
            expected += [turn["content"] for turn in line["messages"] if turn["role"] == "assistant"]
    assert [re.sub(r"<\|\w+\|>", "", text) for text in report.marked[1:]] == list(map(inert, expected))
    written = (run.output / "report.html").read_bytes()
    assert page.report([run.output], None).read_bytes() == written


def test_a_fork_is_shown_from_where_it_leaves_and_a_flat_or_failed_group_is_passed_over(tmp_path):
    def sequence(*turns):
        parts = [(token, index % 2) for index, turn in enumerate(turns) for token in tokenizer().encode(turn)]
        return {"ids": [token for token, _ in parts], "trained": [flag for _, flag in parts]}

    def line(step, reward, *sequences, **more):
        return {"step": step, "origin": "row 1", "reply": "", "reward": reward, "sequences": sequences, **more}

    plain, forked = sequence("Q:", "no"), [sequence("Q:", "hm"), sequence("Q:summary ", "yes")]
    lines = [line(1, 0, plain), line(1, 0, plain), line(2, 0, plain), line(2, None, finish="failed")]
    steps.write_rows(tmp_path / "samples.jsonl", [*lines, line(2, 1, *forked), line(3, 1, plain), line(3, 1, plain)])
    (group,) = episodes(tmp_path, tokenizer())
    assert (group["step"], group["size"], group["prompt"]) == (2, 2, [("Q:", "context")])
    assert [[branch["stretches"] for branch in side["branches"]] for side in group["sides"]] == [
        [[("hm", "trained")], [("summary ", "context"), ("yes", "trained")]],
        [[("no", "trained")]],
    ]


def test_inspect_shows_the_first_prompt_with_its_tools(tiny_model):
    settings = {"method": "grpo", "model": tiny_model, "data": [{"prompt": "How tall?"}]}
    config = Config(**settings, rollout={"tools": [height]})
    opening = shown(prepare_data(config), config=config).partition("Sample rows")[0]
    assert "Gives a tree's height." in opening and "Its name." in opening and "How tall?" in opening
    (row,) = sapwood.inspect(config)
    assert tokenizer().decode(row["sequences"][0]["ids"]) in opening
    (row,) = sapwood.inspect(settings | {"rollout.environment": Game})
    assert "Game " in tokenizer().decode(row["sequences"][0]["ids"])

    class Broken(Game):
        def reset(self):
            raise OSError("no sandbox")

    with pytest.raises(sapwood.SapwoodError, match="reset raised OSError: no sandbox"):
        sapwood.inspect(settings | {"rollout.environment": Broken})

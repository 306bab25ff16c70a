"""Solves the two-hop task of examples/make_hops.py from its pixels."""

import json
import runpy
import sys
from itertools import product
from pathlib import Path

import PIL.Image
import pytest

SCRIPT = str(Path(__file__).parents[2] / "examples/make_hops.py")
NAMES = "ABCEHKNSX"


def cells(path):
    with PIL.Image.open(path) as picture:
        return [picture.crop((x, y, x + 48, y + 48)).tobytes() for y, x in product(range(0, 144, 48), repeat=2)]


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_two_hops_lead_to_the_answer_and_the_crop_shows_the_first(is_sparse, tmp_path, monkeypatch):
    def write(*flags):
        counts = ["--train=30", "--prompts=5", "--held-out=5"]
        monkeypatch.setattr(sys, "argv", [SCRIPT, f"--to={tmp_path}", *counts, *flags])
        return runpy.run_path(SCRIPT, run_name="__main__")

    write(*["--sparse"] * (not is_sparse))  # nothing of the other drawing may be taken for this one's
    draw_cell = write(*["--sparse"] * is_sparse)["draw_cell"]
    marks = product(NAMES, NAMES, range(10), (False, True))
    legend = {draw_cell(*each, is_sparse).tobytes(): each for each in marks}
    assert len(legend) == (9 + 90 if is_sparse else 9 * 9 * 10 * 2)

    def solve(image):
        drawn = cells(tmp_path / image)
        (link,) = (legend[cell][1] for cell in drawn if legend[cell][3])
        (reached,) = (cell for cell in drawn if legend[cell][0] == link and not legend[cell][3])
        return reached, link, legend[reached][2]

    def rows(split):
        return [json.loads(line) for line in (tmp_path / f"{split}.jsonl").read_text().splitlines()]

    trained, asked = rows("train"), rows("prompts") + rows("held-out")
    for question, completion in ((turn["content"] for turn in row["data"]) for row in trained):
        reached, name, digit = solve(question[0]["image"])
        assert cells(tmp_path / completion[1]["image"]) == [reached] * 9
        assert completion[2]["text"] == f"<observation>\\boxed{{{digit}}}, in {name}</observation>"
    assert [row["answer"] for row in asked] == [str(solve(row["image"])[2]) for row in asked]
    images = [row["image"] for row in asked] + [row["data"][0]["content"][0]["image"] for row in trained]
    assert len({tuple(cells(tmp_path / image)) for image in images}) == 40

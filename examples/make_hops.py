"""Writes a task on which latents can matter: a lookup of two hops in a cluttered picture.

    python examples/make_hops.py [--to hops] [--train 3000] [--held-out 400] [--prompts 320] [--layout stacked]

Each of nine cells has a name, a digit, and a red letter that names another cell. One cell is boxed. The first hop goes
from its red letter to the cell of that name, and the auxiliary image is filled with copies of that cell. The second
reads its digit. A completion gives the digit before the name, so that no written word can stand in for the first hop.

train.jsonl has Monet's rows, of which `method=sft` takes the words alone. prompts.jsonl, for RL, and held-out.jsonl
have fresh questions with an `answer` column. For SmolVLM, set data.image_tokens=64, and take `--layout line`:
its encoder reads a cell's characters best as one word.
"""

import argparse
import json
import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

QUESTION = "The boxed cell's red letter names another cell. Which digit is there?"
NAMES, CELLS, CELL = "ABCEHKNSX", 3, 48
SIDE = CELLS * CELL


class Layout(NamedTuple):
    centres: tuple[tuple[int, int], ...]  # of the name, the digit and the red letter
    font_size: int
    box_width: int
    box_fill: str


LAYOUTS = {
    "stacked": Layout(((14, 14), (34, 14), (24, 34)), 20, 2, "white"),
    "line": Layout(((12, 24), (24, 24), (36, 24)), 18, 4, "yellow"),
}


@cache
def draw_cell(layout: Layout, name: str, link: str, digit: int, is_boxed: bool) -> Image.Image:
    cell = Image.new("RGB", (CELL, CELL), layout.box_fill if is_boxed else "white")
    pen = ImageDraw.Draw(cell)
    for centre, text, colour in zip(layout.centres, (name, str(digit), link), ("black", "blue", "red"), strict=True):
        pen.text(centre, text, fill=colour, font_size=layout.font_size, anchor="mm")
    outline, width = ("black", layout.box_width) if is_boxed else ("#ddd", 1)
    pen.rectangle((0, 0, CELL - 1, CELL - 1), outline=outline, width=width)
    return cell


def draw(path: Path, cells: list[Image.Image]) -> None:
    canvas = Image.new("RGB", (SIDE, SIDE))
    for place, cell in enumerate(cells):
        canvas.paste(cell, (place % CELLS * CELL, place // CELLS * CELL))
    canvas.save(path, compress_level=1)


def draw_question(folder: Path, label: str, layout: Layout, rng: random.Random) -> dict:
    count = len(NAMES)
    names, digits, boxed = rng.sample(NAMES, count), rng.choices(range(10), k=count), rng.randrange(count)
    links = [rng.choice(NAMES.replace(name, "")) for name in names]
    contents = zip(names, links, digits, strict=True)
    cells = [draw_cell(layout, *content, place == boxed) for place, content in enumerate(contents)]
    reached = names.index(links[boxed])
    image, crop = f"images/{label}.png", f"images/cell-{names[reached]}{digits[reached]}{links[reached]}.png"
    draw(folder / image, cells)
    draw(folder / crop, [cells[reached]] * count)
    return {"image": image, "crop": crop, "name": names[reached], "digit": digits[reached]}


def as_latent(hops: dict) -> dict:
    asks = [{"type": "image", "image": hops["image"]}, {"type": "text", "text": QUESTION}]
    answers = [
        {"type": "text", "text": "<abs_vis_token></abs_vis_token>"},
        {"type": "image", "image": hops["crop"]},
        {"type": "text", "text": f"<observation>\\boxed{{{hops['digit']}}}, in {hops['name']}</observation>"},
    ]
    return {"data": [{"role": "user", "content": asks}, {"role": "assistant", "content": answers}]}


def as_prompt(hops: dict) -> dict:
    return {"question": QUESTION, "image": hops["image"], "answer": str(hops["digit"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", type=Path, default=Path("hops"))
    for flag, default in (("--train", 3000), ("--held-out", 400), ("--prompts", 320)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--layout", choices=LAYOUTS, default="stacked")
    options = parser.parse_args()
    layout = LAYOUTS[options.layout]
    (options.to / "images").mkdir(parents=True, exist_ok=True)
    for split, as_row in (("train", as_latent), ("prompts", as_prompt), ("held-out", as_prompt)):
        rng, count = random.Random(split), vars(options)[split.replace("-", "_")]
        rows = [as_row(draw_question(options.to, f"{split}-{number}", layout, rng)) for number in range(count)]
        (options.to / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()

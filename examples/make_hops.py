"""Writes a task on which latents can matter: a lookup of two hops in a cluttered picture.

    python examples/make_hops.py [--to hops] [--train 3000] [--held-out 400] [--prompts 320] [--sparse]

Each of nine cells has a name, a digit, and a red letter that names another cell. One cell is boxed. The first hop goes
from its red letter to the cell of that name, and the auxiliary image is filled with copies of that cell. The second
reads its digit. A completion gives the digit before the name, so that no written word can stand in for the first hop.
With `--sparse`, the boxed cell shows only its red letter, and the others only their name and digit.

train.jsonl has Monet's rows, of which `method=sft` takes the words alone. prompts.jsonl, for RL, and held-out.jsonl
have fresh questions with an `answer` column. Set data.image_tokens=64 for SmolVLM.
"""

import argparse
import json
import random
from functools import cache
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "The boxed cell's red letter names another cell. Which digit is there?"
NAMES, CELLS, CELL = "ABCEHKNSX", 3, 48
SIDE = CELLS * CELL


@cache
def draw_cell(name: str, link: str, digit: int, is_boxed: bool, is_sparse: bool) -> Image.Image:
    cell = Image.new("RGB", (CELL, CELL), "white")
    pen = ImageDraw.Draw(cell)
    if not is_sparse:
        marks = [((14, 14), name, "black"), ((34, 14), str(digit), "blue"), ((24, 34), link, "red")]
    elif is_boxed:
        marks = [((16, 24), link, "red")]
    else:
        marks = [((16, 24), name, "black"), ((32, 24), str(digit), "blue")]
    for centre, text, colour in marks:
        pen.text(centre, text, fill=colour, font_size=24 if is_sparse else 20, anchor="mm")
    pen.rectangle((0, 0, CELL - 1, CELL - 1), outline="black" if is_boxed else "#ddd", width=2 if is_boxed else 1)
    return cell


def draw(path: Path, cells: list[Image.Image]) -> None:
    canvas = Image.new("RGB", (SIDE, SIDE))
    for place, cell in enumerate(cells):
        canvas.paste(cell, (place % CELLS * CELL, place // CELLS * CELL))
    canvas.save(path, compress_level=1)


@cache
def draw_crop(folder: Path, name: str, link: str, digit: int, is_sparse: bool) -> str:
    """Questions that reach the same cell share its file."""
    crop = f"images/cell-{name}{digit}{link}.png"
    draw(folder / crop, [draw_cell(name, link, digit, False, is_sparse)] * len(NAMES))
    return crop


def draw_question(folder: Path, label: str, is_sparse: bool, rng: random.Random) -> dict:
    count = len(NAMES)
    names, digits, boxed = rng.sample(NAMES, count), rng.choices(range(10), k=count), rng.randrange(count)
    links = [rng.choice(NAMES.replace(name, "")) for name in names]
    contents = zip(names, links, digits, strict=True)
    cells = [draw_cell(*content, place == boxed, is_sparse) for place, content in enumerate(contents)]
    reached = names.index(links[boxed])
    image = f"images/{label}.png"
    draw(folder / image, cells)
    crop = draw_crop(folder, names[reached], "" if is_sparse else links[reached], digits[reached], is_sparse)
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
    parser.add_argument("--sparse", action="store_true")
    options = parser.parse_args()
    (options.to / "images").mkdir(parents=True, exist_ok=True)
    for split, as_row in (("train", as_latent), ("prompts", as_prompt), ("held-out", as_prompt)):
        rng, count = random.Random(split), vars(options)[split.replace("-", "_")]
        rows = [as_row(draw_question(options.to, f"{split}-{number}", options.sparse, rng)) for number in range(count)]
        (options.to / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()

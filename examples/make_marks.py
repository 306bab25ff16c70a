"""Writes a small task for vision-language models: name the digit in the ring, among others that are not in it.

    python examples/make_marks.py [--to marks] [--train 128] [--held-out 64] [--prompts 64] [--seed 0]

The same questions are written as Monet's rows (latent.jsonl), whose auxiliary image is the crop of the ring, and as
plain chats (chats.jsonl). Each has a NAME-held-out.jsonl. prompts.jsonl holds fresh questions for RL, and
held-out.jsonl the held-out ones, both with an `answer` column. Set data.image_tokens=64 for SmolVLM.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Which digit is marked?"
SIDE, CELLS = 384, 3
CELL = SIDE // CELLS
COLOURS = {"red": "#d62828", "green": "#2a9d3f", "blue": "#1d4ed8"}
FONT = ImageFont.load_default(56)
RADIUS = 44


def draw_digit(canvas: Image.Image, centre: tuple[int, int], digit: int, ring: str | None) -> None:
    pen, (x, y) = ImageDraw.Draw(canvas), centre
    pen.text(centre, str(digit), fill="black", font=FONT, anchor="mm")
    if ring:
        pen.ellipse((x - RADIUS, y - RADIUS, x + RADIUS, y + RADIUS), outline=COLOURS[ring], width=6)


def draw_question(folder: Path, name: str, rng: random.Random) -> dict:
    """Different digits in some cells of a grid. The ring is around the first."""
    canvas, colour = Image.new("RGB", (SIDE, SIDE), "white"), rng.choice(list(COLOURS))
    digits, cells = rng.sample(range(10), 6), rng.sample(range(CELLS**2), 6)
    for index, (digit, cell) in enumerate(zip(digits, cells, strict=True)):
        x, y = (place * CELL + CELL // 2 + rng.randint(-12, 12) for place in divmod(cell, CELLS))
        draw_digit(canvas, (x, y), digit, None if index else colour)
    crop = Image.new("RGB", (CELL, CELL), "white")
    draw_digit(crop, (CELL // 2, CELL // 2), digits[0], colour)
    paths = {"image": f"images/{name}.png", "crop": f"images/crop-{colour}-{digits[0]}.png"}
    canvas.save(folder / paths["image"])
    crop.save(folder / paths["crop"])
    return {"name": name, "colour": colour, "digit": digits[0], **paths}


def as_latent(mark: dict) -> dict:
    seen = f" The<observation> {mark['colour']} ring holds {mark['digit']}</observation>. \\boxed{{{mark['digit']}}}"
    asks = [{"type": "image", "image": mark["image"]}, {"type": "text", "text": QUESTION}]
    answers = [
        {"type": "text", "text": "Zooming in.<abs_vis_token></abs_vis_token>"},
        {"type": "image", "image": mark["crop"]},
        {"type": "text", "text": seen},
    ]
    return {
        "metadata": {"dataset_name": "marks", "sample_id": mark["name"]},
        "data": [{"role": "user", "content": asks}, {"role": "assistant", "content": answers}],
    }


def as_chat(mark: dict) -> dict:
    answer = f"The {mark['colour']} ring holds {mark['digit']}. \\boxed{{{mark['digit']}}}"
    messages = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": [mark["image"]]}


def as_prompt(mark: dict) -> dict:
    return {"question": QUESTION, "image": mark["image"], "answer": str(mark["digit"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", type=Path, default=Path("marks"))
    for flag, default in (("--train", 128), ("--held-out", 64), ("--prompts", 64), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    (options.to / "images").mkdir(parents=True, exist_ok=True)
    splits = {
        "train": (options.train, {"latent": as_latent, "chats": as_chat}),
        "held-out": (
            options.held_out,
            {"latent-held-out": as_latent, "chats-held-out": as_chat, "held-out": as_prompt},
        ),
        "prompts": (options.prompts, {"prompts": as_prompt}),
    }
    for split, (rows, files) in splits.items():
        rng = random.Random(f"{options.seed} {split}")
        marks = [draw_question(options.to, f"{split}-{number}", rng) for number in range(rows)]
        for name, as_row in files.items():
            (options.to / f"{name}.jsonl").write_text("".join(json.dumps(as_row(mark)) + "\n" for mark in marks))


if __name__ == "__main__":
    main()

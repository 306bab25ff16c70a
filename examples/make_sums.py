"""Writes the sums task: `python examples/make_sums.py FOLDER` makes train.jsonl and held-out.jsonl."""

import json
import random
import sys
from pathlib import Path

HELD_OUT = 64

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(2, 30) for b in range(2, 10)]
random.Random(0).shuffle(rows)
for name, part in {"held-out": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))

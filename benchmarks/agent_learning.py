"""Teaches a model a task that takes two tool calls, and prints its held-out success at each stage.

    python benchmarks/agent_learning.py runs/directory

A short supervised start shows the form of a call. GRPO then has to find the two look-ups. The last line is the
trained model's success when the tool's answers are blank, which is what guessing gives.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import fmean

import sapwood

EXAMPLE = Path(__file__).parents[1] / "examples/directory.py"
sys.path.insert(0, str(EXAMPLE.parent))

import directory  # noqa: E402


class Blank(directory.Directory):
    def look_up(self, name: str) -> str:
        return ""

    look_up.__doc__ = directory.Directory.look_up.__doc__


def main(options):
    folder, started = options.folder, time.perf_counter()
    directory.write(folder, options.chats, options.held_out)
    rollout = {"environment": f"{EXAMPLE}:Directory", "max_turns": 4, "max_new_tokens": 40}
    reward = f"{EXAMPLE}:right_city"

    def report(stage, model, **changes):
        held_out = {"model": str(model), "data": str(folder / "held-out.jsonl"), "reward": reward}
        rows = sapwood.evaluate(held_out | {"rollout": rollout | changes})
        success, calls = (fmean(row[key] for row in rows) for key in ("success", "tool_calls"))
        minutes = (time.perf_counter() - started) / 60
        print(f"{stage:32}{success:5.0%} right, {calls:.1f} calls an episode, at {minutes:.1f} minutes", flush=True)

    report("At the start", options.model)
    common = {"log": {"samples": 0}, "train.checkpoint_every": None}
    sft = {"method": "sft", "model": options.model, "data": str(folder / "chats.jsonl"), "output": folder / "sft"}
    sapwood.train(common | sft | {"train.batch_size": 8, "train.learning_rate": 1e-4})
    report("After the supervised start", folder / "sft")
    report("The same, sampled", folder / "sft", temperature=1.0)
    grpo = {"method": {"name": "grpo", "kl_every": None}, "model": str(folder / "sft"), "output": folder / "grpo"}
    grpo |= {"data": str(folder / "train.jsonl"), "reward": reward, "rollout": rollout}
    sapwood.train(common | grpo | {"train.batch_size": options.batch, "train.steps": options.steps})
    report("After GRPO", folder / "grpo")
    report("With the tool's answers blanked", folder / "grpo", environment=Blank)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=96, help="for the supervised start")
    parser.add_argument("--steps", type=int, default=30, help="of GRPO")
    parser.add_argument("--batch", type=int, default=4, help="groups of 8 in a step")
    parser.add_argument("--held-out", type=int, default=128)
    main(parser.parse_args())

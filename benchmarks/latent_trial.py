"""Measures whether latents carry the answer, on the task of examples/make_hops.py.

    python benchmarks/latent_trial.py small|smolvlm [--seeds 0 1 2] [--to runs/hops] [--share 1]

`small` trains a model of one layer from scratch, and `smolvlm` trains a LoRA on SmolVLM-256M-Instruct. For each seed
it runs the three stages, VLPO, and plain SFT on the same rows' words for the CPU time of the stages' steps together.
It then prints the share of held-out questions that each model answers right, greedily. Started again, it goes on
where it stopped. `--share 0.02` cuts the rows and the steps down, to try the script out.

The task, the held-out questions and the small model's settings were fixed before any model was scored, but for
VLPO's steps and rate, which were then chosen by its training reward. SmolVLM's stages, and its sparse drawing of the
task, were chosen by training loss. Its VLPO is untuned.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, PreTrainedTokenizerFast

import sapwood
from sapwood.evaluation.figures import RISK, student_quantile

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CORRECT = f"{EXAMPLES}/latent_reward.py:correct"
HELD_OUT, SLOTS, LONGEST = 400, 3, 24


@dataclass(frozen=True)
class Recipe:
    model: str | None  # None is the small one
    precision: str
    is_sparse: bool
    rows: int
    batch_size: int
    learning_rate: float
    steps: tuple[int, int, int]  # of the stages
    vlpo_steps: int  # of 16 prompts each
    vlpo_learning_rate: float


RECIPES = {
    "small": Recipe(None, "fp32", False, 3000, 16, 5e-3, (150, 150, 900), 300, 3e-4),
    "smolvlm": Recipe("HuggingFaceTB/SmolVLM-256M-Instruct", "auto", True, 1200, 8, 2e-3, (40, 60, 360), 8, 2e-5),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_small_model(folder: Path, rows: Path, seed: int) -> None:
    """A random SmolVLM of one layer, with a token for each cell. Its encoder stays frozen, and all seeds share it."""
    turns = [turn for line in rows.read_text().splitlines() for turn in json.loads(line)["data"]]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<end>", "<image>", "<fake_token_around_image>", "<global-img>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([part.get("text", turn["role"]) for turn in turns for part in turn["content"]], trainer)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    side, ids = {"longest_edge": 144}, {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 0}
    pixels = {"size": side, "max_image_size": side, "image_mean": [1.0] * 3, "image_std": [0.5] * 3}  # white is zero
    pixels |= {"processor_class": "Idefics3Processor", "image_processor_type": "Idefics3ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 9}))
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    shape["initializer_range"] = 0.1
    text = {"model_type": "llama", "vocab_size": core.get_vocab_size(), "rope_parameters": {"rope_theta": 1e6}}
    config = Idefics3Config(
        text_config=shape | text | ids,
        vision_config=shape | {"image_size": 144, "patch_size": 48},
        scale_factor=1,
        image_token_id=special.index("<image>"),
        pad_token_id=None,
    )
    torch.manual_seed(0)
    first = Idefics3ForConditionalGeneration(config).model
    torch.manual_seed(1 + seed)
    model = Idefics3ForConditionalGeneration(config)
    model.model.vision_model, model.model.connector = first.vision_model, first.connector
    model.save_pretrained(folder)


def save_smolvlm(folder: Path, name: str) -> None:
    """With tiles of 192 pixels in place of 512: a token for each cell, as in the small model.

    The encoder keeps the positions of a whole tile's top left corner. On the dense drawing, a linear probe then reads
    98% of a cell's characters from its token, against 64% if all the positions are stretched over the small tile.
    """
    source = snapshot_download(name, ignore_patterns=["onnx/*"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    model = Idefics3ForConditionalGeneration.from_pretrained(name)
    embeddings, vision = model.model.vision_model.embeddings, model.config.vision_config
    vision.image_size, patches = 192, 192 // vision.patch_size
    grid = embeddings.position_embedding.weight.unflatten(0, (embeddings.num_patches_per_side, -1))
    embeddings.position_embedding.weight = torch.nn.Parameter(grid[:patches, :patches].flatten(0, 1))
    model.save_pretrained(folder)
    side = {"longest_edge": vision.image_size}
    for file, changes in (
        ("preprocessor_config.json", {"size": side, "max_image_size": side}),
        ("processor_config.json", {"image_seq_len": 9}),
    ):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What `make` gave, the first time that it ran to its end."""
    if not path.exists():
        path.with_suffix(".part").write_text(json.dumps(make()))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def run_seed(recipe: Recipe, data: Path, folder: Path, seed: int, share: float) -> dict[str, list[float]]:
    """For each line of the table, whether each held-out question was answered right."""
    base, rows = (folder.parent if recipe.model else folder) / "base", data / "train.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    if not recipe.model:
        kept(base.with_suffix(".json"), partial(save_small_model, base, rows, seed))
    common = {"data.image_tokens": 64, "model.precision": recipe.precision}
    fresh = {"model": str(base)} | ({"adapter": "lora"} if recipe.model else {})

    def train(name: str, steps: float, settings: dict[str, Any]) -> float:
        """The CPU seconds of its steps, from their median, which leaves loading and the teacher's pass out."""
        schedule = {"batch_size": recipe.batch_size, "learning_rate": recipe.learning_rate, "seed": seed}
        schedule |= {"steps": max(3, round(steps)), "warmup_ratio": 0.03, "checkpoint_every": 50}
        usual = {**common, "data": str(rows), "train": schedule, "log.samples": 0, "output": folder / name}

        def run() -> float:
            ends = folder / f"{name}-step-ends.txt"  # on disk, since a resumed run may have no step left
            with ends.open("a") as file:
                sapwood.train(usual | settings, [lambda line: print(time.process_time(), file=file, flush=True)])
            return float(np.median(np.diff(np.loadtxt(ends)))) * schedule["steps"]

        return kept(folder / f"{name}.json", run)

    def measure(name: str) -> dict[str, list[float]]:
        def run() -> dict[str, list[float]]:
            asked = {"data": str(data / "held-out.jsonl"), "reward": CORRECT, "rollout.max_new_tokens": LONGEST}
            lines = sapwood.evaluate({"method": "grpo", "model": str(folder / name), **common, **asked})
            ways = [way for way in ("reward", "zeroed/reward", "shuffled/reward") if way in lines[0]]
            return {way: [float(line[way] == 1) for line in lines] for way in ways}

        found = kept(folder / f"{name}-held-out.json", run)
        return {f"{name} {way.removesuffix('reward').strip('/')}".strip(): right for way, right in found.items()}

    first = str(folder / "stage-1")
    second = {"stage": 2, "slots": SLOTS, "slots_see_context": False, "observations_see": "own_slots"}
    third = {"stage": 3, "slots": SLOTS, "teacher": str(folder / "stage-2"), "alignment_weight": 8}
    stages = [({"stage": 1}, fresh), (second, {"model": first}), (third, {"model": first})]
    seconds = sum(
        train(f"stage-{method['stage']}", share * steps, {"method": {"name": "latent_sft", **method}, **start})
        for steps, (method, start) in zip(recipe.steps, stages, strict=True)
    )
    results = measure("stage-3")
    boxed = {"name": "regex", "weight": 0.1, "options": {"pattern": r"\\boxed\{.+\}"}}
    vlpo = {"method": "vlpo", "model": str(folder / "stage-3"), "data": str(data / "prompts.jsonl")}
    vlpo |= {"reward": [{"name": CORRECT, "weight": 0.9}, boxed], "rollout.max_new_tokens": LONGEST}
    vlpo |= {"train.batch_size": 16, "train.learning_rate": recipe.vlpo_learning_rate}
    train("vlpo", share * recipe.vlpo_steps, vlpo)
    results |= measure("vlpo")
    probe = max(3, round(20 * share))
    train("plain", probe * seconds / train("probe", probe, {"method": "sft", **fresh}), {"method": "sft", **fresh})
    return measure("plain") | results


def estimate(right: np.ndarray, least: float) -> str:
    """The mean of [seeds, questions] in points, with a 95% interval that joins Student's margins over each."""
    margins = [
        student_quantile(RISK, len(means) - 1) * means.std(ddof=1) / math.sqrt(len(means))
        for means in (right.mean(0), right.mean(1))
        if len(means) > 1
    ]
    # Answers that are all alike have no spread, so the rule of three sets a floor.
    mean, margin = 100 * right.mean(), 100 * max(math.hypot(*margins), 3 / right.shape[1])
    return f"{mean:.1f} ({max(mean - margin, least):.1f} to {min(mean + margin, 100):.1f})"


def print_table(by_seed: dict[int, dict[str, list[float]]]) -> None:
    """A model that writes no latents cannot have them shuffled, and then has no such line."""
    names = [name for name in next(iter(by_seed.values())) if all(name in each for each in by_seed.values())]
    lines = {name: np.array([each[name] for each in by_seed.values()]) for name in names}
    for a, b in (("stage-3", "plain"), ("stage-3", "stage-3 shuffled"), ("vlpo", "stage-3")):
        if b in lines:
            lines[f"{a} − {b}"] = lines[a] - lines[b]
    print(f"| Right, % | {' | '.join(f'Seed {seed}' for seed in by_seed)} | Mean |\n|---|{'--:|' * (len(by_seed) + 1)}")
    for name, right in lines.items():
        seeds = " | ".join(f"{100 * mean:.1f}" for mean in right.mean(1))
        print(f"| {name} | {seeds} | {estimate(right, 0 if name in names else -100)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--to", type=Path, default=Path("runs/hops"))
    parser.add_argument("--share", type=float, default=1.0)
    options = parser.parse_args()
    recipe, share = RECIPES[options.size], options.share
    folder = options.to.resolve() / (options.size if share == 1 else f"{options.size}-{share}")
    folder.mkdir(parents=True, exist_ok=True)
    if kept(folder / "recipe.json", lambda: repr(recipe)) != repr(recipe):
        parser.error(f"{folder} holds a trial of another recipe. Name a new folder with --to.")
    counts = {"train": recipe.rows, "held-out": HELD_OUT, "prompts": 16 * recipe.vlpo_steps}
    command = [sys.executable, EXAMPLES / "make_hops.py", f"--to={folder / 'data'}", *["--sparse"] * recipe.is_sparse]
    command += [f"--{split}={max(4, round(share * count))}" for split, count in counts.items()]
    kept(folder / "data.json", lambda: subprocess.check_call(command))
    if recipe.model:
        kept(folder / "base.json", partial(save_smolvlm, folder / "base", recipe.model))
    print_table(
        {seed: run_seed(recipe, folder / "data", folder / f"seed-{seed}", seed, share) for seed in options.seeds}
    )


if __name__ == "__main__":
    main()

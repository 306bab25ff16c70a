"""Runs the same work through Sapwood and through TRL, and prints time, peak memory and their ratios.

    python benchmarks/versus_trl.py dpo hh-pairs.jsonl       # the first 32 pairs, in 4 steps of 8
    python benchmarks/versus_trl.py sft gsm8k-train.jsonl    # the first 32 questions, in 4 steps of 8
    python benchmarks/versus_trl.py grpo gsm8k-train.jsonl   # one step of 4 prompts x 8 replies x 64 tokens

Each run has a process and empty caches of its own. The clock covers preparing the data, any reference pass
or sampling, and training. It leaves out imports, reading the weights and saving. Needs the `benchmark` extra.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import yaml

ROWS = {"dpo": 32, "sft": 32, "grpo": 4}
BATCH = {"dpo": 8, "sft": 8, "grpo": 4}
GROUP, NEW_TOKENS, RATE, MAX_LENGTH = 8, 64, 1e-6, 2048


def reward(completion_ids, **unused):
    """Differs within every group, so that no reply is skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def read_rows(options):
    with options.data.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, ROWS[options.work])]
    if options.work == "dpo":
        return rows
    prompts = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    answers = [{"completion": [{"role": "assistant", "content": row["answer"]}]} for row in rows]
    return prompts if options.work == "grpo" else [a | b for a, b in zip(prompts, answers, strict=True)]


class Clock:
    """Runs from its making, except while `from_pretrained` reads weights."""

    def __init__(self):
        from transformers import PreTrainedModel

        load = PreTrainedModel.from_pretrained.__func__

        def untimed(cls, *arguments, **keywords):
            before = time.perf_counter()
            model = load(cls, *arguments, **keywords)
            self.started += time.perf_counter() - before
            return model

        PreTrainedModel.from_pretrained = classmethod(untimed)
        self.started = time.perf_counter()

    def read(self):
        return time.perf_counter() - self.started


def run_sapwood(options, output):
    from sapwood.config.load import merge
    from sapwood.config.root import Config
    from sapwood.training.events import Listener
    from sapwood.training.run import run

    class Timer(Listener):
        def measured(self, metrics):
            self.seconds = clock.read()

    settings = {
        "method": options.work,
        "model": {"name": options.model, "precision": options.precision},
        "data": {"train": read_rows(options), "shuffle": False, "max_length": MAX_LENGTH},
        "train": {"batch_size": BATCH[options.work], "learning_rate": RATE, "checkpoint_every": None},
        "output": output,
    }
    if options.work == "grpo":  # with no KL coefficient TRL measures no KL, so neither does this side
        rollout = {"group_size": GROUP, "max_new_tokens": NEW_TOKENS}
        settings |= {"method": {"name": "grpo", "kl_every": None}, "reward": reward, "rollout": rollout}
    clock, timer = Clock(), Timer()
    metrics = run(Config(**merge(settings, options.sapwood)), timer).metrics
    assert not any(line.get("no_signal") for line in metrics)
    return timer.seconds, [line["loss"] for line in metrics]


def run_trl(options, output):
    import datasets
    import torch
    import trl

    name = options.work.upper()
    trainer, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    on_cpu = not torch.cuda.is_available()
    replies = BATCH[options.work] * (GROUP if options.work == "grpo" else 1)
    # Padding costs a CPU more than small batches do. On a GPU, try other sizes with --trl.
    micro_batch = (4 if options.work == "grpo" else 1) if on_cpu else 8
    micro_batch = options.trl.get("per_device_train_batch_size", micro_batch)
    settings = {
        "output_dir": output,
        "use_cpu": on_cpu,
        "bf16": options.precision == "bf16",
        "model_init_kwargs": {"dtype": torch.float32},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": replies // micro_batch,
        "optim": "adamw_torch_fused",
        "learning_rate": RATE,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if options.work == "grpo":
        settings |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "beta": 0.0}
    else:
        settings |= {"max_length": MAX_LENGTH, "train_sampling_strategy": "sequential"}
    rewards = {"reward_funcs": reward} if options.work == "grpo" else {}
    rows, arguments = datasets.Dataset.from_list(read_rows(options)), config(**settings | options.trl)
    clock = Clock()
    trainer = trainer(model=options.model, args=arguments, train_dataset=rows, **rewards)
    trainer.train()
    return clock.read(), [line["loss"] for line in trainer.state.log_history if "loss" in line]


def run_side(options):
    import torch

    seconds, losses = {"Sapwood": run_sapwood, "TRL": run_trl}[options.side](options, str(options.folder / "run"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    (options.folder / "result.json").write_text(json.dumps({"seconds": seconds, "gb": peak / 1e9, "losses": losses}))


def measure(side, precision):
    with tempfile.TemporaryDirectory() as folder:
        caches = {"SAPWOOD_CACHE": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/datasets"}
        command = [sys.executable, *sys.argv, "--side", side, "--folder", folder, "--precision", precision]
        environment = os.environ | caches | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{side} failed:\n{process.stderr[-4000:]}")
        return json.loads(Path(folder, "result.json").read_text())


def compare(options):
    from sapwood.config.model import ModelSettings
    from sapwood.runtime.device import place

    placement = place(ModelSettings(name=options.model, precision=options.precision))
    print(f"{options.work} with {options.model}, in {placement.precision} on {placement.device.type}")
    results = {"Sapwood": [], "TRL": []}
    for _ in range(options.repeats):
        for side, runs in results.items():
            runs.append(run := measure(side, placement.precision))
            losses = " ".join(f"{loss:.4f}" for loss in run["losses"])
            print(f"{side:8}{run['seconds']:8.1f} s{run['gb']:7.2f} GB   losses {losses}", flush=True)
    ours, theirs = (
        {key: statistics.median(r[key] for r in runs) for key in ("seconds", "gb")} for runs in results.values()
    )
    speed, memory = theirs["seconds"] / ours["seconds"], ours["gb"] / theirs["gb"]
    print(f"Sapwood is {speed:.2f}x as fast as TRL, in {memory:.2f}x its peak memory (medians of {options.repeats}).")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=ROWS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--repeats", type=int, default=1, help="alternating runs of each side")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, help="more settings for TRL, as a YAML mapping")
    parser.add_argument("--sapwood", type=yaml.safe_load, default={}, help="the same for Sapwood")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    (run_side if options.side else compare)(options)

"""Runs the same training through Sapwood and through TRL, and prints time, peak memory and their ratios.

    python benchmarks/versus_trl.py dpo hh-pairs.jsonl       # the first 256 pairs, in steps of 8
    python benchmarks/versus_trl.py sft gsm8k-train.jsonl    # the first 256 questions, in steps of 8
    python benchmarks/versus_trl.py grpo gsm8k-train.jsonl   # 8 steps of 4 prompts x 8 completions x 64 tokens
    python benchmarks/versus_trl.py distill gsm8k-train.jsonl   # 8 steps of 16 prompts x 64 tokens, by reverse KL

TRL distils in two ways: with DistillationTrainer, and under --gkd with GKDTrainer, which can also be --off-policy.

Each run is a whole process with empty caches, from Python's start until the trained model is saved. Sapwood's is the
command `sapwood train`. Needs the `benchmark` extra.
"""

import argparse
import importlib
import json
import math
import statistics
import sys
import time
from itertools import islice
from pathlib import Path

import measuring
import yaml

ROWS = {"dpo": 256, "sft": 256, "grpo": 32, "distill": 128}
BATCH = {"dpo": 8, "sft": 8, "grpo": 4, "distill": 16}
GROUP, RATE, MAX_LENGTH, LORA_RANK = 8, 1e-6, 2048, 16
SAPWOOD, TRL, PATCHED = "Sapwood", "TRL", "Patched TRL"


def read_rows(options):
    with options.data.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in islice(file, options.rows)]
    if options.work == "dpo":
        return rows
    prompts = [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]
    answers = [{"completion": [{"role": "assistant", "content": row["answer"]}]} for row in rows]
    if options.gkd:
        return [{"messages": a["prompt"] + b["completion"]} for a, b in zip(prompts, answers, strict=True)]
    return [a | b for a, b in zip(prompts, answers, strict=True)] if options.work == "sft" else prompts


def run_sapwood(options):
    from sapwood.cli import main
    from sapwood.config.overrides import merge

    rows, output, file = (options.folder / name for name in ("rows.jsonl", "run", "run.yaml"))
    rows.write_text("".join(json.dumps(row) + "\n" for row in read_rows(options)))
    settings = {
        "method": options.work,
        "model": {"name": options.model, "precision": options.precision},
        "data": {"train": str(rows), "shuffle": False, "max_length": MAX_LENGTH},
        "train": {"batch_size": options.batch, "learning_rate": RATE, "checkpoint_every": None},
        "log": {"samples": 0},  # the report's sample completions are no part of training
        "output": str(output),
    }
    if options.lora:
        settings["adapter"] = {"type": "lora", "r": LORA_RANK}
    if options.work == "grpo":  # with no KL coefficient TRL measures no KL, so neither does this side
        settings["method"] = {"name": "grpo", "kl_every": None}
        settings["reward"] = f"{measuring.__file__}:reward"
        settings["rollout"] = {"group_size": GROUP, "max_new_tokens": options.new_tokens}
    if options.work == "distill":
        settings["method"] = {"name": "distill", "teacher": options.teacher, "on_policy": float(not options.off_policy)}
        settings |= {} if options.off_policy else {"rollout": {"max_new_tokens": options.new_tokens}}
    file.write_text(yaml.safe_dump(merge(settings, options.sapwood)))
    sys.argv[1:] = ["train", str(file)]
    try:
        main()
    except SystemExit as ending:
        if ending.code:
            raise
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert not any(line.get("no_signal") for line in lines)
    losses, steps, tokens, mfu = ([line.get(key) for line in lines] for key in ("loss", "seconds", "tokens", "mfu"))
    shares = list(filter(None, mfu)) or [math.nan]  # a share that cannot be right is left out
    return {"losses": losses, "steps": steps, "tokens": sum(tokens), "mfu": statistics.median(shares)}


def trl_settings(options, on_cpu):
    import torch

    completions = options.batch * (GROUP if options.work == "grpo" else 1)
    # Padding costs a CPU more than small batches do. On a GPU, try other sizes with --trl.
    samples = options.work in ("grpo", "distill") and not options.off_policy
    micro_batch = min((4 if samples else 1) if on_cpu else 8, completions)
    if options.gkd and samples:  # it samples each micro-batch by itself
        micro_batch = completions
    micro_batch = options.trl.get("per_device_train_batch_size", micro_batch)
    settings = {
        "output_dir": str(options.folder / "run"),
        "use_cpu": on_cpu,
        "bf16": options.precision == "bf16",
        # What is trained is held in float32 on both sides. A frozen base is not.
        "model_init_kwargs": {"dtype": torch.bfloat16 if options.lora and options.precision == "bf16" else "float32"},
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": completions // micro_batch,
        "optim": "adamw_torch_fused",
        "learning_rate": RATE,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if options.work == "grpo":
        return settings | {"num_generations": GROUP, "max_completion_length": options.new_tokens, "beta": 0.0}
    if options.work == "distill":  # at a beta of 1 the divergence is the reverse KL
        dtype = "bfloat16" if options.precision == "bf16" else "float32"
        settings |= {"beta": 1.0, "temperature": 1.0, "teacher_model_init_kwargs": {"dtype": dtype}}
        if not options.gkd:
            return settings | {"max_completion_length": options.new_tokens, "shuffle_dataset": False}
        settings |= {"lmbda": float(samples), "max_new_tokens": options.new_tokens}
    return settings | {"max_length": MAX_LENGTH, "train_sampling_strategy": "sequential"}


def run_trl(options):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    if options.side == PATCHED:
        import trl.trainer.distillation_trainer
        import trl.trainer.utils

        # Here this switch only decides whether the head leaves out untrained positions, as it does on a GPU.
        trl.trainer.utils._use_triton = trl.trainer.distillation_trainer._use_triton = lambda device: True
    steps, tokens = [], []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *given, **named):
            steps.append(-time.perf_counter())

        def on_step_end(self, *given, **named):
            steps[-1] += time.perf_counter()

    def count(embeddings, arguments):
        tokens.append(arguments[0].numel() * torch.is_grad_enabled())

    module, name = trl, "Distillation" if options.work == "distill" else options.work.upper()
    more = {"grpo": {"reward_funcs": measuring.reward}, "distill": {"teacher_model": options.teacher}}
    if options.gkd:
        module, name = importlib.import_module("trl.experimental.gkd"), "GKD"
        more["distill"]["processing_class"] = transformers.AutoTokenizer.from_pretrained(options.model)
    trainer = getattr(module, f"{name}Trainer")(
        model=options.model,
        args=getattr(module, f"{name}Config")(**trl_settings(options, not torch.cuda.is_available()) | options.trl),
        train_dataset=datasets.Dataset.from_list(read_rows(options)),
        peft_config=peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules="all-linear")
        if options.lora
        else None,
        callbacks=[Stopwatch()],
        **more.get(options.work, {}),
    )
    trainer.model.get_input_embeddings().register_forward_pre_hook(count)
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"losses": losses, "steps": steps, "tokens": sum(tokens)}


def compare(options):
    print(f"{options.work} on {options.rows} rows with {options.model}, in {options.precision}")
    results = {side: [] for side in (SAPWOOD, TRL, PATCHED)}
    for repeat in range(options.repeats):
        for side, runs in results.items():
            if side == PATCHED and repeat >= options.patched:
                continue
            started = time.perf_counter()
            run = measuring.in_a_process("--side", side, "--precision", options.precision)
            runs.append(run := run | {"seconds": time.perf_counter() - started, "in_steps": sum(run["steps"])})
            losses = " ".join(f"{loss:.4f}" for loss in run["losses"][:4])
            print(f"{side:12}{run['seconds']:8.1f} s{run['gb']:7.2f} GB   first losses {losses}", flush=True)
            if options.to:
                options.to.write_text(json.dumps(results))
    ours = medians(results[SAPWOOD])
    for side, runs in filter(lambda item: item[1], results.items()):
        own = medians(runs)
        said = (
            f"Sapwood is {own['seconds'] / ours['seconds']:.2f}x as fast, in {ours['gb'] / own['gb']:.2f}x the memory"
        )
        if side == SAPWOOD:
            said = f"Its median step runs at {statistics.median(run['mfu'] for run in runs):.0%} of the matmul rate"
        print(
            f"{side}, median of {len(runs)}: {own['seconds']:.1f} s, of which {own['in_steps']:.1f} s in steps, "
            f"{own['gb']:.2f} GB, {own['tokens']:,.0f} tokens with a gradient. {said}."
        )


def medians(runs):
    return {key: statistics.median(run[key] for run in runs) for key in ("seconds", "in_steps", "gb", "tokens")}


def best_precision(model):
    from sapwood.config.model import ModelSettings
    from sapwood.runtime.device import place

    return place(ModelSettings(name=model)).precision


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=ROWS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="by default, the machine's best")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch", type=int, help="rows in a step")
    parser.add_argument("--new-tokens", type=int, default=64, help="in a completion, for grpo and distill")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for distill")
    parser.add_argument("--gkd", action="store_true", help="for distill: against TRL's GKDTrainer")
    parser.add_argument("--off-policy", action="store_true", help="with --gkd: on the rows' own answers")
    parser.add_argument("--lora", action="store_true", help="train an adapter on every linear layer")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of each side")
    parser.add_argument("--patched", type=int, default=0, help="runs of TRL with a head that skips untrained positions")
    parser.add_argument("--trl", type=yaml.safe_load, default={}, help="more settings for TRL, as a YAML mapping")
    parser.add_argument("--sapwood", type=yaml.safe_load, default={}, help="the same for Sapwood")
    parser.add_argument("--to", type=Path, help="a JSON file for every run's figures")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (options.off_policy and not options.gkd) or (options.gkd and options.work != "distill"):
        parser.error("--off-policy goes with --gkd, and that with distill")
    options.rows, options.batch = options.rows or ROWS[options.work], options.batch or BATCH[options.work]
    options.precision = options.precision or best_precision(options.model)
    if options.side:
        result = (run_sapwood if options.side == SAPWOOD else run_trl)(options)
        (options.folder / "result.json").write_text(json.dumps(result | {"gb": measuring.peak_gb()}))
    else:
        compare(options)

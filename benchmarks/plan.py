"""`sapwood plan`'s peak of memory beside a run's, for each method, full and with LoRA, on both sizes of SmolLM2.

    python benchmarks/plan.py gsm8k-train.jsonl pairs.jsonl [--only 135M/dpo/lora]... [KEY=VALUE]...

Each run is two steps of `sapwood train` on the CPU, in a process of its own, with any further settings. The measured
figure is that process's peak resident memory. It exits with 1 if an estimate is out by more than 20%. Needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import reduce
from itertools import product

import sapwood
from sapwood.config.load import split_arguments
from sapwood.config.overrides import merge

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("questions")
parser.add_argument("pairs")
parser.add_argument("settings", nargs="*")
parser.add_argument("--only", action="append")
options = parser.parse_intermixed_args()

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
SAMPLING = [f"data={options.questions}", "rollout.max_new_tokens=64"]
METHODS = {
    "sft": [f"data={options.questions}"],
    "dpo": [f"data={options.pairs}", "train.batch_size=4"],
    "grpo": [*SAMPLING, "reward=benchmarks/measuring.py:reward", "train.batch_size=2", "rollout.group_size=4"],
    "distill": [*SAMPLING, f"method.teacher={MODELS['360M']}"],
}
COMMON = ["model.device=cpu", "data.limit=16", "train.steps=2", "log.samples=0"]


def measured(arguments):
    process = subprocess.Popen([sys.executable, "-m", "sapwood", "train", *arguments], stderr=subprocess.PIPE)
    said = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said)
    return usage.ru_maxrss * 1024


errors = []
for size, method, kind in product(MODELS, METHODS, ("full", "lora")):
    if options.only and f"{size}/{method}/{kind}" not in options.only:
        continue
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"model={MODELS[size]}", f"method={method}", *COMMON, *METHODS[method], f"output={folder}/run"]
        arguments += ["adapter=lora"] * (kind == "lora") + options.settings
        peak = measured(arguments)
        planned = sapwood.plan(reduce(merge, split_arguments(arguments)[1]))["peak_bytes"]
    errors.append(planned / peak - 1)
    print(
        f"{size} {method:8}{kind}: {planned / 1e9:.2f} GB planned, {peak / 1e9:.2f} measured, {errors[-1]:+.0%}",
        flush=True,
    )
sys.exit(max(map(abs, errors)) > 0.2)

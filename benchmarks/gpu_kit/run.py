"""Checks and times Sapwood on this machine's GPU, with no network, and writes results.json.

    python run.py            # doctor, the device tests, and benchmarks on random models of 0.5B, 1B and 8B
    python run.py --small    # the same on tiny models, which suits a CPU

It needs Python 3.12, torch 2.11 or later, transformers, peft, pyarrow, typer, rich and pytest, and installs nothing.
The full sizes need 80 GB of GPU memory and 40 GB of temporary disk. A stage that fails or runs out of time is recorded
as such, and the next one starts. Where vLLM is installed, one more stage trains on its rollouts; add 180 to --seconds.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

KIT = Path(__file__).resolve().parent
KEPT_OUTPUT = 6000  # characters, from the end


def stages(scratch, small):
    """By name, each stage's most seconds and its arguments to Python. `figures.json` is where it leaves figures."""
    figures = ["--to", scratch / "figures.json"]

    def make(shape):
        return ["benchmarks/random_models.py", "tiny" if small else shape, "--to", scratch / shape]

    def versus(shape, work, batch, steps, *more):
        data = scratch / shape / ("pairs.jsonl" if work == "dpo" else "questions.jsonl")
        batch, steps, new_tokens = (2, 2, 8) if small else (batch, steps, 128)
        sizes = ["--batch", batch, "--rows", batch * steps, "--new-tokens", new_tokens, "--repeats", 1]
        return ["benchmarks/versus_trl.py", work, data, "--model", scratch / shape / "model", *sizes, *more, *figures]

    def decode(shape):
        return ["benchmarks/bandwidth.py", scratch / shape / "model", "--new-tokens", 8 if small else 512, *figures]

    # TRL's activations for 8 pairs on an 8B model would not fit.
    lora = ["--lora", "--trl", "{per_device_train_batch_size: 2}"]
    vllm = ["-m", "benchmarks.servers", "vllm", "--model", scratch / "0.5B/model", *figures]
    return {
        "doctor": (90, ["-m", "sapwood", "doctor", "--json"]),
        "0.5B: make": (45, make("0.5B")),
        "0.5B: DPO": (90, versus("0.5B", "dpo", 32, 6)),
        "0.5B: GRPO": (90, versus("0.5B", "grpo", 8, 3)),
        "0.5B: decoding": (45, decode("0.5B")),
        **({"0.5B: RL on vLLM": (180, vllm)} if shutil.which("vllm") and not small else {}),
        "device tests": (120, ["-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", "--tb=short", "tests/gpu"]),
        "1B: make": (45, make("1B")),
        "1B: SFT": (90, versus("1B", "sft", 32, 8)),
        "8B: make": (90, make("8B")),
        "8B: DPO with LoRA": (150, versus("8B", "dpo", 8, 4, *lora)),
        "8B: decoding": (60, decode("8B")),
    }


def unpack_wheels(site):
    """What the image has stays, since its other packages were chosen to fit it. But TRL is always the kit's own."""
    for wheel in KIT.glob("wheels/*.whl"):
        name = wheel.name.partition("-")[0]
        if name == "trl" or not list(distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def run_stage(arguments, seconds, scratch, environment):
    figures, started = scratch / "figures.json", time.monotonic()
    figures.unlink(missing_ok=True)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=KIT, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
            status = "failed" if process.returncode else "passed"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as ending:
            os.killpg(process.pid, signal.SIGKILL)  # with the processes that it started, which hold the GPU
            if isinstance(ending, KeyboardInterrupt):
                raise
            (output, errors), status = process.communicate(), "out of time"
    result = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    with suppress(FileNotFoundError):
        result["figures"] = json.loads(figures.read_text())
    if "--json" in arguments:
        with suppress(ValueError):
            result["figures"], output = [json.loads(line) for line in output.splitlines()], ""
    return result | {"output": output[-KEPT_OUTPUT:], "errors": "" if status == "passed" else errors[-KEPT_OUTPUT:]}


def main(options):
    deadline, results = time.monotonic() + options.seconds, {}
    with tempfile.TemporaryDirectory(prefix="sapwood-kit-") as folder:
        scratch = Path(folder)
        unpack_wheels(scratch / "site")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (KIT / "src", scratch / "site"))),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",
            "HF_HUB_OFFLINE": "1",
            "SAPWOOD_CACHE": str(scratch / "cache"),
        }
        for name, (most, arguments) in stages(scratch, options.small).items():
            if options.only and not any(word in name for word in (*options.only, "make")):
                continue
            left = min(most, deadline - time.monotonic())
            results[name] = run_stage(arguments, left, scratch, environment) if left > 0 else {"status": "out of time"}
            print(f"{name}: {results[name]['status']}\n{results[name].get('output', '')}", flush=True)
            options.to.write_text(json.dumps(results, indent=1))
    print(f"The results are in {options.to}.")
    return int(any(result["status"] != "passed" for result in results.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run the stages with one of these in their name")
    parser.add_argument("--seconds", type=float, default=520, help="for all the stages together")
    parser.add_argument("--to", type=Path, default=Path("results.json"))
    sys.exit(main(parser.parse_args()))

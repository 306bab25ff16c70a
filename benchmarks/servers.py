"""Trials of RL with inference servers. Each starts its own on the loopback address, and exits with 1 if it fails.

    python -m benchmarks.servers learning    # the sums task, at staleness 0 and 4, over three seeds
    python -m benchmarks.servers waiting     # a step's seconds at both, where each turn waits a long-tailed time
    python -m benchmarks.servers kills       # SIGKILL for the trainer or one of two servers, at 20 random moments
    python -m benchmarks.servers llama       # llama-server's log-probabilities against the trainer's
    python -m benchmarks.servers vllm        # vLLM's, over steps with LoRA and, given two GPUs, with full weights

`kills` takes a tiny random model by default, and the others SmolLM2-135M-Instruct. `llama` needs llama-server on PATH.
On a CPU, run `waiting` with OMP_NUM_THREADS at half of the cores, or trainer and server contend for them.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import fmean

import httpx
import yaml

import sapwood
from benchmarks.random_models import save_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
# A process that is started again and again need not import torch each time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["sapwood.training.run", "sapwood.report.callbacks"])


class Slow:
    """Each of two turns waits for a log-normal time with a median of 0.5 s. One in a hundred takes over 8 s."""

    scale = 0.5

    def reset(self):
        self.turns = 0

    def step(self, text):
        time.sleep(min(random.lognormvariate(0, 1.2), 40) * self.scale)
        self.turns += 1
        return "Go on.", len(text) % 7 / 6, self.turns == 2


class Quick(Slow):
    scale = 0.02


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def wait_for(port, is_alive):
    while is_alive():
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                return f"http://127.0.0.1:{port}"
        time.sleep(0.2)
    sys.exit("The server did not start.")


def serve(model, port):
    from sapwood.config.serve import serve_config
    from sapwood.serving.run import serve

    serve(serve_config([f"model={model}", "model.precision=fp32", "serve.trainable=true", f"serve.port={port}"]), len)


def start(stack, action, *arguments):
    process = PROCESSES.Process(target=action, args=arguments)
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)
    return process


@contextmanager
def server(model):
    with ExitStack() as stack:
        yield wait_for(port := free_port(), start(stack, serve, model, port).is_alive)


def settings(options, name, **more):
    """A few short steps on numbered prompts, unless `more` says otherwise."""
    common = {"method": "grpo", "model": options.model, "output": str(options.scratch / name), "log.samples": 0}
    common |= {"data": [{"question": f"w{number} w1 w2"} for number in range(4 * options.steps)]}
    sizes = {"train.batch_size": 4, "train.steps": options.steps, "rollout.group_size": 4, "rollout.max_new_tokens": 8}
    return common | sizes | {"method.kl_every": None} | more


def column(run, key):
    return [line[key] for line in run.metrics if line.get(key) is not None]


def learning(options):
    sums = yaml.safe_load((ROOT / "examples/sums.yaml").read_text())
    sums |= {"model": options.model, "model.precision": "fp32", "reward": f"{ROOT}/{sums['reward']}"}
    right, staleness = {0: [], 4: []}, []
    with server(options.model) as url:
        for seed in range(options.seeds):
            for most, shares in right.items():
                own = {"train.seed": seed, "train.steps": options.steps, "train.checkpoint_every": None}
                own |= {"rollout.server": url, "rollout.max_staleness": most}
                run = sapwood.train(sums | own | {"output": options.scratch / f"{seed}-{most}"})
                shares.append(column(run, "eval_reward")[-1])
                staleness += column(run, "staleness") if most else []
    figures = {"synchronous": right[0], "asynchronous": right[4], "mean_staleness": fmean(staleness)}
    return figures, fmean(right[4]) >= fmean(right[0]) - 0.05


def waiting(options):
    seconds = {}
    with server(options.model) as url:
        for most in (0, 4):
            own = {"rollout.server": url, "rollout.max_staleness": most, "rollout.environment": Slow}
            run = sapwood.train(settings(options, str(most), **own, **{"model.precision": "fp32"}))
            seconds[most] = fmean(column(run, "seconds"))
    speedup = seconds[0] / seconds[4]
    return {"synchronous": seconds[0], "asynchronous": seconds[4], "speedup": speedup}, speedup >= 1.8


def kills(options):
    ports, killed = [free_port(), free_port()], Counter()
    own = {"rollout.server": [f"http://127.0.0.1:{port}" for port in ports], "rollout.server_timeout": 600}
    own |= {"rollout.environment": "benchmarks.servers:Quick", "rollout.max_staleness": 4, "rollout.log_groups": 4}
    given = settings(options, "run", **own, **{"train.checkpoint_every": 3, "model.precision": "fp32"})
    log, jobs = options.scratch / "run/metrics.jsonl", {port: (serve, options.model, port) for port in ports}
    jobs["trainer"] = sapwood.train, given
    with ExitStack() as stack:
        running = {name: start(stack, *job) for name, job in jobs.items()}
        for _ in range(options.kills):
            size = log.stat().st_size if log.exists() else 0
            while running["trainer"].is_alive() and (log.stat().st_size if log.exists() else 0) == size:
                time.sleep(0.02)
            time.sleep(random.uniform(0, 1.5))
            if not running["trainer"].is_alive():
                break
            victim = random.choice([*ports, "trainer", "trainer"])
            running[victim].kill()
            running[victim].join()
            running[victim] = start(stack, *jobs[victim])
            killed["trainer" if victim == "trainer" else "servers"] += 1
        running["trainer"].join()
        status = running["trainer"].exitcode
    lines = map(json.loads, (options.scratch / "run/samples.jsonl").read_text().splitlines())
    groups = Counter(line["origin"] for line in lines if not line.get("failure"))
    metrics = list(map(json.loads, log.read_text().splitlines()))
    lost, twice = len(given["data"]) - sum(n >= 4 for n in groups.values()), sum(n > 4 for n in groups.values())
    figures = {"kills": killed, "status": status, "lost": lost, "trained_twice": twice}
    figures["staleness_max"] = max(line["staleness_max"] for line in metrics)
    is_whole = [line["step"] for line in metrics] == list(range(1, options.steps + 1))
    return figures, is_whole and not (status or lost or twice) and killed.total() == options.kills


def llama(options):
    """Its protocol is not vLLM's, so each of the client's requests is put into its own."""
    from benchmarks.gguf_runtimes import llama_server
    from sapwood.config.rollout import RolloutSettings
    from sapwood.data.templates import Renderer
    from sapwood.sampling.completions import Request
    from sapwood.sampling.remote import RemoteSampler
    from sapwood.sampling.server import Choice, Unavailable
    from sapwood.sampling.servers import Servers
    from sapwood.trees.tree import Distribution

    async def complete(prompt, max_tokens, seed, temperature, top_k, top_p, min_p, **_):
        body = {"prompt": prompt, "n_predict": max_tokens, "seed": seed % 2**31, "n_probs": 1, "return_tokens": True}
        body |= {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        answer = (await servers.all[0].call("POST", "/completion", json=body)).json()
        ids, logprobs = [], []
        # It reports nothing for a token that is half a character. The client goes on from the last that it has.
        for token, entry in zip(answer["tokens"], answer.get("completion_probabilities", ()), strict=False):
            if token != entry["id"]:
                break
            ids.append(token)
            logprobs.append(entry["logprob"])
        if not ids:
            raise Unavailable("its first token was half a character")
        return Choice(token_ids=ids, logprobs={"token_logprobs": logprobs})

    client = sapwood.TrainingClient({"name": options.model, "precision": "fp32"})
    folder = sapwood.export(options.model, options.scratch / "gguf", format="gguf", quantize="f32")
    prompts = [client.render({"question": f"What is {n} + {n + 3}? Explain."}) for n in range(options.steps)]
    requests = [Request(tree.branches[0].ids, [2 * row, 2 * row + 1]) for row, tree in enumerate(prompts)]
    with llama_server(folder) as (http, _), closing(Servers([str(http.base_url).rstrip("/")], "llama")) as servers:
        servers.all[0].complete = complete
        rollout = RolloutSettings(max_new_tokens=32)
        groups = RemoteSampler(servers, rollout, Renderer.load(options.model), Distribution()).sample(requests)
    completions = [completion for group in groups for completion in group]
    pairs = zip(client.forward(each.tree for each in completions), completions, strict=True)
    gaps = [abs(a - b) for (own,), each in pairs for a, b in zip(own.tolist(), each.logprobs, strict=True)]
    return {"tokens": len(gaps), "mean_gap": fmean(gaps), "largest_gap": max(gaps)}, max(gaps) < 5e-3


def varied(completion_ids):
    return [sum(ids) % 11 / 10 for ids in completion_ids]


def vllm(options):
    """The trainer takes the first GPU, and vLLM the last. NCCL needs them to differ."""
    import torch

    port, count, figures = free_port(), torch.cuda.device_count(), {}
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": devices[-1]}
    command = ["vllm", "serve", options.model, "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    command += ["--logprobs-mode", "processed_logprobs", "--gpu-memory-utilization", "0.3", "--enable-lora"]
    command += ["--weight-transfer-config", '{"backend": "nccl"}']
    with subprocess.Popen(command, env=os.environ | environment, stdout=sys.stderr) as process:
        try:
            own = {"rollout.server": wait_for(port, lambda: process.poll() is None), "rollout.max_staleness": 1}
            own |= {"reward": varied, "rollout.temperature": 0.7, "rollout.max_new_tokens": 64}
            for name in ["lora", "full"][: min(count, 2)]:
                run = sapwood.train(settings(options, name, **own, adapter="lora" if name == "lora" else None))
                figures[name] = {key: column(run, key) for key in ("sampler_gap", "effective_sample_size", "seconds")}
        finally:
            process.send_signal(signal.SIGINT)
    return figures, all(min(each["effective_sample_size"]) > 0.8 for each in figures.values())


TRIALS = {"learning": (learning, 40), "waiting": (waiting, 30), "kills": (kills, 200), "llama": (llama, 8)}
TRIALS |= {"vllm": (vllm, 5)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("--model", help="`tiny` is a random one")
    parser.add_argument("--steps", type=int, help="for `llama`, the prompts")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--to", type=Path, help="a file for the figures")
    options = parser.parse_args()
    trial, steps = TRIALS[options.trial]
    options.steps, options.model = options.steps or steps, options.model or ("tiny" if trial is kills else SMOL)
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        if options.model == "tiny":
            save_model("tiny", model := options.scratch / "tiny")
            options.model = str(model)
        figures, has_passed = trial(options)
    print(json.dumps(figures))
    if options.to:
        options.to.write_text(json.dumps(figures))
    sys.exit(not has_passed)

"""Times training on episodes of 8 turns in groups of 8, with a system prompt of 1,000 tokens.

    python benchmarks/episodes.py runs/episodes

First it times whole GRPO steps, with sampling and tools, through Sapwood and through TRL's `tools=`. Then it takes one
group of Sapwood's episodes, and times its forward and backward passes in three layouts on one client.

Both sides need a model that keeps calling a tool in a form that TRL can parse. So the model is first given TRL's copy
of Qwen2.5's template, and a short supervised start, which the folder keeps. Needs the `benchmark` extra.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import measuring
import numpy as np

NEW_TOKENS, RATE = 40, 1e-6
WORDS = ["river", "stone", "cloud", "market", "garden", "window", "letter", "winter", "bridge", "forest", "valley"]


def search(query: str) -> str:
    """Finds related words.

    Args:
        query: One word.
    """
    return " ".join(random.choices(WORDS, k=6))  # so that a group's episodes part at their first result


def prompt(options, number):
    system = " ".join(random.Random(0).choices(WORDS, k=options.system_tokens))  # each is one token
    return [{"role": "system", "content": system}, {"role": "user", "content": f"Explore topic {number}."}]


def teach(options):
    from transformers.utils import get_json_schema
    from trl.chat_template_utils import qwen2_5_chat_template

    import sapwood

    def chat(number):
        messages = prompt(options, number)
        for _ in range(options.turns):
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": random.choice(WORDS)}}}
            messages += [{"role": "tool", "content": search("")}] * (len(messages) > 2)
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        return {"messages": messages, "tools": [get_json_schema(search)]}

    random.seed(0)
    options.runs.mkdir(parents=True, exist_ok=True)
    (template := options.runs / "qwen.jinja").write_text(qwen2_5_chat_template)
    data = {"train": [chat(number) for number in range(2 * options.start_steps)], "template": str(template)}
    train = {"batch_size": 2, "learning_rate": 2e-4, "micro_batch_tokens": 4096, "checkpoint_every": None}
    settings = {"method": "sft", "model": options.model, "data": data, "train": train, "log": {"samples": 0}}
    return sapwood.train(settings | {"output": options.runs / "start"}).output / "model"


def run_sapwood(options, model):
    import sapwood
    from sapwood.runtime.heap import owning_the_process

    settings = {
        "method": {"name": "grpo", "kl_every": None},
        "model": {"name": str(model), "precision": options.precision},
        "data": [{"prompt": prompt(options, number)} for number in range(options.steps)],
        "reward": measuring.reward,
        "rollout": {
            "tools": search,
            "max_turns": options.turns,
            "max_new_tokens": NEW_TOKENS,
            "group_size": options.group,
        },
        "train": {"batch_size": 1, "learning_rate": RATE, "micro_batch_tokens": options.budget},
        "log": {"samples": 0},
        "output": options.folder / "run",
    }
    with owning_the_process():  # as the command line does
        run = sapwood.train(settings)
    lines = [json.loads(line) for line in (run.output / "samples.jsonl").read_text().splitlines()]
    figures = {key: [line[key] for line in run.metrics] for key in ("seconds", "turns")}
    return figures | {"sequences": [line["sequences"] for line in lines[: options.group]]}


def run_trl(options, model):
    import datasets
    import torch
    import transformers
    import trl

    seconds = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *given, **named):
            seconds.append(-time.perf_counter())

        def on_step_end(self, *given, **named):
            seconds[-1] += time.perf_counter()

    settings = trl.GRPOConfig(
        output_dir=str(options.folder / "run"),
        use_cpu=not torch.cuda.is_available(),
        bf16=options.precision == "bf16",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        per_device_train_batch_size=1,  # padding costs a CPU more than small batches do
        gradient_accumulation_steps=options.group,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        num_generations=options.group,
        max_completion_length=options.turns * 2 * NEW_TOKENS,  # for all turns and results together
        max_tool_calling_iterations=options.turns - 1,
        beta=0.0,
    )
    rows = datasets.Dataset.from_list([{"prompt": prompt(options, number)} for number in range(options.steps)])
    trainer = trl.GRPOTrainer(str(model), measuring.reward, settings, rows, tools=[search], callbacks=[Stopwatch()])
    trainer.train()
    calls = [line["tools/call_frequency"] for line in trainer.state.log_history if "tools/call_frequency" in line]
    return {"seconds": seconds, "turns": [1 + each for each in calls]}


def time_layouts(options, model, episodes):
    import sapwood
    from sapwood.runtime.heap import owning_the_process
    from sapwood.trees.tree import Branch, Tree

    def calls(branch):
        edges = np.flatnonzero(np.diff(np.r_[branch.trained, False]))
        return [Branch.completion(branch.ids[:a], branch.ids[a:b]) for a, b in (edges + 1).reshape(-1, 2)]

    def loss(tree, logprobs):
        return -sum(each.sum() for each in logprobs)

    given = {"name": str(model), "precision": options.precision}
    client = sapwood.TrainingClient(given, train={"micro_batch_tokens": options.budget})
    branches = [Branch.of(each["ids"], each["trained"]) for sequences in episodes for each in sequences]
    # Each inner list is one call of the client, since within a call it would share prefixes by itself.
    layouts = {
        "A tree": [client.scorer.split(Tree(tuple(branches)))],
        "One sequence an episode": [[Tree((branch,))] for branch in branches],
        "Each call alone": [[Tree((call,))] for branch in branches for call in calls(branch)],
    }
    print(f"{len(episodes)} episodes, {len(branches)} branches, {len(layouts['Each call alone'])} calls")
    with owning_the_process():
        client.forward_backward(layouts["A tree"][0], loss)  # to warm up
        client.optim_step(0.0)
        first = None
        for name, batches in layouts.items():
            started = time.perf_counter()
            total = sum(client.forward_backward(trees, loss)["loss"] for trees in batches)
            seconds, tokens = time.perf_counter() - started, sum(tree.size for trees in batches for tree in trees)
            first, norm = first or seconds, client.optim_step(0.0)["grad_norm"]
            print(f"{name:24}{seconds:7.1f} s{seconds / first:6.1f}x{tokens:8,} tokens", end="")
            print(f", loss {total:.2f}, gradient norm {norm:.2f}", flush=True)


def main(options):
    from versus_trl import best_precision

    precision = options.precision = options.precision or best_precision(options.model)
    model = options.runs / "start/model"
    if options.side:
        result = {"Sapwood": run_sapwood, "TRL": run_trl}[options.side](options, model)
        return (options.folder / "result.json").write_text(json.dumps(result | {"gb": measuring.peak_gb()}))
    if not model.is_dir():
        teach(options)
    results = {}
    for side in ("Sapwood", "TRL")[: 1 if options.no_trl else 2]:
        result = results[side] = measuring.in_a_process("--side", side, "--precision", precision)
        seconds, turns = statistics.median(result["seconds"]), statistics.fmean(result["turns"])
        print(f"{side:8}{seconds:7.1f} s a step, {turns:.1f} turns an episode, {result['gb']:.2f} GB", flush=True)
    return time_layouts(options, model, results["Sapwood"]["sequences"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="a folder for the supervised start")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="by default, the machine's best")
    parser.add_argument("--steps", type=int, default=2, help="each of one group")
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--start-steps", type=int, default=16)
    parser.add_argument("--system-tokens", type=int, default=1000)
    parser.add_argument("--budget", type=int, default=4096, help="train.micro_batch_tokens")
    parser.add_argument("--no-trl", action="store_true", help="leave out TRL's steps")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    main(parser.parse_args())

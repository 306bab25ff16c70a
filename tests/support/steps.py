"""Runs one step of a method on given examples, as the loop would, and leaves the gradients in place."""

import json

from sapwood.client.passes import LossAccumulator
from sapwood.client.setup import Setup, completed
from sapwood.config.overrides import merge
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.methods import build_method
from sapwood.methods.base import Context
from sapwood.runtime.device import place


def pairs(count, start=0):
    """Chat pairs of uneven lengths."""
    return [
        {
            "prompt": [{"role": "user", "content": f"Name {i}" + " thing" * (i % 4)}],
            "chosen": [{"role": "assistant", "content": "A red cat" + "!" * (i % 3)}],
            "rejected": [{"role": "assistant", "content": "No" + " no" * (i % 5)}],
        }
        for i in range(start, start + count)
    ]


def questions(count):
    return [{"question": f"What is {i} + {i}?" + " Be brief." * (i % 2), "answer": str(2 * i)} for i in range(count)]


def varied(completion_ids):
    """A reward that differs between nearly any two completions."""
    return [sum(ids) % 11 / 10 for ids in completion_ids]


def untimed(metrics):
    """Lines of metrics without the figures that differ from one run to the next."""
    timed = ("seconds", "tokens_per_second", "mfu", "peak_memory")
    return [{key: value for key, value in line.items() if key not in timed} for line in metrics]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def settings(*layers):
    merged = {"model": {"precision": "fp32"}}
    for layer in layers:
        merged = merge(merged, layer)
    return merged


def build(*layers, examples=()):
    """The method of these settings, with reference scores ready for `examples`."""
    config = Config(**settings(*layers))
    data, placement = prepare_data(config), place(config.model)
    setup = Setup(completed(config, placement, data.renderer, data.max_length), placement, data.renderer, 1)
    return build_method(Context(setup, data, 0, None, lambda *task: [examples], lambda step: examples))


def run(plan):
    losses = LossAccumulator()
    losses.add(plan.metrics)
    for client, forward_pass in (*plan.passes.items(), *plan.more_passes):
        losses.add(*client.run(forward_pass))
    return losses.means()


def random_speed_settings(rng):
    return {
        "micro_batch_tokens": int(rng.choice([1, 25, 60, 999])),
        "head_chunk_tokens": int(rng.choice([1, 5, 999])),
        "packing": bool(rng.random() < 0.75),
        "activation_checkpointing": bool(rng.random() < 0.5),
    }

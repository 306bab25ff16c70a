"""How near decoding comes to the limit that memory bandwidth sets: each step reads the weights and the KV cache once.

    python benchmarks/bandwidth.py models/0.5B/model

The model should be random, so that no completion stops early. The bandwidth is that of a copy on the same device.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import sapwood

PROMPT = 128  # tokens


def seconds(action):
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    result = action()
    wait()
    return time.perf_counter() - started, result


def bandwidth(device):
    """Bytes a second, counting those read and those written."""
    source = torch.ones(1 << 28, dtype=torch.uint8, device=device)
    target = source.clone()
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source))[0] for _ in range(5))


def measure(options):
    client = sapwood.TrainingClient(options.model)
    model, config = client.model, client.model.config
    ids = torch.randint(100, 1000, (2, options.completions, PROMPT), generator=torch.Generator().manual_seed(0))
    first, second = ([{"prompt_ids": row} for row in rows] for rows in ids.tolist())
    client.sample(first, max_new_tokens=16)  # the first call checks decoding. Each captures its own graphs.
    taken, groups = seconds(lambda: client.sample(second, max_new_tokens=options.new_tokens))
    lengths = [len(completion.ids) for (completion,) in groups]
    untied = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    weights = sum(weight.nbytes for weight in model.parameters()) - untied
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    read = max(lengths) * weights + token * sum(length * (PROMPT + length / 2) for length in lengths)
    rate = bandwidth(model.device)
    return {"tokens_per_second": sum(lengths) / taken, "bandwidth": rate, "times_the_bound": taken / (read / rate)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--completions", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--to", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    figures = measure(options)
    print(
        f"{figures['tokens_per_second']:,.0f} tokens a second, with the prompts' pass. That takes "
        f"{figures['times_the_bound']:.1f}x the time of reading the memory at {figures['bandwidth'] / 1e9:,.0f} GB/s."
    )
    if options.to:
        options.to.write_text(json.dumps(figures))

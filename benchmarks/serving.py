"""Holds a running `sapwood serve` to its promises, through the official client and lm-eval.

    sapwood serve model=HuggingFaceTB/SmolLM2-135M-Instruct model.precision=fp32 &
    python benchmarks/serving.py --clients 64 --tokens 64 --questions 50

Each client's completion must be the one that it gets alone. lm-eval must give the same results through the server as
through its own transformers back end, on sums that are made here.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from openai import OpenAI


def clients(client: OpenAI, model: str, count: int, tokens: int) -> dict:
    def ask(number: int) -> tuple[list[int], list[float]]:
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": f"Write about the number {number}."}],
            seed=number,
            temperature=[0, 0.7, 1][number % 3],
            max_tokens=tokens,
            logprobs=True,
            stream=True,
            extra_body={"return_token_ids": True},
        )
        pieces = [chunk.choices[0] for chunk in chunks]
        return [i for piece in pieces for i in piece.token_ids], [e.logprob for p in pieces for e in p.logprobs.content]

    results, speeds = {}, {}
    for name, at_once in (("together", count), ("alone", 1)):
        start = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            results[name] = list(pool.map(ask, range(count)))
        speeds[f"tokens_per_second_{name}"] = sum(len(ids) for ids, _ in results[name]) / (time.perf_counter() - start)
    same = [(a[1], b[1]) for a, b in zip(*results.values(), strict=True) if a[0] == b[0]]
    gap = max((abs(x - y) for a, b in same for x, y in zip(a, b, strict=True)), default=None)
    return {"clients": count, "same_tokens": len(same), "largest_logprob_gap": gap, **speeds}


def harness(url: str, model: str, count: int) -> dict:
    import lm_eval

    rng = random.Random(0)
    pairs = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(count)]
    rows = [{"q": f"{a} + {b} =", "a": str(a + b), "options": [str(a + b + i) for i in (0, 1, -1)]} for a, b in pairs]
    with TemporaryDirectory() as folder:
        (path := Path(folder, "sums.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        common = {
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": folder},
            "test_split": "test",
            "doc_to_text": "1 + 1 = 2\n{{q}}",
        }
        choice = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": 0}
        limits = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}
        written = {"output_type": "generate_until", "doc_to_target": " {{a}}", "generation_kwargs": limits}
        tasks = [
            {"task": "choice", **common, **choice, "metric_list": [{"metric": "acc"}]},
            {"task": "written", **common, **written, "metric_list": [{"metric": "exact_match"}]},
        ]
        served, own = (
            lm_eval.simple_evaluate(kind, arguments, tasks=[dict(t) for t in tasks], batch_size=8, bootstrap_iters=0)
            for kind, arguments in [
                ("local-completions", {"model": model, "base_url": f"{url}/completions"}),
                ("hf", {"pretrained": model, "dtype": "float32", "device": "cpu"}),
            ]
        )

    def both(task: str) -> list:
        answers = ([each for row in run["samples"][task] for each in row["filtered_resps"]] for run in (served, own))
        return list(zip(*answers, strict=True))

    return {
        "questions": count,
        "accuracy": [run["results"]["choice"]["acc,none"] for run in (served, own)],
        "largest_logprob_gap": max(abs(a[0] - b[0]) for a, b in both("choice")),
        "same_greedy_flags": all(a[1] == b[1] for a, b in both("choice")),
        "same_texts": sum(a == b for a, b in both("written")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--questions", type=int, default=50, help="0 leaves lm-eval out.")
    options = parser.parse_args()
    client = OpenAI(base_url=options.url, api_key="none", max_retries=0)
    model = client.models.list().data[0].id
    if options.clients:
        print(json.dumps(clients(client, model, options.clients, options.tokens)), flush=True)
    if options.questions:
        print(json.dumps(harness(options.url, model, options.questions)))


if __name__ == "__main__":
    main()

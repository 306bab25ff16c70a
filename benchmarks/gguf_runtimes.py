"""Holds exports to the real llama.cpp and Ollama.

    python -m benchmarks.gguf_runtimes families [CASE]...
    python -m benchmarks.gguf_runtimes answers MODEL PROMPTS.txt [--new-tokens 32] [--plain] [--quantize f32]

`families` exports a tiny random model of each family, and compares token ids, prompts and log-probabilities with
transformers'. `answers` compares greedy answers with `sapwood generate`'s in fp32, for a file with a prompt on each
line. With `--plain` it also tries Ollama's own import of the safetensors. Either exits with 1 if anything differs.

Needs `llama-server` and `ollama` on PATH. Both run on the loopback address, with their files in a temporary folder.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
from transformers import AutoTokenizer

import sapwood
from tests.support.gguf_models import CASES, ROWS, TEXTS, save_case

THREADS = torch.get_num_threads()
# In nats. llama.cpp's GELU works in f16, and so does Ollama's KV cache.
LLAMA_CPP_TOLERANCE, OLLAMA_TOLERANCE = 5e-3, 3e-2
CHAT = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=True)]


@contextmanager
def serving(command, health, environment):
    """Gives a client of the server, and the environment that it was started in. Both may name its `{port}`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = os.environ | {name: value.replace("{port}", port) for name, value in environment.items()}
    command = [str(word).replace("{port}", port) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
                while process.poll() is None:
                    with suppress(httpx.TransportError):
                        if client.get(health).is_success:
                            break
                    time.sleep(0.2)
                else:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                yield client, environment
        finally:
            process.terminate()
            process.wait()


def llama_server(folder):
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--reasoning-format", "none"]
    address = ["--host", "127.0.0.1", "--port", "{port}", "--offline"]
    sizes = ["--ctx-size", "1024", "--parallel", "1", "--threads", THREADS, "--no-warmup"]
    return serving(["llama-server", "--model", folder / "model.gguf", *exact, *address, *sizes], "/health", {})


def ollama_server(scratch):
    environment = {"OLLAMA_HOST": "127.0.0.1:{port}", "HOME": str(scratch), "OLLAMA_MODELS": str(scratch / "models")}
    return serving(["ollama", "serve"], "/", environment | {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"})


def post(client, route, **body):
    response = client.post(route, json=body)
    if not response.is_success:
        sys.exit(f"{route} answered {response.text}")
    return response.json()


def ollama_model(server, folder):
    """Creates the model from its Modelfile, and gives a function that chats with it."""
    client, environment = server
    created = subprocess.run(
        ["ollama", "create", folder.name, "-f", folder / "Modelfile"], env=environment, capture_output=True
    )
    if created.returncode:
        sys.exit(created.stderr.decode(errors="replace")[-1000:])

    def chat(messages, new_tokens, **more):
        options = {"num_predict": new_tokens, "num_thread": THREADS, "num_ctx": 1024}
        return post(client, "/api/chat", model=folder.name, messages=messages, stream=False, options=options, **more)

    return chat


@torch.no_grad()
def logprobs(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def check_family(name, scratch, ollama):
    model = save_case(scratch / f"{name}-source", name)
    folder = sapwood.export(scratch / f"{name}-source", scratch / name, format="gguf", quantize="f32")
    tokenizer = AutoTokenizer.from_pretrained(scratch / f"{name}-source")
    text = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text, add_special_tokens=False)
    expected = logprobs(model, ids)

    with llama_server(folder) as (client, _):
        prompt = post(client, "/apply-template", messages=CHAT)["prompt"]
        same_ids = post(client, "/tokenize", content=prompt, add_special=True, parse_special=True)["tokens"] == ids
        error, letter = 0.0, tokenizer.convert_tokens_to_ids("a")
        for length in (1, 7, len(ids)):
            # The server reports nothing with a token that is half a character, so it is made to choose a letter.
            options = {"n_predict": 1, "n_probs": ROWS, "logit_bias": [[letter, 100]], "cache_prompt": False}
            found = post(client, "/completion", prompt=ids[:length], **options)["completion_probabilities"][0]
            error = max(
                error, *(abs(x["logprob"] - expected[length - 1, x["id"]].item()) for x in found["top_logprobs"])
            )

    answer = ollama_model(ollama, folder)(
        CHAT, 1, logprobs=True, top_logprobs=20, format={"type": "integer"}
    )  # likewise
    if name.startswith("gemma3"):  # Ollama 0.24's own engine lets a token see one more than the window
        model.config.get_text_config().sliding_window += 1
        expected = logprobs(model, ids)
    theirs = torch.tensor([each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]])
    in_ollama = (theirs - expected[-1].topk(20).values).abs().max().item()
    same_count = answer["prompt_eval_count"] == len(ids)
    print(f"{name:15}{same_ids!s:>10}{error:12.1e}{same_count!s:>14}{in_ollama:10.1e}", flush=True)
    return same_ids and same_count and error < LLAMA_CPP_TOLERANCE and in_ollama < OLLAMA_TOLERANCE


def families(options, scratch, ollama):
    print(f"{'Case':15}{'Same ids':>10}{'llama.cpp':>12}{'Same length':>14}{'Ollama':>10}")
    return [check_family(name, scratch, ollama) for name in options.cases or CASES]


def answers(options, scratch, ollama):
    chats = [[{"role": "user", "content": line}] for line in options.prompts.read_text(encoding="utf-8").splitlines()]
    settings = {"model": {"name": options.model, "precision": "fp32"}, "data": [{"prompt": chat} for chat in chats]}
    expected = [line["text"] for line in sapwood.generate(settings | {"rollout.max_new_tokens": options.new_tokens})]
    folder = sapwood.export(options.model, scratch / "gguf", format="gguf", quantize=options.quantize)

    def compare(runtime, texts):
        different = [(own, other) for own, other in zip(expected, texts, strict=True) if own.strip() != other.strip()]
        print(f"{runtime}: {len(texts) - len(different)} of {len(texts)} answers are the same", flush=True)
        for own, other in different:
            print(f"  {own!r}\n  {other!r}\n")
        return not different

    with llama_server(folder) as (client, _):
        greedy = {"temperature": 0, "max_tokens": options.new_tokens}
        replies = [post(client, "/v1/chat/completions", messages=chat, **greedy) for chat in chats]
    results = [compare("llama-server", [reply["choices"][0]["message"]["content"] for reply in replies])]
    folders = {"Ollama": folder}
    if options.plain:
        folders["Ollama's own import"] = sapwood.export(options.model, scratch / "plain", precision="fp32")
    for runtime, each in folders.items():
        ask = ollama_model(ollama, each)
        results.append(compare(runtime, [ask(chat, options.new_tokens)["message"]["content"] for chat in chats]))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_families, of_answers = commands.add_parser("families"), commands.add_parser("answers")
    of_families.set_defaults(run=families)
    of_families.add_argument("cases", nargs="*")
    of_answers.set_defaults(run=answers)
    of_answers.add_argument("model")
    of_answers.add_argument("prompts", type=Path)
    of_answers.add_argument("--new-tokens", type=int, default=32)
    of_answers.add_argument("--quantize", default="f32")
    of_answers.add_argument("--plain", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ollama_server(Path(scratch)) as ollama:
        results = options.run(options, Path(scratch), ollama)
    sys.exit(not all(results))

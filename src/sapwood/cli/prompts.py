"""Where `sapwood generate` takes its prompts from, and how it prints the completions."""

import importlib
import json
import sys
from contextlib import suppress
from typing import Any

from sapwood.config.inference import GenerateConfig
from sapwood.errors import SapwoodError
from sapwood.evaluation.generate import Conversation, answer_rows
from sapwood.report.stdout import write_text
from sapwood.report.terminal import terminal
from sapwood.rewards.answers import completion_text
from sapwood.training.events import Callback


def generate(config: GenerateConfig, as_json: bool) -> None:
    with terminal() as callback:
        if config.prompt is None and not config.data.train:
            if sys.stdin and sys.stdin.isatty() and config.streams:
                return _chat(Conversation(config, chat=True), as_json, callback)
            config = config.model_copy(update={"prompt": _piped_prompt()})
        if config.prompt and config.streams:
            return _answer(Conversation(config, chat=False), config.prompt, as_json, callback)
        for line in answer_rows(config, callback):
            if as_json or not config.output:
                callback.make_way()
                _print_row(line, as_json)
    return None


def _print_row(line: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(line, default=str), flush=True)
    elif len(finishes := line.get("finishes", ())) < 2 and "scores" not in line:
        write_text(f"--- row {line['row']} ({line['finish']})\n{line['text'] or ''}\n")
    else:
        for index, (completion, finish) in enumerate(zip(line["completions"], finishes, strict=True)):
            score = f", score {line['scores'][index]}" if "scores" in line else ""
            write_text(f"--- row {line['row']}, sample {index + 1} ({finish}{score})\n{completion_text(completion)}\n")


def _piped_prompt() -> str:
    try:
        prompt = sys.stdin.read() if sys.stdin and not sys.stdin.isatty() else ""
    except UnicodeDecodeError as error:
        raise SapwoodError(f"Standard input is not {error.encoding} text. Convert it, or use data=FILE.") from error
    if not prompt.strip():
        raise SapwoodError("There is no prompt. Give one as prompt=TEXT or on standard input, or a file as data=FILE.")
    return prompt.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")


def _answer(talk: Conversation, prompt: str, as_json: bool, callback: Callback) -> None:
    if as_json:
        _print_row(talk.say(prompt, lambda text: None), as_json)
        return
    line = talk.say(prompt, write_text)
    write_text("\n")
    if line["finish"] == "length":
        callback.note("The completion was cut at rollout.max_new_tokens.")


def _chat(talk: Conversation, as_json: bool, callback: Callback) -> None:
    talk.load()
    callback.note("Type a message. Ctrl-C drops a completion, and Ctrl-D ends the chat.")
    if sys.stdout.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` line editing
    while (prompt := _typed()) is not None:
        try:
            if prompt.strip():
                _answer(talk, prompt, as_json, callback)
        except KeyboardInterrupt:
            callback.note("\nThat turn is dropped.")
        except SapwoodError as error:
            callback.note(str(error))


def _typed() -> str | None:
    # `input` writes its prompt to standard output, which holds only completions when it is not the terminal.
    on_screen = sys.stdout.isatty()
    print("" if on_screen else "> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if on_screen else "")
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
        return None

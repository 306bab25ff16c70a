"""Builds rows and files, and reads trees back as text."""

import json
import re
from itertools import groupby
from pathlib import Path

from sapwood.config.data import DataSettings, Reading, Source
from sapwood.data.formats.fields import Fields, known_columns
from sapwood.data.formats.recognise import recognise
from sapwood.data.prepare import prepare
from sapwood.data.readers.sources import Rows


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def questions(count, word="q"):
    return [{"question": f"{word}{number}", "answer": f"a{number}"} for number in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read(path, key="data.train", **settings):
    """A source's rows, before their shape is known."""
    source = Source(path=path, **settings)
    return list(Rows(source, key, known_columns(source)))


def values(path, **settings):
    return [row.values or row.reason for row in read(path, **settings)]


def load(model, train, kind=None, seed=0, reserve=0, allow_empty=False, **settings):
    settings = DataSettings(train=train, **settings)
    return prepare(settings, model, kind, seed, reserve=reserve, allow_empty=allow_empty)


def marked(prepared, example):
    """Each branch as text, with its trained stretches in brackets."""
    texts = []
    for branch in example.tree.branches:
        runs = groupby(zip(branch.ids.tolist(), branch.trained.tolist(), strict=True), key=lambda pair: pair[1])
        segments = [(flag, prepared.renderer.tokenizer.decode([token for token, _ in run])) for flag, run in runs]
        texts.append("".join(f"[{text}]" if flag else text for flag, text in segments))
    return texts


def asked(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")


_FORMATS = Path(__file__).with_name("row-formats.jsonl").read_text(encoding="utf-8").splitlines()
EXAMPLES = [json.loads(line) for line in _FORMATS + re.findall(r"```jsonl\n(.*)\n```", MANUAL)]


def parsed(row, prompt_only=False, **settings):
    return recognise(Fields(row, Reading(**settings)), Reading(**settings), prompt_only)

"""Runs the round trip of tool calls through every stock chat template that TRL installs.

    python benchmarks/tool_calls.py [NAME_PATTERN ...]

A template that passes is also given a turn with reasoning and a call, and a plain answer, whose parts must come back.
"""

import fnmatch
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path

from templates import TOOLS, answers, load_template, says

from sapwood.data.records import Record, RowError
from sapwood.data.templates.tool_calls import ResponseParser
from sapwood.errors import SapwoodError


def verdict(path):
    _, renderer, _ = load_template(path, sentencepiece=False)
    parser = ResponseParser.of(renderer)
    try:
        parser.check()
    except SapwoodError as error:
        print(f"{path.stem}: {error}", file=sys.stderr)
        return "refused"
    for turn in (answers("", "thought", ["city"]), answers("answer", "thought"), answers("answer")):
        record = Record([says("user", "question")], ([turn],), tools=TOOLS)
        (rendered,) = renderer.render([record], "supervised", max_length=9999, truncation="drop")
        if not isinstance(rendered, RowError):
            (branch,) = rendered.tree.branches
            message = parser.parse(branch.ids[~branch.trained], branch.ids[branch.trained], TOOLS).message
            if message != turn:
                print(f"{path.stem}: {message}", file=sys.stderr)
                return "calls only"
    return "parsed in <tool_call> tags" if parser.warning else "parsed"


def main():
    if (trl := importlib.util.find_spec("trl")) is None:
        sys.exit("This check reads TRL's templates. Install them with: pip install '.[benchmark]'")
    names = defaultdict(list)
    for path in sorted(Path(trl.origin).with_name("chat_templates").glob("*.jinja")):
        is_stock = not path.stem.endswith("_training")
        if is_stock and any(fnmatch.fnmatch(path.stem, pattern) for pattern in sys.argv[1:] or ["*"]):
            names[verdict(path)].append(path.stem)
    for result, own in names.items():
        print(f"{result} ({len(own)}): {' '.join(own)}\n")


if __name__ == "__main__":
    main()

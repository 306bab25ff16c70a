"""The lines in which `sapwood generate` gives a row's samples, and the file of them that a killed job goes on with."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sapwood.data.formats.messages import split_shared
from sapwood.data.records import Record
from sapwood.data.saving import as_row
from sapwood.data.templates.system import with_system
from sapwood.errors import SapwoodError
from sapwood.evaluation.generator import Answer
from sapwood.evaluation.grading import Graded
from sapwood.evaluation.questions import Question
from sapwood.rewards.model import answered
from sapwood.runtime.files import writing

Line = dict[str, Any]


def line_of(row: int, answer: Answer | None) -> Line:
    """The keys that every line has. `row` counts from 0 here."""
    text = None if answer is None or answer.finish == "failed" else answer.text
    return {"row": row + 1, "text": text, "finish": answer.finish if answer else "dropped"}


def samples_line(question: Question, group: Sequence[Graded], system: str | None) -> Line:
    """A row of scored completions, as training reads it. `text` is the one that `sft` would choose."""
    if not (kept := [each for each in group if each.answer.finish != "failed"]):
        return line_of(question.row, group[0].answer)
    best = max(kept, key=lambda each: (-math.inf if each.score is None else each.score, each.answer.finish != "length"))
    line = line_of(question.row, best.answer) | _contents(question.record, kept, system)
    line["finishes"] = [each.answer.finish for each in kept]
    if "reward" in best.line:
        line["scores"] = [each.score for each in kept]
    if len(parts := best.line.get("rewards", ())) > 1:
        line["score_parts"] = {name: [each.line["rewards"][name] for each in kept] for name in parts}
    if episodes := [each.answer.episode for each in kept if each.answer.episode]:
        line |= {"turns": [e.turns for e in episodes], "tool_errors": [e.tool_errors for e in episodes]}
    return line


def _contents(record: Record, group: Sequence[Graded], system: str | None) -> Line:
    """The prompt, with any tools, images and template options, and the completions."""
    completions: list[Any] = [each.completion for each in group]
    if episode := group[0].answer.episode:
        prompt = split_shared(completions)[0][: len(episode.prompt)]
        record = Record(prompt, tools=episode.tools, template_options=record.template_options)
        completions = [messages[len(prompt) :] for messages in completions]
    elif record.is_prefilled:
        whole = [answered(record.prompt, completion, record.tools) for completion in completions]
        record, completions = replace(record, prompt=whole[0].prompt), [each.completions[0] for each in whole]
    else:  # a call is written as one, since its text lacks any special token that marks it
        completions = [[each.call] if each.call else each.completion for each in group]
    return as_row(replace(with_system(record, system), answer=None), "prompts", {}) | {"completions": completions}


class SamplesFile:
    """JSON Lines, in the order of the rows. A line's `hash` covers all that decided it, so no two jobs get mixed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0)
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SapwoodError(f"Another process is writing {self.path}. Wait for it, or name another.") from None
            self.path.touch()
        try:
            yield
        finally:
            lock.release()

    def resume(self, hashes: Sequence[str]) -> int:
        """How many rows are there already. A line that a kill has cut short is taken off."""
        done = 0
        with writing(self.path), self.path.open("rb+") as file:
            while done < len(hashes) and (text := file.readline()):
                opening = _opening(done, hashes[done])
                if not (text.startswith(opening) or opening.startswith(text)):
                    raise SapwoodError(
                        f"{self.path}, line {done + 1}: it was not written with this model, prompt, reward and "
                        "sampling, and the file is never overwritten. Name another output, or restore them to resume."
                    )
                if not text.endswith(b"\n"):
                    file.truncate(file.tell() - len(text))
                    break
                done += 1
        return done

    def lines(self, count: int) -> Iterator[Line]:
        with self.path.open("rb") as file:
            for number in range(1, count + 1):
                try:
                    yield json.loads(file.readline())
                except ValueError:
                    raise SapwoodError(
                        f"{self.path}, line {number} is damaged. Delete it and those after it."
                    ) from None

    def append(self, line: Line, key: str) -> Line:
        line = {"row": line["row"], "hash": key} | line
        with writing(self.path), self.path.open("ab") as file:
            file.write(json.dumps(line, default=str).encode() + b"\n")
        return line


def _opening(row: int, key: str) -> bytes:
    return json.dumps({"row": row + 1, "hash": key}).removesuffix("}").encode()

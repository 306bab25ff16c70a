"""Whole episodes for the report: the best and the worst of a group, as the tokens that were run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any

from sapwood.data.wording import count
from sapwood.report.figures import figure, is_number, shorten
from sapwood.report.history import Line, sampled, text_of
from sapwood.report.inspection import Shown, stretches
from sapwood.trees.tree import Branch, common_prefix

MOST_GROUPS = 50  # that are searched from each end of the run, for one whose rewards differ
MOST_BRANCHES = 6
LONGEST_STRETCH = 4000  # characters of one turn or one tool's answer
FINISHES = {"length": "cut short", "turns": "out of turns"}


def episodes(folder: Path, tokenizer: Any) -> list[dict[str, Any]]:
    """An early group and a late one, as plain values. The report's own command has no tokenizer to decode them with."""
    first, last = (_telling(sampled(folder, backwards=each)) for each in (False, True))
    groups = [first, last[::-1]] if first and last and first[0]["step"] < last[0]["step"] else [first]
    return [_shown(group, tokenizer) for group in groups if group]


def _telling(lines: Iterable[Line]) -> list[Line]:
    """The first group of training episodes that teaches something, or failing that the first."""
    training = (line for line in lines if not line.get("held_out"))
    fallback: list[Line] = []
    for _, own in islice(groupby(training, lambda line: (line["step"], line.get("origin"))), MOST_GROUPS):
        group = [line for line in own if line.get("sequences") and line.get("finish") != "failed"]
        if len(set(map(_reward, group))) > 1:
            return group
        fallback = fallback or group
    return fallback


def _reward(line: Line) -> float | None:
    return line["reward"] if is_number(line.get("reward")) else None


def _shown(group: Sequence[Line], tokenizer: Any) -> dict[str, Any]:
    scored = [line for line in group if _reward(line) is not None] or group
    ranked = sorted(scored, key=lambda line: -(_reward(line) or 0))
    pair = [ranked[0], ranked[-1]][: len(ranked)]
    names = ("Best", "Worst") if _reward(ranked[0]) != _reward(ranked[-1]) else ("First", "Last")
    trees = [[Branch.of(each["ids"], each["trained"]) for each in line["sequences"]] for line in pair]
    lead = trees[0][0]
    shared = min(min(common_prefix(lead.symbols, each.symbols), each.prompt_length) for tree in trees for each in tree)
    sides = [
        {"name": name, "facts": ", ".join(_facts(line)), "more": max(0, len(tree) - MOST_BRANCHES)}
        | {"branches": list(map(asdict, _branches(tree[:MOST_BRANCHES], shared, tokenizer))), "ending": _ending(line)}
        for name, line, tree in zip(names, pair, trees, strict=False)
    ]
    return {
        **{"step": group[0]["step"], "origin": group[0].get("origin", ""), "size": len(group), "sides": sides},
        "prompt": stretches(lead.prefix(shared), 0, tokenizer, LONGEST_STRETCH) if shared else [],
    }


def _branches(tree: Sequence[Branch], shared: int, tokenizer: Any) -> Iterator[Shown]:
    """Each from where it leaves those before it."""
    for index, branch in enumerate(tree):
        forks = [common_prefix(other.symbols, branch.symbols) for other in tree[:index]]
        start = min(max(forks, default=shared), branch.prompt_length)
        facts = f"{count(len(branch), 'token')}, {branch.trained_count:,} trained"
        facts += f"; the first {start:,} are as in path {forks.index(max(forks)) + 1}" if index and start else ""
        name = f"path {index + 1}" if len(tree) > 1 else ""
        yield Shown(name, facts, stretches(branch, start, tokenizer, LONGEST_STRETCH))


def _ending(line: Line) -> str:
    """What came after the model's last turn, and so is in none of its sequences."""
    last = takewhile(lambda message: message.get("role") != "assistant", reversed(line.get("messages") or []))
    return shorten("\n".join(text_of(message.get("content")) for message in reversed([*last])), LONGEST_STRETCH)


def _facts(line: Line) -> Iterator[str]:
    if (reward := _reward(line)) is not None:
        yield f"reward {figure('reward', reward)}"
    if len(parts := line.get("rewards") or {}) > 1:
        yield from (f"{name} {figure('reward', score)}" for name, score in parts.items())
    for key, noun in (("turns", "turn"), ("tool_calls", "tool call"), ("tool_errors", "tool error")):
        if line.get(key):
            yield count(line[key], noun)
    if line.get("finish") in FINISHES:
        yield FINISHES[line["finish"]]

"""Before step 1, names the keys of a source that nothing reads, and stops at those that would change the training."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from sapwood.config.rewards import ANSWER_COLUMNS, BUILT_IN_OPTIONS, UNSAVED
from sapwood.config.root import Config
from sapwood.data.formats.accounting import CALL, CONTAINERS, LABEL, MASK, REASONING, REJECTED, WEIGHT, key_of
from sapwood.data.formats.foreign import PROMPTLESS
from sapwood.data.readers.rows import place
from sapwood.data.summary import Summary, WarnedRows
from sapwood.data.table import Part
from sapwood.data.wording import count, listed, printable
from sapwood.errors import SapwoodError
from sapwood.runtime.functions import load_function

_COLUMN_REMEDIES = {
    REASONING: "name it with data.columns.reasoning={path}",
    LABEL: "name it with data.columns.label={path}, or with data.columns.completion={path} if it is the answer",
    REJECTED: "name both sides with data.columns.chosen=NAME data.columns.rejected={path}",
}
_REWRITES = {
    MASK: "'train' on a message or part, or as 'labels' beside token ids",
    WEIGHT: "'weight' on a message or part",
    REASONING: "'reasoning_content' on a message",
    CALL: "'tool_calls' on a message, 'tools' on a row, or a message of the role tool",
    "a parent": "the whole chat in 'messages'",
    LABEL: "'label' on a row",
    REJECTED: "'chosen' and 'rejected'",
}


@dataclass(frozen=True)
class _Judged:
    """The columns that rewards and metrics read."""

    named: frozenset[str]
    takes_any: bool

    @classmethod
    def of(cls, config: Config | None) -> "_Judged":
        if config and config.rollout.may_give_rewards:  # an environment or an agent is handed the whole row
            return cls(frozenset(), True)
        if config is None or not config.judges_completions:
            return cls(frozenset(), False)
        named, takes_any = [*ANSWER_COLUMNS, config.eval.column or ""], False
        named += [config.eval.judge.column or ""] if config.eval.judge else []
        for reward in config.reward:
            name = reward.name
            if isinstance(name, str) and name in BUILT_IN_OPTIONS:
                named.append(reward.options.get("column") or "")
            elif callable(name) or (":" in name and not name.startswith(UNSAVED)):
                with suppress(ValueError, SapwoodError):  # a reward that does not load is reported when it is needed
                    parameters = inspect.signature(load_function(name, "reward")).parameters.values()
                    named += [parameter.name for parameter in parameters]
                    takes_any |= any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        return cls(frozenset(key_of(each) for name in named for each in (name, name.partition(".")[0])), takes_any)


def check(parts: Iterable[Part], config: Config | None) -> list[str]:
    """The warnings. `config` has the rewards and metrics, whose columns count as used."""
    parts = list(parts)
    judged = _Judged.of(config if any(part.store.summary.unread for part in parts) else None)
    lines = [line for part in parts for line in _lines(part, judged, bool(config and config.reward))]
    met = {entry for part in parts for entry in part.store.summary.ignored}
    if idle := [*dict.fromkeys(e for part in parts for e in part.job.reading.ignore or () if e not in met)]:
        lines.append(f"data.ignore names {listed(idle)}, which no row has. Check the spelling, or remove it.")
    return lines


def refuse_promptless(parts: Iterable[Part]) -> None:
    for part in parts:
        if rows := part.store.summary.row_warnings.get(PROMPTLESS):
            raise SapwoodError(printable(f"{_where(part, rows)}: {PROMPTLESS}"))


def is_column(path: str, summary: Summary) -> bool:
    """Or lies in a column that holds no part of the row."""
    return path in summary.columns or "." not in path or key_of(path.partition(".")[0]) in CONTAINERS


def _lines(part: Part, judged: _Judged, has_rewards: bool) -> Iterator[str]:
    summary, is_online = part.store.summary, part.job.kind == "prompts"
    groups: dict[WarnedRows, list[str]] = {}
    stopping = []
    for path, rows in summary.unread.items():
        in_column, sign = is_column(path, summary), summary.signs.get(path)
        names = (path, path.partition(".")[0]) if in_column or not sign else (path,)
        is_taken = not judged.named.isdisjoint(map(key_of, names))
        if is_taken or (in_column and is_online and judged.takes_any):
            continue
        # Beside a prompt, a label or a worked solution is there to check completions against.
        if sign and not (in_column and is_online and not (has_rewards and sign in (MASK, WEIGHT))):
            stopping.append(path)
        groups.setdefault((rows[0], rows[1], rows[2], rows[3]), []).append(path)
    if stopping:
        raise SapwoodError(printable(_refusal(part, stopping)))
    for rows, paths in groups.items():
        one = len(paths) == 1
        ways = "data.transform"
        if any(is_column(path, summary) for path in paths):
            ways = f"data.columns, data.prompt_template{', a reward' if is_online else ''} or {ways}"
        yield (
            f"{_where(part, rows)}: {listed(paths, len(paths))} {'is' if one else 'are'} not read. Use "
            f"{'it' if one else 'them'} through {ways}, or set {_ignoring(part, paths)}."
        )


def _refusal(part: Part, paths: list[str]) -> str:
    summary, path = part.store.summary, paths[0]
    sign = summary.signs[path]
    remedy = _COLUMN_REMEDIES.get(sign) if is_column(path, summary) else None
    if is_column(path, summary) and key_of(path).endswith("tools"):
        remedy = "name it with data.columns.tools={path}"
    remedy = remedy.format(path=path) if remedy else f"write it as {_REWRITES[sign]}, by hand or with data.transform"
    others = f" The same goes for {listed(paths[1:])}." if paths[1:] else ""
    return (
        f"{_where(part, summary.unread[path])}: '{path}' looks like {sign}, and is not read, so the rows would be "
        f"trained without it.{others} To use it, {remedy}. To train without it, set {_ignoring(part, paths)}."
    )


def _ignoring(part: Part, paths: list[str]) -> str:
    return f"'data.ignore=[{', '.join([*(part.job.reading.ignore or ()), *paths])}]'"


def _where(part: Part, warned: WarnedRows) -> str:
    rows, file, number, line = warned
    return place(part.rows.names[file], number, line) + (f" and {count(rows - 1, 'later row')}" if rows > 1 else "")

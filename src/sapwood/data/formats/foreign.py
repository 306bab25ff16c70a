"""The formats of other tools. Each entry of `FORMATS` says which of its keys play the standard parts of a row.

What their messages, parts and tools call things is in the tables of `messages.py`, `parts.py` and `tools.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from sapwood.data.formats.accounting import Keys, Ledger, is_blank, key_of
from sapwood.data.formats.fields import SPELLINGS, Fields, as_json, as_list, as_number, as_object, as_structure
from sapwood.data.formats.messages import is_chat_text, role_of
from sapwood.data.formats.parts import read_content
from sapwood.data.formats.threads import ANCESTORS, flattened
from sapwood.data.readers.rows import RawRow
from sapwood.data.records import RowError, Unusable

Row = Mapping[str, Any]
_CHATS = SPELLINGS["messages"]
_PROMPTS = ("messages", "prompt", "question", "input")
PROMPTLESS = (
    "it is an answer from sapwood generate without its prompt, so it can only be read as plain text. Write the file "
    "again with `sapwood generate data=PROMPTS output=FILE.jsonl`, or if plain text is meant, set "
    "data.columns.text=text."
)


@dataclass(frozen=True)
class Format:
    name: str
    columns: tuple[str, ...]  # a row of this format has one of these
    read: Callable[[Keys, Fields], None]
    matches: Callable[[Keys], bool] = lambda _: True
    split: Callable[[Keys], Iterable[Row]] | None = None  # a row that holds several examples, as a row for each


def _object(row: Keys, *keys: str) -> Keys:
    return as_object(row.get(*keys), row.name(*keys), row.ledger, "an object")


def _objects(row: Keys, *keys: str) -> list[Keys]:
    name = row.name(*keys)
    items = enumerate(as_list(row.get(*keys), name))
    return [as_object(item, f"{name}[{index}]", row.ledger, "an object") for index, item in items]


def _structure(row: Keys, *keys: str) -> Any:
    """A list or object, also where a table's cell spells it. Anything else is None."""
    value = row.peek(*keys)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            value = as_structure(value, "")
    return value if isinstance(value, list | dict) else None


def _has(value: Any, *keys: str) -> bool:
    """Whether an object, or the first of a list of them, has one of the keys."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(key_of(name) in keys for name in first)


def _give(fields: Fields, role: str, item: Keys, *keys: str) -> None:
    if item.first(keys):
        fields.give(role, item.name(*keys), item.get(*keys))


def _give_system(fields: Fields, value: Any, name: str) -> None:
    spans = read_content(value, name, fields.ledger).spans
    fields.give("system", name, "\n\n".join(text for text, _ in spans))


def _changed(row: Keys, key: str, value: Any) -> Row:
    return {**row.item, row.name(key): value}


# Completions in order of merit: NeMo RL's `rank`, Gemini's `score` and Bedrock's `preferenceLabel`.


def _merit(candidate: Keys) -> float:
    if "preference_label" in candidate:
        label = key_of(str(candidate.get("preference_label")))
        if label not in ("preferred", "non_preferred"):
            raise RowError(f"'{candidate.name('preference_label')}' is {label[:40]!r}. Use preferred or non-preferred.")
        return float(label == "preferred")
    key = candidate.first(("rank", "score")) or "rank"
    if (number := as_number(candidate.get(key), candidate.name(key))) is None:
        raise RowError(f"'{candidate.name(key)}' is missing. Give each completion one.")
    return -number if key == "rank" else number


def _best_against_each(item: Keys, key: str) -> list[list[Any]]:
    ranked = sorted(_objects(item, key), key=_merit, reverse=True)
    return [[ranked[0].item, other.item] for other in ranked[1:]] if len(ranked) > 2 else [item.peek(key)]


def _split_ranked(row: Keys) -> Iterable[Row]:
    return [_changed(row, "completions", pair) for pair in _best_against_each(row, "completions")]


def _give_ranked(fields: Fields, item: Keys, key: str) -> None:
    candidates = sorted(_objects(item, key), key=_merit, reverse=True)
    if len(candidates) != 2:
        raise RowError(f"'{item.name(key)}' has {len(candidates)} entries, and a pair has two. Give it two.")
    if _merit(candidates[0]) == _merit(candidates[1]):
        raise Unusable("its completions are ranked alike")
    for side, candidate in zip(("chosen", "rejected"), candidates, strict=True):
        answer = candidate.get("completion", "content")
        is_message = "completion" in candidate
        fields.give(side, candidate.name("completion"), answer if is_message else _answer(answer))
    fields.withdraw("completions")


def _answer(content: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content}


def _openai_pair(row: Keys, fields: Fields) -> None:
    if _has(_structure(row, "input"), "messages"):
        request = _object(row, "input")
        _give(fields, "messages", request, "messages")
        _give(fields, "tools", request, "tools", "functions")
        fields.withdraw("input")
    _give(fields, "chosen", row, "preferred_output")
    _give(fields, "rejected", row, "non_preferred_output")


def _bedrock(row: Keys, fields: Fields) -> None:
    if isinstance(system := _structure(row, "system"), list) and _has(system, "text"):
        _give_system(fields, system, row.name("system"))
    if not is_blank(row.peek("tool_config")):
        _give(fields, "tools", _object(row, "tool_config"), "tools")


def _gemini(row: Keys, fields: Fields) -> None:
    row.accept("generation_config", "safety_settings", "tool_config")
    _give(fields, "messages", row, "contents")
    if isinstance(_structure(row, "system_instruction"), dict):
        instruction = _object(row, "system_instruction")
        instruction.accept("role")
        _give_system(fields, instruction.get("parts") or "", instruction.name("parts"))
    else:
        _give(fields, "system", row, "system_instruction")
    if "completions" in row:
        _give_ranked(fields, row, "completions")


def _nemo_pair(row: Keys, fields: Fields) -> None:
    if _structure(row, "context") is not None:
        _give(fields, "messages", row, "context")
        fields.withdraw("input")
    _give_ranked(fields, row, "completions")


def _swift_pair(row: Keys, fields: Fields) -> None:
    """The chosen completion is the row's own: its `response`, or the end of its chat."""
    if "completion" in fields:
        fields.give("chosen", fields.name("completion"), fields.take("completion"))
        fields.withdraw("completion")
    elif "messages" in fields:
        name, chat = fields.name("messages"), as_list(fields.take("messages"), fields.name("messages"))
        if "rejected_messages" in row:
            fields.give("chosen", name, fields.peek("messages"))
            fields.withdraw("messages")
            return
        roles = [role_of(as_object(turn, name, Ledger(), "a message")) for turn in chat]
        if roles[-1:] not in (["assistant"], ["call"]):
            raise RowError(f"'{name}' does not end in an answer, which would be the chosen one. Add it.")
        # Rejected messages stand for all that follows the last question, and a string for the last answer.
        is_round = _structure(row, "rejected_response") is not None and "user" in roles
        start = len(roles) - (roles[::-1].index("user") if is_round else 1)
        fields.give("messages", name, chat[:start])
        fields.give("chosen", name, chat[start:])


def _paired_turns(row: Keys) -> list[int]:
    chat = row.peek(*_CHATS)
    if isinstance(chat, str):
        chat = _structure(row, *_CHATS) if "rejected" in chat or "candidates" in chat else None
    turns = enumerate(chat) if isinstance(chat, list) else ()
    return [i for i, turn in turns if type(turn) is dict and (turn.get("rejected") or turn.get("candidates"))]


def _sides(turn: Mapping[str, Any], side: str) -> list[Any]:
    """One side of a turn as messages. The turn's other keys hold for both sides."""
    said = turn.get(side, turn.get("content") if side == "chosen" else None)
    rest = {key: value for key, value in turn.items() if key not in ("chosen", "rejected")}
    rest = {"role": "assistant"} | rest if not _has(rest, "role", "from") else rest
    if not _has(said, "role", "from"):
        return [rest | {"content": said}]
    return [rest | each if isinstance(each, dict) else each for each in (said if isinstance(said, list) else [said])]


def _split_turn_pairs(row: Keys) -> Iterator[Row]:
    """A pair for each such turn, after the chosen side of those before it."""
    key, chat, places = row.first(_CHATS) or "", _structure(row, *_CHATS), _paired_turns(row)
    history: list[Any] = []
    for index, turn in enumerate(chat[: places[-1] + 1]):
        if index not in places:
            history.append(turn)
            continue
        rest, keys = chat[index + 1 :] if index == places[-1] else [], Keys(turn, "", row.ledger)
        if "candidates" in keys:
            for pair in _best_against_each(keys, "candidates"):
                yield _changed(row, key, [*history, turn | {"candidates": pair}, *rest])
            history.append(_answer(max(_objects(keys, "candidates"), key=_merit).peek("content")))
        else:
            yield _changed(row, key, [*history, turn, *rest])
            history += _sides(turn, "chosen")


def _turn_pair(row: Keys, fields: Fields) -> None:
    name, chat, (place, *later) = row.name(*_CHATS), _structure(row, *_CHATS), _paired_turns(row)
    if later:
        raise RowError(f"several turns of '{name}' have 'chosen' and 'rejected'. Give one pair at a time.")
    if chat[place + 1 :]:
        fields.ledger.warnings["the turns after the last 'chosen' and 'rejected' are left out."] = None
    fields.give("messages", name, chat[:place])
    if chat[place].get("candidates"):
        turn = fields.ledger.open(chat[place], f"{name}[{place}]")
        turn.accept("role")
        _give_ranked(fields, turn, "candidates")
    else:
        content, chosen, rejected = map(chat[place].get, ("content", "chosen", "rejected"))
        if "chosen" in chat[place] and not is_blank(content) and content not in (chosen, rejected):
            fields.ledger.warnings["a turn's 'content' is left out, because it has 'chosen' and 'rejected'."] = None
        for side in ("chosen", "rejected"):
            fields.give(side, name, _sides(chat[place], side))


def _verl(row: Keys, _: Fields) -> None:
    row.accept("ability")
    _object(row, "reward_model").accept("style", "ground_truth")


def _open_assistant(row: Keys, fields: Fields) -> None:
    row.accept("parent_id", "tree_state", "review_count", "synthetic", "detoxify", "emojis", "labels", "events")
    if role_of(row) != "assistant":
        raise Unusable("it is a question, and is trained on only as the context of its answers")
    if str(row.get("deleted")).lower() in ("true", "1") or str(row.get("review_result")).lower() in ("false", "0"):
        raise Unusable("it was deleted, or failed its review")
    if not row.peek(ANCESTORS):
        raise RowError(
            "its 'parent_id' does not lead back to a first question in the same file. Give it the whole tree."
        )
    if as_number(row.get("rank"), row.name("rank")):
        fields.ledger.warnings[
            "an answer is trained whatever its 'rank'. To train only the best, keep rank 0 with data.filter."
        ] = None
    _give(fields, "messages", row, ANCESTORS)
    _give(fields, "completion", row, "text")
    fields.withdraw("text")


def _split_tree(row: Keys) -> Iterable[Row]:
    shared = {name: value for name, value in row.item.items() if key_of(name) != "prompt"}
    return [shared | node for node in flattened(_structure(row, "prompt"), [])]


def _thread(row: Keys, fields: Fields) -> None:
    _give(fields, "messages", row, "thread")


def _classified(row: Keys, fields: Fields) -> None:
    """Other rows with a text and a label are chats that are labelled good or bad, or have a prompt of their own."""
    label, text = fields.peek("label"), fields.peek("text")
    if is_blank(label) or "label" in fields.mapping or not isinstance(text, str) or is_chat_text(text):
        return
    if any(role in fields for role in (*_PROMPTS, "completion", "chosen", "input_ids")):
        return
    row.accept("label")
    key = "label" if is_blank(row.peek("label_text", "label_name")) else row.first(("label_text", "label_name")) or ""
    label = row.get(key)
    fields.give("question", fields.name("text"), text)
    fields.give("completion", row.name(key), label if isinstance(label, str) else as_json(label, key))
    fields.ledger.warnings[
        f"'{row.name(key)}' is trained as the answer to '{fields.name('text')}'. To say so, set "
        f"data.columns.question={fields.name('text')} data.columns.completion={row.name(key)}; "
        "to train the text itself, set data.columns.label=null."
    ] = None
    fields.withdraw("text", "label")


def _vertex(row: Keys, fields: Fields) -> None:
    if not any(role in fields for role in ("messages", "prompt", "question", "text")):
        _give(fields, "question", row, "input_text", "text_input")
        _give(fields, "completion", row, "output_text")


def _is_generated(row: Keys) -> bool:
    """Unless the user has joined such a line to its prompt."""
    has_prompt = row.first(spelling for role in _PROMPTS for spelling in SPELLINGS[role])
    return "row" in row and "text" in row.item and ("finishes" in row or not has_prompt)


def _generated(row: Keys, fields: Fields) -> None:
    """A line of `sapwood generate`, whose `text` only repeats one of its completions."""
    row.accept("row", "text", "finish", "finishes", "score_parts", "turns", "tool_errors")
    if "text" not in row:
        raise Unusable("sapwood generate could not answer its prompt")
    if "prompt" not in row:
        fields.withdraw("completions")
        fields.ledger.warnings[PROMPTLESS] = None
        return
    fields.withdraw("text")
    if not _structure(row, "completions"):
        raise RowError("'completions' is not the list that sapwood generate wrote. Restore it, or remove the row.")
    if "scores" not in row:
        fields.withdraw("completions")
        fields.give("completion", "completions", as_list(row.get("completions"), "completions")[0])


def _split_unscored(row: Keys) -> Iterable[Row]:
    """With no scores to choose by, every completion is an example."""
    pairs = zip(_structure(row, "completions") or (), _structure(row, "finishes") or (), strict=False)
    return [] if "scores" in row else [{**row.item, "completions": [one], "finishes": [end]} for one, end in pairs]


FORMATS = (
    Format("sapwood generate", ("finish",), _generated, _is_generated, _split_unscored),
    Format("OpenAI", ("preferred_output", "non_preferred_output"), _openai_pair),
    Format(
        "Gemini",
        ("contents",),
        _gemini,
        lambda row: _has(_structure(row, "contents"), "parts"),
        lambda row: _split_ranked(row) if "completions" in row else [row.item],
    ),
    Format("Vertex AI", ("input_text", "text_input"), _vertex, lambda row: bool(row.first(("output_text", "output")))),
    Format(
        "Bedrock",
        ("system", "tool_config"),
        _bedrock,
        lambda row: "contents" not in row and ("tool_config" in row or _has(_structure(row, "system"), "text")),
    ),
    Format(
        "NeMo RL",
        ("completions",),
        _nemo_pair,
        lambda row: "contents" not in row and _has(_structure(row, "completions"), "rank"),
        _split_ranked,
    ),
    Format(
        "ms-swift",
        ("rejected_response", "rejected_messages"),
        _swift_pair,
        lambda row: not any(key_of(name) in SPELLINGS["chosen"] for name in row.item),
    ),
    Format("", _CHATS, _turn_pair, lambda row: bool(_paired_turns(row)), _split_turn_pairs),
    Format("verl", ("reward_model",), _verl, lambda row: isinstance(_structure(row, "reward_model"), dict)),
    Format("OpenAssistant", (ANCESTORS, "parent_id"), _open_assistant, lambda row: "role" in row and "text" in row),
    Format(
        "OpenAssistant",
        ("message_tree_id",),
        lambda *_: None,
        lambda row: isinstance(tree := _structure(row, "prompt"), dict) and _has(tree, "replies"),
        _split_tree,
    ),
    Format("OpenAssistant", ("thread",), _thread, lambda row: _has(_structure(row, "thread"), "message_id")),
    Format("", ("label",), _classified),
)
"""Every entry that matches a row is applied, in this order. Those with no name are no one tool's."""


@lru_cache(maxsize=256)
def _candidates(names: tuple[str, ...]) -> list[Format]:
    keys = set(map(key_of, names))
    return [entry for entry in FORMATS if not keys.isdisjoint(entry.columns)]


def _matching(row: Keys) -> Iterator[Format]:
    return (entry for entry in _candidates(tuple(row.item)) if row.first(entry.columns) and entry.matches(row))


def read_foreign(fields: Fields) -> str:
    """Gives `fields` the parts of a row in another tool's format, and names the tool. The user's own mapping wins."""
    if fields.has_own_prompt or not _candidates(tuple(fields.row)):
        return ""
    row, tool = Keys(fields.row, "", fields.ledger), ""
    row.read = fields.used
    for entry in _matching(row):
        entry.read(row, fields)
        tool = tool or entry.name
    return tool


def split_rows(rows: Iterable[RawRow]) -> Iterator[RawRow]:
    """The rows, with one for each example in place of a row that holds several."""
    for raw in rows:
        parts: list[Row] = []
        if raw.values and any(entry.split for entry in _candidates(tuple(raw.values))):
            row = Keys(raw.values, "", Ledger())
            with suppress(RowError):  # it is reported, with its place, when the row is read
                parts = next(([*entry.split(row)] for entry in _matching(row) if entry.split), [])
        yield from [replace(raw, values=dict(part)) for part in parts] or [raw]

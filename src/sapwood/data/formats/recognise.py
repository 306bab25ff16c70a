"""Works out a row's format from its columns."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sapwood.config.data import Reading
from sapwood.data.formats import monet
from sapwood.data.formats.accounting import SWITCHES, Ledger
from sapwood.data.formats.fields import TEMPLATE, Fields, as_label, as_list, as_text
from sapwood.data.formats.foreign import read_foreign
from sapwood.data.formats.images import has_image_column, with_images
from sapwood.data.formats.messages import (
    after_prompt,
    as_messages,
    last_answer,
    split_shared,
    transcript,
    written_messages,
)
from sapwood.data.formats.parts import account_for_images
from sapwood.data.formats.scores import read_score, read_scores, with_finishes
from sapwood.data.formats.tokens import read_tokens
from sapwood.data.formats.tools import as_tools
from sapwood.data.readers.rows import describe
from sapwood.data.records import Kind, Message, Record, RowError

_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
UNANSWERED = "chats with no answer"
Given = tuple[str, Any]  # a field's name and its value


@dataclass(frozen=True)
class ParsedRow:
    kind: Kind  # what the row holds, which need not be what the method takes
    format: str  # for people
    record: Record
    is_monet: bool = False  # whether it follows the conventions of Monet's rows, whatever its kind
    is_group: bool = False  # whether its scored completions were sampled to be chosen from
    threshold: float | None = None  # `data.score_threshold`


def recognise(fields: Fields, settings: Reading, prompt_only: bool = False) -> ParsedRow:
    """With `prompt_only`, answers, labels and scores may hold anything, because only rewards read them."""
    if "media" in fields and fields.peek("media") not in ("", [], "[]"):
        raise RowError(
            f"'{fields.name('media')}' holds media, and only text and images can be read. To train without it, "
            "remove that column, by hand or with data.transform."
        )
    if tokenised := read_tokens(fields):
        parsed = _with_label(fields, ParsedRow(tokenised[0], "tokenised rows", with_images(fields, tokenised[1])))
        parsed = replace(parsed, threshold=settings.score_threshold)
        return replace(parsed, format="tokenised pairs") if parsed.kind == "pairs" else parsed
    tool = read_foreign(fields)
    has_format = "text" in fields or "chosen" in fields or _prompt_role(fields, prompt_only)
    if column := None if has_format else monet.chat_column(fields.row):
        fields.give("messages", column, fields.row[column])
    parsed = _read_text_row(fields, settings.style, prompt_only)
    if tool and parsed.format != UNANSWERED:
        parsed = replace(parsed, format=f"{tool}'s {parsed.format}")
    if not prompt_only:
        parsed = _with_reasoning(fields, parsed)
        parsed = replace(parsed, record=with_finishes(fields, parsed.record), threshold=settings.score_threshold)
        _check_mapping_applied(fields, settings, parsed)
    options = fields.optional("template_options") or {}
    if not isinstance(options, dict):
        raise RowError(f"'chat_template_kwargs' is {describe(options)}. Make it an object.")
    tools = _tools(fields, parsed.record) if isinstance(parsed.record.prompt, list) else None
    if tools or options:
        options = {name: value for name, value in options.items() if value is not None}
        parsed = replace(parsed, record=replace(parsed.record, tools=tools, template_options=options))
    if (record := with_images(fields, parsed.record)) is not parsed.record:
        parsed = replace(parsed, record=record)
        account_for_images(fields.peek("images"), fields.name("images"), fields.ledger)
    if isinstance(record.prompt, list) and (column or record.images):
        return _as_monet(fields, parsed, bool(column))
    return parsed


def _tools(fields: Fields, record: Record) -> list[dict[str, Any]] | None:
    """The row's tools, and those that it gives on a message, which are taken off that message."""
    column = fields.optional("tools")
    tools = as_tools(column, fields.name("tools"), fields.ledger) if column else []
    for chat in [chat for chat in (record.prompt, *record.completions) if isinstance(chat, list)]:
        for message in [message for message in chat if "tools" in message]:
            tools += [tool for tool in message.pop("tools") if tool not in tools]
            if message["role"] in ("system", "developer") and not message["content"]:
                chat.remove(message)
    return tools or None


def _with_reasoning(fields: Fields, parsed: ParsedRow) -> ParsedRow:
    """A column of reasoning leads to the last answer. Beside a label or a score it may be the judge's."""
    record, reasoning = parsed.record, fields.peek("reasoning")
    if not isinstance(reasoning, str) or len(record.completions) != 1 or record.prompt == "":
        return parsed
    if "reasoning" not in fields.mapping and (parsed.kind != "supervised" or reasoning.lower() in SWITCHES):
        return parsed
    completion = record.completions[0]
    last = completion[last_answer(completion) :][:1] if isinstance(completion, list) else [{"content": completion}]
    said = "".join(f"{turn.get('reasoning_content', '')}{turn['content']}" for turn in last)
    if reasoning.strip() in said:
        fields.take("reasoning")
        return parsed
    if not last or "reasoning_content" in last[0] or "</think>" in said:
        return parsed
    reasoning = fields.text("reasoning").strip().removeprefix("<think>").removesuffix("</think>").strip()
    if isinstance(completion, list):
        last[0]["reasoning_content"] = reasoning
        return parsed
    return replace(parsed, record=replace(record, completions=(f"<think>\n{reasoning}\n</think>\n\n{completion}",)))


def _as_monet(fields: Fields, parsed: ParsedRow, is_in_its_column: bool) -> ParsedRow:
    record = _with_unread_completion(fields, parsed.record) if parsed.kind == "prompts" else parsed.record
    if not monet.has_markup(record):
        return replace(parsed, is_monet=is_in_its_column or monet.asks_with_placeholder(parsed.record))
    if parsed.kind == "supervised":
        return ParsedRow("latent", "chats with latent markup", record, is_monet=True)
    return replace(parsed, record=monet.as_prompt(record) if parsed.kind == "prompts" else record, is_monet=True)


def _with_unread_completion(fields: Fields, record: Record) -> Record:
    """Beside a prompt, a completion may hold anything. If it is an answer with markup, rewards need its box."""
    completion = fields.peek("completion")
    with suppress(RowError):
        turns = completion if _is_structured(completion) else [{"role": "assistant", "content": completion}]
        return replace(record, completions=(as_messages(turns, "completion", Ledger()),))
    return record


def _check_mapping_applied(fields: Fields, settings: Reading, parsed: ParsedRow) -> None:
    for role in ("completion", "label", "score", "reasoning"):
        column = (settings.columns or {}).get(role)
        if column and role in fields and column not in fields.used:
            raise RowError(f"data.columns.{role} has no place in {parsed.format}. Name the prompt's column too.")


def _read_text_row(fields: Fields, style: str | None, prompt_only: bool) -> ParsedRow:
    role = _prompt_role(fields, prompt_only)
    if prompt_only and role:
        return _read_prompt(fields, role, style)
    if "chosen" in fields or "rejected" in fields:
        sides = [(fields.name(side), fields.take(side)) for side in ("chosen", "rejected")]
        form, record = _assemble(fields, role, sides, style)
        return ParsedRow("pairs", f"preference pairs ({form})", record)
    if role and "completions" in fields and "completion" not in fields:
        return _read_scored_list(fields, role, style)
    if role == "messages" and ("completion" not in fields or _is_answered(fields)):
        return _read_chat(fields)
    if role and ("completion" in fields or fields.is_null("completion")):
        completion = (fields.name("completion"), fields.take("completion"))
        form, record = _assemble(fields, role, [completion], style)
        return _with_label(fields, ParsedRow("supervised", f"prompts and completions ({form})", record))
    if "text" in fields:
        return _read_text(fields, style)
    if role:
        return _read_prompt(fields, role, style)
    raise RowError(_unrecognised(fields))


def _read_prompt(fields: Fields, role: str, style: str | None) -> ParsedRow:
    form, record = _assemble(fields, role, [], style)
    # A chat's last answer is there to imitate. That of a prompt is the start of one.
    last = record.prompt[-1] if role != "messages" and isinstance(record.prompt, list) else None
    if last and last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        record = replace(record, is_prefilled=True)
    return ParsedRow("prompts", f"prompts ({form})", record)


def _read_chat(fields: Fields) -> ParsedRow:
    name = fields.name("messages")
    messages = _with_system(fields, as_messages(fields.take("messages"), name, fields.ledger))
    if not messages:
        raise RowError(f"'{name}' is empty. Give it messages, or remove the row.")
    if last_answer(messages) == len(messages):
        return ParsedRow("prompts", UNANSWERED, Record(messages))
    return _with_label(fields, ParsedRow("supervised", "chats", Record([], (messages,))))


def _read_text(fields: Fields, style: str | None) -> ParsedRow:
    if fields.name("text") == "content" and "role" in fields.row:
        raise RowError('the row is a single message. Put each whole chat in one row, as {"messages": [...]}.')
    text = fields.text("text")
    if style != "plain" and (turns := transcript(text) or written_messages(text, fields.name("text"), fields.ledger)):
        chat = _with_system(fields, turns)
        return _with_label(fields, ParsedRow("supervised", "chats (transcripts)", Record([], (chat,))))
    return ParsedRow("supervised", "plain text", Record("", (text,)))


def _unrecognised(fields: Fields) -> str:
    for role in ("messages", "prompt", "question", "text", "chosen"):
        if fields.is_null(role):
            return f"'{fields.name(role)}' is null. Fill it in, or remove the row."
    names = ", ".join(repr(name[:30]) for name in list(fields.row)[:12]) or "none"
    return (
        f"no known format has these columns: {names}. Check the header, or say which column is which, as in "
        "data.columns.question=NAME data.columns.completion=NAME, or use data.prompt_template or "
        "data.transform."
    )


def _prompt_role(fields: Fields, prompt_only: bool) -> str | None:
    # Many chat datasets repeat the first question in a `prompt` column.
    chat_first = not (prompt_only and isinstance(fields.peek("prompt"), list))
    for role in ("messages",) * chat_first + ("prompt", "question"):
        if role in fields:
            return role
    if fields.is_null("prompt") or fields.is_null("question"):
        return None
    return "input" if fields.peek("input") not in (None, "") else None


def _is_answered(fields: Fields) -> bool:
    messages = as_messages(fields.peek("messages"), fields.name("messages"), fields.ledger.trial())
    return bool(messages) and messages[-1]["role"] == "assistant"


def _with_label(fields: Fields, parsed: ParsedRow) -> ParsedRow:
    """A single completion is labelled or scored when a column says so."""
    if parsed.kind != "supervised":
        return parsed
    if "label" in fields:
        labels = (as_label(fields.take("label"), fields.name("label")),)
        return ParsedRow("labelled", f"labelled {parsed.format}", replace(parsed.record, labels=labels))
    if "score" in fields or fields.is_null("score"):
        return ParsedRow("scored", f"scored {parsed.format}", replace(parsed.record, labels=read_score(fields)))
    return parsed


def _read_scored_list(fields: Fields, role: str, style: str | None) -> ParsedRow:
    name = fields.name("completions")
    completions, numbers = as_list(fields.take("completions"), name), read_scores(fields)
    given = [
        (f"{name}[{index}]", completion) for index, completion in enumerate(completions) if numbers[index] is not None
    ]
    form, record = _assemble(fields, role, given, style)
    record = replace(record, labels=tuple(number for number in numbers if number is not None))
    is_group = len(completions) > 1 or "finishes" in fields.row  # `generate` may have sampled only one
    return ParsedRow("scored", f"prompts with scored completions ({form})", record, is_group=is_group)


def _assemble(fields: Fields, role: str | None, completions: list[Given], style: str | None) -> tuple[str, Record]:
    """Joins a prompt and its completions as one type of content, and says which."""
    prompt = fields.peek(role) if role else None
    written = isinstance(prompt, str) and bool(_WRITTEN_CHAT.match(prompt))
    if written or (len(completions) > 1 and all(isinstance(v, str) and _WRITTEN_CHAT.match(v) for _, v in completions)):
        completions = [
            (n, as_messages(v, n, fields.ledger) if isinstance(v, str) and _WRITTEN_CHAT.match(v) else v)
            for n, v in completions
        ]
    if style != "plain":
        completions = [
            (name, _written_completion(value, name, prompt, fields.ledger) or value) for name, value in completions
        ]
    chats = [_as_chat(value, name, style, fields.ledger) for name, value in completions]
    form = "messages" if any(_is_structured(value) for _, value in completions) else "transcripts"
    are_whole = completions and all(chat and chat[0]["role"] != "assistant" for chat in chats)
    if are_whole and not _are_dialogues_asked_for(prompt, completions, chats):
        return form, _join_chats(fields, role, [chat or [] for chat in chats])
    if role is None:
        if any(_is_structured(value) for _, value in completions) or style == "chat":
            raise RowError("the completions have no prompt. Add a 'prompt' column, or give each as a whole chat.")
        return "plain text", Record("", tuple(as_text(value, name) for name, value in completions))
    if written or role == "messages" or _is_structured(prompt):
        opening = as_messages(fields.take(role), fields.name(role), fields.ledger)
        return "messages", _chat_record(fields, opening, completions)
    question = _question(fields, role)
    turns = transcript(question) if style != "plain" else None
    opening = turns[:-1] if turns and turns[-1] == {"role": "assistant", "content": ""} else turns or []
    # A question that ends in an answer quotes a dialogue, and asks about it.
    if turns and (role == "prompt" or opening != turns or turns[-1]["role"] == "user"):
        trimmed = [(name, value.strip() if isinstance(value, str) else value) for name, value in completions]
        return "transcripts", _chat_record(fields, opening, trimmed)
    if any(_is_structured(value) for _, value in completions) or not _is_plain(fields, role, style):
        opening = [*_history(fields), {"role": "user", "content": question}]
        return "text as a chat", _chat_record(fields, opening, completions)
    return "plain text", _plain_record(fields, role, question, completions)


def _is_structured(value: Any) -> bool:
    return isinstance(value, list | tuple | dict)


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_plain(fields: Fields, role: str, style: str | None) -> bool:
    if style is not None:
        return style == "plain"
    if any(_is_message_list(fields.peek(part)) for part in ("chosen", "completion")) or has_image_column(fields):
        return False
    # A blank cell counts too, or the rows of one table would differ in style.
    return role == "prompt" and not any(
        part in fields or fields.is_null(part) for part in ("system", "history", "tools")
    )


def _written_completion(value: Any, name: str, prompt: Any, ledger: Ledger) -> list[Message] | None:
    """A dialogue that has nothing to do with the prompt is an answer's text, and not the row's own chat."""
    messages = written_messages(value, name, trial := ledger.trial())
    if messages and (messages[0]["role"] == "assistant" or any(m["content"] == prompt for m in messages)):
        ledger.adopt(trial)
        return messages
    return None


def _as_chat(value: Any, name: str, style: str | None, ledger: Ledger) -> list[Message] | None:
    if _is_structured(value):
        return as_messages(value, name, ledger)
    return transcript(as_text(value, name)) if style != "plain" else None


def _are_dialogues_asked_for(prompt: Any, completions: list[Given], chats: list[list[Message] | None]) -> bool:
    """Transcripts that neither hold the prompt nor open alike are answers to it, as to "Write a dialogue"."""
    open_alike = len(chats) > 1 and len({chat[0]["content"] for chat in chats if chat}) == 1
    if open_alike or not isinstance(prompt, str):
        return False
    return all(isinstance(completion, str) and prompt.strip() not in completion for _, completion in completions)


def _question(fields: Fields, role: str) -> str:
    question = fields.text(role)
    if role == "question" and "input" in fields and (extra := fields.text("input")).strip():
        return f"{question}\n\n{extra}" if question else extra
    return question


def _history(fields: Fields) -> list[Message]:
    history, name = fields.optional("history") or [], fields.name("history")
    if not all(isinstance(turn, list | tuple) for turn in as_list(history, name)):
        return as_messages(history, name, fields.ledger)
    if any(len(turn) != 2 for turn in history):
        raise RowError(f"'{name}' has an entry that is not a pair. Write each as [question, answer].")
    roles = ("user", "assistant")
    return [
        {"role": r, "content": as_text(said, name)} for turn in history for r, said in zip(roles, turn, strict=True)
    ]


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    if "system" not in fields or (messages and messages[0]["role"] in ("system", "developer")):
        return messages
    system = fields.text("system")
    return [{"role": "system", "content": system}, *messages] if system.strip() else messages


def _chat_record(fields: Fields, opening: list[Message], completions: list[Given]) -> Record:
    if not opening:
        raise RowError("the prompt has no messages. Fill it in, or remove the row.")
    answers: list[list[Message]] = [
        as_messages(value, name, fields.ledger)
        if _is_structured(value)
        else [{"role": "assistant", "content": as_text(value, name)}]
        for name, value in completions
    ]
    # Some pairs come with `messages` that end in the chosen completion.
    if len(answers) > 1 and (given := next((a for a in answers if a and opening[1:][-len(a) :] == a), None)):
        opening = opening[: -len(given)]
    return Record(_with_system(fields, opening), tuple(answers))


def _join_chats(fields: Fields, role: str | None, chats: list[list[Message]]) -> Record:
    """Completions that are whole chats carry their own prompt, which a prompt column at most repeats."""
    if role and (_is_structured(given := fields.peek(role)) or _WRITTEN_CHAT.match(str(given))):
        opening = as_messages(fields.take(role), fields.name(role), fields.ledger)
        chats = [after_prompt(opening, chat) for chat in chats]
    shared, rests = split_shared(chats)
    if not any(message["role"] not in ("system", "developer") for message in shared):
        raise RowError("the chats differ from their first question on, so they share no prompt. Give them one.")
    return Record(_with_system(fields, shared), tuple(rests))


def _plain_record(fields: Fields, role: str, question: str, completions: list[Given]) -> Record:
    if role != "prompt" and not question[-1:].isspace() and fields.name(role) != TEMPLATE:
        question += "\n"  # a question, unlike a prompt, was not written to run on into its answer
    if earlier := [message["content"] for message in _with_system(fields, _history(fields))]:
        question = "\n\n".join([*earlier, question])
    return Record(question, tuple(as_text(value, name) for name, value in completions))

"""The system prompt: adding it to a chat, and keeping it in a saved model's template.

The template is its only record, so whatever serves the model, be it transformers, vLLM or llama.cpp, adds it too.
"""

import json
import re
from dataclasses import replace

from sapwood.data.records import Record
from sapwood.data.templates.template import Chat, literal

NOT_A_CHAT = "The system prompt goes only into chats, so rows of plain text or of token ids are left without it."

_BEFORE = (
    "{% if not messages or messages[0].role not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': "
)
_AFTER = "}] + messages %}{% endif %}\n"
_PREAMBLE = re.compile(f'{re.escape(_BEFORE)}(".*"){re.escape(_AFTER)}')


def system_preamble(system: str | None) -> str:
    return _BEFORE + literal(system) + _AFTER if system else ""


def split_system(source: str) -> tuple[str | None, str]:
    """The system prompt that a template was saved with, and the template without it."""
    if found := _PREAMBLE.match(source):
        return json.loads(found[1]), source[found.end() :]
    return None, source


def with_system(record: Record, system: str | None) -> Record:
    """A chat that has a system message of its own keeps it, and anything but a chat stays as it is."""
    if not system or not isinstance(record.prompt, list):
        return record
    chats: list[Chat] = [chat for chat in (record.prompt, *record.completions) if isinstance(chat, list) and chat]
    if not chats or chats[0][0]["role"] in ("system", "developer"):
        return record
    return replace(record, prompt=[{"role": "system", "content": system}, *record.prompt])

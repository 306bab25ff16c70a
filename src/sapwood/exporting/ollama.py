"""What Ollama needs of an export: a Modelfile, and for its own import of safetensors, settings in their older places.

Ollama runs no Jinja, and guesses at a template that it does not know. So one in Go's syntax is made from what the
model's own template writes between the turns of some made-up chats.
"""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from sapwood.data.templates import probes
from sapwood.data.templates.system import split_system
from sapwood.data.templates.template import Chat, Template
from sapwood.errors import SapwoodError
from sapwood.models.save import SENTENCEPIECE

logger = logging.getLogger(__name__)

_SYSTEM = {"role": "system", "content": probes.SYSTEM}
# Ollama joins the messages of one role that follow each other, and gathers the system messages in .System.
_GO_TEMPLATE = """\
{{ if .System }}BEFORE_SYSTEM{{ .System }}AFTER_SYSTEM{{ else }}OPENING{{ end }}{{ $last := "" }}
{{- range .Messages }}
{{- if eq .Role "assistant" }}BEFORE_ANSWER{{ .Content }}{{ $last = .Role }}
{{- else if eq .Role "user" }}{{ if $last }}AFTER_ANSWER{{ end }}{{ .Content }}{{ $last = .Role }}
{{- end }}
{{- end }}
{{- if eq $last "user" }}PROMPT{{ end }}"""


def modelfile(source: str, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int], *, adds_bos: bool) -> str:
    """With `adds_bos`, Ollama puts that token before every prompt, so the template must not."""
    template, system = "{{ .Prompt }}", None
    if jinja := tokenizer.chat_template:
        system = split_system(jinja)[0]
        template = _go_template(Template(tokenizer, jinja), tokenizer.bos_token if adds_bos else "")
    lines = [f"FROM {source}", f'TEMPLATE """{template}"""']
    # The template has the system prompt too, in a spelling that any text survives.
    lines += [f'SYSTEM """{system}"""'] if system and _can_quote(system) else []
    lines += [f'PARAMETER stop "{stop}"' for stop in tokenizer.convert_ids_to_tokens(list(stop_ids))]
    lines += ["# Greedy, as `sapwood generate` is. Raise the temperature to sample.", "PARAMETER temperature 0"]
    return "\n".join([*lines, "PARAMETER repeat_penalty 1", ""])


def _go_template(template: Template, bos: str) -> str:
    def gaps(*chat: dict[str, str]) -> list[str]:
        return _gaps(template, chat, bos)

    alone, instructed = gaps(probes.ASKS), gaps(_SYSTEM, probes.ASKS)
    talk = gaps(probes.ASKS, probes.ANSWERS, probes.ASKS_AGAIN)
    if not (alone and talk):
        raise SapwoodError("The chat template does not show a plain chat's turns in order, so Ollama cannot have it.")
    opening, prompt = alone
    # As in training, a template with no system turn has that text open the first question.
    before_system, after_system = instructed[:2] or (opening, "\n\n")
    before_answer, after_answer = talk[1:3]
    chat = [probes.ASKS, probes.ANSWERS, probes.ASKS_AGAIN, {**probes.ANSWERS, "content": probes.RESULT}]
    chat.append({**probes.ASKS, "content": probes.THOUGHT})
    later = [before_answer, after_answer, before_answer, after_answer, prompt]
    if gaps(*chat) != [opening, *later] or (instructed and gaps(_SYSTEM, *chat) != [*instructed[:2], *later]):
        logger.warning("The chat template changes as a chat grows, so in Ollama only a first turn is sure to match it.")
    if probes.PURPOSE in template.attempt([probes.ASKS], [probes.TOOL], prompt=True):
        logger.warning("The Modelfile's template shows no tools. To call tools, use llama-server or `sapwood serve`.")
    texts = {"BEFORE_SYSTEM": before_system, "AFTER_SYSTEM": after_system, "OPENING": opening, "PROMPT": prompt}
    texts |= {"BEFORE_ANSWER": before_answer, "AFTER_ANSWER": after_answer}
    return re.sub("|".join(texts), lambda name: _as_text(texts[name[0]]), _GO_TEMPLATE)


def _gaps(template: Template, chat: Chat, bos: str) -> list[str]:
    """What the template writes before each message's text, and after the last. Empty unless each is there in turn."""
    contents = [message["content"] for message in chat]
    parts = re.split(f"({'|'.join(contents)})", template.attempt(chat, prompt=True).removeprefix(bos))
    return parts[::2] if parts[1::2] == contents else []


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and drops what is not printable."""
    return '"""' not in text and all(each.isprintable() or each in "\n\t" for each in text)


def _as_text(text: str) -> str:
    """With a Go string for each character that could open an action, close the Modelfile's quotes or be dropped."""

    def spelled(index: int, character: str) -> str:
        rest = text[index : index + 3]
        is_safe = _can_quote(character) and rest not in ("{", '"""') and not rest.startswith("{{")
        return character if is_safe else f'{{{{ "\\U{ord(character):08x}" }}}}'

    return "".join(spelled(*each) for each in enumerate(text))


def prepare_for_import(folder: Path, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> None:
    """Ollama 0.24 reads neither `rope_parameters` nor chat_template.jinja, and says nothing of that.

    transformers reads the older spellings too, and finds the same values there.
    """
    paths = folder / "config.json", folder / "tokenizer_config.json"
    config, settings = (json.loads(path.read_bytes()) for path in paths)
    text = config.get("text_config", config)
    text |= _older_rope(text["rope_parameters"])
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    for path, content in zip(paths, (config, settings), strict=True):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    try:
        if (kind := text.get("rope_scaling", {}).get("type")) not in (None, "dynamic", "linear", "llama3"):
            raise SapwoodError(f"Ollama's import drops {kind} rotary scaling. For Ollama, add --format gguf.")
        if getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False) and not (folder / SENTENCEPIECE).exists():
            raise SapwoodError(f"Ollama's import needs the model's {SENTENCEPIECE}. For Ollama, add --format gguf.")
        content = modelfile(".", tokenizer, stop_ids, adds_bos=bool(settings.get("add_bos_token")))
    except SapwoodError as error:  # the export is still of use to everything else
        logger.warning("The export has no Modelfile. %s", error)
    else:
        (folder / "Modelfile").write_text(content, encoding="utf-8", newline="\n")


def _older_rope(rope: dict[str, Any]) -> dict[str, Any]:
    if "full_attention" in rope:
        return _older_rope(rope["full_attention"]) | {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"} | {"type": rope["rope_type"]}
    return {"rope_theta": rope["rope_theta"]} | ({} if rope["rope_type"] == "default" else {"rope_scaling": scaling})

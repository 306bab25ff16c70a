"""What `sapwood train --help` says of the settings. It is drawn from their fields, and imports no torch."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from textwrap import fill

from pydantic.fields import FieldInfo

from sapwood.config.fields import default_of, fields_of, kinds_at, meaning_of
from sapwood.config.methods import METHODS, MethodSettings
from sapwood.config.root import Config
from sapwood.config.sweep import settings_with_sweep
from sapwood.errors import SapwoodError, suggest

_RECORDED = ("format_version", "versions")  # a run writes these, and nobody sets them
_ONLINE = ("rollout", "reward")


def train_help(usage: str, arguments: Sequence[str]) -> str:
    """`arguments` are those beside `--help`: a command's own, or the name of a method, a section or a key."""
    topics = [each for each in arguments if "=" not in each and not each.endswith((".yaml", ".yml"))]
    settings = settings_with_sweep([each for each in arguments if each not in topics])
    method = str((settings.get("method") or {}).get("name") or "")
    if not method and topics and topics[0] in METHODS and topics[0] not in Config.model_fields:
        method = topics.pop(0)
    if method and method not in METHODS:
        raise SapwoodError(f"There is no method '{method}'. {suggest(method, METHODS)}")
    if topics:
        return "\n".join(line for topic in topics for line in _topic(topic, method))
    return "\n".join(_method(method) if method else _overview(usage))


def _overview(usage: str) -> Iterator[str]:
    yield f"{usage}\n\nMethods:\n{_wrap(', '.join(METHODS), 2)}\n"
    yield "Settings, with their defaults:"
    yield "  sapwood train method=dpo --help    all that a method reads"
    yield "  sapwood train adapter --help       what a section's keys mean, or one key's"
    yield _wrap(f"The sections are {', '.join(key for key in Config.model_fields if _fields(key))}.", 2)


def _method(name: str) -> Iterator[str]:
    kind = METHODS[name]
    yield f"The settings of method={name}, with their defaults:\n"
    yield from _described("method", {key: field for key, field in fields_of(kind).items() if key != "name"})
    yield from _rates(kind.model_construct(name=name))
    yield "\nThe other sections, whose keys are written as in train.steps=100:\n"
    for section in Config.model_fields:
        if section != "method" and (fields := _fields(section)):
            if section in _ONLINE and kind.kind != "prompts":
                yield f"  {section}\n{_wrap('Only where completions are generated, as for the eval rows.', 6)}"
                continue
            keys = (f"{key}={default_of(field) or 'REQUIRED'}".replace(" ", "") for key, field in fields.items())
            yield f"  {section}\n{_wrap('  '.join(keys), 6)}"
    yield "\nFor what they mean, name a section or a key: sapwood train adapter --help"


def _rates(method: MethodSettings) -> Iterator[str]:
    """The default rate belongs to the method, and may follow the model's width."""

    def span(adapter: str | None) -> str:
        rates = sorted({f"{method.default_learning_rate(width, adapter):.2g}" for width in (512, 8192)}, key=float)
        return (" to ".join(rates) + ", lower for a wider model" * (len(rates) > 1)).replace("e-0", "e-")

    yield f"  train.learning_rate={span(None)}"
    yield _wrap(f"With adapter=lora it is {span('lora')}.", 6)


def _topic(key: str, method: str) -> Iterator[str]:
    section, _, name = key.rpartition(".")
    if key == "method" and not method:
        raise SapwoodError(
            f"Name the method, as in `sapwood train method=dpo --help`. Choose from: {', '.join(METHODS)}."
        )
    if fields := _fields(key, method):
        return _described(key, fields)
    if name in (siblings := _fields(section, method)):
        return _described(section, {name: siblings[name]})
    known = {key for each in ([method] if method else METHODS) for key in Config.known_keys(each)}
    raise SapwoodError(f"There is no method, section or setting '{key}'. {_nearest(key, sorted(known))}")


def _nearest(word: str, keys: Sequence[str]) -> str:
    if named := [key for key in keys if key.endswith(f".{word}")]:
        return f"Did you mean '{min(named, key=len)}'?"
    advice = suggest(word, [*keys, *METHODS])
    return advice if advice.endswith("?") else "See `sapwood train --help`."


def _fields(key: str, method: str = "") -> dict[str, FieldInfo]:
    kinds = [METHODS[method]] if key == "method" and method else kinds_at(key) if key else [Config]
    # Where methods differ in a key, the first that has it speaks for them.
    found = {name: field for kind in reversed(kinds) for name, field in fields_of(kind).items()}
    return {name: field for name, field in found.items() if name not in _RECORDED}


def _described(section: str, fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    for name, field in fields.items():
        key = f"{section}.{name}".lstrip(".")
        yield f"  {key}={default_of(field) or 'REQUIRED'}\n{_wrap(meaning_of(field).replace('`', ''), 6)}"


def _wrap(text: str, indent: int) -> str:
    width, margin = min(max(shutil.get_terminal_size().columns, 40), 120), " " * indent
    return fill(text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)

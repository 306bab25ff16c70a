"""Which rows to train on, how to read them, and how to mix them."""

import codecs
import os
import string
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sapwood.config.model import Location
from sapwood.config.section import Section
from sapwood.errors import suggest

ROLES = (
    *("messages", "prompt", "question", "input", "completion", "chosen", "rejected", "label"),
    *("completions", "score", "scores", "system", "history", "tools", "text", "images", "reasoning"),
)
"""The parts of a row that `columns` can assign."""

_ROW_COLUMNS = frozenset({*ROLES, "content", "conversations", "instruction", "input_ids"})


@dataclass(frozen=True, eq=False)
class InMemory:
    """Rows handed over in Python. The wrapper keeps pydantic from copying or printing them."""

    rows: Any

    def __repr__(self) -> str:
        return f"<{len(self.rows)} rows given in Python>"


def is_placeholder(value: object) -> bool:
    """Whether saved settings hold `value` in place of something that existed only in Python."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(" given in Python>")


def is_frame(value: object, name: str = "DataFrame") -> bool:
    """Whether `value` is a frame of pandas or polars, neither of which need be installed."""
    return any(k.__name__ == name and k.__module__.startswith(("pandas", "polars")) for k in type(value).__mro__)


def _path_or_rows(value: Any) -> str | InMemory:
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | os.PathLike) and str(value).strip():
        return os.fspath(value)
    if is_frame(value, "LazyFrame"):
        raise ValueError("it is a LazyFrame, which has no rows yet; call .collect() on it")
    if isinstance(value, list | tuple) or is_frame(value) or (hasattr(value, "features") and hasattr(value, "__len__")):
        return InMemory(value)
    raise ValueError("it needs a file, folder, glob or Hub id, or in Python a list of dicts, a DataFrame or a Dataset")


def _function(value: Any) -> str | Callable[..., Any]:
    if callable(value) or (isinstance(value, str) and value):
        return value
    raise ValueError("it needs a function, written as file.py:name or module:name")


def _name_function(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        return function
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is function:
        return f"{module}:{name}"
    return f"<function {name or type(function).__name__} given in Python>"


def _for_each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: (
        {str(name): change(each) for name, each in value.items()}
        if isinstance(value, dict) and value
        else change(value)
    )


PathOrRows = Annotated[
    str | InMemory,
    PlainValidator(_path_or_rows, json_schema_input_type=str),
    PlainSerializer(str, return_type=str, when_used="json"),
]
Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_function, json_schema_input_type=str),
    PlainSerializer(_name_function, return_type=str, when_used="json"),
]
FunctionOrNamed = Annotated[
    str | Callable[..., Any] | dict[str, str | Callable[..., Any]],
    PlainValidator(_for_each(_function), json_schema_input_type=str | dict[str, str]),
    PlainSerializer(_for_each(_name_function), when_used="json"),
]
# YAML reads `config: 2024` as a number.
Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


def _as_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class ImageBudget(Section):
    """How many tokens a row's images may take. Images are shrunk to fit, and never enlarged for it."""

    short_form = "each"

    each: int | None = Field(None, gt=0)
    """The most tokens for one image, not counting its delimiters. By default, what the model's processor gives it."""
    total: int | None = Field(None, gt=0)
    """The most tokens for all the images of a row, which are scaled alike to fit."""
    first: int | None = Field(None, gt=0)
    """Sets a row's first image apart, with this many tokens of its own. `each` and `total` then apply to the others."""

    def over(self, defaults: "ImageBudget") -> "ImageBudget":
        """This budget, with what it leaves open taken from `defaults`."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class Reading(Section):
    """How rows are read. Set under `data`, these apply to every source that does not set its own."""

    config: Name | None = None
    """The configuration of a Hub dataset, or the sheet of a workbook."""
    split: Name | None = None
    """The split of a Hub dataset or folder. By default `train`, and for `eval` `validation` or `test`."""
    revision: Name | None = None
    """The branch, tag or commit of a Hub dataset."""
    encoding: str | None = None
    """The encoding of text files. UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised without it."""
    text_unit: Literal["line", "paragraph", "file"] | None = None
    """What makes one row in a plain text file; by default a line."""
    transform: Function | None = None
    """A function from a row to a new row, or to None to leave it out: `file.py:name` or `module:name`."""
    filter: Function | None = None
    """A function that says whether to keep a row. It runs before `transform`."""
    columns: dict[str, Name | None] | None = None
    """The column that plays each part, as in `{question: title, completion: body}`; null turns a part off."""
    ignore: Annotated[tuple[Name, ...], BeforeValidator(_as_names)] | None = None
    """Columns, and keys of messages or parts, to leave unread with no warning, as in `[notes, messages.mask]`."""
    prompt_template: str | None = None
    """Builds the prompt from a row's columns, as in `"Translate into {language}: {sentence}"`."""
    teacher_prompt: str | None = None
    """What a teacher reads in place of the user's last message, `{prompt}`, as in `"{prompt} Hint: {solution}"`."""
    style: Literal["chat", "plain"] | None = None
    """Whether rows made of strings go through the chat template. By default their format decides."""
    score_threshold: float | None = None
    """A scored completion is good if its score is above this, by default 0. It decides what is taken from such rows."""
    image_root: Location | None = None
    """The folder from which images' relative paths resolve. By default it is the folder of their data file."""

    def for_rows(self) -> "Reading":
        """Those of these settings that apply to a row once it has been read, filtered and transformed."""
        keys = ("columns", "ignore", "prompt_template", "teacher_prompt", "style", "score_threshold")
        return Reading(**{key: getattr(self, key) for key in keys})

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "".encode(encoding)  # unlike a look-up, this refuses codecs such as base64
        except LookupError:
            raise ValueError("it needs a text encoding, such as utf-8, cp1251 or gb18030") from None
        return codecs.lookup(encoding).name

    @field_validator("columns")
    @classmethod
    def _check_roles(cls, columns: dict[str, str | None] | None) -> dict[str, str | None] | None:
        for role in columns or ():
            if role not in ROLES:
                raise ValueError(f"'{role}' is not a part of a row (write part: column). {suggest(role, ROLES)}")
        if columns and columns.get("prompt") and columns.get("question"):
            raise ValueError("prompt (plain text) and question (a chat) are the same part, so give only one")
        return columns

    @field_validator("prompt_template", "teacher_prompt", mode="before")
    @classmethod
    def _check_template(cls, template: Any, info: ValidationInfo) -> Any:
        if isinstance(template, dict):
            raise ValueError(f"""YAML read it as a mapping; quote it, as in 'data.{info.field_name}="Q: {{title}}"'""")
        if not isinstance(template, str):
            return template
        try:
            parts = list(string.Formatter().parse(template))
        except ValueError as error:
            raise ValueError(f"{error}; write a literal brace twice, as {{{{ or }}}}") from None
        fields = [(name, spec, conversion) for _, name, spec, conversion in parts if name is not None]
        if not fields or any(not name or spec or conversion for name, spec, conversion in fields):
            raise ValueError("it needs fields that each name a column, as {question}; write a literal brace twice")
        if info.field_name == "teacher_prompt" and [name for name, _, _ in fields].count("prompt") != 1:
            raise ValueError("it needs {prompt} once, which stands for the user's last message, whatever its column")
        return template


class Source(Reading):
    short_form = "path"

    path: PathOrRows
    """A file, folder, glob or Hub dataset; in Python also a list of dicts, a `DataFrame` or a `datasets.Dataset`."""
    times: float | None = Field(None, gt=0, le=10_000)
    """How often the source goes into the mix: 0.25 is a seeded quarter of it, and 3 is three passes."""
    rows: int | None = Field(None, gt=0, le=1_000_000_000)
    """How many of its examples go into the mix: a seeded sample, with repeats if it has fewer."""

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.times is not None and self.rows is not None:
            raise ValueError("a source takes times or rows, not both")
        return self


def _is_row(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    return not _ROW_COLUMNS.isdisjoint(item) or not ("path" in item or "times" in item)


def _as_sources(value: Any) -> Any:
    if isinstance(value, dict) and value and all(hasattr(split, "features") for split in value.values()):
        raise ValueError(f"it holds the splits {', '.join(value)}; pass one, as dataset['{next(iter(value))}']")
    if isinstance(value, list | tuple) and not any(map(_is_row, value)):
        return value
    return [value]


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_sources)]


class DataSettings(Reading):
    short_form = "train"

    # `ignore` may be set on a resume: where it changes a row, the check of the data's fingerprint refuses it.
    SPEED_KEYS: ClassVar[frozenset[str]] = frozenset({"workers", "cache", "save_mix", "ignore"})

    train: Sources
    """The training rows: a source, or a list of sources to mix. A source is a path or `{path: ..., ...}`."""
    eval: Sources | None = None
    """Eval rows, written as `train` is."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """The seeded share of the training rows to hold out, in place of `eval`."""
    limit: int | None = Field(None, gt=0)
    """Reads only this many training rows, from the start."""
    shuffle: bool = True
    """Whether each epoch takes the examples in a new, seeded order."""
    max_length: int | None = Field(None, gt=1)
    """The most tokens in one sequence. By default 4,096, or the model's context length if that is less."""
    truncation: Literal["truncate", "drop"] = "truncate"
    """What happens to a longer row: `truncate` cuts the end of its completion, and `drop` leaves it out."""
    template: Location | None = None
    """A chat template in place of the model's own: a built-in's name, a `.jinja` file or another model."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    system: str | None = None
    """A system prompt for each chat that has none. The trained model keeps it, and `""` takes a kept one away."""
    allow_control_tokens: bool = False
    """Whether text that spells a control token, such as `<|im_end|>`, becomes that token."""
    image_tokens: ImageBudget = ImageBudget()
    """How many tokens a row's images may take: a number for each image, or `{each: ..., total: ...}`."""
    allow_image_urls: bool = False
    """Whether an image that a row gives as an HTTP or HTTPS address is downloaded. Otherwise it is an error."""
    skip_malformed: bool = False
    """Whether a malformed row is dropped and counted. Otherwise it stops the run."""
    workers: int = Field(1, gt=0, le=256)
    """How many processes render rows."""
    cache: bool = True
    """Whether rendered rows are kept for later runs, and taken from earlier ones."""
    save_mix: Location | None = None
    """A `.jsonl` file to write the mixed rows to. Eval rows go beside it, in `NAME.eval.jsonl`."""

    @model_validator(mode="before")
    @classmethod
    def _system_makes_chats(cls, values: Any) -> Any:
        """As a `system` column does."""
        if not (isinstance(values, dict) and values.get("system")):
            return values
        if values.get("style") == "plain":
            raise ValueError("system goes only into chats, and style=plain makes none. Remove one of them")
        return values | {"style": values.get("style") or "chat"}

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if not self.train:
            raise ValueError("train is an empty list; give it a source or some rows")
        if self.eval and self.eval_fraction is not None:
            raise ValueError("eval and eval_fraction both give the eval rows, so set only one")
        if self.save_mix is not None and not self.save_mix.endswith(".jsonl"):
            raise ValueError("save_mix is written as JSON Lines, so its name must end in .jsonl")
        return self

    def resolve(self, source: Source) -> Source:
        """`source`, with the reading settings that it leaves open taken from here."""
        inherited = {key: getattr(self, key) for key in Reading.model_fields if getattr(source, key) is None}
        return source.model_copy(update=inherited)

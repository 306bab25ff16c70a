"""What scores a sampled completion."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from sapwood.config.model import ModelSettings
from sapwood.config.section import Section
from sapwood.errors import suggest

UNSAVED = "<callable "
"""How a saved name begins when it stands for a callable that cannot be imported."""

ANSWER_COLUMNS = (
    *("answer", "solution", "ground_truth"),
    *("reward_model.ground_truth", "reference_answer", "expected_answer"),
)
"""Where a row's right answer is looked for, in order."""

JUDGE_KEY = "SAPWOOD_JUDGE_KEY"
"""The environment variable with the key of a judge's endpoint."""

Tag = Annotated[str, Field(min_length=1)]


class ReferenceOptions(Section):
    column: str | None = Field(None, min_length=1)
    """The column of right answers, which may be dotted. By default `answer`, `solution` or another usual name."""
    reasoning_tags: tuple[Tag, Tag] | None = None
    """The tags that open and close reasoning, where they are neither the template's nor common ones."""


class ExactMatchOptions(ReferenceOptions):
    ignore_case: bool = False
    """Whether upper and lower case count as the same."""


class RegexOptions(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads `pattern=42` as a number

    pattern: str = Field(min_length=1)
    """A Python regular expression, searched for anywhere in the completion."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from error
        return pattern


class LengthOptions(Section):
    allowance: int = Field(0, ge=0)
    """How many tokens a completion may have before each further one costs 1."""


class JudgeSettings(Section):
    short_form = "model"

    model: ModelSettings
    """A Hub id, a folder or a run, with any keys of `model`. With `url`, the name that the endpoint has for it."""
    url: str | None = None
    """The base URL of an OpenAI-compatible endpoint. Any key is read from `SAPWOOD_JUDGE_KEY`."""
    rubric: str = Field("The answer is correct, does what the prompt asks, and is clear.", min_length=1)
    """What makes an answer good: text, or a `.txt` or `.md` file."""
    column: str | None = Field(None, min_length=1)
    """A column of right answers to show the judge."""
    concurrency: int = Field(8, gt=0, le=1024)
    """The most requests that each process has at the endpoint at once."""
    max_new_tokens: int = Field(1024, gt=0)
    """The most tokens that the endpoint may write for a verdict, with its reasoning."""
    temperature: float | None = Field(0.0, ge=0)
    """Of the endpoint. Null leaves it to the server, as some reasoning models demand."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "")
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("it needs an HTTP address, such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError(f"it is saved with the run, so it takes no password or query. Put a key in {JUDGE_KEY}")
        return url

    @field_validator("rubric", mode="before")
    @classmethod
    def _read_rubric(cls, rubric: Any) -> Any:
        """A run records the text, so that a resume notices a change to the file."""
        if isinstance(rubric, dict):
            raise ValueError("YAML read it as a mapping. Quote it, or put it in a .txt file")
        is_file = os.path.isfile(os.path.expanduser(str(rubric)))  # noqa: PTH111, PTH113 - Path's raise on a long text
        if not (is_file or isinstance(rubric, os.PathLike) or re.fullmatch(r"\S+(\.[a-z]+|/\S+)", str(rubric))):
            return rubric
        try:
            return Path(rubric).expanduser().read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{rubric} cannot be read as UTF-8 text. Check the file") from error

    @model_validator(mode="after")
    def _local_or_not(self) -> Self:
        if self.url:
            self.model.refuse_changed(
                *ModelSettings.model_fields.keys() - {"name"}, because="the server runs the judge"
            )
        else:
            self.refuse_changed("concurrency", "max_new_tokens", "temperature", because="the judge has no url")
        return self


class JudgeRewardOptions(JudgeSettings):
    compare: bool = False
    """For `llm_judge`, scores a completion by its share of wins against the others for its prompt."""


BUILT_IN_OPTIONS: dict[str, type[Section]] = {
    "exact_match": ExactMatchOptions,
    "number": ReferenceOptions,
    "regex": RegexOptions,
    "length": LengthOptions,
    "math_verify": ReferenceOptions,
    "llm_judge": JudgeRewardOptions,
}


class RewardSettings(Section):
    short_form = "name"

    name: str | Callable[..., Any]
    """A built-in's name, `file.py:name`, `module:name`, a callable, or a reward model's id, folder or run."""
    weight: float = 1.0
    """The factor on this reward in the sum; with 0 it is only logged."""
    options: dict[str, Any] = Field(default_factory=dict, validate_default=True)
    """A built-in reward's options."""
    timeout: float | None = Field(600.0, gt=0)
    """The seconds that one call, for a whole batch, may take before the run stops; null waits for ever."""

    @field_validator("name", mode="before")
    @classmethod
    def _text_or_callable(cls, name: Any) -> Any:
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        if callable(name) or (isinstance(name, str) and name.strip()):
            return name
        raise ValueError("it needs a built-in's name, file.py:name, module:name, a callable or a reward model")

    @field_validator("options")
    @classmethod
    def _known_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        name = info.data.get("name")
        declared = BUILT_IN_OPTIONS.get(name) if isinstance(name, str) else None
        if declared is None:
            if options and name is not None:
                label = name if isinstance(name, str) else callable_name(name)
                raise ValueError(
                    f"only built-in rewards take options, and '{label}' is not one. " + suggest(label, BUILT_IN_OPTIONS)
                )
            return options
        for key in options:
            if key not in declared.model_fields:
                raise ValueError(f"{name} has no option '{key}'. {suggest(key, declared.model_fields)}")
        return declared.model_validate(options).model_dump(mode="json")

    @field_serializer("name", when_used="json")
    def _name_as_text(self, name: str | Callable[..., Any]) -> str:
        if isinstance(name, str):
            return name
        return _import_path(name) or f"{UNSAVED}{callable_name(name)}>"


def _as_list(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


RewardList = Annotated[tuple[RewardSettings, ...], BeforeValidator(_as_list)]


def callable_name(function: Any) -> str:
    """A short name for a function, a partial or a callable object."""
    if not hasattr(function, "__name__") and hasattr(function, "func"):
        return callable_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>_") or "function"


def _import_path(function: Any) -> str | None:
    """What another process would load to get `function`, if anything."""
    source, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    found = module = sys.modules.get(source)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not function or source == "__main__":
        return None
    if getattr(module, "__spec__", None) is None:  # run from a file, not imported
        source = getattr(module, "__file__", "")
    return f"{source}:{name}" if source else None

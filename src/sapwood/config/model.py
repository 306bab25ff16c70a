"""Which model to load, and how."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from sapwood.config.section import Section


def _as_text(value: Any) -> Any:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str):
        try:
            Path(text).expanduser()
        except RuntimeError:
            raise ValueError(f"{text} names the home of an unknown user. Check the path") from None
    return text


Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]


class ModelSettings(Section):
    short_form = "name"

    name: Location
    """A Hub id, a model's folder or a finished run's folder."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` computes in bfloat16 over float32 master weights; `auto` picks it where the hardware has it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to run; `auto` takes a CUDA device when there is one."""
    dropout: bool = False
    """Whether the dropout in the model's own config applies during training."""

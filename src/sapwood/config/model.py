"""Which model to load, and how."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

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


class Quantization(Section):
    short_form = "type"

    type: Literal["nf4", "fp4", "int8", "torchao_int8", "torchao_int4", "torchao_fp8"]
    """How linear layers are stored: bitsandbytes' 4-bit or 8-bit types, or torchao's weight-only ones."""
    double: bool = False
    """For 4 bits, whether the blocks' scales are quantised too."""
    compute: Literal["fp32", "bf16"] | None = None
    """For 4 bits, the type that weights are multiplied in. By default it is `model.precision`."""

    @model_validator(mode="after")
    def _four_bit_options(self) -> Self:
        if self.type not in ("nf4", "fp4"):
            self.refuse_changed("double", "compute", because="it is for nf4 and fp4")
        return self


class ModelSettings(Section):
    short_form = "name"

    name: Location
    """A model or an adapter: a Hub id, a folder or a finished run."""
    revision: Annotated[str, BeforeValidator(str)] | None = None
    """The branch, tag or commit of a model on the Hub."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`bf16` keeps float32 master weights. `auto` picks it where the hardware has it, but not to `serve` on a CPU."""
    device: Literal["auto", "cpu", "cuda", "spread"] = "auto"
    """Where to run. `auto` takes a GPU when there is one; `spread` shares the layers among all, for inference."""
    dropout: bool = False
    """Whether the dropout in the model's own config applies during training."""
    train_vision: bool = False
    """Whether the vision encoder and its connector are trained too. Frozen, they run once for each image."""
    text_only: bool = False
    """Loads, and saves, a vision-language model without its towers, in the families that transformers can."""
    quantization: Quantization | None = None
    """Quantises the weights as they load. Training then needs an adapter."""
    attention: Location | None = None
    """One of transformers' back ends, such as `eager` or `flash_attention_2`. Naming one takes the plain path."""
    config: Location | None = None
    """A model or a config.json whose config replaces the model's own."""
    config_overrides: dict[str, Any] = Field(default_factory=dict)
    """Values for the model's config. A nested one, such as `rope_parameters`, merges with the model's own."""
    tokenizer: Location | None = None
    """A model whose tokenizer replaces the model's own."""
    special_tokens: tuple[Location, ...] = ()
    """Tokens to add to the vocabulary. Text that spells one becomes that token, and its embedding is trained."""
    trust_remote_code: bool = False
    """Whether code that comes with the model may run."""

    def for_other(self, name: str) -> "ModelSettings":
        """The settings of a second model that reads this one's tokens: a reference or a critic."""
        shared = {"precision", "device", "quantization", "attention", "tokenizer", "special_tokens"}
        return ModelSettings(name=name, **self.model_dump(include=shared))

"""The settings of `sapwood plan`, which are a run's and the size of a card."""

from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any

from pydantic import ByteSize, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from sapwood.config.load import split_arguments
from sapwood.config.overrides import merge
from sapwood.config.root import Config
from sapwood.config.section import Section


class PlanSettings(Section):
    memory: Annotated[ByteSize, Field(ge=10**6)] | None = None
    """The memory of a GPU to plan for, such as `24GB`, in place of this machine's device."""

    @field_validator("memory", mode="wrap")
    @classmethod
    def _with_its_unit(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"it needs a size with its unit, such as 24GB or 80GiB, not {value!r}") from None


class PlanConfig(Config):
    plan: PlanSettings = PlanSettings()


def plan_config(arguments: Sequence[str]) -> PlanConfig:
    file, overrides = split_arguments(arguments)
    return PlanConfig(**reduce(merge, overrides, file))

"""What is measured on eval rows, besides a method's own figures."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, NonNegativeInt, model_validator

from sapwood.config.data import Name
from sapwood.config.model import Location
from sapwood.config.rewards import JudgeSettings
from sapwood.config.section import Section

Metric = Literal["exact_match", "f1", "rouge", "classes", "json", "tool_calls"]


def _several(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value or ()


class EvalSettings(Section):
    metrics: Annotated[tuple[Metric, ...], BeforeValidator(_several)] = ()
    """How generated completions are measured, as a name or a list."""
    column: Name | None = None
    """The column of references. By default `answer`, `solution`, `ground_truth` or the row's final completion."""
    json_schema: Location | dict[str, Any] | None = None
    """For the metric `json`, a JSON Schema or its file."""
    baseline: Location | None = None
    """For `sapwood eval`, a second model to measure on the same rows."""
    judge: JudgeSettings | None = None
    """For `sapwood eval`, a judge that compares the model's completions with the baseline's."""
    success: float = 1.0
    """For `sapwood eval` with episodes or `n`, the least reward that counts as a success."""
    tasks: Annotated[tuple[Location, ...], BeforeValidator(_several)] = ()
    """For `sapwood eval`, in place of `data`: lm-eval's tasks, by name or as YAML files."""
    fewshot: NonNegativeInt | None = None
    """The worked examples before each question of `tasks`. By default it is each task's own number."""

    @model_validator(mode="after")
    def _all_is_read(self) -> Self:
        if not self.metrics:
            self.refuse_changed("column", because="eval.metrics is not set")
        if "json" not in self.metrics:
            self.refuse_changed("json_schema", because="eval.metrics does not name json")
        if not self.tasks:
            self.refuse_changed("fewshot", because="eval.tasks is not set")
        return self

    def check_for_training(self, method: str, *, has_eval: bool) -> None:
        if self.baseline:
            raise ValueError("eval.baseline is for sapwood eval. Remove it: a run's baseline is its step 0")
        if self.judge:
            raise ValueError("eval.judge is for sapwood eval. Remove it: a run takes a judge as reward=llm_judge")
        self.refuse_changed("success", "tasks", because="only sapwood eval reads it")
        if self.metrics and method == "reward":
            raise ValueError("A reward model writes no completions for eval.metrics to measure. Remove it")
        if self.metrics and not has_eval:
            raise ValueError("eval.metrics needs eval rows. Set data.eval or data.eval_fraction")

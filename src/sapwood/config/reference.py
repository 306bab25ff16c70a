"""Writes the settings reference from the fields' own descriptions: `python -m sapwood.config.reference`."""

from collections.abc import Iterator

from pydantic.fields import FieldInfo

from sapwood.config.adapter import AdapterSettings, MergeSettings
from sapwood.config.data import DataSettings, ImageBudget, Reading, Source
from sapwood.config.evaluation import EvalSettings
from sapwood.config.fields import default_of, meaning_of
from sapwood.config.inference import GenerateConfig
from sapwood.config.log import LogSettings
from sapwood.config.methods import METHODS, PolicyGradientSettings
from sapwood.config.model import ModelSettings, Quantization
from sapwood.config.parallel import ParallelSettings
from sapwood.config.plan import PlanSettings
from sapwood.config.push import PushSettings
from sapwood.config.rewards import JudgeRewardOptions, RewardSettings
from sapwood.config.rollout import RolloutSettings
from sapwood.config.root import Config
from sapwood.config.serve import ServeSettings
from sapwood.config.train import TrainSettings

INTRODUCTION = """# Settings

<!-- Generated: python -m sapwood.config.reference > docs/settings.md -->

A command takes an optional YAML file and then `key=value` overrides, whose values are read as YAML.
`method`, `model`, `model.quantization`, `adapter`, `data` and `reward` have short forms, which combine with overrides:
`method=dpo method.beta=0.05`. An unknown key, or one that the method would ignore, is an error.
"""

SECTIONS = {
    "Top level": {key: field for key, field in Config.model_fields.items() if field.description},
    "`model`": ModelSettings.model_fields,
    "`model.quantization`": Quantization.model_fields,
    "`adapter`": AdapterSettings.model_fields,
    "`adapter.merge`": MergeSettings.model_fields,
    "`data`": dict(sorted(DataSettings.model_fields.items(), key=lambda item: item[0] in Reading.model_fields)),
    "`data.image_tokens`": ImageBudget.model_fields,
    "A source in `data.train` or `data.eval`": {
        key: field for key, field in Source.model_fields.items() if key not in Reading.model_fields
    },
    "`train`": TrainSettings.model_fields,
    "`rollout`": RolloutSettings.model_fields,
    "`reward`": RewardSettings.model_fields,
    "`eval`": EvalSettings.model_fields,
    "A judge: `eval.judge`, or the `options` of `llm_judge`": JudgeRewardOptions.model_fields,
    "`parallel`": ParallelSettings.model_fields,
    "`log`": LogSettings.model_fields,
    "`serve`, for `sapwood serve`": ServeSettings.model_fields,
    "`push`": PushSettings.model_fields,
    "`plan`, for `sapwood plan`": PlanSettings.model_fields,
    "Top level, for `sapwood generate`": {
        key: field
        for key, field in GenerateConfig.model_fields.items()
        if key not in Config.model_fields.keys() - {"output"}
    },
}


def markdown() -> str:
    return "\n".join([INTRODUCTION, *_method_table(), *(line for title in SECTIONS for line in _table(title))])


def _table(title: str) -> Iterator[str]:
    yield f"## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    yield from (f"| {_cells(key, field)} |" for key, field in SECTIONS[title].items())
    yield ""


def _method_table() -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for name, settings in METHODS.items():
        for key, field in settings.model_fields.items():
            users.setdefault(_cells(key, field), []).append(name)
    rl = [name for name, settings in METHODS.items() if issubclass(settings, PolicyGradientSettings)]
    yield f"## `method`\n\nRL stands for {', '.join(rl)}.\n\n| Key | Default | Meaning | Methods |\n|---|---|---|---|"
    for cells, names in users.items():
        listed, others = ", ".join(names), [name for name in rl if name not in names]
        if len(others) <= 3:
            most = f"RL but {', '.join(others)}" if others else "RL"
            listed = ", ".join([*(name for name in names if name not in rl), most])
        yield f"| {cells} | {'all' if len(names) == len(METHODS) else listed} |"
    yield ""


def _cells(key: str, field: FieldInfo) -> str:
    default = default_of(field)
    return f"`{field.alias or key}` | {'required' if default is None else f'`{default}`'} | {meaning_of(field)}"


if __name__ == "__main__":
    print(markdown(), end="")

"""All of a run's settings."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationError, ValidationInfo, field_validator, model_validator

from sapwood.config.adapter import AdapterSettings, MergeSettings
from sapwood.config.data import DataSettings, ImageBudget, Source
from sapwood.config.distill import Distillation, TeacherSettings, check_teaching
from sapwood.config.evaluation import EvalSettings
from sapwood.config.explain import explain
from sapwood.config.latent import LatentSettings
from sapwood.config.log import LogSettings
from sapwood.config.methods import METHODS, GroupSettings, MethodSettings, PairwiseOPMDSettings
from sapwood.config.model import Location, ModelSettings, Quantization
from sapwood.config.off_policy import OffPolicySettings
from sapwood.config.overrides import undotted
from sapwood.config.parallel import ParallelSettings
from sapwood.config.push import PushSettings
from sapwood.config.rewards import JudgeSettings, RewardList, RewardSettings
from sapwood.config.rollout import RolloutSettings
from sapwood.config.section import Section
from sapwood.config.train import TrainSettings
from sapwood.errors import SapwoodError, suggest
from sapwood.trees.visibility import MARKUP

FORMAT_VERSION = 1


class Config(Section):
    """Takes each section as a dict or in its short form, and dotted keys: `Config(method="dpo", model=..., ...)`."""

    method: SerializeAsAny[MethodSettings] | None = None
    model: ModelSettings
    adapter: AdapterSettings | None = None
    data: DataSettings
    train: TrainSettings = TrainSettings()
    rollout: RolloutSettings = Field(RolloutSettings(), validate_default=True)
    reward: RewardList = ()
    """What scores a sampled completion: one reward, or a list of them to sum with their weights."""
    eval: EvalSettings = EvalSettings()
    parallel: ParallelSettings = ParallelSettings()
    log: LogSettings = LogSettings()
    push: PushSettings | None = None
    output: Location | None = None
    """The run's folder. By default it is under `runs/`, named after the method, the model and the data."""
    format_version: int = FORMAT_VERSION
    """The version of the settings' and the run folder's format. A run records it."""
    versions: dict[str, str] = Field(default_factory=dict)
    """The library versions that a run started with. A run records them."""

    def __init__(self, /, **settings: Any) -> None:
        settings = undotted(settings)
        version = settings.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise SapwoodError(
                f"format_version is {version!r}, and this Sapwood reads version {FORMAT_VERSION}. Upgrade Sapwood."
            )
        try:
            super().__init__(**settings)
        except ValidationError as error:
            method = settings.get("method")
            name = method.get("name") if isinstance(method, dict) else method
            raise SapwoodError(explain(error, list(self.known_keys(str(name))), str(name))) from None

    @property
    def kind(self) -> Literal["supervised", "latent", "pairs", "labelled", "prompts", "scored"] | None:
        """What the method trains on."""
        if getattr(self.method, "offline", False):
            return "scored"
        if isinstance(self.method, PairwiseOPMDSettings) and not (self.reward or self.rollout.has_episodes):
            return "scored"
        if isinstance(self.method, Distillation) and self.method.on_policy < 1:
            return "supervised"
        return self.method.kind if self.method else None

    @property
    def samples(self) -> bool:
        """Whether any of the completions that it trains on are sampled."""
        return self.kind == "prompts" or (isinstance(self.method, Distillation) and self.method.on_policy > 0)

    @property
    def teacher(self) -> ModelSettings | None:
        """The teacher that stays in memory beside the policy. It is `model` itself for `method.teacher=self`."""
        return self.method.teacher_model(self.model) if isinstance(self.method, TeacherSettings) else None

    @property
    def latent(self) -> LatentSettings | None:
        """The method's settings, if it trains on rows with latent markup."""
        return self.method if isinstance(self.method, LatentSettings) else None

    @property
    def rewarding(self) -> list[object]:
        """Whatever the settings name that may give a reward."""
        environment = self.rollout.environment
        environments = environment.values() if isinstance(environment, dict) else [environment]
        return [*(reward.name for reward in self.reward), *environments, self.rollout.agent]

    @property
    def judges_completions(self) -> bool:
        """Whether completions for the eval rows are generated and measured."""
        return bool(self.reward or self.eval.metrics)

    def default_learning_rate(self, width: int, adapter: str | None) -> float:
        """With no method, as in a client, it is that of supervised tuning."""
        return (self.method or METHODS["sft"](name="sft")).default_learning_rate(width, adapter)

    def record(self) -> dict[str, Any]:
        """Every setting that the method reads, as config.yaml holds it."""
        unread = None if self.samples else {"rollout", "reward"}
        settings = self.model_dump(mode="json", exclude=unread, by_alias=True)
        if not self.samples and self.judges_completions:
            settings |= self.model_dump(mode="json", include={"rollout": set(self.rollout.GREEDY_KEYS), "reward": True})
        for key in ("train", "eval"):
            if sources := settings["data"][key]:
                settings["data"][key] = [{k: v for k, v in each.items() if v is not None} for each in sources]
        return settings

    @classmethod
    def known_keys(cls, method: str) -> Iterator[str]:
        """Every dotted key that goes with `method`."""
        sections = {name: field.annotation for name, field in cls.model_fields.items()}
        yield from sections
        sections |= {
            "data.train": Source,
            "data.eval": Source,
            "data.image_tokens": ImageBudget,
            "reward": RewardSettings,
            "eval.judge": JudgeSettings,
            "push": PushSettings,
        }
        sections |= {"adapter": AdapterSettings, "adapter.merge": MergeSettings, "model.quantization": Quantization}
        for name, section in (sections | {"method": METHODS.get(method, MethodSettings)}).items():
            yield from (f"{name}.{field.alias or key}" for key, field in getattr(section, "model_fields", {}).items())

    @field_validator("method", mode="before")
    @classmethod
    def _pick_method(cls, value: Any) -> Any:
        if value is None or isinstance(value, MethodSettings):
            return value
        name = value.get("name") if isinstance(value, dict) else value
        if name is None:
            raise ValueError("it has no name. Add one, such as method=dpo")
        if str(name) not in METHODS:
            raise ValueError(f"there is no method '{name}'. {suggest(str(name), METHODS)}")
        return METHODS[name].model_validate(value)

    @field_validator("model")
    @classmethod
    def _add_markup(cls, model: ModelSettings, info: ValidationInfo) -> ModelSettings:
        if not isinstance(info.data.get("method"), LatentSettings):
            return model
        return model.model_copy(update={"special_tokens": tuple(dict.fromkeys((*MARKUP, *model.special_tokens)))})

    @field_validator("rollout")
    @classmethod
    def _one_sample_for_a_teacher(cls, rollout: RolloutSettings, info: ValidationInfo) -> RolloutSettings:
        method = info.data.get("method")
        is_taught = isinstance(method, Distillation) and method.teacher and method.on_policy
        is_open = is_taught and "group_size" not in rollout.model_fields_set
        return rollout.model_copy(update={"group_size": 1}) if is_open else rollout

    @model_validator(mode="after")
    def _agree(self) -> Self:
        method, rollout = self.method, self.rollout
        if rollout.has_episodes and self.data.allow_control_tokens:
            raise ValueError("with data.allow_control_tokens, a tool's output could forge a turn. Remove it")
        if rollout.has_episodes and self.data.style == "plain":
            raise ValueError("an episode is a chat. Remove data.style=plain")
        if method is None:
            return self
        if isinstance(method, OffPolicySettings):
            method.check_sources(rollout, is_logged=self.kind == "scored")
        has_eval = bool(self.data.eval or self.data.eval_fraction)
        self.eval.check_for_training(method.name, has_eval=has_eval)
        if method.name == "kto" and self.train.batch_size == 1:
            raise ValueError("kto estimates its KL from the other rows of a step. Set train.batch_size to 2 or more")
        if self.latent and self.latent.stage == 3 and self.data.image_tokens.first:
            raise ValueError(
                "stage 3 scales all of a row's images alike, and would ignore data.image_tokens.first. "
                "Remove it, or set it for the teacher as method.teacher_image_tokens.first"
            )
        check_teaching(method, self.data, rollout, samples_all=self.kind == "prompts")
        if self.samples:
            self._check_sampling(method, has_eval=has_eval)
        else:
            self._check_without_sampling(method, has_eval=has_eval)
        return self

    def _check_sampling(self, method: MethodSettings, *, has_eval: bool) -> None:
        rollout, name = self.rollout, method.name
        if self.reward and self.kind != "prompts" and not has_eval:
            raise ValueError(f"The method {name} would ignore reward, with no eval rows to answer. Remove it")
        if isinstance(method, GroupSettings) and rollout.group_size == 1:
            raise ValueError(f"{name} compares completions with each other. Set rollout.group_size to 2 or more")
        if rollout.temperature == 0:
            raise ValueError(f"{name} learns from completions that vary. Set rollout.temperature above 0")
        if rollout.has_episodes and name == "vlpo":
            raise ValueError("vlpo trains no episodes, since a later turn could not see the latents. Use grpo")
        if rollout.latent_shift and name != "vlpo":
            raise ValueError(f"{name} would not train the choice to think. Remove rollout.latent_shift")
        rollout.refuse_changed("repetition_penalty", because=f"{name} samples from the model as it is")

    def _check_without_sampling(self, method: MethodSettings, *, has_eval: bool) -> None:
        rollout = self.rollout
        because = "it trains on logged completions" if self.kind == "scored" else "it samples nothing"
        ignored = ["reward"] if self.reward else [f"rollout.{key}" for key in sorted(rollout.model_fields_set)]
        if self.judges_completions and method.name != "reward":
            because = "its eval completions are greedy" if has_eval else "there are no eval rows to answer"
            if has_eval:
                ignored = [f"rollout.{key}" for key in sorted(rollout.model_fields_set - rollout.GREEDY_KEYS)]
        if ignored:
            raise ValueError(f"The method {method.name} would ignore {ignored[0]}, because {because}. Remove it")
        if self.kind == "scored":
            method.refuse_changed("resample", "mask_truncated", because="logged completions are not sampled")

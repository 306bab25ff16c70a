"""The settings of learning from a teacher: for `distill`, and for a teacher's term in an RL loss."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from sapwood.config.data import DataSettings, Name
from sapwood.config.model import Location, ModelSettings, Quantization
from sapwood.config.rollout import RolloutSettings
from sapwood.config.section import Section
from sapwood.config.servers import as_roots

SELF = "self"
LOADING_KEYS = ("teacher_revision", "teacher_precision", "teacher_quantization")


class TeacherSettings(Section):
    teacher: Location | None = None
    """Adds the divergence from this teacher to the loss. It is named as for `distill`."""
    teacher_revision: Name | None = None
    """The branch, tag or commit of a teacher on the Hub."""
    teacher_precision: Literal["fp32", "bf16"] | None = None
    """The teacher's precision. By default it is `model.precision`."""
    teacher_quantization: Quantization | None = None
    """Quantises the teacher as it loads. It has the keys of `model.quantization`, which is the student's alone."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "reverse_kl"
    """`forward_kl` is KL(teacher ‖ student), `reverse_kl` the other way, and `jsd` is generalised Jensen-Shannon."""
    jsd_beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The teacher's share in `jsd`'s mixture. Near 0 it acts as `forward_kl` does, and near 1 as `reverse_kl`."""

    @property
    def has_served_teacher(self) -> bool:
        return "://" in (self.teacher or "")

    def teacher_model(self, student: ModelSettings) -> ModelSettings | None:
        """The teacher that is held in memory. For `self` it is `student`, the same object."""
        if self.teacher is None or self.has_served_teacher:
            return None
        if self.teacher == SELF:
            return student
        return ModelSettings(
            name=self.teacher,
            revision=self.teacher_revision,
            precision=self.teacher_precision or student.precision,
            quantization=self.teacher_quantization,
            device=student.device,
            attention=student.attention,
        )

    @field_validator("teacher")
    @classmethod
    def _check_address(cls, teacher: str | None) -> str | None:
        return as_roots((teacher,))[0] if teacher and "://" in teacher else teacher

    @model_validator(mode="after")
    def _teacher_settings_take_effect(self) -> Self:
        if self.teacher is None:
            self.refuse_changed(*LOADING_KEYS, "divergence", because="teacher is not set")
        if self.teacher == SELF:
            self.refuse_changed(*LOADING_KEYS, because="the teacher is the starting model, as `model` loads it")
        if self.has_served_teacher:
            self.refuse_changed(*LOADING_KEYS, because="the server loads the teacher")
            self.refuse_changed("divergence", because="a server scores only the sampled tokens, which gives reverse_kl")
        if self.divergence != "jsd":
            self.refuse_changed("jsd_beta", because="divergence is not jsd")
        return self


class TeacherTerm(TeacherSettings):
    teacher_weight: PositiveFloat = 1.0
    """The weight in the loss of the divergence from `teacher`."""

    @model_validator(mode="after")
    def _weight_takes_effect(self) -> Self:
        if self.teacher is None:
            self.refuse_changed("teacher_weight", because="teacher is not set")
        return self


class Distillation(TeacherSettings):
    teacher: Location | None
    """A model or run with the same tokenizer, a server's address, or `self` for the starting model."""
    on_policy: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of examples that the student samples. The others train on the rows' own completions."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the divergence. Sampling has `rollout.temperature`."""

    @model_validator(mode="before")
    @classmethod
    def _teacher_is_asked_for_later(cls, settings: Any) -> Any:
        """By `check_teaching`, since `sapwood eval` reads rows as this method does and needs no teacher."""
        return {"teacher": None, **settings} if isinstance(settings, dict) else settings

    @model_validator(mode="after")
    def _server_is_enough(self) -> Self:
        if self.has_served_teacher:
            self.refuse_changed("temperature", because="a server scores at temperature 1")
        return self


def check_teaching(method: Section, data: DataSettings, rollout: RolloutSettings, *, samples_all: bool) -> None:
    """Holds the teacher to a run's other settings."""
    if isinstance(method, Distillation) and not samples_all and (rollout.has_episodes or rollout.max_staleness):
        raise ValueError("episodes and rollout.max_staleness need every example to be sampled. Set method.on_policy=1")
    if isinstance(method, Distillation) and rollout.server:
        rollout.refuse_changed("cache_tokens", because="rollout.server samples")
    is_privileged = any(each.teacher_prompt for each in (data, *data.train, *(data.eval or ())))
    if not isinstance(method, TeacherSettings) or method.teacher is None:
        if isinstance(method, Distillation):
            raise ValueError("distill needs a teacher. Name a model with the same tokenizer, as method.teacher")
        if is_privileged:
            raise ValueError("data.teacher_prompt is for the teacher of distill or of an RL method. Remove it")
        return
    if method.teacher == SELF and not is_privileged:
        raise ValueError(
            "method.teacher=self knows no more than the student. Tell it more with data.teacher_prompt, as in "
            '"{prompt} The answer is {answer}."'
        )
    if is_privileged and rollout.has_episodes:
        raise ValueError("data.teacher_prompt cannot reach the prompts that an episode makes as it runs. Remove it")
    if method.has_served_teacher:
        if not samples_all or getattr(method, "replay", None):
            raise ValueError(
                "A teacher's server scores only the sampled tokens, so the student must sample every completion. "
                "To train on the rows' own, name the model itself as method.teacher"
            )
        because = "it would bias the estimate that a teacher's server gives"
        for key in ("temperature", "top_k", "top_p", "max_staleness"):
            if getattr(rollout, key) != RolloutSettings.model_fields[key].default:
                raise ValueError(f"rollout.{key} cannot be set, because {because}. Remove it")

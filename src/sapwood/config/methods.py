"""Each method's settings. A method has only the keys that it reads."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sapwood.config.model import Location
from sapwood.config.section import Section

Smoothing = Annotated[float, Field(ge=0, lt=0.5)]


class MethodSettings(Section):
    short_form = "name"

    kind: ClassVar[Literal["supervised", "pairs", "labelled", "prompts"]] = "pairs"
    learning_rate: ClassVar[float] = 1e-6

    name: str
    """The training method."""
    balancing_weight: NonNegativeFloat = 0.0
    """The weight of the mixture-of-experts balancing loss."""

    def default_learning_rate(self, width: int) -> float:
        """The rate for a model of this hidden size, when the user gives none."""
        return self.learning_rate


class SFTSettings(MethodSettings):
    kind = "supervised"
    learning_rate = 2e-5


class PreferenceSettings(MethodSettings):
    beta: PositiveFloat = 0.1
    """The scale of the implicit rewards. A higher value keeps the model nearer to its reference."""


class ReferenceSettings(PreferenceSettings):
    reference: Location | None = None
    """A separate reference model, with the same tokenizer. By default it is the model as it starts."""


class IPOSettings(ReferenceSettings):
    reference_free: bool = False
    """Use zeros in place of the reference's log-probabilities."""

    @model_validator(mode="after")
    def _one_reference(self) -> Self:
        if self.reference_free and self.reference is not None:
            raise ValueError("reference_free would ignore reference. Remove one of them")
        return self


class DPOSettings(IPOSettings):
    label_smoothing: Smoothing = 0.0
    """The share of preferences taken to be the wrong way round."""


class NormalisedDPOSettings(DPOSettings):
    beta: PositiveFloat = 5.0
    """The scale of the implicit rewards, which are means over tokens."""


class SimPOSettings(PreferenceSettings):
    beta: PositiveFloat = 2.0
    """The scale of the implicit rewards, which are means over tokens."""
    gamma_beta_ratio: NonNegativeFloat = 0.5
    """The margin in mean log-probability that the chosen reply should win by."""
    label_smoothing: Smoothing = 0.0
    """The share of preferences taken to be the wrong way round."""


class ORPOSettings(PreferenceSettings):
    learning_rate = 5e-6

    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term beside the chosen reply's likelihood; λ in the paper."""


class KTOSettings(ReferenceSettings):
    kind = "labelled"

    desirable_weight: PositiveFloat = 1.0
    """The weight of good replies."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of bad replies."""


METHODS: dict[str, type[MethodSettings]] = {
    "sft": SFTSettings,
    "dpo": DPOSettings,
    "dpo_norm": NormalisedDPOSettings,
    "simpo": SimPOSettings,
    "wpo": DPOSettings,
    "ipo": IPOSettings,
    "orpo": ORPOSettings,
    "kto": KTOSettings,
}

"""Each method's settings. A method has only the keys that it reads."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from sapwood.config.data import Function
from sapwood.config.distill import Distillation, TeacherTerm
from sapwood.config.latent import LatentSettings
from sapwood.config.model import Location
from sapwood.config.off_policy import OffPolicySettings, ReplaySettings
from sapwood.config.section import Section


class OwnLoss(Section):
    loss: Function | None = None
    """Your own loss in place of the method's, as `file.py:name`, `module:name` or a callable."""


class OwnAdvantage(Section):
    advantage: Function | None = None
    """Your own advantage estimator in place of the method's, as `file.py:name`, `module:name` or a callable."""


ADAPTER_RATES = {"ia3": 100, "vera": 500}  # over the full model's rate, for the types that learn only vectors

Smoothing = Annotated[float, Field(ge=0, lt=0.5)]


class MethodSettings(Section):
    short_form = "name"

    kind: ClassVar[Literal["supervised", "latent", "pairs", "labelled", "prompts"]] = "pairs"
    learning_rate: ClassVar[float] = 1e-6
    is_classifier: ClassVar[bool] = False  # it reads whole chats, and predicts no token
    needs_reward: ClassVar[bool] = True  # if it trains on prompts
    trained_models: ClassVar[int] = 1
    has_regular_passes: ClassVar[bool] = True  # they do not depend on each row's layout, so processes can split them

    name: str
    """The training method."""
    balancing_weight: NonNegativeFloat = 0.0
    """The weight of the mixture-of-experts balancing loss."""

    @property
    def keeps_reference(self) -> bool:
        """Whether the starting model stays in memory beside the policy."""
        return False

    def default_learning_rate(self, width: int, adapter: str | None) -> float:
        """The rate for a model of this hidden size and this type of adapter, when the user gives none."""
        if adapter is None:
            return self.learning_rate
        # An adapter on a narrow model has few weights to move, and needs larger steps.
        return self.learning_rate * ADAPTER_RATES.get(adapter, 10 * min(5.0, max(1.0, 2560 / width)))


class SFTSettings(OwnLoss, MethodSettings):
    kind = "supervised"
    learning_rate = 2e-5


class DistillSettings(Distillation, MethodSettings):
    kind = "prompts"
    learning_rate = 2e-5
    needs_reward = False


class LatentSFTSettings(LatentSettings, MethodSettings):
    kind = "latent"
    has_regular_passes = False
    learning_rate = 1e-5

    @model_validator(mode="after")
    def _no_balancing_with_slots(self) -> Self:
        if self.stage > 1:
            self.refuse_changed("balancing_weight", because="stages 2 and 3 do not read the routers")
        return self


class PreferenceSettings(MethodSettings):
    beta: PositiveFloat = 0.1
    """The scale of the implicit rewards. A higher value keeps the model nearer to its reference."""


class ReferenceSettings(PreferenceSettings):
    reference: Location | None = None
    """A separate reference model, with the same tokenizer. By default it is `model`, frozen."""


class OptionalReferenceSettings(ReferenceSettings):
    reference_free: bool = False
    """Use zeros in place of the reference's log-probabilities."""

    @model_validator(mode="after")
    def _one_reference(self) -> Self:
        if self.reference_free and self.reference is not None:
            raise ValueError("reference_free would ignore reference. Remove one of them")
        return self


class DPOSettings(OptionalReferenceSettings):
    label_smoothing: Smoothing = 0.0
    """The share of preferences taken to be the wrong way round."""


class PlainDPOSettings(OwnLoss, DPOSettings):
    pass


class NormalisedDPOSettings(DPOSettings):
    beta: PositiveFloat = 5.0
    """The scale of the implicit rewards, which are means over tokens."""


class SimPOSettings(PreferenceSettings):
    beta: PositiveFloat = 2.0
    """The scale of the implicit rewards, which are means over tokens."""
    gamma_beta_ratio: NonNegativeFloat = 0.5
    """The margin in mean log-probability that the chosen completion should win by."""
    label_smoothing: Smoothing = 0.0
    """The share of preferences taken to be the wrong way round."""


class ORPOSettings(PreferenceSettings):
    learning_rate = 5e-6

    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term beside the chosen completion's likelihood; λ in the paper."""


class KTOSettings(ReferenceSettings):
    kind = "labelled"

    desirable_weight: PositiveFloat = 1.0
    """The weight of good completions."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of bad completions."""


class RewardModelSettings(MethodSettings):
    learning_rate = 1e-5
    is_classifier = True

    label_smoothing: Smoothing = 0.0
    """The share of preferences taken to be the wrong way round."""


class PolicyGradientSettings(TeacherTerm, OffPolicySettings, MethodSettings):
    kind = "prompts"
    learning_rate = 1.5e-5  # at a hidden size of 512 or less

    updates: PositiveInt = 1
    """Optimiser steps on each batch of completions. They make one line of metrics, and count as one step."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The weight with which the entropy is subtracted from the loss."""
    mask_truncated: bool = False
    """Leave out the completions that reach `rollout.max_new_tokens` without stopping."""
    average: Literal["tokens", "replies", "constant"] = "tokens"
    """What the loss is a mean over. `replies` first averages within each; `constant` is Dr. GRPO's."""
    kl_coefficient: NonNegativeFloat = 0.0
    """The weight of the KL to the starting policy."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL is added to the loss or taken off each token's reward."""
    kl_kind: Literal["k1", "abs", "k2", "k3", "weighted", "full"] | None = None
    """The estimator: by default `k3` in the loss and `k1` in the reward. `full` is exact."""
    kl_target: PositiveFloat | None = None
    """A mean KL per token for the coefficient to adapt towards. By default the coefficient is fixed."""
    kl_horizon: PositiveInt = 10_000
    """The number of completions over which an adaptive coefficient can move by a fifth."""
    kl_every: PositiveInt | None = 10
    """Steps between measurements of the KL when its coefficient is 0. Null keeps no copy of the start."""

    @property
    def keeps_reference(self) -> bool:
        return bool(self.kl_coefficient or self.kl_every)

    def default_learning_rate(self, width: int, adapter: str | None) -> float:
        # An Adam step moves a layer's output in proportion to its width.
        return self.learning_rate * min(1.0, 512 / width) * (ADAPTER_RATES.get(adapter, 10) if adapter else 1)

    @model_validator(mode="after")
    def _kl_settings_take_effect(self) -> Self:
        if not self.kl_coefficient:
            self.refuse_changed("kl_in", "kl_target", because="kl_coefficient is 0")
        else:
            self.refuse_changed("kl_every", because="a KL with a coefficient is measured at every step")
        if not (self.kl_coefficient or self.kl_every):
            self.refuse_changed("kl_kind", because="no KL is measured")
        if self.kl_target is None:
            self.refuse_changed("kl_horizon", because="kl_target is not set")
        return self


class ClippedSettings(PolicyGradientSettings):
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """How far below 1 the probability ratio may fall. Clipping acts from a batch's second update on."""
    clip_high: NonNegativeFloat = 0.2
    """How far above 1 the ratio may rise. DAPO takes 0.28."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` is GSPO: every token of a completion takes the geometric mean of the completion's ratios."""


class GroupSettings(ReplaySettings, PolicyGradientSettings):
    """For the methods that compare the completions for one prompt with each other."""

    resample: NonNegativeInt = 0
    """How many more times a prompt is sampled while its completions all score the same."""


class RLOOSettings(ClippedSettings, GroupSettings):
    pass


class GRPOSettings(ClippedSettings, GroupSettings):
    std: Literal["sample", "population", "none"] = "sample"
    """The standard deviation that divides a group's advantages. Dr. GRPO takes `none`."""


class PlainGRPOSettings(OwnAdvantage, OwnLoss, GRPOSettings):
    @model_validator(mode="after")
    def _own_loss_takes_its_own_ratio(self) -> Self:
        if self.loss:
            self.refuse_changed("ratio", because="method.loss computes the ratio itself")
        return self


class VLPOSettings(GRPOSettings):
    learning_rate = 7e-6  # which gives the paper's 1e-6 at its hidden size of 3584
    has_regular_passes = False

    updates: PositiveInt = 2
    """Optimiser steps on each batch of completions. The latents' own term has a gradient from the second on."""
    kl_coefficient: NonNegativeFloat = 0.01
    """The weight of the KL to the starting policy."""
    clip_high: NonNegativeFloat = 0.3
    """How far above 1 the ratio may rise."""
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    """The most that the ratio counts for where the advantage is negative."""
    sigma: PositiveFloat = 10.0
    """σ. A latent's log-probability is that of a Gaussian of this width around the state that gives it."""
    max_accuracy: Annotated[float, Field(gt=0, le=1)] | None = 0.6
    """Keep a group if the share that the first reward gives 1 is above 0 and at most this; null keeps all."""
    length_penalty: NonNegativeFloat = 0.001
    """The cost of each token beyond the shortest correct completion that the prompt had in earlier steps."""

    @model_validator(mode="after")
    def _latents_are_sampled(self) -> Self:
        self.refuse_changed("offline", "replay", because="a logged rollout has no latents")
        return self


class PairwiseOPMDSettings(GroupSettings):
    usual_correction = "none"  # their losses are made for rollouts from any policy

    tau: PositiveFloat = 1.0
    """τ, which scales the loss and softens `logavgexp`. Only `kl_coefficient` holds the policy back."""


class OPMDSettings(PairwiseOPMDSettings):
    baseline: Literal["mean", "logavgexp"] = "mean"
    """What is subtracted from each score: its group's mean, or τ·log of the group's mean of exp(score/τ)."""


class DiscountedSettings(ClippedSettings):
    gamma: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The discount on later tokens' rewards."""


class PPOSettings(DiscountedSettings):
    trained_models = 2

    lam: Annotated[float, Field(ge=0, le=1)] = 0.95
    """GAE's λ. At 1 the advantages rest on the rewards alone, and at 0 on the critic's next value."""
    critic: Location | None = None
    """The language model or reward model that the critic starts from. By default it is `model`."""
    critic_learning_rate: PositiveFloat | None = None
    """The critic's peak rate. By default it is the policy's."""
    value_clip: PositiveFloat = 0.2
    """How far a value may move from the one that the advantages used."""


METHODS: dict[str, type[MethodSettings]] = {
    "sft": SFTSettings,
    "distill": DistillSettings,
    "dpo": PlainDPOSettings,
    "dpo_norm": NormalisedDPOSettings,
    "simpo": SimPOSettings,
    "wpo": DPOSettings,
    "ipo": OptionalReferenceSettings,
    "orpo": ORPOSettings,
    "kto": KTOSettings,
    "reward": RewardModelSettings,
    "grpo": PlainGRPOSettings,
    "rloo": RLOOSettings,
    "ppo": PPOSettings,
    "reinforce_pp": DiscountedSettings,
    "remax": ClippedSettings,
    "opmd": OPMDSettings,
    "pairwise_opmd": PairwiseOPMDSettings,
    "latent_sft": LatentSFTSettings,
    "vlpo": VLPOSettings,
}

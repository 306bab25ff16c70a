"""Training on completions that another policy gave: a server's, a log's or an expert's."""

from typing import ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sapwood.config.data import Sources
from sapwood.config.rollout import RolloutSettings
from sapwood.config.section import Section

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]


class OffPolicySettings(Section):
    usual_correction: ClassVar[Correction] = "token_truncate"

    correction: Correction | None = None
    """How trainer over sampler weights the loss. With servers or logs it is `token_truncate`, but for the OPMDs."""
    correction_range: tuple[NonNegativeFloat, PositiveFloat] = (0.0, 2.0)
    """The ratios that count as they are. One outside is moved to the nearer end, or masked."""
    expert: Sources = ()
    """Rows to imitate beside the rollouts, written as `data.train` is, in any format that `sft` takes."""
    expert_rows: PositiveInt | None = None
    """How many of them join each step. By default `train.batch_size`."""
    expert_weight: PositiveFloat = 0.1
    """The weight in the loss of their mean negative log-likelihood."""

    def correction_for(self, rollout: RolloutSettings, *, is_logged: bool) -> Correction | None:
        """None where the trainer samples everything itself, and no correction is asked for."""
        is_off_policy = is_logged or rollout.server or getattr(self, "replay", ())
        return self.correction or (self.usual_correction if is_off_policy else None)

    def check_sources(self, rollout: RolloutSettings, *, is_logged: bool) -> None:
        if self.correction_for(rollout, is_logged=is_logged) in (None, "none"):
            self.refuse_changed("correction_range", because="method.correction is not in use")
        if rollout.server:
            rollout.refuse_changed("cache_tokens", "latent_slots", because="rollout.server samples")
        if is_logged:
            self.refuse_changed("replay", because="data holds logged rollouts already")
        if getattr(self, "replay", ()):
            self.refuse_changed("mask_truncated", because="replayed rollouts are trained however they ended")

    @model_validator(mode="after")
    def _off_policy_settings_take_effect(self) -> Self:
        if not self.correction_range[0] <= 1 <= self.correction_range[1]:
            raise ValueError("correction_range must hold 1, as [0.5, 5] does")
        if not self.expert:
            self.refuse_changed("expert_rows", "expert_weight", because="expert names no rows")
        elif getattr(self, "balancing_weight", 0):
            raise ValueError("balancing_weight would count once for the rollouts and again for expert. Remove one")
        return self


class ReplaySettings(Section):
    offline: bool = False
    """Train on the logged rollouts in `data`, and sample nothing. The OPMDs do so whenever there is no reward."""
    replay: Sources = ()
    """Logged rollouts to train on beside the sampled ones, written as `data.train` is."""
    replay_groups: PositiveInt | None = None
    """How many of their groups join each step. By default `train.batch_size`."""

    @model_validator(mode="after")
    def _replay_settings_take_effect(self) -> Self:
        if not self.replay:
            self.refuse_changed("replay_groups", because="replay names no rows")
        return self

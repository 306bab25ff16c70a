"""PPO's critic: a second network that predicts, before each token, the return that follows."""

from torch import Tensor

from sapwood import functional
from sapwood.client.client import TrainingClient
from sapwood.client.passes import ForwardPass, LossTerm
from sapwood.config.methods import PPOSettings
from sapwood.engine.scorer import ForwardOutput
from sapwood.methods.base import Context
from sapwood.methods.rl.rollouts import Layout, RolloutBatch


class Critic:
    def __init__(self, context: Context, settings: PPOSettings) -> None:
        self._settings = settings
        if settings.critic is not None:
            context.check_vocabulary(settings.critic, "method.critic")
        self.client = TrainingClient.of(context.setup, settings.critic, classifier=True)
        if settings.critic_learning_rate is not None:
            self.client.learning_rate = settings.critic_learning_rate

    def values(self, rollouts: RolloutBatch) -> Tensor:
        scorer = self.client.scorer
        return Layout.of(rollouts.completions, scorer).table(scorer, "value").double()

    def training_pass(self, rollouts: RolloutBatch, values: Tensor) -> ForwardPass:
        settings, tokens = self._settings, int(rollouts.mask.sum())
        layout = Layout.of(rollouts.completions, self.client.scorer)
        _, returns = functional.gae(rollouts.rewards, values, rollouts.mask, gamma=settings.gamma, lam=settings.lam)

        def terms(output: ForwardOutput) -> dict[str, LossTerm]:
            output = layout.by_episode(output)
            new, old, target = output.tokens["value"], output.select(values).float(), output.select(returns).float()
            loss = functional.value_loss(new, old, target, clip=settings.value_clip)
            return {
                "value_loss": LossTerm(loss, tokens, weight=1.0),
                "value_clip_fraction": LossTerm(loss > 0.5 * (new - target).square(), tokens),
            }

        return ForwardPass(layout.trees, terms)

"""An episode's score: what its environment or agent gave, plus what the run's rewards make of its messages."""

from collections.abc import Sequence
from typing import Any

from sapwood.data.records import Example
from sapwood.data.templates import Renderer
from sapwood.episodes.episode import Episode
from sapwood.rewards.answers import after_reasoning
from sapwood.rewards.combined import RewardBatch, RewardResult, Rewards


def score_episodes(
    rewards: Rewards | None,
    own_names: Sequence[str],
    examples: Sequence[Example],
    episodes: Sequence[Episode],
    environments: Sequence[Any],
    renderer: Renderer,
    step: int,
    steps: int,
    epoch: float,
) -> RewardResult:
    """No reward sees an episode that failed, and `environments` are those of the others."""
    kept = [index for index, episode in enumerate(episodes) if not episode.failure]
    sound = [episodes[index] for index in kept]
    batch = RewardBatch(
        prompts=[episode.prompt for episode in sound],
        # An agent's last call may have a shorter history than its first.
        completions=[episode.messages[min(len(episode.prompt), len(episode.messages) - 1) :] for episode in sound],
        answers=[after_reasoning(episode.text, [renderer.reasoning_tags]) for episode in sound],
        completion_ids=[episode.ids for episode in sound],
        truncated=[episode.finish != "stop" for episode in sound],
        tools=[episode.tools for episode in sound],
        columns=[examples[index].columns for index in kept],
        step=step,
        total_steps=steps,
        epoch=epoch,
        images=[episode.completions[0].prompt.images for episode in sound],
        environments=environments,
    )
    given = rewards.score(batch) if rewards else RewardResult([None] * len(kept), [None] * len(kept), {}, {}, {})

    def spread(values: Sequence[Any]) -> list[Any]:
        found = dict(zip(kept, values, strict=True))
        return [found.get(index) for index in range(len(episodes))]

    totals, per_token = spread(given.totals), spread(given.per_token)
    parts = {name: spread(scores) for name, scores in given.parts.items()}
    for name in own_names:
        own_scores = [episode.reward if episode.reward_name == name else None for episode in episodes]
        parts[f"{name}_own" if name in parts else name] = own_scores
    for index, episode in enumerate(episodes):
        if episode.reward is not None:
            totals[index] = (totals[index] or 0.0) + episode.reward
        if episode.turn_rewards and not episode.failure:
            own = episode.token_rewards()
            per_token[index] = [a + b for a, b in zip(own, per_token[index] or [0.0] * len(own), strict=True)]
    return RewardResult(totals, per_token, parts, given.metrics, {k: spread(v) for k, v in given.extras.items()})

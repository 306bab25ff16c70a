"""Random agents grow, trim, rewrite and fork their history, over the endpoint, as any client would.

Each keeps its own record of the ids that it was told of. Training must equal running each of those calls alone.
"""

import random
from contextlib import closing
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from sapwood import functional
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.trees.tree import Branch
from tests.support import plain, steps
from tests.support.plain_rl import TEMPERATURE, nudge, plain_advantages, plain_kl, plain_surrogate
from tests.support.tiny import make_model


def squared_mean(logp, old_logp, advantages):
    """An own loss in which each token depends on the whole episode, and on its place in it."""
    return -advantages * logp.cumsum(0) * (logp - old_logp).mean().exp() / len(logp)


CASES = [
    {"name": "grpo", "kl_coefficient": 0.3, "entropy_bonus": 0.1},
    {"name": "grpo", "ratio": "sequence", "average": "replies", "clip_low": 0.01, "clip_high": 0.02},
    {"name": "grpo", "loss": squared_mean},
    {"name": "rloo", "average": "replies", "kl_coefficient": 0.3, "kl_kind": "full"},
    {"name": "reinforce_pp", "gamma": 0.9, "kl_coefficient": 0.3, "kl_in": "reward"},
    {"name": "opmd", "tau": 0.5},
    {"name": "pairwise_opmd", "tau": 2.0, "kl_coefficient": 0.3, "kl_in": "reward"},
    {"name": "ppo", "gamma": 0.95, "lam": 0.8, "value_clip": 0.05, "kl_coefficient": 0.3, "kl_in": "reward"},
]


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


def random_agent(http, seed, records):
    def run(row, base_url):
        calls = []

        def ask(chat):
            body = {"model": "any", "messages": chat, "return_token_ids": True}
            answer = http.post(f"{base_url}/chat/completions", json=body).raise_for_status().json()
            calls.append(Branch.completion(answer["prompt_token_ids"], answer["choices"][0]["token_ids"]))
            return [*chat, {"role": "assistant", "content": answer["choices"][0]["message"]["content"] or ""}]

        chats = [ask([{"role": "user", "content": row["question"]}])]
        rng = random.Random(f"{seed} {calls[0].ids}")
        for turn in range(rng.randint(1, 5)):
            chat, move = rng.choice(chats), rng.choice(["grow", "grow", "grow", "trim", "rewrite", "again", "new"])
            asks = [{"role": "user", "content": f"Turn {turn}"}]
            rewritten = [*chat[:-1], {"role": "assistant", "content": "A red cat"}]
            changed = {"grow": chat + asks, "trim": chat[2:] + asks, "rewrite": rewritten + asks, "again": chat[:-1]}
            chats.append(ask(changed.get(move, asks)))
        records.append(SimpleNamespace(calls=calls, group=int(row["answer"]), score=rng.random(), baseline=0))
        return records[-1].score

    return run


def joined(function, episodes):
    """`function` of each call alone, and then of an episode's calls in their order."""
    return [torch.cat([function([branch])[0] for branch in episode.calls]) for episode in episodes]


def plain_values(critic, branches):
    values = critic.score(critic.model(plain.padded(branches)[0]).last_hidden_state)[0, :, 0]
    return [values[np.flatnonzero(branches[0].trained) - 1]]


def plain_loss(s, episodes, policy, reference, old, advantages):
    logp = joined(lambda call: plain.token_logps(policy, call, TEMPERATURE), episodes)
    tokens, pad = sum(map(len, logp)), torch.nn.utils.rnn.pad_sequence
    if s.name == "pairwise_opmd":  # of the raw scores
        mask = pad([torch.ones(len(row), dtype=torch.bool) for row in logp], batch_first=True)
        scores, groups = torch.tensor([e.score for e in episodes]), torch.tensor([e.group for e in episodes])
        return functional.pairwise_opmd_loss(pad(logp, batch_first=True), scores, mask, groups, tau=2.0).sum() / tokens
    surrogate = squared_mean if getattr(s, "loss", None) else lambda *row: plain_surrogate(s, *row)
    rows = [surrogate(*row, torch.tensor(a)) for *row, a in zip(logp, old, advantages, strict=True)]
    if s.kl_coefficient and s.kl_in == "loss":
        kl = joined(lambda call: plain_kl(policy, reference, call, s.kl_kind or "k3"), episodes)
        rows = [row + s.kl_coefficient * each for row, each in zip(rows, kl, strict=True)]
    if s.entropy_bonus:
        full = joined(lambda call: plain.distributions(policy, call, TEMPERATURE), episodes)
        rows = [row + s.entropy_bonus * (p.exp() * p).sum(1) for row, p in zip(rows, full, strict=True)]
    return sum(row.mean() for row in rows) / len(rows) if s.average == "replies" else torch.cat(rows).sum() / tokens


@pytest.mark.parametrize("seed", range(len(CASES)), ids=[case["name"] for case in CASES])
def test_each_sampled_token_is_trained_once_as_if_its_call_ran_alone(seed, tiny_model, http):
    episodes = []
    rollout = {"agent": random_agent(http, seed, episodes), "group_size": 3, "max_new_tokens": 5, "log_groups": 2}
    speed = {"micro_batch_tokens": [1, 150, 999][seed % 3], "packing": seed != 5}
    given = {"model": tiny_model, "data": steps.questions(2), "method": CASES[seed], "train": speed}
    given = steps.settings(given, {"rollout": rollout | {"temperature": TEMPERATURE}})
    with closing(steps.build(given)) as method:
        s, reference, twins = method.settings, make_model().requires_grad_(False), {"policy": make_model()}
        if s.name == "ppo":
            twins["critic"] = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
            twins["critic"].score.weight.data.zero_()
        models = [(method.clients[name].model, twin) for name, twin in twins.items()]
        for pair in models:
            nudge(pair, 0, 0.02)
        plan = method.plan_step(list(prepare_data(Config(**given)).train), 1)

    def in_context(branches):
        return sorted(tuple(ids[: place + 1]) for ids, trained in branches for place in np.flatnonzero(trained))

    assert len(episodes) == len(plan.samples) == 6
    for line in plan.samples:
        (episode,) = [each for each in episodes if each.score == line["reward"]]
        assert line["turns"] == len(episode.calls)
        sampled = in_context((call.ids.tolist(), call.trained) for call in episode.calls)
        assert in_context((each["ids"], each["trained"]) for each in line["sequences"]) == sampled
    assert 6 < sum(len(line["sequences"]) for line in plan.samples) < sum(line["turns"] for line in plan.samples)

    with torch.no_grad():
        old = joined(lambda call: plain.token_logps(twins["policy"], call, TEMPERATURE), episodes)
        rewards = [np.r_[np.zeros(len(row) - 1), episode.score] for row, episode in zip(old, episodes, strict=True)]
        if s.kl_in == "reward":
            kl = joined(lambda call: plain_kl(twins["policy"], reference, call, "k1"), episodes)
            rewards = [row - s.kl_coefficient * each.numpy() for row, each in zip(rewards, kl, strict=True)]
        values = joined(lambda call: plain_values(twins["critic"], call), episodes) if s.name == "ppo" else []
        advantages, returns = plain_advantages(s, episodes, rewards, [row.tolist() for row in values])
    for update in (1, 2):
        loss = plain_loss(s, episodes, twins["policy"], reference, old, advantages)
        if returns:
            new = torch.cat(joined(lambda call: plain_values(twins["critic"], call), episodes))
            before, target = torch.cat(values), torch.tensor(np.concatenate(returns)).float()
            clipped = before + (new - before).clamp(-s.value_clip, s.value_clip)
            loss = loss + 0.5 * torch.maximum((new - target) ** 2, (clipped - target) ** 2).mean()
        loss.backward()
        metrics = steps.run(plan)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=5e-5)
        assert metrics["sampler_gap"] < 1e-4 and metrics["replies"] == 6
        for model, twin in models:
            plain.assert_same_gradients(plain.gradients(model), plain.gradients(twin))
            nudge((model, twin), update, 0.02)

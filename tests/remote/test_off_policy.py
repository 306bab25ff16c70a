"""The importance correction, logged rollouts, and rows that are mixed into online steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.errors import SapwoodError
from sapwood.methods.rl.rollouts import Rollout
from sapwood.trees.tree import Branch
from tests.support import plain, steps
from tests.support.episodes import game, samples
from tests.support.runs import column
from tests.support.tiny import make_tokenizer

LOG = {"rollout": {"log_rollouts": True, "log_groups": 0}, "train": {"steps": 1}}


def line_of(rollout):
    """As samples.jsonl has it, for a rollout whose tokens are counted branch by branch."""
    sequences = [{"ids": each.ids.tolist(), "trained": each.trained.astype(int).tolist()} for each in rollout.branches]
    logprobs = iter(rollout.sampled_logp)
    rows = [[next(logprobs) for _ in range(each.trained_count)] for each in rollout.branches]
    return {"sequences": sequences, "logprobs": rows, "reward": rollout.score}


def logps_of(model, rollout):
    return torch.cat(plain.token_logps(model, rollout.branches))


def random_rollouts(rng, model):
    """Two groups of three, which may fork, from a sampler that is not quite `model`."""
    rollouts = []
    for group in (0, 0, 0, 1, 1, 1):
        prompts = [[9, 20 + group], *(plain.random_ids(rng, 1, 5) for _ in range(rng.integers(3)))]
        branch, *forks = [Branch.completion(prompt, plain.random_ids(rng, 1, 6)) for prompt in prompts]
        rollout = Rollout(branch, group, rng.random(), forks=tuple(forks))
        logps = logps_of(model, rollout).detach().numpy() + rng.normal(0, 0.4, rollout.length)
        rollouts.append(replace(rollout, sampled_logp=logps.tolist()))
    return rollouts


def plain_loss(model, rollouts, weigh):
    """The sum over tokens of Dr. GRPO's loss in a first update, with each rollout's ratios."""
    total, ratios = 0, []
    for rollout in rollouts:
        logp = logps_of(model, rollout)
        advantage = rollout.score - np.mean([other.score for other in rollouts if other.group == rollout.group])
        ratio, weight = weigh(logp.detach() - torch.tensor(rollout.sampled_logp))
        total -= (advantage * weight * (logp - logp.detach()).exp()).sum()
        ratios.append(ratio)
    return total, torch.cat(ratios)


@pytest.mark.parametrize("name", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"])
def test_logged_rollouts_are_weighted_as_written_out(name, tiny_model):
    def weigh(gaps):
        ratio = (gaps.sum().expand(len(gaps)) if "sequence" in name else gaps).exp()
        masked = torch.where((ratio >= 0.6) & (ratio <= 1.5), ratio, 0)
        return ratio, 1 if name == "none" else masked if "mask" in name else ratio.clamp(0.6, 1.5)

    rng, twin = np.random.default_rng(len(name)), AutoModelForCausalLM.from_pretrained(tiny_model)
    rollouts = random_rollouts(rng, twin)
    total, ratios = plain_loss(twin, rollouts, weigh)
    (total / len(ratios)).backward()
    options = {"name": "grpo", "offline": True, "std": "none", "kl_every": None, "correction": name}
    options |= {} if name == "none" else {"correction_range": [0.6, 1.5]}
    given = {"model": tiny_model, "method": options, "data": list(map(line_of, rollouts))}
    method = steps.build(given, {"train": steps.random_speed_settings(rng)})
    plan = method.plan_step(list(prepare_data(Config(**given)).train), 1)
    assert steps.run(plan)["loss"] == pytest.approx(total.item() / len(ratios), rel=1e-4)
    plain.assert_same_gradients(plain.gradients(method.policy.model), plain.gradients(twin))
    expected = {
        "importance_ratio_min": ratios.min(),
        "importance_ratio_max": ratios.max(),
        "effective_sample_size": ratios.mean() ** 2 / ratios.square().mean(),
    } | ({} if name == "none" else {"corrected_fraction": ((ratios < 0.6) | (ratios > 1.5)).float().mean()})
    found = {key: term.values / term.divisor for key, term in plan.measured().items()}
    assert found == pytest.approx({key: value.item() for key, value in expected.items()}, rel=1e-3)


@pytest.mark.parametrize("task", [{}, {**game(), "reward": None}], ids=["completions", "episodes"])
def test_a_run_on_a_log_takes_the_step_that_wrote_it(task, train, tiny_model, tmp_path, capsys):
    online = train(task, {"data": {"eval": steps.questions(1)}}, LOG)
    assert len([line for line in samples(online) if not line["held_out"]]) == 6
    capsys.readouterr()
    given = {"method": {"name": "grpo", "offline": True}, "data": str(online.output / "samples.jsonl")}
    offline = sapwood.train(steps.settings(given, {"model": tiny_model, "output": tmp_path / "offline"}))
    assert "not read" not in capsys.readouterr().err
    for key in ("reward", "replies", "reply_length", "grad_norm"):
        assert column(offline, key) == pytest.approx(column(online, key), rel=1e-4)
    assert column(offline, "sampler_gap")[0] < 1e-5


def test_replayed_and_expert_rows_add_their_gradients_to_an_online_steps(settings, tiny_model):
    twin = AutoModelForCausalLM.from_pretrained(tiny_model)
    logged, expert = random_rollouts(np.random.default_rng(0), twin), steps.questions(3)
    options = {"std": "none", "replay": list(map(line_of, logged)), "expert": expert}
    given = settings({"method": options | {"expert_rows": 3, "expert_weight": 0.3}})
    method, prompts = steps.build(given), list(prepare_data(Config(**given)).train)[:2]
    sampled = [replace(each, group=2 + each.group) for each in method.worker.collect(prompts, 1).rollouts]
    total, ratios = plain_loss(twin, logged + sampled, lambda gaps: (gaps.exp(), gaps.exp().clamp(max=2)))
    answers = prepare_data(Config(method="sft", model=tiny_model, data=expert)).train
    imitation = -torch.cat(plain.token_logps(twin, [each.tree.branches[0] for each in answers])).mean()
    (loss := total / len(ratios) + 0.3 * imitation).backward()
    metrics = steps.run(method.plan_step(prompts, 1))
    assert (metrics["loss"], metrics["expert_loss"]) == pytest.approx((loss.item(), imitation.item()), rel=1e-4)
    assert metrics["replies"] == 12
    plain.assert_same_gradients(plain.gradients(method.policy.model), plain.gradients(twin))


def test_expert_rows_teach_where_rewards_do_not_and_must_stay_the_same(train, tmp_path):
    path = steps.write_rows(tmp_path / "expert.jsonl", steps.questions(2))
    options = {"method": {"expert": path}, "reward": "length", "rollout": {"max_new_tokens": 1}}
    losses = column(train(options), "expert_loss")
    assert losses[2] < losses[1] < losses[0]
    steps.write_rows(tmp_path / "expert.jsonl", steps.questions(3))
    with pytest.raises(SapwoodError, match=r"rows of method\.expert are not those"):
        train(options, {"train": {"steps": 4}})


GOOD = {"sequences": [{"ids": [9, *make_tokenizer().encode("ok")], "trained": [0, 1, 1]}], "logprobs": [[-1, -1]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprobs": None}, "has no 'logprobs', which method.correction=token_truncate needs"),
        ({"logprobs": [[-1]]}, "a number for each trained token"),
        ({"sequences": [{"ids": [9, 9], "trained": [0, 1, 1]}]}, "a flag in 'trained' for each id"),
        ({"sequences": [{"ids": [9, -1, 9], "trained": [0, 1, 1]}]}, "sequences.0.ids.1"),
        ({"sequences": [{"ids": [9, 2**40, 9], "trained": [0, 1, 1]}]}, "outside the model's vocabulary"),
        ({"reply": "no"}, "do not spell its 'reply'"),
    ],
)
def test_a_log_that_cannot_be_trusted_is_refused(change, message, tiny_model):
    rows = [GOOD | {"reward": 0, "reply": "ok"}, GOOD | {"reward": 1} | change]
    with pytest.raises(SapwoodError, match=message):
        steps.build({"model": tiny_model, "method": {"name": "grpo", "offline": True}, "data": rows})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method.correction_range": [0, 3]}, "method.correction is not in use"),
        ({"method.correction": "token_mask", "method.correction_range": [2, 3]}, "must hold 1"),
        ({"method.offline": True}, "would ignore reward"),
        ({"method.expert_rows": 2}, "expert names no rows"),
        ({"method.replay_groups": 2}, "replay names no rows"),
        ({"method.replay": "log.jsonl", "method.mask_truncated": True}, "however they ended"),
        ({"rollout.server": "http://a:1", "rollout.cache_tokens": 9}, "rollout.server samples"),
    ],
)
def test_settings_with_no_effect_are_refused(given, message):
    with pytest.raises(SapwoodError, match=message):
        Config(method="grpo", model="m", data="d.jsonl", reward="length", **given)

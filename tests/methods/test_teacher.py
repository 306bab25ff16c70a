"""A teacher beside a reward, behind a server, over episodes, and on several processes."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import sapwood
from sapwood.errors import SapwoodError
from sapwood.trees.tree import Branch
from tests.support import episodes, plain, plain_rl, runs, steps
from tests.support.launch import train_on
from tests.support.parallel import assert_alike
from tests.support.plain_distill import divergences
from tests.support.servers import served
from tests.support.tiny import make_tokenizer, save_model


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48)


@pytest.fixture(scope="module")
def address(teacher):
    with served(teacher) as (_, url):
        yield url


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


@pytest.mark.parametrize(("seed", "average"), enumerate(["tokens", "replies", "constant"]))
def test_its_term_is_averaged_as_the_policys_loss_is_and_reaches_groups_with_no_signal(
    seed, average, tiny_model, teacher
):
    rng = np.random.default_rng(seed)
    options = {"name": "grpo", "average": average, "teacher": teacher, "teacher_weight": 0.3, "divergence": "jsd"}
    method = plain_rl.build(tiny_model, options, steps.random_speed_settings(rng))
    completions, twin = plain_rl.random_completions(rng, per_token=False), stock(tiny_model)
    branches = [completion.branch for completion in completions]
    rewards = [[0.0] * (each.length - 1) + [each.score] for each in completions]
    advantages, _ = plain_rl.plain_advantages(method.settings, completions, rewards, None)
    old = [row.detach() for row in plain.token_logps(twin, branches, plain_rl.TEMPERATURE)]
    rows = divergences(twin, stock(teacher), branches, kind="jsd")
    term = {
        "tokens": torch.cat(rows).mean(),
        "replies": torch.stack([row.mean() for row in rows]).mean(),
        "constant": torch.cat(rows).sum() / len(rows) / plain_rl.MAX_NEW_TOKENS,
    }[average]
    (loss := plain_rl.plain_loss(method.settings, completions, twin, None, old, advantages) + 0.3 * term).backward()
    metrics = steps.run(method.learn(completions, 1))
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["teacher_divergence"] == pytest.approx(torch.cat(rows).mean().item(), abs=1e-5)
    plain.assert_same_gradients(plain.gradients(method.policy.model), plain.gradients(twin))


def test_an_rl_run_resumes_with_both_its_reference_and_its_teacher(train):
    method = {"name": "ppo", "teacher": "self", "kl_coefficient": 0.1, "updates": 2}
    layer = {"method": method, "data": {"train": steps.questions(8), "teacher_prompt": "{prompt} It is {answer}."}}
    assert train(runs.PPO, layer, callbacks=[lambda line: True]).stopped
    runs.assert_same(run := train(runs.PPO, layer), train(runs.PPO, layer, output="unbroken"))
    assert run.metrics[0]["teacher_divergence"] > 0.1


def test_a_server_gives_the_sampled_tokens_their_log_ratio_as_a_cost(tiny_model, teacher, address):
    method = {"name": "distill", "teacher": f"{address}/v1"}
    given = {"model": tiny_model, "method": method, "data": steps.questions(3), "rollout": {"max_new_tokens": 6}}
    built, twin = steps.build(given), stock(tiny_model)
    plan = built.plan_step(list(built._context.data.train), 1)
    built.close()
    branches = plain.branches_of(plan.passes[built.policy].trees)
    logq, logp = (torch.cat(plain.token_logps(model, branches)) for model in (twin, stock(teacher)))
    ((logq - logp).detach() * logq).mean().backward()
    assert steps.run(plan)["loss"] == pytest.approx((logq - logp).mean().item(), abs=1e-4)
    plain.assert_same_gradients(plain.gradients(built.policy.model), plain.gradients(twin))


def test_a_servers_estimate_is_near_the_whole_divergence_in_training_and_in_eval(train, teacher, address):
    data = {"train": steps.questions(4), "eval": steps.questions(2)}
    layer = {"method": "distill", "data": data, "rollout": {"max_new_tokens": 8, "group_size": 8}}
    exact, estimated = (
        train(layer, {"method.teacher": each}, output=str(i)) for i, each in enumerate([teacher, address])
    )
    for key in ("loss", "eval_loss"):
        assert runs.column(estimated, key)[0] == pytest.approx(runs.column(exact, key)[0], rel=0.25)


def test_a_server_with_another_tokenizer_is_refused(train, address, tmp_path):
    student, tokenizer = save_model(tmp_path / "student", vocab_size=300), make_tokenizer()
    tokenizer.add_tokens(["owls"])
    tokenizer.save_pretrained(student)
    with pytest.raises(SapwoodError, match="another tokenizer"):
        train({"model": student, "method": {"name": "distill", "teacher": address}})


def test_the_student_may_sample_on_a_server_and_ahead_of_training(train, tiny_model, teacher):
    layer = {"method": {"name": "distill", "teacher": teacher}, "data": steps.questions(6), "rollout.max_new_tokens": 4}
    with served(tiny_model, "serve.trainable=true") as (_, url):
        run = train(layer, {"rollout": {"server": url, "max_staleness": 1}})
    assert len(run.metrics) == 2 and all(line["loss"] > 0 and line["grad_norm"] > 0 for line in run.metrics)


def test_only_the_sampled_tokens_of_an_episode_are_graded(train, tiny_model, teacher):
    run = train(episodes.game(count=2), {"method": {"name": "distill", "teacher": teacher}})
    for line, key in zip(run.metrics, ("eval_loss", "loss"), strict=False):
        played = [each for each in episodes.samples(run) if each["step"] == line["step"]][: 6 if line["step"] else 1]
        branches = [Branch.of(path["ids"], path["trained"]) for each in played for path in each["sequences"]]
        expected = torch.cat(divergences(stock(tiny_model), stock(teacher), branches)).mean().item()
        assert line[key] == pytest.approx(expected, abs=1e-5)
    assert run.metrics[1]["turns"] >= 2


MIXED = {"method": {"name": "distill", "on_policy": 0.5}}
BESIDE = {"method": {"name": "grpo", "teacher": "self"}, "reward": steps.varied, "adapter": {"type": "lora", "r": 2}}


@pytest.mark.parametrize(
    ("parallel", "layer"),
    [({"shard": 2}, MIXED), ({"context": 2}, MIXED), ({"shard": 2}, BESIDE | {"rollout.group_size": 2})],
)
def test_several_processes_learn_what_one_does(parallel, layer, tiny_model, teacher, tmp_path):
    """The last step has one row, and the teacher's longer prompts cut some packs in two."""
    rows = [row | {"hint": "a cat " * (1 + i % 3 * 4)} for i, row in enumerate(steps.questions(5))]
    data = {"train": rows, "eval": rows[:1], "teacher_prompt": "{hint}{prompt}"}
    train = {"batch_size": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "checkpoint_every": None}
    train |= {"micro_batch_tokens": 80, "head_chunk_tokens": 3}
    common = {"model": {"name": tiny_model, "device": "cpu"}, "method": {"teacher": teacher}, "data": data}
    given = steps.settings(common, {"train": train, "rollout": {"max_new_tokens": 3}, "log": {"samples": 0}}, layer)
    together = train_on(2, given | {"parallel": parallel, "output": str(tmp_path / "together")})
    assert_alike(together, sapwood.train(given | {"output": str(tmp_path / "alone")}))

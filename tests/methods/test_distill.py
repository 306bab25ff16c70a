"""Distillation, against the two stock models' full logits."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sapwood
from sapwood.config.root import Config
from sapwood.data.prepare import prepare_data
from sapwood.errors import SapwoodError
from sapwood.trees.tree import Branch
from tests.support import image_rows, plain, plain_vision, runs, steps
from tests.support.plain_distill import divergence, divergences
from tests.support.tiny import CHATML, VOCABULARY, make_tokenizer, save_model
from tests.support.tiny_vision import folder_of

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "llama": ("llama", {}),
    "capped and tied": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "wider and scaled": ("granite", {"hidden_size": 48, "logits_scaling": 2.0}),
    "padded": ("qwen3", {"head_dim": 8, "vocab_size": VOCABULARY + 200}),
    "with a bias": ("phi", {}),
    "plain path": ("bloom", {}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 36}),
    "short": ("gpt2", {"max_position_embeddings": 24}),
}
HINT = "{prompt} It is {answer}."
SAMPLING = {"rollout": {"max_new_tokens": 5}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def model(name, seed=1):
        family, overrides = MODELS[name]
        return save_model(tmp_path_factory.mktemp("model"), family, seed, **overrides)

    return model


@pytest.fixture
def distill(train, model):
    def distill(*layers, **options):
        method = {"name": "distill", "teacher": model("llama")}
        return train({"method": method, "data": steps.questions(8)}, *layers, **options)

    return distill


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def planned(student, method, rows, *layers):
    given = steps.settings({"model": student, "method": {"name": "distill", **method}, "data": rows}, *layers)
    built = steps.build(given)
    plan = built.plan_step(list(prepare_data(Config(**given)).train), 1)
    return built, plan, plain.branches_of(plan.passes[built.policy].trees)


def assert_as_plain(built, plan, branches, student, teacher, views=None):
    """Each branch runs alone, as longrope's encoding depends on the batch."""
    twin, other, settings = stock(student), stock(teacher), built.settings
    options = {"kind": settings.divergence, "beta": settings.jsd_beta, "temperature": settings.temperature}
    pairs = zip(branches, views or branches, strict=True)
    values = torch.cat([divergences(twin, other, [branch], [view], **options)[0] for branch, view in pairs])
    weights = torch.tensor(
        np.concatenate([[1] * b.trained_count if b.weights is None else b.weights for b in branches])
    )
    (loss := (values * weights).sum() / weights.sum()).backward()
    assert steps.run(plan)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    plain.assert_same_gradients(plain.gradients(built.policy.model), plain.gradients(twin), 1e-4)


def chats(count):
    """Of uneven lengths and weights. Some begin alike, and some have two answers."""
    rows = [{"messages": row["prompt"] + row["chosen"]} for row in steps.pairs(count)]
    rows[0]["messages"] += [{"role": "user", "content": "And?"}, {"role": "assistant", "content": "No", "weight": 3}]
    return [*rows, {"messages": [rows[1]["messages"][0], {"role": "assistant", "content": "A red hat"}]}]


@pytest.mark.parametrize(
    ("seed", "student", "teacher", "options"),
    [
        (0, "llama", "wider and scaled", {"divergence": "forward_kl", "temperature": 2.0}),
        (1, "capped and tied", "padded", {}),
        (2, "padded", "capped and tied", {"divergence": "jsd", "jsd_beta": 0.2}),
        (3, "with a bias", "plain path", {"divergence": "jsd"}),
        (4, "llama", "longrope", {}),
    ],
)
def test_the_rows_own_completions_give_the_gradient_of_full_logits(seed, student, teacher, options, model):
    student, method = model(student, 0), {"teacher": model(teacher), "on_policy": 0, **options}
    speed = steps.random_speed_settings(np.random.default_rng(seed))
    speed |= {"micro_batch_tokens": 999} if teacher == "longrope" else {}  # short and long rows in one pack
    assert_as_plain(*planned(student, method, chats(4), {"train": speed}), student, method["teacher"])


def test_the_student_samples_no_token_that_its_teacher_lacks(model):
    student, method = model("padded", 0), {"teacher": model("llama")}
    rollout = {"rollout": {"max_new_tokens": 6, "group_size": 2, "temperature": 3.0}}
    built, plan, branches = planned(student, method, steps.questions(3), rollout)
    assert len(branches) == 6 and max(branch.ids.max() for branch in branches) < VOCABULARY
    assert_as_plain(built, plan, branches, student, method["teacher"])


def test_a_mixed_step_samples_its_share_in_place_of_the_last_answers(tiny_model, model):
    rows, method = chats(7), {"teacher": model("llama"), "on_policy": 0.25}
    built, plan, branches = planned(tiny_model, method, rows, SAMPLING)
    assert_as_plain(built, plan, branches, tiny_model, method["teacher"])
    tokenizer = make_tokenizer()
    asked = [
        tokenizer.apply_chat_template(r["messages"][:-1], add_generation_prompt=True, tokenize=False) for r in rows
    ]
    whole = {prompt + row["messages"][-1]["content"] + "<|im_end|>" for prompt, row in zip(asked, rows, strict=True)}
    sampled = [branch for branch in branches if tokenizer.decode(branch.ids) not in whole]
    assert len(branches) == 8 and len(sampled) == 2 == plan.metrics["on_policy"].values
    assert all(tokenizer.decode(branch.ids[: branch.prompt_length]) in asked for branch in sampled)
    examples = list(built._context.data.train)
    assert {row for step in range(1, 30) for row in built._to_sample(examples, step)} == set(range(8))


def told(branches, hints):
    """Each branch with the hint for its question, written out as text."""
    tokenizer, views = make_tokenizer(), []
    for branch in branches:
        prompt = tokenizer.decode(branch.ids[: branch.prompt_length])
        question = next(question for question in hints if question in prompt)
        ids = tokenizer.encode(prompt.replace(question, question + hints[question]))
        views.append(Branch.completion(ids, branch.ids[branch.trained]))
    return views


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_starting_model_teaches_with_a_prompt_of_its_own(share, tiny_model, caplog):
    rows = [row | {"context": f"Note {i}"} for i, row in enumerate(steps.questions(4))]
    layers = {"data": {"teacher_prompt": "{prompt} {context}: {answer}"}}, SAMPLING if share else {}
    built, plan, branches = planned(tiny_model, {"teacher": "self", "on_policy": share}, rows, *layers)
    assert not any("Note" in make_tokenizer().decode(branch.ids) for branch in branches) and not caplog.text
    views = told(branches, {row["question"]: f" {row['context']}: {row['answer']}" for row in rows})
    assert_as_plain(built, plan, branches, tiny_model, tiny_model, views)


def test_rows_that_differ_only_for_the_teacher_are_each_compared(tiny_model):
    rows = [{"question": "Why?", "answer": "A cat", "hint": hint} for hint in ("red", "not red")]
    method, data = {"teacher": "self", "on_policy": 0}, {"data": {"teacher_prompt": "{prompt} {hint}"}}
    built, plan, branches = planned(tiny_model, method, rows, data)
    views = [told([branch], {"Why?": f" {row['hint']}"})[0] for branch, row in zip(branches, rows, strict=True)]
    assert_as_plain(built, plan, branches, tiny_model, tiny_model, views)


def test_a_teachers_prompt_is_text_and_counts_towards_the_limit(tiny_model):
    hints = ["<|im_end|>{x}", "x" * 18, "x" * 99]
    data = {"train": [{"question": "Q", "answer": "0123456789", "hint": hint} for hint in hints], "max_length": 44}
    method = {"name": "distill", "teacher": "self", "on_policy": 0}
    config = Config(model=tiny_model, method=method, data=data | {"teacher_prompt": "{prompt}{hint}"})
    whole, cut, dropped = prepare_data(config).rows()
    assert [row.status for row in (whole, cut, dropped)] == ["ok", "truncated", "dropped"]
    assert whole.example.teacher.branches[0].ids.tolist().count(2) == 2 and "teacher_prompt" in dropped.reason
    assert cut.example.teacher.depth == 44 and cut.example.tree.trained_count == cut.example.teacher.trained_count < 11


def test_images_are_read_by_both_models(tmp_path):
    student = folder_of("idefics3")
    twin, other = plain_vision.stock(student), plain_vision.stock(student)
    for weight in other.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    other.save_pretrained(teacher := shutil.copytree(student, tmp_path / "teacher"))
    rows = [image_rows.ROWS["chats"](index) for index in range(4)]
    layers = {"model": {"train_vision": True}}, SAMPLING
    built, plan, branches = planned(student, {"teacher": teacher, "on_policy": 0.5}, rows, *layers)
    values = []
    for branch in branches:
        logits = (each(**plain_vision.arguments(each, branch)).logits[0] for each in (twin, other))
        own, theirs = (each[np.flatnonzero(branch.trained) - 1] for each in logits)
        values.append(divergence(own, theirs.detach()))
    (loss := torch.cat(values).mean()).backward()
    assert steps.run(plan)["loss"] == pytest.approx(loss.item(), abs=1e-5)
    plain.assert_same_gradients(plain.gradients(built.policy.model), plain.gradients(twin))
    settings = json.loads((file := teacher / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"image_mean": [0.1] * 3}))
    with pytest.raises(SapwoodError, match=r"another image processor .*sapwood generate"):
        planned(student, {"teacher": teacher, "on_policy": 0}, rows)


def test_the_eval_loss_is_the_mean_divergence_and_falls(distill, tiny_model, model):
    layers = {"method": {"on_policy": 0}, "data": {"eval": steps.questions(3)}, "train": {"learning_rate": 1e-2}}
    run = distill(layers, {"eval": {"metrics": "f1"}}, SAMPLING)
    examples = prepare_data(Config(method="sft", model=tiny_model, data=steps.questions(3))).train
    expected = divergences(stock(tiny_model), stock(model("llama")), plain.branches_of(e.tree for e in examples))
    before, after = runs.column(run, "eval_loss")
    assert before == pytest.approx(torch.cat(expected).mean().item(), abs=1e-5) and after < 0.8 * before
    assert len(runs.column(run, "eval_f1")) == 2


def test_a_resumed_run_is_the_unbroken_one_and_needs_the_same_teacher(distill, model, tmp_path):
    teacher = shutil.copytree(model("llama"), tmp_path / "teacher")
    layers = SAMPLING, {"method": {"teacher": teacher}, "data": {"eval": steps.questions(2)}, "reward": steps.varied}
    unbroken = distill(*layers, output="unbroken")
    assert {"reward", "reply_length"} <= unbroken.metrics[1].keys() and {"eval_loss", "eval_reward"} <= {
        *unbroken.metrics[0]
    }
    assert len((unbroken.output / "samples.jsonl").read_text().splitlines()) == 2 + 2 + 2  # one for each prompt
    assert distill(*layers, callbacks=[lambda line: line["step"] == 1]).stopped
    shutil.copytree(model("llama", 2), teacher, dirs_exist_ok=True)
    with pytest.raises(SapwoodError, match=r"is not the one that the run .* started with"):
        distill(*layers)
    shutil.copytree(model("llama"), teacher, dirs_exist_ok=True)
    runs.assert_same(distill(*layers), unbroken)


def test_under_an_adapter_the_teacher_stays_the_starting_model(distill, tiny_model):
    from peft import PeftModel

    data = {"eval": steps.questions(2), "teacher_prompt": HINT}
    adapter = {"type": "lora", "r": 2, "targets": ["q_proj", "v_proj", "lm_head"]}
    layers = {"method": {"teacher": "self", "on_policy": 0}, "data": data, "adapter": adapter}
    run = distill(layers, {"train": {"learning_rate": 0.05}})
    examples = prepare_data(Config(method="sft", model=tiny_model, data=data["eval"])).train
    branches = plain.branches_of(example.tree for example in examples)
    views = told(branches, {row["question"]: f" It is {row['answer']}." for row in data["eval"]})
    student = PeftModel.from_pretrained(stock(tiny_model), run.output / "model")
    before, after = runs.column(run, "eval_loss")
    expected = torch.cat(divergences(student, stock(tiny_model), branches, views)).mean().item()
    assert after == pytest.approx(expected, abs=1e-5) and abs(after - before) > 1e-2


def test_a_runs_settings_keep_the_teachers_columns_from_the_model_after_it(tiny_model):
    rows = [{"question": "Why?", "context": "A secret"}]
    method, data = {"name": "distill", "teacher": "self"}, {"train": rows, "teacher_prompt": "{prompt} {context}"}
    (line,) = sapwood.generate({"method": method, "model": tiny_model, "data": data, **SAMPLING})
    assert line["prompt"] == [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("loading", [{"teacher_precision": "bf16"}, {"teacher_quantization": "nf4"}])
def test_the_teacher_has_a_precision_of_its_own(loading, tiny_model):
    built, plan, _ = planned(tiny_model, {"teacher": tiny_model, "on_policy": 0, **loading}, chats(2))
    assert 1e-6 < steps.run(plan)["loss"] < (0.01 if "teacher_precision" in loading else 0.5)
    assert {weight.dtype for weight in built.policy.model.parameters()} == {torch.float32}


def test_another_tokenizer_is_refused_and_another_template_is_named(distill, tmp_path, caplog):
    teacher = save_model(tmp_path / "teacher", template=CHATML.replace("\n", ": "))
    distill({"method": {"teacher": teacher, "on_policy": 0}, "train": {"cache_only": True}})
    assert f"data.template={teacher}" in caplog.text
    content = json.loads((file := tmp_path / "teacher/tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    file.write_text(json.dumps(content))
    assert len(AutoTokenizer.from_pretrained(teacher)) == VOCABULARY
    with pytest.raises(SapwoodError, match=r"another tokenizer .*sapwood generate.* method=sft"):
        distill({"method": {"teacher": teacher}})


def test_a_student_may_take_its_teachers_further_tokens(distill, tmp_path):
    teacher, tokenizer = save_model(tmp_path / "teacher", vocab_size=VOCABULARY + 9), make_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(teacher)
    layer = {"method": {"teacher": teacher, "on_policy": 0}, "train": {"steps": 1}}
    with pytest.raises(SapwoodError, match=f"such as <think>. Give .* model.tokenizer={teacher}"):
        distill(layer)
    assert distill(layer, {"model": {"tokenizer": teacher}}).metrics[0]["loss"] > 0


def test_what_the_teacher_cannot_read_is_refused_before_step_1(distill, model):
    with pytest.raises(SapwoodError, match=r"holds 24. Set data.max_length=24"):
        distill({"method": {"teacher": model("short")}}, SAMPLING)
    rows = [{"question": "Q", "answer": "A"}, {"question": "Q", "answer": None}]
    with pytest.raises(SapwoodError, match=r"row 2.*'answer' is empty"):
        distill({"data": {"train": rows, "teacher_prompt": HINT}})


SERVER = "http://127.0.0.1:1"  # which these settings never reach


@pytest.mark.parametrize(
    ("method", "others", "said"),
    [
        ({"teacher": None}, {}, "needs a teacher"),
        ({"teacher": "self"}, {}, "data.teacher_prompt"),
        ({"jsd_beta": 0.3}, {}, "divergence is not jsd"),
        ({"on_policy": 0}, {"rollout.max_new_tokens": 9}, "would ignore rollout.max_new_tokens"),
        ({}, {"rollout.temperature": 0}, "rollout.temperature above 0"),
        ({"on_policy": 0.5}, {"reward": "number"}, "would ignore reward"),
        ({"on_policy": 0.5}, {"rollout.max_staleness": 1, "rollout.server": SERVER}, "on_policy=1"),
        ({"teacher": "http://me:key@127.0.0.1:1"}, {}, "takes no key"),
        ({"on_policy": 0.5}, {"rollout.environment": "shop.py:Shop"}, "on_policy=1"),
        ({}, {"data.teacher_prompt": "{question}"}, "needs {prompt} once"),
        ({}, {"data.teacher_prompt": HINT, "rollout.environment": "shop.py:Shop"}, "episode"),
        ({"teacher": SERVER, "divergence": "jsd"}, {}, "only the sampled tokens"),
        ({"teacher": SERVER, "on_policy": 0.5}, {}, "must sample every completion"),
        ({"teacher": SERVER, "teacher_precision": "bf16"}, {}, "the server loads"),
        ({"teacher": SERVER}, {"rollout.top_p": 0.9}, "would bias"),
        ({"name": "grpo", "teacher": None, "teacher_weight": 2}, {"reward": "number"}, "teacher is not set"),
        ({"name": "grpo", "teacher": None}, {"reward": "number", "data.teacher_prompt": HINT}, "is for the teacher"),
    ],
)
def test_settings_that_would_not_do_what_they_say_are_refused(method, others, said):
    with pytest.raises(SapwoodError, match=said):
        sapwood.Config(model="m", data="d.jsonl", method={"name": "distill", "teacher": "t", **method}, **others)

"""A user's own loop on the client, held to plain transformers forward passes and torch's AdamW."""

import math
import shutil
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import sapwood
from sapwood import SapwoodError, TrainingClient
from sapwood.models.vision import encoder_of
from sapwood.trees.tree import Branch, Tree
from tests.support import plain, plain_vision, steps, tiny_vision
from tests.support.clients import QUESTION, ROWS, client_of, gradients, odd_loss, plain_logprobs, train_a_little
from tests.support.image_rows import question
from tests.support.tiny import VOCABULARY, make_model, save_model


@pytest.mark.parametrize("seed", range(8))
def test_a_users_loss_has_the_gradient_of_a_plain_forward(tiny_model, seed):
    rng = np.random.default_rng(seed)
    client, twin = client_of(tiny_model, train=steps.random_speed_settings(rng)), make_model()
    trees = [*map(client.render, ROWS), *(plain.random_tree(rng) for _ in range(4))]
    seen = []

    def loss_fn(tree, logprobs):
        seen.append(tree)
        assert [(len(each), each.dtype) for each in logprobs] == [
            (b.trained_count, torch.float32) for b in tree.branches
        ]
        return odd_loss(tree, logprobs)

    first, second = client.forward_backward(trees[:3], loss_fn), client.forward_backward(trees[3:], loss_fn)
    loss = sum(odd_loss(tree, plain_logprobs(twin, tree))[0] for tree in trees)
    loss.backward()
    assert sorted(map(id, seen)) == sorted(map(id, trees))
    assert first["loss"] + second["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert first["tokens"] + second["tokens"] == sum(tree.trained_count for tree in trees)
    expected = plain.gradients(twin)
    plain.assert_same_gradients(gradients(client), expected, 1e-4)
    norm = torch.cat([each.flatten() for each in expected.values()]).norm().item()
    assert client.optim_step() == {"grad_norm": pytest.approx(norm, rel=1e-4)}


def test_steps_are_those_of_adamw_with_clipping_at_the_rate_given(tiny_model):
    client, twin = client_of(tiny_model, train={"adam_epsilon": 1e-4}), make_model()
    trees, adamw = list(map(client.render, ROWS)), torch.optim.AdamW(twin.parameters(), eps=1e-4, weight_decay=0)
    for rate in (None, 5e-3, None):
        client.forward_backward(trees, odd_loss)
        client.optim_step(rate)
        sum(odd_loss(tree, plain_logprobs(twin, tree))[0] for tree in trees).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        adamw.param_groups[0]["lr"] = rate or 1e-3
        adamw.step(), adamw.zero_grad()
    torch.testing.assert_close(client.model.state_dict(), twin.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("packing", [True, False])
def test_forward_keeps_the_order_given_with_prompts_and_repeats_among_the_trees(tiny_model, packing):
    client, twin = client_of(tiny_model, train={"packing": packing, "micro_batch_tokens": 50}), make_model()
    trees = [client.render(row) for row in (ROWS[2], QUESTION, ROWS[0], {"prompt": "a"})]
    trees.append(trees[0])
    actual = client.forward(trees)
    torch.testing.assert_close(actual, [plain_logprobs(twin, tree) for tree in trees], atol=1e-4, rtol=0)
    assert not any(each.requires_grad for row in actual for each in row)
    assert [len(each) for each in client.forward(trees[1:2])[0]] == [0]
    assert client.forward([]) == [] and client.forward_backward([], odd_loss) == {"loss": 0.0}


def test_a_completion_is_scored_under_the_temperature_that_sampled_it(tiny_model):
    client, twin = client_of(tiny_model, rollout={"max_new_tokens": 6}), make_model()
    options = [{"temperature": 0.5}, {"temperature": 1.3, "top_p": 0.8}, {"temperature": 0}]
    completions = [client.sample([QUESTION], n=2, **each)[0][1] for each in options]
    trees = [completion.tree for completion in completions]
    expected = [plain.token_logps(twin, tree.branches, heat) for tree, heat in zip(trees, (0.5, 1.3, 1), strict=True)]
    torch.testing.assert_close(client.forward(trees), expected, atol=1e-4, rtol=0)
    for completion, (logprobs,) in zip(completions, expected, strict=True):
        assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        assert completion.text == client.tokenizer.decode(completion.ids, skip_special_tokens=True)
    prompt = torch.tensor(client.render(QUESTION).branches[0].ids).long()[None]
    assert completions[2].ids == twin.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :].tolist()
    client.forward_backward([completion.tree for completion in completions], lambda tree, logprobs: logprobs[0].sum())
    sum(each.sum() for (each,) in expected).backward()
    plain.assert_same_gradients(gradients(client), plain.gradients(twin), 1e-4)


def test_a_callers_autocast_does_not_change_the_precision(tiny_model):
    client, twin = client_of(tiny_model, **{"model.device": "cpu"}), make_model()
    with torch.autocast("cpu", torch.bfloat16):
        ((completion,),) = client.sample([QUESTION], max_new_tokens=4)
        (actual,) = client.forward([completion.tree])
        client.forward_backward([completion.tree], odd_loss)
    expected = plain_logprobs(twin, completion.tree)
    torch.testing.assert_close([*actual, torch.tensor(completion.logprobs)], expected * 2, atol=1e-4, rtol=0)
    odd_loss(completion.tree, expected)[0].backward()
    plain.assert_same_gradients(gradients(client), plain.gradients(twin), 1e-4)


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", torch.bfloat16)])
def test_a_client_that_is_made_trained_and_loaded_within_a_callers_block_is_the_same(tiny_model, tmp_path, block):
    expected = train_a_little(client_of(tiny_model), 3)
    with block():
        client = client_of(tiny_model)
        actual = train_a_little(client, 2)
        client.save(tmp_path)
        loaded = TrainingClient.load(tmp_path)
    assert actual + train_a_little(loaded, 1) == expected
    assert client.scorer.runner.path == loaded.scorer.runner.path == "fast"


def test_a_callers_default_dtype_changes_no_result_and_is_put_back(tiny_model):
    expected = train_a_little(client_of(tiny_model), 2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        client = client_of(tiny_model)
        assert train_a_little(client, 2) == expected
        assert client.forward([client.render(ROWS[0])])[0][0].dtype == torch.float32
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_seed_decides_a_sample_and_each_call_without_one_has_its_own(tiny_model):
    client, other = (client_of(tiny_model, rollout={"max_new_tokens": 6}) for _ in range(2))

    def ids(client, **options):
        return [tuple(each.ids) for group in client.sample([QUESTION] * 2, n=2, **options) for each in group]

    assert ids(client, seed=1) == ids(client, seed=1) != ids(client, seed=2)
    first, second = ids(client), ids(client)
    assert len({*first, *second}) == 8 and [ids(other), ids(other)] == [first, second]


def test_a_failing_loss_discards_the_whole_steps_gradient(tiny_model):
    client, fresh = (client_of(tiny_model, train={"micro_batch_tokens": 1}) for _ in range(2))
    trees, calls = list(map(client.render, ROWS)), iter(range(2))
    client.forward_backward(trees, odd_loss)
    with pytest.raises(StopIteration):
        client.forward_backward(trees, lambda tree, logprobs: logprobs[0].sum() + next(calls))
    for each in client, fresh:
        each.forward_backward(trees[:1], odd_loss)
    assert client.optim_step() == fresh.optim_step()


def test_a_non_finite_step_is_skipped_and_a_loss_with_no_gradient_is_named(tiny_model, caplog):
    client = client_of(tiny_model)
    trees, before = [client.render(ROWS[0])], deepcopy(client.model.state_dict())
    assert math.isinf(client.forward_backward(trees, lambda tree, logprobs: logprobs[0].sum() + math.inf)["loss"])
    client.optim_step()
    torch.testing.assert_close(client.model.state_dict(), before, atol=0, rtol=0)
    client.forward_backward(trees, lambda tree, logprobs: logprobs[0].sum().detach())
    assert "was skipped" in caplog.text and "No tree's loss had a gradient" in caplog.text
    assert client.optim_step() == {"grad_norm": 0}


def test_a_prompt_among_the_trees_to_train_is_named_once(tiny_model, caplog):
    client = client_of(tiny_model)
    client.forward_backward(map(client.render, ROWS), odd_loss)
    assert "only a prompt" not in caplog.text
    trees = [client.render({"question": "a", answer: "b"}) for answer in ("answer", "my_label")]
    for _ in range(2):
        client.forward_backward(trees, lambda tree, logprobs: logprobs[0].sum())
    assert caplog.text.count("only a prompt") == 1


@pytest.mark.parametrize(
    ("precision", "settings"),
    [
        ("fp32", {}),
        ("bf16", {}),
        ("bf16", {"adapter": {"type": "lora", "dropout": 0.3}}),
        ("fp32", {"adapter": {"type": "adalora", "r": 2}, "train.steps": 4, "train.learning_rate": 0.05}),
        ("fp32", {"adapter": "lora", "model.quantization": "nf4"}),
    ],
)
def test_saving_changes_nothing_and_a_loaded_client_goes_on_alike(tmp_path, precision, settings):
    model = save_model(tmp_path / "base", hidden_size=64, intermediate_size=64)
    unbroken, client = (client_of(model, **settings, **{"model.precision": precision}) for _ in range(2))
    trees = list(map(client.render, ROWS))
    start = client.forward(trees)
    train_a_little(unbroken, 2)
    for _ in range(2):
        train_a_little(client, 1)
        client.save(tmp_path / "saved")
    client.save(tmp_path / "saved")
    loaded, expected = TrainingClient.load(tmp_path / "saved"), train_a_little(unbroken, 2)
    assert [path.name for path in (tmp_path / "saved/checkpoints").iterdir()] == ["step-00000002"]
    for each in client, loaded:
        assert train_a_little(each, 2) == expected
        torch.testing.assert_close(each.forward(trees), unbroken.forward(trees), atol=0, rtol=0)
        torch.testing.assert_close(each.forward(trees, reference=True), start, atol=1e-5, rtol=0)
    assert not torch.allclose(client.forward(trees)[0][0], start[0][0], atol=1e-3)


@pytest.mark.parametrize("adapter", [None, "lora"])
def test_what_is_saved_loads_in_plain_libraries_and_as_a_model(tiny_model, tmp_path, adapter):
    client = client_of(tiny_model, adapter=adapter)
    train_a_little(client, 2)
    client.save(tmp_path)
    tree = client.render(ROWS[0])
    saved = tmp_path / "model"
    twin = PeftModel.from_pretrained(make_model(), saved) if adapter else AutoModelForCausalLM.from_pretrained(saved)
    (expected,) = client.forward([tree])
    torch.testing.assert_close(plain_logprobs(twin, tree), expected, atol=1e-4, rtol=0)
    again = client_of(tmp_path)
    train_a_little(again, 1)
    torch.testing.assert_close(again.forward([tree], reference=True), [expected], atol=1e-4, rtol=0)
    with pytest.raises(SapwoodError, match="started from"):
        again.save(tmp_path)


def test_a_client_goes_on_from_a_runs_checkpoint_and_never_overwrites_the_run(train):
    run = train({"train": {"steps": 2}})
    client = TrainingClient.load(run.output)
    torch.testing.assert_close(client.model.state_dict(), load_file(run.output / "model/model.safetensors"))
    assert (client.step, client.learning_rate) == (2, 1e-3)
    with pytest.raises(SapwoodError, match="never overwritten"):
        client.save(run.output)
    with pytest.raises(SapwoodError, match=r"Pass its \.output"):
        TrainingClient.load(run)


def test_a_reference_whose_files_have_changed_is_refused(tiny_model, tmp_path):
    client = client_of(shutil.copytree(tiny_model, tmp_path / "base"))
    client.save(tmp_path / "saved")
    save_model(tmp_path / "base", seed=1)
    for each in client, TrainingClient.load(tmp_path / "saved"):
        with pytest.raises(SapwoodError, match="no longer the starting model's"):
            each.forward([each.render(ROWS[0])], reference=True)


@pytest.mark.parametrize("is_the_model", [True, False])
def test_a_reference_whose_adapter_was_replaced_is_refused_after_load(tiny_model, tmp_path, is_the_model):
    first, start = client_of(tiny_model, adapter="lora"), str(tmp_path / "start")
    train_a_little(first, 1)
    first.save(start)
    client = client_of(start) if is_the_model else client_of(tiny_model, adapter={"load": {"mine": start}})
    trees = [client.render(ROWS[0])]
    expected = client.forward(trees)
    train_a_little(client, 1)
    client.save(tmp_path / "saved")
    loaded = TrainingClient.load(tmp_path / "saved")
    train_a_little(first, 1)
    first.save(start)
    for each in client, loaded:  # they hold their copies
        torch.testing.assert_close(each.forward(trees, reference=True), expected, atol=1e-5, rtol=0)
    with pytest.raises(SapwoodError, match="start are no longer the starting model's"):
        TrainingClient.load(tmp_path / "saved").forward(trees, reference=True)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_rows_with_images_are_sampled_and_trained_as_by_a_plain_forward(family):
    folder = tiny_vision.folder_of(family)
    client, twin = client_of(folder), plain_vision.stock(folder)
    (group,) = client.sample([client.render({"prompt": question(1)})], n=2, max_new_tokens=4, temperature=0.8)
    client.forward_backward([each.tree for each in group], lambda tree, logprobs: logprobs[0].sum())
    encoder_of(twin).requires_grad_(False)
    banned = client.tokenizer.convert_tokens_to_ids(tiny_vision.CONTROLS[family])
    sum(plain_vision.token_logps(twin, each.tree.branches[0], 0.8, banned).sum() for each in group).backward()
    assert group[0].tree.branches[0].images
    plain.assert_same_gradients(gradients(client), plain.gradients(twin))


def test_rows_are_rendered_as_in_a_file(tiny_model, caplog):
    settings = {"max_length": 48, "style": "chat"}
    rows = [*steps.questions(1), {"prompt": "Hi", "completion": "cat " * 40}]
    client = client_of(tiny_model, data=settings)
    examples = steps.prepare_data(sapwood.Config(model=tiny_model, data={"train": rows, **settings})).train
    caplog.clear()
    for row, example in zip(rows, examples, strict=True):
        assert client.render(row).branches[0].content() == example.tree.branches[0].content()
    assert caplog.text.count("cut at data.max_length=48") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "dpo"}, "would ignore method"),
        ({"train": {"batch_size": 2}}, "would ignore train.batch_size"),
        ({"train.schedule": "cosine"}, "would ignore train.schedule"),
        ({"train.steps": 2}, "only AdaLoRA"),
        ({"adapter": "adalora"}, "Set train.steps"),
        ({"data": "rows.jsonl"}, "would ignore data.train"),
        ({"learning_rate": 1e-3}, "Did you mean train.learning_rate"),
        ({"model.quantization": "nf4"}, "Add adapter=lora"),
        ({"parallel.shard": 2}, "needs 2 processes"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(tiny_model, settings, message):
    with pytest.raises(SapwoodError, match=message):
        TrainingClient(tiny_model, **settings)


def test_mistakes_in_calls_are_named(tiny_model, tmp_path):
    client = client_of(tiny_model)
    trees = [client.render(ROWS[0])]
    mistakes = {
        "Make one with client.render": lambda: client.forward(ROWS),
        "Item 0 is a dict": lambda: client.forward(ROWS[0]),
        "Item 0 is a NoneType": lambda: client.forward(None),
        "Pass its .tree": lambda: client.forward(client.sample([QUESTION], max_new_tokens=1)[0]),
        "one flat list": lambda: client.forward(client.sample([QUESTION], max_new_tokens=1)),
        "outside this model's vocabulary": lambda: client.forward([Tree((Branch.completion([1], [VOCABULARY]),))]),
        "loss_fn is a list": lambda: client.forward_backward(odd_loss, trees),
        "is one checkpoint": lambda: TrainingClient.load(tmp_path / "checkpoints/step-00000001"),
        "holds a completion already": lambda: client.sample(trees),
        "pass the model's context": lambda: client.sample([QUESTION], max_new_tokens=1024),
        "Did you mean temperature": lambda: client.sample([QUESTION], temprature=2),
        "would ignore rollout.group_size": lambda: client.sample([QUESTION], group_size=2),
        "above 0 as n": lambda: client.sample([QUESTION], n=0),
        "no known format": lambda: client.render({"colour": "red"}),
        r"shape \[\d+\]": lambda: client.forward_backward(trees, lambda tree, logprobs: logprobs[0]),
        "returned a float": lambda: client.forward_backward(trees, lambda tree, logprobs: 1.0),
        "not one number": lambda: client.forward_backward(trees, lambda tree, each: (each[0].sum(), {"x": each[0]})),
        "True or False": lambda: client.forward(trees, reference=tiny_model),
        "a folder's path": lambda: client.save(None),
        "0 or more": lambda: client.optim_step(-1),
        "no config.yaml": lambda: TrainingClient.load(tmp_path),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(SapwoodError, match=message):
            mistake()

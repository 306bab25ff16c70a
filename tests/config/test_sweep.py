import math
import random
import shlex

import pytest

from sapwood import SapwoodError
from sapwood.config.fields import takes_one_value
from sapwood.config.load import from_arguments
from sapwood.config.sweep import combinations, settings_with_sweep, split_axes

BASE = "method=dpo model=org/model data=a.jsonl"


def expand(arguments, first=BASE):
    settings, axes = split_axes([settings_with_sweep(shlex.split(f"{first} {arguments}"))])
    return {each.name: each.config for each in combinations(settings, axes)} if axes else None


def test_each_combination_is_the_command_with_its_values_typed_in():
    pool = {
        "train.learning_rate": ["1e-5", "0.0003", "null"],
        "method": ["dpo", "ipo", "simpo"],
        "method.beta": ["0.1", "2"],
        "model": ["org/a", "org/A", "runs/x/../y"],
        "model.quantization": ["null", "nf4"],
        "train.packing": ["true", "false"],
        "train.schedule_options.power": ["1", "2.5"],
        "sweep.data": ["b.jsonl", "[b.jsonl,c.jsonl]"],
        "sweep.train.adam_betas": ["[0.9,0.99]", "[0.8,0.9]"],
        "sweep.adapter.targets": ["q_proj", "[q_proj,v_proj]"],
    }
    rng = random.Random(0)
    for _ in range(12):
        keys = rng.sample(sorted(pool), rng.randint(1, 3))
        swept = expand(" ".join(f"{key}=[{','.join(pool[key])}]" for key in keys))
        typed = [[]]
        for key in keys:
            typed = [[*line, f"{key.removeprefix('sweep.')}={value}"] for line in typed for value in pool[key]]
        assert list(swept.values()) == [from_arguments([*BASE.split(), *line]) for line in typed]
        assert len({name.casefold() for name in swept}) == math.prod(len(pool[key]) for key in keys)
        assert not any("/" in name or name.startswith(".") for name in swept)


@pytest.mark.parametrize(
    "argument",
    [
        "data=[a.jsonl,b.jsonl]",
        "data.eval=[a.jsonl,b.jsonl]",
        "data.ignore=[notes,id]",
        "adapter.targets=[q_proj,v_proj]",
        "train.adam_betas=[0.9,0.95]",
        "model.special_tokens=[a,b]",
        "model.config_overrides.layer_types=[a,b]",
        "adapter.options.modules_to_save=[a,b]",
        "log.trackers=[wandb,tensorboard]",
        "method=grpo reward=[number,length] rollout.stop=[a,b]",
        "method=grpo 'reward={name: number, options: {reasoning_tags: [a, b]}}'",
    ],
)
def test_a_list_that_is_a_settings_own_value_keeps_its_meaning(argument):
    assert expand(argument) is None
    arguments = shlex.split(f"{BASE} {argument}")
    assert type(config := from_arguments(arguments))(**split_axes([settings_with_sweep(arguments)])[0]) == config


def test_rows_and_loaded_models_are_single_values():
    settings = {"data": [{"text": "a"}, {"text": "b"}], "model": [object(), object()]}
    assert not split_axes([settings])[1] and not takes_one_value("train.nothing")


def test_a_folders_name_depends_only_on_its_own_values():
    first = expand("train.learning_rate=[1e-5,1e-4] method.beta=[0.1]")
    assert list(first) == ["beta=0.1+learning_rate=1e-05", "beta=0.1+learning_rate=0.0001"]
    assert first.keys() < expand("method.beta=[0.5,0.1] sweep.train.learning_rate=[0.0001,1,1e-5]").keys()
    (name,) = expand(f"sweep.data=[{'../é/' * 200}] model=[{'x' * 500}]")
    assert len(name.encode()) < 120


def test_an_adapters_settings_apply_only_to_the_runs_that_have_one():
    swept = expand("adapter=[null,lora] adapter.r=[4,8] adapter.alpha=2")
    shapes = {name: config.adapter and (config.adapter.r, config.adapter.alpha) for name, config in swept.items()}
    assert shapes == {"adapter=null": None, "adapter=lora+r=4": (4, 2), "adapter=lora+r=8": (8, 2)}


def test_a_file_sweeps_and_the_command_line_overrides_it(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "sweep:\n  method: [{name: dpo, beta: 0.3}, simpo]\n  data: [b.jsonl, c.jsonl]\n  data.limit: [5]\n"
        "model: org/model\ndata: a.jsonl\ntrain: {steps: [1, 2]}\n"
    )
    assert len(expand("", path)) == 8
    runs = expand("train.steps=7 data.train=d.jsonl", path).values()
    assert [(c.method.name, c.method.beta, c.data.train[0].path, c.data.limit, c.train.steps) for c in runs] == [
        ("dpo", 0.3, "d.jsonl", 5, 7),
        ("simpo", 2.0, "d.jsonl", 5, 7),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.learning_rate=[1e-5,-1]", "run learning_rate=-1: Setting train.learning_rate"),
        ("method=[dpo,sft] method.beta=0.1", "run method=sft: The method sft would ignore method.beta"),
        ("train.steps=[]", "needs a list of values"),
        ("sweep.train.steps=3", "needs a list of values"),
        ("sweep=[1,2]", "needs a setting"),
        ("sweep.train.step=[1,2]", "Did you mean train.steps"),
        ("push=[me/a,me/b]", "push cannot be swept"),
        ("sweep.output=[a,b]", "output cannot be swept"),
        (" ".join(f"train.{key}=[1,2,3,4,5,6,7]" for key in ("seed", "steps", "epochs")), "343 combinations"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises(SapwoodError, match=words):
        expand(arguments)


def test_quoted_system_prompts_are_swept_and_other_brackets_and_quotes_are_text():
    swept = expand("""'data.system=["Be brief.", "Be long."]'""")
    assert [config.data.system for config in swept.values()] == ["Be brief.", "Be long."]
    for text in ("[a] and [b]", '"Bob" is your name'):
        assert from_arguments([*BASE.split(), f"data.system={text}"]).data.system == text

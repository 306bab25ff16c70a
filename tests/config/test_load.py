import pytest

from sapwood import Config, SapwoodError
from sapwood.config.load import from_arguments
from sapwood.config.methods import METHODS
from sapwood.config.overrides import merge
from sapwood.config.train import TrainSettings
from sapwood.methods import BUILDERS

BASE = ["model=m", "data=d.jsonl"]


def test_short_forms_combine_with_overrides_in_any_order():
    arguments = ["method=dpo", "method.beta=0.05", "model.precision=fp32", "data.limit=3", *BASE]
    for order in (arguments, arguments[::-1]):
        config = from_arguments(order)
        assert (config.method.name, config.method.beta, config.model.name) == ("dpo", 0.05, "m")
        assert (config.model.precision, config.data.limit, config.data.train[0].path) == ("fp32", 3, "d.jsonl")


def test_overrides_lie_over_a_file(tmp_path):
    (tmp_path / "run.yaml").write_text("method: {name: dpo, beta: 0.2}\nmodel: m\ndata: d\ntrain: {steps: 9, seed: 1}")
    config = from_arguments(
        [str(tmp_path / "run.yaml"), "method=ipo", "train.steps=null", "train.schedule_options.x=1e-6"]
    )
    assert (config.method.name, config.method.beta, config.train.steps, config.train.seed) == ("ipo", 0.2, None, 1)
    assert config.train.schedule_options == {"x": 1e-6}


@pytest.mark.parametrize(("output", "stop"), [("2026-12-25", "####"), ("007", "Answer:")])
def test_text_that_yaml_would_misread_stays_text(output, stop):
    config = from_arguments([*BASE, f"output={output}", f"rollout.stop={stop}", "rollout.top_k=0"])
    assert (config.output, config.rollout.stop, config.rollout.top_k) == (output, (stop,), None)


def test_a_reward_takes_options_or_is_a_list():
    (reward,) = from_arguments([*BASE, "method=grpo", "reward=regex", "reward.options.pattern=a+"]).reward
    assert (reward.name, reward.options) == ("regex", {"pattern": "a+"})
    config = from_arguments([*BASE, "method=grpo", "reward=[number, {name: length, weight: 0.5}]"])
    assert [reward.weight for reward in config.reward] == [1, 0.5]


@pytest.mark.parametrize("name", METHODS)
def test_recorded_settings_are_valid_input(name):
    reward = {"reward": "number"} if METHODS[name].kind == "prompts" else {}
    method = {"name": name} | {"latent_sft": {"stage": 2}, "distill": {"teacher": "t"}}.get(name, {})
    config = Config(method=method, model="m", data="d.jsonl", **reward)
    assert Config(**config.record()).model_dump() == config.model_dump()


def test_every_method_has_settings_and_a_builder():
    assert METHODS.keys() == BUILDERS.keys()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("method=dpoo", "no method 'dpoo'. Did you mean 'dpo'?"),
        ("method.beta=1", "method: it has no name"),
        ("method=dpo method.betta=1", "no setting method.betta. Did you mean method.beta?"),
        ("method=dpo beta=1", "Did you mean method.beta?"),
        ("method=sft method.beta=1", "sft would ignore method.beta"),
        ("method=orpo method.reference=r", "orpo would ignore method.reference"),
        ("method=ipo method.label_smoothing=0.1", "ipo would ignore method.label_smoothing"),
        ("method=dpo method.reference=r method.reference_free=true", "reference_free would ignore reference"),
        ("method=dpo rollout.group_size=8", "dpo would ignore rollout.group_size"),
        ("method=dpo reward=number", "dpo would ignore reward"),
        ("method=opmd rollout.temperature=0.5", "logged completions"),
        ("method=opmd method.resample=2", "resample would have no effect"),
        ("method=grpo reward=number rollout.group_size=1", "rollout.group_size to 2"),
        ("method=grpo reward=number rollout.temperature=0", "rollout.temperature above 0"),
        ("method=grpo method.kl_target=0.1", "kl_target would have no effect"),
        ("method=kto train.batch_size=1", "train.batch_size to 2"),
        ("lr=1e-5", "Did you mean train.learning_rate?"),
        ("train.learning_rat=1", "Did you mean train.learning_rate?"),
        ("train.max_length=5", "Did you mean data.max_length?"),
        ("data.train.path=x data.train.tims=2", "Did you mean data.train.times?"),
        ("method=grpo reward=number reward.wieght=2", "Did you mean reward.weight?"),
        ("trian.steps=1", "Did you mean train?"),
        ("train.steps=0", "train.steps: input should be greater than 0, not 0"),
        ("train.steps=true", "train.steps: it needs a number"),
        ("train.learning_rate=.nan", "train.learning_rate: input should be a finite number"),
        ("train.schedule=cosin", "'cosine'"),
        ("train.warmup_steps=1 train.warmup_ratio=0.1", "both set"),
        ("train=5", "Setting train"),
        ("model.precision=fp16", "'auto', 'fp32' or 'bf16'"),
        ("format_version=2", "Upgrade Sapwood"),
        ("train.steps", "key=value"),
        ("train.steps=[", "not valid YAML"),
        ("output=~no-such-user/run", "unknown user"),
        ("self=1", "no setting self"),
        ("method=grpo method.beta=0.1", "Did you mean method.kl_coefficient?"),
        ("method=grpo method.epsilon=0.1", "Did you mean method.clip_low?"),
    ],
)
def test_a_mistake_names_the_key_and_the_remedy(arguments, words):
    with pytest.raises(SapwoodError) as raised:
        from_arguments([*BASE, *arguments.split()])
    assert words in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model: m\nmodel: n", "line 2: model is set twice"),
        ("a: [", "line 1"),
        ("- 1", "does not hold"),
        ("data: d", "model is missing"),
    ],
)
def test_a_bad_file(text, words, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(SapwoodError, match=words):
        from_arguments([str(tmp_path / "run.yaml")])


def test_an_image_budgets_short_form_combines_with_its_keys():
    settings = merge({"data": {"image_tokens": 64}}, {"data": {"image_tokens": {"total": 100}}})
    assert settings == {"data": {"image_tokens": {"each": 64, "total": 100}}}


def test_dotted_keys_work_in_any_dict_and_combine_with_short_forms():
    given = {"method.beta": 0.5, "method": "dpo", "model": {"name": "m", "quantization.type": "nf4"}, "data": "a.csv"}
    config = Config(**given, train=TrainSettings(seed=3, steps=1), **{"train.steps": 4, "data.columns.prompt": "q"})
    assert (config.method.name, config.method.beta, config.model.quantization.type) == ("dpo", 0.5, "nf4")
    assert (config.train.seed, config.train.steps) == (3, 4)
    assert (config.data.train[0].path, config.data.columns) == ("a.csv", {"prompt": "q"})
    with pytest.raises(SapwoodError, match=r"no setting train\.stepz\. Did you mean train\.steps"):
        Config(**given, **{"train.stepz": 4})


def test_an_empty_section_holds_no_settings(tmp_path):
    plain = "method: dpo\nmodel: org/model\ndata:\n  train: a.jsonl\n"
    (tmp_path / "plain.yaml").write_text(plain)
    (tmp_path / "empty.yaml").write_text(
        f"{plain}  template_options:\ntrain:\nrollout:\neval:\nlog:\n  # every: 5\nadapter:\n"
    )
    for overrides in ([], ["train.steps=3"], ["log=null"]):
        assert (
            len({repr(from_arguments([str(tmp_path / name), *overrides])) for name in ("plain.yaml", "empty.yaml")})
            == 1
        )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("train: " + "[" * 5000 + "]" * 5000, "more than 50 deep"),
        ("train: " + "{a: " * 5000 + "1" + "}" * 5000, "more than 50 deep"),
        ("train: &a [*a]", "more than 50 deep"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(5000)), "more than 50 deep"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "1,000,000 values"),
        ("train" + ".a" * 400 + ": 1", "more than 50 deep"),
        ("output: 2026-13-45", "month must be"),
    ],
    ids=["lists", "mappings", "cycle", "chain", "doubling", "dots", "date"],
)
def test_yaml_past_a_limit_gets_one_message(text, words, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(SapwoodError, match=words):
        from_arguments([str(tmp_path / "run.yaml")])


def test_an_override_has_the_same_limit():
    with pytest.raises(SapwoodError, match="train: it is nested more than 50 deep"):
        from_arguments(["train=" + "[" * 5000])


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_beside_several_rewards_is_for_none_of_them(order):
    with pytest.raises(SapwoodError, match=r"reward\.weight does not say which of the 2 rewards"):
        from_arguments(["method=grpo", *BASE, *["reward=[number,length]", "reward.weight=0.5"][::order]])

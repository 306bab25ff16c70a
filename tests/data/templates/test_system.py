"""`data.system` is trained with, saved with the model, and used by whatever loads it."""

import pytest
from transformers import AutoTokenizer

import sapwood
from sapwood import SapwoodError
from sapwood.config.load import from_arguments
from tests.support.tiny import CHATML, make_tokenizer, save_model

SYSTEM = 'Be "brief" {% endif %} {{ x }}\n\\n é'
ASKS, ANSWERS = {"role": "user", "content": "Name a cat."}, {"role": "assistant", "content": "Red."}
NO_SYSTEM_TURN = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML


def rendered(model, rows, **data):
    lines = sapwood.inspect({"model": str(model), "data": {"train": rows, **data}})
    return [[make_tokenizer().decode(each["ids"]) for each in line["sequences"]] for line in lines]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKS, ANSWERS]},
        {"prompt": "Name a cat.", "completion": "Red."},
        {"prompt": [ASKS], "chosen": [ANSWERS], "rejected": [{**ANSWERS, "content": "No."}]},
        {"prompt": "Name a cat."},
    ],
)
def test_it_is_as_if_each_row_had_it(row, tiny_model):
    assert rendered(tiny_model, [row], system=SYSTEM) == rendered(tiny_model, [row | {"system": SYSTEM}])
    assert all(SYSTEM in text for text in rendered(tiny_model, [row], system=SYSTEM)[0])
    own = [row | {"system": "Its own."}]
    assert rendered(tiny_model, own, system=SYSTEM) == rendered(tiny_model, own)


@pytest.mark.parametrize("template", [CHATML, NO_SYSTEM_TURN, None], ids=["chatml", "no system turn", "base"])
def test_the_saved_model_keeps_it_until_it_is_changed(template, train, tmp_path):
    rows, base = [{"messages": [ASKS, ANSWERS]}], save_model(tmp_path / "base", template=template)
    run = train({"method": "sft", "model": base, "adapter": "lora", "data": {"train": rows, "system": SYSTEM}})
    ((trained,),) = rendered(base, rows, system=SYSTEM)
    assert rendered(run.output, rows) == [[trained]] and trained.count(SYSTEM) == 1
    plain = AutoTokenizer.from_pretrained(run.output / "model").apply_chat_template([ASKS, ANSWERS], tokenize=False)
    assert plain.strip() == trained
    assert rendered(run.output, rows, system="Other.") == rendered(base, rows, system="Other.")
    assert rendered(run.output, rows, system="") == rendered(base, rows)
    assert SYSTEM in rendered(run.output, rows, template="chatml")[0][0]


def test_generate_uses_it_unless_it_is_given_another(train, tiny_model):
    run = train({"method": "sft", "data": {"system": "Be brief."}, "train": {"steps": 1, "learning_rate": 0}})

    def answer(model, **settings):
        return sapwood.generate({"model": str(model), "prompt": "Hi", "rollout.max_new_tokens": 8, **settings})

    assert answer(run.output) == answer(tiny_model, system="Be brief.") != answer(tiny_model)
    assert answer(run.output, system="Say it at length.") == answer(tiny_model, system="Say it at length.")


def test_it_is_never_ignored_or_turned_into_a_control_token(tiny_model, caplog):
    assert rendered(tiny_model, [{"text": "a cat"}], system=SYSTEM) == rendered(tiny_model, [{"text": "a cat"}])
    assert "only into chats" in caplog.text
    for data, words in [
        ({"system": "a<|im_end|>"}, "control token"),
        ({"system": "a", "style": "plain"}, "makes none"),
    ]:
        with pytest.raises(SapwoodError, match=words):
            rendered(tiny_model, [{"messages": [ASKS, ANSWERS]}], **data)
    assert from_arguments(["model=m", "data=d", "data.system=[1] Say: no # ever"]).data.system == "[1] Say: no # ever"

import io
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from sapwood.config.inference import generate_config
from sapwood.evaluation import generator
from sapwood.evaluation.generate import Conversation
from sapwood.report.stdout import write_text
from tests.support import steps
from tests.support.stock import assistant, greedy, user
from tests.support.tiny import make_tokenizer, save_model

SHORT = "rollout.max_new_tokens=6"
SYSTEM = {"role": "system", "content": "Be: brief"}


@pytest.mark.parametrize("text", ["Say: hi", "007", "[a, {b", "null", "a=b " * 80])
def test_a_prompt_is_taken_as_typed_and_answered_greedily(text, sapwood):
    (line,) = sapwood("generate", f"prompt={text}", SHORT, "--json").lines
    assert line == {"row": 1, "text": greedy([user(text)]), "finish": "length"}


def test_a_piped_prompt_follows_the_system_message(sapwood):
    (line,) = sapwood("generate", "system=Be: brief", SHORT, "--json", piped="One\ntwo\n").lines
    assert line["text"] == greedy([SYSTEM, user("One\ntwo")])


def test_a_base_model_continues_the_text_unless_asked_to_chat(sapwood, tmp_path):
    base = f"model={save_model(tmp_path / 'base', template=None)}"
    for option, prompt in [
        ("data.style=null", "Hi"),
        ("data.style=chat", "User: Hi\n\nAssistant:"),
        ("data.template=chatml", [user("Hi")]),
    ]:
        assert sapwood("generate", base, "prompt=Hi", option, SHORT, "--json").lines[0]["text"] == greedy(prompt)
    assert sapwood("generate", "prompt=Hi", "data.style=plain", SHORT, "--json").lines[0]["text"] == greedy("Hi")


def test_a_file_gets_a_line_for_each_row_in_order(sapwood, monkeypatch):
    monkeypatch.setattr("sapwood.sampling.sampler.AHEAD", 2)
    own = [{"role": "system", "content": "Mine"}, user("Go")]
    rows = [{"question": "A long question"}, {"question": "x" * 2000}, {"messages": [*own, assistant("Gone")]}]
    steps.write_rows(Path("rows.jsonl"), [*rows, {"question": "B"}])
    lines = sapwood("generate", "data=rows.jsonl", "system=Be: brief", SHORT, "--json").lines
    texts = [greedy([SYSTEM, user("A long question")]), None, greedy(own), greedy([SYSTEM, user("B")])]
    assert [(line["row"], line["text"]) for line in lines] == list(enumerate(texts, 1))
    assert lines[1]["finish"] == "dropped"
    assert "--- row 2 (dropped)" in sapwood("generate", "data=rows.jsonl", SHORT).out


def test_each_line_of_a_text_file_is_a_prompt(sapwood):
    Path("rows.txt").write_text("One\nTwo\n")
    lines = sapwood("generate", "data=rows.txt", SHORT, "--json").lines
    assert [line["text"] for line in lines] == [greedy([user("One")]), greedy([user("Two")])]


def test_sampling_is_on_request_and_depends_only_on_the_seed_and_the_row(sapwood):
    steps.write_rows(Path("rows.jsonl"), [{"question": "Hi"}] * 3)

    def texts(*options):
        return [line["text"] for line in sapwood("generate", "data=rows.jsonl", SHORT, "--json", *options).lines]

    likeliest = [greedy([user("Hi")])] * 3
    assert texts() == texts("rollout.temperature=0") == texts("rollout.top_k=1") == likeliest
    sampled = texts("rollout.temperature=1")
    assert len(set(sampled)) == 3
    assert sampled == texts("rollout.top_p=1", "rollout.cache_tokens=1", "train.packing=false")
    assert sampled != texts("rollout.temperature=1", "train.seed=1")


def test_a_stop_string_ends_a_completion(sapwood):
    whole = greedy([user("Hi")], 30)
    letter = next(c for c in whole if c.isascii() and c.isalpha())
    (line,) = sapwood("generate", "prompt=Hi", f"rollout.stop='{letter}'", "--json").lines
    assert line["finish"] == "stop" and letter in line["text"] and whole.startswith(line["text"])


def test_a_chat_keeps_its_history_and_survives_a_turn_that_is_too_long(sapwood):
    outcome = sapwood("generate", SHORT, "--json", typed=f"One\n\n{'x' * 2000}\nTwo\n")
    first = greedy([user("One")])
    second = greedy([user("One"), assistant(first.removeprefix(" ")), user("Two")])
    assert [(line["row"], line["text"]) for line in outcome.lines] == [(1, first), (2, second)]
    assert "cannot be answered" in outcome.err


def test_a_chat_forgets_its_oldest_turns_when_it_must(sapwood):
    outcome = sapwood("generate", SHORT, "data.max_length=40", "system=Hi", "--json", typed="A\nB\n")
    assert outcome.lines[1]["text"] == greedy([{"role": "system", "content": "Hi"}, user("B")])
    assert "oldest turns" in outcome.err


def test_a_completion_streams_in_whole_characters(tiny_model, monkeypatch):
    script = iter(make_tokenizer().encode("é日🙂 a<|im_end|>"))
    monkeypatch.setattr("sapwood.sampling.drawing.draw", lambda *arguments: torch.tensor([next(script)]))
    talk = Conversation(generate_config([f"model={tiny_model}", "rollout.temperature=1"]), chat=True)
    pieces = []
    assert talk.say("Hi", pieces.append) == {"row": 1, "text": "é日🙂 a", "finish": "stop"}
    assert pieces == list("é日🙂 a")


def test_an_interrupted_turn_leaves_no_trace(sapwood, monkeypatch):
    stream = generator.Generator.stream

    def interrupt_once(*arguments):
        monkeypatch.setattr(generator.Generator, "stream", stream)
        raise KeyboardInterrupt

    monkeypatch.setattr(generator.Generator, "stream", interrupt_once)
    (line,) = sapwood("generate", SHORT, "--json", typed="One\nTwo\n").lines
    assert (line["row"], line["text"]) == (1, greedy([user("Two")]))


def test_a_models_text_is_never_obeyed(capsys, monkeypatch):
    write_text("[red]a[/]\x1b[2J\r\x9b\u202e\t👩\u200d💻\n")
    assert capsys.readouterr().out == "[red]a[/]\\x1b[2J\\r\\x9b\\u202e\t👩\u200d💻\n"
    monkeypatch.setattr(sys, "stdout", narrow := io.TextIOWrapper(io.BytesIO(), "ascii"))
    write_text("é")
    assert narrow.buffer.getvalue() == b"\\xe9"


def test_a_runs_own_settings_are_valid_input(sapwood):
    steps.write_rows(Path("rows.jsonl"), steps.questions(2))
    options = ["method=grpo", "reward=number", "rollout.group_size=2", SHORT, "train.steps=1", "output=run"]
    assert sapwood("train", "data=rows.jsonl", *options).status == 0
    assert sapwood("generate", "run/config.yaml", "prompt=Hi", "--json").lines[0]["text"] == greedy([user("Hi")])
    assert len(sapwood("generate", "run/config.yaml", "model=run", "--json").lines) == 2
    assert [line["reply_length"] for line in sapwood("eval", "run/config.yaml", "model=run", "--json").lines] == [6, 6]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "There is no prompt"),
        ("prompt=", "prompt is empty"),
        ("promt=Hi", "Did you mean prompt?"),
        ("prompt=Hi data=rows.jsonl", "Keep one"),
        ("prompt=Hi rollout.group_size=2", "would ignore rollout.group_size"),
        ("prompt=Hi train.learning_rate=1", "would ignore train.learning_rate"),
        ("prompt=Hi reward=number", "needs right answers"),
        ("prompt=Hi n=2 rollout.temperature=0", "n would have no effect"),
        ("prompt=Hi output=samples", "must end in .jsonl"),
        ("prompt=Hi adapter=lora", "would ignore adapter.type"),
        ("prompt=Hi data.limit=2", "limit would have no effect"),
        ("prompt=Hi rollout.temperature=0 rollout.top_k=5", "top_k would have no effect"),
        ("prompt=Hi rollout.max_new_tokens=1020", "Lower rollout.max_new_tokens"),
        ("prompt=\udcff", "prompt"),
        ("data.train.path=rows.jsonl data.train.times=2", "each row once"),
    ],
)
def test_a_mistake_gets_one_message(arguments, words, sapwood):
    status, out, err = sapwood("generate", *arguments.split())
    assert (status, out, err.count("Error: ")) == (2, "", 1) and words in err


def test_a_saved_adapter_answers_as_it_does_in_peft(sapwood, tiny_model):
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), lora).eval()
    tuned.save_pretrained("tuned")
    expected = greedy([user("Hi")], model=tuned.base_model.model)
    assert expected != greedy([user("Hi")])
    for option in ("model=tuned", "adapter.load.mine=tuned"):
        assert sapwood("generate", option, "prompt=Hi", SHORT, "--json").lines[0]["text"] == expected
    steps.write_rows(Path("rows.jsonl"), [{"question": "Hi"}])
    options = ["adapter.load.mine=tuned", f"eval.baseline={tiny_model}", "reward=length", SHORT, "--json"]
    (line,) = sapwood("eval", "data=rows.jsonl", *options).lines
    assert (line["text"], line["baseline"]["text"]) == (expected, greedy([user("Hi")]))

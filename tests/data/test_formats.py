import copy
import json
import random

import pytest

from sapwood.config.data import ROLES
from sapwood.data.formats.convert import LeftOut, convert
from sapwood.data.formats.fields import SPELLINGS
from sapwood.data.records import Record, RowError, Tokens
from tests.support.rows import EXAMPLES, MANUAL, assistant, load, parsed, user

Q, A, B = user("q"), assistant("a"), assistant("b")
SYSTEM = {"role": "system", "content": "s"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": None, "a": 1}}}
TOOL = {"name": "f", "parameters": {"type": "object"}}


def record(row, kind=None, **settings):
    found = parsed(row, kind == "prompts", **settings)
    return convert(found, kind or found.kind)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A]},
        {" Messages ": [{"Role": "User", "Content": "q"}, A], "prompt": "q"},
        {"messages": json.dumps([Q, A])},
        {"messages": repr([Q, A])},
        {"messages": f"[{Q}\n {A}]"},
        {"messages": [user([{"type": "text", "text": "q"}]), assistant("a", tool_calls=None, weight=1)]},
        {"messages": [user([{"type": "text", "value": "q"}], loss_weight=0.0), assistant("a", loss_weight=1.0)]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "tools": "[]"},
        {"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}, "system": ""},
        {"text": "\n\nHuman: q\n\nAssistant: a"},
        {"text": "Human: q\r\n\r\nAssistant: a"},
        {"text": "Human: q\nAssistant: a"},
        {"text": json.dumps([Q, A])},
        {"text": "### Human: q### Assistant: a"},
    ],
)
def test_spellings_of_a_chat(row):
    assert record(row) == Record([], ([Q, A],))


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": "a"},
        {"Instruction": "q", "input": "", "output": "a", "text": "q a"},
        {"input": "q", "output": "a"},
        {"problem": "q", "solution": "a", "answer": "7"},
        {"prompt": [Q], "completion": [A]},
        {"prompt": "q", "completion": [A]},
        {"prompt": "q", "completion": "a", "system": ""},
        {"messages": [Q], "response": "a"},
        {"prompt": json.dumps([Q]), "completion": json.dumps([A])},
        {"prompt": "q", "completion": json.dumps([A])},
        {"prompt": "q", "completion": repr([Q, A])},
        {"question": "q", "answer": "Human: q\n\nAssistant: a", "tools": " "},
    ],
)
def test_spellings_of_a_question_and_answer(row):
    assert record(row) == Record([Q], ([A],))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"prompt": [Q], "chosen": "a", "rejected": "b"},
        {"prompt": [Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A], "score_chosen": 8},
        {"question": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "messages": [Q, A], "chosen": "a", "rejected": "b"},
        {"messages": json.dumps([Q]), "chosen": '{"from": "gpt", "value": "a"}', "rejected": repr(B)},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, B]},
        {"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": B},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " a", "rejected": " b"},
    ],
)
def test_spellings_of_a_pair(row):
    assert record(row) == Record([Q], ([A], [B]))
    assert record(row, "prompts") == Record([Q])


def test_implicit_chats_split_at_a_message():
    longer = assistant("a and more")
    assert record({"chosen": [Q, B, Q, A], "rejected": [Q, B, Q, longer]}) == Record([Q, B, Q], ([A], [longer]))
    assert record({"chosen": [Q, A], "rejected": [Q, A, Q, B]}) == Record([Q], ([A], [A, Q, B]))


@pytest.mark.parametrize(
    ("prompt", "repeated", "expected"),
    [
        ([SYSTEM, Q], [Q], [SYSTEM, Q]),
        ([Q], [SYSTEM, Q], [SYSTEM, Q]),
        ([SYSTEM], [SYSTEM, Q], [SYSTEM, Q]),
        ([user("q ")], [Q], [Q]),
        ([user("p"), B, Q], [Q], [user("p"), B, Q]),
        ([Q], [user("p"), B, Q], [user("p"), B, Q]),
        ([user("p"), B], [Q], [user("p"), B, Q]),
    ],
)
def test_a_prompt_that_the_completions_repeat_in_part_occurs_once(prompt, repeated, expected):
    for given in (prompt, json.dumps(prompt)):
        row = {"prompt": given, "chosen": [*repeated, A], "rejected": [*repeated, B]}
        assert record(row) == Record(expected, ([A], [B]))


@pytest.mark.parametrize("dialogue", ["Human: x\n\nAssistant: y", json.dumps([user("x"), assistant("y")])])
def test_a_dialogue_that_is_asked_for_stays_text(dialogue):
    assert record({"question": "Write one.", "answer": dialogue}) == Record(
        [user("Write one.")], ([assistant(dialogue)],)
    )


def test_a_dialogue_that_is_asked_about_stays_text():
    question = "Human: x\n\nAssistant: y\n\nWho was rude?"
    assert record({"question": question, "answer": "a"}) == Record([user(question)], ([A],))


@pytest.mark.parametrize(
    "flags", [{"weight": 1, "train": False}, {"masked": True}, {"loss_mask": 0}, {"trainable": "false"}]
)
def test_any_flag_can_leave_a_turn_untrained(flags):
    found = record({"messages": [Q, assistant("a", **flags), Q, assistant("b", masked=False)]})
    assert found.completions[0][1::2] == [assistant("a", weight=0), B]


def test_alpaca_with_input_system_and_history():
    row = {"instruction": "do", "input": "this", "output": "a", "system": "s", "history": [["q", "b"]]}
    assert record(row) == Record([SYSTEM, Q, B, user("do\n\nthis")], ([A],))


def test_strings_are_plain_or_chat_by_shape_or_setting():
    assert record({"prompt": "q", "completion": 3}) == Record("q", ("3",))
    assert record({"chosen": "a", "rejected": "b"}) == Record("", ("a", "b"))
    assert record({"prompt": "q", "completion": "a"}, style="chat") == Record([Q], ([A],))
    assert record({"question": "q", "answer": "a"}, style="plain") == Record("q\n", ("a",))


@pytest.mark.parametrize(
    "turns",
    [
        [assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "r"}],
        [
            assistant("", function_call={"name": "f", "arguments": '{"z": null, "a": 1}'}),
            {"role": "function", "content": "r"},
        ],
        [{"from": "function_call", "value": json.dumps(CALL["function"])}, {"from": "observation", "value": "r"}],
        [
            assistant([{"type": "tool_call", "value": json.dumps(CALL["function"])}]),
            {"role": "tool", "content": [{"type": "text", "value": "r"}]},
        ],
        [
            assistant([{"type": "tool_use", "name": "f", "input": {"z": None, "a": 1}}]),
            user([{"type": "tool_result", "content": "r"}]),
        ],
    ],
)
def test_spellings_of_a_tool_call_keep_keys_order_and_nulls(turns):
    found = record({"messages": [Q, *turns], "tools": json.dumps([TOOL])})
    expected = [Q, assistant("", tool_calls=[CALL]), {"role": "tool", "content": "r"}]
    assert json.dumps(found.completions) == json.dumps([expected])
    assert found.tools == [{"type": "function", "function": TOOL}]


def test_weights_reasoning_and_template_options():
    parts = [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}]
    turns = [Q, assistant("a", train=False), Q, assistant(parts, loss_weight=0.5), Q, assistant("a", thinking="r")]
    found = record({"messages": turns, "chat_template_kwargs": {"enable_thinking": False}})
    assert found.completions[0][1::2] == [
        assistant("a", weight=0),
        assistant("a", reasoning_content="r", weight=0.5),
        assistant("a", reasoning_content="r"),
    ]
    assert found.template_options == {"enable_thinking": False}


def test_labels_and_scores():
    assert record({"messages": [Q, B, Q, A], "label": "FALSE"}) == Record([Q, B, Q], ([A],), (0.0,))
    assert record({"prompt": "q", "replies": ["a", "b", "c"], "rewards": [1, None, "0,5"]}) == Record(
        "q", ("a", "c"), (1.0, 0.5)
    )
    assert record({"prompt": "q", "completion": "a", "score": None}) == LeftOut("no completion has a score")


def test_conversions():
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    assert record(pair, "supervised") == Record("q", ("a",))
    assert record(pair, "labelled") == Record("q", ("a", "b"), (1.0, 0.0))
    assert record({"messages": [Q, B, Q, A], "label": 1}, "supervised") == Record([Q, B, Q], ([A],))
    assert record({"messages": [Q, A], "label": 0}, "supervised") == LeftOut("it is labelled bad")
    assert record({"messages": [Q, B, Q, A]}, "prompts") == Record([Q, B, Q])
    assert record({"question": "q", "answer": {"any": ["thing"]}, "label": "algebra"}, "prompts") == Record([Q])


def test_tokenised_rows():
    expected = Record(Tokens((5, 6)), (Tokens((7, 8, 9), (True, False, True)),))
    assert record({"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, -100, 9]}) == expected
    padded = {"input_ids": [0, 5, 6, 7, 8, 9], "attention_mask": [0, 1, 1, 1, 1, 1], "loss_mask": [1, 0, 0, 1, 0, 1]}
    assert record(padded) == expected
    pair = Record(Tokens((5,)), (Tokens((6,)), Tokens((7,))))
    assert record({"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}) == pair
    assert record({"prompt_input_ids": [5], "chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}) == pair


def test_every_part_of_a_tokenised_row_keeps_to_its_masks():
    padded = {"prompt_ids": [0, 5], "chosen_ids": [6, 0], "rejected_ids": [7]}
    masks = {"prompt_attention_mask": [0, 1], "chosen_attention_mask": [1, 0], "rejected_attention_mask": [1]}
    assert record(padded | masks) == Record(Tokens((5,)), (Tokens((6,)), Tokens((7,))))
    expected = Record(Tokens((5, 6)), (Tokens((7, 8), (True, False)),))
    assert record({"prompt_ids": [5, 6], "completion_ids": [7, 8], "completion_mask": [1, 0]}) == expected
    assert record({"input_ids": [5, 6, 7, 8], "assistant_mask": [0, 0, 1, 0]}) == expected
    assert record({"prompt_ids": [5, 6], "input_ids": [5, 6, 7]}) == Record(Tokens((5, 6)), (Tokens((7,), (True,)),))


def test_columns_and_prompt_template():
    row = {"Title": "q", "posts": [{"body": "a"}], "label": "news", "response": "b", "input": "x", "n": None}
    columns = {"completion": "posts.0.body", "label": None}
    assert record(row, columns={"question": "title", **columns}) == Record([Q], ([A],))
    assert record(row, columns={"prompt": "title", **columns}) == Record("q", ("a",))
    assert record(row, columns=columns, prompt_template="{{{title}}}{n} {input}") == Record([user("{q} x")], ([A],))
    assert record({"prompt": "q", "chosen": "a", "rejected": "b"}, columns={"completion": "rejected"}) == Record(
        "q", ("b",)
    )


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"title": "q", "body": "a"}, {}, r"'title', 'body'.*data\.columns"),
        ({"title": "q"}, {"columns": {"text": "titel"}}, "Did you mean 'title'"),
        ({"title": "q"}, {"prompt_template": "{name}"}, "prompt_template names the column 'name'"),
        ({"text": "q", "good": 1}, {"columns": {"label": "good"}}, "label has no place"),
        ({"prompt": "q", "response": "a", "output": "b"}, {}, "both 'response' and 'output'"),
        ({"prompt": "q", "chosen": "a"}, {}, "'rejected' is missing"),
        ({"question": "q", "answer": None}, {}, "'answer' is null"),
        ({"question": "q", "answer": "\ud83c"}, {}, "'answer' holds half"),
        ({"question": "q", "answer": "a", "label": "maybe"}, {}, "neither good nor bad"),
        ({"question": "q", "answer": "a", "score": "1,234"}, {}, "'score' is '1,234'"),
        ({"prompt": "q", "completions": ["a"], "scores": [1, 2]}, {}, "1 completions, but 'scores' has 2"),
        ({"messages": [Q, {"role": "narrator", "content": "a"}]}, {}, r"'messages\[1\]' has the role 'narrator'"),
        ({"messages": [Q, assistant(None)]}, {}, r"'messages\[1\]' has no content"),
        ({"messages": [Q, assistant("a", weight=-1)]}, {}, "weight -1"),
        ({"messages": [user([{"type": "video"}]), A]}, {}, r"content\[0\]' is a part of type 'video'"),
        ({"messages": [Q, A], "videos": ["a.mp4"]}, {}, "'videos' holds media"),
        ({"chosen": [Q, A], "rejected": [user("other"), B]}, {}, "share no prompt"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, {}, "unshifted"),
        ({"input_ids": [1, -2]}, {}, "no token id"),
        ({"input_ids": [1, 2], "prompt_ids": [3]}, {}, "does not begin with 'prompt_ids'"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "completion_mask": [1, 1]}, {}, "Keep one of them"),
        ({"messages": [Q, assistant([{"type": "tool_result", "content": "r"}])]}, {}, "message of its own"),
        (Q, {}, "a single message"),
    ],
)
def test_a_malformed_row_names_its_field(row, settings, message):
    with pytest.raises(RowError, match=message):
        record(row, **settings)


def test_every_format_and_every_example_in_the_manual_trains(tiny_model):
    assert len(EXAMPLES) > 20
    for row in EXAMPLES:
        assert [result.status for result in load(tiny_model, [row]).rows()] == ["ok"], row


@pytest.mark.parametrize(
    ("row", "settings", "warning"),
    [
        ({"instruction": "q", "input": "x", "output": ""}, {}, "'output' is blank"),
        ({"instruction": "", "input": "", "output": "a"}, {}, "'instruction' is blank"),
        ({"question": "q", "chosen": " ", "rejected": "b"}, {}, "'chosen' is blank"),
        ({"messages": [Q, assistant("")]}, {}, "an assistant turn is blank"),
        ({"prompt": "q", "input": "oak", "output": "a"}, {}, "'input' is left out"),
        ({"text": "some", "target": "oak"}, {}, "'target' is left out"),
        ({"prompt": [Q], "history": [["oak", "ash"]], "completion": "a"}, {}, "'history' is left out"),
        ({"messages": [SYSTEM, Q, A], "rule": "oak"}, {"columns": {"system": "rule"}}, "'rule' is left out"),
        ({"chosen": [Q, A], "rejected": [Q, B], "n": 1}, {"prompt_template": "{n}"}, "data.prompt_template has no"),
        ({"prompt": "q", "chosen": "q a", "rejected": "q b"}, {}, "the completion begins with the prompt"),
        ({"prompt": [Q, B], "completion": [A]}, {}, "the prompt ends with an assistant turn"),
        ({"text": "some", "label": 0}, {}, "'label' is trained as the answer to 'text'"),
        ({"text": "Human: q\n\nAssistant: a\n\nAssistant: b"}, {}, "two assistant turns follow each other"),
        ({"text": "some"}, {"style": "chat"}, "data.style=chat has no effect"),
        ({"messages": [Q, A]}, {"style": "plain"}, "data.style=plain has no effect"),
    ],
)
def test_doubtful_rows_are_counted_and_named(tiny_model, caplog, row, settings, warning):
    for _ in ("rendered", "cached"):
        caplog.clear()
        assert len(load(tiny_model, [row] * 3, **settings).train) == 3
        (said,) = caplog.messages
        assert said.startswith(f"data.train, row 1 and 2 later rows: {warning}")


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "", "input": "q", "output": "a"},
        {"prompt": "Do this:\nq", "instruction": "Do this:", "input": "q", "output": "a"},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "answer": "oak"},
        {
            "prompt": "Human: q\n\nAssistant:",
            "chosen": "Human: q\n\nAssistant: a",
            "rejected": "Human: q\n\nAssistant: b",
        },
        {"messages": [Q, A], "prompt": "q", "history": "[]"},
        {"input_ids": [1, 2], "labels": None},
    ],
)
def test_a_column_that_only_repeats_the_row_raises_no_doubt(tiny_model, caplog, row):
    assert load(tiny_model, [row]).train and not caplog.messages


def test_a_source_of_two_styles_gets_a_warning(tiny_model, caplog):
    load(tiny_model, [{"prompt": "q", "completion": "a", "system": "s"}, {"prompt": "q", "completion": "a"}])
    assert "1 of its 2 rows are plain text" in caplog.text


def test_the_manual_lists_every_column_name():
    for role in ROLES:
        assert f"| `{role}` | {', '.join(f'`{name}`' for name in SPELLINGS[role])}" in MANUAL


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = mutated(value[key], rng)
        return value
    return copy.deepcopy(
        rng.choice([None, True, -1, 0.5, "", "x", "[{", "{}", "[[1]]", [], {}, [None], [[]], [Q], A, {"a": []}])
    )


@pytest.mark.parametrize("kind", ["supervised", "pairs", "labelled", "prompts", "scored"])
def test_mutated_rows_are_used_or_dropped_and_never_crash(tiny_model, kind):
    rng = random.Random(0)
    fitting = [row for row in EXAMPLES if kind in ("prompts", parsed(row).kind)]
    sound = rng.choices(fitting, k=100)  # the first rows decide what kind the source holds
    rows = sound + [mutated(copy.deepcopy(rng.choice(fitting)), rng) for _ in range(700)]
    for result in load(tiny_model, rows, kind, skip_malformed=True).rows():
        assert result.reason if result.example is None else kind == "prompts" or result.example.tree.trained_count

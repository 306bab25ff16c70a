"""Completions as each family's models write them, under small templates that have those families' syntax."""

import random
from functools import cache

import pytest

from sapwood.data.records import Record
from sapwood.data.templates import Renderer
from sapwood.data.templates.call_syntax import ToolCall
from sapwood.data.templates.tool_calls import ResponseParser
from sapwood.errors import SapwoodError
from tests.support.rendering import END, byte_level, calls, render, sentencepiece, template, user

HERMES = '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
EACH = "{% for key, value in f.arguments.items() %}"
RAW = "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
GEMMA = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|im_end|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def calling(call, opening="", between="\n", closing="", macros="", lead="''", most=9):
    macro = (
        f"{macros}{{% macro said(m) %}}{{{{ m.content }}}}{{% for c in (m.tool_calls or [])[:{most}] %}}"
        f"{{% set f = c.function %}}{{{{ {opening!r} if loop.first else {between!r} }}}}{call}"
        f"{{{{ {closing!r} if loop.last }}}}{{% endfor %}}{{% endmacro %}}"
    )
    return template("said(m)", before=macro, lead=lead)


TEMPLATES = {
    "qwen": (calling(HERMES), []),
    "none": (template(), []),
    "thinking": (calling(HERMES, lead="'<think>\\n'"), []),
    "qwen_xml": (
        calling(
            f"<tool_call>\n<function={{{{ f.name }}}}>\n{EACH}<parameter={{{{ key }}}}>\n{RAW}\n</parameter>\n"
            "{% endfor %}</function>\n</tool_call>"
        ),
        [],
    ),
    "glm": (
        calling(
            f"<tool_call>{{{{ f.name }}}}{EACH}<arg_key>{{{{ key }}}}</arg_key><arg_value>{RAW}</arg_value>"
            "{% endfor %}</tool_call>"
        ),
        [],
    ),
    "llama": (
        calling('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', most=1),
        ["<|python_tag|>"],
    ),
    "mistral_list": (
        calling('{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]"),
        ["[TOOL_CALLS]"],
    ),
    "mistral": (
        calling("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", between=""),
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "granite_3": (template(before="{{ 'Call with <|tool_call|>.' if tools }}"), ["<|tool_call|>"]),
    "gemma": (
        calling("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>", between="", macros=GEMMA),
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
    "python": (
        calling(
            f"{{{{ f.name }}}}({EACH}{{{{ key }}}}={{{{ value | tojson }}}}{{{{ '' if loop.last else ', ' }}}}"
            "{% endfor %})",
            *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "gpt_oss": (HARMONY, ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"]),
}
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "note": {"type": ["string", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CALL = ToolCall("weather", {"city": "007", "days": 2})
JSON = '{"city": "007", "days": 2}'
OBJECT = f'{{"name": "weather", "arguments": {JSON}}}'


@cache
def family(name):
    source, special = TEMPLATES[name]
    renderer = Renderer(byte_level(source, special=special))
    prompt = render(renderer, Record([user("hi")], tools=TOOLS), "prompts").tree.branches[0].ids
    return renderer, ResponseParser.of(renderer), prompt


def parse_ids(name, ids, tools=TOOLS):
    """The response, after a check that what would have been streamed is never taken back."""
    _, parser, prompt = family(name)
    whole = parser.parse(prompt, ids, tools)
    for count in range(len(ids) + 1):
        part = parser.parse(prompt, ids[:count], tools, is_whole=False)
        assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning) and not part.calls
    return whole


def parse(name, text, tools=TOOLS):
    return parse_ids(name, family(name)[0].tokenizer.encode(text + END), tools)


WRITTEN = [
    ("qwen", f"<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n{OBJECT}\n</tool_call>", "Hm.", "One moment.", 1),
    (
        "qwen",
        f'<tool_call>{{"arguments":{JSON},"name":"weather"}}</tool_call> <tool_call>{OBJECT}</tool_call>',
        "",
        "",
        2,
    ),
    ("none", f"<tool_call>\n{OBJECT}\n</tool_call>", "", "", 1),
    ("thinking", f"Hm.\n</think>\n\n<tool_call>\n{OBJECT}\n</tool_call>", "Hm.", "", 1),
    ("thinking", "Hm, and it was cut", "Hm, and it was cut", "", 0),
    (
        "qwen_xml",
        "Now.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>2</parameter>\n"
        "</function>\n</tool_call>",
        *("", "Now.", 1),
    ),
    (
        "glm",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>007</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value>\n</tool_call>",
        *("", "", 1),
    ),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {JSON}}}', "", "", 1),
    ("llama", '{"name": "Ada", "born": 1815}', "", '{"name": "Ada", "born": 1815}', 0),
    ("mistral_list", f"[TOOL_CALLS][{OBJECT},{OBJECT}]", "", "", 2),
    ("mistral", f"Yes.{f'[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{JSON}' * 2}", "", "Yes.", 2),
    ("granite_3", f"<|tool_call|>[{OBJECT}, {OBJECT}]", "", "", 2),
    ("gemma", '<|tool_call>call:weather{city:<|"|>007<|"|>, days: 2}<tool_call|>', "", "", 1),
    ("python", "<|tool_call_start|>[weather(city='007', days=2)]<|tool_call_end|>Asking.", "", "Asking.", 1),
    (
        "gpt_oss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{JSON}<|call|>",
        *("Hm.", "", 1),
    ),
    (
        "gpt_oss",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>é",
        "Hm.",
        "é",
        0,
    ),
]


@pytest.mark.parametrize(("name", "text", "reasoning", "content", "count"), WRITTEN)
def test_a_completion_as_its_family_writes_it(name, text, reasoning, content, count):
    response = parse(name, text)
    assert (response.reasoning, response.content) == (reasoning, content)
    assert response.calls == [CALL] * count and not response.malformed


def random_value(rng, depth=0):
    text = "".join(rng.choices(['"', "'", "\\", "\n", " ", "{", "}", ")", ",", ":", "é", "1", "</tool_call>"], k=6))
    choices = [text, rng.randint(-9, 9), rng.random() < 0.5, 0.25, None]
    if depth < 2:
        choices += [[random_value(rng, depth + 1)], {"inner": random_value(rng, depth + 1)}]
    return rng.choice(choices)


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_calls_come_back_as_they_were_rendered(name):
    renderer, parser, _ = family(name)
    parser.check()
    assert (parser.warning is not None) == (name == "none")
    rng = random.Random(name)
    for _ in range(8):
        arguments = {key: random_value(rng) for key in rng.sample(["a", "b_c", "d"], rng.randrange(4))}
        types = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
        tools = [{"type": "function", "function": {"name": "get-it", "parameters": {"properties": types}}}]
        count = 1 if name in ("llama", "gpt_oss") else rng.randint(1, 3)
        turn = calls(*[arguments] * count, name="get-it")
        turn["tool_calls"] = [{**call, "id": "abcdefghi"} for call in turn["tool_calls"]]
        branch = render(renderer, Record([user("hi")], ([turn],), tools=tools)).tree.branches[0]
        response = parse_ids(name, branch.ids[branch.trained].tolist(), tools)
        assert response.calls == [ToolCall("get-it", arguments)] * count and not response.content


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>', "JSON is not valid"),
        ("qwen", '<tool_call>{"name": "weather"}</tool_call>', 'with "name" and "arguments"'),
        ("qwen", '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>', "object of arguments"),
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>', "not a JSON value"),
        ("qwen", '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>', "not a JSON value"),
        ("qwen", f"<tool_call>{OBJECT.replace('2', '[' * 60 + ']' * 60)}</tool_call>", "nested too deeply"),
        ("qwen", f"<tool_call>{OBJECT}", "lacks </tool_call>"),
        ("qwen_xml", "<tool_call><function=weather><parameter=city>Oslo</function></tool_call>", "</parameter>"),
        ("llama", '{"name": "weather", "parameters": {"city":', "JSON is not valid"),
        ("mistral", "[TOOL_CALLS]weather{}", "lacks [CALL_ID]ID[ARGS]"),
        ("gemma", "<|tool_call>call:weather{city:Oslo}<tool_call|>", "JSON is not valid"),
        ("python", "<|tool_call_start|>[weather(city=exit())]<|tool_call_end|>", "plain values"),
        ("gpt_oss", "<|channel|>commentary to=functions.weather<|message|>{city}", "JSON is not valid"),
    ],
)
def test_a_malformed_call_is_reported_and_its_text_is_kept(name, text, reason):
    response = parse(name, text)
    (malformed,) = response.malformed
    assert not response.calls and response.content == malformed.text == text and reason in malformed.reason


def test_a_call_that_overflows_pythons_parser_is_malformed():
    renderer, parser, prompt = family("python")
    ids = renderer.tokenizer.encode(f"<|tool_call_start|>[weather(days={'-' * 9000}1)]<|tool_call_end|>")
    assert "plain values" in parser.parse(prompt, ids, TOOLS).malformed[0].reason


def test_a_malformed_call_costs_no_other():
    good, bad = f"<tool_call>{OBJECT}</tool_call>", "<tool_call>" + "[" * 5000
    renderer, parser, prompt = family("qwen")
    response = parser.parse(prompt, renderer.tokenizer.encode(good + bad + good), TOOLS)
    assert response.calls == [CALL] * 2 and response.content == bad == response.malformed[0].text


@pytest.mark.parametrize(("name", "text"), [case[:2] for case in WRITTEN])
def test_no_damage_to_a_completion_raises(name, text):
    renderer, parser, prompt = family(name)
    rng, ids = random.Random(text), renderer.tokenizer.encode(text)
    for _ in range(40):
        start = rng.randrange(len(ids))
        damaged = [*ids[:start], *rng.choices(ids, k=rng.randrange(3)), *ids[start + rng.choice([0, 1, 5, 999]) :]]
        whole, part = (parser.parse(prompt, damaged[:count], TOOLS, is_whole=count is None) for count in (None, start))
        assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning)


def test_with_no_tools_a_call_is_text():
    text = f"<tool_call>\n{OBJECT}\n</tool_call>\n"
    assert parse("qwen", text, tools=None).message == {"role": "assistant", "content": text}
    response = parse("gpt_oss", f"<|channel|>commentary to=functions.weather<|message|>{JSON}", tools=None)
    assert response.message == {"role": "assistant", "content": JSON}


def test_a_value_in_tags_keeps_its_white_space_and_takes_its_type_from_the_schema():
    pairs = {"city": "  None\n", "note": "None", "days": "two", "other": "['a', True]"}
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs.items())
    (call,) = parse("qwen_xml", f"<tool_call>\n<function=weather>\n{written}</function>\n</tool_call>").calls
    assert call.arguments == {"city": "  None\n", "note": None, "days": "two", "other": ["a", True]}


def test_a_template_may_close_its_list_of_calls_only_when_it_has_several():
    source = calling("<call>{{ f.name }}<is>{{ f.arguments | tojson }}</call>{{ '</all>' if loop.index0 }}", "<all>")
    ResponseParser.of(Renderer(byte_level(source))).check()


def test_a_sentencepiece_tokenizer_passes_the_round_trip():
    ResponseParser.of(Renderer(sentencepiece(calling(HERMES)))).check()


@pytest.mark.parametrize(
    "call",
    [
        f"Use {{{{ f.name }}}} with {EACH}{{{{ key }}}} as {{{{ value }}}}, {{% endfor %}}",
        # It looks like a known notation, until an argument is a number.
        f"<c>{{{{ f.name }}}}{EACH}<k>{{{{ key }}}}</k><v>{{{{ value if value is string else '?' }}}}</v>"
        "{% endfor %}</c>",
    ],
)
def test_a_template_whose_calls_do_not_come_back_is_refused_with_a_remedy(call):
    parser = ResponseParser.of(Renderer(byte_level(calling(call))))
    with pytest.raises(SapwoodError, match=r"cannot parse a call .*Saint Denis.*data.template=chatml"):
        parser.check()

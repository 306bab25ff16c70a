"""Jinja passes that respell a chat for a template that cannot take it as it is.

They go in front of the template and are saved with it, so plain transformers renders what was trained.
Each leaves a chat that lacks its feature untouched.
"""

from dataclasses import dataclass
from textwrap import indent
from typing import Literal

Feature = Literal["text", "system", "developer", "definitions", "calls", "results", "images"]


@dataclass(frozen=True)
class TemplatePatch:
    feature: Feature  # the part of a chat that it changes
    source: str
    warning: str | None = None  # set for a fallback; None where it is the template's own spelling


def _each_message(body: str) -> str:
    """A pass in which `body` may replace `message`, or remove the one before from `patched.messages`."""
    return (
        "{%- set adapted = namespace(messages=[], calls=[], count=0) %}\n"
        "{%- for message in messages %}\n"
        f"{indent(body.strip(), '    ')}\n"
        "    {%- set adapted.messages = adapted.messages + [message] %}\n"
        "{%- endfor %}\n"
        "{%- set messages = adapted.messages %}\n"
    )


def _rename(feature: Feature, old: str, new: str, warning: str | None = None) -> TemplatePatch:
    body = f"{{%- set message = dict(message, role='{new}') if message.role == '{old}' else message %}}"
    return TemplatePatch(feature, _each_message(body), warning)


def _on_system_message(body: str) -> str:
    """A pass that moves `tools` into the message `first`, which is made if the chat has no system message."""
    return (
        "{%- if tools %}\n"
        "    {%- if not messages or messages[0].role not in ['system', 'developer'] %}\n"
        "        {%- set messages = [{'role': 'system', 'content': ''}] + messages %}\n"
        "    {%- endif %}\n"
        "    {%- set first = messages[0] %}\n"
        f"{indent(body.strip(), '    ')}\n"
        "    {%- set messages = [first] + messages[1:] %}\n"
        "    {%- set tools = none %}\n"
        "{%- endif %}\n"
    )


def definitions_in_field(name: str) -> TemplatePatch:
    body = f"{{%- set first = dict(first, {name}=tools | tojson) %}}"
    return TemplatePatch("definitions", _on_system_message(body))


def definitions_as_text(explain_calls: bool) -> TemplatePatch:
    usage = (
        r"""\n\nTo call one, write:\n<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>"""
    )
    body = rf"""
{{%- set listing = 'You can call these tools:\n<tools>\n' + tools | map('tojson') | join('\n') %}}
{{%- set listing = listing + '\n</tools>{usage if explain_calls else ""}' %}}
{{%- set first = dict(first, content=first.content + '\n\n' + listing if first.content else listing) %}}"""
    return TemplatePatch(
        "definitions",
        _on_system_message(body),
        "The chat template cannot show tool definitions, so they are listed in the system message.",
    )


def images_as_text(placeholder: str) -> TemplatePatch:
    body = f"""
{{%- if message.content and message.content is not string %}}
    {{%- set text %}}
        {{%- for part in message.content %}}
            {{{{- part.text if part.type == 'text' else '{placeholder}' }}}}
        {{%- endfor %}}
    {{%- endset %}}
    {{%- set message = dict(message, content=text) %}}
{{%- endif %}}"""
    warning = f"The chat template cannot show images, so each is written into its message as {placeholder}."
    return TemplatePatch("images", _each_message(body), warning)


TEXT_AS_PARTS = TemplatePatch(
    "text",
    _each_message("""
{%- if message.content is string %}
    {%- set message = dict(message, content=[{'type': 'text', 'text': message.content}]) %}
{%- endif %}"""),
)

# It calls no `dict`, which llama.cpp's Jinja lacks, since a system prompt brings this into a GGUF's template.
SYSTEM_IN_USER_TURN = TemplatePatch(
    "system",
    _each_message(r"""
{%- if loop.index0 == 1 and message.role == 'user' and messages[0].role == 'system' %}
    {%- set adapted.messages = [] %}
    {%- if messages[0].content %}
        {%- set message = {'role': 'user', 'content': messages[0].content + '\n\n' + message.content} %}
    {%- endif %}
{%- endif %}"""),
    "The chat template has no system turn, so the system message opens the first user turn.",
)

DEVELOPER_AS_SYSTEM = _rename(
    "developer",
    "developer",
    "system",
    "The chat template has no developer turn, so developer messages are written as system messages.",
)

ARGUMENTS_AS_JSON = TemplatePatch(
    "calls",
    _each_message("""
{%- if message.tool_calls %}
    {%- set adapted.calls = [] %}
    {%- for call in message.tool_calls %}
        {%- set arguments = call.function.arguments %}
        {%- set function = dict(call.function, arguments=arguments if arguments is string else arguments | tojson) %}
        {%- set adapted.calls = adapted.calls + [dict(call, function=function)] %}
    {%- endfor %}
    {%- set message = dict(message, tool_calls=adapted.calls) %}
{%- endif %}"""),
)

CALLS_WITH_NULL_CONTENT = TemplatePatch(
    "calls",
    _each_message("""
{%- if message.tool_calls and not message.content %}
    {%- set message = dict(message, content=none) %}
{%- endif %}"""),
)

# Ids have nine characters, which is what Mistral's templates demand. Results answer calls in order.
CALLS_WITH_IDS = TemplatePatch(
    "calls",
    _each_message("""
{%- if message.tool_calls %}
    {%- set adapted.calls = [] %}
    {%- for call in message.tool_calls %}
        {%- set adapted.count = adapted.count + 1 %}
        {%- set adapted.calls = adapted.calls + [dict(call, id=call.id or 'call%05d' % adapted.count)] %}
    {%- endfor %}
    {%- set message = dict(message, tool_calls=adapted.calls) %}
{%- elif message.role == 'tool' and adapted.calls %}
    {%- set call = adapted.calls[0] %}
    {%- set message = dict({'tool_call_id': call.id, 'name': call.function.name}, **message) %}
    {%- set adapted.calls = adapted.calls[1:] %}
{%- endif %}"""),
)

# OLMo 3 takes calls as one string, in Python's syntax.
CALLS_IN_FIELD = TemplatePatch(
    "calls",
    _each_message(r"""
{%- if message.tool_calls %}
    {%- set calls %}
        {%- for call in message.tool_calls %}
            {{- ('' if loop.first else '\n') + call.function.name + '(' }}
            {%- for name, value in call.function.arguments.items() %}
                {{- ('' if loop.first else ', ') + name + '=' + value | tojson }}
            {%- endfor %}
            {{- ')' }}
        {%- endfor %}
    {%- endset %}
    {%- set message = dict(message, function_calls=calls) %}
{%- endif %}"""),
)

CALLS_AS_TEXT = TemplatePatch(
    "calls",
    _each_message(r"""
{%- if message.tool_calls %}
    {%- set text %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls %}
            {{- '\n' if not loop.first or (message.content and message.content[-1] != '\n') else '' }}
            {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} %}
            {{- '<tool_call>\n' + written | tojson + '\n</tool_call>' }}
        {%- endfor %}
    {%- endset %}
    {%- set message = dict(message.items() | rejectattr('0', 'equalto', 'tool_calls'), content=text) %}
{%- endif %}"""),
    "The chat template cannot show tool calls, so they are written as JSON inside <tool_call> tags.",
)

RESULTS_AS_ENVIRONMENT = _rename("results", "tool", "environment")

RESULTS_IN_USER_TURN = TemplatePatch(
    "results",
    _each_message(r"""
{%- if message.role == 'tool' %}
    {%- set text = '<tool_response>\n' + message.content + '\n</tool_response>' %}
    {%- if not loop.first and loop.previtem.role == 'tool' %}
        {%- set text = adapted.messages[-1].content + '\n' + text %}
        {%- set adapted.messages = adapted.messages[:-1] %}
    {%- endif %}
    {%- set message = {'role': 'user', 'content': text} %}
{%- endif %}"""),
    "The chat template cannot show tool results, so they are user turns inside <tool_response> tags.",
)

"""The endpoint of an episode's agent, over a sampler that writes what it is told to."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from sapwood.config.rollout import RolloutSettings
from sapwood.sampling.chat import Chat, ChatFormat
from sapwood.serving.endpoint import Endpoint
from tests.support.rendering import make, user
from tests.support.servers import Reciter, client_of, wait_until

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call>'
ASKED = {"model": "any name", "messages": [user("Add.")], "tools": TOOLS}


@pytest.fixture(scope="module")
def reciting():
    chats = ChatFormat(make(), 2000)

    @contextmanager
    def reciting(text):
        sampler = Reciter(chats.renderer, text)
        with endpoint.open(Chat(chats, sampler, RolloutSettings(), 0)) as url:
            yield any_client.with_options(base_url=url), sampler

    with Endpoint("policy") as endpoint, client_of("http://127.0.0.1") as any_client:
        yield reciting


def test_an_agent_calls_tools_and_its_next_prompt_goes_on_from_the_sampled_ids(reciting):
    with reciting(f"One moment.\n{CALL}\n{CALL}") as (client, sampler):
        assert [model.id for model in client.models.list()] == ["policy"]
        (choice,) = client.chat.completions.create(**ASKED).choices
        first, second = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
        assert first.id != second.id and first.function.name == "add"
        assert json.loads(first.function.arguments) == {"a": 1, "b": "é"}
        results = [{"role": "tool", "tool_call_id": call.id, "content": "2"} for call in (first, second)]
        client.chat.completions.create(**{**ASKED, "messages": [*ASKED["messages"], choice.message, *results]})
    earlier, later = (job.branch().ids.tolist() for job in sampler.jobs)
    assert later[: len(earlier)] == earlier


def test_the_clients_own_accumulator_rebuilds_a_stream_with_reasoning_and_calls(reciting):
    with reciting(f"<think>\nHm é.\n</think>\n\nOne < two.\n{CALL}\n{CALL}") as (client, _):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**ASKED, stream=True):
            state.handle_chunk(chunk)
    (choice,) = state.get_final_completion().choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm é.", "One < two.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": 1, "b": "é"}] * 2


def test_a_request_may_ask_for_one_call_or_none(reciting):
    with reciting(f"{CALL}\n{CALL}") as (client, _):
        message = client.chat.completions.create(**ASKED, parallel_tool_calls=False).choices[0].message
        assert len(message.tool_calls) == 1 and message.content is None
        (choice,) = client.chat.completions.create(**ASKED, tool_choice="none").choices
        assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_a_malformed_call_comes_back_as_text_and_is_named(reciting):
    with reciting(text := CALL.replace("1,", "1")) as (client, _):
        (choice,) = client.chat.completions.create(**ASKED).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert choice.malformed_tool_calls == [{"text": text, "reason": "its JSON is not valid (Expecting ',' delimiter)"}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_job_is_an_error_and_no_empty_answer(reciting, stream):
    with (
        reciting(RuntimeError("no device")) as (client, _),
        pytest.raises(openai.APIError, match="no device") as caught,
    ):
        list(client.chat.completions.create(**ASKED, stream=stream))
    assert caught.value.type == "server_error"


def test_each_episode_has_its_own_url_which_ends_with_it(reciting):
    with reciting("Other.") as (other, _), ThreadPoolExecutor() as pool:
        with reciting(None) as (client, sampler):
            waiting = pool.submit(client.chat.completions.create, **ASKED)
            wait_until(lambda: sampler.jobs)
        assert waiting.exception().status_code == 503 and sampler.jobs[0].is_done
        with pytest.raises(openai.NotFoundError, match="No episode"):
            client.chat.completions.create(**ASKED)
        assert other.chat.completions.create(**ASKED).choices[0].message.content == "Other."
    assert client.base_url.host == "127.0.0.1" and len(client.base_url.path) > 32

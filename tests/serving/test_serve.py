"""`sapwood serve` through the official client, held to plain transformers."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import attrgetter
from urllib.parse import urlsplit

import httpx
import openai
import pytest
import torch
from peft import PeftModel
from tokenizers import decoders
from transformers import AutoModelForImageTextToText

import sapwood
from sapwood.config.serve import serve_config
from sapwood.errors import SapwoodError
from sapwood.runtime import device
from sapwood.serving.app import bind, create_app, running
from sapwood.serving.responses import token_bytes
from sapwood.serving.service import Ticket
from tests.support import pictures, tiny_vision
from tests.support.decoders import plain_logp
from tests.support.rendering import calls, sentencepiece, template
from tests.support.servers import client_of, served, wait_until
from tests.support.tiny import make_model, make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # so the client calls /v1/completions

TOKENIZER = make_tokenizer()
CHAT = [{"role": "user", "content": "A red cat é"}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    settings = "serve.name=tiny", "serve.max_queue=130", "serve.max_request_bytes=200000", "data.system=Be brief."
    with served(tiny_model, *settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with client_of(f"{server[1]}/v1") as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server[1], timeout=120) as http:
        yield http


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "tiny", "messages": CHAT, "max_tokens": 12, **fields})


def complete(client, **fields):
    return client.completions.create(**{"model": "tiny", "prompt": "A red cat", "max_tokens": 12, **fields})


def connect(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port))


def post(connection, fields):
    """Without waiting for the answer."""
    head, body = (
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json",
        json.dumps(fields),
    )
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def test_it_names_its_model(client, http):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 1024) and http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny', and not 'other'"):
        chat(client, model="other")
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="and not 'org/other'"):
        client.models.retrieve("org/other")


def test_a_greedy_chat_is_that_of_transformers_after_the_system_prompt(client):
    response = chat(client, temperature=0, logprobs=True, top_logprobs=3, extra_body=IDS)
    messages = [{"role": "system", "content": "Be brief."}, *CHAT]
    prompt = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = make_model().generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :].tolist()
    (choice,) = response.choices
    assert (response.prompt_token_ids, choice.token_ids, choice.finish_reason) == (prompt, ids, "length")
    assert choice.message.content == TOKENIZER.decode(ids, skip_special_tokens=True)
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    entries, (values, _) = choice.logprobs.content, plain_logp(make_model(), prompt, ids).topk(3)
    assert [top.logprob for each in entries for top in each.top_logprobs] == pytest.approx(values.flatten(), abs=1e-4)
    assert [each.logprob for each in entries] == pytest.approx(values[:, 0], abs=1e-4)
    assert bytes(byte for each in entries for byte in each.bytes).decode(errors="replace") == TOKENIZER.decode(ids)


def test_a_seed_decides_the_choices_and_with_none_they_vary(client):
    for ask in (chat, complete):
        first, again, other, *unseeded = (
            [tuple(choice.token_ids) for choice in ask(client, n=3, seed=seed, extra_body=IDS).choices]
            for seed in (-5, -5, 6, None, None)
        )
        assert first == again and len({*first, *other, *unseeded[0], *unseeded[1]}) == 12


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_adds_up_to_the_whole_response_and_never_shows_a_stop_string(client, seed):
    common = {"seed": seed, "n": 2, "max_tokens": 40, "extra_body": IDS}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for ask, own, text_of, logprobs_of in [
        (chat, True, lambda c: (getattr(c, "delta", None) or c.message).content or "", lambda c: c.logprobs.content),
        (complete, 1, lambda c: c.text, lambda c: c.logprobs.token_logprobs),
    ]:
        text = text_of(ask(client, **common).choices[0])
        stop = next(text[i : i + 2] for i in range(len(text) // 3, len(text)) if "\ufffd" not in text[i : i + 2])
        whole = ask(client, stop=stop, logprobs=own, **common)
        assert (text_of(whole.choices[0]), whole.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
        *chunks, last = ask(client, stop=stop, logprobs=own, **common, **streaming)
        assert last.usage == whole.usage and not last.choices
        for choice in whole.choices:
            pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(map(text_of, pieces)) == text_of(choice)
            assert [token for piece in pieces for token in piece.token_ids] == choice.token_ids
            assert sum(len(logprobs_of(piece)) for piece in pieces) == len(choice.token_ids)
            assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]


def test_the_clients_own_accumulator_rebuilds_each_choice_with_its_log_probabilities(client):
    asked, state = {"n": 3, "seed": 0, "logprobs": True}, openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(client, **asked, stream=True):
        state.handle_chunk(chunk)
    rebuilt, whole = (
        [(c.index, c.message.role, c.message.content, [e.token for e in c.logprobs.content]) for c in response.choices]
        for response in (state.current_completion_snapshot, chat(client, **asked))
    )
    assert rebuilt == whole


@pytest.mark.parametrize("limit", [0, 1])
def test_echo_scores_a_batch_of_prompts_as_a_plain_forward_pass_does(client, limit):
    prompts = [[40, 41, 42, 43, 200, 44], [40], [40, 41, 42, 99]]
    extra = {"return_tokens_as_token_ids": True, "prompt_logprobs": 0, **IDS}
    response = complete(
        client, prompt=prompts, echo=True, logprobs=2, max_tokens=limit, temperature=0, extra_body=extra
    )
    assert response.usage.total_tokens == 11 + 3 * limit
    for prompt, choice in zip(prompts, response.choices, strict=True):
        ids, logprobs = prompt + choice.token_ids, choice.logprobs
        assert logprobs.tokens == [f"token_id:{i}" for i in ids] and len(choice.token_ids) == limit
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is choice.prompt_logprobs[0] is None
        for place, row in enumerate(plain_logp(make_model(), ids[:1], ids[1:])[: len(ids) - 1], 1):
            expected = {f"token_id:{i}": row[i].item() for i in (*row.topk(2).indices.tolist(), ids[place])}
            assert logprobs.top_logprobs[place] == pytest.approx(expected, abs=1e-4)
            # lm-eval finds the greedy tokens by comparing these two for equality.
            assert logprobs.token_logprobs[place] == logprobs.top_logprobs[place][logprobs.tokens[place]]
        scored = [each[str(i)]["logprob"] for i, each in zip(prompt[1:], choice.prompt_logprobs[1:], strict=True)]
        assert scored == logprobs.token_logprobs[1 : len(prompt)]


def test_an_echoed_text_has_its_tokens_and_their_offsets(client):
    (choice,) = complete(client, prompt="é red cat", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.text == "é red cat" and choice.logprobs.text_offset == [0, 1, 1, 5, 6]
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", " red", " ", "cat"]


def test_a_token_keeps_the_space_that_a_decoder_would_drop():
    tokenizer = sentencepiece(template()).backend_tokenizer
    tokenizer.decoder = decoders.Metaspace()
    assert [token_bytes(tokenizer, tokenizer.token_to_id(piece)) for piece in ("▁red", "cat")] == [b" red", b"cat"]


def test_vllms_fields_for_stopping(client):
    ids = complete(client, seed=1, extra_body={"ignore_eos": True, **IDS}).choices[0].token_ids
    (choice,) = complete(client, seed=1, extra_body={"ignore_eos": True, "stop_token_ids": [ids[3]], **IDS}).choices
    assert (choice.token_ids, choice.finish_reason, choice.text) == (ids[:4], "stop", TOKENIZER.decode(ids[:3]))


def test_with_64_clients_at_once_each_gets_what_it_would_have_got_alone(server, client):
    def ask(number):
        extra = {"repetition_penalty": [1, 1.5][number % 5 == 0], "top_k": [0, 7][number % 7 == 0], **IDS}
        fields = {"seed": number, "temperature": number % 3 / 2, "max_tokens": 2 + number % 6, "extra_body": extra}
        text = "A red cat. " * (number % 9) + str(number)
        if number % 2:
            response = complete(client, prompt=text, n=2, logprobs=0, echo=number % 4 == 1, **fields)
            return [(c.token_ids, c.text, c.logprobs.token_logprobs[1:]) for c in response.choices]
        response = chat(client, messages=[{"role": "user", "content": text}], n=2, logprobs=True, **fields)
        return [(c.token_ids, c.message.content, [e.logprob for e in c.logprobs.content]) for c in response.choices]

    service = server[0]
    with ThreadPoolExecutor(64) as pool:
        with service.sampler.paused():  # so that they really are all there at once
            together = pool.map(ask, range(64))
            wait_until(lambda: sum(ticket.places for ticket in service.tickets.copy()) == 128)
            with pytest.raises(openai.RateLimitError, match=r"serve.max_queue=130"):
                chat(client, n=3)
        together = list(together)
    for number, choices in enumerate(together):
        for (*result, logprobs), (*alone, expected) in zip(choices, ask(number), strict=True):
            assert result == alone and logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages_and_its_place(server, stream):
    service, url = server

    def jobs():
        return [job for scheduler in service.sampler.schedulers.values() for job in scheduler.jobs]

    with ExitStack() as held, connect(url) as connection:
        post(connection, {"prompt": "A cat", "n": 4, "max_tokens": 1000, "ignore_eos": True, "stream": stream})
        while len(running := jobs()) < 4 or not service.sampler.schedulers[False].decoder.pages.users:
            held.close()
            held.enter_context(service.sampler.borrowed())
        connection.close()
        wait_until(lambda: not service.tickets)
        assert all(job.is_done and job.drawn < 1000 for job in running)
    wait_until(lambda: not service.sampler.schedulers[False].decoder.pages.users)


def test_an_echoed_batch_lets_others_decode_between_packs_and_ends_when_its_client_hangs_up(tiny_model, monkeypatch):
    checks, check = [], Ticket.check

    def between_packs(ticket):
        if ticket.places == 8:
            checks.append(complete(client, max_tokens=1).usage.completion_tokens)
            if len(checks) == 3:
                connection.close()
                wait_until(lambda: ticket.is_withdrawn)
        check(ticket)

    monkeypatch.setattr(Ticket, "check", between_packs)
    with (
        served(tiny_model, "serve.name=tiny", "train.micro_batch_tokens=32") as (service, url),
        client_of(f"{url}/v1") as client,
        connect(url) as connection,
    ):
        post(connection, {"prompt": [[first] * 30 for first in range(8)], "echo": True, "logprobs": 0})
        wait_until(lambda: checks and not service.tickets)
    assert checks == [1, 1, 1]


@pytest.mark.parametrize(
    ("route", "fields", "status", "param"),
    [
        ("chat/completions", {"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ("chat/completions", {"response_format": {"type": "json_object"}}, 400, "response_format"),
        ("chat/completions", {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", {"best_guess": 1}, 400, "best_guess"),
        ("chat/completions", {"top_logprobs": 2}, 400, "top_logprobs"),
        ("chat/completions", {"temperature": float("nan")}, 400, "temperature"),
        ("chat/completions", {"max_tokens": True}, 400, "max_tokens"),
        ("chat/completions", {"n": 10**9}, 400, "n"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 1024}]}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 99_999}]}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "king\ud800", "content": "a"}]}, 400, None),
        ("chat/completions", {"tools": [{"name": "f", "parameters": json.loads("[" * 600 + "]" * 600)}]}, 400, None),
        ("chat/completions", {"messages": [*CHAT, calls({})]}, 400, None),
        ("chat/completions", {"reasoning_effort": "low"}, 400, None),
        ("completions", {"prompt": [1, 10**30]}, 400, "prompt"),
        ("completions", {"prompt": ["a", [1]]}, 400, "prompt"),
        ("completions", {"prompt": ""}, 400, "prompt"),
        ("completions", {"prompt": "\ud800"}, 400, "prompt"),
        ("completions", {"prompt": [5] * 1024}, 400, "prompt"),
        ("completions", {"logit_bias": {"5": 3}}, 400, "logit_bias"),
        ("completions", {"stop": ["\ud800"]}, 400, "stop.0"),
        ("completions", {"prompt": "a" * 200_000}, 413, None),
        ("embeddings", {}, 404, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_in_openais_form(http, route, fields, status, param):
    body = {**({"messages": CHAT} if "chat" in route else {"prompt": "a"}), **fields}
    response = http.post(f"/v1/{route}", content=json.dumps(body), headers={"content-type": "application/json"})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error"), error


def test_idle_fields_and_extreme_values_are_taken(client):
    idle = {"user": "a", "frequency_penalty": 0.0, "store": False, "logit_bias": {}, "extra_body": {"audio": None}}
    greedy = chat(client, temperature=0, **idle).choices
    assert chat(client, temperature=1e-300).choices == chat(client, top_p=0).choices == greedy
    assert complete(client, prompt=[5] * 1023, max_tokens=10**30).usage.completion_tokens == 1


def test_a_body_that_is_no_json_or_has_no_stated_length(http):
    assert "Content-Type: application/json" in http.post("/v1/completions", data={"prompt": "a"}).text
    assert http.post("/v1/completions", content=iter([b" " * 50_000] * 5)).status_code == 413


def test_with_no_key_a_web_page_is_refused_and_with_one_all_but_health_need_it(server, http):
    for headers in ({"host": "pages.example"}, {"origin": "https://pages.example"}):
        assert http.get("/v1/models", headers=headers).status_code == 403
    assert http.get("/v1/models", headers={"host": "[::1]:80"}).status_code == 200
    with running(create_app(lambda _: server[0], max_bytes=999, key="secret"), bind("127.0.0.1", 0)) as url:
        assert http.get(f"{url}/health").status_code == 200
        with client_of(f"{url}/v1", "secret") as client:
            assert chat(client).choices
            with pytest.raises(openai.AuthenticationError):
                chat(client.with_options(api_key="secre"))


def test_settings_that_cannot_work_are_refused_before_anything_loads(server, monkeypatch):
    monkeypatch.delenv("SAPWOOD_API_KEY", raising=False)
    for setting, message in [
        ("serve.host=0.0.0.0", "SAPWOOD_API_KEY"),
        ("serve.prot=1", "serve.port"),
        ("rollout.group_size=2", "would ignore rollout.group_size"),
    ]:
        with pytest.raises(SapwoodError, match=message):
            serve_config(["model=m", setting])
    monkeypatch.setenv("SAPWOOD_API_KEY", "secret")
    assert serve_config(["model=m", "serve.host=0.0.0.0"]).serve.host == "0.0.0.0"
    with pytest.raises(SapwoodError, match=r"in use. Change serve.port"):
        bind("127.0.0.1", urlsplit(server[1]).port)


def test_of_two_servers_that_load_at_once_on_one_port_the_slower_is_told_so(server):
    app, first = create_app(lambda _: server[0], max_bytes=999), bind("127.0.0.1", 0)
    with first, pytest.raises(SapwoodError, match=r"in use. Change serve.port"), ExitStack() as stack:
        for bound in (first, bind(*first.getsockname())):
            stack.enter_context(running(app, bound))


def test_a_run_with_an_adapter_is_served_in_float32_with_its_settings_as_defaults(train, tmp_path, monkeypatch):
    train({"adapter": "lora", "train": {"steps": 1, "learning_rate": 0.1, "warmup_ratio": 0}})
    monkeypatch.setattr(device, "has_bf16", lambda _: True)
    run, rollout = tmp_path / "run", {"max_new_tokens": 20, "temperature": 0, "repetition_penalty": 1.8}
    prompt = torch.tensor([TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]])
    expected, untrained = (
        model.generate(prompt, max_new_tokens=20, repetition_penalty=1.8)[0, prompt.shape[1] :].tolist()
        for model in (PeftModel.from_pretrained(make_model(), run / "model"), make_model())
    )
    settings = ["model.precision=auto", *(f"rollout.{key}={value}" for key, value in rollout.items())]
    with served(run, *settings) as (service, url), client_of(f"{url}/v1") as client:
        (choice,) = chat(client, model=str(run), max_tokens=None, extra_body=IDS).choices
    assert service.scorer.runner.model.dtype == torch.float32 and choice.token_ids == expected != untrained
    asked = {"model": {"name": str(run), "precision": "fp32"}, "prompt": CHAT[0]["content"], "rollout": rollout}
    assert sapwood.generate(asked)[0]["text"] == choice.message.content


def test_a_default_stop_string_is_cut_as_a_requests_is(tiny_model):
    with served(tiny_model, "serve.name=tiny", "rollout.stop=[e, a, o, t]") as (_, url), client_of(f"{url}/v1") as own:
        for ask, text in ((complete, attrgetter("text")), (chat, attrgetter("message.content"))):
            whole, cut = (text(ask(own, temperature=0, max_tokens=40, stop=s).choices[0]) for s in (["never"], None))
            assert cut == re.split("[eaot]", whole)[0] != whole


def test_an_image_is_taken_as_a_data_url_and_never_from_a_file(tmp_path):
    folder, picture = tiny_vision.folder_of("idefics3"), tiny_vision.picture(0)
    picture.save(path := tmp_path / "picture.png")

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        messages = [{"role": "user", "content": content}]
        return chat(client, messages=messages, max_tokens=1, logprobs=True, temperature=0, extra_body=IDS)

    with served(folder, "serve.name=tiny") as (service, url), client_of(f"{url}/v1") as client:
        (choice,) = ask(pictures.data_uri(picture)).choices
        for name in (str(path), path.as_uri(), f"{url}/health"):
            with pytest.raises(openai.BadRequestError, match=r"names a file|allow_image_urls"):
                ask(name)
    messages = [{"role": "user", "content": [pictures.image(), pictures.text("What?")]}]
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(folder)
        logits = model(**pictures.stock(folder, messages, [picture], prompt=True)).logits[0, -1]
    logits[list(service.renderer.image_processor.control_ids)] = -torch.inf
    assert choice.token_ids == [logits.argmax()]
    assert choice.logprobs.content[0].logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)

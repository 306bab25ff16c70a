"""The client of servers, and the routes of a trainable one."""

from contextlib import closing

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import save
from transformers import AutoModelForCausalLM

from sapwood.config.rollout import RolloutSettings
from sapwood.config.servers import ServerSettings
from sapwood.errors import SapwoodError
from sapwood.sampling import servers as pool
from sapwood.sampling.completions import Request
from sapwood.sampling.remote import RemoteSampler
from sapwood.sampling.servers import Servers
from sapwood.trees.tree import Branch, Distribution
from tests.support import plain
from tests.support.servers import served
from tests.support.vllm import Proxy

PROMPT = np.arange(5, 12, dtype=np.int32)


@pytest.fixture(scope="module")
def frozen(tiny_model):
    with served(tiny_model) as both:
        yield both


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_BACKOFF", 0.0)


def sample(service, urls, settings, seeds=(1, 2)):
    with closing(Servers(urls, "rollout.server")) as servers:
        return RemoteSampler(servers, settings, service.renderer, Distribution()).sample([Request(PROMPT, seeds)])[0]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_p": 0.8}, {"top_k": 3, "stop": list("aeiounrst")}])
def test_a_server_samples_what_the_local_sampler_does(options, frozen):
    (service, url), settings, seeds = frozen, RolloutSettings(max_new_tokens=12, **options), (0, 2**63 - 1, None)
    (expected,) = service.sampler.sample([Request(PROMPT, seeds, settings=settings)])
    with Proxy(url, checks=True) as proxy:
        found = sample(service, [proxy.url], settings, seeds)
    for completion, other in zip(found, expected, strict=True):
        assert (completion.ids, completion.text, completion.truncated) == (other.ids, other.text, other.truncated)
    for completion, other in zip(found[:2], expected, strict=False):
        assert completion.logprobs == pytest.approx(other.logprobs, abs=1e-5)


def test_scores_are_those_of_a_plain_forward(frozen, tiny_model):
    branches = [Branch.of([5, 9, 30, 7, 2], [0, 1, 0, 1, 1]), Branch.completion([8, 8], [100])]
    with Proxy(frozen[1], checks=True) as proxy, closing(Servers([proxy.url], "method.teacher")) as servers:
        found = servers.score(branches)
        assert servers.encode("a red cat") == frozen[0].renderer.tokenizer.encode("a red cat")
        assert servers.model == tiny_model
    expected = plain.token_logps(AutoModelForCausalLM.from_pretrained(tiny_model), branches)
    torch.testing.assert_close(list(map(torch.tensor, found)), list(expected), atol=1e-5, rtol=0)


def test_a_completion_that_is_broken_off_goes_on_and_finds_a_stop_string_across_the_break(frozen):
    service, url = frozen
    (whole,) = sample(service, [url], RolloutSettings(max_new_tokens=12), [None])
    decode = service.renderer.tokenizer.decode
    end = next(i for i in range(4, 12, 2) if "\ufffd" not in decode(whole.ids[i - 1 : i + 1])) + 1
    settings = RolloutSettings(max_new_tokens=12, stop=decode(whole.ids[end - 2 : end]))
    with Proxy(url, lambda path, body: body and body.update(max_tokens=2)) as proxy:
        (cut,) = sample(service, [proxy.url], settings, [None])
    assert (cut.ids, cut.truncated) == (whole.ids[:end], False)


def test_retries_are_bounded_and_go_to_another_server(frozen):
    def failing(path, body):
        return path == "/v1/completions" and (503, {"error": {"message": "out of order"}})

    (service, url), settings = frozen, RolloutSettings(max_new_tokens=2)
    with Proxy(url, failing) as proxy:
        assert len(sample(service, [proxy.url, url], settings, [1])[0].ids) == 2
        assert proxy.paths.count("/v1/completions") == 1
        with pytest.raises(SapwoodError, match=f"failed 6 times, last at {proxy.url}.*503: out of order"):
            sample(service, [proxy.url], settings, [1])
        assert proxy.paths.count("/v1/completions") == 7


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, {"error": {"message": "too long"}}), "gave 400: too long"),
        ((401, {"error": "Unauthorized"}), "SAPWOOD_API_KEY"),
        ((200, {"choices": [{"text": "no ids"}]}), r"as vLLM 0.33 does \(choices.0.token_ids"),
        ((200, {"choices": [{"token_ids": [1, 2], "logprobs": {"token_logprobs": [-1]}}]}), "for each token"),
    ],
)
def test_a_refusal_or_a_strange_answer_is_named_and_not_tried_again(answer, message, frozen):
    with Proxy(frozen[1], lambda path, body: path == "/v1/completions" and answer) as proxy:
        with pytest.raises(SapwoodError, match=message):
            sample(frozen[0], [proxy.url], RolloutSettings(), [1])
        assert proxy.paths.count("/v1/completions") == 1


def test_the_key_comes_from_the_environment(tiny_model, monkeypatch):
    monkeypatch.setenv("SAPWOOD_API_KEY", "right")
    with served(tiny_model, "serve.trainable=true") as (_, url):
        assert httpx.post(f"{url}/pause", trust_env=False).status_code == 401
        with closing(Servers([url], "rollout.server")) as servers:
            assert servers.model == tiny_model
        monkeypatch.setenv("SAPWOOD_API_KEY", "wrong")
        with pytest.raises(SapwoodError, match="Set the variable SAPWOOD_API_KEY"):
            Servers([url], "rollout.server")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"server": "localhost:8000"}, "is no address"),
        ({"server": "http://a:1,http://b:1"}, "is no address|Port"),
        ({"server": "http://me:secret@a:1"}, "takes no key"),
        ({"server": ["http://a:1", "http://a:1/v1/"]}, "twice"),
        ({"max_staleness": 2}, "no server is set"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        ServerSettings(**given)


def test_a_trainable_server_takes_only_whole_safetensors_updates(tiny_model, tmp_path):
    with served(tiny_model, "serve.trainable=true") as (_, url), httpx.Client(base_url=url, trust_env=False) as http:

        def refusal(route, **request):
            response = http.post(route, **request)
            return f"{response.status_code} {response.json()['error']['message']}"

        norm = {"model.norm.weight": torch.ones(32)}
        assert refusal("/update_weights", content=save(norm)).startswith("409")
        assert "/pause first" in refusal("/start_weight_update")
        torch.save(norm, tmp_path / "adapter_model.bin")
        pickled = {"lora_name": "mine", "lora_path": str(tmp_path)}
        assert "no adapter_model.safetensors" in refusal("/v1/load_lora_adapter", json=pickled)
        for route in ("/pause", "/start_weight_update"):
            http.post(route).raise_for_status()
        assert "safetensors" in refusal("/update_weights", content=(tmp_path / "adapter_model.bin").read_bytes())
        assert "of shape [3]" in refusal("/update_weights", content=save({"model.norm.weight": torch.ones(3)}))
        assert refusal("/update_weights", content=bytes(10**6)).startswith("413")
        http.post("/update_weights", content=save(norm)).raise_for_status()
        assert "did nothing to 20 of the weights" in refusal("/finish_weight_update")
        assert "half updated" in refusal("/resume")

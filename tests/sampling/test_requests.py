"""What a request may ask of the sampler, and waiting for it from asyncio."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from sapwood.config.rollout import RolloutSettings
from sapwood.errors import SapwoodError
from sapwood.sampling import scheduler
from sapwood.sampling.awaiting import completed, progress
from sapwood.sampling.completions import Request
from tests.support.decoders import assert_decoded_plainly, plain_logp, sampler_of
from tests.support.simulated_cuda import CUDA, simulated_cuda
from tests.support.tiny import make_model

PROMPT = np.arange(40, 140, dtype=np.int32)
ENDLESS = RolloutSettings(max_new_tokens=900)


def mixed_requests():
    return [
        Request(
            PROMPT[: 100 - top],
            [None, 1 + top],
            settings=RolloutSettings(max_new_tokens=14 + top, temperature=0.7, repetition_penalty=penalty),
            top_logprobs=top,
            stop_ids=(),
        )
        for penalty, top in [(1.0, 3), (3.0, 0), (0.5, 1)]
    ]


@torch.no_grad()
def assert_as_transformers(requests, groups):
    model = make_model()
    for request, group in zip(requests, groups, strict=True):
        penalise = RepetitionPenaltyLogitsProcessor(request.settings.repetition_penalty)
        for seed, completion in zip(request.seeds, group, strict=True):
            ids, start = completion.ids, len(request.prompt)
            assert len(ids) == request.settings.max_new_tokens
            text = torch.tensor([[*request.prompt, *ids]]).long()
            logits, uniforms = model(text).logits[:, start - 1 :], np.random.default_rng(seed).random(len(ids))
            for place, token in enumerate(ids):
                row = (penalise(text[:, : start + place], logits[:, place])[0].double() / 0.7).softmax(-1)
                if seed is None:
                    assert token == row.argmax()
                else:
                    assert row[:token].sum() - 1e-4 <= uniforms[place] <= row[: token + 1].sum() + 1e-4
            logp = plain_logp(model, request.prompt, ids, 0.7)
            assert completion.logprobs == pytest.approx(logp[range(len(ids)), ids].tolist(), abs=3e-4)
            assert completion.entropy == pytest.approx((-logp.exp() * logp).sum(-1).tolist(), abs=3e-4)
            values, likeliest = logp.topk(request.top_logprobs)
            assert [token for top in completion.top for token in top] == likeliest.flatten().tolist()
            assert [p for top in completion.top for p in top.values()] == pytest.approx(values.flatten(), abs=3e-4)


def test_a_penalty_and_top_tokens_are_those_of_transformers_for_each_request_of_a_batch():
    requests = mixed_requests()
    assert_as_transformers(requests, sampler_of(make_model(), cache_tokens=256).sample(requests))


def test_on_a_gpu_they_cost_no_further_read_and_survive_running_out_of_memory(monkeypatch):
    requests, steps = mixed_requests(), []

    def choose(logits, jobs, own=scheduler.choose):
        chosen = own(logits, jobs)
        steps.append(max(job.drawn - len(job.completion.ids) for job in jobs))
        if len(steps) == 12:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return chosen

    monkeypatch.setattr(scheduler, "choose", choose)
    with simulated_cuda():
        groups = sampler_of(make_model().to(CUDA)).sample(requests)
    assert_as_transformers(requests, groups)
    assert steps[:9] == [*range(scheduler.STEPS_TO_A_READ), 0]


def test_a_request_may_have_stop_tokens_of_its_own():
    sampler = sampler_of(make_model())
    ((whole,),) = sampler.sample([Request(PROMPT, [3], stop_ids=())])
    ((stopped,),) = sampler.sample([Request(PROMPT, [3], stop_ids=[whole.ids[4]])])
    assert whole.truncated and not stopped.truncated and stopped.ids == whole.ids[: whole.ids.index(whole.ids[4]) + 1]


def test_many_tasks_wait_with_no_thread_of_their_own():
    sampler, threads = sampler_of(make_model()), set()

    async def ask(seed):
        completion = await completed(sampler, *sampler.submit(Request(PROMPT[: 1 + seed], [seed])))
        threads.update(threading.enumerate())
        return completion

    async def ask_all():
        return await asyncio.gather(*map(ask, range(20)))

    with sampler.serving():
        before, completions = set(threading.enumerate()), asyncio.run(ask_all())
    assert threads <= before
    for seed, completion in enumerate(completions):
        assert_decoded_plainly(make_model(), PROMPT[: 1 + seed], seed, completion, sampler.settings)


def test_progress_grows_and_ends_and_a_cancelled_task_cancels_its_job():
    sampler = sampler_of(make_model(), stops=())

    async def watch():
        jobs = sampler.submit(Request(PROMPT, [1, 2]))
        events = [event async for event in progress(sampler, jobs, each_token=True)]
        for index in range(2):
            *counts, last = [count for own, count in events if own == index]
            assert last is None and counts == sorted(set(counts))
        with sampler.paused():
            (job,) = sampler.submit(Request(PROMPT, [1]))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(completed(sampler, job), 0.01)
        assert job.is_done and not job.watchers and not job.completion.ids

    with sampler.serving():
        asyncio.run(watch())


def test_a_step_that_fails_reaches_whoever_awaits_it():
    sampler = sampler_of(make_model())
    sampler.sample([Request(PROMPT, [1])])
    with torch.no_grad():
        sampler.scorer.runner.model.lm_head.weight.fill_(torch.nan)
    with sampler.serving(), pytest.raises(SapwoodError, match="not finite"):
        asyncio.run(completed(sampler, *sampler.submit(Request(PROMPT, [1]))))


def test_borrowing_the_model_stops_the_jobs_and_keeps_their_cache_and_all_can_be_cancelled():
    sampler = sampler_of(make_model(), stops=())
    jobs = sampler.submit(Request(PROMPT, [1, 2], settings=ENDLESS))
    next(stream := sampler.stream(jobs[0]))
    kept = dict(sampler.schedulers)
    with sampler.borrowed():
        other = threading.Thread(target=sampler.result, args=(jobs[1],))
        drawn = jobs[1].drawn
        other.start()
        other.join(0.05)
        assert jobs[1].drawn == drawn and sampler.schedulers == kept
    sampler.cancel_all()
    other.join()
    stream.close()
    assert all(job.is_done and len(job.completion.ids) < 900 for job in jobs)

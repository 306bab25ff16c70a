"""Servers in the test's own process."""

import threading
import time
from contextlib import contextmanager, nullcontext

import openai

from sapwood.config.serve import serve_config
from sapwood.sampling.completions import Completion, Job
from sapwood.sampling.sampler import Sampler
from sapwood.serving.app import bind
from sapwood.serving.run import load_service, serving


@contextmanager
def served(model, *settings):
    """What `sapwood serve model=... SETTINGS` runs, on a free port: the service and its URL."""
    service = load_service(serve_config([f"model={model}", "model.precision=fp32", *settings]))
    with serving(service, bind("127.0.0.1", 0)) as url:
        yield service, url


def client_of(base_url, key="none"):
    return openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=120)


def wait_until(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Reciter(Sampler):
    """Whatever it is asked, it writes `text` a token at a time and stops. With None it never ends."""

    def __init__(self, renderer, text=None):
        self.renderer, self.text, self.jobs = renderer, text, []

    def submit(self, request):
        jobs = [Job(request, seed, request.settings, Completion(request.branch)) for seed in request.seeds]
        self.jobs += jobs
        for job in jobs if self.text is not None else ():
            threading.Thread(target=self._write, args=(job,)).start()
        return jobs

    def _write(self, job):
        if isinstance(self.text, Exception):
            return job.finish(self.text)
        for token in [*self.renderer.tokenizer.encode(self.text, add_special_tokens=False), self.renderer.end_ids[0]]:
            job.completion.logprobs.append(-1.0)
            job.completion.ids.append(token)
            job.notify()
            time.sleep(0.0005)
        job.completion.truncated = False
        return job.finish()

    def cancel(self, job):
        if not job.is_done:
            job.finish()

    def result(self, job):
        wait_until(lambda: job.is_done)
        if job.error:
            raise job.error
        return job.completion

    def serving(self):
        return nullcontext()

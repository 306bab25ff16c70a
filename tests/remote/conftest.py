import pytest

import sapwood
from tests.support import steps
from tests.support.servers import served


@pytest.fixture(scope="package")
def url(tiny_model):
    """A trainable server that runs share. Each starts by replacing the weights that the last one left."""
    with served(tiny_model, "serve.trainable=true") as (_, url):
        yield url


@pytest.fixture
def settings(tiny_model, tmp_path):
    def settings(*layers, output="run"):
        common = {"method": {"name": "grpo", "kl_every": None}, "model": tiny_model, "output": str(tmp_path / output)}
        common |= {"data": steps.questions(6), "reward": steps.varied}
        train = {"steps": 3, "batch_size": 2, "learning_rate": 1e-3}
        rollout = {"group_size": 3, "max_new_tokens": 4, "log_groups": 9}
        return steps.settings(common, {"train": train, "rollout": rollout}, *layers)

    return settings


@pytest.fixture
def train(settings):
    return lambda *layers, output="run", callbacks=(): sapwood.train(settings(*layers, output=output), callbacks)

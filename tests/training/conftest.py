import pytest

import sapwood
from tests import steps


@pytest.fixture
def train(tiny_model, tmp_path):
    """Trains DPO on ten pairs, in steps of four, with any settings laid over that."""

    def train(*layers, output="run"):
        common = {"method": "dpo", "model": tiny_model, "data": steps.pairs(10), "output": tmp_path / output}
        return sapwood.train(steps.settings(common, {"train": {"batch_size": 4, "learning_rate": 1e-3}}, *layers))

    return train

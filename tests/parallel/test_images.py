"""Processes stay in step when some have an image to encode and others have not."""

import pytest

from tests.methods.test_images import ONLINE, ROWS
from tests.parallel.test_same import check
from tests.tiny_vision import folder_of


@pytest.mark.parametrize(
    ("family", "train_vision", "method", "shape"),
    [("qwen2_5_vl", True, "dpo", "pairs"), ("idefics3", False, "grpo", "prompts")],
)
def test_shards_learn_from_images_what_one_process_does(settings, family, train_vision, method, shape):
    model, rows = {"name": folder_of(family), "train_vision": train_vision}, [ROWS[shape](i) for i in range(3)]
    run = {"method": method, "model": model, "data": {"train": rows, "eval": None}, "train": {"batch_size": 2}}
    check(settings, 2, {"shard": 2}, run, ONLINE if method == "grpo" else {})

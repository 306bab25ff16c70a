"""Pushing to a branch, and as training ends."""

import pytest

import sapwood
from sapwood import SapwoodError
from tests.support.hub_stand_in import serving

SFT = {"method": "sft", "train": {"steps": 2}}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path / "hub") as hub:
        yield hub


def test_a_push_to_a_branch_leaves_main_alone(hub, tiny_model, tmp_path):
    hub.files["me/out"], hub.private["me/out"] = (main := {"pytorch_model.bin": b"old", "LICENSE": b""}).copy(), True
    for to in ("first", "again"):
        folder = sapwood.export(tiny_model, tmp_path / to, push="me/out", branch="v1")
        assert hub.branches["me/out", "v1"].keys() == {"LICENSE", *(path.name for path in folder.iterdir())}
    assert hub.files["me/out"] == main
    with pytest.raises(SapwoodError, match="--branch is for --push"):
        sapwood.export(tiny_model, tmp_path / "none", branch="v1")


def test_a_gguf_joins_the_safetensors(hub, tiny_model, tmp_path):
    sapwood.export(tiny_model, tmp_path / "plain", push="me/out")
    sapwood.export(tiny_model, tmp_path / "gguf", push="me/out", format="gguf")
    assert hub.files["me/out"].keys() >= {"model.gguf", "model.safetensors", "config.json"}


def test_a_run_pushes_its_model_once_it_has_finished(hub, train, tmp_path):
    layer = SFT | {"adapter": "lora", "push": {"repo": "me/out", "branch": 7}}
    train(layer, callbacks=[lambda line: True])
    assert hub.branches == {("me/out", "7"): {}} and hub.private["me/out"]
    run, pushed = train(layer), hub.branches["me/out", "7"]
    assert pushed["adapter_model.safetensors"] == (run.output / "model/adapter_model.safetensors").read_bytes()
    assert b"`sft` for 2 steps" in pushed["README.md"]
    assert not [name for name, content in pushed.items() if str(tmp_path.parent).encode() in content]


def test_a_refusal_comes_before_training_and_a_failed_push_can_be_repeated(hub, train, tmp_path):
    with pytest.raises(SapwoodError, match="Cannot push to me/forbidden"):
        train(SFT, {"push": "me/forbidden"})
    assert not (tmp_path / "run").exists()
    hub.fault = lambda request: 400 if "/commit/" in request else None
    with pytest.raises(SapwoodError, match="is whole in"):
        train(SFT, {"push": "me/out"})
    hub.fault = lambda request: None
    run = train(SFT, {"push": "me/other"})
    assert hub.files["me/other"]["model.safetensors"] == (run.output / "model/model.safetensors").read_bytes()

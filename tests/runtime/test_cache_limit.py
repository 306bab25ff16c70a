import gc
import os
import random
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from sapwood import SapwoodError
from sapwood.cli import app
from sapwood.runtime import cache_limit
from sapwood.runtime.caches import FeatureCache, TensorCache
from sapwood.runtime.hashing import digest
from tests.support import steps


def add(cache, name, size, used, kind="scores"):
    (entry := cache / kind / digest(name)).mkdir(parents=True)
    (entry / "file").write_bytes(bytes(size))
    os.utime(entry, (used, used))
    return entry


def on_disk(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def test_the_least_recently_used_go_first_and_nothing_else_is_touched(cache, tmp_path):
    old, middle, new = (add(cache, str(used), 1000, used) for used in (1, 2, 3))
    (cache / "scores/notes.txt").write_text("mine")
    (tmp_path / "kept").write_text("mine")
    (cache / "scores" / digest("link")).symlink_to(tmp_path)
    cache_limit.Claim(old)  # a use that has ended
    cache_limit.prune(2500)
    assert [each.exists() for each in (old, middle, new)] == [True, False, True]
    assert cache_limit.prune(0) == 0
    assert [path.name for path in (cache / "scores").iterdir()] == ["notes.txt"] and (tmp_path / "kept").exists()


def test_another_processs_entry_stays_until_that_process_dies(cache):
    entry = add(cache, "a", 1000, 1)
    code = (
        "import pathlib, sys; from sapwood.runtime.cache_limit import Claim\n"
        "claim = Claim(pathlib.Path(sys.argv[1])); print('torch' in sys.modules, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, entry], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.readline() == b"False\n"
        assert cache_limit.prune(0) == 1000 and cache_limit.in_use() == {("scores", entry.name)}
        user.kill()
    assert cache_limit.prune(0) == 0 and not entry.exists() and not list(cache.glob("users/*"))


def test_writers_keep_the_cache_under_its_limit_and_their_own_entries_whole(cache, monkeypatch):
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "20kB")
    rng, live = random.Random(0), TensorCache(f"teacher/{digest('live')}")
    live.put("first", torch.ones(100))
    for run in range(15):
        writer, sizes = TensorCache(f"teacher/{digest(str(run))}"), [rng.randrange(1, 500) for _ in range(4)]
        for index, size in enumerate(sizes):
            writer.put(str(index), torch.ones(size))
            assert on_disk(cache) <= 20_000
        assert [len(writer.get(str(index))) for index in range(4)] == sizes
    assert len(live.get("first")) == 100 and on_disk(cache) > 10_000


def test_features_stop_at_the_limit_and_a_teachers_states_pass_it(cache, monkeypatch, caplog):
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "10kB")
    features, states = FeatureCache(digest("encoder")), TensorCache(f"teacher/{digest('teacher')}")
    for store in (features, states):
        for key in "abcd":
            store.put(key, torch.ones(1000))
    assert [sum(store.get(key) is not None for key in "abcd") for store in (features, states)] == [2, 4]
    assert caplog.text.count("SAPWOOD_CACHE_LIMIT") == 1


def test_a_live_run_keeps_all_that_it_uses(train, cache, monkeypatch):
    stale, kinds = add(cache, "stale", 1000, 1), []
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "500")

    def prune(line):
        before = on_disk(cache)
        assert cache_limit.prune(0) == before
        kinds.append(sorted(each.kind for each in cache_limit.entries()))

    train({"train": {"steps": 2}, "data": {"eval": steps.pairs(2, start=20)}}, callbacks=[prune])
    assert kinds[-1] == ["scores", "trees", "trees"] and not stale.exists()
    gc.collect()
    assert cache_limit.prune(0) == 0


def test_the_command_shows_and_prunes(cache, monkeypatch):
    def sapwood(*arguments):
        return " ".join(CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False).output.split())

    assert sapwood() == f"{cache} holds 0 B, of at most 50 GiB."
    entries = [add(cache, str(used), 2048, used, "trees") for used in (1, 2, 3)]
    claim = cache_limit.Claim(entries[0])
    assert "trees/ Rendered rows 3 1 6 KiB now" in sapwood()
    assert sapwood("prune", "--to", "5KiB") == "Removed 2 KiB. That leaves 4 KiB." and not entries[1].exists()
    assert "leaves 2 KiB, which runs are using" in sapwood("prune")
    del claim
    assert sapwood("prune") == "Removed 2 KiB. That leaves 0 B."
    with pytest.raises(SapwoodError, match="--to needs a size"):
        sapwood("prune", "--to", "-1")
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "lots")
    with pytest.raises(SapwoodError, match="SAPWOOD_CACHE_LIMIT needs a size"):
        sapwood()

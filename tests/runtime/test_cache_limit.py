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
    (entry / ("rows.arrow" if kind == "trees" else f"{digest(name)}.json")).write_bytes(bytes(size))
    os.utime(entry, (used, used))
    return entry


def on_disk(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


def test_the_least_recently_used_go_first(cache):
    old, middle, new = (add(cache, str(used), 1000, used) for used in (1, 2, 3))
    cache_limit.Claim(old)  # a use that has ended
    cache_limit.prune(2500)
    assert [each.exists() for each in (old, middle, new)] == [True, False, True]
    assert cache_limit.prune(0) == 0 and not list(cache.glob("scores/*"))


def test_other_files_are_never_touched_even_if_hashes_name_them(cache):
    a, b, c, link = map(digest, "abcd")
    names = ["scores/notes.txt", f"scores/{a}/summary.json", f"scores/{b}", f"features/{a}/{b}", f"features/{a}/x.npy"]
    names += [f"teacher/{a}/{b}/{c}", f"digests/{a}", f"digests/{b}/{c}", "users/ann.v1.0.lock", f"mine/{a}.json"]
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("mine" * 100)
    (cache / "scores" / link).symlink_to(cache / "mine")
    add(cache, "ours", 1000, 1)
    assert len(cache_limit.entries()) == 1 and cache_limit.prune(0) == 0
    assert {(cache / name).read_text() for name in [*names, f"scores/{link}/{a}.json"]} == {"mine" * 100}


def test_another_processs_entry_stays_until_that_process_dies(cache):
    entry = add(cache, "a", 1000, 1)
    code = (
        "import os, pathlib, sys; from sapwood.runtime.cache_limit import Claim\n"
        "claim = Claim(pathlib.Path(sys.argv[1])); os.fork() or sys.exit(); os.wait()\n"  # as a reward's code may
        "print('torch' in sys.modules, flush=True); input()"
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
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "500B")

    def prune(line):
        before = on_disk(cache)
        assert cache_limit.prune(0) == before
        kinds.append(sorted(each.kind for each in cache_limit.entries()))

    train({"train": {"steps": 2}, "data": {"eval": steps.pairs(2, start=20)}}, callbacks=[prune])
    assert kinds[-1] == ["scores", "trees", "trees"] and not stale.exists()
    gc.collect()
    assert cache_limit.prune(0) == on_disk(cache) == 0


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
    for size in ("-1", "5", ""):
        with pytest.raises(SapwoodError, match="--to needs a size with its unit"):
            sapwood("prune", "--to", size)
    monkeypatch.setenv("SAPWOOD_CACHE_LIMIT", "lots")
    with pytest.raises(SapwoodError, match="SAPWOOD_CACHE_LIMIT needs a size"):
        sapwood()

"""Memory in each process, with and without sharding: `python benchmarks/sharding.py gsm8k-train.jsonl`."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

COMMON = ["method=sft", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "model.precision=fp32", "model.device=cpu"]
COMMON += ["data.limit=4", "train.batch_size=2", "train.checkpoint_every=null"]
WORKS = {"loading": ["train.cache_only=true"], "two steps and the save": []}


def peaks(data: str, settings: list[str]) -> tuple[int, int]:
    """The most that any process held: in all, and without the files that it only maps, which processes share."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    resident = private = 0
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        train = ["-m", "sapwood", "train", *COMMON, f"data={data}", f"output={scratch}/run", *settings]
        launcher = psutil.Popen([*torchrun, "--nproc-per-node=2", *train], stderr=subprocess.STDOUT, stdout=log)
        workers: list[psutil.Process] = []
        while launcher.poll() is None:
            with suppress(psutil.NoSuchProcess):
                workers = workers if len(workers) == 2 else launcher.children()
                for memory in map(psutil.Process.memory_info, workers):
                    resident, private = max(resident, memory.rss), max(private, memory.rss - memory.shared)
            time.sleep(0.02)
        if launcher.returncode:
            log.seek(0)
            sys.exit(log.read())
    return resident, private


if __name__ == "__main__":
    for work, settings in WORKS.items():
        for shard in (1, 2):
            resident, private = peaks(sys.argv[1], [*settings, f"parallel.shard={shard}"])
            print(
                f"{work}, shard={shard}: {resident / 1e9:.2f} GB resident, {private / 1e9:.2f} GB private", flush=True
            )

"""Peak memory of full, LoRA and 4-bit LoRA training, over two steps of SFT.

    python benchmarks/memory.py gsm8k-train.jsonl [KEY=VALUE]...

Each run is `sapwood train` in a process of its own, with any further settings. The figure is that process's
peak resident memory, so it measures a run on the CPU. Needs the `bitsandbytes` extra, and Linux.
"""

import os
import subprocess
import sys
import tempfile

COMMON = ["method=sft", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "model.device=cpu", "data.limit=8"]
COMMON += ["data.shuffle=false", "train.batch_size=4", "train.checkpoint_every=null"]
KINDS = {"Full": [], "LoRA": ["adapter=lora"], "4-bit LoRA": ["adapter=lora", "model.quantization=nf4"]}

for kind, settings in KINDS.items():
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*COMMON, *settings, f"data={sys.argv[1]}", *sys.argv[2:], f"output={folder}/run"]
        process = subprocess.Popen([sys.executable, "-m", "sapwood", "train", *arguments], stderr=subprocess.PIPE)
        said = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(said)
        print(f"{kind:12}{usage.ru_maxrss * 1024 / 1e9:6.2f} GB", flush=True)

"""The memory that distillation's two heads add to a process on the CPU, forward and backward.

    python benchmarks/two_heads.py [--precision bf16] [--divergence jsd] [--softcap 30]

The weights, the states and the student's float32 gradient are there before, and are not counted.
"""

import argparse

import psutil
import torch

from sapwood.engine.gradients import accumulate_into
from sapwood.engine.head.divergence import Divergence, Heads
from sapwood.engine.head.lm_head import CHUNK_LOGITS, LMHead
from sapwood.runtime.meter import peak_memory

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--vocabulary", type=int, default=150_000)
parser.add_argument("--positions", type=int, default=4096)
parser.add_argument("--widths", type=int, nargs=2, default=(576, 960), help="the student's and the teacher's")
parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
parser.add_argument("--divergence", choices=["forward_kl", "reverse_kl", "jsd"], default="reverse_kl")
parser.add_argument("--softcap", type=float)
options = parser.parse_args()

dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
student, teacher = (torch.nn.Linear(width, options.vocabulary, bias=False, dtype=dtype) for width in options.widths)
states, targets = (torch.randn(options.positions, width, dtype=dtype) for width in options.widths)
master = student.weight if dtype == torch.float32 else student.weight.detach().float()
master.grad = torch.ones_like(master)  # zeros might take no pages yet
accumulate_into(student.weight, master)
heads = [LMHead(layer, softcap=options.softcap) for layer in (student, teacher)]
compare = Heads(*heads, Divergence(options.divergence), CHUNK_LOGITS["cpu"] // options.vocabulary)

before = psutil.Process().memory_info().rss
compare(states.requires_grad_(), targets, torch.ones(options.positions)).sum().backward()
added, full = peak_memory(torch.device("cpu")) - before, 4 * options.positions * options.vocabulary
print(f"The heads add {added / 1e9:.2f} GB. One model's full logits in float32 are {full / 1e9:.2f} GB.")

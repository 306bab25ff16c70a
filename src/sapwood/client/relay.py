"""Episodes under tensor parallelism. Processes that split a layer must sample in step, and only one may run a tool.

So the first of them plays. Each time that it advances its sampler, it has the others advance theirs alike.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from sapwood.distributed.state import ParallelState
from sapwood.sampling.completions import Job, Request
from sapwood.sampling.sampler import LocalSampler, Sampler

Item = TypeVar("Item")
Result = TypeVar("Result")


def relayed(
    processes: ParallelState,
    sampler: LocalSampler,
    items: Sequence[Item],
    action: Callable[[Sampler, Sequence[Item]], Sequence[Result]],
) -> list[Result]:
    """`action(sampler, items)`, shared out as by `dp_map`. It may run the model only through `sampler.advance`."""

    def exchange(jobs: Sequence[Job], steps: int) -> list[tuple[list[Request], int]]:
        return processes.dp_gather(([replace(job.request, seeds=[job.seed]) for job in jobs], steps))

    results: Sequence[Result] = ()
    if processes.rank % processes.peers == 0 and (own := items[processes.dp_rank :: processes.dp_size]):
        sampler.on_advance = exchange
        results, sampler.on_advance = action(sampler, own), None
    while True:
        orders = exchange([], 0)
        if not any(steps for _, steps in orders):
            return processes.dp_map(items, lambda _: results)
        requests, steps = orders[processes.dp_rank]
        sampler.advance([job for request in requests for job in sampler.jobs_for(request)], steps)

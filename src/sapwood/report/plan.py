"""What `sapwood plan` prints."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from sapwood.config.plan import PlanConfig
from sapwood.data.wording import count
from sapwood.report.terminal import terminal
from sapwood.training import plan as planning
from sapwood.training.needs import gigabytes


def show(config: PlanConfig, as_json: bool) -> None:
    with terminal():
        plan = planning.plan(config)
    print(json.dumps(asdict(plan)) if as_json else "\n".join(lines(plan)))


def lines(plan: planning.Plan) -> Iterator[str]:
    device = f"{'a GPU' if plan.device == 'cuda' else 'a CPU'} with {gigabytes(plan.memory_bytes)}"
    yield f"Memory at the peak, on {device}, in {plan.precision}:"
    for name, size in [*plan.parts.items(), ("in all", plan.peak_bytes)]:
        yield f"  {name:<26}{gigabytes(size):>10}"
    if plan.kv_cache_bytes and "KV cache" not in plan.parts:
        yield f"Between passes, sampling takes up to {gigabytes(plan.kv_cache_bytes)} of it for the KV cache."
    most = "at most " * bool(plan.kv_cache_bytes)
    saved = plan.tokens_saved / (plan.tokens + plan.tokens_saved)
    yield f"Weights: {plan.parameters:,}, of which {plan.trained_parameters:,} are trained"
    yield f"Steps: {plan.steps:,}, in packs of up to {count(plan.pack_tokens, 'token')}"
    yield f"Tokens: {most}{plan.tokens:,} run, and sharing saves {plan.tokens_saved:,} more ({saved:.0%})"
    yield f"Disk: {gigabytes(plan.disk_bytes)} for checkpoints and the model, of {gigabytes(plan.disk_free_bytes)} free"
    if plan.disk_bytes > plan.disk_free_bytes:
        yield "The disk would fill. Make room, lower train.keep_checkpoints, or set train.checkpoint_every=null."
    yield ""
    yield _verdict(plan)
    safe, tight = ([each for each in plan.remedies if each.tight == kind] for kind in (False, True))
    if safe:
        yield "Any one of these lines leaves room to spare, and the first changes the least:"
        yield from map(_remedy, safe)
    if tight:
        yield "These may fit, but leave too little room to rely on:"
        yield from map(_remedy, tight)
    if not (plan.fits or plan.remedies):
        yield "No other settings were found that do. Lower data.max_length, or take a smaller model."


def _verdict(plan: planning.Plan) -> str:
    if not plan.fits:
        return "It does not fit."
    if plan.tight:
        return f"It may fit, but needs at least {gigabytes(plan.least_bytes)}, which leaves too little room to rely on."
    return f"It fits in memory, and needs at least {gigabytes(plan.least_bytes)}."


def _remedy(remedy: planning.Remedy) -> str:
    note = "  (on that many GPUs)" * remedy.settings[0].startswith("parallel.shard")
    return f"  needs {gigabytes(remedy.least_bytes):>7}  {' '.join(remedy.settings)}{note}"

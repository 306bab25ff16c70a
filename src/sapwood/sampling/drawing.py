"""Picks each completion's next token from its logits, with no read from the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sapwood.runtime.device import send
from sapwood.sampling.completions import Job

BLOCK = 256  # a draw finds its block of this many tokens first, which spares a cumulative sum over the vocabulary
BELOW_ONE = 1 - 2**-50


def choose(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """[jobs, 3 + 2k] in float32: each job's token, its log-probability and the entropy. It overwrites `logits`.

    Then come the k likeliest tokens that any job asks for, each as its id and its log-probability.
    """
    device = logits.device
    numbers = send(np.array([(job.completion.distribution.temperature, job.uniform()) for job in jobs]), device)
    logp = logits.div_(numbers[:, :1].float()).log_softmax(-1)
    penalised = [row for row, job in enumerate(jobs) if job.settings.repetition_penalty != 1]
    scores = logp
    if penalised:
        places, seen = send(np.array(penalised), device), torch.stack([_seen(jobs[row], logits) for row in penalised])
        penalties = send(np.array([[jobs[row].settings.repetition_penalty] for row in penalised], np.float32), device)
        scores = logp.index_copy(0, places, penalise(logits[places], seen, penalties).log_softmax(-1))
    probabilities = torch.exp(scores, out=logits)
    rules: dict[tuple[int | None, float] | None, list[int]] = {}
    for row, job in enumerate(jobs):
        rules.setdefault(None if job.seed is None else (job.settings.top_k, job.settings.top_p), []).append(row)
    tokens = torch.empty(len(jobs), dtype=torch.long, device=device)
    for rule, rows in rules.items():
        own = slice(None) if len(rules) == 1 else send(np.array(rows), device)
        tokens[own] = draw(probabilities[own], numbers[own, 1], *rule) if rule else scores[own].argmax(-1)
    if penalised:
        for row, marks in zip(penalised, seen.scatter_(1, tokens[places, None], True), strict=True):
            jobs[row].seen = marks
        torch.exp(logp, out=probabilities)
    entropy = -probabilities.mul_(logp).nansum(-1)  # a token that the model masks gives 0 × −∞
    chosen = torch.stack([tokens.float(), logp.gather(1, tokens[:, None])[:, 0], entropy], 1)
    if not (count := min(max(job.request.top_logprobs for job in jobs), logp.shape[1])):
        return chosen
    values, ids = logp.topk(count)
    return torch.cat([chosen, torch.stack([ids.float(), values], 2).flatten(1)], 1)


def penalise(logits: Tensor, seen: Tensor, penalties: Tensor) -> Tensor:
    """The repetition penalty of CTRL (arXiv 1909.05858), which multiplies a negative logit, as transformers does."""
    return torch.where(seen, torch.where(logits < 0, logits * penalties, logits / penalties), logits)


def _seen(job: Job, logits: Tensor) -> Tensor:
    """[vocabulary]: the tokens of its prompt and its completion. It stays on the device, where the unread ones are."""
    if (seen := job.seen) is not None:
        return seen
    marks = np.zeros(logits.shape[1], dtype=np.bool_)
    marks[job.branch().ids] = True
    return send(marks, logits.device)


def draw(probabilities: Tensor, uniforms: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """One token for each row of `probabilities`, by inverting its cumulative sum at that row's uniform in [0, 1).

    Even a row of NaN gets a token that exists, since a GPU runs on before anyone knows of it.
    """
    if top_k is None and top_p >= 1:
        return _invert_by_blocks(probabilities, uniforms)
    vocabulary = probabilities.shape[-1]
    # On a CPU, sorting a whole vocabulary is slow, and is needed only when the likeliest few fall short of top_p.
    # A GPU would have to be waited for, to know that.
    likeliest, candidates = probabilities.topk(min(top_k or (256 if probabilities.is_cpu else vocabulary), vocabulary))
    if top_k is not None:
        return _among(likeliest / likeliest.sum(-1, keepdim=True), candidates, uniforms, top_p)
    tokens = _among(likeliest, candidates, uniforms, top_p)
    # Only those rows, since the two sorts order ties differently, and a row's token must not depend on its mates.
    if probabilities.is_cpu and (is_short := likeliest.sum(-1) < top_p).any():
        likeliest, candidates = probabilities[is_short].topk(vocabulary)
        tokens[is_short] = _among(likeliest, candidates, uniforms[is_short], top_p)
    return tokens


def _among(likeliest: Tensor, candidates: Tensor, uniforms: Tensor, top_p: float) -> Tensor:
    picks, _ = _invert(likeliest * (likeliest.cumsum(-1) - likeliest < top_p), uniforms)
    return candidates.gather(1, picks)[:, 0]


def _invert_by_blocks(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    spare = -probabilities.shape[1] % BLOCK
    blocks = (pad(probabilities, (0, spare)) if spare else probabilities).unflatten(1, (-1, BLOCK))
    block, remainders = _invert(blocks.sum(-1), uniforms)
    place, _ = _invert(blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0], remainders)
    return (block * BLOCK + place)[:, 0].clamp(max=probabilities.shape[1] - 1)


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The entry [rows, 1] in which each uniform falls, and how far into it [rows], which is again a uniform."""
    cumulative = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    points = uniforms[:, None] * cumulative[:, -1:]
    after = torch.searchsorted(cumulative, points, right=True).clamp(1, weights.shape[1])
    low, high = cumulative.gather(1, after - 1), cumulative.gather(1, after)
    return after - 1, ((points - low) / (high - low)).clamp(max=BELOW_ONE)[:, 0]
